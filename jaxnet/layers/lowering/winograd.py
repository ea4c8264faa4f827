"""Winograd's algorithm for 3x3 kernels, which needs 16 products for a 2x2 tile of outputs instead of 36.

On one axis, inputs a, b, c, d and weights u, v, w give two outputs from four products:

    m = (a - c) u,   (b + c) (u + v + w) / 2,   (c - b) (u - v + w) / 2,   (b - d) w
    y = m0 + m1 + m2,   m1 - m2 - m3

The same is done on both axes, and with channels each product is a matrix product. The gradients run
through the same sums in reverse.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnet.core.arrays import float_type
from jaxnet.layers import dense
from jaxnet.layers.windows import Grid, Image, Kernel

_MIX = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_KERNEL_MIX = np.kron(_MIX, _MIX)


def pays(grid: Grid, rows: int, inputs: int, outputs: int) -> bool:
    """Whether the algorithm applies, with enough channels and tiles to make up for the extra sums."""
    applies = grid.window == (3, 3) and grid.stride == grid.dilation == (1, 1)
    return applies and inputs >= 16 and rows * math.prod(grid.outputs) >= 2 * math.sqrt(inputs * outputs)


def convolve(x: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    products = [*map(dense.affine, _inputs(x, grid), _weights(w))]
    return _output_tiles(grid).overlay(_on_both_axes(lambda a, b, c, d: (a + b + c, b - c - d), products))


def kernel_gradient(x: Image, dy: Image, grid: Grid, groups: int) -> Kernel:
    dweights = jnp.stack([*map(dense.weight_gradient, _inputs(x, grid), _product_gradients(dy, grid))])
    return _mixed(_KERNEL_MIX.T, dweights).reshape(3, 3, *dweights.shape[1:])


def spread(dy: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    dinputs = [*map(dense.input_gradient, _weights(w), _product_gradients(dy, grid))]
    return _input_tiles(grid).overlay(
        _on_both_axes(lambda a, b, c, d: (a, b - c + d, b + c - a, -d), dinputs)
    )


def _inputs(x: Image, grid: Grid) -> list[Image]:
    taps = _input_tiles(grid).taps(x.astype(float_type(x)))
    sums = _on_both_axes(lambda a, b, c, d: (a - c, b + c, c - b, b - d), taps)
    return [total.astype(x.dtype) for total in sums]


def _weights(w: Kernel) -> list[Kernel]:
    return list(_mixed(_KERNEL_MIX, lax.collapse(w, 0, 2)).astype(w.dtype))


def _product_gradients(dy: Image, grid: Grid) -> list[Image]:
    return _on_both_axes(lambda a, b: (a, a + b, a - b, -b), _output_tiles(grid).taps(dy))


def _on_both_axes(mix: Callable[..., tuple[Image, ...]], square: list[Image]) -> list[Image]:
    """Mix the rows of a square of arrays in row-major order, and then its columns."""
    side = math.isqrt(len(square))
    columns = [mix(*square[column::side]) for column in range(side)]
    return [mixed for row in zip(*columns, strict=True) for mixed in mix(*row)]


def _mixed(mix: np.ndarray, matrices: Kernel) -> Kernel:
    return jnp.tensordot(mix.astype(float_type(matrices)), matrices, 1)


def _input_tiles(grid: Grid) -> Grid:
    pads = tuple(
        (before, after + size % 2) for (before, after), size in zip(grid.pads, grid.outputs, strict=True)
    )
    return Grid(grid.inputs, (4, 4), (2, 2), (1, 1), pads)


def _output_tiles(grid: Grid) -> Grid:
    return Grid(grid.outputs, (2, 2), (2, 2), (1, 1), tuple((0, size % 2) for size in grid.outputs))
