import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from accumlab import BatchNormWarning, CountWarning, NotExactError, accumulate, windows
from tests.oracle import (
    accelerate_guide,
    big_batch,
    cross_entropy,
    error,
    flat_grad,
    labels,
    mlp,
    samples,
    split,
    untouched,
)


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=6),
    st.integers(0, 3),
    st.floats(0, 0.9),
    st.booleans(),
    st.integers(0, 999),
)
def test_random_models_splits_and_counts_give_the_big_batch(sizes, depth, padding, weighted, seed):
    torch.manual_seed(seed)
    kinds = [lambda: nn.Linear(6, 6), lambda: nn.LayerNorm(6), nn.GELU]
    model = mlp(*(kinds[torch.randint(3, ())]() for _ in range(depth)))
    x, y = samples(sum(sizes), 4)
    y[torch.rand(y.shape) < padding] = -100
    y[-1, 0] = 1
    weights = torch.rand(3, dtype=torch.float64) + 0.1 if weighted else torch.ones(3, dtype=torch.float64)

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), weight=weights)

    reference, expected = big_batch(model, loss_fn, (x, y))
    loss = accumulate(model, loss_fn, split((x, y), sizes), lambda batch: weights[batch[1][batch[1] >= 0]].sum())
    assert error(model, reference) < 1e-12
    assert abs(loss - expected) < 1e-12 and not loss.requires_grad


def test_every_window_of_an_epoch_is_exact_even_the_short_last_one(device):
    model, data = mlp().to(device), samples(43, device=device)
    found = list(windows(split(data, 4), 4))
    assert [len(window) for window in found] == [4, 4, 3]
    for window, whole in zip(found, split(data, 16), strict=True):
        model.zero_grad()
        reference, _ = big_batch(model, cross_entropy, whole)
        accumulate(model, cross_entropy, window, labels)
        assert error(model, reference) < 1e-12


def test_reproduces_the_figure_in_accelerates_guide():
    model, window = accelerate_guide(range(1, 9))
    accumulate(model, cross_entropy, window, labels)
    torch.optim.SGD(model.parameters(), lr=0.08).step()
    assert model.weight.flatten().tolist() == pytest.approx([0.0953, 0.4337], abs=5e-5)


def test_adds_to_grad_and_takes_any_iterable():
    model, data = mlp(), samples(8)
    reference, _ = big_batch(model, cross_entropy, data)
    for _ in range(2):
        accumulate(model, cross_entropy, iter(split(data, 3)), labels)
    assert torch.allclose(flat_grad(model), 2 * flat_grad(reference), rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"window": []}, ValueError, "empty"),
        ({"window": {"x": 1}}, TypeError, "list of micro-batches"),
        ({"count": lambda batch: 0}, ValueError, "add up to 0"),
        ({"count": lambda batch: -1}, ValueError, "0 or more"),
        ({"count": lambda batch: float("nan")}, ValueError, "0 or more"),
        ({"count": lambda batch: batch[1] != -100}, ValueError, r"\.sum\(\)"),
        ({"count": 8}, TypeError, "function of a batch"),
        ({"loss_fn": lambda model, batch: model(batch[0]).sum(1)}, ValueError, "scalar"),
        ({"loss_fn": lambda model, batch: 1.0}, ValueError, "scalar"),
    ],
)
def test_bad_input_is_named_and_leaves_grad_alone(change, kind, message):
    model = mlp()
    with pytest.raises(kind, match=message):
        accumulate(model, **{"loss_fn": cross_entropy, "window": split(samples(8), 4), "count": labels, **change})
    assert untouched(model)


def test_a_window_that_fails_half_way_leaves_no_partial_gradient():
    model, window = mlp(), split(samples(8), 4)
    window[1] = (window[1][0][:, :2], window[1][1])
    with pytest.raises(RuntimeError, match="shapes"):
        accumulate(model, cross_entropy, window, labels)
    assert untouched(model)


@pytest.mark.parametrize("size", [0, -1, 2.5, None, True])
def test_windows_refuses_a_bad_size_at_the_call(size):
    with pytest.raises(ValueError, match="1 or more"):
        windows([1, 2], size)


def test_windows_reads_no_further_than_it_must():
    source = iter(range(10))
    assert next(windows(source, 3)) == [0, 1, 2] and next(source) == 3


