"""Helpers for lesson 12: run the Trainer and Lightning without their folders, logs and progress bars."""

import logging
import os
import tempfile
import warnings
from typing import Any

import torch

TINY_MODEL = 1_000_000  # parameters; a smaller model holds too little memory to be worth a garbage collection


def silence() -> None:
    """Turn off the frameworks' tips on loaders and loggers, which would bury a lesson's results. Errors still show."""
    import lightning  # noqa: F401 (it sets its own log level as it loads)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("lightning.pytorch", "lightning.fabric", "accelerate"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")


def run_trainer(kind: Any, model: Any, device: torch.device, settings: dict[str, Any], **options: Any) -> Any:
    """Train with `kind(model, TrainingArguments(**settings), **options)` on `device` alone, and return that Trainer.

    >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer
    >>> model = GPT2LMHeadModel(GPT2Config(n_embd=4, n_head=1, n_layer=1))
    >>> samples = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    >>> trainer = frameworks.run_trainer(Trainer, model, torch.device("cpu"), {"max_steps": 2}, train_dataset=samples)
    >>> trainer.state.global_step
    2
    """
    import transformers

    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    settings = {**quiet, "logging_steps": 1, "use_cpu": device.type == "cpu", **settings}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **settings)
        arguments._n_gpu = min(1, arguments.n_gpu)  # with more GPUs, DataParallel would multiply the batch size
        trainer = kind(model, arguments, **options)
        trainer.remove_callback(transformers.PrinterCallback)
        if sum(map(torch.numel, model.parameters())) < TINY_MODEL:
            # `train` begins with this full collection, which takes longer than training a tiny model.
            trainer.accelerator.free_memory = lambda *objects: objects
        trainer.train()
    return trainer


def as_under_torchrun() -> None:
    """In a worker of `experiments.Workers`: set the variables by which Accelerate finds the other ranks."""
    rank, size = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # required, though the group exists already
