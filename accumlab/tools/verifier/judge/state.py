"""Compare all but the gradient: the optimizer's settings, clipping, weights, ranks, and untrained tensors."""

import math
from collections.abc import Sequence

import numpy as np

from accumlab._text import listed, told_apart
from accumlab.tools.report import LESSON_06, LESSON_07, LESSON_08
from accumlab.tools.verifier.distance import Distance, Pair, Tolerance, Which, are_equal, distance_of, modules_of, norm
from accumlab.tools.verifier.judge.gradients import measure
from accumlab.tools.verifier.judge.outcome import Difference, What, measured
from accumlab.tools.verifier.runs import Parameter, RunStep, Sketch, UntrainedTensor

UPDATE_TOLERANCE = 1e-3  # weights may differ by this share of their movement, as optimizer kernels round differently
SETTING_IN_FLOAT32, SETTING_IN_FLOAT64 = 1e-7, 1e-10  # how far rounding moves a learning rate or the like
SAME_NORM = 0.01  # a clip's limit is rescaled by measured norms, and is no more exact than they are
BUFFER_SLACK = 0.01  # each element may differ by this share of the tolerance, as a mean near 0 is mostly rounding
LESSONS: dict[What, str] = {"buffers": LESSON_06, "weights": LESSON_07}


def compare_settings(step: int, pairs: Sequence[Pair]) -> Difference | None:
    """Compare the learning rates, and then the other settings of the parameters that have a gradient."""
    for name in dict.fromkeys(["lr", *(name for pair in pairs for name in pair.reference.settings)]):
        wrong = [pair for pair in pairs if _differ_in(name, pair) and (name == "lr" or pair.reference.gradient.any())]
        if not wrong:
            continue
        theirs, ours, modules = wrong[0].reference.settings[name], wrong[0].candidate.settings[name], modules_of(wrong)
        values = "is {}, against {} in the reference".format(*told_apart(ours, theirs))
        if name != "lr":
            return Difference("weights", step, f"the optimizer's `{name}` {values}", "", LESSON_07, modules)
        where = "" if len(wrong) == len(pairs) else f" for {listed(modules)}"
        message = f"the learning rate{where} {values}"
        return Difference("lr", step, message, "", LESSON_07, modules, ratio=ours / theirs if theirs else math.inf)
    return None


def _differ_in(setting: str, pair: Pair) -> bool:
    theirs, ours = pair.reference.settings.get(setting), pair.candidate.settings.get(setting)
    if theirs is None or ours is None:
        return False
    is_one_a_float32 = float(np.float32(theirs)) == theirs or float(np.float32(ours)) == ours
    return not math.isclose(theirs, ours, rel_tol=SETTING_IN_FLOAT32 if is_one_a_float32 else SETTING_IN_FLOAT64)


def began_unequal(step: int, pairs: Sequence[Pair]) -> list[str]:
    """Return the names of the weights that were not equal when training began."""
    names = []
    for pair in pairs if step == 1 else [pair for pair in pairs if pair.reference.first is not None]:
        theirs, ours = pair.reference.first, pair.candidate.first
        if theirs is None or ours is None:
            theirs, ours = pair.reference.before, pair.candidate.before
        if pair.reference.turn == 0 and not are_equal(theirs, ours, _rounding(pair.reference, pair.candidate, theirs)):
            names.append(pair.name)
    return names


class Weights:
    """Compares the weights. It remembers how far each has moved, because rounding adds up over the steps."""

    def __init__(self, tolerance: Tolerance) -> None:
        self._share = max(UPDATE_TOLERANCE, tolerance.same) if tolerance.is_given else UPDATE_TOLERANCE
        self._moved_so_far: dict[str, float] = {}

    def before(self, step: int, pairs: Sequence[Pair]) -> Difference | None:
        fresh = [pair for pair in pairs if pair.reference.turn == 0]
        wrong = [pair for pair in fresh if not self._agree(pair, pair.reference.before, pair.candidate.before)]
        meaning = "Code outside the optimizer changes them differently in the two runs."
        return self._difference(step, wrong, "before", meaning)

    def after(self, step: int, pairs: Sequence[Pair]) -> Difference | None:
        wrong = []
        for pair in pairs:
            theirs, ours = pair.reference.after, pair.candidate.after
            if theirs is not None and ours is not None:
                move = norm(theirs - (pair.reference.before if pair.reference.turn == 0 else 0 * theirs))
                self._moved_so_far[pair.name] = self._moved_so_far.get(pair.name, 0.0) + move
                wrong += [] if self._agree(pair, theirs, ours) else [pair]
        meaning = "With equal gradients and learning rates, the optimizers must differ in a setting or in their state."
        return self._difference(step, wrong, "after", meaning)

    def _agree(self, pair: Pair, theirs: Sketch, ours: Sketch) -> bool:
        rounding = _rounding(pair.reference, pair.candidate, theirs)
        return are_equal(theirs, ours, rounding + self._share * self._moved_so_far.get(pair.name, 0.0))

    def _difference(self, step: int, wrong: list[Pair], when: Which, meaning: str) -> Difference | None:
        if not wrong:
            return None
        message = f"the weights of {listed(modules_of(wrong))} differ {when} the step"
        difference = Difference("weights", step, message, meaning, LESSON_07, modules_of(wrong))
        return measured(difference, distance_of(wrong, when))


