"""Whether a function that changes a value treats each position by itself."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Literal

from jaxnet.core import axes, traces
from jaxnet.core.arrays import spec
from jaxnet.core.operations import CALLS, Reach, is_elementwise
from jaxnet.core.paths import Tree

Change = Callable[[Tree], Tree]

_LENGTHS = 5, 7


def is_pointwise(change: Change, value: Tree, positions: list[tuple[int, ...]], longest: int = 0) -> bool:
    """Whether it does the same at every position, from that position alone, at any length.

    Args:
        positions: for each array of the value, its axes that run over positions.
        longest: the greatest length that it will be given, if that is more than the value's own.
    """
    arrays, structure = jax.tree.flatten(spec(value))

    def is_pointwise_along(axis: int) -> bool:
        def arguments(length: int) -> tuple[Tree]:
            resized = (
                a.update(shape=(*a.shape[:axis], length, *a.shape[axis + 1 :])) if axis in own else a
                for a, own in zip(arrays, positions, strict=True)
            )
            return (structure.unflatten(resized),)

        lengths = [a.shape[axis] for a, own in zip(arrays, positions, strict=True) if axis in own]
        found = axes.follow(change, arguments, (_LENGTHS[0], max(_LENGTHS[1], longest, *lengths)))
        return found is not None and all(
            outcome == (Reach.OWN, axis if axis in own else None)
            for outcome, own in zip(axes.outcomes(found), positions, strict=True)
        )

    return all(map(is_pointwise_along, {axis for own in positions for axis in own}))


def moves_nothing(change: Change, value: Tree) -> bool:
    """Whether each entry of the result comes from that entry of the value alone, as with `h.at[:, 3].set(0)`.

    Unlike a pointwise function, it may treat positions differently and suit one length only.
    """
    jaxpr = traces.body(traces.trace(change, spec(value))[0])
    return _moves_nothing(jaxpr, set(jaxpr.invars))


def _moves_nothing(jaxpr: Any, derived: set[Any]) -> bool:
    """`derived` has the variables that are computed from the value, and gains more."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        reads = [not isinstance(v, Literal) and v in derived for v in equation.invars]
        if not any(reads):
            continue
        if name in CALLS:
            inner = traces.body(traces.inner_jaxprs(equation)[0])
            stays = _moves_nothing(inner, {v for v, read in zip(inner.invars, reads, strict=True) if read})
        elif name.startswith("scatter") or name == "dynamic_update_slice":
            stays = not any(reads[1:])
        else:
            stays = is_elementwise(equation)
        if not stays:
            return False
        derived.update(equation.outvars)
    return True
