import copy
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from accumlab import Task, compare
from accumlab.experiments import data, leak, schemes, sweep, tasks
from tests.oracle import cross_entropy, labels, mlp, samples, untouched


def toy(*middle):
    return Task(mlp(*middle), list(zip(*samples(24), strict=True)), cross_entropy, labels)


@settings(max_examples=15)
@given(st.integers(2, 8), st.integers(9, 24))
def test_fitted_weights_are_the_ones_that_each_scheme_used(size, batch_size):
    result = compare(toy(), batch_size=batch_size, micro_batch_size=size, measure=["weights"])
    shares = [len(part) / batch_size for part in torch.arange(batch_size).split(size)]
    n = len(shares)
    expected = {
        "big_batch": shares,
        "accumulate": shares,
        "sum_then_backward": shares,
        "divide_by_n": [1 / n] * n,
        "undivided": [1] * n,
        "running_total": [(n - i) / n for i in range(n)],
        "last_only": [0] * (n - 1) + [1 / n],
    }
    assert [row.scheme for row in result.rows] == list(expected)
    for row in result.rows:
        assert row.weights == pytest.approx(expected[row.scheme], abs=1e-9)


@pytest.mark.parametrize("name", tasks.BUNDLED)
def test_bundled_tasks(name, device):
    result = compare(
        name,
        ["big_batch", "accumulate", "undivided"],
        batch_size=12,
        micro_batch_size=4,
        precision="float64",
        device=device,
        repeats=1,
    )
    big, right, wrong = result.rows
    assert right.error < 1e-12 and right.cosine == pytest.approx(1) and wrong.error > 1.5
    assert right.seconds > 0 and (name == "digits" or right.peak_bytes < big.peak_bytes)
    assert (right.allocator_peak_bytes is None) == (device.type != "cuda")
    assert result.noise_floor is None and result.plot().png()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_autocast_precisions(precision, device):
    result = compare("digits", "accumulate", batch_size=32, micro_batch_size=8, precision=precision, device=device)
    assert 1e-5 < result.rows[0].error < result.tolerance


def test_the_users_model_data_and_random_state_are_left_as_they_were():
    def vandal(model, loss_fn, window, count):
        window[0][0].zero_()
        nn.init.zeros_(model.eval()[0].weight)
        raise KeyError("<oops>")

    task = toy(nn.BatchNorm1d(6), nn.Dropout(0.1))
    task.model[0].weight.grad = torch.ones_like(task.model[0].weight)
    before = copy.deepcopy((task.model.state_dict(), task.samples, torch.get_rng_state()))
    result = compare(task, [vandal, "exact_batchnorm"], batch_size=8, micro_batch_size=4, dropout=True)
    torch.testing.assert_close((task.model.state_dict(), task.samples, torch.get_rng_state()), before, rtol=0, atol=0)
    assert task.model.training and (task.model[0].weight.grad == 1).all()
    assert result["vandal"].failure == "KeyError: '<oops>'" and result["vandal"].error is None
    assert result["exact_batchnorm"].failure is None and result.noise_floor > 0.01
    assert "Noise floor" in str(result) and "<oops>" not in result._repr_html_() and result.plot().png()


def test_a_loss_that_ignores_its_model_raises_without_touching_the_original():
    task = toy(nn.BatchNorm1d(6))
    with pytest.raises(ValueError, match="`model` that it is given"):
        compare(
            replace(task, loss_fn=lambda _, batch: cross_entropy(task.model, batch)), batch_size=8, micro_batch_size=4
        )
    assert untouched(task.model) and task.model[1].num_batches_tracked == 0


def test_running_out_of_memory_is_a_row_and_the_reference_is_named():
    result = sweep("nuclei", ["big_batch", "accumulate"], batch_size=32, micro_batch_sizes=[16, 4], limit=2e6)
    assert [(row.micro_batch_size, row.out_of_memory) for row in result.rows] == [(32, True), (16, True), (4, False)]
    assert result.reference == "accumulate in micro-batches of 4" and result.reference in str(result)
    assert result.plot().png()
    with pytest.raises(torch.OutOfMemoryError, match="not even one sample"):
        compare("nuclei", batch_size=4, micro_batch_size=2, limit=100)


def test_a_real_allocation_failure_is_a_row_and_its_memory_comes_back(device):
    import weakref

    held = []

    def greedy(model, loss_fn, window, count):
        block = torch.empty(1000, device=device)
        held.append(weakref.ref(block))
        torch.empty(2**60, dtype=torch.uint8, device=device)

    def following(*arguments):
        assert held[0]() is None
        schemes.accumulate(*arguments)

    result = compare(toy(), [greedy, following], batch_size=8, micro_batch_size=4, device=device)
    assert result["greedy"].out_of_memory and result["following"].error < 1e-12


def test_weights_that_cannot_be_told_apart_are_not_guessed():
    task = toy()
    twins = replace(task, samples=task.samples[:2] * 2)
    assert compare(twins, "running_total", batch_size=4, micro_batch_size=2).rows[0].weights is None


