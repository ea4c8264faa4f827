"""What a forward pass costs, read from its traced program without running it."""

import math
from typing import Any, NamedTuple

import jax

from jaxnet.core.arrays import with_rows
from jaxnet.core.errors import ShapeError
from jaxnet.core.layer import Layer, Params, State
from jaxnet.core.paths import Tree

_ROWS = 1024  # enough that work on the weights alone hardly counts


class Cost(NamedTuple):
    """Floating-point operations, and bytes of intermediate values, for one row."""

    flops: float
    bytes: float


_known: dict[Any, Cost] = {}


def row_cost(net: Layer, params: Params, state: State, x: Tree) -> Cost:
    leaves, structure = jax.tree.flatten(x)
    key = net, structure, *((leaf.shape[1:], leaf.dtype) for leaf in leaves)
    if (cost := _known.get(key)) is None:
        trace = jax.make_jaxpr(net.apply)
        try:
            flops, size = _measure(trace(params, state, with_rows(x, _ROWS)).jaxpr)
        except ShapeError as error:
            reason = error.reason.replace(
                f"({_ROWS},", f"({len(leaves[0])},"
            )  # the user's own number of rows
            raise ShapeError(reason, error.path) from error.__cause__
        cost = _known[key] = Cost(max(flops / _ROWS, 1), max(size / _ROWS, 1))
    return cost


def _measure(program: Any) -> tuple[float, float]:
    flops = size = 0
    for equation in program.eqns:
        inner = [getattr(p, "jaxpr", p) for p in jax.tree.leaves(equation.params)]
        for inner_flops, inner_size in (_measure(p) for p in inner if hasattr(p, "eqns")):
            flops += inner_flops * equation.params.get("length", 1)
            size += inner_size
        for out in (v.aval for v in equation.outvars if hasattr(v.aval, "shape")):
            if equation.primitive.name not in ("reshape", "broadcast_in_dim", "squeeze", "jit"):
                flops += out.size * _operations(equation)
                size += out.size * out.dtype.itemsize
    return flops, size


def _operations(equation: Any) -> float:
    """Operations for each element of the result."""
    if equation.primitive.name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        return 2 * math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    if equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        return 2 * kernel.size / kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
    return 1
