"""The way that every micro-batch takes through the model: its BatchNorm calls, and the layers that are kept."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accumlab._device import RandomState
from accumlab._patching import replaced
from accumlab._training import LossFn
from accumlab.exact.batchnorm.sites import BatchNormSite, Call, Intercept, inside_checkpoint
from accumlab.exact.errors import NotExactError
from accumlab.exact.plan import Plan
from accumlab.exact.separation import watched_loss

SAMPLED = 64  # numbers of a call's input that are kept, to see whether a later pass repeats it
Visit = Callable[[BatchNormSite, Tensor, Call], Tensor]
AtKept = Callable[["KeptLayer", Tensor], Tensor]


class KeptLayer:
    """A layer of `keep_outputs`. The earlier BatchNorm calls reach the loss only through its output.

    With each micro-batch's output kept here, a pass can start at the layer. With its gradient kept, a pass can end
    there. Both are kept in host memory.
    """

    def __init__(self, name: str, position: int) -> None:
        self.name, self.position = name, position  # that many BatchNorm calls come before it
        self.is_overwritten = False  # what follows works in place
        self.layouts: dict[int, tuple[torch.Size, torch.dtype, torch.device]] = {}
        self.outputs: dict[int, tuple[Tensor, RandomState]] = {}
        self.gradients: dict[int, Tensor | None] = {}

    def resume(self, index: int) -> Tensor:
        output, random = self.outputs[index]
        random.restore()  # the skipped layers would have drawn some
        return output.to(self.layouts[index][2], copy=self.is_overwritten)

    def placeholder(self, index: int) -> Tensor:
        """Return zeros for a layer that is skipped. Only more skipped layers will see them."""
        shape, dtype, device = self.layouts[index]
        zeros = torch.zeros((), dtype=dtype, device=device).expand(shape)
        return zeros.clone() if self.is_overwritten else zeros


def bypassed(layer: str) -> NotExactError:
    return NotExactError(
        f"exact_batchnorm can't be exact with keep_outputs, because a value goes round {layer}, as through a skip "
        "connection or an auxiliary head: keep only layers whose output is all that the rest of the model needs"
    )


class StopPass(BaseException):
    """Ends a forward pass early. Not an Exception, so that the model's own handlers let it through."""


