"""Layers that rearrange each row's values."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Shaped

from jaxnet.core.arrays import leading, masked
from jaxnet.core.errors import ShapeError
from jaxnet.core.layer import Context, Layer, Params, State

Values = Shaped[Array, "rows ..."]


@dataclass(frozen=True)
class Flatten(Layer):
    """Lays each row out as one vector, with zeros for padding."""

    def forward(self, params: Params, state: State, x: Values, ctx: Context) -> tuple[Values, State, tuple]:
        return masked(x, ctx.mask).reshape(x.shape[0], -1), state, (x, ctx.mask)

    def backward(self, params: Params, cache: tuple, dy: Values) -> tuple[Params, Values]:
        x, mask = cache
        return {}, masked(dy.reshape(x.shape), mask)

    def output_mask(self, mask: Bool[Array, "..."], x: Values, y: Values) -> None:
        return None


@dataclass(frozen=True)
class FlattenForLoss(Flatten):
    """Stands in for a `Flatten` whose output is scored, so that the loss still knows where the padding is."""

    def output_mask(self, mask: Bool[Array, "..."], x: Values, y: Values) -> Any:
        return jnp.broadcast_to(leading(mask, x), x.shape).reshape(y.shape)


@dataclass(frozen=True)
class Reshape(Layer):
    """Gives each row this shape, in which one size may be -1. Axes with padding must stay as they are."""

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.shape, tuple) or self.shape.count(-1) > 1:
            raise ValueError(f"Reshape: shape must be a tuple with at most one -1, got {self.shape!r}")

    def forward(self, params: Params, state: State, x: Values, ctx: Context) -> tuple[Values, State, Values]:
        size, known = math.prod(x.shape[1:]), abs(math.prod(self.shape))
        if size % known if -1 in self.shape else size != known:
            raise ShapeError(f"expected rows that can take the shape {self.shape}, got {x.shape[1:]}")
        return x.reshape(x.shape[0], *self.shape), state, x

    def backward(self, params: Params, cache: Values, dy: Values) -> tuple[Params, Values]:
        return {}, dy.reshape(cache.shape)

    def output_mask(self, mask: Bool[Array, "..."], x: Values, y: Values) -> Bool[Array, "..."]:
        if y.shape[: mask.ndim] != mask.shape:
            raise ShapeError(
                f"expected to keep the padded axes {mask.shape}, got {y.shape}. Pool over them first"
            )
        return mask
