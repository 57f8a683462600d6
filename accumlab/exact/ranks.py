"""One window over the ranks of DistributedDataParallel.

Every micro-batch runs under `no_sync`. The ranks then agree that all went well, and only then does one empty backward
pass set off DDP's own all-reduce. Syncing in the last real backward would overlap the two, but a rank that raised
there, or had no labels, would leave the others waiting for ever.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from accumlab._torch_private import ddp_empty_forward
from accumlab._types import Batch, Count
from accumlab.exact.refusals import NotExactError
from accumlab.exact.window import as_list, counts_of, shares


class Ranks:
    def __init__(self, model: nn.Module) -> None:
        self.wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.group = self.wrappers[0].process_group
        self.size = dist.get_world_size(self.group)
        self.device = next(self.wrappers[0].parameters()).device
        self.syncs_in_forward = any(isinstance(m, nn.SyncBatchNorm) and m.training for m in model.modules())
        self._refuse_unsupported(model)

    def _refuse_unsupported(self, model: nn.Module) -> None:
        if any(ddp.static_graph for ddp in self.wrappers):
            raise NotExactError("DistributedDataParallel(static_graph=True) can't run under no_sync: turn it off")
        if any(ddp.process_group is not self.group for ddp in self.wrappers):
            raise NotExactError("these DistributedDataParallel models have different process groups: give them one")
        synced = {
            id(parameter)
            for ddp in self.wrappers
            for name, parameter in ddp.module.named_parameters()
            if name not in ddp.parameters_to_ignore
        }
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and id(parameter) not in synced:
                raise NotExactError(
                    f"`{name}` is trained but no DistributedDataParallel synchronises it, so each rank would get "
                    "a gradient of its own: wrap it too, or freeze it"
                )

    def agree_on_weights(self, window: Iterable[Batch], count: Count) -> tuple[list[Batch], list[float]]:
        batches, counts, failure = [], [], None
        try:
            batches = as_list(window)
            counts = counts_of(batches, count)
        except Exception as error:
            failure = error
        table = self._gather([sum(counts), sum(map(bool, counts))], failure)
        if self.syncs_in_forward and len(set(table[:, 1].tolist())) > 1:
            raise NotExactError(
                "SyncBatchNorm makes the ranks meet in every forward pass, and they have different numbers of "
                "micro-batches with labels: make those equal, or use GroupNorm"
            )
        # DDP averages over the ranks, and the shares already add up to 1 over all of them.
        return batches, [share * self.size for share in shares(counts, table[:, 0].sum().item())]

    def run(self, back_propagate: Callable[[], Tensor], scaler: torch.amp.GradScaler | None) -> Tensor:
        loss, failure = torch.zeros(()), None
        with ExitStack() as stack:
            for ddp in self.wrappers:
                stack.enter_context(ddp.no_sync())
                # A window's first forward pass may broadcast buffers, and a rank without labels makes none.
                ddp_empty_forward(ddp, torch.zeros(()))
            try:
                loss = back_propagate()
            except Exception as error:
                failure = error
        table = self._gather([loss.item(), *(parameter.grad is not None for parameter in self.trained)], failure)

        for ddp in self.wrappers:
            ddp_empty_forward(ddp, _touch(ddp)).backward()
        for parameter, used in zip(self.trained, table[:, 1:].any(0).tolist(), strict=True):
            if not used:  # the big batch leaves these None, and optimizers treat None and 0 differently
                parameter.grad = None
        if scaler is not None:
            scaler.scale(torch.zeros((), device=self.device))  # starts the scaler on a rank that had no labels
        return table[:, 0].mean().to(self.device, torch.promote_types(self.trained[0].dtype, torch.float32))

    def _gather(self, numbers: Sequence[float], failure: Exception | None) -> Tensor:
        """A row of numbers from each rank. If any rank has failed, all of them raise."""
        mine = torch.tensor([failure is not None, *numbers], dtype=torch.float64, device=self.device)
        rows = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(rows, mine, group=self.group)
        if failure is not None:
            raise failure
        table = torch.stack(rows).cpu()
        if failed := table[:, 0].nonzero().flatten().tolist():
            raise ValueError(f"the window failed on rank {', '.join(map(str, failed))}: see the error raised there")
        return table[:, 1:]


def _touch(ddp: DistributedDataParallel) -> Tensor:
    """A scalar whose backward adds 0 to every parameter's gradient, in the layout that DDP expects of it."""
    sparse = {id(m.weight) for m in ddp.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
    parts = [
        F.embedding(p.new_empty(0, dtype=torch.long), p, sparse=True) if id(p) in sparse else p
        for p in ddp.parameters()
        if p.requires_grad
    ]
    return torch.stack([part.sum().real.float().to(parts[0].device) for part in parts]).sum() * 0
