"""Lesson 15: run random programs on the learner's autograd engine and on PyTorch, and show where they differ.

A program is a tuple of lines of Python, whose variables are single letters.
"""

import functools
import gc
import math
import random
import re
import sys
import traceback
from collections.abc import Iterator
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from accumlab._text import shorten
from accumlab.course.exercises.support import TOLERANCE, Check, Wrong, describe_answer

PROGRAMS = 600  # for each step; enough that the rarest bug in the tests shows in several
MOST_LINES = 14  # lines between a program's leaves and its ending: room for two graphs that share a part
FAILURES_TO_SHORTEN = 12  # several, because shortening just one may not reach the shortest failing program
ABSOLUTE_TOLERANCE = 1e-9  # for numbers near 0, since tanh's derivative can be all rounding
FREEING_STEP = 3  # from this step on, graphs are freed, so errors and memory are checked too

Program = tuple[str, ...]
_LETTERS = "abcdefghijkmnpqrstuvwxyz"  # without l and o, which look like digits
_NAME = re.compile(r"\b[a-z]\b")
_ERROR_PHRASES = ["second time", "inplace"]  # these identify PyTorch's two backward errors
_LEAVES = ["{new} = Value({number}, requires_grad=True)", "{new} = Value({number})"]
_OPERATIONS = ["{new} = {x} + {y}", "{new} = {x} * {y}", "{new} = {x} * {y}", "{new} = {x}.tanh()"]
_BACKWARD, _RETAIN = "{tracked}.backward()", "{tracked}.backward(retain_graph=True)"
# The lines that each step adds. One that is listed twice is drawn twice as often.
_LINES = {
    1: _LEAVES + _OPERATIONS * 3,
    2: [_BACKWARD] * 5 + ["{tracked}.grad = None"],
    3: [_RETAIN] * 2 + ["{new} = {x}.detach()", "{new} = {y}.detach()", "del {y}"],
    4: ["{x}.detach().add_({change})", "{untracked}.add_({change})", "{y}.detach().add_({change})"] * 2,
}


class LineResult(NamedTuple):
    """What PyTorch did at one line."""

    error: str
    attributes: list[tuple[str, str, Any]]  # a variable, an attribute of it, and that attribute's value
    released: list[str]  # the deleted variables whose numbers left memory at this line


class Mismatch(NamedTuple):
    program: Program  # up to the line where the two differ
    expected: str
    got: str


def _random_program(step: int, rng: random.Random) -> Program:
    templates = [line for number in range(1, step + 1) for line in _LINES[number]]
    drawn = rng.choices(templates, k=rng.randint(1, MOST_LINES))
    ending = rng.choices([_BACKWARD, _RETAIN], k=rng.randint(0, 3)) if step >= FREEING_STEP else [_BACKWARD]
    requires_grad: dict[str, bool] = {}
    program = []
    for new, template in zip(_LETTERS, [_LEAVES[0], rng.choice(_LEAVES), *drawn, *ending], strict=False):
        names = list(requires_grad)
        groups = {
            "x": names[-2:],  # recent results, so that graphs grow deep
            "y": names,
            "tracked": [name for name in names if requires_grad[name]][-3:],
            "untracked": [name for name in names if not requires_grad[name]],
            "number": ["0.5", "-1.5", "2.0", "3.0"],
            "change": ["1.0", "1.0", "0.0"],
        }
        try:
            line = template.format(new=new, **{key: rng.choice(group) for key, group in groups.items() if group})
        except KeyError:  # no variable suits this line
            continue
        if line.startswith("del "):
            del requires_grad[line[-1]]
        elif line.startswith(f"{new} = "):
            inherits = "detach" not in line and any(requires_grad[name] for name in _NAME.findall(line)[1:])
            requires_grad[new] = inherits or "requires_grad" in line
        program.append(line)
    if step >= FREEING_STEP:  # a number can be seen to leak only once its variable is deleted
        program += [f"del {name}" for name in rng.sample(list(requires_grad), len(requires_grad))]
    return tuple(program)


@functools.cache
def _compiled(line: str) -> CodeType:
    """Compile each line once, because compiling takes longer than running it."""
    return compile(line, "<program>", "exec")


@functools.cache
def _on_pytorch(program: Program) -> list[LineResult]:
    """Return the state after each line, up to the first error, or the first line that the lesson doesn't cover."""
    scope: dict[str, Any] = {"Value": functools.partial(torch.tensor, dtype=torch.float64, device="cpu")}
    storages = {}
    states: list[LineResult] = []
    for line in program:
        try:
            if line.startswith("del "):
                storages[line[-1]] = StorageWeakRef(scope[line[-1]].untyped_storage())
            if line[1:].startswith(".add_") and scope[line[0]].requires_grad:
                break
            exec(_compiled(line), scope)
        except (RuntimeError, NameError, KeyError) as error:
            return states + [LineResult(words, [], []) for words in _error_phrases(error)]
        released = [name for name, storage in storages.items() if storage.expired()]
        storages = {name: storage for name, storage in storages.items() if name not in released}
        states.append(LineResult("", list(_attributes(scope)), released))
    return states


def _error_phrases(error: Exception) -> list[str]:
    return [words for words in _ERROR_PHRASES if words in str(error)]


