"""Run a learner's answer, and say what it did."""

import html
import linecache
import re
from dataclasses import dataclass
from typing import Any, Literal

import torch

from accumlab import _device
from accumlab._text import shorten, tinted_box
from accumlab.course.exercises import EXERCISES
from accumlab.course.exercises.support import Wrong
from accumlab.experiments.rank_process import Failure
from accumlab.experiments.workers import RankError

# What PyTorch's messages mean. Each holds whenever the message appears.
_MEANINGS = {
    "through the graph a second time": "Backward reached a graph that an earlier backward had freed.",
    "modified by an inplace operation": "A tensor that a graph had saved was changed before backward reached it.",
    "does not require grad and does not have a grad_fn": "Backward was called on a tensor that has no graph.",
    "only for scalar outputs": "Backward needs a single number, or else a gradient to start from.",
    "unscale_() has already": "unscale_ may be called once a window.",
}


@dataclass(frozen=True, repr=False)
class Grade:
    """The result of `grade`. For a wrong answer, `message` is the cause if the grader saw one, and otherwise ""."""

    status: Literal["passed", "untouched", "wrong"]
    message: str
    expected: str = ""
    got: str = ""

    def _lines(self) -> list[tuple[str, str]]:
        if self.status == "wrong":
            seen = [("Details:", self.message)] if self.message else []
            return [("Not yet.", ""), ("Expected:", self.expected), ("Got:", self.got), *seen]
        return [("Correct." if self.status == "passed" else "Not tried yet.", self.message)]

    def __repr__(self) -> str:
        return "\n".join(" ".join(line).strip() for line in self._lines())

    def _repr_html_(self) -> str:
        colour = {"passed": "#009E73", "untouched": "#888888", "wrong": "#E69F00"}[self.status]
        return tinted_box(colour, *(f"<b>{label}</b> {_as_html(text)}" for label, text in self._lines()))


def _as_html(text: str) -> str:
    """Return a message as HTML. Any lines after the first are code, and keep their line breaks."""
    sentence, _, code = html.escape(text).partition("\n")
    return sentence + (f'<pre style="background:none;margin:4px 0">{code}</pre>' if code else "")


def grade(exercise: str, answer: Any) -> Grade:
    """Run `answer` on the inputs of the `exercise` with that name, and say how it did. A wrong answer never raises.

    None, or a function that raises NotImplementedError, counts as untouched.

    >>> course.grade("01-silent", 2)
    Not yet.
    Expected: a larger number
    Got: 2
    Details: That is x.grad after one backward, and .grad adds up.
    """
    if exercise not in EXERCISES:
        raise ValueError(f"unknown exercise {exercise!r}; choose from {', '.join(sorted(EXERCISES))}")
    if answer is None:
        return Grade("untouched", "Replace None with your answer, and run this cell again.")
    try:
        return Grade("passed", _run(exercise, answer))
    except Wrong as wrong:
        return Grade("wrong", wrong.cause, wrong.expected, wrong.got)
    except Exception as error:
        if type(error) is NotImplementedError and not error.args:
            return Grade("untouched", "Your code still raises NotImplementedError. Delete that line to be graded.")
        return _grade_of_error(answer, error)


def _run(exercise: str, answer: Any) -> str:
    """Run the grader. After a dtype error, run it again with float64 as the default dtype.

    The graders' inputs are float64, so tensors that an answer creates itself must be float64 too.
    """
    try:
        with _device.seeded(0), torch.enable_grad():
            return EXERCISES[exercise](answer)
    except (RuntimeError, ValueError) as error:
        if not re.search("(?i)double|float64", str(error)):
            raise
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _device.seeded(0), torch.enable_grad():
            return EXERCISES[exercise](answer)
    finally:
        torch.set_default_dtype(before)


def _grade_of_error(answer: Any, error: Exception) -> Grade:
    if isinstance(error, RankError):
        rank, failure = next(iter(error.failures.items()))  # the first failure may have caused the others
        got = f"{failure.error} (on rank {rank})"
    else:
        failure = Failure.of(error)
        got = failure.error
    causes = [meaning for text, meaning in _MEANINGS.items() if text in failure.error]
    if line := _failing_line(answer, failure):
        causes.append(f"It came from this line: {line}")
    return Grade("wrong", " ".join(causes), "no error", shorten(got, 300))


def _failing_line(answer: Any, failure: Failure) -> str:
    """Return the answer's line that raised. It is found by function name, because file names differ on a rank."""
    code = getattr(answer, "__code__", None)
    if code is None:
        return ""
    own = {line for _, _, line in code.co_lines()}  # a grader may have a function of the same name
    numbers = (number for function, number in failure.places[::-1] if function == code.co_name and number in own)
    return linecache.getline(code.co_filename, next(numbers, 0)).strip()
