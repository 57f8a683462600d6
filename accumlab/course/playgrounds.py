"""The playground: any two schemes on any task, side by side."""

import functools
import html
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from accumlab import _device
from accumlab._state import preserved
from accumlab._text import numbered
from accumlab._training import Batch, Scheme
from accumlab.course import panes, playground_runs
from accumlab.course.figure_cache import Drawn, side_by_side
from accumlab.course.panels import Panel
from accumlab.course.playground_runs import WindowResult, first_window, training
from accumlab.experiments import Task, data, schemes, tasks

_CODE_CSS = (
    "flex:1 1 380px;min-width:0;margin:0;padding:8px;background:#8881;"
    "white-space:pre-wrap;word-break:normal;font-size:12px;line-height:1.35"
)


class Playground(Panel):
    """A panel over `tasks` and `schemes`, with the two chosen schemes' source under its picture."""

    def __init__(self, own: tuple[Scheme | Task, ...], device: torch.device) -> None:
        taken: Counter[str] = Counter()
        own_tasks = {numbered(item.name, taken): item for item in own if isinstance(item, Task)}
        bundled = _bundled_tasks()
        functions = [item for item in own if not isinstance(item, Task)]
        chosen = schemes.choose(functions, bundled["digits"]) if functions else []
        known = {name: scheme for task in bundled.values() for name, scheme in schemes.available(task).items()}
        self._own_schemes = {f"your {name}" if name in known else name: scheme for name, scheme in chosen}
        self.tasks, self.schemes, self.device = bundled | own_tasks, known | self._own_schemes, device
        self._run = functools.cache(self._run_uncached)
        self.source = widgets.HTML()
        first, second, *_ = (list(self._own_schemes) or ["divide_by_n"]) + ["accumulate"]
        options: dict[str, Any] = {
            "micro_batch_size": [1, 2, 3, 4, 6, 8, 12, 16, 32, 64],
            "batch_size": [8, 16, 32, 64],
            "raggedness": [0, 0.25, 0.5, 0.75, 0.9],
            "task": list(self.tasks),
            "first": list(self.schemes),
            "second": list(self.schemes),
            "optimizer": list(playground_runs.OPTIMIZERS),
        }
        draw = functools.partial(self._draw, task=[*own_tasks, "Hamlet"][0], first=first, second=second)
        # A learner's loss may use a tensor outside its model, so restore the training state after each drawing.
        super().__init__(preserved()(draw) if own else draw, options)
        for control in self.controls.values():  # in two columns, so that they and the picture fit on one screen
            control.layout.width = "400px"
        columns = widgets.Box(list(self.controls.values()), layout={"flex_flow": "row wrap", "max_width": "840px"})
        self.widget.children = (columns, *self.widget.children[len(self.controls) :], self.source)

    def _run_uncached(self, run: Callable[..., Any], task: str, scheme: str, *settings: Any) -> Any:
        # The bundled schemes go by name, because gradient_cache is made anew for each task.
        return run(self.tasks[task], self._own_schemes.get(scheme, scheme), *settings, self.device)

    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._run.cache_clear()

    def _show(self) -> None:
        chosen = dict.fromkeys(self.controls[side].value for side in ("first", "second"))
        listings = "".join(f'<pre style="{_CODE_CSS}">{html.escape(self._source_of(name))}</pre>' for name in chosen)
        self.source.value = f'<div class="tex2jax_ignore" style="display:flex;flex-wrap:wrap;gap:8px">{listings}</div>'
        super()._show()

    def _source_of(self, name: str) -> str:
        function = self.schemes[name]
        try:
            return textwrap.dedent(inspect.getsource(getattr(function, "func", function)))
        except (OSError, TypeError):
            return f"{name}: Python has no source for it"

    def _failure(self, task: str, scheme: str, sizes: tuple[int, ...]) -> str | None:
        if scheme == "gradient_cache" and not self.tasks[task].encode:
            return "it needs a task with encode and joint_loss, such as batch Dice"
        return self._run(first_window, task, scheme, sizes).row.failure

    def _draw(
        self,
        task: str,
        first: str,
        second: str,
        micro_batch_size: int = 8,
        batch_size: int = 32,
        raggedness: float = 0.5,
        optimizer: str = "Adam, lr=0.01",
    ) -> Drawn:
        sizes = playground_runs.ragged_sizes(batch_size, micro_batch_size, raggedness)
        failures = {name: self._failure(task, name, sizes) for name in (first, second)}
        working = [name for name, failure in failures.items() if not failure]
        windows = {name: self._run(first_window, task, name, sizes) for name in working}
        if not windows:
            raise ValueError("; ".join(f"{name} can't run here: {failure}" for name, failure in failures.items()))
        findings = [
            f"{name} can't run here ({failure})" if failure else f"{name} has an error of {windows[name].row.error:.2g}"
            for name, failure in failures.items()
        ]
        losses = {"big_batch": self._run(training, task, "big_batch", (batch_size,), optimizer)}
        losses |= {name: self._run(training, task, name, sizes, optimizer) for name in working}
        big = self._run(first_window, task, "big_batch", (batch_size,))
        split = " + ".join(map(str, sizes[:4])) + " + …" * (len(sizes) > 4)
        title = f"{task}, in micro-batches of {split} samples: {', and '.join(findings)}"
        return _picture(title, windows, big, losses, optimizer.partition(",")[0])


