"""The processes that share a window: `Ranks` is one alone, and `ddp` and `fsdp` build on a `Group` of several."""

import pickle
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from accumlab._text import shorten
from accumlab._torch_private import map_leaves
from accumlab.exact.errors import NotExactError

T = TypeVar("T")
LONGEST_ERROR = 500  # characters of an error that the other ranks repeat. The rank that raised it shows all
FIRST_BYTES = 512  # bytes in a message's first collective. That is enough for FSDP's, and for 32 micro-batches' counts
LENGTH_BYTES = 8  # bytes that give a message's length
_meeting_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


class Ranks:
    """What a scheme may ask of the ranks, with the answers for one process.

    Inside `together`, all ranks must make the same calls of `gather`, `gather_at_end`, `synchronise` and `finish`.
    Between those, each rank may make as many forward and backward passes as it likes.
    """

    rank = 0
    size = 1
    synchronised: Container[int] = ()  # the ids of the parameters whose gradients are averaged over the ranks

    def together(self) -> AbstractContextManager[None]:
        """Run one window. An exception in the block, on any rank, raises on all of them."""
        return nullcontext()

    def gather(self, value: T) -> list[T]:
        """Return each rank's value, in rank order. Tensors in it may come back on the CPU."""
        return [value]

    def finish(self, value: T) -> list[T]:
        """Gather, in the window's last exchange. After it, nothing may fail on one rank alone."""
        return self.gather(value)

    def gather_at_end(self, value: T, then: Callable[[Sequence[T]], None]) -> None:
        """Call `then` with each rank's value, by the window's end. That costs no exchange of its own.

        `then` must raise on all ranks, or on none.
        """
        then([value])

    def synchronise(self, last_backward: Callable[[], None] | None = None, may_overlap: bool = True) -> None:
        """Run this rank's last backward pass, if it has one left, and average the window's gradient over the ranks."""
        if last_backward:
            last_backward()

    def gather_parameters(self) -> None:
        """Make the model's own parameters usable outside its forward pass, until the next backward pass ends."""

    def require_equal_passes(self, passes: Sequence[int]) -> None:
        """Refuse, if the ranks make different numbers of passes and the model needs them to be equal."""

    def summed_in(self, parameters: Sequence[Tensor]) -> set[torch.dtype]:
        """Return the types in which the micro-batches' gradients are added up."""
        trained = (parameter for parameter in parameters if parameter.requires_grad)
        return {getattr(parameter, "grad_dtype", None) or parameter.dtype for parameter in trained}


class Message(NamedTuple):
    topic: Any
    value: Any = None


class Group(Ranks):
    """Several ranks that fail together.

    They *meet* before anything that needs them all. A rank that has raised goes straight to a meeting with its error,
    and since a meeting is the next collective on every other rank too, nobody is left waiting.
    """

    def __init__(self, members: tuple[int, ...]) -> None:
        self.group = _meeting_group(members)
        self.rank, self.size = dist.get_rank(self.group), len(members)
        self._ranks_know_outcome = False  # that the window has failed, or has ended
        self._at_end: list[tuple[Any, Callable[[Any], None]]] = []

    def set_up_for_window(self) -> AbstractContextManager[None]:
        """Set the model up for a window, and leave it ready for the next, whether this one fails or not."""
        raise NotImplementedError

    @contextmanager
    def together(self) -> Iterator[None]:
        with self.set_up_for_window():
            try:
                yield
            except Exception as error:
                if not self._ranks_know_outcome:
                    text = shorten(f"{type(error).__name__}: {error}", LONGEST_ERROR)
                    self._all_gather_message(Message("failed", (isinstance(error, NotExactError), text)))
                raise
            finally:
                self._at_end.clear()  # or a cycle would keep the window's batches alive

    def gather(self, value: T) -> list[T]:
        return self.meet("gather", map_leaves(_on_cpu, value))

    def gather_at_end(self, value: T, then: Callable[[Sequence[T]], None]) -> None:
        self._at_end.append((value, then))

    def finish(self, value: T) -> list[T]:
        by_rank = self.meet("end", map_leaves(_on_cpu, [value, *(own for own, _ in self._at_end)]))
        self._ranks_know_outcome = True
        values, *others = zip(*by_rank, strict=True)
        for (_, then), gathered in zip(self._at_end, others, strict=True):
            then(gathered)
        return list(values)

    def meet(self, topic: str, value: Any = None) -> list[Any]:
        """Wait for all ranks to bring the same topic, and return their values."""
        messages = self.exchange(Message(topic, value))
        if any(message.topic != topic for message in messages):
            raise ValueError("the ranks are out of step: each must make the same calls, with the same options")
        return [message.value for message in messages]

    def exchange(self, own: Message) -> list[Message]:
        """Exchange one message with every rank, and raise if another has failed."""
        self._ranks_know_outcome = True  # if the exchange itself breaks, another would only hang
        messages = self._all_gather_message(own)
        if failed := {rank: message.value for rank, message in enumerate(messages) if message.topic == "failed"}:
            is_refusal, text = failed[min(failed)]
            kind = NotExactError if is_refusal else ValueError
            raise kind(f"the window failed on rank {', '.join(map(str, failed))}, with {text}")
        self._ranks_know_outcome = False
        return messages

    def _all_gather_message(self, own: Message) -> list[Message]:
        """Return each rank's message. `all_gather_object` would take two collectives even for a short one."""
        data = pickle.dumps(own)
        data = (LENGTH_BYTES + len(data)).to_bytes(LENGTH_BYTES) + data
        by_rank = self._all_gather(data, FIRST_BYTES)
        if (longest := max(int.from_bytes(start[:LENGTH_BYTES]) for start in by_rank)) > FIRST_BYTES:
            by_rank = self._all_gather(data, longest)
        return [pickle.loads(padded[LENGTH_BYTES:]) for padded in by_rank]

    def _all_gather(self, data: bytes, length: int) -> list[bytes]:
        """Return each rank's bytes, cut or padded to that length."""
        own = torch.frombuffer(bytearray(data[:length].ljust(length)), dtype=torch.uint8)
        by_rank = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(by_rank, own, self.group)
        return [part.numpy().tobytes() for part in by_rank]


def _meeting_group(members: tuple[int, ...]) -> Any:
    """Return a gloo group of these ranks, because a meeting through NCCL would make the host wait for the GPU."""
    known = _meeting_groups.setdefault(dist.group.WORLD, {})
    if members not in known:
        is_some = len(members) < dist.get_world_size()
        known[members] = dist.new_group(list(members), backend="gloo", use_local_synchronization=is_some)
    return known[members]


def _on_cpu(value: Any) -> Any:
    # A copy, because pickle would send all of a view's storage.
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
