"""What `fit_many` gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import numpy as np

from jaxnet.gradients.terms import Term
from jaxnet.layers.ensemble import Ensemble, Link
from jaxnet.losses.base import unscaled
from jaxnet.losses.classification import CrossEntropy, TwoClass
from jaxnet.losses.regression import GaussianNLL
from jaxnet.training.history import Monitor, monitored
from jaxnet.training.run import Run

_ROWS_SHOWN = 20


@dataclass(frozen=True, eq=False, repr=False)
class Runs(Sequence[Run]):
    """What `fit_many` returns: a sequence with a `Run` for each member. It prints as a table.

    The order is that of architecture, grid point, fold and seed. A slice is again a `Runs`.

    Examples:
        >>> x = np.linspace(-1, 1, 5)[:, None]
        >>> options = {"loss": jn.losses.mean_squared_error, "optimizer": optax.sgd(0.5), "epochs": 50}
        >>> runs = jn.fit_many(jn.Dense(1), x, 2 * x + 1, seeds=range(3), **options)
        >>> runs[2].settings
        {'seed': 2}
        >>> list(runs.table)
        ['seed', 'loss', 'epochs', 'stopped']
        >>> round(runs.ranked[:2].ensemble([[3.0]]).item(), 3)
        7.0
    """

    members: tuple[Run, ...]
    links: tuple[tuple[str, Link], ...]
    keeps_best: bool
    monitor: Monitor | None = None

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> Runs: ...
    def __getitem__(self, index: int | slice) -> Run | Runs:
        return replace(self, members=self.members[index]) if isinstance(index, slice) else self.members[index]

    def __len__(self) -> int:
        return len(self.members)

    @cached_property
    def ranked(self) -> Runs:
        """The members that did not diverge, best first: `runs.ranked[:5].ensemble`.

        They rank by their models' `monitor`: by default the validation loss, or else the last training loss.
        Members that differ only in their fold rank by their mean, since some folds are easier than others.
        """
        trials: dict[str, list[float]] = {}
        for run in self.members:
            trials.setdefault(_trial(run), []).append(self._score(run))
        sound = [run for run in self.members if np.isfinite(self._score(run))]
        sound.sort(key=lambda run: (np.mean(trials[_trial(run)]), self._score(run)))
        return replace(self, members=tuple(sound))

    @property
    def best(self) -> Run:
        """The first of `ranked`."""
        return self._sound()[0]

    @cached_property
    def ensemble(self) -> Ensemble:
        """A model that averages all members that did not diverge. For classes it averages probabilities."""
        return Ensemble.of([run.model for run in self._sound()], self.links)

    @property
    def table(self) -> dict[str, list[Any]]:
        """Columns with each member's settings and its model's scores. `pandas.DataFrame(table)` works."""
        rows = [
            run.settings
            | {
                name: float(values[self._epoch(run)]) if self._trained(run) else np.nan
                for name, values in run.history.items()
            }
            | {"epochs": run.epochs, "stopped": run.stopped}
            for run in self.members
        ]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name) for row in rows] for name in names}

    def _trained(self, run: Run) -> bool:
        return run.epochs > 0 and run.stopped != "diverged"

    def _epoch(self, run: Run) -> int:
        """The epoch whose weights the run's model has."""
        return (run.best_epoch or 0) if self.keeps_best else -1

    def _score(self, run: Run) -> float:
        # Penalties of different strengths cannot be compared, so they are left out.
        history = {name: values for name, values in run.history.items() if name != "penalty"}
        return float(monitored(history, self.monitor)[self._epoch(run)]) if self._trained(run) else np.inf

    def _sound(self) -> Runs:
        if not self.ranked:
            raise ValueError(
                "no member finished an epoch without diverging. Print the runs to see why each stopped"
            )
        return self.ranked

    def __repr__(self) -> str:
        columns = [
            [name, *(f"{v:.4g}" if isinstance(v, float) else str(v) for v in values[:_ROWS_SHOWN])]
            for name, values in self.table.items()
        ]
        aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        rest = [f"... and {len(self) - _ROWS_SHOWN} more"] if len(self) > _ROWS_SHOWN else []
        return "\n".join([*map("  ".join, zip(*aligned, strict=True)), *rest])


def _trial(run: Run) -> str:
    """What the folds of one cross-validation have in common."""
    return repr({name: value for name, value in run.settings.items() if name != "fold"})


def links(terms: Sequence[Term]) -> tuple[tuple[str, Link], ...]:
    """What each scored output stands for, read from its loss."""
    kinds: dict[type, Link] = {CrossEntropy: "softmax", TwoClass: "sigmoid", GaussianNLL: "gaussian"}
    return tuple(
        (term.output, link)
        for term in terms
        for kind, link in kinds.items()
        if isinstance(unscaled(term.loss), kind)
    )
