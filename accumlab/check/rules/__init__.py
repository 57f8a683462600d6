"""A rule is a pure function from the ledger to findings. When the record doesn't show a mistake, it says nothing."""

from collections.abc import Callable, Iterable

from accumlab.check.findings import Finding
from accumlab.check.ledger import Ledger
from accumlab.check.rules import counting, discards, graphs, ordering, weighting

RULES: list[Callable[[Ledger], Iterable[Finding]]] = [
    graphs.crashes,
    graphs.graph_leak,
    counting.double_counted,
    counting.stale_grad,
    counting.foreign_grad,
    discards.cleared_inside_window,
    discards.cleared_before_step,
    discards.never_stepped,
    discards.leftover_grad,
    weighting.misscaled_loss,
    weighting.uneven_weighting,
    weighting.batchnorm_split,
    ordering.scaler_misuse,
    ordering.misplaced_clip,
    ordering.scheduler_per_microbatch,
]


def judge(ledger: Ledger) -> list[Finding]:
    """One finding for each kind and line, errors first."""
    found: dict[object, Finding] = {}
    for rule in RULES:
        try:
            for finding in rule(ledger):
                found.setdefault((finding.kind, finding.file, finding.cell, finding.line), finding)
        except Exception as error:
            ledger.note(f"{rule.__name__}: the rule failed ({error!r})")
    return sorted(found.values(), key=lambda finding: finding.severity)
