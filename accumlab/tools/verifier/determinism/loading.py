"""Have DataLoaders give both runs the same samples in the same order."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, Subset

from accumlab._patching import wrapped
from accumlab._torch_private import as_a_worker
from accumlab.tools.verifier.determinism import seeds
from accumlab.tools.verifier.determinism.seeds import checksum, rank_and_world
from accumlab.tools.verifier.determinism.streams import Streams
from accumlab.trace.events import BackwardBegins, subscribed


class Loading:
    """Gives the samples one order, whatever the batch size, the workers and the ranks.

    A shuffle is replaced by one of a fixed series. Shuffles that the program would have made alike get the same one,
    and the others don't, so that a missing `set_epoch` or a seed for each rank stays the mistake that it is.
    """

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._numbers: dict[int, dict[str, int]] = {}  # by the data set's size: each of the program's shuffles' number
        self._shuffles: Counter[object] = Counter()
        self._unused: set[int] = set()  # the ids of data sets whose latest shuffle no backward call has followed
        self._epochs: Counter[int] = Counter()

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        yield wrapped(RandomSampler, "__iter__", self._shuffled)
        yield wrapped(DistributedSampler, "__iter__", self._dealt_out)
        yield wrapped(DataLoader, "__iter__", self._in_this_process)
        yield subscribed({BackwardBegins: lambda _: self._unused.clear()})

    def _shuffled(self, original: Any, sampler: RandomSampler) -> Iterator[int]:
        data_set, dealer = sampler.data_source, self._streams.dealer
        if sampler.replacement or sampler.num_samples != len(data_set):
            yield from original(sampler)
            return
        rank, world = rank_and_world()
        if sampler.generator:
            identity = str(checksum(sampler.generator.get_state().numpy().tobytes()))
            with self._streams.paused():
                next(original(sampler), None)  # which moves the generator on, as the program expects
            is_own = world > 1 and not dealer.agrees_with_rank_zero(self._name(data_set), identity)
        else:  # the same seed again gives the same shuffles again
            seeding, seed = self._streams.latest_seed
            self._shuffles[seeding, len(data_set)] += 1
            identity = f"{seed} {self._shuffles[seeding, len(data_set)]}"
            is_own = world > 1 and dealer.by_sampler == "not dealt" and dealer.are_independent("torch")
        order = self._order(data_set, identity, is_own and dealer.by_sampler != "not dealt")
        if is_own and dealer.by_sampler == "not dealt":
            # Each rank shuffles the whole set for itself. Let it begin with its share of the one order.
            order = np.concatenate([order[(rank + turn) % world :: world] for turn in range(world)])
        yield from order.tolist()

    def _dealt_out(self, original: Any, sampler: Any) -> Iterator[int]:
        dealer = self._streams.dealer
        if sampler.num_replicas > 1:
            dealer.by_sampler = "by row"
        if not sampler.shuffle:
            return original(sampler)
        identity = str(sampler.seed + sampler.epoch)
        is_own = sampler.num_replicas > 1 and not dealer.agrees_with_rank_zero(self._name(sampler.dataset), identity)
        order = np.resize(self._order(sampler.dataset, identity, is_own), sampler.total_size)
        return iter(order[sampler.rank :: sampler.num_replicas].tolist())

    def _name(self, data_set: Sized) -> str:
        """Name a shuffle in the same way on every rank."""
        self._shuffles[len(data_set)] += 1
        return f"shuffle-{len(data_set)}-{self._shuffles[len(data_set)]}"

    def _order(self, data_set: Sized, identity: str, is_this_ranks_own: bool) -> np.ndarray:
        """Return the shuffle that stands for the program's.

        It has to be a shuffle: in sorted data, neighbours are alike, and uneven weighting would not show.
        """
        self._streams.changes.add("gave both runs the same shuffle")
        numbers = self._numbers.setdefault(len(data_set), {})
        latest = max(numbers.values(), default=0)
        # A look at one batch before training doesn't use a shuffle up.
        number = numbers.setdefault(identity, latest if id(data_set) in self._unused else latest + 1)
        self._unused.add(id(data_set))
        seed = [number, rank_and_world()[0]] if is_this_ranks_own else number
        return np.random.Generator(np.random.PCG64(seed)).permutation(len(data_set))

    def _in_this_process(self, original: Any, loader: DataLoader[Any]) -> Any:
        """Load without workers: each has its own random numbers, and the batch size decides which gets a sample.

        An iterable data set keeps its workers, because what it yields depends on them.
        """
        self._streams.loading_begins()
        if getattr(loader.batch_sampler, "num_processes", 1) > 1:  # Accelerate deals whole batches out
            self._streams.dealer.by_sampler = "by batch"
        changed: dict[str, Any] = {}
        if not isinstance(loader.dataset, IterableDataset):
            changed = {"num_workers": 0, "timeout": 0, "dataset": self._data_set_of(loader)}
        elif loader.num_workers > 1:
            self._streams.changes.add("left an iterable data set its workers, which take turns batch by batch")
        settings = vars(loader)  # a DataLoader refuses another data set
        before = {name: settings[name] for name in changed}
        settings.update(changed)
        try:
            with seeds.put_back():  # it draws a seed for its workers
                return original(loader)
        finally:
            settings.update(before)

    def _data_set_of(self, loader: DataLoader[Any]) -> Any:
        data_set = loader.dataset
        if loader.num_workers:
            self._streams.changes.add("loaded data in the main process, as one worker would")
        if loader.num_workers and loader.worker_init_fn:
            data_set = copy.copy(data_set)  # a worker sets up a copy of its own
            with seeds.put_back(), self._streams.paused(), as_a_worker(data_set):
                loader.worker_init_fn(0)
        if not isinstance(data_set, Sized) or _fetches_whole_batches(data_set):
            return data_set
        self._epochs[len(data_set)] += 1
        return _SeededByIndex(data_set, self._epochs[len(data_set)], self._streams, loader.num_workers > 0)


def _fetches_whole_batches(dataset: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


class _SeededByIndex:
    """A data set whose augmentation depends on a sample's index and the epoch, and not on when it is fetched."""

    def __init__(self, dataset: Any, epoch: int, streams: Streams, is_in_a_worker: bool) -> None:
        self._dataset, self._epoch, self._streams, self._is_in_a_worker = dataset, epoch, streams, is_in_a_worker

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        """Fetch without a seed. In a loader with no batch size, an index may stand for a whole batch."""
        with self._place():
            return self._dataset[index]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        samples = []
        with seeds.put_back(), self._streams.paused(), self._place():
            for index in indices:
                seeds.seed_all(checksum((self._epoch, int(index) if hasattr(index, "__index__") else index)))
                samples.append(self._dataset[index])
        return samples

    def _place(self) -> AbstractContextManager[Any]:
        return as_a_worker(self._dataset) if self._is_in_a_worker else nullcontext()
