"""What a learner reads on pressing Shift-Tab: each documented function that lessons call has an example that runs."""

import doctest
import inspect

import pytest
import torch

import accumlab
from accumlab import course, experiments
from accumlab.course import frameworks
from accumlab.experiments import data, models, tasks

NAMES = {"accumlab": accumlab, "torch": torch, "course": course, "experiments": experiments}
NAMES |= {"data": data, "models": models, "tasks": tasks, "frameworks": frameworks}
QUICK = [
    *(f"course.{name}" for name in course.__all__ if inspect.isfunction(getattr(course, name))),
    *(f"course.panes.{name}" for name in course.panes.__all__),
    *(f"course.spreads.{name}" for name in ("bands", "cloud")),
    *(f"experiments.{name}" for name in experiments.__all__ if inspect.isfunction(getattr(experiments, name))),
    *(f"data.{name}" for name in ("digits", "speeches", "pad_speeches", "nuclei", "co2")),
    *(f"data.{name}" for name in ("peer_benchmark", "batch_size_sweep")),
    *(f"models.{name}" for name in ("mlp", "segmenter", "Transformer")),
    *(f"tasks.{name}" for name in ("Task", *tasks.BUNDLED)),
    "experiments.schemes",
]
SLOW = ["course.playground", "experiments.Workers", "frameworks.run_trainer"]


@pytest.mark.parametrize(
    "name", [*(name for name in QUICK if name not in SLOW), *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)]
)
def test_has_an_example_that_runs(name, tmp_path, monkeypatch):
    if name.startswith("frameworks"):
        pytest.importorskip("transformers", reason="python3 start.py install peers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(experiments.Workers, "close_all", lambda: None)  # `start` would end other tests' ranks
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(eval(name, dict(NAMES))), NAMES, name, None, 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed
