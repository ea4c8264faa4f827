"""What training gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int

from jaxnet.runtime.model import Model

Reason = Literal["running", "epochs", "patience", "time", "callback", "interrupted", "diverged", "error"]


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One network's training.

    Attributes:
        model: with validation and `patience`, the weights of the best epoch; otherwise the latest.
        history: one value for each finished epoch. `loss` and each metric are means over the epoch's
            batches; `val_loss` and the like are taken at its end. `pandas.DataFrame(history)` works.
        best_epoch: the index in `history` of the lowest validation loss or, without one, training loss.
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

    @property
    def epochs(self) -> int:
        """How many epochs were finished."""
        return len(self.history["loss"])

    def __repr__(self) -> str:
        latest = "".join(f", {name}={values[-1]:.4g}" for name, values in self.history.items() if len(values))
        return f"Run(epochs={self.epochs}, best_epoch={self.best_epoch}, stopped='{self.stopped}'{latest})"


class DivergenceError(FloatingPointError):
    """Training produced NaN or infinity. `run.model` holds the last weights with a finite loss."""

    run: Run
