"""Checking that a model's arrays are those of its network."""

import jax
import jax.numpy as jnp

from jaxnet.core import paths, walk
from jaxnet.core.arrays import spec
from jaxnet.core.config import is_library_code
from jaxnet.core.errors import ShapeError, suggest
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.core.paths import Tree
from jaxnet.runtime.programs import remembered
from jaxnet.runtime.user_code import any_key, observed


@remembered
def check_weights(net: Layer, params: Params, state: State, x: Tree) -> None:
    """Refuse a missing, misnamed or misshapen array in any built-in layer, by its path."""
    problems = []

    def check(layer: Layer, params: Params, state: State, x: Tree, ctx: Context) -> None:
        if is_library_code(layer):
            expected, given = _expected(layer, spec(x)), paths.flatten(params) | paths.flatten(state)
            if expected is not None and (problem := _problem(walk.owner(net, ctx.path), expected, given)):
                problems.append(ShapeError(problem[0], ctx.path))
                if problem[1]:
                    raise ShapeError(problem[0])

    jax.eval_shape(
        lambda *args: observed(net, check).run(*args).y, params, state, x, Context(False, any_key())
    )
    if problems:  # raised after the forward pass, whose own errors about the input are likelier to be right
        raise problems[0]


@remembered
def _expected(layer: Layer, x: Tree) -> dict[str, tuple[int, ...]] | None:
    try:
        params, state = jax.eval_shape(lambda key: layer.init(key, x), any_key())
    except TypeError, ShapeError:  # an ensemble has no first weights, and bad input is refused by `forward`
        return None
    return {path: leaf.shape for path, leaf in (paths.flatten(params) | paths.flatten(state)).items()}


def _problem(owner: str, expected: dict[str, Tree], given: dict[str, Tree]) -> tuple[str, bool] | None:
    """What is wrong, and whether it is certainly the fault of the arrays."""
    for name in given:
        if name not in expected:
            return f"it has no array '{paths.join(owner, name)}'. {suggest(name, expected)}", True
    for name, shape in expected.items():
        if name not in given:
            return f"the model lacks the array '{paths.join(owner, name)}' of shape {shape}", True
        if (found := jnp.shape(given[name])) != shape:
            reason = (
                f"expected '{paths.join(owner, name)}' to have the shape {shape} for this input, got {found}"
            )
            return reason, len(found) != len(shape) or found[-1] != shape[-1]
    return None
