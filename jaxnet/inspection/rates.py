"""The learning-rate range test: a short run at each of many rates, all at once."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import optax
from jaxtyping import Float

from jaxnet.core.errors import require_count
from jaxnet.core.layer import Layer
from jaxnet.gradients.description import describe
from jaxnet.gradients.objective import Batch, is_ragged, rows_of
from jaxnet.gradients.terms import Losses
from jaxnet.inspection import tables
from jaxnet.inspection.sample import some_of
from jaxnet.runtime.batching import take
from jaxnet.runtime.model import Model
from jaxnet.training.data import read_batch
from jaxnet.training.evaluate import evaluate
from jaxnet.training.options import Optimizer
from jaxnet.training.recipe import Recipe
from jaxnet.training.run import Run
from jaxnet.training.sweep import fit_many

_RATES = tuple(np.geomspace(1e-5, 10, 13))


@dataclass(frozen=True, eq=False, repr=False)
class RateTest:
    """What `jn.find_rate` gives. It prints as a table, and `jn.plots.rates` draws it.

    Args:
        rates: those that were tried, in rising order.
        losses: the training loss that each reached, or infinity where it diverged.
        optimizer: the name of the optimiser, for which alone the rates hold.
    """

    rates: Float[np.ndarray, " rates"]
    losses: Float[np.ndarray, " rates"]
    optimizer: str = "Recipe"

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
        table = tables.as_text([("rate", "loss"), *rows], words=0)
        return f"{table}\nThe best rate is {self.best:.2g}{edge}.\nThese rates are for {self.optimizer}."


def find_rate(
    net: Layer | Model | Run,
    x: Any,
    y: Any = None,
    *,
    loss: Losses = None,
    optimizer: Callable[[Any], Optimizer] | None = None,
    rates: Iterable[float] = _RATES,
    steps: int = 100,
    batch_size: int | None = 128,
    mask: Any = None,
    sample_weight: Any = None,
    seed: int = 0,
    **arguments: Any,
) -> RateTest:
    """Find a learning rate, by training briefly from the same first weights at each of many rates.

    All the runs are one call of `fit_many`, and each is then scored on the rows that it was trained on. If
    there are more rows than the steps need, a random sample of them is used.

    Args:
        net: a network; a `Model` to go on from; or a `Run`, whose network is tried from fresh weights.
        x: the inputs, as arrays of shape `(rows, ...)`.
        y: the targets, if the loss takes any.
        loss: as for `fit`.
        optimizer: a function of the rate, such as `optax.sgd`. By default a run's own optimiser at other
            rates, and otherwise `jn.Recipe`.
        rates: those to try. By default 13, from 0.00001 to 10.
        steps: the length of each run, which is rounded up to whole epochs.
        batch_size: the rows in each step, or None for all.
        mask: of shape `(rows, positions)`, true at real positions and false at padding.
        sample_weight: how much each row counts, of shape `(rows,)`.
        seed: for the first weights and the order of the rows.
        **arguments: others of `fit`, such as `penalty` or `freeze`.

    Returns:
        A `RateTest`, with the `rates`, their `losses`, the `best` rate and the name of the `optimizer`.
        Longer runs often do better with a third of the best.

    Examples:
        Here the loss is half of (w - 3) squared. Gradient descent solves that in one step at the rate 1, and
        runs away at any rate above 2.

        >>> x, y, loss = np.ones((4, 1)), np.full((4, 1), 3.0), jn.losses.half_squared_error
        >>> net, rates = jn.Dense(1, bias=False), [0.01, 1, 3]
        >>> test = jn.find_rate(net, x, y, loss=loss, optimizer=optax.sgd, rates=rates, steps=5)
        >>> test.best, test.losses.argsort().tolist()
        (1.0, [1, 0, 2])
    """
    if optimizer is None:
        optimizer, name = _own_optimizer(net) if isinstance(net, Run) else (Recipe, "Recipe")
    else:
        name = getattr(optimizer, "__name__", "<lambda>").replace("<lambda>", "the given optimiser")
    start = net.model.net if isinstance(net, Run) else net
    if not callable(optimizer):
        raise TypeError(
            "find_rate: optimizer must be a function of the rate: optax.adam, not optax.adam(1e-3)"
        )
    tried = np.unique(np.array(list(rates), float))
    if len(tried) < 2 or not (np.isfinite(tried).all() and tried[0] > 0):
        raise ValueError(f"find_rate: rates must be two or more positive numbers, got {tried.tolist()}")
    require_count("find_rate", steps=steps, batch_size=1 if batch_size is None else batch_size)
    layer, columns = (start.net, start.columns) if isinstance(start, Model) else (start, ())
    data, epochs = read_batch(layer, Batch(x, y, sample_weight, mask), "", columns), steps
    if batch_size and not is_ragged(data):
        data = take(data, some_of(np.arange(rows_of(data)), steps * batch_size))
        epochs = math.ceil(steps / math.ceil(rows_of(data) / batch_size))
    scoring = {"loss": loss, "mask": data.mask, "sample_weight": data.sample_weight}
    runs = fit_many(
        start,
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

    def score(run: Run) -> float:
        if run.stopped == "diverged":
            return np.inf
        return evaluate(run.model, data.x, data.y, **scoring, class_weight=arguments.get("class_weight"))[
            "loss"
        ]

    losses = np.array([score(run) for run in runs])
    if not np.isfinite(losses).any():
        raise ValueError(
            f"find_rate: every rate from {tried[0]:.2g} up diverged. Try lower ones, or jn.diagnose"
        )
    return RateTest(tried, np.where(np.isnan(losses), np.inf, losses), name)


def _own_optimizer(run: Run) -> tuple[Callable[[Any], Optimizer], str]:
    """A run's optimiser as a function of the rate, and its name."""
    optimizer = run._optimizer
    if isinstance(optimizer, Recipe):
        return lambda rate: replace(optimizer, learning_rate=rate), "the run's Recipe"
    # Most of optax's optimisers end by multiplying their step by the rate, so a factor after that changes it.
    ending = r"(.*?),? ?scale_by_learning_rate\(learning_rate=([\d.e+-]+)\)"
    known = re.fullmatch(ending, describe(optimizer)) if optimizer else None
    if not known or not (own_rate := float(known[2])):
        raise ValueError(
            "find_rate: this run's optimiser does not end in one fixed rate, or was not saved with it. "
            "Pass it as a function of the rate, as in optimizer=optax.adam"
        )
    name = f"the run's optimiser: {known[1] or 'plain gradient descent'}"
    return lambda rate: optax.chain(optimizer, optax.scale(rate / own_rate)), name
