"""Scoring a model."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxnet.core.arrays import leading, spec, with_rows
from jaxnet.core.errors import require_count
from jaxnet.core.layer import Params, State, Weights
from jaxnet.core.paths import Tree
from jaxnet.gradients.objective import (
    Batch,
    Objective,
    RowMask,
    Scored,
    Totals,
    is_ragged,
    make_objective,
    rows_of,
    validation_key,
)
from jaxnet.gradients.terms import Losses, Metrics
from jaxnet.runtime import batching
from jaxnet.runtime.batching import Batching, concatenated, is_brief, one_ahead, take
from jaxnet.runtime.cost import Cost, row_cost
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program, Recent, shapes
from jaxnet.runtime.user_code import UserFunction
from jaxnet.runtime.weights import check_weights
from jaxnet.training.data import Dataset, RowNumbers, first_batch, read_data
from jaxnet.training.devices import Devices
from jaxnet.training.job import Job
from jaxnet.training.targets import ClassWeight, TargetChecker


def evaluate(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    loss: Losses = None,
    metrics: Metrics = (),
    mask: Any = None,
    sample_weight: Any = None,
    class_weight: ClassWeight = None,
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
) -> dict[str, float]:
    r"""Score a model on some data: its mean loss and each metric, by name.

    The model runs in evaluation mode, so dropout is off and batch normalisation uses its running statistics.
    With a loss $l_i$ and a weight $w_i$ for each example, the result is

    $$\text{loss} = \frac{\sum_i w_i l_i}{\sum_i w_i}$$

    plus any auxiliary losses from `add_loss`. Large data goes through in batches, so it may be a memory map.

    Args:
        model: a `Model`, such as `run.model`.
        x: inputs with a first axis of rows, as `fit` takes them. Without `y`, also a source of batches.
        y: targets, with the same rows.
        loss: a loss, or a dict of them by output.
        metrics: a list of metrics, or a dict of lists by output.
        mask: `(rows, positions)`, true at real positions of `x` and false at padding.
        sample_weight: `(rows,)` or `(rows, positions)`, or a dict of those by output.
        class_weight: a dict from class to weight, or `"balanced"`.
        batch_size: how many rows go through at a time. That changes only the memory needed, unless a layer
            or loss compares rows with each other. Then it sets the batches, and by default all rows are one.
        key: for layers that draw in evaluation. The default is the fixed key that validation uses.

    Returns:
        A dict of floats, with `"loss"` first. Scores of a named output are called `"output/score"`.

    Examples:
        This model doubles its input, so its errors are 0 and 3.

        >>> model = jn.Model(jn.Dense(1, bias=False), {"w": jnp.array([[2.0]])}, {})
        >>> x, y = np.array([[1.0], [2.0]]), np.array([2.0, 7.0])
        >>> jn.evaluate(model, x, y, loss=jn.losses.mean_squared_error, metrics=[jn.metrics.mae])
        {'loss': 4.5, 'mae': 1.5}
        >>> jn.evaluate(model, x, y, loss=jn.losses.mean_squared_error, sample_weight=[3, 1])
        {'loss': 2.25}
    """
    if not isinstance(model, Model):
        raise TypeError(f"evaluate needs a Model such as run.model, got {type(model).__name__}")
    if batch_size is not None:
        require_count("evaluate", batch_size=batch_size)
    objective = make_objective(model.net, loss, metrics)
    needs_targets = any(term.loss.needs_targets for term in objective.terms)
    given = read_data(Batch(x, y, sample_weight, mask), model.net, needs_targets, class_weight, model.columns)
    check_weights(model.net, model.params, model.state, spec(first_batch(given).x))
    data = Dataset(given, TargetChecker(objective, model, class_weight))
    data.require_weight("data")
    scorer = Scorer(data.objective, Devices(), batch_size, most_rows=batch_size)
    scores = scorer.scores((model.params, model.state), data, key=key)
    return {name: float(score) for name, score in scores.items()}


def epoch_scores(job: Job, scorer: Scorer, weights: Weights) -> dict[str, Any]:
    """The metrics of all the training data and the validation scores, where the device cannot take them."""
    found, terms = {}, scorer.objective.terms
    if job.has_overall_metrics and not job.data.source:
        scores = scorer.scores(weights, job.data, None if job.data.indivisible else job.rows)
        names = [term.name(metric.name) for term in terms for metric in term.overall]
        found = {name: scores[name] for name in names}
    if job.validates:
        scores = scorer.scores(weights, job.validation or job.data, job.held_rows)
        found |= {f"val_{name}": score for name, score in scores.items()}
    return found


class Scorer:
    """An objective's scores on any amount of data on the host.

    Args:
        batch_size: that of the batches to score where rows affect each other.
        most_rows: how many go through at a time where they do not. By default, as many as need little memory.
    """

    def __init__(
        self, objective: Objective, devices: Devices, batch_size: int | None, most_rows: int | None = None
    ) -> None:
        self.objective, self._devices = objective, devices
        self._batch_size, self._most_rows = batch_size, most_rows
        self._analyses, self._batchings, self._programs = Recent(64), Recent(64), Recent(4)

    def scores(
        self, weights: Weights, data: Dataset, rows: RowNumbers | None = None, key: Any = None
    ) -> dict[str, Any]:
        """The loss and metrics over all rows of the data, or over the given rows."""
        total, seen = {}, []
        for totals, examples in one_ahead(self._started(weights, data, rows, key)):
            total = {name: total.get(name, 0) + np.asarray(value, float) for name, value in totals.items()}
            seen.append([_counted(*arrays) for arrays in examples])
        if not total:
            raise ValueError("there is no loss: pass loss=, or let a layer add one with ctx.add_loss")
        scores = self.objective.means(total)
        overall = [term for term in self.objective.terms if term.overall]
        for term, *parts in zip(overall, *seen, strict=True):
            arrays = concatenated(parts)
            scores |= {term.name(metric.name): metric(*arrays) for metric in term.overall}
        return scores

    def _started(self, weights: Weights, data: Dataset, rows: RowNumbers | None, key: Any) -> Iterator[Tree]:
        """What `_score` gives for each batch. The device may still be computing it."""
        for given in data.batches():
            count = rows_of(given) if rows is None else len(rows)
            cost, batches = self._batchings.get(
                (shapes(given), count), partial(self._batching, weights, data, given, count)
            )
            for span in batches.spans():
                everything = rows is None and span.real == span.width == count
                batch = given if everything else take(given, span.rows if rows is None else rows[span.rows])
                real = np.arange(span.width) < span.real if batches.padded else None
                brief = is_brief(cost, span.width)
                code = self.objective, self._devices
                yield self._programs.get(brief, partial(Program, _score, code, brief))(
                    *weights, batch, real, key
                )

    def _batching(self, weights: Weights, data: Dataset, given: Batch, count: int) -> tuple[Cost, Batching]:
        """The cost of a row, and the batches for so many rows like the given ones."""
        ragged = is_ragged(given)

        def analyse() -> tuple[Cost, list[UserFunction]]:
            batch = spec(given) if ragged else with_rows(given, count)
            functions = self.objective.user_functions(*weights, batch, train=False)
            for function in functions:
                function.require_pure()
            return row_cost(self.objective.net, *weights, batch.x), functions

        cost, functions = self._analyses.get(shapes(given if ragged else with_rows(given, 1)), analyse)
        if ragged or data.indivisible:
            return cost, batching.unpadded(count)
        return cost, batching.for_evaluation(count, cost, functions, self._batch_size, self._most_rows)


def _score(
    code: tuple[Objective, Devices], params: Params, state: State, batch: Batch, row_mask: RowMask, key: Any
) -> tuple[Totals, Tree]:
    """The totals and, for each term with metrics of all the data, its outputs, targets and weights."""
    objective, devices = code
    key = validation_key() if key is None else key
    totals, scored = objective.evaluated(params, state, devices.shard_rows(batch), row_mask, key)
    examples = [
        (*s.pair[:2], _by_example(s)) for term, s in zip(objective.terms, scored, strict=True) if term.overall
    ]
    return devices.constrain(None, (totals, examples))[1]


def _by_example(scored: Scored) -> Any:
    """A weight for each vector of outputs, whatever axes the loss happens to reduce."""
    weight, output = scored.weight, jax.tree.leaves(scored.pair.outputs)[0]
    weight = jnp.ones_like(scored.values["loss"]) if weight is None else weight
    if weight.ndim == output.ndim > 1 and all(
        m.ndim < output.ndim for m in jax.tree.leaves(scored.pair.mask)
    ):
        return weight[..., 0]
    shape = output.shape[:-1]
    lines_up = weight.ndim < len(shape) and all(
        a.shape[: len(shape)] == shape for a in jax.tree.leaves(scored.pair[:2])
    )
    return jnp.broadcast_to(leading(weight, output[..., 0]), shape) if lines_up else weight


def _counted(outputs: Tree, targets: Tree, weights: Any) -> Tree:
    """The entries whose weight is not 0, along one axis."""
    counts = np.asarray(weights) != 0
    return jax.tree.map(lambda array: np.asarray(array)[counts], (outputs, targets, weights))
