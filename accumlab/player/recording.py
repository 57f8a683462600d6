"""Run the code once, and put a frame together after each line."""

import math
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from accumlab._text import plural
from accumlab._torch_private import dispatch_depth, in_backward
from accumlab.graph.reading import mark_of
from accumlab.memory import MemoryTrace, track_memory
from accumlab.player.captions import caption, show_values
from accumlab.player.frames import BackwardWalk, Effects, Frame, Position, Recording
from accumlab.player.graphs import BackwardHooks, Graphs, Modules
from accumlab.player.leaves import Leaves
from accumlab.player.source import Source, Statement
from accumlab.player.tracing import RESULT, Tracer
from accumlab.trace import events
from accumlab.trace.log import LoopLog, Step
from accumlab.trace.params import FEW_VALUES, CannotRecord, ParamState, amount_of
from accumlab.trace.places import Site
from accumlab.trace.probes import LiveBackward, Probe
from accumlab.trace.recorder import Recorder
from accumlab.trace.variables import reached_from

MOST_FRAMES = 200
MOST_NODE_VISITS = 100_000  # over all frames; this many take a few seconds
LARGEST_INT_SHOWN = 10**12  # a caption leaves out integers from this size on, because they are too long to read


class FrameRecorder(Probe[LoopLog]):
    """Builds the frames from the recorder's events, and from the tracer's reports of each line's start and end."""

    def __init__(self, source: Source, most_frames: int = MOST_FRAMES) -> None:
        if not isinstance(most_frames, int) or most_frames < 1:
            raise ValueError(f"frames={most_frames!r} is not possible; pass a whole number, 1 or more")
        # The recorder needs no limit on nodes: `Graphs` reads each graph first, and limits its depth.
        self._recorder = Recorder(LoopLog(is_detailed=True), most_nodes=math.inf)
        super().__init__(self._recorder.log, self._recorder.tracker)
        self._source, self._most_frames = source, most_frames
        self._tracer = Tracer(source, self)
        self._leaves = Leaves(self.tracker)
        self._modules = Modules(self._leaves, self._recorder)
        self._graph = Graphs(self._leaves, self._modules)
        self._memory = MemoryTrace()
        self._frames: list[Frame] = []
        self._effects = Effects()
        self._position: Position | None = None
        self._backward: BackwardHooks | None = None
        self._backwards = 0
        self._watched = set(source.names)  # the globals that are searched for tensors
        self._searched: set[Statement] = set()  # statements after which all globals have been searched
        self._instruments, self._counting = ExitStack(), ExitStack()
        self._depth = 0
        self._last: list[Frame] = []  # the frame of an error that came after the recording had stopped
        self._error: str | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the block. An error in it is noted, and raised again."""
        try:
            with self._counting, self._instruments:
                self._memory = self._counting.enter_context(track_memory())
                self._depth = dispatch_depth()
                for instrument in (self._recorder.recording(self), self._modules.following(), self._tracer.tracing()):
                    self._instruments.enter_context(instrument)
                yield
        except Exception as error:
            self._end_on(error)
            raise

    def result(self) -> Recording:
        graph, frames = self._graph, list(map(self._with_used_grads, self._frames + self._last))
        if not frames and self._position:
            statement = self._position.statement
            frames = [Frame(self._position, self._source.text_of(statement), "This line could not be recorded.", 0)]
        note = ""
        if self.log.stop:
            why = self.log.stop.why and f", because {self.log.stop.why}"
            note = f"Cut at {plural(len(self._frames), 'frame')}{why}. The code ran on, unrecorded."
        timeline = self._memory.timeline
        return Recording(self._source, tuple(frames), graph.structure, graph.origins, timeline, self._error, note)

    def _with_used_grads(self, frame: Frame) -> Frame:
        """Return the frame without the leaves that the code never used. A notebook has many of those."""
        return replace(frame, grads=tuple(grad for grad in frame.grads if grad.key in self._leaves.used))

    # The tracer calls these.

    def begins(self, position: Position) -> None:
        self._recorder.attempt(self._move_to, position)

    def ends(self, position: Position, following: Statement | None, error: BaseException | None) -> None:
        if len(self._frames) >= self._most_frames:
            self._recorder.stop("")
        self._recorder.catch_up()
        self._recorder.attempt(self._add_frame, position, following, error)
        if self.log.stop:  # between lines no torch call is running, so the hooks can be removed
            self._instruments.close()
            # Stop counting memory only if ours is the innermost dispatch mode. Not in inference mode either, whose exit
            # would restore the state that it found.
            if dispatch_depth() == self._depth and not torch.is_inference_mode_enabled():
                self._counting.close()

    # The recorder calls these.

    def handlers(self) -> events.Handlers:
        return {
            events.BackwardBegins: self._hook_backward,
            events.GradsCleared: lambda _: setattr(self._effects, "zero_grad", True),
        }

    def _hook_backward(self, event: events.BackwardBegins) -> None:
        if event.outermost:
            self._require_visits_left()
            self._backwards += 1
            self._effects.backwards.append(backward := BackwardWalk(self._backwards))
            self._backward = BackwardHooks(backward, self._graph, self._leaves, self._effects)
        if self._backward:
            self._backward.watch(event.roots)

    def backward_ends(self, run: LiveBackward, site: Site, event: events.BackwardEnds) -> None:
        if self._backward:
            self._backward.finish(run.call, event)
        self.close()
        if self._position:
            self._move_to(self._position)

    def step_ends(self, step: Step, params: Sequence[ParamState]) -> None:
        if not in_backward():  # during backward, the call's gradients are not known yet
            self._leaves.read_log(self._effects)
            self._effects.stepped = self._leaves.last_stepped

    def close(self) -> None:
        if self._backward:
            self._backward.unhook()
        self._backward = None

    # These build a frame.

    def _move_to(self, position: Position) -> None:
        if self._position is None:  # record existing gradients now, so they aren't put down to the first line
            self._tensors()
        self._position = position
        self._graph.move_to(position, self._backwards, len(self._effects.backwards))

    def _require_visits_left(self) -> None:
        if self._graph.node_visits > MOST_NODE_VISITS:
            raise CannotRecord("the graphs are large")

    def _add_frame(self, position: Position, following: Statement | None, error: BaseException | None) -> None:
        self._require_visits_left()
        frame = self._capture(position, None if error is None else _error_text(error))
        values = self._values(position.statement.targets)
        sentence = caption(self._with_used_grads(frame), self._frames, self._graph.origins, values, following)
        self._frames.append(replace(frame, caption=sentence))
        self._effects, self._graph.frame = Effects(), len(self._frames)

    def _capture(self, position: Position, error: str | None) -> Frame:
        graph, effects = self._graph, self._effects
        held = graph.held_by(self._tensors())
        is_all = graph.accounts_for_all(graph.update((node for _, node, _ in held), effects), effects)
        if not is_all and self._watch_more_globals(position.statement):
            held = graph.held_by(self._tensors())
            graph.update((node for _, node, _ in held), effects)
        self._leaves.read_log(effects)
        holders: dict[int, dict[str, None]] = defaultdict(dict)
        for name, node, _ in held:
            holders[mark_of(node).id][name.replace("[*]", "[…]")] = None
        return Frame(
            position,
            self._source.text_of(position.statement),
            caption="",
            live_bytes=self._memory.live_bytes,
            error=error,
            grads=self._leaves.grads(),
            effects=effects,
            holders={key: tuple(names) for key, names in holders.items()},
            outputs=list(dict.fromkeys((mark_of(node).id, shape) for _, node, shape in held)),
            states=graph.alive(effects),
            structure=graph.structure,
            timeline_length=len(self._memory.timeline["other"]),
        )

    def _tensors(self) -> list[tuple[str, Tensor]]:
        """Return the tensors that the code's variables reach, and name the models and leaves that they reach."""
        own, shared = self._tracer.variables()
        variables = own + [(name, value) for name, value in shared.items() if name in self._watched]
        for name, value in [*variables, *shared.items()]:
            if issubclass(type(value), nn.Module) and not name.startswith("_") and name != "self":
                self._modules.meet(name, value)
        tensors = [(name, tensor) for name, tensor in reached_from(variables) if tensor.requires_grad]
        innermost: dict[str, Tensor] = {}
        for name, tensor in tensors * 2:  # twice: after `w, v = v, w`, the first pass only releases the old names
            is_visible = innermost.setdefault(name, tensor) is tensor
            if tensor.is_leaf:
                is_a_variable = is_visible and "[*]" not in name and not name.startswith(("self.", RESULT))
                self._leaves.meet(name.replace("[*]", "[…]"), tensor, is_a_variable)
        return tensors

    def _watch_more_globals(self, statement: Statement) -> bool:
        """Search the other globals for graphs, watch those that hold one, and return whether any does.

        A function that the code calls may keep a graph in a variable that the code itself never names.
        """
        if statement in self._searched:  # a notebook's globals can take long to search
            return False
        self._searched.add(statement)
        shared = self._tracer.variables()[1]
        others = [(name, value) for name, value in shared.items() if name not in self._watched and name[:1] != "_"]
        held = self._graph.held_by(reached_from(others))
        found = {name.replace("[", ".").partition(".")[0] for name, _, _ in held}
        self._watched |= found
        return bool(found)

    def _values(self, targets: Sequence[str]) -> dict[str, str]:
        """Return, as text, the values of the variables in `targets` that are small enough for a caption."""
        own, shared = self._tracer.variables()
        variables = dict(reversed(own))
        texts = {name: _as_text(variables.get(name, shared.get(name, ...))) for name in targets if name != "_"}
        return {name: text for name, text in texts.items() if text}

    def _end_on(self, error: Exception) -> None:
        """Record the error, and make the line that raised it the last frame, dropping any clean-up after it."""
        self._error = _error_text(error)
        numbers = [number for number, frame in enumerate(self._frames) if frame.error == self._error]
        if numbers and not self.log.stop:
            del self._frames[numbers[-1] + 1 :]
            return
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if self._source.has(frame.f_code)]
        if lines:
            statement = self._source.statement_at(lines[-1])
            position, text = Position(statement), self._source.text_of(statement)
            sentence = f"This line raises {type(error).__name__}. The picture is still that of the last recorded line."
            last = self._frames[-1] if self._frames else Frame(position, text, "", 0)
            last = replace(last, position=position, source=text, effects=Effects())
            self._last = [replace(last, caption=sentence, error=self._error)]


def _error_text(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip().removeprefix(f"{type(error).__module__}.")


def _as_text(value: object) -> str:
    """Return a small value as text, or "". Only exact types count, so that none of the user's code is run."""
    if value is None or type(value) in (bool, int):
        return repr(value) if value is None or abs(value) < LARGEST_INT_SHOWN else ""  # type: ignore[arg-type]
    if type(value) is float:
        return f"{value:.3g}"
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter) or value.numel() > FEW_VALUES:
        return ""
    return show_values(values) if (values := amount_of(value).values) else ""