class ForwardTrace:
    """Runs forward passes, and raises if one calls other BatchNorm or kept layers than the first did."""

    def __init__(self, plan: Plan, loss_fn: LossFn, keep_outputs: Sequence[nn.Module], count: float) -> None:
        """`count` is the first micro-batch's."""
        self.plan, self.loss_fn, self.count = plan, loss_fn, count
        self.names = {module: name for name, module in plan.model.named_modules() if module in keep_outputs}
        self.sites: list[BatchNormSite] = []
        self.kept_layers: list[KeptLayer] = []
        # By micro-batch and call, a few numbers of the call's input, from the first pass in which that was final.
        self.inputs: dict[tuple[int, int], Tensor] = {}
        self.repeats: list[tuple[Tensor, Tensor]] = []  # those, each with a later pass's, which has to be the same

    def before(self, position: int) -> KeptLayer | None:
        """Return the last kept layer before that call."""
        return next((kept for kept in reversed(self.kept_layers) if kept.position <= position), None)

    def after(self, position: int) -> KeptLayer | None:
        """Return the first kept layer after that call."""
        return next((kept for kept in self.kept_layers if kept.position > position), None)

    def start(self, position: int) -> KeptLayer | None:
        """Return the last kept layer before that call from which a pass can start."""
        return next((kept for kept in reversed(self.kept_layers) if kept.position <= position and kept.outputs), None)

    def forget(self, after: int) -> None:
        """Free the stored outputs and gradients that no BatchNorm call before `after` needs. -1 frees them all."""
        for kept in self.kept_layers:
            if kept.position > after:
                kept.outputs.clear()
                if kept is not self.after(after) or after < 0:
                    kept.gradients.clear()

    def note_input(self, index: int, position: int, x: Tensor) -> None:
        """Keep a few numbers of a call's input, to see whether later passes repeat them."""
        if position == 0 or self.sites[position - 1].mean_and_variance:
            row = x.detach()[-1].flatten()
            sample = row[:: 1 + len(row) // SAMPLED].clone()
            if (first := self.inputs.setdefault((index, position), sample)) is not sample:
                self.repeats.append((first, sample))

    def follow(
        self,
        index: int,
        visit: Visit,
        at_kept: AtKept | None = None,
        start: KeptLayer | None = None,
        discover: bool = False,
    ) -> Any:
        """Run loss_fn on one micro-batch from `start` on, with `visit` in place of each BatchNorm call."""
        walker = _Walker(self, index, visit, at_kept, start, discover)
        torch.clear_autocast_cache()  # a cast that was cached under no_grad would cut the gradient
        with ExitStack() as stack, Intercept(walker.normalise) as intercept:
            for module, name in self.names.items():  # a hook could change a layer's output, but not spare its work
                stack.enter_context(replaced(module, "forward", partial(walker.run_layer, name, module.forward)))
            if discover:
                losses = watched_loss(self.plan, self.loss_fn, self.plan.batches[index], self.count)
            else:
                losses = self.loss_fn(self.plan.model, self.plan.batches[index])
        if (walker.position, walker.place) != (len(self.sites), len(self.kept_layers)):
            raise calls_differ()
        if any(id(site.call.running_mean) in intercept.statistics_read for site in self.sites):
            raise NotExactError("exact_batchnorm can't run one BatchNorm in both train and eval mode: use a copy")
        if discover and (unused := set(self.names.values()) - {kept.name for kept in self.kept_layers}):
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
    at_kept: AtKept | None
    start: KeptLayer | None  # None once it has been reached
    discover: bool
    position: int = 0  # among the BatchNorm calls
    place: int = 0  # among the kept layers
    is_inside: bool = False  # a kept layer

    def normalise(self, x: Tensor, call: Call) -> Tensor:
        sites = self.trace.sites
        if self.start:
            return x  # a placeholder
        if self.discover:
            sites.append(BatchNormSite(x, call))
        if self.position == len(sites) or not sites[self.position].matches(x, call):
            raise calls_differ()
        self.trace.note_input(self.index, self.position, x)
        self.position += 1
        return self.visit(sites[self.position - 1], x, call)

    def run_layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_inside:
            return forward(*args, **kwargs)
        if self.start:
            return self._skip(self._next_kept(name))
        self.is_inside = True
        output = forward(*args, **kwargs)
        self.is_inside = False
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise ValueError(f"keep_outputs has `{name}`, which must return one floating-point tensor; leave it out")
        if self.discover:
            if inside_checkpoint():
                raise NotExactError(f"keep_outputs has `{name}`, which is checkpointed: leave it out")
            self.trace.kept_layers.append(KeptLayer(name, self.position))
        kept = self._next_kept(name)
        if kept.position != self.position:
            raise calls_differ()
        return self.at_kept(kept, output) if self.at_kept else output

    def _next_kept(self, name: str) -> KeptLayer:
        kept_layers = self.trace.kept_layers
        if self.place == len(kept_layers) or kept_layers[self.place].name != name:
            raise calls_differ()
        self.place += 1
        return kept_layers[self.place - 1]

    def _skip(self, kept: KeptLayer) -> Tensor:
        if kept is not self.start:
            return kept.placeholder(self.index)
        self.start, self.position = None, kept.position
        return kept.resume(self.index)


def calls_differ() -> NotExactError:
    return NotExactError(
        "exact_batchnorm can't be exact, because the BatchNorm calls differ between micro-batches: make every "
        "micro-batch take the same path through the model, or use GroupNorm"
    )
