"""`step_through`, and what it returns."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

from accumlab._files import write_atomically
from accumlab._plotting import live_bundle
from accumlab.player.frames import Recording
from accumlab.player.page import Player, page_of
from accumlab.player.recording import MOST_FRAMES, FrameRecorder
from accumlab.player.scene import Scene, scene_of
from accumlab.player.source import Source
from accumlab.player.still import still


class Steps:
    """The `frames` that `step_through` recorded. A notebook shows them as a player.

    `error` is what the code raised, as text, or None. `note` says why the frames end early, if they do.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.frames, self.error, self.note = recording.frames, recording.error, recording.note

    @cached_property
    def scene(self) -> Scene:
        """What player.js draws."""
        return scene_of(self._recording)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the player to `path` as one HTML file, which needs no Python and no network.

        >>> def square(w):
        ...     (w * w).backward()
        >>> course.step_through(square, torch.tensor(3.0, requires_grad=True)).save("square.html")
        """
        write_atomically(path, page_of(self.scene).encode())

    def __str__(self) -> str:
        lines = (f"{frame.line:4}  {frame.source.splitlines()[0]}\n        {frame.caption}" for frame in self.frames)
        return "\n".join([*lines, self.note]).rstrip()

    def __repr__(self) -> str:
        return f"<Steps: {len(self.frames)} frames{', ending in an error' if self.error else ''}>"

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the live player, and its key frames for where widgets don't run."""
        return live_bundle(Player(scene=self.scene), *still(self.scene))


def step_through(function: Callable[..., Any], /, *args: Any, frames: int = MOST_FRAMES, **kwargs: Any) -> Steps:
    """Call `function(*args, **kwargs)` once, and record a frame after each of its lines, up to `frames`.

    If it raises, the error is the last frame, and is not raised again. What it returns is dropped.

    >>> def square(w):
    ...     loss = w * w
    ...     loss.backward()
    >>> steps = course.step_through(square, torch.tensor(3.0, requires_grad=True))
    >>> steps.frames[-1].caption
    'Backward call 1 runs 1 node of forward pass A, frees its saved tensors, and adds 6 to `w.grad`.'
    """
    recorder = FrameRecorder(Source.of_function(function), frames)
    try:
        with recorder.recording():
            function(*args, **kwargs)
    except Exception:
        if not recorder.result().frames:  # it never began, as when an argument is missing
            raise
    recording = recorder.result()
    if not recording.frames:
        raise ValueError("none of the function's own lines ran; pass it without a decorator that compiles or caches it")
    return Steps(recording)
