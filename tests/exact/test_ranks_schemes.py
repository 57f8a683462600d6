"""Every scheme under every form of ranks, on two real processes with unequal work."""

import copy
import sys
import warnings
from contextlib import nullcontext
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from accumlab import CountWarning, NotExactError, accumulate, accumulate_coupled, track_memory, watch
from accumlab._torch_private import tensors_in
from accumlab.exact.ranks import Group
from tests.exact.sharing import FORMS, shard, unequal_work, whole_error, wrap
from tests.oracle import big_batch, cross_entropy, labels, mlp, samples, split, untouched

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def worst(workers, function, *args):
    def quietly(*given):
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("error", CountWarning)
            return function(*given)

    return max(max(found) for found in workers.run(quietly, *args, timeout=120))


def sgd(*models):
    for model in models:
        torch.optim.SGD(model.parameters(), 0.3).step()
        model.zero_grad()


@pytest.mark.parametrize("options", [{}, {"reshard_after_forward": False}, {"mesh_shape": (2, 1)}], ids=str)
@pytest.mark.parametrize("keep_sharded", [True, False])
def test_fsdp2_trains_as_the_big_batch_does(workers, keep_sharded, options):
    def train(rank, device):
        reference = mlp(nn.LayerNorm(6), nn.utils.spectral_norm(nn.Linear(6, 6))).to(device)
        reference.register_parameter("unused", nn.Parameter(torch.ones(2, dtype=torch.float64, device=device)))
        reference[0].bias.requires_grad_(False)
        model, found = shard(copy.deepcopy(reference), device, **options), []
        for unlabelled in (0, None, 1, None):
            batch, window = unequal_work(rank, device, 4, unlabelled=unlabelled)
            expected = cross_entropy(reference, batch)
            expected.backward()
            loss = accumulate(model, cross_entropy, window, labels, keep_sharded=keep_sharded)
            found += [whole_error(model, reference), abs(loss - expected).item()]
            sgd(model, reference)
        return found

    assert worst(workers, train) < 1e-12


