"""Describe in a sentence or two what a line did. Code is put between backticks."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from accumlab._text import format_bytes, joined, plural, shorten, shorten_left
from accumlab.graph.nodes import Saved, own_bytes, worst_state
from accumlab.player.frames import Frame, NodeOrigin, Share
from accumlab.player.source import Statement
from accumlab.trace.log import Amount

MOST_NAMED, MOST_GRADS_NAMED = 4, 2  # a longer list is counted, so that a caption stays about a line long


def caption(
    frame: Frame,
    earlier: Sequence[Frame],
    origins: Mapping[int, NodeOrigin],
    values: Mapping[str, str],
    following: Statement | None,
) -> str:
    """Say what a line did. `values` are those of the variables that it set, and `following` is what comes next."""
    if frame.error:
        return _failure(frame, earlier)
    clauses = [
        *_control_flow(frame, following),
        *(_backwards(frame) or _graph_building(frame, origins)),
        *_updates(frame),
        *_new_holders(frame, earlier),
    ]
    if values and not (frame.position.statement.kind == "loop" and clauses[0] == "leaves the loop"):
        clauses.append("sets " + joined([f"`{name}` to {value}" for name, value in values.items()]))
    deleted = _deleted(frame, earlier)
    if deleted and not clauses:
        return deleted
    actions = joined(clauses, ", and ") or "changes no graph and no `.grad`"
    sentence = f"B{actions[1:]}." if actions.startswith("backward") else f"This line {actions}."
    return f"{sentence} {deleted}".rstrip()


def show_values(values: Sequence[float]) -> str:
    shown = ", ".join(f"{value + 0:.3g}" for value in values)  # adding 0 takes the sign off -0.0
    return shown if len(values) == 1 else f"[{shown}]"


def show_amount(amount: Amount) -> str:
    if amount.values is not None:
        return show_values(amount.values)
    return f"norm {amount.norm:.3g}" if amount.is_known else "norm unknown"


def show_saved(saved: Sequence[Saved]) -> str:
    """Return the size of the saved tensors as text.

    Scalars are mostly Python constants, so they are left out. If there is nothing else, their number is given.
    """
    own = [tensor for tensor in saved if own_bytes([tensor])]
    larger = [tensor for tensor in own if tensor.shape != () or tensor.bytes > torch.float64.itemsize]
    return format_bytes(own_bytes(larger)) if larger else plural(len(own), "scalar")


def only_leaf(saved: Sequence[Saved]) -> str:
    """Return the name of the leaf among saved tensors, or "" unless there is exactly one."""
    leaves = {tensor.parameter for tensor in saved if tensor.parameter}
    return leaves.pop() if len(leaves) == 1 else ""


def _listed(words: Iterable[str]) -> str:
    """Join the distinct words as "a, b and c", and shorten a long list to "a, b and 5 more"."""
    unique = list(dict.fromkeys(words))
    return joined(unique if len(unique) <= MOST_NAMED else [*unique[:2], f"{len(unique) - 2:,} more"])


def _numbered(noun: str, names: Iterable[str]) -> str:
    """Return a phrase such as `forward passes A and B`."""
    unique = list(dict.fromkeys(names))
    return f"{plural(len(unique), noun).partition(' ')[2]} {_listed(unique)}"


def _grads(repeated: Iterable[str]) -> str:
    names = list(dict.fromkeys(repeated))
    if len(names) <= MOST_GRADS_NAMED:
        return joined([f"`{shorten_left(name, 30)}.grad`" for name in names])
    return f"the `.grad` of {plural(len(names), 'tensor')}"


def _control_flow(frame: Frame, following: Statement | None) -> list[str]:
    statement = frame.position.statement
    enters = following is not None and following.first in statement.body
    if statement.kind == "loop":
        loop = "inner loop" if len(frame.iteration) > 1 else "loop"
        return [f"begins iteration {frame.iteration[-1]} of the {loop}" if enters else "leaves the loop"]
    if statement.kind == "if":
        return [f"finds the condition {'true' if enters else 'false'}"]
    return []


def _graph_building(frame: Frame, origins: Mapping[int, NodeOrigin]) -> list[str]:
    made = [key for key in frame.effects.made if key in frame.states]
    if not made:
        return ["builds a graph that nothing keeps"] if frame.effects.made_in_all else []
    saved = [tensor for key in made for tensor in frame.states[key]]
    clause = f"adds {plural(len(made), 'node')}"
    if letters := [letter for key in made if (letter := origins[key].forward)]:
        clause += f" for {_numbered('forward pass', letters)}"
    # Building on an earlier iteration is how most graphs come to outlive their step.
    sources = (origins[parent].position for key in made for parent in frame.structure[key].inputs)
    here = frame.position.turns
    carried = [place.turns for place in sources if place and len(place.turns) == len(here) and place.turns != here]
    clauses = [clause]
    if carried:
        clauses.append(f"joins {'them' if len(made) > 1 else 'it'} to the graph of iteration {carried[-1][-1][1]}")
    kept = [show_saved(saved)] if own_bytes(saved) else []
    if leaf := only_leaf(saved):
        kept.append(f"`{leaf}`")
    if kept:
        clauses.append(f"saves {joined(kept)} for backward")
    return clauses


def _backwards(frame: Frame) -> list[str]:
    if not (backwards := frame.effects.backwards):
        return []
    last = backwards[-1]
    who = f"backward call {last.number} runs"
    if len(backwards) > 1:
        who = f"backward calls {backwards[0].number} to {last.number} run"
    letters = [letter for backward in backwards for letter in backward.forwards]
    walked = sum(len(backward.walked) for backward in backwards)
    clauses = [f"{who} {plural(walked, 'node')}" + (f" of {_numbered('forward pass', letters)}" if letters else "")]
    ending = "s" if len(backwards) == 1 else ""
    if any(backward.had_saved_tensors for backward in backwards):
        clauses.append(
            f"{'keep' if last.retained else 'free'}{ending} {'their' if walked > 1 else 'its'} saved tensors"
        )
    added = [pair for backward in backwards for pair in backward.added]
    if not added:
        return [*clauses, f"write{ending} to no `.grad`"]
    amount = f"{show_amount(added[0][1])} " if len(added) == 1 and added[0][1].values else ""
    return [*clauses, f"add{ending} {amount}to {_grads(name for name, _ in added)}"]


def _updates(frame: Frame) -> list[str]:
    effects = frame.effects
    clauses = []
    if effects.edited:
        clauses.append(f"changes {_grads(effects.edited)}")
    if effects.stepped is not None:
        clauses.append(_step(effects.stepped))
    if effects.cleared:
        clauses.append(f"clears {_grads(effects.cleared)}")
    if effects.zero_grad and not effects.backwards:
        clauses += _not_cleared(frame)
    if changed := _changed(frame, effects.changed):
        clauses.append(f"changes {changed} in place while a graph has it saved")
    return clauses


def _not_cleared(frame: Frame) -> list[str]:
    if missed := [grad.name for grad in frame.grads if any(share.backward for share in grad.shares)]:
        return [f"does not clear {_grads(missed)}"]
    return [] if frame.effects.cleared else ["finds nothing to clear"]


def _changed(frame: Frame, keys: Iterable[int]) -> str:
    saved = (tensor for key in keys for tensor in frame.states.get(key, ()) if tensor.state == "changed")
    return _listed(f"`{tensor.parameter}`" if tensor.parameter else "a tensor" for tensor in saved)


def _step(shares: Sequence[Share]) -> str:
    if not shares:
        return "steps with no gradient"
    calls = [str(share.backward) for share in shares if share.backward]
    again = [str(share.backward) for share in shares if share.backward and share.is_stepped]
    sources = ["what was in `.grad` already"] * (not shares[0].backward)
    sources += [f"the gradient of {_numbered('backward call', calls)}"] if calls else []
    return f"steps with {' plus '.join(sources)}" + (f" (an earlier step has used {_listed(again)})" if again else "")


def _new_holders(frame: Frame, earlier: Sequence[Frame]) -> list[str]:
    """Return a clause on the variables that now also hold an older graph, as after `history.append(loss)`."""
    before = earlier[-1].holders if earlier else {}
    new = (name for key, names in frame.holders.items() if key in before for name in names if name not in before[key])
    return [f"makes {names} keep a graph alive too"] if (names := _listed(f"`{name}`" for name in new)) else []


def _deleted(frame: Frame, earlier: Sequence[Frame]) -> str:
    """Return a sentence on the nodes that were deleted, not counting those that the line itself made."""
    gone = set(frame.effects.gone) - set(frame.effects.made)
    if not gone:
        return ""
    names = [f"`{name}`" for key, held in earlier[-1].holders.items() if key in gone for name in held]
    holder = f"the old value of {_listed(names)} kept alive" if names else "nothing needs now"
    return f"PyTorch deletes {plural(len(gone), 'node')} that {holder}."


def _failure(frame: Frame, earlier: Sequence[Frame]) -> str:
    kind, _, message = (frame.error or "").partition(": ")
    if frame.fault is None:
        return f"This line raises {kind}: {shorten(message, 140)}" if message else f"This line raises {kind}."
    key = frame.fault
    call = frame.effects.backwards[-1].number
    stops = f"This line raises {kind}. Backward call {call} stops at `{frame.structure[key].op}`"
    stops += ', in the box marked "raised here"'
    state = worst_state(frame.states.get(key, ()))
    if state == "freed" and "second time" in message:
        return f"{stops}, because {_call_that_freed(key, [*earlier, frame])} had freed its saved tensors."
    if state == "changed" and "inplace" in message:
        lines = [other.line for other in earlier if key in other.effects.changed]
        culprit = f"line {lines[0]} has since changed it" if lines else "it has since been changed"
        return f"{stops}. That node saved {_changed(frame, [key])}, and {culprit} in place."
    return f"{stops}."


def _call_that_freed(key: int, frames: Sequence[Frame]) -> str:
    calls = (backward for frame in frames for backward in frame.effects.backwards)
    freeing = (call for call in calls if key in call.walked and not call.retained and call.fault != key)
    return next((f"backward call {call.number}" for call in freeing), "an earlier backward call")
