"""Keeping padding out of units and losses that know nothing of it."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jaxtyping import Array, Bool

from jaxnet.core import axes, causality, traces
from jaxnet.core.arrays import is_float, leading, masked, spec
from jaxnet.core.operations import Reach, is_elementwise
from jaxnet.core.paths import Tree

Mask = Bool[Array, "rows ..."]


class Positions(NamedTuple):
    """How a function treats padded axes: its reach along them, and for each output whether it keeps them."""

    reach: Reach
    kept: Tree


def map_masked(function: Callable[[Array, Mask], Any], x: Tree, mask: Tree) -> Tree:
    """`x` with `function(array, its mask)` in place of every array that has a mask."""
    return jax.tree.map(
        lambda m, part: part if m is None or part is None else function(part, m),
        mask,
        x,
        is_leaf=lambda m: m is None,
    )


def without_padding(x: Tree, mask: Tree) -> Tree:
    return map_masked(masked, x, mask)


def covers_features(x: Tree, mask: Tree) -> bool:
    """Whether the last axis of some floats is one of positions, as it is after `v[..., 0]`."""
    found = []
    map_masked(lambda array, m: found.append(is_float(array) and array.ndim == m.ndim), x, mask)
    return any(found)


def reads_last(function: Callable[..., Tree], *args: Tree) -> bool:
    """Whether a function computes anything from its last argument."""
    jaxpr = traces.trace(function, *spec(args))[0].jaxpr
    live = {v for v in jaxpr.outvars if not isinstance(v, Literal)}
    for equation in reversed(jaxpr.eqns):
        if live.intersection(equation.outvars):
            live.update(v for v in equation.invars if not isinstance(v, Literal))
    return bool(live.intersection(jaxpr.invars[-len(jax.tree.leaves(args[-1])) :]))


def positions(function: Callable[[Tree, Tree, Tree], Tree], fixed: Tree, x: Tree, mask: Tree) -> Positions:
    """Follow each padded axis through `function(fixed, x, mask)`. `kept` is None if that cannot be done."""
    shapes = [m.shape for m in jax.tree.leaves(mask)]
    reach, kept = Reach.OWN, None
    for axis in range(1, max(map(len, shapes))):
        # An input without a mask may line up with those that have one, or just happen to be as long.
        for lined_up in True, False:
            if (found := _along(axis, function, fixed, x, mask, shapes if lined_up else [])) is not None:
                break
        else:
            return _at_one_length(function, fixed, x, mask)
        outcomes, structure = jax.tree.flatten(found, is_leaf=lambda part: isinstance(part, axes.Outcome))
        reach |= axes.joint(o.reach if o.axis in (None, axis) else Reach.ALL for o in outcomes)
        here = structure.unflatten(o.axis == axis for o in outcomes)
        reach |= Reach.ALL if kept not in (None, here) else Reach.OWN
        kept = here if kept is None else jax.tree.map(min, kept, here)
    return Positions(Reach.ALL if _mixes_rows(function, fixed, x, mask) else reach, kept)


def causal(function: Callable[..., Tree], fixed: Tree, x: Tree, mask: Tree, owner: object) -> Tree | None:
    """A slower look at a function of sequences that seems to mix positions. Gives `kept` if it is causal."""
    if _mixes_rows(function, fixed, x, mask):
        return None
    shape = jax.tree.leaves(mask)[0].shape
    arguments = functools.partial(_resized, 1, fixed, x, mask, [shape])
    return causality.prove(function, arguments, shape[1], owner)


def _mixes_rows(function: Any, fixed: Tree, x: Tree, mask: Tree) -> bool:
    """Where rows affect each other, one row's padding reaches another's real positions."""
    across = _along(0, function, fixed, x, mask, [m.shape[:1] for m in jax.tree.leaves(mask)])
    return across is None or any(Reach.EARLIER in outcome.reach for outcome in axes.outcomes(across))


def _at_one_length(function: Any, fixed: Tree, x: Tree, mask: Tree) -> Positions:
    """A function that fits just this length, as `x + table` does, passes if it is elementwise in `x`."""
    jaxpr, results = traces.trace(function, *spec((fixed, x, mask)))
    shape, start = jax.tree.leaves(mask)[0].shape, len(jax.tree.leaves(fixed))
    touched = set(jaxpr.jaxpr.invars[start : start + len(jax.tree.leaves(x))])
    for e in jaxpr.jaxpr.eqns:
        if any(not isinstance(v, Literal) and v in touched for v in e.invars):
            if not is_elementwise(e):
                return Positions(Reach.ALL, None)
            touched.update(e.outvars)
    return Positions(Reach.INDEX, jax.tree.map(lambda result: result.shape[: len(shape)] == shape, results))


def _along(axis: int, function: Any, fixed: Tree, x: Tree, mask: Tree, alike: list[tuple[int, ...]]) -> Tree:
    """Follow one axis of the padded inputs, and of any other input whose shape starts as one in `alike`."""
    length = min(m.shape[axis] for m in jax.tree.leaves(mask) if m.ndim > axis) if axis else 0
    arguments = functools.partial(_resized, axis, fixed, x, mask, alike)
    # Trace at shorter lengths than the real one, since a table of positions may allow no longer ones.
    return axes.follow(function, arguments, (length - 1, length - 2) if length > 3 else (2, 3))


def _resized(
    axis: int, fixed: Tree, x: Tree, mask: Tree, alike: list[tuple[int, ...]], size: int
) -> tuple[Tree, Tree, Tree]:
    """The shapes of a function's arguments, with another size for the axis that is followed."""

    def resized(array: Any, resizes: bool) -> jax.ShapeDtypeStruct:
        shape = [n if isinstance(n, int) else 2 for n in array.shape]  # an export's rows are a symbol
        if resizes:
            shape[axis] = size
        return jax.ShapeDtypeStruct(tuple(shape), array.dtype)

    def of(array: Any) -> jax.ShapeDtypeStruct:
        return resized(array, any(len(s) > axis and array.shape[: len(s)] == s for s in alike))

    sized = map_masked(lambda array, m: resized(array, m.ndim > axis), spec(x), mask)
    masks = jax.tree.map(lambda m: resized(m, m.ndim > axis), mask)
    return spec(fixed), jax.tree.map(of, sized), masks


