"""The stand-in device itself, and a device that lacks what MPS lacks. The browser tests run the lessons on it."""

import copy
import threading

import pytest
import torch
from torch import nn

import accumlab
from accumlab import _device, course
from accumlab.experiments import leak
from tests.oracle import big_batch, cross_entropy, error, flat_grad, labels, mlp, samples, split
from tests.platforms import stand_in
from tests.platforms.stand_in import DEVICE

LIKE_MPS = ("Double", "batch_norm_update_stats")
MISTAKES = {
    "a sum": lambda x: x + torch.ones(3),
    "a layer": lambda x: nn.Linear(3, 1)(x),
    "a total on the CPU": lambda x: torch.zeros(()).add_(x.sum()),
    "cat": lambda x: torch.cat([x, torch.ones(3)]),
    "an index": lambda x: torch.ones(3)[x.long()],
    "NumPy": lambda x: x.numpy(),
    "a generator": lambda x: x.normal_(generator=torch.Generator()),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_it_refuses_what_cuda_refuses(name):
    MISTAKES[name](torch.ones(3))
    with pytest.raises((RuntimeError, TypeError), match="device"):
        MISTAKES[name](torch.ones(3, device=DEVICE))


def test_it_allows_what_cuda_allows():
    x = torch.arange(3.0, device=DEVICE)
    assert (x * torch.tensor(2.0))[torch.tensor([2, 1])].tolist() == [4, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.GRU])
def test_its_gradients_are_the_cpus_and_come_from_another_thread(layer, dtype):
    model, x, threads = layer(3, 4).to(dtype), torch.randn(5, 2, 3, dtype=dtype), []
    twin = copy.deepcopy(model).to(DEVICE)
    next(twin.parameters()).register_hook(lambda _: threads.append(threading.get_ident()))
    model(x)[0].square().sum().backward()
    twin(x.to(DEVICE))[0].square().sum().backward()
    torch.testing.assert_close(flat_grad(twin).cpu(), flat_grad(model))
    assert threads and threading.get_ident() not in threads


def test_it_warns_as_cudnn_does_of_a_copied_recurrent_layer():
    copied = copy.deepcopy(nn.LSTM(1, 1).to(DEVICE))
    with pytest.warns(UserWarning, match="contiguous chunk"):
        copied(torch.ones(1, 1, device=DEVICE))


def test_its_random_numbers_are_seeded_and_put_back_apart_from_the_cpus():
    cpu, both = _device.RandomState(), _device.RandomState([DEVICE])
    with _device.seeded(1, DEVICE):
        first = torch.rand(3, device=DEVICE)
    with _device.seeded(1, DEVICE):
        assert torch.equal(first, torch.rand(3, device=DEVICE))
    assert not both.has_moved()
    torch.rand(3, device=DEVICE)
    assert both.has_moved() and not cpu.has_moved()


def test_a_device_without_kernels_is_passed_over_with_its_error():
    with stand_in.lacking("add"), pytest.warns(UserWarning, match="on the CPU.*doesn't implement"):
        assert _device.resolve("auto").type == "cpu"


def test_without_float64_the_lessons_run_on_the_cpu_and_say_why(capsys):
    with stand_in.lacking(*LIKE_MPS):
        assert course.start().type == "cpu"
    assert "has no float64" in capsys.readouterr().out


def test_without_float64_only_what_needs_it_runs_on_the_cpu():
    options = {"batch_size": 8, "micro_batch_size": 4, "measure": []}
    with stand_in.lacking(*LIKE_MPS):
        assert accumlab.compare("digits", "accumulate", **options).device.startswith("standin")
        assert leak(2).device.startswith("standin")
        with pytest.warns(UserWarning, match="on the CPU.*no float64"):
            assert accumlab.compare("digits", "accumulate", precision="float64", **options).device.startswith("cpu")
        with pytest.raises(ValueError, match="choose cpu, or float32"):
            accumlab.compare("digits", "accumulate", precision="float64", device=DEVICE, **options)


def test_without_float64_exact_batchnorm_watch_verify_and_the_player_work():
    model, (x, y) = mlp(nn.BatchNorm1d(6)), samples(9)
    reference, _ = big_batch(model, cross_entropy, (x, y))
    with stand_in.lacking(*LIKE_MPS):
        model, batch = model.float().to(DEVICE), (x.float().to(DEVICE), y.to(DEVICE))
        untrained = copy.deepcopy(model)

        def train(size):
            net = copy.deepcopy(untrained)
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            for _ in range(3):
                accumlab.accumulate(net, cross_entropy, split(batch, size), labels, exact_batchnorm=True)
                optimizer.step()
                optimizer.zero_grad()

        accumlab.accumulate(model, cross_entropy, split(batch, 4), labels, exact_batchnorm=True)
        with accumlab.watch() as report:
            train(9)
        assert not report.findings and not report.failed
        assert accumlab.verify(lambda: train(9), lambda: train(4)).verdict == "same"
        assert course.step_through(train, 9).error is None
    assert error(model.cpu().double(), reference) < 1e-5
