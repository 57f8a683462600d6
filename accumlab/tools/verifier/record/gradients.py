"""Follow a gradient from backward to the step, and give the reference's gradient to the candidate."""

import itertools
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accumlab._text import format_bytes
from accumlab._torch_private import is_plain
from accumlab.tools.launch.mailbox import Mailbox
from accumlab.tools.verifier.distance import Pair, Tolerance, counterparts, distance_of, norm
from accumlab.tools.verifier.record.sketch import flat, gradient_sketch, is_sharded, numpy_copy
from accumlab.tools.verifier.runs import Parameter, RunStep, Sketch
from accumlab.trace.events import NO_LIMIT

MOST_READS = 16  # lengths kept for each parameter and step. A clip by hand reads `.grad` only a few times
ROOM_TO_SPARE = 1.1  # the gradients are not all that a run writes to its temporary folder
Update = list[tuple[Tensor, Parameter]]  # the parameters that one optimizer is about to step, each with its record


@dataclass
class _Clip:
    before: Sketch
    norm_after: float = 0.0
    limit: tuple[str, float] | None = None  # as `Parameter.clip`


class GradientHistory:
    """How the gradients were clipped and read since the last backward call, by the id of each parameter."""

    def __init__(self) -> None:
        self._clips: dict[int, _Clip] = {}
        self._norms_read: dict[int, list[Tensor]] = {}

    def clip_begins(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            # The gradient may have been rescaled since an earlier call.
            before, limit = self.unclipped(parameter, gradient_sketch(parameter))
            self._clips[id(parameter)] = _Clip(before, limit=limit)

    def clip_ends(self, parameters: Sequence[Tensor], by: str, limit: float) -> None:
        for parameter in parameters:
            clip = self._clips[id(parameter)]
            clip.norm_after = norm(gradient_sketch(parameter))
            if limit < NO_LIMIT:
                clip.limit = by, limit

    def clipped_a_nan(self) -> bool:
        return not all(np.isfinite(clip.before).all() for clip in self._clips.values())

    def unclipped(self, parameter: Tensor, applied: Sketch) -> tuple[Sketch, tuple[str, float] | None]:
        """Return the gradient as it would be without clipping, and the clip.

        Any scaling after the clip, by a GradScaler or by hand, is applied to both: clipping to 4 and then dividing
        by 4 is clipping to 1.
        """
        clip = self._clips.get(id(parameter))
        if clip is None or clip.limit is None:  # without a limit, the call only measured the norm
            return applied, None
        factor = norm(applied) / clip.norm_after if 0 < clip.norm_after < np.inf else 1.0
        return clip.before * factor, (clip.limit[0], clip.limit[1] * factor)

    def stepped(self, parameter: Tensor) -> None:
        """Forget a clip that a step has used. A loop that sets `.grad` itself has no backward call to do that."""
        self._clips.pop(id(parameter), None)

    def note_read(self, parameter: Tensor) -> None:
        """Note the gradient's length as the program's own code reads it, perhaps to clip it by hand."""
        gradient, lengths = parameter.grad, self._norms_read.setdefault(id(parameter), [])
        if gradient is None or gradient.is_sparse or not is_plain(gradient) or len(lengths) >= MOST_READS:
            return
        lengths.append(torch.linalg.vector_norm(gradient.detach()))

    def norms_read(self, parameter: Tensor) -> list[float]:
        """Return those lengths and the present one, or nothing if torch's functions clipped the gradient."""
        if id(parameter) in self._norms_read and id(parameter) not in self._clips:
            del self._norms_read[id(parameter)][MOST_READS - 1 :]
            self.note_read(parameter)
            return [size.item() for size in self._norms_read[id(parameter)]]
        return []


class _GradientFile(NamedTuple):
    parameter: Parameter
    file: Path  # which doesn't exist if there is no gradient
    scale: float  # a GradScaler's, which a fused optimizer has yet to divide by


class GradientSync:
    """Has the candidate step with the reference's gradient, once its own has been recorded.

    Adam makes a full-sized step out of a gradient that is only rounding, so two right loops would drift apart. This
    way each step is compared at equal weights and optimizer state, and whatever else moves the weights shows clearly.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._folder = mailbox, mailbox.folder
        self._files = (self._folder / f"gradient-{count}.npy" for count in itertools.count())
        self._number, self._saved = 0, list[_GradientFile]()  # the step that was read last

    def save(self, number: int, update: Update, scale: float, writes: bool) -> None:
        """Save the gradients of step `number`, one at a time. Every rank gathers a sharded one, and one `writes` it."""
        for (parameter, record), file in zip(update, self._files, strict=False):
            gradient = None if parameter.grad is None else flat(parameter.grad)
            if writes:
                self._mailbox.post(f"gradient-{number}.index", _GradientFile(record, file, scale))
            if writes and gradient is not None:
                np.save(file, numpy_copy(gradient))

    def load(self, number: int, step: RunStep, update: Update, scale: float) -> bool:
        """Overwrite the gradients of the step's last update with the reference's. Return whether there were any."""
        if self._number != number:
            self._number, self._saved = number, self._mailbox.read(f"gradient-{number}.index")
        order = counterparts([saved.parameter for saved in self._saved], step.parameters)[-len(update) :]
        matched = [(*own, self._saved[index]) for own, index in zip(update, order, strict=True) if index is not None]
        scale *= _own_factor([Pair("", saved.parameter, record) for _, record, saved in matched])
        taken = False
        for parameter, _, saved in matched:
            if parameter.grad is not None and saved.file.exists() and np.isfinite(saved.parameter.applied).all():
                _overwrite(parameter, torch.from_numpy(np.load(saved.file)).mul_(scale / saved.scale))
                taken = True
        return taken

    def require_room(self, size: int) -> None:
        if (free := shutil.disk_usage(self._folder).free) < ROOM_TO_SPARE * size:
            raise OSError(
                f"its gradients would take {format_bytes(size)} in {self._folder.parents[1]}, which has "
                f"{format_bytes(free)} free; set TMPDIR to a larger disk, or pass fewer --steps"
            )


def _own_factor(pairs: Sequence[Pair]) -> float:
    """Return the factor that keeps the candidate's scale, for an optimizer that may divide inside its own `step`."""
    if not any(pair.reference.own_optimizer or pair.candidate.own_optimizer for pair in pairs):
        return 1.0
    distance = distance_of(pairs, "applied")
    return distance.ratio if distance.is_rescaling(Tolerance.choose(["float32"], None)) else 1.0


def _overwrite(parameter: Tensor, numbers: Tensor) -> None:
    gradient = parameter.grad
    assert gradient is not None
    if gradient.is_complex():
        numbers = torch.view_as_complex(numbers.view(-1, 2))
    whole = numbers.view(gradient.shape).to(gradient.device, gradient.dtype)
    if gradient.is_sparse:
        parameter.grad = whole.sparse_mask(gradient.coalesce())
        return
    if is_sharded(gradient):
        from torch.distributed.tensor import distribute_tensor

        whole = distribute_tensor(whole, gradient.device_mesh, gradient.placements, src_data_rank=None)  # type: ignore[attr-defined]
    gradient.data.copy_(whole)
