"""What training gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxnet.runtime.model import Model
from jaxnet.training.step.carry import Carry

Reason = Literal["running", "epochs", "patience", "time", "callback", "interrupted", "diverged", "error"]


class Latest(NamedTuple):
    """Where training stood when a run ended, counting the runs that it went on from."""

    carry: Carry | None = None
    draws: int = 0
    steps: int = 0
    epochs: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One network's training. Given to `fit` in place of a network, it goes on with its optimiser's state.

    Attributes:
        model: with validation and `patience`, the weights of the best epoch; otherwise the latest.
        history: one value for each finished epoch. `loss` and each metric are means over the epoch's
            batches; `val_loss` and the like are taken at its end. `pandas.DataFrame(history)` works.
        best_epoch: the index in `history` of the best `monitor`: the lowest validation loss, by default, or
            without one the lowest training loss.
        stopped: why training ended.
        steps: how many updates were made.
        settings: the seed and, in a sweep, whatever else sets this run apart.
        rows: the rows of `x` that were trained on, if `x` is arrays.
        validation_rows: the rows of `x` that were held out, if any.
    """

    model: Model
    history: dict[str, Float[np.ndarray, " epochs"]]
    best_epoch: int | None
    stopped: Reason
    steps: int
    settings: dict[str, Any] = field(default_factory=dict)
    rows: Int[np.ndarray, " rows"] | None = None
    validation_rows: Int[np.ndarray, " held"] | None = None
    latest: Latest = field(
        default_factory=Latest, init=False
    )  # so that it cannot outlive its model in a copy

    @property
    def epochs(self) -> int:
        """How many epochs were finished."""
        return len(next(iter(self.history.values())))

    @property
    def optimizer_state(self) -> Any:
        """The optimiser's state, or all that of a `Step`. None if `model` is from before the last step."""
        return self.latest.carry and self.latest.carry.optimizer

    def __repr__(self) -> str:
        latest = "".join(f", {name}={values[-1]:.4g}" for name, values in self.history.items() if len(values))
        return f"Run(epochs={self.epochs}, best_epoch={self.best_epoch}, stopped='{self.stopped}'{latest})"


class DivergenceError(FloatingPointError):
    """Training produced NaN or infinity. `run.model` holds the last weights with a finite loss."""

    run: Run
