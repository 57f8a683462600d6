"""Track which `nn.Module` is running, and add up bytes by module."""

import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from accumlab._text import format_bytes, shorten_left
from accumlab._torch_private import Node, next_sequence_number, not_compiled, sequence_number

MOST_LISTED = 3  # modules listed after a summary; more would bury it
LONGEST_NAME = 64  # characters; a short suffix is ambiguous, as each ResNet stage has a `layers.0.layer.2`


class ModuleLog:
    """Records which named module is running, on the thread that created the log. It keeps no module alive."""

    def __init__(self) -> None:
        self.names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._thread = threading.get_ident()
        self._running: list[str | None] = [None]
        # Nodes with a sequence number of `_numbers[i]` or later were made by the module `_makers[i]`.
        self._numbers = [-1]
        self._makers: list[str | None] = [None]

    def name(self, model: nn.Module, prefix: str = "") -> None:
        for name, module in model.named_modules(prefix=prefix):
            self.names.setdefault(module, name)

    @property
    def current(self) -> str | None:
        return self._running[-1]

    def maker_of(self, node: Node) -> str | None:
        """Return the name of the module that was running when the node was made."""
        return self._makers[bisect_right(self._numbers, sequence_number(node)) - 1]

    @contextmanager
    def following(self) -> Iterator[None]:
        # Global hooks, because a module's own would be copied and pickled with it, and would turn off fast paths.
        with register_module_forward_pre_hook(self.enter), register_module_forward_hook(self.leave, always_call=True):
            yield

    @not_compiled
    def enter(self, module: nn.Module, _: Any) -> None:
        if self._is_followed():
            self._running.append(self.names.get(module, self.current))
            self._record_switch()

    @not_compiled
    def leave(self, *_: Any) -> None:
        if self._is_followed() and len(self._running) > 1:
            self._running.pop()
            self._record_switch()

    def _is_followed(self) -> bool:
        return not is_compiling() and threading.get_ident() == self._thread

    def _record_switch(self) -> None:
        number = next_sequence_number()
        if number == self._numbers[-1]:  # the previous module made no node
            del self._numbers[-1], self._makers[-1]
        self._numbers.append(number)
        self._makers.append(self.current)


def require_model(model: object) -> None:
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}; put several in an nn.ModuleDict")


def ancestor(module: str, depth: int | None) -> str:
    """Return the first `depth` parts of a module's dotted name."""
    return ".".join(module.split(".")[:depth])


def totals_by_module(sizes: Iterable[tuple[str | None, int]], depth: int | None) -> dict[str, int]:
    """Add up sizes by module, largest first. The key "" holds what belongs to the root module, or to none."""
    if depth is not None and (not isinstance(depth, int) or depth < 1):
        raise ValueError(f"depth={depth!r} is not possible; pass 1 for the model's children, 2 for theirs, or None")
    totals: Counter[str] = Counter()
    for module, size in sizes:
        totals[ancestor(module or "", depth)] += size
    return {module: size for module, size in totals.most_common() if size}


def spoken(module: str) -> str:
    """Return a module's name for use in a sentence. The children of a Sequential have only numbers for names."""
    return f"layer {module}" if module[:1].isdigit() else module


def list_largest(totals: Mapping[str, int]) -> list[str]:
    """Return a line for each of the largest modules, from what `totals_by_module` gave."""
    largest = islice(filter(None, totals), MOST_LISTED)
    return [f"{spoken(shorten_left(module, LONGEST_NAME))}: {format_bytes(totals[module])}" for module in largest]
