"""Random numbers are made the same in both runs where they can be, and named where they can't."""

import itertools
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import accumlab
from tests.verify.loops import BATCH, class_loss, is_undecided, mlp, only, points, sentences, shuffled, verify

WEIGHTS = torch.tensor([1.0, 5.0, 25.0])  # a mean of class-weighted means is wrong, and not by a factor


def assert_tells_right_from_wrong(loss, **options):
    """`loss(model, x, y, weight)` is right without a weight."""
    verify(loss=partial(loss, weight=None), **options).assert_same()
    only(verify(loss=partial(loss, weight=WEIGHTS), **options), "gradient")


def plain(model, x, y, weight):
    return F.cross_entropy(model(x), y, weight)


NOISES = {
    "randn_like": lambda x: torch.randn_like(x),
    "rand": lambda x: torch.rand(len(x), 1),
    "randint": lambda x: torch.randint(0, 3, (len(x), 1)),
    "normal_": lambda x: torch.empty_like(x).normal_(0, 2),
    "bernoulli": lambda x: torch.bernoulli(torch.full_like(x, 0.5)),
    "distribution": lambda x: torch.distributions.Normal(torch.zeros_like(x), 1).rsample(),
    "categorical": lambda x: torch.distributions.Categorical(logits=torch.ones(len(x), 5)).sample()[:, None] + 1,
    "gumbel": lambda x: F.gumbel_softmax(torch.zeros_like(x)),
    "numpy": lambda x: torch.tensor(np.random.randn(*x.shape) * np.random.uniform(size=(len(x), 1))).float(),
    "python": lambda x: torch.tensor([[random.gauss(0, 1) + random.random()] for _ in x]),
}


# Integers may pick samples, so all calls from one line share a stream, and two views of them can't be lined up.
@pytest.mark.parametrize(
    ("name", "where"),
    [case for case in itertools.product(NOISES, ["two views", "output"]) if case != ("randint", "two views")],
)
def test_noise_for_each_sample(name, where):
    def loss(model, x, y, weight):
        if where == "two views":
            return F.cross_entropy(model(x + NOISES[name](x)) + model(x - NOISES[name](x)), y, weight)
        logits = model(x)
        return F.cross_entropy(logits + NOISES[name](logits.detach()), y, weight)

    assert_tells_right_from_wrong(loss)


@pytest.mark.parametrize(
    ("draw", "mean", "spread"),
    [
        (lambda: torch.randn(4000), 0, 1),
        (lambda: torch.randint(2, 5, (4000,)), 3, (2 / 3) ** 0.5),
        (lambda: torch.empty(4000).uniform_(2, 4), 3, 3**-0.5),
        (lambda: torch.normal(torch.full((4000,), 5.0), 2.0), 5, 2),
        (lambda: torch.empty(4000).bernoulli_(0.2), 0.2, 0.4),
        (lambda: torch.empty(4000).exponential_(2), 0.5, 0.5),
        (lambda: torch.multinomial(torch.tensor([0.0, 4, 1]), 4000, True), 1.2, 0.4),
        (lambda: np.random.normal(3, 2, 4000), 3, 2),
        (lambda: np.random.default_rng().choice(4000, 4000, replace=False), 1999.5, 4000 / 12**0.5),
    ],
)
def test_noise_keeps_its_distribution(draw, mean, spread):
    drawn = []

    def begin_and_draw():
        torch.optim.SGD(mlp().parameters())
        drawn.extend(np.asarray(draw(), dtype=float))

    accumlab.verify(begin_and_draw, lambda: None)
    assert np.mean(drawn) == pytest.approx(mean, abs=0.06 * spread) and np.std(drawn) == pytest.approx(spread, rel=0.06)


OWN = {  # how to make a generator, and how to draw from it twice, which interleaves differently in each split
    "torch": (
        lambda: torch.Generator().manual_seed(3),
        lambda own, size: torch.randn(size, 3, generator=own) * torch.rand(size, 1, generator=own),
    ),
    "default_rng": (
        lambda: np.random.default_rng(4),
        lambda own, size: own.normal(size=(size, 3)) * own.integers(1, 3, (size, 1)),
    ),
    "RandomState": (
        lambda: np.random.RandomState(5),
        lambda own, size: own.randn(size, 3) * own.choice(96, size, replace=False)[:, None] / 96,
    ),
    "unseeded": (lambda: np.random.RandomState(), lambda own, size: own.randn(size, 3)),
    "Random": (
        lambda: random.Random(6),
        lambda own, size: (
            np.outer([own.gauss(0, 1) for _ in range(size)], [0, 1, 2]) * np.c_[own.choices([1, 2], k=size)]
        ),
    ),
}


