"""How often `accumlab verify` is right, and what it costs.

python benchmarks/verify.py                      time and memory
python benchmarks/verify.py FOLDER [NAME ...]    score a folder laid out as tests/check/reports is
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import psutil
from timing import medians, report

from accumlab._text import format_error, text_table
from accumlab.tools.verifier.commands import verify_commands

PYTHON = shlex.quote(sys.executable)
LANGUAGE_MODEL = f"{PYTHON} {shlex.quote(str(Path(__file__).parents[1] / 'tests/verify/programs/language_model.py'))}"
SIZES = {
    "0.1 million parameters": ("--width 64 --layers 2", 32, 5),  # its arguments, its batch, and rounds to time
    "101 million parameters": ("--width 1024 --layers 8", 16, 1),
}


def score(folder, names):
    tally = Counter()
    for case in json.loads((folder / "cases.json").read_text()):
        if names and case["name"] not in names or case["whole_args"] is None:
            continue
        launcher = (
            f"{PYTHON} -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={case['ranks']}"
        )
        for twin in ("faulty", "fixed"):
            script = str(folder / twin / f"{case['name']}.py")
            whole = f"{PYTHON} {shlex.join([script, *case['whole_args']])}"
            split = f"{launcher if case['ranks'] > 1 else PYTHON} {shlex.join([script, *case['split_args']])}"
            result = verify_commands(whole, split)
            group = "repaired" if twin == "fixed" else "shows" if case["shows_in"] else "labelled as not showing"
            tally[group, result.verdict] += 1
            said = result.differences[0].message if result.differences else result.reason
            print(case["name"], group, result.verdict, said or format_error(max(result.errors)), sep=" | ")
    verdicts = ["different", "same", "undecided"]
    groups = sorted({group for group, _ in tally})
    print(text_table(["", *verdicts], [[group, *(str(tally[group, word]) for word in verdicts)] for group in groups]))

    def share(group, verdict):
        return tally[group, verdict] / max(1, sum(tally[group, word] for word in verdicts))

    return report(
        [
            ['faults called "same"', tally["shows", "same"], 0, ""],
            ['repaired twins called "different"', tally["repaired", "different"], 0, ""],
            ["faults left undecided", 100 * share("shows", "undecided"), 10, "%"],
            ["repaired twins left undecided", 100 * share("repaired", "undecided"), 10, "%"],
        ]
    ) or int(tally["shows", "same"] + tally["repaired", "different"] > 0)


def run(command, peaks, scratch):
    """Adds the peak of all its processes' resident memory to `peaks`."""
    environment = {**os.environ, "TMPDIR": scratch}
    process = psutil.Popen(command, shell=True, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        try:
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{command} exited with status {process.returncode}")
    peaks.append(peak)


def costs():
    rows = []
    for name, (arguments, batch, rounds) in SIZES.items():
        whole = f"{LANGUAGE_MODEL} {arguments} --steps 3 --batch {batch}"
        split = f"{LANGUAGE_MODEL} {arguments} --steps 3 --batch {batch // 4} --accum 4"
        verify = f"{PYTHON} -m accumlab verify {shlex.join([whole, split])}"
        plain_peaks, verify_peaks = [], []
        with tempfile.TemporaryDirectory() as scratch:
            contenders = [(f"{whole} && {split}", plain_peaks), (verify, verify_peaks)]
            plain, verified = medians([partial(run, *contender, scratch) for contender in contenders], rounds)
            left = len(list(Path(scratch).glob("accumlab*")))
        rows += [
            [f"{name}: time, against {plain:.1f} s for both commands", verified / plain, 2, "×"],
            [
                f"{name}: peak memory, against {max(plain_peaks) / 1e9:.2f} GB",
                max(verify_peaks) / max(plain_peaks),
                1.5,
                "×",
            ],
        ]
        if left:
            sys.exit("verify left its temporary folder behind")
    return report(rows)


if __name__ == "__main__":
    sys.exit(score(Path(sys.argv[1]), sys.argv[2:]) if sys.argv[1:] else costs())
