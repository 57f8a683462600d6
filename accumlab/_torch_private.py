"""Every use of a private torch name. tests/test_torch_private.py has a test for each function here."""

import logging
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from accumlab._patching import replaced

Node = Any  # torch.autograd.graph.Node doesn't declare what each operation's node adds
State = Literal["alive", "freed", "changed", "unknown"]
BatchNorm = _BatchNorm
MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # the dicts in which a module keeps its attributes
DDP_SINK = "_DDPSink"  # the operation through which DDP passes a model's outputs
GROUPED_PRODUCT = "_grouped_mm.default"  # the operation that multiplies by all experts of a mixture at once
IN_PLACE_ON_A_LIST = re.compile(r"_foreach_\w+_\.")  # matches the in-place foreach operations that optimizers use
# The attributes in which the wrappers of `torch.compile` and `checkpoint_wrapper` keep the original module.
COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"
F = TypeVar("F", bound=Callable[..., Any])
# The code of the wrapper that torch puts around every optimizer's `step`.
_STEP_WRAPPER_CODE = torch.optim.Optimizer.profile_hook_step(len).__code__


class DispatchMode(TorchDispatchMode):
    """Sees every operation below autograd, without switching `torch.compile` off."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def unobserved() -> AbstractContextManager[Any]:
    """Hide a block's operations from every dispatch mode. Use it only on plain tensors."""
    return torch._C._DisableTorchDispatch()


def dispatch_depth() -> int:
    """Return how many dispatch modes are active. They must be exited innermost first."""
    return torch._C._len_torch_dispatch_stack()


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function inside nested lists, tuples and dicts. An object with a `.to` method counts as a leaf."""
    return _pytree.tree_map(function, tree, is_leaf=lambda value: hasattr(value, "to"))


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors inside nested lists, tuples and dicts."""
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def written_by(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that a dispatched operation changes in place."""
    arguments = operation._schema.arguments
    given = {**{argument.name: value for argument, value in zip(arguments, args, strict=False)}, **kwargs}
    return [given.get(argument.name) for argument in arguments if argument.alias_info and argument.alias_info.is_write]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_func_transform() -> bool:
    """Return whether this runs inside `torch.func.grad`, `vmap` or `jvp`, where no numbers can be read."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def sequence_number(node: Node) -> int:
    """Return the node's number. A thread numbers nodes in the order in which it makes them."""
    return node._sequence_nr()


def running_node() -> Node:
    """Return the node that backward is in, or None."""
    return torch._C._current_autograd_node()


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else this one."""
    return tensor if tensor._base is None else tensor._base


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Return the strided tensors that hold a tensor's bytes."""
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]  # the public accessors refuse an uncoalesced gradient
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


@dataclass(frozen=True)
class SavedSlot:
    name: str
    state: State
    tensor: Tensor | None = None
    complaint: str = ""  # the error that backward would raise for it


_slot_names: dict[type, list[str]] = {}


def saved_slots(node: Node) -> Iterator[SavedSlot]:
    """Yield what a node saved for backward. The caller must not keep the tensors."""
    kind = type(node)
    if kind not in _slot_names:
        _slot_names[kind] = [name[11:] for name in dir(kind) if name.startswith("_raw_saved_")]
    for name in _slot_names[kind]:
        try:
            raw = getattr(node, "_raw_saved_" + name)
        except RuntimeError:  # for a freed list of tensors, even this access raises
            yield SavedSlot(name, "freed")
            continue
        slots = raw if isinstance(raw, tuple) else (raw,)
        if any(slot.unpack_hook is not None for slot in slots):  # unpacking would rerun a checkpoint
            yield SavedSlot(name, "unknown")
            continue
        state: State = "alive"
        complaint = ""
        try:
            getattr(node, "saved_tensors" if name == "tensors" and hasattr(kind, "saved_tensors") else "_saved_" + name)
        except RuntimeError as error:
            complaint = str(error)
            state = "changed" if "inplace" in complaint else "freed" if "second time" in complaint else "unknown"
        tensors = [data for slot in slots if isinstance(data := slot.data, Tensor)]
        if len(tensors) > 1 and state == "changed":  # the error doesn't say which tensor of a list changed
            yield SavedSlot(name, state, None, complaint)
            state = "unknown"
        yield from (SavedSlot(name, state, tensor, complaint) for tensor in tensors)
        if not tensors and state != "alive":
            yield SavedSlot(name, state, None, complaint)


def is_compiled(module: nn.Module) -> bool:
    """Return whether the module came from `torch.compile(module)`, or has had `module.compile()` called."""
    return COMPILED_CHILD in module._modules or module._compiled_call_impl is not None


