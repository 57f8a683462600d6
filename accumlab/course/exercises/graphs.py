"""Lessons 01, 04 and 05: which graphs are alive, and the memory that they take."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accumlab._text import format_bytes
from accumlab._training import Batch
from accumlab.course.exercises import judging, support
from accumlab.course.exercises.judging import Target
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.support import Check, Wrong
from accumlab.experiments import models
from accumlab.experiments.gradients import gradient_error
from accumlab.experiments.tasks import class_loss, pixel_loss
from accumlab.memory import track_memory

BATCH_SIZES = (4, 3, 1)
BUDGET, MOST_PASSES = 3e6, 12  # bytes and forward passes, as lesson 04 asks
SEQUENCES = 3


def _sample_loss(output: Tensor, mask: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(F.interpolate(output[None], mask.shape[1:])[0], mask)


def _one_pass_each_way(answer: Any, size: int) -> AnswerLog:
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 1, 1)).double()
    images = torch.randn(size, 1, 6, 6, dtype=torch.float64)
    masks = [torch.rand(1, 7 + index, 7 + index, dtype=torch.float64).round() for index in range(size)]
    samples = list(zip(images, masks, strict=True))
    parts = support.own_gradients(model, samples, lambda net, pair: _sample_loss(net(pair[0][None])[0], pair[1]))
    seen = AnswerLog(model)
    seen.run(answer, model, images, list(masks), seen.loss(_sample_loss))
    window = seen.rest
    judging.require_gradient(window, Target(parts, [1 / size] * size, masks, "sample"))
    if len(window.forwards) != 1:
        raise Wrong("1 forward pass through the model", f"{len(window.forwards)}, though the gradient is right")
    if (walks := window.forwards[0].walks) > 1:
        raise Wrong("1 backward pass through the model", f"{walks}, though the gradient is right")
    return seen


def one_backward(answer: Any) -> str:
    for size in BATCH_SIZES:
        _one_pass_each_way(answer, size)
    return "One forward pass, one backward pass, and the mean's gradient."


def cut_at_output(answer: Any) -> str:
    for size in BATCH_SIZES:
        seen = _one_pass_each_way(answer, size)
        if sum(call.has_graph for call in seen.rest.losses) < size:
            raise Wrong(f"a call of sample_loss for each of the {size} samples", len(seen.rest.losses))
        if (alive := seen.most_losses).graphs > 1:
            raise Wrong("one loss's graph alive at a time", f"{alive.graphs} alive at once", judging.why_alive(alive))
    return "One loss's graph at a time, and one pass through the model."


def budget(answer: Any) -> str:
    peak = max(_peak(answer, size) for size in (47, 40, 50, 43))
    return f"The big batch's gradient, with a peak of {format_bytes(peak)}."


def _peak(answer: Any, size: int) -> int:
    model, images = models.segmenter().double(), torch.randn(size, 1, 32, 32, dtype=torch.float64)
    masks = (images > 1).double()
    (right,) = support.own_gradients(model, [(images, masks)], pixel_loss)
    seen = AnswerLog(model)
    with track_memory() as trace:
        seen.run(answer, model, seen.loss(pixel_loss), images, masks)
    if not support.matches(seen.rest.gradient, right):
        _explain_gradient(seen, images, right)
    if trace.peak_bytes > BUDGET:
        raise Wrong(f"a peak within {format_bytes(BUDGET)}", format_bytes(trace.peak_bytes), _why_over_budget(seen))
    if (passes := len(seen.rest.forwards)) > MOST_PASSES:
        raise Wrong(f"at most {MOST_PASSES} forward passes for {size} images", passes)
    return trace.peak_bytes


def _explain_gradient(seen: AnswerLog, images: Tensor, right: Tensor) -> None:
    """Raise `Wrong` for a wrong gradient. The answer's micro-batches are recovered from its calls of the loss."""
    window, expected = seen.rest, f"the gradient of all {len(images)} images"
    judging.require_any_gradient(window, expected)
    chosen = [call.given[1] for call in window.losses]
    sizes = [len(batch[0]) for batch in chosen]
    if chosen and sum(sizes) == len(images) and torch.equal(torch.cat([batch[0] for batch in chosen]), images):
        parts = support.own_gradients(seen.untouched, chosen, pixel_loss)
        keys = [batch[0] for batch in chosen]
        judging.require_gradient(window, Target(parts, support.shares(sizes), keys, where=f" of sizes {sizes}"))
    samples = sum(call.size for call in window.forwards)
    cause = f"Only {samples} images went through the model." if samples < len(images) else ""
    error = gradient_error(window.gradient, right)
    raise Wrong(expected, f"an error of {error:.2g}", cause or judging.why_scaled(window.gradient, right))


