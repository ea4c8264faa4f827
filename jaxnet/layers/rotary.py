"""Rotary positions (Su et al., 2021), with which a query's score for a key depends on their distance."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxnet.core.arrays import float_type
from jaxnet.core.errors import ShapeError
from jaxnet.layers.sequences import Places

Rotary = bool | float | tuple[float, ...]


def check_rotary(rotary: Any) -> None:
    if not (isinstance(rotary, bool | tuple) or (isinstance(rotary, int | float) and rotary > 1)):
        raise ValueError(f"rotary must be a Boolean, a base such as 10000, or frequencies; got {rotary!r}")


def frequencies(base: float, size: int) -> Float[np.ndarray, " half"]:
    return float(base) ** -(np.arange(0, size, 2) / size)


def rotated(
    x: Float[Array, "rows heads positions size"], places: Places, rotary: Rotary
) -> Float[Array, "rows heads positions size"]:
    """Each pair of channels, turned. The backward pass turns back, by the negated places."""
    if not rotary:
        return x
    size, dtype = x.shape[-1], float_type(x)
    rates = rotary if isinstance(rotary, tuple) else frequencies(1e4 if rotary is True else rotary, size)
    if 2 * len(rates) != size:
        raise ShapeError(
            f"expected heads of an even size with a frequency for each pair, got {size} for {len(rates)}"
        )
    angles = places[:, None, :, None].astype(dtype) * np.asarray(rates, dtype)[None, None, None]
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
