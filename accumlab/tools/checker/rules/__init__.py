"""A rule is a pure function of the log.

It yields a `Finding` where the log shows a mistake, and a `NotChecked` where the log shows neither that nor its
absence.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import mode

from accumlab.tools.checker.findings import Finding, NotChecked
from accumlab.tools.checker.log import Log
from accumlab.tools.checker.rules import coverage, gradients, graphs, ordering, scaling, splitting, weighting
from accumlab.trace.log import Step

RULES: list[Callable[[Log], Iterable[Finding | NotChecked]]] = [
    coverage.what_ran,
    graphs.crashes,
    graphs.graph_leak,
    gradients.double_counted,
    gradients.stale_grad,
    gradients.foreign_grad,
    gradients.cleared_inside_window,
    gradients.partly_cleared,
    gradients.cleared_before_step,
    gradients.never_stepped,
    gradients.stale_optimizer,
    weighting.uneven_lengths,
    gradients.leftover_grad,
    splitting.unsynced_grad,
    ordering.nonfinite_grad,
    ordering.stale_autocast,
    ordering.low_precision_sum,
    scaling.misscaled_loss,
    scaling.nothing_accumulated,
    weighting.uneven_weighting,
    splitting.batchnorm_split,
    splitting.moving_buffer,
    splitting.coupled_split,
    ordering.scaler_misuse,
    ordering.misplaced_clip,
    ordering.scheduler_per_microbatch,
    ordering.average_per_microbatch,
    coverage.unreadable_steps,
    coverage.unexplained_calls,
]


@dataclass
class RuleResults:
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    failed: bool = False  # the recorder or a rule raised an error
    backward_calls: int = 0
    steps: int = 0
    window: int = 0  # the usual number of backward calls in a step; 0 if no step's gradient could be followed


def judge(log: Log) -> RuleResults:
    """Run every rule. Keep one finding for each kind and line, and put the errors first."""
    findings: dict[object, Finding] = {}
    not_checked: dict[NotChecked, None] = {}
    failed = log.failed
    for rule in RULES:
        try:
            for result in rule(log):
                if isinstance(result, NotChecked):
                    not_checked[result] = None
                else:
                    findings.setdefault(result.identity, result)
        except Exception as error:
            not_checked[NotChecked(rule.__name__, f"the rule failed ({error!r})")] = None
            failed = True
    errors_first = sorted(findings.values(), key=lambda finding: finding.severity)
    window = mode([len(step.calls) for step in log.events(Step) if step.calls] or [0])
    return RuleResults(errors_first, list(not_checked), failed, log.backward_calls, log.steps, window)
