"""Report each statement as it begins and ends, through Python's own trace function."""

import dis
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

from accumlab._torch_private import in_backward, not_compiled
from accumlab.player.frames import Position, Turns
from accumlab.player.source import Source, Statement
from accumlab.trace.variables import locals_of

RESULT = "the result"  # the name of what a function is returning
_ENDS_OF_LOOPS = ("FOR_ITER", "END_FOR", "SEND", "END_SEND")  # at these, StopIteration is no error


class Listener(Protocol):
    def begins(self, position: Position) -> None:
        """A statement begins, or carries on after a function that it called."""

    def ends(self, position: Position, following: Statement | None, error: BaseException | None) -> None: ...


@dataclass
class _Call:
    frame: FrameType
    statement: Statement | None = None
    is_shown: bool = False  # whether `statement` gets a frame when it ends
    turns: dict[int, int] = field(default_factory=dict)
    result: Any = None  # the return value, while the call is returning


class Tracer:
    def __init__(self, source: Source, listener: Listener) -> None:
        self._source, self._listener = source, listener
        self._calls: list[_Call] = []
        # Each paused generator's statement and loop counts. The key is its frame's id, so the frame isn't kept alive.
        self._paused: dict[int, tuple[Statement | None, dict[int, int]]] = {}
        self._is_on = False

    @contextmanager
    def tracing(self) -> Iterator[None]:
        before = sys.gettrace()  # a debugger's, perhaps
        self._is_on = True
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            self._is_on = False
            self._calls.clear()

    def variables(self) -> tuple[list[tuple[str, Any]], dict[str, Any]]:
        """Return the locals of the calls under way, innermost first, and their globals."""
        found = [pair for call in reversed(self._calls) for pair in locals_of(call.frame, is_traced=True)]
        found += [(RESULT, call.result) for call in self._calls if call.result is not None]
        return found, self._calls[-1].frame.f_globals

    @not_compiled
    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if not self._source.has(frame.f_code) or in_backward():  # a hook is part of the line that called backward
            return None
        paused = self._paused.pop(id(frame), (None, {}))
        statement, turns = paused if frame.f_trace else (None, {})  # a new frame may have an old one's id
        self._calls.append(_Call(frame, statement, turns=turns))
        return self._on_event

    @not_compiled
    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._is_on or not self._calls or self._calls[-1].frame is not frame:
            return None
        call = self._calls[-1]
        if event == "line":
            self._move(call, self._source.statement_at(frame.f_lineno))
        elif event == "exception":
            self._fail(call, *argument[1:])
        elif event == "return":
            call.result = argument if call.statement and call.statement.kind == "return" else None
            self._end(call, None, None)
            self._paused[id(frame)] = call.statement, call.turns
            del self._calls[-1:]
            if self._calls:
                self._listener.begins(self._position())
        return self._on_event

    def _move(self, call: _Call, statement: Statement) -> None:
        last = call.statement
        if statement is last:  # another line of the same statement
            return
        if last and last.kind == "return" and statement.kind == "with" and last.first in statement.body:
            return  # a `return` is leaving a `with` block, and has not finished yet
        if last and last.kind == "loop":
            call.turns[last.first] = call.turns.get(last.first, 0) + 1 if statement.first in last.body else 0
        self._end(call, statement, None)
        comes_back = last is not None and last.first in statement.body
        if not comes_back:  # a break may have left a count behind
            call.turns.pop(statement.first, None)
        call.statement, call.is_shown = statement, not (comes_back and statement.kind == "with")
        if self._is_on:
            self._listener.begins(self._position())

    def _fail(self, call: _Call, error: BaseException, trace: Any) -> None:
        instruction = dis.opname[call.frame.f_code.co_code[call.frame.f_lasti]]
        if isinstance(error, StopIteration) and instruction in _ENDS_OF_LOOPS:
            return
        is_new = not any(self._source.has(frame.f_code) for frame, _ in traceback.walk_tb(trace.tb_next))
        is_backwards = any(_is_autograd(frame) for frame, _ in traceback.walk_tb(trace))
        call.is_shown = (is_new or is_backwards) and not isinstance(error, GeneratorExit)
        self._end(call, None, error)

    def _end(self, call: _Call, following: Statement | None, error: BaseException | None) -> None:
        if call.is_shown and call.statement:
            call.is_shown = False
            if following is None and error is None and call.statement.kind == "loop":
                call.turns.pop(call.statement.first, None)
            self._listener.ends(self._position(), following, error)

    def _position(self) -> Position:
        turns: Turns = ()
        statement = Statement(0, 0)
        for call in self._calls:
            statement = call.statement or statement
            lines = (*statement.loops, statement.first)
            turns += tuple((line, call.turns[line]) for line in lines if call.turns.get(line))
        return Position(statement, turns)


def _is_autograd(frame: FrameType) -> bool:
    """Return whether the frame is in `torch.autograd`. Code that backward calls is not traced, even the cell's."""
    return frame.f_globals.get("__name__") == "torch.autograd"
