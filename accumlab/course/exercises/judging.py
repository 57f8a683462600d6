"""Check the record of what an answer did against what its exercise asks for.

Only the result decides whether an answer is right. An event is named as the cause only if it explains that result.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from accumlab._text import format_numbers, plural
from accumlab._training import Batch, LossFn
from accumlab.course.exercises.observing import AnswerLog, AnswerWindow, LiveGraphs, Pass
from accumlab.course.exercises.support import TOLERANCE, Wrong, matches, mix, own_gradients, shares
from accumlab.experiments.gradients import fit_weights, gradient_error
from accumlab.experiments.tasks import class_loss

CLIP_TOLERANCE = 1e-4  # clipping adds 1e-6 to the norm


@dataclass(frozen=True)
class Target:
    """The right gradient: the sum of `parts`, one for each micro-batch, times their `weights`.

    A call of the loss belongs to micro-batch i if the tensor `keys[i]` is among its arguments.
    """

    parts: Sequence[Tensor]
    weights: Sequence[float]
    keys: Sequence[Tensor]
    noun: str = "micro-batch"
    where: str = ""  # such as " at step 2"

    @property
    def gradient(self) -> Tensor:
        return mix(self.parts, self.weights)

    def __str__(self) -> str:
        if len(self.parts) == 1:
            return f"the {self.noun}'s own gradient{self.where}"
        return f"weights {format_numbers(self.weights, 12)} for {plural(len(self.parts), self.noun)}{self.where}"

    def calls(self, window: AnswerWindow) -> list[list[Pass]]:
        return [[call for call in window.losses if _contains(call.given, key)] for key in self.keys]

    def loss_weights(self, window: AnswerWindow) -> list[float]:
        """Return the total factor with which each micro-batch's loss was back-propagated."""
        return [sum(call.weight for call in own) for own in self.calls(window)]


def _contains(given: object, key: Tensor) -> bool:
    if isinstance(given, list | tuple):
        return any(_contains(item, key) for item in given)
    return isinstance(given, Tensor) and given.shape == key.shape and bool((given == key).all())


def target_for(
    model: nn.Module, window: Sequence[Batch], counts: Sequence[float], loss_fn: LossFn = class_loss, where: str = ""
) -> Target:
    """Return the big batch's gradient for a window of (inputs, labels), whose micro-batches have those counts."""
    parts = own_gradients(model, window, loss_fn)
    return Target(parts, shares(counts), [inputs for inputs, _ in window], where=where)


def step_targets(
    seen: AnswerLog, loader: list[Batch], length: int, loss_fn: LossFn = class_loss, where: str = " at step {step}"
) -> Iterator[tuple[AnswerWindow, Target]]:
    """Require a step for each window of `length` micro-batches. Yield what each step saw, and its right gradient."""
    starts = range(0, len(loader), length)
    require_steps(seen, len(starts), f"{len(loader)} micro-batches in windows of {length}")
    for step, start in enumerate(starts):
        window = loader[start : start + length]
        sizes = [len(inputs) for inputs, _ in window]
        place = where.format(step=step + 1, sizes=sizes)
        yield seen.steps[step], target_for(seen.model_at(step), window, sizes, loss_fn, place)


def noun_and_numbers(numbers: Sequence[int], noun: str) -> str:
    """Return a phrase such as `micro-batch 2`, or `micro-batches 1, 2, 3`."""
    return f"{plural(len(numbers), noun).partition(' ')[2]} {format_numbers(numbers, 12)}"


def require_gradient(window: AnswerWindow, target: Target) -> None:
    gradient = window.gradient
    if matches(gradient, target.gradient):
        return
    expected = str(target)
    require_any_gradient(window, expected)
    found = fit_weights(gradient, target.parts)
    if not found or not matches(mix(target.parts, found), gradient):
        error = gradient_error(gradient, target.gradient)
        raise Wrong(expected, f"another gradient, with an error of {error:.2g}", _why_stale(window))
    cause = _why_left_out(window, target, found) or _repeated_or_altered(window, target, found)
    got = f"weights {format_numbers(found, 12)}" if len(found) > 1 else f"{found[0]:.3g} times that"
    raise Wrong(expected, got, cause or why_scaled(found, target.weights) or _why_equal_weights(found, target.weights))


def require_any_gradient(window: AnswerWindow, expected: str) -> None:
    if not window.gradient.any():
        raise Wrong(expected, "no gradient", why_empty(window))


def why_empty(window: AnswerWindow) -> str:
    if window.backwards:
        cleared = any(change.is_clear and change.after == window.backwards for change in window.changes)
        return ".grad was cleared after the last backward pass." if cleared else ""
    if window.forwards and not any(call.has_graph for call in window.forwards):
        return "No forward pass built a graph."
    if any(call.walks for call in window.forwards):
        return "A backward pass went into the model, but it was not one that adds to .grad."
    if any(call.walks for call in window.losses):
        return "The loss was back-propagated, but the gradient stopped before it reached the model."
    return "No backward pass reached the model."


def why_lost(window: AnswerWindow) -> str:
    """Return a sentence on any clearing of `.grad` between the window's backward passes, or ""."""
    clears = [change.after for change in window.changes if change.is_clear and 0 < change.after < window.backwards]
    if not clears:
        return ""
    return f".grad was cleared after backward {noun_and_numbers(clears, 'pass')} of {window.backwards}."


def _why_stale(window: AnswerWindow) -> str:
    if window.inherited and window.backwards and not any(change.is_clear for change in window.changes):
        return ".grad still held the previous step's gradient when this one's backward began."
    return ""


