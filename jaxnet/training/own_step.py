"""A training step that the user writes."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxnet.core import paths
from jaxnet.core.arrays import spec
from jaxnet.core.config import Config
from jaxnet.core.layer import Weights
from jaxnet.core.paths import Tree
from jaxnet.gradients.objective import ROWS, Batch, Objective, RowMask, Totals, rows_of
from jaxnet.runtime.cost import Cost, program_cost
from jaxnet.runtime.model import Model
from jaxnet.runtime.user_code import Results, UserFunction, any_key
from jaxnet.training.step import Augment, Constants, TrainState, augment_functions, augmented


class Step(Config):
    """A training step of your own, which `fit` and `fit_many` take in place of a network.

    Subclass it as a frozen dataclass with three pure methods. Its state is any pytree of arrays: several
    networks' weights and their optimisers' states, say. You keep the compiled loop, the history, callbacks,
    checkpoints and devices.

    `loss=` and `metrics=` only score its model in validation. Its batches are never padded or split, and
    `run.optimizer_state` is its whole state. Training has diverged when the state, or a number with `loss` in
    its name, is not finite.

    Examples:
        This step moves a prediction halfway to the batch's mean target.

        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Halfway(jn.Step):
        ...     def init(self, key, batch):
        ...         return jnp.zeros(1)
        ...
        ...     def update(self, guess, batch, key):
        ...         gap = batch.y.mean() - guess
        ...         return guess + gap / 2, {"loss": abs(gap)}
        ...
        ...     def model(self, guess):
        ...         return jn.Model(jn.Dense(1), {"w": jnp.zeros((1, 1)), "b": guess}, {})
        >>> run = jn.fit(Halfway(), np.ones((2, 1)), np.array([6.0, 10.0]), epochs=3)
        >>> run.history["loss"].tolist(), run.model([[1.0]]).tolist()
        ([8.0, 4.0, 2.0], [[7.0]])
    """

    def init(self, key: PRNGKeyArray, batch: Batch) -> Tree:
        """The first state, for batches like this one."""
        raise NotImplementedError(f"{type(self).__name__} needs an init(key, batch) method")

    def update(self, state: Tree, batch: Batch, key: PRNGKeyArray) -> tuple[Tree, dict[str, Any]]:
        """One step on a batch, with a fresh random key.

        Returns:
            The next state, with the same shapes and dtypes, and a dict of numbers. Their means over each
            epoch make the history.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an update(state, batch, key) method")

    def model(self, state: Tree) -> Model:
        """The model that validation scores and the run returns."""
        raise NotImplementedError(f"{type(self).__name__} needs a model(state) method")


@dataclass(frozen=True)
class OwnStep(Config):
    """A user's `Step`, with the methods that `GradientStep` documents. `objective` serves for validation."""

    objective: Objective
    augment: Augment | None
    step: Step

    def start(self, state: TrainState, constants: Constants) -> TrainState:
        return state

    def __call__(
        self,
        state: TrainState,
        constants: Constants,
        batch: Batch,
        row_mask: RowMask,
        key: PRNGKeyArray,
        number: Any,
    ) -> tuple[TrainState, Totals]:
        own_state, logs = self._update(state.optimizer, augmented(self.augment, batch, key), key)
        totals = {name: jnp.mean(value) * rows_of(batch) for name, value in logs.items()}
        return TrainState({}, {}, own_state), totals | {ROWS: rows_of(batch)}

    def _update(self, state: Tree, batch: Batch, key: PRNGKeyArray) -> tuple[Tree, dict[str, Any]]:
        result = self.step.update(state, batch, key)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict) and result[1]):
            raise TypeError(
                "update must return the new state and a dict of numbers, as (state, {'loss': loss})"
            )
        old, new = (paths.flatten(spec(tree)) for tree in (state, result[0]))
        for path in old | new:
            if old.get(path) != new.get(path):
                raise TypeError(
                    f"update must return a state like the one that it got, but '{path}' was "
                    f"{old.get(path)} and is now {new.get(path)}"
                )
        return result

    def weights(self, state: TrainState) -> Weights:
        model = self.step.model(state.optimizer)
        return model.params, model.state

    def means(self, totals: Totals) -> dict[str, Any]:
        return {name: total / totals[ROWS] for name, total in totals.items() if name != ROWS}

    def losses(self, totals: Totals) -> list[Any]:
        return [total for name, total in totals.items() if "loss" in name]

    def cost(self, state: TrainState, batch: Batch) -> Cost:
        jaxpr = self.user_functions(state, batch)[-1].jaxpr
        return program_cost(jaxpr, 3 * rows_of(batch))  # a whole step costs about three forward passes

    def user_functions(self, state: TrainState, batch: Batch) -> list[UserFunction]:
        functions = augment_functions(self.augment, batch)
        batch = jax.eval_shape(lambda *given: augmented(self.augment, *given), batch, any_key())
        shapes = spec(state.optimizer), batch, any_key()
        update = UserFunction("the step", lambda given, _: Results(None, self._update(*given)), shapes)
        return [*functions, update]
