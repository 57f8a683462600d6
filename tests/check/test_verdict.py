"""No wrong gradient is called clean, and a report says what it could not judge."""

import json

import pytest
import torch
from torch import nn

import accumlab
from tests.check.loops import kinds, loop
from tests.oracle import cross_entropy, mlp, samples


def train(loss_fn, model=None, optimizer=None, windows=4, length=4, backward_every=1):
    model = model or mlp()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    with accumlab.watch() as report:
        for i in range(1, windows * length + 1):
            loss = loss_fn(model, samples(6))
            if i % backward_every == 0:
                loss.backward()
            if i % length == 0:
                optimizer.step()
                optimizer.zero_grad()
    return report


def quarter(model, batch):
    return cross_entropy(model, batch) / 4


def test_a_clean_report_is_one_line_and_a_short_run_is_still_clean(tmp_path):
    report = train(quarter, windows=1)
    assert report.verdict == "clean" and report.not_judged == []
    assert "\n" not in str(report) and "Checked" in str(report) and "only `accumlab.verify()` measures" in str(report)
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "clean"


def test_calls_that_a_finding_names_are_not_also_in_doubt():
    def clearing(model, batch):
        model.zero_grad()
        return quarter(model, batch)

    report = train(clearing)
    assert kinds(report) == ["lost-grad"] and report.not_judged == []


def test_a_report_that_is_read_too_early_is_not_clean():
    with accumlab.watch() as report:
        loop(mlp())
        assert report.verdict != "clean"


def test_a_sum_divided_by_its_count():
    report = train(lambda model, batch: model(batch[0]).square().sum() / len(batch[0]))
    assert kinds(report) == ["misscaled-loss"] and "add up to 4" in report.findings[0].message


@pytest.mark.parametrize("divisor", [1, 4])
@pytest.mark.parametrize("part", ["model", "loss"])
def test_a_division_is_judged_only_outside_compiled_code_and_compiled_code_is_never_clean(part, divisor):
    torch.compiler.reset()
    model, loss_fn = mlp(), lambda model, batch: cross_entropy(model, batch) / divisor
    if part == "model":
        report = train(loss_fn, torch.compile(model, backend="aot_eager"))
    else:
        report = train(torch.compile(loss_fn, backend="aot_eager"), model)
    assert kinds(report) == ["misscaled-loss"] * (divisor == 1 and part == "model") and report.verdict != "clean"


def test_an_optimizer_that_holds_the_previous_model():
    report = train(quarter, mlp(), torch.optim.SGD(mlp().parameters(), 0.01))
    assert kinds(report) == ["lost-grad"] and "make the optimizer after the model" in report.findings[0].fix


def test_a_backward_indented_into_the_if_that_steps():
    report = train(quarter, backward_every=4)
    assert (
        kinds(report) == ["misscaled-loss"] and "divided by 4, although 4 forward passes" in report.findings[0].message
    )
    assert "outside the `if`" in report.findings[0].fix


def test_a_step_under_a_decorator_in_a_file_named_like_torchs():
    source = "def wrapper(optimizer):\n    optimizer.step()"
    exec(compile(source, "my_optimizer.py", "exec"), module := {})
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with accumlab.watch() as report:
        for _ in range(12):
            cross_entropy(model, samples(4)).backward()
            module["wrapper"](optimizer)
    assert kinds(report) == ["stale-grad"] and report.seen["steps"] == 12


def test_a_step_that_goes_around_the_optimizers_hooks():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    optimizer.step = torch.optim.SGD.step.__wrapped__.__get__(optimizer)
    report = train(cross_entropy, model, optimizer)
    assert report.verdict == "not judged" and "no optimizer step was seen" in str(report)


def test_a_shape_test_on_meta_tensors_does_not_end_the_watch():
    with accumlab.watch() as report:
        with torch.device("meta"):
            nn.Linear(4, 1)(torch.ones(2, 4)).mean().backward()
        loop(mlp(), clear=False)
    assert kinds(report) == ["stale-grad"]


@pytest.mark.parametrize(("weight", "verdict"), [(1 / 2, "partly judged"), (1, "findings")])
def test_accumulation_that_begins_after_many_plain_steps(weight, verdict):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with accumlab.watch() as report:
        for length in [1] * 50 + [2] * 5:
            for _ in range(length):
                (cross_entropy(model, samples(4)) * (weight if length > 1 else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert report.verdict == verdict


def test_a_long_run_of_single_calls_is_judged_by_its_first_steps():
    assert train(cross_entropy, windows=80, length=1).verdict == "clean"
    assert kinds(train(quarter, windows=80, backward_every=4)) == ["misscaled-loss"]


class Centring(nn.Module):
    def __init__(self, moves):
        super().__init__()
        self.moves = moves
        self.register_buffer("centre", torch.zeros(6))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        self.centre.lerp_(x.detach().mean(0), 0.1 * self.moves)
        return x - self.centre


@pytest.mark.parametrize(
    ("moves", "length", "verdict"), [(True, 4, "partly judged"), (False, 4, "clean"), (True, 1, "clean")]
)
def test_state_that_every_forward_pass_moves(moves, length, verdict):
    report = train(lambda model, batch: cross_entropy(model, batch) / length, mlp(Centring(moves)), length=length)
    assert report.verdict == verdict and ("`model.1.centre`" in str(report)) == (verdict != "clean")


def test_the_first_line_says_what_was_not_judged_why_and_how_to_measure_it():
    first = str(train(lambda model, batch: model(batch[0]).max())).splitlines()[0]
    assert first.startswith("Partly judged: could not judge the scaling of the loss at test_verdict.py:")
    assert "no mean or sum can be seen" in first and "accumlab.verify()" in first


@pytest.mark.parametrize(("kind", "verdict"), [("stale-grad", "findings"), ("lost-grad", "partly judged")])
def test_ignoring_a_mistake_uncovers_the_one_behind_it(kind, verdict):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with accumlab.watch(ignore=[kind]) as report:
        for _ in range(4):
            for _ in range(4):
                if kind == "lost-grad":
                    optimizer.zero_grad()
                (cross_entropy(model, samples(6)) / 3).backward()
            optimizer.step()
    assert report.verdict == verdict and "misscaled-loss" in repr(report)


@pytest.mark.parametrize(("weights", "found"), [((1 / 2, 1 / 2), ["uneven-weighting"]), ((4 / 5, 1 / 5), [])])
def test_a_mean_over_one_sample_is_a_mean_behind_a_minus_sign_too(weights, found):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with accumlab.watch() as report:
        for size, weight in zip((4, 1), weights, strict=True):
            losses = -nn.functional.logsigmoid(model(samples(size)[0])[:, 0])
            (losses.mean() * weight).backward()
        optimizer.step()
    assert kinds(report) == found and report.not_judged == []