def _picture(
    title: str, windows: dict[str, WindowResult], big: WindowResult, losses: dict[str, list[float]], optimizer: str
) -> Drawn:
    rows = {name: window.row for name, window in windows.items()}
    shares = next(iter(windows.values())).shares
    weights = {name: row.weights for name, row in rows.items() if row.weights}
    highest = max([*shares, *(max(found) for found in weights.values())])
    ceiling = next((top for top in (0.25, 0.5, 1) if highest <= top), highest)  # so that the axis seldom moves
    traces = {name: window.trace for name, window in windows.items() if window.trace}
    limit = big.trace.peak_bytes if big.trace else 0
    top = max(1.25 * limit, *(trace.peak_bytes for trace in traces.values()))
    errors = {name: row.error or 0 for name, row in rows.items()}
    times = {name: 1000 * (row.seconds or 0) for name, row in {**rows, "big_batch": big.row}.items()}
    start, steps = losses["big_batch"][0], range(playground_runs.STEPS + 1)
    span = (min(0, *losses["big_batch"]), start + 0.5 * abs(start) or 1)
    return side_by_side(
        title,
        panes.weights("weights on the losses", weights, shares, top=ceiling),
        panes.bars("gradient error", errors, "distance from big_batch", least=1),
        panes.curves(f"training with {optimizer}", losses, "optimizer step", "loss", x=steps, ylim=span),
        *(panes.memory(name, trace, top, limit=limit, limit_name="big_batch's peak") for name, trace in traces.items()),
        panes.bars("time for a window", times, "ms"),
    )


def _predict(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    return model(batch[0]).sigmoid(), batch[1]


def _dice(predicted: Tensor, true: Tensor) -> Tensor:
    return 1 - (2 * (predicted * true).sum() + 1) / (predicted.sum() + true.sum() + 1)


def _bundled_tasks() -> dict[str, Task]:
    """Return the tasks to choose from. They are small, because every move trains them."""
    nuclei = tasks.nuclei(width=8, size=16)
    digits = TensorDataset(*data.digits())  # in a list, `preserved` would copy each image at every move
    return {
        "digits": replace(tasks.digits(), samples=digits),
        "digits, BatchNorm": replace(tasks.digits(batchnorm=True), samples=digits),
        "Hamlet": tasks.hamlet(depth=1, context=48),
        "nuclei": nuclei,
        "nuclei, batch Dice": replace(
            nuclei, loss_fn=lambda model, batch: _dice(*_predict(model, batch)), encode=_predict, joint_loss=_dice
        ),
    }


def playground(*own: Scheme | Task, device: str | torch.device = "auto") -> Playground:
    """Return a panel that runs two schemes side by side, on `device`.

    `own` are schemes and Tasks of your own, which are added to the choices, and chosen.

    >>> course.playground(tasks.digits(width=8), device="cpu").controls["task"].value
    'digits'
    """
    for item in own:
        if isinstance(item, nn.Module) or not (callable(item) or isinstance(item, Task)):
            raise TypeError(
                f"playground can't add a {type(item).__name__}; pass an accumlab.Task, "
                "or a scheme: a function of (model, loss_fn, window, count)"
            )
    return Playground(own, _device.resolve(device))
