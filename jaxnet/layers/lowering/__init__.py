"""A convolution and its two gradients, by the method that is fastest on the device.

Accelerators use XLA's own convolution (`native`). On the CPU that is seldom faster than matrix products, and
inside a loop its derivative is many times slower. So the CPU uses its kernel (`direct`), or im2col
(`patches`) where the kernel cannot run, or elementwise products for small depthwise windows (`depthwise`).

A tap is one position in the window. `Kernel` and `kernel_gradient` refer to the convolution's weights.
"""

import math
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxnet.core.arrays import float_type, operand
from jaxnet.kernel.forms import UNFINISHED, Finish
from jaxnet.kernel.primitive import contract
from jaxnet.layers.lowering import depthwise, native
from jaxnet.layers.lowering.direct import Convolution
from jaxnet.layers.lowering.patches import W, X, Y
from jaxnet.layers.windows import Grid, Image, Kernel
from jaxnet.runtime.device import on_cpu


class Lowering(NamedTuple):
    """One convolution's sizes. They alone choose the method, never timing, so that results are reproducible.

    Attributes:
        rows: the batch size.
        inputs, outputs: the channels of one group.
    """

    grid: Grid
    rows: int
    groups: int
    inputs: int
    outputs: int

    def convolve(self, x: Image, w: Kernel, finish: Finish = UNFINISHED) -> Image:
        """The output, after the epilogue `finish`."""
        if method := self._method:
            return finish(method.convolve(x, w, self.grid, self.groups))
        return contract(Convolution(*self), Y, *_widened(x, w), finish)

    def kernel_gradient(self, x: Image, dy: Image) -> Kernel:
        """The gradient of `w`: each tap of `x` times the output's gradient, summed over rows and windows."""
        if method := self._method:
            return method.kernel_gradient(x, dy, self.grid, self.groups)
        return contract(Convolution(*self), W, *_widened(x, dy))

    def input_gradient(self, dy: Image, w: Kernel) -> Image:
        """The gradient of `x`, which is the transposed convolution of `dy`."""
        if method := self._method:
            return method.input_gradient(dy, w, self.grid, self.groups)
        return contract(Convolution(*self), X, *_widened(w, dy))

    @property
    def _method(self) -> ModuleType | None:
        """The module that computes this convolution, or None for the CPU's kernel."""
        if not on_cpu(self.rows):
            return native
        few_taps = math.prod(self.grid.window) <= depthwise.MAX_TAPS
        return depthwise if self.inputs == 1 and self.groups > 1 and few_taps else None


def lower(grid: Grid, rows: int, w: Kernel, groups: int) -> Lowering:
    return Lowering(grid, rows, groups, w.shape[-2], w.shape[-1] // groups)


def _widened(a: Array, b: Array) -> tuple[Array, Array]:
    """Cast both to one float type. Products of bfloat16 are exact in float32, where the kernel is faster."""
    dtype = jnp.promote_types(float_type(a), float_type(b))
    return operand(a, b).astype(dtype), operand(b, a).astype(dtype)
