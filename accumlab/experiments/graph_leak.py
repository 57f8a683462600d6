"""The retained-graph leak as an experiment: an LSTM whose state is, or is not, detached between steps."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import cycle, islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accumlab import _device
from accumlab._torch_private import unobserved
from accumlab.experiments import data
from accumlab.experiments.comparing import Progress, plain_limit, whole_number
from accumlab.experiments.results import Leak, LeakRow, versions
from accumlab.memory import track_memory

WEEKS_PER_STEP = 16
STAGGER = 131  # weeks between a batch's sequences: not whole years, so that their seasons differ


def leak(
    steps: int = 100,
    *,
    width: int = 32,
    batch_size: int = 8,
    device: str | torch.device = "auto",
    limit: float | None = None,
    progress: Progress | None = None,
) -> Leak:
    """Train on weekly CO₂ with `retain_graph=True` and with `detach()`, and measure each of their `steps`.

    The model is an LSTM of `width` units, which reads `batch_size` sequences at once on `device`. `limit` is a memory
    limit in bytes. `progress(done, total, what)` is called before each of the two runs.

    >>> rows = experiments.leak(steps=3).by_scheme()
    >>> rows["retain_graph"][-1].live_bytes > rows["detach"][-1].live_bytes
    True
    """
    steps, width = whole_number("steps", steps), whole_number("width", width)
    batch_size, limit = whole_number("batch_size", batch_size), plain_limit(limit)
    where = _device.resolve(device)
    rows: list[LeakRow] = []
    for done, scheme in enumerate(("retain_graph", "detach")):
        if progress:
            progress(done, 2, scheme)
        with torch.enable_grad(), _device.running_out_raises(where):
            sizes = _run(_Loop(scheme, width, batch_size, where), steps, limit, timed=False)
            times = _run(_Loop(scheme, width, batch_size, where), len(sizes), None, timed=True)
        for step, (size, time) in enumerate(zip(sizes, times, strict=False), 1):
            rows.append(LeakRow(scheme, step, int(size), time))
        if len(times) < steps:
            rows.append(LeakRow(scheme, len(times) + 1, failure="out of memory"))
    settings = {"steps": steps, "width": width, "batch_size": batch_size, "limit": limit}
    return Leak(tuple(rows), _device.describe(where), versions(), settings)


class _Loop:
    def __init__(self, scheme: str, width: int, batch_size: int, device: torch.device) -> None:
        with _device.seeded(0):
            self.lstm, self.head = nn.LSTM(1, width).to(device), nn.Linear(width, 1).to(device)
        changes = data.co2().diff()
        self.series = torch.stack([changes.roll(-STAGGER * row) for row in range(batch_size)], 1)[..., None].to(device)
        self.retain, self.device = scheme == "retain_graph", device

    def steps(self) -> Iterator[None]:
        state: tuple[Tensor, ...] | None = None
        parameters = [*self.lstm.parameters(), *self.head.parameters()]
        for start in cycle(range(0, len(self.series) - WEEKS_PER_STEP, WEEKS_PER_STEP)):
            output, state = self.lstm(self.series[start : start + WEEKS_PER_STEP], state)
            loss = F.mse_loss(self.head(output), self.series[start + 1 : start + WEEKS_PER_STEP + 1])
            # Backward's memory is not counted: it leaves only gradients, which are dropped below. Counting it would
            # take minutes where the LSTM isn't one fused operation, as on Apple silicon.
            with unobserved():
                loss.backward(retain_graph=self.retain)
            for parameter in parameters:
                # Through .data, as old code does: autograd can't see the change, so it leaks instead of raising.
                parameter.data.sub_(parameter.grad, alpha=0.01)  # type: ignore[arg-type]
                parameter.grad = None
            if not self.retain:
                state = tuple(tensor.detach() for tensor in state)
            yield


def _run(loop: _Loop, steps: int, limit: float | None, timed: bool) -> list[float]:
    """Return each step's time or live bytes, up to the step that runs out of memory."""
    readings: list[float] = []
    try:
        with nullcontext() if timed else track_memory(loop.device, limit) as trace:
            start = _device.clock(loop.device)
            for _ in islice(loop.steps(), steps):
                now = _device.clock(loop.device)
                readings.append(now - start if trace is None else trace.live_bytes)
                start = now
    except RuntimeError as error:
        if not _device.is_out_of_memory(error):
            raise
    _device.release_memory(loop.device)
    return readings
