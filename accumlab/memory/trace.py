"""What `track_memory` counted."""

from array import array
from itertools import accumulate
from typing import TYPE_CHECKING

from accumlab._modules import list_largest, totals_by_module
from accumlab._text import format_bytes

if TYPE_CHECKING:
    from accumlab._plotting import Picture

MEMORY_KINDS = ("activations", "gradients", "other")


class MemoryTrace:
    """Bytes of the tensors made inside a `track_memory` block. It is up to date inside the block too.

    `timeline[kind]` has the live bytes after each allocation and release. *Activations* come from operations that
    autograd records, *gradients* from backward (`.grad`, and those in flight), *other* is the rest.
    """

    def __init__(self, has_modules: bool = False) -> None:
        self.has_modules = has_modules
        self.peak_bytes = 0
        self.live_bytes = 0
        self.allocator_peak_bytes: int | None = None  # CUDA's own figure, once the block has ended
        self.live = dict.fromkeys(MEMORY_KINDS, 0)
        self.at_peak = dict.fromkeys(MEMORY_KINDS, 0)
        self.timeline = {kind: array("q", [0]) for kind in MEMORY_KINDS}
        self._changes: list[tuple[str | None, int]] = []  # the module and signed size of each allocation and release
        self._changes_at_peak = 0

    def _add(self, kind: str, size: int, module: str | None = None) -> None:
        self.live[kind] += size
        self.live_bytes += size
        if self.has_modules:
            self._changes.append((module, size))
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
            self.at_peak = dict(self.live)
            self._changes_at_peak = len(self._changes)
        for name, series in self.timeline.items():
            series.append(self.live[name])

    def by_module(self, depth: int | None = None) -> dict[str, int]:
        """Return each module's bytes at the peak, largest first. It needs `track_memory(model=model)`.

        `depth=1` adds them up under the model's children, `depth=2` under theirs, and None lists every module. The key
        "" holds what was made outside the model's submodules.

        >>> model = torch.nn.Sequential(torch.nn.ReLU())
        >>> with accumlab.track_memory(model=model) as trace:
        ...     output = model(torch.ones(100))
        >>> sorted(trace.by_module().items())  # the input, and the ReLU's output
        [('', 400), ('0', 400)]
        """
        self._require_modules()
        return totals_by_module(self._changes[: self._changes_at_peak], depth)

    def timeline_of(self, module: str) -> list[int]:
        """Return the live bytes of `module` and its submodules, at the start and after each allocation and release.

        `module` is a name from `model.named_modules()`. It needs `track_memory(model=model)`.

        >>> model = torch.nn.Sequential(torch.nn.ReLU())
        >>> with accumlab.track_memory(model=model) as trace:
        ...     output = model(torch.ones(100))
        >>> trace.timeline_of("0")  # the input is made, then the output, and then the input is freed
        [0, 0, 400, 400]
        """
        self._require_modules()
        own = (size if f"{name or ''}.".startswith(f"{module}.") else 0 for name, size in self._changes)
        return list(accumulate(own, initial=0))

    def _require_modules(self) -> None:
        if not self.has_modules:
            raise ValueError("this trace knows no modules; pass the model, as in track_memory(model=model)")

    def plot(self, title: str | None = None) -> "Picture":
        """Return a figure of the live bytes over time, split by kind. Without a `title`, it states the peak.

        >>> with accumlab.track_memory() as trace:
        ...     ones = torch.ones(1000)
        >>> trace.plot().savefig("memory.png")
        """
        from accumlab.memory.plot import plot_traces

        return plot_traces(title or f"Tensor memory peaked at {format_bytes(self.peak_bytes)}", {"": self})

    def plot_modules(self, title: str | None = None, *, depth: int | None = None) -> "Picture":
        """Return a bar chart of the ten largest entries of `by_module(depth)`, with one more bar for the rest.

        Without a `title`, it states the peak. It needs `track_memory(model=model)`.

        >>> model = torch.nn.Sequential(torch.nn.ReLU())
        >>> with accumlab.track_memory(model=model) as trace:
        ...     output = model(torch.ones(100))
        >>> trace.plot_modules("One layer", depth=1).savefig("modules.png")
        """
        from accumlab.memory.plot import plot_modules

        return plot_modules(self, title, depth)

    def __repr__(self) -> str:
        largest = ", ".join(list_largest(self.by_module())) if self.has_modules else ""
        peak = format_bytes(self.peak_bytes) + (f" (largest: {largest})" if largest else "")
        return f"<MemoryTrace: peak {peak}, {format_bytes(self.live_bytes)} still alive>"
