"""Dropout."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from jaxnet.core.axes import following
from jaxnet.core.layer import Context, Layer, Params, State

Values = Float[Array, "..."]


@dataclass(frozen=True)
class Dropout(Layer):
    r"""In training, sets random values to zero, so that no unit can rely on any other.

    $$y = \frac{m \, x}{1 - p}, \quad m \sim \mathrm{Bernoulli}(1 - p)$$

    The division keeps the mean as it was, so in evaluation the layer simply returns its input. The output
    has the shape of the input.

    Args:
        rate: the probability $p$ that a value is dropped, from 0 to below 1.

    Examples:
        >>> x = np.ones((1, 100))
        >>> y, _ = jn.Dropout(0.5).apply({}, {}, x, train=True, key=jax.random.key(0))
        >>> print(np.unique(y))
        [0. 2.]
        >>> y, _ = jn.Dropout(0.5).apply({}, {}, x)
        >>> print(np.unique(y))
        [1.]
    """

    rate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        # In a sweep the rate is an array, one value for each member, and each has been checked by itself.
        if not isinstance(self.rate, jax.Array) and not 0 <= self.rate < 1:
            raise ValueError(f"Dropout: rate is the share to drop, from 0 to below 1; got {self.rate!r}")

    def forward(
        self, params: Params, state: State, x: Values, ctx: Context
    ) -> tuple[Values, State, Values | None]:
        if not ctx.train or (not isinstance(self.rate, jax.Array) and self.rate == 0):
            return x, state, None
        kept = _uniform(ctx.key, x.shape, ctx.first_row) >= jnp.float32(self.rate)
        return jnp.where(kept, x / (1 - self.rate), 0), state, kept

    def backward(self, params: Params, cache: Values | None, dy: Values) -> tuple[Params, Values]:
        return {}, dy if cache is None else jnp.where(cache, dy / (1 - self.rate), 0)


def _uniform(key: PRNGKeyArray, shape: tuple[int, ...], first_row: Any) -> Values:
    """Uniform draws from a keyed hash of each position in the whole batch, whichever microbatch this is.

    On a CPU, JAX's own generator costs more than the dense layer before it; this fuses with its neighbours.
    """
    if following.get():  # `core.axes` can tell that JAX's draws keep rows apart, but cannot read the hash
        return jax.random.uniform(key, shape)
    words = jax.random.key_data(key)
    positions = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    if first_row is not None:
        positions += jnp.uint32(first_row) * np.uint32(math.prod(shape[1:]))
    bits = _scramble(_scramble(positions ^ words[0]) + words[-1])
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) / 2**24


def _scramble(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """A bijection in which each input bit flips half of the output bits, with MurmurHash3's constants."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
