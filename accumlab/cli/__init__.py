"""The `accumlab` command. Exit status: 0 fine, 1 `check` or `verify` found something, 2 could not run or tell."""

import importlib
import io
import sys
from collections.abc import Sequence

from accumlab._version import __version__
from accumlab.cli import lab
from accumlab.cli.options import Parser

# The commands that start without importing torch, and the module that defines each.
TORCH_FREE_COMMANDS = {"lab": ["lab"], "verify": ["tools"], "check": ["tools"]}


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a character that the console lacks must not fail a run
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = Parser(prog="accumlab", description="Lessons, experiments and a loop checker for gradient accumulation.")
    parser.add_argument("--version", action="version", version=f"accumlab {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    # The experiments load torch, which takes seconds.
    for name in TORCH_FREE_COMMANDS.get("".join(words[:1]), ["lab", "tools", "experiments"]):
        importlib.import_module(f"{__name__}.{name}").add_commands(commands)
    options, unknown = parser.parse_known_args(lab.join_values(words) if words[:1] == ["lab"] else words)
    if unknown and options.command != "lab":
        advice = "; put each command in quotes" if options.command == "verify" else ""
        parser.error(f"unrecognised arguments: {' '.join(unknown)}{advice}")
    options.passed_on = unknown
    try:
        return options.run(options)
    except (ValueError, OSError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)) as error:
        print(f"accumlab: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\naccumlab: interrupted", file=sys.stderr)
        return 2
