"""Emit torch's calls as events, through its hooks where it has them and thin wrappers where it hasn't.

A wrapper calls the original exactly once, with the same arguments.
"""

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import dropwhile, takewhile
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from accumlab._patching import replaced, wrapped
from accumlab._torch_private import CLIP_BY_NORM, ENGINE, BatchNorm, breaks_graph, in_backward, not_compiled, step_depth
from accumlab._training import parameters_of, uses_batch_statistics
from accumlab.trace import events
from accumlab.trace.events import emit
from accumlab.trace.places import frames, is_a_wrapper, is_torch_or_ours, is_users

# A version counter tells that a tensor was changed, but not by which line. Only these wrappers can.
IN_PLACE = ["__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__"]
IN_PLACE += ["add_", "sub_", "mul_", "div_", "copy_", "clamp_", "fill_", "zero_", "masked_fill_", "scatter_"]
IN_PLACE += ["relu_", "lerp_"]
_GRAD: Any = Tensor.grad

_lock = threading.Lock()
_installed = ExitStack()
_users = 0


@contextmanager
def hooks_installed() -> Iterator[None]:
    """Emit torch's calls as events during the block. Blocks may overlap: torch is restored when the last one ends."""
    global _users
    try:
        with _lock:
            _users += 1
            if _users == 1:
                _install()
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _installed.close()


def _install() -> None:
    steps, schedulers = _Steps(), _Schedulers()
    _installed.enter_context(register_optimizer_step_pre_hook(breaks_graph(lambda *args: steps.before(*args))))
    _installed.enter_context(register_optimizer_step_post_hook(breaks_graph(lambda *args: steps.after(*args))))
    _wrap(*ENGINE, _engine, traceable=False)
    _wrap(Optimizer, "__init__", _optimizer_made)
    _wrap(Optimizer, "zero_grad", _zero_grad)
    _wrap(nn.Module, "zero_grad", _zero_grad)
    _wrap(*CLIP_BY_NORM, _clip_by_norm)
    _wrap(nn.utils, "clip_grads_with_norm_", _clip_by_norm)
    _wrap(nn.utils, "clip_grad_value_", _clip_by_value)
    for name, around in (("scale", _scale), ("unscale_", _unscale), ("step", _scaler_step), ("update", _update)):
        _wrap(GradScaler, name, functools.partial(_if_enabled, around), traceable=False)
    for kind in _with_subclasses(lr_scheduler.LRScheduler):
        schedulers.follow(kind)
    _set(lr_scheduler.LRScheduler, "__init_subclass__", classmethod(schedulers.subclass_made))
    _wrap(DataLoader, "__iter__", functools.partial(_emit_first, events.LoaderBegins()))
    _wrap(DistributedDataParallel, "no_sync", functools.partial(_emit_first, events.NoSyncUsed()))
    _wrap(DistributedDataParallel, "forward", _ddp_forward)
    _installed.enter_context(wrapped(warnings, "_showwarnmsg", _show_at_the_callers_line))
    for name in IN_PLACE:
        _set(Tensor, name, _in_place(name, getattr(Tensor, name)))
    _set(nn.Parameter, "grad", property(_get_grad, _set_grad, _GRAD.__delete__))
    _set(BatchNorm, "__call__", _call_batchnorm)  # not `forward`: TorchScript compiles that, and all that it calls


def _set(owner: Any, name: str, value: Any) -> None:
    _installed.enter_context(replaced(owner, name, value))


def _wrap(owner: Any, name: str, around: Callable[..., Any], traceable: bool = True) -> None:
    """Wrap `owner.name`. A `traceable` call that torch.compile takes into a graph emits nothing, and breaks none."""
    original = getattr(owner, name)

    @not_compiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if traceable and is_compiling():
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    wrapper = functools.wraps(original)(wrapper)
    if isinstance(owner, ModuleType):  # so that pickle finds it by name
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    _set(owner, name, wrapper if traceable else breaks_graph(wrapper))


def _engine(original: Any, roots: Any, seeds: Any, retained: bool, *args: Any, **kwargs: Any) -> Any:
    outermost = not in_backward()
    inputs = args[1] if len(args) > 1 else kwargs.get("inputs", ())
    emit(events.BackwardBegins(roots, seeds, inputs, kwargs.get("accumulate_grad", False), outermost))
    try:
        result = original(roots, seeds, retained, *args, **kwargs)
    except BaseException as error:
        emit(events.BackwardEnds(outermost, retained, error))
        raise
    emit(events.BackwardEnds(outermost, retained, None))
    return result


class _Steps(threading.local):
    """Emits an optimizer's step once, even if it is a subclass that calls `super().step()`."""

    def __init__(self) -> None:
        self._under_way: list[int] = []

    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_own_step(optimizer):
            emit(events.StepBegins(optimizer, _has_closure(args, kwargs)))
        self._under_way.append(id(optimizer))

    def after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_own_step(optimizer):
            outermost = not self._under_way and not in_backward()
            emit(events.StepEnds(optimizer, _has_closure(args, kwargs), outermost))

    def _is_own_step(self, optimizer: Optimizer) -> bool:
        del self._under_way[max(0, step_depth() - 1) :]  # a step that raised skipped its second hook
        return id(optimizer) not in self._under_way


def _has_closure(args: Any, kwargs: Any) -> bool:
    return any(map(callable, [*args[1:2], kwargs.get("closure")]))


