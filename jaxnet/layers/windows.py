"""Where sliding windows lie on an array of shape (rows, *positions, channels)."""

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxnet.core.arrays import describe, leading, masked
from jaxnet.core.errors import ShapeError, require_count, suggest

Sizes = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]
Padding = str | int | tuple[int | tuple[int, int], ...]
Image = Shaped[Array, "rows *positions channels"]
Mask = Bool[Array, "rows ..."] | None

Kernel = Float[Array, "*window inputs outputs"]
Mix = Callable[..., Sequence[Image]]

_NAMED = ("same", "valid", "causal")


def _unmixed(*taps: Image) -> Sequence[Image]:
    return taps


class Grid(NamedTuple):
    """Windows on an input of known size. A tap is one place in the window, taken in every window at once."""

    inputs: Sizes
    window: Sizes
    stride: Sizes
    dilation: Sizes
    pads: Pads

    @property
    def reach(self) -> Sizes:
        return tuple((k - 1) * d + 1 for k, d in zip(self.window, self.dilation, strict=True))

    @property
    def outputs(self) -> Sizes:
        axes = zip(self.inputs, self.pads, self.reach, self.stride, strict=True)
        return tuple((n + sum(pad) - reach) // s + 1 for n, pad, reach, s in axes)

    def taps(self, x: Image, axis: int, fill: float = 0) -> list[Image]:
        """What each place in the window sees, on one axis of positions."""
        x, stride = pad(x, axis, *self.pads[axis], fill), self.stride[axis]
        length = (self.outputs[axis] - 1) * stride + 1
        firsts = range(0, self.reach[axis], self.dilation[axis])
        return [lax.slice_in_dim(x, first, first + length, stride, axis + 1) for first in firsts]

    def overlay(self, taps: Sequence[Image], axis: int) -> Image:
        """The backward pass of `taps`: each one put back where it came from, and summed.

        Positions a stride apart are summed together and then interleaved, so no gaps are filled with zeros.
        """
        size, stride, phases = self.inputs[axis], self.stride[axis], {}
        cells = -(-size // stride)
        for index, tap in enumerate(taps):
            shift, phase = divmod(index * self.dilation[axis] - self.pads[axis][0], stride)
            tap = pad(tap, axis, shift, cells - shift - self.outputs[axis])
            phases[phase] = phases[phase] + tap if phase in phases else tap
        unseen = jnp.zeros_like(next(iter(phases.values())))
        x = jnp.stack([phases.get(phase, unseen) for phase in range(stride)], axis + 2)
        return pad(lax.collapse(x, axis + 1, axis + 3), axis, 0, size - cells * stride)

    def all_taps(self, x: Image, mix: Mix = _unmixed) -> list[Image]:
        """The taps on all axes, in row-major order. `mix` recombines those of each axis."""
        taps = [x]
        for axis in range(len(self.window)):
            taps = [tap for part in taps for tap in mix(*self.taps(part, axis))]
        return taps

    def overlay_all(self, taps: Sequence[Image], mix: Mix = _unmixed) -> Image:
        """The backward pass of `all_taps`, given the backward pass of its `mix`."""
        for axis in reversed(range(len(self.window))):
            count = self.window[axis] if mix is _unmixed else 4
            taps = [self.overlay(mix(*taps[i : i + count]), axis) for i in range(0, len(taps), count)]
        return taps[0]

    def patches(self, x: Image) -> Shaped[Array, "rows *outputs window_channels"]:
        """Each window's values as one vector, ordered as (*window, channels)."""
        for axis in reversed(range(len(self.window))):
            x = lax.collapse(jnp.stack(self.taps(x, axis), -2), -2)
        return x

    def overlay_patches(self, patches: Shaped[Array, "rows *outputs window_channels"]) -> Image:
        """The backward pass of `patches`."""
        for axis, size in enumerate(self.window):
            patches = self.overlay(jnp.split(patches, size, -1), axis)
        return patches


def pad(x: Image, axis: int, before: int, after: int, fill: float = 0) -> Image:
    """Add positions at the ends of one axis. Negative numbers remove them."""
    edges = [(before, after, 0) if other == axis + 1 else (0, 0, 0) for other in range(x.ndim)]
    return lax.pad(x, np.asarray(fill, x.dtype), edges) if before or after else x


def swapped(w: Kernel, groups: int) -> Kernel:
    """The kernel that leads from the outputs of `w` to its inputs."""
    return lax.collapse(jnp.swapaxes(w.reshape(*w.shape[:-1], groups, -1), -1, -3), -2)


class Windows(NamedTuple):
    """A layer's windows, whatever its input. With a mask, each row has those that it would have alone."""

    window: Sizes
    stride: Sizes
    dilation: Sizes
    padding: str | Pads

    def reach(self, axis: int) -> int:
        return (self.window[axis] - 1) * self.dilation[axis] + 1

    def pads(self, axis: int, length: Any) -> tuple[Any, Any]:
        """The padding before and after `length` positions: a number, or an array with one for each row."""
        if not isinstance(self.padding, str):
            return self.padding[axis]
        if self.padding == "same":
            total = self.reach(axis) - 1 - (length - 1) % self.stride[axis]
            total *= total > 0
            return total // 2, total - total // 2
        return self.reach(axis) - 1 if self.padding == "causal" else 0, 0

    def grid(self, x: Image, mask: Mask = None) -> Grid:
        """The windows on `aligned(x, mask)`."""
        inputs = list(positions_of(x, mask, len(self.window)))
        pads = [self.pads(axis, n) for axis, n in enumerate(inputs)]
        for axis in self._shifting(mask):
            inputs[axis], pads[axis] = inputs[axis] + sum(pads[axis]), (0, 0)
        grid = Grid(tuple(inputs), self.window, self.stride, self.dilation, tuple(pads))
        if min(grid.outputs) < 1:
            raise ShapeError(
                f"expected room for a window of {grid.reach} positions, got shape {x.shape}. "
                'Use padding="same", a smaller window or fewer strides before it'
            )
        return grid

    def aligned(self, x: Image, mask: Mask, fill: float = 0) -> Image:
        """`x` with `fill` at masked positions, and each row moved so that one grid suits them all."""
        if mask is None:
            return x
        x, sizes = jnp.where(leading(mask, x), x, fill), self.grid(x, mask).inputs
        for axis in self._shifting(mask):
            x = _shifted(x, axis, self._shift(mask, axis), sizes[axis], fill)
        return x

    def unaligned(self, dx: Image, mask: Mask) -> Image:
        """The backward pass of `aligned`."""
        if mask is None:
            return dx
        for axis in self._shifting(mask):
            dx = _shifted(dx, axis, -self._shift(mask, axis), mask.shape[axis + 1], 0)
        return masked(dx, mask)

    def output_mask(self, mask: Bool[Array, "rows ..."], y: Image) -> Bool[Array, "rows ..."]:
        if y.shape[: mask.ndim] == mask.shape and not self._shifting(mask):
            return mask
        spans = []
        for axis in range(mask.ndim - 1):
            start, length = span(mask, axis)
            count = (length + sum(self.pads(axis, length)) - self.reach(axis)) // self.stride[axis] + 1
            spans.append((start // self.stride[axis], count * (length > 0)))
        return box(spans, y)

    def _shifting(self, mask: Mask) -> list[int]:
        """The axes on which a row's windows depend on where it starts and on how long it is."""
        return [] if mask is None else [axis for axis in range(mask.ndim - 1) if self.stride[axis] > 1]

    def _shift(self, mask: Bool[Array, "rows ..."], axis: int) -> Int[Array, " rows"]:
        start, length = span(mask, axis)
        return self.pads(axis, length)[0] - start % self.stride[axis]


def _shifted(x: Image, axis: int, shifts: Int[Array, " rows"], size: int, fill: float) -> Image:
    sources = jnp.arange(size)[None] - shifts[:, None]
    sources = jnp.where(sources < 0, x.shape[axis + 1], sources)  # negative indices would wrap round
    return jnp.take_along_axis(x, _along(sources, axis, x.ndim), axis + 1, mode="fill", fill_value=fill)


def _along(values: Shaped[Array, "rows size"], axis: int, ndim: int) -> Shaped[Array, "rows ..."]:
    return jnp.expand_dims(values, [other for other in range(1, ndim) if other != axis + 1])


def span(mask: Bool[Array, "rows ..."], axis: int) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
    """Each row's first real position on an axis, and its length from there to the last."""
    real = mask.any([other for other in range(1, mask.ndim) if other != axis + 1])
    start, end = real.argmax(1), real.shape[1] - real[:, ::-1].argmax(1)
    return start, (end - start) * real.any(1)


def box(spans: Sequence[tuple[Array, Array]], y: Image) -> Bool[Array, "rows ..."]:
    """The mask of `y` that has these spans on its first axes of positions."""
    sides = []
    for axis, (start, length) in enumerate(spans):
        place = jnp.arange(y.shape[axis + 1])[None] - start[:, None]
        sides.append(_along((place >= 0) & (place < length[:, None]), axis, len(spans) + 1))
    return functools.reduce(jnp.logical_and, sides)


def positions_of(x: Any, mask: Mask = None, rank: int | None = None) -> Sizes:
    """The sizes of the axes between rows and channels: `rank` of them if that is given, and at least one."""
    found = getattr(x, "ndim", 0) - 2
    if found < 1 or found != (rank or found):
        axes = {1: "length", 2: "height, width", 3: "depth, height, width"}.get(rank or 0, "...")
        mend = ". Use x[..., None] for one channel" if found + 1 == (rank or 1) else ""
        raise ShapeError(f"expected one array of shape (rows, {axes}, channels), got {describe(x)}{mend}")
    if mask is not None and mask.ndim == x.ndim:
        raise ShapeError(f"expected a mask over positions, not channels, got {mask.shape} for {x.shape}")
    return x.shape[1:-1]


def read_sizes(owner: str, name: str, sizes: Any, rank: int | None = None) -> Sizes:
    """One whole number for each axis of positions. Where `rank` is known, a single one serves for all."""
    if rank and not isinstance(sizes, tuple):
        sizes = (sizes,) * rank
    if not isinstance(sizes, tuple) or len(sizes) not in ([rank] if rank else [1, 2, 3]):
        wanted = f"one number, or {rank} as the window has" if rank else "a tuple: (2,) in 1-D, (2, 2) in 2-D"
        raise ValueError(f"{owner}: {name} must be {wanted}; got {sizes!r}")
    for size in sizes:
        require_count(owner, **{name: size})
    return sizes


def read_windows(owner: str, window: Any, stride: Any, padding: Any, dilation: Any = 1) -> Windows:
    """A layer's options, checked and spelled out for each axis."""
    window = read_sizes(owner, "window", window)
    rank = len(window)
    if not isinstance(padding, str):
        axes = padding if isinstance(padding, tuple) else (padding,) * rank
        pairs = tuple(edges if isinstance(edges, tuple) else (edges, edges) for edges in axes)
        sides = [side for pair in pairs for side in pair]
        if [*map(len, pairs)] != [2] * rank or not all(isinstance(s, Integral) and s >= 0 for s in sides):  # pyright: ignore
            raise ValueError(
                f"{owner}: padding must be one of {_NAMED}, a number from 0, or a number or (before, after) "
                f"pair for each of the window's {rank} axes; got {padding!r}"
            )
        padding = pairs
    elif padding not in _NAMED:
        raise ValueError(f"{owner}: there is no padding '{padding}'. {suggest(padding.lower(), _NAMED)}")
    stride = read_sizes(owner, "stride", stride, rank)
    return Windows(window, stride, read_sizes(owner, "dilation", dilation, rank), padding)
