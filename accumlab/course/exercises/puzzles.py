"""The puzzles. Each defines a big-batch training, and one grader checks a loop against it and a memory budget."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from accumlab import _device
from accumlab._text import format_bytes, plural
from accumlab._training import Batch, LossFn
from accumlab.course.exercises.support import Check, Wrong, as_number, describe_answer, matches
from accumlab.experiments import data
from accumlab.experiments.gradients import gradient_error
from accumlab.experiments.tasks import class_loss
from accumlab.memory import track_memory

MICRO_BATCH_SIZE, WINDOW_LENGTH = 16, 4
SAMPLES = 192  # three steps: a first, a middle and a last. More would be slow under `track_memory`
STEPS_TOLERANCE = 1e-5  # several steps add up the rounding of a factor that the learner worked out in float32
ACTIVATION_BUDGET = 1.5  # times one micro-batch's activations: room for small tensors, but not for a second graph


def _network(first: nn.Module, width: int, classes: int = 10) -> nn.Module:
    body = nn.Sequential(first, nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(width, classes))).double()


def _with_frozen_batchnorm() -> nn.Module:
    return _network(nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128).requires_grad_(False)), 128).eval()


def _digits() -> tuple[Tensor, Tensor]:
    images, labels = data.digits()
    return (images - images.mean(0)).double() / images.std(), labels  # standardized, so that a few steps show progress


def _episodes() -> tuple[Tensor, ...]:
    images, labels = _digits()
    actions = torch.randint_like(labels, 10)
    return images, actions, -(actions - labels).abs().double()


def _pairs() -> tuple[Tensor, ...]:
    images, _ = _digits()
    return images, images.roll(1, dims=1)


def _cosine_loss(model: Any, batch: Batch) -> Tensor:
    return F.cross_entropy(5 * F.normalize(model.body(batch[0])) @ F.normalize(model.head.weight).T, batch[1])


def _weighted_loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], weight=torch.arange(1, 11).double())


def _policy_loss(model: nn.Module, batch: Batch) -> Tensor:
    states, actions, rewards = batch
    policy = torch.distributions.Categorical(logits=model(states))
    advantages = (rewards - rewards.mean()) / rewards.std()
    return -(advantages * policy.log_prob(actions) + 0.1 * policy.entropy()).mean()


def _contrastive_loss(model: nn.Module, batch: Batch) -> Tensor:
    left, right = (F.normalize(model(images)) for images in batch)
    return F.cross_entropy(5 * left @ right.T, torch.arange(len(left)))


def _state(model: nn.Module) -> Tensor:
    """Return a copy of the weights and of BatchNorm's statistics, as one vector."""
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values() if tensor.is_floating_point()])


def _run(train: Any, model: nn.Module, optimizer: Optimizer, loader: list[Batch]) -> tuple[list[Tensor], Any]:
    """Return the model's change after each step and at the end, and what `train` returned."""
    start, changes = _state(model), []
    optimizer.register_step_post_hook(lambda *_: changes.append(_state(model) - start))
    returned = train(model, optimizer, loader)
    return [*changes, _state(model) - start], returned


