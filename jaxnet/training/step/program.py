"""The compiled loop around the step, for one network or for many at once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxnet.core.arrays import float_type, spec
from jaxnet.core.layer import Params, State, fold_name
from jaxnet.core.paths import Tree
from jaxnet.gradients.objective import Batch
from jaxnet.runtime.device import Tuning
from jaxnet.runtime.faults import all_finite
from jaxnet.training.data.feeds import Chunk
from jaxnet.training.fingerprint import compiled_once, construction, fingerprint
from jaxnet.training.step.devices import Devices
from jaxnet.training.step.step import Carry, Rows, Step


class Traits(NamedTuple):
    """What sets a member apart, as arrays, so that all members share one program."""

    seed: UInt32[np.ndarray, ""]
    settings: dict[str, Float[np.ndarray, ""]]
    mean_weights: Any
    held_rows: Int[np.ndarray, " rows"] | None


class Log(NamedTuple):
    """What a chunk of steps reports. Validation totals and weights are those at the end of each epoch."""

    totals: Float[Array, "steps columns"]
    finite: Bool[Array, ""]
    validation: Float[Array, "epochs columns"] | None = None
    weights: tuple[Params, State] | None = None


@dataclass(frozen=True)
class Layout:
    """The loop's shape.

    Attributes:
        stacked: whether arrays have a first axis of members.
        fills: whether any batch holds filler rows.
        whole: whether every batch is all of the data, in order.
        epochs: how many epochs' ends a call can record, or 0 if the host sees to them.
        keeps_weights: whether that record includes the weights.
        devices: share the members if stacked, and otherwise the rows.
    """

    stacked: bool
    fills: bool
    whole: bool
    epochs: int
    keeps_weights: bool
    devices: Devices | None
    tuning: Tuning


def training_key(seed: Any) -> PRNGKeyArray:
    """The key from which each step's is folded."""
    return fold_name(jax.random.key(seed), "(training)")


def draw(data: Batch, order: Int[Array, " rows"], layout: Layout) -> tuple[Batch, Rows]:
    if layout.whole:
        return data, None
    rows = jnp.where(order < 0, ~order, order) if layout.fills else order
    batch = jax.tree.map(
        lambda a: a.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), data
    )
    return batch, order >= 0 if layout.fills else None


