"""Read a loss's graph into plain numbers: which reductions it adds up, and with what weights."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from accumlab._nodes import input_shape, is_weight_view, op_of, parents_of
from accumlab._torch_private import Node, sequence_number
from accumlab.losses.coupling import depends_on_data, link_in, nodes_near
from accumlab.losses.reductions import Reduced, masks_below, read_reduction
from accumlab.losses.splitting import Scaling, summands_of
from accumlab.losses.terms import SAME_COUNT, Coupling, Factor, Reduction, Term

MOST_TERMS = 256  # a loss with more is not read, to bound the time and the memory of each backward call
ONE_HOT = 0.999  # weights that add up to 1 and reach this pick a single element, and were not normalised


def find_terms(
    loss: Tensor, seed: float, scales: Mapping[int, float], is_split: bool
) -> tuple[list[Term], float | None]:
    """Return the terms of a scalar, or none if there are too many, and the GradScaler's scale among its factors.

    `scales` has the nodes that `GradScaler.scale` made. Coupling matters only where a batch is split, so it is
    looked for only if it `is_split`, or among micro-batches that this loss adds up itself.
    """
    terms: dict[Node, Term] = {}
    scale = None
    for node, found, is_penalty in summands_of(loss):
        scale = next((scales[each.made_by] for each in found if each.made_by in scales), scale)
        own = [Scaling(seed, False)] * (seed != 1) + [each for each in found if each.made_by not in scales]
        factors = tuple(map(_factor, own))
        if len(terms) > MOST_TERMS or math.inf in (factor.value for factor in factors):
            return [], scale
        term = _term(node, factors, is_penalty)
        if terms.setdefault(node, term) is not term:  # it was reached along a second path
            terms[node].weight += term.weight
    _mark_series(terms)
    for node, term in terms.items():
        if is_split or term.series is not None:
            _note_coupling(node, term)
    return sorted(terms.values(), key=lambda term: term.identity), scale


def _term(node: Node, factors: tuple[Factor, ...], is_penalty: bool) -> Term:
    found = Reduced("penalty", Reduction.PENALTY) if is_penalty else read_reduction(node)
    divisors = [divisor for divisor in found.divisors if float(divisor)]
    count = None if found.size is None else float(found.size)
    if found.kind is Reduction.SUM:
        factors += tuple(_factor(Scaling(divisor, True)) for divisor in divisors)
    elif count and found.op == "Mean":
        # As in `(losses * mask / mask.mean()).mean()`. A Python number would have been saved in 64 bits.
        count *= math.prod(float(each) for each in divisors if getattr(each, "dtype", None) == torch.float32)
    term = Term(sequence_number(node), found.op, found.kind, count, math.prod(f.value for f in factors), factors)
    term.has_class_weights = found.has_class_weights
    return _as_mean_if_it_is_one(node, term) if found.kind is Reduction.SUM else term


def _as_mean_if_it_is_one(node: Node, term: Term) -> Term:
    """Return a sum as a mean, if it was divided by one of its sizes: its elements, its rows, or a mask's total."""
    shape = input_shape(node)[:1] if term.op.startswith("NllLoss") else input_shape(node)  # without its classes
    masks, term.sizes = list(masks_below(node)), (term.count or 0,)
    for mask in masks:
        total = float(mask.sum())
        if math.isclose(total, 1, rel_tol=SAME_COUNT) and mask.is_floating_point() and float(mask.max()) < ONE_HOT:
            return replace(term, kind=Reduction.MEAN, count=None, sizes=())  # weights that were normalised beforehand
        term.sizes += total, total * math.prod(shape) / max(1, mask.numel())
    if not masks or len(shape) > 1:
        term.sizes += tuple(math.prod(shape[:rank]) for rank in range(1, len(shape) + 1))
    nearest = max((place for place, factor in enumerate(term.factors) if factor.is_division), default=None)
    if nearest is None:
        return term
    divisor = 1 / term.factors[nearest].value
    if not any(math.isclose(divisor, size, rel_tol=SAME_COUNT) for size in term.sizes):
        return replace(term, divisor=divisor)
    factors = term.factors[:nearest] + term.factors[nearest + 1 :]
    return Term(term.identity, term.op, Reduction.MEAN, round(divisor, 3), term.weight * divisor, factors)


def _note_coupling(node: Node, term: Term) -> None:
    if term.kind is Reduction.OTHER and not depends_on_data(node):
        term.kind = Reduction.PENALTY
    elif link := link_in(nodes_near(node)):
        # Without the batch, nothing says whether those weights follow it, or whether those rows are samples.
        term.coupling = Coupling.UNCLEAR if link.kind in (Coupling.SHARES, Coupling.MIXED) else link.kind


def _factor(scale: Scaling) -> Factor:
    value = abs(float(scale.constant))
    return Factor((1 / value if value else math.inf) if scale.is_division else value, scale.is_division)


def _mark_series(terms: dict[Node, Term]) -> None:
    """Mark micro-batches that were added up before one backward call: similar terms with graphs of their own.

    Two are not enough, because a real and a fake batch, or two views, look just the same.
    """
    alike = defaultdict(list)
    for node, term in terms.items():
        if term.kind in (Reduction.MEAN, Reduction.SUM) and (term.count or 0) > 1:
            alike[term.op].append(node)
    for series, nodes in enumerate(group for group in alike.values() if len(group) > 1):
        if _are_separate_twins(nodes):
            for node in nodes:
                terms[node].series = series if len(nodes) > 2 else None
                terms[node].has_twin = len(nodes) == 2


def _are_separate_twins(roots: list[Node]) -> bool:
    """Return whether these graphs share no node but the weights, and have the same weights and operations."""
    if len({tuple(map(type, parents_of(root))) for root in roots}) > 1:  # the usual answer, without a walk
        return False
    owners: dict[Node, Node] = {}
    shapes = set()
    for root in roots:
        stack, weights, ops = [root], set(), set()
        while stack:
            for parent in parents_of(stack.pop()):
                if is_weight_view(parent):
                    weights.add(parent)
                elif parent not in owners:
                    owners[parent] = root
                    ops.add(op_of(parent))
                    stack.append(parent)
                elif owners[parent] is not root:
                    return False
        shapes.add((frozenset(weights), frozenset(ops)))
        if len(shapes) > 1:
            return False
    return True
