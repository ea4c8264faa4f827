"""Losses for real-valued targets."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxnet.core.errors import ShapeError
from jaxnet.core.targets import aligned
from jaxnet.losses.base import Elementwise, Loss, Outputs, Values


@dataclass(frozen=True)
class MeanSquaredError(Elementwise):
    """The mean of (output - target)^2."""

    def value(self, outputs: Outputs, targets: Outputs) -> Outputs:
        return (outputs - targets) ** 2

    def slope(self, outputs: Outputs, targets: Outputs) -> Outputs:
        return 2 * (outputs - targets)


@dataclass(frozen=True)
class HalfSquaredError(MeanSquaredError):
    """Half the sum of (output - target)^2, whose gradient is the error itself."""

    def share(self, outputs: Outputs) -> float:
        return 0.5


@dataclass(frozen=True)
class AbsoluteError(Elementwise):
    """The mean of |output - target|."""

    def value(self, outputs: Outputs, targets: Outputs) -> Outputs:
        return (outputs - targets) * jnp.sign(outputs - targets)  # unlike abs, it has slope 0 at 0

    def slope(self, outputs: Outputs, targets: Outputs) -> Outputs:
        return jnp.sign(outputs - targets)


@dataclass(frozen=True)
class Huber(Elementwise):
    """Half the squared error up to `delta`, and a straight line beyond, so that outliers pull less."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.delta, int | float) and not self.delta > 0:
            raise ValueError(f"Huber: delta must be positive, got {self.delta}")

    def value(self, outputs: Outputs, targets: Outputs) -> Outputs:
        size = jnp.abs(outputs - targets)
        return jnp.where(size <= self.delta, size**2 / 2, self.delta * (size - self.delta / 2))

    def slope(self, outputs: Outputs, targets: Outputs) -> Outputs:
        return jnp.clip(outputs - targets, -self.delta, self.delta)


@dataclass(frozen=True)
class GaussianNLL(Loss):
    """The negative log-likelihood of Gaussians, averaged over d targets.

    The 2d outputs are the d means and then the logarithms of the d variances.
    """

    def forward(self, outputs: Outputs, targets: Any) -> Values:
        error, log_variance = self._parts(outputs, targets)
        return (error**2 * jnp.exp(-log_variance) + log_variance + math.log(2 * math.pi)).mean(axis=-1) / 2

    def backward(self, outputs: Outputs, targets: Any, dvalues: Values) -> Outputs:
        error, log_variance = self._parts(outputs, targets)
        dmean = error * jnp.exp(-log_variance)
        return (
            jnp.concatenate([dmean, (1 - error * dmean) / 2], axis=-1) * dvalues[..., None] / error.shape[-1]
        )

    def _parts(self, outputs: Outputs, targets: Any) -> tuple[Outputs, Outputs]:
        if outputs.ndim < 2 or outputs.shape[-1] % 2:
            raise ShapeError(
                f"expected a mean and a log-variance for each target, got outputs {outputs.shape}"
            )
        mean, log_variance = jnp.split(outputs, 2, axis=-1)
        return mean - aligned(targets, mean.shape).astype(mean.dtype), log_variance


mean_squared_error = MeanSquaredError()
half_squared_error = HalfSquaredError()
absolute_error = AbsoluteError()
huber = Huber()
gaussian_nll = GaussianNLL()
