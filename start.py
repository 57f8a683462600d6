#!/usr/bin/env python3
"""Set up the course in .venv, and open it.

python3 start.py                    open JupyterLab on lesson 00 (options go to JupyterLab)
python3 start.py test [ARGS]        run the package's tests and every notebook (arguments go to pytest)
python3 start.py book [NN ...]      run the lessons, and build them and the manual into a static site
python3 start.py refresh [NN ...]   rerun lessons, and store their outputs
python3 start.py install [EXTRA]    only set up, with extras such as lint
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# The first that has a wheel here is installed: 2.16 serves Python 3.15, and 2.11 serves macOS before 14.
TORCHES = ("2.13.0", "2.16.0", "2.11.0")
PROGRAMS = {
    "test": ("-m", "pytest", "-n2", "--dist=loadgroup"),
    "book": ("-m", "book"),
    "refresh": ("-m", "scripts.refresh_lessons"),
}
LESSONS = "accumlab-lessons"
UNFINISHED = VENV / "accumlab-installing"
# Run inside .venv. Prints the packages that an interrupt left without all their files.
FIND_DAMAGED = """
import importlib.metadata as m, pathlib, shutil, sysconfig
for folder in pathlib.Path(sysconfig.get_path("purelib")).glob("*.dist-info"):
    if not (folder / "RECORD").exists() or not (folder / "INSTALLER").exists():
        shutil.rmtree(folder)
        print(folder.name)
"""


def say(text: str) -> None:
    print(f"accumlab: {text}", flush=True)


def works(*arguments: str) -> bool:
    try:
        return subprocess.run([str(PYTHON), *arguments], capture_output=True, check=False).returncode == 0
    except OSError:
        return False


def step(what: str, *command: str) -> None:
    say(what)
    if subprocess.run(command, cwd=ROOT, check=False).returncode:
        sys.exit(f"accumlab: that step failed ({what}). Fix the cause shown above, and run this command again.")


def ask_pip_for_torch() -> str:
    """pip lists only the versions that have a wheel for this Python and system, and downloads none of them."""
    command = [str(PYTHON), "-m", "pip", "index", "versions", "torch"]
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return answer.stdout + answer.stderr


def choose_torch() -> str:
    answer = ask_pip_for_torch()
    listed = re.search(r"^Available versions: (.*)", answer, re.M)
    if not listed and ("No matching distribution" not in answer or "Retrying" in answer):
        return TORCHES[0]  # pip couldn't tell, as when it is offline, and the install will say why
    offered = {version.strip().partition("+")[0] for version in listed[1].split(",")} if listed else set()
    for version in TORCHES:
        if version in offered:
            return version
    sys.exit(
        f"accumlab: pip finds no torch that the course runs on for Python {platform.python_version()} on "
        f"{platform.platform()}. Delete .venv and use a 64-bit Python 3.11 to 3.14 on Linux with glibc 2.28 or later, "
        "x86-64 Windows or Apple silicon (not under Rosetta), or open the lessons in Colab: see docs/install.md."
    )


def set_up(extras: list[str]) -> None:
    """A stamp is written only after an install has finished, so an interrupted one is simply run again."""
    extras = sorted({"peers", *extras})  # lessons 12 and 13 run Accelerate, Lightning and the Transformers Trainer
    fingerprint = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    stamps = [VENV / f"accumlab-{extra}.stamp" for extra in ("course", *extras)]
    stamped = all(stamp.exists() and stamp.read_text() == fingerprint for stamp in stamps)
    wanted = ("accumlab", "torch", "jupyterlab", "ipywidgets", "matplotlib", "torchviz", "pygraphviz")
    present = f"import importlib.metadata as m; [m.version(name) for name in {wanted}]"
    if stamped and not UNFINISHED.exists() and works("-I", "-c", present):
        return

    if UNFINISHED.exists() and works("-c", ""):
        step("picking up an install that was interrupted", str(PYTHON), "-I", "-c", FIND_DAMAGED)
    VENV.mkdir(exist_ok=True)
    UNFINISHED.touch()
    if not works("-m", "pip", "--version"):
        # No --clear: whatever the user has installed there stays.
        step("making .venv (Debian and Ubuntu need python3-venv for this)", sys.executable, "-m", "venv", str(VENV))
    pip = (str(PYTHON), "-m", "pip", "install")
    if works("-I", "-c", "import importlib.metadata as m; m.version('torch')"):
        say("keeping the torch that is in .venv")
    else:
        torch = f"torch=={choose_torch()}"
        step(f"installing {torch}, which takes a few minutes", *pip, torch)
    step("installing the course", *pip, "--editable", f".[{','.join(extras)}]")
    for stamp in stamps:
        stamp.write_text(fingerprint)
    UNFINISHED.unlink()


def hand_over(*arguments: str) -> int:
    """Run a program in .venv. Ctrl-C is that program's to handle: JupyterLab asks before it stops."""
    path = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", "")])
    child = subprocess.Popen([str(PYTHON), *arguments], cwd=ROOT, env={**os.environ, "PATH": path})
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    return child.wait()


def copy_lessons() -> None:
    """A learner works on copies. The first ones come from notebooks/ as it is, with any edits already made there."""
    if not (ROOT / LESSONS).exists() and (ROOT / "notebooks").is_dir():
        shutil.copytree(ROOT / "notebooks", ROOT / f"{LESSONS}.partial", dirs_exist_ok=True)
        (ROOT / f"{LESSONS}.partial").rename(ROOT / LESSONS)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is what an old Python gets to run)
        say(f"this is Python {sys.version.split()[0]}; run start.py with Python 3.11 or later")
        return 2
    command, rest = (arguments[0], arguments[1:]) if arguments else ("", [])
    if command in ("-h", "--help"):
        print(__doc__)
        return 0
    if command == "install":
        set_up(rest)
        return 0
    if command in PROGRAMS:
        set_up(["book" if command == "book" else "test"])
        return hand_over(*PROGRAMS[command], *rest)
    if command and not command.startswith("-"):
        say(f"unknown command {command!r}; choose from test, book, refresh, install, or give none to open the course")
        return 2
    set_up([])
    copy_lessons()
    return hand_over("-m", "accumlab", "lab", LESSONS, *arguments)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        say("interrupted; run the same command again to carry on")
        sys.exit(130)
