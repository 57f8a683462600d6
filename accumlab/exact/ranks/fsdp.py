"""The ranks of FSDP2 (`fully_shard`).

FSDP gathers a unit's parameters in every pass and scatters its gradient after it, and each of those needs all ranks.
So the ranks meet before each one, and say which they need. A rank that needs another, or has run out of micro-batches,
serves it: it sends its shard, or zeros for a gradient. No rank makes a pass that it wouldn't make alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accumlab._torch_private import fsdp_end_backward, fsdp_groups, fsdp_start
from accumlab.exact.errors import NotExactError
from accumlab.exact.ranks import Group, Message


class Sharded(Group):
    def __init__(self, model: nn.Module, units: Sequence[Any], keep_sharded: bool) -> None:
        if not hasattr(units[0], "reset_iter_state"):
            raise NotExactError("this torch's fully_shard can't recover from a failed pass: use torch 2.13, or DDP")
        self.keep_sharded = keep_sharded
        self.parts = list({part.identity: part for unit in units for part in fsdp_groups(unit)}.values())
        members = {part.ranks for part in self.parts}
        if len(members) != 1:
            raise NotExactError("the model's fully_shard units don't span the same ranks: give them all one mesh")
        for part in self.parts:
            if setting := part.unsupported():
                raise NotExactError(f"fully_shard with {setting} is not supported: leave that out")
        super().__init__(members.pop())
        self.roots = _outermost(model, units)
        # FSDP picks its roots in a first forward pass, and a rank without labels makes none.
        if not all(map(fsdp_start, self.roots)):
            raise NotExactError("`model` is only a part of what fully_shard has wrapped: pass the outermost module")
        for part in self.parts:
            part.prepare()
        self.synchronised = {id(parameter) for part in self.parts for parameter in part.parameters()}

    def gather_parameters(self) -> None:
        for root in self.roots:
            root.unshard()

    def summed_in(self, parameters: Sequence[Tensor]) -> set[torch.dtype]:
        unreduced = set() if self.keep_sharded else {part.unreduced_dtype() for part in self.parts}
        return {dtype for dtype in unreduced if dtype} or super().summed_in(parameters)

    @contextmanager
    def set_up_for_window(self) -> Iterator[None]:
        with ExitStack() as stack:
            for place, part in enumerate(self.parts):
                part.set_reducing(self.keep_sharded, stack)
                part.announce(partial(self._need, "gather", place), partial(self._need, "reduce", place), stack)
            try:
                yield
            except BaseException:
                for root in self.roots:
                    root.reset_iter_state()
                for part in self.parts:
                    part.drop_unreduced()
                raise

    def synchronise(self, last_backward: Callable[[], None] | None = None, may_overlap: bool = True) -> None:
        super().synchronise(last_backward)
        if not self.keep_sharded:
            self.meet("reduce the rest")  # all at once, or a rank that ended early would cause a reduction of its own
        with ExitStack() as stack:
            for part in self.parts:
                part.set_reducing(True, stack)
            self._end_backward()
        self.gather_at_end(None, self._end_backward)  # on a GPU, this waits for what the rank has served meanwhile

    def _end_backward(self, *_: Any) -> None:
        for root in self.roots:
            fsdp_end_backward(root)

    def exchange(self, own: Message) -> list[Message]:
        """Serve what other ranks need, lowest rank first, until it is this message's turn."""
        while True:
            messages = super().exchange(own)
            needs = [message for message in messages if isinstance(message.topic, tuple)]
            if not needs:
                return messages
            alike = [need for need in needs if need.topic == needs[0].topic]
            if own.topic == needs[0].topic:
                return alike
            kind, place = needs[0].topic
            if kind == "gather":
                self.parts[place].serve_gather()
            else:
                self.parts[place].serve_reduce(_union(alike))

    def _need(self, kind: str, place: int, with_gradient: Sequence[int] = ()) -> set[int]:
        """Wait until all ranks will join a collective. Return the parameters that have a gradient on some rank."""
        return _union(self.exchange(Message((kind, place), with_gradient)))


def _union(needs: Sequence[Message]) -> set[int]:
    return {index for need in needs for index in need.value}


def _outermost(module: nn.Module, units: Sequence[Any]) -> list[Any]:
    if module in units:
        return [module]
    return list(dict.fromkeys(unit for child in module.children() for unit in _outermost(child, units)))
