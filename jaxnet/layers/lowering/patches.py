"""A convolution as a dense layer on each window's values, with one such layer for each group."""

from collections.abc import Callable

import jax
from jax import lax
from jaxtyping import Array

from jaxnet.layers import dense
from jaxnet.layers.windows import Grid, Image, Kernel


def convolve(x: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    return _by_group(lambda x, w: dense.affine(grid.patches(x), lax.collapse(w, 0, -1)), groups, x, w)


def kernel_gradient(x: Image, dy: Image, grid: Grid, groups: int) -> Kernel:
    dw = _by_group(lambda x, dy: dense.weight_gradient(grid.patches(x), dy), groups, x, dy)
    return dw.reshape(*grid.window, -1, dy.shape[-1])


def spread(dy: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    return _by_group(
        lambda dy, w: grid.overlay_patches(dense.input_gradient(lax.collapse(w, 0, -1), dy)), groups, dy, w
    )


def _by_group(function: Callable[[Array, Array], Array], groups: int, a: Array, b: Array) -> Array:
    if groups == 1:
        return function(a, b)
    a, b = (array.reshape(*array.shape[:-1], groups, -1) for array in (a, b))
    return lax.collapse(jax.vmap(function, -2, -2)(a, b), -2)
