"""What `step_through` records. The oracle is the same code, run without it."""

import copy
import functools
import gc
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from torch.utils.checkpoint import checkpoint

import accumlab
from accumlab.course import step_through
from accumlab.experiments import models
from accumlab.player import magic, still
from accumlab.player.scene import look_at


def after(steps, text):
    return [frame for frame in steps.frames if text in frame.source]


def stack(frame, name="w"):
    (grad,) = (grad for grad in frame.grads if grad.name == name)
    return [("".join(share.forwards), *share.amount.values) for share in grad.shares]


def held(frame):
    return {name for names in frame.holders.values() for name in names}


def running_total(samples):
    w = torch.tensor(1.0, requires_grad=True)
    loss = 0
    for x in samples:
        loss = loss + w * x
        loss.backward(retain_graph=True)
    w.grad = None


def shared_forward():
    w = torch.tensor([2.0, 3.0], requires_grad=True)
    shared = w * w
    with torch.enable_grad():
        for i in range(2):
            shared[i].backward()


def stale_weights():
    w = nn.Parameter(torch.tensor(2.0))
    optimizer = torch.optim.SGD([w], lr=0.1, foreach=True)
    h = w
    for _ in range(2):
        h = h * w
        h.backward(retain_graph=True)
        optimizer.step()


def test_a_frame_after_each_line_with_its_turn_and_its_sentence():
    steps = step_through(running_total, [1.0, 2.0])
    first = running_total.__code__.co_firstlineno
    assert [frame.line - first for frame in steps.frames] == [1, 2, 3, 4, 5, 3, 4, 5, 3, 6]
    assert [frame.iteration for frame in steps.frames] == [(), (), *[(1,)] * 3, *[(2,)] * 3, (), ()]
    assert steps.frames[7].source == "loss.backward(retain_graph=True)" and steps.error is None and not steps.note
    assert "to the graph of iteration 1" in steps.frames[6].caption
    assert steps.frames[7].caption == (
        "Backward call 2 runs 4 nodes of forward passes A and B, keeps their saved tensors, and adds 3 to `w.grad`."
    )
    assert steps.frames[-1].caption == "This line clears `w.grad`." and steps.frames[7].caption in str(steps)


def test_the_stack_in_grad_shows_what_was_counted_twice():
    steps = step_through(running_total, [1.0, 2.0, 4.0])
    assert stack(steps.frames[-2]) == [("A", 1), ("AB", 3), ("ABC", 7)]
    assert steps.frames[-2].grads[0].total.values == (11,) and stack(steps.frames[-1]) == []


def test_nested_loops_breaks_branches_and_long_statements():
    def loops():
        for outer in range(2):
            inner = 0
            while True:
                inner = sum(
                    part for part in (inner, 1)
                )  # fmt: skip
                if inner > outer:
                    break

    steps = step_through(loops)
    assert [frame.iteration for frame in after(steps, "sum(")] == [(1, 1), (2, 1), (2, 2)]
    assert ["true" in frame.caption for frame in after(steps, "if inner")] == [True, False, True]


@pytest.mark.parametrize(
    ("function", "state", "culprit"),
    [
        (shared_forward, "freed", "backward call 1 had freed"),
        (stale_weights, "changed", "That node saved `w`, and line"),
    ],
)
def test_an_error_is_torchs_own_and_the_last_frame_names_the_node_at_fault(function, state, culprit):
    with pytest.raises(RuntimeError) as plain:
        function()
    steps = step_through(function)
    last = steps.frames[-1]
    assert last.error == steps.error == f"RuntimeError: {plain.value}"
    assert ".backward(" in last.source and last.iteration == (2,) and culprit in last.caption
    (node,) = (node for node in last.graph.nodes if node.id == last.fault)
    assert (node.op, node.state) == ("MulBackward0", state)


def test_an_error_that_is_caught_is_a_frame_like_another():
    def careful():
        def divide(by):
            return 1 / by

        try:
            divide(0)
        except ZeroDivisionError:
            divide(1)

    steps = step_through(careful)
    assert [frame.source for frame in steps.frames if frame.error] == ["return 1 / by"]
    assert steps.error is None and steps.frames[-1].source == "divide(1)"


def train(model, forward, window, losses):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        for x, y in window:
            loss = F.cross_entropy(forward(model, x), y)
            (loss / len(window)).backward()
            losses.append(loss.item())
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()


def in_bfloat16(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x).float()


FORWARDS = {
    "plain": lambda model, x: model(x),
    "autocast": in_bfloat16,
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model, x: model[2:](checkpoint(model[1], model[0](x), use_reentrant=True)),
    "compiled": lambda model, x: torch.compile(model.forward, backend="aot_eager")(x),
}