class Program:
    """Compiled functions that start and advance training. Their inputs are never donated or changed.

    Attributes:
        speeds: the steps a second that earlier runs of it reached, by the sizes of their groups and data.
    """

    def __init__(self, make_step: Callable[[dict[str, Any]], Step], layout: Layout, key: Hashable) -> None:
        self.make_step, self.layout = make_step, layout
        whole = layout.devices and layout.devices.whole
        self.start = compiled_once(("start", key), self._each(self._start), out_shardings=whole).call
        shared = compiled_once(
            ("advance", key), self._each(self._advance), tuning=layout.tuning, out_shardings=whole
        )
        self._compiled, self.speeds = shared.call, shared.speeds

    def advance(self, carry: Carry, traits: Traits, chunk: Chunk, held: Batch | None) -> tuple[Carry, Log]:
        """Start a chunk of steps. The result is ready later: meanwhile the host is free."""
        cuts = np.unique([0, *chunk.ends[: self.layout.epochs], chunk.steps])
        bounds, segments = np.resize(cuts, self.layout.epochs + 2).astype(np.int32), np.int32(len(cuts) - 1)
        order = chunk.order if self.layout.stacked else chunk.order[0]
        return self._compiled(
            carry, traits, order, chunk.data, np.uint32(chunk.first), bounds, segments, held
        )

    def _each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A member's function for all members. Each has its own value of the first three arguments."""
        if not self.layout.stacked:
            return function
        split = self.layout.devices.split if self.layout.devices else lambda tree: tree

        def for_all(*args: Any) -> Any:
            return split(jax.vmap(lambda *mine: function(*mine, *args[3:]))(*split(args[:3])))

        return for_all

    def _start(self, params: Params, state: State, traits: Traits) -> Carry:
        carry = Carry(params, state, self.make_step(traits.settings).optimizer.init(params))
        # A weakly typed scalar would come back from the loop as a strong one, and compile it again.
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), carry)

    def _advance(
        self,
        carry: Carry,
        traits: Traits,
        order: Array,
        data: Batch,
        first: Array,
        bounds: Array,
        segments: Array,
        held: Batch | None,
    ) -> tuple[Carry, Log]:
        step, layout, base = self.make_step(traits.settings), self.layout, training_key(traits.seed)

        def one_step(index: Array, loop: tuple[Carry, Array]) -> tuple[Carry, Array]:
            batch, rows = draw(
                data,
                lax.dynamic_index_in_dim(order, index, keepdims=False, allow_negative_indices=False),
                layout,
            )
            key = jax.random.fold_in(base, first + index.astype(jnp.uint32))
            carry, totals = step(loop[0], batch, rows, key, traits.mean_weights)
            return carry, _record(loop[1], totals, index)

        def epoch_end(carry: Carry) -> Tree:
            batch = held if traits.held_rows is None else jax.tree.map(lambda a: a[traits.held_rows], held)
            totals = (
                None if batch is None else step.objective.exact.score(carry.params, carry.state, batch, None)
            )
            return totals, (carry.params, carry.state) if layout.keeps_weights else None

        def one_epoch(index: Array, loop: Tree) -> Tree:
            carry, totals = lax.fori_loop(bounds[index], bounds[index + 1], one_step, loop[0])
            return (carry, totals), jax.tree.map(
                lambda log, row: _record(log, row, index), loop[1], epoch_end(carry)
            )

        dtype = float_type(jax.tree.leaves(carry.params)[0])
        totals = jnp.zeros((len(order), step.objective.columns + (step.objective.penalty is not None)), dtype)
        if layout.epochs:
            room = jax.tree.map(
                lambda s: jnp.zeros((layout.epochs, *s.shape), s.dtype), jax.eval_shape(epoch_end, carry)
            )
            (carry, totals), records = lax.fori_loop(0, segments, one_epoch, ((carry, totals), room))
        else:
            (carry, totals), records = lax.fori_loop(0, bounds[1], one_step, (carry, totals)), ()
        return carry, Log(totals, all_finite((carry.params, carry.state)), *records)


def _record(log: Array, row: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(log, row.astype(log.dtype), index, 0, allow_negative_indices=False)


def find_program(
    make_step: Callable[[dict[str, Any]], Step],
    layout: Layout,
    params: Params,
    state: State,
    traits: Traits,
    batch: Batch,
) -> Program:
    """The program for this step, which is compiled already if an equal one was used before."""

    def whole_step(params: Params, state: State, traits: Traits, batch: Batch) -> Tree:
        step = make_step(traits.settings)
        carry = Carry(params, state, step.optimizer.init(params))
        scored = step.objective.exact.score(params, state, batch, None) if layout.epochs else None
        return step(carry, batch, None, jax.random.key(0), traits.mean_weights), carry, scored

    step = None if traits.settings else make_step({})
    if step is not None and step.objective.is_builtin and step.augment is None:
        # The common case, in which only the optimiser has to be recognised.
        def update(params: Params, grads: Params, loss: Array) -> Tree:
            start = step.optimizer.init(params)
            return start, step.updates(params, start, grads, loss, lambda p: jax.tree.leaves(p)[0].sum())

        loss = jax.ShapeDtypeStruct((), float_type(jax.tree.leaves(params)[0]))
        optimizer = construction(step.optimizer) or fingerprint(update, params, params, loss)
        key: Hashable = step.objective, step.frozen, step.pieces, optimizer
    else:
        key = fingerprint(whole_step, params, state, traits, batch)
    inputs = jax.tree.structure((params, state, traits, batch)), tuple(jax.tree.leaves(spec(batch)))
    return Program(make_step, layout, (key, layout, inputs))
