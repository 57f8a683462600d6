"""Where the bundled files are, and how results get to disk."""

import json
import os
import re
import uuid
from pathlib import Path
from typing import Any


def bundled(folder: str) -> Path:
    """Return the `data` or `notebooks` folder. It is inside the package when installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_bundled" / folder
    return installed if installed.is_dir() else package.parent / folder


def lesson_path(name: str) -> str:
    """Return a path that opens a lesson: the learner's copy if it is in the working folder, or else the bundled one."""
    file = f"{name}.ipynb"
    return file if Path(file).is_file() else str(bundled("notebooks") / file)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write `content` to `path` completely or not at all, so that a crash can't damage an earlier result."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device must not be replaced
        Path(path).write_bytes(content)
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"can't write {path}: the folder {target.parent} doesn't exist; create it first")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: str | os.PathLike[str], document: dict[str, Any]) -> None:
    """Write a document atomically. Numbers that aren't finite become the strings "nan", "inf" and "-inf"."""
    finite = json.loads(json.dumps(document), parse_constant=lambda word: str(float(word)))
    write_atomically(path, (json.dumps(finite, indent=1) + "\n").encode())


def joined_scripts(*paths: Path) -> str:
    """Return JavaScript modules as one, without their imports of each other. A widget takes a single module."""
    return re.sub(r"(?m)^import .*\n", "", "\n".join(path.read_text(encoding="utf-8") for path in paths))
