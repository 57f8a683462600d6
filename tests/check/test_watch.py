import copy
import gc
import random
import weakref
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import accumlab
from accumlab.tools.checker import rules
from accumlab.tools.checker.record import crashes
from accumlab.trace import log, recorder
from tests.check.loops import kinds, loop
from tests.oracle import cross_entropy, flat_grad, labels, mlp, samples, split


@given(st.lists(st.integers(1, 9), min_size=2, max_size=5), st.sampled_from(["share", "by n", "undivided"]))
def test_weighting_is_reported_exactly_when_the_gradient_is_not_the_big_batchs(sizes, scheme):
    weight = {
        "share": lambda size, sizes: size / sum(sizes),
        "by n": lambda _, sizes: 1 / len(sizes),
        "undivided": lambda *_: 1,
    }[scheme]
    model, batch = mlp(), samples(sum(sizes))
    twin = copy.deepcopy(model)
    cross_entropy(twin, batch).backward()
    with accumlab.watch() as report:
        for size, part in zip(sizes, split(batch, sizes), strict=True):
            (cross_entropy(model, part) * weight(size, sizes)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert bool(kinds(report)) != torch.allclose(flat_grad(model), flat_grad(twin), rtol=1e-9)


def busy_loop(device):
    torch.manual_seed(0)
    random.seed(0)
    model = mlp(nn.BatchNorm1d(6), nn.Dropout(0.3)).float().to(device)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.01), torch.amp.GradScaler(device.type)
    schedule, calls = torch.optim.lr_scheduler.StepLR(optimizer, 2), []
    model[0].register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(12):
        for x, y in split(samples(9, device=device), 3):
            with torch.autocast(device.type, torch.float16):
                loss = checkpoint(cross_entropy, model, (x.float(), y), use_reentrant=False)
            loss /= 3
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(iter(model.parameters()), 0.5)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        model.zero_grad(set_to_none=False)
    return model.state_dict(), torch.rand(3, device=device), random.random(), len(calls)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_watching_changes_no_bit_and_no_random_number(device):
    plain = busy_loop(device)
    with accumlab.watch() as report:
        watched = busy_loop(device)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    assert kinds(report) == ["batchnorm-split"] and report.seen["backward_calls"] == 36


def test_keeps_no_graph_model_or_local_variable_alive():
    gc.disable()
    try:
        with accumlab.watch() as report:
            model = mlp()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(10):
                hidden = model(samples(4)[0]).exp()
                storage = weakref.ref(hidden.untyped_storage())
                hidden.mean().backward(retain_graph=True)
                optimizer.step()
                optimizer.zero_grad()
                del hidden
                assert storage() is None
            weight = weakref.ref(model[0].weight)
            del model, optimizer
            gc.collect()
            assert weight() is None
    finally:
        gc.enable()
    assert kinds(report) == []


def test_no_weak_reference_to_a_weight_outlives_the_watch():
    with accumlab.watch():
        loop(model := mlp())
        assert weakref.getweakrefs(model[0].weight)
    assert not weakref.getweakrefs(model[0].weight)


def test_torch_is_restored_even_after_an_exception():
    from torch.optim import optimizer

    def state():
        owners = [
            torch.autograd,
            torch.Tensor,
            nn.Parameter,
            nn.Module,
            nn.utils,
            nn.utils.clip_grad,
            torch.optim.Optimizer,
        ]
        owners += [nn.modules.batchnorm._BatchNorm, torch.amp.GradScaler, torch.optim.lr_scheduler.LRScheduler]
        return (
            [dict(vars(owner)) for owner in owners],
            dict(optimizer._global_optimizer_pre_hooks),
            dict(optimizer._global_optimizer_post_hooks),
        )

    loop(mlp())
    before = state()
    with pytest.raises(KeyError), accumlab.watch() as report:
        loop(mlp(), clear=False)
        assert state() != before
        raise KeyError
    assert state() == before and kinds(report) == ["stale-grad"]


def test_a_nested_watch_is_refused_and_the_outer_one_carries_on():
    with accumlab.watch() as report:
        with pytest.raises(RuntimeError, match="can't be nested"), accumlab.watch():
            pass
        loop(mlp(), clear=False)
    assert kinds(report) == ["stale-grad"]


