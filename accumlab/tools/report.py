"""What the reports of both tools are made of, and how they become text, HTML and JSON."""

import html
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from accumlab._files import lesson_path, write_json
from accumlab._text import html_table, listed, text_table, tinted_box, with_code
from accumlab.trace.places import label

FORMAT = 1
COLOURS = {"error": "#D55E00", "warning": "#E69F00", "": "#D55E00"}  # by severity. A difference has none

# The lessons that a report can point to.
LESSON_01, LESSON_02, LESSON_03 = "01_backward_a_second_time", "02_grad_adds_up", "03_scaling_the_loss"
LESSON_05, LESSON_06, LESSON_07 = "05_graphs_that_never_die", "06_batchnorm", "07_mixed_precision"
LESSON_08, LESSON_09 = "08_several_gpus", "09_losses_that_dont_split"
LESSON_10 = "10_check_your_own_loop"  # its checklist is for a difference whose cause is not known


@dataclass(frozen=True)
class Finding:
    """One mistake, with its place and its fix.

    In a checked notebook, `cell` counts code cells from 1, and `line` is within that cell.
    """

    kind: str
    severity: str
    file: str
    line: int
    message: str
    fix: str
    lesson: str
    source: str = ""
    cell: int | None = None
    clock: int = field(default=0, repr=False, compare=False)  # where in the log the evidence is
    section: str = ""  # a heading in the lesson

    @property
    def identity(self) -> tuple[object, ...]:
        """Findings that agree in this are reported once."""
        return self.kind, self.file, self.cell, self.line


class Part(NamedTuple):
    """A part of a report, in both forms. It is left out of a form in which it is empty."""

    text: str
    html: str


class BaseReport(ABC):
    """A tool says which parts and fields its report has, and this class prints, displays and saves them."""

    _KIND: str  # of its JSON
    _FINDING_KEYS: tuple[str, ...] = ("kind", "severity", "file", "line", "message", "fix", "lesson", "source")

    def __init__(self, kept_from_writing: Sequence[str] = ()) -> None:
        self.kept_from_writing = list(kept_from_writing)
        self._folder = Path.cwd()  # paths are shown from where the run began

    @abstractmethod
    def _parts(self) -> Iterator[Part]: ...

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    def _picture_as_html(self) -> str:
        return ""

    def __repr__(self) -> str:
        return "\n\n".join(part.text for part in self._parts() if part.text)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        page = "".join(part.html for part in self._parts()) + self._picture_as_html()
        return {"text/html": f'<div class="tex2jax_ignore">{page}</div>', "text/plain": repr(self)}, {}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to `path` as JSON. An earlier file is replaced whole or not at all."""
        document = {"format": FORMAT, "kind": self._KIND, **self._fields(), "kept_from_writing": self.kept_from_writing}
        write_json(path, document)

    def _shown(self, file: str) -> str:
        return str(Path(file).relative_to(self._folder)) if Path(file).is_relative_to(self._folder) else file

    def _where(self, finding: Finding) -> str:
        return label(self._shown(finding.file), finding.cell, finding.line)

    def _finding_as_part(self, found: Finding) -> Part:
        source = f"{found.line} | {found.source}" if found.source else ""
        lesson = lesson_path(found.lesson) + f', "{found.section}"' * bool(found.section)
        details = {"fix": found.fix, "lesson": lesson}
        return entry(self._where(found), found.kind, found.message, details, found.severity, source)

    def _finding_as_json(self, finding: Finding) -> dict[str, Any]:
        fields = asdict(finding) | {"where": self._where(finding)}
        return {key: fields[key] for key in self._FINDING_KEYS}

    def _note_on_files(self) -> str:
        names = listed([self._shown(name) for name in self.kept_from_writing])
        return names and f"Kept from being written: {names}. To write them, pass --allow-writes."


def headline(text: str) -> Part:
    """Return a paragraph that opens with the verdict, which ends at its first colon or full stop."""
    verdict, rest = re.split(r"(?<=[.:]) ", text, maxsplit=1)
    return Part(text, f"<p><b>{html.escape(verdict)}</b> {with_code(rest)}</p>")


def entry(where: str, kind: str, message: str, details: dict[str, str], severity: str = "", source: str = "") -> Part:
    """Return a finding or a difference. `details` has its further lines by their labels, of which one may be empty."""
    text = [f"{where}: {kind}: {message}", source]
    page = [f"<b>{kind}</b>{severity and f' ({severity})'} at {html.escape(where)}"]
    page += [source and f"<code>{html.escape(source)}</code>", with_code(message)]
    for name, line in details.items():
        if line:
            text.append(f"{name}: {line}" if name else line)
            page.append(f"<b>{name.capitalize()}:</b> {with_code(line)}" if name else with_code(line))
    return Part("\n    ".join(filter(None, text)), tinted_box(COLOURS[severity], *filter(None, page)))


def note(text: str) -> Part:
    return Part(text, text and f"<small>{with_code(text)}</small><br>")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Part:
    return Part(text_table(header, rows), html_table(header, rows)) if rows else Part("", "")


def quotation(heading: str, output: str) -> Part:
    page = f"<p>{html.escape(heading)}</p><pre>{html.escape(output)}</pre>"
    return Part("\n    ".join([heading, *output.splitlines()]), page)


def together(*parts: Part) -> Part:
    """Join parts without a blank line between them."""
    return Part("\n".join(part.text for part in parts if part.text), "".join(part.html for part in parts))
