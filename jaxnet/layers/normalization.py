"""Normalisation layers: each standardises over some axes, then scales and shifts every channel."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxnet.core.arrays import filled, float_type, leading, masked, sum_leading, trailing
from jaxnet.core.errors import ShapeError, require_count
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.layers.dense import features_of

Values = Float[Array, "... channels"]
Mask = Bool[Array, "..."] | None


class _Standardized(NamedTuple):
    z: Values
    mean: Values
    variance: Values
    inverse_std: Values
    mask: Mask


def _mean(x: Values, axes: tuple[int, ...], mask: Mask) -> Values:
    """The mean over real positions."""
    if mask is None:
        if axes == tuple(range(x.ndim - 1)):  # written as the parameters' gradients are, to be shared
            return trailing(sum_leading(x), x) / math.prod(x.shape[:-1])
        return x.mean(axes, keepdims=True)
    count = jnp.broadcast_to(leading(mask, x), x.shape).sum(axes, keepdims=True)
    return masked(x, mask).sum(axes, keepdims=True) / jnp.maximum(count, 1)


def _standardize(x: Values, axes: tuple[int, ...], epsilon: float, mask: Mask = None) -> _Standardized:
    x = x.astype(float_type(x))
    mean = _mean(x, axes, mask)
    deviation = masked(x - mean, mask)
    variance = _mean(deviation**2, axes, mask)
    inverse_std = jax.lax.rsqrt(variance + epsilon)
    return _Standardized(deviation * inverse_std, mean, variance, inverse_std, mask)


def _standardize_backward(done: _Standardized, axes: tuple[int, ...], dz: Values) -> Values:
    """Shifting or stretching x leaves z alone, so those two directions are taken out of the gradient."""
    dz = dz - _mean(dz, axes, done.mask) - done.z * _mean(dz * done.z, axes, done.mask)
    return masked(dz * done.inverse_std, done.mask)


def _identity(x: Any) -> Params:
    channels = features_of(x)
    return {"scale": filled(channels, 1, float_type(x)), "b": filled(channels, 0, float_type(x))}


def _rescale(params: Params, z: Values) -> Values:
    return z * trailing(params["scale"], z) + trailing(params["b"], z)


def _rescale_backward(params: Params, z: Values, dy: Values) -> tuple[Params, Values]:
    return {"scale": sum_leading(dy * z), "b": sum_leading(dy)}, dy * trailing(params["scale"], dy)


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Standardises each channel over the rows and real positions of a batch.

    Evaluation uses running averages of the batch mean and variance, which keep the share `momentum` of
    their old value at each training step. They start from the first batch's, so short runs get true ones.
    """

    momentum: float = 0.9
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.momentum < 1:
            raise ValueError(
                f"BatchNorm: momentum must be from 0 to below 1 (channels are inferred), got {self.momentum}"
            )

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        channels, dtype = features_of(x), float_type(x)
        return _identity(x), {"mean": filled(channels, 0, dtype), "variance": filled(channels, 1, dtype)}

    def forward(self, params: Params, state: State, x: Values, ctx: Context) -> tuple[Values, State, Any]:
        features_of(x, len(params["scale"]))
        if not ctx.train:
            inverse_std = trailing(jax.lax.rsqrt(state["variance"] + self.epsilon), x)
            z = (x - trailing(state["mean"], x)) * inverse_std
            return _rescale(params, z), state, (z, inverse_std)
        if math.prod(x.shape[:-1]) == 1:
            raise ShapeError(
                f"expected several rows to take statistics over, got {x.shape}. "
                "Use larger batches or LayerNorm"
            )
        done = _standardize(x, tuple(range(x.ndim - 1)), self.epsilon, ctx.mask)
        unused = ((state["mean"] == 0) & (state["variance"] == 1)).all()
        rate = jnp.where(unused, 1, 1 - self.momentum) * (1 if ctx.mask is None else ctx.mask.any())
        batch = {"mean": done.mean.ravel(), "variance": done.variance.ravel()}
        state = {name: (old + rate * (batch[name] - old)).astype(old.dtype) for name, old in state.items()}
        return _rescale(params, done.z), state, done

    def backward(self, params: Params, cache: Any, dy: Values) -> tuple[Params, Values]:
        dparams, dz = _rescale_backward(params, cache[0], dy)
        if not isinstance(cache, _Standardized):
            return dparams, dz * cache[1]
        # The scale is the same in every row, so it can come last. The sums are then those in `dparams`.
        dx = _standardize_backward(cache, tuple(range(dy.ndim - 1)), dy)
        return dparams, dx * trailing(params["scale"], dx)

    @property
    def uses_batch_statistics(self) -> bool:
        return True