def compare_clips(step: int, pairs: Sequence[Pair], tolerance: Tolerance) -> Difference | None:
    """Compare the clipped gradients, and then the clips, which count even if these gradients are too small for them."""
    if (clipped := measure(pairs, tolerance, {}, "applied")).distance.error > tolerance.different:
        message = "the gradients agree before clipping, and differ after it"
        difference = Difference("gradient", step, message, "", LESSON_07, modules_of(clipped.wrong))
        return measured(difference, clipped.distance)
    if wrong := [pair for pair in clipped_differently(pairs) if not _may_be_clipped_by_hand(pair)]:
        theirs, ours = (_clip_in_words(side.clip) for side in (wrong[0].reference, wrong[0].candidate))
        message = f"the candidate {ours}, and the reference {theirs}"
        return Difference("gradient", step, message, "", LESSON_07, modules_of(wrong))
    return None


def clipped_differently(pairs: Sequence[Pair]) -> list[Pair]:
    return [pair for pair in pairs if pair.reference.applied.any() and not _have_one_clip(pair)]


def _have_one_clip(pair: Pair) -> bool:
    theirs, ours = pair.reference.clip, pair.candidate.clip
    if theirs is None or ours is None:
        return theirs is ours
    return theirs[0] == ours[0] and math.isclose(theirs[1], ours[1], rel_tol=SAME_NORM)


def _may_be_clipped_by_hand(pair: Pair) -> bool:
    return any(side.clip is None and side.norms_read for side in (pair.reference, pair.candidate))


def _clip_in_words(clip: tuple[str, float] | None) -> str:
    return "doesn't clip" if clip is None else f"clips the gradient's {clip[0]} to {clip[1]:.4g}"


def divides_in_its_step(pairs: Sequence[Pair], tolerance: Tolerance) -> str:
    """Return the name of a custom optimizer that seems to divide inside `step`, or else "".

    The runs' gradients then differ by a factor, while their optimizers' states agree.
    """
    name = next(filter(None, (pair.candidate.own_optimizer or pair.reference.own_optimizer for pair in pairs)), "")
    states = [(pair.reference.state, pair.candidate.state) for pair in pairs]
    are_alike = all(len(theirs) == len(ours) and np.allclose(theirs, ours, SAME_NORM, 0) for theirs, ours in states)
    return name if are_alike and distance_of(pairs, "applied").is_rescaling(tolerance) else ""


def compare_ranks(step: int, who: str, pairs: Sequence[Pair], tolerance: Tolerance) -> Difference | None:
    """Compare two ranks of one run. Rank 0 is the reference in `pairs`."""
    if apart := [pair for pair in pairs if not are_equal(pair.reference.before, pair.candidate.before)]:
        return Difference("ranks", step, f"{who} hold different weights", "", LESSON_08, modules_of(apart))
    measurement = measure(pairs, tolerance, {}, "applied")
    if not measurement.differs or all(are_equal(pair.reference.applied, pair.candidate.applied) for pair in pairs):
        return None
    message = f"{who} step with different gradients"
    meaning = "The gradients are not averaged over the ranks before the step, so the copies of the model drift apart."
    difference = Difference("ranks", step, message, meaning, LESSON_08, modules_of(measurement.wrong))
    return measured(difference, measurement.distance)


