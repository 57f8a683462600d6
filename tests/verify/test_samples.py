"""Samples are recognised whatever their order and padding, and other samples never make a difference."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset

from tests.verify.loops import BATCH, LanguageModel, is_undecided, only, points, sentences, verify


def language(size, layout, by_tokens=True, batch=BATCH, skip=0, recurrent=False):
    model, corpus = LanguageModel(layout != "time first", recurrent), sentences()[skip:]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for start in range(0, 48, batch):
        window = corpus[start : start + batch]
        total = sum(len(sentence) - 1 for sentence in window)
        if layout == "sorted" and size < BATCH:
            window = sorted(window, key=len)
        for group in (window[index : index + size] for index in range(0, batch, size)):
            logits, targets = predict(model, group, layout)
            summed = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0, reduction="sum")
            (summed / (total if by_tokens else targets.count_nonzero() * batch / size)).backward()
        optimizer.step()
        optimizer.zero_grad()


def predict(model, group, layout):
    tokens = pad_sequence(group, batch_first=True)
    if layout == "time first":
        return model(tokens.T[:-1]), tokens.T[1:]
    if layout == "keywords":
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        causal = torch.ones(tokens.shape[1], tokens.shape[1]).triu()
        return model(mask=tokens != 0, tokens=tokens, positions=positions, causal=causal)[:, :-1], tokens[:, 1:]
    if layout == "one by one" and len(group) < BATCH:
        return pad_sequence([model(sentence[:-1]) for sentence in group], batch_first=True), tokens[:, 1:]
    return model(tokens[:, :-1]), tokens[:, 1:]


LAYOUTS = ["shifted", "sorted", "time first", "keywords", "one by one"]


def test_an_argument_that_looks_like_a_mask_in_one_micro_batch_is_still_data():
    def train(size):
        model = nn.Bilinear(2, 1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        lengths = torch.tensor([5.0, 5, 7, 7, *range(8, 20)])[:, None]
        for x, length in zip(torch.randn(BATCH, 2).split(size), lengths.split(size), strict=True):
            (model(x, length).square().mean() * size / BATCH * (1 if size == BATCH else length.mean())).backward()
        optimizer.step()

    assert only(verify(train, steps=1), "gradient").step == 1


def test_samples_are_counted_by_row_though_their_columns_match_as_well():
    def train(size, groups):
        model = LanguageModel(True, False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for group in groups:
            model(pad_sequence(group, batch_first=True)).square().mean().backward()
        optimizer.step()

    short, long = ([torch.randint(1, 10, (length - row,)) for row in range(4)] for length in (12, 13))
    found = only(verify(train, steps=1, groups=[short], candidate={"groups": [short, long]}), "steps")
    assert "8 samples, against 4" in found.message


@pytest.mark.parametrize("layout", LAYOUTS)
def test_padded_tokens(layout):
    verify(language, layout=layout).assert_same()
    assert only(verify(language, layout=layout, by_tokens=False), "gradient").step == 1
    assert "12 samples, against 16" in only(verify(language, layout=layout, candidate={"batch": 12}), "steps").message
    assert is_undecided(verify(language, layout=layout, candidate={"skip": 3}), "different samples")


def test_a_recurrent_model_with_dropout():
    verify(language, layout="time first", recurrent=True).assert_same()
    assert only(verify(language, layout="shifted", recurrent=True, by_tokens=False, steps=1), "gradient").step == 1


class Pooled(nn.Module):
    """Takes padded frames with their lengths, or all frames end to end."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 5), nn.Linear(5, 2)

    def forward(self, frames, lengths, side):
        features = self.head(frames if frames.is_floating_point() else self.embed(frames))
        if side == "packed":
            return list(features[0].split(lengths.tolist()))
        return [row[:n] if side == "right" else row[-n:] for row, n in zip(features, lengths, strict=True)]


def frames(size, side, padding, by_frames=True, as_tokens=False, skip=0):
    model, corpus = Pooled(), sentences()[skip:]
    if not as_tokens:
        corpus = [(sentence[:, None] * torch.arange(1.0, 6)).sin() for sentence in corpus]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for window in DataLoader(corpus, BATCH, collate_fn=list):
        for group in DataLoader(window, size, collate_fn=list):
            padded = torch.cat(group)[None] if side == "packed" else pad_sequence(group, True, padding, side)
            losses = torch.cat(model(padded, torch.tensor(list(map(len, group))), side)).square()
            (losses.sum() / sum(map(len, window)) if by_frames else losses.sum(1).mean() * size / BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("side", "padding", "as_tokens"),
    [("right", 0, False), ("right", -11.5, False), ("left", 0, False), ("left", 0, True), ("packed", 0, True)],
)
def test_padded_frames(side, padding, as_tokens):
    options = {"side": side, "padding": padding, "as_tokens": as_tokens}
    verify(frames, **options).assert_same()
    only(verify(frames, **options, by_frames=False), "gradient")


def test_padded_against_packed():
    options = {"side": "right", "padding": 0, "as_tokens": True}
    verify(frames, **options, candidate={"side": "packed"}).assert_same()
    only(verify(frames, **options, candidate={"side": "packed", "by_frames": False}), "gradient")


def test_other_packed_samples_are_undecided_although_their_tokens_are_another_number():
    result = verify(frames, side="packed", padding=0, as_tokens=True, candidate={"skip": 5})
    assert is_undecided(result, "different samples")


def test_other_samples_are_undecided_even_if_the_scale_is_wrong_too():
    later = {"batches": lambda size: DataLoader(Subset(points(), range(8, 96)), size)}
    for factor in (1, 4):
        result = verify(batches=lambda size: DataLoader(points(), size), candidate={**later, "factor": factor})
        assert is_undecided(result, "step 1 saw different samples", "Sequential")


def test_a_pass_that_backward_never_reaches_is_no_part_of_a_step():
    held_out = torch.randn(10, 6)

    def validate(model, optimizer, has_stepped):
        model(held_out)

    only(verify(each_micro_batch=validate, loss=weighted_by_class), "gradient")


def weighted_by_class(model, x, y):
    return F.cross_entropy(model(x), y, weight=torch.tensor([1.0, 5.0, 25.0]))


def test_a_batch_that_is_a_list_of_samples():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.scan = nn.Conv2d(1, 3, 2)

        def forward(self, images, targets):
            logits = torch.stack([self.scan(image).mean((1, 2)) for image in images])
            return F.cross_entropy(logits, torch.cat([target["labels"] for target in targets]))

    def batches(size):
        samples = [(torch.randn(1, 2 + number % 5, 4), {"labels": torch.tensor([number % 3])}) for number in range(64)]
        return DataLoader(samples, size, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))

    def loss(model, images, targets):
        with torch.autocast("cpu", torch.bfloat16):  # so that only the samples can vouch for the comparison
            return model(images, targets)

    options = {"model": Detector, "batches": batches, "loss": loss}
    verify(**options).assert_same()
    assert "12 samples, against 16" in only(verify(**options, candidate={"window": 3}), "steps").message
