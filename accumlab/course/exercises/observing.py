"""Record what an answer does to a model: its passes, the graphs that it keeps, and every change to `.grad`.

This only measures, so it doesn't matter how an answer is written. What happened to `.grad` is read from the recorder's
log, and the passes are followed through hooks on the grader's own model and loss.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from accumlab.experiments.gradients import gradient_of
from accumlab.trace.log import Backward, Excuse, LoopLog
from accumlab.trace.recorder import Recorder

ROUNDING = 1e-9  # a float64 norm that changes by a smaller share has not changed


@dataclass(eq=False)
class Pass:
    """A forward pass of the model, or a call of the loss."""

    size: int  # samples
    given: tuple[Any, ...] = ()  # a loss's arguments, other than tensors with a graph
    has_graph: bool = False
    walks: int = 0  # backward passes that went through it
    weight: float = 0.0  # for a loss: the total factor with which it was back-propagated
    walked_at: int = 0  # the log's clock at the latest of those backward passes


@dataclass(frozen=True)
class NormChange:
    """A change to the norm of `.grad` that backward didn't make. It came `after` that many backward passes."""

    after: int
    clock: int
    old: float
    new: float

    @property
    def is_clear(self) -> bool:
        return self.new == 0


@dataclass(frozen=True, order=True)
class LiveGraphs:
    """Counts of the graphs that were alive at one moment. Instances are ordered by `samples` first."""

    samples: int = 0
    graphs: int = 0
    retained: int = field(default=0, compare=False)  # graphs still alive after a backward pass ran them

    @classmethod
    def of(cls, calls: list[Pass]) -> "LiveGraphs":
        return cls(sum(call.size for call in calls), len(calls), sum(call.walks > 0 for call in calls))


@dataclass
class AnswerWindow:
    """Everything that happened between two optimizer steps, or between the last step and the answer's end."""

    forwards: list[Pass] = field(default_factory=list)
    losses: list[Pass] = field(default_factory=list)
    backwards: int = 0  # passes that wrote to `.grad`
    changes: list[NormChange] = field(default_factory=list)
    inherited: bool = False  # .grad was not empty when its first backward began
    retained: bool = False  # one of its backward passes freed nothing
    gradient: Tensor = field(default_factory=lambda: torch.zeros(0))  # at the step, or the end


class AnswerLog:
    """What an answer did, once `run` has called it. `steps` has a window for each step, and `rest` what came after."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        self.untouched = copy.deepcopy(model)
        self.steps: list[AnswerWindow] = []
        self.weights: list[Tensor] = []  # the model's, before each step
        self.rest = AnswerWindow()
        self.most_forwards = self.most_losses = LiveGraphs()
        # A pass stays in these while its graph is alive: each value is a tensor that only that graph holds.
        self._live_forwards: WeakValueDictionary[Pass, Tensor] = WeakValueDictionary()
        self._live_losses: WeakValueDictionary[Pass, Tensor] = WeakValueDictionary()
        self._parameters = list(model.parameters())
        self._recorder = Recorder(LoopLog(is_detailed=True))
        self._norms: dict[int, float] = {}  # each parameter's `.grad` norm, as of `_clock`
        self._clock = 0  # the log has been read up to this time

        # Lambdas, not bound methods: an answer that copies the model must not copy this with it.
        last_layer = [layer for layer in model.modules() if list(layer.parameters(recurse=False))][-1]
        last_layer.register_forward_hook(lambda _, __, output: self._forward(output))
        if optimizer:
            optimizer.register_step_pre_hook(lambda *_: self._step_begins())
            optimizer.register_step_post_hook(lambda *_: self._step_ends())

    def run(self, answer: Callable[..., Any], *args: Any) -> Any:
        """Call `answer(*args)`, and return its result."""
        with self._recorder.recording():
            self._norms = {self._recorder.tracker.of(parameter).number: 0.0 for parameter in self._parameters}
            result = answer(*args)
            self._end_window()
        return result

    def loss(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Return a wrapper of the loss `function` that records its calls. Pass it to the answer."""

        def watched(*args: Any, **kwargs: Any) -> Tensor:
            arguments = (*args, *kwargs.values())
            given = tuple(value for value in arguments if not getattr(value, "requires_grad", False))
            call = Pass(len(arguments[0]) if arguments and isinstance(arguments[0], Tensor) else 1, given)
            result = self._track_graph(function(*args, **kwargs), call, self._live_losses)
            self.rest.losses.append(call)
            self.most_losses = max(self.most_losses, LiveGraphs.of(list(self._live_losses)))
            return result

        return watched

    def model_at(self, step: int) -> nn.Module:
        """Return a copy of the model, with no hooks, as it was just before that step."""
        model = copy.deepcopy(self.untouched)
        nn.utils.vector_to_parameters(self.weights[step], model.parameters())
        return model

    def _forward(self, output: Tensor) -> Tensor:
        call = Pass(len(output))
        output = self._track_graph(output, call, self._live_forwards)
        self.rest.forwards.append(call)
        self.most_forwards = max(self.most_forwards, LiveGraphs.of(list(self._live_forwards)))
        return output

    def _track_graph(self, output: Tensor, call: Pass, live: WeakValueDictionary[Pass, Tensor]) -> Tensor:
        """Return `output` times a tensor of 1 that only the graph holds, to track the graph's lifetime.

        That tensor dies when backward frees the graph, or when nothing refers to the graph any more.
        """
        if not (torch.is_grad_enabled() and output.requires_grad):
            return output
        one = torch.ones((), dtype=output.dtype)
        call.has_graph = True
        live[call] = one
        marked = output * one
        assert marked.grad_fn
        # Hook the node, because a tensor's hook also fires when autograd.grad stops at that tensor.
        marked.grad_fn.register_prehook(lambda gradients: self._on_backward(call, gradients[0]))
        return marked

    def _on_backward(self, call: Pass, gradient: Tensor) -> None:
        call.walks += 1
        call.weight += gradient.item() if gradient.ndim == 0 else 0
        call.walked_at = self._recorder.log.clock

    def _end_window(self) -> None:
        """Fill in the present window from the log."""
        self._recorder.catch_up()
        window, log, first_layer = self.rest, self._recorder.log, next(iter(self._norms))
        for event in log.since(self._clock):
            old = math.hypot(*self._norms.values())
            for key in self._norms.keys() & event.totals.keys():
                self._norms[key] = total.norm if (total := event.totals[key]) else 0.0
            new = math.hypot(*self._norms.values())
            if not isinstance(event, Backward):
                if math.isfinite(old) and not math.isclose(old, new, rel_tol=ROUNDING):
                    window.changes.append(NormChange(window.backwards, event.clock, old, new))
            elif event.totals.get(first_layer) and event.excuse is not Excuse.FAILED:  # it went through all the model
                window.inherited |= bool(old and not window.backwards)
                window.retained |= event.retained
                window.backwards += 1
        self._clock = log.clock
        if any(parameter.requires_grad for parameter in self._parameters):  # an answer may have frozen the model
            window.gradient = gradient_of(nn.ParameterList(self._parameters))

    def _step_begins(self) -> None:
        self.weights.append(nn.utils.parameters_to_vector(self._parameters).detach().clone())

    def _step_ends(self) -> None:
        """End the window after the step and not before it, because a closure computes its gradient inside the step."""
        self._end_window()
        self.steps.append(self.rest)
        self.rest = AnswerWindow()