class Untrained:
    """The tensors that no optimizer steps, in one step of both runs: buffers, frozen weights and averages."""

    def __init__(self, reference: RunStep, candidate: RunStep) -> None:
        """Pair them by name, or else by value, because two scripts may name their models differently."""
        theirs, ours = _without_call_counts(reference), _without_call_counts(candidate)
        shared = [name for name in theirs if name in ours and theirs[name].shape == ours[name].shape]
        self._both = {name: (theirs.pop(name), ours.pop(name)) for name in shared}
        for name, tensor in list(theirs.items()):
            twins = (key for key, other in ours.items() if tensor.shape == other.shape and _began_alike(tensor, other))
            if (twin := next(twins, None)) is not None:
                self._both[name] = theirs.pop(name), ours.pop(twin)
        self._only_in = {"reference": _lacking(theirs, candidate), "candidate": _lacking(ours, reference)}
        self.began_unequal = [name for name, pair in self._both.items() if not _began_alike(*pair)]

    def differences(self, step: int, tolerance: Tolerance) -> list[Difference]:
        found, both = [], self._both
        for what, lesson in LESSONS.items():
            if names := [name for name in both if both[name][0].what == what and _moved_apart(*both[name], tolerance)]:
                distance = Distance.between(*(np.hstack([both[name][side].now for name in names]) for side in (0, 1)))
                subject = listed(names) + (", which no optimizer steps," if what == "weights" else "")
                message = f"{subject} {'differs' if len(names) == 1 else 'differ'}"
                is_batchnorm = any(name.endswith(".running_mean") for name in names)
                meaning = "BatchNorm updates its running statistics at each forward pass." * is_batchnorm
                found.append(measured(Difference(what, step, message, meaning, lesson, tuple(names)), distance))
            for role, own in self._only_in.items():
                if moved := [name for name, tensor in own.items() if tensor.what == what and _has_moved(tensor)]:
                    message = f"only the {role} has and updates {listed(moved)}"
                    found.append(Difference(what, step, message, "", lesson, tuple(moved)))
        return found

    def reason(self) -> str:
        """Return why these tensors keep steps that agree from being "same", or nothing."""
        if self.began_unequal:
            return f"these steps agree, but {listed(self.began_unequal)} began with other values in the two runs"
        for role, own in self._only_in.items():
            if own:
                return f"these steps agree, but only the {role} has {listed(list(own))}, which may come into use later"
        return ""


def _without_call_counts(step: RunStep) -> dict[str, UntrainedTensor]:
    """Return a step's untrained tensors but for BatchNorm's count, which matters only through its statistics."""
    return {name: tensor for name, tensor in step.untrained.items() if not name.endswith(".num_batches_tracked")}


def _lacking(own: dict[str, UntrainedTensor], other: RunStep) -> dict[str, UntrainedTensor]:
    """Return those that the other run really lacks. It may have given its optimizer the frozen weights too."""
    idle = [parameter for parameter in other.parameters if not parameter.applied.any()]

    def is_idle_there(tensor: UntrainedTensor) -> bool:
        return any(tensor.shape == parameter.shape and are_equal(tensor.now, parameter.before) for parameter in idle)

    return {name: tensor for name, tensor in own.items() if not is_idle_there(tensor)}


def _has_moved(tensor: UntrainedTensor) -> bool:
    return tensor.first.shape != tensor.now.shape or not are_equal(tensor.first, tensor.now)


def _began_alike(theirs: UntrainedTensor, ours: UntrainedTensor) -> bool:
    if theirs.first.shape != ours.first.shape:  # it grew, as a cache or a queue does
        return True
    return are_equal(theirs.first, ours.first, _rounding(theirs, ours, theirs.first))


def _moved_apart(theirs: UntrainedTensor, ours: UntrainedTensor, tolerance: Tolerance) -> bool:
    if not _began_alike(theirs, ours):
        return False
    with np.errstate(invalid="ignore"):
        move = theirs.now - theirs.first if theirs.first.shape == theirs.now.shape else theirs.now
    allowance = tolerance.different * norm(move) + _rounding(theirs, ours, theirs.now)
    if theirs.what == "buffers":
        allowance += BUFFER_SLACK * tolerance.same * math.sqrt(math.prod(theirs.shape))
    return not are_equal(theirs.now, ours.now, allowance)


def _rounding(theirs: Parameter | UntrainedTensor, ours: Parameter | UntrainedTensor, sketch: Sketch) -> float:
    """Return how far apart the same numbers can be once they are stored in these two tensors' dtypes."""
    return 0.0 if theirs.epsilon == ours.epsilon else max(theirs.epsilon, ours.epsilon) * norm(sketch)
