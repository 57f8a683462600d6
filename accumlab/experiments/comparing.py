"""Measure schemes against the big batch."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from accumlab import _device
from accumlab._state import preserved
from accumlab._training import Scheme
from accumlab.exact import NotExactError, accumulate
from accumlab.experiments import schemes as bundled_schemes
from accumlab.experiments import tasks
from accumlab.experiments.bench import MEASURES, Bench, no_gradient
from accumlab.experiments.gradients import cosine, fit_weights, gradient_error
from accumlab.experiments.results import Comparison, Row, versions
from accumlab.experiments.schemes import Choice, big_batch
from accumlab.experiments.tasks import Task

# Fitting the weights holds every micro-batch's gradient at once, so micro-batches × parameters is limited to this.
MOST_ELEMENTS_TO_FIT = 1 << 25
Progress = Callable[[int, int, str], None]


def compare(
    task: Task | str,
    schemes: Choice = None,
    *,
    batch_size: int,
    micro_batch_size: int,
    device: str | torch.device = "auto",
    precision: str | None = None,
    limit: float | None = None,
    measure: Collection[str] = MEASURES,
    repeats: int = 5,
    dropout: bool = False,
) -> Comparison:
    """Measure schemes against the big batch, on the task's first `batch_size` samples, `micro_batch_size` at a time.

    `task` is a `Task` or a bundled task's name. `schemes` is a list of names and functions, or a dict that names them,
    and by default has all the bundled ones that apply. Each runs on its own copy of the model, on `device`.
    `precision` casts to float64 or float32, or autocasts to bfloat16 or float16. `limit` is a memory limit in bytes.

    The error is always measured, and `measure` picks among "weights", "memory" and "time". A time is the quickest of
    `repeats` runs. Dropout is off while errors are measured, because its noise would hide them, unless `dropout=True`.

    >>> result = accumlab.compare("digits", ["undivided"], batch_size=32, micro_batch_size=8)
    >>> round(result["undivided"].error, 2)  # four times too large
    3.0
    """
    how: dict[str, Any] = {"device": device, "precision": precision, "limit": limit, "dropout": dropout}
    sizes = [micro_batch_size]
    return sweep(task, schemes, batch_size=batch_size, micro_batch_sizes=sizes, measure=measure, repeats=repeats, **how)


def sweep(
    task: Task | str,
    schemes: Choice = None,
    *,
    batch_size: int,
    micro_batch_sizes: Sequence[int],
    device: str | torch.device = "auto",
    precision: str | None = None,
    limit: float | None = None,
    measure: Collection[str] = MEASURES,
    repeats: int = 5,
    dropout: bool = False,
    progress: Progress | None = None,
) -> Comparison:
    """Run `compare`, whose arguments these are, at each of `micro_batch_sizes`.

    `progress(done, total, what)` is called before each row.

    >>> result = experiments.sweep("digits", ["accumulate"], batch_size=8, micro_batch_sizes=[2, 4], measure=[])
    >>> [row.micro_batch_size for row in result.rows]
    [2, 4]
    """
    batch_size, repeats = whole_number("batch_size", batch_size), whole_number("repeats", repeats)
    sizes, limit = _checked_sizes(batch_size, micro_batch_sizes), plain_limit(limit)
    if not set(measure) <= set(MEASURES):
        raise ValueError(f"measure={measure!r} is not known; pass a list with any of {', '.join(MEASURES)}")
    if not isinstance(task, Task | str):
        raise TypeError(f"task must be a Task or a bundled task's name, not a {type(task).__name__}")
    task = tasks.bundled(task, batch_size) if isinstance(task, str) else task
    bench = Bench(task, batch_size, device, precision, limit, dropout, measure, repeats)
    # The models are copies, but a loss may use a tensor or a teacher from outside its model.
    with preserved():
        return compare_on(bench, schemes, sizes, progress)


def compare_on(bench: Bench, schemes: Choice, sizes: list[int], progress: Progress | None = None) -> Comparison:
    """Measure each scheme at each size, on a bench that is set up."""
    batch_size = len(bench.samples)
    chosen = bundled_schemes.choose(schemes, bench.task)
    total = sum(1 if scheme is big_batch else len(sizes) for _, scheme in chosen)
    rows: list[Row] = []
    with torch.enable_grad(), _device.running_out_raises(bench.device):
        if progress:
            progress(0, total, "the reference gradient")
        reference_name, reference, noise_floor = _reference(bench, min(sizes))
        for size in sizes:
            parts = _own_gradients(bench, size)
            for name, scheme in chosen:
                if scheme is big_batch and size != sizes[0]:
                    continue
                row = Row(name, micro_batch_size=batch_size if scheme is big_batch else size)
                if progress:
                    progress(len(rows), total, f"{name}, micro-batches of {row.micro_batch_size}")
                rows.append(_measure(bench, row, scheme, reference, parts))
    settings = {
        "task": bench.task.name,
        "parameters": bench.parameters,
        "batch_size": batch_size,
        "micro_batch_sizes": sizes,
        "precision": bench.precision,
        "limit": bench.limit,
        **({"dropout": False} if bench.rates_switched_off else {}),
    }
    return Comparison(tuple(rows), _device.describe(bench.device), versions(), settings, reference_name, noise_floor)


def plain_limit(limit: Any) -> float | None:
    """Check a memory limit, and return it as a Python int or float, so that it can be saved as JSON."""
    if limit is None:
        return None
    if not isinstance(limit, Real) or not float(limit) >= 0:
        raise ValueError(f"limit={limit!r} is not a size; pass a number of bytes, such as 50e6, or None")
    return int(limit) if isinstance(limit, Integral) else float(limit)


def whole_number(name: str, value: Any) -> int:
    """Return the argument called `name` as a Python int. Raise ValueError unless it is an integer, 1 or more."""
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name}={value!r} is not possible; pass a whole number, 1 or more")
    return int(value)


def _checked_sizes(batch_size: int, given: Any) -> list[int]:
    sizes = given.tolist() if hasattr(given, "tolist") else given  # an array or a tensor
    if not isinstance(sizes, Iterable):
        raise ValueError(f"micro_batch_sizes={given!r} is not a list; pass sizes such as [1, 4, 16]")
    sizes = list(dict.fromkeys(whole_number("micro_batch_size", size) for size in sizes))
    if not sizes:
        raise ValueError("micro_batch_sizes is empty; pass at least one size")
    if max(sizes) > batch_size:
        raise ValueError(
            f"micro_batch_size={max(sizes)} is larger than batch_size={batch_size}; pass a value from 1 to {batch_size}"
        )
    return sizes


def _reference(bench: Bench, smallest: int) -> tuple[str, Tensor, float | None]:
    """Return the name, gradient and noise floor of the big batch, or of an exact scheme if that doesn't fit."""
    known = bundled_schemes.available(bench.task)
    fallback = next(name for name in ("gradient_cache", "exact_batchnorm", "accumulate") if name in known)
    if fallback != "gradient_cache":  # the bundled scheme accepts an inexact window, and a reference must not
        known[fallback] = partial(accumulate, exact_batchnorm=fallback == "exact_batchnorm")
    halves = [smallest >> shift for shift in range(smallest.bit_length())]
    candidates = [("big_batch", len(bench.samples))] + [(fallback, size) for size in halves]

    def attempt(name: str, size: int) -> tuple[str, Tensor, float | None]:
        try:
            gradient, is_random = bench.gradient(known[name], size)
        except NotExactError as error:
            raise ValueError(
                f"the big batch doesn't fit in memory, and {name} can't stand in for it; pass a smaller batch_size. "
                f"The reason is that {str(error).partition(': ')[0]}"
            ) from error
        if not gradient.any():
            raise no_gradient()
        noise = None
        if is_random or bench.collates_at_random(size):
            noise = gradient_error(bench.gradient(known[name], size, seed=1)[0], gradient)
        return name if name == "big_batch" else f"{name} in micro-batches of {size}", gradient, noise

    # This check uses two samples, because BatchNorm needs at least two.
    bench.if_it_fits(bench.require_own_gradient, min(len(bench.samples), 2))
    for name, size in candidates:
        if found := bench.if_it_fits(attempt, name, size):
            return found
    raise torch.OutOfMemoryError("not even one sample at a time fits in memory; use a smaller model or a higher limit")