def _why_over_budget(seen: AnswerLog) -> str:
    alive = seen.most_forwards
    if alive.graphs > 1:
        return f"{alive.graphs} graphs were alive at once. {judging.why_alive(alive)}"
    largest = f"The largest forward pass took {max((call.size for call in seen.rest.forwards), default=0)} images."
    kept = " Backward freed none of the saved tensors on its way, which is what retain_graph=True does."
    return largest + kept * seen.rest.retained


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 5, batch_first=True), nn.Linear(5, 1)
        self.states: list[tuple[Tensor, Tensor]] = []  # each call's state in and out, with h and c stacked

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        output, after = self.lstm(x, state)
        returned = torch.stack(after).detach()
        self.states.append((torch.stack(tuple(state)).detach() if state is not None else returned * 0, returned))
        return self.head(output), after


def _chunk_loss(model: nn.Module, chunk: Batch) -> Tensor:
    x, y, state = chunk
    return F.mse_loss(model(x, state)[0], y)


def truncate(answer: Any) -> str:
    for length in (4, 6):
        model = _Recurrent().double()
        chunks = [tuple(torch.randn(2, SEQUENCES, 7, 1, dtype=torch.float64)) for _ in range(length)]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        seen = AnswerLog(model, optimizer)
        seen.run(answer, model, optimizer, list(chunks))
        judging.require_steps(seen, length, f"{length} chunks")
        if len(model.states) == length:  # with extra passes, it is unclear which state should feed which
            _require_carried(model.states)
        _require_own_gradients(seen, chunks)
        judging.require_one_graph(seen, SEQUENCES, "chunk")
    return "The state's values go on, and its graph doesn't."


def _require_carried(states: list[tuple[Tensor, Tensor]]) -> None:
    for chunk in range(1, len(states)):
        given, returned = states[chunk][0], states[chunk - 1][1]
        if not support.matches(given, returned):
            h, c = map(_describe_state, given, returned)
            raise Wrong(f"chunk {chunk + 1} to start from the state (h, c) that chunk {chunk} left", f"h {h} and c {c}")


def _describe_state(given: Tensor, returned: Tensor) -> str:
    if support.matches(given, returned):
        return "as it was left"
    return "with other values" if given.any() else "all zeros"


def _require_own_gradients(seen: AnswerLog, chunks: list[tuple[Tensor, ...]]) -> None:
    state = None
    for step, (x, y) in enumerate(chunks):
        model = seen.model_at(step)
        with torch.no_grad():
            _, after = copy.deepcopy(model)(x, state)
        parts = support.own_gradients(model, [(x, y, state)], _chunk_loss)
        judging.require_gradient(seen.steps[step], Target(parts, [1.0], [x], "chunk", f" at step {step + 1}"))
        state = after


def validate(answer: Any) -> str:
    modes: list[bool] = []
    for sizes in ([16] * 5, [8] * 7):
        model, loader = support.classifier(), support.batches(sizes)
        losses = torch.stack([class_loss(model, batch).detach() for batch in loader])
        known = [(losses.sum(), "That is their sum."), (losses[-1], "That is the last batch's loss.")]
        seen = AnswerLog(model)
        model.register_forward_pre_hook(lambda model, _: modes.append(model.training))
        got = seen.run(answer, model, seen.loss(class_loss), loader)
        _require_no_graph(seen)
        support.require_number(got, losses.mean(), f"batches of sizes {sizes}", known)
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


EXERCISES: dict[str, Check] = {
    "01-one-backward": one_backward,
    "01-cut": cut_at_output,
    "01-silent": support.number(
        6,
        "Each backward adds 2, and since additions save no tensors there is nothing to free and nothing to raise.",
        {
            2: "That is x.grad after one backward, and .grad adds up.",
            3: "That would be so for y = x + 1. Here x appears twice.",
            0: "No error here: does an addition need to save a tensor?",
        },
    ),
    "04-budget": budget,
    "04-largest": support.number(
        16,
        "16 GB go to weights, gradients and Adam's two moments, which leaves 8 GB for the samples.",
        {
            48: "That many leave no room for the model itself.",
            40: "That many leave 4 GB: room for the weights, and none for their gradients or Adam's state.",
            32: "That many leave 8 GB: room for weights and gradients. Adam keeps two more numbers for each.",
            24: "That many leave 12 GB: room for three numbers a parameter. With Adam there are four.",
        },
    ),
    "05-truncate": truncate,
    "05-validate": validate,
}
