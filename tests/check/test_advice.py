"""Each fix is followed to the letter, and the gradient is then measured against the float64 big batch."""

import copy
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_

import accumlab
from accumlab.experiments import Workers
from tests.check.loops import kinds
from tests.oracle import cross_entropy, flat_grad, mlp, samples, split

CASES = []


def advice(kind, words, whole=cross_entropy, sizes=(4, 4, 4), model=mlp):
    """The decorated function runs one window, with the mistake or, if `is_fixed`, as `words` say."""

    def register(window):
        CASES.append(pytest.param(window, kind, words, whole, sizes, model, id=window.__name__))

    return register


def total_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def two_terms(model, batch):
    return cross_entropy(model, batch) + 0.1 * model(batch[0]).square().mean()


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.scale = mlp(), mlp(), nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

    def forward(self, x):
        return self.left(x), self.right(x)


def contrast(left, right, scale):
    return F.cross_entropy(scale * left @ right.T, torch.arange(len(left)))


def contrastive(model, batch):
    return contrast(*model(batch[0]), model.scale)


@advice("misscaled-loss", "divide each loss once by its own window's length, here 3")
def undivided(model, window, is_fixed):
    for batch in window:
        (cross_entropy(model, batch) / 3 if is_fixed else cross_entropy(model, batch)).backward()


def smoothed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)


@advice("misscaled-loss", "divide each loss once by its own window's length, here 3", smoothed)
def undivided_with_label_smoothing(model, window, is_fixed):
    for batch in window:
        (smoothed(model, batch) / (3 if is_fixed else 1)).backward()


@advice("misscaled-loss", "If 3 is the window that you want, divide by 3 instead")
def divided_by_another_number(model, window, is_fixed):
    for batch in window:
        (cross_entropy(model, batch) / (3 if is_fixed else 8)).backward()


@advice("misscaled-loss", "divide each loss once", lambda *call: 0.5 * cross_entropy(*call))
def undivided_with_a_small_constant(model, window, is_fixed):
    for batch in window:
        loss = 0.5 * cross_entropy(model, batch)
        (loss / 3 if is_fixed else loss).backward()


@advice("misscaled-loss", "divide each loss once", lambda *call: 4 * cross_entropy(*call))
def undivided_with_a_large_constant(model, window, is_fixed):
    for batch in window:
        loss = 4 * cross_entropy(model, batch)
        (loss / 3 if is_fixed else loss).backward()


@advice("misscaled-loss", "don't divide by its length, 3, as well", sizes=(2, 7, 3))
def divided_by_the_total_and_by_n(model, window, is_fixed):
    for batch in window:
        (total_loss(model, batch) / 12 / (1 if is_fixed else 3)).backward()


@advice("misscaled-loss", "divide that term by the window's length, 3", two_terms)
def one_term_undivided(model, window, is_fixed):
    for batch in window:
        extra = 0.1 * model(batch[0]).square().mean()
        (cross_entropy(model, batch) / 3 + (extra / 3 if is_fixed else extra)).backward()


@advice("misscaled-loss", "call backward for every micro-batch")
def backward_in_the_if(model, window, is_fixed):
    for batch in window:
        loss = cross_entropy(model, batch) / 3
        if is_fixed or batch is window[-1]:
            loss.backward()


@advice("uneven-weighting", "by its count over the window's total count", sizes=(2, 7, 3))
def unequal_counts(model, window, is_fixed):
    for batch in window:
        (cross_entropy(model, batch) * (len(batch[1]) / 12 if is_fixed else 1 / 3)).backward()


@advice("coupled-split", "accumlab.accumulate_coupled", contrastive, model=Towers)
def contrast_within_micro_batches(model, window, is_fixed):
    if is_fixed:
        accumlab.accumulate_coupled(model, lambda m, b: m(b[0]), lambda *rows: contrast(*rows, model.scale), window)
        return
    for batch in window:
        (contrastive(model, batch) / 3).backward()


