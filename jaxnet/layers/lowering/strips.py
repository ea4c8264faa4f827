"""A convolution that gathers windows on every axis but the first, and sums shifted products along that one.

For a 5x5 kernel, `patches` copies each input 25 times and multiplies by a narrow matrix. Here inputs and
outputs are each copied 5 times, and the matrix is 5 times as wide.
"""

import math

import jax.numpy as jnp

from jaxnet.layers import dense
from jaxnet.layers.windows import Grid, Image, Kernel


def pays(grid: Grid, rows: int, inputs: int, outputs: int) -> bool:
    """Whether the algorithm applies, and copies no more values for each position than whole patches do."""
    height, strip = grid.window[0], math.prod(grid.window[1:]) * inputs
    return grid.stride[0] == 1 and not grid.is_long and strip + height * outputs <= height * strip


def convolve(x: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    return _shifts(grid).overlay_patches(dense.affine(_strips(grid).patches(x), _matrix(w)))


def kernel_gradient(x: Image, dy: Image, grid: Grid, groups: int) -> Kernel:
    dmatrix = dense.weight_gradient(_strips(grid).patches(x), _shifts(grid).patches(dy))
    return jnp.moveaxis(dmatrix.reshape(*grid.window[1:], -1, grid.window[0], dy.shape[-1]), -2, 0)[::-1]


def spread(dy: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    return _strips(grid).overlay_patches(dense.input_gradient(_matrix(w), _shifts(grid).patches(dy)))


def _matrix(w: Kernel) -> Kernel:
    """From a strip's values to its share of each output that it reaches, the earliest output first."""
    return jnp.moveaxis(w[::-1], 0, -2).reshape(-1, len(w) * w.shape[-1])


def _strips(grid: Grid) -> Grid:
    return grid._replace(window=(1, *grid.window[1:]), pads=((0, 0), *grid.pads[1:]))


def _shifts(grid: Grid) -> Grid:
    """Windows on the output, one for each strip, which cover the outputs that it reaches."""
    before, after = (grid.reach[0] - 1 - pad for pad in grid.pads[0])
    ones = (1,) * (len(grid.window) - 1)
    pads = (before, after), *[(0, 0)] * len(ones)
    return Grid(grid.outputs, (grid.window[0], *ones), (1, *ones), grid.dilation, pads)
