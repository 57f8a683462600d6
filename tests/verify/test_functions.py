"""`accumlab.verify` as a caller meets it: its arguments, its result, and what it leaves as it was."""

import copy
import json
import random
import tempfile
from collections import OrderedDict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accumlab
from tests.verify.loops import BATCH, mlp, train, verify


def test_the_report_gives_the_figures_the_meaning_the_checkers_line_and_the_lesson():
    result = verify(candidate={"divides": False})
    with pytest.raises(AssertionError) as failure:
        result.assert_same()
    assert str(failure.value) == repr(result)
    said = ["from step 1", "4.00× too large", "error 3, norm ratio 4.00, cosine 1.0000", "modules: `", "are summed"]
    assert [text for text in [*said, "03_scaling_the_loss"] if text not in repr(result)] == []
    assert all(
        Path(line.partition("lesson: ")[2]).is_file() for line in repr(result).splitlines() if "lesson: " in line
    )
    (finding,) = result.findings
    assert finding.kind == "misscaled-loss" and f"loops.py:{finding.line}" in repr(result)
    assert ".backward()" in finding.source
    assert "4.00× too large" in result._repr_mimebundle_()[0]["text/html"]


def test_what_comes_from_the_program_stays_text_in_a_notebook():
    def fails():
        raise KeyError("<script>")

    named = verify(model=lambda: nn.Sequential(OrderedDict({"<script>": mlp()})), candidate={"factor": 4})
    for result in (named, accumlab.verify(fails, fails)):
        page = result._repr_mimebundle_()[0]["text/html"]
        assert "&lt;script&gt;" in page and "<script>" not in page


def test_undecided_fails_an_assertion_too():
    result = accumlab.verify(lambda: None, lambda: None)
    with pytest.raises(AssertionError, match="Undecided"):
        result.assert_same()
    with pytest.raises(TypeError, match="assert_same"):
        assert result


@pytest.mark.parametrize(("factor", "verdict"), [(1, "same"), (4, "different"), (float("nan"), "different")])
def test_the_picture_and_the_file(factor, verdict, tmp_path):
    result = verify(candidate={"factor": factor})
    figure = result.plot()
    figure.savefig(tmp_path / "errors.png")
    assert len(figure.axes) == len(result.errors)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["0", "2"]

    result.save(tmp_path / "result.json")
    document = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert (document["format"], document["kind"], document["verdict"]) == (1, "verify", verdict)
    assert [(found["what"], found["step"]) for found in document["differences"]] == [("gradient", 1)] * (factor != 1)


def test_both_functions_may_train_one_model_which_is_left_as_it_was(tmp_path, monkeypatch):
    def state():
        chance = torch.get_rng_state(), list(random.getstate()[1]), np.random.get_state()[1].astype(float)
        functions = torch.randn, F.dropout, nn.Module.__call__, torch.utils.data.DataLoader.__iter__
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], chance]), functions

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = mlp(nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    shared = {"model": lambda: model, "optimizer": lambda model: optimizer}
    train(BATCH, **shared)
    before, functions = state()
    verify(**shared).assert_same()
    torch.testing.assert_close(state()[0], before, rtol=0, atol=0)
    assert state()[1] == functions and not list(tmp_path.glob("accumlab*"))


def test_an_interrupt_goes_through_and_leaves_torch_as_it_was():
    def interrupt(*_):
        raise KeyboardInterrupt

    randn = torch.randn
    with pytest.raises(KeyboardInterrupt):
        verify(each_micro_batch=interrupt)
    assert torch.randn is randn
    verify().assert_same()


@pytest.mark.parametrize(
    ("arguments", "error", "phrase"),
    [
        ({"reference": "python train.py"}, TypeError, "to compare commands"),
        ({"candidate": None}, TypeError, "lambda: train"),
        ({"steps": 0}, ValueError, "1 or more"),
        ({"steps": 2.5}, ValueError, "whole number"),
        ({"tolerance": float("nan")}, ValueError, "above 0"),
    ],
)
def test_bad_arguments(arguments, error, phrase):
    with pytest.raises(error, match=phrase):
        accumlab.verify(**{"reference": partial(train, BATCH), "candidate": partial(train, 4), **arguments})
