"""The scripts that are modelled on public bug reports, with default options. tests/check/README.md describes them."""

import json
import runpy
import sys
from pathlib import Path

import pytest

import accumlab
from accumlab.tools.verifier.commands import verify_commands
from tests.launch.forked import programs_in_forks
from tests.verify.test_commands import PYTHON, TORCHRUN

FOLDER = Path(__file__).parents[1] / "check" / "reports"
CASES = [case for case in json.loads((FOLDER / "cases.json").read_text()) if case["whole_args"]]
pytestmark = pytest.mark.filterwarnings("ignore")


def verdict_on(script, case, monkeypatch):
    def run(arguments):
        monkeypatch.setattr(sys, "argv", [str(script), *arguments])
        try:
            runpy.run_path(str(script), run_name="__main__")
        finally:
            if accelerate := sys.modules.get("accelerate"):
                accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
                accelerate.state.GradientState._reset_state()

    if case["ranks"] == 1:
        return accumlab.verify(lambda: run(case["whole_args"]), lambda: run(case["split_args"]))
    whole, split = (" ".join([f'"{script}"', *case[key]]) for key in ("whole_args", "split_args"))
    with programs_in_forks():
        return verify_commands(f"{PYTHON} {whole}", f"{TORCHRUN} {split}")


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, id=c["name"], marks=[pytest.mark.slow, pytest.mark.torchrun] * (c["ranks"] > 1)) for c in CASES],
)
def test_a_fault_that_changes_training_is_different_and_its_twin_is_the_same(case, monkeypatch):
    for library in case["needs"]:
        pytest.importorskip(library, reason="python3 start.py install peers")
    verdict_on(FOLDER / "fixed" / f"{case['name']}.py", case, monkeypatch).assert_same()
    if case["shows_in"]:
        result = verdict_on(FOLDER / "faulty" / f"{case['name']}.py", case, monkeypatch)
        assert result.verdict == "different", result
