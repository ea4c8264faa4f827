"""The record of training, and early stopping. Neither depends on how steps fall into chunks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxnet.core.arrays import appended
from jaxnet.core.config import is_library_code
from jaxnet.core.errors import suggest
from jaxnet.core.layer import Weights
from jaxnet.gradients.objective import Totals
from jaxnet.gradients.terms import Term
from jaxnet.metrics.overall import is_built_in
from jaxnet.runtime.series import STEP, StepSeries
from jaxnet.training.data import Dataset, RowNumbers
from jaxnet.training.run import Reason
from jaxnet.training.step import TRACKED

Curves = dict[str, Float[np.ndarray, "members epochs"]]
WeightsAt = Callable[[int, int], Weights]
"""Gives a member's weights at the end of one of the epochs that are being added."""


_MOST_PENDING = 2**14  # no chunk is longer, so only the first epoch in one can be


class Monitor(NamedTuple):
    """The entry of the history that the user has chosen for early stopping and rankings.

    Attributes:
        picks_weights: whether it is taken at an epoch's end. A mean over changing weights cannot pick any.
    """

    name: str
    highest: bool
    picks_weights: bool


def monitored(history: dict[str, np.ndarray], monitor: Monitor | None) -> np.ndarray:
    """The monitor's values, or else the validation loss, or else what training minimises.

    Lower is better, and NaN counts as worst.
    """
    if monitor is None and "val_loss" in history:
        values = history["val_loss"]
    elif monitor is None:  # a user's own step may log no "loss"
        values = history.get("loss", next(iter(history.values()))) + history.get("penalty", 0)
    elif monitor.name in history:
        values = -history[monitor.name] if monitor.highest else history[monitor.name]
    else:
        raise ValueError(f"monitor: the history has no '{monitor.name}'. {suggest(monitor.name, history)}")
    return np.where(np.isnan(values), np.inf, values)


def picks_weights(monitor: Monitor | None, validates: bool) -> bool:
    """Whether early stopping returns the best epoch's weights, and not the latest."""
    return monitor.picks_weights if monitor else validates


def read_monitor(given: Any, step: Any, validates: bool) -> Monitor | None:
    """The user's `monitor=`, checked against the scores that this step will log."""
    if given is None:
        return None
    name, best = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if not isinstance(name, str) or best not in (None, "highest", "lowest"):
        raise ValueError(
            f'monitor must be a name such as "val_accuracy", or (name, "highest"); got {given!r}'
        )
    terms: Sequence[Term] = step.objective.terms
    known = {"loss": "lowest"} | {term.name("loss"): "lowest" for term in terms}
    known |= {term.name(m.name): m.best for term in terms for m in (*term.metrics, *term.overall)}
    known |= {f"val_{score}": direction for score, direction in known.items() if validates}
    # The user's own code may log more, which is known only once it runs.
    if name not in known and (is_library_code(step) or (name.startswith("val_") and not validates)):
        raise ValueError(f"monitor: the history will have no '{name}'. {suggest(name, known)}")
    if (best := best or known.get(name)) is None:
        raise ValueError(f"say which values of '{name}' are best: monitor=('{name}', 'highest') or 'lowest'")
    overall = {term.name(metric.name) for term in terms for metric in term.overall}
    return Monitor(name, best == "highest", name.startswith("val_") or name in overall)


def require_varied_targets(
    monitor: Monitor, terms: Sequence[Term], data: Dataset, rows: RowNumbers | None
) -> None:
    """Refuse to go by a score such as the AUC or R², if the targets of these rows are all equal."""
    chosen = slice(None) if rows is None else rows
    for term, real in zip(terms, data.real, strict=True):
        names = [f"val_{term.name(metric.name)}" for metric in term.overall if is_built_in(metric)]
        if monitor.name not in names or not isinstance(y := term.targets(data.batch.y), np.ndarray):
            continue
        y, counts = y[chosen], np.ones(len(y[chosen]), bool)
        for weight in term.weights(data.batch.sample_weight), real:
            if weight is not None and weight[chosen].shape == y.shape[: weight.ndim]:
                counts = (counts.T & (weight[chosen] != 0).T).T  # transposed, to line up the first axes
        if len(np.unique(y[counts], axis=0)) < 2:
            raise ValueError(
                f"monitor: '{monitor.name}' says nothing, as all targets in the validation data are equal. "
                "Validate on data with several classes or values, or monitor 'val_loss'"
            )


