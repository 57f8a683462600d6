import copy
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from accumlab import NotExactError, accumulate, track_memory
from tests.oracle import big_batch, cross_entropy, error, labels, mlp, samples, split, untouched


class Wrap(nn.Module):
    """`function(inner, x)` as a layer."""

    def __init__(self, function, *inner):
        super().__init__()
        self.function, self.inner = function, nn.Sequential(*inner)

    def forward(self, x):
        return self.function(self.inner, x)


def assert_exact(model, batch, sizes, loss_fn=cross_entropy, **options):
    reference, expected = big_batch(model, loss_fn, batch)
    loss = accumulate(model, loss_fn, split(batch, sizes), labels, exact_batchnorm=True, **options)
    assert error(model, reference) < 1e-10
    assert abs(loss - expected) < 1e-10
    assert [p.grad is None for p in model.parameters()] == [p.grad is None for p in reference.parameters()]
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-10)


options = st.fixed_dictionaries(
    {
        "affine": st.booleans(),
        "momentum": st.sampled_from([0.1, 0.7, None]),
        "track_running_stats": st.booleans(),
        "eps": st.sampled_from([1e-5, 0.1]),
    }
)
blocks = st.lists(
    st.tuples(st.sampled_from(["plain", "residual", "twice", "eval", "frozen"]), options), min_size=1, max_size=3
)


@given(st.integers(0, 3), blocks, st.lists(st.integers(1, 4), min_size=3, max_size=5), st.integers(0, 999))
def test_random_models_and_splits(dims, blocks, sizes, seed):
    torch.manual_seed(seed)
    norm = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][dims]

    def mix():
        return [nn.Conv1d, nn.Conv2d, nn.Conv3d][dims - 1](3, 3, 3, padding=1) if dims else nn.Linear(3, 3)

    layers = []
    for kind, given_options in blocks:
        layer = norm(3, **given_options).train(kind != "eval").requires_grad_(kind != "frozen")
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)
        inner = [mix(), layer, nn.LeakyReLU(0.2, inplace=True)]
        shapes = {"residual": lambda f, x: x + f(x), "twice": lambda f, x: f(f(x))}
        layers.append(Wrap(shapes.get(kind, lambda f, x: f(x)), *inner))
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3 * 2**dims, 3)).double()
    batch = torch.randn(sum(sizes), 3, *[2] * dims, dtype=torch.float64), torch.randint(3, (sum(sizes),))
    for _ in range(2):  # the second window starts from moved running statistics
        model.zero_grad()
        assert_exact(model, batch, sizes)


MODELS = {
    "two layers": lambda: mlp(nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 6), nn.BatchNorm1d(6)),
    "on the input": lambda: nn.Sequential(nn.BatchNorm1d(5), mlp()),
    "on the input, no parameters": lambda: nn.Sequential(nn.BatchNorm1d(5, affine=False), mlp()),
    "none at all": mlp,
    "functional": lambda: mlp(Wrap(lambda _, x: F.batch_norm(x, None, None, training=True))),
    "output unused": lambda: mlp(Wrap(lambda f, x: (f(x), x)[1], nn.Linear(6, 6), nn.BatchNorm1d(6))),
    "a teacher under no_grad": lambda: mlp(Wrap(lambda f, x: x * torch.no_grad()(f)(x), nn.BatchNorm1d(6))),
    "far from zero": lambda: mlp(Wrap(lambda f, x: f(x + 1e4), nn.BatchNorm1d(6))),
    "spectral norm": lambda: mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), nn.BatchNorm1d(6)),
    "a checkpoint elsewhere": lambda: mlp(
        nn.BatchNorm1d(6), Wrap(lambda f, x: checkpoint(f, x, use_reentrant=False), nn.Linear(6, 6))
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_unusual_models(name, device):
    assert_exact(MODELS[name]().double().to(device), samples(9, device=device), [1, 5, 1, 2])


def test_a_micro_batch_without_labels_still_counts_in_the_statistics():
    x, y = samples(9)
    y[:3] = -100
    assert_exact(MODELS["two layers"](), (x, y), [3, 4, 2])


def test_dropout_gets_the_masks_that_plain_accumulation_would_draw(device):
    def drop(_, x):
        return F.dropout(x, 0.4) * (1 + 0 * random.random())

    model = mlp(nn.BatchNorm1d(6), Wrap(drop), nn.Linear(6, 6), nn.BatchNorm1d(6)).to(device)
    batch, sizes = samples(9, device=device), [4, 1, 4]
    torch.manual_seed(1)
    mask = torch.cat([F.dropout(torch.ones(size, 6, dtype=torch.float64, device=device), 0.4) for size in sizes])
    next_number = torch.rand(1, device=device)
    fixed = copy.deepcopy(model)
    fixed[2].function = lambda _, x: x * mask
    reference, _ = big_batch(fixed, cross_entropy, batch)
    torch.manual_seed(1)
    accumulate(model, cross_entropy, split(batch, sizes), labels, exact_batchnorm=True)
    assert error(model, reference) < 1e-10
    assert torch.rand(1, device=device) == next_number


def test_a_resnet_from_transformers():
    transformers = pytest.importorskip("transformers", reason="needs the peers extra")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=3)
    model = transformers.ResNetForImageClassification(config).double().train()
    batch = torch.randn(7, 3, 16, 16, dtype=torch.float64), torch.randint(3, (7,))
    blocks = [model.resnet.embedder, *(block for stage in model.resnet.encoder.stages for block in stage.layers)]
    for kept in ([], blocks):
        model.zero_grad()
        assert_exact(model, batch, [1, 4, 2], lambda m, b: F.cross_entropy(m(b[0]).logits, b[1]), keep_outputs=kept)


