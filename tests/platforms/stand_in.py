"""A device for machines without one, on torch's PrivateUse1 backend.

Its tensors are plain tensors over CPU memory, and CPU kernels do the work. As on CUDA, they can't be mixed with CPU
tensors or read by NumPy, they draw from a generator of their own, and their backward pass runs on another thread.
Importing this module makes it torch's accelerator, for the rest of the process.
"""

import ctypes
import os
import subprocess
import warnings
import zlib
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend
from torch.utils.weak import WeakIdKeyDictionary

NAME = "standin"
aten = torch.ops.aten
_generator = torch.Generator()


class _Module(_DummyBackendModule):
    """What `torch.standin` offers, as `torch.cuda` does."""

    default_generators = (_generator,)

    def manual_seed(self, seed):
        _generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, device):
        return nullcontext()

    def init(self):
        """It needs no start."""

    def synchronize(self, device=None):
        """Nothing is ever queued."""

    def empty_cache(self):
        """Nothing is ever cached."""


def _compiled():
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    built = source.parents[2] / "build" / f"stand_in-{torch.__version__}-{zlib.crc32(source.read_bytes())}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        draft = built.with_suffix(f".{os.getpid()}")
        linking = [f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run(["c++", "-std=c++20", "-O1", "-shared", "-fPIC", source, *linking, "-o", draft], check=True)
        draft.replace(built)
    return built


_setup_privateuseone_for_python_backend(NAME, _Module())
_native = ctypes.PyDLL(_compiled())
_native.set_generator(ctypes.c_void_p(_generator._cdata))
torch.accelerator.empty_cache = torch.standin.empty_cache  # torch's own asks for an allocator, which this lacks
DEVICE = torch.device(NAME, 0)


@contextmanager
def lacking(*names):
    """Refuse these operations and dtypes in the block, as a lesser device does. float64's name is "Double"."""
    _native.set_lacking(f" {' '.join(names)} ".encode())
    try:
        yield
    finally:
        _native.set_lacking(b"")


def _on_device(host):
    """Return a storage on the device with a copy of the bytes of one on the CPU."""
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(host).to(DEVICE).untyped_storage()


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `deepcopy`. torch's own way needs an allocator, which this device lacks."""
    if storage.device != DEVICE:
        return clone(storage)
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return _on_device(host)


torch.UntypedStorage.clone = _clone_storage
torch.serialization.register_package(
    0, lambda _: None, lambda host, location: _on_device(host) if location.startswith(NAME) else None
)


def _register_kernels():
    # These have no CPU kernel of their own, but would otherwise ask the device for one.
    others = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
    for name in torch._C._dispatch_get_all_op_names():
        if name in others or name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            is_view = getattr(getattr(aten, packet), overload or "default").is_view
            _native.register_kernel(name.encode(), not is_view and packet not in ("set_", "is_set_to"))


# torch expects every accelerator to have fused cells for recurrent layers. cuDNN's warning is copied too.


def _lstm(x, state, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    """One operation for the whole sequence, as with cuDNN, where oneDNN has a kernel for that."""
    options = has_biases, layers, dropout, train, bidirectional, batch_first
    if len(weights) != 4 or not has_biases or x.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return aten.lstm.input.decompose(x, state, weights, *options)
    x, (hidden, cell) = (x.transpose(0, 1) if batch_first else x).contiguous(), (part[0] for part in state)
    y, hidden, cell, _ = torch.mkldnn_rnn_layer(
        x, *weights, hidden.contiguous(), cell.contiguous(), False, [], 2, hidden.shape[1], 1, True, False, False, train
    )
    return y.transpose(0, 1) if batch_first else y, hidden[None], cell[None]


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates if input_bias is None else input_gates + hidden_gates + input_bias + hidden_bias
    keep, forget, new, show = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_update + h_update).sigmoid() * (hidden - new), hidden.new_empty(0)


def _flatten(layer):
    for weight in layer.parameters():
        if weight.device == DEVICE:
            weight.untyped_storage().is_flat = True  # a copy loses this, as it loses cuDNN's single buffer


def _check_recurrent(layer, x, *args, check=nn.RNNBase.check_input):
    if x.device == DEVICE and not all(hasattr(weight.untyped_storage(), "is_flat") for weight in layer.parameters()):
        warnings.warn("RNN module weights are not part of single contiguous chunk of memory", stacklevel=1)
    check(layer, x, *args)


def _register_cells(library):
    nn.RNNBase.flatten_parameters, nn.RNNBase.check_input = _flatten, _check_recurrent
    cells = {"lstm.input": _lstm, "_thnn_fused_lstm_cell": _lstm_cell, "_thnn_fused_gru_cell": _gru_cell}
    for name, function in cells.items():
        library.impl(name, function, "AutogradPrivateUse1")  # above autograd, which then works out the backward pass


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Fused where it can be, as on CUDA, so that it saves as little."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    is_regular = query.ndim == 4 and query.shape[-1] == value.shape[-1] and query.stride(-1) == 1
    is_learnt = attn_mask is not None and attn_mask.requires_grad
    if is_regular and not dropout_p and not is_learnt and torch.backends.cuda.flash_sdp_enabled():
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    unfused = aten._scaled_dot_product_attention_math
    return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


# Autocast, with CUDA's rules for the operations that the course uses.

_NARROW = "linear matmul mm addmm bmm baddbmm conv1d conv2d scaled_dot_product_attention"
_WIDE = "layer_norm group_norm softmax.int log_softmax.int nll_loss mse_loss binary_cross_entropy_with_logits exp log"
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_narrow_weights = WeakIdKeyDictionary()  # kept until the outermost block ends


def _cast(value, dtype):
    if not isinstance(value, Tensor) or value.is_cpu or not value.is_floating_point() or value.dtype == torch.float64:
        return value
    is_a_weight = value.is_leaf and value.requires_grad and value.dtype == torch.float32
    if dtype or not is_a_weight or not torch.is_autocast_cache_enabled() or not torch.is_grad_enabled():
        return value.to(dtype or torch.get_autocast_dtype(NAME))
    if value not in _narrow_weights:
        _narrow_weights[value] = value.to(torch.get_autocast_dtype(NAME))
    return _narrow_weights[value]


def _clear_autocast_cache(clear=torch.clear_autocast_cache):
    _narrow_weights.clear()
    clear()


def _autocast(operation, dtype, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST), torch._C.DisableTorchFunction():
        return operation(*(_cast(value, dtype) for value in args), **kwargs)


def _register_autocast(library, everything):
    torch.clear_autocast_cache = _clear_autocast_cache
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_NARROW, None), (_WIDE, torch.float32)):
        for name in names.split():
            packet, _, overload = name.partition(".")
            operation = getattr(getattr(aten, packet), overload or "default")
            library.impl(operation, partial(_autocast, operation, dtype), "AutocastPrivateUse1")


_LIBRARIES = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")  # kernels go when these do
_register_kernels()
_register_cells(_LIBRARIES[0])
_LIBRARIES[0].impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
_register_autocast(*_LIBRARIES)
