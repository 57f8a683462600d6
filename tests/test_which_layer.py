"""Which layer? `snapshot` and `track_memory`, given the model."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accumlab import snapshot, track_memory
from accumlab.experiments.models import Transformer
from accumlab.graph.draw import boxes_of, lines_of


def funnel():
    body = nn.Sequential(nn.Linear(8, 1000), nn.Tanh(), nn.Linear(1000, 100), nn.Tanh())
    model = nn.Sequential()
    model.body, model.head = body, nn.Linear(100, 2)
    return model, torch.ones(64, 8)


def saved_in_each_block(model, tokens):
    """The oracle: what autograd packs while each block runs."""
    sizes, seen = {}, {parameter.untyped_storage() for parameter in model.parameters()}
    running = [None]

    def pack(tensor):
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes[running[0]] = sizes.get(running[0], 0) + storage.nbytes()
        return tensor.detach()

    for name, block in model.blocks.named_children():
        block.register_forward_pre_hook(lambda *_, name=name: running.__setitem__(0, f"blocks.{name}"))
        block.register_forward_hook(lambda *_: running.__setitem__(0, None))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(tokens)
    return {name: size for name, size in sizes.items() if name}


def test_a_snapshot_gives_each_block_the_bytes_that_autograd_saved_in_it():
    model, tokens = Transformer(depth=3), torch.randint(100, (2, 16))
    graph = snapshot(model(tokens), model=model)
    found = {name: size for name, size in graph.by_module(2).items() if name.startswith("blocks")}
    assert found == saved_in_each_block(model, tokens) and len(found) == 3
    sizes = list(graph.by_module().values())
    assert sizes == sorted(sizes, reverse=True) and sum(sizes) == graph.saved_bytes


def test_an_operation_without_parameters_goes_with_the_layer_before_it_even_a_frozen_one():
    model, x = funnel()
    model.body[2].requires_grad_(False)
    graph = snapshot(model(x), model=model)
    assert [node.module for node in graph.nodes if node.op == "TanhBackward0"] == ["body.0", "body.2"]
    assert "largest: body.0: 258 kB, body.2: 25.6 kB" in str(graph)


def test_a_snapshot_says_when_its_modules_are_inferred():
    model, x = funnel()
    inferred, plain = snapshot(model(x), model=model), snapshot(model(x))
    assert "the layer before it" in str(inferred) and "the layer before it" in inferred.svg()
    assert "the layer before it" not in str(plain) + plain.svg()


def test_tied_weights_go_to_each_of_their_modules():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    modules = {node.op: node.module for node in snapshot(model(torch.tensor([[1, 2]])), model=model).nodes}
    assert (modules["EmbeddingBackward0"], modules["MmBackward0"]) == ("0", "1")


def test_a_deep_model_is_folded_by_block_and_a_changed_block_stays_apart():
    model = Transformer(depth=24)
    logits = model(torch.randint(100, (1, 4)))
    first = {box.name: box.repeats for box in boxes_of(snapshot(logits, model=model))}
    assert list(first)[:3] == ["tokens", "positions", "blocks"] and first["blocks"] == 24
    model.blocks[13].merge.weight.detach().add_(1)
    changed = [box for box in boxes_of(snapshot(logits, model=model)) if "changed" in dict(lines_of(box))]
    assert [box.name for box in changed] == ["blocks.13.merge"]


def test_long_names_keep_their_ends():
    model = nn.ModuleDict({"a_very_long_name_" * 3: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))})
    svg = snapshot(next(model.children())(torch.ones(1, 2)), model=model).svg()
    assert all(f"…{layer}.{part} " in svg for layer in "01" for part in ("weight", "bias"))


def test_on_a_resnet_the_largest_are_named_so_that_they_can_be_found():
    transformers = pytest.importorskip("transformers", reason="needs the peers extra")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[64, 64], depths=[3, 3])
    model = transformers.ResNetForImageClassification(config)
    with track_memory(model=model) as trace:
        graph = snapshot(model(torch.ones(2, 3, 32, 32)).logits, model=model)
    for sizes, texts in ((graph.by_module(), [str(graph), graph.svg()]), (trace.by_module(), [repr(trace)])):
        largest = list(sizes)[:3]
        assert all(name.startswith("resnet.encoder.stages.0.") for name in largest)  # the widest maps
        assert all(f"{name}: " in text for name in largest for text in texts)


def test_on_gpt_2_each_block_gets_the_same_and_the_tied_head_gets_the_logits():
    transformers = pytest.importorskip("transformers", reason="needs the peers extra")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=24, n_layer=3))
    tokens = torch.arange(8)[None]
    with track_memory(model=model) as trace:
        graph = snapshot(model(tokens, labels=tokens).loss, model=model)
    assert trace.by_module()["lm_head"] == 8 * model.config.vocab_size * 4
    assert next(iter(graph.by_module())) == "lm_head"
    for sizes in (graph.by_module(3), trace.by_module(3)):
        assert len({sizes[f"transformer.h.{block}"] for block in range(3)}) == 1


def test_memory_at_the_peak_goes_to_the_module_that_made_it():
    model, x = funnel()
    with track_memory(model=model) as trace:
        outside = torch.ones(10)
        model.body[:2](x)  # a slice is a module that the model doesn't have
    assert trace.by_module() == {"body.0": 256_000, "body.1": 256_000, "": outside.nbytes}
    assert trace.by_module(1) == {"body": 512_000, "": 40} and "body.0: 256 kB" in repr(trace)
    assert trace.timeline_of("body") == [0, 0, 256_000, 512_000, 256_000, 0] and not any(trace.timeline_of("bod"))
    assert max(trace.timeline_of("")) == trace.by_module()[""]
    assert "body.1 256 kB, outside the layers 40 bytes" in trace.plot_modules().alt


def test_a_gradient_goes_to_the_module_that_it_is_for_also_through_a_checkpoint():
    model, x = funnel()
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        model.zero_grad()
        with track_memory(model=model) as trace:
            run(x[:1]).sum().backward()
        assert sum(trace.by_module().values()) == trace.peak_bytes
        assert trace.by_module()["body.2"] == pytest.approx(model.body[2].weight.nbytes, rel=0.02)


def test_following_modules_changes_no_count_and_ends_with_the_block():
    model, x = funnel()
    with track_memory() as plain:
        model(x)
    with track_memory(model=model) as trace:
        with pytest.raises(RuntimeError):
            model(x[:, :3])
        model(x)
        kept = torch.ones(1_000_000)
    assert trace.timeline["activations"][:-1] == plain.timeline["activations"]
    assert trace.by_module() == {"": kept.nbytes}
    assert not torch.nn.modules.module._global_forward_hooks


def test_bad_input():
    model, x = funnel()
    with pytest.raises(TypeError, match="nn.ModuleDict"):
        snapshot(model(x), model=[model])
    with pytest.raises(TypeError, match="nn.ModuleDict"), track_memory(model=[model]):
        pass
    with pytest.raises(ValueError, match="depth=0"):
        snapshot(model(x), model=model).by_module(0)
    with track_memory() as trace, pytest.raises(ValueError, match="model=model"):
        trace.by_module()
