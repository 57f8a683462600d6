"""Typical wrong answers, each with the diagnosis that it must get. The worked solutions are graded in tests/lessons."""

import re
from pathlib import Path

import nbformat
import pytest
import torch
import torch.nn.functional as F

from accumlab import course
from accumlab.course.exercises import EXERCISES


def from_the_lessons():
    """Each exercise's starting code without its `raise`, and its solution."""
    found = {}
    for path in (Path(__file__).parents[2] / "notebooks").glob("*.ipynb"):
        cells = nbformat.read(path, as_version=4).cells
        for cell, following in zip(cells, cells[1:], strict=False):
            if "exercise" in cell.metadata.get("tags", ()):
                *starter, last = cell.source.splitlines()
                name, variable = re.fullmatch(r'course\.grade\("(.*)", (\w+)\)', last).groups()
                starter = re.sub(r"raise NotImplementedError.*", "pass", "\n".join(starter))
                found[name] = variable, starter, re.search(r"```python\n(.*?)```", following.source, re.S)[1]
    return found


LESSONS = from_the_lessons()
STARTER = None
IN_LOOP = "(loss_fn(model, batch) / len(window)).backward()"
LOOP = f"for batch in window:\n        {IN_LOOP}"
DETACH = "state = tuple(part.detach() for part in state)"
# (exercise, a number, STARTER, or edits to the solution, words that the grade must have)
WRONG = [
    ("00-steps", 125, "number of micro-batches"),
    ("00-steps", 31, "short window is still stepped"),
    ("00-steps", "many", "plain number"),
    ("00-window", STARTER, "Nothing reached the model"),
    ("00-window", {" / len(window)": ""}, "4 times too large"),
    ("00-window", {"len(window)": "8"}, "2 times too small"),
    ("00-window", {"len(window)": "4"}, "too small"),
    ("00-window", {IN_LOOP: f"model.zero_grad(); {IN_LOOP}"}, "Only the last one counts"),
    (
        "00-window",
        {LOOP: "(sum(loss_fn(model, b) for b in window) / 4).backward()"},
        "graphs pile up",
    ),
    ("00-window", {"loss_fn(": "los_fn("}, "NameError"),
    ("01-one-backward", STARTER, "an earlier backward had freed"),
    ("01-one-backward", {" / len(masks)": ""}, "4 times too large"),
    ("01-one-backward", {"model(images)": "model(images).detach().requires_grad_()"}, "cut by detach"),
    ("01-one-backward", {"outputs[i]": "model(images[i : i + 1])[0]"}, "one batched pass"),
    ("01-cut", {"    outputs.backward(cut.grad)\n": ""}, "Nothing reached the model"),
    (
        "01-cut",
        {"cut[i]": "outputs[i]", ".backward()": ".backward(retain_graph=True)", "outputs.backward(cut.grad)": ""},
        "once for each sample",
    ),
    (
        "01-cut",
        {"for i in range(len(masks)):\n        (sample_loss(cut[i], masks[i])": "(sum(map(sample_loss, cut, masks))"},
        "alive at once",
    ),
    ("01-silent", 0, "No error here"),
    ("01-silent", 2, "adds up"),
    ("02-running-total", STARTER, "weights 1, 0.75, 0.5, 0.25\nLikely cause: Earlier ones count more often"),
    ("02-running-total", {"        loss.backward()": "    loss.backward()"}, "Only the last one counts"),
    ("02-input-gradients", STARTER, "same tensor"),
    (
        "02-input-gradients",
        {"torch.autograd.grad(model(x).max(), x)[0]": "model(x).max().backward() or x.grad.clone()"},
        "never cleared",
    ),
    ("02-input-gradients", {"[0]": ""}, "one gradient for each model"),
    ("02-triangle", 15, "all five steps"),
    ("03-tokens", STARTER, "different counts"),
    ("03-tokens", {"(labels != -100).sum()": "labels.numel()"}, "no padding"),
    ("03-tokens", {" / sum(counts)": ""}, "Is a division missing"),
    ("03-epoch", STARTER, "never stepped"),
    ("03-epoch", {"len(batch[1]) / total": "1 / window_length"}, "divided by the full length"),
    ("03-epoch", {"len(batch[1]) / total": "1 / len(window)"}, "different counts"),
    ("03-epoch", {"optimizer.zero_grad()": ""}, "zero_grad after each step"),
    ("03-class-weights", {"class_weights[labels].sum()": "len(labels)"}, "number of samples"),
    ("03-class-weights", {"[labels]": ""}, "by label"),
    ("03-class-weights", {".sum()": ""}, "not the parts"),
    ("04-budget", STARTER, "whole batch at once"),
    ("04-budget", {"split(5)": "split(8)"}, "too large"),
    ("04-budget", {"split(5)": "split(1)"}, "slower than it need be"),
    ("04-budget", {"len(batch[0])": "5"}, "may be short"),
    (
        "04-budget",
        {
            "    for batch": "    total = 0\n    for batch",
            "(loss_fn(": "total += (loss_fn(",
            ").backward()": ")\n    total.backward()",
        },
        "alive at once",
    ),
    ("04-largest", 48, "the model itself"),
    ("04-largest", 32, "Adam keeps"),
    ("05-truncate", STARTER, "carried over undetached"),
    ("05-truncate", {DETACH: "state = None"}, "wiping the LSTM's memory"),
    ("05-truncate", {DETACH: "state = state[0].detach(), state[1]"}, "earlier backward had freed"),
    ("05-truncate", {"optimizer.zero_grad()": ""}, "one zero_grad"),
    ("05-validate", STARTER, "holds every batch's graph"),
    ("05-validate", {"torch.no_grad()": "torch.enable_grad()"}, "Turn autograd off"),
    ("05-validate", {" / len(loader)": ""}, "mean of the batches"),
    ("06-freeze", STARTER, "call it first"),
    ("06-freeze", {"modules()": "children()"}, "nested"),
    ("06-freeze", {"nn.BatchNorm1d, ": ""}, "There are BatchNorm1d"),
    ("06-freeze", {"model.train()": "model.eval()"}, "rest of the model must train"),
    ("06-variance", STARTER, "means differ too"),
    ("06-variance", {"(sizes * means).sum() / sizes.sum()": "means.mean()"}, "in the mean as well"),
    ("07-one-step", STARTER, "Go through scaler.step"),
    ("07-one-step", {"scaler.unscale_(optimizer)": ""}, "clipped while still scaled"),
    ("07-one-step", {"    scaler.unscale_": "        scaler.unscale_"}, "once a window"),
    ("07-one-step", {"clip_grad_norm_(model.parameters(), max_norm)": ""}, "unclipped"),
    ("07-one-step", {" / len(window)": ""}, "3 times too large"),
    ("07-one-step", {"scaler.update()": ""}, "scaler.update()"),
    ("07-one-step", {"optimizer.zero_grad()": ""}, "optimizer.zero_grad()"),
    ("07-one-step", {"scaler.step(optimizer)": "optimizer.step()"}, "has overflowed"),
    ("07-one-step", {"scaler.step(optimizer)": "scaler.update(); scaler.step(optimizer)"}, "not before"),
    ("07-one-step", {"scaler.step(optimizer)": "optimizer.zero_grad(); scaler.step(optimizer)"}, "cleared first"),
    ("06-variance", {"variances + ": ""}, "Add the spread inside"),
    ("06-variance", {"return ": ""}, "return missing"),
    ("06-freeze", {", nn.BatchNorm3d": ""}, "There are BatchNorm1d"),
    ("08-no-sync", {"len(window))": "len(window) * 2)"}, "no world size"),
    ("10-repair", {"nn.utils.clip_grad_norm_(model.parameters(), 1.0)": ""}, "Keep the clip"),
    ("02-running-total", {"backward()": "backward(retain_graph=True)"}, "Drop it"),
    ("05-truncate", {"backward()": "backward(retain_graph=True)"}, "Drop it"),
    ("05-truncate", {DETACH: "state = state.detach()"}, "detach each part"),
    ("07-schedule", 750, "counts micro-batches"),
    ("07-schedule", 93, "short last window"),
    ("08-no-sync", STARTER, "no_sync must wrap that too"),
    ("08-no-sync", {"    (loss_fn(ddp, window[-1])": "        (loss_fn(ddp, window[-1])"}, "never meet"),
    ("08-weight", {"world_size * ": ""}, "DDP divides by the number of ranks"),
    ("09-cache", STARTER, "only with itself"),
    ("09-cache", {"rows.grad": "rows.grad / len(window)"}, "don't divide by N"),
    ("09-cache", {"model(batch).backward(rows.grad)": "pass"}, "stopped at the cache"),
    ("09-cache", {"no_grad": "enable_grad", "model(batch).backward(rows.grad)": "pass"}, "under no_grad"),
    ("09-negatives", 1023, "same forward pass"),
    ("10-kind", "stale-grad", "too often"),
    ("10-kind", "oops", "as a string"),
    ("10-repair", STARTER, "graph-leak, misscaled-loss, misplaced-clip"),
    ("10-repair", {"(i + 1) % window_length == 0": "True"}, "Keep the accumulation"),
]


