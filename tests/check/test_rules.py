"""Rules on logs that are built by hand, with no tensor in sight. The number in a place is its line."""

import pytest

from accumlab.losses.terms import Coupling, Factor, Reduction, Term
from accumlab.tools.checker.findings import Section
from accumlab.tools.checker.log import Log, RankStep
from accumlab.tools.checker.rules import judge
from accumlab.trace import log as logs
from accumlab.trace.places import Framework, Place

BACKWARD, CHANGE, STEP, CLEAR = ((Place("train.py", line),) for line in (10, 20, 30, 40))
LEAVES = (0, 1)


def term(*divisors, count=8, kind=Reduction.MEAN, op="Mean", times=1.0, **more):
    """A loss that is a mean over `count` items, then divided by each of `divisors`."""
    factors = (*(Factor(1 / divisor, True) for divisor in divisors), *[Factor(times, False)] * (times != 1))
    weight = times
    for divisor in divisors:
        weight /= divisor
    return Term(0, op, kind, count, weight, factors, **more)


class Run:
    """Writes a log, call by call. Backward is on line 10, a change of `.grad` on 20, a step on 30, a clear on 40."""

    def __init__(self):
        self.log, self.waiting, self.changes, self.used = Log(), [], [], []
        self.log.optimizers.append(logs.OptimizerTally("SGD", frozenset(LEAVES), frozenset(LEAVES)))
        self.log.finished = True

    def backward(self, *terms, **facts):
        self.log.backward_calls += 1
        number = self.log.backward_calls
        for place, own in enumerate(terms):
            own.identity = own.identity or 10 * number + place
        facts = {"nodes_created": 10, "leaves": LEAVES, "terms": terms, **facts}
        call = logs.Backward(self.log.tick(), BACKWARD, number, nodes=(10 * number, 10 * number + 9), **facts)
        self.waiting.append(self.log.add(call))

    def change(self, kind, *values, **facts):
        """`kind` is a `GradChange`, such as `logs.Clip`, and the rest are its own fields."""
        self.changes.append(self.log.add(kind(self.log.tick(), CHANGE, *values, **facts)))

    def clear(self):
        for call in self.waiting:
            call.cleared_at = CLEAR[0]
        self.waiting = []

    def step(self, **facts):
        self.log.steps += 1
        self.log.optimizers[0].steps += 1
        groups, changes = (tuple(self.waiting),), tuple(self.changes)
        step = logs.Step(self.log.tick(), STEP, self.log.steps, 0, frozenset(LEAVES), groups, changes=changes, **facts)
        for call in self.waiting:
            call.stepped_by[0] = step.clock
        self.used, self.waiting, self.changes = self.waiting, [], []
        return self.log.add(step)

    def windows(self, losses, number=4, **facts):
        """`losses` makes each backward call's terms, for one window."""
        for _ in range(number):
            for terms in losses():
                self.backward(*terms, **facts)
            self.step()
        return self

    def judged(self):
        """Each finding's kind and line. If there is none, "not checked" or "clean"."""
        judgement = judge(self.log)
        assert not judgement.failed, judgement.not_checked
        self.findings = judgement.findings
        return [(found.kind, found.line) for found in judgement.findings] or (
            "not checked" if judgement.not_checked else "clean"
        )


def summed(count, total, *divisors):
    return term(total, *divisors, count=count, kind=Reduction.SUM, op="Sum", divisor=total, sizes=(count,))


