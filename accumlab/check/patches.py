"""Put thin wrappers around the torch calls that the recorder must hear of, and take them off again.

A wrapper calls the original exactly once, with the same arguments, whatever happens in the recorder.
"""

import functools
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from accumlab._torch_private import CLIP_BY_NORM, ENGINE, BatchNorm, in_backward
from accumlab.check.places import caller_outside_torch, frames, is_users
from accumlab.check.recorder import Recorder
from accumlab.check.slots import read_grad
from accumlab.exact.refusals import uses_batch_statistics

IN_PLACE = ["__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__"]
IN_PLACE += [f"{name}_" for name in "add sub mul div copy clamp fill zero masked_fill scatter relu lerp".split()]  # noqa: SIM905
_MISSING = object()


class Patches:
    def __init__(self, recorder: Recorder, after_event: Callable[[], None]) -> None:
        self.recorder, self.after_event = recorder, after_event
        self.listening = True
        self._lock = threading.RLock()
        self._stack = ExitStack()
        self._stepping: list[int] = []
        self._scheduling = 0

    def tell(self, event: str, *args: Any) -> Any:
        """After a fault the books can't be trusted, so recording stops there, and the report says so."""
        if not self.listening:
            return None
        try:
            with self._lock:
                return getattr(self.recorder, event)(*args)
        except Exception as error:
            self.listening = False
            ledger, where = self.recorder.ledger, traceback.extract_tb(error.__traceback__)[-1].name
            ledger.note(
                f"anything after backward call {ledger.backward_calls}: the checker failed in {where} ({error!r})"
            )
            return None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._stack:
            self._wrap(*ENGINE, self._engine)
            self._wrap(Optimizer, "__init__", self._optimizer_made)
            self._stack.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)))
            self._stack.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)))
            self._wrap(Optimizer, "zero_grad", self._zero_grad)
            self._wrap(nn.Module, "zero_grad", self._zero_grad)
            for owner, name in (CLIP_BY_NORM, (nn.utils, "clip_grads_with_norm_"), (nn.utils, "clip_grad_value_")):
                self._wrap(owner, name, self._clip)
            for name in ("scale", "unscale_", "step", "update"):
                self._wrap(GradScaler, name, functools.partial(self._scaler, name))
            for kind in _with_subclasses(lr_scheduler.LRScheduler):
                if "step" in vars(kind):
                    self._wrap(kind, "step", self._scheduler)
            for name in IN_PLACE:
                self._wrap(Tensor, name, functools.partial(self._in_place, name))
            self._watch_grad()
            self._watch_batchnorm()
            try:
                yield
            finally:
                self.listening = False  # a script may have kept a reference to a wrapper

    def _set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        self._stack.callback(*((delattr, owner, name) if before is _MISSING else (setattr, owner, name, before)))

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self._set(owner, name, torch.compiler.disable(wrapper))

    def _engine(self, original: Any, roots: Any, seeds: Any, retained: bool, *args: Any, **kwargs: Any) -> Any:
        outermost, inputs = not in_backward(), args[1] if len(args) > 1 else kwargs.get("inputs", ())
        nodes = self.tell("backward_begins", roots, seeds, inputs, kwargs.get("accumulate_grad", False))
        try:
            result = original(roots, seeds, retained, *args, **kwargs)
        except BaseException as error:
            self.tell("backward_ends", nodes, outermost, retained, error)
            raise
        self.tell("backward_ends", nodes, outermost, retained, None)
        if outermost:
            self.after_event()
        return result

    def _optimizer_made(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.tell("optimizer_made", optimizer)

    def _step_depth(self) -> int:
        """How many optimizer steps are on the stack. A counter won't do: a step that raises skips the post-hook."""
        codes = (frame.f_code for frame in frames())
        return sum(code.co_name == "wrapper" and code.co_filename.endswith("optimizer.py") for code in codes)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        del self._stepping[max(0, self._step_depth() - 1) :]
        if id(optimizer) not in self._stepping:  # else it is a subclass calling super().step()
            self.tell("step_begins", optimizer, _has_closure(args, kwargs))
        self._stepping.append(id(optimizer))

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        del self._stepping[max(0, self._step_depth() - 1) :]
        if id(optimizer) not in self._stepping:
            self.tell("step_ends", optimizer, _has_closure(args, kwargs))
        if not self._stepping and not in_backward():
            self.after_event()

    def _zero_grad(self, original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(owner, *args, **kwargs)
        self.tell("grads_cleared", _parameters(owner))
        return result

    def _clip(self, original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(parameters, Tensor | list):
            parameters = list(parameters)  # a generator can be read only once
        slots = self.tell("touch_begins", [parameters] if isinstance(parameters, Tensor) else parameters)
        result = original(parameters, *args, **kwargs)
        given = {**dict(zip(("limit", "total_norm"), args, strict=False)), **kwargs}
        limit = next(given[name] for name in ("limit", "max_norm", "clip_value") if name in given)
        norm = given.get("total_norm")
        self.tell("touch_ends", slots, "clip", float(limit), norm if isinstance(norm, Tensor) else None)
        return result

    def _scaler(self, name: str, original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, *args, **kwargs)
        optimizer = args[0] if args else kwargs.get("optimizer")
        slots = self.tell("touch_begins", _parameters(optimizer)) if name == "unscale_" else None
        if name == "step":
            self.tell("scaler_step_begins")
        try:
            result = original(scaler, *args, **kwargs)
        except (RuntimeError, AssertionError) as error:
            self.tell("scaler_failed", error)
            raise
        finally:
            if name == "step":
                self.tell("scaler_step_ends", optimizer)
        if name == "scale":
            self.tell("loss_scaled", result, scaler.get_scale())
        elif name == "unscale_":
            self.tell("touch_ends", slots, "unscale")
        elif name == "update":
            self.tell("scaler_updated")
        return result

    def _scheduler(self, original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        # Not counted: the call that a constructor makes, a scheduler's calls of its parts, and step(epoch).
        counted = not self._scheduling and caller_outside_torch() is not None
        if counted and (not args and not kwargs or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)):
            self.tell("scheduler_stepped", scheduler)
        self._scheduling += 1
        try:
            return original(scheduler, *args, **kwargs)
        finally:
            self._scheduling -= 1

    def _in_place(self, name: str, original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        place = caller_outside_torch()
        if place and is_users(place.file):
            self.tell("changed_in_place", tensor, name, place)
        return original(tensor, *args, **kwargs)

    def _watch_grad(self) -> None:
        """A gradient that the user's code has read may have served its purpose, even if no step uses it."""
        descriptor: Any = Tensor.grad

        def get(parameter: Tensor) -> Any:
            if place := caller_outside_torch():
                self.tell("grad_used", parameter, place, True)
            return read_grad(parameter)

        def put(parameter: Tensor, value: Any) -> None:
            if place := caller_outside_torch():
                self.tell("grad_used", parameter, place, False)
            descriptor.__set__(parameter, value)

        self._set(nn.Parameter, "grad", property(*map(torch.compiler.disable, (get, put, descriptor.__delete__))))

    def _watch_batchnorm(self) -> None:
        """On `__call__`, because TorchScript compiles `forward` and all that it calls."""
        tell = torch.compiler.disable(self.tell)

        def call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and uses_batch_statistics(layer) and args and type(args[0]) is Tensor:
                tell("batchnorm_ran", layer, args[0].shape[0] if args[0].ndim else 1)
            return nn.Module.__call__(layer, *args, **kwargs)

        self._set(BatchNorm, "__call__", call)


def _has_closure(args: Any, kwargs: Any) -> bool:
    return any(map(callable, [*args[1:2], kwargs.get("closure")]))


def _parameters(owner: Any) -> Iterator[Tensor]:
    if isinstance(owner, nn.Module):
        yield from owner.parameters()
    else:
        yield from (parameter for group in owner.param_groups for parameter in group["params"])


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))
