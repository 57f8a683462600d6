"""The checker's probes: what it needs to know of a loop, beyond what every recording logs. Nothing here judges."""

from collections.abc import Iterator
from contextlib import contextmanager

from accumlab.tools.checker.log import Log
from accumlab.tools.checker.record.averages import Averages, Buffers
from accumlab.tools.checker.record.backwards import BackwardDetails
from accumlab.tools.checker.record.crashes import ErrorExplainer, noting_origins
from accumlab.tools.checker.record.leaks import LeakScan
from accumlab.tools.checker.record.ranks import RanksProbe
from accumlab.trace.recorder import Recorder

# Ranks comes first, because how closely a loss is read depends on whether there are any.
PROBES = (RanksProbe, Averages, Buffers, BackwardDetails, LeakScan, ErrorExplainer)


@contextmanager
def recording(log: Log) -> Iterator[Recorder]:
    """Record the block into `log`, with all the checker's probes."""
    recorder = Recorder(log)
    with noting_origins(), recorder.recording(*(probe(log, recorder.tracker) for probe in PROBES)):
        yield recorder
