"""Convolution by im2col: each window is copied into a row, and each group is one matrix product."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxnet.layers.windows import Grid, Image, Kernel

X, W, Y = range(3)
"""The input, the weights and the output. Each, or its gradient, follows from the other two."""

_MOST_VALUES = 2**24  # in the patches of one microbatch


@partial(jax.jit, static_argnums=(0, 1, 2))  # so that a repeated convolution is traced once
def solve(grid: Grid, groups: int, result: int, first: Array, second: Array) -> Array:
    """Compute one of `X`, `W` and `Y` from the other two, in microbatches that bound the patches' memory."""
    rows, channels = (len(second), first.shape[-2] * groups) if result == X else (len(first), first.shape[-1])
    values = rows * math.prod((*grid.outputs, *grid.window, channels))
    microbatches = next(
        (n for n in range(1, rows) if rows % n == 0 and values <= n * _MOST_VALUES), max(rows, 1)
    )

    def map_microbatches(function: Callable[..., Array], *batches: Image) -> Array:
        if microbatches == 1:
            return function(*batches)[None]
        parts = [batch.reshape(microbatches, -1, *batch.shape[1:]) for batch in batches]
        return lax.map(lambda part: jax.checkpoint(function)(*part), parts)

    if result == W:
        return map_microbatches(partial(_kernel_gradient, grid, groups), first, second).sum(0)
    if result == X:
        return lax.collapse(map_microbatches(partial(_input_gradient, grid, groups, first), second), 0, 2)
    return lax.collapse(map_microbatches(partial(_convolve, grid, groups, second), first), 0, 2)


def _convolve(grid: Grid, groups: int, w: Kernel, x: Image) -> Image:
    return _by_group(lambda x, w: grid.patches(x) @ lax.collapse(w, 0, -1), groups, x, w)


def _kernel_gradient(grid: Grid, groups: int, x: Image, dy: Image) -> Kernel:
    dw = _by_group(lambda x, dy: jnp.einsum("...i,...o->io", grid.patches(x), dy), groups, x, dy)
    return dw.reshape(*grid.window, -1, dy.shape[-1])


def _input_gradient(grid: Grid, groups: int, w: Kernel, dy: Image) -> Image:
    return _by_group(lambda dy, w: grid.overlay_patches(dy @ lax.collapse(w, 0, -1).T), groups, dy, w)


def _by_group(function: Callable[[Array, Array], Array], groups: int, a: Array, b: Array) -> Array:
    if groups == 1:
        return function(a, b)
    a, b = (array.reshape(*array.shape[:-1], groups, -1) for array in (a, b))
    return lax.collapse(jax.vmap(function, -2, -2)(a, b), -2)
