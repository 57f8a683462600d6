"""Switch dropout off. Its masks depend on the batch's shape, so two ways to split a batch get different ones."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from accumlab._patching import wrapped

LAYERS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
# (owner, function, the position of its probability, that argument's name)
FUNCTIONS = [
    *((F, name, 1, "p") for name in LAYERS),
    (torch, "dropout", 1, "p"),
    (F, "scaled_dot_product_attention", 4, "dropout_p"),
    (F, "multi_head_attention_forward", 10, "dropout_p"),
]


def zero_dropout_rates(model: nn.Module, would_drop: Callable[[float], None]) -> None:
    """Set a model's dropout rates to 0, and call `would_drop` with each rate that was above 0.

    Rates are found by name, because attention, recurrent and stochastic-depth layers have no Dropout module.
    """
    for module in model.modules():
        is_dropping = any(word in type(module).__name__ for word in ("Drop", "StochasticDepth"))
        for name, value in list(vars(module).items()):
            is_rate = "drop" in name.lower() and "keep" not in name.lower() or is_dropping and name == "p"
            if is_rate and isinstance(value, float) and 0 < value <= 1:
                would_drop(value)
                setattr(module, name, 0.0)


@contextmanager
def dropout_off(would_drop: Callable[[float], None]) -> Iterator[None]:
    """Switch off all dropout in a block, and give `would_drop` the probability of each call that would have dropped.

    The functions are patched, because a TorchFunctionMode doesn't see a checkpoint's recomputation.
    """

    def without_rate(position: int, keyword: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            probability = args[position]
            args = (*args[:position], 0.0, *args[position + 1 :])
        else:
            probability = kwargs.get(keyword, 0.5 * (keyword == "p"))  # `p` defaults to 0.5, and `dropout_p` to 0
            kwargs[keyword] = 0.0
        if probability and _is_training(keyword, args, kwargs):
            would_drop(probability)
        return original(*args, **kwargs)

    def recurrent(original: Any, layer: nn.RNNBase, /, *args: Any, **kwargs: Any) -> Any:
        probability, layer.dropout = layer.dropout, 0.0
        if probability and layer.training:
            would_drop(probability)
        try:
            return original(layer, *args, **kwargs)
        finally:
            layer.dropout = probability

    with ExitStack() as stack:
        for owner, name, position, keyword in FUNCTIONS:
            stack.enter_context(wrapped(owner, name, functools.partial(without_rate, position, keyword)))
        for kind in (nn.RNN, nn.LSTM, nn.GRU):
            stack.enter_context(wrapped(kind, "forward", recurrent))
        yield


def _is_training(keyword: str, args: Any, kwargs: Any) -> bool:
    by_position = args[2] if keyword == "p" and len(args) > 2 else True
    return bool(kwargs.get("training", kwargs.get("train", by_position)))
