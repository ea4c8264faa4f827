"""Scoring a model."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxnet.core.arrays import with_rows
from jaxnet.core.errors import require_count
from jaxnet.core.layer import Params, State
from jaxnet.gradients.objective import Batch, Objective, Totals, make_objective
from jaxnet.gradients.terms import Losses, Metrics
from jaxnet.runtime.chunks import chunks, one_ahead
from jaxnet.runtime.cost import Cost, row_cost
from jaxnet.runtime.device import Tuning
from jaxnet.runtime.model import Model
from jaxnet.runtime.tuning import forward_tuning
from jaxnet.training.data.class_weights import ClassWeight
from jaxnet.training.data.examples import examine, is_stream, read_batch, require_weight
from jaxnet.training.data.streams import Stream
from jaxnet.training.fingerprint import compiled_once, fingerprint
from jaxnet.training.step.devices import Devices


def evaluate(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    loss: Losses,
    metrics: Metrics = (),
    mask: Any = None,
    sample_weight: Any = None,
    class_weight: ClassWeight = None,
    batch_size: int | None = None,
) -> dict[str, float]:
    """The mean loss and metrics in evaluation mode, by name. The arguments are as in `fit`."""
    if not isinstance(model, Model):
        raise TypeError(f"evaluate needs a Model such as run.model, got {type(model).__name__}")
    if batch_size is not None:
        require_count("evaluate", batch_size=batch_size)
    objective = make_objective(model.net, loss, metrics)
    if is_stream(x, y):
        require_plain_stream(mask, sample_weight, class_weight)
        batches = examined(Stream(x, model.net), objective, model, class_weight)
    else:
        examples = examine(objective, model, read_batch(model.net, (x, y, sample_weight, mask)), class_weight)
        require_weight(objective, examples, np.arange(len(examples)), "data")
        batches = [examples.batch]
    totals = Scorer(objective).totals(model, batches, batch_size=batch_size)
    return {name: float(mean) for name, mean in objective.means(totals).items()}


def require_plain_stream(mask: Any, sample_weight: Any, class_weight: ClassWeight) -> None:
    if mask is not None or sample_weight is not None:
        raise ValueError(
            "a source of batches brings its own: let it yield jn.Batch(x, y, sample_weight, mask)"
        )
    if "balanced" in jax.tree.leaves(class_weight):
        raise ValueError(
            'class_weight="balanced" needs all labels at once. For a source of batches give a dict'
        )


def examined(
    stream: Stream, objective: Objective, model: Model, class_weight: ClassWeight
) -> Iterator[Batch]:
    """One pass over a stream, with its targets checked."""
    for index, batch in enumerate(stream):
        yield examine(objective, model, batch, class_weight, stream.prefix(index)).batch


class Scorer:
    """Sums an objective's totals over any amount of data, in bounded memory."""

    def __init__(self, objective: Objective, devices: Devices | None = None) -> None:
        self.objective, self.devices = objective, devices
        self._scores: dict[Tuning, Any] = {}

    def totals(
        self,
        model: Model,
        batches: Iterable[Batch],
        rows: np.ndarray | None = None,
        batch_size: int | None = None,
    ) -> np.ndarray:
        """The totals of all rows of the batches, or of the given rows."""
        total = np.zeros(())
        for batch in batches:
            cost = row_cost(model.net, model.params, model.state, batch.x)
            started = (self._start(model, cost, *chunk) for chunk in chunks(batch, cost, batch_size, rows))
            for totals in one_ahead(started):
                total = total + np.asarray(totals, float)
        return total

    def _start(self, model: Model, cost: Cost, batch: Batch, real: int) -> Totals:
        marks = np.arange(len(jax.tree.leaves(batch)[0])) < real
        tuning = forward_tuning(model.net, cost, len(marks))
        if tuning not in self._scores:
            self._scores[tuning] = self._compile(model, batch, tuning)
        return self._scores[tuning](model.params, model.state, batch, marks)

    def _compile(self, model: Model, batch: Batch, tuning: Tuning) -> Any:
        objective, devices = self.objective, self.devices

        def score(params: Params, state: State, batch: Batch, rows: Any) -> Totals:
            return objective.score(params, state, batch if devices is None else devices.split(batch), rows)

        key: Any = objective
        if not objective.is_builtin:
            key = (
                objective.net,
                fingerprint(objective.score, model.params, model.state, with_rows(batch, 2), None),
            )
        options = {"tuning": tuning, "out_shardings": devices and devices.whole}
        return compiled_once(("score", key, devices, tuning), score, **options).call
