"""Giving each of optax's optimisers what it needs, and reading its state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from jaxnet.core.arrays import is_key
from jaxnet.core.layer import Params
from jaxnet.core.paths import Tree

# What the kinds of optimiser ask for beyond the gradient. Some refuse whatever they do not use.
_EXTRAS = ("value", "grad", "value_fn"), ("value",), ("value", "grad", "value_fn", "obj_fn"), ("grad_fn",), ()
_REFUSED = {
    optax.LookaheadState: "lookahead keeps two sets of parameters, and fit trains one. For an average of the "
    "weights use average=0.99",
    contrib.DifferentiallyPrivateAggregateState: "dpsgd clips each example's own gradient, and fit "
    "only takes the batch's",
}


def _states(state: optax.OptState, kind: Any) -> list[Any]:
    """The parts of an optimiser's state that are of this kind, at any depth."""
    return [s for s in jax.tree.leaves(state, is_leaf=lambda s: isinstance(s, kind)) if isinstance(s, kind)]


def start(optimizer: optax.GradientTransformation, params: Params) -> optax.OptState:
    state = optimizer.init(params)
    for kind, reason in _REFUSED.items():
        if _states(state, kind):
            raise ValueError(f"{reason}. A jn.Step of your own can use any optimiser")
    return state


def restored(like: Tree, leaves: list[Any]) -> Tree | None:
    """A state with the shapes of `like` from its bare arrays, as files hold them. None if they do not fit."""
    shapes, structure = jax.tree.flatten(like)
    if len(shapes) != len(leaves):
        return None
    arrays = []
    for shape, array in zip(shapes, leaves, strict=True):
        if is_key(shape) and not is_key(array):
            array = jax.random.wrap_key_data(array, dtype=shape.dtype)
        elif shape.size == 1 < jnp.size(array):  # a weight that is frozen now, and needs no state
            array = jnp.zeros(shape.shape, shape.dtype)
        if jnp.shape(array) != shape.shape:
            return None
        arrays.append(array)
    return structure.unflatten(arrays)


def update(
    optimizer: optax.GradientTransformation,
    grads: Params,
    state: optax.OptState,
    params: Params,
    loss: Any,
    loss_at: Callable[[Params], Any],
) -> tuple[Any, optax.OptState]:
    """What the optimiser adds to the parameters, and its new state."""
    known = {"value": loss, "grad": grads, "value_fn": loss_at, "obj_fn": loss_at}
    known["grad_fn"] = lambda params, _: jax.grad(loss_at)(params)
    if type(optimizer) is optax.GradientTransformation:
        optimizer = optax.with_extra_args_support(optimizer)
    errors = []
    for names in _EXTRAS:  # an optimiser does not tell which it needs, so each set is tried
        try:
            extras = {name: known[name] for name in names}
            return optimizer.update(grads, state, params, **extras)
        except (TypeError, ValueError, AttributeError, AssertionError) as error:
            errors.append(error)
    raise ValueError(
        f"the optimizer cannot be given what it needs: {errors[0]}. fit offers it the gradient, "
        "the parameters and the loss. A jn.Step of your own can give it anything"
    ) from errors[0]


def result(state: optax.OptState, params: Tree) -> Params:
    """The parameters to use. A schedule-free optimiser takes its gradients at another point."""

    def absent(part: Tree) -> bool:
        return isinstance(part, optax.MaskedNode)

    for own in _states(state, contrib.ScheduleFreeState):
        params = jax.tree.map(
            lambda z, p, own=own: p if absent(z) else contrib.schedule_free_eval_params(own._replace(z=z), p),
            own.z,
            params,
            is_leaf=absent,
        )
    return params


def skips_bad_batches(state: optax.OptState) -> bool:
    """Whether the optimiser was chosen to go on after a gradient that is not finite."""
    skipping = any(jax.tree.leaves(own.skip_state) for own in _states(state, optax.MultiStepsState))
    return skipping or bool(_states(state, optax.ApplyIfFiniteState | optax.ZeroNansState))