@pytest.mark.parametrize("forward", FORWARDS)
def test_recording_changes_no_number_and_no_peak(forward):
    model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 3))
    window = [(torch.randn(16, 8), torch.randint(3, (16,))) for _ in range(2)]
    FORWARDS[forward](copy.deepcopy(model), window[0][0]).sum().backward()  # compiling takes memory of its own
    results = []
    for run in (train, functools.partial(step_through, train)):
        twin, losses = copy.deepcopy(model), []
        torch.manual_seed(1)
        with accumlab.track_memory() as trace:
            steps = run(twin, FORWARDS[forward], window, losses)
        results.append((losses, [tensor.tolist() for tensor in twin.state_dict().values()], trace.peak_bytes))
    assert results[0] == results[1] and steps.error is None and not steps.note
    clipped = after(steps, "clip_grad_norm_")[0]
    assert len(clipped.grads) == 8 and all(len(grad.shares) == 2 for grad in clipped.grads)
    assert sum(grad.total.norm**2 for grad in clipped.grads) ** 0.5 == pytest.approx(0.01, rel=1e-3)
    assert after(steps, "optimizer.step")[1].caption == "This line steps with the gradient of backward calls 3 and 4."


def test_a_frames_graph_and_bytes_are_what_snapshot_and_track_memory_see():
    model, x = models.mlp(), torch.randn(32, 64)
    with accumlab.track_memory() as trace:
        loss = model(x).square().mean()
        expected = [(accumlab.snapshot(loss, model=model), trace.live_bytes)]
        loss.backward()
        expected.append((accumlab.snapshot(loss, model=model), trace.live_bytes))
    model.zero_grad()

    def step():
        loss = model(x).square().mean()
        loss.backward()

    for frame, (graph, size) in zip(step_through(step).frames, expected, strict=True):
        assert [(node.op, node.state) for node in frame.graph.nodes] == [(node.op, node.state) for node in graph.nodes]
        assert (frame.graph.saved_bytes, frame.live_bytes, held(frame)) == (graph.saved_bytes, size, {"loss"})
    assert [node.module for node in frame.graph.nodes if "Relu" in node.op] == ["model.1", "model.3"]


@pytest.mark.parametrize("frames", [200, 3])
def test_recording_keeps_no_graph_alive_not_for_the_rest_of_a_line_nor_after_a_cut(frames):
    alive = []

    def forget():
        for _ in range(3):
            hidden = torch.ones(3, requires_grad=True).exp()
            storage, loss = weakref.ref(hidden.untyped_storage()), hidden.sum()
            loss.backward(retain_graph=True)
            alive.append((hidden := None, loss := None, storage() is not None)[-1])
        alive.append(weakref.ref(kept := torch.ones(1, requires_grad=True).exp()))
        raise ValueError(len(kept))

    gc.disable()
    try:
        steps = step_through(forget, frames=frames)
        assert alive[:3] == [False] * 3 and alive[3]() is None and steps.error == "ValueError: 1"
    finally:
        gc.enable()


LOGGED = []


def log(loss):
    LOGGED.append(loss)


def test_a_leak_is_put_down_to_its_variable_even_one_that_the_code_never_names():
    def leak():
        w, history = torch.ones(2, requires_grad=True), {"losses": []}
        loss = w.exp().sum()
        history["losses"].append(loss)
        log(w.sin().sum())
        del loss
        history.clear()
        LOGGED.clear()

    steps = step_through(leak)
    assert held(after(steps, "del loss")[0]) == {"history['losses'][…]", "LOGGED[…]"}
    assert "keep a graph alive too" in steps.frames[2].caption and "deletes 2 nodes" in steps.frames[-1].caption.lower()
    assert [len(frame.graph.nodes) for frame in steps.frames[-3:]] == [5, 3, 0]

    def leak_out_of_sight():
        log(torch.ones(2, requires_grad=True).sum())

    assert held(step_through(leak_out_of_sight).frames[0]) == {"LOGGED[…]"}
    LOGGED.clear()


def test_every_way_to_touch_a_grad():
    def touch(w, layer):
        (w * 2).backward()
        layer.zero_grad()
        torch.optim.SGD([w], lr=0).step()
        torch.autograd.grad(w * 5, w)
        (w * 3).backward()
        torch.optim.SGD([w], lr=0).step()
        w.grad.data.zero_()

    w = torch.tensor(1.0, requires_grad=True)
    w.grad = torch.tensor(10.0)
    frames = step_through(touch, w, nn.ReLU()).frames
    assert frames[1].caption == "This line does not clear `w.grad`." and "writes to no `.grad`" in frames[3].caption
    assert [share[1] for share in stack(frames[4])] == [10, 2, 3] and "an earlier step has used 1" in frames[5].caption
    assert stack(frames[6]) == [] and frames[6].grads[0].total.values == (0,)


