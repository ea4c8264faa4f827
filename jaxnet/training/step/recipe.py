"""The optimiser that `fit` uses when it is given none."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxnet.core import paths
from jaxnet.core.layer import Config

_WARM_UP = 0.2
_FEWEST_EPOCHS = 10
_FEWEST_STEPS = 3000


@dataclass(frozen=True)
class Recipe(Config):
    """AdamW with one cycle: the rate rises over the first fifth of training and then falls along a cosine.

    Attributes:
        learning_rate: the peak of the rate.
        weight_decay: shrinks weights by this times the rate in each step; biases and scales are left alone.
    """

    learning_rate: float = 0.004
    weight_decay: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise ValueError(f"Recipe: {name} must be 0 or more, got {value}")

    def build(self, steps: int) -> optax.GradientTransformation:
        """The optax optimiser for a run of this many steps."""

        def rate(step: Int[Array, ""]) -> Float[Array, ""]:
            done = jnp.minimum((step + 0.5) / float(steps), 1)
            falling = (1 + jnp.cos(jnp.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2
            return self.learning_rate * jnp.where(done < _WARM_UP, done / _WARM_UP, falling)

        return optax.adamw(rate, weight_decay=self.weight_decay, mask=paths.weights)  # pyright: ignore


def default_epochs(steps_per_epoch: int) -> int:
    """Enough passes for large data, and enough steps for small data."""
    return max(_FEWEST_EPOCHS, math.ceil(_FEWEST_STEPS / steps_per_epoch))
