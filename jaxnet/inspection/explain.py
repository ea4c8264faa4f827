"""One example's forward and backward pass, number by number."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxnet.core import paths
from jaxnet.core.layer import Context
from jaxnet.core.paths import Tree
from jaxnet.gradients.terms import Losses
from jaxnet.inspection.outline import FlatNode, require_model
from jaxnet.inspection.sample import Examined, Sample
from jaxnet.layers.activations import GELU, LeakyReLU, PReLU, ReLU, Sigmoid, SiLU, Tanh
from jaxnet.layers.dense import Dense
from jaxnet.layers.exponential_units import ELU, Softplus
from jaxnet.runtime.inputs import as_arrays, count_rows
from jaxnet.runtime.model import Model

_MOST_NUMBERS = 500
_ELEMENTWISE = ELU, GELU, LeakyReLU, PReLU, ReLU, Sigmoid, SiLU, Softplus, Tanh


def explain(model: Model, x: Any, y: Any = None, *, loss: Losses = None, mask: Any = None) -> str:
    """One row's forward and backward pass, written out so that you can check a calculation by hand.

    Dense layers and activations show their sums and products; other layers show their results. The model runs
    in evaluation mode, with a fixed key for any layer that draws. It may have up to 500 weights and values:
    for more, use `jn.trace`.

    Args:
        model: a small `Model`.
        x: one row of input, of shape `(1, ...)`.
        y: its target, if the loss takes one.
        loss: a loss, or a dict of them by output. Leave it out if there are only auxiliary losses.
        mask: of shape `(1, positions)`, true at real positions and false at padding.

    Returns:
        Text, with one line for each number.

    Examples:
        >>> params = {"out": {"w": jnp.array([[2.0], [-1.0]]), "b": jnp.array([0.5])}}
        >>> model = jn.Model(jn.Sequential(out=jn.Dense(1)), params, {})
        >>> print(jn.explain(model, [[3.0, 4.0]], [[1.0]], loss=jn.losses.half_squared_error))
        Forward
          x = [3, 4]
          out[0] = 3 * 2 + 4 * (-1) + 0.5 = 2.5
          loss = 1.125
        Backward, where 'd v' is the derivative of the loss with respect to v
          d out = [1.5]
          d out/w[0, 0] = 3 * 1.5 = 4.5
          d out/w[1, 0] = 4 * 1.5 = 6
          d out/b = [1.5]
    """
    require_model(model, "explain")
    if (rows := count_rows(x=as_arrays(x, "x", model.columns))) != 1:
        raise ValueError(f"explain follows one row, got {rows}. Pass x[:1] and y[:1]")
    seen = Examined(model, x, y, loss, mask).sample(train=False)
    count = sum(np.size(leaf) for leaf in jax.tree.leaves((model.params, seen.trace.activations)))
    if count > _MOST_NUMBERS:
        raise ValueError(
            f"explain prints up to {_MOST_NUMBERS} weights and values, and this network has {count:,}. "
            "Use jn.trace, which gives them as arrays"
        )
    inputs = [name for name in seen.trace.activations if name not in seen.trace.inputs]
    forward = [
        *(line for name in inputs for line in _values(name, seen.trace.activations[name])),
        *(line for node in seen.nodes for line in _forward(seen, node)),
        *(f"raised {name} = {_number(mean)}" for name, mean in seen.trace.raised.items()),
        f"loss = {_number(seen.trace.loss)}",
    ]
    backward = [line for node in reversed(seen.nodes) for line in _backward(seen, node)]
    title = "Backward, where 'd v' is the derivative of the loss with respect to v"
    return "\n".join(
        ["Forward", *(f"  {line}" for line in forward), title, *(f"  {line}" for line in backward)]
    )


def _forward(seen: Sample, node: FlatNode) -> Iterator[str]:
    x, y = seen.trace.inputs[node.path], seen.trace.activations[node.path]
    if _is_plain_dense(seen, node):
        params = paths.get(seen.model.params, node.owner)
        for j, column in enumerate(np.asarray(params["w"]).T):
            bias = f" + {_factor(params['b'][j])}" if "b" in params else ""
            yield f"{node.path}[{j}] = {_products(x[0], column)}{bias} = {_number(y[0, j])}"
    elif _is_elementwise(seen, node):
        for j, (before, after) in enumerate(zip(x[0], y[0], strict=True)):
            yield f"{node.path}[{j}] = {type(node.layer).__name__}({_number(before)}) = {_number(after)}"
    else:
        yield from _values(node.path, y)


def _backward(seen: Sample, node: FlatNode) -> Iterator[str]:
    x, dy, dparams = seen.trace.inputs[node.path], seen.trace.gradients[node.path], seen.trace.param_gradients
    if workings := _workings(seen, node):
        yield from (f"d {node.path}[{j}] = {text} = {_number(dy[0, j])}" for j, text in enumerate(workings))
    else:
        yield from _values(f"d {node.path}", dy)
    # A shared weight's gradient is a sum over its uses, so it is given once, at its owner, with no workings.
    if node.owner != node.path:
        return
    alone = sum(other.owner == node.owner for other in seen.nodes) == 1
    for path in sorted(seen.params(node), reverse=True):  # `w` before `b`
        if alone and _is_plain_dense(seen, node) and path.endswith("/w"):
            for (i, j), value in np.ndenumerate(dparams[path]):
                yield f"d {path}[{i}, {j}] = {_products([x[0, i]], [dy[0, j]])} = {_number(value)}"
        else:
            yield f"d {path} = {_array(dparams[path])}"


def _workings(seen: Sample, node: FlatNode) -> list[str]:
    """How each unit's gradient follows from those downstream, where one simple node reads it."""
    readers = [other for other in seen.nodes if node.path in other.sources]
    if len(readers) != 1 or not isinstance(seen.trace.activations[node.path], np.ndarray):
        return []
    (reader,) = readers
    params, dy = paths.get(seen.model.params, reader.owner), seen.trace.gradients[reader.path]
    if _is_plain_dense(seen, reader):
        factors = [(row, dy[0]) for row in np.asarray(params["w"])]
    elif _is_elementwise(seen, reader):
        cache = reader.layer.run(params, {}, seen.trace.inputs[reader.path], Context()).cache
        slopes = np.asarray(reader.layer.backward(params, cache, np.ones_like(dy))[1])
        factors = [([slope], [d]) for slope, d in zip(slopes[0], dy[0], strict=True)]
    else:
        return []
    # A node that is also an output has a further term, from the loss itself, and then these sums fall short.
    sums = [np.dot(a, b) for a, b in factors]
    complete = np.allclose(sums, seen.trace.gradients[node.path][0], rtol=1e-4, atol=1e-9)
    return [_products(a, b) for a, b in factors] if complete else []


def _is_plain_dense(seen: Sample, node: FlatNode) -> bool:
    return (
        type(node.layer) is Dense
        and node.layer.connections is None
        and seen.trace.inputs[node.path].ndim == 2
    )


def _is_elementwise(seen: Sample, node: FlatNode) -> bool:
    return type(node.layer) in _ELEMENTWISE and seen.trace.inputs[node.path].ndim == 2


def _values(name: str, tree: Tree) -> Iterator[str]:
    for part, array in paths.flatten(tree).items():
        yield f"{name}{'.' if part else ''}{part} = {_array(array[0])}"


def _products(left: Iterable[Any], right: Iterable[Any]) -> str:
    return " + ".join(f"{_factor(a)} * {_factor(b)}" for a, b in zip(left, right, strict=True))


def _array(array: Any) -> str:
    return f"[{', '.join(map(_array, array))}]" if np.ndim(array) else _number(array)


def _factor(value: Any) -> str:
    return f"({_number(value)})" if value < 0 else _number(value)


def _number(value: Any) -> str:
    return f"{float(value) + 0:.5g}"  # adding zero turns -0 into 0
