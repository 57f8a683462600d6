"""What the checker found, what it saw, and what it could not judge."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from accumlab._text import joined, plural
from accumlab.tools.checker.findings import KINDS, NotChecked
from accumlab.tools.checker.log import Log
from accumlab.tools.checker.rules import RuleResults
from accumlab.tools.report import BaseReport, Finding, Part, headline, note, table, together

if TYPE_CHECKING:
    from accumlab._plotting import Picture

Verdict = Literal["findings", "clean", "partly judged", "not judged"]
Way = Literal["command", "magic", "watch"]  # how the checker was started, which decides how its advice is put

MOST_NOTES = 20  # more than a screen of what was not judged would hide the findings
SHORT_RUN = 8  # steps. A leak shows only once a variable has been seen to grow past several graphs
_WAIVERS = {"command": "--ignore {}", "magic": "%%check --ignore {}", "watch": 'watch(ignore=["{}"])'}
_INHERITED = (
    "`.grad` already held gradient from earlier code, such as another cell, and the first step used that too. The loop "
    "itself was judged without it. To start clean, call `zero_grad()` before the loop."
)


class Report(BaseReport):
    """The checker's verdict on one run, with its findings. It keeps no tensor and no model."""

    _KIND, _FINDING_KEYS = "check", (*BaseReport._FINDING_KEYS, "cell", "section")

    def __init__(self, log: Log, way: Way = "watch") -> None:
        super().__init__()
        self.judgement = RuleResults(not_checked=[NotChecked("anything", "the watch has not ended yet")])
        self._log, self._way = log, way

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in self.judgement.findings if finding.kind not in self._log.ignored]

    @property
    def verdict(self) -> Verdict:
        """It is "clean" only if every rule that is not ignored could judge every window."""
        if self.findings:
            return "findings"
        if not self.judgement.window:
            return "not judged"
        return "partly judged" if self._not_waived else "clean"

    @property
    def failed(self) -> bool:
        """Whether the checker itself failed."""
        return self.judgement.failed

    @property
    def seen(self) -> dict[str, int]:
        """Backward calls, optimizer steps (those by hand too), and the usual number of backward calls a step."""
        return {name: getattr(self.judgement, name) for name in ("backward_calls", "steps", "window")}

    @property
    def not_judged(self) -> list[str]:
        return [str(item) for item in self._not_waived[:MOST_NOTES]]

    @property
    def ignored(self) -> list[str]:
        """The ignored kinds of which something was found, or could not be judged."""
        kinds = {finding.kind for finding in self.judgement.findings}
        return sorted(self._log.ignored & kinds.union(*(item.kinds for item in self.judgement.not_checked)))

    @property
    def _not_waived(self) -> list[NotChecked]:
        return [item for item in self.judgement.not_checked if not item.kinds or set(item.kinds) - self._log.ignored]

    def _headline(self) -> str:
        """Return the verdict as a sentence, followed by what the checker saw."""
        run, ignored, not_checked = self.judgement, self.ignored, self._not_waived
        verify = "`accumlab verify`" if self._way == "command" else "`accumlab.verify()`"
        saw = f"Saw {plural(run.backward_calls, 'backward call')} and {plural(run.steps, 'step')}"
        saw += f". A step usually used the gradient of {plural(run.window, 'call')}." if run.window else "."
        saw += f" Left out, as asked: what was found or could not be judged of {joined(ignored)}." * bool(ignored)
        if counts := Counter(finding.severity for finding in self.findings):
            return f"{' and '.join(plural(number, severity) for severity, number in counts.items())}. {saw}"
        if self.verdict == "clean":
            limit = " That is too few steps to show a slow leak or a rare window." * (run.steps < SHORT_RUN)
            return (
                f"No {'other ' * bool(ignored)}mistake found. {saw}{limit} Checked each step for the {len(KINDS)} "
                f"kinds of mistake in graphs, clearing, weighting, order, precision and ranks; only {verify} measures "
                "the gradient."
            )
        reason = f"could not judge {not_checked[0]}" if not_checked else "no step with a gradient was seen"
        more = f" (and {len(not_checked) - 1} more, below)" if len(not_checked) > 1 else ""
        return (
            f"{self.verdict.capitalize()}: {reason}{more}. {saw} To measure the gradient, let {verify} compare this "
            "run with the big batch or, if that doesn't fit, with half the micro-batch size and twice the accumulation."
        )

    def _how_to_waive(self) -> str:
        """Say which kinds to ignore. Say nothing if there is an error, or if no choice would make the run clean."""
        kinds = {finding.kind for finding in self.findings}.union(*(item.kinds for item in self._not_waived))
        can_be_clean = self.judgement.window and all(item.kinds for item in self._not_waived)
        if not kinds or not can_be_clean or any(finding.severity == "error" for finding in self.findings):
            return ""
        option = _WAIVERS[self._way].format(",".join(sorted(kinds)))
        return f"If you know that this is right, waive it with `{option}`."

    def _parts(self) -> Iterator[Part]:
        verdict = headline(self._headline())
        rows = [[found.severity, found.kind, self._where(found), found.lesson] for found in self.findings]
        not_checked = self.not_judged if self.findings else self.not_judged[1:]  # the headline has the first
        notes = [f"Could not judge {item}" for item in not_checked]
        notes += _INHERITED * self._log.inherited_gradient, self._how_to_waive(), self._note_on_files()
        # A page is read from its top. A terminal shows the end of a text, so that has the summary and the verdict.
        yield verdict._replace(text="")
        yield from map(self._finding_as_part, self.findings)
        yield table(["severity", "kind", "where", "lesson"], rows)._replace(html="")
        yield together(verdict._replace(html=""), *map(note, notes))

    def _fields(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "findings": list(map(self._finding_as_json, self.findings)),
            "seen": self.seen,
            "not_judged": self.not_judged,
            "ignored": self.ignored,
        }

    def _picture_as_html(self) -> str:
        graph = next((crash.graph for crash in self._log.crashes if crash.graph), None)
        if self.findings and graph and "text/html" in (drawn := graph.still()[0]):
            return drawn["text/html"]
        return self.plot()._repr_mimebundle_()[0]["text/html"] if self._log.backward_calls else ""

    def plot(self) -> "Picture":
        """Draw the log around the first finding: the backward calls against the steps that used them."""
        from accumlab.tools.checker.picture import plot_log

        return plot_log(self._log, self.findings)
