"""`accumlab verify` and `accumlab check`."""

import argparse
import os
import signal
import sys
from typing import Any

from accumlab.cli.options import above_zero, add_json, positive, require_replaceable
from accumlab.tools.checker import KINDS
from accumlab.tools.checker.commands import check_command
from accumlab.tools.launch.command import parse
from accumlab.tools.launch.protection import REFUSAL

VERIFY = """\
Measure whether two commands train alike: the reference with the big batch, and the candidate with accumulation or
several ranks. If the big batch doesn't fit, take your usual command as the reference, and give the candidate half the
micro-batch size and twice the accumulation. Both programs are really run, in float32, and each is stopped after a few
optimizer steps. Your files stay as they are. Put each command in quotes.
Exit status: 0 same, 1 different, 2 undecided or could not run."""
CHECK = """\
Find gradient-accumulation mistakes in an unmodified program: a script, a notebook, a module, or any command that
starts Python, such as torchrun. Everything after it goes to the program, which is really executed. Without --steps
it runs to its end, and writes its files as usual. With --steps it is cut short, and your files stay as they are.
Exit status: 0 clean, 1 something was found, 2 some of the run could not be judged, or it failed."""
VERIFY_STATUS = {"same": 0, "different": 1, "undecided": 2}


def add_commands(commands: Any) -> None:
    verify = commands.add_parser("verify", help="measure whether two commands train alike", description=VERIFY)
    _add_shared(verify, "verify", "compare the first N steps (default: the first few, and an epoch's end)")
    add = verify.add_argument
    add("--tolerance", type=above_zero, metavar="T", help="relative error that is the same (default: 1e-4)")
    add("--timeout", type=above_zero, metavar="SECONDS", help="give up on a command that takes longer")
    add("reference", type=_command, metavar='"REFERENCE COMMAND"', help='such as "python train.py --batch 32"')
    add("candidate", type=_command, metavar='"CANDIDATE COMMAND"', help='such as "python train.py --batch 8 --accum 4"')
    verify.set_defaults(run=run_verify)

    usage = "%(prog)s [--steps N] [--ignore KIND] [--json FILE] [--allow-writes] (SCRIPT | -m MODULE | COMMAND) ..."
    check = commands.add_parser("check", help="find mistakes in a training run", usage=usage, description=CHECK)
    _add_shared(check, "check", "stop after N optimizer steps")
    add = check.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program, and then its arguments")
    check.set_defaults(run=run_check)


def _add_shared(parser: argparse.ArgumentParser, kind: str, steps: str) -> None:
    waive = f"waive the checker's findings of a kind, and what it could not judge of it: any of {', '.join(KINDS)}"
    parser.add_argument("--steps", type=positive, metavar="N", help=steps)
    parser.add_argument("--ignore", action="append", default=[], metavar="KIND", help=waive)
    add_json(parser, kind)
    parser.add_argument("--allow-writes", action="store_true", help="let a run that is cut short write its files")


def _command(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError('it is empty; give one such as "python train.py"')
    return text


def run_verify(options: argparse.Namespace) -> int:
    from accumlab.tools.verifier.commands import verify_commands  # loads NumPy, which `check` has no use for

    for name in ("SIGTERM", "SIGHUP"):  # as Ctrl-C does, so that the programs are stopped too
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    result = verify_commands(
        options.reference,
        options.candidate,
        options.steps,
        options.tolerance,
        ignore=options.ignore,
        timeout=options.timeout,
        allow_writes=options.allow_writes,
        say=lambda line: print(f"accumlab: {line}", file=sys.stderr),
    )
    print(result)
    if options.json:
        result.save(require_replaceable(options.json, "verify"))
    return VERIFY_STATUS[result.verdict]


def run_check(options: argparse.Namespace) -> int:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise ValueError("name the program to check: accumlab check train.py")
    rank = int(os.environ.get("RANK", 0)) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else None
    command = parse(words, options.is_module)
    if rank is not None:  # once one rank has exited with a finding, torchrun signals those that are still reporting
        signal.signal(signal.SIGTERM, lambda *_: None)  # while the program runs, the signal is passed on to it
    checked = check_command(command, options.steps, options.ignore, options.allow_writes, rank is not None)
    report, ending, has_failed = checked
    if has_failed and ending.status not in (0, 1):  # an exception gives 1, and has shown itself
        print(f"accumlab: the program {ending.problem}", file=sys.stderr)
    if has_failed and options.steps and not options.allow_writes:
        print(f"accumlab: {REFUSAL}", file=sys.stderr)
    lines = ["", str(report)] if rank is None else [f"[rank {rank}] {line}" for line in str(report).splitlines()]
    print("\n".join(lines) + "\n", end="", flush=True)  # in one piece, so that ranks don't interleave
    if path := options.json:
        report.save(require_replaceable(path.with_stem(f"{path.stem}.rank{rank}") if rank else path, "check"))
    return checked.status