def _why_left_out(window: AnswerWindow, target: Target, found: Sequence[float]) -> str:
    missing = [place for place, weight in enumerate(found) if abs(weight) < TOLERANCE]
    if not missing:
        return ""
    calls = target.calls(window)
    names = noun_and_numbers([place + 1 for place in missing], target.noun)
    if any(calls) and not any(calls[place] for place in missing):
        return f"The loss was not computed for {names}{target.where}."
    walked = [call for place in missing for call in calls[place] if call.walks]
    if all(calls[place] for place in missing) and not walked:
        return f"No backward pass went through the loss of {names}."
    last_clear = max((change.clock for change in window.changes if change.is_clear), default=0)
    return why_lost(window) if walked and all(call.walked_at < last_clear for call in walked) else ""


def _repeated_or_altered(window: AnswerWindow, target: Target, found: Sequence[float]) -> str:
    """Return the cause of the weights `found`, if it is repeated backward passes or a change to `.grad`."""
    given = target.loss_weights(window)
    walks = [sum(call.walks for call in own) for own in target.calls(window)]
    if max(walks) > 1 and matches(given, found):
        return f"Backward went through their losses {format_numbers(walks, 12)} times."
    return _why_altered(window) if matches(given, target.weights) else ""


def _why_altered(window: AnswerWindow) -> str:
    change = next((change for change in window.changes if change.after and change.old), None)
    if change is None:
        return ""
    when = f"After backward pass {change.after} of {window.backwards}"
    return f"{when}, something changed the norm of .grad from {change.old:.3g} to {change.new:.3g}."


def _why_equal_weights(found: Sequence[float], right: Sequence[float]) -> str:
    if not matches(found, [found[0]] * len(found)) or matches(right, [right[0]] * len(right)):
        return ""
    cause = "They all got the same weight, but their counts differ."
    if not matches(sum(found), sum(right)):
        cause += f" Their weights also add up to {sum(found):.3g}, not {sum(right):.3g}."
    return cause


def why_scaled(got: Tensor | Sequence[float], right: Tensor | Sequence[float]) -> str:
    """Say how much too large or too small a gradient is, if its direction is right."""
    ratio = float(sum(a * b for a, b in zip(got, right, strict=True)) / sum(b * b for b in right))
    if ratio <= 0 or not matches(got, [ratio * float(value) for value in right]):
        return ""
    size = f"{ratio:.4g} times too large" if ratio > 1 else f"{1 / ratio:.4g} times too small"
    return f"The direction is right, but the gradient is {size}."


def why_alive(alive: LiveGraphs) -> str:
    if alive.retained:
        return "A graph still held its saved tensors after its backward, which is what retain_graph=True does."
    return "Backward had not yet gone through one graph when the next was built." if alive.graphs > 1 else ""


def require_one_graph(seen: AnswerLog, most_samples: int, noun: str = "micro-batch") -> None:
    alive = seen.most_forwards
    if alive.samples > most_samples:
        expected = f"one {noun}'s graph alive at a time, with at most {plural(most_samples, 'sample')}"
        if alive.graphs == 1:
            raise Wrong(expected, f"one forward pass over {alive.samples} samples")
        raise Wrong(expected, f"{alive.graphs} graphs alive at once", why_alive(alive))


def require_steps(seen: AnswerLog, wanted: int, given: str) -> None:
    if len(seen.steps) == wanted:
        return
    cause = ""
    if seen.steps:
        cause = f"The steps came after {format_numbers([step.backwards for step in seen.steps], 12)} backward passes."
    if seen.rest.backwards:
        cause += f" {plural(seen.rest.backwards, 'backward pass')} at the end had no step."
    raise Wrong(f"{plural(wanted, 'optimizer step')} for {given}", len(seen.steps), cause.strip())


def require_ready_for_more(seen: AnswerLog, model: nn.Module, call_again: Callable[[], object]) -> None:
    """Require that the answer's next call starts from an empty `.grad`. Call this last: it may train further."""
    if seen.rest.gradient.any():  # that is fine if the answer clears before its first backward
        again = AnswerLog(model)
        again.run(call_again)
        if again.rest.inherited:
            raise Wrong(".grad cleared before the next call's first backward", "gradient still in it")


def require_clipped(window: AnswerWindow, target: Target, max_norm: float) -> None:
    """Require the target's gradient, clipped to `max_norm`, which must be below its norm.

    Clipping hides a wrong scale, so check the scale first, in a run that is not clipped.
    """
    gradient, whole = window.gradient, target.gradient
    if matches(gradient, whole * max_norm / whole.norm(), CLIP_TOLERANCE):
        return
    expected = f"the big batch's gradient, cut from a norm of {whole.norm():.3g} to {max_norm:g}{target.where}"
    got = f"a norm of {gradient.norm():.3g}"
    if matches(gradient, whole):
        raise Wrong(expected, got, "That is the big batch's gradient, unclipped.")
    if matches(gradient, whole.clamp(-max_norm, max_norm)):
        raise Wrong(expected, got, f"Each number in it was limited to ±{max_norm:g}, where the limit is on its norm.")
    if matches(gradient, whole * gradient.norm() / whole.norm()):
        raise Wrong(expected, f"the right direction, with {got}")
    inside = any(0 < change.after < window.backwards for change in window.changes)
    raise Wrong(expected, f"another direction, with {got}", _why_altered(window) if inside else _why_stale(window))
