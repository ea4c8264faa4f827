"""One update of the weights. It knows nothing of cores, devices or the loop around it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from jaxnet.core import paths
from jaxnet.core.arrays import is_float, spec
from jaxnet.core.config import Config, is_library_code
from jaxnet.core.context import fold_name
from jaxnet.core.layer import Params, State, Weights
from jaxnet.core.operations import Reach
from jaxnet.core.paths import Tree
from jaxnet.gradients import optimizers
from jaxnet.gradients.freezing import where_frozen, without_frozen
from jaxnet.gradients.objective import (
    AUXILIARY,
    PENALTY,
    Batch,
    Gradient,
    Objective,
    RowMask,
    Scored,
    Totals,
    weight_sums,
)
from jaxnet.runtime.cost import Cost, row_cost
from jaxnet.runtime.user_code import Results, UserFunction, any_key
from jaxnet.training import recipe
from jaxnet.training.recipe import Recipe, Scaling

Augment = Callable[[PRNGKeyArray, Batch], Batch]
TakeGradient = Callable[..., Gradient]
"""`Objective.gradient`, or a function of the same arguments that gives the same result in another way."""

STEPS = "(steps)"
TRACKED = "(tracked)"
"""The prefix of what a step logs for `step_history` alone: such values are not summed over epochs."""


class Update(NamedTuple):
    """What `track` is given: the parameters before a step, their gradients, and what is added to them."""

    params: Params
    grads: Params
    updates: Params


Track = Callable[[Update], Mapping[str, Any]]


class TrainState(NamedTuple):
    """What changes from step to step. A user's own step keeps everything in `optimizer`.

    Attributes:
        average, averaged_steps: the running average of the weights, and how many steps it has seen.
    """

    params: Params
    state: State
    optimizer: Tree = None
    average: Weights | None = None
    averaged_steps: Any = None

    @property
    def weight_bytes(self) -> int:
        weights = (self.params, self.state) if self.params else self.optimizer
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(weights))


class Constants(NamedTuple):
    """What stays the same all through a run. They are arrays, so that runs share their compiled programs.

    Attributes:
        seed: that of the order of rows and of all other draws in training.
        steps_before: the steps that earlier runs have made, if this one goes on from them.
        schedule_steps: how many steps a `Recipe` spans.
        settings: the numbers that a sweep varies.
        mean_weights: each term's mean sample weight over all the data, and last a whole row's. Dividing by
            a batch's own total would cancel the weights in small batches, so that is done only without these.
        scaling: the data's units, for a `Recipe`.
    """

    seed: Any
    steps_before: Any
    schedule_steps: Any
    settings: dict[str, Any]
    mean_weights: Any
    scaling: Scaling

    def key(self) -> PRNGKeyArray:
        """The key from which each step's is folded."""
        return fold_name(jax.random.key(self.seed), "(training)")


