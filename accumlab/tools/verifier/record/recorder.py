"""Turn the events of a training loop into a trace."""

import math
import traceback
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from accumlab._nodes import walk
from accumlab._text import format_bytes, plural
from accumlab._torch_private import in_backward, in_func_transform, is_plain, output_dtype
from accumlab._training import has_its_own_step, parameters_of, wraps_another
from accumlab.tools.verifier.determinism.epochs import Epochs
from accumlab.tools.verifier.determinism.seeds import rank_and_world
from accumlab.tools.verifier.determinism.streams import Streams
from accumlab.tools.verifier.record.gradients import GradientHistory, GradientSync, Update
from accumlab.tools.verifier.record.inputs import from_graph
from accumlab.tools.verifier.record.models import Models
from accumlab.tools.verifier.record.schedules import Schedules
from accumlab.tools.verifier.record.sketch import epsilon, gradient_sketch, sketch
from accumlab.tools.verifier.runs import FIRST_STEPS, Parameter, RunStep, Settings, Trace
from accumlab.trace import events

EXTRA_STEPS = 10  # to wait for an optimizer that is stepped less often, such as a GAN's generator's
GRAPHS_READ = 2  # for their dtypes, in each window. Its other micro-batches run the same code
# In a few steps, these may move the weights too little to be seen there.
SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps")
MOST_BACKWARDS = 5000  # in one window. A loop that updates its weights by hand would otherwise run to its end
# An epoch within both limits is run whole, which is surer than shortening it and saves starting the program again.
LONGEST_EPOCH, MOST_BYTES_FOR_AN_EPOCH = 24, 200e6
ENLARGEMENT = 1.05  # of the weights. An average with a decay of 0.9999 then moves by more than float32's rounding
SAME_LOSS = 1e-4  # two losses this close differ only by float32's rounding


