"""The training step."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from jaxnet.core.arrays import is_float, spec
from jaxnet.core.config import Config, is_library_code
from jaxnet.core.context import fold_name
from jaxnet.core.layer import Params
from jaxnet.core.operations import Reach
from jaxnet.gradients.objective import AUXILIARY, PENALTY, Batch, Gradient, Objective, Rows, Scored, Totals
from jaxnet.kernel.replicas import all_reduce
from jaxnet.runtime import tuning
from jaxnet.runtime.calls import Call, Results, any_key, apart
from jaxnet.runtime.cost import Cost, row_cost
from jaxnet.training.options import Augment
from jaxnet.training.step import optimizers, units
from jaxnet.training.step.carry import Carry, Traits, Weights
from jaxnet.training.step.devices import Devices
from jaxnet.training.step.freezing import where_frozen, without_frozen
from jaxnet.training.step.pieces import drawing_in_place, drawing_units, in_pieces
from jaxnet.training.step.recipe import Recipe

STEPS = "(steps)"


@dataclass(frozen=True)
class BaseStep(Config):
    """What the loop needs of a step.

    Attributes:
        objective: scores the weights in validation.
        devices: share the rows of each batch.
    """

    objective: Objective
    augment: Augment | None
    devices: Devices

    def start(self, carry: Carry, traits: Traits) -> Carry:
        """The carry with whatever it still lacks."""
        return carry

    def __call__(
        self, carry: Carry, batch: Batch, rows: Rows, key: PRNGKeyArray, number: Any, traits: Traits
    ) -> tuple[Carry, Totals]:
        """Take the step with this `number`, on a batch of which these `rows` count."""
        raise NotImplementedError

    def weights(self, carry: Carry) -> Weights:
        """The weights that are validated and returned."""
        raise NotImplementedError

    def means(self, totals: Totals) -> dict[str, Any]:
        """The history's entries, from totals that are summed over epochs."""
        raise NotImplementedError

    def losses(self, totals: Totals) -> list[Any]:
        """The totals that must stay finite."""
        raise NotImplementedError

    def calls(self, carry: Carry, batch: Batch) -> list[Call]:
        """The user's own code in the step."""
        if self.augment is None:
            return []
        call = Call(
            "augment",
            lambda key, batch: Results(self.augmented(batch, key)),
            any_key(),
            spec(batch),
            trials=8,
        )
        new = jax.eval_shape(lambda *given: self.augment(*given), call.fixed, call.rows)  # pyright: ignore
        for name in ("sample_weight", "mask") if isinstance(new, Batch) else ():
            if (
                getattr(new, name) is None
                and getattr(batch, name) is not None
                and call.reach([2]) == Reach.ALL
            ):
                raise ValueError(
                    f"augment mixes or moves rows but returns no {name}, so the batch's own would not "
                    f"line up with them. Treat batch.{name} as you treat the rows, and return it"
                )
        return [call]

    def cost(self, carry: Carry, batch: Batch) -> Cost:
        """The cost of one row's forward pass."""
        raise NotImplementedError

    def suited(
        self, calls: list[Call], cost: Cost, carry: Carry, rows: int, devices: Devices, alone: bool
    ) -> "BaseStep":
        """The step as it runs best on batches of this many rows, `alone` on the machine or in a sweep."""
        return self

    def at(self, settings: dict[str, Any]) -> "BaseStep":
        """The step for a sweep's numbers."""
        return self

    def augmented(self, batch: Batch, key: PRNGKeyArray) -> Batch:
        if self.augment is None:
            return batch
        new = self.augment(fold_name(key, "(augment)"), batch)
        if not isinstance(new, Batch):
            raise TypeError("augment(key, batch) must return a jn.Batch, such as batch._replace(x=new_x)")
        return Batch(*(old if part is None else part for part, old in zip(new, batch, strict=True)))


