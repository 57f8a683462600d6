"""The big batch decides: a window that gives its gradient is never refused, and one that is known not to always is."""

import copy
import functools
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accumlab
from accumlab import NotExactError, accumulate, accumulate_coupled
from tests.oracle import big_batch, cross_entropy, error, flat_grad, labels, mlp, samples, split

NAMES = torch.randn(4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def info_nce(left, right):
    return F.cross_entropy(F.normalize(left) @ F.normalize(right).T / 0.1, torch.arange(len(left)))


def dice(p, x):
    return 1 - 2 * (p * x).sum() / (p.sum() + x.sum() + 1)


def balance(z):
    shares = F.one_hot(z.argmax(1), 3).double().mean(0)
    return (shares * z.softmax(1).mean(0)).sum()


def both_ways(left, right):
    table, diagonal = left @ right.T, torch.arange(len(left))
    return F.cross_entropy(table, diagonal) + F.cross_entropy(table.T, diagonal)


def each(m, x, y):
    return F.cross_entropy(m(x), y, reduction="none")


def ranking(scores, targets):
    return (F.softplus(scores - scores[:, None]) * (targets[:, None] > targets)).mean()


def dice_by_class(p, x):
    return (1 - 2 * (p * x).sum(0) / (p.sum(0) + x.sum(0))).mean()


def standardised(x, dim=0):
    return (x - x.mean(dim, keepdim=True)) / x.std(dim, keepdim=True)


def by_batch_norm(rows):
    return F.batch_norm(rows[None], None, None, training=True)[0]


def stable_softmax(z):
    powers = (z - z.max()).exp()
    return powers / powers.sum(1, keepdim=True)


# Each takes the model, the inputs and the labels.
WRONG = {
    "InfoNCE": (lambda m, x, y: info_nce(m(x), m(x.flip(1))), "compares every sample"),
    "one table read both ways": (lambda m, x, y: both_ways(m(x), m(x.flip(1))), "compares every sample"),
    "ranked pairs": (lambda m, x, y: ranking(m(x)[:, 0], x[:, 0]), "compares every sample"),
    "the hardest half": (lambda m, x, y: each(m, x, y).topk(len(x) // 2).values.mean(), "along the batch"),
    "a softmax over the samples": (lambda m, x, y: (m(x)[:, 0].log_softmax(-1) * x[:, 0]).mean(), "along the batch"),
    "a softmax along the wrong dimension": (lambda m, x, y: F.nll_loss(m(x).log_softmax(0), y), "along the batch"),
    "a risk set": (lambda m, x, y: m(x)[:, 0].logcumsumexp(0).mean(), "along the batch"),
    "the next row as negative": (lambda m, x, y: (m(x) * m(-x).roll(1, 0)).mean(), "along the batch"),
    "Dice for each class": (lambda m, x, y: dice_by_class(m(x).sigmoid(), x[:, :3].abs()), "along the batch"),
    "centred outputs": (lambda m, x, y: F.mse_loss(m(x) - m(x).mean(), x[:, :3]), "along the batch"),
    "against the mean": (lambda m, x, y: F.softplus(m(x) - m(-x).mean()).mean(), "along the batch"),
    "a count for each task": (lambda m, x, y: (m(x).square().sum(0) / x[:, :3].abs().sum(0)).mean(), "along the batch"),
    "normalised advantages": (lambda m, x, y: (each(m, x, y) * standardised(x[:, 0])).mean(), "a variance"),
    "normalised inputs": (lambda m, x, y: F.cross_entropy(m(standardised(x)), y), "a variance"),
    "hard negatives": (lambda m, x, y: info_nce(m(x), m(torch.cat([x.flip(1), -x, 2 * x]))), "compares every sample"),
    "distances": (lambda m, x, y: torch.cdist(m(x), m(-x)).mean(), "compares every sample"),
    "Dice": (lambda m, x, y: dice(m(x).sigmoid(), x[:, :3].abs()), "a ratio, a root"),
    "a root": (lambda m, x, y: F.mse_loss(m(x), x[:, :3]).sqrt(), "a ratio, a root"),
    "a variance": (lambda m, x, y: F.cross_entropy(m(x), y) + (1 - m(x).std(0)).relu().mean(), "a variance"),
    "balancing": (lambda m, x, y: F.cross_entropy(m(x), y) + balance(m(x) + 9 * x[:, :3]), "mixture of experts"),
    "a summed cross-entropy": (lambda m, x, y: F.cross_entropy(m(x), y, reduction="sum"), "is a sum"),
    "a summed squared error": (lambda m, x, y: F.mse_loss(m(x), x[:, :3], reduction="sum"), "is a sum"),
    "half a sum": (lambda m, x, y: 0.5 * (m(x) - x[:, :3]).square().sum(), "is a sum"),
    "a masked sum": (lambda m, x, y: (m(x).square() * (x[:, :3] > 0)).sum(), "is a sum"),
    "one summed term": (lambda m, x, y: F.cross_entropy(m(x), y) + m(x).square().sum(), "a term of the loss is a sum"),
}
RIGHT = {
    "a call for each sample": lambda m, x, y: sum(dice(m(row).sigmoid(), row[:3].abs()) for row in x) / len(x),
    "the hardest of each sample": lambda m, x, y: m(x).topk(2, dim=1).values.mean(),
    "time first": lambda m, x, y: m(torch.stack([x, -x, 2 * x, x / 2])).logsumexp(0).square().mean(),
    "an ensemble": lambda m, x, y: torch.stack([m(x), m(-x)]).softmax(2).mean(0).log().mean(),
    "a maximum that cancels": lambda m, x, y: F.nll_loss(stable_softmax(m(x)).log(), y),
    "fixed divisors for the features": lambda m, x, y: (m(x).square().mean(0) / NAMES[0, :3]).mean(),
    "each sample normalised": lambda m, x, y: F.cross_entropy(m(standardised(x, 1)), y),
    "each sample normalised in turn": lambda m, x, y: F.cross_entropy(m(torch.stack([*map(standardised, x)])), y),
    "weights standardised by batch_norm": lambda m, x, y: F.linear(x, by_batch_norm(m[0].weight)).square().mean(),
    "an ensemble's spread": lambda m, x, y: torch.stack([m(x), m(-x), m(2 * x)]).std(0).mean(),
    "a variance that is only logged": lambda m, x, y: (x.std(0), F.cross_entropy(m(x), y))[1],
    "as many classes as samples": lambda m, x, y: F.cross_entropy(m(x) @ m(NAMES).T, y),
    "Dice for each sample": lambda m, x, y: sum(map(dice, m(x).sigmoid(), x[:, :3].abs())) / len(x),
    "fixed weights for the features": lambda m, x, y: (m(x).square().mean(0) * NAMES[0, :3]).sum(),
    "a sum over the samples' number": lambda m, x, y: F.cross_entropy(m(x), y, reduction="sum") / len(x),
    "a sum times a reciprocal": lambda m, x, y: m(x).square().sum() * (1 / len(x)),
    "weights that add up to 1": lambda m, x, y: (m(x).square().sum(1) * torch.full_like(x[:, 0], 1 / len(x))).sum(),
    "a summed penalty": lambda m, x, y: F.cross_entropy(m(x), y) + (m[2].weight @ m[2].weight.T).square().sum(),
    "the weights' variance": lambda m, x, y: F.cross_entropy(m(x), y) + m[0].weight.std(),
    "a cosine for each pair": lambda m, x, y: F.cosine_similarity(m(x), m(-x)).mean(),
    "a triplet loss": lambda m, x, y: F.triplet_margin_loss(m(x), m(-x), m(x.flip(1))),
    "preferences": lambda m, x, y: -F.logsigmoid(m(x)[:, 0] - m(-x)[:, 0]).mean(),
}


def assert_refused(model, loss_fn, words, batch=None, **options):
    """With a gradient from earlier, which must still be there afterwards."""
    batch = batch or samples(12)
    reference, _ = big_batch(model, loss_fn, batch)
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    before = flat_grad(model)
    with pytest.raises(NotExactError, match=f"{words}.*strict=False"):
        accumulate(model, loss_fn, split(batch, 4), labels, **options)
    assert torch.equal(flat_grad(model), before)
    model.zero_grad()
    with pytest.warns(UserWarning, match=words):
        accumulate(model, loss_fn, split(batch, 4), labels, strict=False, **options)
    return error(model, reference)


def assert_exact(model, loss_fn=cross_entropy, batch=None, size=4):
    batch = batch or samples(12)
    reference, _ = big_batch(model, loss_fn, batch)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*measure whether")
        accumulate(model, loss_fn, split(batch, size), labels)
    assert error(model, reference) < 1e-12


@pytest.mark.parametrize("name", WRONG)
def test_a_loss_that_does_not_split_is_refused(name):
    loss, words = WRONG[name]
    assert assert_refused(mlp(), lambda model, batch: loss(model, *batch), words) > 1e-4


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("name", RIGHT)
def test_its_right_look_alikes_are_not(name, size):
    assert_exact(mlp(), lambda model, batch: RIGHT[name](model, *batch), size=size)


DOUBTFUL = {
    "a threshold from the batch": (lambda m, x, y: (m(x) - x.max()).square().mean(), labels, "calls `max`"),
    "a mean times the batch's size": (lambda m, x, y: m(x).square().mean() * len(x), labels, "or a sum"),
    "a sum of quotients": (lambda m, x, y: (m(x)[:, 0] / m(x)[:, 1]).sum(), labels, "or a sum"),
    "the worst sample": (lambda m, x, y: each(m, x, y).max(), labels, "measure whether"),
    "a count for one term of two": (
        lambda m, x, y: m(x)[x[:, :3] > 0].mean() + m(x).square().mean(),
        lambda batch: (batch[0][:, :3] > 0).sum(),
        "can't tell whether count is what a term of the loss divides by",
    ),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_wrong_gradient_that_cannot_be_proved_wrong_is_not_passed_in_silence(name):
    loss, count, words = DOUBTFUL[name]
    model, batch = mlp(), samples(12)
    reference, _ = big_batch(model, lambda model, batch: loss(model, *batch), batch)
    with pytest.warns(UserWarning) as said:
        accumulate(model, lambda model, batch: loss(model, *batch), split(batch, 4), count)
    assert error(model, reference) > 1e-4 and any(words in str(warning.message) for warning in said)


def test_batch_norm_on_one_row_is_instance_norm_unless_that_row_is_a_whole_micro_batch():
    assert_exact(mlp(), lambda model, batch: model(by_batch_norm(batch[0])).square().mean())
    with pytest.raises(NotExactError, match="F.batch_norm"):
        accumulate(mlp(), lambda model, x: model(by_batch_norm(x)).mean(), samples(3)[0].split(1), len)


@pytest.mark.parametrize("name", ["a sum over the samples' number", "a sum times a reciprocal", "preferences"])
def test_a_losss_constants_can_be_read_while_memory_is_tracked(name):
    with accumlab.track_memory():
        assert_exact(mlp(), lambda model, batch: 2 * RIGHT[name](model, *batch))


def test_a_mean_times_a_size_that_varies_is_surely_a_sum():
    def times_the_size(model, batch):
        return cross_entropy(model, batch) * len(batch[0])

    assert assert_refused(mlp(), times_the_size, "is a sum", samples(10)) > 0.1


def test_a_detectors_background_in_a_micro_batch_without_positives():
    def detect(model, batch, least=0):
        return model(batch[0]).square().sum() / (batch[1].sum(dtype=torch.float64) + least)

    model, batch = mlp(), (samples(12)[0], torch.tensor([0, 0, 0, 0, 1, 0, 1, 1, 0, 0, 1, 0]))
    reference, _ = big_batch(model, detect, batch)
    with pytest.warns(UserWarning, match="count of 0 was skipped.*add 1e-6"):
        accumulate(model, detect, split(batch, 4), lambda batch: batch[1].sum())
    assert error(model, reference) > 0.01
    model.zero_grad()
    accumulate(model, lambda *given: detect(*given, 1e-6), split(batch, 4), lambda batch: int(batch[1].sum()) + 1e-6)
    assert error(model, reference) < 1e-5


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return x[:, :3] + self.layers(x)


def with_advantages(model, batch):
    return (each(model, *batch) * standardised(batch[0][:, 0])).mean()


@pytest.mark.parametrize("keeps", [False, True])
def test_a_statistic_of_the_batch_is_refused_beside_exact_batchnorm(keeps):
    model = mlp(nn.BatchNorm1d(6))
    options = {"exact_batchnorm": True, "keep_outputs": [model[0]] * keeps}
    assert assert_refused(model, with_advantages, "a variance", **options) > 1e-4


@pytest.mark.filterwarnings("ignore:.*measure whether")
def test_a_window_in_which_a_statistic_cannot_show_does_not_excuse_the_next():
    def centred(model, batch):
        return (each(model, *batch) / (1 + batch[0][:, 0].std(correction=0))).mean()

    model = mlp()
    accumulate(model, centred, split(samples(4), 4), labels)
    accumulate(model, centred, split(samples(5), 4), labels)
    with pytest.raises(NotExactError, match="a variance"):
        accumulate(model, centred, split(samples(8), 4), labels)


@pytest.mark.parametrize("size", [1, 4])
def test_a_loss_that_has_passed_is_not_watched_again(size):
    def loss_fn(model, batch):
        watched.append(torch.overrides.has_torch_function(batch))
        return cross_entropy(model, batch)

    model, watched = mlp(), []
    for _ in range(3):
        accumulate(model, loss_fn, split(samples(8), size), labels)
    assert sum(watched) == 1


def test_one_partial_that_passes_does_not_excuse_another():
    model, window = mlp(), split(samples(8), 4)
    accumulate(model, functools.partial(cross_entropy), window, labels)
    with pytest.raises(NotExactError, match="a variance"):
        accumulate(model, functools.partial(with_advantages), window, labels)


@pytest.mark.filterwarnings("ignore:.*measure whether")
@pytest.mark.parametrize("in_place", [False, True])
def test_a_statistic_of_the_batch_is_refused_beside_a_compiled_model_which_is_compiled_once(in_place):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # which hides the model's nodes, as is usual

    torch.compiler.reset()
    graphs, window, model = [], split(samples(8), 4), Residual()
    model = model.compile(backend=backend) or model if in_place else torch.compile(model, backend=backend)
    for loss_fn in (with_advantages, lambda model, batch: standardised(model(batch[0])).exp().mean()):
        with pytest.raises(NotExactError, match="a variance"):
            accumulate(model, loss_fn, window, labels)
    accumulate(model, cross_entropy, window, labels)
    accumulate_coupled(model, lambda model, batch: model(batch[0]), torch.var, window)
    assert len(graphs) == 1


def test_a_compiled_function_beside_a_readable_loss_is_said_not_to_be_checked():
    forward = torch.compile(lambda model, x: model(standardised(x)), backend="aot_eager")
    with pytest.warns(UserWarning, match="can't see whether it mixes its samples"):
        accumulate(mlp(), lambda m, b: F.cross_entropy(forward(m, b[0]), b[1]), split(samples(8), 4), labels)


def test_a_function_that_is_compiled_whole_can_run_while_it_is_watched():
    encode = torch.compile(lambda model, batch: model(batch[0]), backend="aot_eager", fullgraph=True)
    model, batch = mlp(), samples(12)
    reference, _ = big_batch(model, lambda model, batch: model(batch[0]).var(), batch)
    accumulate_coupled(model, encode, torch.var, split(batch, 4))
    assert error(model, reference) < 1e-12


def test_an_encoder_that_normalises_its_micro_batch_is_refused():
    with pytest.raises(NotExactError, match="a variance over the batch with `std`"):
        accumulate_coupled(mlp(), lambda model, batch: standardised(model(batch[0])), torch.var, split(samples(12), 4))


def test_an_encoder_that_normalises_its_targets_is_refused():
    def encode(model, batch):
        return model(batch[0])[:, 0], standardised(batch[0][:, 0])

    with pytest.raises(NotExactError, match="a variance over the batch with `std`"):
        accumulate_coupled(mlp(), encode, ranking, split(samples(12), 4))


class Changing(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.is_filled = change, False
        self.gain = nn.Parameter(torch.ones(6))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("table", torch.zeros(6))

    def forward(self, x):
        self.change(self)
        return x * self.gain * 0.9**self.calls + self.table


def fill_once(layer):
    if not layer.is_filled:
        layer.table.copy_(torch.arange(6.0))
        layer.is_filled = True


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda layer: layer.calls.add_(1), "the buffer `1.calls`"),
        (lambda layer: layer.gain.data.mul_(0.9), "the parameter `1.gain`"),
    ],
)
def test_a_forward_pass_that_changes_the_model_is_refused(change, words):
    assert assert_refused(mlp(Changing(change)), cross_entropy, words) > 1e-4


@pytest.mark.parametrize("change", [fill_once, lambda layer: layer.gain.data.clamp_(max=2)])
def test_a_cache_that_is_filled_once_and_a_change_that_changes_nothing_are_not(change):
    assert_exact(mlp(Changing(change)))


def repeating(scheme, model, window, **options):
    if scheme == "coupled":
        return accumulate_coupled(model, lambda m, batch: (m(batch[0]), batch[1]), F.cross_entropy, window, **options)
    return accumulate(model, cross_entropy, window, labels, exact_batchnorm=True, **options)


@pytest.mark.parametrize("scheme", ["coupled", "batchnorm"])
@pytest.mark.parametrize("change", [fill_once, lambda layer: layer.calls.add_(1)], ids=["cache", "counter"])
def test_a_scheme_that_repeats_passes_leaves_a_cache_filled_and_moves_a_counter_once(scheme, change):
    model, batch = mlp(nn.BatchNorm1d(6).train(scheme == "batchnorm"), Changing(change)), samples(12)
    reference, _ = big_batch(model, cross_entropy, batch)
    if change is fill_once:
        with pytest.raises(NotExactError, match="only some change the buffer `2.table`: run one forward pass first"):
            repeating(scheme, model, split(batch, 4))
    repeating(scheme, model, split(batch, 4))
    assert error(model, reference) < 1e-10
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("scheme", ["coupled", "batchnorm"])
@pytest.mark.parametrize("row", [0, 11])
def test_a_running_maximum_is_accepted_without_strict_and_is_kept(scheme, row):
    def observe(model, inputs):
        model.largest = torch.maximum(model.largest, inputs[0].max())

    model, batch = mlp(nn.BatchNorm1d(6).train(scheme == "batchnorm")), samples(12)
    model.register_buffer("largest", torch.tensor(50.0).double())
    model.register_forward_pre_hook(observe)
    batch[0][row, 0] = 99
    with pytest.warns(UserWarning, match="the buffer `largest`"):
        repeating(scheme, model, split(batch, 4), strict=False)
    assert model.largest == 99


def test_a_cache_that_is_an_expanded_tensor_stays_filled():
    def expand_once(layer):
        if not layer.is_filled:
            layer.table, layer.is_filled = torch.ones(1).double().expand(6), True

    model = mlp(Changing(expand_once))
    with pytest.raises(NotExactError, match="the buffer `1.table`"):
        repeating("coupled", model, split(samples(8), 4))
    assert model[1].table.all()


def test_a_queue_that_joint_loss_has_added_to_is_put_back_if_the_window_fails():
    def joint_loss(outputs):
        model[1].table.add_(1)
        raise torch.OutOfMemoryError

    model = mlp(Changing(lambda layer: None))
    with pytest.raises(torch.OutOfMemoryError):
        accumulate_coupled(model, lambda model, batch: model(batch[0]), joint_loss, split(samples(8), 4))
    assert not model[1].table.any()


def test_samples_without_a_batch_dimension_are_not_warned_of():
    model, batch = mlp(), samples(4)
    reference, _ = big_batch(model, cross_entropy, batch)
    with warnings.catch_warnings(action="error"):
        accumulate(model, lambda m, b: F.cross_entropy(m(b[0]), b[1]), zip(*batch, strict=True), lambda _: 1)
    assert error(model, reference) < 1e-12


def test_a_refusal_puts_back_every_buffer_that_keeps_changing():
    model = mlp(Changing(lambda layer: (layer.calls.add_(1), layer.table.add_(1))))
    with pytest.raises(NotExactError, match="the buffer"):
        accumulate(model, cross_entropy, split(samples(8), 4), labels)
    assert model[1].calls == 0 and not model[1].table.any()


def test_a_window_of_one_micro_batch_that_fails_puts_the_running_statistics_back():
    model = mlp(nn.BatchNorm1d(6))
    with pytest.raises(ZeroDivisionError):
        accumulate(model, lambda model, batch: cross_entropy(model, batch) + 1 / 0, [samples(8)], labels)
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()


def test_a_batchnorm_layer_that_is_never_run_is_no_obstacle():
    model = nn.ModuleList([mlp(), nn.BatchNorm1d(3)])
    assert_exact(model, lambda model, batch: cross_entropy(model[0], batch))


def test_embeddings():
    batch = torch.arange(12) % 5, torch.arange(12) % 3
    by_frequency = nn.Embedding(5, 3, scale_grad_by_freq=True).double()
    assert assert_refused(by_frequency, cross_entropy, "scale_grad_by_freq", batch) > 0.1
    assert_exact(nn.Embedding(5, 3, max_norm=0.5).double(), batch=batch)


def test_a_hook_is_refused_only_if_it_is_not_linear():
    model, batch, seen = mlp(), samples(12), []
    reference, _ = big_batch(model, cross_entropy, batch)
    reference[0].weight.grad *= NAMES[0]
    model[0].weight.register_hook(lambda gradient: gradient * NAMES[0])
    model[0].bias.register_hook(seen.append)
    accumulate(model, cross_entropy, split(batch, 4), labels)
    assert error(model, reference) < 1e-12 and len(seen) == 3
    model[2].bias.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    with pytest.raises(NotExactError, match="a hook on `2.bias`"):
        accumulate(model, cross_entropy, split(batch, 4), labels)


def test_a_compiled_loss_is_said_once_not_to_be_checked():
    model, loss_fn = mlp(), torch.compile(cross_entropy, backend="aot_eager")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(3):
            accumulate(model, loss_fn, split(samples(8), 4), labels)
    assert sum("its count was not checked" in str(warning.message) for warning in said) == 1


def test_a_loss_in_memory_that_the_next_pass_overwrites():
    """That is how a CUDA graph returns it."""
    model, batch, memory = mlp(), samples(12), torch.zeros((), dtype=torch.float64)

    def loss_fn(model, batch):
        loss = cross_entropy(model, batch)
        loss.data = memory.copy_(loss.detach())
        return loss

    assert accumulate(model, loss_fn, split(batch, 4), labels).item() == pytest.approx(
        cross_entropy(model, batch).item()
    )


def test_nothing_of_torch_is_replaced_while_a_window_runs():
    before, during = dict(vars(torch)), []
    accumulate(mlp(), lambda *call: during.append(dict(vars(torch))) or cross_entropy(*call), [samples(4)] * 3, labels)
    assert all(names[name] is value for names in during for name, value in before.items())


def test_two_views_in_one_tensor_are_refused_and_in_two_are_exact():
    model, x = mlp(), samples(12)[0]
    info_nce(model(x), model(x.flip(1))).backward()
    reference = copy.deepcopy(model)
    for theirs, ours in zip(reference.parameters(), model.parameters(), strict=True):
        theirs.grad, ours.grad = ours.grad, None

    def views(model, batch):
        return model(torch.cat([batch, batch.flip(1)]))

    with pytest.raises(NotExactError, match="each view as a tensor of its own"):
        accumulate_coupled(model, views, lambda both: info_nce(*both.chunk(2)), x.split(4))
    accumulate_coupled(model, lambda *call: views(*call).chunk(2), info_nce, x.split(4))
    assert error(model, reference) < 1e-12


@pytest.mark.parametrize("seed", range(8))
def test_exact_batchnorm_with_a_coin_that_it_cannot_replay(seed):
    model, (x, y), coin = mlp(nn.BatchNorm1d(6)), samples(8), torch.Generator().manual_seed(seed)

    def loss_fn(model, batch):
        return cross_entropy(model, (-batch[0] if torch.rand((), generator=coin) < 0.5 else batch[0], batch[1]))

    signs = (torch.tensor(pair).repeat_interleave(4)[:, None] for pair in itertools.product([1, -1], repeat=2))
    possible = [big_batch(model, cross_entropy, (x * sign, y))[0] for sign in signs]
    try:
        accumulate(model, loss_fn, split((x, y), 4), labels, exact_batchnorm=True)
    except NotExactError as refusal:
        assert "got another result" in str(refusal)
    else:
        assert min(error(model, reference) for reference in possible) < 1e-10


SMALL = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("kind", "task", "options"),
    [
        ("bert", "MaskedLM", {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
        ("qwen2", "CausalLM", {"num_key_value_heads": 2}),
        ("mixtral", "CausalLM", {"num_key_value_heads": 2}),
        ("mixtral", "CausalLM", {"num_key_value_heads": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0}),
    ],
)
def test_the_losses_of_transformers(kind, task, options):
    transformers = pytest.importorskip("transformers", reason="python3 start.py install peers")
    config = transformers.AutoConfig.for_model(kind, **SMALL, **options)
    model, tokens = getattr(transformers, f"AutoModelFor{task}").from_config(config), torch.randint(1, 20, (12, 6))

    def loss_fn(model, batch):
        return model(input_ids=batch[0], attention_mask=torch.ones_like(batch[0]), labels=batch[1]).loss

    if options.get("output_router_logits"):
        assert assert_refused(model, loss_fn, "mixture of experts", (tokens, tokens)) > 1e-4
    else:
        reference, _ = big_batch(model, loss_fn, (tokens, tokens))
        with warnings.catch_warnings(action="error"):
            accumulate(model, loss_fn, split((tokens, tokens), 4), labels)
        assert error(model, reference) < 1e-5


def test_a_loss_that_may_compare_samples_is_never_passed_in_silence():
    def loss_fn(model, batch):
        return info_nce(model(batch[0]), model(batch[0].flip(1)))

    with pytest.warns(UserWarning, match="can't tell whether this loss compares"):
        accumulate(mlp(), loss_fn, split(samples(8), 4), lambda batch: 1)


def test_infonce_on_the_last_state_of_a_recurrent_layer():
    def loss_fn(model, batch):
        return info_nce(*(model(x[None])[1][-1] for x in (batch[0], batch[0].flip(1))))

    assert assert_refused(nn.GRU(5, 3).double(), loss_fn, "compares every sample") > 0.1


def test_a_half_precision_model_that_verify_widens_is_not_taken_for_a_changed_one():
    def train(size):
        model, (x, y) = mlp().bfloat16(), samples(8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        accumulate(model, cross_entropy, split((x.bfloat16(), y), size), labels)
        optimizer.step()

    accumlab.verify(lambda: train(8), lambda: train(4)).assert_same()