class RunRecorder:
    def __init__(self, settings: Settings, trace: Trace, streams: Streams, progress: Callable[[], None]) -> None:
        """`progress` is called when the trace has grown or is done, at a moment when the loop can be stopped."""
        self.trace = trace
        self.models, self.epochs = Models(), Epochs(settings, trace)
        self.window = RunStep()  # what has happened since the last update
        self.saw_a_model = False
        self._settings, self._streams, self._progress = settings, streams, progress
        self._gradient_sync, self._mailbox = GradientSync(settings.mailbox), settings.mailbox
        self._has_an_average = False
        trace.steps_wanted = settings.steps or FIRST_STEPS
        self._gradients, self._schedules = GradientHistory(), Schedules()
        self._optimizers = WeakIdKeyDictionary()  # optimizer: how many steps came before it was made
        self._last_step = WeakIdKeyDictionary()  # parameter: the number of the step that last moved it
        self._under_way: Optimizer | None = None  # the one whose step has begun and not ended
        self._update: Update = []
        self._turn = 0  # how many gradients that optimizer has been given in this step. A closure gives several
        self._closure_is_due = self._scaler_stepped = self._stepped_in_backward = False

    @property
    def is_done(self) -> bool:
        return self.trace.has_all_steps or bool(self.trace.failure)

    @property
    def _posts_for_all(self) -> bool:
        return self._settings.role == "reference" and self.trace.rank == 0

    def handlers(self) -> events.Handlers:
        table: dict[type, Callable[[Any], Any]] = {
            events.OptimizerMade: lambda event: self._optimizers.setdefault(event.optimizer, len(self.trace.steps)),
            events.BackwardBegins: self._backward_begins,
            events.ClipBegins: lambda event: self._gradients.clip_begins(event.parameters),
            events.ClipEnds: self._clip_ends,
            events.GradUsed: lambda event: self._gradients.note_read(event.parameter),
            events.ScalerStepBegins: lambda event: setattr(self, "_scaler_stepped", False),
            events.ScalerStepEnds: self._scaler_step_ends,
            events.SchedulerStepped: self._schedules.scheduler_stepped,
            events.StepBegins: self._step_begins,
        }
        unguarded: events.Handlers = {events.BackwardEnds: self._backward_ends, events.StepEnds: self._step_ends}
        return {**unguarded, **{kind: self.guarded(handler) for kind, handler in table.items()}}

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function so that its errors end the record. They must not look like the program's own."""

        def call(*args: Any) -> Any:
            if self.is_done:
                return None
            try:
                return function(*args)
            except OSError as error:
                self.trace.failure = str(error)
            except Exception as error:
                self.trace.failure = f"{error!r} in {traceback.extract_tb(error.__traceback__)[-1].name}"
            return None

        return call

    def follow_closure(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Wrap a step's closure, because the gradient exists only once that has returned. This is a pre-hook."""
        if not self._closure_is_due:
            return None
        self._closure_is_due = False
        closure = kwargs.get("closure") or args[1]

        def followed(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self.guarded(self._record_update)(optimizer)
            return self._shared_loss(loss) if isinstance(optimizer, LBFGS) else loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": followed}
        return (args[0], followed, *args[2:]), kwargs

    def _shared_loss(self, loss: Any) -> Any:
        """Return the reference's loss if only rounding differs, because a line search would make much of that."""
        name, own = f"loss-{len(self.trace.steps)}-{self._turn}", loss.item() if isinstance(loss, Tensor) else loss
        if self._posts_for_all:
            self._mailbox.post(name, float(own))
        shared = self._mailbox.latest(name)
        if shared is None or not math.isclose(shared, own, rel_tol=SAME_LOSS):
            shared = own
        return torch.full_like(loss, shared) if isinstance(loss, Tensor) else shared

    def _backward_begins(self, event: events.BackwardBegins) -> None:
        if not event.outermost or in_func_transform():
            return
        if event.writes:
            self._gradients = GradientHistory()
        if not self.trace.backwards:
            self.models.training_begins(self._in_optimizers())
        self._streams.training_begins()
        self.epochs.backward_begins()
        self.trace.backwards += 1
        self.window.backwards += 1
        if self.window.backwards > MOST_BACKWARDS:
            self.trace.failure = f"no optimizer stepped in {MOST_BACKWARDS:,} backward calls"
        if self.window.backwards <= GRAPHS_READ:
            nodes = walk(getattr(root, "grad_fn", None) for root in event.roots)
            self.window.dtypes |= set(map(str, map(output_dtype, nodes)))  # this sees autocast and casts by hand alike
        if not self.saw_a_model:
            self.window.inputs += from_graph(event.roots, self.trace.backwards)

    def _backward_ends(self, event: events.BackwardEnds) -> None:
        has_stepped, self._stepped_in_backward = self._stepped_in_backward, False
        if event.outermost and not event.error and (has_stepped or self.is_done):
            self._progress()

    def _clip_ends(self, event: events.ClipEnds) -> None:
        self._gradients.clip_ends(event.parameters, "value" if event.norm is None else "norm", float(event.limit))
        self.trace.ended_on_nan = self._gradients.clipped_a_nan()

    def _scaler_step_ends(self, event: events.ScalerStepEnds) -> None:
        if not self._scaler_stepped:
            self.window = RunStep(overflows=self.window.overflows + 1)

    def _step_begins(self, event: events.StepBegins) -> None:
        optimizer = event.optimizer
        # A fused optimizer is called even after an overflow, and does the skipping itself.
        if self._under_way is not None or getattr(optimizer, "found_inf", None):
            return
        self._scaler_stepped = True
        if wraps_another(optimizer):
            return
        self._under_way, self._turn = optimizer, 0
        self._optimizers.setdefault(optimizer, 0)
        self._closure_is_due = event.has_closure
        if not event.has_closure:
            self._record_update(optimizer)

    def _record_update(self, optimizer: Optimizer) -> None:
        """Record the gradient that an optimizer is about to use, and then share the reference's."""
        parameters = parameters_of(optimizer)
        step = self.trace.steps[-1] if self._turn else self._step_for(optimizer, parameters)
        window, self.window = self.window, RunStep()
        step.inputs += window.inputs
        step.backwards += window.backwards
        step.overflows += window.overflows
        step.dtypes |= window.dtypes | {str(parameter.dtype) for parameter in parameters}
        self._streams.close_window(step)
        grad_scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales for itself, too
        scale = 1.0 if grad_scale is None else float(grad_scale)
        groups = [group for group in optimizer.param_groups for _ in group["params"]]
        self._update = []
        for (model, path), parameter, group in zip(self.models.names(parameters), parameters, groups, strict=True):
            applied = gradient_sketch(parameter) / scale
            gradient, clip = self._gradients.unclipped(parameter, applied)
            record = Parameter(
                model,
                path,
                tuple(parameter.shape),
                epsilon(parameter),
                turn=self._turn,
                settings=_settings(group),
                first=self.models.first.pop(parameter, None),
                before=sketch(parameter),
                gradient=gradient,
                applied=applied,
                norms_read=self._gradients.norms_read(parameter),
                clip=clip,
                own_optimizer=type(optimizer).__name__ if has_its_own_step(optimizer) else "",
            )
            self._gradients.stepped(parameter)
            self._update.append((parameter, record))
            step.parameters.append(record)
        self._turn += 1
        self.trace.ended_on_nan = False
        if self._settings.role == "reference":
            self._gradient_sync.save(len(self.trace.steps), self._update, scale, writes=self._posts_for_all)
        elif self._gradient_sync.load(len(self.trace.steps), step, self._update, scale):
            self.trace.changes.add("updated both runs with the reference's gradient, so that errors don't pile up")

    def _step_for(self, optimizer: Optimizer, parameters: list[Tensor]) -> RunStep:
        """Return the step that this optimizer's update belongs to, which may be a new one."""
        steps = self.trace.steps
        self.trace.rank, self.trace.world = rank_and_world()
        is_repeat = any(self._last_step.get(parameter) == len(steps) for parameter in parameters)
        # A model loaded from a backup takes the place of the first, and is not a second one trained beside it.
        is_successor = bool(steps) and self._optimizers[optimizer] == len(steps)
        if not steps or is_repeat or is_successor:
            steps.append(RunStep(untrained=self.models.untrained(self._in_optimizers())))
            self._step_added()
        for parameter in parameters:
            self._last_step[parameter] = len(steps)
        return steps[-1]

    def _step_added(self) -> None:
        """Check the disk at step 1, and decide at step 2 how many steps to take."""
        trace, number, mailbox = self.trace, len(self.trace.steps), self._mailbox
        self.epochs.step_begins(number)
        trained = [parameter for parameter in self._in_optimizers() if parameter.requires_grad]
        gradient_bytes = sum(parameter.numel() * max(4, parameter.itemsize) for parameter in trained)
        if number == 1:
            if self._posts_for_all:
                size = gradient_bytes * (self._settings.steps or FIRST_STEPS + 2)
                self._gradient_sync.require_room(size)
                mailbox.post("progress", f"its gradients will take about {format_bytes(size)} of temporary disk space")
                mailbox.post("average", self.models.has_a_copy_of(self._in_optimizers(), trace.steps[0].untrained))
            self._has_an_average = bool(mailbox.latest("average", wait=self._settings.role == "reference"))
        if number == 2 and not self._settings.steps and (epoch := trace.epoch):
            is_cheap = epoch.steps <= LONGEST_EPOCH and gradient_bytes * epoch.steps <= MOST_BYTES_FOR_AN_EPOCH
            trace.needs_a_short_epoch = bool(epoch.left_out) and not is_cheap
            trace.steps_wanted = number if trace.needs_a_short_epoch else max(FIRST_STEPS, epoch.steps + 1)
        if trace.rank == 0:
            total = f" of at most {trace.steps_wanted}" if self._settings.steps or number > 2 else ""
            mailbox.post("progress", f"step {number}{total}")

    def _in_optimizers(self) -> list[Tensor]:
        return [parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer)]

    def _step_ends(self, event: events.StepEnds) -> None:
        if event.optimizer is self._under_way:
            self._under_way = None
            self.guarded(self._record_weights)(event.optimizer)
        if event.outermost:
            self._progress()
        else:
            self._stepped_in_backward = in_backward()

    def _record_weights(self, optimizer: Optimizer) -> None:
        if not self._turn:  # it never called its closure
            return
        update, self._update = self._update, []  # so as to keep no parameter alive
        for parameter, record in update:
            record.after = sketch(parameter)
            record.state = _state_norms(optimizer.state.get(parameter, {}))
        if self._has_an_average and len(self.trace.steps) == 1 < self.trace.steps_wanted:
            # In a few steps of warm-up, an average of the weights would move by less than float32 can show.
            change = f"enlarged the weights by {ENLARGEMENT - 1:.0%} after step 1"
            self.trace.changes.add(f"{change}, to see whether a copy of them follows, as an average would")
            for parameter, _ in update:
                if parameter.requires_grad:
                    parameter.data.mul_(ENLARGEMENT)
        self._schedules.optimizer_stepped(optimizer)
        self.trace.has_all_steps = self._has_all_steps()
        if self.trace.has_all_steps:
            self.trace.future_rates = self._schedules.future_rates()

    def _has_all_steps(self) -> bool:
        """Return whether the wanted steps are complete, with every optimizer's part of them."""
        taken, wanted = len(self.trace.steps), self.trace.steps_wanted
        if taken < wanted:
            return False
        newest = max(self._optimizers.values())
        current = [optimizer for optimizer, made in self._optimizers.items() if made == newest]
        last_steps = [self._last_step_of(optimizer) for optimizer in current]
        never_stepped = last_steps.count(0)
        is_mid_step = taken == wanted > 1 and taken - 1 in last_steps
        if is_mid_step or (never_stepped and taken < wanted + EXTRA_STEPS):
            return False
        if never_stepped:
            self.trace.notes.add(f"{plural(never_stepped, 'optimizer')} that took no step in the first {taken}")
        return True

    def _last_step_of(self, optimizer: Optimizer) -> int:
        return max((self._last_step.get(parameter, 0) for parameter in parameters_of(optimizer)), default=-1)


def _state_norms(state: dict[str, Any]) -> list[float]:
    tensors = [value for value in state.values() if isinstance(value, Tensor) and value.is_floating_point()]
    return [float(tensor.detach().float().norm()) for tensor in tensors if is_plain(tensor)]


def _settings(group: dict[str, Any]) -> dict[str, float]:
    found: dict[str, Any] = {name: group.get(name) for name in SETTINGS}
    for name in SETTINGS:
        if isinstance(parts := found[name], tuple | list):
            found |= {f"{name}[{index}]": part for index, part in enumerate(parts)}
    return {name: float(value) for name, value in found.items() if isinstance(value, Real | Tensor)}
