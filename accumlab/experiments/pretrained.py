"""A training step for a Transformers model or config. No weights are downloaded."""

import math
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accumlab._training import Batch

CONTEXT = 1024  # tokens a sample, unless the model has fewer positions


def is_config(value: Any) -> bool:
    transformers = sys.modules.get("transformers")  # if it isn't imported, `value` can't be one of its configs
    return transformers is not None and isinstance(value, transformers.PretrainedConfig)


def read_config(source: str | os.PathLike[str]) -> Any:
    """Return the config at `source`, which is a config.json, its folder, or a model's name on the Hub."""
    try:
        import transformers
    except ImportError:
        raise ValueError("reading a model's config needs Transformers: pip install transformers") from None
    path = Path(source)
    if (path.is_dir() or path.suffix == ".json") and not (path / "config.json" if path.is_dir() else path).is_file():
        raise ValueError(f"there is no config at {path}; give a config.json, its folder, or a model's name on the Hub")
    try:
        return transformers.AutoConfig.from_pretrained(os.fspath(source), trust_remote_code=False)
    except Exception as error:  # Transformers raises many types of error for a bad file or name
        raise ValueError(f"Transformers can't read {source}: {str(error).splitlines()[0]}") from error


def model_of(config: Any) -> nn.Module:
    """Make the model of the class that the config names, or else its causal language model."""
    transformers = sys.modules["transformers"]
    named = getattr(transformers, (config.architectures or [""])[0], None)
    return named(config) if named else transformers.AutoModelForCausalLM.from_config(config)


def prepare_for_training(model: nn.Module, checkpointing: bool) -> None:
    enable = getattr(model, "activation_checkpointing_enable", getattr(model, "gradient_checkpointing_enable", None))
    if enable is None:
        if checkpointing:
            raise ValueError("checkpointing=True is for Transformers models; in another, call `checkpoint` yourself")
        return
    if not model.training:  # as from_pretrained leaves it
        model.train()
    if checkpointing:
        enable()


def with_lora(model: nn.Module, rank: int, targets: list[str]) -> nn.Module:
    try:
        import peft
    except ImportError:
        raise ValueError("a forecast with LoRA needs PEFT: pip install peft") from None
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # PEFT warns that it can't initialise them
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets or "all-linear"))


def padded_batches(model: Any, context: int | None) -> Callable[[int], Batch]:
    """Return a `make_batch` that pads by one token. Transformers drops an all-ones mask, which would cost less."""
    if getattr(model, "main_input_name", None) != "input_ids":
        raise ValueError("forecast makes batches only for Transformers models of text; pass make_batch and loss_fn")
    most = getattr(model.config, "max_position_embeddings", None) or math.inf
    length = context or int(min(CONTEXT, most))
    if length > most:
        raise ValueError(f"this model has {most} positions, and no room for a context of {length}; pass a shorter one")
    is_classifier = type(model).__name__.endswith("SequenceClassification")

    def make_batch(size: int) -> Batch:
        tokens = torch.ones(size, length, dtype=torch.long)
        mask = torch.ones_like(tokens)
        mask[:, -1] = 0
        return {"input_ids": tokens, "attention_mask": mask, "labels": tokens[:, 0] * 0 if is_classifier else tokens}

    return make_batch


def own_loss(model: nn.Module, batch: Batch) -> Tensor:
    loss = getattr(model(**batch), "loss", None)
    if loss is None:
        raise ValueError(f"{type(model).__name__} returns no loss; use a model with a head, or pass loss_fn")
    return loss
