"""What differs on an NVIDIA card, as far as a machine without one can tell."""

import re
import subprocess
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from accumlab import _device, accumulate, accumulate_coupled, course
from tests.oracle import labels, samples, split

BACKENDS = torch.backends


@pytest.fixture
def machine(monkeypatch):
    """Call it with the card that nvidia-smi is to show."""

    def plug_in(name, driver):
        answer = subprocess.CompletedProcess([], 0, f"{name}, {driver}\n")
        monkeypatch.setattr(subprocess, "run", lambda *_, **__: answer)

    monkeypatch.setattr(_device, "accelerator", lambda: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("ACCUMLAB_DEVICE", raising=False)
    _device.nvidia_card.cache_clear()
    yield plug_in
    _device.nvidia_card.cache_clear()


RTX = "NVIDIA GeForce RTX 3060"


@pytest.mark.parametrize(
    ("cuda", "cause"), [(None, "for the CPU only"), ("13.0", "for CUDA 13.0, which doesn't start")]
)
def test_the_advice_names_the_card_the_driver_and_the_build(machine, monkeypatch, cuda, cause):
    machine(RTX, "550.54")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    advice = rf"3060 \(driver 550.54\).*torch {re.escape(torch.__version__)} is built {cause}.*pytorch.org"
    assert re.search(advice, _device.choose("auto")[1])


def test_every_way_to_the_cpu_says_why_unless_it_was_asked_for(machine, monkeypatch, capsys, recwarn):
    machine(RTX, "550.54")
    assert _device.resolve("cpu").type == "cpu" and not recwarn
    assert course.start().type == "cpu" and _device.CHOOSER in capsys.readouterr().out
    with pytest.warns(UserWarning, match="running on the CPU.*RTX 3060.* is not used"):
        _device.resolve("auto")
    with pytest.raises(ValueError, match="not available here.*RTX 3060.* is not used"):
        _device.resolve("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES hides it" in _device.choose("auto")[1]


def test_a_card_that_is_available_but_has_no_kernels_is_passed_over(machine, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    machine("NVIDIA GeForce GTX 1080", "580.65")
    monkeypatch.setattr(_device, "accelerator", lambda: "cuda")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", no_kernel)
    device, note = _device.choose("auto")
    assert device.type == "cpu" and "GTX 1080" in note and "CUDA 13.0" in note


def flags():
    """The older ones, which may raise, and the newer. They exist in CPU builds too."""
    found = []
    for read in (torch.get_float32_matmul_precision, lambda: BACKENDS.cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("raises")
    switches = (BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn)
    return found + [switch.fp32_precision for switch in switches]


SETTINGS = {
    "the defaults": lambda: None,
    "older flags": lambda: torch.set_float32_matmul_precision("medium"),
    "cuDNN's older flag": lambda: setattr(BACKENDS.cudnn, "allow_tf32", False),
    "a newer flag": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "cuDNN's newer flag": lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_tf32_is_turned_off_so_that_every_flag_can_be_read_and_is_put_back(setting):
    at_first = flags()
    with _device.tf32_off():  # only to clean up
        torch.set_float32_matmul_precision("highest")
        BACKENDS.cudnn.allow_tf32 = True
        SETTINGS[setting]()
        before = flags()
        with _device.tf32_off():
            assert flags() == ["highest", False, "ieee", "ieee", "ieee"] and not BACKENDS.cuda.matmul.allow_tf32
        assert flags() == before
    assert flags() == at_first


class Recurrent(nn.Module):
    """Notes whether each layer was allowed cuDNN."""

    def __init__(self, fails):
        super().__init__()
        self.drops, self.keeps, self.norm = Noting(5, 5, 2, dropout=0.5), Noting(5, 3, 2), nn.BatchNorm1d(3)
        self.drops.fails = fails

    def forward(self, x):
        return self.norm(self.keeps(self.drops(x[None])[0])[0][0])


class Noting(nn.LSTM):
    fails, allowed = False, frozenset()

    def forward(self, x):
        self.allowed |= {BACKENDS.cudnn.enabled}
        if self.fails:
            raise KeyError
        return super().forward(x)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("scheme", ["coupled", "batchnorm"])
def test_a_replayed_pass_keeps_only_recurrent_dropout_from_cudnn(scheme, fails, device):
    model, window = Recurrent(fails).double().to(device), split(samples(6, device=device), 3)
    with pytest.raises(KeyError) if fails else nullcontext():
        if scheme == "coupled":
            model.norm.eval()
            accumulate_coupled(model, lambda model, batch: model(batch[0]), lambda rows: rows.std(), window)
        else:
            accumulate(model, lambda model, batch: model(batch[0]).exp().mean(), window, labels, exact_batchnorm=True)
    assert model.drops.allowed == {False} and model.keeps.allowed == (set() if fails else {True})
    assert BACKENDS.cudnn.enabled
