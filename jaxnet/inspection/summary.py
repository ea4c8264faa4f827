"""A table of a network's nodes. Nothing is computed: shapes and costs are read from the traced program."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxnet.core import paths
from jaxnet.core.arrays import describe, spec
from jaxnet.core.errors import require_count
from jaxnet.core.layer import Layer
from jaxnet.core.paths import Tree
from jaxnet.core.routing import as_tuple
from jaxnet.inspection import tables
from jaxnet.inspection.outline import Sources, Step, as_graph, outline
from jaxnet.inspection.trace import trace
from jaxnet.runtime.cost import Cost, row_cost
from jaxnet.runtime.inputs import as_arrays
from jaxnet.runtime.model import Model


class Row(NamedTuple):
    """A node or an input. Shared parameters count at their owner; `flops` are for one example."""

    layer: str
    sources: Sources
    shape: str
    parameters: int
    flops: int


@dataclass(frozen=True, repr=False)
class Summary:
    """The rows by path. It prints as a table, in terminals and in notebooks."""

    rows: dict[str, Row]

    @property
    def parameters(self) -> int:
        return sum(row.parameters for row in self.rows.values())

    @property
    def flops(self) -> int:
        """Floating-point operations in one example's forward pass. A multiply-add is two."""
        return sum(row.flops for row in self.rows.values())

    def _cells(self) -> tables.Cells:
        return [
            ("node", "layer", "output", "parameters", "FLOPs per row"),
            *((path, r.layer, r.shape, f"{r.parameters:,}", f"{r.flops:,}") for path, r in self.rows.items()),
            ("total", "", "", f"{self.parameters:,}", f"{self.flops:,}"),
        ]

    def __repr__(self) -> str:
        return tables.as_text(self._cells(), words=3)

    def _repr_html_(self) -> str:
        return tables.as_html(self._cells(), words=3)


def summary(net: Layer | Model, x: Any, *, depth: int | None = None) -> Summary:
    """Each node's output shape, number of parameters and floating-point operations, for inputs like `x`.

    Args:
        depth: how many levels of nested graphs to list. By default, all.
    """
    if not isinstance(net, Layer | Model):
        raise TypeError(f"summary needs a network or a Model such as run.model, got {type(net).__name__}")
    if depth is not None:
        require_count("summary", depth=depth)
    abstract = all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x))
    x = spec(x if abstract else as_arrays(x, "x"))
    if isinstance(net, Layer):
        net = Model(net, *jax.eval_shape(net.init, jax.random.key(0), x))
    graph, model = as_graph(net)
    shapes = jax.eval_shape(trace, model, x)

    def row(step: Step) -> Row:
        arrays = paths.get(model.params, step.owner), paths.get(model.state, step.owner)
        cost, shares = row_cost(step.layer, *arrays, shapes.inputs[step.path]), step.owner != step.path
        return Row(
            type(step.layer).__name__ + (f" (shares {step.owner})" if shares else ""),
            step.sources,
            describe(shapes.activations[step.path]),
            0 if shares else _count(arrays[0]),
            0 if cost == Cost(1, 1) else round(cost.flops),  # the least that `row_cost` reports
        )

    inputs = {
        name: Row("input", (), describe(shapes.activations[name]), 0, 0) for name in as_tuple(graph.inputs)
    }
    return Summary(inputs | {step.path: row(step) for step in outline(graph, depth)})


def _count(params: Tree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))
