"""Each thing that is compared, right and wrong, and each reason to be undecided."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import accumlab
from tests.verify.loops import BATCH, class_loss, is_undecided, mlp, only, points, shuffled, train, verify


def test_a_right_loop_is_the_same_and_says_what_it_rests_on():
    result = verify()
    result.assert_same()
    assert len(result.errors) == 3 and max(result.errors) < 1e-5 and result.differences == []
    assert "0.0001, for float32" in repr(result) and "same shuffle" in repr(result) and "both runs make" in repr(result)


def test_the_error_is_the_one_that_float64_gives():
    x, y = (tensor[:BATCH] for tensor in points().tensors)
    model = nn.Sequential(nn.Linear(6, 2000), nn.Tanh(), nn.Linear(2000, 3))

    def gradient(model, weights):
        loss = (F.cross_entropy(model(x.to(model[0].weight)), y, reduction="none") * weights).sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    def step(weights):
        for parameter, part in zip(model.parameters(), gradient(model, weights), strict=True):
            parameter.grad = part
        torch.optim.SGD(model.parameters(), 0.1).step()

    even, uneven = torch.ones(BATCH) / BATCH, torch.linspace(0, 2, BATCH) / BATCH
    expected, got = (nn.utils.parameters_to_vector(gradient(copy.deepcopy(model).double(), w)) for w in (even, uneven))
    found = only(accumlab.verify(partial(step, even), partial(step, uneven)), "gradient")
    assert found.error == pytest.approx(((got - expected).norm() / expected.norm()).item(), rel=0.1)
    assert found.ratio == pytest.approx((got.norm() / expected.norm()).item(), rel=0.05)
    assert found.cosine == pytest.approx(F.cosine_similarity(got, expected, 0).item(), abs=0.02)


@pytest.mark.parametrize(
    "clip",
    [partial(nn.utils.clip_grad_norm_, max_norm=1e-3), lambda parameters: nn.utils.clip_grad_value_(parameters, 1e-4)],
    ids=["norm", "value"],
)
def test_clipping_and_adam_do_not_hide_a_wrong_scale(clip):
    options = {"before_step": lambda model: clip(model.parameters())}
    verify(**options).assert_same()
    found = only(verify(**options, candidate={"factor": 4}), "gradient")
    assert found.step == 1 and "every gradient is 4.00× too large" in found.message and "summed" in found.meaning


def test_another_clip_is_a_difference():
    def clip(limit):
        return {"before_step": lambda model: nn.utils.clip_grad_norm_(model.parameters(), limit)}

    assert "before clipping" in only(verify(**clip(0.01), candidate=clip(0.04)), "gradient").message


@pytest.mark.parametrize(("divisor", "verdict"), [(4, "same"), (2, "different")])
def test_a_gradient_that_is_divided_between_measuring_its_norm_and_clipping_it(divisor, verdict):
    def clip(model, divisor=1):
        nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        for parameter in model.parameters():
            parameter.grad /= divisor
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    candidate = {"factor": 4, "before_step": partial(clip, divisor=divisor)}
    assert verify(before_step=clip, candidate=candidate).verdict == verdict


def test_a_clipped_gradient_that_is_set_by_hand_is_compared_at_every_step():
    def train_by_hand(weight_at_step_2):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(shuffled(BATCH), 1):
            loss = class_loss(model, *batch) * (weight_at_step_2 if step == 2 else 1)
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()

    result = accumlab.verify(partial(train_by_hand, 1), partial(train_by_hand, -1), steps=3)
    assert only(result, "gradient").cosine == pytest.approx(-1)


def clip_by_hand(model, divisor=1):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.grad /= divisor
        norm = torch.stack([parameter.grad.norm() for parameter in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.grad *= min(1, 1e-3 / norm)


def test_a_clip_by_hand_does_not_make_a_wrong_scale_the_same():
    verify(before_step=clip_by_hand).assert_same()
    divides_first = {"factor": 4, "before_step": partial(clip_by_hand, divisor=4)}
    verify(before_step=clip_by_hand, candidate=divides_first).assert_same()
    assert is_undecided(verify(before_step=clip_by_hand, candidate={"factor": 4}), "4.00× as large")


def mixed(size, dtype, factor=1.0, fused=False, init_scale=2.0**16):
    model = nn.Sequential(nn.Linear(6, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale, enabled=dtype == torch.float16)
    for window in accumlab.windows(shuffled(size), BATCH // size):
        for batch in window:
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                loss = class_loss(model, *batch) * factor / len(window)
            scaler.scale(loss).backward()
        if not fused:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("name", "fused"), [("float32", False), ("bfloat16", False), ("float16", False), ("float16", True)]
)
@pytest.mark.cpu_only
def test_each_precision_passes_a_right_loop_and_catches_half_a_percent(name, fused):
    options = {"dtype": getattr(torch, name), "fused": fused}
    right = verify(mixed, **options, candidate={"init_scale": 128.0})
    assert right.verdict == "same" and max(right.errors) < 1e-5, right
    assert (f"computed in float32 in place of {name}" in right.changes) == (name != "float32")
    for factor in (1.005, 0.995):
        found = only(verify(mixed, **options, candidate={"factor": factor}), "gradient")
        assert found.ratio == pytest.approx(factor, abs=1e-4) and "every gradient" in found.message


def test_a_float64_reference_judges_a_float32_candidate():
    double = {"model": lambda: mlp().double(), "loss": lambda model, x, y: F.cross_entropy(model(x.double()), y)}
    accumlab.verify(partial(train, BATCH, **double), partial(train, 4)).assert_same()


def test_a_given_tolerance_decides():
    verify(tolerance=0.1, candidate={"factor": 1.05}).assert_same()
    assert verify(candidate={"factor": 1.001}).verdict == "different"


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.unused = mlp(), nn.Linear(2, 2)
        self.body[0].bias.requires_grad_(False)
        self.logit_scale = nn.Parameter(torch.tensor(0.0))

    def forward(self, x):
        return self.body(x) * (1e-5 * self.logit_scale).exp()


def test_one_parameter_is_named_however_small_its_gradient():
    def quadrupled(model):
        model.logit_scale.grad *= 4

    verify(model=Scaled).assert_same()
    found = only(verify(model=Scaled, candidate={"before_step": quadrupled}), "gradient")
    assert found.message.startswith("only `logit_scale` differs: 4.00× too large (whole gradient: error ")
    assert found.error < 1e-4


def ragged(size, tail):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for window in accumlab.windows(DataLoader(points(40), batch_size=size), BATCH // size):
        if len(window) < BATCH // size and tail == "dropped":
            return
        for batch in window:
            (class_loss(model, *batch) / (BATCH // size if tail == "full divisor" else len(window))).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_the_last_window():
    verify(ragged, tail="right", steps=9).assert_same()
    found = only(verify(ragged, tail="full divisor"), "gradient")
    assert found.step == 3 and "only the short last window differs" in found.message
    assert "2 in the candidate, against at least 3" in only(verify(ragged, tail="dropped"), "steps").message
    assert "step 3, an epoch's short last window" in repr(verify(ragged, tail="full divisor", steps=2))


@pytest.mark.parametrize(("window", "samples"), [(3, 12), (1, 4), (8, 32)])
def test_another_number_of_samples_gives_both_numbers(window, samples):
    assert f"takes {samples} samples, against 16" in only(verify(candidate={"window": window}), "steps").message


def scheduled(every_micro_batch, make=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)):
    def optimizer(model):
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
        made = torch.optim.SGD(groups, 0.01, momentum=0.9)
        made.schedule = make(made)
        return made

    def hook(model, optimizer, has_stepped):
        if has_stepped or every_micro_batch:
            optimizer.schedule.step()

    return {"optimizer": optimizer, "each_micro_batch": hook}


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_the_learning_rate():
    verify(**scheduled(False)).assert_same()
    late = verify(**scheduled(True))
    assert only(late, "lr").step == 1 and "0.0729, against 0.1" in late.differences[0].message


def warm_then_linear(optimizer, total):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=10), lr_scheduler.LinearLR(optimizer, 1, 0, total - 10)]
    return lr_scheduler.SequentialLR(optimizer, parts, [10])


@pytest.mark.parametrize(
    ("make", "stretch", "each_micro_batch", "first_wrong"),
    [
        (lr_scheduler.StepLR, 1, False, None),
        (lr_scheduler.StepLR, 4, True, None),  # called 4 times as often, and 4 times as long
        (lr_scheduler.StepLR, 1, True, 26),
        (warm_then_linear, 1, False, None),
        (warm_then_linear, 1.01, False, None),  # a total that is rounded another way
        (warm_then_linear, 4, False, 12),
        (lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, 0.1, total), 1, False, None),
    ],
)
def test_a_schedule_that_goes_wrong_after_the_compared_steps(make, stretch, each_micro_batch, first_wrong):
    def scheduled_train(size):
        def optimizer(model):
            made = torch.optim.SGD(model.parameters(), 0.1, 0.9)
            made.scheduler = make(made, round(100 * (stretch if size < BATCH else 1)))
            return made

        def advance(model, optimizer, has_stepped):
            if has_stepped or each_micro_batch:
                optimizer.scheduler.step()

        train(size, optimizer=optimizer, each_micro_batch=advance)

    with warnings.catch_warnings(action="ignore"):  # torch's, of a scheduler that steps before its optimizer
        result = verify(scheduled_train, ignore=["scheduler-per-microbatch"])
    if first_wrong:
        assert only(result, "lr").step == first_wrong and "will be" in result.differences[0].message
    else:
        result.assert_same()


def test_optimizers_that_differ_show_in_the_weights():
    other = {"optimizer": lambda model: torch.optim.Adamax(model.parameters(), 0.01, weight_decay=0.01)}
    assert "after the step" in only(verify(candidate=other), "weights").message


def test_a_weight_decay_too_small_to_show_in_the_weights():
    def decaying(rate):
        return lambda model: torch.optim.AdamW(model.parameters(), weight_decay=rate)

    found = only(verify(optimizer=decaying(5e-4), candidate={"optimizer": decaying(2e-3)}), "weights")
    assert "`weight_decay` is 0.002, against 0.0005" in found.message


def test_weights_changed_at_each_micro_batch():
    def decay(model, optimizer, has_stepped):
        model[0].weight.data *= 0.99

    assert "before the step" in only(verify(each_micro_batch=decay), "weights").message


@pytest.mark.parametrize("every_micro_batch", [False, True])
def test_an_average_of_the_weights(every_micro_batch):
    def optimizer(model):
        made = torch.optim.AdamW(model.parameters(), 0.01)
        made.average = torch.optim.swa_utils.AveragedModel(
            model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
        )
        return made

    def update(model, optimizer, has_stepped):
        if has_stepped or every_micro_batch:
            optimizer.average.update_parameters(model)

    result = verify(optimizer=optimizer, each_micro_batch=update)
    assert ("weights" in [found.what for found in result.differences]) == every_micro_batch
    assert result.verdict == ("different" if every_micro_batch else "same"), result


@pytest.mark.parametrize("when", ["step", "micro-batch"])
@pytest.mark.parametrize("share", [0.01, 1])  # all the way is a snapshot, which may be taken at any time
def test_an_average_that_is_kept_outside_a_module(share, when):
    def update(model, optimizer, has_stepped):
        shadow = vars(optimizer).setdefault("shadow", {})
        for name, weight in model.state_dict().items():
            if name not in shadow or has_stepped or when == "micro-batch":
                shadow[name] = shadow.get(name, weight).lerp(weight, share)

    def optimizer(model):
        made = torch.optim.AdamW(model.parameters(), 0.01)
        update(model, made, True)
        return made

    result = verify(optimizer=optimizer, each_micro_batch=update)
    if when == "micro-batch" and share < 1:
        assert "optimizer.shadow" in only(result, "weights").message
    else:
        result.assert_same()


def test_batchnorm_differs_in_gradient_and_buffers():
    result = verify(model=lambda: mlp(nn.BatchNorm1d(24)))
    assert [(found.what, found.lesson) for found in result.differences] == [
        ("gradient", "06_batchnorm"),
        ("buffers", "06_batchnorm"),
    ]
    verify(model=lambda: mlp(nn.BatchNorm1d(24).eval())).assert_same()


def test_a_recomputed_batchnorm_differs_in_its_buffers_alone():
    def recomputed(model, x, y):
        return F.cross_entropy(checkpoint(model, x, use_reentrant=False), y)

    with_norm = partial(train, BATCH, model=lambda: mlp(nn.BatchNorm1d(24)))
    assert "running_mean" in only(accumlab.verify(with_norm, partial(with_norm, loss=recomputed)), "buffers").message


@pytest.mark.parametrize("scheme", ["exact batchnorm", "coupled"])
def test_the_packages_own_schemes_are_the_same(scheme):
    def joint(features):
        return (features @ features.T).logsumexp(1).mean()

    def exact(size):
        model = mlp(nn.Dropout(0.2), nn.BatchNorm1d(24) if scheme == "exact batchnorm" else nn.Identity())
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for window in accumlab.windows(shuffled(size), BATCH // size):
            if size == BATCH:
                (joint(model(window[0][0])) if scheme == "coupled" else class_loss(model, *window[0])).backward()
            elif scheme == "coupled":
                accumlab.accumulate_coupled(model, lambda model, batch: model(batch[0]), joint, window)
            else:
                count = lambda batch: len(batch[1])  # noqa: E731
                accumlab.accumulate(
                    model, lambda model, batch: class_loss(model, *batch), window, count, exact_batchnorm=True
                )
            optimizer.step()
            optimizer.zero_grad()

    verify(exact).assert_same()


def adversarial(size, factor=1.0, critic_steps=1):
    generator, critic = nn.Linear(4, 6), mlp()
    optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in (critic, generator)]
    for number, window in enumerate(accumlab.windows(DataLoader(points(320), size), BATCH // size), 1):
        optimizers[0].zero_grad()
        for x, _ in window:
            ((critic(generator(torch.randn(size, 4)).detach()) - critic(x)).mean() / len(window)).backward()
        optimizers[0].step()
        if number % critic_steps == 0:
            optimizers[1].zero_grad()
            for _ in window:
                (-critic(generator(torch.randn(size, 4))).mean() * factor / len(window)).backward()
            optimizers[1].step()


@pytest.mark.parametrize("critic_steps", [1, 5])
def test_two_optimizers(critic_steps):
    verify(adversarial, critic_steps=critic_steps).assert_same()
    found = only(verify(adversarial, critic_steps=critic_steps, candidate={"factor": 4}), "gradient")
    assert found.step == critic_steps and "only `Linear` differs: 4.00× too large" in found.message


def test_an_optimizer_stepped_at_another_rhythm():
    assert "more often" in only(verify(adversarial, candidate={"critic_steps": 2}), "steps").message


def with_closure(size, factor=1.0, line_search=None):
    model, (x, y) = mlp(), points(BATCH).tensors
    optimizer = torch.optim.LBFGS(model.parameters(), 0.5, max_iter=8, line_search_fn=line_search)

    def closure():
        optimizer.zero_grad()
        parts = zip(x.split(size), y.split(size), strict=True)
        losses = [class_loss(model, *part) * factor * size / BATCH for part in parts]
        torch.autograd.backward(losses)
        return sum(losses).detach()

    for _ in range(5):
        optimizer.step(closure)


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_a_closure_that_is_called_many_times(line_search):
    verify(with_closure, line_search=line_search).assert_same()
    found = verify(with_closure, line_search=line_search, candidate={"factor": 4}).differences[0]
    assert found.what == "gradient" and found.ratio == pytest.approx(4, rel=1e-3)


def test_optimizers_that_step_inside_backward():
    def in_backward(factor):
        model = mlp()
        optimizers = {parameter: torch.optim.AdamW([parameter], 0.01) for parameter in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        for batch in shuffled(BATCH):
            (class_loss(model, *batch) * factor).backward()

    accumlab.verify(partial(in_backward, 1), partial(train, 4)).assert_same()
    assert only(accumlab.verify(partial(train, BATCH), partial(in_backward, 2)), "gradient").ratio == pytest.approx(2)


class Accumulating(torch.optim.Optimizer):
    """Is stepped after each micro-batch, and does the waiting and the dividing itself."""

    def __init__(self, inner, window, divisor):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.window, self.divisor, self.calls = inner, window, divisor, 0

    def step(self):
        self.calls += 1
        if self.calls % self.window == 0:
            for parameter in self.param_groups[0]["params"]:
                parameter.grad /= self.divisor
            self.inner.step()
            self.inner.zero_grad()


def test_an_optimizer_that_wraps_another_is_judged_by_the_inner_step():
    def wrapping(divisor):
        model = mlp()
        optimizer = Accumulating(torch.optim.AdamW(model.parameters(), 0.01), 4, divisor)
        for batch in shuffled(4):
            class_loss(model, *batch).backward()
            optimizer.step()

    accumlab.verify(partial(train, BATCH), partial(wrapping, 4)).assert_same()
    assert only(accumlab.verify(partial(train, BATCH), partial(wrapping, 2)), "gradient").ratio == pytest.approx(2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.cpu_only
def test_function_transforms():
    def with_derivative(model, x, y):
        logits, slope = torch.func.jvp(model, (x,), (torch.ones_like(x),))
        steepest = torch.func.grad(lambda x: model(x).square().sum())(x)
        return F.cross_entropy(logits + slope, y) + steepest.square().mean()

    verify(loss=with_derivative).assert_same()
    only(verify(loss=with_derivative, candidate={"factor": 4}), "gradient")


def test_a_gradient_that_is_only_rounding_is_not_a_difference():
    def distil(size, kind):
        student = nn.Sequential(nn.Linear(6, 300), nn.Tanh(), nn.Linear(300, 50))
        teacher, optimizer = copy.deepcopy(student).requires_grad_(False), kind(student.parameters(), 0.01)
        for window in accumlab.windows(DataLoader(points(), size), 12 // size):
            for x, _ in window:
                (F.cross_entropy(student(x), teacher(x).softmax(1)) / len(window)).backward()
            optimizer.step()
            optimizer.zero_grad()

    for kind in (torch.optim.Adam, torch.optim.SGD):
        result = accumlab.verify(partial(distil, 12, kind), partial(distil, 1, kind))
        assert result.verdict != "different", result
    assert only(verify(factor=1e-9, candidate={"factor": 4e-9}), "gradient").ratio == pytest.approx(4)


def test_other_weights_after_a_step_whose_gradient_is_only_rounding_are_not_the_same():
    def moving_by(shift):
        is_later, shifts = iter([False, True]), iter([0, shift])

        def before_step(model):
            for parameter in model.parameters() if next(is_later) else ():
                parameter.grad.copy_(1e-12 * (parameter.detach() + shift).sin())

        def optimizer(model):
            made = torch.optim.SGD(model.parameters(), 0.1)
            made.register_step_post_hook(lambda *_: model[0].weight.data.add_(next(shifts)))
            return made

        return {"before_step": before_step, "optimizer": optimizer}

    only(verify(steps=2, **moving_by(0), candidate=moving_by(1)), "weights")


def test_runs_that_split_alike_are_told_so():
    assert "split these steps alike" in repr(accumlab.verify(partial(train, 4), partial(train, 4)))
    assert "split these steps alike" not in repr(verify())


def test_sparse_gradients():
    options = {
        "model": lambda: nn.Embedding(3, 600, sparse=True),
        "loss": lambda model, x, y: (model(y)[:, :6] - x).square().mean(),
        "optimizer": lambda model: torch.optim.SparseAdam(list(model.parameters())),
    }
    verify(**options).assert_same()
    only(verify(**options, candidate={"factor": 2}), "gradient")


def test_bare_tensors_for_a_model():
    def bare(size, weight_of=torch.ones_like):
        weights = torch.randn(6, 3, requires_grad=True)
        optimizer = torch.optim.SGD([weights], 0.1)
        for window in accumlab.windows(shuffled(size), BATCH // size):
            for x, y in window:
                ((F.cross_entropy(x @ weights, y, reduction="none") * weight_of(y)).sum() / BATCH).backward()
            optimizer.step()
            optimizer.zero_grad()

    verify(bare).assert_same()
    only(verify(bare, candidate={"weight_of": lambda y: y}), "gradient")


def test_a_crash_is_undecided_with_its_cause():
    def fails(model, optimizer, has_stepped):
        if has_stepped:
            raise KeyError("no such column")

    assert is_undecided(verify(candidate={"each_micro_batch": fails}), "candidate raised KeyError", "no such column")
    assert is_undecided(verify(each_micro_batch=fails), "reference raised KeyError")


def test_nothing_to_compare_is_undecided():
    assert is_undecided(accumlab.verify(lambda: None, lambda: None), "no optimizer step")
    assert is_undecided(verify(candidate={"window": 1000}), "candidate took no optimizer step in 24 backward calls")
    assert is_undecided(verify(factor=0.0), "zero in both")
    assert is_undecided(verify(factor=float("nan")), "NaN")


@pytest.mark.parametrize(("factor", "phrase"), [(0.0, "all zero"), (float("nan"), "not finite")])
def test_nothing_in_one_run_only_is_different(factor, phrase):
    assert phrase in only(verify(candidate={"factor": factor}), "gradient").message


def test_other_weights_or_another_model_are_undecided():
    def reseeded():
        torch.manual_seed(5)
        return mlp()

    assert is_undecided(verify(candidate={"model": reseeded}), "began with different weights", "`0.weight`")
    assert is_undecided(verify(candidate={"model": lambda: nn.Linear(6, 3)}), "other names and shapes")


@pytest.mark.parametrize(("errors", "verdict"), [((3e-4, 0, 0), "undecided"), ((3e-4, 0, 0.1), "different")])
def test_an_error_that_rounding_may_explain_does_not_hide_a_later_one(errors, verdict):
    left = iter(errors)

    def disturb(model):
        error = next(left)
        for parameter in model.parameters():
            parameter.grad.view(-1)[::2] *= 1 + error
            parameter.grad.view(-1)[1::2] *= 1 - error

    result = verify(candidate={"before_step": disturb})
    assert result.verdict == verdict and len(result.errors) == 3
