"""The way that every micro-batch takes through the model: its BatchNorm calls, and the cuts between them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accumlab._device import RandomState
from accumlab._nodes import walk
from accumlab._patching import replaced
from accumlab._torch_private import Node, version
from accumlab._training import LossFn
from accumlab.exact.batchnorm.sites import Call, Intercept, Site, inside_checkpoint
from accumlab.exact.errors import NotExactError
from accumlab.exact.plan import Plan

SAMPLED = 64  # numbers of a call's input that are kept, to see whether a later pass repeats it
Visit = Callable[[Site, Tensor, Call], Tensor]
AtCut = Callable[["KeptLayer", Tensor], Tensor]


class KeptLayer:
    """A cut: a kept layer's output, through which alone the earlier BatchNorm calls reach the loss.

    With each micro-batch's output kept here, a pass can start at the cut. With its gradient kept, a pass can end there.
    Both are kept in host memory.
    """

    def __init__(self, name: str, position: int) -> None:
        self.name, self.position = name, position  # that many BatchNorm calls come before it
        self.is_overwritten = False  # what follows works in place
        self.layouts: dict[int, tuple[torch.Size, torch.dtype, torch.device]] = {}
        self.outputs: dict[int, tuple[Tensor, RandomState]] = {}
        self.gradients: dict[int, Tensor | None] = {}

    def keep_output(self, index: int, output: Tensor, random: RandomState) -> None:
        self.outputs[index] = output.detach().to("cpu", copy=True), random

    def resume(self, index: int) -> Tensor:
        output, random = self.outputs[index]
        random.restore()  # the skipped layers would have drawn some
        return output.to(self.layouts[index][2], copy=self.is_overwritten)

    def placeholder(self, index: int) -> Tensor:
        """Return zeros for a layer that is skipped. Only more skipped layers will see them."""
        shape, dtype, device = self.layouts[index]
        zeros = torch.zeros((), dtype=dtype, device=device).expand(shape)
        return zeros.clone() if self.is_overwritten else zeros

    def keep_gradient(self, index: int, gradient: Tensor | None) -> None:
        self.gradients[index] = None if gradient is None else gradient.cpu()

    def seeded(self, index: int, output: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the output with its kept gradient, which stands for the rest of the model in a backward pass."""
        gradient = self.gradients[index]
        return [] if gradient is None else [(output, gradient.to(output.device))]


class KeptLayerCheck:
    """Follows a micro-batch's first pass, and refuses if some gradient goes round a cut."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.sites: list[Node] = []
        self.cuts: list[tuple[KeptLayer, Node, Tensor]] = []

    def note_site(self, output: Tensor) -> Tensor:
        self.sites.append(output.grad_fn)
        return output

    def note_cut(self, cut: KeptLayer, output: Tensor) -> Tensor:
        output = output.clone()  # gives the cut a node and a version counter of its own
        cut.layouts[self.index] = output.shape, output.dtype, output.device
        self.cuts.append((cut, output.grad_fn, output))
        return output

    def finish(self, losses: Sequence[Tensor]) -> None:
        for cut, node, output in self.cuts:
            cut.is_overwritten |= version(output) > 0
            reached = walk((loss.grad_fn for loss in losses), avoiding=node)
            if not set(reached).isdisjoint(self.sites[: cut.position]):
                raise not_a_cut(f"`{cut.name}`")
        self.sites, self.cuts = [], []


def not_a_cut(layer: str) -> NotExactError:
    return NotExactError(
        f"exact_batchnorm can't be exact with keep_outputs, because a value goes round {layer}, as through a skip "
        "connection or an auxiliary head: keep only layers whose output is all that the rest of the model needs"
    )


class StopPass(BaseException):
    """Ends a forward pass early. Not an Exception, so that the model's own handlers let it through."""


