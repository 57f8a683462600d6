import sys
import warnings

import cloudpickle
import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from accumlab import NotExactError, accumulate
from tests.exact.conftest import HAS_FSDP2
from tests.exact.sharing import shard
from tests.oracle import accelerate_guide, big_batch, cross_entropy, error, labels, mlp, samples, split, untouched

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def random_windows(rank, device, seed, options):
    """Several windows on one wrapper: DDP rebuilds its buckets after the first, and broadcasts buffers in each."""
    torch.manual_seed(seed)
    model = mlp(nn.BatchNorm1d(4).eval()).to(device)
    model.register_parameter("unused", nn.Parameter(torch.ones(2, dtype=torch.float64, device=device)))
    ddp, reduces, found = DistributedDataParallel(model, **options), [], []
    ddp.register_comm_hook(None, lambda state, bucket: (reduces.append(1), allreduce_hook(state, bucket))[1])
    for step in range(6):
        sizes = [torch.randint(1, 5, (int(torch.randint(1, 5, ())),)).tolist() for _ in range(2)]
        x, y = samples(sum(sizes[0]) + sum(sizes[1]), 4, device=device)
        y[torch.rand(y.shape) < 0.4] = -100
        y[0, 0] = y[-1, 0] = 1
        shards = split((x, y), [sum(sizes[0]), sum(sizes[1])])
        if step % 3 < 2:
            shards[step % 3][1][:] = -100  # a rank with no labels
        model.zero_grad()
        reduces.clear()
        reference, expected = big_batch(model, cross_entropy, (x, y))
        loss = accumulate(ddp, cross_entropy, split(shards[rank], sizes[rank]), labels)
        found.append((error(model, reference), abs(loss - expected).item(), len(reduces), model.unused.grad is None))
    return found


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}])
@pytest.mark.parametrize("seed", range(3))
def test_unequal_counts_lengths_and_a_rank_without_labels(workers, seed, options):
    for results in workers.run(random_windows, seed, options, timeout=60):
        for gradient_error, loss_error, all_reduces, unused_is_none in results:
            assert gradient_error < 1e-12 and loss_error < 1e-12
            assert all_reduces == 1 and unused_is_none


def test_reproduces_the_two_rank_figure_in_accelerates_guide(workers):
    def step(rank, device):
        model, sequences = accelerate_guide(range(1, 17))
        window = [(x.to(device), y.to(device)) for x, y in sequences[rank::2]]
        accumulate(DistributedDataParallel(model.to(device)), cross_entropy, window, labels)
        torch.optim.SGD(model.parameters(), lr=0.08).step()
        return model.weight.flatten().tolist()

    assert workers.run(step) == [pytest.approx([0.2117, 0.3172], abs=5e-5)] * 2


def test_a_statistic_of_the_batch_is_refused_with_one_micro_batch_a_rank(workers):
    def step(rank, device):
        ddp, batch = DistributedDataParallel(mlp().to(device)), samples(4, device=device)
        with pytest.raises(NotExactError, match="a variance over the batch"):
            accumulate(ddp, lambda model, batch: (model(batch[0]) / batch[0].std()).mean(), [batch], labels)
        return [parameter.grad for parameter in ddp.parameters()]

    assert workers.run(step) == [[None] * 4] * 2


def test_chained_wrappers_a_sparse_embedding_and_two_calls(workers):
    def step(rank, device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 5, sparse=device.type == "cpu"), mlp()).double().to(device)
        batch = torch.randint(9, (7,), device=device), torch.randint(3, (7,), device=device)
        reference, _ = big_batch(model, lambda m, b: 2 * cross_entropy(m, b), batch)
        chain = nn.Sequential(*map(DistributedDataParallel, model))
        for _ in range(2):
            accumulate(chain, cross_entropy, split(split(batch, [2, 5])[rank], 2), labels)
        return error(model, reference)

    assert max(workers.run(step)) < 1e-12


def test_an_overflow_on_one_rank_skips_the_step_on_both(workers):
    def steps(rank, device):
        torch.manual_seed(0)
        ddp = DistributedDataParallel(mlp().float().to(device))
        optimizer, scaler = torch.optim.SGD(ddp.parameters(), 0.1), torch.amp.GradScaler(device.type, 1024.0)
        x, y = samples(4, device=device)
        window = [(x.float() * 1e9, y)] if rank else [(x.float(), y * 0 - 100)]
        with torch.autocast(device.type, torch.float16):
            accumulate(ddp, cross_entropy, window, labels, scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale(), all(p.isfinite().all() for p in ddp.parameters())

    assert workers.run(steps) == [(512.0, True)] * 2


@pytest.mark.parametrize("fault", ["empty", "no labels anywhere", "bad count", "vector loss", "crash"])
def test_a_bad_window_raises_on_every_rank_and_the_next_is_exact(workers, fault):
    def step(rank, device):
        torch.manual_seed(0)
        model, batch = mlp().to(device), samples(8, device=device)
        ddp, good = DistributedDataParallel(model), split(split(batch, 4)[rank], 2)
        arguments = {"loss_fn": cross_entropy, "window": good, "count": labels}
        changes = {
            "empty": {"window": []},
            "bad count": {"count": lambda batch: -1},
            "vector loss": {"loss_fn": lambda model, batch: model(batch[0])},
            "crash": {"window": [good[0], (good[1][0][:, :2], good[1][1])]},
        }
        change = {"count": lambda batch: 0} if fault not in changes else changes[fault] if rank else {}
        with pytest.raises(RuntimeError if fault == "crash" and rank else ValueError):
            accumulate(ddp, **{**arguments, **change})
        assert untouched(model)
        reference, _ = big_batch(model, cross_entropy, batch)
        accumulate(ddp, **arguments)
        return error(model, reference)

    assert max(workers.run(step, timeout=60)) < 1e-12


REFUSED = ["static_graph", "synchronises", "exact_batchnorm", "FSDP1", "divide_factor", "share a window", "outermost"]


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(workers, name):
    def attempt(rank, device):
        model, window = mlp().to(device), split(samples(4, device=device), 2)
        if name in ("static_graph", "synchronises", "share a window"):
            wrapped = nn.Sequential(DistributedDataParallel(model[:2], static_graph=name == "static_graph"), model[2])
            if name == "share a window":
                shard(model[2], device)
        elif name == "FSDP1":
            wrapped = FullyShardedDataParallel(model, device_id=device)
        else:
            wrapped = shard(model, device)
        if name == "divide_factor":
            wrapped[0].set_gradient_divide_factor(1.0)
        if name == "outermost":
            wrapped(window[0][0])
            wrapped = wrapped[0]
        is_too_old = name in ("exact_batchnorm", "divide_factor", "outermost") and not HAS_FSDP2
        with pytest.raises(NotExactError, match="use torch 2.13" if is_too_old else name):
            accumulate(wrapped, cross_entropy, window, labels, exact_batchnorm=name == "exact_batchnorm")
        return untouched(model)

    assert workers.run(attempt) == [True, True]


def test_per_rank_batchnorm_warns_even_in_a_window_of_one(workers):
    def step(rank, device):
        ddp = DistributedDataParallel(mlp(nn.BatchNorm1d(6)).to(device))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            accumulate(ddp, cross_entropy, [samples(4, device=device)], labels, strict=False)
        return [warning.category.__name__ for warning in caught]

    assert all("BatchNormWarning" in names for names in workers.run(step))