def compiled_method(module: nn.Module) -> str:
    """Return the name of the method through which a compiled module enters its compiled code."""
    return "forward" if COMPILED_CHILD in module._modules else "_compiled_call_impl"


def mode_lifted(mode: torch.overrides.TorchFunctionMode) -> AbstractContextManager[Any]:
    """Suspend a function mode for the length of a block. Only the innermost can be, so any other stays active."""
    is_innermost = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if is_innermost else nullcontext()


def ddp_empty_forward(ddp: Any, output: Any) -> Any:
    """Run DDP's work before and after a forward pass (its collectives, preparing its reducer), with no pass."""
    ddp._pre_forward(None)
    return ddp._post_forward(output)


def ddp_join_remaining(ddp: Any, arrived: Collection[int]) -> None:
    """After a backward pass failed, all-reduce zeros for the buckets that it did not send.

    `arrived` has the ids of the parameters whose gradients were computed before the failure.
    """
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    remaining = list(dropwhile(lambda bucket: all(id(p) in arrived for p in bucket.parameters()), buckets))
    sent = [ddp.reducer._run_comm_hook(bucket) for bucket in remaining]
    if remaining and ddp.find_unused_parameters:
        ddp.process_group.allreduce(ddp.reducer._get_local_used_map().to(ddp.device)).wait()
    torch.futures.wait_all(sent)


def ddp_reset(ddp: Any) -> None:
    """Discard an unfinished backward pass. Every rank must call this, because the buckets are then rebuilt."""
    ddp.reducer._reset_state()


def fsdp_start(unit: Any) -> bool:
    """Do what an FSDP2 unit does at its first forward pass, and return whether it is a root."""
    state = unit._get_fsdp_state()
    state._lazy_init()
    return state._is_root


def fsdp_end_backward(root: Any) -> None:
    """Do what FSDP2 does as a backward pass ends: reduce what is left, reshard, and wait for its streams."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def fsdp_groups(unit: Any) -> list["FsdpGroup"]:
    return [FsdpGroup(group) for group in unit._get_fsdp_state()._fsdp_param_groups]


class FsdpGroup:
    """Parameters that FSDP2 gathers in one collective, and whose gradients it reduces in another."""

    def __init__(self, group: Any) -> None:
        self._group, self._entries, self.identity = group, group.fsdp_params, id(group)
        self._post_backward = group.post_backward
        self.ranks = tuple(sorted(group.mesh_info.mesh.mesh.flatten().tolist()))

    def unsupported(self) -> str | None:
        group = self._group
        found = {
            "tensor parallelism": any(entry.is_dtensor for entry in self._entries),
            "a number for reshard_after_forward": group._use_post_forward_mesh,
            "set_gradient_divide_factor": group.gradient_divide_factor not in (None, len(self.ranks)),
        }
        return next((setting for setting, is_set in found.items() if is_set), None)

    def prepare(self) -> None:
        """Leave the group sharded, and ready for `serve_gather` and `serve_reduce`.

        The first call runs an all-gather, because FSDP creates the unsharded parameters only then.
        """
        if not hasattr(self._entries[0], "_unsharded_param"):
            self._group.unshard()
            self._group.wait_for_unshard()
        self._group.reshard()

    def parameters(self) -> list[Tensor]:
        return [tensor for entry in self._entries for tensor in (entry.sharded_param, entry.unsharded_param)]

    def unreduced_dtype(self) -> torch.dtype | None:
        trained = (entry for entry in self._entries if entry.sharded_param.requires_grad)
        return next((entry.reduce_dtype or entry.unsharded_param.dtype for entry in trained), None)

    def set_reducing(self, on: bool, until: ExitStack) -> None:
        _override(self._group, until, reduce_grads=on, all_reduce_grads=on, reduce_scatter_unused_params=False)

    def announce(self, gather: Callable[[], object], reduce: Callable[[list[int]], set[int]], until: ExitStack) -> None:
        """Have `gather` called before each all-gather, and `reduce` before each reduction, until `until` closes.

        `reduce` gets the indices of the parameters that have a gradient, and returns the indices to reduce.
        """
        group, plain_unshard = self._group, self._group.unshard

        def unshard(*args: Any, **kwargs: Any) -> None:
            is_skipped = not group.unshard_in_backward and group._training_state.name == "PRE_BACKWARD"
            if not (group.is_unsharded or group._all_gather_result is not None or is_skipped):
                gather()
            plain_unshard(*args, **kwargs)

        def post_backward(*_: Any) -> None:
            if group.reduce_grads and (pending := self._unreduced()):
                self._reduce(reduce(pending))
            else:
                self._post_backward()

        _override(group, until, unshard=unshard, post_backward=post_backward)

    def serve_gather(self) -> None:
        """Take part in an all-gather that another rank needs, and discard the result."""
        from torch.distributed.fsdp._fully_shard._fsdp_collectives import foreach_all_gather

        group = self._group
        if getattr(group.mesh_info, "shard_mesh_size", 1) == 1:
            return
        stream = group.device_handle.current_stream()
        with ExitStack() as stack:
            for entry in self._entries:
                _override(entry, stack, sharded_state=type(entry.sharded_state).SHARDED)
            ranks = group._all_gather_process_group
            foreach_all_gather(self._entries, ranks, False, stream, stream, group.device, group._all_gather_comm)

    def serve_reduce(self, chosen: set[int]) -> None:
        """Contribute zeros to a reduction of the `chosen` parameters, and keep this rank's pending gradients."""
        group = self._group
        with ExitStack() as stack:
            self.set_reducing(True, stack)
            _override(group, stack, reshard_after_backward=False, _training_state=group._training_state)
            for entry in self._entries:
                _override(entry, stack, unsharded_accumulated_grad=None)
                stack.callback(setattr, entry.unsharded_param, "grad", entry.unsharded_param.grad)
                entry.unsharded_param.grad = None
            self._reduce(chosen)

    def drop_unreduced(self) -> None:
        for entry in self._entries:
            entry.unsharded_accumulated_grad = entry.unsharded_param.grad = None

    def _unreduced(self) -> list[int]:
        held = ((entry.unsharded_accumulated_grad, entry.unsharded_param.grad) for entry in self._entries)
        return [index for index, pair in enumerate(held) if pair[0] is not None or pair[1] is not None]

    def _reduce(self, chosen: set[int]) -> None:
        is_widened = any(entry.unsharded_accumulated_grad is not None for entry in self._entries)
        for entry in (self._entries[index] for index in chosen - set(self._unreduced())):
            entry.unsharded_param.grad = torch.zeros_like(entry.unsharded_param)
        for entry in self._entries if is_widened else ():  # FSDP takes gradients of one type only
            entry.accumulate_unsharded_grad_if_needed()
            entry.to_accumulated_grad_if_needed()
        self._post_backward()


