"""`watch()`: record a block, and judge it at its end."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from accumlab._patching import after_import
from accumlab.tools.checker.findings import require_kinds
from accumlab.tools.checker.log import Log
from accumlab.tools.checker.report import Report, Way
from accumlab.tools.checker.rules import judge

if TYPE_CHECKING:
    from accumlab.trace.recorder import Recorder

_watching = threading.Lock()


def watch(ignore: Iterable[str] = ()) -> AbstractContextManager[Report]:
    """Watch the training loop inside the block. The report is filled in when the block ends, however it ends.

    `ignore` lists the kinds of mistake to waive. Watching changes no weight and no random number.

    >>> def train(size):
    ...     model = torch.nn.Linear(1, 1)
    ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ...     for x in torch.ones(8, 1).split(size):
    ...         model(x).mean().backward()  # not divided
    ...     optimizer.step()
    >>> with accumlab.watch() as report:
    ...     train(2)
    >>> report.findings[0].kind
    'misscaled-loss'
    """
    return Watch(ignore).running()


class Watch:
    """What `watch` does, with the handles that running a whole script needs."""

    def __init__(self, ignore: Iterable[str] = (), way: Way = "watch") -> None:
        self.log = Log(require_kinds(ignore))
        self.report = Report(self.log, way)
        self._recorder: Recorder | None = None
        self.is_concluded = False

    @contextmanager
    def running(self, namespace: dict[str, Any] | None = None) -> Iterator[Report]:
        """`namespace` has variables to look in, if their frame is gone by the end."""
        if not _watching.acquire(blocking=False):
            raise RuntimeError(
                "watch() can't be nested: a watch(), %%check or `accumlab check` is running; use that one"
            )
        completed = False
        with ExitStack() as stack:
            stack.callback(_watching.release)
            stack.enter_context(after_import("torch", lambda: self._begin(stack)))
            try:
                yield self.report
                completed = True
            except Exception:
                self.log.raised = True
                raise
            finally:
                self.conclude(completed, namespace)

    def _begin(self, stack: ExitStack) -> None:
        """Install the hooks. This waits until the watched code has imported torch, which reads the environment."""
        from accumlab.tools.checker.record import recording

        self._recorder = stack.enter_context(recording(self.log))

    def conclude(self, completed: bool, namespace: dict[str, Any] | None = None) -> None:
        if self.is_concluded:
            return
        self.is_concluded = True
        if self._recorder:
            self._recorder.finish(completed, namespace)
        self.report.judgement = judge(self.log)
