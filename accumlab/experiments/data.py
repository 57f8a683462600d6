"""The four bundled data sets, as CPU tensors. Credits are in data/README.md."""

import json
import runpy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accumlab._files import bundled

IGNORE = -100  # the label that cross_entropy skips
VOCABULARY = 128  # ASCII codes


def _lines(name: str) -> list[str]:
    return (bundled("data") / name).read_text(encoding="utf-8").splitlines()


def _shuffled(size: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))


def digits() -> tuple[Tensor, Tensor]:
    """Return images of 8 × 8 values from 0 to 1, and their labels, in a fixed shuffled order.

    >>> images, labels = data.digits()
    >>> images.shape, labels.shape
    (torch.Size([1797, 64]), torch.Size([1797]))
    """
    table = torch.tensor([[int(value) for value in line.split(",")] for line in _lines("digits.csv")[1:]])
    table = table[_shuffled(len(table))]
    return table[:, 1:] / 16, table[:, 0].clone()


def speeches(longest: int = 128) -> list[Tensor]:
    """Return Hamlet's 1,136 speeches as ASCII codes, each cut to give at most `longest` predictions.

    >>> max(len(speech) for speech in data.speeches(longest=20))
    21
    """
    lines = _lines("hamlet_speeches.txt")
    return [torch.tensor(list(line.encode("ascii", "replace")[: longest + 1])) for line in lines]


def pad_speeches(batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the inputs and the next-character labels for a `batch` of speeches. Padding is labelled -100.

    >>> inputs, labels = data.pad_speeches([torch.tensor([1, 2, 3]), torch.tensor([4, 5])])
    >>> inputs.tolist(), labels.tolist()
    ([[1, 2], [4, 0]], [[2, 3], [5, -100]])
    """
    inputs = pad_sequence([speech[:-1] for speech in batch], batch_first=True)
    return inputs, pad_sequence([speech[1:] for speech in batch], batch_first=True, padding_value=IGNORE)


def nuclei(size: int = 32) -> tuple[Tensor, Tensor]:
    """Return the microscope image as patches of `size` pixels a side, and their masks, in a fixed shuffled order.

    >>> patches, masks = data.nuclei(size=32)  # the values of both run from 0 to 1
    >>> patches.shape
    torch.Size([256, 1, 32, 32])
    """
    with np.load(bundled("data") / "nuclei.npz") as stored:
        image, mask = torch.tensor(stored["image"].astype("float32")), torch.tensor(stored["labels"] > 0).float()
    if not 1 <= size <= len(image):
        raise ValueError(f"size={size} doesn't fit the image; pass a value from 1 to {len(image)}")
    planes = torch.stack([(image - image.min()) / (image.max() - image.min()), mask])
    patches = planes.unfold(1, size, size).unfold(2, size, size).reshape(2, -1, 1, size, size)
    patches = patches[:, _shuffled(patches.shape[1])]
    return patches[0].clone(), patches[1].clone()


def co2() -> Tensor:
    """Return weekly CO₂ in parts per million. Blank weeks are filled by straight lines.

    >>> data.co2().shape
    torch.Size([2284])
    """
    readings = [line.partition(",")[2] for line in _lines("co2.csv")[1:]]
    known = [week for week, reading in enumerate(readings) if reading]
    return torch.tensor(np.interp(range(len(readings)), known, [float(readings[week]) for week in known])).float()


def peer_benchmark() -> dict[str, Any]:
    """Return the stored run of benchmarks/peers.py. Its `errors` are by situation and loop, and None if not run.

    >>> {"errors", "milliseconds", "versions", "device"} <= data.peer_benchmark().keys()
    True
    """
    return json.loads((bundled("data") / "runs" / "peers.json").read_bytes())


def gpu_run() -> dict[str, Any] | None:
    """Return the stored run of benchmarks/gpu.py, or None if there is none that was measured on a GPU."""
    path = bundled("data") / "runs" / "gpu.json"
    run = json.loads(path.read_bytes()) if path.exists() else None
    return run if run and run["device"].startswith("cuda") else None


def batch_size_sweep(rerun_on: torch.device | None = None) -> dict[str, Any]:
    """Return the stored run of data/runs/batch_sizes.py, or a new run on the device `rerun_on`, which isn't saved.

    >>> data.batch_size_sweep()["sizes"]
    [1, 4, 16, 64, 256]
    """
    script = bundled("data") / "runs" / "batch_sizes.py"
    if rerun_on is None:
        return json.loads(script.with_suffix(".json").read_bytes())
    return runpy.run_path(str(script))["run"](rerun_on)