class Experts(nn.Module):
    """A sample's sign picks its expert and its gain, so that micro-batches take different paths."""

    def __init__(self):
        super().__init__()
        self.trunk, self.experts = nn.Linear(5, 5), nn.ModuleList([mlp(), mlp()])
        self.gains = nn.ParameterList([torch.ones(1), torch.ones(1)])

    def forward(self, x):
        hidden, output = checkpoint(self.trunk, x, use_reentrant=False), x.new_zeros(len(x), 3)
        for expert, gain, rows in zip(self.experts, self.gains, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            if rows.any():
                output = output.index_put((rows,), expert(hidden[rows]) * gain)
        return output


@pytest.mark.parametrize("form", FORMS)
def test_ranks_that_take_different_paths_through_the_model(workers, form):
    def train(rank, device):
        reference = Experts().double().to(device)
        (model, options), found = wrap(form, copy.deepcopy(reference), device), []
        for _ in range(5):
            batch, window = unequal_work(rank, device)
            cross_entropy(reference, batch).backward()
            accumulate(model, cross_entropy, window, labels, **options)
            found.append(whole_error(model, reference))
            sgd(model, reference)
        return found

    assert worst(workers, train) < 1e-12


@pytest.mark.parametrize("keep_sharded", [True, False])
def test_fsdp2_in_bfloat16_with_float32_sums(workers, keep_sharded):
    def step(rank, device):
        model = Experts().double().to(device)
        (x, y), window = unequal_work(rank, device, unlabelled=0)
        reference, _ = big_batch(model, cross_entropy, (x, y))
        shard(model.float(), device, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        accumulate(model, cross_entropy, window, labels, keep_sharded=keep_sharded)
        return [(p.grad.full_tensor() - q.grad).abs().max().item() for p, q in pairs(model, reference)]

    def pairs(*models):
        return [pair for pair in zip(*(m.parameters() for m in models), strict=True) if pair[1].grad is not None]

    assert 1e-5 < worst(workers, step) < 0.03


def test_under_fsdp2_syncing_once_a_window_trades_memory_for_reductions(workers):
    def measure(rank, device):
        model = shard(mlp(nn.Linear(6, 64), *(nn.Linear(64, 64) for _ in range(10)), nn.Linear(64, 6)), device)
        model(samples(1, device=device)[0]).sum().backward()  # FSDP makes its buffers
        window, reductions, found = split(samples(6 - 2 * rank, device=device), 2), [], []
        model[5].set_all_reduce_hook(lambda _: reductions.append(1))
        for keep_sharded in (True, False):
            model.zero_grad()
            reductions.clear()
            with track_memory() as trace:
                accumulate(model, cross_entropy, window, labels, keep_sharded=keep_sharded)
            found.append((len(reductions), trace.peak_bytes / sum(8 * p.numel() for p in model.parameters())))
        return found

    for (sharded_reductions, sharded_peak), (reductions, peak) in workers.run(measure):
        assert (sharded_reductions, reductions) == (3, 1) and sharded_peak < 1 < peak


@pytest.mark.parametrize("form", FORMS)
def test_several_terms_where_a_rank_has_no_labels_for_one(workers, form):
    def loss_fn(model, batch):
        logits = model(batch[0])
        tokens = F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())
        return {"tokens": tokens, "samples": logits.square().sum((1, 2)).mean()}

    def step(rank, device):
        model = mlp().to(device)
        batch, window = unequal_work(rank, device, 4, unlabelled=1)
        reference, _ = big_batch(model, lambda m, b: sum(loss_fn(m, b).values()), batch)
        model, options = wrap(form, model, device)
        means = accumulate(model, loss_fn, window, lambda b: {"tokens": labels(b), "samples": len(b[0])}, **options)
        gaps = [abs(means[key] - value).item() for key, value in loss_fn(reference, batch).items()]
        return [whole_error(model, reference), *gaps]

    assert worst(workers, step) < 1e-12


def test_a_count_that_is_wrong_only_across_ranks_is_refused_on_both(workers):
    def step(rank, device):
        ddp = DistributedDataParallel(mlp().to(device))
        with pytest.raises(NotExactError) as said:
            accumulate(ddp, cross_entropy, [samples(3 + rank, device=device)], lambda batch: 1)
        return str(said.value)

    assert all("divides by 3, and 1 where it divides by 4" in message for message in workers.run(step))


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = mlp(), mlp()
        self.temperature = nn.Parameter(torch.tensor([0.5], dtype=torch.float64))

    def forward(self, x):
        return self.left(x), self.right(x.flip(1))


def info_nce(left, right, temperature):
    return F.cross_entropy(left @ right.T / temperature, torch.arange(len(left), device=left.device))


@pytest.mark.parametrize("outside", [False, True], ids=["temperature inside", "temperature outside"])
@pytest.mark.parametrize("form", FORMS)
def test_negatives_from_all_ranks_and_a_learned_temperature(workers, form, outside):
    def train(rank, device):
        reference = nn.ModuleList([Clip(), Clip()]).to(device)
        both, found = copy.deepcopy(reference), []
        model, options = wrap(form, both[0], device)
        for _ in range(3):
            batch, window = unequal_work(rank, device)
            expected = info_nce(*reference[0](batch[0]), reference[outside].temperature)
            expected.backward()
            loss = accumulate_coupled(
                model, lambda m, b: m(b[0]), lambda *rows: info_nce(*rows, both[outside].temperature), window, **options
            )
            found += [whole_error(both, reference), abs(loss - expected).item()]
            sgd(*both, reference)
        return found

    assert worst(workers, train) < 1e-12


def test_a_joint_loss_that_differs_between_ranks_is_refused(workers):
    def step(rank, device):
        ddp = DistributedDataParallel(mlp().to(device))
        with pytest.raises(NotExactError, match="must not depend on the rank"):
            accumulate_coupled(ddp, lambda m, b: m(b[0]), lambda z: z[rank].sum(), [samples(4, device=device)])
        return untouched(ddp)

    assert workers.run(step) == [True, True]


def test_a_parameter_outside_the_wrapped_model_is_refused(workers):
    def step(rank, device):
        ddp, gain = DistributedDataParallel(mlp().to(device)), nn.Parameter(torch.ones(1, device=device))
        with pytest.raises(NotExactError) as said:
            accumulate(ddp, lambda m, b: cross_entropy(m, (b[0] * gain, b[1])), [samples(4, device=device)], labels)
        return str(said.value)

    assert all("is not in `model`" in message for message in workers.run(step))


def normed():
    return mlp(*(nn.Sequential(nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 6)) for _ in range(2)))


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}], ids=str)
@pytest.mark.parametrize("keep", [False, True])
def test_exact_batchnorm_has_the_statistics_of_all_ranks(workers, keep, options):
    def train(rank, device):
        reference = normed().to(device)
        model, found = copy.deepcopy(reference), []
        ddp, kept = DistributedDataParallel(model, **options), list(model[1:3]) * keep
        for step, unlabelled in enumerate((0, None, 1, None)):
            batch, window = unequal_work(rank, device, unlabelled=unlabelled)
            if step == 3:
                window = [tuple(map(torch.cat, zip(*window, strict=True)))]
            expected = cross_entropy(reference, batch)
            expected.backward()
            loss = accumulate(ddp, cross_entropy, window, labels, exact_batchnorm=True, keep_outputs=kept)
            found += [whole_error(model, reference), abs(loss - expected).item()]
            sgd(model, reference)
            torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-10)
        return found

    assert worst(workers, train) < 1e-10


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_ddp_overlaps_the_last_backward_unless_a_reentrant_checkpoint_forbids_it(workers, is_reentrant):
    def step(rank, device):
        def loss_fn(_, batch):
            hidden = model[0](batch[0])
            for _ in range(2):  # DDP itself can't take a layer that two reentrant checkpoints share
                hidden = checkpoint(model[1], hidden, use_reentrant=is_reentrant)
            return F.cross_entropy(model[2:](hidden), batch[1])

        torch.manual_seed(0)
        model, order = mlp(nn.Linear(6, 6)).to(device), []
        ddp, _ = wrap("DDP", model, device)
        ddp.register_comm_hook(None, lambda state, bucket: (order.append("reduce"), allreduce_hook(state, bucket))[1])
        model[0].register_full_backward_pre_hook(lambda *_: order.append("first layer"))
        for _ in range(2):  # DDP sorts its buckets after the first window
            order.clear()
            accumulate(ddp, loss_fn, split(samples(4 + 2 * rank, device=device), 2), labels)
        return order[: order.index("reduce")].count("first layer")

    assert workers.run(step) == ([2, 3] if is_reentrant else [1, 2])


