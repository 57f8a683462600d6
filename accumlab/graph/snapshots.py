"""Copy an autograd graph, in a form that can be printed and drawn."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from accumlab._modules import require_model
from accumlab._nodes import is_leaf
from accumlab.graph.nodes import Operation, Snapshot, States
from accumlab.graph.reading import in_forward_order, mark_of, node_of, operation_of, read_states, shape_of

WEIGHT_VIEWS = ("TBackward0", "ToCopyBackward0")  # what Linear and autocast do to a weight before they use it


def snapshot(*tensors: Tensor, model: nn.Module | None = None) -> Snapshot:
    """Copy the graph behind `tensors`. The copy holds no tensor or node, so looking keeps no memory alive.

    With `model`, parameters get their names, and nodes their modules.

    >>> loss = torch.ones(3, requires_grad=True).exp().sum()
    >>> accumlab.snapshot(loss).saved_bytes
    12
    >>> loss.backward()
    >>> accumlab.snapshot(loss).freed
    True
    """
    _require_graphs(tensors)
    require_model(model)
    roots = [node_of(tensor) for tensor in tensors]
    nodes = in_forward_order(roots)

    leaves = {node: node.variable for node in nodes if is_leaf(node)}
    parameters: list[tuple[str, Tensor]] = [("parameter", p) for p in leaves.values() if isinstance(p, nn.Parameter)]
    parameters += model.named_parameters() if model is not None else []
    names = {id(parameter): name for name, parameter in parameters}

    operations = [operation_of(node, names.get(id(leaves.get(node)))) for node in nodes]
    states = read_states(nodes, parameters)
    modules = _infer_modules(operations, states, model) if model is not None else {}
    structure = {operation.id: replace(operation, module=modules.get(operation.id)) for operation in operations}
    outputs = [(mark_of(root).id, shape_of(tensor)) for root, tensor in zip(roots, tensors, strict=True)]
    caveat = "an operation without parameters counts with the layer before it" if any(modules.values()) else ""
    return replace(Snapshot.of(structure, states, outputs), caveat=caveat)


def _require_graphs(tensors: tuple[Tensor, ...]) -> None:
    if not tensors:
        raise ValueError("snapshot needs at least one tensor, such as the loss")
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"snapshot takes tensors, not {type(tensor).__name__}; pass the loss, before .item()")
        if not tensor.requires_grad:
            raise ValueError(
                "this tensor has no graph: it was detached, made under no_grad, or depends on nothing that "
                "requires grad; pass the tensor that you would call backward on"
            )


def _infer_modules(operations: Sequence[Operation], states: States, model: nn.Module) -> dict[int, str]:
    """Return each operation's module, by id. A finished graph doesn't record them, so this goes by the parameters.

    An operation that uses a parameter belongs to that parameter's module. Any other takes its latest input's module.
    """
    owners = _owners(model)
    position = {operation.id: place for place, operation in enumerate(operations)}
    weights = {operation.id: operation.name for operation in operations if operation.name in owners}
    modules = {key: owners[name][0] for key, name in weights.items()}
    uses: Counter[str | None] = Counter()
    for operation in operations:
        trained = [weights[parent] for parent in operation.inputs if parent in weights]
        frozen = [saved.parameter for saved in states[operation.id] if saved.parameter in owners]
        if trained and operation.op in WEIGHT_VIEWS:
            weights[operation.id] = trained[0]
        if used := trained or frozen:
            # Tied weights, such as a language model's embedding and head, go to their modules in turn.
            sharers = owners[used[0]]
            modules[operation.id] = sharers[uses[used[0]] % len(sharers)]
            uses[used[0]] += operation.id not in weights
        elif known := [parent for parent in operation.inputs if parent in modules]:
            modules[operation.id] = modules[max(known, key=position.__getitem__)]
    return modules


def _owners(model: nn.Module) -> dict[str | None, list[str]]:
    """Return, for each parameter's name, every module that has the parameter."""
    first_name = {id(parameter): name for name, parameter in model.named_parameters()}
    owners: dict[str | None, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[first_name[id(parameter)]].append(name.rpartition(".")[0])
    return dict(owners)
