"""The ranks of DistributedDataParallel.

Every forward pass runs under `no_sync`. DDP's reducer is armed just before a rank's last backward pass, so that the
all-reduce overlaps it. An extra backward pass gives zeros to the parameters that the last one doesn't reach, and to
all parameters of a rank without labels. Without that, the all-reduce would never end.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from accumlab._torch_private import ddp_empty_forward, ddp_join_remaining, ddp_reset
from accumlab.exact.errors import NotExactError
from accumlab.exact.ranks import Group


class Replicated(Group):
    def __init__(self, model: nn.Module, wrappers: Sequence[DistributedDataParallel]) -> None:
        if any(ddp.static_graph for ddp in wrappers):
            raise NotExactError("DistributedDataParallel(static_graph=True) can't run under no_sync: turn it off")
        if any(ddp.process_group is not wrappers[0].process_group for ddp in wrappers):
            raise NotExactError("these DistributedDataParallel models have different process groups: give them one")
        super().__init__(tuple(dist.get_process_group_ranks(wrappers[0].process_group)))
        self.trained = {ddp: _trained(ddp) for ddp in wrappers}
        self.synchronised = {id(parameter) for parameters in self.trained.values() for parameter in parameters}
        self.syncing = [ddp for ddp in wrappers if ddp.require_backward_grad_sync]  # not under the caller's no_sync
        self.armed: list[DistributedDataParallel] = []
        modules = list(model.modules())
        self.meets_in_forward = any(isinstance(m, nn.SyncBatchNorm) and m.training for m in modules)
        self.sparse = {id(m.weight) for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}

    def require_equal_passes(self, passes: Sequence[int]) -> None:
        if self.meets_in_forward and len(set(passes)) > 1:
            raise NotExactError(
                "SyncBatchNorm makes the ranks meet in every forward pass, and they have different numbers of "
                "micro-batches with labels: make those equal, or use GroupNorm"
            )

    @contextmanager
    def set_up_for_window(self) -> Iterator[None]:
        with ExitStack() as stack:
            for ddp in self.trained:
                stack.enter_context(ddp.no_sync())
                # A window's first forward pass may broadcast buffers, and a rank without labels makes none.
                ddp_empty_forward(ddp, torch.zeros(()))
            try:
                yield
            except Exception:
                for ddp in self.armed:
                    ddp_reset(ddp)
                raise

    def synchronise(self, last_backward: Callable[[], None] | None = None, may_overlap: bool = True) -> None:
        # A second series of collectives would fall between the buckets in an order that may differ between ranks.
        is_alone = len(self.syncing) == 1 and not self.meets_in_forward
        if last_backward and not (may_overlap and is_alone and not self.sparse):
            last_backward()
            last_backward = None
        for ddp in self.syncing:
            # A rank that has failed can still send this, but may have no memory left to join an all-reduce.
            self.meet("all-reduce")
            self.gather_at_end(self._all_reduce(ddp, last_backward), partial(_drop_unused, self.trained[ddp]))

    def _all_reduce(self, ddp: DistributedDataParallel, last_backward: Callable[[], None] | None) -> list[bool]:
        """Average the gradient, during the last backward pass if one is given. Return which parameters were used."""
        parameters = self.trained[ddp]
        had_gradient = [parameter.grad is not None for parameter in parameters]
        self._arm(ddp)
        with _noting_arrivals(parameters) as arrived:
            try:
                if last_backward:
                    last_backward()
                used = [had or arrived.get(id(p), False) for p, had in zip(parameters, had_gradient, strict=True)]
                if missed := [parameter for parameter in parameters if id(parameter) not in arrived]:
                    self._touch(missed).backward()
            except Exception:
                ddp_join_remaining(ddp, arrived.keys())  # the other ranks are waiting in those all-reduces
                raise
        return used

    def _arm(self, ddp: DistributedDataParallel) -> None:
        self.armed.append(ddp)
        # DDP looks for unused parameters in the output's graph, and here every parameter will get a gradient.
        output = [p.view_as(p) for p in self.trained[ddp]] if ddp.find_unused_parameters else []
        ddp.require_backward_grad_sync = True
        ddp_empty_forward(ddp, output)
        ddp.require_backward_grad_sync = False

    def _touch(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return a scalar whose backward adds 0 to each parameter's gradient, in the layout that DDP expects of it."""
        parts = [
            F.embedding(p.new_empty(0, dtype=torch.long), p, sparse=True) if id(p) in self.sparse else p
            for p in parameters
        ]
        return torch.stack([part.sum().real.float().to(parts[0].device) for part in parts]).sum() * 0


def _drop_unused(parameters: Sequence[Tensor], used: Sequence[list[bool]]) -> None:
    """Leave `.grad` None where no rank gave a gradient, as the big batch does. Optimizers treat 0 differently."""
    for parameter, *by_rank in zip(parameters, *used, strict=True):
        if not any(by_rank):
            parameter.grad = None


def _trained(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    named = ddp.module.named_parameters()
    return [parameter for name, parameter in named if parameter.requires_grad and name not in ddp.parameters_to_ignore]


@contextmanager
def _noting_arrivals(parameters: Sequence[Tensor]) -> Iterator[dict[int, bool]]:
    """Yield, by id, each parameter that backward has handed to DDP's reducer, and whether it had a gradient then."""
    arrived: dict[int, bool] = {}

    def note(parameter: Tensor) -> Callable[..., None]:
        return lambda _, given: arrived.update({id(parameter): given[0] is not None})

    with ExitStack() as hooks:
        for parameter in parameters:  # on the node, so as to run just after the reducer's own hook
            hooks.enter_context(get_gradient_edge(parameter).node.register_hook(note(parameter)))
        yield arrived
