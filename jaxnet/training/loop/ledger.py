"""The record of a group's training, and early stopping. Neither depends on how steps fall into chunks."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxnet.core.layer import Params, State
from jaxnet.gradients.objective import Objective
from jaxnet.training.run import Reason

Weights = tuple[Params, State]
Curves = Float[np.ndarray, "members epochs"]


class Ending(NamedTuple):
    """Why and when a member stopped before its group did."""

    reason: Reason
    epochs: int
    steps: int


@dataclass(frozen=True)
class Ledger:
    """Never changed in place, so that an interruption at any moment leaves a consistent one.

    Attributes:
        ends: the step at which each epoch ended.
        pending: the totals of each step of the unfinished epoch.
        kept: for each member, the weights to return, if not the latest.
    """

    step: int
    ends: Int[np.ndarray, " epochs"]
    pending: Float[np.ndarray, "members steps columns"]
    history: dict[str, Curves]
    kept: list[Weights | None]
    endings: list[Ending | None]

    @staticmethod
    def empty(members: int, objective: Objective, validates: bool) -> "Ledger":
        totals = np.zeros((members, 0, objective.columns + (objective.penalty is not None)))
        history = _means(objective, totals, np.zeros(0), totals if validates else None)
        return Ledger(0, np.zeros(0, int), totals, history, [None] * members, [None] * members)

    @property
    def epochs(self) -> int:
        return len(self.ends)

    @property
    def active(self) -> list[int]:
        return [member for member, ending in enumerate(self.endings) if ending is None]

    def extended(
        self, objective: Objective, totals: np.ndarray, ends: np.ndarray, validation: np.ndarray | None
    ) -> "Ledger":
        """The ledger after steps with these totals, of which those counted in `ends` finish epochs."""
        pending, history = np.concatenate([self.pending, totals], axis=1), self.history
        if len(ends):
            cuts = np.append(0, ends + self.pending.shape[1])
            sums = np.add.reduceat(pending[:, : cuts[-1]], cuts[:-1], axis=1)
            new = _means(objective, sums, np.diff(cuts), validation)
            history = {name: np.concatenate([values, new[name]], axis=1) for name, values in history.items()}
            pending = pending[:, cuts[-1] :]
        ends = np.append(self.ends, self.step + ends)
        return dataclasses.replace(
            self, step=self.step + totals.shape[1], ends=ends, pending=pending, history=history
        )

    def judged(
        self, since: int, patience: int, tolerance: float, weights_at: Callable[[int, int], Weights]
    ) -> "Ledger":
        """The ledger with early stopping applied to the epochs from `since` on.

        Args:
            weights_at: gives a member's weights at the end of one of those epochs, counted from `since`.
        """
        watched, kept, endings = scores(self.history), list(self.kept), list(self.endings)
        exhausted = _out_of_patience(watched, patience, tolerance)
        for member in self.active:
            stops = exhausted[member].any()
            last = int(exhausted[member].argmax()) if stops else self.epochs - 1
            if stops:
                endings[member] = Ending("patience", last + 1, int(self.ends[last]))
            # The training loss is a mean over changing weights, so it cannot pick out one epoch's.
            chosen = (
                int(watched[member, : last + 1].argmin())
                if "val_loss" in self.history
                else last
                if stops
                else -1
            )
            if chosen >= since:
                kept[member] = weights_at(member, chosen - since)
        return dataclasses.replace(self, kept=kept, endings=endings)

    def ended(self, member: int, reason: Reason, step: int, weights: Weights) -> "Ledger":
        """The ledger with a member stopped after this step, keeping these weights."""
        kept, endings = list(self.kept), list(self.endings)
        kept[member], endings[member] = weights, Ending(reason, int((self.ends <= step).sum()), step)
        return dataclasses.replace(self, kept=kept, endings=endings)


def scores(history: dict[str, np.ndarray]) -> np.ndarray:
    """What stopping watches: the validation loss, or else what training minimises. NaN counts as worst."""
    values = history.get("val_loss", history["loss"] + history.get("penalty", 0))
    return np.where(np.isnan(values), np.inf, values)


def _means(
    objective: Objective, sums: np.ndarray, steps: np.ndarray, validation: np.ndarray | None
) -> dict[str, Curves]:
    means = objective.means(sums)
    if objective.penalty is not None:
        means["penalty"] = sums[..., -1] / steps
    if validation is not None:
        means |= {f"val_{name}": values for name, values in objective.means(validation.astype(float)).items()}
    return means


def _out_of_patience(scores: Curves, patience: int, tolerance: float) -> Bool[np.ndarray, "members epochs"]:
    """Where an epoch is the last of `patience` that each failed to beat the best before it by `tolerance`."""
    epochs, best = np.arange(scores.shape[1]), np.minimum.accumulate(scores, axis=1)
    improved = scores < np.insert(best[:, :-1], 0, np.inf, axis=1) - tolerance
    return epochs - np.maximum.accumulate(np.where(improved, epochs, 0), axis=1) >= patience
