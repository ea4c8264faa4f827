"""The one training step."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxnet.core.arrays import add_trees
from jaxnet.core.layer import Params, State, fold_name
from jaxnet.gradients.objective import Batch, Objective, Scalar, Scored, Totals
from jaxnet.training.step.devices import Devices
from jaxnet.training.step.freezing import where_frozen

Augment = Callable[[PRNGKeyArray, Batch], Batch]
Rows = Bool[Array, " rows"] | None


class Carry(NamedTuple):
    """What changes from step to step."""

    params: Params
    state: State
    optimizer: optax.OptState


@dataclass(frozen=True)
class Step:
    """Augment a batch, take the gradient, and update the parameters that are not frozen.

    Attributes:
        pieces: how many parts of the batch go through the network in turn.
        devices: share the rows of each batch.
    """

    objective: Objective
    optimizer: optax.GradientTransformation
    frozen: frozenset[str] = frozenset()
    pieces: int = 1
    augment: Augment | None = None
    devices: Devices | None = None

    def __call__(
        self,
        carry: Carry,
        batch: Batch,
        rows: Rows,
        key: PRNGKeyArray,
        mean_weights: Float[Array, " terms"] | None,
    ) -> tuple[Carry, Totals]:
        """The next carry, and the objective's totals followed by the penalty.

        Args:
            rows: marks the rows that count, where some only fill the batch.
            mean_weights: each term's mean sample weight over all the data. Dividing by the batch's own sum
                would cancel the weights in small batches.
        """
        batch = self.augmented(batch, key)

        def gradient(params: Params, objective: Objective) -> tuple[Scalar, State, Totals, Params]:
            loss, state, totals, grads = self._summed(
                objective, params, carry.state, batch, rows, key, mean_weights
            )
            loss, grads = objective.penalized(params, loss, grads)
            return loss, state, totals, where_frozen(self.frozen, jax.tree.map(jnp.zeros_like, grads), grads)

        def value(params: Params) -> Scalar:
            params = where_frozen(self.frozen, carry.params, params)
            return gradient(params, dataclasses.replace(self.objective, manual=False))[0]

        loss, state, totals, grads = gradient(carry.params, self.objective)
        updates, optimizer = self.updates(carry.params, carry.optimizer, grads, loss, value)
        params = where_frozen(self.frozen, carry.params, optax.apply_updates(carry.params, updates))
        if self.objective.penalty is not None:
            totals = jnp.append(totals, self.objective.penalty(carry.params))
        return Carry(params, where_frozen(self.frozen, carry.state, state), optimizer), totals

    def updates(
        self,
        params: Params,
        optimizer: optax.OptState,
        grads: Params,
        loss: Any,
        value: Callable[[Params], Any],
    ) -> tuple[Any, optax.OptState]:
        """What the optimiser adds. Line searches and plateau schedules need the loss; others ignore it."""
        update = optax.with_extra_args_support(self.optimizer).update
        return update(grads, optimizer, params, value=loss, grad=grads, value_fn=value)

    def augmented(self, batch: Batch, key: PRNGKeyArray) -> Batch:
        if self.augment is None:
            return batch
        result = self.augment(fold_name(key, "(augment)"), batch)
        if not isinstance(result, Batch):
            raise TypeError("augment(key, batch) must return a jn.Batch, such as batch._replace(x=new_x)")
        return result

    def _summed(
        self,
        objective: Objective,
        params: Params,
        state: State,
        batch: Batch,
        rows: Rows,
        key: PRNGKeyArray,
        mean_weights: Any,
    ) -> tuple[Scalar, State, Totals, Params]:
        """The objective's `value_and_grad`, over all pieces of the batch."""

        def divisors(scored: list[Scored]) -> list[Any]:
            return [
                s.count if mean_weights is None else s.count * mean_weights[i] for i, s in enumerate(scored)
            ]

        def piece(state: State, batch: Batch, rows: Rows, key: PRNGKeyArray, divisors: Any) -> Any:
            batch = batch if self.devices is None else self.devices.split(batch)
            return objective.value_and_grad(params, state, batch, key, rows, divisors)

        if self.pieces == 1:
            return piece(state, batch, rows, key, divisors)

        # Only the counts of this pass are used, so the compiler drops the rest of it.
        whole = divisors(objective.scored(objective.run(params, state, batch, False), batch, rows))

        def add(sums: Any, part: Any) -> tuple[Any, Any]:
            index, batch, rows = part
            loss, state, totals, grads = piece(
                sums[0], batch, rows, jax.random.fold_in(key, index), lambda _: whole
            )
            return (state, add_trees(sums[1], grads)), (loss, totals)

        parts = jax.tree.map(lambda a: a.reshape(self.pieces, -1, *a.shape[1:]), (batch, rows))
        start = state, jax.tree.map(jnp.zeros_like, params)
        (state, grads), (losses, totals) = jax.lax.scan(add, start, (jnp.arange(self.pieces), *parts))
        return losses.sum(), state, totals.sum(axis=0), grads
