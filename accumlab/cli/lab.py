"""`accumlab lab`: copy the lessons, and open them."""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path
from typing import Any

from accumlab._files import bundled, write_atomically
from accumlab._text import plural

FIRST_LESSON = "00_start_here.ipynb"


def add_commands(commands: Any) -> None:
    text = "Copy the lessons to DIR, never over a file that is there, and open JupyterLab. Other options go to it."
    parser = commands.add_parser("lab", help="copy the lessons and open JupyterLab", description=text)
    parser.add_argument("folder", nargs="?", default="accumlab-lessons", metavar="DIR", help="default: %(default)s")
    parser.add_argument("--copy-only", action="store_true", help="don't open JupyterLab")
    parser.add_argument("--fresh", metavar="NN", help="put lesson NN back as published, and keep yours beside it")
    parser.set_defaults(run=run)


def join_values(words: list[str]) -> list[str]:
    """Turn `--port 8888` into `--port=8888`, so that the value isn't taken for the folder."""
    joined = words[:1]
    for word in words[1:]:
        if not word.startswith("-") and _takes_a_value(joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _takes_a_value(word: str) -> bool:
    """Return whether an option takes a value. All of JupyterLab's options do, except those in its `flags`."""
    if word == "--fresh":
        return True
    if not word.startswith("-") or "=" in word or word in ("--copy-only", "--help", "-h", "--"):
        return False
    if importlib.util.find_spec("jupyterlab") is None:
        return False
    from jupyterlab.labapp import flags

    return word.lstrip("-") not in flags


def copy_lessons(folder: Path) -> tuple[int, int]:
    """Return how many files were copied, and how many were there already."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; name a folder for the lessons")
    folder.mkdir(parents=True, exist_ok=True)
    sources = [path for path in bundled("notebooks").iterdir() if path.suffix in (".ipynb", ".py")]
    missing = [source for source in sources if not os.path.lexists(folder / source.name)]
    for source in missing:
        write_atomically(folder / source.name, published(source))  # a partial copy would look like a learner's edit
    return len(missing), len(sources) - len(missing)


def published(lesson: Path) -> bytes:
    """Return a lesson as published. In a clone that is the committed file, since a learner may have edited theirs."""
    if (lesson.parents[1] / ".git").exists() and shutil.which("git"):
        shown = subprocess.run(["git", "show", f"HEAD:./{lesson.name}"], cwd=lesson.parent, capture_output=True)
        if shown.returncode == 0:
            return shown.stdout
    return lesson.read_bytes()


def restore_lesson(folder: Path, prefix: str) -> str:
    """Put a lesson back as it was published, keep the learner's version, and return what was done in words."""
    lessons = sorted(bundled("notebooks").glob("*.ipynb"))
    found = [lesson for lesson in lessons if lesson.name.startswith(prefix.zfill(2))]
    if len(found) != 1:
        raise ValueError(f"there is no one lesson {prefix!r}; give its number, such as 03, `puzzles` or `playground`")
    path, content = folder / found[0].name, published(found[0])
    if path.read_bytes() == content:
        return f"{path.name} is as it was published."
    kept = next(name for n in count(1) if not os.path.lexists(name := path.with_stem(f"{path.stem}_yours_{n}")))
    write_atomically(kept, path.read_bytes())
    write_atomically(path, content)
    return f"{path.name} is now as it was published, and your version is {kept.name}."


def run(options: argparse.Namespace) -> int:
    for argument in options.passed_on:
        if not argument.startswith("-"):
            raise ValueError(f"can't place {argument!r}: name one folder, and give each option at most one value")
    folder = Path(options.folder).expanduser().resolve()
    copied, kept = copy_lessons(folder)
    if folder != bundled("notebooks"):
        summary = f"Copied {plural(copied, 'file')} to {folder}; left {kept} that were there as they are."
        print(summary, flush=True)
    if options.fresh:
        print(restore_lesson(folder, options.fresh), flush=True)
    if options.copy_only:
        return 0
    if importlib.util.find_spec("jupyterlab") is None:
        raise ValueError("JupyterLab is not installed; install accumlab with its dependencies to open the lessons")

    defaults = {
        "--ip": "127.0.0.1",
        "--LabApp.default_url": f"/lab/tree/{FIRST_LESSON}",
        "--ServerApp.root_dir": folder,
        # The course needs no network, so JupyterLab's own requests are turned off too.
        "--LabApp.extension_manager": "readonly",
        "--LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    }
    given = {argument.partition("=")[0] for argument in options.passed_on}
    command = [sys.executable, "-m", "jupyterlab", *options.passed_on]
    command += [f"{name}={value}" for name, value in defaults.items() if name not in given]
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in given:
        command.append("--allow-root")  # containers and rented GPU boxes have no other user
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    server = subprocess.Popen(command, cwd=folder, env={**os.environ, "PATH": path})
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # JupyterLab gets Ctrl-C too, and asks before it stops
    signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    return 2 if server.wait() else 0