class Fuse:
    """A hook that raises from its nth call on, while it is set."""

    left = None

    def __call__(self, *_):
        if self.left is not None:
            self.left -= 1
            if self.left < 0:
                raise torch.OutOfMemoryError("the fuse blew")


SCHEMES = {
    "plain": lambda model, window, **options: accumulate(model, cross_entropy, window, labels, **options),
    "coupled": lambda model, window, **options: accumulate_coupled(
        model, lambda m, b: (m(b[0]), b[1]), F.cross_entropy, window, **options
    ),
    "batchnorm": lambda model, window: accumulate(model, cross_entropy, window, labels, exact_batchnorm=True),
}
PAIRS = [(form, scheme) for form in FORMS for scheme in ("plain", "coupled")] + [("DDP", "batchnorm")]


@pytest.mark.parametrize(("form", "scheme"), [*PAIRS, ("DDP, finding unused", "plain")])
def test_a_failure_at_any_moment_raises_on_both_ranks_and_the_next_window_is_exact(workers, form, scheme):
    def attempts(rank, device):
        model = mlp(nn.BatchNorm1d(6) if scheme == "batchnorm" else nn.Tanh(), nn.Linear(6, 6)).to(device)
        batch, fuse, found = samples(9, device=device), Fuse(), []
        reference, _ = big_batch(model, cross_entropy, batch)
        window = split(split(batch, [5, 4])[rank], 2)
        if form == "DDP, finding unused":
            wrapped, options = DistributedDataParallel(model, bucket_cap_mb=1e-4, find_unused_parameters=True), {}
        else:
            wrapped, options = wrap(form, model, device)
        model[3].register_forward_hook(fuse)
        model[3].register_full_backward_hook(fuse)
        if form.startswith("DDP"):
            model[0].weight.register_hook(fuse)
        for moment in range(99):
            fuse.left = moment if rank else None
            try:
                SCHEMES[scheme](wrapped, window, **options)
            except (torch.OutOfMemoryError, ValueError) as error:
                assert isinstance(error, torch.OutOfMemoryError if rank else ValueError)
                assert "the fuse blew" in str(error) and untouched(model)
            else:
                break
            fuse.left = None
            SCHEMES[scheme](wrapped, window, **options)
            found.append(whole_error(model, reference))
            model.zero_grad()
        assert len(found) >= 4
        return found

    assert worst(workers, attempts) < 1e-10


