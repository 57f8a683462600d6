"""The big batch's gradient through train-mode BatchNorm, one micro-batch at a time.

With x̂ = (x - mean) / std and y = weight * x̂ + bias, the gradient through BatchNorm is

    dx = weight / std * (dy - average(dy) - x̂ * average(dy * x̂))

The first term is what eval-mode BatchNorm gives. All that ties the samples together is four averages a channel: mean,
variance, and the two above. So take a pass for each call to find the first two, front to back; a pass for each to find
the others, back to front; and a last pass that fills `.grad`. With `keep_outputs`, a pass runs only the stretch
around its call.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from accumlab._device import RandomState, replayable_dropout
from accumlab._nodes import walk
from accumlab._torch_private import BatchNorm, Node, eager_only, is_compiled, version
from accumlab._training import LossFn, uses_batch_statistics
from accumlab.exact.batchnorm.forward import ForwardTrace, KeptLayer, StopPass, bypassed, calls_differ
from accumlab.exact.batchnorm.sites import BatchNormSite, Call, Correction, inside_checkpoint, statistics
from accumlab.exact.errors import NotExactError
from accumlab.exact.plan import Plan, WeightedLosses, autocast_off, weighted_sum
from accumlab.exact.ranks.fsdp import Sharded
from accumlab.exact.replay import Replay, nearly_equal
from accumlab.exact.terms import Terms
from accumlab.trace.events import exact_window


def run(plan: Plan, terms: Terms, loss_fn: LossFn, keep_outputs: Sequence[nn.Module]) -> None:
    """Add the big batch's gradient to `.grad`, and move the running statistics as the big batch would."""
    trace = ForwardTrace(plan, loss_fn, keep_outputs, max(terms.counts[0].values()))
    replay = Replay(plan, "exact_batchnorm")
    # A compiled function inside loss_fn would hide its calls.
    with exact_window(), eager_only(), replayable_dropout(plan.model):
        passes = _Passes(plan, terms, trace, replay)
        for index in passes.indices:
            passes.survey(index)
        passes.agree_on_sites()
        after = RandomState(replay.devices)
        for position, site in enumerate(trace.sites):
            if position:
                passes.gather_statistics(position)
            site.finish_statistics(plan.ranks)
            passes.require_repeats()
        if trace.sites:
            passes.check_shortcuts()
        for position, site in reversed(list(enumerate(trace.sites))):
            if site.needs_gradient:
                passes.gather_gradient(position)
                passes.require_repeats()
        trace.forget(after=-1)
        plan.backward_each(passes.objective, passes.indices)
        replay.end()
        passes.require_repeats()
        for site in trace.sites:
            site.update_running_statistics()
        after.restore()


