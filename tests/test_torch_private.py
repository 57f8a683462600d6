"""One test for each private torch name, so that a torch release says what it broke."""

import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel.distributed import _DDPSink

from accumlab import _torch_private as private


def leaf():
    return torch.ones(2, 3, requires_grad=True)


def test_no_other_module_uses_a_private_torch_name():
    pattern = re.compile(
        r"torch(\.\w+)*\._[a-zA-Z]|import _[A-Z]|\._(saved_|raw_saved|version\b|sequence_nr|input_meta)"
    )
    files = [path for path in Path(private.__file__).parent.rglob("*.py") if path.name != "_torch_private.py"]
    lines = [line for path in files for line in path.read_text(encoding="utf-8").splitlines()]
    assert [line for line in lines if pattern.search(line) and "accumlab._version" not in line] == []


def test_module_tables():
    model = nn.Sequential(nn.BatchNorm1d(1, affine=False), nn.Linear(1, 1, bias=False))
    names = [name for module in model.modules() for table in private.MODULE_TABLES for name in vars(module)[table]]
    assert {"0", "1", "running_mean", "weight"} <= set(names)


def test_the_names_of_operations():
    assert _DDPSink.apply(lambda: mock.Mock(static_graph=False), leaf())[0].grad_fn.name().startswith(private.DDP_SINK)
    assert torch.ops.aten._grouped_mm.default.__name__ == private.GROUPED_PRODUCT
    assert private.IN_PLACE_ON_A_LIST.match(torch.ops.aten._foreach_add_.List.__name__)
    assert not private.IN_PLACE_ON_A_LIST.match(torch.ops.aten._foreach_add.List.__name__)


def test_the_names_of_wrapped_modules():
    layer = nn.Linear(1, 1)
    assert dict(torch.compile(layer, backend="eager").named_children()) == {private.COMPILED_CHILD: layer}
    assert dict(checkpoint_wrapper(layer).named_children()) == {private.CHECKPOINTED_CHILD: layer}


@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_method(in_place):
    layer = nn.Linear(1, 1)
    compiled = layer.compile(backend="eager") or layer if in_place else torch.compile(layer, backend="eager")
    setattr(compiled, private.compiled_method(compiled), lambda _: "replaced")
    assert compiled(None) == "replaced"


def test_mode_lifted():
    seen = []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)

    with Mode() as outer, Mode() as inner, private.mode_lifted(outer):
        torch.ones(1)
        with private.mode_lifted(inner), private.mode_lifted(outer):
            torch.zeros(1)
    assert seen == [torch.ones]


def test_dispatch_mode():
    seen = []

    class Mode(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Mode():
        torch.ones(1)
        with private.unobserved():
            torch.zeros(1)
        assert private.dispatch_depth() == 1
    assert seen == [torch.ops.aten.ones.default] and private.dispatch_depth() == 0


def test_batchnorm():
    assert all(issubclass(kind, private.BatchNorm) for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm))
    assert not issubclass(nn.InstanceNorm1d, private.BatchNorm)


def test_map_leaves():
    assert private.map_leaves(str, {"a": [1, (2,)]}) == {"a": ["1", ("2",)]}


def test_in_func_transform():
    seen = []
    torch.func.grad(lambda x: seen.append(private.in_func_transform()) or x)(torch.ones(()))
    assert seen == [True] and not private.in_func_transform()


def test_in_backward():
    x, seen = leaf(), []
    x.register_hook(lambda _: seen.append(private.in_backward()))
    x.sum().backward()
    assert seen == [True] and not private.in_backward()


def test_running_node():
    y, seen = leaf().exp(), []
    y.register_hook(lambda _: seen.append(private.running_node()))
    y.sum().backward()
    assert seen == [y.grad_fn] and private.running_node() is None


def test_sequence_numbers():
    expected = private.next_sequence_number()
    assert [private.sequence_number(leaf().exp().grad_fn) for _ in range(2)] == [expected, expected + 1]


def test_dense_parts():
    assert [len(private.dense_parts(t)) for t in (torch.eye(2), torch.eye(2).to_sparse())] == [1, 2]


def test_saved_slots():
    y = leaf().exp()

    def states():
        return [(slot.name, slot.state) for slot in private.saved_slots(y.grad_fn)]

    assert states() == [("result", "alive")]
    y.sum().backward()
    assert states() == [("result", "freed")]
    y = leaf().exp()
    y.detach().add_(1)
    assert states() == [("result", "changed")]


def test_saved_value():
    assert private.saved_value((leaf() / 4).grad_fn, "other") == 4
    assert private.saved_value(F.mse_loss(leaf(), leaf(), reduction="sum").grad_fn, "reduction") == 2
    assert private.saved_value(leaf().sum().grad_fn, "other") is None


def test_output_shape():
    assert private.output_shape(leaf().t().grad_fn) == (3, 2)


def test_view_base():
    x = torch.ones(2, 3)
    assert private.view_base(x) is x and private.view_base(x.t()[0]) is x


def test_version():
    x = torch.ones(1)
    assert private.version(x) + 1 == private.version(x.add_(1))


def test_is_compiled():
    plain, in_place = nn.ReLU(), nn.ReLU()
    in_place.compile(backend="eager")
    assert list(map(private.is_compiled, (plain, in_place, torch.compile(plain, backend="eager")))) == [
        False,
        True,
        True,
    ]


def test_eager_only():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with private.eager_only():
        assert compiled(torch.zeros(())) == 0
    assert compiled(torch.zeros(())) == 1


def test_is_replicated():
    from torch.distributed._composable import replicate

    assert private.is_replicated(replicate(nn.Linear(1, 1))) and not private.is_replicated(nn.Linear(1, 1))


