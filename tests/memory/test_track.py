import copy
import gc
import io
import json

import numpy as np
import pytest
import torch
from torch import nn

from accumlab import track_memory

MODELS = {
    "mlp": lambda: (
        nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8)),
        torch.randn(512, 64),
    ),
    "transformer": lambda: (nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), torch.randn(16, 64, 64)),
}


def step(model, x):
    model(x).square().mean().backward()
    model.zero_grad()


@pytest.mark.parametrize("name", MODELS)
def test_peak_is_within_two_percent_of_the_profilers(name, tmp_path):
    model, x = MODELS[name]()
    step(model, x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step(model, x)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = [
        e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e.get("name") == "[memory]"
    ]
    expected = np.cumsum([event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"])]).max()
    with track_memory() as trace:
        step(model, x)
    assert trace.peak_bytes == pytest.approx(expected, rel=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("name", MODELS)
def test_peak_is_close_to_the_cuda_allocators(name):
    model, x = (part.cuda() for part in MODELS[name]())
    step(model, x)  # cuBLAS takes its workspaces on first use
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    with track_memory("cuda") as trace:
        step(model, x)
    assert trace.allocator_peak_bytes == torch.cuda.max_memory_allocated() - start
    # The allocator also counts its rounding to 512 bytes, and kernels' scratch space.
    assert 0.85 * trace.allocator_peak_bytes <= trace.peak_bytes <= 1.02 * trace.allocator_peak_bytes


def test_splits_activations_gradients_and_the_rest(device):
    weight = torch.ones(100, requires_grad=True, device=device)
    with track_memory(device) as trace:
        constant = torch.ones(50, device=device)
        hidden = weight.exp()
        hidden.sum().backward()
    assert trace.live == {"activations": 400, "gradients": 400, "other": 200} and trace.live_bytes == 1000
    assert sum(trace.at_peak.values()) == trace.peak_bytes == max(map(sum, zip(*trace.timeline.values(), strict=True)))
    del constant, hidden
    assert trace.live_bytes == 1000  # as it was when the block ended


OLD, EMPTY = torch.ones(100), torch.empty(0)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: torch.tensor([1.0] * 100), 400),
        (lambda: torch.from_numpy(np.ones(100)), 800),
        (lambda: torch.add(OLD, 1, out=torch.empty(0)), 400),
        (lambda: torch.add(OLD, 1, out=EMPTY), 400),
        (lambda: (OLD.view(10, 10).t(), OLD.mul_(1), OLD.detach()), 0),
        (lambda: (copy.copy(OLD), torch.empty(0).set_(OLD.untyped_storage(), 0, (4,), (1,))), 0),
        (lambda: torch.ones(100).chunk(4), 400),
        (lambda: torch.empty(10**12, device="meta"), 4 * 10**12),
    ],
)
def test_ways_to_make_a_tensor(make, expected):
    with track_memory() as trace:
        kept = make()
    assert kept is not None and trace.live_bytes == expected


def test_a_deep_copy_and_a_load_count_once_a_storage_and_meet_the_limit():
    state = {"weight": OLD, "tied": OLD.view(10, 10)}
    file = io.BytesIO()
    torch.save(state, file)
    for make in (lambda: copy.deepcopy(state), lambda: torch.load(io.BytesIO(file.getvalue()))):
        with track_memory() as trace:
            kept = make()
        assert torch.equal(kept["weight"], OLD) and trace.live_bytes == 400
        with pytest.raises(torch.OutOfMemoryError), track_memory(limit=399):
            make()


def test_counts_only_the_device_asked_for_and_nests():
    with track_memory("meta") as outer, track_memory("cpu") as inner:
        torch.ones(10), torch.ones(1000, device="meta")
    assert (outer.peak_bytes, inner.peak_bytes) == (4000, 40)


def test_counting_does_not_hide_a_foreach_optimizers_update_from_autograd():
    weight = nn.Parameter(torch.ones(3))
    loss = (weight * weight).sum()
    loss.backward(retain_graph=True)
    with track_memory():
        torch.optim.SGD([weight], lr=0.1, foreach=True).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_sparse_gradients():
    table = nn.Embedding(1000, 8, sparse=True)
    with track_memory() as trace:
        table(torch.tensor([1, 2])).sum().backward()
    assert 0 < trace.live_bytes < 200


def test_a_compiled_model_is_counted():
    model, x = MODELS["mlp"]()
    with track_memory() as trace:
        step(torch.compile(model, backend="aot_eager"), x)
    assert trace.peak_bytes > 2 * 512 * 256 * 4


def test_limit_raises_at_the_byte_in_forward_or_backward_and_then_lets_go():
    model, x = MODELS["mlp"]()
    with track_memory() as trace:
        step(model, x)
    with track_memory(limit=trace.peak_bytes):
        step(model, x)
    for limit in (trace.peak_bytes - 1, 1000):
        with pytest.raises(torch.OutOfMemoryError, match="smaller micro-batch"), track_memory(limit=limit):
            step(model, x)
        model.zero_grad()
    step(model, x)


def test_the_counter_itself_holds_nothing():
    model, x = MODELS["transformer"]()
    gc.disable()
    try:
        with track_memory() as trace:
            step(model, x)
    finally:
        gc.enable()
    assert trace.live_bytes == 0


@pytest.mark.parametrize("limit", [-1, "2GB", float("nan")])
def test_bad_limit(limit):
    with pytest.raises(ValueError, match="number of bytes"), track_memory(limit=limit):
        pass


def test_the_plot_of_a_long_trace_keeps_its_peak():
    with track_memory() as trace:
        for index in range(3000):
            torch.empty(500_000 if index == 1234 else 10)
    highest = max(layer.get_paths()[0].vertices[:, 1].max() for layer in trace.plot().axes[0].collections)
    assert highest == 2.0


@pytest.mark.cuda
def test_the_users_own_peak_is_not_reset():
    torch.empty(10**7, device="cuda")
    before = torch.cuda.max_memory_allocated()
    with track_memory("cuda") as trace:
        torch.empty(1024, device="cuda")
    assert torch.cuda.max_memory_allocated() == before and trace.allocator_peak_bytes == 4096


def test_inference_mode_has_the_peak_and_the_result_of_no_grad(device):
    layer, x = torch.nn.Linear(64, 1000, device=device), torch.randn(100, 5, 64, device=device)
    labels, found = torch.zeros(500, dtype=torch.long, device=device), []
    for mode in (torch.no_grad, torch.inference_mode):
        with track_memory() as trace, mode():
            loss = torch.nn.functional.cross_entropy(layer(x).flatten(0, 1), labels)
        found.append((trace.peak_bytes, loss.item()))
    assert found[0] == found[1] and found[0][0] > 4e6


@pytest.mark.cpu_only
def test_views_of_one_numpy_array_count_once():
    data = torch.zeros(1000, 100).numpy()
    with track_memory() as trace:
        window = [torch.from_numpy(data)[i : i + 4] for i in range(10)]
        del window[:9]
        assert trace.live_bytes == trace.peak_bytes == data.nbytes
        window.clear()
    assert trace.live_bytes == 0


@pytest.mark.cpu_only
def test_batches_from_a_loaders_worker_count():
    samples = torch.zeros(100, 1000)
    with track_memory() as trace:
        window = list(torch.utils.data.DataLoader(samples, 25, num_workers=1))
    assert trace.live_bytes == sum(batch.nbytes for batch in window)


@pytest.mark.parametrize("make", [torch.zeros_like, torch.randn_like, lambda weight: weight.new_ones(100)])
def test_a_tensor_that_only_has_a_weights_shape_is_no_activation(make):
    weight = torch.ones(100, requires_grad=True)
    with track_memory() as trace:
        made = make(weight)
    assert (trace.live["activations"], trace.live["other"]) == (0, made.nbytes)


def test_dropouts_mask_is_an_activation():
    hidden = torch.ones(100, requires_grad=True) * 2
    with track_memory() as trace:
        dropped = nn.functional.dropout(hidden)
    assert trace.live["activations"] == trace.live_bytes > dropped.nbytes
