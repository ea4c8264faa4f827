"""A depthwise convolution, where each output channel reads one input channel: a weighted sum of taps."""

import jax.numpy as jnp
from jax import lax

from jaxnet.core.arrays import float_type, sum_leading, trailing
from jaxnet.layers.windows import Grid, Image, Kernel

MAX_TAPS = 49  # the loop over taps is unrolled, so compile time grows with their number


def convolve(x: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    pairs = zip(_taps(x, grid, w.shape[-1] // groups), lax.collapse(w, 0, -1), strict=True)
    first, *others = (tap * trailing(weights, tap) for tap, weights in pairs)
    return sum(others, first)


def kernel_gradient(x: Image, dy: Image, grid: Grid, groups: int) -> Kernel:
    dw = jnp.stack([sum_leading(tap * dy) for tap in _taps(x, grid, dy.shape[-1] // groups)])
    return dw.reshape(*grid.window, 1, -1)


def input_gradient(dy: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    dx = grid.overlay(
        [dy.astype(float_type(dy)) * trailing(weights, dy) for weights in lax.collapse(w, 0, -1)]
    )
    return dx.reshape(*dx.shape[:-1], groups, -1).sum(-1)


def _taps(x: Image, grid: Grid, copies: int) -> list[Image]:
    """The input as each tap sees it, with every channel repeated for each output channel that reads it."""
    return grid.taps(jnp.repeat(x.astype(float_type(x)), copies, -1))
