"""Track which backward calls are in each `.grad`, and log whether they were stepped, cleared or changed."""

import math
import weakref
from collections.abc import Iterable, Sequence
from itertools import count

from torch import Tensor

from accumlab._torch_private import is_plain, next_sequence_number
from accumlab.trace.log import Amount, Backward, Clear, Edit, Excuse, GradChange, Inherited, LoopLog, Rescale, Step
from accumlab.trace.params import LastStep, ParamChange, ParamState, measure_in_full, measure_samples, require_readable
from accumlab.trace.places import NOWHERE, Site

RECENT = 16  # a tensor that this many backward calls haven't reached is no longer measured at every event
SAME_FACTOR = 0.01  # norms that changed by one ratio within this share were rescaled; half precision rounds that much


class GradTracker:
    """Keeps a `ParamState` for each leaf. The recorder tells it of the known calls, and it measures the rest."""

    def __init__(self, log: LoopLog) -> None:
        self.log = log
        self._measure = measure_in_full if log.is_detailed else measure_samples
        self.in_closure = False  # an optimizer with a closure is at work, and may do as it likes with `.grad`
        self._by_id: dict[int, ParamState] = {}
        self._numbers = count()
        self._recent: dict[ParamState, int] = {}  # the number of the latest backward call to reach each

    def of(self, tensor: Tensor) -> ParamState:
        """Return the tensor's state, and begin to follow the tensor if it is new."""
        if known := self.known(tensor):
            return known
        key, by_id = id(tensor), self._by_id
        if tensor.requires_grad and not self.log.is_detailed:
            require_readable(tensor)
        param = ParamState(weakref.ref(tensor, lambda _: by_id.pop(key, None)), next(self._numbers))
        by_id[key] = param
        if (grad := param.grad) is not None and (self.log.is_detailed or is_plain(grad)):
            param.is_inherited = any(each.written for each in self._measure([param]))
        if param.is_inherited:
            self._log(Inherited(self.log.tick(), (NOWHERE,)), [param])
        return param

    def known(self, tensor: Tensor) -> ParamState | None:
        return self._by_id.get(id(tensor))

    def close(self) -> None:
        """Drop the weak references, because torch can't swap a tensor that has one."""
        self._by_id.clear()

    @property
    def params(self) -> list[ParamState]:
        return list(self._by_id.values())

    @property
    def recent(self) -> list[ParamState]:
        return list(self._recent)

    def add(self, call: Backward, params: Iterable[ParamState]) -> None:
        """Put a call into these parameters' `.grad`. Do it before backward runs, since a hook may step inside it."""
        for param in params:
            param.unstepped.append(call)
            self._recent[param] = call.number
        if call.number % RECENT == 0:
            self._recent = {param: number for param, number in self._recent.items() if number > call.number - RECENT}

    def catch_up(self, params: Iterable[ParamState], site: Site) -> Step | None:
        """Log what has been done to these parameters by hand, and return the step if that was an update."""
        if not (differences := self._measure(params)):
            return None
        step = self._log_moves([each.param for each in differences if each.moved], site)
        self._log_clears(differences, site)
        self._log_writes([each for each in differences if each.written], site)
        return step

    def accept(self, params: Iterable[ParamState], site: Site, cause: GradChange | None = None) -> list[ParamChange]:
        """Measure these parameters after a known call, and return those that it wrote to.

        What it wrote is logged as `cause`. Without one, it was written by the backward call that is under way.
        """
        differences = self._measure(params)
        written = [each for each in differences if each.written]
        if cause:
            self._log(cause, [each.param for each in written])
        self._log_clears(differences, site)
        return written

    def measure_after_backward(self, call: Backward, params: Sequence[ParamState], failed: bool) -> None:
        """Measure what a backward call has left in `.grad`."""
        # A gradient that is zero now has cancelled, as an L1 loss's can. Only None shows that a hook cleared it.
        self._discard([each for each in self._measure(params) if each.cleared and not each.param.has_grad], call.site)
        call.totals = self._totals(params)
        empty = [param for param in params if not param.has_grad]  # nothing arrived, or a hook has cleared it
        for param in empty:
            param.forget_gradient()
        self._log(Clear(self.log.tick(), call.site), empty)
        if failed:
            call.excuse = Excuse.FAILED
        elif not any(param.grad_norm for param in params):
            call.excuse = Excuse.ZERO

    def clear_zeros(self, params: Iterable[ParamState], site: Site) -> None:
        """Log that `zero_grad` cleared the gradients that were all zeros already, which no measurement can show."""
        missed = [param for param in params if param.grad_norm == 0 and (param.unstepped or param.stepped)]
        self._log_clears([ParamChange(param, 0.0, cleared=True, written=False) for param in missed], site)

    def skip(self, params: Sequence[ParamState]) -> None:
        """Note that a GradScaler found an overflow, and didn't step."""
        for index in {index for param in params for index in param.optimizers}:
            self.log.optimizers[index].skipped += 1
        for param in params:
            param.changes.clear()
            param.refused = True
            for call in param.unstepped:
                call.excuse = Excuse.OVERFLOWED

    def _totals(self, params: Iterable[ParamState]) -> dict[int, Amount | None]:
        return {param.number: param.total for param in params} if self.log.is_detailed else {}

    def _log(self, change: GradChange, params: Iterable[ParamState]) -> None:
        """Log a change that altered these parameters' `.grad`."""
        change.totals = self._totals(params)
        self.log.add_change(change)

    def _log_moves(self, moved: list[ParamState], site: Site) -> Step | None:
        # Weights that moved without a look at their gradient, as a target network's do, were not stepped.
        informed = [param for param in moved if param.read or not param.is_parameter]
        by_hand = moved if self.in_closure else [param for param in informed if not param.optimizers]
        by_hand = [param for param in by_hand if param.unstepped]
        step = self.step(by_hand, None, site) if by_hand else None
        for param in moved:
            if param.optimizers:
                for call in param.unstepped:
                    call.excuse = Excuse.MOVED_WEIGHTS
        return None if self.in_closure else step

    def _log_clears(self, differences: list[ParamChange], site: Site) -> None:
        if cleared := [each for each in differences if each.cleared]:
            self._discard(cleared, site)
            self._log(Clear(self.log.tick(), site), [each.param for each in cleared])

    def _discard(self, cleared: list[ParamChange], site: Site) -> None:
        """Note on the calls that were in these `.grad`s, and on their optimizers, where they were lost."""
        discarding: set[int] = set()
        excuse = Excuse.IN_CLOSURE if self.in_closure else None
        for param, old_norm, *_ in cleared:
            for call in param.unstepped:
                call.cleared_at = call.cleared_at or site[0]
                call.excuse = call.excuse or (excuse if math.isfinite(old_norm) else Excuse.OVERFLOWED)
                if old_norm and not (call.excuse or call.read):
                    discarding |= param.optimizers
            if old_norm:
                param.cleared.extend(param.unstepped)
            param.forget_gradient()
        for optimizer in discarding:
            self.log.optimizers[optimizer].discards[site[0]] += 1

    def _log_writes(self, written: list[ParamChange], site: Site) -> None:
        factor = common_ratio([each for each in written if each.param.unstepped])
        rescaled = [each.param for each in written if factor and each.param.unstepped]
        if factor:
            self._log(rescale := Rescale(self.log.tick(), site, factor), rescaled)
            for param in rescaled if factor != 1 else ():
                param.changes.append(rescale)
        edited = [each.param for each in written if not (factor and each.param.unstepped)]
        self._log(edit := Edit(self.log.tick(), site), edited)
        for param in edited:
            param.stepped.clear()  # the user has put something there, so it is no longer known to be old gradient
            param.changes.append(edit)
            param.is_inherited = False

    def attach(self, change: GradChange, params: Iterable[ParamState]) -> bool:
        """Keep a change for the step that will use this gradient. Return whether any is waiting for a step."""
        waiting = [param for param in params if param.unstepped or any(isinstance(c, Edit) for c in param.changes)]
        for param in waiting:
            param.changes.append(change)
        return bool(waiting)

    def step(self, params: Sequence[ParamState], optimizer: int | None, site: Site) -> Step:
        """Log a step of these parameters. `optimizer` is None for an update that is written by hand."""
        log, tally = self.log, None if optimizer is None else self.log.optimizers[optimizer]
        is_part_of_another = optimizer is None and self.in_closure
        log.steps += not is_part_of_another
        stale = [param.stepped[optimizer] for param in params if optimizer in param.stepped and param.grad_norm]
        step = Step(
            log.tick(),
            site,
            number=log.steps,
            optimizer=optimizer,
            leaves=tally.leaves if tally else frozenset(param.number for param in params),
            groups=tuple(dict.fromkeys(tuple(param.unstepped) for param in params if param.unstepped)),
            stale=min(stale, key=lambda calls: calls[0].clock, default=()),
            stale_leaves=len(stale),
            changes=tuple(dict.fromkeys(change for param in params for change in param.changes)),
            totals=self._totals(params),
            is_first=tally is not None and not tally.steps,
            is_finite=math.isfinite(sum(param.grad_norm or 0 for param in params)),
        )
        waiting = (param for param in params if param.unstepped)
        lost = {call for param in waiting for call in param.cleared if call.site == param.unstepped[-1].site}
        step.cleared = tuple(sorted(lost, key=lambda call: call.clock))
        log.inherited_gradient |= any(param.is_inherited for param in params)
        for call in step.calls:
            call.stepped_by.setdefault(optimizer, step.clock)
        last_step = LastStep(next_sequence_number(), f"{tally.name}'s step" if tally else "an update by hand", site)
        for param in params:
            param.last_step, param.read = last_step, False
            if param.unstepped:
                param.stepped[optimizer] = param.stepped.get(optimizer, param.unstepped)[0], param.unstepped[-1]
                param.unstepped.clear()
            param.changes.clear()
            param.cleared.clear()
        return log.add(step)


def common_ratio(written: Sequence[ParamChange]) -> float | None:
    """Return the one number that all these gradients were multiplied by, if there is one."""
    is_uniform = written and all(math.isclose(each.ratio, written[0].ratio, rel_tol=SAME_FACTOR) for each in written)
    return written[0].ratio if is_uniform else None
