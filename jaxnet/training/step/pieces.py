"""A batch's gradient, taken piece by piece: to save memory, or to suit a CPU's cores and cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxnet.core import walk
from jaxnet.core.arrays import add_trees, is_float
from jaxnet.core.context import Scoring
from jaxnet.core.layer import Context, Layer, Params, Pass, Replay, State, Wrapper
from jaxnet.core.operations import Reach
from jaxnet.core.paths import Tree
from jaxnet.gradients.objective import Batch, Gradient, Objective, Rows, Scored
from jaxnet.runtime.calls import Call
from jaxnet.training.step.devices import Devices


def in_pieces(
    objective: Objective,
    pieces: int,
    first: Any,
    taken: int,
    devices: Devices,
    params: Params,
    state: State,
    batch: Batch,
    key: PRNGKeyArray,
    scoring: Scoring,
    rows: Rows,
    divisors: Callable[[list[Scored]], list[Any]],
) -> Gradient:
    """What `objective.gradient` gives, if rows do not affect each other.

    Args:
        first, taken: the first piece to take, and how many. The results of all add up to the batch's.
    """
    count = len(jax.tree.leaves(batch)[0])
    size = math.ceil(count / pieces)
    if scoring.weights is None:
        scoring = Scoring(scoring.step, jnp.ones(count), count)
    weights = jnp.pad(scoring.weights, (0, size * pieces - count))  # pyright: ignore[reportArgumentType]
    if size * pieces > count:
        places = jnp.arange(size * pieces)
        batch = jax.tree.map(lambda a: a[places % count], batch)
        rows = places < count if rows is None else rows[places % count] & (places < count)
    # Only the counts of this pass are used, so the compiler drops the rest of it.
    done = objective.net.run(params, state, batch.x, Context(False, key, batch.mask))
    whole = divisors(objective.scored(done, batch, rows, scoring.step))

    def gradient(first_row: Any) -> Gradient:
        piece, counted, own_weights = jax.tree.map(
            lambda a: jax.lax.dynamic_slice_in_dim(a, first_row, size), (batch, rows, weights)
        )
        part = scoring._replace(weights=own_weights, first_row=first_row)
        return objective.gradient(params, state, devices.split(piece), key, part, counted, lambda _: whole)

    def add(grads: Params, first_row: Any) -> tuple[Params, Tree]:
        found = gradient(first_row)
        return add_trees(grads, found.grads), found[:3]

    if taken == 1:
        return gradient(first * size)
    first_rows = (first + jnp.arange(taken)) * size
    grads, (losses, states, totals) = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), first_rows)
    state = jax.tree.map(lambda a: a[0] + (a - a[:1]).mean(axis=0) if is_float(a) else a[0], states)
    return Gradient(losses.sum(), state, jax.tree.map(jnp.sum, totals), grads)


def drawing_units(calls: list[Call], pieces: int, rows: int) -> frozenset[str]:
    """The paths of the units that draw for each row. Code that cannot run in pieces is refused."""
    size, drawing = math.ceil(rows / pieces), set()
    for call in calls:
        reach = call.reach([rows, size, size * pieces])
        if reach and (reach != Reach.INDEX or call.path is None):
            raise ValueError(
                f"accumulate={pieces} would change the result, since in {call.name} a row's value depends on "
                "the other rows of its batch or on their number. Leave accumulate out, and save memory with "
                "jn.Remat or a smaller batch_size"
            )
        drawing |= {call.path} if reach else set()
    return frozenset(drawing)


def drawing_in_place(net: Layer, drawing: frozenset[str], pieces: int) -> Layer:
    return walk.rewrite(net, lambda path, layer: _InPlace(layer, pieces) if path in drawing else layer)


@dataclass(frozen=True)
class _InPlace(Wrapper):
    """Runs a unit that draws for each row on a batch of full size, in which the piece has its own place."""

    pieces: int

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        if ctx.scoring is None or (first := ctx.first_row) is None:
            return self.layer.run(params, state, x, ctx)
        size = len(jax.tree.leaves(x)[0])

        def own(tree: Tree) -> Tree:
            return jax.tree.map(
                lambda a: jax.lax.dynamic_slice_in_dim(a, first, size) if jnp.ndim(a) else a, tree
            )

        copies, mask = jax.tree.map(lambda a: jnp.concatenate([a] * self.pieces), (x, ctx.mask))
        inner = ctx.anew(mask=mask, scoring=Scoring(ctx.scoring.step))
        done = self.layer.run(params, state, copies, inner)
        ctx.aux_losses.extend(own(inner.aux_losses))
        return Pass(own(done.y), done.state, Replay(state, x, ctx), own(done.mask))

    def backward(self, params: Params, cache: Tree, dy: Tree) -> tuple[Params, Tree]:
        return Layer.backward(self, params, cache, dy)