def _own_gradients(bench: Bench, size: int) -> list[Tensor] | None:
    """Return each micro-batch's gradient, for fitting weights. Return None if not wanted, too large or failing."""
    if "weights" not in bench.measure or bench.parameters * -(-len(bench.samples) // size) > MOST_ELEMENTS_TO_FIT:
        return None
    try:
        return bench.if_it_fits(bench.own_gradients, size)
    except (RuntimeError, ValueError):  # the schemes will meet the same error, and their rows will show it
        return None


def _measure(bench: Bench, row: Row, scheme: Scheme, reference: Tensor, parts: list[Tensor] | None) -> Row:
    """Fill in the row, in separate passes: counting memory slows a run, and holding gradients takes memory."""
    size = row.micro_batch_size
    try:
        gradient, _ = bench.gradient(scheme, size)
        weights = fit_weights(gradient, parts) if parts else None
        distance = gradient_error(gradient, reference)
        done = replace(row, error=distance, cosine=cosine(gradient, reference), weights=weights)
        if "memory" in bench.measure:
            trace = bench.memory(scheme, size)
            done = replace(done, peak_bytes=trace.peak_bytes, allocator_peak_bytes=trace.allocator_peak_bytes)
        if "time" in bench.measure:
            done = replace(done, seconds=bench.seconds(scheme, size))
        return done
    except Exception as error:
        failure, full = f"{type(error).__name__}: {error}", _device.is_out_of_memory(error)
    if full:
        bench.release()
    return replace(row, failure=failure, out_of_memory=full)
