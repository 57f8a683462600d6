"""Check every script in a folder, each in a fork of one warm process.

python tests/check/run_cases.py FOLDER ...        print each script's report, as JSON
python tests/check/run_cases.py FOLDER --score    print those that are not as their comments say, and the totals
"""

import ast
import gc
import importlib
import importlib.util
import json
import os
import re
import signal
import socket
import sys
import tempfile
import traceback
import types
from collections import Counter
from pathlib import Path

import torch

from accumlab.tools.checker import Report, commands
from accumlab.tools.checker.log import Log
from accumlab.tools.launch.mailbox import Mailbox
from accumlab.tools.launch.program import Ending

PEERS = ("accelerate", "transformers", "lightning")


def needs(script):
    return [name for name in PEERS if re.search(rf"^(from|import) {name}\b", script.read_text(), re.M)]


def imports_of_peers(script):
    """Transformers loads a class only when it is named, which would take seconds in each fork."""
    imports = (node for node in ast.parse(script.read_bytes()).body if isinstance(node, ast.Import | ast.ImportFrom))
    return "\n".join(line for line in map(ast.unparse, imports) if line.split()[1].startswith(PEERS))


def marks(script, pattern):
    """The lines that end in such a comment, each with what the comment names."""
    found = (re.search(pattern, line) for line in script.read_text().splitlines())
    return [(number, *match.groups()) for number, match in enumerate(found, 1) if match]


def expected(script):
    return marks(script, r"  # expect: ([\w-]+)$")


def listed(script):
    return [number for (number,) in marks(script, r"  # fault$")]


def start(script, folder, environment, main):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(300)
        os.chdir(folder)
        os.environ.update(environment)
        output = os.open(f"log{environment.get('RANK', 0)}", os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        main(script, folder)
    finally:
        os._exit(99)


def under_the_checker(script, folder):
    with commands.watching(Mailbox(folder)):
        os._exit(run_as_main(script))


def run_as_main(script):
    sys.argv, sys.modules["__main__"] = [str(script)], types.ModuleType("__main__")
    try:
        exec(compile(script.read_bytes(), script, "exec"), vars(sys.modules["__main__"]))
    except Exception as error:
        sys.last_value = error
        traceback.print_exc()
    return int(hasattr(sys, "last_value"))


def has_ranks(script):
    return "init_process_group" in script.read_text()


def two_ranks():
    """Return the variables that torchrun would set for each rank."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "TORCHELASTIC_RUN_ID": "none"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return [{**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


def in_forks(script, folder, main):
    """Call `main` in one fork for each rank, and return the worst status that it exits with."""
    environments = two_ranks() if has_ranks(script) else [{}]
    pids = [start(script, folder, environment, main) for environment in environments]
    return max((os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids), key=abs)


def check(script):
    with tempfile.TemporaryDirectory() as folder:
        status = in_forks(script, folder, under_the_checker)
        ending = Ending(status, f"exited with status {status}" if status else "", Mailbox(folder).reports())
        checked = commands.fill_in(Report(Log()), ending)
        checked.report.save(report := Path(folder, "report.json"))
        output = f"{Path(folder, 'log0').read_text()}\n{checked.report}"
        return {"status": checked.status, "output": output, **json.loads(report.read_text())}


def run(folders, each=check):
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()  # loads the modules that every script would load
    importlib.import_module("accumlab.tools.checker.record")
    scripts = [script for folder in folders for script in Path(folder).resolve().rglob("*.py")]
    for script in sorted(scripts, key=lambda script: (len(needs(script)), script)):
        if all(map(importlib.util.find_spec, needs(script))):
            exec(imports_of_peers(script), {})
            gc.freeze()  # a collection in the fork would copy every page of the heap
            yield script, each(script)


def outcome(script, result):
    found = result["findings"]
    own = [(finding["line"], finding["kind"]) for finding in found if Path(finding["file"]) == script]
    if expected(script) or listed(script):
        if own and sorted(own) == expected(script) or any(line in listed(script) for line, _ in own):
            return "faulty: named at its line"
        return "faulty: named elsewhere" if found else f"faulty: {result['verdict']}"
    return f"right: {min(finding['severity'] for finding in found) if found else result['verdict']}"


def score(results):
    totals = Counter()
    for script, result in results:
        totals[what := outcome(script, result)] += 1
        if what not in ("faulty: named at its line", "right: clean"):
            said = [f"{finding['line']}: {finding['kind']}: {finding['message']}" for finding in result["findings"]]
            print(f"{script.parent.name}/{script.name}: {what}", *said, *result.get("not_judged", ()), sep="\n    ")
    print(*(f"{number:4} {what}" for what, number in sorted(totals.items())), sep="\n")


if __name__ == "__main__":
    results = run([word for word in sys.argv[1:] if word != "--score"])
    if "--score" in sys.argv:
        score(results)
    else:
        print(json.dumps({str(script): result for script, result in results}))
