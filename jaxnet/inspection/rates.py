"""The learning-rate range test: a short run at each of many rates, all at once."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxnet.core.errors import require_count
from jaxnet.core.layer import Layer
from jaxnet.gradients.objective import Batch
from jaxnet.gradients.terms import Losses
from jaxnet.inspection import tables
from jaxnet.inspection.sample import some_rows
from jaxnet.runtime.chunks import take
from jaxnet.runtime.model import Model
from jaxnet.training.data.examples import read_batch
from jaxnet.training.evaluate import evaluate
from jaxnet.training.options import Optimizer
from jaxnet.training.step.recipe import Recipe
from jaxnet.training.sweeps.fit_many import fit_many

_RATES = tuple(np.geomspace(1e-5, 10, 13))


@dataclass(frozen=True, eq=False, repr=False)
class RateTest:
    """The training loss that each rate reached, or infinity where it diverged. It prints as a table."""

    rates: Float[np.ndarray, " rates"]
    losses: Float[np.ndarray, " rates"]

    @property
    def best(self) -> float:
        """The rate that reached the lowest loss. Longer runs often do better with a third of it."""
        return float(self.rates[self.losses.argmin()])

    def __repr__(self) -> str:
        rows = [
            (f"{rate:.2g}", f"{loss:.4g}" if np.isfinite(loss) else "diverged")
            for rate, loss in zip(self.rates, self.losses, strict=True)
        ]
        edge = ", at the end of the range: try rates beyond it" if self.best in self.rates[[0, -1]] else ""
        return (
            f"{tables.as_text([('rate', 'loss'), *rows], words=0)}\nThe best rate is {self.best:.2g}{edge}."
        )


def find_rate(
    net: Layer | Model,
    x: Any,
    y: Any,
    *,
    loss: Losses,
    optimizer: Callable[[Any], Optimizer] = Recipe,
    rates: Iterable[float] = _RATES,
    steps: int = 100,
    batch_size: int | None = 128,
    mask: Any = None,
    sample_weight: Any = None,
    seed: int = 0,
    **arguments: Any,
) -> RateTest:
    """Train from the same weights at each rate, and score each result on the rows it was trained on.

    Args:
        optimizer: a function of the rate, such as `optax.sgd`.
        steps: the length of each run, rounded up to whole epochs.
        arguments: others of `fit`, such as `penalty` or `freeze`.
    """
    if not callable(optimizer):
        raise TypeError(
            "find_rate: optimizer must be a function of the rate: optax.adam, not optax.adam(1e-3)"
        )
    tried = np.unique(np.array(list(rates), float))
    if len(tried) < 2 or not (np.isfinite(tried).all() and tried[0] > 0):
        raise ValueError(f"find_rate: rates must be two or more positive numbers, got {tried.tolist()}")
    require_count("find_rate", steps=steps, batch_size=1 if batch_size is None else batch_size)
    data = read_batch(net.net if isinstance(net, Model) else net, Batch(x, y, sample_weight, mask))
    epochs = steps
    if batch_size:
        rows = some_rows(data, steps * batch_size)
        data, epochs = take(data, rows), math.ceil(steps / math.ceil(len(rows) / batch_size))
    scoring = {"loss": loss, "mask": data.mask, "sample_weight": data.sample_weight}
    runs = fit_many(
        net,
        data.x,
        data.y,
        grid={"rate": tried.tolist()},
        optimizer=lambda rate: optimizer(rate),
        seeds=[seed],
        epochs=epochs,
        batch_size=batch_size,
        **scoring,
        **arguments,
    )
    scoring["class_weight"] = arguments.get("class_weight")
    losses = np.array(
        [
            np.inf if r.stopped == "diverged" else evaluate(r.model, data.x, data.y, **scoring)["loss"]
            for r in runs
        ]
    )
    if not np.isfinite(losses).any():
        raise ValueError(
            f"find_rate: every rate from {tried[0]:.2g} up diverged. Try lower ones, or jn.diagnose"
        )
    return RateTest(tried, np.where(np.isnan(losses), np.inf, losses))
