"""Under a framework, a fix is in its terms and at the user's own line. Following it gives the big batch's gradient."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import accumlab
from accumlab.trace.places import is_users
from tests.check.loops import kinds
from tests.oracle import cross_entropy, flat_grad, mlp, samples

accelerate, lightning, transformers = map(pytest.importorskip, ("accelerate", "lightning", "transformers"))
pytestmark = pytest.mark.filterwarnings("ignore")
N = 4


def under_accelerate(model, optimizer, batch, factor, _):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=N)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(TensorDataset(*batch), 4))
    for part in loader:
        with accelerator.accumulate(model):
            accelerator.backward(factor(cross_entropy(model, part)))  # the loss
            optimizer.step()
            optimizer.zero_grad()


def under_lightning(model, optimizer, batch, factor, _):
    class Module(lightning.LightningModule):
        def training_step(self, part, _):
            return factor(cross_entropy(model, part))  # the loss

        def configure_optimizers(self):
            return optimizer

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=N, **quiet)
    trainer.fit(Module(), DataLoader(TensorDataset(*batch), 4))


def under_the_trainer(model, optimizer, batch, factor, folder, takes_kwargs=False, accepts=None):
    class Plain(nn.Module):
        def forward(self, x, labels):
            return {"loss": factor(F.cross_entropy(self.inner(x), labels))}  # the loss

    class WithKwargs(nn.Module):
        def forward(self, x, labels, **kwargs):
            return {"loss": F.cross_entropy(self.inner(x), labels)}  # the loss

    wrapper = WithKwargs() if takes_kwargs else Plain()
    wrapper.inner = model
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": N, "num_train_epochs": 1}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, max_grad_norm=0, **options, **quiet)
    rows = [{"x": x, "labels": y} for x, y in zip(*batch, strict=True)]
    trainer = transformers.Trainer(wrapper, arguments, train_dataset=rows, optimizers=(optimizer, None))
    if accepts is not None:
        trainer.model_accepts_loss_kwargs = accepts
    trainer.train()


@pytest.fixture
def run(tmp_path):
    """The report, and the stepped gradient's length over the big batch's."""
    original, batch = mlp(), samples(16)
    cross_entropy(reference := copy.deepcopy(original), batch).backward()

    def run(train, factor, **options):
        model, stepped = copy.deepcopy(original), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_post_hook(lambda *_: stepped.append(flat_grad(model)))
        with accumlab.watch() as report:
            train(model, optimizer, batch, factor, tmp_path, **options)
        assert torch.cosine_similarity(stepped[0], flat_grad(reference), 0) > 1 - 1e-10
        return report, (stepped[0].norm() / flat_grad(reference).norm()).item()

    yield run
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize(
    ("train", "who"),
    [(under_accelerate, "accelerator.backward"), (under_lightning, "Lightning"), (under_the_trainer, "the Trainer")],
)
def test_dividing_as_well(run, train, who):
    report, ratio = run(train, lambda loss: loss / N)
    assert kinds(report) == ["misscaled-loss"] and ratio == pytest.approx(1 / N)
    assert report.findings[0].fix.startswith(f"remove your own division: {who} divides")
    assert report.findings[0].source.endswith("# the loss")
    report, ratio = run(train, lambda loss: loss)
    assert report.verdict == "clean" and ratio == pytest.approx(1)


def test_a_forward_that_takes_kwargs_and_ignores_them(run):
    report, ratio = run(under_the_trainer, None, takes_kwargs=True)
    assert kinds(report) == ["misscaled-loss"] and ratio == pytest.approx(N)
    assert "model_accepts_loss_kwargs = False" in report.findings[0].fix
    assert report.findings[0].source.endswith("# the loss")
    report, ratio = run(under_the_trainer, None, takes_kwargs=True, accepts=False)
    assert report.verdict == "clean" and ratio == pytest.approx(1)


@pytest.mark.parametrize(("attributes", "is_the_users"), [({"__version__": "1.0"}, False), ({}, True)])
def test_a_framework_that_is_loaded_from_a_clone_is_a_library(attributes, is_the_users, tmp_path, monkeypatch):
    package = SimpleNamespace(__path__=[str(tmp_path / "accelerate")], **attributes)
    monkeypatch.setitem(sys.modules, "accelerate", package)
    assert is_users(str(tmp_path / "accelerate" / "accelerator.py")) == is_the_users
    assert is_users(str(tmp_path / "train.py"))


def test_a_loop_that_accumulates_by_hand_under_an_accelerator_gets_the_plain_fix():
    accelerator = accelerate.Accelerator(cpu=True)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with accumlab.watch() as report:
        for x in torch.randn(4, 8, 4):
            accelerator.backward(model(x).square().mean() / 4)
            accelerator.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    assert report.findings[0].fix == "clip once, between the window's last backward and the step"
