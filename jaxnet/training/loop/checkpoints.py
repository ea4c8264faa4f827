"""Saving a group as it trains, and picking it up again."""

import contextlib
import time
from pathlib import Path

import jax

from jaxnet.io import archive
from jaxnet.io.codec import Encoder
from jaxnet.training.group import Group
from jaxnet.training.loop.identity import differences, identify
from jaxnet.training.loop.ledger import Ending, Ledger
from jaxnet.training.step.devices import leads, place
from jaxnet.training.step.step import Carry

_SHORTEST_INTERVAL = 1.0
_OVERHEAD = 0.03


class Checkpoint:
    """One file, replaced atomically. It needs no random state: draws follow from the seed and the step."""

    def __init__(self, path: Path, group: Group) -> None:
        self.path, self.group, self.identity = path, group, identify(group)
        self._next_save, self._saved_step = 0.0, 0
        self._net = {}
        if not group.plan.layout.stacked:
            # With the network in it the file also opens as a model. Resuming does not need that.
            with contextlib.suppress(TypeError, ValueError):
                Encoder().encode(group.members[0].net, "net")
                self._net = {"net": group.members[0].net}

    def resume(self, carry: Carry, ledger: Ledger) -> tuple[Carry, Ledger]:
        """The saved carry and ledger, or these if nothing is saved yet."""
        if leads(self.group.plan.data.devices):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            archive.remove_partial(self.path)
        if not self.path.exists():
            return self._placed(carry), ledger
        file = archive.Archive(self.path)
        saved = {name: file[name] for name in ("params", "state", "optimizer", "ledger", "identity")}
        found, structure = differences(saved["identity"], self.identity), jax.tree.structure(carry.optimizer)
        if not found and [a.shape for a in saved["optimizer"]] != [
            a.shape for a in jax.tree.leaves(carry.optimizer)
        ]:
            found = ["the optimizer keeps another kind of state"]
        endings = [ending and Ending(*ending) for ending in saved["ledger"]["endings"]]
        ledger = Ledger(**saved["ledger"] | {"endings": endings})
        if ledger.active and ledger.epochs + bool(ledger.pending.size) > self.group.plan.epochs:
            found.append(f"it has gone past epochs={self.group.plan.epochs}")
        if found:
            raise ValueError(
                f"cannot resume from '{self.path}': {'; '.join(found[:3])}. "
                "Undo the change, or use a new folder"
            )
        self._saved_step = ledger.step
        carry = Carry(saved["params"], saved["state"], structure.unflatten(saved["optimizer"]))
        return self._placed(carry), ledger

    def _placed(self, carry: Carry) -> Carry:
        """Placing also checks that all processes start from the same carry."""
        return place(carry, self.group.plan.data.devices)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, carry: Carry, ledger: Ledger) -> None:
        # A source of batches cannot be rewound to the middle of a pass.
        if ledger.step == self._saved_step or (self.group.plan.data.stream and ledger.pending.size):
            return
        started = time.monotonic()
        if leads(self.group.plan.data.devices):
            endings = [ending and tuple(ending) for ending in ledger.endings]
            archive.write(
                self.path,
                **self._net,
                params=carry.params,
                state=carry.state,
                optimizer=jax.tree.leaves(carry.optimizer),
                ledger=vars(ledger) | {"endings": endings},
                identity=self.identity,
            )
        self._saved_step = ledger.step
        self._next_save = started + max(_SHORTEST_INTERVAL, (time.monotonic() - started) / _OVERHEAD)
