"""Lesson 13's graders, on right answers that differ from the solutions, and on wrong ones."""

import pytest

from accumlab import course
from tests.course.answers import LESSONS, grade_source

NO_CAUSE = ""
STEP, SCHEDULE, AVERAGE = "optimizer.step()", "scheduler.step()", "ema.update_parameters(model)"
JOINED = "[torch.cat(column) for column in zip(*window)]"
WITH_A_COUNTER = """def train_epoch(model, loss_fn, optimizer, scheduler, ema, loader, n):
    samples = 0
    for i, batch in enumerate(loader, 1):
        (loss_fn(model, batch) * len(batch[1])).backward()
        samples += len(batch[1])
        if i % n == 0 or i == len(loader):
            for parameter in model.parameters():
                parameter.grad /= samples
            optimizer.step()
            ema.update_parameters(model)
            scheduler.step()
            model.zero_grad(set_to_none=False)
            samples = 0"""


def at_the_end_of_the_epoch(steps, micro_batches, n):
    if steps == 0:
        return [0, 0]
    epoch, window = divmod(steps - 1, -(-micro_batches // n))
    return [epoch, min(micro_batches, (window + 1) * n)]


def edited(edits):
    source = LESSONS["13-epoch"].solution
    for old, new in edits.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def graded(name, answer):
    if isinstance(answer, dict):
        answer = edited(answer)
    return grade_source(name, answer) if isinstance(answer, str) else course.grade(name, answer)


RIGHT = [
    *((name, LESSONS[name].solution) for name in ("13-schedule", "13-resume", "13-epoch")),
    ("13-schedule", lambda samples, size, n, epochs: epochs * len(range(0, samples, size * n))),
    ("13-resume", at_the_end_of_the_epoch),
    ("13-epoch", WITH_A_COUNTER),
]
# The exercise; a function, its text, or edits to the solution; words of "Got"; words of the cause.
WRONG = [
    ("13-schedule", LESSONS["13-schedule"].starter, "875", "number of micro-batches"),
    ("13-schedule", lambda samples, size, n, epochs: samples // (size * n) * epochs, "217", "short last window"),
    ("13-schedule", lambda samples, size, n, epochs: -(-samples // (size * n)), "32", "in one epoch"),
    ("13-schedule", lambda samples, size, n, epochs: -(-samples * epochs // (size * n)), "219", "into the next epoch"),
    ("13-schedule", lambda samples, size, n, epochs: -(-(samples // size) // n) * epochs, "12", "short last window"),
    ("13-schedule", lambda samples, size, n, epochs: (samples // (size * n) + 1) * epochs, "10", NO_CAUSE),
    ("13-resume", LESSONS["13-resume"].starter, "(0, 1)", "one micro-batch for each step"),
    ("13-resume", lambda steps, micro_batches, n: divmod(steps * n, micro_batches), "(1, 2)", NO_CAUSE),
    ("13-resume", lambda steps, micro_batches, n: (0, steps * n), "(0, 12)", NO_CAUSE),
    ("13-resume", lambda steps, micro_batches, n: steps * n, "0", NO_CAUSE),
    ("13-epoch", LESSONS["13-epoch"].starter, "weights 0.333, 0, 0", "not computed for micro-batches 2, 3"),
    ("13-epoch", {"len(batch[1]) / total": "1 / n"}, "weights 0.25, 0.25", "the same weight"),
    ("13-epoch", {"len(loader), n)": "len(loader) - n + 1, n)"}, "2", "after 4, 4 backward passes"),
    ("13-epoch", {SCHEDULE: f"for _ in window: {SCHEDULE}"}, "9", NO_CAUSE),
    ("13-epoch", {"for batch in window:": f"for batch in [{JOINED}]:"}, "one forward pass over 12 samples", NO_CAUSE),
    ("13-epoch", {"optimizer.zero": "if start + n < len(loader): optimizer.zero"}, "gradient still in it", NO_CAUSE),
    ("13-epoch", {SCHEDULE: "pass"}, "0", NO_CAUSE),
    ("13-epoch", {SCHEDULE: "pass", STEP: f"{SCHEDULE}; {STEP}"}, "other parameters", NO_CAUSE),
    ("13-epoch", {AVERAGE: f"for _ in window: {AVERAGE}"}, "another average", "9 times in 3 steps"),
    ("13-epoch", {AVERAGE: "pass", STEP: f"{AVERAGE}; {STEP}"}, "another average", NO_CAUSE),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT, ids=[f"{row[0]}-{i}" for i, row in enumerate(RIGHT)])
def test_a_right_answer_passes(name, answer):
    assert graded(name, answer).status == "passed"


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize(("name", "answer", "got", "cause"), WRONG, ids=[f"{r[0]}-{i}" for i, r in enumerate(WRONG)])
def test_a_wrong_answer_is_told_what_was_seen_and_no_more(name, answer, got, cause):
    grade = graded(name, answer)
    assert grade.status == "wrong" and got in grade.got
    assert cause in grade.message if cause else grade.message == ""
