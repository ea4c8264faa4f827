"""A batch's gradient as the sum of its microbatches': to save memory, or to share it among a CPU's cores.

These functions stand in for `Objective.gradient`, where the plan has found that no row affects another.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxnet.core import walk
from jaxnet.core.arrays import add_trees, is_float
from jaxnet.core.context import Scoring
from jaxnet.core.layer import Context, Layer, Params, Pass, Replay, State, Wrapper
from jaxnet.core.paths import Tree
from jaxnet.gradients.freezing import where_frozen, without_frozen
from jaxnet.gradients.objective import Batch, Divisors, Gradient, Objective, RowMask, rows_of
from jaxnet.kernel.replicas import all_reduce
from jaxnet.runtime.batching import pad_rows, take
from jaxnet.training.devices import Devices
from jaxnet.training.plan import Plan


def replica_gradient(plan: Plan, frozen: frozenset[str], rank: Any, *arguments: Any) -> Gradient:
    """The replica with this `rank` takes its share of the microbatches, and all sum their results."""
    found = accumulated_gradient(plan, Devices(), *arguments, rank=rank)
    scores = jax.tree.map(jnp.float32, (found.loss, found.totals))
    (loss, totals), grads = all_reduce((scores, without_frozen(frozen, found.grads)), rank)
    return Gradient(loss, found.state, totals, where_frozen(frozen, found.grads, grads))


def accumulated_gradient(
    plan: Plan,
    devices: Devices,
    objective: Objective,
    params: Params,
    state: State,
    batch: Batch,
    key: PRNGKeyArray,
    scoring: Scoring,
    row_mask: RowMask,
    divisors: Divisors,
    rank: Any = None,
) -> Gradient:
    """The sum over all microbatches, one after the other, or over those of the replica with this `rank`."""
    count = rows_of(batch)
    size = math.ceil(count / plan.microbatches)
    width = size * plan.microbatches
    if scoring.weights is None:
        scoring = Scoring(scoring.step, jnp.ones(count), count)
    weights = jnp.pad(scoring.weights, (0, width - count))  # pyright: ignore[reportArgumentType]
    if width > count:  # microbatches have one size, so a batch that does not divide evenly is padded
        order, is_real = pad_rows(np.arange(count), width), jnp.arange(width) < count
        batch, row_mask = take(batch, order), is_real if row_mask is None else row_mask[order] & is_real
    # Each microbatch is divided by what the whole batch would be, so that their results simply add up.
    whole = objective.dry_run(params, state, batch, row_mask, divisors)
    objective = replace(objective, net=_with_draws_in_place(objective.net, plan))

    def gradient(first_row: Any) -> Gradient:
        part, own_mask, own_weights = jax.tree.map(
            lambda a: jax.lax.dynamic_slice_in_dim(a, first_row, size), (batch, row_mask, weights)
        )
        own_scoring = scoring._replace(weights=own_weights, first_row=first_row)
        part = devices.shard_rows(part)
        return objective.gradient(params, state, part, key, own_scoring, own_mask, lambda _: whole)

    def add(grads: Params, first_row: Any) -> tuple[Params, Tree]:
        found = gradient(first_row)
        return add_trees(grads, found.grads), (found.loss, found.state, found.totals)

    taken = plan.microbatches if rank is None else plan.microbatches // plan.replicas
    first = 0 if rank is None else rank * taken
    if taken == 1:
        return gradient(first * size)
    first_rows = (first + jnp.arange(taken)) * size
    grads, (losses, states, totals) = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), first_rows)
    # The mean state, written so that an array which no microbatch changed stays bit-identical.
    state = jax.tree.map(lambda a: a[0] + (a - a[:1]).mean(axis=0) if is_float(a) else a[0], states)
    return Gradient(losses.sum(), state, jax.tree.map(jnp.sum, totals), grads)


def _with_draws_in_place(net: Layer, plan: Plan) -> Layer:
    return walk.rewrite_wrapped(
        net, lambda path, layer: _InPlace(layer, plan.microbatches) if path in plan.indexed_units else layer
    )


@dataclass(frozen=True)
class _InPlace(Wrapper):
    """Runs a unit on a batch of full size, so that each row draws what it would without microbatches."""

    microbatches: int

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        if ctx.scoring is None or (first := ctx.first_row) is None:
            return self.layer.run(params, state, x, ctx)
        size = len(jax.tree.leaves(x)[0])

        def own(tree: Tree) -> Tree:
            return jax.tree.map(
                lambda a: jax.lax.dynamic_slice_in_dim(a, first, size) if jnp.ndim(a) else a, tree
            )

        copies, mask = jax.tree.map(lambda a: jnp.concatenate([a] * self.microbatches), (x, ctx.mask))
        inner = ctx.anew(mask=mask, scoring=Scoring(ctx.scoring.step))
        done = self.layer.run(params, state, copies, inner)
        ctx.aux_losses.extend(own(inner.aux_losses))
        return Pass(own(done.y), done.state, Replay(state, x, ctx), own(done.mask))

    def backward(self, params: Params, cache: Tree, dy: Tree) -> tuple[Params, Tree]:
        return Layer.backward(self, params, cache, dy)
