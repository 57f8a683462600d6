"""What experiments return: plain data that can be printed, plotted, saved and loaded.

docs/experiments.md describes the format of the files.
"""

import html
import json
import os
import platform
import types
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, get_args, get_origin

import torch

from accumlab import _text
from accumlab._files import write_json
from accumlab._rounding import ERRORS
from accumlab._version import __version__

if TYPE_CHECKING:
    from accumlab._plotting import Picture

NOISE_MARGIN = 1.5  # the noise floor is a single measurement, and a right scheme's error can be somewhat larger
FORMAT = 1
# Rows have always had these fields, so a file without one is damaged. Fields added later fall back on their defaults.
_REQUIRED_FIELDS = {
    "Row": {"error", "cosine", "weights", "peak_bytes", "seconds", "failure", "micro_batch_size"}
    | {"allocator_peak_bytes", "out_of_memory"},
    "LeakRow": {"live_bytes", "seconds", "failure"},
}
_NOT_FINITE = ("nan", "inf", "-inf")  # JSON has no numbers for these, so they go as strings
_NEEDED_SETTINGS = {
    "task": str,
    "parameters": int,
    "batch_size": int,
    "micro_batch_sizes": tuple[int, ...],
    "precision": str,
}


def versions() -> dict[str, str]:
    return {"accumlab": __version__, "torch": str(torch.__version__), "python": platform.python_version()}


@dataclass(frozen=True)
class Row:
    """One scheme at one micro-batch size. What wasn't measured is None. A new field needs a default."""

    scheme: str
    error: float | None = None
    cosine: float | None = None
    weights: tuple[float, ...] | None = None
    peak_bytes: int | None = None
    seconds: float | None = None
    failure: str | None = None
    micro_batch_size: int = 1
    allocator_peak_bytes: int | None = None
    out_of_memory: bool = False


@dataclass(frozen=True)
class LeakRow:
    """One training step: the bytes alive after it, and its time."""

    scheme: str
    step: int
    live_bytes: int | None = None
    seconds: float | None = None
    failure: str | None = None