@pytest.mark.parametrize(("name", "answer", "diagnosis"), WRONG, ids=[f"{row[0]}-{i}" for i, row in enumerate(WRONG)])
def test_a_wrong_answer_gets_its_diagnosis(name, answer, diagnosis):
    variable, source, solution = LESSONS[name]
    if isinstance(answer, dict):
        source = solution
        for old, new in answer.items():
            assert old in source
            source = source.replace(old, new)
    if answer is STARTER or isinstance(answer, dict):
        namespace = {
            "__name__": "__main__",
            "torch": torch,
            "F": F,
            "nn": torch.nn,
            "clip_grad_norm_": torch.nn.utils.clip_grad_norm_,
        }
        exec(source, namespace)
        answer = namespace[variable]
    grade = course.grade(name, answer)
    assert grade.status == "wrong" and grade.expected and grade.got
    assert diagnosis in repr(grade)


def test_every_exercise_has_a_wrong_answer_here():
    assert {name for name, _, _ in WRONG} == set(EXERCISES)


def test_grading_leaves_the_random_state_alone_and_escapes_what_it_shows():
    before = torch.get_rng_state()
    course.grade("00-window", lambda *_: None)
    assert torch.equal(before, torch.get_rng_state())
    assert "<script>" not in course.grade("10-kind", "<script>")._repr_html_()
    with pytest.raises(ValueError, match="choose from"):
        course.grade("99", 1)
