"""Replace or wrap an attribute for the length of a block, or once its module is imported."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_INHERITED = object()


@dataclass
class _Patch:
    before: Any
    is_open: bool = True


_patches: dict[tuple[int, str], list[_Patch]] = {}  # by the owner's id and the attribute's name, oldest first


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set `owner.name` to `value`. Blocks may overlap: a patch is undone once all later ones have been."""
    key, patch = (id(owner), name), _Patch(vars(owner).get(name, _INHERITED))
    setattr(owner, name, value)
    patches = _patches.setdefault(key, [])
    patches.append(patch)
    try:
        yield
    finally:
        patch.is_open = False
        while patches and not patches[-1].is_open:
            before = patches.pop().before
            if before is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
        if not patches:
            del _patches[key]


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Have `around(original, *args, **kwargs)` called in place of `owner.name`."""
    original = getattr(owner, name)
    active = True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # After `from torch import randn` in the block, the wrapper outlives it, so it must then do nothing extra.
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    if isinstance(owner, ModuleType):  # so that pickle finds it by name
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    with replaced(owner, name, wrapper):
        try:
            yield
        finally:
            active = False


@contextmanager
def after_import(name: str, callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` as soon as the module has been imported in the block, or at once if it is loaded already."""
    if name in sys.modules:
        callback()
        yield
        return
    finder = _Finder(name, callback)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    """An import hook that calls `callback` once, after the module `name` has been executed."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name, self._callback = name, callback
        self._is_disabled = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_disabled:
            return None
        self._is_disabled = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_disabled = False
        if spec and spec.loader:
            self._wrap_loader(spec.loader)
        return spec

    def _wrap_loader(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if not self._is_disabled:
                self._is_disabled = True
                self._callback()

        loader.exec_module = exec_module
