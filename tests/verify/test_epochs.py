"""By default an epoch's end is compared, however long the epoch is."""

import math
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, TensorDataset

import accumlab
from tests.verify.loops import BATCH, class_loss, is_undecided, mlp, only, points, verify


def by_epoch(
    size, samples, tail="by its samples", drop_last=False, taken=None, make_scheduler=None, kind=None, batches=None
):
    model, accum, data = mlp(), BATCH // size, kind(points(samples)) if kind else points(samples)
    if batches:
        loader = DataLoader(data, batch_sampler=batches(data, size))
    else:
        loader = DataLoader(data, size, shuffle=True, drop_last=drop_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = make_scheduler and make_scheduler(optimizer, 2 * math.ceil(len(loader) / accum))
    for _ in range(2):
        for index, (x, y) in enumerate(loader):
            in_window = min(BATCH, len(loader.dataset) - index // accum * BATCH)
            (class_loss(model, x, y) * (len(x) / in_window if tail == "by its samples" else 1 / accum)).backward()
            if (index + 1) % accum == 0 or (index + 1 == len(loader) and tail != "carried over"):
                optimizer.step()
                optimizer.zero_grad()
                if scheduler:
                    scheduler.step()
                if taken is not None:
                    taken.append(index)


@settings(max_examples=8)
@given(st.integers(1, 3000), st.integers(0, BATCH - 1))
def test_a_right_loop_is_the_same_at_any_length_in_a_few_steps(windows, remainder):
    taken = []
    result = verify(by_epoch, steps=None, samples=windows * BATCH + remainder, taken=taken)
    assert result.verdict == "same" and "an epoch's last window" in repr(result).splitlines()[0], result
    assert len(taken) <= (50 if windows <= 24 else 12)


@pytest.mark.parametrize("samples", [BATCH * 10 + 8, BATCH * 10_000 + 8])
def test_mistakes_at_the_end(samples):
    last = 11 if samples < 1000 else 4
    found = only(verify(by_epoch, steps=None, samples=samples, tail="as a full window"), "gradient")
    assert (found.step, round(found.ratio, 3)) == (last, 0.5) and "as if it were a full window" in found.meaning
    found = only(verify(by_epoch, steps=None, samples=samples, tail="carried over"), "steps")
    assert found.step == last and "of the epoch before" in found.meaning
    assert verify(by_epoch, steps=None, samples=samples, tail="carried over", drop_last=True).verdict == "different"


class Slices:
    """A batch sampler of the program's own, which asks the data set for its length each time."""

    def __init__(self, data, size):
        self.data, self.batch_size = data, size

    def __len__(self):
        return math.ceil(len(self.data) / self.batch_size)

    def __iter__(self):
        return (part.tolist() for part in torch.arange(len(self.data)).split(self.batch_size))


class FromASampler(Slices):
    def __init__(self, data, size):
        self.sampler, self.batch_size, self.data = torch.randperm(len(data)).tolist(), size, range(len(data))

    def __iter__(self):
        return (self.sampler[start : start + self.batch_size] for start in self.data[:: self.batch_size])


class AroundTorchs(FromASampler):
    def __iter__(self):
        yield from BatchSampler(self.sampler, self.batch_size, drop_last=False)


@pytest.mark.parametrize("batches", [Slices, FromASampler, AroundTorchs])
@pytest.mark.parametrize(("windows", "last"), [(6, 7), (1000, 4)])
def test_a_batch_sampler_of_another_class(batches, windows, last):
    options = {"steps": None, "samples": BATCH * windows + 8, "batches": batches}
    right = verify(by_epoch, **options)
    assert right.verdict == "same" and "an epoch's last window" in repr(right).splitlines()[0], right
    found = only(verify(by_epoch, tail="as a full window", **options), "gradient")
    assert (found.step, round(found.ratio, 3)) == (last, 0.5)


def read_early(size, samples, how, is_right=True):
    model, accum, loader = mlp(), BATCH // size, DataLoader(points(samples), size)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = list(loader)
    for _ in range(2):
        for window in accumlab.windows(batches if how == "as a list" else loader, accum):
            for x, y in window:
                (class_loss(model, x, y) / (len(window) if is_right else accum)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if how == "after each step":
                list(loader)


@pytest.mark.parametrize("how", ["as a list", "before training", "after each step"])
@pytest.mark.parametrize(("windows", "last"), [(6, 7), (40, 4)])
def test_a_pass_that_does_not_train_is_not_taken_for_the_epochs_end(how, windows, last):
    options = {"steps": None, "samples": BATCH * windows + 8, "how": how}
    right = verify(read_early, **options)
    assert right.verdict == "same" and "an epoch's last window" in repr(right).splitlines()[0], right
    assert only(verify(read_early, is_right=False, **options), "gradient").step == last


def test_no_end_is_claimed_if_the_reference_accumulates_over_a_list():
    result = accumlab.verify(*(partial(read_early, size, BATCH * 6 + 8, "as a list") for size in (8, 4)))
    assert result.verdict == "same" and "No epoch's end was compared" in repr(result).splitlines()[0]


def test_a_learning_rate_that_is_hardly_off_does_not_hide_the_last_window():
    def hardly_off(optimizer, _):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 + 1e-6)

    options = {"steps": None, "samples": BATCH * 4 + 8, "tail": "as a full window"}
    result = verify(by_epoch, candidate={"make_scheduler": hardly_off}, **options)
    assert [(found.what, found.step) for found in result.differences] == [("lr", 1), ("gradient", 5)]


def test_an_explicit_number_of_steps_takes_them_from_the_real_epoch():
    result = verify(by_epoch, steps=5, samples=BATCH * 100 + 8, tail="as a full window")
    assert result.verdict == "same" and len(result.errors) == 5 and "step 101, an epoch's short" in repr(result)


@pytest.mark.parametrize("kind", [None, list, tuple])
def test_the_program_sees_the_short_length_and_the_real_one_is_back_afterwards(kind):
    before = TensorDataset.__len__, len
    verify(by_epoch, steps=None, samples=1000, kind=kind).assert_same()
    assert (TensorDataset.__len__, len) == before


def test_without_an_epoch_the_verdicts_own_line_says_so():
    sliced = verify(steps=None, batches=lambda size: zip(*(t.split(size) for t in points().tensors), strict=True))
    assert sliced.verdict == "same" and "No epoch's end was compared" in repr(sliced).splitlines()[0]


def test_and_so_it_does_if_the_reference_cannot_run_a_short_one():
    def warming_up(optimizer, total):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / (total // 10)))

    result = verify(by_epoch, steps=None, samples=1000, make_scheduler=warming_up)
    assert result.verdict == "same" and "failed when its epoch was shortened" in repr(result).splitlines()[0]


def test_a_candidate_with_another_epoch_is_undecided():
    assert is_undecided(verify(by_epoch, steps=None, samples=1000, candidate={"samples": 2000}), "--steps 3")


def test_too_little_disk_is_refused_at_the_first_step(monkeypatch):
    taken = []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2000))
    result = accumlab.verify(partial(by_epoch, 16, 1000, taken=taken), partial(by_epoch, 4, 1000, taken=taken))
    assert is_undecided(result, "would take 4.86 kB", "TMPDIR") and not taken
