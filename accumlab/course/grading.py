"""Run a learner's answer, and say what is wrong with it."""

import html
import traceback
from dataclasses import dataclass
from typing import Any, Literal

import torch

from accumlab import _device
from accumlab._text import shorten
from accumlab.course.exercises import EXERCISES
from accumlab.course.exercises.tools import Wrong
from accumlab.course.showing import box

_USUAL_ERRORS = {
    "second time": "Backward reached a graph that an earlier backward had freed. What do the two have in common?",
    "inplace operation": "A weight was stepped while a graph still needed it. Is something carried over undetached?",
    "'tuple' object has no attribute 'detach'": "An LSTM's state is a pair of tensors: detach each part.",
    "does not require grad": "The loss has no graph. Was it detached, or made from .item(), before backward?",
    "only for scalar outputs": "Backward needs a single number, or else a gradient to start from.",
    "unscale_() has already": "unscale_ may be called once a window, after its last backward.",
    "No inf checks": "scaler.update() belongs after scaler.step(optimizer), once a window.",
}


@dataclass(frozen=True, repr=False)
class Grade:
    status: Literal["passed", "untouched", "wrong"]
    message: str
    expected: str = ""
    got: str = ""

    def _lines(self) -> list[tuple[str, str]]:
        if self.status == "wrong":
            return [("Not yet.", ""), ("Expected:", self.expected), ("Got:", self.got), ("Likely cause:", self.message)]
        return [("Correct." if self.status == "passed" else "Not tried yet.", self.message)]

    def __repr__(self) -> str:
        return "\n".join(" ".join(line).strip() for line in self._lines())

    def _repr_html_(self) -> str:
        colour = {"passed": "#009E73", "untouched": "#888888", "wrong": "#E69F00"}[self.status]
        return box(colour, "<br>".join(f"<b>{label}</b> {html.escape(text)}" for label, text in self._lines()))


def grade(exercise: str, answer: Any) -> Grade:
    """Never raises for a wrong answer. None, or a function that raises NotImplementedError, counts as untouched."""
    if exercise not in EXERCISES:
        raise ValueError(f"unknown exercise {exercise!r}; choose from {', '.join(EXERCISES)}")
    if answer is None:
        return Grade("untouched", "Replace None with your answer, and run this cell again.")
    try:
        with _device.seeded(0), torch.enable_grad():
            return Grade("passed", EXERCISES[exercise](answer))
    except Wrong as wrong:
        return Grade("wrong", wrong.cause, wrong.expected, wrong.got)
    except Exception as error:
        if type(error) is NotImplementedError and not error.args:
            return Grade("untouched", "Delete the line that raises, write your answer, and run this cell again.")
        file = getattr(getattr(answer, "__code__", None), "co_filename", None)
        lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        causes = (cause for text, cause in _USUAL_ERRORS.items() if text in str(error))
        cause = next(causes, f"It came from this line: {lines[-1]}" if lines else "Your code raised that error.")
        return Grade("wrong", cause, "no error", shorten(f"{type(error).__name__}: {error}", 200))
