"""Choosing the output that an explanation is about."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxnet.core.arrays import describe
from jaxnet.core.errors import ShapeError
from jaxnet.core.layer import Pass

Target = int | Any | Callable[[Any], Any] | None
"""An index, one for each row, or a function of the outputs. None stands for each row's highest output."""


def as_target(
    target: Target, rows: int
) -> tuple[Callable[[Any], Any] | None, Int[np.ndarray, " rows"] | None]:
    """A function or an index for each row, or neither."""
    if target is None or callable(target):
        return target, None
    indices = np.asarray(target)
    # To Captum a tuple is one index into several axes, which would be misread here as an index for each row.
    if isinstance(target, tuple) or indices.dtype.kind not in "iu" or indices.shape not in ((), (rows,)):
        raise ValueError(
            f"target must be an index, a list with one for each of the {rows} rows, or a function of the "
            f"outputs such as lambda y: y[:, 2, 5]; got {target!r}"
        )
    return None, np.broadcast_to(indices, rows)


def final_outputs(done: Pass) -> Float[Array, "rows outputs"]:
    """Each row's outputs or, if it has some at each position, those at its last real one."""
    y = done.y
    if getattr(y, "ndim", 0) not in (1, 2, 3):
        raise ShapeError(
            f"the model's outputs have the shape {describe(y)}. Say which is meant with a function, as in "
            "target=lambda y: y[:, 2, 5, 0]"
        )
    if y.ndim < 3:
        return y.reshape(len(y), -1)
    return y[:, -1] if done.mask is None else y[jnp.arange(len(y)), done.mask.cumsum(axis=1).argmax(axis=1)]


def output_count(done: Pass) -> int:
    return final_outputs(done).shape[1]


def highest(done: Pass) -> Int[Array, " rows"]:
    return final_outputs(done).argmax(axis=1)


def chosen_outputs(done: Pass, indices: Int[Array, " rows"]) -> Float[Array, "rows 1"]:
    return jnp.take_along_axis(final_outputs(done), indices[:, None], axis=1)
