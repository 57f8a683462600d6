import gc
import os
import re
import subprocess
import sys
import weakref
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from accumlab import snapshot
from accumlab.graph.draw import boxes_of, dot_source, lines_of
from accumlab.graph.fold import MOST_BOXES, split
from accumlab.graph.render import render_dot


def leaf(size=4):
    return torch.randn(size, requires_grad=True)


def size_in_points(svg):
    root = ElementTree.fromstring(svg)
    return [float(root.get(side).removesuffix("pt")) for side in ("width", "height")]


def text_of(svg):
    return " ".join(ElementTree.fromstring(svg).itertext())


def test_counts_a_storage_once_and_keeps_parameters_apart(device):
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2)).to(device)
    loss = model(torch.randn(7, 3, device=device)).sum()
    for graph in (snapshot(loss), snapshot(loss, model=model)):
        assert graph.saved_bytes == 4 * (7 * 3 + 7 * 5)  # ReLU and the second Linear save the same tensor
    assert {saved.parameter for node in graph.nodes for saved in node.saved} == {None, "2.weight"}
    assert {node.name for node in graph.nodes} == {None, "0.weight", "0.bias", "2.weight", "2.bias"}


OPS = [torch.exp, torch.sin, lambda x: x + 1, lambda x: x * x, lambda x: x[torch.tensor([1, 0, 2, 3])], torch.neg]


@given(
    st.lists(st.sampled_from(OPS), min_size=1, max_size=6),
    st.sampled_from(["nothing", "backward", "retain", "change"]),
    st.integers(0, 5),
)
def test_freed_and_changed_predict_what_backward_does(ops, action, place):
    values = [leaf() + 0]
    for op in ops:
        values.append(op(values[-1]))
    loss, target = values[-1].sum(), values[place % len(values)]
    if action == "change":
        target.detach().add_(1)
    elif action != "nothing":
        target.sum().backward(retain_graph=action == "retain")
    graph = snapshot(loss)
    try:
        loss.backward()
        complaint = ""
    except RuntimeError as error:
        complaint = str(error)
    assert graph.freed == ("second time" in complaint)
    assert graph.changed == ("inplace" in complaint)


def test_keeps_nothing_alive():
    gc.disable()
    try:
        hidden = leaf().exp()
        storage, loss = weakref.ref(hidden.untyped_storage()), hidden.sum()
        graph = snapshot(loss)
        del hidden, loss
        assert storage() is None and graph.saved_bytes == 16
    finally:
        gc.enable()


def test_does_not_rerun_a_checkpoint_and_admits_what_it_cannot_see():
    calls = []
    hidden = checkpoint(lambda x: (calls.append(1), x.sin())[1], leaf(), use_reentrant=False)
    assert snapshot(hidden).nodes[-1].state == "unknown" and calls == [1]
    sliced = leaf() + 0
    sliced[:2].mul_(leaf(2))
    assert snapshot(sliced).nodes[-1].state == "unknown"


def test_custom_functions():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, None)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient

    loss = Square.apply(leaf()).sum()
    assert snapshot(loss).saved_bytes == 16
    loss.backward()
    assert snapshot(loss).freed


def test_each_state_looks_different_and_is_named():
    hidden = leaf().exp()
    loss = hidden.sum()
    retained = snapshot(loss).svg()
    hidden.detach().add_(1)
    changed = snapshot(loss).svg()
    loss = leaf().exp().sum()
    loss.backward()
    freed = snapshot(loss).svg()
    for svg, word, mark in (
        (retained, "saved:", "orange"),
        (changed, "CHANGED IN PLACE", "#7b2d8b"),
        (freed, "FREED", "dasharray"),
    ):
        assert word in text_of(svg) and [mark in other for other in (retained, changed, freed)].count(True) == 1


def chain():
    x = leaf()
    for _ in range(20_000):
        x = x.sin()
    return [x]


def lstm():
    cell, state = nn.LSTMCell(3, 4), None
    for _ in range(50):
        state = cell(torch.randn(2, 3), state)
    return list(state)


def irregular():
    x = leaf()
    for choice in torch.randint(len(OPS), (1500,)).tolist():
        x = OPS[choice](x.tanh()) + (leaf() if choice == 0 else 0)
    return [x]


def many_outputs():
    return [leaf().exp() for _ in range(200)]


@pytest.mark.parametrize("make", [chain, lstm, irregular, many_outputs])
def test_large_graphs_stay_readable(make):
    graph = snapshot(*make())
    svg = graph.svg()
    width, height = size_in_points(svg)
    assert width <= 621 and height < 1100 and len(boxes_of(graph)) <= MOST_BOXES
    assert float(re.search(r"scale\(([\d.]+)", svg)[1]) > 0.6
    assert len(str(graph).splitlines()) <= MOST_BOXES + 1