# Each rank has 2 micro-batches. Under FSDP2 there are 2 units, each gathered 4 times, and reduced twice or once.
EXCHANGES = {
    ("DDP", "plain"): 3,
    ("DDP", "coupled"): 3,
    ("DDP", "batchnorm"): 4 + 2 * 2,
    ("FSDP2, sharded", "plain"): 2 + 2 * (4 + 2),
    ("FSDP2, once a window", "plain"): 3 + 2 * (4 + 1),
}


@pytest.mark.parametrize(("form", "scheme"), EXCHANGES)
def test_the_number_of_exchanges_and_that_none_waits_for_a_gpu(workers, form, scheme):
    def count(rank, device):
        model = normed() if scheme == "batchnorm" else mlp()
        model.register_buffer("constant", torch.ones(2))
        (model, options), window = wrap(form, model.to(device), device), split(samples(4, device=device), 2)
        with (
            mock.patch.object(Group, "exchange", autospec=True, side_effect=Group.exchange) as exchange,
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as collective,
        ):
            SCHEMES[scheme](model, window, **options)
        sent = [call.args for call in collective.mock_calls]
        assert all(own.is_cpu and dist.get_backend(group) == "gloo" for _, own, group in sent)
        if scheme == "plain":  # only the last message has a tensor to wait for, or takes a second collective
            assert not tensors_in([call.args[1] for call in exchange.mock_calls[:-1]])
            assert collective.call_count == exchange.call_count + 1
        return exchange.call_count

    assert workers.run(count) == [EXCHANGES[form, scheme]] * 2


def one_micro_batch(scheme, ddp, device):
    window = [samples(4, device=device)]
    if scheme == "coupled":
        return accumulate_coupled(ddp, lambda model, batch: (model(batch[0]), batch[1]), F.cross_entropy, window)
    return accumulate(ddp, cross_entropy, window, labels, exact_batchnorm=scheme == "batchnorm")


def test_with_one_micro_batch_a_rank_exact_batchnorm_refuses_a_cache_and_leaves_it_filled(workers):
    def step(rank, device):
        model, unfilled = mlp(nn.BatchNorm1d(6)).to(device), [True]
        model.register_buffer("table", torch.zeros((), device=device))
        model.register_forward_hook(lambda m, _, y: y * (m.table.fill_(unfilled.pop()) if unfilled else m.table))
        with pytest.raises(NotExactError, match="only some change the buffer `module.table`"):
            one_micro_batch("batchnorm", DistributedDataParallel(model), device)
        return model.table.item()

    assert workers.run(step) == [1, 1]


@pytest.mark.parametrize("scheme", ["plain", "batchnorm", "coupled"])
@pytest.mark.parametrize("values", [(1, 1), (1, 2), (0, 1)], ids=str)  # at 0, a rank's buffer stands still
def test_with_one_micro_batch_a_rank_a_buffer_is_judged_across_the_ranks(workers, values, scheme):
    moves = values[0] != values[1]

    def step(rank, device):
        model = mlp().to(device)
        model.register_buffer("seen", torch.zeros(1, device=device))
        model.register_forward_pre_hook(lambda layer, _: setattr(layer, "seen", layer.seen * 0 + values[rank]))
        with pytest.raises(NotExactError, match="the buffer `module.seen`") if moves else nullcontext():
            one_micro_batch(scheme, DistributedDataParallel(model), device)
        return untouched(model), model.seen.item()

    assert workers.run(step) == [(moves, 1 - moves)] * 2


@pytest.mark.parametrize(("form", "scheme"), PAIRS)
def test_the_checker_finds_nothing(workers, form, scheme):
    def train(rank, device):
        torch.manual_seed(0)
        model, options = wrap(form, (normed() if scheme == "batchnorm" else mlp()).to(device), device)
        with watch() as report:
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for unlabelled in (None, 0, None, 1):
                SCHEMES[scheme](model, unequal_work(rank, device, unlabelled=unlabelled)[1], **options)
                optimizer.step()
                optimizer.zero_grad()
        return [str(finding) for finding in report.findings]

    assert workers.run(train, timeout=120) == [[], []]