@pytest.mark.parametrize(
    "event", ["backward_begins", "backward_ends", "step_begins", "step_ends", "grads_cleared", "log_the_end"]
)
def test_a_fault_in_the_checker_never_reaches_the_loop(event, monkeypatch):
    monkeypatch.setattr(recorder.Recorder, f"_{event}", lambda *_: 1 / 0)
    weights = []
    for context in (nullcontext(), accumlab.watch()):
        torch.manual_seed(0)
        with context as report:
            loop(model := mlp())
        weights.append(model[0].weight)
    assert torch.equal(*weights) and not report.findings
    assert report.failed and report.verdict != "clean" and "ZeroDivisionError" in str(report).splitlines()[0]


def test_a_fault_in_a_rule_leaves_the_others(monkeypatch):
    monkeypatch.setattr(rules, "RULES", [lambda _: 1 / 0, *rules.RULES])
    with accumlab.watch() as report:
        loop(mlp(), clear=False)
    assert len(report.findings) == 1 and "the rule failed" in str(report)


def test_no_step_is_missed_when_the_noting_of_origins_ends():
    model, batch = mlp(), samples(4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with accumlab.watch() as report:
        for _ in range(steps := 2 * crashes.NOTED_STEPS):
            optimizer.zero_grad()
            optimizer.step(lambda: cross_entropy(model, batch).backward())
    assert report.seen["steps"] == steps and not torch.is_anomaly_enabled()


def test_ignore():
    with accumlab.watch(ignore=["stale-grad"]) as report:
        loop(mlp(), clear=False)
    assert kinds(report) == [] and report.verdict == "clean" and report.ignored == ["stale-grad"]
    with pytest.raises(ValueError, match="the kinds are graph-freed"):
        accumlab.watch(ignore=["stale"])


def test_a_loop_that_was_never_seen_is_not_called_clean():
    with accumlab.watch() as report:
        pass
    assert report.verdict == "not judged" and "no backward()" in str(report) and report.plot().png()


def test_a_compiled_model_and_a_compiled_step_are_followed():
    with accumlab.watch() as report:
        model = mlp(nn.BatchNorm1d(6))
        optimizer, loss_fn = (
            torch.optim.SGD(model.parameters(), 0.1),
            torch.compile(cross_entropy, backend="aot_eager", fullgraph=True),
        )
        step = torch.compile(optimizer.step, backend="eager")
        for _ in range(3):
            loss_fn(model, samples(4)).backward()
            step()
            optimizer.zero_grad()
    assert report.verdict == "clean" and report.seen == {"backward_calls": 3, "steps": 3, "window": 1}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_a_model_can_be_scripted_while_it_is_watched():
    with accumlab.watch() as report:
        loop(torch.jit.script(mlp(nn.BatchNorm1d(6))), sizes=[4])
    assert kinds(report) == [] and report.seen["steps"] == 3


@pytest.mark.parametrize("how", ["plain", "exact_batchnorm", "coupled"])
def test_the_packages_own_accumulation_is_clean(how):
    model = mlp(*([nn.BatchNorm1d(6)] if how == "exact_batchnorm" else []))
    optimizer = torch.optim.Adam(model.parameters())
    with accumlab.watch() as report:
        for window in accumlab.windows(split(samples(83), 4), 4):
            if how == "coupled":
                accumlab.accumulate_coupled(model, lambda m, b: m(b[0]), lambda z: (z @ z.T).exp().mean(), window)
            else:
                accumlab.accumulate(model, cross_entropy, window, labels, exact_batchnorm=how != "plain")
            optimizer.step()
            optimizer.zero_grad()
    assert kinds(report) == []


def test_graph_freed_names_the_earlier_backward_and_what_carried_the_graph():
    rnn, hidden = nn.GRUCell(2, 3), None
    with pytest.raises(RuntimeError, match="second time") as caught, accumlab.watch() as report:
        hidden = rnn(torch.ones(1, 2), hidden)
        hidden.sum().backward()
        hidden = rnn(torch.ones(1, 2), hidden)
        hidden.sum().backward()
    (finding,) = report.findings
    assert f"test_watch.py:{finding.line - 2}" in finding.message and "`hidden`" in finding.message
    assert finding.message in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("change", "words"),
    [("step", ["`model.2.weight`", "SGD's step"]), ("+=", ["`hidden`", "`+=`"]), ("relu", ["in-place Relu"])],
)
def test_inplace_modified_names_the_tensor_and_what_changed_it(change, words):
    model = mlp()
    with pytest.raises(RuntimeError, match="inplace"), accumlab.watch() as report:
        hidden = model(samples(2)[0]).exp()
        if change == "step":
            hidden.sum().backward(retain_graph=True)
            torch.optim.SGD(model.parameters(), 0.1).step()
        elif change == "+=":
            hidden += 1
        else:
            nn.ReLU(inplace=True)(hidden)
        hidden.mean().backward()
    assert kinds(report) == ["inplace-modified"] and all(word in report.findings[0].message for word in words)