@advice("batchnorm-split", "exact_batchnorm=True", model=lambda: mlp(nn.BatchNorm1d(6)))
def batchnorm_within_micro_batches(model, window, is_fixed):
    if is_fixed:
        accumlab.accumulate(model, cross_entropy, window, lambda batch: len(batch[1]), exact_batchnorm=True)
        return
    for batch in window:
        (cross_entropy(model, batch) / 3).backward()


@advice("double-counted", "back-propagate each loss once")
def running_total(model, window, is_fixed):
    total = 0
    for batch in window:
        loss = cross_entropy(model, batch) / 3
        total = total + loss
        (loss if is_fixed else total).backward(retain_graph=True)


@advice("lost-grad", "before the window's first backward")
def cleared_every_time(model, window, is_fixed):
    for batch in window:
        if batch is window[0] or not is_fixed:
            model.zero_grad()
        (cross_entropy(model, batch) / 3).backward()


@advice("misplaced-clip", "clip once, between the window's last backward and the step")
def clipped_every_time(model, window, is_fixed):
    for batch in window:
        (cross_entropy(model, batch) / 3).backward()
        if batch is window[-1] or not is_fixed:
            clip_grad_norm_(model.parameters(), 1e6 if is_fixed else 0.01)


@advice(
    "graph-freed",
    "again for each backward",
    lambda model, batch: (model(batch[0]) * model[0].bias[0].exp()).square().mean(),
)
def temperature_made_before_the_loop(model, window, is_fixed):
    shared = model[0].bias[0].exp()
    for x, _ in window:
        temperature = model[0].bias[0].exp() if is_fixed else shared
        ((model(x) * temperature).square().mean() / 3).backward()


@advice("graph-freed", "not a running total")
def running_total_not_retained(model, window, is_fixed):
    total = 0
    for batch in window:
        loss = cross_entropy(model, batch)
        total = total + loss
        ((loss if is_fixed else total) / 3).backward()


def distance(gradient, right):
    return ((gradient - right).norm() / right.norm()).item()


@pytest.mark.parametrize(("window", "kind", "words", "whole", "sizes", "make"), CASES)
def test_following_the_fix_gives_the_big_batchs_gradient(window, kind, words, whole, sizes, make):
    original, batch = make(), samples(sum(sizes))
    whole(reference := copy.deepcopy(original), batch).backward()

    def run(is_fixed):
        model = copy.deepcopy(original)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        with suppress(RuntimeError) if kind == "graph-freed" else nullcontext(), accumlab.watch() as report:
            for _ in range(4):
                optimizer.zero_grad()
                window(model, split(batch, sizes), is_fixed)
                optimizer.step()
        return report, distance(flat_grad(model), flat_grad(reference))

    (before, error_before), (after, error_after) = run(False), run(True)
    assert kinds(before) == [kind] and words in before.findings[0].fix and error_before > 0.01
    assert kinds(after) == [] and error_after < 1e-10


def test_a_generators_graph_is_detached_in_the_critics_loss_and_not_in_its_own():
    generator, critic, noise = mlp(), nn.Linear(3, 1).double(), samples(4)[0]
    (-critic(generator(noise)).mean()).backward(inputs=list(generator.parameters()))
    right = flat_grad(generator)

    def run(is_fixed):
        generator.zero_grad()
        with suppress(RuntimeError), accumlab.watch() as report:
            optimizers = [torch.optim.SGD(part.parameters(), 0.0) for part in (critic, generator)]
            fake = generator(noise)
            critic(fake.detach() if is_fixed else fake).mean().backward()
            optimizers[0].step()
            (-critic(fake).mean()).backward()
            optimizers[1].step()
        return report

    (finding,) = run(False).findings
    earlier = run.__code__.co_firstlineno + 5
    assert finding.kind == "graph-freed" and f"test_advice.py:{earlier}" in finding.fix and "detach" in finding.fix
    assert kinds(run(True)) == [] and distance(flat_grad(generator), right) < 1e-12