def test_unscaling_changes_a_grad_and_leaves_its_shares():
    def scaled(w):
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        scaler.scale(w * 3).backward()
        scaler.unscale_(torch.optim.SGD([w]))

    last = step_through(scaled, torch.tensor(1.0, requires_grad=True)).frames[-1]
    assert (last.caption, stack(last), last.grads[0].total.values) == ("This line changes `w.grad`.", [("A", 24)], (3,))


def test_a_window_inside_one_line_still_has_a_share_and_a_column_for_each_micro_batch():
    def window(model):
        accumlab.accumulate(model, lambda model, x: model(x).mean(), torch.tensor([[[1.0]], [[3.0]]]).unbind(), len)

    steps = step_through(window, nn.Linear(1, 1, bias=False))
    assert stack(steps.frames[0], "model.weight") == [("A", 0.5), ("B", 1.5)]
    assert len({box["column"] for box in steps.scene["boxes"]}) == 2


def test_a_long_loop_is_cut_with_a_note_runs_on_and_still_ends_on_its_error():
    def long(w):
        for _ in range(3000):
            (w * 1).backward()
        raise KeyError("late")

    w, tracer = torch.tensor(0.0, requires_grad=True), sys.gettrace()
    steps = step_through(long, w)
    assert len(steps.frames) == 201 and steps.note.startswith("Cut at 200 frames.") and w.grad == 3000
    assert steps.frames[-1].source == 'raise KeyError("late")' and steps.frames[-1].error == "KeyError: 'late'"
    assert sys.gettrace() is tracer and "grad" not in vars(nn.Parameter)
    assert "Cut at 200" in steps._repr_mimebundle_()[0]["text/plain"]


def test_a_graph_too_deep_to_look_at_ends_the_recording_and_not_the_code():
    def deep(w):
        functools.reduce(lambda x, _: x + 0, range(21_000), w).backward()

    w = torch.tensor(0.0, requires_grad=True)
    steps = step_through(deep, w)
    assert "20,000 operations deep" in steps.note and w.grad == 1 and steps._repr_mimebundle_()[0]["image/png"]


def test_a_large_model_is_folded_by_module_into_boxes_that_do_not_overlap():
    def step(model):
        for tokens in torch.randint(100, (2, 1, 4)):
            loss = model(tokens).mean()
            loss.backward()

    scene = step_through(step, models.Transformer(depth=12)).scene
    assert len({(box["column"], box["row"]) for box in scene["boxes"]}) == len(scene["boxes"]) <= 15
    blocks = next(box for box in scene["boxes"] if box["title"] == "model.blocks × 12")
    assert [part["title"] for part in blocks["parts"]] == [f"model.blocks.{number}" for number in range(12)]
    assert [stack["name"] for stack in scene["frames"][-1]["stacks"]] == [
        f"model.{name}.*.grad" for name in ("tokens", "positions", "blocks", "head")
    ]
    states = [(look_at(blocks, frame) or {}).get("state") for frame in range(5)]
    assert states == [None, "alive", "freed", "freed", "gone"]
    assert look_at(blocks, 1)["details"][-1].startswith("largest: model.blocks.0")
    assert look_at(blocks, 1)["bytes"] == sum(look_at(part, 1)["bytes"] for part in blocks["parts"]) > 0


@pytest.mark.parametrize("length", [4, 6])
def test_a_still_keeps_the_leaf_in_view_and_its_boxes_clear_of_the_stacks(length, monkeypatch):
    drawn = []
    monkeypatch.setattr(still, "_draw_box", lambda axes, box, look, x, *_: drawn.append((box["title"], x)))
    still.still(step_through(running_total, [1.0] * length).scene)
    assert [x for title, x in drawn if title == "w"] == [still.MARGIN] * 2
    assert max(x for _, x in drawn) + still.WIDTH < still.GRAPH - 20


def test_bad_input():
    def generator():
        yield

    namespace = {}
    exec("def sourceless(): pass", namespace)
    for function, message in ((lambda: 0, "not a lambda"), (3, "made with def"), (generator, "runs none of it")):
        with pytest.raises(TypeError, match=message):
            step_through(function)
    with pytest.raises(ValueError, match="define it in a file"):
        step_through(namespace["sourceless"])
    with pytest.raises(TypeError, match="missing 1 required"):
        step_through(running_total)
    with pytest.raises(ValueError, match="frames=0"):
        step_through(shared_forward, frames=0)