@dataclass(frozen=True)
class GradientStep(BaseStep):
    """Augment a batch, take the gradient, and update the parameters that are not frozen.

    Attributes:
        pieces: how many parts of the batch go through the network by themselves.
        cores: how many of the CPU's cores share those pieces, each in its own copy of the program.
        average: the decay of a running average of the weights.
        drawing: the user's units that draw for each row, if there are pieces.
    """

    optimizer: optax.GradientTransformation | Recipe
    frozen: frozenset[str] = frozenset()
    pieces: int = 1
    average: float | None = None
    drawing: frozenset[str] = frozenset()
    cores: int = 1

    def start(self, carry: Carry, traits: Traits) -> Carry:
        if carry.optimizer is None:
            params = units.rescaled(traits.units, carry.params)
            state = optimizers.start(self.built(traits), without_frozen(self.frozen, params))
            carry = Carry(params, carry.state, state)
        else:
            fresh = jax.eval_shape(
                partial(optimizers.start, self.built(traits)), without_frozen(self.frozen, carry.params)
            )
            if jax.tree.map(jnp.shape, fresh) != jax.tree.map(jnp.shape, carry.optimizer):
                raise ValueError(
                    "this run's optimizer state does not fit this optimizer, or other weights are frozen. "
                    "Give the same ones, or pass run.model to start the optimizer afresh"
                )
        first = without_frozen(self.frozen, carry.params), carry.state
        return carry._replace(average=(carry.average or first) if self.average else None)

    def __call__(
        self, carry: Carry, batch: Batch, rows: Rows, key: PRNGKeyArray, number: Any, traits: Traits
    ) -> tuple[Carry, Totals]:
        batch, means = self.augmented(batch, key), traits.mean_weights
        scoring = self.objective.scoring(
            carry.params, carry.state, batch, rows, number, 1 if means is None else means[-1]
        )

        def divisors(scored: list[Scored]) -> list[Any]:
            return [s.count if means is None else s.count * means[index] for index, s in enumerate(scored)]

        def gradient(params: Params, objective: Objective, seat: Any = None) -> Gradient:
            # Weights that carry the data's units, as for years, need all their digits.
            objective = replace(objective, exact=frozenset(traits.units))
            arguments = params, carry.state, self.devices.split(batch), key, scoring, rows, divisors
            if self.pieces == 1:
                return objective.penalized(params, objective.gradient(*arguments))
            objective = replace(objective, net=drawing_in_place(objective.net, self.drawing, self.pieces))
            each = self.pieces // self.cores
            first, taken = (0, self.pieces) if seat is None else (seat * each, each)
            found = in_pieces(objective, self.pieces, first, taken, self.devices, *arguments)
            return objective.penalized(params, found if seat is None else self._of_all_cores(found, seat))

        def loss_at(free: Params) -> Any:
            return gradient(
                where_frozen(self.frozen, carry.params, free), replace(self.objective, manual=False)
            ).loss

        loss, state, totals, grads = gradient(carry.params, self.objective, traits.seat)
        free, grads = without_frozen(self.frozen, carry.params), without_frozen(self.frozen, grads)
        updates, optimizer = optimizers.update(
            self.built(traits), grads, carry.optimizer, free, loss, loss_at
        )
        free, state = optax.apply_updates(free, updates), where_frozen(self.frozen, carry.state, state)
        totals |= {STEPS: 1} if PENALTY in totals else {}
        if optimizers.skips_bad_batches(optimizer):  # then it leaves no trace in the state or the history
            skipped = carry.state, jax.tree.map(jnp.zeros_like, totals)
            state, totals = optax.tree.where(jnp.isfinite(loss), (state, totals), skipped)
        average = carry.average and self._averaged(
            carry.average, (optimizers.result(optimizer, free), state), number
        )
        return Carry(where_frozen(self.frozen, carry.params, free), state, optimizer, average), totals

    def _of_all_cores(self, found: Gradient, seat: Any) -> Gradient:
        scores = jax.tree.map(jnp.float32, (found.loss, found.totals))
        (loss, totals), grads = all_reduce((scores, without_frozen(self.frozen, found.grads)), seat)
        return Gradient(loss, found.state, totals, where_frozen(self.frozen, found.grads, grads))

    def _averaged(self, old: Weights, new: Weights, number: Any) -> Weights:
        """The exponential average of all steps so far, in which the first weights have no part."""
        assert self.average
        rate = (1 - self.average) / -jnp.expm1((number + 1) * jnp.log1p(self.average - 1))
        return jax.tree.map(lambda a, b: (a + rate * (b - a)).astype(a.dtype) if is_float(a) else b, old, new)

    def built(self, traits: Traits) -> optax.GradientTransformation:
        """The optimiser. A `Recipe` needs the run's length and the data's units to become one."""
        if isinstance(self.optimizer, Recipe):
            return units.in_units(
                self.optimizer.build(traits.steps, traits.before.astype(jnp.int32)), traits.units
            )
        return self.optimizer

    def weights(self, carry: Carry) -> Weights:
        params, state = carry.average or (optimizers.result(carry.optimizer, carry.params), carry.state)
        return where_frozen(self.frozen, carry.params, params), state

    def means(self, totals: Totals) -> dict[str, Any]:
        penalty = {"penalty": totals[PENALTY] / totals[STEPS]} if PENALTY in totals else {}
        return self.objective.means(totals) | penalty

    def losses(self, totals: Totals) -> list[Any]:
        names = AUXILIARY, *(term.name("loss") for term in self.objective.terms)
        return [totals[name] for name in names if name in totals]

    def calls(self, carry: Carry, batch: Batch) -> list[Call]:
        calls = super().calls(carry, batch)
        if self.augment is not None:
            batch = jax.eval_shape(self.augmented, batch, any_key())
        calls += self.objective.calls(carry.params, carry.state, batch, train=True)
        if isinstance(self.optimizer, Recipe) or is_library_code(self.optimizer):
            return calls
        return [*calls, optimizer_call(self.optimizer, carry.params)]

    def cost(self, carry: Carry, batch: Batch) -> Cost:
        return row_cost(self.objective.net, carry.params, carry.state, batch.x)

    def suited(
        self, calls: list[Call], cost: Cost, carry: Carry, rows: int, devices: Devices, alone: bool
    ) -> "GradientStep":
        scored = [call for call in calls if call.name != "augment"]
        if self.pieces > 1:
            return replace(
                self, pieces=min(self.pieces, rows), drawing=drawing_units(scored, self.pieces, rows)
            )
        if carry.state or devices.mesh:
            return self
        cores = tuning.cores(cost, carry.params, rows) if alone else 1
        pieces = cores * tuning.turns(cost, math.ceil(rows / cores))
        size = math.ceil(rows / pieces)
        if pieces == 1 or any(call.has_effects() for call in calls) or not apart(scored, [rows, size]):
            return self
        return replace(self, pieces=pieces, cores=cores)


def optimizer_call(optimizer: optax.GradientTransformation, params: Params) -> Call:
    def update(params: Params, _: None) -> Results:
        state, first = optimizers.start(optimizer, params), lambda p: jax.tree.leaves(p)[0].sum()
        return Results(
            None, (state, optimizers.update(optimizer, params, state, params, first(params), first))
        )

    return Call("the optimizer", update, spec(params))
