"""Run a micro-batch's forward pass more than once, with the same result each time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from accumlab._device import RandomState
from accumlab.exact.errors import NotExactError
from accumlab.exact.plan import Plan, SavedBuffer, moves_in_each_pass
from accumlab.exact.window import BatchSnapshot, identical

REPEAT_ROUNDINGS = 1000  # a deep model's sums, added in another order, stay within this many times the type's precision
MOST_ERROR = 0.02  # in half precision that would let through anything, such as another dropout mask


class Replay:
    """Gives each micro-batch the data and random numbers of its first run, and the buffers of the window's start.

    The big batch would have made one forward pass, so a buffer that a pass moves (BatchNorm's counter, spectral
    norm's vectors) must end up moved once.
    """

    def __init__(self, plan: Plan, feature: str) -> None:
        tensors = [*plan.parameters, *(buffer for _, _, buffer in plan.buffers)]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise NotExactError(f"{feature} can't repeat a pass that creates lazy layers: run one forward pass first")
        self.plan, self.feature = plan, feature
        self.devices = {tensor.device for tensor in tensors}
        self.random: dict[int, RandomState] = {}
        self.snapshots: dict[int, BatchSnapshot] = {}  # of the micro-batches that a pass changes in place
        self.buffers = [SavedBuffer(*found) for found in plan.buffers]
        self.moved: dict[SavedBuffer, Tensor] = {}  # what one forward pass makes of the buffers that it changes
        self._filled: dict[SavedBuffer, SavedBuffer] = {}  # what the latest pass to change a buffer left in it
        self.others = [buffer for buffer in self.buffers if not moves_in_each_pass(buffer.module, buffer.name)]
        plan.buffers_to_restore += [buffer for buffer in self.buffers if moves_in_each_pass(buffer.module, buffer.name)]

    @contextmanager
    def first(self, index: int) -> Iterator[None]:
        """Record a micro-batch's first run. It must be a whole one, so that the next draws fresh random numbers."""
        for buffer in self.moved:
            buffer.restore()
        self.random[index] = RandomState(self.devices)
        snapshot = BatchSnapshot(self.plan.batches[index])
        yield
        if snapshot.has_changed():
            self.snapshots[index] = snapshot
        for buffer in filter(SavedBuffer.has_changed, self.others):
            # A cache has to stay filled if the window fails. It isn't one if it takes other values a second time.
            is_no_cache = buffer in self.moved and _has_other_values(buffer.now(), buffer.start)
            self._filled[buffer] = SavedBuffer(buffer.module, buffer.name, buffer.now())
            self.plan.buffers_to_restore.append(buffer if is_no_cache else self._filled[buffer])
        self._require_no_cache()
        for buffer in self.buffers:
            is_alike = identical(buffer.now(), self.moved.get(buffer, buffer.start))
            if not is_alike and buffer not in self.moved:
                self.moved[buffer] = buffer.now().detach().clone()
            if not is_alike and index > 0:
                self.plan.refuse_or_warn(
                    f"{self.feature} can't be exact, because the forward pass updates the buffer "
                    f"`{self.plan.name_of(buffer.now())}` from its micro-batch: put that layer in eval mode, or "
                    "update the buffer outside the window"
                )
        if index == 0 and self.others:  # with one micro-batch a rank, only the other ranks can show that
            values = [self.moved.get(buffer) for buffer in self.others]
            self.plan.ranks.gather_at_end(values, self._judge_across_ranks)

    def _judge_across_ranks(self, by_rank: Sequence[list[Tensor | None]]) -> None:
        after_passes: list[list[Tensor | None]] = []
        for values in by_rank:
            pairs = zip(self.others, values, strict=True)
            after_passes.append([buffer.start if moved is None else moved for buffer, moved in pairs])
        judge_buffers(self.plan, self.others, after_passes)

    def _require_no_cache(self) -> list[SavedBuffer]:
        """Return the buffers that an earlier pass changed and the last one did not. With `strict`, raise if any did."""
        emptied = [buffer for buffer in self._filled if not buffer.has_changed()]
        for buffer in emptied:
            self.plan.refuse_or_warn(
                f"{self.feature} can't repeat passes of which only some change the buffer "
                f"`{self.plan.name_of(buffer.now())}`: run one forward pass first if it is a cache, and otherwise put "
                "that layer in eval mode"
            )
        return emptied

    def end(self) -> None:
        """Call this after the last pass, so that no cache is left empty."""
        for buffer in self._require_no_cache():
            self._filled[buffer].restore()

    def rewind(self, index: int) -> None:
        """Put back what a micro-batch's first run started from."""
        for buffer in self.moved:
            buffer.restore()
        self.random[index].restore()
        if index in self.snapshots:
            self.snapshots[index].restore()

    def require_same(self, first: Sequence[Tensor], again: Sequence[Tensor]) -> None:
        if len(first) != len(again) or not all(map(nearly_equal, first, again)):
            raise NotExactError(
                f"{self.feature} runs each micro-batch again, and got another result: draw random numbers from the "
                "global generators (not a torch.Generator of your own), and keep no state between calls"
            )


def judge_buffers(plan: Plan, buffers: Sequence[SavedBuffer], after_passes: Sequence[list[Tensor | None]]) -> None:
    """Refuse a buffer whose values differ after different passes, or on different ranks.

    A new shape or type is allowed, because a cache gets those.
    """
    changing = []
    for buffer, first, *later in zip(buffers, *filter(None, after_passes), strict=True):
        if any(_has_other_values(first, value) for value in later):
            changing.append(buffer)
    plan.buffers_to_restore += changing
    for buffer in changing:
        plan.refuse_or_warn(
            f"the forward pass updates the buffer `{plan.name_of(buffer.now())}`, once a micro-batch where the big "
            "batch would do it once. If the loss reads it, this is not the big batch's gradient: put that layer in "
            "eval mode, or update the buffer between windows"
        )


def _has_other_values(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return not identical(a, b.to(a.device))


def nearly_equal(a: Tensor, b: Tensor) -> bool:
    """Return whether two results are equal but for rounding. Some GPU kernels add in a different order each time."""
    a, b = a.detach(), b.detach()
    if identical(a, b):
        return True
    if a.shape != b.shape or not a.is_floating_point():
        return False
    tolerance = min(MOST_ERROR, REPEAT_ROUNDINGS * torch.finfo(a.dtype).eps)
    return bool((a - b).abs().max() <= tolerance * a.abs().max())
