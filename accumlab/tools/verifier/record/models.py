"""Find a run's models, to name their parameters and to record the tensors that no optimizer steps."""

import gc
import weakref
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Literal

import numpy as np
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from accumlab._torch_private import CHECKPOINTED_CHILD, COMPILED_CHILD, is_plain, saved_buffers
from accumlab._training import has_weights
from accumlab.tools.checker.record.averages import is_dense
from accumlab.tools.verifier.distance import are_equal, norm
from accumlab.tools.verifier.record.sketch import epsilon, is_sharded, sketch
from accumlab.tools.verifier.runs import Sketch, UntrainedTensor
from accumlab.trace.variables import reachable

# Under these names DDP, torch.compile, Fabric and activation checkpointing keep the module that they wrap.
WRAPPED = {"module", COMPILED_CHILD, "_forward_module", "_original_module", CHECKPOINTED_CHILD}
# An average of a weight is no further from it than its furthest earlier value is. The 10% allow for the sketch's error.
AVERAGES_REACH = 1.1


def is_wrapper(module: nn.Module) -> bool:
    if "forward" in vars(module) and hasattr(module, "training_step"):  # Lightning goes through DDP that way
        return True
    children = {name for name, _ in module.named_children()}
    return bool(children) and children <= WRAPPED


def class_name(module: nn.Module) -> str:
    while (children := dict(module.named_children())) and children.keys() <= WRAPPED:
        module = next(module.children())
    return type(module).__name__.removeprefix("FSDP")


class Models:
    """The modules of one run. It keeps none alive, and forgets a model that the program lets go of."""

    def __init__(self) -> None:
        self.made = WeakIdKeyDictionary()  # modules built during the run, in order
        self.called = WeakIdKeyDictionary()  # those that were called from outside any model
        self._labels = WeakIdKeyDictionary()
        self._classes: Counter[str] = Counter()
        self._trained = WeakIdKeyDictionary()
        self.first = WeakIdKeyDictionary()  # each tensor's sketch as training began
        self._averages = LooseAverages()

    def note_call(self, model: nn.Module) -> None:
        """Note a module's buffers at its first call, because a forward pass may change them."""
        if model not in self.called and not is_wrapper(model):
            self.called[model] = True
            for _, buffer in saved_buffers(model):
                if is_plain(buffer) and buffer not in self.first:
                    self.first[buffer] = sketch(buffer)

    def training_begins(self, parameters: Sequence[Tensor]) -> None:
        """Note the weights at the first backward call, because a loop may change them before its first step."""
        if len(self._top_level()) > 1:
            gc.collect()  # or a model that the program has let go of might be found in one run and not in the other
        for tensor in [*parameters, *(tensor for _, _, tensor in self._tensors())]:
            if tensor not in self.first and not nn.parameter.is_lazy(tensor) and is_plain(tensor):
                self.first[tensor] = sketch(tensor)

    def names(self, parameters: Sequence[Tensor]) -> list[tuple[str, str]]:
        """Return each parameter's model, and its path in that model."""
        if any(parameter not in self._trained for parameter in parameters):
            paths = {
                id(parameter): (self._label(root), _plain_path(path))
                for root in reversed(self._top_level())
                for path, parameter in root.named_parameters()
            }
            for index, parameter in enumerate(parameters):
                self._trained[parameter] = paths.get(id(parameter), ("", f"parameter {index}"))
        return [self._trained[parameter] for parameter in parameters]

    def untrained(self, stepped: Sequence[Tensor]) -> dict[str, UntrainedTensor]:
        """Return the buffers, frozen weights and averages of the weights, by name."""
        tensors, in_optimizers = list(self._tensors()), set(map(id, stepped))
        found = self._averages.untrained(stepped, in_optimizers | {id(tensor) for _, _, tensor in tensors})
        for name, what, tensor in tensors:
            is_stepped = id(tensor) in in_optimizers or tensor in self._trained
            if is_stepped or nn.parameter.is_lazy(tensor) or not (is_plain(tensor) or is_sharded(tensor)):
                continue
            now = sketch(tensor)
            first = self.first.setdefault(tensor, now)
            found[name] = UntrainedTensor(what, tuple(tensor.shape), epsilon(tensor), first, now)
        return found

    def has_a_copy_of(self, trained: Sequence[Tensor], untrained: dict[str, UntrainedTensor]) -> bool:
        """Return whether any tensor that no optimizer steps is a copy of a trained one, as an average is at first."""
        by_shape = {tuple(tensor.shape): tensor for tensor in trained if tensor.requires_grad and is_plain(tensor)}
        starts = {shape: sketch(tensor) for shape, tensor in by_shape.items()}
        copies = (each for each in untrained.values() if each.shape in starts and each.now.any())
        return self._averages.has_a_copy or any(are_equal(each.now, starts[each.shape]) for each in copies)

    def _tensors(self) -> Iterator[tuple[str, Literal["weights", "buffers"], Tensor]]:
        for root in self._top_level():
            label = self._label(root)
            for path, parameter in root.named_parameters():
                yield f"{label}.{_plain_path(path)}", "weights", parameter
            for path, buffer in saved_buffers(root):
                yield f"{label}.{_plain_path(path)}", "buffers", buffer

    def _top_level(self) -> list[nn.Module]:
        known = {id(module): module for module in [*self.called, *self.made]}
        inner = {id(child) for module in known.values() for child in module.children()}
        roots = [module for key, module in known.items() if key not in inner]
        return [root for root in roots if has_weights(root) or next(saved_buffers(root), None)]

    def _label(self, root: nn.Module) -> str:
        if root not in self._labels:
            name = class_name(root)
            self._classes[name] += 1
            self._labels[root] = name if self._classes[name] == 1 else f"{name}#{self._classes[name]}"
        return self._labels[root]