@pytest.mark.parametrize("holder", ["closure", "class", "no optimizer", "dict of lists", "sliding window"])
def test_leak_holders(holder):
    class Log:
        shared = []

    def make():
        captured = []
        return lambda loss: captured.append(loss)

    model, remember, history, recent = mlp(), make(), {"train": []}, []
    optimizer = None if holder == "no optimizer" else torch.optim.SGD(model.parameters(), 0.1)
    with accumlab.watch() as report:
        for _ in range(60):
            loss = cross_entropy(model, samples(4))
            loss.backward(retain_graph=True)
            if optimizer:
                optimizer.step()
            model.zero_grad()
            if holder == "closure":
                remember(loss)
            elif holder == "class":
                Log.shared.append(loss)
            elif holder == "sliding window":
                recent = [*recent[-24:], loss]
            else:
                history["train"].append(loss)
    name = {"closure": "captured", "class": "Log.shared", "sliding window": None}.get(holder, "history['train']")
    assert kinds(report) == ["graph-leak"] * bool(name)
    if name:
        assert f"`{name}`" in report.findings[0].message and " bytes a step" in report.findings[0].message
        assert ".append(loss)" in report.findings[0].source and "graph-leak" in report.plot().alt


def test_micro_batches_written_out_and_a_divisor_that_is_too_large():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with accumlab.watch() as report:
        cross_entropy(model, samples(4)).backward()
        cross_entropy(model, samples(4)).backward()
        cross_entropy(model, samples(4)).backward()
        optimizer.step()
        loop(mlp(), sizes=[4] * 4, weight=lambda *_: 1 / 8)
    written_out, too_large = report.findings
    assert "add up to 3," in written_out.message and "a factor of 0.125" in too_large.message
    assert "here 4. If the factor 0.125 was meant to do that" in too_large.fix


@pytest.mark.parametrize(
    ("clear", "read", "expected"), [(True, False, ["lost-grad"]), (False, False, ["leftover-grad"]), (True, True, [])]
)
def test_a_loop_that_never_steps_unless_it_reads_the_gradient(clear, read, expected):
    with accumlab.watch() as report:
        model, fisher = mlp(), 0
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(12):
            cross_entropy(model, samples(4)).backward()
            fisher += model[0].weight.grad.square() if read else 0
            if clear:
                optimizer.zero_grad()
    assert kinds(report) == expected


def test_a_target_network_that_collects_gradient_and_is_averaged_is_not_being_stepped():
    model, target = mlp(), mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with accumlab.watch() as report:
        for _ in range(20):
            x = samples(4)[0]
            optimizer.zero_grad()
            (model(x) - target(x)).square().mean().backward()
            optimizer.step()
            for slow, fast in zip(target.parameters(), model.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.1)
    assert kinds(report) == [] and report.seen["steps"] == 20


def test_a_long_run_keeps_a_bounded_log_and_still_sees_its_end(monkeypatch):
    monkeypatch.setattr(log, "HEAD", 43)
    monkeypatch.setattr(log, "TAIL", 22)
    for clear, expected in ((True, []), (False, ["stale-grad"])):
        with accumlab.watch() as report:
            loop(model := mlp(), steps=60)
            loop(model, steps=3, clear=clear)
        assert kinds(report) == expected and report.seen == {"backward_calls": 189, "steps": 63, "window": 3}
        assert len(list(report._log.events(log.Event))) == 65 and "the middle of the run" in str(report)


def test_the_plot_shows_the_weights_and_html_is_escaped():
    model = mlp()
    with accumlab.watch() as report:
        total = 0
        for batch in split(samples(8), 2):
            total = total + cross_entropy(model, batch) / 4
            total.backward(retain_graph=True)  # <script>
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert kinds(report) == ["double-counted"]
    assert [text.get_text().replace("\n", "") for text in report.plot().axes[0].texts] == [
        "1!",
        "0.75!",
        "0.5!",
        "0.25",
        "Σ 2.5",
    ]
    page = report._repr_mimebundle_()[0]["text/html"]
    assert "&lt;script&gt;" in page and "<img alt=" in page
