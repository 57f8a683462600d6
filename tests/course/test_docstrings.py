"""What a learner reads on pressing Shift-Tab: each documented function and method has an example that runs."""

import doctest
import inspect
import re

import pytest
import torch

import accumlab
from accumlab import course, experiments
from accumlab.course import frameworks
from accumlab.experiments import data, models, tasks
from accumlab.graph import Snapshot
from accumlab.memory import MemoryTrace

NAMES = {"accumlab": accumlab, "torch": torch, "course": course, "experiments": experiments}
NAMES |= {"data": data, "models": models, "tasks": tasks, "frameworks": frameworks}
# The methods that the manual documents.
METHODS = {
    Snapshot: ("by_module", "svg"),
    MemoryTrace: ("by_module", "timeline_of", "plot", "plot_modules"),
    experiments.Comparison: ("save",),
    experiments.Forecast: ("peak_bytes", "parts", "largest_micro_batch"),
    experiments.Workers: ("run", "close"),
    course.Panel: ("picture",),
    course.Steps: ("save",),
}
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
    assert_examples_run(eval(name, dict(NAMES)))


@pytest.mark.parametrize("owner", METHODS, ids=lambda owner: owner.__name__)
def test_a_documented_method_explains_its_arguments_and_has_an_example(owner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    to_run = set()
    for name in METHODS[owner]:
        method = getattr(owner, name)
        prose = inspect.getdoc(method).partition(">>>")[0]
        in_backticks = re.findall(r"\w+", " ".join(re.findall("`(.+?)`", prose)))
        assert set(inspect.signature(method).parameters) - {"self"} <= set(in_backticks), name
        with_example = [each for each in (method, owner) if f".{name}(" in inspect.getdoc(each).partition(">>>")[2]]
        assert with_example, f"neither {name} nor its class has an example that calls it"
        to_run.add(with_example[0])
    for documented in to_run - {experiments.Workers}:  # starting ranks is slow, so that one runs with SLOW
        assert_examples_run(documented)


def assert_examples_run(documented):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(documented), NAMES, documented.__name__, None, 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed
