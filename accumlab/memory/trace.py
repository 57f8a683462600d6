"""What `track_memory` counted."""

from array import array
from typing import TYPE_CHECKING

from accumlab._text import format_bytes

if TYPE_CHECKING:
    from accumlab._plotting import Picture

KINDS = ("activations", "gradients", "other")


class MemoryTrace:
    """Bytes of the tensors made inside a `track_memory` block. It is up to date inside the block too.

    `timeline[kind]` has the live bytes after each allocation and release. *Activations* come from operations that
    autograd records, *gradients* from backward (`.grad`, and those in flight), *other* is the rest.
    """

    def __init__(self) -> None:
        self.peak_bytes = 0
        self.live_bytes = 0
        self.allocator_peak_bytes: int | None = None  # CUDA's own figure, once the block has ended
        self.live = dict.fromkeys(KINDS, 0)
        self.at_peak = dict.fromkeys(KINDS, 0)
        self.timeline = {kind: array("q", [0]) for kind in KINDS}

    def _add(self, kind: str, size: int) -> None:
        self.live[kind] += size
        self.live_bytes += size
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
            self.at_peak = dict(self.live)
        for name, series in self.timeline.items():
            series.append(self.live[name])

    def plot(self, title: str | None = None) -> "Picture":
        from accumlab.memory.plot import plot_traces

        return plot_traces({"": self}, title or f"Tensor memory peaked at {format_bytes(self.peak_bytes)}")

    def __repr__(self) -> str:
        return f"<MemoryTrace: peak {format_bytes(self.peak_bytes)}, {format_bytes(self.live_bytes)} still alive>"
