"""The manual's Python examples run, and its links resolve."""

import doctest
import importlib
import inspect
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

import accumlab
from accumlab import course, experiments
from accumlab.experiments import data
from accumlab.tools.checker import KINDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = {page: page.read_text(encoding="utf-8") for page in PAGES}
EXAMPLES = {page: found for page in PAGES if (found := re.findall(r"```python\n(.*?)```", TEXT[page], re.S))}


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    for library in ("accelerate", "lightning", "transformers") if page.name == "frameworks.md" else ():
        pytest.importorskip(library, reason="python3 start.py install peers")
    monkeypatch.chdir(tmp_path)
    assert any("assert " in example for example in EXAMPLES[page])
    namespace = {"__name__": "__main__"}
    for number, example in enumerate(EXAMPLES[page]):
        file = tmp_path / f"example_{number}.py"  # the player reads a function's source
        file.write_text(example, encoding="utf-8")
        exec(compile(example, file, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"]\((?!https://)([^)#]+)", TEXT[page])
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_public_name_and_kind_is_documented():
    manual = "".join(TEXT.values())
    names = [*accumlab.__all__, *experiments.__all__, *course.__all__, *KINDS]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []


def test_lesson_10_names_every_kind():
    lesson = (ROOT / "notebooks/10_check_your_own_loop.ipynb").read_text(encoding="utf-8")
    assert [kind for kind in KINDS if f"`{kind}`" not in lesson] == []


def test_the_readmes_scores_against_the_frameworks_are_those_of_the_stored_run():
    exact = Counter(
        loop
        for row in data.peer_benchmark()["errors"].values()
        for loop, e in row.items()
        if e is not None and e < 1e-10
    )
    quoted = re.search(
        r"in all (\d+) of the benchmark's.*Dividing by N is exact in (\d+) .*Trainer is exact in (\d+), "
        r"and Accelerate in (\d+), or in (\d+)",
        " ".join(TEXT[ROOT / "README.md"].split()),
    )
    loops = ["accumlab", "÷ N", "Transformers Trainer", "Accelerate, basic", "Accelerate, counting"]
    assert list(map(int, quoted.groups())) == [exact[loop] for loop in loops] and exact["Lightning"] == exact["÷ N"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_accumlab_is_still_exact_in_each_situation_of_that_run(ranks, monkeypatch):
    pytest.importorskip("transformers", reason="python3 start.py install peers")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    peers = importlib.import_module("peers")
    situations = peers.situations()
    assert situations.keys() == data.peer_benchmark()["errors"].keys()
    with experiments.Workers(ranks, "cpu") as workers:
        for name in (name for name, situation in situations.items() if situation.ranks == ranks):
            assert max(workers.run(peers.error, "accumlab", name)) < 1e-10, name


@pytest.mark.parametrize("name", [name for name in accumlab.__all__ if name.islower() and name[0] != "_"])
def test_a_public_functions_docstring_has_an_example_that_runs(name):
    names = {"accumlab": accumlab, "torch": torch}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(accumlab, name)), names, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed
