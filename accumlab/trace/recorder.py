"""Write a running loop's events into a log. The checker, the player and the graders all record through this."""

import math
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from accumlab._nodes import DEEPEST
from accumlab._torch_private import in_backward
from accumlab._training import has_its_own_step, parameters_of, wraps_another
from accumlab.trace import events
from accumlab.trace import log as logs
from accumlab.trace.grads import GradTracker, common_ratio
from accumlab.trace.hooks import hooks_installed
from accumlab.trace.params import CannotRecord, ParamState
from accumlab.trace.places import NOWHERE, Place, Site, current_site
from accumlab.trace.probes import LiveBackward, Probe, read_graph


class Recorder:
    """Fills a log, and stops before recording could harm the loop or the log could mislead.

    It stops at a graph of more than `most_nodes` nodes, because Python can crash as it releases one that it has seen.
    """

    def __init__(self, log: logs.LoopLog, most_nodes: float = DEEPEST) -> None:
        self.log, self.tracker, self._most_nodes = log, GradTracker(log), most_nodes
        self._probes: Sequence[Probe] = ()
        self._lock = threading.RLock()
        self._trainer = threading.current_thread() if log.is_detailed else None
        self._has_ended = False
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._schedulers: weakref.WeakKeyDictionary[Any, logs.SchedulerTally] = weakref.WeakKeyDictionary()
        self._sites: dict[Site, Site] = {}
        self._site: Site = (NOWHERE,)  # of the latest event
        self._leaves: tuple[int, ...] = ()  # of the latest backward call
        self._run: LiveBackward | None = None  # the outermost backward under way
        self._stepping: dict[int, tuple[logs.Step, list[ParamState]]] = {}  # by the optimizer's id
        self._scaler_step: int | None = None  # the step count when GradScaler.step began
        self._grad_user: Place | None = None  # the latest line outside torch to use a `.grad`

    @contextmanager
    def recording(self, *probes: Probe) -> Iterator[None]:
        """Record the block, with the help of `probes`. The log is complete when it ends, however it ends."""
        self._probes = probes
        by_kind = defaultdict(list)
        for handlers in (*(probe.handlers() for probe in probes), self._handlers()):
            for kind, handler in handlers.items():
                by_kind[kind].append(handler)
        # A rollout makes thousands of changes in place. Noting one reads no numbers, so any thread may, with no lock.
        ways: dict[type, Any] = {events.ChangedInPlace: self._pass_on}
        handlers = {kind: partial(ways.get(kind, self._handle), own) for kind, own in by_kind.items()}
        with hooks_installed(), events.subscribed(handlers):
            try:
                yield
            finally:
                self.finish()

    def catch_up(self) -> None:
        """Log now what has been done to `.grad` by hand, which is otherwise noticed at the next event."""
        self.attempt(self._catch_up, self.tracker.params)

    def finish(self, completed: bool = False, namespace: dict[str, Any] | None = None) -> None:
        """End the recording now. `completed` says that the loop ran to its end. `namespace` is for the probes."""
        with self._lock:
            if self._has_ended:
                return
            self._run = None
            self.attempt(self._log_the_end, completed, namespace)
            self.tracker.close()
            for probe in self._probes:
                self._attempt(probe.close)
            self._has_ended, self._probes = True, ()

    def attempt(self, work: Callable[..., None], *args: Any) -> None:
        """Call `work(*args)` unless recording has stopped. If it raises, recording stops, and the loop runs on."""
        if not (self.log.stop or self._has_ended):
            self._attempt(work, *args)

    def stop(self, why: str) -> None:
        """Record nothing more, and only count the backward calls and steps."""
        self.log.stop = self.log.stop or logs.Stop(why, self.log.backward_calls)
        self._run = None

    def _attempt(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except CannotRecord as error:
            self.stop(str(error))
        except Exception as error:
            self.log.failed = True
            self.stop(f"accumlab failed in {traceback.extract_tb(error.__traceback__)[-1].name} ({error!r})")

    def _pass_on(self, handlers: list[Callable[[Any], None]], event: Any) -> None:
        for handler in handlers:
            self.attempt(handler, event)

    def _handle(self, handlers: list[Callable[[Any], None]], event: Any) -> None:
        with self._lock:
            if self._is_the_trainers(event):
                self._pass_on(handlers, event)
            if self.log.stop and not self._has_ended:  # the report says what ran, and `--steps` must still stop it
                self.log.backward_calls += isinstance(event, events.BackwardBegins) and event.writes and event.outermost
                self.log.steps += isinstance(event, events.StepBegins)

    def _is_the_trainers(self, event: Any) -> bool:
        """Return whether the event is from the one thread that is followed.

        Reading a `.grad` that another thread is writing would crash the interpreter.
        """
        thread = threading.current_thread()
        if thread is self._trainer or self._run and in_backward():  # on a GPU, backward has threads of its own
            return True
        if not isinstance(event, events.BackwardBegins | events.StepBegins):
            return self._trainer is None
        self._trainer = self._trainer or thread
        if thread is not self._trainer and not self.log.is_detailed:
            self.stop("a second thread began to train")
        return thread is self._trainer

    def _handlers(self) -> events.Handlers:
        return {
            events.OptimizerMade: self._optimizer_made,
            events.BackwardBegins: self._backward_begins,
            events.BackwardEnds: self._backward_ends,
            events.StepBegins: self._step_begins,
            events.StepEnds: self._step_ends,
            events.GradsCleared: self._grads_cleared,
            events.GradUsed: self._grad_used,
            events.ClipBegins: self._change_begins,
            events.ClipEnds: self._clip_ends,
            events.UnscaleBegins: self._change_begins,
            events.UnscaleEnds: self._unscale_ends,
            events.ScalerStepBegins: self._scaler_step_begins,
            events.ScalerStepEnds: self._scaler_step_ends,
            events.ScalerUpdated: self._scaler_updated,
            events.SchedulerStepped: self._scheduler_stepped,
        }

    def _locate(self) -> Site:
        """Find the user's lines that led to this event."""
        site = current_site()
        if site != (NOWHERE,):  # on a GPU, hooks run on a thread that has none of the user's frames
            self._site = self._sites.setdefault(site, site)  # one copy serves all its events
        return self._site

    @property
    def _is_writing(self) -> bool:
        """Whether a backward call is running. A change to `.grad` is then that call's, and not the user's."""
        return bool(self._run and self._run.call)

    def _catch_up(self, params: Iterable[ParamState]) -> None:
        """Log what was done by hand since the last event, and put it down to the last line that used a `.grad`."""
        recent = [] if self._is_writing else self.tracker.recent
        self._log_changes(dict.fromkeys([*params, *recent]), self._grad_user)

    def _log_changes(self, params: Iterable[ParamState], place: Place | None = None) -> None:
        if self._is_writing:
            self.tracker.accept(params, self._site)
        elif step := self.tracker.catch_up(params, (place,) if place else self._site):
            for probe in self._probes:
                probe.step_ends(step, ())

    def _states_of(self, tensors: Iterable[Tensor]) -> list[ParamState]:
        return list(map(self.tracker.of, tensors))

    def _optimizer(self, optimizer: Optimizer) -> tuple[int, list[ParamState]]:
        """Return the optimizer's index in the log, and its parameters as they are now."""
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = len(self.log.optimizers)
            self.log.optimizers.append(logs.OptimizerTally(type(optimizer).__name__))
        index, params = self._optimizers[optimizer], self._states_of(parameters_of(optimizer))
        leaves, tally = frozenset(param.number for param in params), self.log.optimizers[index]
        if leaves != tally.leaves:
            tally.leaves = leaves
            tally.trainable = frozenset(s.number for s in params if getattr(s.tensor(), "requires_grad", False))
            for param in params:
                param.optimizers.add(index)
        return index, params

    def _optimizer_made(self, event: events.OptimizerMade) -> None:
        # Lazy and meta parameters have no numbers yet. If they get some, the optimizer is met again at its step.
        if not any(is_lazy(parameter) or parameter.is_meta for parameter in parameters_of(event.optimizer)):
            self._optimizer(event.optimizer)

    def _backward_begins(self, event: events.BackwardBegins) -> None:
        is_meta = any(getattr(root, "is_meta", False) for root in event.roots)  # a test of shapes, with no numbers
        if is_meta and not self.log.is_detailed or not (event.outermost or self._run):
            return
        run = read_graph(event, self._most_nodes)
        outer = self._run = self._run if self._run and not event.outermost else run
        if outer.call and current_site() not in (self._site, (NOWHERE,)):
            outer.call.has_own_backward = True
        if not event.writes:
            return
        if self.log.is_detailed:  # to the checker, `w.backward(gradient)` is a `.grad` that was written by hand
            run.leaves += [root for root in event.roots if isinstance(root, Tensor) and root.is_leaf]
        wanted = {id(getattr(getattr(item, "node", None), "variable", item)) for item in event.inputs}
        run.params = self._states_of(t for t in run.leaves if t.requires_grad and (not wanted or id(t) in wanted))
        if outer.call:  # a reentrant checkpoint's parameters belong to the call that is under way
            more = [param for param in run.params if not param.unstepped or param.unstepped[-1] is not outer.call]
            outer.call.leaves += tuple(param.number for param in more if param.is_parameter)
            outer.params += more
            self.tracker.add(outer.call, more)
        else:
            outer.call, outer.params = self._log_backward(run), run.params

    def _log_backward(self, run: LiveBackward) -> logs.Backward:
        self._locate()
        self._catch_up(run.params)
        leaves = tuple(param.number for param in run.params if param.is_trained)
        self._leaves = self._leaves if leaves == self._leaves else leaves  # one copy serves a whole run
        nodes = min(run.numbers, default=0), max(run.numbers, default=0)
        call = logs.Backward(self.log.tick(), self._site, self.log.backward_calls + 1, self._leaves, nodes)
        call.reaches_input = len(leaves) < len(run.params)
        for probe in self._probes:
            probe.backward_begins(run, call)
        self.log.backward_calls += 1
        self.tracker.add(call, run.params)
        self._grad_user = None
        return self.log.add(call)

    def _backward_ends(self, event: events.BackwardEnds) -> None:
        if not event.outermost or self._run is None:
            return
        run, self._run = self._run, None
        if run.call:
            run.call.retained = event.retained
            self.tracker.measure_after_backward(run.call, run.params, failed=event.error is not None)
        for probe in self._probes:
            probe.backward_ends(run, run.call.site if run.call else self._locate(), event)

    def _step_begins(self, event: events.StepBegins) -> None:
        # A fused optimizer is called even after an overflow, and then skips the step itself.
        if getattr(event.optimizer, "found_inf", None) or wraps_another(event.optimizer):
            return
        index, params = self._optimizer(event.optimizer)
        self._locate()
        self._catch_up(params)
        self.tracker.in_closure = event.has_closure
        if not event.has_closure:
            self._stepping[id(event.optimizer)] = self._step(index, params)

    def _step_ends(self, event: events.StepEnds) -> None:
        if event.has_closure and not wraps_another(event.optimizer):
            self._locate()
            self._stepping[id(event.optimizer)] = self._step(*self._optimizer(event.optimizer))
        if id(event.optimizer) not in self._stepping:  # it began before the watch, or on another thread
            return
        step, params = self._stepping.pop(id(event.optimizer))
        written = self.tracker.accept(params, self._site, logs.Edit(self.log.tick(), self._site))
        if has_its_own_step(event.optimizer) and (factor := common_ratio(written)):
            step.changes += (logs.Rescale(step.clock, step.site, factor),)  # it divides the gradient for itself
        self.tracker.in_closure, self._grad_user = False, None
        for probe in self._probes:
            probe.step_ends(step, params)

    def _step(self, index: int, params: list[ParamState]) -> tuple[logs.Step, list[ParamState]]:
        step = self.tracker.step(params, index, self._site)
        step.through_scaler = self._scaler_step is not None
        tally = self.log.optimizers[index]
        tally.steps += 1
        tally.empty += not step.groups and not any(param.grad_norm for param in params)
        for probe in self._probes:
            probe.step_begins(step, params)
        return step, params

    def _grads_cleared(self, event: events.GradsCleared) -> None:
        known = filter(None, map(self.tracker.known, event.parameters))
        if params := [param for param in known if param.unstepped or param.has_grad]:
            self._locate()
            self._log_changes(params)
            self.tracker.clear_zeros(params, self._site)

    def _grad_used(self, event: events.GradUsed) -> None:
        if not event.is_read or self.tracker.known(event.parameter):
            self._grad_user = Place(event.file, event.line)
            self.tracker.of(event.parameter).mark_user_accessed(event.is_read, measure_value=not self.log.is_detailed)

    def _change_begins(self, event: events.ClipBegins | events.UnscaleBegins) -> None:
        self._locate()
        self._catch_up(self._states_of(event.parameters))

    def _clip_ends(self, event: events.ClipEnds) -> None:
        params, limit = self._states_of(event.parameters), float(event.limit)
        for call in {call for param in params for call in param.unstepped}:
            call.read = True  # the norm that it returns can decide whether to step
        if limit >= events.NO_LIMIT:
            self.tracker.accept(params, self._site, logs.Edit(self.log.tick(), self._site))
            return
        norm = None if event.norm is None else float(event.norm)
        clip = logs.Clip(self.log.tick(), self._site, limit, norm, len(params))
        clip.optimizers = frozenset(optimizer for param in params for optimizer in param.optimizers)
        clip.idle = not self.tracker.attach(clip, params)
        self.tracker.accept(params, self._site, clip)

    def _unscale_ends(self, event: events.UnscaleEnds) -> None:
        params = self._states_of(event.parameters)
        for param in params:
            param.grad_mark = None  # unscaling leaves the version counters as they are
        self.tracker.attach(unscale := logs.Unscale(self.log.tick(), self._site), params)
        self.tracker.accept(params, self._site, unscale)

    def _scaler_step_begins(self, _: events.ScalerStepBegins) -> None:
        self._scaler_step = self.log.steps

    def _scaler_step_ends(self, event: events.ScalerStepEnds) -> None:
        skipped, self._scaler_step = self._scaler_step == self.log.steps, None
        if skipped:
            self.tracker.skip(self._states_of(event.parameters))

    def _scaler_updated(self, _: events.ScalerUpdated) -> None:
        latest = {param: param.unstepped[-1] for param in self.tracker.recent if param.unstepped}
        waiting = [param for param, call in latest.items() if call.scale and not call.excuse]
        self.tracker.attach(logs.ScalerUpdate(self.log.tick(), self._locate()), waiting)

    def _scheduler_stepped(self, event: events.SchedulerStepped) -> None:
        scheduler = event.scheduler
        params = self._states_of(parameters_of(scheduler.optimizer))  # which may be a wrapper that doesn't step
        owners = {index for param in params for index in param.optimizers}
        if not owners:
            return
        if scheduler not in self._schedulers:
            owner = self._optimizers.get(scheduler.optimizer, max(owners))
            self._schedulers[scheduler] = logs.SchedulerTally(type(scheduler).__name__, owner)
            self.log.schedulers.append(self._schedulers[scheduler])
        tally = self._schedulers[scheduler]
        tally.calls += 1
        waiting = (param for param in params if param.unstepped and param.unstepped[-1].unused)
        if any(param.grad is not None for param in waiting):
            tally.mid_window[self._locate()[0]] += 1

    def _log_the_end(self, completed: bool, namespace: dict[str, Any] | None) -> None:
        self._catch_up(self.tracker.params)
        for probe in self._probes:
            probe.finish(self._site, namespace)
        held = [param for param in self.tracker.params if param.optimizers and math.isfinite(param.grad_norm or 0)]
        self.log.waiting = sorted({call for param in held for call in param.unstepped}, key=lambda call: call.clock)
        self.log.finished = completed