class _Passes:
    """The passes over the window."""

    def __init__(self, plan: Plan, terms: Terms, trace: ForwardTrace, replay: Replay) -> None:
        self.plan, self.terms, self.trace, self.replay = plan, terms, trace, replay
        self.indices = range(len(plan.batches))
        self.probe_batch = terms.labelled[0] if terms.labelled else 0  # the micro-batch on which shortcuts are checked
        self.probed: list[Tensor] = []  # its own statistics at each call but the first

    def survey(self, index: int) -> None:
        """Run a micro-batch's whole first pass: find the calls, fix the random numbers, and observe the first call.

        Refuse if some gradient goes round a kept layer.
        """
        plan, sites = self.plan, self.trace.sites
        buffers = {id(buffer) for _, _, buffer in plan.buffers}
        site_nodes: list[Node] = []
        kept_outputs: list[tuple[KeptLayer, Node, Tensor]] = []

        def visit(site: BatchNormSite, x: Tensor, call: Call) -> Tensor:
            if inside_checkpoint():
                raise NotExactError(
                    "exact_batchnorm can't reach a checkpointed BatchNorm (or one inside a custom autograd Function): "
                    "drop the checkpoint, and use smaller micro-batches to save the memory"
                )
            if call.running_mean is not None and id(call.running_mean) not in buffers:
                raise NotExactError("loss_fn runs a BatchNorm that isn't in `model`: put both in an nn.ModuleList")
            site.needs_gradient |= x.requires_grad and torch.is_grad_enabled()
            if site is sites[0]:
                site.observe(x)
            output = site.normalise(x, call.weight, call.bias)
            site_nodes.append(output.grad_fn)
            return output

        def at_kept(kept: KeptLayer, output: Tensor) -> Tensor:
            output = output.clone()  # gives the output a node and a version counter of its own
            kept.layouts[index] = output.shape, output.dtype, output.device
            kept_outputs.append((kept, output.grad_fn, output))
            return output

        with self.replay.first(index):
            losses = self.trace.follow(index, visit, at_kept, discover=index == 0)
        roots = self.terms.by_key(losses).values()
        plan.require_synchronised(plan.inspect_graph(roots))
        for kept, node, output in kept_outputs:
            kept.is_overwritten |= version(output) > 0
            reached = walk((root.grad_fn for root in roots), avoiding=node)
            if not set(reached).isdisjoint(site_nodes[: kept.position]):
                raise bypassed(f"`{kept.name}`")

    def require_repeats(self) -> None:
        """Refuse inputs that changed between passes. Comparing at every call would make the host wait."""
        if repeats := self.trace.repeats:
            first, again = (torch.cat([part.cpu() for part in side]) for side in zip(*repeats, strict=True))
            self.replay.require_same([first], [again])
            repeats.clear()

    def agree_on_sites(self) -> None:
        sites = self.trace.sites
        places = {id(tensor): place for place, tensor in enumerate(self.plan.parameters)}
        names = [(site.channels, places.get(id(site.call.weight))) for site in sites]
        by_rank = self.plan.ranks.gather((names, [site.needs_gradient for site in sites]))
        if any(other != names for other, _ in by_rank):
            raise calls_differ()
        for position, site in enumerate(sites):
            site.needs_gradient = any(needs[position] for _, needs in by_rank)

    def gather_statistics(self, position: int) -> None:
        """Find one call's statistics, in passes that stop there. Keep the last output before it, now final."""
        target, start, latest = self.trace.sites[position], self.trace.start(position), self.trace.before(position)

        def visit(site: BatchNormSite, x: Tensor, call: Call) -> Tensor:
            if site is not target:
                return site.normalise(x, call.weight, call.bias)
            own = site.observe(x)
            if index == self.probe_batch:
                self.probed.append(own)
            raise StopPass

        def at_kept(kept: KeptLayer, output: Tensor) -> Tensor:
            if kept is latest:
                kept.outputs[index] = output.detach().to("cpu", copy=True), RandomState(self.replay.devices)
            return output

        for index in self.indices:
            self.replay.rewind(index)
            with torch.no_grad(), suppress(StopPass):
                self.trace.follow(index, visit, at_kept, start)

    def check_shortcuts(self) -> None:
        """Refuse if one micro-batch gives another result when it is run again, or from the last kept layer."""
        trace = self.trace
        found, losses = self._run_probe_batch(None)
        found_again, losses_again = self._run_probe_batch(None)
        self.replay.require_same([*found, *losses], [*found_again, *losses_again])
        if start := trace.start(len(trace.sites)):
            resumed = [*self.probed, *self._run_probe_batch(start)[1]]
            if not all(map(nearly_equal, [*found[1:], *losses], resumed)):
                raise bypassed("one of those layers")

    def _run_probe_batch(self, start: KeptLayer | None) -> tuple[list[Tensor], list[Tensor]]:
        """Return one micro-batch's own statistics at each call, and its losses."""
        found = []

        def visit(site: BatchNormSite, x: Tensor, call: Call) -> Tensor:
            found.append(torch.stack(statistics(x)))
            return site.normalise(x, call.weight, call.bias)

        self.replay.rewind(self.probe_batch)
        part = self.terms.weighted_losses(self.probe_batch, self.trace.follow(self.probe_batch, visit, start=start))
        return found, [loss.detach() for loss, _ in part]

    def gather_gradient(self, position: int) -> None:
        """Find the two averages of the gradient at one call, in passes that go back no further than that."""
        target = self.trace.sites[position]
        sums = target.mean.new_zeros(2, target.channels)
        is_used = False
        for index in self.indices:
            for row, gradient in zip(sums, self._gradient_sums(index, position), strict=True):
                if gradient is not None:
                    row += gradient
                    is_used = True
        used = [part.to(sums.device) for part in self.plan.ranks.gather(sums if is_used else None) if part is not None]
        if used:  # or else the layers before it must keep a .grad of None
            target.set_correction(*torch.stack(used).sum(0))
        self.trace.forget(after=position)

    def _gradient_sums(self, index: int, position: int) -> Sequence[Tensor | None]:
        """Return one micro-batch's sums of dy * x̂ and of dy at this BatchNorm call.

        Also store the gradient at the next kept layer, so that later passes can start there.
        """
        target, following = self.trace.sites[position], self.trace.after(position)
        probes = target.probes()
        roots: list[tuple[Tensor, Tensor | None]] = []

        def visit(site: BatchNormSite, x: Tensor, call: Call) -> Tensor:
            if site is target:
                return site.normalise(x.detach(), *probes[:2])
            if site.correction:
                roots.append((Correction.apply(x, site.correction), None))
            return site.normalise(x, call.weight, call.bias)

        def at_kept(kept: KeptLayer, output: Tensor) -> Tensor:
            if index in kept.gradients:
                if (gradient := kept.gradients[index]) is not None:  # it stands for the rest of the model
                    roots.append((output, gradient.to(output.device)))
                raise StopPass
            if kept is following:
                probes.append(output if output.requires_grad else output.detach().requires_grad_())
                return probes[-1].clone()  # what follows may work in place
            return output

        self.replay.rewind(index)
        with suppress(StopPass):
            losses = self.trace.follow(index, visit, at_kept, self.trace.start(position))
            if part := self.terms.weighted_losses(index, losses):
                roots.append((weighted_sum(part), None))
        gradients = _gradients(roots, probes)
        if following and len(probes) > 2:
            following.gradients[index] = None if gradients[2] is None else gradients[2].cpu()
        return gradients[:2]

    def objective(self, index: int) -> WeightedLosses:
        """Return the micro-batch's part of the loss, and the corrections. Without labels it has only those."""
        zeros: WeightedLosses = []

        def visit(site: BatchNormSite, x: Tensor, call: Call) -> Tensor:
            if site.correction and x.requires_grad and torch.is_grad_enabled():
                zeros.append((Correction.apply(x, site.correction), 1.0))
            return site.normalise(x, call.weight, call.bias)

        self.replay.rewind(index)
        return self.terms.weighted_losses(index, self.trace.follow(index, visit), record=True) + zeros


