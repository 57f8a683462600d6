"""After `verify` and `compare`, what existed before is as it was."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import accumlab


class OwnAverage:
    def __init__(self, model):
        self.updates = 0
        self.shadow = {name: weight.detach().clone() for name, weight in model.named_parameters()}

    def update(self, model):
        self.updates += 1
        for name, weight in model.named_parameters():
            self.shadow[name] = self.shadow[name].lerp(weight.detach(), 1 / self.updates)


class Notebook:
    """A model that has been trained, with a window half accumulated."""

    def __init__(self, device):
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Linear(4, 1)).to(device)
        self.temperature = torch.ones((), requires_grad=True, device=device)
        self.initial, self.data = copy.deepcopy(self.model.state_dict()), torch.randn(6, 8, 4).to(device)
        self.optimizer = torch.optim.AdamW([*self.model.parameters(), self.temperature], 0.1)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)
        self.averaged, self.own = AveragedModel(self.model), OwnAverage(self.model)
        self.in_a_list = [weight.detach().clone() for weight in self.model.parameters()]
        self.train(1)
        self.model(self.data[0]).sum().backward()

    def train(self, accum, after_step=lambda: None):
        for batch in self.data:
            self.optimizer.zero_grad(set_to_none=False)
            for part in batch.chunk(accum):
                (self.model(part).mul(self.temperature).square().mean() / accum).backward()
            self.optimizer.step()
            self.scheduler.step()
            self.averaged.update_parameters(self.model)
            self.own.update(self.model)
            torch._foreach_lerp_(self.in_a_list, [weight.detach() for weight in self.model.parameters()], 0.5)
            after_step()

    def state(self):
        weights = [*self.model.parameters(), self.temperature]
        tensors = [self.model.state_dict(), self.averaged.state_dict(), self.own.shadow, self.in_a_list]
        tensors += [self.temperature, [weight.grad for weight in weights], self.optimizer.state_dict()["state"]]
        others = [self.optimizer.state_dict()["param_groups"], self.scheduler.state_dict(), self.own.updates]
        others += [[(id(w), w.requires_grad) for w in weights], [module.training for module in self.model.modules()]]
        return copy.deepcopy(tensors), copy.deepcopy(others)


def fine_tune(notebook):
    notebook.optimizer.param_groups[0]["lr"] *= 0.1
    notebook.model[0].requires_grad_(False)
    notebook.model[2] = nn.Linear(4, 1, device=notebook.data.device)
    notebook.optimizer.add_param_group({"params": notebook.model[2].parameters()})


BEGINNINGS = {
    "nothing": lambda notebook: None,
    "load_state_dict": lambda notebook: notebook.model.load_state_dict(notebook.initial),
    "reset_parameters": lambda notebook: notebook.model[0].reset_parameters(),
    "train mode": lambda notebook: notebook.model.train()(notebook.data[0]) is notebook.model.eval(),
    "a new state": lambda notebook: notebook.optimizer.state.clear(),
    "another dtype": lambda notebook: notebook.model.half().float(),
    "fine-tuning": fine_tune,
}


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("beginning", BEGINNINGS)
def test_after_verify(beginning, ending, device):
    def fail():
        if ending:
            raise ending

    def train(accum):
        BEGINNINGS[beginning](notebook)
        notebook.train(accum, fail)

    notebook = Notebook(device)
    tensors, others = notebook.state()
    with pytest.raises(KeyboardInterrupt) if ending is KeyboardInterrupt else nullcontext():
        result = accumlab.verify(lambda: train(1), lambda: train(2))
        assert result.verdict == ("undecided" if ending else "same"), result
    torch.testing.assert_close(notebook.state()[0], tensors, rtol=0, atol=0)
    assert notebook.state()[1] == others


def test_after_verify_in_a_program_that_has_frozen_its_objects(freeze, device):
    notebook = Notebook(device)
    tensors, _ = notebook.state()
    freeze()
    accumlab.verify(lambda: notebook.train(1), lambda: notebook.train(2))
    torch.testing.assert_close(notebook.state()[0], tensors, rtol=0, atol=0)


def test_after_compare_with_a_loss_that_uses_what_is_outside_its_model(device):
    def loss_fn(model, batch):
        return (model(batch) * notebook.temperature - notebook.model.train()(batch)).square().mean()

    notebook = Notebook(device)
    tensors, others = notebook.state()
    task = accumlab.Task(nn.Linear(4, 1), list(notebook.data[0]), loss_fn, len)
    accumlab.compare(task, ["divide_by_n"], batch_size=8, micro_batch_size=4, device=device)
    torch.testing.assert_close(notebook.state()[0], tensors, rtol=0, atol=0)
    assert notebook.state()[1] == others
