"""Lesson 05."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accumlab.course.exercises.judging import Target, require_gradient, require_one_graph, require_steps
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.tools import Check, Wrong, batches, classifier, close, own_gradients, require_number
from accumlab.experiments.tasks import class_loss

SEQUENCES = 3


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 5, batch_first=True), nn.Linear(5, 1)
        self.states: list[tuple[Tensor, Tensor]] = []  # given and returned, with h and c stacked

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        output, after = self.lstm(x, state)
        returned = torch.stack(after).detach()
        self.states.append((torch.stack(tuple(state)).detach() if state is not None else returned * 0, returned))
        return self.head(output), after


def truncate(answer: Any) -> str:
    for length in (4, 6):
        model = _Recurrent().double()
        chunks = [tuple(torch.randn(2, SEQUENCES, 7, 1, dtype=torch.float64)) for _ in range(length)]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        seen = AnswerLog(model, optimizer)
        seen.run(answer, model, optimizer, list(chunks))
        require_steps(seen, length, f"{length} chunks")
        if len(model.states) == length:  # with more passes, which one feeds which is not known
            _require_carried(model.states)
        _require_own_gradients(seen, chunks)
        require_one_graph(seen, SEQUENCES, "chunk")
    return "The state's values go on, and its graph doesn't."


def _require_carried(states: list[tuple[Tensor, Tensor]]) -> None:
    for chunk in range(1, len(states)):
        given, returned = states[chunk][0], states[chunk - 1][1]
        if close(given, returned):
            continue
        parts = [
            f"{name} {'as it was left' if close(now, before) else 'with other values' if now.any() else 'all zeros'}"
            for name, now, before in zip("hc", given, returned, strict=True)
        ]
        raise Wrong(f"chunk {chunk + 1} to start from the state (h, c) that chunk {chunk} left", " and ".join(parts))


def _require_own_gradients(seen: AnswerLog, chunks: list[tuple[Tensor, ...]]) -> None:
    state = None
    for step, (x, y) in enumerate(chunks):
        model = seen.model_at(step)
        with torch.no_grad():
            _, after = copy.deepcopy(model)(x, state)
        parts = own_gradients(model, [(x, y, state)], lambda net, chunk: F.mse_loss(net(*chunk[::2])[0], chunk[1]))
        require_gradient(seen.steps[step], Target(parts, [1.0], [x], "chunk", f" at step {step + 1}"))
        state = after


def validate(answer: Any) -> str:
    modes: list[bool] = []
    for sizes in ([16] * 5, [8] * 7 + [3]):
        model, loader = classifier(), batches(sizes)
        losses = torch.stack([class_loss(model, batch).detach() for batch in loader])
        known = [
            (losses.sum(), "That is their sum."),
            (losses[-1], "That is the last batch's loss."),
            (losses @ torch.tensor(sizes).double() / sum(sizes), "That is the mean over samples, not over batches."),
        ]
        seen = AnswerLog(model)
        model.register_forward_pre_hook(lambda model, _: modes.append(model.training))
        got = seen.run(answer, model, seen.loss(class_loss), loader)
        _require_no_graph(seen)
        require_number(got, losses.mean(), f"batches of sizes {sizes}", known)
        if not all(parameter.requires_grad for parameter in model.parameters()):
            raise Wrong("a model that can go on training", "parameters left with requires_grad=False")
        if not torch.is_grad_enabled():
            raise Wrong("training to be able to go on", "autograd left switched off")
    remark = " The model ran in train mode: with dropout or BatchNorm, it would need model.eval()."
    return "No graph is built, so there is none to leak." + remark * any(modes)


def _require_no_graph(seen: AnswerLog) -> None:
    forwards, most = seen.rest.forwards, seen.most_forwards.graphs
    if built := sum(call.has_graph for call in forwards):
        cause = f"Autograd was on, and {most} of those graphs were alive at once." if most > 1 else "Autograd was on."
        raise Wrong("no graph to be built", f"a graph in {built} of {len(forwards)} forward passes", cause)


EXERCISES: dict[str, Check] = {"05-truncate": truncate, "05-validate": validate}