def test_a_single_changed_tensor_survives_folding():
    values = [leaf()]
    for _ in range(500):
        values.append(values[-1].tanh())
    values[250].detach().add_(1)
    assert [len(box.members) for box in boxes_of(snapshot(values[-1])) if "changed" in dict(lines_of(box))] == [1]


@pytest.mark.parametrize("make", [chain, lstm, irregular, many_outputs])
def test_every_box_opens_down_to_single_operations_in_their_order(make):
    def opened(box):
        if len(box.members) == 1:
            return list(box.members)
        parts = split(box)
        assert 1 < len(parts) <= MOST_BOXES
        return [node for part in parts for node in opened(part)]

    for box in boxes_of(snapshot(*make())):
        assert [node.id for node in opened(box)] == [node.id for node in box.members]


def test_an_opened_box_is_a_frame_around_its_parts():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(12)))
    graph = snapshot(model(torch.ones(2, 4)), model=model)
    assert "2 operations × 12" in text_of(graph.svg()) and "TanhBackward0" not in text_of(graph.svg())
    text = text_of(render_dot(dot_source(graph, ["box_0", "box_0_11"])))
    assert all(part in text for part in ("layers 0 to 11: 416 bytes", "layer 11.0: 32 bytes", "TanhBackward0"))


def test_names_stay_text():
    name = '<b>&"x"\\N</td>'
    model = nn.ModuleDict({name: nn.Linear(2, 2)})
    svg = snapshot(model[name](torch.randn(1, 2)), model=model).svg()
    assert f"{name}.weight" in text_of(svg)


def test_a_node_has_one_id_whatever_its_state_and_whichever_tensor_reaches_it():
    shared = leaf().exp()
    first, second = shared.sum(), shared.mean()
    before = snapshot(first)
    first.backward()
    after = snapshot(second)
    assert [old.id == new.id for old, new in zip(before.nodes, after.nodes, strict=True)] == [True, True, False]
    assert (before.nodes[1].state, after.nodes[1].state) == ("alive", "freed")


DEEP = """
import torch, accumlab
state = total = torch.ones((), requires_grad=True)
for _ in range(100_000):
    state = state.sin()
    total = total + state
for tensor in (state, total):
    try:
        accumlab.snapshot(tensor)
    except ValueError as refusal:
        print(refusal)
del tensor, total, state
"""


def test_a_graph_too_deep_to_release_after_a_look_is_refused():
    done = subprocess.run([sys.executable, "-c", DEEP], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("more than 20,000 operations deep") == 2


EMPTY_FIRST_LINES = r"""
import torch, torchviz
from accumlab.graph.render import render_dot
print(render_dot(torchviz.make_dot(torch.ones(7, requires_grad=True).exp()).source).count("(7)"))
print(render_dot(r'digraph { label="\nx"; a [label="\lx"]; a -> b [label = "\rx"] }').count(">x<"))
"""


def test_a_label_that_starts_with_a_line_break_does_not_crash_graphviz():
    pytest.importorskip("torchviz")
    dirty = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}  # so that luck can't pass it
    done = subprocess.run([sys.executable, "-c", EMPTY_FIRST_LINES], capture_output=True, env=os.environ | dirty)
    assert (done.returncode, done.stdout.split()) == (0, [b"2", b"3"])


def test_a_graph_that_is_only_wide_is_not():
    x = leaf()
    assert len(snapshot(torch.stack([x.sin() for _ in range(21_000)])).nodes) == 21_002


def test_a_lazy_layer_that_has_not_run():
    model = nn.ModuleDict({"body": nn.Linear(3, 3), "head": nn.LazyLinear(2)})
    graph = snapshot(model["body"](torch.ones(2, 3)).sum(), model=model)
    assert {node.name for node in graph.nodes} == {None, "body.weight", "body.bias"}


def test_a_leaf_alone_is_a_graph():
    assert "leaf [4]" in text_of(snapshot(leaf()).svg())


@pytest.mark.parametrize(
    ("arguments", "message"), [((), "at least one"), ((1.5,), r"before \.item"), ((torch.ones(1),), "no graph")]
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        snapshot(*arguments)


def test_frozen_weights_are_no_activations_even_without_the_model():
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64).requires_grad_(False))
    loss = model(torch.ones(2, 4)).sum()
    assert snapshot(loss).saved_bytes == snapshot(loss, model=model).saved_bytes == 32
