"""Lesson 08."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from accumlab.course.exercises.tools import Check, Wrong, batches, classifier, close, own_gradients, require_weights
from accumlab.experiments import Workers
from accumlab.experiments.gradients import gradient_of
from accumlab.experiments.tasks import class_loss


def _on_a_rank(rank: int, device: torch.device, answer: Any, length: int) -> tuple[Tensor, list[Tensor], int]:
    torch.manual_seed(0)
    model, everything, reduces = classifier(), batches([4] * (2 * length)), []
    parts = own_gradients(model, everything)
    ddp = DistributedDataParallel(model)

    def counted(state: Any, bucket: torch.distributed.GradBucket) -> torch.futures.Future[Tensor]:
        reduces.append(1)
        return allreduce_hook(state, bucket)

    ddp.register_comm_hook(None, counted)
    answer(ddp, class_loss, everything[rank * length : (rank + 1) * length])
    return gradient_of(model), parts, len(reduces)


def no_sync(answer: Any) -> str:
    try:  # spare an untouched exercise the seconds that it takes to start the ranks
        answer(classifier(), class_loss, batches([4]))
    except AttributeError as error:
        if "no_sync" not in str(error):
            raise
    with Workers(2, "cpu") as workers:
        for length in (4, 3):
            (gradient, parts, reduces), (other, _, _) = workers.run(_on_a_rank, answer, length, timeout=60)
            if reduces == 0:
                raise Wrong("1 all-reduce", 0, "The ranks never meet. The last micro-batch must run outside no_sync.")
            if reduces > 1:
                cause = "DDP decides in the forward pass whether to synchronise, so no_sync must wrap that too."
                raise Wrong(f"1 all-reduce for {length} micro-batches", reduces, cause)
            if not close(gradient, other):
                cause = "Gradient was added after the exchange. It must come with the last micro-batch."
                raise Wrong("the same gradient on both ranks", "a different one on each", cause)
            if close(gradient, 2 * torch.stack(parts).mean(0)):
                cause = (
                    "With each loss divided by len(window), DDP's average is already right: no world size is needed."
                )
                raise Wrong("the big batch's gradient", "twice that", cause)
            require_weights(gradient, parts, [1 / len(parts)] * len(parts))
    return "One all-reduce a window, on two real ranks."


def weight(answer: Any) -> str:
    for count, total, ranks in ((30, 200, 2), (7, 90, 4), (5, 5, 1)):
        got, right = answer(count, total, ranks), ranks * count / total
        if got is None or not close(got, right):
            cause = "Start from the micro-batch's share of all ranks' tokens, then undo DDP's average."
            if got is not None and close(got, count / total):
                cause = "Those weights add up to 1, and then DDP divides by the number of ranks as well."
            raise Wrong(f"{right:.4g} for {count} tokens of {total} on {ranks} ranks", got, cause)
    return "The factor cancels DDP's average, and each token is left with 1 / total."


EXERCISES: dict[str, Check] = {"08-no-sync": no_sync, "08-weight": weight}
