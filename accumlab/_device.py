"""Everything that differs between the CPU and GPUs: choosing one, timing, memory, random state and precision."""

import functools
import gc
import os
import pickle
import platform
import random
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from accumlab._text import plural, shorten
from accumlab._torch_private import unobserved

T = TypeVar("T")
CPU = torch.device("cpu")
CHOOSER = "https://pytorch.org/get-started/locally/"
NVIDIA_SMI_TIMEOUT = 10  # seconds; a driver that hangs must not hang the program too
USABLE_SHARE = 0.9  # of the free memory; the rest is left for other programs


def accelerator() -> str | None:
    """Return the type of the GPUs that torch sees, such as "cuda" or "mps"."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found else None


def choices() -> list[str]:
    """Return the names of the devices that this machine has."""
    kind = accelerator()
    return ["cpu", kind, *(f"{kind}:{index}" for index in range(torch.accelerator.device_count()))] if kind else ["cpu"]


def choose(device: str | torch.device, *, float64: bool = False) -> tuple[torch.device, str]:
    """Return a device and a note. For "auto" it is the best that works, and the note says why a GPU was skipped."""
    name, available = str(device), choices()
    if name in ("cpu", "cpu:0"):
        return CPU, ""
    if name == "auto":
        kind = accelerator()
        obstacle = _why_unusable(torch.device(kind), float64) if kind else _nvidia_advice()
        return (torch.device(kind), "") if kind and not obstacle else (CPU, obstacle)
    if name not in available:
        advice = _nvidia_advice() if name.startswith("cuda") and "cuda" not in available else ""
        refusal = f"device {name!r} is not available here; choose from auto, {', '.join(available)}"
        raise ValueError(f"{refusal}. {advice}" if advice else refusal)
    if obstacle := _why_unusable(torch.device(name), float64):
        raise ValueError(f"can't use device {name!r}; choose cpu{', or float32' * float64}. {obstacle}")
    return torch.device(name), ""


def resolve(device: str | torch.device, *, float64: bool = False) -> torch.device:
    """Return the device that `choose` picks, and warn if it skipped a GPU."""
    chosen, note = choose(device, float64=float64)
    if note:
        warnings.warn(f"running on the CPU. {note}", stacklevel=1)  # from one place, so that it is shown once
    return chosen


def _why_unusable(device: torch.device, float64: bool) -> str:
    """Return why the device can't be used, or "".

    This runs an operation on it, because torch reports a card as available even if it has no kernels for it.
    """
    try:
        with unobserved():
            torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        advice = _nvidia_advice() if device.type == "cuda" else ""
        return advice or f"The {device.type} device fails: {shorten(str(error), 200)}"
    if float64 and widest_float(device) != torch.float64:
        return f"This machine's GPU ({device.type}) has no float64, in which the gradients are checked."
    return ""


@functools.cache
def nvidia_card() -> str:
    """Return the first card's name and driver, or nothing if no driver answers."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    as_text: dict[str, Any] = {"capture_output": True, "text": True, "errors": "replace"}
    try:
        answer = subprocess.run(command, **as_text, timeout=NVIDIA_SMI_TIMEOUT, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    name, _, driver = answer.stdout.partition("\n")[0].rpartition(",")
    return f"{name} (driver {driver.strip()})" if name else ""


def _nvidia_advice() -> str:
    """Return why torch can't use this machine's NVIDIA card, or nothing if the machine has none."""
    if not (card := nvidia_card()):
        return ""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return f"This machine's {card} is not used: CUDA_VISIBLE_DEVICES hides it. Unset that variable to use it."
    version, cuda = torch.__version__, torch.version.cuda
    cause = f"is built for CUDA {cuda}, which doesn't start on it" if cuda else "is built for the CPU only"
    return f"This machine's {card} is not used: torch {version} {cause}. Choose a build that suits it at {CHOOSER}"


def describe(device: torch.device) -> str:
    """Return the device's type, with the card's name or the CPU's threads."""
    if name_of := getattr(torch.get_device_module(device), "get_device_name", None):
        return f"{device.type} ({name_of(device)})"
    threads = f", {plural(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else ""
    return f"{device.type} ({platform.machine()}{threads})"


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device that lacks it, as MPS and some of Intel's GPUs do."""
    if device.type not in ("cpu", "cuda"):
        try:
            with unobserved():
                torch.ones(1, dtype=torch.float64, device=device)
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64


def clock(device: torch.device) -> float:
    """Return the time in seconds, once the device has finished its queued work."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(*([device] if device.type != "mps" else []))
    return time.perf_counter()


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA raises the dedicated class; MPS and the CPU allocator raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "Invalid buffer size", "ALLOC_FAILED")
    says_so = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


class AllocatorPeak:
    """Measures how far the CUDA allocator's count rises above its starting level.

    `torch.cuda.max_memory_allocated` is never reset, because the user may be reading it. If it rises during the block,
    it is used, since only it includes the scratch space inside an operation.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._earlier_peak = device, torch.cuda.max_memory_allocated(device)
        self._start = self._peak = torch.cuda.memory_allocated(device)

    @classmethod
    def start(cls, device: torch.device | None) -> "AllocatorPeak | None":
        if device is None:
            return cls(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_initialized() else None
        if device.type != "cuda":
            return None
        torch.cuda.init()  # the statistics don't exist before this
        return cls(device)

    def read(self) -> None:
        self._peak = max(self._peak, torch.cuda.memory_allocated(self._device))

    def stop(self) -> int:
        record = torch.cuda.max_memory_allocated(self._device)
        return max(self._peak, record if record > self._earlier_peak else 0) - self._start


@contextmanager
def running_out_raises(device: torch.device) -> Iterator[None]:
    """On Linux, limit the process to the free memory, so that running out raises and doesn't get it killed."""
    if device.type != "cpu" or sys.platform != "linux":
        yield
        return
    import resource

    free = _read_kernel_field("/proc/meminfo", "MemAvailable:") * 1024
    with suppress(OSError, ValueError):  # a container may have less
        allowed = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, allowed - _read_kernel_field("/sys/fs/cgroup/memory.stat", "anon"))
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = _read_kernel_field("/proc/self/status", "VmData:") * 1024 + int(USABLE_SHARE * free)
    resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _read_kernel_field(path: str, name: str) -> int:
    """Return the number that follows `name` in a file under /proc or /sys."""
    words = Path(path).read_text().split()
    return int(words[words.index(name) + 1])


def default_generator(device: torch.device) -> torch.Generator:
    """Return a device's default random generator. MPS doesn't expose its own, so the CPU's is returned."""
    if device.type in ("cpu", "meta", "mps"):
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    module.init()  # the generators don't exist before this
    return module.default_generators[index]


def gpus_in_use() -> list[torch.device]:
    """Return all GPUs once the program has used one, and none before: starting one takes seconds, and memory."""
    built = torch.accelerator.current_accelerator()
    if built is None:
        return []
    module = torch.get_device_module(built)
    is_started = getattr(module, "is_initialized", module.is_available)  # MPS needs no start
    return [torch.device(built.type, index) for index in range(module.device_count())] if is_started() else []


class RandomState:
    """The global generators of Python, NumPy and torch (CPU, and the given devices) at one moment."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy.get_state() if numpy else None
        self._python = random.getstate()
        self._cpu = torch.get_rng_state()
        gpus = (device for device in devices if device.type not in ("cpu", "meta"))
        self._gpus = {device: torch.get_device_module(device).get_rng_state(device) for device in gpus}

    def has_moved(self) -> bool:
        """Return whether Python, NumPy or torch has drawn random numbers since this state was saved."""
        now = RandomState(self._gpus)
        pairs = [(self._cpu, now._cpu), *zip(self._gpus.values(), now._gpus.values(), strict=True)]
        numpy_has_moved = self._numpy is not None and pickle.dumps(self._numpy) != pickle.dumps(now._numpy)
        return numpy_has_moved or self._python != now._python or not all(torch.equal(*pair) for pair in pairs)

    def restore(self) -> None:
        if self._numpy:
            sys.modules["numpy.random"].set_state(self._numpy)
        random.setstate(self._python)
        torch.set_rng_state(self._cpu)
        for device, state in self._gpus.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Run a block from a known seed, and leave the caller's random numbers as they were."""
    before = RandomState([device] if device else [])
    # Not torch.manual_seed: that would also reseed GPUs whose state wasn't saved.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed % 2**32)
    if device and device.type == "mps":
        torch.mps.manual_seed(seed)
    elif device:
        default_generator(device).manual_seed(seed)
    try:
        yield
    finally:
        before.restore()


def _tf32_switches() -> list[Any]:
    cudnn = torch.backends.cudnn
    return [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]


def turn_tf32_off() -> None:
    """Turn off TF32, which hides errors below 1e-3.

    This sets both torch's older flags and its newer ones, because torch raises when it reads two that disagree.
    """
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    for switch in _tf32_switches():
        switch.fp32_precision = "ieee"


@contextmanager
def tf32_off() -> Iterator[None]:
    """Turn off TF32 for the length of a block."""
    with ExitStack() as undo:  # the older flags are restored first, because setting them overwrites the newer
        for switch in (*_tf32_switches(), torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        undo.callback(torch.set_float32_matmul_precision, _old_flag(torch.get_float32_matmul_precision, "highest"))
        cudnn = torch.backends.cudnn
        undo.callback(setattr, cudnn, "allow_tf32", _old_flag(lambda: cudnn.allow_tf32, True))
        turn_tf32_off()
        yield


def _old_flag(read: Callable[[], T], default: T) -> T:
    """Read one of torch's older TF32 flags, or return `default`. Reading fails if only newer flags were set."""
    try:
        return read()
    except RuntimeError:
        return default


@contextmanager
def replayable_dropout(model: nn.Module) -> Iterator[None]:
    """Turn cuDNN off for recurrent layers with dropout, because cuDNN's random state can't be restored."""
    cudnn, before = torch.backends.cudnn, torch.backends.cudnn.enabled
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase) and layer.training and layer.dropout and layer.num_layers > 1:
                hooks.callback(setattr, cudnn, "enabled", before)
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: setattr(cudnn, "enabled", False)))
                hooks.enter_context(layer.register_forward_hook(lambda *_: setattr(cudnn, "enabled", before)))
        yield
