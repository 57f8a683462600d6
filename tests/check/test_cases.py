"""Whole scripts, each under `accumlab check`. README.md here says how they are labelled."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import nbformat
import pytest

from accumlab.tools.checker import KINDS
from accumlab.tools.checker.findings import Section
from tests.check.run_cases import expected, outcome

pytestmark = [pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"), pytest.mark.xdist_group("cases")]
HERE = Path(__file__).resolve().parent
LESSONS = HERE.parents[1] / "notebooks"
CASES = sorted((HERE / "cases").glob("*/*.py"))
REPORTS = json.loads((HERE / "reports" / "cases.json").read_text())


@cache
def results():
    command = [sys.executable, str(HERE / "run_cases.py"), HERE / "cases", HERE / "reports"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {Path(script): result for script, result in json.loads(done.stdout).items()}


def result_of(script):
    found = results()
    if script not in found:
        pytest.skip("needs the peers extra")
    assert found[script]["status"] == {"clean": 0, "findings": 1}.get(found[script]["verdict"], 2), found[script][
        "output"
    ]
    return found[script]


@pytest.mark.parametrize("script", CASES, ids=lambda script: f"{script.parent.name}/{script.stem}")
def test_a_case_gets_the_findings_that_its_comments_expect(script):
    result = result_of(script)
    found = sorted((finding["line"], finding["kind"]) for finding in result["findings"])
    assert found == expected(script), result["output"]
    assert all(Path(finding["file"]) == script for finding in result["findings"])


def test_every_kind_has_a_case():
    named = {kind for case in REPORTS for kind in case["kinds"]}
    assert named | {kind for script in CASES for _, kind in expected(script)} == KINDS.keys()


def test_most_right_loops_are_called_clean():
    verdicts = [results()[script]["verdict"] for script in CASES if script in results() and not expected(script)]
    assert verdicts.count("clean") >= 0.8 * len(verdicts)


@pytest.mark.parametrize("case", REPORTS, ids=lambda case: case["name"])
def test_a_reported_fault_that_one_run_shows_is_not_clean_and_its_twin_has_no_finding(case):
    faulty, fixed = (result_of(HERE / "reports" / folder / f"{case['name']}.py") for folder in ("faulty", "fixed"))
    assert faulty["verdict"] != "clean" or not case["one_run_shows_it"]
    assert sorted({finding["kind"] for finding in faulty["findings"]}) == case["kinds"]
    assert fixed["findings"] == []


def test_the_readmes_score():
    readme = " ".join((HERE.parents[1] / "README.md").read_text(encoding="utf-8").split())
    named, total = map(int, re.search(r"It names (\d+) of (\d+) faults", readme).groups())
    outcomes = [outcome(script, result_of(script)) for script in (HERE / "reports" / "faulty").glob("*.py")]
    assert (outcomes.count("faulty: named at its line"), len(outcomes)) == (named, total)


def test_every_lesson_and_section_that_a_finding_names_exists():
    assert all((LESSONS / f"{lesson}.ipynb").is_file() for _, lesson in KINDS.values())
    for lesson, heading in (section.value for section in Section):
        cells = nbformat.read(LESSONS / f"{lesson}.ipynb", 4).cells
        assert any(line.endswith(f"## {heading}") for cell in cells for line in cell.source.splitlines()), heading