def test_train_mode_batchnorm_is_never_silently_inexact():
    model, window = mlp(nn.BatchNorm1d(6)), split(samples(8), 4)
    with pytest.raises(NotExactError, match="exact_batchnorm=True.*strict=False"):
        accumulate(model, cross_entropy, window, labels)
    assert untouched(model) and model[1].num_batches_tracked == 0 and not model[1].running_mean.any()
    with pytest.warns(BatchNormWarning, match="exact_batchnorm=True"):
        accumulate(model, cross_entropy, window, labels, strict=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        accumulate(model, cross_entropy, window[:1], labels)
        accumulate(model.eval(), cross_entropy, window, labels)


@pytest.mark.parametrize("around", [True, False])
def test_float16_with_a_scaler_and_autocast_around_or_inside(device, around):
    model, (x, y) = mlp().to(device), samples(32, device=device)
    reference, expected = big_batch(model, cross_entropy, (x, y))
    optimizer, scaler = torch.optim.SGD(model.float().parameters(), 0.1), torch.amp.GradScaler(device.type, 1024.0)
    autocast = torch.autocast(device.type, torch.float16)
    window = split((x.float(), y), [3, 20, 9])
    with torch.autocast(device.type, torch.float16, enabled=around):
        loss = accumulate(model, cross_entropy if around else autocast(cross_entropy), window, labels, scaler=scaler)
    scaler.unscale_(optimizer)
    assert 1e-6 < error(model, reference) < 3e-3
    assert loss.item() == pytest.approx(expected.item(), rel=2e-3)


def test_micro_batches_of_one_weight_do_not_share_a_gradient_that_is_kept_or_changed():
    def offset(model, batch):  # its gradient is a view of the loss's own
        return cross_entropy(model, batch) + model.offset.view(())

    def doubled(model, batch):
        loss = cross_entropy(model, batch)
        loss.register_hook(lambda gradient: gradient.mul_(2))
        return loss

    for loss_fn in (offset, doubled):
        model, batch = mlp(), samples(12)
        model.offset = nn.Parameter(torch.zeros(1, dtype=torch.float64))
        reference, _ = big_batch(model, loss_fn, batch)
        accumulate(model, loss_fn, split(batch, 3), labels)
        assert error(model, reference) < 1e-12


def test_backward_runs_outside_autocast():
    model, seen = mlp().float(), []
    model[0].weight.register_hook(lambda _: seen.append(torch.is_autocast_enabled("cpu")))
    x, y = samples(4)
    with torch.autocast("cpu"):
        accumulate(model, cross_entropy, [(x.float(), y)], labels)
        assert torch.is_autocast_enabled("cpu")
    assert seen == [False]


def test_overflow_skips_steps_and_clipping_and_schedules_fit_between_windows(device):
    x, y = samples(24, device=device)
    start = mlp().float().to(device)

    def train(sizes):
        model = copy.deepcopy(start)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler(device.type, 2.0**16)
        schedule, skipped = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
        for step in range(6):
            inputs = x.float()
            inputs[5, 0] = 1e9 if step in (1, 3) else 0  # beyond float16, in one micro-batch
            before = model[0].weight.clone(), scaler.get_scale()
            with torch.autocast(device.type, torch.float16):
                accumulate(model, cross_entropy, split((inputs, y), sizes), labels, scaler=scaler)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
            if scaler.get_scale() < before[1]:
                assert torch.equal(before[0], model[0].weight)
                skipped.append(step)
        return model[0].weight, skipped

    (whole, whole_skipped), (pieces, skipped) = train([24]), train([4, 13, 7])
    assert skipped == whole_skipped == [1, 3]
    assert (pieces - whole).norm() < 0.01 * (whole - start[0].weight).norm()


def test_token_losses_through_a_llama():
    transformers = pytest.importorskip("transformers", reason="needs the peers extra")
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).double()
    tokens = torch.randint(50, (6, 12))
    targets = tokens.masked_fill(torch.arange(12) >= torch.tensor([12, 2, 3, 9, 1, 5])[:, None], -100)

    def loss_fn(model, batch):
        return model(input_ids=batch[0], labels=batch[1]).loss

    reference, _ = big_batch(model, loss_fn, (tokens, targets))
    errors = []
    for count in (lambda b: (b[1][:, 1:] != -100).sum(), labels, lambda b: len(b[1])):
        model.zero_grad()
        with pytest.warns(CountWarning) if errors else nullcontext():
            accumulate(model, loss_fn, split((tokens, targets), [1, 2, 3]), count, strict=False)
        errors.append(error(model, reference))
    assert errors[0] < 1e-6  # Llama takes its norms and its loss in float32, whatever the model's dtype
    assert errors[1] > 0.01 and errors[2] > 0.1  # unshifted labels and samples are the wrong counts