def _attributes(scope: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for name, tensor in scope.items():
        if isinstance(tensor, torch.Tensor):
            yield name, "data", tensor.item()
            yield name, "requires_grad", tensor.requires_grad
            yield name, "grad", tensor.grad.item() if tensor.is_leaf and tensor.grad is not None else None


def _both_errors_apply(program: Program) -> bool:
    """Return whether the program fails even without its in-place changes, and even if it retains its graphs.

    Which of the two errors is raised then depends on the order of the nodes, so either is right.
    """
    unchanged = tuple(line for line in program if ".add_" not in line)
    retained = tuple(line.replace("backward()", "backward(retain_graph=True)") for line in program)
    return bool(_on_pytorch(unchanged)[-1].error and _on_pytorch(retained)[-1].error)


def _mismatch(scope: dict[str, Any], state: LineResult) -> tuple[str, str] | None:
    for name, attribute, right in state.attributes:
        got = getattr(scope[name], attribute)
        if got is right:
            continue
        are_numbers = right is not None and isinstance(got, (float, int))
        if not are_numbers or not math.isclose(got, right, rel_tol=TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE):
            return f"{name}.{attribute} is {right}", f"{name}.{attribute} is {describe_answer(got)}"
    return None


def _is_held(deleted: dict[str, Any], name: str) -> bool:
    """Return whether anything but `deleted` refers to that variable's float.

    This compares reference counts, because a float can't have a weak reference.
    """
    sharers = sum(deleted[other] is deleted[name] for other in deleted)
    unheld = [object()] * sharers
    if sys.getrefcount(deleted[name]) > sys.getrefcount(unheld[0]):
        gc.collect()  # an engine may have cycles
    return sys.getrefcount(deleted[name]) > sys.getrefcount(unheld[0])


def _compare(engine: Any, program: Program, step: int) -> Mismatch | None:
    """Run the program on the engine, and return the first difference from PyTorch."""
    # Adding 0 makes a float that nothing else refers to.
    scope: dict[str, Any] = {"Value": lambda data, **options: engine(data + 0.0, **options)}
    deleted = {}
    states = _on_pytorch(program)
    gc.freeze()  # so that gc.collect() looks only at this program's few objects
    for length, (line, state) in enumerate(zip(program, states, strict=False), 1):
        if state.error and step < FREEING_STEP:
            break
        so_far = program[:length]
        outcome = f'a RuntimeError that says "{state.error}"' if state.error else "no error"
        try:
            if line.startswith("del "):
                deleted[line[-1]] = scope[line[-1]].data
            exec(_compiled(line), scope)
            if mismatch := _mismatch(scope, state):
                return Mismatch(so_far, *mismatch)
        except Exception as error:
            if type(error) is NotImplementedError and not error.args:
                raise
            return None if _is_right(error, state, so_far) else Mismatch(so_far, outcome, _describe_error(error))
        if state.error:
            return Mismatch(so_far, outcome, "no error")
        for name in state.released:
            if _is_held(deleted, name):
                return Mismatch(so_far, f"nothing keeps {name}'s number in memory", "something still refers to it")
    return None


def _is_right(error: Exception, state: LineResult, program: Program) -> bool:
    said = _error_phrases(error)
    if not state.error or not isinstance(error, RuntimeError) or len(said) != 1:
        return False
    return said == [state.error] or _both_errors_apply(program)


def _describe_error(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f" (from this line: {frame.line})" if frame.line and frame.filename != __file__ else ""
    return shorten(f"{type(error).__name__}: {error}", 200) + where


def _shorter_programs(program: Program) -> Iterator[Program]:
    """Yield the program without each line in turn. If that line set a variable, also try earlier ones for it."""
    for place, line in enumerate(program):
        before, after = program[:place], program[place + 1 :]
        yield before + after
        if line[1:].startswith(" = "):
            for name in sorted(set(_NAME.findall(" ".join(before)))):
                yield before + tuple(re.sub(rf"\b{line[0]}\b", name, later) for later in after)


def _shorten(engine: Any, difference: Mismatch, step: int) -> Mismatch:
    for program in _shorter_programs(difference.program):
        if found := _compare(engine, program, step):
            return _shorten(engine, found, step)
    return difference


@functools.cache
def _programs(step: int) -> list[Program]:
    rng = random.Random(step)
    return [_random_program(step, rng) for _ in range(PROGRAMS)]


def _check(step: int, engine: Any) -> str:
    if not callable(engine):
        raise Wrong("your class Value", describe_answer(engine))
    programs = [program for number in range(step, 0, -1) for program in _programs(number)]
    try:
        differences = filter(None, (_compare(engine, program, step) for program in programs))
        found = [_shorten(engine, difference, step) for difference in islice(differences, FAILURES_TO_SHORTEN)]
    finally:
        gc.unfreeze()  # undoes the gc.freeze() in _compare
    if found:
        program, expected, got = min(found, key=lambda difference: len(difference.program))
        listing = "".join(f"\n    {line}" for line in program)
        raise Wrong(expected, got, f"Your engine and PyTorch differ at the last line of this program:{listing}")
    errors = sum(bool(_on_pytorch(program)[-1].error) for program in programs)
    raised = f" Both raise an error in {errors} of them, at the same line." if step >= FREEING_STEP else ""
    return f"Your engine agrees with PyTorch on {len(programs):,} random programs.{raised}"


EXERCISES: dict[str, Check] = {
    name: functools.partial(_check, step)
    for step, name in enumerate(["15-backward", "15-accumulate", "15-free", "15-versions"], 1)
}