@dataclass(frozen=True)
class GradientStep(Config):
    """Augment a batch, take the gradient, and update the parameters that are not frozen.

    Attributes:
        frozen: the paths of the arrays that stay as they are.
        average: the decay of a running average of the weights.
    """

    objective: Objective
    augment: Augment | None
    optimizer: optax.GradientTransformation | Recipe
    frozen: frozenset[str] = frozenset()
    average: float | None = None
    track: Track | None = None

    def start(self, state: TrainState, constants: Constants) -> TrainState:
        """The state with whatever it still lacks: new weights have no optimiser's state and no average."""
        optimizer = self._built(constants)
        if state.optimizer is None:
            params = recipe.rescaled(constants.scaling, state.params)
            state = TrainState(params, state.state, optimizers.start(optimizer, self._trainable(params)))
        else:
            fresh = jax.eval_shape(lambda p: optimizers.start(optimizer, p), self._trainable(state.params))
            state = state._replace(optimizer=_fitting(state.optimizer, fresh))
        if not self.average:
            return state._replace(average=None, averaged_steps=None)
        if state.average:
            return state
        return state._replace(average=(self._trainable(state.params), state.state), averaged_steps=0.0)

    def __call__(
        self,
        state: TrainState,
        constants: Constants,
        batch: Batch,
        row_mask: RowMask,
        key: PRNGKeyArray,
        number: Any,
        take_gradient: TakeGradient = Objective.gradient,
        take_loss: TakeGradient = Objective.gradient,
    ) -> tuple[TrainState, Totals]:
        """Take the step with this `number`, on a batch whose real rows `row_mask` marks.

        Args:
            take_gradient: is called once, for the update.
            take_loss: is called as often as the optimiser asks for the loss, as a line search does.
        """
        batch, means = augmented(self.augment, batch, key), constants.mean_weights
        # Weights that are scaled to raw features, such as calendar years, need float32 even under bfloat16.
        objective = replace(self.objective, exact=frozenset(constants.scaling))
        row_mean = None if means is None else means[-1]
        scoring = objective.scoring(state.params, state.state, batch, row_mask, number, row_mean)

        def divisors(scored: list[Scored]) -> list[Any]:
            if means is None:
                return weight_sums(scored)
            return [s.count * means[index] for index, s in enumerate(scored)]

        def gradient(take: TakeGradient, objective: Objective, params: Params) -> Gradient:
            found = take(objective, params, state.state, batch, key, scoring, row_mask, divisors)
            return objective.penalized(params, found)

        def loss_at(trainable: Params) -> Any:
            params = where_frozen(self.frozen, state.params, trainable)
            return gradient(take_loss, replace(objective, manual=False), params).loss

        found = gradient(take_gradient, objective, state.params)
        trainable, grads = self._trainable(state.params), self._trainable(found.grads)
        updates, optimizer = optimizers.update(
            self._built(constants), grads, state.optimizer, trainable, found.loss, loss_at
        )
        new, totals = self._updated(state, found, updates, optimizer)
        logged = {} if self.track is None else tracked(self.track, Update(state.params, grads, updates))
        if isinstance(self.optimizer, Recipe):
            before = constants.steps_before.astype(jnp.int32)
            if "learning_rate" in logged:
                raise ValueError("track gives 'learning_rate', which step_history uses already. Rename it")
            logged["learning_rate"] = self.optimizer.rate(number, constants.schedule_steps, before)
        return new, totals | {TRACKED + name: value for name, value in logged.items()}

    def _updated(
        self, old: TrainState, found: Gradient, updates: Params, optimizer: optax.OptState
    ) -> tuple[TrainState, Totals]:
        trainable = optax.apply_updates(self._trainable(old.params), updates)
        state = where_frozen(self.frozen, old.state, found.state)
        totals = found.totals | ({STEPS: 1} if PENALTY in found.totals else {})
        if optimizers.skips_bad_batches(optimizer):  # then a bad one shows in neither state nor history
            skipped = old.state, jax.tree.map(jnp.zeros_like, totals)
            state, totals = optax.tree.where(jnp.isfinite(found.loss), (state, totals), skipped)
        new = TrainState(where_frozen(self.frozen, old.params, trainable), state, optimizer)
        if old.average:
            steps, latest = old.averaged_steps + 1, (optimizers.result(optimizer, trainable), state)
            new = new._replace(average=self._averaged(old.average, latest, steps), averaged_steps=steps)
        return new, totals

    def _averaged(self, old: Weights, new: Weights, steps: Any) -> Weights:
        """The exponential average of so many steps, in which the weights from before them have no part."""
        assert self.average
        rate = (1 - self.average) / -jnp.expm1(steps * jnp.log1p(self.average - 1))
        return jax.tree.map(lambda a, b: (a + rate * (b - a)).astype(a.dtype) if is_float(a) else b, old, new)

    def _trainable(self, params: Params) -> Params:
        return without_frozen(self.frozen, params)

    def _built(self, constants: Constants) -> optax.GradientTransformation:
        """The optimiser. A `Recipe` needs the run's length and the data's units to become one."""
        if not isinstance(self.optimizer, Recipe):
            return self.optimizer
        adamw = self.optimizer.build(constants.schedule_steps, constants.steps_before.astype(jnp.int32))
        return recipe.standardized(adamw, constants.scaling)

    def weights(self, state: TrainState) -> Weights:
        """The weights that are validated and returned."""
        params, rest = state.average or (optimizers.result(state.optimizer, state.params), state.state)
        return where_frozen(self.frozen, state.params, params), rest

    def means(self, totals: Totals) -> dict[str, Any]:
        """The history's entries, from totals that are summed over epochs."""
        penalty = {"penalty": totals[PENALTY] / totals[STEPS]} if PENALTY in totals else {}
        return self.objective.means(totals) | penalty

    def losses(self, totals: Totals) -> list[Any]:
        """The totals that must stay finite."""
        names = AUXILIARY, *(term.name("loss") for term in self.objective.terms)
        return [totals[name] for name in names if name in totals]

    def cost(self, state: TrainState, batch: Batch) -> Cost:
        """The cost of one row's forward pass."""
        return row_cost(self.objective.net, state.params, state.state, batch.x)

    def user_functions(self, state: TrainState, batch: Batch) -> list[UserFunction]:
        """The user's own code in a step on arrays of these shapes."""
        functions = augment_functions(self.augment, batch)
        if self.augment is not None:
            batch = jax.eval_shape(lambda *given: augmented(self.augment, *given), batch, any_key())
        functions += self.objective.user_functions(state.params, state.state, batch, train=True)
        if not (isinstance(self.optimizer, Recipe) or is_library_code(self.optimizer)):
            functions.append(optimizer_function(self.optimizer, state.params))
        if (track := self.track) is not None:
            trainable = jax.eval_shape(self._trainable, state.params)
            shapes = Update(spec(state.params), trainable, trainable)
            functions.append(UserFunction("track", lambda u, _: Results(None, tracked(track, u)), shapes))
        return functions


