"""The gradient cache of Gao et al. (2021), for losses that compare samples with one another."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accumlab._device import RandomState, replayable_dropout
from accumlab._training import Batch, Encode, JointLoss, scalar, uses_batch_statistics
from accumlab.exact.errors import BatchNormWarning, NotExactError
from accumlab.exact.plan import Plan, autocast_off
from accumlab.exact.replay import Replay, nearly_equal
from accumlab.exact.separation import watching
from accumlab.exact.side_effects import weights_and_hooks_checked
from accumlab.exact.window import lengths_in
from accumlab.trace.events import exact_window


def run(plan: Plan, encode: Encode, joint_loss: JointLoss) -> Tensor:
    """Encode every micro-batch, take the loss of all outputs, and encode each again to back-propagate its share."""
    replay = Replay(plan, "accumulate_coupled")
    with exact_window(), replayable_dropout(plan.model):
        with weights_and_hooks_checked(plan):
            cache = _Cache(plan, encode, replay)
            cache.fill()
            columns = cache.columns()
            plan.ranks.gather_parameters()
            # joint_loss may change a buffer of its own, such as a queue of negatives.
            plan.buffers_to_restore += [buffer for buffer in replay.others if buffer not in replay.moved]
            loss = scalar(joint_loss(*columns), "joint_loss")
            del columns
            after = RandomState(replay.devices)
            plan.ranks.gather_at_end(loss, _require_one_loss)
            plan.inspect_graph([loss])
            # This reaches the cache, and joint_loss's own parameters, such as a temperature. Those get their whole
            # gradient on every rank, which averaging leaves as it is.
            plan.backward([(loss, 1.0)])
            for index in reversed(range(1, len(plan.batches))):
                cache.pass_on(index, cache.encode_again(index))
            last_backward = partial(cache.pass_on, 0, cache.encode_again(0))
            plan.ranks.synchronise(last_backward, may_overlap=not plan.has_nested_backward)
            replay.end()
            after.restore()
        plan.ranks.finish(None)
    return loss.detach()


class _Cache:
    """Each micro-batch's outputs without their graph, and then the loss's gradient with respect to them."""

    def __init__(self, plan: Plan, encode: Encode, replay: Replay) -> None:
        self.plan, self.encode, self.replay = plan, encode, replay
        self.leaves: list[list[Tensor]] = []
        self.latest: Sequence[Tensor] = ()  # the last micro-batch keeps its graph, to save a pass

    def fill(self) -> None:
        """Keep each micro-batch's outputs. Autograd stays on, so that both passes pick the same kernels."""
        plan = self.plan
        with _batchnorm_layers_noted(plan):
            for index, batch in enumerate(plan.batches):
                self.latest = ()
                with self.replay.first(index):
                    self.latest = self._encode(batch) if index else self._encode_and_watch(batch)
                    plan.require_synchronised(plan.inspect_graph(self.latest))
                    self._require_no_batchnorm()
                self.leaves.append(list(map(_leaf, self.latest)))

    def _encode(self, batch: Batch) -> Sequence[Tensor]:
        encoded: Any = self.encode(self.plan.model, batch)
        tensors = tuple(encoded) if isinstance(encoded, tuple | list) else (encoded,)
        if not tensors or not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in tensors):
            raise ValueError(
                "encode must return a tensor or a tuple of tensors, each with one row a sample; "
                "read scalars such as a temperature inside joint_loss"
            )
        return tensors

    def _require_no_batchnorm(self) -> None:
        if self.plan.has_batchnorm:
            self.plan.refuse_or_warn(
                "accumulate_coupled can't be exact, because encode runs BatchNorm in train mode, which sees one "
                "micro-batch at a time: put it in eval mode, or use GroupNorm or LayerNorm",
                BatchNormWarning,
            )

    def _encode_and_watch(self, batch: Batch) -> Sequence[Tensor]:
        """Encode a micro-batch, and refuse outputs that depend on how the window is split."""
        with watching(self.plan, batch) as watcher:
            outputs = self._encode(batch)
        watcher.judge_statistics(self.plan, outputs, len(outputs[0]))
        samples = lengths_in(batch)
        joined = {pieces * rows for pieces, rows in watcher.concatenations if rows in samples} - samples
        if self.plan.is_split and any(len(output) in joined for output in outputs):
            self.plan.refuse_or_warn(
                "encode joins several views of its samples in one tensor, so the window's rows would come in another "
                "order than the big batch's: return each view as a tensor of its own, as `output.chunk(2)` does"
            )
        return outputs

    def columns(self) -> list[Tensor]:
        """Return each of the outputs, concatenated over all micro-batches of all ranks."""
        by_rank = self.plan.ranks.gather(self.leaves)
        by_rank[self.plan.ranks.rank] = self.leaves  # the gradient has to reach this rank's own rows
        everyone = [outputs for own in by_rank for outputs in own]
        shapes = [[list(tensor.shape[1:]) for tensor in outputs] for outputs in everyone]
        for index, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise ValueError(
                    f"encode gave rows of shapes {shapes[0]} for micro-batch 0 and {shape} for micro-batch {index}; "
                    "pad or pool them to one shape"
                )
        columns = zip(self.leaves[0], *everyone, strict=True)
        return [torch.cat([rows.to(own.device) for rows in column]) for own, *column in columns]

    def encode_again(self, index: int) -> Sequence[Tensor]:
        outputs, self.latest = self.latest, ()
        if not outputs:
            self.replay.rewind(index)
            outputs = self._encode(self.plan.batches[index])
            self.replay.require_same(self.leaves[index], outputs)
        return outputs

    def pass_on(self, index: int, outputs: Sequence[Tensor]) -> None:
        """Back-propagate a micro-batch's share of the gradient from its outputs."""
        size = self.plan.ranks.size  # only this rank has these rows, and the ranks' gradients are averaged
        pairs = zip(outputs, self.leaves[index], strict=True)
        seeded = [(output, leaf.grad * size) for output, leaf in pairs if leaf.grad is not None]
        if seeded:
            with autocast_off(seeded[0][0].device.type):
                torch.autograd.backward([output for output, _ in seeded], [seed for _, seed in seeded])


def _require_one_loss(losses: Sequence[Tensor]) -> None:
    if all(loss.isfinite() for loss in losses[1:]) and not all(nearly_equal(losses[0], loss) for loss in losses[1:]):
        raise NotExactError(
            f"joint_loss gave {', '.join(f'{loss.item():.7g}' for loss in losses)} on the ranks, from the same rows: "
            "it must not depend on the rank. Move dropout into encode, and start its parameters from the same values"
        )


def _leaf(tensor: Tensor) -> Tensor:
    # A copy, because a slice such as hidden[:, 0] would keep the whole activation alive.
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextmanager
def _batchnorm_layers_noted(plan: Plan) -> Iterator[None]:
    """Note when a BatchNorm layer runs. One that only joint_loss uses sees the whole window, and is fine."""
    with ExitStack() as hooks:
        for module in filter(uses_batch_statistics, plan.modules):
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: setattr(plan, "has_batchnorm", True)))
        yield
