"""Results as JSON files. docs/experiments.md describes the format."""

import json
import math
import os
import types
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any, get_args, get_origin

from accumlab._files import write_atomically
from accumlab.experiments.results import Comparison, Leak, LeakRow, Row

FORMAT = 1
_KINDS: dict[str, Any] = {"compare": Comparison, "leak": Leak}
_NOT_FINITE = ("nan", "inf", "-inf")  # JSON has no numbers for these, so they go as strings
_NEEDED_SETTINGS = {
    "task": str,
    "parameters": int,
    "batch_size": int,
    "micro_batch_sizes": tuple[int, ...],
    "precision": str,
}


def save(result: Any, path: str | os.PathLike[str]) -> None:
    document = _encode({"format": FORMAT, "kind": result.kind, **asdict(result)})
    write_atomically(path, (json.dumps(document, indent=1, allow_nan=False) + "\n").encode())


def load(path: str | os.PathLike[str]) -> Comparison | Leak:
    """Read what `result.save` or `--json` wrote. A file that can't be read raises ValueError, with the reason."""
    content = Path(path).read_bytes()
    try:
        document = json.loads(content)  # from bytes, json copes with a BOM and with UTF-16
        if not isinstance(document, dict) or type(document.get("format")) is not int or document["format"] < 1:
            raise ValueError('it has no "format" number')
        if document["format"] == FORMAT:
            return _result(document)
    except (ValueError, RecursionError, OverflowError) as error:
        raise ValueError(
            f"{path} is damaged, or is not an experiment's result ({error}); copy or run it again"
        ) from None
    raise ValueError(
        f"{path} has format {document['format']}, and this accumlab reads format {FORMAT}; upgrade accumlab"
    )


def _result(document: dict[str, Any]) -> Comparison | Leak:
    if str(document.get("kind")) not in _KINDS:
        raise ValueError(f'its "kind" is {document.get("kind")!r}, not one of {", ".join(_KINDS)}')
    result = _decode(document, _KINDS[document["kind"]], "the file")
    if not result.rows:
        raise ValueError("it has no rows")
    _decode(result.versions.get("torch"), str, "the torch version")
    if isinstance(result, Comparison):
        for name, kind in _NEEDED_SETTINGS.items():
            if not _decode(result.settings.get(name), kind, f"the setting {name!r}") and kind is not str:
                raise ValueError(f"the setting {name!r} is empty")
    return result


def _encode(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _decode(value: Any, kind: Any, where: str) -> Any:
    """Build a value of the annotated type. Fields that aren't known are passed over, so that more can be added."""
    origin = get_origin(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(value, get_args(kind)[0], where)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(item, get_args(kind)[0], f"{where}[{place}]") for place, item in enumerate(value))
    if kind in (Comparison, Leak, Row, LeakRow) and isinstance(value, dict):
        for field in fields(kind):
            if field.name not in value and (field.default is MISSING or kind in (Row, LeakRow)):
                raise ValueError(f"{where} has no {field.name!r}")
        return kind(**{f.name: _decode(value[f.name], f.type, f.name) for f in fields(kind) if f.name in value})
    if kind is float and (type(value) in (int, float) or value in _NOT_FINITE):
        return float(value)
    if type(value) is (origin or kind):
        return value
    raise ValueError(f"{where} can't be {value!r:.40}")
