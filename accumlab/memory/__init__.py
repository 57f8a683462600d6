"""Count live tensor bytes, and plot them."""

from accumlab.memory.trace import MemoryTrace
from accumlab.memory.track import track_memory

__all__ = ["MemoryTrace", "track_memory"]