def _plain_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPED)


class LooseAverages:
    """Finds averages of the weights that are kept outside a module, as in a list of shadow tensors.

    One weight stands for the whole model. An average of it starts as its copy, stays as near to it as its own past is,
    and is no exact copy of that past.
    """

    def __init__(self) -> None:
        self._weight: weakref.ref[Tensor] | None = None
        self.has_a_copy = False
        self._past: list[Sketch] = []  # the weight as each step began
        self._unrelated: set[str] = set()  # of its shape, but something else from the start

    def untrained(self, trained: Sequence[Tensor], known: Container[int]) -> dict[str, UntrainedTensor]:
        """Call this as each step begins. `known` has the ids of the tensors that are compared anyway."""
        weight = self._weight() if self._weight else self._choose(trained)
        if weight is None:
            return {}
        self._past.append(now := sketch(weight))
        reach = max(norm(earlier - now) for earlier in self._past)
        found = {}
        for name, tensor in _of_shape(weight, known):
            if name in self._unrelated:
                continue
            seen = sketch(tensor)
            is_copy = any(np.array_equal(earlier, seen) for earlier in self._past)
            if len(self._past) == 1 and not are_equal(now, seen, epsilon(tensor) * norm(seen)):
                self._unrelated.add(name)
                continue
            self.has_a_copy = True
            if not is_copy and norm(seen - now) <= AVERAGES_REACH * reach < norm(now):
                found[name] = UntrainedTensor("weights", tuple(tensor.shape), epsilon(tensor), self._past[0], seen)
        return found

    def _choose(self, trained: Sequence[Tensor]) -> Tensor | None:
        """Pick the largest weight that isn't all zero. A sum of gradients would look like the average of a zero."""
        moving = sorted((each for each in trained if each.grad is not None and is_dense(each)), key=Tensor.numel)
        weight = next((each for each in reversed(moving) if each.detach().any()), None)
        self._weight = None if weight is None else weakref.ref(weight)
        return weight


def _of_shape(weight: Tensor, known: Container[int]) -> Iterator[tuple[str, Tensor]]:
    """Yield the program's tensors of this shape by name, since `shadow[name] = ...` makes a new one each time."""
    places: Counter[str] = Counter()
    for name, tensor in reachable():
        if id(tensor) not in known and is_dense(tensor) and tensor.shape == weight.shape and tensor.grad_fn is None:
            places[name] += 1
            yield (name if places[name] == 1 else f"{name}#{places[name]}"), tensor