MISSCALED, UNEVEN = [("misscaled-loss", 10)], [("uneven-weighting", 10)]
COUNTS = (2, 6, 3, 5)
WINDOWS = {
    "divided": (lambda: [[term(4)] for _ in range(4)], "clean"),
    "undivided": (lambda: [[term()] for _ in range(4)], MISSCALED),
    "divided twice": (lambda: [[term(4, 4)] for _ in range(4)], MISSCALED),
    "divided by another number": (lambda: [[term(8)] for _ in range(4)], MISSCALED),
    "with a constant of its own": (lambda: [[term(4, times=0.3)] for _ in range(4)], "clean"),
    "unequal counts by n": (lambda: [[term(4, count=count)] for count in COUNTS], UNEVEN),
    "unequal counts by share": (lambda: [[term(16, count=count, times=count)] for count in COUNTS], "clean"),
    "sums by the total": (lambda: [[summed(count, 16)] for count in COUNTS], "clean"),
    "sums by the total and by n": (lambda: [[summed(count, 16, 4)] for count in COUNTS], MISSCALED),
    "sums by something else": (lambda: [[summed(count, 37)] for count in COUNTS], "not checked"),
    "boxes by 4 n, which is their size too": (
        lambda: [[summed(37, 4 * count), term(count=4 * count, op="SmoothL1Loss")] for count in COUNTS],
        UNEVEN,
    ),
    "both terms": (lambda: [[term(4), term(4, op="MseLoss", times=0.1)] for _ in range(4)], "clean"),
    "one term of two": (lambda: [[term(4), term(op="MseLoss", times=0.1)] for _ in range(4)], MISSCALED),
    "no readable loss": (lambda: [[] for _ in range(4)], "not checked"),
    "no reduction": (lambda: [[term(4, kind=Reduction.OTHER, op="Max")] for _ in range(4)], "not checked"),
    "pairs": (lambda: [[term(4, coupling=Coupling.PAIRS)] for _ in range(4)], [("coupled-split", 10)]),
    "perhaps pairs": (lambda: [[term(4, coupling=Coupling.UNCLEAR)] for _ in range(4)], "not checked"),
    "pairs, unsplit": (lambda: [[term(coupling=Coupling.PAIRS)]], "clean"),
    "one call, divided by four": (lambda: [[term(4)]], "not checked"),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_windows_weights(name):
    losses, said = WINDOWS[name]
    assert Run().windows(losses).judged() == said


@pytest.mark.parametrize(("name", "section"), [("one term of two", "TERMS"), ("sums by the total and by n", "SUM")])
def test_a_finding_names_the_section_that_shows_it(name, section):
    run = Run().windows(WINDOWS[name][0])
    assert run.judged() and (run.findings[0].lesson, run.findings[0].section) == Section[section].value


@pytest.mark.parametrize(("divisors", "total"), [((), "4"), ((4, 4), "0.25")])
def test_a_losss_own_constant_is_kept_out_of_the_weights(divisors, total):
    run = Run().windows(lambda: [[term(*divisors, times=5)] for _ in range(4)])
    assert (
        run.judged() and f"(apart from a factor of 5 in the loss), which add up to {total}," in run.findings[0].message
    )


@pytest.mark.parametrize("framework", Framework)
def test_a_framework_that_divides_is_not_told_to_divide(framework):
    run = Run().windows(WINDOWS["divided twice"][0], framework=framework, returned_at=Place("train.py", 5))
    assert run.judged() == [("misscaled-loss", 5)] and run.findings[0].fix.startswith("remove your own division")


@pytest.mark.parametrize(
    ("facts", "said"),
    [
        ({"batchnorm": {1: (1, 8)}}, [("batchnorm-split", 10)]),
        ({"stale_casts": 2}, [("stale-autocast", 10)]),
        ({"half_precision_sum": ("bfloat16", 64)}, [("low-precision-sum", 10)]),
        ({"half_precision_sum": ("float16", 64)}, "clean"),
        ({"nonfinite_streak": 5}, [("nonfinite-grad", 10)]),
        ({"scale": 1024.0}, [("scaler-misuse", 30)]),
        ({"is_compiled": True}, "not checked"),
        ({"has_own_backward": True}, "not checked"),
    ],
)
def test_what_else_was_true_of_a_balanced_window(facts, said):
    assert Run().windows(WINDOWS["divided"][0], **facts).judged() == said


def test_the_same_term_twice():
    run, first = Run(), term(2)
    run.backward(first)
    run.backward(first, term(2))
    run.step()
    assert run.judged() == [("double-counted", 10)]


def test_a_stale_gradient_is_one_finding_and_not_also_a_wrong_scale():
    run = Run()
    for _ in range(4):
        run.backward(term())
        run.backward(term())
        run.step(stale=tuple(run.used), stale_leaves=2)
    assert run.judged() == [("stale-grad", 30)]


@pytest.mark.parametrize(
    ("inside", "after", "said"),
    [
        (Run.clear, None, [("lost-grad", 40)]),
        (lambda run: run.change(logs.Clip, 1.0, tensors=2), None, [("misplaced-clip", 20)]),
        (None, lambda run: run.change(logs.Clip, 1.0, tensors=2), "clean"),
        (None, lambda run: run.change(logs.Edit), "not checked"),
    ],
)
def test_what_is_done_inside_a_window_and_after_it(inside, after, said):
    run = Run()
    for _ in range(4):
        for act in (inside, after):
            run.backward(term(2))
            if act:
                act(run)
        run.step()
    assert run.judged() == said


def test_dividing_the_gradient_stands_for_dividing_the_loss():
    run = Run()
    for _ in range(4):
        run.backward(term())
    run.change(logs.Rescale, 0.25)
    run.step()
    assert run.judged() == "clean"


@pytest.mark.parametrize(("finished", "said"), [(True, [("leftover-grad", 10)]), (False, "clean")])
def test_a_last_window_is_left_over_only_if_the_run_ended_by_itself(finished, said):
    run = Run().windows(WINDOWS["divided"][0])
    run.backward(term(4))
    run.log.waiting, run.log.finished = run.waiting, finished
    assert run.judged() == said


@pytest.mark.parametrize(
    ("other", "count", "said"),
    [
        (logs.Fingerprint(1.0, 5.0, 6.0), 8, "clean"),
        (logs.Fingerprint(1.0, 5.0, 6.0), 3, UNEVEN),
        (logs.Fingerprint(2.0, 5.0, 7.0), 8, [("unsynced-grad", 10)]),
        (logs.Fingerprint(2.0, 4.0, 7.0), 8, "not checked"),
        (None, 8, "not checked"),
    ],
)
def test_two_ranks(other, count, said):
    run, own = Run(), logs.Fingerprint(1.0, 5.0, 6.0)
    run.backward(term(2))
    run.backward(term(2))
    step = run.step(fingerprint=own)
    theirs = RankStep(other, [(term(2, count=count),), (term(2, count=count),)])
    run.log.world_size = 2
    run.log.ranks = [{1: RankStep(own, [call.terms for call in step.calls])}, {1: theirs}] if other else []
    assert run.judged() == said


def test_a_short_window_on_two_ranks_is_not_put_down_to_the_ranks():
    run, same, steps = Run(), logs.Fingerprint(1.0, 5.0, 6.0), {}
    for number, length in enumerate([2, 2, 2, 1, 2], start=1):
        for _ in range(length):
            run.backward(term(2))
        steps[number] = RankStep(same, [call.terms for call in run.step(fingerprint=same).calls])
    run.log.world_size, run.log.ranks = 2, [steps, steps]
    assert run.judged() == MISSCALED and run.findings[0].section == "The last window"
