"""Penalties on weights. Biases, scales and slopes are left alone.

A penalty is the negative logarithm of a prior. It is added to the mean loss, so with n examples and a
negative log-likelihood as the loss, training finds the maximum a posteriori (MAP) weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxnet.core import paths
from jaxnet.core.config import Config
from jaxnet.core.layer import Layer, Params

Weights = Float[Array, "..."]


class Penalty(Config):
    """A function of the parameters, which is added to the mean loss."""

    _follows: ClassVar = {"backward": ("__call__",)}

    def __call__(self, params: Params) -> Float[Array, ""]:
        raise NotImplementedError

    def backward(self, params: Params) -> Params:
        """The gradient of the penalty."""
        return jax.grad(self)(params)


@dataclass(frozen=True)
class _Custom(Penalty):
    function: Callable[[Params], Float[Array, ""]]

    def __call__(self, params: Params) -> Float[Array, ""]:
        return self.function(params)


def as_penalty(penalty: Any) -> Penalty | None:
    if isinstance(penalty, type | Layer) or not (penalty is None or callable(penalty)):
        raise TypeError(
            f"penalty must be jn.losses.L2(strength), L1(strength) or a function, got {penalty!r}"
        )
    return penalty if penalty is None or isinstance(penalty, Penalty) else _Custom(cast(Any, penalty))


@dataclass(frozen=True)
class _OnWeights(Penalty):
    strength: float

    _follows: ClassVar = Penalty._follows | {"slope": ("value",)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.strength, int | float) and not self.strength >= 0:
            raise ValueError(f"{type(self).__name__}: strength must be 0 or more, got {self.strength}")

    def value(self, w: Weights) -> Weights:
        raise NotImplementedError

    def slope(self, w: Weights) -> Weights:
        return jax.grad(lambda w: self.value(w).sum())(w)

    def __call__(self, params: Params) -> Float[Array, ""]:
        chosen = zip(jax.tree.leaves(params), jax.tree.leaves(paths.weights(params)), strict=True)
        return self.strength * sum(
            (self.value(w).sum() for w, is_weight in chosen if is_weight), jnp.zeros(())
        )

    def backward(self, params: Params) -> Params:
        return jax.tree.map(
            lambda w, is_weight: self.strength * self.slope(w) if is_weight else jnp.zeros_like(w),
            params,
            paths.weights(params),
        )


@dataclass(frozen=True)
class L2(_OnWeights):
    """strength / 2 times the summed squared weights: a Gaussian prior of variance 1 / (n strength)."""

    def value(self, w: Weights) -> Weights:
        return w**2 / 2

    def slope(self, w: Weights) -> Weights:
        return w


@dataclass(frozen=True)
class L1(_OnWeights):
    """strength times the sum of absolute weights: a zero-mean Laplace prior of scale 1 / (n strength)."""

    def value(self, w: Weights) -> Weights:
        return w * jnp.sign(w)  # unlike abs, it has slope 0 at 0

    def slope(self, w: Weights) -> Weights:
        return jnp.sign(w)
