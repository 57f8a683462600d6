"""Exchange a record of the steps with the other ranks.

That goes through the store by which they found each other, not a collective, so a rank that isn't watched, or that
has failed, can't leave this one waiting for long.
"""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import torch.distributed as dist

from accumlab._torch_private import default_store
from accumlab.losses.terms import Coupling, Factor, Reduction, Term
from accumlab.tools.checker.log import Log, RankStep
from accumlab.trace.log import Backward, Fingerprint, Step
from accumlab.trace.params import ParamState, norms_of
from accumlab.trace.probes import LiveBackward, Probe

# Seconds to wait for the other ranks. One that is watched has said so long ago, but may still be training.
WAIT_FOR = {"begun": 1.0, "steps": 10.0, "done": 2.0}
POLL_SECONDS = 0.02


class RanksProbe(Probe[Log]):
    _store: Any = None
    _group: Any = None

    def backward_begins(self, run: LiveBackward, call: Backward) -> None:
        self._join()

    def _join(self) -> bool:
        """Tell the other ranks that this one is watched. Return whether there are any."""
        if self._store is None and dist.is_available() and dist.is_initialized():
            # While this holds the group, freeing a DDP model doesn't wait for gloo's threads with the GIL held.
            self._group = dist.group.WORLD
            if dist.get_world_size() > 1:
                self.log.world_size, self._rank = dist.get_world_size(), dist.get_rank()
                self._store = default_store()
                self._watch = self._store.add(f"accumlab/watches/{self._rank}", 1)  # ranks count theirs alike
                self._store.set(self._key("begun", self._rank), "")
        return self._store is not None

    def step_begins(self, step: Step, params: Sequence[ParamState]) -> None:
        if self._join():
            step.fingerprint = Fingerprint(math.fsum(param.grad_norm or 0 for param in params), _weights(params))

    def step_ends(self, step: Step, params: Sequence[ParamState]) -> None:
        if step.fingerprint:
            step.fingerprint = step.fingerprint._replace(weights_after=_weights(params))

    def close(self) -> None:
        try:
            if self._store is not None:
                self._exchange()
        except (RuntimeError, OSError):  # the store went with another rank
            pass
        finally:
            self._store = self._group = None

    def _exchange(self) -> None:
        steps = [step for step in self.log.events(Step) if step.fingerprint]
        record = [
            (s.number, s.fingerprint, [[astuple(term) for term in call.terms] for call in s.calls]) for s in steps
        ]
        self._store.set(self._key("steps", self._rank), json.dumps(record))
        if not (self._all_have("begun") and self._all_have("steps")):
            return
        self.log.ranks = [_read(self._store.get(key)) for key in self._keys("steps")]
        self._store.set(self._key("done", self._rank), "")
        if self._rank == 0:  # the store may live in this process
            self._all_have("done")

    def _all_have(self, what: str) -> bool:
        deadline = time.monotonic() + WAIT_FOR[what]
        while not self._store.check(self._keys(what)):
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _key(self, what: str, rank: int) -> str:
        return f"accumlab/{self._watch}/{what}/{rank}"

    def _keys(self, what: str) -> list[str]:
        return [self._key(what, rank) for rank in range(self.log.world_size)]


def _weights(params: Sequence[ParamState]) -> float:
    tensors = (param.tensor() for param in params)
    return math.fsum(norms_of([tensor for tensor in tensors if tensor is not None and tensor.requires_grad]))


def _read(record: bytes) -> dict[int, RankStep]:
    return {
        number: RankStep(Fingerprint(*fingerprint), [tuple(_term(*fields) for fields in call) for call in calls])
        for number, fingerprint, calls in json.loads(record)
    }


def _term(*fields: Any) -> Term:
    term = Term(*fields)
    term.kind, term.coupling = Reduction(term.kind), Coupling(term.coupling)
    term.factors = tuple(Factor(*factor) for factor in term.factors)
    return term
