"""Option types that the commands share. An output file may replace only an earlier output of the same kind."""

import argparse
import io
import json
import math
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from accumlab._files import write_atomically

PLOT = "plot"
PLOT_MARK = "Plotted by accumlab"  # in a plot's metadata
LARGEST_OUTPUT = 200e6  # bytes; a larger file is taken not to be an earlier output, without being read


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)  # an abbreviation would break when a flag is added

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"accumlab: {message} (see `{self.prog} --help`)\n")


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def positives(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def above_zero(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def size_in_bytes(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(i?)b", text.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB, 24GB or 80GiB")
    return float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1)


def add_json(parser: argparse.ArgumentParser, kind: str) -> None:
    parser.add_argument("--json", type=partial(_output_file, kind=kind), metavar="FILE", help="also save the result")


def plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"can't tell the format of {text}; end the name in .png, .svg or .pdf")
    return _output_file(text, PLOT)


def save_plot(figure: Any, path: Path) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=150, metadata={"Creator": PLOT_MARK})
    write_atomically(require_replaceable(path, PLOT), buffer.getvalue())


def require_replaceable(path: Path, kind: str) -> Path:
    """Return `path`, or raise ValueError if it holds anything but an earlier output of this `kind`.

    Call this again just before writing, because the user's program may have created the file in the meantime.
    """
    if path.is_file() and path.stat().st_size and not _is_of_kind(path, kind):
        what = "a plot by accumlab" if kind == PLOT else f"the JSON of an earlier `accumlab {kind}`"
        raise ValueError(f"won't replace {path}, which is not {what}; name another file for the output")
    return path


def _is_of_kind(path: Path, kind: str) -> bool:
    if path.stat().st_size > LARGEST_OUTPUT:
        return False
    if kind == PLOT:
        return PLOT_MARK.encode() in path.read_bytes()
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    return isinstance(document, dict) and document.get("kind") == kind and "format" in document


def _output_file(text: str, kind: str) -> Path:
    """Check a path before a long run, and make it absolute, because a user's task may change folder."""
    path = Path(text).expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"can't write {text}: name a file in a folder that exists and is writable")
    try:
        return require_replaceable(path, kind)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