@dataclass(frozen=True)
class _EpsilonOnly(Layer):
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.epsilon < 1:
            name = type(self).__name__
            raise ValueError(f"{name}: epsilon must be small (channels are inferred), got {self.epsilon!r}")


@dataclass(frozen=True)
class LayerNorm(_EpsilonOnly):
    """Standardises each position over its channels."""

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        return _identity(x), {}

    def forward(self, params: Params, state: State, x: Values, ctx: Context) -> tuple[Values, State, Any]:
        features_of(x, len(params["scale"]))
        done = _standardize(x, (-1,), self.epsilon)
        return _rescale(params, done.z), state, done

    def backward(self, params: Params, cache: _Standardized, dy: Values) -> tuple[Params, Values]:
        dparams, dz = _rescale_backward(params, cache.z, dy)
        return dparams, _standardize_backward(cache, (-1,), dz)


@dataclass(frozen=True)
class RMSNorm(_EpsilonOnly):
    """Divides each position by the root mean square of its channels, with no centring and no shift."""

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        return {"scale": _identity(x)["scale"]}, {}

    def forward(self, params: Params, state: State, x: Values, ctx: Context) -> tuple[Values, State, Any]:
        features_of(x, len(params["scale"]))
        inverse_rms = jax.lax.rsqrt(
            (x.astype(float_type(x)) ** 2).mean(axis=-1, keepdims=True) + self.epsilon
        )
        z = x * inverse_rms
        return z * trailing(params["scale"], z), state, (z, inverse_rms)

    def backward(self, params: Params, cache: Any, dy: Values) -> tuple[Params, Values]:
        z, inverse_rms = cache
        dz = dy * trailing(params["scale"], dy)
        return {"scale": sum_leading(dy * z)}, inverse_rms * (dz - z * (dz * z).mean(axis=-1, keepdims=True))


@dataclass(frozen=True)
class GroupNorm(Layer):
    """Standardises each row over its real positions, in `groups` groups of neighbouring channels."""

    groups: int
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("GroupNorm", groups=self.groups)

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        if features_of(x) % self.groups:
            raise ShapeError(f"expected channels that divide into {self.groups} groups, got shape {x.shape}")
        return _identity(x), {}

    def forward(self, params: Params, state: State, x: Values, ctx: Context) -> tuple[Values, State, Any]:
        features_of(x, len(params["scale"]))
        done = _standardize(self._grouped(x), self._axes(x), self.epsilon, ctx.mask)
        return _rescale(params, done.z.reshape(x.shape)), state, done

    def backward(self, params: Params, cache: _Standardized, dy: Values) -> tuple[Params, Values]:
        dparams, dz = _rescale_backward(params, cache.z.reshape(dy.shape), dy)
        return dparams, _standardize_backward(cache, self._axes(dy), self._grouped(dz)).reshape(dy.shape)

    def _grouped(self, x: Values) -> Float[Array, "... groups members"]:
        return x.reshape(*x.shape[:-1], self.groups, -1)

    def _axes(self, x: Values) -> tuple[int, ...]:
        return (*range(1, x.ndim - 1), -1)
