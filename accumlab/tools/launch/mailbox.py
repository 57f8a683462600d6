"""Pass plain data between the processes of a run and their launcher, through files.

A file outlasts a process that is killed, and needs none of the other ranks to take part, as a collective would.
"""

import os
import pickle
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

SECONDS_FOR_A_POST = 20.0  # how long one rank waits for another to post something, before it goes on without
SECONDS_BETWEEN_READS = 0.01  # too short to notice


class Mailbox:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def post(self, name: str, value: Any) -> None:
        with (self.folder / name).open("ab") as file:
            file.write(pickle.dumps(value))

    def read(self, name: str) -> list[Any]:
        """Return all that has been posted under a name, up to where its writer was killed."""
        values = []
        with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), (self.folder / name).open("rb") as file:
            while True:
                values.append(pickle.load(file))
        return values

    def latest(self, name: str, wait: bool = False) -> Any:
        """Return the last value under a name, or None if there is none."""
        deadline = time.monotonic() + SECONDS_FOR_A_POST
        while not (values := self.read(name)) and wait and time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_READS)
        return values[-1] if values else None

    def report(self, value: Any) -> None:
        """Post under this process's own name."""
        self.post(f"process-{os.getpid()}", value)

    def reports(self) -> list[list[Any]]:
        """Return what each process has reported."""
        return [values for path in self.folder.glob("process-*") if (values := self.read(path.name))]
