"""Integrated gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core import walk
from jaxnet.core.arrays import describe, float_type, is_float
from jaxnet.core.config import is_library_code
from jaxnet.core.errors import ShapeError, require_count
from jaxnet.core.layer import Context, Pass
from jaxnet.core.padding import without_padding
from jaxnet.core.paths import Tree
from jaxnet.inspection.intervene import intervene
from jaxnet.inspection.outline import as_graph, fixed_key, require_model
from jaxnet.inspection.outputs import Target, as_target, chosen_outputs, highest, output_count
from jaxnet.runtime.batching import concatenated, take
from jaxnet.runtime.cost import row_cost
from jaxnet.runtime.inputs import as_arrays, checked_inputs
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program

_MOST_BYTES = 2**28  # of intermediate values, for the rows and steps that run side by side


def attribute(
    model: Model,
    x: Any,
    *,
    target: Target = None,
    baseline: Any = None,
    mask: Any = None,
    steps: int = 50,
) -> Any:
    r"""How much each entry of the input adds to one output: integrated gradients.

    $$a_i = (x_i - b_i) \int_0^1 \frac{\partial y}{\partial x_i}(b + t (x - b)) \, dt$$

    A row's attributions add up to its output less the output for the baseline $b$, to within the error of
    the integral. That is taken by Gauss-Legendre quadrature, as Captum's `IntegratedGradients` does.

    Ids that go straight to an `Embedding` are attributed through their vectors, and get one value a token.

    Args:
        model: a `Model`. For classes, logits give clearer attributions than probabilities do.
        x: inputs of shape `(rows, ...)`, or a dict or tuple of them.
        target: the index of the output, or one for each row; by default each row's highest. With an output
            at each position, the last real position counts. For anything else, give a function of the
            model's outputs that returns a value for each row.
        baseline: the input that stands for no evidence, or one row or value of it. By default zeros, and for
            ids, vectors of zeros.
        mask: of shape `(rows, positions)`, true at real positions and false at padding.
        steps: the number of points at which the gradient is taken.

    Returns:
        NumPy arrays in the shape of `x`. Among several inputs, Booleans and indices such as a graph's edges
        stay as they are, and get zeros.

    Examples:
        In a linear model, an input's share is its value times its weight.

        >>> model = jn.Model(jn.Dense(1), {"w": jnp.array([[2.0], [-1.0]]), "b": jnp.ones(1)}, {})
        >>> jn.attribute(model, [[5.0, 7.0]]).round(3).tolist()
        [[10.0, -7.0]]
    """
    require_model(model, "attribute")
    require_count("attribute", steps=steps)
    points, weights = np.polynomial.legendre.leggauss(steps)
    return weighted_gradients(model, x, target, baseline, mask, (points + 1) / 2, weights / 2)


def weighted_gradients(
    model: Model, x: Any, target: Target, baseline: Any, mask: Any, points: np.ndarray, weights: np.ndarray
) -> Tree:
    """`x - baseline`, times a weighted sum of the gradients at these points of the way between them."""
    x, mask = checked_inputs(model.net, x, mask, columns=model.columns)
    baseline = None if baseline is None else _like(model, x, mask, baseline)
    net, model = as_graph(model)
    rows = len(jax.tree.leaves(x)[0])
    function, indices = as_target(target, rows)
    cost = row_cost(net, model.params, model.state, x).bytes
    # A user's function may hold an array with an entry for each row.
    divisible = function is None and is_library_code(net) and not walk.mixes_rows(net)
    size = int(np.clip(_MOST_BYTES // cost, 1, rows)) if divisible else rows
    together = max(n for n in range(1, len(points) + 1) if n == 1 or _fits(n, len(points), size * cost))
    program = Program(_attributions, (net, function))
    rule = jax.tree.map(lambda a: a.reshape(-1, together), (points, weights))
    parts = []
    for start in range(0, rows, size):
        given = _Rows(x, baseline, mask, indices)
        given = take(given, slice(start, start + size)) if divisible else given
        found, count = jax.device_get(program(model.params, model.state, given, rule))
        if given.indices is not None and not 0 <= given.indices.min() <= given.indices.max() < count:
            raise ValueError(f"the model has {count} outputs, numbered from 0, but target is {target!r}")
        parts.append(found)
    return concatenated(parts)


def _fits(together: int, steps: int, size: float) -> bool:
    return steps % together == 0 and together * size <= _MOST_BYTES


class _Rows(NamedTuple):
    x: Tree
    baseline: Tree
    mask: Tree
    indices: Any


def _like(model: Model, x: Tree, mask: Tree, baseline: Any) -> Tree:
    """The baseline in the structure and shapes of `x`."""
    if np.isscalar(baseline):
        baseline = jax.tree.map(lambda _: np.array([baseline]), x)
    baseline = as_arrays(baseline, "baseline", model.columns)
    try:
        whole = jax.tree.map(lambda a, b: np.broadcast_to(b, a.shape), x, baseline)
    except ValueError:
        raise ShapeError(
            f"expected a baseline that broadcasts to {describe(x)}, got {describe(baseline)}"
        ) from None
    return checked_inputs(model.net, whole, mask, "baseline")[0]


def _attributions(code: Any, params: Tree, state: Tree, given: _Rows, rule: Tree) -> tuple[Tree, int]:
    (net, function), (inputs, structure) = code, jax.tree.flatten(given.x)
    # Each path of an embedding, with the index of its ids among the inputs.
    embeddings = {
        path: index for index, _, path in walk.id_inputs(net, structure.unflatten(range(len(inputs))))
    }

    def run(x: Tree, vectors: dict[str, Any]) -> Pass:
        changed = intervene(Model(net, params, state), vectors).net
        return changed.run(params, state, x, Context(False, fixed_key(), given.mask))

    def with_quantities(x: Tree, quantities: dict[int, Any]) -> Tree:
        return structure.unflatten(quantities.get(index, a) for index, a in enumerate(jax.tree.leaves(x)))

    def is_quantity(index: int, array: Any) -> bool:
        """Whole numbers are quantities, unless the network needs them whole, as it does a graph's edges."""
        if is_float(array) or index in embeddings.values():
            return is_float(array)
        try:
            jax.eval_shape(lambda a: run(with_quantities(given.x, {index: a}), {}).y, array.astype(float))
        except TypeError, ValueError, IndexError:
            return False
        return array.dtype != bool or len(inputs) == 1

    varied = [index for index, array in enumerate(inputs) if is_quantity(index, array)]
    if not varied and not embeddings:
        raise ValueError(
            "ids are attributed only if they go straight to an Embedding. Prepare them outside the network"
        )

    def point_of(x: Tree) -> tuple[dict[int, Any], dict[str, Any]]:
        """What is interpolated: the inputs that are quantities, and the vectors of those that are ids."""
        numbered = enumerate(jax.tree.leaves(x))
        quantities = {index: a.astype(float_type(a)) for index, a in numbered if index in varied}
        values = dict(walk.activations(net, run(with_quantities(x, quantities), {}).cache))
        return quantities, {path: values[path] for path in embeddings}

    def done_at(point: Tree) -> Pass:
        return run(with_quantities(given.x, point[0]), point[1])

    end = point_of(given.x)
    start = jax.tree.map(jnp.zeros_like, end) if given.baseline is None else point_of(given.baseline)
    distance = jax.tree.map(jnp.subtract, end, start)
    done = done_at(end)
    indices = highest(done) if function is None and given.indices is None else given.indices

    def total(point: Tree) -> Any:
        done = done_at(point)
        return jnp.sum(function(done.y) if function else chosen_outputs(done, indices))

    gradients = _integral(jax.grad(total), start, distance, rule)
    quantities, vectors = jax.tree.map(jnp.multiply, gradients, distance)
    shares = [quantities.get(index, jnp.zeros(a.shape)) for index, a in enumerate(inputs)]
    for path, index in embeddings.items():
        shares[index] += vectors[path].reshape(*inputs[index].shape, -1).sum(axis=-1)
    return without_padding(structure.unflatten(shares), given.mask), 0 if function else output_count(done)


def _integral(gradient: Callable[[Tree], Tree], start: Tree, distance: Tree, rule: Tree) -> Tree:
    def at(share: Any, weight: Any) -> Tree:
        point = jax.tree.map(lambda a, d: (a + share * d).astype(a.dtype), start, distance)
        return jax.tree.map(lambda g: weight * g, gradient(point))

    def add(total: Tree, part: Tree) -> tuple[Tree, None]:
        return jax.tree.map(lambda t, g: t + g.sum(axis=0).astype(t.dtype), total, jax.vmap(at)(*part)), None

    return jax.lax.scan(add, jax.tree.map(lambda a: jnp.zeros(a.shape, float_type(a)), start), rule)[0]
