"""One training loop for each contender. Each takes a situation, a model, an optimizer and this rank's micro-batches."""

import tempfile
from contextlib import nullcontext

import torch
import torch.distributed as dist
from situations import WINDOW, contrastive_loss, info_nce, two_views
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import accumlab


def loader_of(batches):
    return DataLoader(batches, collate_fn=lambda rows: dict(rows[0]))


def divide_by_n(situation, model, optimizer, batches):
    net = DistributedDataParallel(model) if situation.ranks > 1 else model
    for index, batch in enumerate(batches, 1):
        last = index % WINDOW == 0 or index == len(batches)
        with net.no_sync() if net is not model and not last else nullcontext():
            (situation.loss_fn(net, batch) / WINDOW).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()


def with_accumlab(situation, model, optimizer, batches):
    net = DistributedDataParallel(model) if situation.ranks > 1 else model
    has_batchnorm = any(isinstance(module, torch.nn.BatchNorm1d) for module in model.modules())
    for window in accumlab.windows(batches, WINDOW):
        if situation.loss_fn is contrastive_loss:
            accumlab.accumulate_coupled(net, two_views, info_nce, window)
        else:
            accumlab.accumulate(net, situation.loss_fn, window, situation.count, exact_batchnorm=has_batchnorm)
        optimizer.step()
        optimizer.zero_grad()


def accelerate_basic(situation, model, optimizer, batches):
    """The first recipe in Accelerate's gradient accumulation guide."""
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=WINDOW, cpu=True)
    # prepare() deals a loader's batches out to the ranks, so it gets all of them.
    everything = batches if situation.ranks == 1 else situation.micro_batches
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader_of(everything))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(situation.loss_fn(model, batch))
            optimizer.step()
            optimizer.zero_grad()


def accelerate_counting(situation, model, optimizer, batches):
    """That guide's recipe for samples of variable size, in which the user counts and rescales, with the right count."""
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=WINDOW, cpu=True)
    model, optimizer = accelerator.prepare(model, optimizer)
    for window in accumlab.windows(batches, WINDOW):
        total = accelerator.gather(sum(map(situation.count, window))).sum()
        for batch in window:
            with nullcontext() if batch is window[-1] else accelerator.no_sync(model):
                loss = situation.loss_fn(model, batch, "sum")
                accelerator.backward(loss * WINDOW * accelerator.num_processes / total)
        optimizer.step()
        optimizer.zero_grad()


def lightning(situation, model, optimizer, batches):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            return situation.loss_fn(self.model, batch)

        def configure_optimizers(self):
            return optimizer

    ranks = {"strategy": "ddp", "plugins": [LightningEnvironment()]} if dist.is_initialized() else {}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=situation.ranks,
        max_epochs=1,
        accumulate_grad_batches=WINDOW,
        precision="64-true",
        use_distributed_sampler=False,
        **ranks,
        **quiet,
    )
    trainer.fit(Module(), loader_of(batches))


def transformers_trainer(situation, model, optimizer, batches):
    """With a loss that divides by `num_items_in_batch`, and tokens counted across devices, as its docs advise."""
    from transformers import PrinterCallback, Trainer, TrainingArguments

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x, labels, num_items_in_batch=None, **kwargs):
            batch = {"x": x, "labels": labels}
            # It counts labels. Scaling the mean keeps class weights as near to right as that count allows.
            return {"loss": situation.loss_fn(self.model, batch) * (labels != -100).sum() / num_items_in_batch}

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return loader_of(batches)

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            gradient_accumulation_steps=WINDOW,
            average_tokens_across_devices=True,
            max_grad_norm=0,
            lr_scheduler_type="constant",
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = InOrder(Wrapper(), arguments, train_dataset=batches, optimizers=(optimizer, None))
        trainer.remove_callback(PrinterCallback)
        trainer.train()


LOOPS = {
    "÷ N": divide_by_n,
    "Accelerate, basic": accelerate_basic,
    "Accelerate, counting": accelerate_counting,
    "Lightning": lightning,
    "Transformers Trainer": transformers_trainer,
    "accumlab": with_accumlab,
}
