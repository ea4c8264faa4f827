"""What a forward pass costs, read from its jaxpr without running it."""

import math
from typing import Any, NamedTuple

import jax

from jaxnet.core import traces
from jaxnet.core.arrays import spec, with_rows
from jaxnet.core.layer import Layer, Params, State
from jaxnet.core.paths import Tree
from jaxnet.kernel.primitive import contract_p
from jaxnet.runtime.programs import remembered
from jaxnet.runtime.user_code import any_key

_ROWS = 1024  # enough that work on the weights alone hardly counts


class Cost(NamedTuple):
    """One row's operations and bytes of intermediate values, the number of weights, and the row's size."""

    flops: float
    bytes: float
    weights: int = 0
    input_bytes: float = 0


def row_cost(net: Layer, params: Params, state: State, x: Tree) -> Cost:
    try:
        return _cost(net, params, state, with_rows(x, _ROWS))
    except Exception:  # the network may need a fixed number of rows; any other error recurs below
        pass
    return _cost(net, params, state, spec(x))


@remembered
def _cost(net: Layer, params: Params, state: State, x: Tree) -> Cost:
    jaxpr, _ = traces.trace(lambda key, *args: net.apply(*args, key=key), any_key(), params, state, x)
    rows = max(leaf.shape[0] for leaf in jax.tree.leaves(x))
    return program_cost(jaxpr, rows)._replace(
        weights=sum(array.size for array in jax.tree.leaves(params)),
        input_bytes=sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(x)) / rows,
    )


def program_cost(jaxpr: Any, rows: int) -> Cost:
    flops, size = _measure(traces.body(jaxpr))
    return Cost(max(flops / rows, 1), max(size / rows, 1))


def _measure(jaxpr: Any) -> tuple[float, float]:
    flops = size = 0
    for equation in jaxpr.eqns:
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
    if equation.primitive is contract_p:
        finish = len(equation.invars) - 2 + equation.params["rectify"]
        return 2 * equation.params["form"].products / equation.outvars[0].aval.size + finish
    if equation.primitive.name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        return 2 * math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    if equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        return 2 * kernel.size / kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
    return 1
