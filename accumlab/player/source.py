"""The code that is stepped through, statement by statement."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal

Kind = Literal["loop", "if", "with", "return", "other"]
_KINDS: dict[type, Kind] = {ast.For: "loop", ast.While: "loop", ast.If: "if", ast.With: "with"}


@dataclass(frozen=True)
class Statement:
    """A simple statement, or the head of a compound one. `first` and `last` are its lines."""

    first: int
    last: int
    kind: Kind = "other"
    body: range = range(0)
    loops: tuple[int, ...] = ()  # the first line of each loop around it
    targets: tuple[str, ...] = ()  # the variables that it sets


class Source:
    """The code of a cell or a function. `lines` maps each line's number in `file` to its text."""

    def __init__(self, file: str, text: str, first: int = 1) -> None:
        self.file = file
        self.lines = dict(enumerate(textwrap.dedent(text).rstrip().split("\n"), first))
        # An indented function is parsed inside a block, because dedent fails if a string in it is indented less.
        is_indented = text[:1] in (" ", "\t")
        tree = ast.parse("if 1:\n" + text if is_indented else text)
        ast.increment_lineno(tree, first - 1 - is_indented)
        self.names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        self._statements: dict[int, Statement] = {}
        self._index(tree, ())

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> "Source":
        inner = inspect.unwrap(getattr(function, "func", function))  # through a partial, and decorators
        code = getattr(inner, "__code__", None)
        if code is None or code.co_name == "<lambda>":
            raise TypeError(
                f"step_through takes a function made with def, not a {'lambda' if code else type(function).__name__}; "
                "pass the function itself and then its arguments, as in step_through(train, model)"
            )
        if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise TypeError(f"calling {code.co_name} runs none of it, as it yields or is async; pass a plain function")
        try:
            lines, first = inspect.getsourcelines(code)
        except OSError:
            raise ValueError(f"the source of {code.co_name} can't be found; define it in a file or a cell") from None
        return cls(code.co_filename, "".join(lines), first)

    @property
    def is_empty(self) -> bool:
        return not self._statements

    def has(self, code: CodeType) -> bool:
        """Return whether `code` is this cell, or a function in it. Lambdas and class bodies are not stepped into."""
        if code.co_filename != self.file:
            return False
        if code.co_name == "<module>":
            return True
        is_function = bool(code.co_flags & inspect.CO_OPTIMIZED) and not code.co_name.startswith("<")
        return is_function and code.co_firstlineno in self.lines

    def statement_at(self, line: int) -> Statement:
        return self._statements.get(line) or Statement(line, line)

    def text_of(self, statement: Statement) -> str:
        lines = (self.lines.get(number, "") for number in range(statement.first, statement.last + 1))
        return textwrap.dedent("\n".join(lines)).strip()

    def _index(self, parent: ast.AST, loops: tuple[int, ...]) -> None:
        for node in ast.iter_child_nodes(parent):
            inner = loops
            if isinstance(node, ast.stmt):
                statement = _statement(node, tuple(loop for loop in loops if node.lineno in self._body_of(loop)))
                for line in range(statement.first, statement.last + 1):
                    self._statements.setdefault(line, statement)
                if statement.kind == "loop":
                    inner = (*loops, statement.first)
            self._index(node, () if isinstance(node, ast.FunctionDef) else inner)

    def _body_of(self, loop: int) -> range:
        return self._statements[loop].body


def _statement(node: ast.stmt, loops: tuple[int, ...]) -> Statement:
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
    targets = [*getattr(node, "targets", ()), *([node.target] if hasattr(node, "target") else [])]
    names = (name for target in targets for name in ast.walk(target) if isinstance(name, ast.Name))
    stored = tuple(name.id for name in names if isinstance(name.ctx, ast.Store))
    body = getattr(node, "body", None) or [case.pattern for case in getattr(node, "cases", ())]
    if not body or body[0].lineno == node.lineno:  # a loop on one line is one step
        returns = any(isinstance(part, ast.Return) for part in [node, *(body or ())])
        return Statement(first, node.end_lineno or first, "return" if returns else "other", loops=loops, targets=stored)
    lines = range(body[0].lineno, body[-1].end_lineno + 1)
    return Statement(first, lines.start - 1, _KINDS.get(type(node), "other"), lines, loops, stored)
