"""XLA's own convolution, for accelerators."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxnet.core.arrays import operand
from jaxnet.layers.windows import Grid, Image, Kernel, swapped


def convolve(x: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    return _convolution(x, w, grid.stride, grid.pads, None, grid.dilation, feature_group_count=groups)


def kernel_gradient(x: Image, dy: Image, grid: Grid, groups: int) -> Kernel:
    """Convolve `x` with `dy`, swapping the batch with the channels and the stride with the dilation."""
    axes = zip(grid.inputs, grid.outputs, grid.stride, grid.reach, grid.pads, strict=True)
    pads = [(before, (m - 1) * s + reach - n - before) for n, m, s, reach, (before, _) in axes]
    x, dy = jnp.swapaxes(x, 0, -1), jnp.moveaxis(dy, 0, -2)
    dw = _convolution(x, dy, grid.dilation, pads, None, grid.stride, batch_group_count=groups)
    return jnp.moveaxis(dw, 0, -2)


def input_gradient(dy: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    """Convolve `dy`, dilated by the stride, with the flipped weights."""
    axes = zip(grid.inputs, grid.outputs, grid.stride, grid.reach, grid.pads, strict=True)
    pads = [(reach - 1 - before, n + before - 1 - (m - 1) * s) for n, m, s, reach, (before, _) in axes]
    w = jnp.flip(swapped(w, groups), range(len(pads)))
    return _convolution(dy, w, (1,) * len(pads), pads, grid.stride, grid.dilation, feature_group_count=groups)


def _convolution(x: Image, w: Kernel, *geometry: Any, **groups: Any) -> Image:
    x, w = operand(x, w), operand(w, x)
    dtype, axes = jnp.result_type(x, w), "DHW"[5 - x.ndim :]
    layouts = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    # JAX cannot differentiate a convolution whose result has a wider type than its operands, so cast after.
    y = lax.conv_general_dilated(
        x.astype(dtype), w.astype(dtype), *geometry, dimension_numbers=layouts, **groups
    )
    return y.astype(jnp.promote_types(dtype, jnp.float32))
