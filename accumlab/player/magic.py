"""`%%step_through`: record one notebook cell, and show the player."""

import linecache
import shlex
from itertools import count
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser
from IPython.display import display

from accumlab._shell import Cell, note_missing_error
from accumlab.player.recording import MOST_FRAMES, FrameRecorder
from accumlab.player.source import Source
from accumlab.player.steps import Steps

USAGE = "%%step_through [--frames N] [--raises TEXT]"
_runs = count(1)
_parser = MagicArgumentParser()  # it raises a UsageError where argparse would exit
_parser.add_argument("--frames", type=int, default=MOST_FRAMES)
_parser.add_argument("--raises")


def step_through_cell(shell: Any, line: str, cell: str) -> Any:
    """Run a cell and show its player. An error is raised as usual, unless `--raises` expects it."""
    name = f"<%%step_through {next(_runs)}>"
    code = Cell("\n" + cell, name, shell)  # the magic's own line is line 1
    if code.awaits:
        raise UsageError("%%step_through can't follow a cell that awaits; await in the cell before this one")
    source = Source(name, "".join(linecache.getlines(name)[1:]), first=2)  # as Python, with its magics translated
    try:
        options = _parser.parse_args(shlex.split(line, comments=True))
        recorder = FrameRecorder(source, options.frames)
    except (UsageError, ValueError) as error:
        raise UsageError(f"{error}. Usage: {USAGE}") from None
    if source.is_empty:
        raise UsageError("%%step_through has no code to step through; write some below it")
    try:
        with recorder.recording():
            value = code.run(shell.user_ns)
    except Exception as error:
        if options.raises is None or options.raises not in str(error):
            raise
        return None
    finally:
        if (recording := recorder.result()).frames:
            display(Steps(recording))
    if options.raises is not None:
        note_missing_error(options.raises)
    return value
