"""Go through the steps of two runs, for as long as they can be compared."""

import math
from collections.abc import Mapping

import numpy as np

from accumlab._rounding import ERRORS
from accumlab._text import format_numbers, listed, plural, told_apart
from accumlab.tools.report import LESSON_02, LESSON_03, LESSON_06, LESSON_07, LESSON_08, LESSON_09, LESSON_10
from accumlab.tools.verifier.distance import Pair, are_equal, both_sides, modules_of, pair_up
from accumlab.tools.verifier.judge import gradients, state
from accumlab.tools.verifier.judge.outcome import Compared, Difference, Judgement, measured
from accumlab.tools.verifier.judge.samples import Samples, compare_samples, regular_channels, unequal_draws
from accumlab.tools.verifier.runs import Run, RunStep

NO_COINCIDENCE = ERRORS["float32"].usual  # gradients this close came from the same samples, however those looked
MANY_NUMBERS = 8  # two gradients with this many are not parallel by chance
NEAR_A_FACTOR = 0.01  # a ratio this close to a factor that a known mistake gives is put down to that mistake
Cause = tuple[str, str]  # a sentence, which may be empty, and a lesson
# By the kind of the checker's finding.
CAUSES = {
    "lost-grad": ("Part of the window's gradient is cleared before the step.", LESSON_02),
    "stale-grad": ("An earlier window's gradient is still in `.grad`.", LESSON_02),
    "misplaced-clip": ("The gradient is clipped before the window is complete.", LESSON_07),
    "low-precision-sum": ("The window is summed in 16 bits, which rounds its later parts away.", LESSON_07),
    "coupled-split": ("The loss compares samples with each other, and sees only a micro-batch.", LESSON_09),
    "uneven-weighting": ("Micro-batches with different counts are not weighted by those counts.", LESSON_03),
}


class _Stop(Exception):
    """Later steps can't be compared. Its message says why, unless a difference already does."""


