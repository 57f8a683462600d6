"""Replace the functions that take a file's path with ones that use the overlay's paths."""

import errno
import functools
import itertools
import os
import pkgutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any
from urllib.parse import quote, unquote

from accumlab._patching import after_import, replaced
from accumlab.tools.launch.overlay import Overlay, is_a_device, is_within

Function = Callable[..., Any]
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


class Redirection:
    """Calls file functions on the overlay's paths. Its handlers take the real function, and then its arguments."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay
        self._thread = threading.local()
        self._opened: dict[int, str] = {}  # by descriptor, for the calls that take a `dir_fd`

    @property
    def is_paused(self) -> bool:
        return getattr(self._thread, "is_paused", False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let this thread see the real files, as the overlay itself must."""
        before, self._thread.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self._thread.is_paused = before

    def translate(self, path: Any, mode: str, follow: bool = True, dir_fd: int | None = None) -> Any:
        """Return the path to use for a `mode` as `open` takes it. What is no path, such as a buffer, stays as it is."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return path
        name = self._name(path, dir_fd)
        with self.paused():
            if "x" in mode or "-" in mode:  # h5py spells it "w-"
                found = self.overlay.for_creating(name)
            elif set(mode) & set("wa+"):
                found = self.overlay.for_writing(name, follow, keep_content="w" not in mode)
            else:
                found = self.overlay.for_reading(name, follow)
        if found == os.fsdecode(path):
            return path
        return os.fsencode(found) if isinstance(os.fspath(path), bytes) else found

    def call(self, place: int, keyword: str, mode: str, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function whose path has that place or keyword. Without a `mode`, its next argument is the mode."""
        mode = mode or str(args[place + 1] if len(args) > place + 1 else kwargs.get("mode", "r"))
        options = kwargs.get("follow_symlinks", True), kwargs.get("dir_fd")
        if len(args) > place:
            args = (*args[:place], self.translate(args[place], mode, *options), *args[place + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = self.translate(kwargs[keyword], mode, *options)
        return real(*args, **kwargs)

    def open(self, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # it calls `os.open`, perhaps on another path
            return real(*args, **kwargs)
        return self.call(0, "file", "", real, *args, **kwargs)

    def os_open(self, real: Function, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> int:
        how = "+" if flags & WRITE_FLAGS else "r"
        if flags & os.O_CREAT and flags & os.O_EXCL:
            how = "x"
        elif flags & os.O_TRUNC:
            how = "w"
        descriptor = real(self.translate(path, how, dir_fd=dir_fd), flags, mode, dir_fd=dir_fd)
        self._opened[descriptor] = os.path.abspath(self._name(path, dir_fd))
        return descriptor

    def on_link(self, real: Function, /, path: Any, **kwargs: Any) -> Any:
        return real(self.translate(path, "r", False, kwargs.get("dir_fd")), **kwargs)

    def remove(self, _: Function, /, path: Any, *, dir_fd: int | None = None, is_folder: bool = False) -> None:
        with self.paused():
            self.overlay.remove(self._name(path, dir_fd), is_folder)

    def rename(self, _: Function, /, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        with self.paused():
            self.overlay.rename(self._name(src, src_dir_fd), self._name(dst, dst_dir_fd))

    def link(self, real: Function, /, src: Any, dst: Any, **kwargs: Any) -> None:
        """Link to a copy of the source, because a write through the new link would reach the real one."""
        source = self.translate(src, "+", dir_fd=kwargs.get("src_dir_fd"))
        real(source, self.translate(dst, "x", dir_fd=kwargs.get("dst_dir_fd")), **kwargs)

    def connect(self, real: Function, /, database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        path, mark, query = name.removeprefix("file:").partition("?")
        if path == ":memory:" or "mode=memory" in query:
            return real(database, *args, **kwargs)
        if name.startswith("file:"):
            copy = self.translate(unquote(path), "r" if "mode=ro" in query else "+")
            database = f"file:{quote(copy, safe='/:')}{mark}{query}"
        else:
            database = self.translate(database, "+")
        return real(database, *args, **kwargs)

    def getcwd(self, real: Function, /) -> str:
        return self.overlay.name_of(real())

    def listdir(self, real: Function, /, path: Any = None) -> list[Any]:
        entries = self._list(path)
        return real(path) if entries is None else entries

    def scandir(self, real: Function, /, path: Any = None) -> Any:
        entries = self._list(path)
        if entries is None:
            return real(path)
        folder = self._opened[path] if isinstance(path, int) else os.fspath(path or os.curdir)
        return _Entries([_Entry(entry, os.path.join(folder, entry)) for entry in entries])

    def _list(self, path: Any) -> list[Any] | None:
        folder = self._opened.get(path) if isinstance(path, int) else os.fspath(path or os.curdir)
        with self.paused():
            entries = None if folder is None else self.overlay.list_folder(os.fsdecode(folder))
        return list(map(os.fsencode, entries)) if entries and isinstance(folder, bytes) else entries

    def _name(self, path: Any, dir_fd: int | None) -> str:
        if dir_fd is None:
            return os.fsdecode(path)
        folder = self._opened.get(dir_fd) or os.readlink(f"/proc/self/fd/{dir_fd}")
        return os.path.join(folder, os.fsdecode(path))


class _Entries(itertools.chain["_Entry"]):
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *_: Any) -> None:
        """No descriptor is open, so there is nothing to close."""

    __exit__ = close


class _Entry:
    """Like `os.DirEntry`, which can't be made from Python."""

    def __init__(self, name: Any, path: Any) -> None:
        self.name, self.path = name, path

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) if follow_symlinks else stat.S_ISDIR(os.lstat(self.path).st_mode)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) if follow_symlinks else stat.S_ISREG(os.lstat(self.path).st_mode)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False


def _path(place: int, keyword: str, mode: str = "") -> Function:
    """Return the handler for a function whose path has that place or keyword."""
    return lambda redirection, /, *args, **kwargs: redirection.call(place, keyword, mode, *args, **kwargs)


def _skip_upload(*_: Any, **__: Any) -> None:
    """Skip an upload. A run can reach its end in a few steps, and would publish that model over the real one."""
    print("accumlab skipped an upload to the Hugging Face Hub. To make it, pass --allow-writes.", file=sys.stderr)


# Each function's handler, by the module that has to be imported first. A handler takes a Redirection, the real
# function, and that function's arguments. The libraries are here because they open their files in native code.
FUNCTIONS: dict[str, dict[str, Function]] = {
    "io": {"open": Redirection.open, "FileIO": Redirection.open},
    "os": {
        **dict.fromkeys(["stat", "access", "statvfs", "chdir", "listxattr", "getxattr"], _path(0, "path", "r")),
        **dict.fromkeys(["chmod", "chown", "utime", "truncate", "setxattr", "removexattr"], _path(0, "path", "+")),
        **dict.fromkeys(["mkdir", "mkfifo", "mknod"], _path(0, "path", "x")),
        **dict.fromkeys(["lstat", "readlink"], Redirection.on_link),
        **dict.fromkeys(["rename", "replace"], Redirection.rename),
        **dict.fromkeys(["remove", "unlink"], Redirection.remove),
        "rmdir": functools.partial(Redirection.remove, is_folder=True),
        "symlink": _path(1, "dst", "x"),
        "link": Redirection.link,
        "open": Redirection.os_open,
        "getcwd": Redirection.getcwd,
        "listdir": Redirection.listdir,
        "scandir": Redirection.scandir,
    },
    "sqlite3": {"connect": Redirection.connect},
    "numpy": {"lib._datasource.open": _path(0, "path")},  # `savetxt` and `loadtxt` keep `open` in a table
    "torch": {
        "_C.PyTorchFileWriter.__init__": _path(1, "", "w"),
        "_C.PyTorchFileReader.__init__": _path(1, "", "r"),
        "_C.ScriptModule.save": _path(1, "filename", "w"),
        "_C.ScriptFunction.save": _path(1, "filename", "w"),
        "_C.import_ir_module": _path(1, "", "r"),
        "UntypedStorage.from_file": _path(0, "filename", "r"),
        "distributed.FileStore.__init__": _path(1, "file_name", "+"),
        "autograd.profiler.profile.export_chrome_trace": _path(1, "path", "w"),
    },
    "safetensors": {"serialize_file": _path(1, "filename", "w"), "safe_open": _path(0, "filename", "r")},
    "tokenizers": {"Tokenizer.save": _path(1, "path", "w"), "Tokenizer.from_file": _path(0, "path", "r")},
    "pyarrow": {"memory_map": _path(0, "path")},  # how `datasets` reads back what it has mapped
    "h5py": {"File.__init__": _path(1, "name")},
    "huggingface_hub.hf_api": dict.fromkeys(["HfApi.create_commit", "create_commit"], _skip_upload),
    "huggingface_hub._upload_pipeline": {"pipelined_upload": _skip_upload},
}
if sys.platform == "win32":  # there, these don't go through `os.stat`
    FUNCTIONS["os"] |= dict.fromkeys(["path.exists", "path.isdir", "path.isfile"], _path(0, "path", "r"))

# Python's audit events that change a file, with the places of their paths.
_CHANGES = {"open": [0], "os.rename": [0, 1], "os.link": [0, 1], "os.symlink": [1]}
_CHANGES |= dict.fromkeys(["os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod", "os.utime"], [0])
_NATIVE_MODULES = ("posix", "nt", "_io")  # the import system reads through these, and must stay quick
_NATIVE_KINDS = (BuiltinFunctionType, type)
_NAMES = {path.rpartition(".")[2] for paths in FUNCTIONS.values() for path in paths}

_searched: dict[int, tuple[int, list[str]]] = {}
_active: list[Redirection] = []  # outermost first
_stand_ins: dict[tuple[str, str], "_StandIn"] = {}


@contextmanager
def redirecting(overlay: Overlay) -> Iterator[None]:
    """Send the file functions of every thread to the overlay during the block."""
    _add_audit_hook()
    with ExitStack() as stack:
        loaded = [module for module in FUNCTIONS if module in sys.modules]
        _install(loaded, stack)  # all at once, because each call looks through every module
        for module in FUNCTIONS.keys() - loaded:
            stack.enter_context(after_import(module, functools.partial(_install, [module], stack)))
        _active.append(redirection := Redirection(overlay))
        stack.callback(_active.remove, redirection)
        yield


def _install(modules: list[str], stack: ExitStack) -> None:
    """Replace these modules' functions, there and wherever they were imported by name."""
    native = {}
    for module, path in [(name, path) for name in modules for path in FUNCTIONS[name]]:
        *parents, name = path.split(".")
        owner: Any = sys.modules[module]
        for parent in parents:
            owner = getattr(owner, parent, None)
        real = getattr(owner, name, None)  # some exist only on one system
        if real is None or isinstance(real, _StandIn):
            continue
        stand_in = _stand_ins.setdefault((module, path), _StandIn(real, FUNCTIONS[module][path]))
        stack.enter_context(replaced(owner, name, stand_in))
        if type(real) in _NATIVE_KINDS:
            native[real] = stand_in
    for owner in _importers() if native else ():
        for name in _native_names(owner):
            value: Any = vars(owner).get(name)
            real = value.__func__ if type(value) is staticmethod else value
            if type(real) in _NATIVE_KINDS and real in native:
                stack.enter_context(replaced(owner, name, native[real]))


def _native_names(owner: Any) -> list[str]:
    """Return the names that may hold one of the functions. A module is searched again only if it has grown."""
    names = vars(owner)
    if _searched.get(id(owner), (-1,))[0] != len(names):
        found = [name for name, value in list(names.items()) if _may_be_a_file_function(value)]
        _searched[id(owner)] = len(names), found
    return _searched[id(owner)][1]


def _may_be_a_file_function(value: Any) -> bool:
    return type(value) in (staticmethod, _StandIn) or type(value) in _NATIVE_KINDS and value.__name__ in _NAMES


def _importers() -> Iterator[Any]:
    """Yield what may have copied a name, as `from os import remove` does. Python 3.13 does so in a class of `glob`."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name not in _NATIVE_MODULES:
            yield module
        if name == "glob":
            yield from (each for each in list(vars(module).values()) if isinstance(each, type))


class _StandIn:
    """Replaces a file function or class.

    Every run uses the same object, so a module that imported it during one run is redirected in later runs too.
    """

    def __init__(self, real: Any, handler: Function) -> None:
        self.__wrapped__, self._handler = real, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._call_real
        redirections = [redirection for redirection in _active if not redirection.is_paused]
        for redirection in redirections:
            function = functools.partial(self._handler, redirection, function)
        try:
            return function(*args, **kwargs)
        except OSError as error:
            if redirections and isinstance(error.filename, str):
                error.filename = redirections[-1].overlay.name_of(error.filename)
            raise

    def _call_real(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, _: Any = None) -> Any:
        is_a_method = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if is_a_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"{self.__wrapped__.__module__}:{self.__qualname__}",)

    # shutil asks whether `os.stat in os.supports_dir_fd`.
    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(subclass, self.__wrapped__)

    def __mro_entries__(self, _: Any) -> tuple[type]:
        return (self.__wrapped__,)


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_refuse_direct_changes)  # once, because it can't be removed


def _refuse_direct_changes(event: str, args: tuple[Any, ...]) -> None:
    """Stop a real function that was out of the stand-ins' reach, as in a default argument, from changing a file."""
    if event not in _CHANGES or not _active or (event == "open" and not args[2] & WRITE_FLAGS):
        return
    if sys._getframe(1).f_code is _StandIn._call_real.__code__:
        return
    for path in (args[place] for place in _CHANGES[event] if not isinstance(args[place], int)):
        with _active[-1].paused():
            name, target = os.path.abspath(os.fsdecode(path)), os.path.realpath(os.fsdecode(path))
        if not is_a_device(name) and not is_within(target, _active[-1].overlay.real_folders):
            why = "accumlab can't redirect this write, and allows it only with --allow-writes"
            raise PermissionError(errno.EACCES, f"Permission denied ({why})", path)
