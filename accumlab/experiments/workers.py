"""Run a notebook's function on several `torch.distributed` ranks, on this machine."""

import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from accumlab import _device
from accumlab._shell import after_each_cell
from accumlab.experiments.rank_process import Failure

GRACE_PERIOD = 3.0  # seconds that the other ranks get to report, once one has failed
CPU_SAMPLING_PERIOD = 0.5  # seconds; long enough, given that CPU time is reported in hundredths of a second
BLOCKED_SHARE = 0.02  # a process that uses less of a core than this is blocked, and not just short of CPU time
SLOWEST_PACE = 0.1  # the least share of wall time that counts, so that a loop that mostly sleeps still times out
LOG_TAIL = 2000  # characters of a dead rank's log to show; the cause is usually at its end


class RankError(RuntimeError):
    """Raised when a rank fails. `failures` maps each failed rank to its error, in the order in which they failed."""

    failures: dict[int, Failure]


class Workers:
    """A process group of `size` ranks on this machine: NCCL if there is a GPU for each rank, else gloo on the CPU.

    `device` is "auto", "cpu" or "cuda". The processes start at the first `run` and stay for the next, because starting
    takes seconds. They end on `close`, on any failure or interrupt, and with this process, however it ends.

    >>> workers = experiments.Workers(2, "cpu")
    >>> workers.run(lambda rank, device, factor: rank * factor, 10)
    [0, 10]
    >>> workers.close()  # or use it in a `with` block
    """

    running: "weakref.WeakSet[Workers]" = weakref.WeakSet()

    @classmethod
    def close_all(cls) -> None:
        for workers in list(cls.running):
            workers.close()

    def __init__(self, size: int = 2, device: str = "auto") -> None:
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"size={size!r} is not possible; pass the number of ranks, 1 or more")
        has_nccl = device != "cpu" and torch.distributed.is_nccl_available()
        gpus = torch.cuda.device_count() if has_nccl and _device.resolve("auto").type == "cuda" else 0
        if device not in ("auto", "cpu", "cuda") or device == "cuda" and gpus < size:
            raise ValueError(f"can't put {size} ranks on {device!r} ({gpus} GPUs with NCCL here); pass 'auto' or 'cpu'")
        self.size = size
        self.backend = "nccl" if device != "cpu" and gpus >= size else "gloo"
        self._processes: list[subprocess.Popen[bytes]] = []
        self._end: Callable[[], object] = lambda: None

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def run(self, function: Callable[..., Any], *args: Any, timeout: float = 300, **kwargs: Any) -> list[Any]:
        """Call `function(rank, device, *args, **kwargs)` on every rank, and return the results in rank order.

        The function, `args` and `kwargs` are sent with cloudpickle, and what the ranks print is printed here. If a rank
        raises or dies, this raises `RankError`.

        After `timeout` seconds it raises TimeoutError. Time counts while a rank works or all of them wait, and not
        while other programs have the CPU.
        """
        import cloudpickle

        job = cloudpickle.dumps((function, args, kwargs))
        try:
            if not self._processes:
                self._start()
            for process in self._processes:
                assert process.stdin
                with suppress(OSError):  # a dead worker is reported by its reader
                    pickle.dump(job, process.stdin)
                    process.stdin.flush()
            return self._collect(timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the processes. A later `run` starts new ones."""
        self._end()
        self._processes = []
        Workers.running.discard(self)

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Workers: {self.size} ranks, {self.backend}>"

    def _start(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="accumlab-"))
        self._replies: queue.Queue[tuple[int, bytes | None]] = queue.Queue()
        self._end = weakref.finalize(self, _kill_ranks, self._processes, self._folder)
        Workers.running.add(self)
        after_each_cell(_close_if_interrupted)
        for rank in range(self.size):
            command = [sys.executable, "-P", str(Path(__file__).with_name("rank_process.py"))]
            command += [str(rank), str(self.size), self.backend, str(self._folder), *sys.path]
            with (self._folder / f"{rank}.log").open("wb") as log:
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
            self._processes.append(process)
            threading.Thread(target=_read_replies, args=(rank, process, self._replies), daemon=True).start()

    def _collect(self, timeout: float) -> list[Any]:
        results: dict[int, Any] = {}
        failures: dict[int, Failure] = {}
        clock, deadline = _WorkClock(self.pids), timeout
        while len(results) + len(failures) < self.size and clock.read() < deadline:
            try:
                rank, reply = self._replies.get(timeout=0.1)  # in short waits, so that Ctrl-C gets through on Windows
            except queue.Empty:
                continue
            if reply is None:
                log = (self._folder / f"{rank}.log").read_text(errors="replace")[-LOG_TAIL:]
                succeeded, value, printed = False, ("the process ended", f"the process ended.\n{log}"), ""
                results.pop(rank, None)
            else:
                succeeded, value, printed = pickle.loads(reply)
            print(printed, end="")
            if succeeded:
                results[rank] = value
            else:
                failures[rank] = Failure(*value)
                deadline = min(deadline, clock.read() + GRACE_PERIOD)
        if failures:
            error = RankError("\n".join(f"rank {rank} failed: {fault.traceback}" for rank, fault in failures.items()))
            error.failures = failures
            raise error
        if waiting := [str(rank) for rank in range(self.size) if rank not in results]:
            raise TimeoutError(
                f"rank {', '.join(waiting)} did not finish in {timeout:g} s: is it waiting for a collective that "
                "another rank never joined? If the work is just long, pass a larger timeout"
            )
        return [results[rank] for rank in range(self.size)]


def _read_replies(rank: int, process: subprocess.Popen[bytes], replies: queue.Queue[tuple[int, bytes | None]]) -> None:
    """Queue each of a rank's replies, and then None when its process ends."""
    assert process.stdout
    with process.stdout, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            replies.put((rank, pickle.load(process.stdout)))
    replies.put((rank, None))


def _kill_ranks(processes: "list[subprocess.Popen[bytes]]", folder: Path) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
        with suppress(OSError):
            assert process.stdin
            process.stdin.close()
    shutil.rmtree(folder, ignore_errors=True)


def _close_if_interrupted(result: Any) -> None:
    """In a notebook, an interrupt between two calls of `run` ends the workers too."""
    if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
        Workers.close_all()


class _WorkClock:
    """Measures the time that some processes get, so that a timeout means the same on a busy machine as on an idle one.

    It runs at the pace of the busiest process, and at the wall clock's pace while they all wait.
    """

    def __init__(self, pids: Iterable[int]) -> None:
        self._used = {pid: _cpu_seconds(pid) for pid in pids}
        self._last, self._seconds = time.monotonic(), 0.0

    def read(self) -> float:
        now = time.monotonic()
        if (passed := now - self._last) >= CPU_SAMPLING_PERIOD:
            used = {pid: _cpu_seconds(pid) for pid in self._used}
            share = max(used[pid] - self._used[pid] for pid in used) / passed
            self._seconds += passed * (1 if share < BLOCKED_SHARE else min(1, max(share, SLOWEST_PACE)))
            self._used, self._last = used, now
        return self._seconds


def _cpu_seconds(pid: int) -> float:
    import psutil

    with suppress(psutil.Error):  # it has ended
        process = psutil.Process(pid)
        # On Windows, a venv's python.exe only starts the real one.
        times = [member.cpu_times() for member in (process, *process.children())]
        return sum(used.user + used.system for used in times)
    return 0.0
