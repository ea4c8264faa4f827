"""Penalties on weights. Biases, scales and slopes are left alone.

A penalty is the negative logarithm of a prior. It is added to the mean loss, so with n examples and a
negative log-likelihood as the loss, training finds the maximum a posteriori (MAP) weights.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxnet.core import paths
from jaxnet.core.layer import Config, Params

Weights = Float[Array, "..."]


@dataclass(frozen=True)
class Penalty(Config):
    strength: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.strength, int | float) and not self.strength >= 0:
            raise ValueError(f"{type(self).__name__}: strength must be 0 or more, got {self.strength}")

    def value(self, w: Weights) -> Weights:
        raise NotImplementedError

    def slope(self, w: Weights) -> Weights:
        raise NotImplementedError

    def __call__(self, params: Params) -> Float[Array, ""]:
        chosen = zip(jax.tree.leaves(params), jax.tree.leaves(paths.weights(params)), strict=True)
        return self.strength * sum(
            (self.value(w).sum() for w, is_weight in chosen if is_weight), jnp.zeros(())
        )

    def backward(self, params: Params) -> Params:
        """The gradient of the penalty."""
        return jax.tree.map(
            lambda w, is_weight: self.strength * self.slope(w) if is_weight else jnp.zeros_like(w),
            params,
            paths.weights(params),
        )


@dataclass(frozen=True)
class L2(Penalty):
    """strength / 2 times the summed squared weights: a Gaussian prior of variance 1 / (n strength)."""

    def value(self, w: Weights) -> Weights:
        return w**2 / 2

    def slope(self, w: Weights) -> Weights:
        return w


@dataclass(frozen=True)
class L1(Penalty):
    """strength times the sum of absolute weights: a zero-mean Laplace prior of scale 1 / (n strength)."""

    def value(self, w: Weights) -> Weights:
        return w * jnp.sign(w)  # unlike abs, it has slope 0 at 0

    def slope(self, w: Weights) -> Weights:
        return jnp.sign(w)