def test_engine():
    x = leaf()
    with mock.patch.object(*private.ENGINE, wraps=getattr(*private.ENGINE)) as engine:
        x.sum().backward(retain_graph=True, inputs=[x])
        torch.autograd.grad(x.sum(), x)
    assert [(call.args[2], call.args[4][0] is x, call.kwargs["accumulate_grad"]) for call in engine.call_args_list] == [
        (True, True, True),
        (False, True, False),
    ]


def test_clip_by_norm():
    x = leaf()
    x.sum().backward()
    with mock.patch.object(*private.CLIP_BY_NORM) as clip:
        norm = nn.utils.clip_grad_norm_([x], 0.5)
    assert clip.call_args.args[1:3] == (0.5, norm)


def test_not_compiled_and_breaks_graph():
    seen = []

    def inner(x):
        seen.append(torch.compiler.is_compiling())
        return x + 1

    def outer(x):
        return inner(x)

    for function in (private.breaks_graph(inner), private.not_compiled(outer)):
        torch.compile(private.not_compiled(lambda x, function=function: function(x)), backend="eager")(leaf())
    assert seen == [False, False]
    with pytest.raises(Exception, match="skipped|disable"):
        broken = private.breaks_graph(inner)
        torch.compile(lambda x: broken(x), backend="eager", fullgraph=True)(leaf())


def test_step_depth():
    optimizer, depths = torch.optim.SGD([leaf()]), [private.step_depth()]
    optimizer.step(lambda: depths.append(private.step_depth()))
    assert depths == [0, 1]


def test_norms():
    assert [norm.item() for norm in private.norms([torch.tensor([3.0, 4.0]), torch.zeros(2)])] == [5, 0]
    assert private.norms([leaf()])[0].grad_fn is None


def test_is_plain():
    freed = torch.ones(2)
    freed.untyped_storage().resize_(0)
    tensors = [torch.ones(2), torch.ones(0), torch.eye(2).to_sparse(), freed, torch.ones(2, device="meta")]
    assert list(map(private.is_plain, tensors)) == [True, True, True, False, False]


def test_default_store():
    store = dist.HashStore()
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"):
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert private.default_store().add("calls", 2) == 2
    finally:
        dist.destroy_process_group()


def test_forward_traceback():
    assert private.forward_traceback(leaf().sum().grad_fn) == []
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        node = leaf().sum().grad_fn
    assert "node = leaf().sum().grad_fn" in "".join(private.forward_traceback(node))


def test_as_a_worker():
    with private.as_a_worker("the data set"):
        info = torch.utils.data.get_worker_info()
    assert (info.id, info.num_workers, info.dataset) == (0, 1, "the data set")
    assert torch.utils.data.get_worker_info() is None


def test_grad_fn():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise AssertionError

    result = leaf().exp()
    assert private.grad_fn(result) is result.grad_fn and private.grad_fn(result.as_subclass(Loud)) is not None


def test_written_by():
    aten = torch.ops.aten
    assert private.written_by(aten.add_.Tensor, ("a", "b"), {}) == ["a"]
    assert private.written_by(aten.add.out, ("a", "b"), {"out": "c"}) == ["c"]
    assert private.written_by(aten.view.default, ("a", [1]), {}) == []


def test_run_backward():
    x = leaf()
    private.run_backward(x.sum(), torch.tensor(0.25))
    with mock.patch.object(*private.ENGINE, wraps=getattr(*private.ENGINE)) as watcher:
        private.run_backward(x.sum(), torch.tensor(0.25))
    assert (x.grad == 0.5).all() and watcher.call_count == 1


def test_is_any_autocast_enabled():
    with torch.autocast("cpu"):
        assert private.is_any_autocast_enabled()
    assert not private.is_any_autocast_enabled()


def test_mean_nll_size():
    losses = [F.nll_loss(leaf(), torch.tensor([1, -100]), reduction=kind) for kind in ("mean", "sum")]
    assert [private.mean_nll_size(loss.grad_fn) for loss in losses] == [1, None]


def test_own_tensors():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    parameters, buffers = private.own_tensors(list(model.modules()))
    assert list(map(id, parameters)) == list(map(id, model.parameters()))
    assert [name for _, name, _ in buffers] == [name for name, _ in model[1].named_buffers()]


def test_is_power_iteration():
    for wrap in (nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm):
        _, buffers = private.own_tensors(list(nn.Sequential(wrap(nn.Linear(2, 2)), nn.BatchNorm1d(2)).modules()))
        assert [private.is_power_iteration(module, name) for module, name, _ in buffers] == [True] * 2 + [False] * 3


def test_ddp_empty_forward():
    """The other helpers for DDP and FSDP2 need two ranks at odds: tests/exact/test_ranks_schemes.py runs each."""
    from accumlab.experiments import Workers

    def mean_over_ranks(rank, device):
        ddp = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
        private.ddp_empty_forward(ddp, ddp.module.weight.sum() * dist.get_rank()).backward()
        return ddp.module.weight.grad.item()

    with Workers(2, "cpu") as workers:
        assert workers.run(mean_over_ranks) == [0.5, 0.5]


def test_gradient_hooks():
    tensor = leaf()
    assert not private.gradient_hooks(tensor)
    key = tensor.register_hook(lambda gradient: gradient).id
    private.gradient_hooks(tensor)[key] = lambda gradient: 2 * gradient
    tensor.sum().backward()
    assert (tensor.grad == 2).all()


def test_composite_operations():
    linear, x = torch.ops.aten.linear.default, torch.ones(2, 2)
    assert private.is_composite(linear) and not private.is_composite(torch.ops.aten.addmm.default)
    assert torch.equal(private.run_as_its_parts(linear, x, x), 2 * x)
