"""What layers for sequences share."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from jaxnet.core.arrays import describe
from jaxnet.core.errors import ShapeError

Sequences = Float[Array, "rows positions features"]
Mask = Bool[Array, "rows positions"] | None
Places = Integer[Array, "#rows positions"]


def places_of(x: Sequences, mask: Mask) -> Places:
    """How many real positions come before each one."""
    return jnp.arange(x.shape[1])[None] if mask is None else mask.cumsum(axis=1) - mask


def require_sequences(x: Any, mask: Mask = None) -> None:
    rank = getattr(x, "ndim", 0)
    if rank != 3 or not x.shape[1]:
        mend = ". Embed ids, use x[..., None] for one feature, or give the layer before return_sequences=True"
        raise ShapeError(
            f"expected a shape (rows, positions, features), got {describe(x)}{mend if rank == 2 else ''}"
        )
    if mask is not None and mask.shape != x.shape[:2]:
        raise ShapeError(f"expected a (rows, positions) mask for sequences {x.shape}, got {mask.shape}")
