"""A convolution and its two gradients, in the form that the device runs fastest."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxnet.core.arrays import operand
from jaxnet.core.device import on_cpu
from jaxnet.layers.dense import affine, input_gradient, weight_gradient
from jaxnet.layers.windows import Grid, Image

Kernel = Float[Array, "*window inputs outputs"]


def convolve(x: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    if on_cpu() and groups == 1:
        return affine(jnp.concatenate(grid.taps(operand(x, w)), -1), w.reshape(-1, w.shape[-1]))
    return _native(x, w, grid.stride, grid.pads, None, grid.dilation, feature_group_count=groups)


def kernel_gradient(x: Image, dy: Image, grid: Grid, groups: int) -> Kernel:
    if on_cpu() and groups == 1:
        return weight_gradient(jnp.concatenate(grid.taps(x), -1), dy).reshape(*grid.window, -1, dy.shape[-1])
    axes = zip(grid.inputs, grid.outputs, grid.stride, grid.reach, grid.pads)
    pads = [(low, (m - 1) * s + reach - n - low) for n, m, s, reach, (low, _) in axes]
    dw = _native(
        jnp.swapaxes(x, 0, -1),
        jnp.moveaxis(dy, 0, -2),
        grid.dilation,
        pads,
        None,
        grid.stride,
        batch_group_count=groups,
    )
    return jnp.moveaxis(dw, 0, -2)


def spread(dy: Image, w: Kernel, grid: Grid, groups: int) -> Image:
    if on_cpu() and groups == 1:
        p = input_gradient(w.reshape(-1, w.shape[-1]), dy)
        return grid.overlay(jnp.split(p, p.shape[-1] // w.shape[-2], -1))
    axes = zip(grid.inputs, grid.outputs, grid.stride, grid.reach, grid.pads)
    pads = [(reach - 1 - low, n + low - 1 - (m - 1) * s) for n, m, s, reach, (low, _) in axes]
    w = jnp.flip(swapped(w, groups), range(len(pads)))
    return _native(dy, w, (1,) * len(pads), pads, grid.stride, grid.dilation, feature_group_count=groups)


def swapped(w: Kernel, groups: int) -> Kernel:
    """The kernel that leads from the outputs of `w` to its inputs."""
    *window, inputs, outputs = w.shape
    return jnp.swapaxes(w.reshape(*window, inputs, groups, -1), -1, -3).reshape(
        *window, outputs // groups, -1
    )


def _native(x, w, *geometry, **groups):
    x, w = operand(x, w), operand(w, x)
    dtype = jnp.result_type(x, w)
    axes = "DHW"[5 - x.ndim :]
    layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    y = lax.conv_general_dilated(x.astype(dtype), w.astype(dtype), *geometry, layout, **groups)
    return y.astype(jnp.promote_types(dtype, jnp.float32))
