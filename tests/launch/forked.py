"""Start a program as a fork of the tests' process, which has torch loaded. That saves seconds for each run.

The launcher, the protection and the tool are the real ones. Tests of how Python starts and finds a script don't use it.
"""

import contextlib
import faulthandler
import json
import multiprocessing
import os
import runpy
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from accumlab.cli import main
from accumlab.tools.launch import child, program
from tests.check.run_cases import two_ranks

CAN_FORK = sys.platform == "linux" and not torch.cuda.is_available()  # with a GPU, autograd refuses to run in a fork
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@contextlib.contextmanager
def programs_in_forks():
    torch.optim.SGD([torch.zeros(1)]).step()  # loads the modules that every fork would load
    with mock.patch.object(program, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": _start})):
        yield


def accumlab_command(folder, *arguments):
    """Return what `subprocess.run` would for this `accumlab` command."""
    with tempfile.TemporaryDirectory() as logs:
        out, err = Path(logs, "out"), Path(logs, "err")
        with (
            out.open("a", encoding="utf-8", buffering=1) as stdout,
            err.open("a", encoding="utf-8", buffering=1) as stderr,
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            contextlib.chdir(folder),
            programs_in_forks(),
        ):
            try:
                status = main(arguments)
            except SystemExit as exited:
                status = exited.code
        return subprocess.CompletedProcess(arguments, status, out.read_text("utf-8"), err.read_text("utf-8"))


def _start(command, **options):
    options = {"stdout": sys.stdout, "stderr": sys.stderr} | options
    if not CAN_FORK or "env" not in options:
        return subprocess.Popen(command, **options)
    python, *words = shlex.split(command) if options["shell"] else command
    assert python == sys.executable
    main = _run_as_torchrun if words[: len(TORCHRUN)] == TORCHRUN else _run_as_python
    fork = multiprocessing.get_context("fork").Process(target=main, args=(words, options))
    fork.start()
    return SimpleNamespace(pid=fork.pid, poll=lambda: fork.exitcode, kill=fork.kill, wait=fork.join)


def _run_as_torchrun(words, options):
    """End as soon as one rank has failed, as torchrun does."""
    for variables in two_ranks():
        if not os.fork():
            _run_as_python(words[len(TORCHRUN) :], options | {"env": options["env"] | variables})
    os._exit(int(bool(os.wait()[1] or os.wait()[1])))


def _run_as_python(words, options):
    if options["stderr"] == subprocess.STDOUT:
        sys.stdout = sys.stderr = open(options["stdout"].fileno(), "w", encoding="utf-8", buffering=1)  # noqa: SIM115
    faulthandler.disable()
    vars(sys).pop("last_value", None)  # pytest leaves a failed test's error there
    os.environ.update(options["env"])
    child.start(**json.loads(os.environ[child.VARIABLE]))
    sys.argv, status = words, 0
    try:
        runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
    except SystemExit as exited:
        status = exited.code or 0
    except Exception as error:
        sys.last_value, status = error, 1
        sys.excepthook(type(error), error, error.__traceback__)
    os._exit(status)