def _optimizer_made(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    emit(events.OptimizerMade(optimizer))


def _zero_grad(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(owner, *args, **kwargs)
    emit(events.GradsCleared(parameters_of(owner)))
    return result


def _clip_by_norm(original: Any, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = _listed(parameters)
    emit(events.ClipBegins(parameters))
    result = original(parameters, max_norm, total_norm, *args, **kwargs)
    emit(events.ClipEnds(parameters, max_norm, total_norm))
    return result


def _clip_by_value(original: Any, parameters: Any, clip_value: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = _listed(parameters)
    emit(events.ClipBegins(parameters))
    result = original(parameters, clip_value, *args, **kwargs)
    emit(events.ClipEnds(parameters, clip_value, None))
    return result


def _listed(parameters: Any) -> list[Tensor]:
    """Return the parameters as a list, because a generator can be read only once."""
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _if_enabled(around: Any, original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
    if not scaler.is_enabled():
        return original(scaler, *args, **kwargs)
    try:
        return around(original, scaler, *args, **kwargs)
    except (RuntimeError, AssertionError) as error:
        emit(events.ScalerFailed(error))
        raise


def _scale(original: Any, scaler: GradScaler, outputs: Any) -> Any:
    scaled = original(scaler, outputs)
    emit(events.LossScaled(scaled, scaler.get_scale()))
    return scaled


def _unscale(original: Any, scaler: GradScaler, optimizer: Any) -> None:
    parameters = parameters_of(optimizer)
    emit(events.UnscaleBegins(parameters))
    original(scaler, optimizer)
    emit(events.UnscaleEnds(parameters))


def _scaler_step(original: Any, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    emit(events.ScalerStepBegins())
    try:
        return original(scaler, optimizer, *args, **kwargs)
    finally:
        emit(events.ScalerStepEnds(parameters_of(optimizer)))


def _update(original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
    original(scaler, *args, **kwargs)
    emit(events.ScalerUpdated())


def _emit_first(event: object, original: Any, owner: Any) -> Any:
    emit(event)
    return original(owner)


def _ddp_forward(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        emit(events.DdpForwardBegins(model.require_backward_grad_sync))
    return original(model, *args, **kwargs)


def _show_at_the_callers_line(original: Any, warning: warnings.WarningMessage) -> None:
    """Move a warning out of a wrapper. It is placed a fixed number of frames up, and a wrapper adds one."""
    if is_a_wrapper(warning.filename):
        stack = dropwhile(
            lambda frame: frame.f_code.co_filename != warning.filename or frame.f_lineno != warning.lineno, frames()
        )
        if caller := next((frame for frame in stack if not is_a_wrapper(frame.f_code.co_filename)), None):
            warning.filename, warning.lineno = caller.f_code.co_filename, caller.f_lineno
    original(warning)


class _Schedulers(threading.local):
    """Emits a scheduler's steps, but not its constructor's, those of its parts, or `step(epoch)`."""

    depth = 0

    def follow(self, kind: type) -> None:
        if "step" in vars(kind):
            _wrap(kind, "step", self.step, traceable=False)

    def subclass_made(self, kind: Any, **options: Any) -> None:
        super(lr_scheduler.LRScheduler, kind).__init_subclass__(**options)  # type: ignore[misc]
        self.follow(kind)

    def step(self, original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if not events.has_subscribers():  # verify runs copies of a scheduler far ahead
            return original(scheduler, *args, **kwargs)
        by_count = not (args or kwargs) or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        if by_count and not self.depth and not _called_by_a_scheduler():
            emit(events.SchedulerStepped(scheduler))
        self.depth += 1
        try:
            return original(scheduler, *args, **kwargs)
        finally:
            self.depth -= 1


def _called_by_a_scheduler() -> bool:
    files = (frame.f_code.co_filename for frame in frames())
    return lr_scheduler.__file__ in takewhile(is_torch_or_ours, files)


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


# The rest run many times in each optimizer step, so they do as little as they can.


def _in_place(name: str, original: Any) -> Any:
    @not_compiled
    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and is_users((caller := sys._getframe(1)).f_code.co_filename):
            emit(events.ChangedInPlace(tensor, name, caller.f_code.co_filename, caller.f_lineno))
        return original(tensor, *args, **kwargs)

    return functools.wraps(original)(method)


@not_compiled
def _get_grad(parameter: Tensor) -> Any:
    if not is_dynamo_compiling() and not is_torch_or_ours((caller := sys._getframe(1)).f_code.co_filename):
        emit(events.GradUsed(parameter, True, caller.f_code.co_filename, caller.f_lineno))
    return _GRAD.__get__(parameter)


@not_compiled
def _set_grad(parameter: Tensor, value: Any) -> None:
    if not is_dynamo_compiling() and not is_torch_or_ours((caller := sys._getframe(1)).f_code.co_filename):
        emit(events.GradUsed(parameter, False, caller.f_code.co_filename, caller.f_lineno))
    _GRAD.__set__(parameter, value)


def _call_batchnorm(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not is_compiling() and uses_batch_statistics(layer) and args and isinstance(args[0], torch.Tensor):
        emit(events.BatchNormRan(layer, args[0].shape[0] if args[0].ndim else 1))
    return nn.Module.__call__(layer, *args, **kwargs)