class ForwardTrace:
    def __init__(self, plan: Plan, loss_fn: LossFn, kept: Sequence[nn.Module]) -> None:
        self.plan, self.loss_fn = plan, loss_fn
        self.kept = {module: name for name, module in plan.model.named_modules() if module in kept}
        self.sites: list[Site] = []
        self.cuts: list[KeptLayer] = []
        self.settled = 0  # the number of calls whose statistics are known
        # By micro-batch and call, a few numbers of the call's input, from the first pass in which that was final.
        self.inputs: dict[tuple[int, int], Tensor] = {}
        self.repeats: list[tuple[Tensor, Tensor]] = []  # those, each with a later pass's, which has to be the same

    def before(self, position: int) -> KeptLayer | None:
        return next((cut for cut in reversed(self.cuts) if cut.position <= position), None)

    def after(self, position: int) -> KeptLayer | None:
        return next((cut for cut in self.cuts if cut.position > position), None)

    def start(self, position: int) -> KeptLayer | None:
        """Return the last cut before that call from which a pass can start."""
        return next((cut for cut in reversed(self.cuts) if cut.position <= position and cut.outputs), None)

    def forget(self, after: int) -> None:
        """Free what passes for the calls before that one won't need."""
        for cut in self.cuts:
            if cut.position > after:
                cut.outputs.clear()
                if cut is not self.after(after) or after < 0:
                    cut.gradients.clear()

    def note_input(self, index: int, position: int, x: Tensor) -> None:
        if position <= self.settled:
            row = x.detach()[-1].flatten()
            sample = row[:: 1 + len(row) // SAMPLED].clone()
            if (first := self.inputs.setdefault((index, position), sample)) is not sample:
                self.repeats.append((first, sample))

    def follow(
        self,
        index: int,
        visit: Visit,
        at_cut: AtCut | None = None,
        start: KeptLayer | None = None,
        discover: bool = False,
    ) -> Any:
        """Run loss_fn on one micro-batch from `start` on, with `visit` in place of each BatchNorm call."""
        walker = _Walker(self, index, visit, at_cut, start, discover)
        torch.clear_autocast_cache()  # a cast that was cached under no_grad would cut the gradient
        with ExitStack() as stack, Intercept(walker.normalise) as intercept:
            for module, name in self.kept.items():  # a hook could change a layer's output, but not spare its work
                stack.enter_context(replaced(module, "forward", partial(walker.run_layer, name, module.forward)))
            losses = self.loss_fn(self.plan.model, self.plan.batches[index])
        if (walker.position, walker.place) != (len(self.sites), len(self.cuts)):
            raise calls_differ()
        if any(id(site.call.running_mean) in intercept.statistics_read for site in self.sites):
            raise NotExactError("exact_batchnorm can't run one BatchNorm in both train and eval mode: use a copy")
        if discover and (unused := set(self.kept.values()) - {cut.name for cut in self.cuts}):
            raise ValueError(
                f"keep_outputs has `{min(unused)}`, which is never called, or only inside another kept layer; "
                "list layers that run one after another"
            )
        return losses


@dataclass
class _Walker:
    """Where one forward pass has got to."""

    trace: ForwardTrace
    index: int
    visit: Visit
    at_cut: AtCut | None
    start: KeptLayer | None  # None once it has been reached
    discover: bool
    position: int = 0  # among the BatchNorm calls
    place: int = 0  # among the cuts
    is_inside: bool = False  # a kept layer

    def normalise(self, x: Tensor, call: Call) -> Tensor:
        sites = self.trace.sites
        if self.start:
            return x  # a placeholder
        if self.discover:
            sites.append(Site(x, call))
        if self.position == len(sites) or not sites[self.position].matches(x, call):
            raise calls_differ()
        self.trace.note_input(self.index, self.position, x)
        self.position += 1
        return self.visit(sites[self.position - 1], x, call)

    def run_layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_inside:
            return forward(*args, **kwargs)
        if self.start:
            return self._skip(self._next_cut(name))
        self.is_inside = True
        output = forward(*args, **kwargs)
        self.is_inside = False
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise ValueError(f"keep_outputs has `{name}`, which must return one floating-point tensor; leave it out")
        if self.discover:
            if inside_checkpoint():
                raise NotExactError(f"keep_outputs has `{name}`, which is checkpointed: leave it out")
            self.trace.cuts.append(KeptLayer(name, self.position))
        cut = self._next_cut(name)
        if cut.position != self.position:
            raise calls_differ()
        return self.at_cut(cut, output) if self.at_cut else output

    def _next_cut(self, name: str) -> KeptLayer:
        cuts = self.trace.cuts
        if self.place == len(cuts) or cuts[self.place].name != name:
            raise calls_differ()
        self.place += 1
        return cuts[self.place - 1]

    def _skip(self, cut: KeptLayer) -> Tensor:
        if cut is not self.start:
            return cut.placeholder(self.index)
        self.start, self.position = None, cut.position
        return cut.resume(self.index)


def calls_differ() -> NotExactError:
    return NotExactError(
        "exact_batchnorm can't be exact, because the BatchNorm calls differ between micro-batches: make every "
        "micro-batch take the same path through the model, or use GroupNorm"
    )
