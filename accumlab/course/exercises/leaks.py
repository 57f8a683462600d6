"""Lesson 05."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accumlab._text import format_bytes
from accumlab.course.exercises.tools import Check, Wrong, batches, classifier, close, require_freed, weights_of
from accumlab.experiments.tasks import class_loss
from accumlab.memory import track_memory


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 5), nn.Linear(5, 1)
        self.states_given: list[bool] = []
        self.outputs: list[Tensor] = []

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        self.states_given.append(state is not None and bool(state[0].any()))
        output, state = self.lstm(x, state)
        self.outputs.append(output)
        return self.head(output), state


def truncate(answer: Any) -> str:
    for length in (4, 6):
        model = _Recurrent().double()
        chunks = [tuple(torch.randn(2, 5, 3, 1, dtype=torch.float64)) for _ in range(length)]
        twin, state = copy.deepcopy(model), None
        optimizer = torch.optim.SGD(twin.parameters(), 0.1)
        for x, y in chunks:
            prediction, state = twin(x, state)
            optimizer.zero_grad()
            F.mse_loss(prediction, y).backward()
            optimizer.step()
            state = tuple(part.detach() for part in state)
        answer(model, torch.optim.SGD(model.parameters(), 0.1), chunks)
        if len(model.states_given) > 1 and not any(model.states_given):
            cause = "That ends the error by wiping the LSTM's memory. Keep the state's values, and drop its graph."
            raise Wrong("the state carried from chunk to chunk", "a fresh state for every chunk", cause)
        if not close(weights_of(model), weights_of(twin)):
            cause = "Each chunk needs one backward on its own mean squared error, one step, and one zero_grad."
            raise Wrong("the weights of truncated back-propagation", "other weights", cause)
        require_freed(model.outputs)
    return "The state's values go on, and its graph doesn't."


def validate(answer: Any) -> str:
    for length in (5, 8):
        model, loader = classifier(), batches([16] * length)
        right = sum(class_loss(model, batch).item() for batch in loader) / length
        with track_memory() as trace:
            got = answer(model, class_loss, loader)
        if torch.is_tensor(got) and got.requires_grad:
            cause = "The total holds every batch's graph. Run the loop under torch.no_grad()."
            raise Wrong("a number with no graph", "a tensor with a grad_fn", cause)
        if got is None or not close(got, right):
            raise Wrong(f"{right:.4f}", got, "Return the mean of the batches' losses.")
        if recorded := max(trace.timeline["activations"]):
            cause = "The leak is gone, but each batch still builds a graph that nobody uses. Turn autograd off."
            raise Wrong("no activations recorded", f"{format_bytes(recorded)} of them", cause)
    return "No graph is built, so there is none to leak."


EXERCISES: dict[str, Check] = {"05-truncate": truncate, "05-validate": validate}