def with_stand_ins(x: Tree, mask: Tree) -> Tree:
    """`x` with each row's first real position in its padding. Zeros would make `v / norm(v)` NaN."""

    def filled(array: Array, mask: Mask) -> Array:
        real = mask.reshape(mask.shape[0], -1)
        flat = array.reshape(*real.shape, *array.shape[mask.ndim :])
        first = jnp.take_along_axis(flat, leading(real.argmax(1), flat), 1)
        first = jax.lax.stop_gradient(jnp.where(leading(real.any(1), flat), first, jnp.ones_like(first)))
        return jnp.where(leading(real, flat), flat, first).reshape(array.shape)

    return map_masked(filled, x, mask)


def real_first(x: Tree, mask: Bool[Array, "rows positions"], undo: bool = False) -> Tree:
    """Arrays with each row's real positions moved to its start, where they would be without padding."""
    order = jnp.argsort(~mask, axis=1, stable=True)
    order = jnp.argsort(order, axis=1) if undo else order
    return jax.tree.map(
        lambda a: jnp.take_along_axis(a, leading(order, a), 1) if a.shape[:2] == mask.shape else a, x
    )


def common(mask: Tree) -> Mask | None:
    """Where every input is real, if their masks have one shape."""
    masks = jax.tree.leaves(mask)
    if any(a.shape != b.shape for a, b in itertools.pairwise(masks)):
        return None
    return jnp.stack(masks).all(axis=0) if len(masks) > 1 else masks[0]