@dataclass(frozen=True)
class Puzzle:
    """The training that a loop has to reproduce. Nothing here knows the loop, or what is wrong with it."""

    loss: LossFn = class_loss
    log: LossFn | None = None  # what the loop must return for each step, if anything
    make_model: Callable[[], nn.Module] = lambda: _network(nn.Linear(64, 128), 128)
    make_data: Callable[[], tuple[Tensor, ...]] = _digits
    samples: int = SAMPLES
    max_norm: float | None = None
    decays: bool = False  # the learning rate falls in a straight line, and is 0 after the last step

    @cached_property
    def _inputs(self) -> tuple[nn.Module, list[Batch]]:
        with _device.seeded(0):
            model = self.make_model()
            columns = [column[: self.samples].clone().split(MICRO_BATCH_SIZE) for column in self.make_data()]
        return model, list(zip(*columns, strict=True))

    def setup(self) -> tuple[nn.Module, Optimizer, list[Batch]]:
        """Return a new model, its optimizer and the list of micro-batches, with the same values at every call."""
        model, loader = copy.deepcopy(self._inputs)
        return model, torch.optim.SGD(model.parameters(), lr=0.2), loader

    def train_big_batch(self, model: nn.Module, optimizer: Optimizer, loader: list[Batch]) -> list[float]:
        """Train with one forward pass for each window, and return each step's loss."""
        starts, history = range(0, len(loader), WINDOW_LENGTH), []
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0 if self.decays else 1.0, len(starts))
        for start in starts:
            batch = [torch.cat(parts) for parts in zip(*loader[start : start + WINDOW_LENGTH], strict=True)]
            history.append((self.log or self.loss)(model, batch).item())
            optimizer.zero_grad()
            self.loss(model, batch).backward()
            if self.max_norm:
                nn.utils.clip_grad_norm_(model.parameters(), self.max_norm)
            optimizer.step()
            scheduler.step()
        return history

    @cached_property
    def _reference(self) -> tuple[list[Tensor], list[float], int]:
        """Return the big batch's changes and losses, and how many bytes of activations a loop may hold at once."""
        model, optimizer, loader = self.setup()
        with track_memory() as trace:
            self.loss(model, loader[0])
        changes, history = _run(self.train_big_batch, model, optimizer, loader)
        return changes, history, round(ACTIVATION_BUDGET * max(trace.timeline["activations"]))

    def check(self, answer: Any) -> str:
        right_changes, history, budget = self._reference
        inputs = self.setup()
        with track_memory() as trace:
            changes, returned = _run(answer, *inputs)
        _require_changes(changes, right_changes)
        if self.log:
            _require_history(returned, history)
        peak = max(trace.timeline["activations"])
        used, allowed = format_bytes(peak), format_bytes(budget)
        if peak > budget:
            raise Wrong(f"at most {allowed} of activations at once", f"{used}, with the right weights")
        if self.log and any(getattr(loss, "requires_grad", False) for loss in returned):
            raise Wrong("logged losses with no graph", "tensors with a grad_fn, with the right weights")
        return f"Every step matches the big batch's, with {used} of activations. The budget is {allowed}."


def _require_changes(changes: list[Tensor], right_changes: list[Tensor]) -> None:
    steps = len(right_changes) - 1
    if len(changes) - 1 != steps:
        raise Wrong(plural(steps, "optimizer step"), len(changes) - 1)
    for step, (change, right) in enumerate(zip(changes, right_changes, strict=True), 1):
        if not matches(change, right, STEPS_TOLERANCE):
            when = f"after step {step}" if step <= steps else "when the loop ends"
            error = f"{100 * gradient_error(change, right):.4g}%"
            raise Wrong(f"the big batch's model {when}", f"a model whose change since the start is off by {error}")


def _require_history(returned: Any, history: list[float]) -> None:
    if not isinstance(returned, list | tuple) or len(returned) != len(history):
        expected = f"a list of {len(history)} losses to be returned"
        raise Wrong(expected, f"{describe_answer(returned)}, with the right weights")
    for step, (loss, right) in enumerate(zip(map(as_number, returned), history, strict=True), 1):
        if not matches(loss, right, STEPS_TOLERANCE):
            raise Wrong(f"a logged loss of {right:.6g} at step {step}", f"{loss:.6g}, with the right weights")


PUZZLES = {
    1: Puzzle(),
    2: Puzzle(log=class_loss),
    3: Puzzle(lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1), class_loss),
    4: Puzzle(samples=168),  # the last window has 16, 16 and 8
    5: Puzzle(),
    6: Puzzle(
        log=class_loss,
        make_model=lambda: _network(nn.Embedding(data.VOCABULARY, 32), 32, data.VOCABULARY),
        make_data=lambda: data.pad_speeches(data.speeches(32)[:SAMPLES]),
    ),
    7: Puzzle(_cosine_loss),
    8: Puzzle(max_norm=0.25, decays=True),
    9: Puzzle(make_model=_with_frozen_batchnorm),
    10: Puzzle(_weighted_loss, _weighted_loss),
    11: Puzzle(_policy_loss, make_data=_episodes),
    # This model is wider, so that the budget has room for the 64 by 64 scores beside one micro-batch's graph.
    12: Puzzle(_contrastive_loss, _contrastive_loss, lambda: _network(nn.Linear(64, 256), 256), _pairs),
}
EXERCISES: dict[str, Check] = {f"puzzle-{number}": puzzle.check for number, puzzle in PUZZLES.items()}