@pytest.fixture
def cell(monkeypatch):
    """Runs a cell under the magic. Returns its value and its steps."""
    shell, shown = InteractiveShell(user_ns={"torch": torch}), []
    monkeypatch.setattr(magic, "display", shown.append)
    accumlab.load_ipython_extension(shell)
    yield lambda line, text: (shell.run_cell_magic("step_through", line, text), shown.pop()), shell.user_ns, shown
    shell.restore_sys_module_state()


def test_the_magic_runs_in_the_notebooks_namespace_and_enters_the_cells_functions(cell):
    run, namespace, _ = cell
    value, steps = run("", "\ndef twice(x):\n    return 2 * x\nclass A:\n    b = 1\ny = twice(4)\ny + 1")
    assert (value, namespace["y"]) == (9, 8) and [frame.line for frame in steps.frames] == [3, 5, 4, 7, 8]


def test_running_a_cell_again_shows_nothing_of_the_first_run(cell):
    run, _, _ = cell
    text = "w = torch.tensor(1.0, requires_grad=True)\nloss = w.exp()\nloss.backward()"
    first, second = (run("", text)[1].scene for _ in range(2))
    assert first == second and len(first["frames"][-1]["stacks"][0]["rows"]) == 1


def test_the_magic_shows_the_player_and_raises_unless_the_error_is_expected(cell):
    run, _, shown = cell
    text = "y = torch.ones((), requires_grad=True).exp()\ny.backward()\ny.backward()"
    assert run('--raises "second time"', text)[1].frames[-1].line == 4
    for line in ("", "--raises another"):
        with pytest.raises(RuntimeError, match="second time"):
            run(line, text)
        assert shown.pop().frames[-1].fault is not None
    for line, text in (
        ("--frames none", "1"),
        ("--frames 0", "1"),
        ("--what", "1"),
        ("", "await x"),
        ("", "# only this"),
    ):
        with pytest.raises(UsageError, match="%%step_through"):
            run(line, text)


def test_a_recording_that_is_cut_inside_inference_mode_leaves_torch_working():
    def evaluate():
        with torch.inference_mode():
            for _ in range(150):
                torch.ones(1)

    assert "Cut" in step_through(evaluate).note
    assert not torch._C._dispatch_tls_local_include_set().has(torch._C.DispatchKey.Python)
    assert torch.ones(1).item() == 1


@pytest.mark.parametrize(("factor", "shown"), [(3e-5, "3e-05"), (-0.0, "0"), (float("nan"), "nan")])
def test_a_gradient_is_shown_as_it_is(factor, shown):
    def loop():
        w = torch.tensor(1.0, requires_grad=True)
        (w * factor).backward()

    assert f"adds {shown} to `w.grad`" in step_through(loop).frames[-1].caption


def test_a_gradient_that_is_nan_is_not_called_unknown():
    def loop():
        w = torch.ones(9, requires_grad=True)
        (w * torch.nan).sum().backward()

    scene = str(step_through(loop).scene)
    assert "norm nan" in scene and "norm unknown" not in scene


def test_zero_grad_clears_a_gradient_that_is_all_zeros():
    def loop():
        model = nn.Linear(1, 1, bias=False)
        model(torch.zeros(1)).backward()
        model.zero_grad(set_to_none=False)

    assert step_through(loop).frames[-1].caption == "This line clears `model.weight.grad`."


def test_micro_batches_that_share_autocasts_weights_are_separate_forward_passes():
    def loop():
        model = nn.Linear(1, 1, bias=False)
        with torch.autocast("cpu"):
            for x in (1.0, 2.0):
                model(torch.tensor([[x]])).backward()

    assert stack(step_through(loop).frames[-1], "model.weight") == [("A", 1), ("B", 2)]


def test_a_return_inside_a_with_block_is_the_last_frame():
    def loss():
        w = torch.tensor(1.0, requires_grad=True)
        with torch.enable_grad():
            return w.exp()

    last = step_through(loss).frames[-1]
    assert last.source == "return w.exp()" and "adds 1 node" in last.caption


def test_a_generators_loop_counts_on_after_each_yield(cell):
    run, _, _ = cell
    steps = run("", "def batches():\n    for i in range(3):\n        yield i\nlist(batches())\nlist(batches())")[1]
    assert [frame.iteration for frame in after(steps, "yield")] == [(1,), (2,), (3,)] * 2
