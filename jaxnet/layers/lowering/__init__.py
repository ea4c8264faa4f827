"""A convolution and its two gradients, in the form that the device runs fastest.

On the CPU, XLA's own convolution is seldom faster than matrix products, and inside a loop its derivative is
many times slower. So there it is not used at all. Each module here offers the same three functions.
"""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
from jax import lax
from jaxtyping import Array

from jaxnet.layers.lowering import depthwise, native, patches, strips, winograd
from jaxnet.layers.windows import Grid, Image, Kernel
from jaxnet.runtime.device import on_cpu

_MOST_VALUES = 2**24  # in the patches of the rows that go through together
_traced_once = partial(jax.jit, static_argnums=0)  # deep networks repeat their convolutions


class Lowering(NamedTuple):
    """How one convolution runs: by which module, and in how many pieces of its batch."""

    method: ModuleType
    pieces: int
    grid: Grid
    groups: int

    @_traced_once
    def convolve(self, x: Image, w: Kernel) -> Image:
        """The output, without a bias."""
        return lax.collapse(self._map(lambda x: self.method.convolve(x, w, self.grid, self.groups), x), 0, 2)

    @_traced_once
    def kernel_gradient(self, x: Image, dy: Image) -> Kernel:
        """The gradient of `w`: each tap of `x` times the output's gradient, summed over rows and windows."""
        parts = self._map(lambda x, dy: self.method.kernel_gradient(x, dy, self.grid, self.groups), x, dy)
        return parts.sum(axis=0)

    @_traced_once
    def spread(self, dy: Image, w: Kernel) -> Image:
        """The gradient of `x`: each output's gradient, weighted by the kernel and spread over its window."""
        return lax.collapse(self._map(lambda dy: self.method.spread(dy, w, self.grid, self.groups), dy), 0, 2)

    def _map(self, function: Callable[..., Array], *batches: Image) -> Array:
        if self.pieces == 1:
            return function(*batches)[None]
        pieces = [batch.reshape(self.pieces, -1, *batch.shape[1:]) for batch in batches]
        return lax.map(lambda piece: jax.checkpoint(function)(*piece), pieces)


def lower(grid: Grid, rows: int, w: Kernel, groups: int) -> Lowering:
    """The choice, which depends on shapes alone so that results repeat."""
    if not on_cpu(rows):
        return Lowering(native, 1, grid, groups)
    *_, inputs, outputs = w.shape
    if inputs == 1 and groups > 1 and math.prod(grid.window) <= depthwise.MOST_TAPS:
        return Lowering(depthwise, 1, grid, groups)
    values = rows * math.prod((*grid.outputs, *grid.window, inputs, groups))
    enough = (n for n in range(1, rows) if rows % n == 0 and values <= n * _MOST_VALUES)
    pieces = next(enough, max(rows, 1))
    fast = (m for m in (winograd, strips) if groups == 1 and m.pays(grid, rows // pieces, inputs, outputs))
    return Lowering(next(fast, patches), pieces, grid, groups)
