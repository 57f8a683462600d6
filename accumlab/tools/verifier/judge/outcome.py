"""The outcome of comparing two runs, as plain data."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from accumlab._text import format_error
from accumlab.tools.verifier.distance import Distance, Tolerance

What = Literal["gradient", "lr", "weights", "buffers", "ranks", "steps"]


@dataclass(frozen=True)
class Difference:
    """The first step at which one thing differs. `meaning` is its cause if the record shows one, or else empty."""

    what: What
    step: int
    message: str
    meaning: str
    lesson: str
    modules: tuple[str, ...] = ()
    error: float | None = None
    ratio: float | None = None
    cosine: float | None = None


def measured(difference: Difference, distance: Distance, scope: str = "") -> Difference:
    """Add the figures of a distance. `scope` says what they are of, if that is more than the message names."""
    figures = f"error {format_error(distance.error)}, norm ratio {distance.ratio:#.3g}, cosine {distance.cosine:.4f}"
    return replace(difference, message=f"{difference.message} ({scope}{figures})", **distance._asdict())


class Compared(NamedTuple):
    """A step whose gradients were compared."""

    step: int
    samples: int | None
    distance: Distance
    errors: dict[str, float]  # by module
    agrees: bool


@dataclass
class Judgement:
    tolerance: Tolerance
    differences: list[Difference] = field(default_factory=list)
    compared: list[Compared] = field(default_factory=list)
    reason: str = ""  # why the verdict is not "same", if no difference says so
    is_cut_short: bool = False  # later steps could not be compared
    has_crashed: bool = False

    @property
    def verdict(self) -> Literal["same", "different", "undecided"]:
        if self.differences and not self.has_crashed:
            return "different"
        return "undecided" if self.reason or not self.compared else "same"

    def add(self, *differences: Difference | None) -> bool:
        """Keep the first difference of each `what`, since later ones repeat it. Return whether any was given."""
        for difference in filter(None, differences):
            if all(known.what != difference.what for known in self.differences):
                self.differences.append(difference)
        return any(differences)
