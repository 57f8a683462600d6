import compileall
import gc
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

UNFREEZE = gc.unfreeze
collect_ignore = ["book"]  # it needs a built book, so it runs only when named: `start.py test tests/book`
settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
# On the stand-in device it is the route that counts, and not the numbers, so a few examples will do.
settings.register_profile("few", settings.get_profile("quick"), max_examples=5, phases=[Phase.explicit, Phase.generate])
ON_STAND_IN = hasattr(torch, "standin")  # see platforms/on_stand_in.py
settings.load_profile("few" if ON_STAND_IN else "quick")
# The models are tiny, and tests run side by side.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
STARTUP = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))
# A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Many tests start Python. Where PYTHONDONTWRITEBYTECODE is set, each would compile the package again.
compileall.compile_dir(Path(__file__).parents[1] / "accumlab", quiet=1)


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this hook too
def pytest_collection_modifyitems(items):
    """Tests that share a pool of ranks run on one worker. Notebooks come first, so that both workers end together."""
    for item in items:
        if "workers" in item.fixturenames or "no-sync" in item.name or "no_sync" in item.name:
            item.add_marker(pytest.mark.xdist_group("ranks"))
        if item.get_closest_marker("torchrun"):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not item.get_closest_marker("lessons"))


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """`verify` and `compare` look through every object, and need not see what earlier tests have imported."""
    gc.collect()
    gc.freeze()
    with mock.patch("gc.unfreeze"):  # which they would call
        yield


@pytest.fixture
def freeze(monkeypatch):
    """`gc.freeze`, for a test in which the package has to undo it."""
    monkeypatch.setattr(gc, "unfreeze", UNFREEZE)
    yield gc.freeze
    gc.freeze()  # the small heap again, for the rest of the module


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device on this machine")
    if item.get_closest_marker("torchrun") and os.name == "nt":
        pytest.skip("torchrun needs libuv, which torch lacks on Windows")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["standin"] if ON_STAND_IN else ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)
