"""Protect the files that this process had opened before a run began. Their writes name no path to redirect."""

import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import compress
from typing import Any

from accumlab.tools.launch.overlay import Overlay


@contextmanager
def file_objects_redirected(overlay: Overlay) -> Iterator[None]:
    """Send the writes of Python's open file objects to the overlay's copies."""
    with ExitStack() as stack:
        for file, buffers in _files_open_for_writing().items():
            stack.enter_context(_writing_to_a_copy(file, buffers, overlay))
        yield


@contextmanager
def native_writes_refused() -> Iterator[None]:
    """Guard the open files that native code writes, which can't be moved to a copy.

    A SQLite connection is read-only in the block. A writable memory map or HDF5 file can't be made so, and raises.
    """
    writable = [array.filename for array in _instances("numpy", "memmap") if array.mode in ("r+", "w+")]
    writable += [item.file.filename for item in _instances("h5py", "HLObject") if item and item.file.mode == "r+"]
    if names := [name for name in writable if name and os.path.isfile(name)]:
        raise ValueError(
            f"{names[0]} is open for writing, as a memory map or an HDF5 file, so verify can't keep the runs from "
            'changing it; open it with mode="r", open it inside your function, or pass allow_writes=True'
        )
    with ExitStack() as stack:
        for connection in _instances("sqlite3", "Connection"):
            stack.enter_context(_read_only(connection))
        yield


def _instances(module: str, *names: str) -> list[Any]:
    """Return every object of these classes. A module that was never imported has none."""
    if not sys.modules.get(module):
        return []
    gc.unfreeze()  # `get_objects` leaves out what `gc.freeze` has frozen
    objects = gc.get_objects()
    classes = tuple(getattr(sys.modules[module], name) for name in names)
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, classes)}
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))


def _files_open_for_writing() -> dict[io.FileIO, list[Any]]:
    """Return each file that is open for writing, with the buffered and text streams above it."""
    files: dict[io.FileIO, list[Any]] = {}
    for stream in _instances("io", "TextIOWrapper", "BufferedWriter", "BufferedRandom", "FileIO"):
        with suppress(ValueError, OSError, AttributeError, TypeError):  # closed, detached, or without a name
            buffer = getattr(stream, "buffer", stream)
            file = getattr(buffer, "raw", buffer)
            is_named = not isinstance(file.name, int) and os.path.isfile(file.name)
            if is_named and file.writable() and os.path.samestat(os.stat(file.name), os.fstat(file.fileno())):
                files.setdefault(file, []).append(stream)
    return files


@contextmanager
def _writing_to_a_copy(file: io.FileIO, buffers: list[Any], overlay: Overlay) -> Iterator[None]:
    """Point an open file's descriptor at the overlay's copy, as for a log that the notebook opened earlier."""
    _flush(buffers)
    descriptor, position = file.fileno(), file.tell()
    real = os.dup(descriptor)
    with open(overlay.for_writing(os.fsdecode(file.name)), "ab+" if "a" in file.mode else "rb+") as copy:
        copy.seek(position)
        os.dup2(copy.fileno(), descriptor, inheritable=False)
    try:
        yield
    finally:
        _flush(buffers)
        if not file.closed:
            os.dup2(real, descriptor, inheritable=False)
        os.close(real)


def _flush(streams: list[Any]) -> None:
    for stream in streams:
        with suppress(ValueError):
            stream.flush()


@contextmanager
def _read_only(connection: Any) -> Iterator[None]:
    """Have SQLite refuse a connection's writes, if it has a file."""

    def restore() -> None:
        with suppress(sqlite3.ProgrammingError):  # the run may have closed the connection
            cursor.execute(f"PRAGMA query_only = {before}")

    sqlite3 = sys.modules["sqlite3"]
    with ExitStack() as stack:
        with suppress(sqlite3.DatabaseError):  # it is closed already, or only another thread may use it
            cursor = sqlite3.Cursor(connection)  # this one gives plain rows, whatever the connection's row_factory
            files = [os.path.basename(os.fsdecode(row[2])) for row in cursor.execute("PRAGMA database_list")]
            (before,) = cursor.execute("PRAGMA query_only").fetchone()
            # IPython saves its history while a cell runs, and stops for good after one error.
            if any(files) and "history.sqlite" not in files:
                cursor.execute("PRAGMA query_only = 1")
                stack.callback(restore)
        yield
