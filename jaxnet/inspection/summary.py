"""A table of a network's nodes. Nothing is computed: shapes and costs are read from the jaxpr."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxnet.core import paths
from jaxnet.core.arrays import describe, spec
from jaxnet.core.errors import require_count
from jaxnet.core.layer import Layer, unwrap
from jaxnet.core.paths import Tree
from jaxnet.core.routing import as_tuple
from jaxnet.gradients.objective import Batch
from jaxnet.inspection import tables
from jaxnet.inspection.outline import FlatNode, Sources, as_graph, fixed_key, outline
from jaxnet.inspection.trace import sweeps
from jaxnet.layers.attention import Attention
from jaxnet.runtime.cost import row_cost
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
    """What `jn.summary` gives: a `Row` for each path. It prints as a table, in terminals and notebooks."""

    rows: dict[str, Row]

    @property
    def parameters(self) -> int:
        """The number of parameters in the whole network."""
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
    """A table of each node's output shape, number of parameters and floating-point operations.

    Nothing is computed and no weights are drawn, so it is quick for a network of any size. Shared weights
    count once, at the node that owns them.

    Operations are counted in the traced forward pass: two for a multiply-add, and one for each element of any
    other result. They describe the program that runs, so a convolution's count depends on how it is computed
    on this device. For graph data they are for one row of the node's input, be that a vertex or an edge.

    Args:
        net: a network, or a `Model`.
        x: an input of shape `(rows, ...)`, or a `jax.ShapeDtypeStruct`. Only shapes and dtypes are read.
        depth: how many levels of nested graphs to list. By default, all.

    Returns:
        A `Summary`, which prints as a table. It has `rows` by path, and the totals `parameters` and `flops`.

    Examples:
        A dense layer from 3 features to 4 has 12 weights and 4 biases, and takes 2 * 12 + 4 operations.

        >>> table = jn.summary(jn.Sequential(hidden=jn.Dense(4), head=jn.Dense(2)), np.zeros((5, 3)))
        >>> table
        node    layer  output  parameters  FLOPs per row
        x       input  (5, 3)           0              0
        hidden  Dense  (5, 4)          16             28
        head    Dense  (5, 2)          10             18
        total                          26             46
        >>> table.parameters, table.rows["head"].sources
        (26, ('hidden',))
    """
    if not isinstance(net, Layer | Model):
        raise TypeError(f"summary needs a network or a Model such as run.model, got {type(net).__name__}")
    if depth is not None:
        require_count("summary", depth=depth)
    abstract = all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x))
    x = spec(x if abstract else as_arrays(x, "x", net.columns if isinstance(net, Model) else ()))
    if isinstance(net, Layer):
        net = Model(net, *jax.eval_shape(net.init, fixed_key(), x))
    graph, model = as_graph(net)
    shapes = jax.eval_shape(lambda model, x: sweeps(None, False, model, Batch(x), fixed_key()), model, x)

    def row(node: FlatNode) -> Row:
        params, state = paths.get(model.params, node.owner), paths.get(model.state, node.owner)
        cost = row_cost(node.layer, params, state, shapes.inputs[node.path])
        count = _count(params) if node.owner == node.path else 0
        flops = 0 if cost[:2] == (1, 1) else round(cost.flops)  # `row_cost` reports no work as 1
        return Row(_label(node), node.sources, describe(shapes.activations[node.path]), count, flops)

    inputs = {
        name: Row("input", (), describe(shapes.activations[name]), 0, 0) for name in as_tuple(graph.inputs)
    }
    return Summary(inputs | {node.path: row(node) for node in outline(graph, depth)})


def _label(node: FlatNode) -> str:
    layer = unwrap(node.layer)
    label = type(layer).__name__
    if isinstance(layer, Attention) and layer.adapters:
        label += " with LowRank"
    if layer is not node.layer:
        label += " with an intervention"
    return label if node.owner == node.path else f"{label} (shares {node.owner})"


def _count(params: Tree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))
