"""Install everything that one run needs in this process, and follow its calls of modules."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accumlab._dropout import dropout_off
from accumlab._patching import wrapped
from accumlab._torch_private import in_backward, in_func_transform
from accumlab._training import has_weights
from accumlab.tools.checker.watching import Watch
from accumlab.tools.compiling import uncompiled
from accumlab.tools.verifier.determinism.float32 import Float32
from accumlab.tools.verifier.determinism.loading import Loading
from accumlab.tools.verifier.determinism.other_noise import OtherNoise
from accumlab.tools.verifier.determinism.streams import Streams
from accumlab.tools.verifier.determinism.torch_noise import TorchNoise
from accumlab.tools.verifier.record.inputs import from_arguments, named_tensors
from accumlab.tools.verifier.record.models import class_name, is_wrapper
from accumlab.tools.verifier.record.recorder import RunRecorder
from accumlab.tools.verifier.runs import Input, Settings, Trace
from accumlab.trace.events import BackwardBegins, OptimizerMade, subscribed
from accumlab.trace.hooks import hooks_installed

SHARDERS = {"FullyShardedDataParallel": "FSDP1", "DeepSpeedEngine": "DeepSpeed"}
LAST_BIT = 1 + torch.finfo(torch.float32).eps


class _ThisThread(threading.local):
    is_in_a_model = False


class Session:
    """`progress` is called after each optimizer step, and should stop the training once `recorder.is_done`."""

    def __init__(self, settings: Settings, progress: Callable[[], None]) -> None:
        self.trace = Trace(changes={"set the random seeds"})
        self._settings = settings
        self._streams = Streams(settings, self.trace.changes)
        self._other_noise = OtherNoise(self._streams)
        self.recorder = RunRecorder(settings, self.trace, self._streams, progress)
        self._float32 = Float32(self.recorder.models.made, self._replaces) if settings.in_float32 else None
        self._watch: Watch | None = None
        self._thread, self._calls = _ThisThread(), itertools.count()

    @contextmanager
    def recording(self) -> Iterator[None]:
        with torch.device("cpu"):  # torch notes, once, which functions a default device applies to: not the wrappers
            torch.empty(0)
        with ExitStack() as stack:
            stack.callback(setattr, self._other_noise, "is_active", False)
            if self._settings.role != "probe":
                self._start_checker(stack)  # first, so that it sees a step before the gradient is replaced
            for patch in self._patches():
                stack.enter_context(patch)
            yield

    def conclude(self, completed: bool) -> None:
        """Add the checker's findings to the trace. `completed` says that the program came to its own end."""
        watch, self._watch = self._watch, None
        if watch:
            watch.conclude(completed)
            self.trace.findings = watch.report.findings

    def _patches(self) -> Iterator[AbstractContextManager[Any]]:
        streams = self._streams
        yield hooks_installed()
        yield subscribed(self.recorder.handlers())
        yield subscribed({OptimizerMade: lambda _: streams.begin(), BackwardBegins: streams.backward_begins})
        yield register_optimizer_step_pre_hook(self.recorder.follow_closure)
        if self._settings.role == "probe":
            yield wrapped(nn.Module, "__call__", _with_other_rounding)
        yield wrapped(nn.Module, "__call__", self._call_module)
        yield wrapped(nn.Module, "__init__", self._module_made)
        yield wrapped(nn.Module, "__setstate__", self._module_made)  # a deep copy
        yield dropout_off(streams.would_drop)
        yield from Loading(streams).patches()
        yield from self.recorder.epochs.patches()
        yield uncompiled(lambda: self.trace.changes.add("ran compiled code uncompiled"))
        yield from TorchNoise(streams).patches()
        yield from self._other_noise.patches()
        yield from self._float32.patches() if self._float32 else ()

    def _start_checker(self, stack: ExitStack) -> None:
        try:
            stack.enter_context((watch := Watch()).running())
            self._watch = watch
        except RuntimeError:  # watches can't be nested
            self.trace.notes.add("the checker's findings, because another watch was running")

    def _replaces(self, half: str) -> None:
        if half not in self.trace.half:
            self.trace.half.add(half)
            self.trace.changes.add(f"computed in float32 in place of {half}")
            self._settings.mailbox.post("half", half)  # a program that crashes on it may leave no trace

    def _module_made(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self.recorder.models.made[module] = True
        for name in SHARDERS.keys() & {kind.__name__ for kind in type(module).__mro__}:
            self.trace.failure = (
                f"it uses {SHARDERS[name]}, which keeps gradients in flat shards of its own. Verify the loop with DDP, "
                "with FSDP2 or in one process"
            )

    def _call_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Call a module. If it is a model, and not a layer inside one, record the samples that go in."""
        thread, guarded, inputs = self._thread, self.recorder.guarded, None
        is_model = not thread.is_in_a_model and not in_func_transform() and self._is_model(module)
        if is_model and not in_backward():
            self._streams.forward_begins(torch.is_grad_enabled())
            if self._float32:
                args, kwargs = self._float32.model_called(module, (args, kwargs))
        if not thread.is_in_a_model and not in_backward():  # a loss may have buffers too
            guarded(self.recorder.models.note_call)(module)
        if is_model and torch.is_grad_enabled():
            inputs = guarded(from_arguments)(class_name(module), args, kwargs, next(self._calls))
        thread.is_in_a_model |= is_model
        self._streams.running.append(module)
        try:
            output = original(module, *args, **kwargs)
        finally:
            thread.is_in_a_model &= not is_model
            self._streams.running.pop()
            if not self._streams.running:
                self._streams.forward_ends()
        if inputs:
            guarded(self._count_at_backward)(output, inputs)
        return output

    def _is_model(self, module: nn.Module) -> bool:
        if in_backward() and module not in self.recorder.models.called:  # a checkpoint recomputes only a layer
            return False
        # A loss has no weights, and its arguments may rightly follow the split, as `arange(len(x))` does.
        return not is_wrapper(module) and has_weights(module)

    def _count_at_backward(self, output: Any, inputs: list[Input]) -> None:
        """Add the inputs to the window once backward reaches the output, which it doesn't in a validation pass."""

        def count(_: Any = None) -> None:
            self.recorder.window.inputs += inputs
            inputs.clear()

        outputs = [tensor for _, tensor in named_tensors(output)]
        for tensor in outputs:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(count)
                self.recorder.saw_a_model = True
        if not outputs:  # an object such as a distribution, whose tensors are out of sight
            self.recorder.saw_a_model = True
            count()


def _with_other_rounding(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Change a layer's output in its last bit, to learn how far rounding alone moves this model's gradient."""
    output = original(module, *args, **kwargs)
    is_a_layer = next(module.parameters(recurse=False), None) is not None
    return output * LAST_BIT if is_a_layer and type(output) is Tensor and output.dtype == torch.float32 else output
