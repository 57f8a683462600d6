import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from accumlab import NotExactError, accumulate_coupled, track_memory
from tests.oracle import error, mlp, samples, split, untouched


class Towers(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.left, self.right = mlp(nn.Dropout(dropout)), mlp(nn.Dropout(dropout))
        self.temperature = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def info_nce(self, left, right, labels):
        same = (labels[:, None] == labels).to(left.dtype)
        return F.cross_entropy(left @ right.T / self.temperature, same / same.sum(1, keepdim=True))


def encode(model, batch):
    return model.left(batch[0]), model.right(batch[0].flip(1)), batch[1]


def assert_exact(model, encode, make_loss, window):
    """The oracle keeps every micro-batch's graph, so that dropout draws the same masks."""
    reference = copy.deepcopy(model)
    torch.manual_seed(5)
    expected = make_loss(reference)(*map(torch.cat, zip(*(encode(reference, batch) for batch in window), strict=True)))
    expected.backward()
    next_number = torch.rand(1, device=expected.device)
    torch.manual_seed(5)
    loss = accumulate_coupled(model, encode, make_loss(model), window)
    assert error(model, reference) < 1e-12
    assert abs(loss - expected) < 1e-12 and not loss.requires_grad
    assert torch.rand(1, device=expected.device) == next_number
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-12)


@given(
    st.lists(st.integers(1, 5), min_size=2, max_size=5), st.sampled_from([0.0, 0.3]), st.booleans(), st.integers(0, 999)
)
def test_info_nce_with_dropout_labels_a_frozen_tower_and_a_temperature(sizes, dropout, frozen, seed):
    torch.manual_seed(seed)
    model = Towers(dropout)
    model.right.requires_grad_(not frozen)
    assert_exact(model, encode, lambda model: model.info_nce, split(samples(sum(sizes)), sizes))
    assert model.temperature.grad is not None and untouched(model.right) == frozen


def test_batch_dice(device):
    def dice(probabilities, masks):
        return 1 - 2 * (probabilities * masks).sum() / (probabilities.sum() + masks.sum())

    model = (
        nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Dropout2d(0.2), nn.Conv2d(4, 1, 1), nn.Sigmoid())
        .double()
        .to(device)
    )
    images = torch.randn(7, 1, 6, 6, dtype=torch.float64, device=device)
    assert_exact(model, lambda m, b: (m(b[0]), b[1]), lambda _: dice, split((images, (images > 1).double()), 3))


def test_batchnorm_and_dropout_inside_the_joint_loss_see_the_whole_window():
    model = nn.ModuleList([mlp(), nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.2)).double()])
    assert_exact(model, lambda m, b: (m[0](b[0]),), lambda m: lambda z: m[1](z).exp().mean(), split(samples(8), 3))


def test_scaler_and_autocast():
    model, (x, y) = Towers(), samples(16)
    reference = copy.deepcopy(model)
    reference.info_nce(*encode(reference, (x, y))).backward()
    optimizer, scaler = torch.optim.SGD(model.float().parameters(), 0.1), torch.amp.GradScaler("cpu", 256.0)
    with torch.autocast("cpu", torch.float16):
        accumulate_coupled(model, encode, model.info_nce, split((x.float(), y), 4), scaler=scaler)
    scaler.unscale_(optimizer)
    assert error(model, reference) < 5e-3


def test_holds_one_micro_batch_of_activations():
    model, x = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(6))), torch.randn(64, 100, 16)
    peaks = []
    for size in (64, 4):
        model.zero_grad()
        with track_memory() as trace:
            accumulate_coupled(model, lambda m, b: m(b)[:, 0], lambda z: (z @ z.T).mean(), x.split(size))
        peaks.append(trace.peak_bytes)
    assert peaks[1] < peaks[0] / 10


GENERATOR = torch.Generator()


@pytest.mark.parametrize(
    ("middle", "encoder", "kind", "reason"),
    [
        ([nn.BatchNorm1d(6)], lambda m, b: m(b[0]), NotExactError, "BatchNorm"),
        ([], lambda m, b: F.batch_norm(m(b[0]), None, None, training=True), NotExactError, "BatchNorm"),
        ([], lambda m, b: m(b[0]) * torch.rand(1, generator=GENERATOR), NotExactError, "torch.Generator"),
        ([], lambda m, b: m(b[0]).sum(), ValueError, "one row a sample"),
        ([], lambda m, b: m(b[0]) @ m(b[0]).T, ValueError, "pad or pool"),
    ],
)
@pytest.mark.parametrize("earlier", [False, True])
def test_a_refusal_leaves_grad_as_it_was(middle, encoder, kind, reason, earlier):
    model, temperature = mlp(*middle), torch.ones((), requires_grad=True)
    for parameter in model.parameters() if earlier else ():
        parameter.grad = torch.ones_like(parameter)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(kind, match=reason):
        accumulate_coupled(model, encoder, lambda z: z.mean() / temperature, split(samples(7), 4))
    assert all((p.grad == 1).all() for p in model.parameters()) if earlier else untouched(model)
    assert temperature.grad is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_empty_window_and_a_vector_loss_raise():
    with pytest.raises(ValueError, match="empty"):
        accumulate_coupled(mlp(), lambda m, b: m(b[0]), torch.mean, [])
    with pytest.raises(ValueError, match="joint_loss must return"):
        accumulate_coupled(mlp(), lambda m, b: m(b[0]), torch.exp, split(samples(4), 2))
