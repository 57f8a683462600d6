"""The labelled scripts. `cases` shaped the rules; `fresh_cases` were written blind, and scored before any change."""

import importlib.util
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CASES = [
    (folder.parent, case)
    for folder in sorted(HERE.glob("*cases/**/cases.json"))
    for case in json.loads(folder.read_text())
]


@cache
def results(folder):
    done = subprocess.run([sys.executable, str(HERE / "run_cases.py"), str(folder)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("folder", "case"), CASES, ids=[f"{folder.name}/{case['file']}" for folder, case in CASES])
def test_case(folder, case):
    if not all(map(importlib.util.find_spec, case["needs"])):
        pytest.skip("needs the peers extra")
    result = results(folder)[case["file"]]
    kinds = [finding["kind"] for finding in result["findings"]]
    assert result["status"] == bool(case["kind"]), result["output"]
    assert not [note for note in result["not_judged"] if " failed " in note]
    assert set(kinds) <= {case["kind"], *case["also"]}, result["output"]
    if case["kind"]:
        (finding,) = (finding for finding in result["findings"] if finding["kind"] == case["kind"])
        assert Path(finding["file"]) == folder / case["file"] and finding["line"] in case["lines"]
        assert (HERE.parents[1] / "notebooks" / f"{finding['lesson']}.ipynb").is_file()
