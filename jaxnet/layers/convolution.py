"""Convolutions over one, two or three axes of positions."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import filled, float_type, masked, operand, sum_leading, trailing
from jaxnet.core.config import NOT_COMPILED
from jaxnet.core.errors import ShapeError, require_count
from jaxnet.core.layer import Context, Initializer, Layer, Params, State
from jaxnet.kernel.forms import Finish
from jaxnet.layers.dense import features_of
from jaxnet.layers.lowering import Lowering, lower
from jaxnet.layers.products import einsum
from jaxnet.layers.windows import (
    Grid,
    Image,
    Mask,
    Padding,
    Sizes,
    Windows,
    box,
    positions_of,
    read_windows,
    span,
    swapped,
)

Cache = tuple[Image, Mask]


@dataclass(frozen=True)
class _Filters(Layer):
    features: int
    window: Sizes
    stride: int | Sizes = 1
    padding: Padding = "same"
    dilation: int | Sizes = 1
    groups: int = 1
    bias: bool = True
    initializer: Initializer | None = field(default=None, repr=False, metadata=NOT_COMPILED)

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        require_count(name, features=self.features, groups=self.groups)
        read_windows(name, self.window, self.stride, self.padding, self.dilation)
        if self.features % self.groups:
            raise ValueError(f"{name}: {self.features} features do not divide into {self.groups} groups")

    @property
    def windows(self) -> Windows:
        return read_windows(type(self).__name__, self.window, self.stride, self.padding, self.dilation)

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        positions_of(x, rank=len(self.window))
        if x.shape[-1] % self.groups:
            raise ShapeError(f"expected channels that divide into {self.groups} groups, got shape {x.shape}")
        shape = *self.window, x.shape[-1] // self.groups, self.features
        w = (self.initializer or initializers.glorot)(key, shape, float_type(x))
        return {"w": w} | ({"b": filled(self.features, 0, w.dtype)} if self.bias else {}), {}

    def output_mask(self, mask: Bool[Array, "rows ..."], x: Image, y: Image) -> Bool[Array, "rows ..."]:
        return self.windows.output_mask(mask, y)

    def _checked(self, params: Params, x: Image, mask: Mask) -> Image:
        positions_of(x, mask, len(self.window))
        features_of(x, params["w"].shape[-2] * self.groups)
        return operand(x.astype(float_type(x)), params["w"])

    def _biased(self, params: Params, y: Image) -> Image:
        return y + trailing(params["b"], y) if self.bias else y

    def _with_bias_gradient(self, dw: Array, dy: Image) -> Params:
        return {"w": dw} | ({"b": sum_leading(dy)} if self.bias else {})


@dataclass(frozen=True)
class Conv(_Filters):
    r"""The convolution: slides one window of weights over a sequence, an image or a volume.

    $$y_p = b + \sum_k x_{s p + d k} W_k$$

    $p$ is a position of the output, $k$ a place in the window, and $x$ the input with zeros around it. As in
    PyTorch, the window is not flipped.

    With a padding mask, each row gets the windows that it would have alone, from its first real position to
    its last. Masked positions between those count as zeros, and stay masked only if the size is unchanged.

    Args:
        features: the number of output channels.
        window: its size on each axis of positions: `(3,)` for sequences, `(3, 3)` for images.
        stride: the step $s$ between windows, as one number or one for each axis.
        padding: the zeros around the input. `"same"` gives `ceil(size / stride)` outputs, with any odd zero
            at the end. `"causal"` gives as many with all zeros at the start, so no output sees a later
            input. `"valid"` adds none. A number adds that many at both ends, as in PyTorch. A tuple has a
            number or a pair `(before, after)` for each axis.
        dilation: the step $d$ between the places in a window.
        groups: splits the channels into this many groups, each of which feeds its own features. One group
            for each channel makes a depthwise convolution.
        bias: whether to add $b$.
        initializer: draws $W$, as in `Dense`.

    Shapes:
        - input: `(rows, *positions, inputs)`
        - output: `(rows, *new positions, features)`
        - parameters: `w` of `(*window, inputs / groups, features)` and `b` of `(features,)`

    Examples:
        A window of three ones sums each position with its neighbours.

        >>> params, x = {"w": jnp.ones((3, 1, 1))}, [[[1.0], [2.0], [3.0], [4.0]]]
        >>> print(jn.Conv(1, (3,), bias=False).apply(params, {}, x)[0].ravel())
        [3. 6. 9. 7.]

        With a stride, `"same"` and `padding=1` place the windows differently.

        >>> for padding in "same", 1:
        ...     print(jn.Conv(1, (3,), stride=2, padding=padding, bias=False).apply(params, {}, x)[0].ravel())
        [6. 7.]
        [3. 9.]
    """

    folds_as = "product"

    def forward(self, params: Params, state: State, x: Image, ctx: Context) -> tuple[Image, State, Cache]:
        x = self._checked(params, x, ctx.mask)
        return self.product(params, x, ctx, Finish(params["b"] if self.bias else None)), state, (x, ctx.mask)

    def backward(self, params: Params, cache: Cache, dy: Image) -> tuple[Params, Image]:
        (x, mask), w = cache, params["w"]
        lowering = self._lowering(x, w, mask)
        dw = lowering.kernel_gradient(self.windows.aligned(x, mask), dy)
        return self._with_bias_gradient(dw, dy), self.windows.unaligned(lowering.input_gradient(dy, w), mask)

    def product(self, params: Params, x: Image, ctx: Context, finish: Finish) -> Image:
        """The convolution, with a finish in place of the bias."""
        x, w = self._checked(params, x, ctx.mask), params["w"]
        return self._lowering(x, w, ctx.mask).convolve(self.windows.aligned(x, ctx.mask), w, finish)

    @property
    def input_weights(self) -> tuple[str, ...]:
        return ("",)

    def _lowering(self, x: Image, w: Array, mask: Mask) -> Lowering:
        return lower(self.windows.grid(x, mask), x.shape[0], w, self.groups)


@dataclass(frozen=True)
class ConvTranspose(_Filters):
    r"""The transposed convolution, which enlarges its input: each position paints a window onto the output.

    $$y_q = b + \sum_{s p + d k = q} x_p W_k$$

    $p$ is a position of the input and $k$ a place in the window. Where windows overlap, they add up.

    Args:
        features: the number of output channels.
        window: its size on each axis of positions: `(3,)` for sequences, `(3, 3)` for images.
        stride: the step $s$ between windows in the output, and so the factor by which it grows.
        padding: what is cut from the output, in the forms of `Conv`. `"same"` and `"causal"` leave
            `size * stride` positions. PyTorch's `padding=p, output_padding=q` is the pair `(p, p - q)`, for
            `q` up to `p`.
        dilation: the step $d$ between the places in a window.
        groups: splits the channels into this many groups, each of which feeds its own features.
        bias: whether to add $b$.
        initializer: draws $W$, as in `Dense`.

    Shapes:
        - input: `(rows, *positions, inputs)`
        - output: `(rows, *new positions, features)`
        - parameters: `w` of `(*window, inputs / groups, features)` and `b` of `(features,)`

    Examples:
        >>> params = {"w": jnp.array([1.0, 10.0]).reshape(2, 1, 1)}
        >>> y, _ = jn.ConvTranspose(1, (2,), stride=2, bias=False).apply(params, {}, [[[1.0], [2.0], [3.0]]])
        >>> print(y.ravel())
        [ 1. 10.  2. 20.  3. 30.]
    """

    def forward(self, params: Params, state: State, x: Image, ctx: Context) -> tuple[Image, State, Cache]:
        x, w = masked(self._checked(params, x, ctx.mask), ctx.mask), swapped(params["w"], self.groups)
        y = lower(self._grid(x), x.shape[0], w, self.groups).input_gradient(x, w)
        return self._biased(params, y), state, (x, ctx.mask)

    def backward(self, params: Params, cache: Cache, dy: Image) -> tuple[Params, Image]:
        (x, mask), w = cache, swapped(params["w"], self.groups)
        lowering = lower(self._grid(x), x.shape[0], w, self.groups)
        dw = swapped(lowering.kernel_gradient(dy, x), self.groups)
        return self._with_bias_gradient(dw, dy), masked(lowering.convolve(operand(dy, w), w), mask)

    def output_mask(self, mask: Bool[Array, "rows ..."], x: Image, y: Image) -> Bool[Array, "rows ..."]:
        if y.shape == (*x.shape[:-1], self.features) and max(self.windows.stride) == 1:
            return mask
        spans, grid = [], self._grid(x)
        for axis, stride in enumerate(grid.stride[: mask.ndim - 1]):
            start, length = span(mask, axis)
            shorter_by = (x.shape[axis + 1] - length) * stride
            spans.append((start * stride, (grid.inputs[axis] - shorter_by) * (length > 0)))
        return box(spans, y)

    def _grid(self, x: Image) -> Grid:
        """The windows of the convolution that leads from this layer's output to its input."""
        windows, sizes, pads = self.windows, [], []
        for axis, (length, stride) in enumerate(zip(x.shape[1:-1], windows.stride, strict=True)):
            overhang = windows.reach(axis) - stride
            before, after = windows.pads(axis, length * stride)
            if self.padding in ("same", "causal"):
                before = before if self.padding == "same" else 0
                after = overhang - before
            sizes.append(length * stride + overhang - before - after)
            pads.append((before, after))
        if min(sizes) < 1:
            raise ShapeError(f"expected an input that outlasts padding {self.padding}, got shape {x.shape}")
        return Grid(tuple(sizes), windows.window, windows.stride, windows.dilation, tuple(pads))


