"""Run copies of the schedulers ahead. One that is stepped too often may keep the right rate for hundreds of steps."""

import copy
import math
import warnings
from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from accumlab.tools.verifier.runs import FutureRates
from accumlab.trace import events

# A forecast goes on to this multiple of the step at which the rate first falls, and this many steps more. By then, a
# schedule of another length has shown itself.
OVERRUN, FEWEST_STEPS = 1.25, 500
MOST_CALLS = 100_000  # of one optimizer's schedulers, while they are still warming up or constant


class Schedules:
    def __init__(self) -> None:
        # For each optimizer, the schedulers called before its first step, between its steps, and since its last.
        self._calls: dict[int, list[list[Any]]] = defaultdict(lambda: [[]])

    def scheduler_stepped(self, event: events.SchedulerStepped) -> None:
        self._calls[_identity(event.scheduler.optimizer)][-1].append(event.scheduler)

    def optimizer_stepped(self, optimizer: Any) -> None:
        self._calls[_identity(optimizer)].append([])

    def future_rates(self) -> list[FutureRates]:
        """Return a forecast for each optimizer. It has no rates unless the same calls came between all its steps."""
        with events.muted():
            return [_run_ahead(calls) for calls in self._calls.values()]


def _identity(optimizer: Any) -> int:
    """Identify an optimizer by its first parameter, which a framework's wrapper around it shares."""
    return next((id(parameter) for group in optimizer.param_groups for parameter in group["params"]), 0)


def _run_ahead(calls: list[list[Any]]) -> FutureRates:
    between, since = calls[1:-1], calls[-1]
    if len(between) < 2 or not between[0] or between[0] != between[1]:  # an epoch's last window may be shorter
        return FutureRates(len(calls), 0, [], is_stepped=any(calls[:-1]))
    groups = [{**group, "params": [], "lr": float(group["lr"])} for group in between[0][0].optimizer.param_groups]
    stand_in = SimpleNamespace(param_groups=groups, step=None)  # a scheduler looks `step` up, to warn
    copies = {scheduler: _copy(scheduler, stand_in) for scheduler in set(between[0])}
    forecast, due = FutureRates(len(calls), len(between[0]), []), between[0][len(since) :]
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # it may end, or want a metric
        declines_at = math.inf
        while len(forecast.rates) < min(MOST_CALLS // forecast.calls, OVERRUN * declines_at + FEWEST_STEPS):
            for scheduler in due:
                copies[scheduler].step()
            forecast.rates.append([float(group["lr"]) for group in groups])
            due = between[0]
            if len(forecast.rates) > 1 and forecast.rates[-1] < forecast.rates[-2]:
                declines_at = min(declines_at, len(forecast.rates))
    return forecast


def _copy(value: Any, optimizer: Any) -> Any:
    """Copy a scheduler and those inside it, for another optimizer. A deep copy might copy a whole trainer."""
    if type(value) is list:
        return [_copy(item, optimizer) for item in value]
    if not isinstance(value, LRScheduler):
        return value
    twin = copy.copy(value)
    vars(twin).update({name: _copy(part, optimizer) for name, part in vars(value).items()}, optimizer=optimizer)
    return twin
