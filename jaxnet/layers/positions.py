"""Layers that add a code for each position to its vector. Padding is not counted, wherever it lies."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import float_type
from jaxnet.core.errors import ShapeError, require_count
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.layers.dense import features_of
from jaxnet.layers.sequences import Mask, Sequences, require_sequences


def _places(mask: Array) -> Integer[Array, "rows positions"]:
    """How many real positions come before each one."""
    return mask.cumsum(axis=1) - mask


def _with_codes(x: Sequences, codes: Float[Array, "length features"], mask: Mask) -> Sequences:
    return x + (codes[None, : x.shape[1]] if mask is None else codes[_places(mask)])


@dataclass(frozen=True)
class LearnedPositions(Layer):
    """Adds a learned vector for each of up to `max_length` positions."""

    max_length: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("LearnedPositions", max_length=self.max_length)

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        require_sequences(x)
        return {"w": initializers.Normal(0.02)(key, (self.max_length, x.shape[-1]), float_type(x))}, {}

    def forward(self, params: Params, state: State, x: Sequences, ctx: Context) -> tuple[Array, State, Mask]:
        require_sequences(x, ctx.mask)
        features_of(x, params["w"].shape[1])
        if x.shape[1] > self.max_length:
            raise ShapeError(
                f"expected at most {self.max_length} positions, padding included, got shape {x.shape}. "
                "Raise max_length, or cut the sequences"
            )
        return _with_codes(x, jnp.asarray(params["w"], float_type(params["w"])), ctx.mask), state, ctx.mask

    def backward(self, params: Params, cache: Mask, dy: Sequences) -> tuple[Params, Sequences]:
        dw = jnp.zeros(params["w"].shape, dy.dtype)
        dw = dw.at[: dy.shape[1]].set(dy.sum(axis=0)) if cache is None else dw.at[_places(cache)].add(dy)
        return {"w": dw}, dy


@dataclass(frozen=True)
class SinusoidalPositions(Layer):
    """Adds the sine (to channel 2i) and cosine (to channel 2i + 1) of position / 10000^(2i / features)."""

    def forward(self, params: Params, state: State, x: Sequences, ctx: Context) -> tuple[Array, State, None]:
        require_sequences(x, ctx.mask)
        _, length, features = x.shape
        channels = np.arange(features)
        angles = np.outer(np.arange(length), 1e-4 ** (channels // 2 * 2 / features))
        codes = np.where(channels % 2, np.cos(angles), np.sin(angles))
        return _with_codes(x, jnp.asarray(codes, float_type(x)), ctx.mask), state, None

    def backward(self, params: Params, cache: None, dy: Sequences) -> tuple[Params, Sequences]:
        return {}, dy