@pytest.mark.filterwarnings("ignore::accumlab.BatchNormWarning")
@pytest.mark.parametrize("depth", [1, 4])
def test_memory_stays_near_plain_accumulation(depth):
    layers = [
        m for _ in range(depth) for m in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    window, peaks = split((torch.randn(32, 8, 16, 16), torch.randint(8, (32,))), 4), []
    for exact in (False, True):
        model.zero_grad()
        with track_memory() as trace:
            accumulate(model, cross_entropy, window, labels, exact_batchnorm=exact, strict=exact)
        peaks.append(trace.peak_bytes)
    assert peaks[1] <= 1.5 * peaks[0]


def test_bfloat16_autocast_around_the_call():
    model, (x, y) = MODELS["two layers"](), samples(64)
    reference, _ = big_batch(model, cross_entropy, (x, y))
    with torch.autocast("cpu"):
        accumulate(model.float(), cross_entropy, split((x.float(), y), 4), labels, exact_batchnorm=True)
    assert error(model, reference) < 0.1 and all(p.grad is not None for p in model.parameters())


class Doubled(nn.BatchNorm1d):
    def forward(self, x):
        return 2 * super().forward(x)


def own_generator():
    generator = torch.Generator()
    return mlp(nn.BatchNorm1d(6), Wrap(lambda _, x: x * torch.rand(x.shape, generator=generator)))


OUTSIDE = nn.BatchNorm1d(6).double()
REFUSED = [
    ("checkpointed", lambda: mlp(Wrap(lambda f, x: checkpoint(f, x, use_reentrant=False), nn.BatchNorm1d(6)))),
    ("checkpointed", lambda: mlp(Wrap(lambda f, x: checkpoint(f, x, use_reentrant=True), nn.BatchNorm1d(6)))),
    (
        "reentrant",
        lambda: mlp(nn.BatchNorm1d(6), Wrap(lambda f, x: checkpoint(f, x, use_reentrant=True), nn.Linear(6, 6))),
    ),
    ("calls differ", lambda: mlp(Wrap(lambda f, x: f(x) if len(x) > 4 else x, nn.BatchNorm1d(6)))),
    ("calls differ", lambda: mlp(Wrap(lambda f, x: f[len(x) % 2](x), nn.BatchNorm1d(6), nn.BatchNorm1d(6)))),
    ("SyncBatchNorm", lambda: mlp(nn.SyncBatchNorm(6))),
    ("overridden forward", lambda: mlp(Doubled(6))),
    ("compiled", lambda: torch.compile(mlp(nn.BatchNorm1d(6)), backend="eager")),
    ("isn't in `model`", lambda: mlp(Wrap(lambda _, x: OUTSIDE(x)))),
    (
        "takes gradients itself",
        lambda: mlp(
            Wrap(lambda f, x: torch.autograd.grad(f(x).square().sum(), x, create_graph=True)[0], nn.BatchNorm1d(6))
        ),
    ),
    (
        "buffer `1.inner.0.running_",
        lambda: mlp(Wrap(lambda f, x: f(x[:, None])[:, 0], nn.InstanceNorm1d(1, track_running_stats=True))),
    ),
    ("torch.Generator", own_generator),
    ("DataParallel", lambda: nn.DataParallel(mlp(nn.BatchNorm1d(6))).cpu()),
    ("both train and eval", lambda: mlp(Wrap(lambda f, x: f.train()(x) + f.eval()(x), nn.BatchNorm1d(6)))),
]


@pytest.mark.parametrize(("reason", "make"), REFUSED)
def test_what_cannot_be_exact_is_refused_before_anything_changes(reason, make):
    model = make()
    before = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    with pytest.raises(NotExactError, match=reason):
        accumulate(model, cross_entropy, split(samples(9), [4, 5]), labels, exact_batchnorm=True)
    assert all((parameter.grad == 1).all() for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_lazy_layers_are_refused_until_they_have_run():
    model, batch = mlp(nn.LazyBatchNorm1d(dtype=torch.float64)), samples(8)
    with pytest.raises(NotExactError, match="lazy layers"):
        accumulate(model, cross_entropy, split(batch, 4), labels, exact_batchnorm=True)
    model(batch[0])
    assert_exact(model, batch, 4)


def test_a_scaler_is_refused_unless_it_is_off():
    model, window = MODELS["two layers"](), split(samples(8), 4)
    with pytest.raises(NotExactError, match="GradScaler"):
        accumulate(model, cross_entropy, window, labels, scaler=torch.amp.GradScaler("cpu"), exact_batchnorm=True)
    accumulate(
        model, cross_entropy, window, labels, scaler=torch.amp.GradScaler("cpu", enabled=False), exact_batchnorm=True
    )
    assert not untouched(model)


@pytest.mark.parametrize("failing_call", range(11))
def test_an_interrupt_in_any_pass_leaves_the_model_as_it_was(failing_call):
    model, batch, calls = MODELS["two layers"](), samples(8), iter(range(99))
    before = copy.deepcopy(model.state_dict())

    def interrupted(model, batch):
        if next(calls) == failing_call:
            model[:2](batch[0])
            raise KeyboardInterrupt
        return cross_entropy(model, batch)

    with pytest.raises(KeyboardInterrupt):
        accumulate(model, interrupted, split(batch, 4), labels, exact_batchnorm=True)
    assert untouched(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_exact(model, batch, 4)


@pytest.mark.parametrize("exact_batchnorm", [False, True])
def test_a_refused_count_leaves_the_running_statistics_and_spectral_norms_vectors_as_they_were(exact_batchnorm):
    model = MODELS["spectral norm"]()
    model.apply(lambda layer: layer.train(exact_batchnorm) if isinstance(layer, nn.BatchNorm1d) else None)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(NotExactError, match="not in proportion"):
        accumulate(model, cross_entropy, split(samples(8), [5, 3]), lambda batch: 1, exact_batchnorm=exact_batchnorm)
    assert untouched(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def block(kind="plain"):
    inner = [nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Linear(6, 6), nn.BatchNorm1d(6)]
    kinds = {
        "plain": lambda: nn.Sequential(*inner),
        "residual": lambda: Wrap(lambda f, x: x + f(x), *inner),
        "dropout": lambda: nn.Sequential(nn.Dropout(0.2), *inner),
        "frozen": lambda: nn.Sequential(*inner).requires_grad_(False),
        "no BatchNorm": lambda: nn.Linear(6, 6),
        "bare": lambda: nn.BatchNorm1d(6),
        "in place": lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), *inner),
    }
    return kinds[kind]()


KINDS = st.sampled_from(["plain", "residual", "dropout", "frozen", "no BatchNorm", "bare", "in place"])


@settings(max_examples=25)
@given(st.lists(st.tuples(KINDS, st.booleans()), min_size=2, max_size=5), st.booleans(), st.integers(0, 999))
def test_keeping_outputs_changes_nothing_but_the_work(blocks, repeat, seed):
    torch.manual_seed(seed)
    layers = [block(kind) for kind, _ in blocks]
    model, (x, y) = mlp(*layers, *layers[:repeat]), samples(12)
    y[:3] = -100
    kept = [layer for layer, (_, is_kept) in zip(layers, blocks, strict=True) if is_kept]
    reference, after = copy.deepcopy(model), []
    for net, keep in ((reference, []), (model, kept)):
        torch.manual_seed(seed)
        loss = accumulate(net, cross_entropy, split((x, y), [3, 1, 8]), labels, exact_batchnorm=True, keep_outputs=keep)
        after.append((loss, net.state_dict(), torch.rand(1)))
    assert error(model, reference) < 1e-10 and not any("forward" in vars(layer) for layer in layers)
    torch.testing.assert_close(*after, rtol=0, atol=1e-10)


def test_with_kept_outputs_the_work_grows_in_proportion_to_depth(device):
    def linear_calls(depth):
        model, calls = mlp(*(block("residual") for _ in range(depth))).to(device), []
        for layer in model[1:-2].modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(lambda *_: calls.append(1))
        assert_exact(model, samples(8, device=device), 4, keep_outputs=model[1:-2])
        return len(calls)

    two, four, six = map(linear_calls, (2, 4, 6))
    assert six - four == four - two


def u_net(joined):
    return mlp(Wrap(lambda f, x: joined(first := f[0](x), f[2](f[1](first))), block(), block(), block()), block())


@pytest.mark.parametrize(
    ("make", "keep", "kind", "reason"),
    [
        (lambda: u_net(lambda a, b: 0 * a + b), lambda m: m[1].inner, NotExactError, "goes round `1.inner.1`"),
        (lambda: u_net(lambda a, b: a.detach() * b), lambda m: m[1].inner, NotExactError, "goes round one of"),
        (lambda: mlp(block()), lambda m: [m[1], m[1][0]], ValueError, "`1.0`, which is never called"),
        (lambda: mlp(block()), lambda m: [block()], ValueError, "layers of `model`"),
        (lambda: mlp(Wrap(lambda f, x: f(x)[0], nn.GRU(6, 6))), lambda m: m[1].inner, ValueError, "one floating-point"),
    ],
)
def test_outputs_that_cannot_be_kept_are_named(make, keep, kind, reason):
    model = make()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(kind, match=reason):
        accumulate(model, cross_entropy, split(samples(8), 4), labels, exact_batchnorm=True, keep_outputs=keep(model))
    assert untouched(model) and not any("forward" in vars(layer) for layer in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