@dataclass(frozen=True, repr=False)
class Result:
    """An experiment's rows, and where and how it was run."""

    kind: ClassVar[str]
    rows: tuple[Any, ...]
    device: str
    versions: dict[str, str]
    settings: dict[str, Any]

    def table(self) -> tuple[list[str], list[list[str]]]:
        raise NotImplementedError

    def notes(self) -> list[str]:
        raise NotImplementedError

    def as_document(self) -> dict[str, Any]:
        return {"format": FORMAT, "kind": self.kind, **asdict(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result to `path` as JSON, atomically. `accumlab.experiments.load` reads it back.

        >>> result = experiments.leak(steps=2)
        >>> result.save("leak.json")
        >>> experiments.load("leak.json") == result
        True
        """
        write_json(path, self.as_document())

    def __repr__(self) -> str:
        return "\n".join([_text.text_table(*self.table()), "", *self.notes()])

    def _repr_html_(self) -> str:
        notes = "<br>".join(map(html.escape, self.notes()))
        return f'<div class="tex2jax_ignore">{_text.html_table(*self.table())}<small>{notes}</small></div>'


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """What `compare` and `sweep` return.

    `reference` names the gradient that errors are measured against. `noise_floor` is the error between two runs
    of it with different seeds, or None if it draws no random numbers."""

    kind: ClassVar[str] = "compare"
    rows: tuple[Row, ...]
    reference: str = "big_batch"
    noise_floor: float | None = None

    def __getitem__(self, scheme: str) -> Row:
        """Return the first row of that scheme."""
        for row in self.rows:
            if row.scheme == scheme:
                return row
        raise KeyError(f"no scheme {scheme!r} here; there are {', '.join(dict.fromkeys(r.scheme for r in self.rows))}")

    @property
    def is_sweep(self) -> bool:
        return len(self.settings["micro_batch_sizes"]) > 1

    @property
    def tolerance(self) -> float:
        """The largest error that rounding or random numbers explain."""
        rounding = ERRORS.get(self.settings["precision"], ERRORS["float32"]).most
        return max(rounding, NOISE_MARGIN * (self.noise_floor or 0))

    def plot(self, title: str | None = None) -> "Picture":
        """Draw the errors, memory and time. Without a `title`, the plot states its own finding."""
        from accumlab.experiments.plots import plot_comparison, plot_sweep  # matplotlib is slow to load

        return (plot_sweep if self.is_sweep else plot_comparison)(self, title)

    def throughput(self, row: Row) -> float | None:
        """Return the row's samples a second, or None if it wasn't timed."""
        return self.settings["batch_size"] / row.seconds if row.seconds else None

    def table(self) -> tuple[list[str], list[list[str]]]:
        def column(values: Any, show: Any) -> list[str]:
            return ["" if value is None else show(value) for value in values]

        rows = self.rows
        weights = (row.weights if row.weights and len(row.weights) > 1 and not self.is_sweep else None for row in rows)
        columns = {
            "scheme": [row.scheme for row in rows],
            "micro-batch": [str(row.micro_batch_size) if self.is_sweep else "" for row in rows],
            "error": column((row.error for row in rows), _text.format_error),
            "cosine": column((row.cosine for row in rows), "{:.3f}".format),
            "weights": column(weights, lambda numbers: _text.format_numbers(numbers, 6)),
            "peak memory": column((row.peak_bytes for row in rows), _text.format_bytes),
            "allocator's peak": column((row.allocator_peak_bytes for row in rows), _text.format_bytes),
            "time": column((row.seconds for row in rows), _text.format_seconds),
            "samples/s": column((self.throughput(row) if self.is_sweep else None for row in rows), "{:,.0f}".format),
            "failure": ["out of memory" if r.out_of_memory else _text.shorten(r.failure or "", 72) for r in rows],
        }
        shown = {name: cells for name, cells in columns.items() if any(cells)}
        return list(shown), [list(cells) for cells in zip(*shown.values(), strict=True)]

    def notes(self) -> list[str]:
        settings = self.settings
        split = "" if self.is_sweep else f", {settings['micro_batch_sizes'][0]} at a time"
        notes = [
            f"{settings['task']}: {settings['batch_size']} samples{split}; {settings['parameters']:,} parameters; "
            f"{settings['precision']} on {self.device}; torch {self.versions['torch']}"
        ]
        if self.reference != "big_batch":
            notes.append(f"The big batch doesn't fit in memory, so errors are against {self.reference}.")
        if settings.get("dropout") is False:
            notes.append("Dropout was switched off for the errors.")
        if self.noise_floor is not None:
            notes.append(f"Noise floor {self.noise_floor:.2g}: other random numbers alone move the reference that far.")
        return notes


@dataclass(frozen=True, repr=False)
class Leak(Result):
    """Memory and time at every step, for a loop that leaks its graph and one that doesn't."""

    kind: ClassVar[str] = "leak"
    rows: tuple[LeakRow, ...]

    def plot(self, title: str | None = None) -> "Picture":
        """Draw each step's memory and time. Without a `title`, the plot states its own finding."""
        from accumlab.experiments.plots import plot_leak

        return plot_leak(self, title)

    def by_scheme(self) -> dict[str, list[LeakRow]]:
        """Return the rows of "retain_graph" and of "detach", each in the order of their steps."""
        grouped: dict[str, list[LeakRow]] = {}
        for row in self.rows:
            grouped.setdefault(row.scheme, []).append(row)
        return grouped

    def table(self) -> tuple[list[str], list[list[str]]]:
        cells = []
        for rows in self.by_scheme().values():
            for row in (rows[place] for place in sorted({(len(rows) - 1) * quarter // 4 for quarter in range(5)})):
                memory = row.failure or _text.format_bytes(row.live_bytes or 0)
                time = "" if row.seconds is None else _text.format_seconds(row.seconds)
                cells.append([row.scheme, str(row.step), memory, time])
        return ["scheme", "step", "alive after the step", "step time"], cells

    def notes(self) -> list[str]:
        settings = ", ".join(f"{name} {value}" for name, value in self.settings.items() if value is not None)
        return [f"An LSTM on weekly CO2: {settings}; on {self.device}; torch {self.versions['torch']}"]


RESULT_CLASSES = {kind.kind: kind for kind in (Comparison, Leak)}


def load(path: str | os.PathLike[str]) -> Comparison | Leak:
    """Read the result that `result.save` or `--json` wrote to `path`. A damaged file raises ValueError.

    >>> experiments.leak(steps=2).save("leak.json")
    >>> experiments.load("leak.json").settings["steps"]
    2
    """
    content = Path(path).read_bytes()
    try:
        document = json.loads(content)  # from bytes, json copes with a BOM and with UTF-16
        if not isinstance(document, dict) or type(document.get("format")) is not int or document["format"] < 1:
            raise ValueError('it has no "format" number')
        if document["format"] == FORMAT:
            return from_document(document)
    except (ValueError, RecursionError, OverflowError) as error:
        problem = f"{path} is damaged, or is not an experiment's result ({error})"
        raise ValueError(f"{problem}; copy or run it again") from None
    problem = f"{path} has format {document['format']}, and this accumlab reads format {FORMAT}"
    raise ValueError(f"{problem}; upgrade accumlab")


def from_document(document: dict[str, Any]) -> Comparison | Leak:
    """Return the result that a JSON object holds, or raise ValueError if a part is missing or of the wrong type."""
    if str(document.get("kind")) not in RESULT_CLASSES:
        raise ValueError(f'its "kind" is {document.get("kind")!r}, not one of {", ".join(RESULT_CLASSES)}')
    result = _decode(document, RESULT_CLASSES[document["kind"]], "the file")
    if not result.rows:
        raise ValueError("it has no rows")
    _decode(result.versions.get("torch"), str, "the torch version")
    if result.kind == "compare":
        for name, kind in _NEEDED_SETTINGS.items():
            if not _decode(result.settings.get(name), kind, f"the setting {name!r}") and kind is not str:
                raise ValueError(f"the setting {name!r} is empty")
    return result


def _decode(value: Any, kind: Any, where: str) -> Any:
    """Convert a JSON value to the type `kind`. Unknown fields are ignored, so that later releases can add some."""
    origin = get_origin(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(value, get_args(kind)[0], where)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(item, get_args(kind)[0], f"{where}[{place}]") for place, item in enumerate(value))
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        for field in fields(kind):
            has_default = field.default is not MISSING or field.default_factory is not MISSING
            if field.name not in value and (not has_default or field.name in _REQUIRED_FIELDS.get(kind.__name__, ())):
                raise ValueError(f"{where} has no {field.name!r}")
        return kind(**{f.name: _decode(value[f.name], f.type, f.name) for f in fields(kind) if f.name in value})
    if kind is float and (type(value) in (int, float) or value in _NOT_FINITE):
        return float(value)
    if type(value) is (origin or kind):
        return value
    raise ValueError(f"{where} can't be {value!r:.40}")