def _override(owner: Any, until: ExitStack, **values: Any) -> None:
    for name, value in values.items():
        until.enter_context(replaced(owner, name, value))


def run_backward(loss: Tensor, seed: Tensor) -> None:
    """Run `loss.backward(seed)` for a plain scalar on the CPU, without the Python code around the engine.

    The public way imports sympy to check the seed's shape. torch's innermost function only logs, and prepares a
    GPU's threads, so it is skipped too, unless its log is on or somebody has wrapped it.
    """
    run, graph = torch.autograd._engine_run_backward, torch.autograd.graph
    if run is graph._engine_run_backward and not graph.log.isEnabledFor(logging.DEBUG):
        run = torch.autograd.Variable._execution_engine.run_backward
    run((loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def mean_nll_size(node: Node) -> Tensor | None:
    """Return what an NllLoss node divided by, if it took a mean. This is quicker than `saved_value`."""
    saved = node._raw_saved_total_weight
    return saved.data if node._saved_reduction == 1 and saved.unpack_hook is None else None


def own_tensors(modules: Sequence[nn.Module]) -> tuple[list[nn.Parameter], list[tuple[nn.Module, str, Tensor]]]:
    """Return the modules' parameters, and their buffers with owner and name, ten times as fast as the public ways."""
    parameters = [p for module in modules for p in module._parameters.values() if p is not None]
    buffers = [(module, name, b) for module in modules for name, b in module._buffers.items() if b is not None]
    return parameters, buffers


def is_power_iteration(module: nn.Module, buffer: str) -> bool:
    """Return whether the buffer is one of spectral norm's vectors, in either of torch's two forms."""
    if isinstance(module, nn.utils.parametrizations._SpectralNorm):
        return True
    hooks = module._forward_pre_hooks.values()
    return any(isinstance(hook, SpectralNorm) and buffer in (f"{hook.name}_u", f"{hook.name}_v") for hook in hooks)


def eager_only() -> AbstractContextManager[Any]:
    """Run compiled functions uncompiled. If the compiler was never loaded there are none, and loading it is slow."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def is_replicated(module: nn.Module) -> bool:
    """Return whether the composable `replicate` has been called on the module."""
    composable = sys.modules.get("torch.distributed._composable.replicate")
    return composable is not None and isinstance(module, composable.DDP)


# Functions that the checker wraps, as (owner, attribute). Every backward and autograd.grad goes through the first;
# every clip_grad_norm_ goes through the second, under whatever name it was imported.
ENGINE = (torch.autograd, "_engine_run_backward")
CLIP_BY_NORM = (torch.nn.utils.clip_grad, "_clip_grads_with_norm_")


# These are aliases, because they are called so often that a wrapper function would slow training. A tensor's version
# counts its in-place changes, except those made through `.data` or by a fused optimizer.
version: Callable[[Tensor], int] = attrgetter("_version")
next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled


def output_shape(node: Node, output: int = 0) -> tuple[int, ...]:
    """Return the shape of what the node's operation returned."""
    metadata = node._input_metadata[output]
    return (-1,) if metadata.is_nested_tensor else tuple(metadata.shape)


def saved_value(node: Node, name: str) -> Any:
    """Return a number or tensor that the node saved, or None if it is missing, freed, changed or behind a hook."""
    try:
        raw = getattr(node, "_raw_saved_" + name, None)
        return None if raw is not None and raw.unpack_hook is not None else getattr(node, "_saved_" + name, None)
    except RuntimeError:
        return None


def not_compiled(function: F) -> F:
    """Have torch.compile skip a function and all that it calls, at no cost in time. It may still be inlined."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def breaks_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Apply `torch.compiler.disable`, but load the compiler only at the first call."""
    return torch._disable_dynamo(function)


def step_depth() -> int:
    """Return how many calls of an optimizer's `step` are on this thread's stack."""
    frame, depth = sys._getframe(), 0
    while frame.f_back:
        frame = frame.f_back
        depth += frame.f_code is _STEP_WRAPPER_CODE
    return depth


def norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Return each tensor's norm, in one call and without a graph."""
    with torch._C._AutoDispatchBelowAutograd():  # as `no_grad`, and quicker
        return torch._foreach_norm(tensors)


def is_plain(tensor: Tensor) -> bool:
    """Return whether the tensor's values are safe to read.

    Reading a wrapper subclass may start a collective, and reading a freed storage crashes the process.
    """
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_meta or tensor.is_nested:
        return False
    if tensor.layout != torch.strided:
        return bool(dense_parts(tensor))
    return torch._C._has_storage(tensor) and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)


def default_store() -> Any:
    """Return the key-value store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def forward_traceback(node: Node) -> list[str]:
    """Return the lines that anomaly mode stored as the node was made, if it was on."""
    return node.metadata.get("traceback_", [])


def grad_fn(tensor: Tensor) -> Node:
    """Return the tensor's node without running a subclass's code, or None for a view that autograd would refuse."""
    try:
        with torch._C.DisableTorchFunctionSubclass():
            return tensor.grad_fn
    except RuntimeError:
        return None


def saved_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the buffers that go into `state_dict`, without running its hooks. The others are caches."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}".lstrip("."), buffer


def output_dtype(node: Node) -> torch.dtype | None:
    """Return the dtype of the first thing that the node's operation returned."""
    return node._input_metadata[0].dtype if node._input_metadata else None


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, without a collective. Any other tensor comes back as it is."""
    module = sys.modules.get("torch.distributed.tensor")
    return tensor._local_tensor if module and isinstance(tensor, module.DTensor) else tensor


def as_a_worker(dataset: Any) -> AbstractContextManager[None]:
    """Have `get_worker_info` answer as it would in a DataLoader's only worker."""
    info = SimpleNamespace(id=0, num_workers=1, seed=0, dataset=dataset)
    return replaced(torch.utils.data._utils.worker, "_worker_info", info)


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """Return the tensor's own dict of `register_hook` hooks. Changes to it affect later backward calls."""
    return tensor._backward_hooks or {}


def is_composite(operation: Any) -> bool:
    """Return whether a dispatched operation is only a series of others, with no kernel of its own."""
    if not hasattr(operation, "_op_dk") or not torch._C._dispatch_has_kernel(operation.name()):
        return False
    keys, has_kernel = torch._C.DispatchKey, partial(torch._C._dispatch_has_kernel_for_dispatch_key, operation.name())
    own = keys.CPU, keys.CUDA, keys.CompositeExplicitAutograd
    return has_kernel(keys.CompositeImplicitAutograd) and not any(map(has_kernel, own))


def run_as_its_parts(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operation's C++ code. `decompose` would prefer Python code, which may round differently."""
    return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
