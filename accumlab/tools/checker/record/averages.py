"""Now and then, see whether state that should move once a step moves in the middle of a window."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accumlab._torch_private import BatchNorm, is_plain, version
from accumlab.tools.checker.log import Log
from accumlab.tools.checker.record.leaks import where_filled
from accumlab.trace.log import Backward, Event, Step
from accumlab.trace.params import ParamState
from accumlab.trace.places import Site
from accumlab.trace.probes import LiveBackward, Probe
from accumlab.trace.variables import reachable

SAMPLE = 256  # this many elements of a tensor stand for it, which is enough to see how it moves
MOST_COPIES = 256  # tensors of a weight's shape to look at; a replay buffer may hold thousands
ROUNDINGS = 2  # an update rounds once as it multiplies, and once as it adds
NEAR = 0.5  # a tensor within this share of a weight's norm is likely a copy, as an unrelated one is over 1 away


class _Look(NamedTuple):
    values: Tensor
    writes: int
    epsilon: float


class MidWindowProbe(Probe[Log]):
    """Compares something at two backward calls of one window. The looks get rarer, so that a long run pays for few."""

    _window = 0  # backward calls in the latest step
    _due = 1  # the step of the next look
    _earlier: tuple[object, dict[Any, Any]] = (None, {})

    def step_begins(self, step: Step, params: Sequence[ParamState]) -> None:
        self._window = len(step.calls)

    def _is_due(self) -> bool:
        return self._window > 1 and self.log.steps >= self._due

    def _before(self, key: object, now: dict[Any, Any], next_due: int) -> dict[Any, Any]:
        """Return what the previous look found, if it had the same key. Otherwise keep `now` for the next look."""
        earlier_key, before = self._earlier
        if now and key != earlier_key:
            self._earlier = key, now
            return {}
        self._earlier, self._due = (None, {}), next_due
        return before


class Averages(MidWindowProbe):
    """Sees whether an average of the weights, such as an EMA, is updated between two micro-batches of a window."""

    def backward_begins(self, run: LiveBackward, call: Backward) -> None:
        if self.log.moving_average or not self._is_due():
            return
        stepped = (param.tensor() for param in run.params if param.last_step)
        trained = [tensor for tensor in stepped if tensor is not None and is_dense(tensor)]
        weight = max(trained, key=Tensor.numel, default=None)
        if weight is None or weight.numel() < 2:
            return
        copies = self._copies(weight)
        before = self._before((self.log.steps, weight.shape), copies, 2 * self.log.steps + 1)
        targets = [_sample(tensor) for tensor in trained if before and tensor.shape == weight.shape]
        for key in (key for key in copies if key in before):
            if any(_was_averaged_with(target, before[key], copies[key]) for target in targets):
                self._note(key[0], call.site)
                return

    def _note(self, path: str, site: Site) -> None:
        """Log the average under the shortest prefix of its name that a line updates: `ema` for `ema.module.weight`."""
        parts = re.sub(r"\[.*?]", "", path).split(".")
        names = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
        names = [name for name in names if name != "self"] or names
        name = max(names, key=lambda name: where_filled(name, site)[1])
        self.log.moving_average = name, Event(self.log.tick(), (where_filled(name, site)[0],))

    def _copies(self, weight: Tensor) -> dict[tuple[str, int], _Look]:
        """Return the untrained tensors of this shape, by name: `shadow[name] = ...` makes a new tensor each time."""
        found: dict[tuple[str, int], _Look] = {}
        places: Counter[str] = Counter()
        for name, tensor in reachable():
            if len(found) < MOST_COPIES and is_dense(tensor) and tensor.shape == weight.shape:
                param = self.tracker.known(tensor)
                if tensor.grad_fn is None and not tensor.is_inference() and not (param and param.optimizers):
                    found[name, places[name]] = _Look(_sample(tensor), version(tensor), torch.finfo(tensor.dtype).eps)
                    places[name] += 1
        return found


def is_dense(tensor: Tensor) -> bool:
    """Return whether this is an ordinary floating-point tensor, whose numbers can be read."""
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and is_plain(tensor)
    return is_ordinary and tensor.layout == torch.strided and tensor.is_floating_point()


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return flat[:: max(1, len(flat) // SAMPLE)].cpu().to(torch.float64, copy=True)


def _was_averaged_with(weight: Tensor, before: _Look, now: _Look) -> bool:
    """Return whether it was written, and is now `before + share * (weight - before)` to within rounding.

    A plain copy, with a share of 1, does no harm. A share too small to show counts only for a tensor near the weight.
    """
    move, way = now.values - before.values, weight - before.values
    if torch.equal(now.values, weight) or not way.any() or not (move.any() or now.writes != before.writes):
        return False
    rounding = ROUNDINGS * now.epsilon * (now.values.norm() + before.values.norm())
    share = move @ way / (way @ way)
    if move.norm() <= rounding:
        return bool(way.norm() < NEAR * weight.norm())
    return bool(0 < share < 1 and (move - share * way).norm() <= rounding)


class Buffers(MidWindowProbe):
    """Sees whether the model's own state, such as a codebook, moves between two micro-batches of a window."""

    def backward_begins(self, run: LiveBackward, call: Backward) -> None:
        if not self._is_due():
            return
        now = _buffers({id(param.tensor()) for param in run.params})
        before = self._before(self.log.steps, now, 4 * self.log.steps)
        if moved := [name for name in now if name in before and not torch.equal(now[name], before[name])]:
            self.log.moving_buffer = moved[0]


def _buffers(trained: set[int]) -> dict[str, Tensor]:
    """Sample the trained models' buffers. BatchNorm has a rule of its own, and whole numbers are only counters."""
    found = {}
    for name, model in reachable(kind=nn.Module):
        if not trained.isdisjoint(map(id, nn.Module.parameters(model))):
            for path, module in nn.Module.named_modules(model, prefix=name):
                own = () if isinstance(module, BatchNorm) else nn.Module.named_buffers(module, path, recurse=False)
                found.update({key: _sample(buffer).nan_to_num() for key, buffer in own if is_dense(buffer)})
    return found