@pytest.mark.parametrize("name", OWN)
@pytest.mark.cpu_only
def test_generators_of_the_programs_own(name):
    make, draw = OWN[name]

    def noisy(size, weight):
        model, own = mlp(), make()
        optimizer = torch.optim.Adam(model.parameters())
        for window in accumlab.windows(shuffled(size), BATCH // size):
            for x, y in window:
                (
                    F.cross_entropy(model(x) + torch.as_tensor(draw(own, size)).float(), y, weight) / len(window)
                ).backward()
            optimizer.step()
            optimizer.zero_grad()

    verify(noisy, weight=None).assert_same()
    only(verify(noisy, weight=WEIGHTS), "gradient")


def test_such_generators_pass_for_the_real_ones_and_leave_no_mark_in_a_checkpoint():
    older, seen = np.random.RandomState(0), []

    def make():
        made = [np.random.RandomState(1), random.Random(1), np.random.default_rng(1)]
        seen.extend([isinstance(older, np.random.RandomState), pickle.dumps(made), *made])

    accumlab.verify(make, make)
    assert seen[0] and b"accumlab" not in seen[1] and type(older) is np.random.RandomState
    assert (seen[2].rand(), seen[3].random()) == (np.random.RandomState(1).rand(), random.Random(1).random())


@pytest.mark.parametrize("how", ["manual_seed", "generator", "numpy"])
def test_a_seed_for_each_sample(how):
    def noise(row):
        seed = int(row[0].abs() * 1e6)
        if how == "numpy":
            return torch.tensor(np.random.default_rng(seed).normal(size=3)).float()
        generator = torch.Generator().manual_seed(seed) if how == "generator" else torch.manual_seed(seed) and None
        return torch.randn(3, generator=generator)

    assert_tells_right_from_wrong(
        lambda model, x, y, weight: F.cross_entropy(model(x) + torch.stack(list(map(noise, x))), y, weight)
    )


PICKS = {
    "torch": lambda size: torch.randint(96, (size,)),
    "numpy": lambda size: np.random.randint(0, 96, size=size),
    "numpy, distinct": lambda size: np.random.choice(96, size, replace=False),
    "python": lambda size: [random.randrange(96) for _ in range(size)],
    "python, distinct": lambda size: random.sample(range(96), size),
    "python, choices": lambda size: random.choices(range(96), k=size),
}


@pytest.mark.parametrize("name", PICKS)
def test_batches_picked_at_random_one_ahead_and_for_evaluation_too(name):
    def batches(size):
        data = points()
        upcoming = data[PICKS[name](size)]
        while True:
            with torch.no_grad():
                PICKS[name](size)
            batch, upcoming = upcoming, data[PICKS[name](size)]
            yield batch

    assert_tells_right_from_wrong(plain, batches=batches)
    assert "12 samples, against 16" in only(verify(batches=batches, candidate={"window": 3}), "steps").message


class Augmented(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        x, y = points()[index]
        return x[torch.randperm(6)] * np.random.gamma(2) + random.triangular(), y


def test_augmentation_in_worker_processes():
    def batches(size):
        return DataLoader(Subset(Augmented(), range(80)), size, shuffle=True, num_workers=2, persistent_workers=True)

    assert_tells_right_from_wrong(plain, batches=batches)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            x = torch.randn(6)
            yield x, x[:3].argmax()


def test_samples_that_are_made_as_they_are_read():
    assert_tells_right_from_wrong(plain, batches=lambda size: DataLoader(Endless(), size))


def test_noise_in_a_collate_function_of_a_loader_that_is_read_one_ahead():
    def masked(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x * torch.bernoulli(torch.full_like(x, 0.8)), y

    def batches(size):
        return (batch for batch, _ in itertools.pairwise(DataLoader(points(), size, collate_fn=masked)))

    assert_tells_right_from_wrong(plain, batches=batches)


class Jitter(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Unrolled(nn.Module):
    """Each line draws several times in a pass."""

    def __init__(self, run=lambda function, x: function(x)):
        super().__init__()
        self.run, self.layer, self.jitter = run, nn.Linear(24, 24), Jitter()

    def once(self, x):
        return self.layer(self.jitter(self.jitter(x).tanh()) * torch.rand_like(x))

    def forward(self, x):
        return self.run(self.once, self.run(self.once, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_line_that_draws_again_in_one_pass_also_in_a_checkpoint(reentrant):
    recomputed = {"model": lambda: mlp(Unrolled(partial(checkpoint, use_reentrant=reentrant)))}
    assert_tells_right_from_wrong(plain, model=lambda: mlp(Unrolled()), candidate=recomputed)


class Noisy(nn.Module):
    """Dropout, attention dropout, a variational layer, stochastic depth and LayerDrop."""

    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(12, 2, 8, dropout=0.3, batch_first=True)

    def forward(self, x):
        x = x + torch.randn_like(x)
        x = x + x.tanh() * x.new_empty(len(x), 1).bernoulli_(0.5)
        x = x.sin() if torch.rand([]) < 0.5 else x
        return self.attention(F.dropout(x, 0.5).view(-1, 2, 12)).flatten(1)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_noise_in_the_forward_pass_also_when_it_is_recomputed(reentrant):
    def loss(model, x, y, weight):
        if reentrant is None or len(x) == BATCH:
            return plain(model, x, y, weight)
        return F.cross_entropy(checkpoint(model, x.requires_grad_(), use_reentrant=reentrant), y, weight)

    assert_tells_right_from_wrong(loss, model=lambda: mlp(Noisy()))
    assert "switched dropout off" in verify(model=lambda: mlp(Noisy())).changes


def test_a_second_pass_with_other_dropout_masks_is_not_the_same():
    def forgetful(model, x, y):
        return F.cross_entropy(checkpoint(model, x, use_reentrant=False, preserve_rng_state=False), y)

    assert is_undecided(verify(model=lambda: mlp(nn.Dropout()), candidate={"loss": forgetful}), "dropout twice")


def mixup(model, x, y):
    share = np.random.beta(1, 1)
    return share * class_loss(model, x, y) + (1 - share) * class_loss(model, x, y[torch.randperm(len(y))])


def along_the_second_axis(model, x, y):
    return F.cross_entropy(model(x) + torch.randn(3, len(x)).T, y)


def in_another_order(model, x, y):
    order = x[:, 0].argsort()
    return F.cross_entropy(model(x[order]) + torch.randn(len(x), 3), y[order])


def for_copies_of_the_batch(model, x, y):
    return F.cross_entropy(model(x).repeat(3, 1) + torch.randn(3 * len(x), 3), y.repeat(3))


def in_several_rounds(model, x, y):
    return sum(F.cross_entropy(model(x) + torch.randn(len(x), 3), y) for _ in range(3))


@pytest.mark.parametrize(
    "loss", [mixup, along_the_second_axis, in_another_order, for_copies_of_the_batch, in_several_rounds]
)
def test_noise_that_cannot_be_lined_up_is_undecided_and_its_line_is_named(loss):
    assert is_undecided(verify(loss=loss), "random numbers drawn at test_randomness.py:")


@pytest.mark.parametrize(("side", "verdict"), [("right", "same"), ("left", "undecided")])
def test_noise_on_padded_tokens(side, verdict):
    def batches(size):
        return DataLoader(sentences(), size, collate_fn=lambda rows: [pad_sequence(rows, True, 0, side)])

    def loss(model, tokens):
        return (model(tokens).square().sum(2) * (tokens != 0)).sum(1).mean()

    result = verify(model=lambda: nn.Sequential(nn.Embedding(40, 8), Jitter()), batches=batches, loss=loss)
    assert result.verdict == verdict, result


@pytest.mark.cpu_only
def test_noise_from_inside_torch_is_undecided():
    def dirichlet(model, x, y):
        torch.distributions.Gamma(2.0, 1.0).sample()
        return F.cross_entropy(model(x) * torch.distributions.Gamma(2.0, 1.0).sample((len(x), 3)), y)

    assert is_undecided(verify(loss=dirichlet), "torch's global generator")


def test_noise_that_has_no_effect_hides_no_verdict():
    def logs_now_and_then(model, x, y):
        random.shuffle([1, 2, 3])
        return class_loss(model, x, y)

    verify(loss=logs_now_and_then).assert_same()
    only(verify(loss=logs_now_and_then, candidate={"factor": 4}), "gradient")
