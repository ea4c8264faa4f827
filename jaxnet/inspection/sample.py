"""A trace of some of a user's rows, checked, compiled and brought to the host."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxnet.core import paths
from jaxnet.core.context import LAST_STEP
from jaxnet.core.paths import Tree
from jaxnet.core.routing import as_tuple
from jaxnet.gradients.objective import Batch, rows_of
from jaxnet.gradients.terms import Losses
from jaxnet.inspection.answers import Answers, answers
from jaxnet.inspection.outline import FlatNode, as_graph, fixed_key, outline
from jaxnet.inspection.trace import Trace, objective_of, sweeps
from jaxnet.runtime.batching import take
from jaxnet.runtime.cost import row_cost
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program
from jaxnet.training.data import Dataset, read_batch
from jaxnet.training.run import Run
from jaxnet.training.targets import TargetChecker

_MOST_ROWS, _MOST_ANSWERS = 512, 2048
_MOST_BYTES = 2**29


@dataclass(frozen=True)
class Sample:
    """A model as a graph, with its nodes, the names of its outputs' nodes, and a trace of NumPy arrays."""

    model: Model
    nodes: list[FlatNode]
    outputs: list[str]
    trace: Trace

    def params(self, node: FlatNode) -> dict[str, np.ndarray]:
        """The parameters that a node uses, by path."""
        own = paths.flatten(paths.get(self.model.params, node.owner))
        return {paths.join(node.owner, name): np.asarray(value) for name, value in own.items()}

    def real(self, path: str, values: Tree) -> Float[np.ndarray, "values units"]:
        """Values that line up with a node's output, at all real positions. Of several arrays, the first."""
        array, masks = np.asarray(jax.tree.leaves(values)[0], float), jax.tree.leaves(self.trace.masks[path])
        if masks and masks[0].shape == array.shape[: masks[0].ndim]:
            array = array[masks[0]]
        return array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)

    @cached_property
    def flow(self) -> dict[str, float]:
        """The norm of the gradient that reaches each node with parameters."""
        return {s.path: norm(self.trace.gradients[s.path]) for s in self.nodes if self.params(s)}

    @cached_property
    def first_gradient(self) -> float:
        """The norm of the gradient at the outputs or, if all losses are auxiliary, nearest to those."""
        at_outputs = norm([self.trace.gradients[name] for name in self.outputs])
        if at_outputs or not self.trace.raised:
            return at_outputs
        return next((size for size in reversed(self.flow.values()) if size), 0.0)


class Examined:
    """A model with a user's data, which is checked as `fit` would.

    If the data is what a run was given, its held-out rows are kept apart from its training rows.
    """

    def __init__(self, model: Model, x: Any, y: Any, loss: Losses, mask: Any, run: Run | None = None) -> None:
        self.model, self.objective = model, objective_of(model, y, loss)
        batch = read_batch(model.net, Batch(x, y, None, mask), "", model.columns)
        data = Dataset(batch, TargetChecker(self.objective, model))
        self.indivisible = data.indivisible  # edges refer to nodes by their rows
        self.cost = row_cost(model.net, model.params, model.state, data.batch.x)
        self.batch = data.batch
        self._rows = None if self.indivisible or run is None else split_of(run, rows_of(data.batch))

    @property
    def training(self) -> Batch:
        return take(self.batch, self._rows[0]) if self._rows else self.batch

    def few(self, most: int, held: bool = False) -> Batch | None:
        """Up to so many of the training rows or of the held-out ones, and fewer if they need much memory."""
        if self._rows is None and (held or self.indivisible):
            return None if held else self.batch
        rows = self._rows[held] if self._rows else np.arange(rows_of(self.batch))
        return take(self.batch, some_of(rows, int(np.clip(_MOST_BYTES / self.cost.bytes, 2, most))))

    def answers(self, held: bool = False) -> list[Answers]:
        batch = self.few(_MOST_ANSWERS, held)
        return [] if batch is None else [*answers(self.objective, self.model, batch)]

    def sample(self, model: Model | None = None, train: bool = True, step: int = LAST_STEP) -> Sample:
        """Trace a few training rows, by default with this model. Schedules stand at `step`."""
        model = model or self.model
        program = Program(_sweeps, (self.objective, train, model.net))
        arrays = model.params, model.state, self.few(_MOST_ROWS), fixed_key(), np.int32(step)
        traced = jax.device_get(program(*arrays))
        if traced.loss is None:
            raise TypeError("there is no loss: pass loss=, or let a layer add one with ctx.add_loss")
        net, model = as_graph(model)
        return Sample(model, outline(net), [name.partition(".")[0] for name in as_tuple(net.outputs)], traced)


def split_of(run: Run, rows: int) -> tuple[np.ndarray, np.ndarray] | None:
    """A run's training rows and held-out rows, if it held some out of data with this many."""
    trained, held = run.rows, run.validation_rows
    if trained is None or held is None or not len(held) or len(trained) + len(held) != rows:
        return None
    return trained, held


def _sweeps(code: Any, params: Tree, state: Tree, batch: Batch, key: Any, step: Any) -> Trace:
    objective, train, net = code
    return sweeps(objective, train, Model(net, params, state), batch, key, step)


def some_of(rows: np.ndarray, most: int) -> np.ndarray:
    """All rows, or the same random choice of `most` of them on every call."""
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), min(len(rows), most), replace=False))]


def norm(tree: Tree) -> float:
    """In float64, where the squares of vanishing and exploding values still fit."""
    return float(np.sqrt(sum(np.square(leaf, dtype=float).sum() for leaf in jax.tree.leaves(tree))))