@pytest.mark.parametrize("order", [1, -1])
def test_a_second_optimizer_that_is_cleared_inside_the_window_has_lost_gradient_and_is_not_misscaled(order):
    model = mlp()
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in (model[0], model[-1])]
    with accumlab.watch() as report:
        for _ in range(3):
            optimizers[0].zero_grad()
            for batch in split(samples(12), (4, 4, 4)):
                optimizers[1].zero_grad()
                (cross_entropy(model, batch) / 3).backward()
            for optimizer in optimizers[::order]:
                optimizer.step()
    assert [(found.kind, found.source) for found in report.findings] == [("lost-grad", "optimizers[1].zero_grad()")]


def test_an_attacks_backward_calls_are_not_said_to_be_micro_batches():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with accumlab.watch() as report:
        for _ in range(3):
            x, y = samples(4)
            for _ in range(3):
                cross_entropy(model, (x.requires_grad_(), y)).backward()
                x = (x + 0.1 * x.grad.sign()).detach()
            cross_entropy(model, (x, y)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert report.verdict == "partly judged" and "backward(inputs=...)" in repr(report)


def test_a_total_that_an_earlier_run_left_a_tensor_is_to_be_reset():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def run(total):
        with accumlab.watch() as report:
            for _ in range(20):
                loss = cross_entropy(model, samples(4))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                total += loss.item()
        return report

    (finding,) = run(cross_entropy(model, samples(4))).findings
    assert "set `total` to a plain 0" in finding.fix and ".item()" not in finding.fix
    assert run(0).verdict == "clean"


def test_the_fixes_for_ranks():
    def on_a_rank(rank, _, original, batch, way):
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(original))
        optimizer, own = torch.optim.SGD(model.parameters(), 0.1), [[2, 3], [6, 5]][rank]
        window = list(zip(*(part.split([5, 11])[rank].split(own) for part in batch), strict=True))
        divisor = {"own total": sum(own), "all ranks' total": 16}.get(way, 16 / 2)
        with accumlab.watch() as report:
            for x, y in window:
                with model.no_sync() if way == "never synced" else nullcontext():
                    (F.cross_entropy(model(x), y, reduction="sum") / divisor).backward()
            optimizer.step()
        gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        return gradient, report.verdict, [(finding.kind, finding.fix) for finding in report.findings]

    def by_hand_and_never_synced(rank, _, model):
        torch.manual_seed(rank)
        with accumlab.watch() as report:
            for _ in range(4):
                F.cross_entropy(model(torch.randn(4, 5).double()), torch.randint(3, [4])).backward()
                with torch.no_grad():
                    for parameter in model.parameters():
                        parameter -= 0.1 * parameter.grad
                model.zero_grad()
        return report.verdict, "where the ranks can't be compared" in str(report)

    original, batch = mlp(), samples(16)
    cross_entropy(reference := copy.deepcopy(original), batch).backward()
    said = {
        "own total": ("uneven-weighting", "Total the counts over all ranks, and divide that total by 2"),
        "all ranks' total": ("misscaled-loss", "multiply each loss by 2"),
        "never synced": ("unsynced-grad", "outside no_sync"),
    }
    with Workers(2, "cpu") as workers:
        for way, (kind, words) in said.items():
            gradient, _, ((found, fix),) = workers.run(on_a_rank, original, batch, way)[0]
            assert found == kind and words in fix and distance(gradient, flat_grad(reference)) > 0.01
        assert workers.run(by_hand_and_never_synced, original) == [("partly judged", True)] * 2
        for gradient, verdict, _ in workers.run(on_a_rank, original, batch, "fixed"):
            assert verdict == "clean" and distance(gradient, flat_grad(reference)) < 1e-12