def test_dict_batches_and_iterable_samples():
    task = toy()
    rows = ({"x": x, "y": y} for x, y in task.samples)
    task = Task(
        task.model,
        rows,
        lambda model, batch: cross_entropy(model, (batch["x"], batch["y"])),
        lambda batch: len(batch["y"]),
    )
    assert compare(task, "accumulate", batch_size=7, micro_batch_size=3).rows[0].error < 1e-12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"micro_batch_size": 48}, "pass a value from 1 to 8"),
        ({"micro_batch_size": 0}, "1 or more"),
        ({"batch_size": 99}, "24 samples"),
        ({"task": "mnist"}, "digits, hamlet, nuclei"),
        ({"schemes": ["best"]}, "divide_by_n"),
        ({"schemes": []}, "no scheme"),
        ({"device": "cuda:99"}, "choose from auto, cpu"),
        ({"precision": "int8"}, "bfloat16"),
        ({"limit": "1GB"}, "number of bytes"),
        ({"measure": ["speed"]}, "weights, memory, time"),
    ],
)
def test_bad_input_names_the_way_out(change, message):
    with pytest.raises(ValueError, match=message):
        compare(**{"task": toy(), "batch_size": 8, "micro_batch_size": 4, **change})


def test_the_leak_grows_in_a_straight_line_until_memory_runs_out(device):
    retained, detached = leak(12, device=device).by_scheme().values()
    growth = [later.live_bytes - earlier.live_bytes for earlier, later in zip(retained[1:], retained[2:], strict=False)]
    assert len(set(growth)) == 1 and growth[0] > 0 and detached[-1].live_bytes == detached[1].live_bytes
    limited = leak(12, device=device, limit=retained[6].live_bytes)
    retained, detached = limited.by_scheme().values()
    assert retained[-1].failure == "out of memory" and len(retained) < len(detached) == 12
    assert "out of memory" in str(limited) and limited.plot().png()


def test_the_data_sets_are_whole():
    assert data.digits()[0].shape == (1797, 64) and len(data.speeches()) == 1136
    assert data.nuclei()[1].shape == (256, 1, 32, 32) and data.co2().shape == (2284,) and data.co2().isfinite().all()


OWN_GENERATOR = torch.Generator()
DRAWS = [torch.rand, lambda shape: torch.tensor(np.random.rand(*shape)), partial(torch.rand, generator=OWN_GENERATOR)]


@pytest.mark.parametrize("draw", DRAWS, ids=["torch", "NumPy", "its own generator"])
def test_a_collate_function_that_draws_random_numbers_gives_a_noise_floor(draw):
    def collate(group):
        x, y = torch.utils.data.default_collate(group)
        return x * (draw(x.shape) > 0.15), y

    task = replace(toy(), collate=collate)
    before = torch.get_rng_state(), np.random.get_state()[1].tolist()
    result = compare(task, ["big_batch"], batch_size=24, micro_batch_size=8, measure=[])
    assert result.noise_floor > 0.01 and (result.rows[0].error == 0 or draw is DRAWS[2])
    assert torch.equal(torch.get_rng_state(), before[0]) and np.random.get_state()[1].tolist() == before[1]


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.recurrent = nn.TransformerEncoderLayer(6, 2, 8, 0.3), nn.GRU(6, 6, 2, dropout=0.3)

    def forward(self, x):
        x = self.recurrent(self.encoder(x[None]))[0][0]
        return checkpoint(lambda x: F.dropout(x, 0.3), x, use_reentrant=False)


def test_without_dropout_a_small_error_stands_out_of_the_noise():
    def a_little_off(model, loss_fn, window, count):
        schemes.accumulate(model, lambda *arguments: 1.001 * loss_fn(*arguments), window, count)

    task, plain = toy(Dropping()), F.dropout
    options = {"batch_size": 8, "micro_batch_size": 4, "measure": []}
    noisy, quiet = (compare(task, ["accumulate", a_little_off], **options, **more) for more in ({"dropout": True}, {}))
    assert noisy.noise_floor > 0.1 and quiet.noise_floor is None and "Dropout was switched off" in str(quiet)
    assert quiet.rows[0].error < 1e-12 and quiet.rows[1].error == pytest.approx(0.001)
    assert task.model[1].recurrent.dropout == 0.3 and F.dropout is plain


def test_random_numbers_from_numpy_give_a_noise_floor():
    task = toy()
    noisy = replace(task, loss_fn=lambda *arguments: task.loss_fn(*arguments) * np.random.uniform(0.5, 2))
    assert compare(noisy, ["accumulate"], batch_size=8, micro_batch_size=4, measure=[]).noise_floor > 0.01


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="other systems raise by themselves")
def test_more_than_the_free_memory_is_a_row():
    def greedy(*_):
        # Linux grants each of these, and would kill the process once they were filled.
        return [torch.empty(psutil.virtual_memory().total // 8, dtype=torch.uint8) for _ in range(16)]

    rows = compare(toy(), [greedy, "accumulate"], batch_size=8, micro_batch_size=4, device="cpu", measure=[]).rows
    assert [row.out_of_memory for row in rows] == [True, False]


def test_an_inexact_scheme_does_not_stand_in_for_a_big_batch_that_does_not_fit():
    task = tasks.nuclei()
    coupled = replace(task, loss_fn=lambda model, batch: model(batch[0]).square().mean().sqrt())
    with pytest.raises(ValueError, match="can't stand in for it; pass a smaller batch_size.*a ratio, a root"):
        compare(coupled, ["accumulate"], batch_size=32, micro_batch_size=4, limit=2e6)
