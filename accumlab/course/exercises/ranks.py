"""Lesson 08: accumulate under DDP, with one all-reduce and the right weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from accumlab._text import format_numbers, plural
from accumlab._torch_private import DispatchMode
from accumlab.course.exercises.judging import Target, noun_and_numbers, require_gradient, why_alive, why_empty, why_lost
from accumlab.course.exercises.observing import AnswerLog, AnswerWindow, LiveGraphs
from accumlab.course.exercises.support import Check, Wrong, batches, classifier, matches, own_gradients, require_number
from accumlab.experiments import Workers
from accumlab.experiments.tasks import class_loss

MICRO_BATCH_SIZE = 5
TIMEOUT = 60  # seconds, though a right answer takes milliseconds. Starting the ranks doesn't count


class _AllReduces(DispatchMode):
    """Records all-reduces of gradients, by DDP or by the answer. Those of one number, such as a count, are skipped."""

    def __init__(self, seen: AnswerLog) -> None:
        super().__init__()
        self.seen = seen
        self.after: list[int] = []  # for each all-reduce, the number of forward passes before it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_gradient = any(call.walks for call in self.seen.rest.forwards)
        if "c10d.allreduce" in str(func) and has_gradient and any(tensor.numel() > 1 for tensor in args[0]):
            self.after.append(len(self.seen.rest.forwards))
        return func(*args, **(kwargs or {}))


@dataclass
class _RankResult:
    """What one rank saw, as data that can be sent back."""

    gradient: Tensor
    parts: list[Tensor]  # of both ranks' micro-batches
    reduces: list[int]
    synced: list[int]  # the forward passes that ran outside no_sync, from 1
    forwards: int
    why_empty: str
    why_lost: str
    alive: LiveGraphs


def _warm_up(rank: int, device: torch.device) -> None:
    """Do DDP's slow imports, so that they don't count towards the answer's timeout."""
    DistributedDataParallel(classifier())


def _on_a_rank(rank: int, device: torch.device, answer: Any, length: int) -> _RankResult:
    torch.manual_seed(0)
    model, everything = classifier(), batches([MICRO_BATCH_SIZE] * (2 * length))
    parts, seen = own_gradients(model, everything), AnswerLog(model)
    ddp, outside = DistributedDataParallel(model), []
    ddp.register_forward_pre_hook(lambda *_: outside.append(ddp.require_backward_grad_sync))
    with _AllReduces(seen) as reduces:
        seen.run(answer, ddp, seen.loss(class_loss), everything[rank * length : (rank + 1) * length])
    window = seen.rest
    synced = [number for number, is_outside in enumerate(outside, 1) if is_outside]
    causes = why_empty(window), why_lost(window)
    return _RankResult(window.gradient, parts, reduces.after, synced, len(outside), *causes, seen.most_forwards)


def _stop_if_untouched(answer: Any) -> None:
    """Let an untouched answer raise NotImplementedError here, so that no ranks are started for it.

    Other errors are ignored, because this call has dummy arguments.
    """
    try:
        answer(None, None, None)
    except NotImplementedError:
        raise
    except Exception:
        return


def no_sync(answer: Any) -> str:
    _stop_if_untouched(answer)
    with Workers(2, "cpu") as workers:
        workers.run(_warm_up)
        for length in (4, 3, 1):
            try:
                first, second = workers.run(_on_a_rank, answer, length, timeout=TIMEOUT)
            except TimeoutError:
                raise Wrong("both ranks to finish", f"a rank still at work or waiting after {TIMEOUT} s") from None
            _require_one_exchange(first, second, length)
            if first.alive.samples > MICRO_BATCH_SIZE:
                got = f"{plural(first.alive.graphs, 'graph')} alive at once, with {first.alive.samples} samples"
                raise Wrong("one micro-batch's graph alive at a time", got, why_alive(first.alive))
    return "The big batch's gradient on two real ranks, with one all-reduce."


def _require_one_exchange(first: _RankResult, second: _RankResult, length: int) -> None:
    expected = f"1 all-reduce of the gradient for {length} micro-batches"
    if not first.gradient.any():
        raise Wrong("the big batch's gradient", "no gradient", first.why_empty)
    if len(first.reduces) != 1:
        raise Wrong(expected, len(first.reduces), _why_exchanged(first))
    if not matches(first.gradient, second.gradient):
        early = first.reduces[0] < first.forwards
        cause = f"The all-reduce came after forward pass {first.reduces[0]} of {first.forwards}." if early else ""
        raise Wrong("the same gradient on both ranks", "a different one on each", cause)
    size = len(first.parts)
    target = Target(first.parts, [1 / size] * size, [torch.zeros(0)] * size, where=" on the two ranks")
    try:
        require_gradient(AnswerWindow(gradient=first.gradient), target)
    except Wrong as wrong:
        raise Wrong(wrong.expected, wrong.got, wrong.cause or first.why_lost) from None


def _why_exchanged(rank: _RankResult) -> str:
    if rank.forwards and not rank.synced and not rank.reduces:
        return "Every forward pass ran inside no_sync, and that is when DDP decides whether to exchange."
    if rank.synced and rank.synced == rank.reduces:
        outside = f"Of {rank.forwards} forward passes, {noun_and_numbers(rank.synced, 'number')} ran outside no_sync."
        return f"{outside} DDP exchanges in the backward that follows each such pass."
    return f"They came after forward passes {format_numbers(rank.reduces)}." if rank.reduces else ""


def weight(answer: Any) -> str:
    for count, total, ranks in ((30, 200, 2), (7, 90, 4), (5, 5, 1), (50, 60, 3)):
        known = [
            (count / total, "Those weights add up to 1, and then DDP divides by the number of ranks as well."),
            (count / total / ranks, "That divides by the number of ranks, and DDP's average does so again."),
        ]
        given = f"{count} tokens of {total} on {ranks} ranks"
        require_number(answer(count, total, ranks), ranks * count / total, given, known)
    return "The factor cancels DDP's average, and each token is left with 1 / total."


EXERCISES: dict[str, Check] = {"08-no-sync": no_sync, "08-weight": weight}
