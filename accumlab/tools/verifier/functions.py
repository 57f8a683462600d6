"""Call two functions, one after the other, each as far as its first steps."""

import math
import numbers
import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path

import torch

from accumlab._device import RandomState, gpus_in_use
from accumlab._state import preserved
from accumlab.tools.launch import child
from accumlab.tools.launch.open_files import native_writes_refused
from accumlab.tools.verifier.determinism import seeds
from accumlab.tools.verifier.experiment import compare_runs
from accumlab.tools.verifier.record.session import Session
from accumlab.tools.verifier.report import VerifyResult
from accumlab.tools.verifier.runs import SEED, Run, Settings
from accumlab.trace.places import is_torch_or_ours

_verifying = threading.Lock()


class _HasAllSteps(BaseException):
    """Unwinds the training once it has its steps. It is no Exception, so that the program's handlers let it through."""


def verify(
    reference: Callable[[], object],
    candidate: Callable[[], object],
    *,
    steps: int | None = None,
    tolerance: float | None = None,
    ignore: Collection[str] = (),
    allow_writes: bool = False,
) -> VerifyResult:
    """Call two functions that train, stop each after a few optimizer steps, and compare what they did.

    `reference` is the run that you trust, usually the big batch, and `candidate` is the run to check. Neither takes an
    argument. The result has a `verdict`: "same", "different" or "undecided".

    By default it compares the first steps, an epoch's last and the next epoch's first. With `steps`, it compares that
    many from the start. `tolerance` is the relative error that still counts as the same. `ignore` lists kinds of the
    checker's findings that are not to stand in the way of "same".

    Random state is put back afterwards, and so are models and optimizers that were made before the call. No file is
    written, unless `allow_writes` is true.

    >>> def train(size):
    ...     model = torch.nn.Linear(1, 1)
    ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ...     for x in torch.ones(8, 1).split(size):
    ...         model(x).mean().backward()  # not divided
    ...     optimizer.step()
    >>> accumlab.verify(lambda: train(8), lambda: train(2)).verdict
    'different'
    """

    def run(settings: Settings) -> Run:
        function = candidate if settings.role == "candidate" else reference
        restore()
        seeds.seed_all(SEED)
        torch.manual_seed(SEED)  # the GPUs too
        if allow_writes:
            return _run(function, settings)
        with child.protecting_this_process(Path(settings.folder)) as protection:
            done = _run(function, settings)
        done.kept_from_writing = protection.kept_from_writing
        return done

    _require_valid(reference, candidate, steps, tolerance)
    if not _verifying.acquire(blocking=False):
        raise RuntimeError("verify() can't be nested or run in two threads at once; let the first call end")
    try:
        # The first optimizer loads the compiler, which would take the wrappers for torch's own functions for good.
        torch.optim.SGD([torch.zeros(1)])
        with preserved() as restore, ExitStack() as stack:
            if not allow_writes:
                stack.enter_context(native_writes_refused())
            stack.callback(RandomState(gpus_in_use()).restore)
            return compare_runs(run, _name(candidate), steps and int(steps), tolerance, ignore)
    finally:
        _verifying.release()


def _require_valid(reference: object, candidate: object, steps: object, tolerance: object) -> None:
    for role, function in (("reference", reference), ("candidate", candidate)):
        if isinstance(function, str):
            raise TypeError(f'{role} is a string; to compare commands, run accumlab verify "COMMAND" "COMMAND"')
        if not callable(function):
            raise TypeError(
                f"{role} must be a function that trains, not {type(function).__name__}; "
                "pass `lambda: train(...)`, and not the result of calling it"
            )
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, numbers.Integral) or int(steps) < 1):
        raise ValueError(f"steps={steps!r} is not a number of optimizer steps; pass a whole number, 1 or more")
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < math.inf):
        raise ValueError(f"tolerance={tolerance!r} is not a relative error; pass a number above 0, such as 1e-3")


def _run(function: Callable[[], object], settings: Settings) -> Run:
    def stop_if_done() -> None:
        if session.recorder.is_done:
            session.conclude(completed=False)
            raise _HasAllSteps

    session = Session(settings, stop_if_done)
    run = Run(settings, _name(function), [session.trace])
    with session.recording():
        try:
            function()
        except _HasAllSteps:
            return run
        except (Exception, SystemExit) as error:
            has_ended_well = isinstance(error, SystemExit) and not error.code
            if not has_ended_well and not session.recorder.is_done:
                run.crash = f"raised {type(error).__name__}"
                run.output = child.format_traceback(error, is_torch_or_ours)
        session.conclude(completed=not run.crash)
    return run


def _name(function: Callable[[], object]) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)
