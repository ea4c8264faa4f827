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
from jaxnet.inspection.outline import FlatNode, as_graph, fixed_key, outline
from jaxnet.inspection.trace import Trace, objective_of, sweeps
from jaxnet.runtime.batching import take
from jaxnet.runtime.cost import row_cost
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program
from jaxnet.training.data import Dataset, read_batch
from jaxnet.training.targets import TargetChecker

_MOST_ROWS = 512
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
        return {s.path: _norm(self.trace.gradients[s.path]) for s in self.nodes if self.params(s)}

    @cached_property
    def first_gradient(self) -> float:
        """The norm of the gradient at the outputs or, if all losses are auxiliary, nearest to those."""
        at_outputs = _norm([self.trace.gradients[name] for name in self.outputs])
        if at_outputs or not self.trace.raised:
            return at_outputs
        return next((size for size in reversed(self.flow.values()) if size), 0.0)


def sample(
    model: Model, x: Any, y: Any, loss: Losses, mask: Any, train: bool = True, step: int = LAST_STEP
) -> Sample:
    """Trace all rows or, if they are many, a random few. Schedules stand at `step`."""
    objective = objective_of(model, y, loss)
    batch = read_batch(model.net, Batch(x, y, None, mask), "", model.columns)
    data = Dataset(batch, TargetChecker(objective, model))
    batch = data.batch
    size = row_cost(model.net, model.params, model.state, batch.x).bytes
    if not data.indivisible:  # edges refer to nodes by their rows
        batch = some_rows(batch, int(np.clip(_MOST_BYTES / size, 2, _MOST_ROWS)))
    program = Program(_sweeps, (objective, train, model.net))
    traced = jax.device_get(program(model.params, model.state, batch, fixed_key(), np.int32(step)))
    if traced.loss is None:
        raise TypeError("there is no loss: pass loss=, or let a layer raise one with ctx.add_loss")
    net, model = as_graph(model)
    return Sample(model, outline(net), [name.partition(".")[0] for name in as_tuple(net.outputs)], traced)


def _sweeps(code: Any, params: Tree, state: Tree, batch: Batch, key: Any, step: Any) -> Trace:
    objective, train, net = code
    return sweeps(objective, train, Model(net, params, state), batch, key, step)


def some_rows(batch: Batch, most: int) -> Batch:
    """All rows, or the same random choice of `most` of them on every call."""
    rows = rows_of(batch)
    return take(batch, np.sort(np.random.default_rng(0).choice(rows, min(rows, most), replace=False)))


def _norm(tree: Tree) -> float:
    """In float64, where the squares of vanishing and exploding values still fit."""
    return float(np.sqrt(sum(np.square(leaf, dtype=float).sum() for leaf in jax.tree.leaves(tree))))
