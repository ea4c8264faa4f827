"""A trace of some of a user's rows, checked, compiled and brought to the host."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxnet.core import paths
from jaxnet.core.paths import Tree
from jaxnet.core.routing import as_tuple
from jaxnet.gradients.objective import Batch, make_objective
from jaxnet.gradients.terms import Losses
from jaxnet.inspection.outline import Step, as_graph, outline
from jaxnet.inspection.trace import Trace, sweeps
from jaxnet.runtime.chunks import take
from jaxnet.runtime.cost import row_cost
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program
from jaxnet.training.data.examples import Examiner, read_batch

_MOST_ROWS = 512
_MOST_BYTES = 2**29


def _sweeps(code: Any, params: Tree, state: Tree, batch: Batch, key: Any) -> Trace:
    objective, train, net = code
    return sweeps(objective, train, Model(net, params, state), batch, key)


@dataclass(frozen=True)
class Sample:
    """A model as a graph, with its steps, the names of its outputs' nodes, and a trace of NumPy arrays."""

    model: Model
    steps: list[Step]
    outputs: list[str]
    trace: Trace

    def params(self, step: Step) -> dict[str, np.ndarray]:
        """The parameters that a step uses, by path."""
        own = paths.flatten(paths.get(self.model.params, step.owner))
        return {paths.join(step.owner, name): np.asarray(value) for name, value in own.items()}

    def real(self, path: str, values: Tree) -> Float[np.ndarray, "values units"]:
        """A node's activations or gradients at all real positions. Of several arrays, the first."""
        array, masks = np.asarray(jax.tree.leaves(values)[0], float), jax.tree.leaves(self.trace.masks[path])
        if masks and masks[0].shape == array.shape[: masks[0].ndim]:
            array = array[masks[0]]
        return array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)

    @cached_property
    def output_gradient(self) -> float:
        return norm([self.trace.gradients[name] for name in self.outputs])

    @cached_property
    def flow(self) -> dict[str, float]:
        """The norm of the gradient that reaches each step with parameters."""
        return {s.path: norm(self.trace.gradients[s.path]) for s in self.steps if self.params(s)}


def sample(model: Model, x: Any, y: Any, loss: Losses, mask: Any = None, train: bool = True) -> Sample:
    """Trace all rows or, if they are many, a random few."""
    objective = make_objective(model.net, loss)
    batch = (
        Examiner(objective, model)
        .examine(read_batch(model.net, Batch(x, y, None, mask), "", model.columns))
        .batch
    )
    size = row_cost(model.net, model.params, model.state, batch.x).bytes
    batch = take(batch, some_rows(batch, int(np.clip(_MOST_BYTES / size, 2, _MOST_ROWS))))
    traced = jax.device_get(
        Program(_sweeps, (objective, train, model.net))(model.params, model.state, batch, jax.random.key(0))
    )
    net, model = as_graph(model)
    return Sample(model, outline(net), [name.partition(".")[0] for name in as_tuple(net.outputs)], traced)


def some_rows(data: Tree, most: int) -> np.ndarray:
    """All rows, or the same random choice of `most` of them on every call."""
    rows = len(jax.tree.leaves(data)[0])
    return np.sort(np.random.default_rng(0).choice(rows, min(rows, most), replace=False))


def norm(tree: Tree) -> float:
    """In float64, where the squares of vanishing and exploding values still fit."""
    return float(np.sqrt(sum(np.square(leaf, dtype=float).sum() for leaf in jax.tree.leaves(tree))))
