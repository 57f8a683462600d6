"""What the checker can't follow runs as it would have, and is not called clean. Crashes: tests/cli/test_check.py."""

import pytest
import torch
from torch import nn

import accumlab
from accumlab.trace import events, params
from accumlab.trace.hooks import hooks_installed
from tests.check.loops import kinds, loop
from tests.oracle import cross_entropy, mlp, samples


def test_several_listeners_hear_the_same_events_and_can_end_in_any_order():
    heard, original = [], torch.optim.Optimizer.zero_grad
    handlers = {kind: lambda event: heard.append(type(event)) for kind in (events.BackwardEnds, events.StepEnds)}
    with hooks_installed(), events.subscribed(handlers):
        with accumlab.watch() as report:
            loop(mlp(), sizes=[4, 4], steps=1)
        loop(mlp(), sizes=[4], steps=1)
    assert heard == [events.BackwardEnds, events.BackwardEnds, events.StepEnds, events.BackwardEnds, events.StepEnds]
    assert report.seen["backward_calls"] == 2 and torch.optim.Optimizer.zero_grad is original


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.10 can't compile a clip, even unwatched")
def test_a_clip_compiles_into_one_graph():
    model = mlp()
    clip = torch.compile(
        lambda: nn.utils.clip_grad_norm_(list(model.parameters()), 0.01), backend="eager", fullgraph=True
    )
    with accumlab.watch() as report:
        cross_entropy(model, samples(8)).backward()
        assert clip() > 0.01
    assert nn.utils.get_total_norm([p.grad for p in model.parameters()]) == pytest.approx(0.01, rel=1e-3)
    assert not report.failed


def test_a_lazy_layer():
    with accumlab.watch() as report:
        loop(nn.Sequential(nn.LazyLinear(3, dtype=torch.float64)))
    assert report.verdict == "clean"


def test_a_subclass_that_only_overrides_functions_is_watched():
    class Tagged(torch.Tensor):
        pass

    model = mlp()
    model.register_forward_hook(lambda *call: call[2].as_subclass(Tagged))
    with accumlab.watch() as report:
        loop(model, weight=lambda *_: 1)
    assert kinds(report) == ["misscaled-loss"]


def test_a_parameter_that_wraps_other_tensors_is_not_read():
    two_tensor = pytest.importorskip("torch.testing._internal.two_tensor")
    weight = nn.Parameter(two_tensor.TwoTensor(torch.ones(3), torch.ones(3)))
    with accumlab.watch() as report:
        optimizer = torch.optim.SGD([weight], 0.5)
        weight.sum().backward()
        optimizer.step()
    assert weight.a.tolist() == [0.5] * 3 and report.verdict == "not judged" and not report.failed


def test_kept_inputs_are_not_measured_again_at_every_backward(monkeypatch):
    measured, norms = [], params.norms
    monkeypatch.setattr(params, "norms", lambda tensors: measured.append(len(tensors)) or norms(tensors))

    def work(calls):
        model, kept = mlp(), []
        measured.clear()
        with accumlab.watch():
            for _ in range(calls):
                kept.append(samples(4)[0].requires_grad_())
                model(kept[-1]).square().mean().backward()
                model.zero_grad()
        return sum(measured)

    assert work(1000) < 12 * work(100)


def test_reading_a_gradient_after_a_clip_is_no_edit():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with accumlab.watch() as report:
        for _ in range(2):
            for _ in range(2):
                (cross_entropy(model, samples(4)) / 2).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            assert all(parameter.grad.norm() <= 0.01 for parameter in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
    assert report.verdict == "clean"