@dataclass(frozen=True)
class LocallyConnected(_Filters):
    r"""A `Conv` in which every output position has weights of its own, so the input's size is fixed.

    $$y_p = b_p + \sum_k x_{s p + d k} W_{p, k}$$

    Args:
        features: the number of output channels.
        window: its size on each axis of positions: `(3,)` for sequences, `(3, 3)` for images.
        stride: the step $s$ between windows.
        padding: the zeros around the input, as in `Conv`.
        dilation: the step $d$ between the places in a window.
        groups: splits the channels into this many groups, each of which feeds its own features.
        bias: whether to add $b$.
        initializer: draws each position's weights, as in `Dense`.

    Shapes:
        - input: `(rows, *positions, inputs)`
        - output: `(rows, *new positions, features)`
        - parameter `w`: `(*new positions, *window, inputs / groups, features)`
        - parameter `b`: `(*new positions, features)`

    Examples:
        The first window adds its two inputs, and the second takes their difference.

        >>> params = {"w": jnp.array([[1.0, 1.0], [-1.0, 1.0]]).reshape(2, 2, 1, 1)}
        >>> layer = jn.LocallyConnected(1, (2,), padding="valid", bias=False)
        >>> print(layer.apply(params, {}, [[[1.0], [2.0], [7.0]]])[0].ravel())
        [3. 5.]
    """

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        positions, one = self.windows.grid(x).outputs, super().init
        params = jax.vmap(lambda key: one(key, x)[0])(jax.random.split(key, math.prod(positions)))
        return {name: p.reshape(*positions, *p.shape[1:]) for name, p in params.items()}, {}

    def forward(self, params: Params, state: State, x: Image, ctx: Context) -> tuple[Image, State, Any]:
        x, w = self._checked(params, x, ctx.mask), params["w"]
        grid = self.windows.grid(x, ctx.mask)
        if grid.outputs != (expected := w.shape[: len(self.window)]):
            raise ShapeError(
                f"expected the size it was made for, with {expected} windows, got shape {x.shape}"
            )
        patches = grid.patches(self.windows.aligned(x, ctx.mask))
        patches = patches.reshape(x.shape[0], math.prod(expected), -1, self.groups, w.shape[-2])
        y = einsum("npkgi,pkigo->npgo", patches, self._by_group(w)).reshape(x.shape[0], *expected, -1)
        return self._biased(params, y), state, (x, ctx.mask, patches)

    def backward(self, params: Params, cache: Any, dy: Image) -> tuple[Params, Image]:
        (x, mask, patches), w = cache, params["w"]
        grouped = dy.reshape(*patches.shape[:2], self.groups, -1)
        dw = einsum("npkgi,npgo->pkigo", patches, grouped).reshape(w.shape)
        dpatches = einsum("npgo,pkigo->npkgi", grouped, self._by_group(w))
        dx = self.windows.grid(x, mask).overlay_patches(dpatches.reshape(*dy.shape[:-1], -1))
        return {"w": dw} | ({"b": dy.sum(0)} if self.bias else {}), self.windows.unaligned(dx, mask)

    def _by_group(self, w: Array) -> Array:
        return w.reshape(-1, math.prod(self.window), w.shape[-2], self.groups, self.features // self.groups)