class History:
    """The scores of a group's members, and who has stopped. Adding to it costs the same however long it is.

    Attributes:
        series: each step's scores and tracked values.
        pending: the totals of the unfinished epoch, by step or, in a long one, partly summed.
        position: how many batches of a source's current pass have been trained on.
        stopped, last_steps: for each member that has stopped before its group, why and after which step.
        kept: for each member, the weights to return, if not the latest.
        best_epochs: each member's best epoch so far.
    """

    def __init__(
        self, members: int, monitor: Monitor | None, validates: bool, patience: int | None, tolerance: float
    ) -> None:
        self.monitor, self._picks_weights = monitor, picks_weights(monitor, validates)
        self._patience, self._tolerance = patience, tolerance
        self.step = self.epochs = self.position = 0
        self.series = StepSeries(members)
        self.pending: Totals = {}
        self.stopped: list[Reason | None] = [None] * members
        self.last_steps = [0] * members
        self.kept: list[Weights | None] = [None] * members
        self.best_epochs, self._improved_epochs = np.zeros((2, members), int)
        self.best_scores = np.full(members, np.inf)
        self._ends, self._curves = np.zeros(0, int), {"loss": np.zeros((members, 0))}

    @property
    def curves(self) -> Curves:
        return {name: values[:, : self.epochs] for name, values in self._curves.items()}

    @property
    def ends(self) -> np.ndarray:
        """The step at which each epoch ended."""
        return self._ends[: self.epochs]

    @property
    def active(self) -> list[int]:
        return [member for member, reason in enumerate(self.stopped) if reason is None]

    def steps_of(self, member: int) -> int:
        return self.last_steps[member] if self.stopped[member] else self.step

    def epochs_of(self, member: int) -> int:
        return int(np.searchsorted(self.ends, self.steps_of(member), "right"))

    def is_at_its_best(self, member: int) -> bool:
        """Whether the latest step ended the best epoch of a member that has not stopped."""
        best = int(self.best_epochs[member])
        return not self.stopped[member] and best < self.epochs and int(self.ends[best]) == self.step

    def add_steps(
        self,
        totals: Totals,
        ends: Sequence[int],
        means: Callable[[Totals], Curves],
        scores: Curves,
        weights_at: WeightsAt,
    ) -> None:
        """Add steps with these totals, of which those counted in `ends` finish epochs with these `scores`."""
        steps = next(iter(totals.values())).shape[1]
        tracked = {name.removeprefix(TRACKED): a for name, a in totals.items() if name.startswith(TRACKED)}
        totals = {name: values for name, values in totals.items() if not name.startswith(TRACKED)}
        with np.errstate(all="ignore"):
            by_step = means(totals)
        if taken := tracked.keys() & {STEP, *by_step}:
            raise ValueError(f"track gives '{min(taken)}', which step_history uses already. Rename it")
        sums = self._sums_of_epochs(totals, steps, ends)
        if ends:
            with np.errstate(all="ignore"):
                new = means(sums) | scores
            self.add_epochs(new, np.add(ends, self.step), weights_at)
        self.series.add(by_step | tracked)
        self.step += steps

    def _sums_of_epochs(self, totals: Totals, steps: int, ends: Sequence[int]) -> Totals:
        """The totals of the epochs that end among these steps. The rest are left pending."""
        earlier = max((values.shape[1] for values in self.pending.values()), default=0)
        # After a callback has changed the user's code, a total may be new or may have gone.
        before, now = np.zeros((len(self.stopped), earlier)), np.zeros((len(self.stopped), steps))
        pending = {
            name: np.hstack([self.pending.get(name, before), totals.get(name, now)], dtype=float)
            for name in totals | (self.pending if earlier else {})
        }
        cuts = earlier + np.array(ends, int)
        # A long epoch is summed in parts, at fixed steps so that no rounding depends on the chunks.
        while (cuts[0] if ends else earlier + steps) > _MOST_PENDING:
            for name, values in pending.items():
                part, rest = np.split(values, [_MOST_PENDING], axis=1)
                pending[name] = np.hstack([part.sum(axis=1, keepdims=True), rest])
            cuts, earlier = cuts - (_MOST_PENDING - 1), earlier - (_MOST_PENDING - 1)
        if not ends:
            self.pending = pending
            return {}
        self.pending = {name: values[:, cuts[-1] :] for name, values in pending.items()}
        starts = np.append(0, cuts[:-1])
        return {name: np.add.reduceat(a[:, : cuts[-1]], starts, axis=1) for name, a in pending.items()}

    def add_epochs(self, new: Curves, ends: np.ndarray, weights_at: WeightsAt | None) -> None:
        """Add whole epochs, which end at these steps, and stop the members that have run out of patience.

        Without `weights_at` no member is stopped: the epochs come from a checkpoint.
        """
        scores, before = monitored(new, self.monitor), self.epochs
        self._append(new, ends)
        epochs = before + np.arange(len(ends))
        best = np.minimum.accumulate(np.hstack([self.best_scores[:, None], scores]), axis=1)

        def latest(happens: np.ndarray, earlier: np.ndarray) -> np.ndarray:
            """For each new epoch, the last one up to it in which something happened."""
            return np.maximum.accumulate(np.where(happens, epochs, earlier[:, None]), axis=1)

        best_epochs = latest(scores < best[:, :-1], self.best_epochs)
        improved = latest(scores < best[:, :-1] - self._tolerance, self._improved_epochs)
        self.best_scores, self.best_epochs = best[:, -1], best_epochs[:, -1]
        self._improved_epochs = improved[:, -1]
        if not self._patience or weights_at is None:
            return
        exhausted = epochs - improved >= self._patience
        for member in self.active:
            stops = exhausted[member].any()
            last = int(exhausted[member].argmax()) if stops else len(ends) - 1
            if self._picks_weights and best_epochs[member, last] >= before:
                self.kept[member] = weights_at(member, int(best_epochs[member, last]) - before)
            if stops:
                kept = self.kept[member] if self._picks_weights else weights_at(member, last)
                self.stop(member, "patience", int(ends[last]), kept)

    def _append(self, new: Curves, ends: np.ndarray) -> None:
        """A score is NaN in the epochs in which it was not logged."""
        members, known = len(self.stopped), self._curves if self.epochs else {}
        curves = {}
        for name in known | new:
            old = known[name] if name in known else np.full((members, self.epochs), np.nan)
            values = new[name] if name in new else np.full((members, len(ends)), np.nan)
            curves[name] = appended(old, self.epochs, values)
        self._curves, self._ends = curves, appended(self._ends, self.epochs, ends)
        self.epochs += len(ends)

    def stop(self, member: int, reason: Reason, step: int, weights: Weights | None) -> None:
        """Stop a member after this step, keeping these weights."""
        self.stopped[member], self.last_steps[member], self.kept[member] = reason, step, weights
