from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from accumlab.experiments import Workers

HAS_FSDP2 = hasattr(FSDPModule, "reset_iter_state")  # on an older torch, accumulate refuses FSDP2


def pytest_collection_modifyitems(items):
    """So every test of an exact gradient also holds that a right set-up is not warned of."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.filterwarnings("error::accumlab.CountWarning"), append=False)
            item.add_marker(pytest.mark.filterwarnings("error:.*the buffer:UserWarning"), append=False)
            if "fsdp2" in item.name.lower() and not HAS_FSDP2:
                item.add_marker(pytest.mark.skip("accumulate refuses this torch's FSDP2"))


@pytest.fixture(scope="package", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def workers(request):
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with Workers(2, request.param) as pool:
        yield pool
