"""Turn what the user typed into a command: a list of words, or a string for the shell."""

import importlib.machinery
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from accumlab.tools.launch import notebook

Command = str | list[str]
_WORD = r"""(?:[^\s;&|<>()'"]|'[^']*'|"[^"]*")+"""
_ASSIGNMENT = re.compile(rf"(?<![^\s;&(])(\w+)=({_WORD})")
_PYTHONPATH = re.compile(r"(?<![^\s;&(])PYTHONPATH=")
# A continued line, a comment, a descriptor's copy such as `2>&1`, an output, another operator, or a word.
_TOKEN = re.compile(rf"\\\n|(?<!\S)#.*|\d?>&[\d-]|(?P<output>\d?>[>|&]?)|(?P<operator>[|;&<()\n])|(?P<word>{_WORD})")


def parse(words: Sequence[str], is_module: bool = False) -> Command:
    """Take a script, a notebook, a module's name or any program with its arguments, as words or as one string."""
    first, *arguments = words
    if is_module:
        _require_module(first)
        return [sys.executable, "-m", *words]
    if re.search(r"\s", first) and not os.path.exists(first):
        if arguments:
            raise ValueError(f"can't place {arguments[0]!r}; put accumlab's options first, and all else in the quotes")
        return for_the_shell(first)
    if _ASSIGNMENT.match(first) and not os.path.exists(first):
        variable, _, value = first.partition("=")
        rest = parse(arguments) if arguments else []
        return f"{variable}={_join([value])} {rest if isinstance(rest, str) else _join(rest)}"
    return [*_program(first), *arguments]


def for_the_shell(text: str) -> str:
    """Return a shell command in which a script that is named without its interpreter runs under this Python."""
    first = re.match(rf"\s*({_WORD})", text)
    if first and _unquote(first[1]).lower().endswith((".py", ".ipynb")):
        return _join(_program(_unquote(first[1]))) + text[first.end() :]
    return text


def variables_set_by(command: Command) -> dict[str, str]:
    found = _ASSIGNMENT.findall(command if isinstance(command, str) else _join(command))
    return {name: os.path.expandvars(_unquote(value)) for name, value in found}


def with_first_on_python_path(command: Command, folder: Path) -> Command:
    """Put `folder` first in any PYTHONPATH that the command sets, or the program would run without the tool."""
    if not isinstance(command, str):  # as in `env PYTHONPATH=src python train.py`
        return [_PYTHONPATH.sub(lambda found: f"{found[0]}{folder}{os.pathsep}", word) for word in command]
    if sys.platform == "win32":  # `set PYTHONPATH=src && ...`, in which quotes would become part of the value
        return re.sub(r'(?i)\bset\s+"?PYTHONPATH=', lambda found: f"{found[0]}{folder};", command)
    return _PYTHONPATH.sub(lambda found: found[0] + shlex.quote(f"{folder}{os.pathsep}"), command)


def with_output_files(command: Command, redirect: Callable[[str], str]) -> Command:
    """Give the files after `>` and `tee` the paths that `redirect` returns. The shell opens those, and not Python."""
    is_in_tee = is_after_output = False

    def replace(token: re.Match[str]) -> str:
        nonlocal is_in_tee, is_after_output
        word = _unquote(token["word"] or "")
        is_a_file = word and (is_after_output or is_in_tee and not word.startswith("-"))
        path = os.path.expanduser(os.path.expandvars(word))
        is_unknown = re.search(r"[$`]", path) or not os.path.isdir(os.path.dirname(path) or os.curdir)
        if is_a_file and is_unknown or is_in_tee and token[0] == "(":
            raise ValueError(
                f"can't protect the file at `{token[0]}`, because only the shell knows where it is; leave that output "
                "out of the command, or pass --allow-writes"
            )
        is_in_tee = not token["operator"] and (is_in_tee or os.path.basename(word) == "tee")
        is_after_output = bool(token["output"])
        return _join([redirect(path)]) if is_a_file else token[0]

    return _TOKEN.sub(replace, command) if isinstance(command, str) else command


def _program(name: str) -> list[str]:
    path = Path(name)
    suffix = path.suffix.lower()
    if suffix not in (".py", ".ipynb") and (found := shutil.which(name)):
        return [found]
    if not path.exists():
        raise ValueError(f"can't run {name}: there is no such file or program")
    if path.is_dir() and not (path / "__main__.py").is_file():
        raise ValueError(f"{name} is a folder without a __main__.py; name the script to run")
    if suffix == ".sh":
        raise ValueError(f"{name} is a shell script; write `bash {name}`")
    if suffix == ".ipynb":
        notebook.code_cells(path)  # so that a damaged file is refused in one line
        return [sys.executable, "-m", notebook.__name__, name]
    return [sys.executable, name]


def _require_module(name: str) -> None:
    top = name.partition(".")[0]
    if not top or not (importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)):
        raise ValueError(f"there is no module {name!r}; run from the folder that holds it, or install it")


def _unquote(word: str) -> str:
    return re.sub(r"""'([^']*)'|"([^"]*)\"""", lambda found: found[1] or found[2] or "", word)


def _join(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
