"""Check every script in a cases folder, each in a fork of one warm process, and print the results as JSON.

python tests/check/run_cases.py FOLDER [--score]
"""

import importlib
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from accumlab.cli import main


def check(script):
    with tempfile.TemporaryDirectory() as folder:
        report, log = Path(folder, "report.json"), Path(folder, "log")
        if not (pid := os.fork()):
            status = 99
            try:
                os.chdir(folder)
                output = os.open(log, os.O_WRONLY | os.O_CREAT)
                os.dup2(output, 1)
                os.dup2(output, 2)
                status = main(["check", "--json", str(report), str(script)])
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return {
            "status": status,
            "output": log.read_text(),
            **(json.loads(report.read_text()) if report.exists() else {}),
        }


def run(folder):
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()  # loads the modules that every script would load
    cases = json.loads((folder / "cases.json").read_text())
    runnable = [case for case in cases if all(map(importlib.util.find_spec, case["needs"]))]
    for case in sorted(runnable, key=lambda case: len(case["needs"])):
        for name in case["needs"]:
            importlib.import_module(name)
        yield case, check(folder / case["file"])


def score(results):
    totals = dict.fromkeys(["faults", "named", "at a listed line", "correct", "with an error", "with a warning"], 0)
    for case, result in results:
        found = result.get("findings", [])
        hits = [finding for finding in found if finding["kind"] == case["kind"]]
        extra = [finding for finding in found if finding["kind"] not in (case["kind"], *case["also"])]
        located = any(finding["line"] in case["lines"] for finding in hits)
        severities = {finding["severity"] for finding in found}
        if case["kind"]:
            counted = {"faults": True, "named": bool(hits), "at a listed line": located}
        else:
            counted = {
                "correct": True,
                "with an error": "error" in severities,
                "with a warning": "warning" in severities,
            }
        for name, counts in counted.items():
            totals[name] += counts
        if extra or result["status"] > 1 or case["kind"] and not located or " failed " in str(result.get("not_judged")):
            print(f"--- {case['file']}: expected {case['kind']} at {case['lines']}\n{result['output'][-1200:]}")
    print(totals)


if __name__ == "__main__":
    results = run(Path(sys.argv[1]).resolve())
    if "--score" in sys.argv:
        score(results)
    else:
        print(json.dumps({case["file"]: result for case, result in results}))
