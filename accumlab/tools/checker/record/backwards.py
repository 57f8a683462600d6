"""Add to each backward call what the rules need: its loss's terms, its caller, and what `.grad` holds as it begins."""

import dis
import inspect
import math
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from types import FrameType
from typing import Any

from torch import Tensor

from accumlab._nodes import BATCHNORMS, COMPILED, OPS, normalises_over_a_batch
from accumlab._torch_private import grad_fn, is_plain, next_sequence_number, output_shape, sequence_number
from accumlab._training import HALF
from accumlab.losses.reading import find_terms
from accumlab.losses.terms import Term
from accumlab.tools.checker.log import Log
from accumlab.trace import events
from accumlab.trace.grads import GradTracker
from accumlab.trace.log import Backward
from accumlab.trace.params import ParamState
from accumlab.trace.places import Framework, Place, Site, frames, framework_of, is_users
from accumlab.trace.probes import LiveBackward, Probe
from accumlab.trace.variables import locals_of

ROUTINE = 32  # after this many similar steps of one backward call each, their losses are no longer read, to save time
MOST_SCALES = 256  # scaled losses that may be waiting for their backward call
MOST_LAYERS = 4  # BatchNorm layers that are followed. One that runs in every micro-batch is enough for a finding
FUNCTIONAL = -1  # stands for the layer, where BatchNorm was called as a function


class BackwardDetails(Probe[Log]):
    """Reads a backward call's graph, and collects what came before it, such as the BatchNorm layers that ran."""

    def __init__(self, log: Log, tracker: GradTracker) -> None:
        super().__init__(log, tracker)
        self._is_exact = False  # accumlab.exact has said that it is at work
        self._scales: dict[int, float] = {}  # by the sequence number of the node that GradScaler.scale made
        self._callers: dict[Site, tuple[Framework | None, Place | None]] = {}
        self._nonfinite_streak = 0
        self._alike: Counter[tuple[Site, int]] = Counter()  # calls, by their place and their number of nodes
        self._ever_split = False
        self._begin_collecting()

    def _begin_collecting(self) -> None:
        self._batchnorm: dict[int, tuple[int, int]] = {}
        self._first_node, self._stale_casts, self._follows_a_new_epoch = next_sequence_number(), 0, False
        self._ddp_synchronizes: bool | None = None

    def handlers(self) -> events.Handlers:
        return {
            events.LossScaled: self._loss_scaled,
            events.BatchNormRan: self._batchnorm_ran,
            events.LoaderBegins: lambda _: setattr(self, "_follows_a_new_epoch", True),
            events.DdpForwardBegins: lambda event: setattr(self, "_ddp_synchronizes", event.will_synchronize),
            events.NoSyncUsed: lambda _: setattr(self.log, "uses_no_sync", True),
            events.StaleCastsUsed: lambda event: setattr(self, "_stale_casts", event.weights),
            events.WeightWidened: lambda event: setattr(self.tracker.of(event.weight), "half", event.dtype),
            events.ExactWindowBegins: lambda _: setattr(self, "_is_exact", True),
            events.ExactWindowEnds: lambda _: setattr(self, "_is_exact", False),
        }

    def _loss_scaled(self, event: events.LossScaled) -> None:
        for tensor in event.scaled if isinstance(event.scaled, list | tuple) else [event.scaled]:
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                self._scales[sequence_number(tensor.grad_fn)] = event.scale
        while len(self._scales) > MOST_SCALES:
            del self._scales[next(iter(self._scales))]

    def _batchnorm_ran(self, event: events.BatchNormRan) -> None:
        layer = id(event.layer)
        if len(self._batchnorm) < MOST_LAYERS or layer in self._batchnorm:
            runs, _ = self._batchnorm.get(layer, (0, 0))
            self._batchnorm[layer] = (runs + 1, event.samples)

    def backward_begins(self, run: LiveBackward, call: Backward) -> None:
        trained = [param for param in run.params if param.is_trained]
        is_split = self.log.world_size > 1 or any(param.unstepped for param in trained)
        if is_split or not self._is_routine(call.site, len(run.nodes)):
            call.terms, call.scale = self._terms(run.event, is_split)
        self._ever_split |= is_split or any(term.series is not None for term in call.terms)
        if call.site not in self._callers:
            self._callers[call.site] = _find_caller()
        call.framework, call.returned_at = self._callers[call.site]
        ops = {OPS[kind] for kind in set(map(type, run.nodes))}
        call.is_compiled, call.batchnorm = COMPILED in ops, self._batchnorm
        if not call.batchnorm and ops & BATCHNORMS:
            sizes = [output_shape(node)[0] for node in run.nodes if normalises_over_a_batch(node)]
            call.batchnorm = {FUNCTIONAL: (1, sizes[-1])} if sizes else {}
        call.nodes_created = next_sequence_number() - self._first_node
        call.follows_a_new_epoch, call.ddp_synchronizes = self._follows_a_new_epoch, self._ddp_synchronizes
        call.is_exact, call.half_precision_sum = self._is_exact, _half_sum(trained)
        call.stale_casts = self._stale_casts or sum(self._is_stale(leaf, number, call) for leaf, number in run.casts)
        self._note_nonfinite(call, run.params)

    def backward_ends(self, run: LiveBackward, site: Site, event: events.BackwardEnds) -> None:
        if run.call:  # only now, because what a checkpoint ran again during backward is no part of the next call
            self._begin_collecting()

    def _is_routine(self, site: Site, nodes: int) -> bool:
        """Return whether the loop has never accumulated, and this call is like many before it.

        Such a loop has no weights to judge, beyond what its first steps showed. If it begins to accumulate, that one
        window can't be judged, and the report says so.
        """
        shape = site, nodes
        self._alike[shape] += self._alike[shape] <= ROUTINE
        return self._alike[shape] > ROUTINE and not (self._ever_split or self._scales)

    def _terms(self, event: events.BackwardBegins, is_split: bool) -> tuple[tuple[Term, ...], float | None]:
        terms: list[Term] = []
        scale = None
        for root, seed in zip(event.roots, event.seeds, strict=True):
            if not _is_a_loss(root):
                return (), None
            found, found_scale = find_terms(root, seed.item().real, self._scales, is_split)
            terms += found
            scale = scale or found_scale
        return tuple(terms), scale

    def _is_stale(self, leaf: Tensor, cast: int, call: Backward) -> bool:
        """Return whether the cast was made before the weight's last step, and the forward pass after it."""
        param = self.tracker.known(leaf)
        return bool(param and param.last_step and cast < param.last_step.sequence_number <= call.nodes[0])

    def _note_nonfinite(self, call: Backward, params: Sequence[ParamState]) -> None:
        if not any(param.optimizers for param in params):
            return
        spoilt = [param for param in params if param.optimizers and not math.isfinite(param.grad_norm or 0)]
        self._nonfinite_streak = self._nonfinite_streak + 1 if spoilt else 0
        call.nonfinite_streak = self._nonfinite_streak
        call.after_skip = any(param.refused for param in spoilt)