def _gradients(roots: Sequence[tuple[Tensor, Tensor | None]], probes: list[Tensor]) -> Sequence[Any]:
    roots = [(root, seed) for root, seed in roots if root.requires_grad]
    if not roots:
        return [None] * len(probes)
    outputs, seeds = zip(*roots, strict=True)
    try:
        with autocast_off(probes[0].device.type):
            return torch.autograd.grad(outputs, probes, seeds, allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        raise NotExactError("exact_batchnorm can't cross a reentrant checkpoint: pass use_reentrant=False") from None


def refuse_unsupported(plan: Plan, keep_outputs: Sequence[nn.Module]) -> None:
    """Refuse what exact BatchNorm can't serve, as far as that shows before a pass."""
    if isinstance(plan.ranks, Sharded):
        raise NotExactError(
            "exact_batchnorm leaves forward passes half-way, which fully_shard (FSDP2) doesn't allow: "
            "use DistributedDataParallel, or GroupNorm, or BatchNorm in eval mode"
        )
    if plan.scaler is not None and plan.scaler.is_enabled():
        raise NotExactError("exact_batchnorm can't be used with a GradScaler: drop the scaler, and use bfloat16")
    if not set(map(id, keep_outputs)) <= set(map(id, plan.modules)):
        raise ValueError("keep_outputs must be a list of layers of `model`, such as [model.stem, *model.blocks]")
    for name, module in plan.model.named_modules():
        if problem := _problem_with(module):
            where = f"`{name}`" if name else "the model"
            raise NotExactError(f"exact_batchnorm can't be exact, because {where} {problem}")


def _problem_with(module: nn.Module) -> str | None:
    if is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
        return "is compiled (torch.compile or TorchScript): pass the uncompiled model"
    if isinstance(module, nn.DataParallel):
        return "is a DataParallel, which splits each batch again: pass its .module"
    if not uses_batch_statistics(module):
        return None
    if isinstance(module, nn.SyncBatchNorm):
        return "is a SyncBatchNorm: use BatchNorm1d, BatchNorm2d or BatchNorm3d, which get all ranks' statistics here"
    if getattr(module.forward, "__func__", None) is not BatchNorm.forward:
        return (
            f"({type(module).__name__}) has an overridden forward, which may use the batch in ways that can't be "
            "seen: use a plain BatchNorm layer, or put this one in eval mode"
        )
    return None
