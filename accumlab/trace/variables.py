"""Find the tensors that the user's variables reach, with the names that a person would use for them."""

import ctypes
import inspect
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any

from torch import Tensor, nn

from accumlab._torch_private import MODULE_TABLES
from accumlab.trace.places import frames, is_users

MOST_OBJECTS = 100_000  # bounds the time of one search
FEW_KEYS = 16  # a dict with more keys is a collection, and not a record whose keys are worth naming
BOUNDED = 1000  # a deque with a maxlen up to this is a sliding window, and no leak
DEPTH = 3  # levels to look into the ends of a long container, as for a list of dicts of tuples
LONG = 2000  # a longer container is taken for a data set, unless one of its ends has a graph
OWN_REFERENCES = 3  # to a frame's dict: the frame's, ours, and that of `getrefcount`. With more, someone else uses it
_PLAIN = (str, bytes, int, float, complex, type(None), range, types.FrameType, types.CodeType, types.TracebackType)
_NOTEBOOK = ("In", "Out", "get_ipython", "exit", "quit", "_ih", "_oh", "_dh")
_NOT_SEARCHED = ("IPython", "ipykernel", "matplotlib", "logging", "_pytest", "accumlab.tools", "accumlab.trace")
Named = tuple[str, Any]


def reachable(namespace: dict[str, Any] | None = None, kind: type = Tensor) -> Iterator[Named]:
    """Yield each object of this kind that the user's variables or `namespace` reach, as `reached_from` does."""
    return reached_from(_roots(namespace), kind)


def reached_from(roots: list[Named], kind: type = Tensor) -> Iterator[Named]:
    """Yield each object of this kind under its shortest name, without looking inside it. A list's are `name[*]`."""
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < MOST_OBJECTS:
        name, value = queue.popleft()
        if issubclass(type(value), kind):  # not isinstance, which would run a proxy's __class__
            yield name, value
        elif not issubclass(type(value), (Tensor, *_PLAIN)) and id(value) not in seen:
            seen[id(value)] = value
            queue.extend(_inside(name, value))


def _roots(namespace: dict[str, Any] | None) -> list[Named]:
    found: list[Named] = []
    spaces = {id(namespace): namespace or {}}
    for frame in frames():
        if is_users(frame.f_code.co_filename):
            spaces[id(frame.f_globals)] = frame.f_globals
            found += locals_of(frame)
    for space in spaces.values():
        found += [(name, value) for name, value in list(space.items()) if name not in _NOTEBOOK and name[:2] != "__"]
    return found


def locals_of(frame: types.FrameType, is_traced: bool = False) -> list[Named]:
    """Return a function's variables. `is_traced` says that this is called from a trace function."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a module's or a cell's are its globals
        return []
    variables = frame.f_locals
    found = list(variables.items())
    # Before Python 3.13 this is a copy that stays on the frame, and would keep this step's tensors alive.
    if type(variables) is dict and sys.getrefcount(variables) <= OWN_REFERENCES:
        if is_traced:  # Python writes the copy back after a trace function, unless that has been done already
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables.clear()
    return found


def _inside(name: str, value: Any) -> Iterator[Named]:
    kind = type(value)
    if issubclass(kind, type | types.ModuleType):
        yield from _members(name, value)
        return
    if issubclass(kind, dict):
        yield from _values(name, value)
    elif issubclass(kind, list | tuple | set | deque):
        yield from _items(name, value)
    elif kind is types.FunctionType and is_users(value.__code__.co_filename):
        yield from _captured(name, value)
    elif kind is types.MethodType:
        yield f"{name}.__self__", value.__self__
    elif kind is types.GeneratorType and _is_paused_in_users_code(value):
        yield from locals_of(value.gi_frame)
    yield from _attributes(name, value)


def _is_paused_in_users_code(generator: Any) -> bool:
    return bool(generator.gi_frame) and not generator.gi_running and is_users(generator.gi_code.co_filename)


def _values(name: str, mapping: dict[Any, Any]) -> Iterator[Named]:
    items = list(dict.items(mapping))
    few = len(items) <= FEW_KEYS and all(type(key) is str and not any(map(str.isdigit, key)) for key, _ in items)
    if _worth_a_look([item for _, item in items]):
        yield from ((f"{name}[{key!r}]" if few else f"{name}[*]", item) for key, item in items)


def _items(name: str, container: Any) -> Iterator[Named]:
    base = next(base for base in (list, tuple, set, deque) if issubclass(type(container), base))
    if base is deque and container.maxlen is not None and container.maxlen <= BOUNDED:
        # Only the latest item can grow, by holding a chain of graphs.
        yield from ((f"{name}[-1]", item) for item in islice(reversed(container), 1))
    elif _worth_a_look(members := list(base.__iter__(container))) and not _are_plain(members):
        yield from ((f"{name}[*]", item) for item in members)


def _members(name: str, owner: Any) -> Iterator[Named]:
    """Yield the members of a class or a module, if it is the user's."""
    module = sys.modules.get(owner.__module__) if issubclass(type(owner), type) else owner
    file = vars(module).get("__file__") if module else None
    if is_users(file) if file else module is None or vars(module).get("__name__") == "__main__":
        yield from ((f"{name}.{key}", item) for key, item in list(vars(owner).items()) if key[:2] != "__")


def _captured(name: str, function: types.FunctionType) -> Iterator[Named]:
    for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield variable, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
    yield from zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False)


def _attributes(name: str, value: Any) -> Iterator[Named]:
    """Yield an object's attributes without running any of its code, because a property could have side effects."""
    kind = type(value)
    if kind.__module__ in ("builtins", "collections") and kind is not types.FunctionType:
        return
    if str(kind.__module__).startswith(_NOT_SEARCHED):
        return
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        attributes = {}
    for key, member in vars(kind).items() if "__slots__" in vars(kind) else ():
        if isinstance(member, types.MemberDescriptorType):
            try:
                attributes[key] = member.__get__(value)
            except AttributeError:
                continue
    if issubclass(kind, nn.Module):
        for store in MODULE_TABLES:
            attributes.update(attributes.pop(store, {}))
    yield from ((f"{name}.{key}", item) for key, item in attributes.items() if _may_hold_a_tensor(item))
    yield kind.__name__, kind


def _may_hold_a_tensor(value: Any) -> bool:
    """Return False for plain values and empty containers, such as a module's dozen tables of hooks."""
    return len(value) > 0 if type(value) in (dict, OrderedDict, set) else not issubclass(type(value), _PLAIN)


def _are_plain(items: list[Any]) -> bool:
    """Return whether no item can hold a tensor. That is quick, for the many lists of a tokenized data set."""
    return all(map(issubclass, map(type, items), repeat(_PLAIN)))


def _worth_a_look(items: list[Any]) -> bool:
    if len(items) <= LONG:
        return True
    ends = [items[0], items[-1]]
    for _ in range(DEPTH):
        if any(issubclass(type(item), Tensor) and item.grad_fn is not None for item in ends):
            return True
        ends = [
            inner
            for item in ends
            if not issubclass(type(item), (Tensor, *_PLAIN))
            for _, inner in islice(_inside("", item), FEW_KEYS)
        ]
    return False