def _is_a_loss(root: Any) -> bool:
    return isinstance(root, Tensor) and is_plain(root) and root.numel() == 1 and grad_fn(root) is not None


def _half_sum(params: Sequence[ParamState]) -> tuple[str, int] | None:
    """If this call adds to a 16-bit `.grad`, return its type and the number of calls that will then be in it."""
    for param in params:
        gradient = param.grad if param.unstepped else None
        if gradient is not None and (dtype := param.half or HALF.get(gradient.dtype)):
            return dtype, len(param.unstepped) + 1
    return None


def _find_caller() -> tuple[Framework | None, Place | None]:
    """Return the framework that is calling backward, and the line at which the user's function gave it the loss.

    It is the outermost framework below the user's own code, because the Trainer calls backward through Accelerate.
    """
    framework = place = None
    for frame in takewhile(lambda frame: not is_users(frame.f_code.co_filename), frames()):
        if (found := framework_of(frame.f_code.co_filename)) and not _leaves_it_to_the_loop(frame):
            framework, place = found, place or _loss_place(frame)
    return framework, place


def _leaves_it_to_the_loop(frame: FrameType) -> bool:
    """Return whether this is an Accelerator that doesn't accumulate. The fixes are then those of plain PyTorch."""
    return getattr(dict(locals_of(frame)).get("self"), "gradient_accumulation_steps", None) == 1


def _loss_place(frame: FrameType) -> Place | None:
    owner = dict(locals_of(frame)).get("self")
    module = getattr(getattr(owner, "trainer", None), "lightning_module", None)
    functions = [getattr(owner, name, None) for name in ("compute_loss_func", "compute_loss")]
    functions += [getattr(module, "training_step", None), getattr(getattr(owner, "model", None), "forward", None)]
    return next(filter(None, map(_last_return, functions)), None)


def _last_return(function: Any) -> Place | None:
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    if code is None or not is_users(code.co_filename):
        return None
    returns = (step.positions for step in dis.get_instructions(code) if step.opname == "RETURN_VALUE")
    lines = [position.lineno for position in returns if position and position.lineno]
    return Place(code.co_filename, max(lines, default=code.co_firstlineno))