class StepByStep:
    """Fills in a judgement. Throughout, "theirs" is the reference's and "ours" is the candidate's."""

    def __init__(self, reference: Run, candidate: Run, judgement: Judgement, rounding: Mapping[str, float]) -> None:
        self._runs, self._judgement, self._tolerance = (reference, candidate), judgement, judgement.tolerance
        self._rounding = rounding
        count = min(len(trace.steps) for run in self._runs for trace in run.traces)
        # For each step, the reference's ranks and the candidate's.
        self._steps = [[[trace.steps[index] for trace in run.traces] for run in self._runs] for index in range(count)]
        self._pairings = [pair_up(theirs[0], ours[0], candidate) for theirs, ours in self._steps]
        self._regular = regular_channels(self._runs)
        self._weights = state.Weights(self._tolerance)
        self._borderline = ""  # the first error that rounding may explain. A later step may still show a difference

    def compare(self) -> None:
        try:
            for number, (theirs, ours) in enumerate(self._steps, 1):
                self._compare_ranks(number, theirs, ours)
                samples = compare_samples(theirs, ours, self._regular)
                self._compare(number, theirs[0], ours[0], samples, unequal_draws(theirs, ours, samples))
            if not self._judgement.differences:
                self._judgement.reason = self._borderline or self._why_agreement_is_not_enough()
        except _Stop as stop:
            self._judgement.reason, self._judgement.is_cut_short = str(stop), True

    def _compare(self, number: int, theirs: RunStep, ours: RunStep, samples: Samples, draws: str) -> None:
        """Compare one step. `draws` says where the runs drew different random numbers, if they did."""
        add, pairs, untrained = self._judgement.add, self._pairings[number - 1].pairs, state.Untrained(theirs, ours)
        measurement = gradients.measure(pairs, self._tolerance, self._rounding)
        distance, sides = measurement.distance, both_sides(pairs)
        has_a_gradient = any(side.any() for side in sides)

        # Is it a fair comparison? Gradients that are equal, or differ by a plain factor, show that by themselves.
        is_exact = has_a_gradient and measurement.agrees and distance.error <= NO_COINCIDENCE
        is_a_factor = measurement.differs and distance.angle <= NO_COINCIDENCE
        if not is_exact:
            self._require_as_many_samples(number, samples, theirs, ours)
        self._require_the_same_parameters(number)
        rates_differ = add(state.compare_settings(number, pairs))
        self._require_the_same_weights(number, pairs, untrained.began_unequal if number == 1 and not is_exact else [])
        if not any(np.isfinite(side).all() for side in sides):
            raise _Stop(f"at step {number}, the gradient is NaN or infinite in both runs")
        if not is_exact and not (is_a_factor and np.count_nonzero(sides[0]) >= MANY_NUMBERS):
            self._require_the_same_samples(number, samples, draws, theirs.random_states == ours.random_states)
            if draws and not measurement.agrees:
                advice = "draw them once for the whole window"
                raise _Stop(f"at step {number} the gradients are apart, but {draws}; {advice}")

        moved = [] if draws and not is_exact else untrained.differences(number, self._tolerance)
        weights_differ = self._weights.after(number, pairs)
        if is_a_factor and not weights_differ and (name := state.divides_in_its_step(pairs, self._tolerance)):
            raise _Stop(
                f"the candidate's gradient is {distance.ratio:.3g}× the reference's when step {number} "
                f"begins, but the weights and the optimizer's state then agree. `{name}` seems to divide inside its "
                "own `step`, where verify can't see; divide before the step to be sure"
            )
        is_judged = has_a_gradient and not gradients.is_only_rounding(pairs, distance)
        if is_judged:
            self._judge_gradient(number, samples, measurement, moved)
        add(*moved, _compare_dropout(number, theirs, ours))
        if not (is_judged and measurement.differs or rates_differ or self._borderline):  # each explains other weights
            add(weights_differ)
        if weights_differ:
            raise _Stop(self._borderline or f"after step {number}, the runs have different weights")
        if ours.repeats_dropout and not theirs.repeats_dropout:
            raise _Stop(
                "the candidate runs a pass with dropout twice, without putting the random state back in between. "
                "verify switches dropout off, so it can't see what that does to the gradient"
            )

    def _compare_ranks(self, number: int, theirs: list[RunStep], ours: list[RunStep]) -> None:
        for run, ranks in zip(self._runs, (theirs, ours), strict=True):
            for rank, step in enumerate(ranks[1:], 1):
                pairing = pair_up(ranks[0], step, self._runs[1])
                if pairing.only_in_reference and pairing.only_in_candidate:
                    raise _Stop(f"the {run.role}'s ranks hold different parts of the model, which verify can't join")
                who = f"ranks 0 and {rank} of the {run.role}"
                self._judgement.add(state.compare_ranks(number, who, pairing.pairs, self._tolerance))

    def _require_as_many_samples(self, number: int, samples: Samples, theirs: RunStep, ours: RunStep) -> None:
        if theirs.overflows != ours.overflows:
            raise _Stop(
                f"before step {number}, a GradScaler skipped {plural(theirs.overflows, 'window')} of the reference and "
                f"{ours.overflows} of the candidate, so the two stepped on other samples; give it a lower init_scale"
            )
        if samples.are != "another number" or samples.counts is None:
            return
        expected, got = samples.counts
        message = (
            f"the candidate's step takes {plural(got, 'sample')}, against {expected:,} in the reference "
            f"({plural(ours.backwards, 'backward call')}, against {theirs.backwards})"
        )
        cause = "", LESSON_03
        if samples.repeats[1] == samples.repeats[0] * len(self._runs[1].traces) > samples.repeats[0]:
            cause = "Every rank trains on the same samples. Give each its own share.", LESSON_08
        elif got > expected and "leftover-grad" in self._runs[1].kinds:
            cause = "That counts the last micro-batches of the epoch before, which got no step of their own.", LESSON_03
        self._judgement.add(Difference("steps", number, message, *cause, ratio=got / expected))
        raise _Stop

    def _require_the_same_samples(self, number: int, samples: Samples, draws: str, have_one_state: bool) -> None:
        """Other samples are a difference only if the runs agreed so far, and random numbers can't be the cause."""
        have_agreed = number > 1 and all(step.agrees for step in self._judgement.compared)
        if samples.are == "others" and have_agreed and have_one_state and not draws:
            message = f"the runs take other samples, after {plural(number - 1, 'step')} with the same ones"
            self._judgement.add(Difference("steps", number, message, "", LESSON_03))
            raise _Stop
        if samples.are == "unseen":
            raise _Stop(f"at step {number} the gradients are apart, but no tensor of samples was seen to enter a model")
        if samples.are != "the same":
            model, _, argument = samples.channel.partition(".")
            why = f": {draws}" if draws else "; have both read the same data in the same order"
            raise _Stop(f"step {number} saw different samples in the two runs, in argument {argument} of {model}{why}")

    def _require_the_same_weights(self, number: int, pairs: list[Pair], untrained_apart: list[str]) -> None:
        if apart := state.began_unequal(number, pairs) + untrained_apart:
            raise _Stop(f"the runs began with different weights, in {listed(apart)}; give both one seed or checkpoint")
        if self._judgement.add(self._weights.before(number, pairs)):
            raise _Stop

    def _require_the_same_parameters(self, number: int) -> None:
        pairs, theirs, ours = self._pairings[number - 1]
        if (theirs and ours) or not pairs:
            which = f": {listed(theirs)} against {listed(ours)}" if theirs and ours else ""
            raise _Stop(f"at step {number}, the runs train parameters of other names and shapes{which}")
        if theirs or ours:
            role, other = ("reference", "candidate") if theirs else ("candidate", "reference")
            message = f"the {role} steps {listed(theirs or ours)} more often than the {other} does"
            self._judgement.add(Difference("steps", number, message, "", LESSON_03, tuple(theirs or ours)))
            raise _Stop

    def _judge_gradient(
        self, number: int, samples: Samples, measurement: gradients.Measurement, moved: list[Difference]
    ) -> None:
        pairs, judgement, distance = self._pairings[number - 1].pairs, self._judgement, measurement.distance
        count = samples.counts[0] if samples.counts and samples.are == "the same" else None
        judgement.compared.append(Compared(number, count, distance, measurement.errors, measurement.agrees))
        if measurement.agrees:
            judgement.add(state.compare_clips(number, pairs, self._tolerance))
            return
        if not measurement.differs:
            error, tolerance = told_apart(distance.error, self._tolerance.same)
            self._borderline = self._borderline or (
                f"the gradient's error at step {number} is {error}: above the tolerance of {tolerance}, but rounding "
                f"in {self._tolerance.precision} can do that. Run both in a higher precision, or compare more steps "
                "to see whether it grows"
            )
            return
        share = min(1.0, count / (judgement.compared[0].samples or count)) if count else 1.0  # of a full window
        seen, extent = gradients.in_words(pairs, measurement, self._tolerance)
        of_factor = self._cause_of_factor(number, distance.ratio, share) if extent == "every parameter" else None
        cause = of_factor or self._seen_cause(moved) or ("", LESSON_03 if share < 1 else LESSON_10)
        if any(found.what == "ranks" for found in judgement.differences):  # which is reported by itself
            cause = "", LESSON_08
        elif math.isnan(distance.error):
            cause = "", LESSON_07
        message = "only the short last window differs: " * (share < 1) + seen
        difference = Difference("gradient", number, message, *cause, modules_of(measurement.wrong))
        judgement.add(measured(difference, distance, "whole gradient: " if extent == "a part" else ""))

    def _cause_of_factor(self, number: int, ratio: float, share: float) -> Cause | None:
        """Return the mistakes that give exactly this factor, if there are any."""
        theirs, ours = self._steps[number - 1]
        window, ranks = ours[0].backwards / max(1, theirs[0].backwards), len(ours) / len(theirs)
        has_calls = f"The window has {plural(ours[0].backwards, 'backward call')}"
        of_ranks = f"The gradients of the {max(len(theirs), len(ours))} ranks"
        causes = [
            (window, f"{has_calls}, and its losses are summed where they should be averaged", LESSON_03),
            (1 / window if window else 1, f"{has_calls}, and its losses are divided by that twice", LESSON_03),
            (ranks, f"{of_ranks} are summed", LESSON_08),
            (1 / ranks, f"{of_ranks} are averaged twice", LESSON_08),
        ]
        if share < 1:  # the full windows were right, which rules those out
            causes = [(share, "Its losses are divided as if it were a full window", LESSON_03)]
        near = max(NEAR_A_FACTOR, self._tolerance.same)
        found = [cause for cause in causes if cause[0] != 1 and math.isclose(ratio, cause[0], rel_tol=near)]
        return (". Or: ".join(text for _, text, _ in found) + ".", found[-1][2]) if found else None

    def _seen_cause(self, moved: list[Difference]) -> Cause | None:
        if any(name.endswith(".running_mean") for found in moved for name in found.modules):
            return "BatchNorm normalises each micro-batch by its own statistics.", LESSON_06
        kinds = self._runs[1].kinds - self._runs[0].kinds
        return next((cause for kind, cause in CAUSES.items() if kind in kinds), None)

    def _why_agreement_is_not_enough(self) -> str:
        steps = [pairing.pairs for pairing in self._pairings]
        if factor := gradients.hidden_factor(steps, self._tolerance):
            return (
                f"the program's own code clips the gradient, and its norm was {factor:.2f}× as large in the candidate. "
                "If that code doesn't also divide, the scale is wrong: verify again with clipping off"
            )
        unalike = [pair for pairs in steps for pair in state.clipped_differently(pairs)]
        sides = [side for pair in unalike for side in (pair.reference, pair.candidate)]
        if unalike and all(are_equal(side.gradient, side.applied) for side in sides):
            return (
                "only one run clips with torch's functions, and these gradients are too small to show whether the "
                "other's own code does the same; verify again with a lower limit"
            )
        return state.Untrained(*(ranks[0] for ranks in self._steps[-1])).reason() if steps else ""


def _compare_dropout(number: int, theirs: RunStep, ours: RunStep) -> Difference | None:
    """Compare dropout's probabilities. It is off in both runs, so its effect can't show in the gradient."""
    if theirs.dropout == ours.dropout:
        return None
    expected, got = (
        f"in {plural(len(step.dropout), 'module')}"
        + f" (p = {format_numbers(sorted(set(step.dropout)))})" * bool(step.dropout)
        for step in (theirs, ours)
    )
    message = f"the candidate trains with dropout {got}, and the reference {expected}"
    meaning = "" if theirs.dropout and ours.dropout else "One run's model is in eval mode, or has no dropout."
    return Difference("gradient", number, message, meaning, LESSON_06)
