"""Small layers that transformers have at their two ends."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import filled, float_type, masked, sum_leading, trailing
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.layers.dense import features_of
from jaxnet.layers.sequences import Mask, Sequences, require_sequences

Values = Float[Array, "... features"]
Vectors = Float[Array, "rows features"]


@dataclass(frozen=True)
class Bias(Layer):
    """y = x + b, with a learned number for each channel."""

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        return {"b": filled(features_of(x), 0, float_type(x))}, {}

    def forward(self, params: Params, state: State, x: Values, ctx: Context) -> tuple[Values, State, None]:
        features_of(x, len(params["b"]))
        return x + trailing(params["b"], x), state, None

    def backward(self, params: Params, cache: None, dy: Values) -> tuple[Params, Values]:
        return {"b": sum_leading(dy)}, dy


@dataclass(frozen=True)
class ClassToken(Layer):
    """Puts one learned vector before each sequence, where a transformer can gather what it finds."""

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        require_sequences(x)
        return {"token": initializers.Normal(0.02)(key, (x.shape[-1],), float_type(x))}, {}

    def forward(self, params: Params, state: State, x: Sequences, ctx: Context) -> tuple[Array, State, None]:
        require_sequences(x, ctx.mask)
        shape = x.shape[0], 1, features_of(x, len(params["token"]))
        return (
            jnp.concatenate([jnp.broadcast_to(trailing(params["token"], x), shape), x], axis=1),
            state,
            None,
        )

    def backward(self, params: Params, cache: None, dy: Sequences) -> tuple[Params, Sequences]:
        return {"token": dy[:, 0].sum(axis=0)}, dy[:, 1:]

    def output_mask(self, mask: Any, x: Sequences, y: Sequences) -> Mask:
        return jnp.pad(mask, [(0, 0), (1, 0)], constant_values=True)


@dataclass(frozen=True)
class TakePosition(Layer):
    """The vector at one of each sequence's real positions: 0 for the first, -1 for the last.

    A row that is too short for it gives zeros.
    """

    index: int = 0

    def forward(
        self, params: Params, state: State, x: Sequences, ctx: Context
    ) -> tuple[Vectors, State, Array]:
        require_sequences(x, ctx.mask)
        real = jnp.ones(x.shape[:2], bool) if ctx.mask is None else ctx.mask
        wanted = self.index + 1 + (real.sum(axis=1, keepdims=True) if self.index < 0 else 0)
        taken = real & (real.cumsum(axis=1) == wanted)
        return masked(x, taken).sum(axis=1), state, taken

    def backward(self, params: Params, cache: Array, dy: Vectors) -> tuple[Params, Sequences]:
        return {}, jnp.where(cache[:, :, None], dy[:, None], 0)

    def output_mask(self, mask: Any, x: Sequences, y: Vectors) -> None:
        return None