def _fitting(given: Tree, fresh: Tree) -> Tree:
    """An earlier run's optimiser state in the form of a fresh one. From a file it is a list of arrays."""
    if jax.tree.map(jnp.shape, given) == jax.tree.map(jnp.shape, fresh):
        return given
    if isinstance(given, list) and (state := optimizers.restored(fresh, given)) is not None:
        return state
    raise ValueError(
        "this run's optimizer state does not fit this optimizer, or other weights are frozen. "
        "Give the same ones, or pass run.model to start the optimizer afresh"
    )


def tracked(track: Track, update: Update) -> dict[str, Any]:
    """The numbers that the user's `track` gives, with those in nested dicts named by their paths."""
    if not isinstance(found := track(update), Mapping):
        raise TypeError('track must return a dict of numbers, such as {"norm": optax.tree.norm(step.grads)}')
    values = {name: jnp.asarray(value) for name, value in paths.flatten(dict(found)).items()}
    for name, value in values.items():
        if value.size != 1 or jnp.iscomplexobj(value):
            raise TypeError(
                f"track gives '{name}' as {value.dtype}{list(value.shape)}, but each value must be one real "
                "number. Take its mean or norm, or give each number a name"
            )
    return {name: value.reshape(()) for name, value in values.items()}


def augmented(augment: Augment | None, batch: Batch, key: PRNGKeyArray) -> Batch:
    """The batch after the user's `augment`. Whatever that leaves out, such as the weights, is kept."""
    if augment is None:
        return batch
    new = augment(fold_name(key, "(augment)"), batch)
    if not isinstance(new, Batch):
        raise TypeError("augment(key, batch) must return a jn.Batch, such as batch._replace(x=new_x)")
    return Batch(*(old if part is None else part for part, old in zip(new, batch, strict=True)))


def augment_functions(augment: Augment | None, batch: Batch) -> list[UserFunction]:
    if augment is None:
        return []
    function = UserFunction(
        "augment",
        lambda key, batch: Results(augmented(augment, batch, key)),
        any_key(),
        spec(batch),
        trials=8,  # it is the likeliest to toss a coin in Python
    )
    new = jax.eval_shape(lambda *given: augment(*given), function.fixed, function.rows)
    for name in ("sample_weight", "mask") if isinstance(new, Batch) else ():
        dropped = getattr(new, name) is None and getattr(batch, name) is not None
        if dropped and function.reach([2]) == Reach.ALL:
            raise ValueError(
                f"augment mixes or moves rows but returns no {name}, so the batch's own would not "
                f"line up with them. Treat batch.{name} as you treat the rows, and return it"
            )
    return [function]


def optimizer_function(optimizer: optax.GradientTransformation, params: Params) -> UserFunction:
    """An optimiser's start and first update, for tracing. A sum of weights stands in for the loss."""

    def loss(params: Params) -> Any:
        return jax.tree.leaves(params)[0].sum()

    def update(params: Params, _: None) -> Results:
        state = optimizers.start(optimizer, params)
        return Results(None, (state, optimizers.update(optimizer, params, state, params, loss(params), loss)))

    return UserFunction("the optimizer", update, spec(params))
