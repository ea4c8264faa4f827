"""Where sliding windows lie on an array of shape (rows, *positions, channels)."""

import functools
import itertools
from collections.abc import Sequence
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
Stack = Shaped[Array, "rows *positions taps channels"]
Mask = Bool[Array, "rows ..."] | None

Kernel = Float[Array, "*window inputs outputs"]

_NAMED = ("same", "valid", "causal")
_MOST_TAPS = 11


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

    def taps(self, x: Image, fill: float = 0) -> list[Image]:
        """What each place in the window sees, in row-major order."""
        x = _pad(x, self.pads, fill)
        lengths = np.multiply(np.subtract(self.outputs, 1), self.stride) + 1
        firsts = itertools.product(*(range(0, r, d) for r, d in zip(self.reach, self.dilation, strict=True)))
        return [
            lax.slice(x, (0, *first, 0), (x.shape[0], *(lengths + first), x.shape[-1]), (1, *self.stride, 1))
            for first in firsts
        ]

    def overlay(self, taps: Sequence[Image]) -> Image:
        """The backward pass of `taps`: each one put back where it came from, and summed."""
        for axis, size in reversed([*enumerate(self.window)]):
            taps = [self._overlay_on(axis, taps[start : start + size]) for start in range(0, len(taps), size)]
        return taps[0]

    def _overlay_on(self, axis: int, taps: Sequence[Image]) -> Image:
        """Positions a stride apart are summed first and then interleaved, so that no gaps are written."""
        size, stride, phases, earlier = self.inputs[axis], self.stride[axis], {}, [(0, 0)] * axis
        cells = -(-size // stride)
        for index, tap in enumerate(taps):
            shift, phase = divmod(index * self.dilation[axis] - self.pads[axis][0], stride)
            tap = _pad(tap, [*earlier, (shift, cells - shift - self.outputs[axis])])
            phases[phase] = phases[phase] + tap if phase in phases else tap
        unseen = jnp.zeros_like(next(iter(phases.values())))
        x = jnp.stack([phases.get(phase, unseen) for phase in range(stride)], axis + 2)
        return _pad(lax.collapse(x, axis + 1, axis + 3), [*earlier, (0, size - cells * stride)])

    def by_axis(self) -> list[Grid]:
        """Grids that each slide along one axis, from the last to the first: they have far fewer taps."""
        grids, inputs = [], self.inputs
        for axis in reversed(range(len(inputs))):

            def only(values: tuple, neutral: Any = 1, axis: int = axis) -> tuple:
                return tuple(value if other == axis else neutral for other, value in enumerate(values))

            grids.append(
                Grid(inputs, only(self.window), only(self.stride), self.dilation, only(self.pads, (0, 0)))
            )
            inputs = grids[-1].outputs
        return grids

    @property
    def is_long(self) -> bool:
        """Whether the taps are too many to compile one by one."""
        return max(self.window) > _MOST_TAPS

    def stacked(self, x: Image, fill: float = 0) -> Stack:
        """The taps of one of the grids from `by_axis`, as a single array."""
        if not self.is_long:
            return jnp.stack(self.taps(x, fill), -2)
        axis, sources = self._sources()
        return jnp.moveaxis(jnp.take(_pad(x, self.pads, fill), sources, axis, mode="clip"), axis + 1, -2)

    def overlay_stacked(self, stack: Stack) -> Image:
        """The backward pass of `stacked`."""
        if not self.is_long:
            return self.overlay(jnp.unstack(stack, axis=-2))
        axis, sources = self._sources()
        padded = np.add(self.inputs, np.sum(self.pads, 1))
        x = jnp.zeros((stack.shape[0], *padded, stack.shape[-1]), stack.dtype)
        x = x.at[*[slice(None)] * axis, sources].add(jnp.moveaxis(stack, -2, axis + 1))
        return _pad(x, [(-before, -after) for before, after in self.pads])

    def _sources(self) -> tuple[int, Int[Array, "windows taps"]]:
        """The array's axis on which the window slides, and the padded positions that it covers."""
        axis = self.window.index(max(self.window))
        starts = jnp.arange(self.outputs[axis]) * self.stride[axis]
        return axis + 1, starts[:, None] + jnp.arange(self.window[axis])[None] * self.dilation[axis]

    def patches(self, x: Image) -> Image:
        """Each window's values as the channels of one position, in the order (*window, channels)."""
        for grid in self.by_axis():
            x = lax.collapse(grid.stacked(x), -2)
        return x

    def overlay_patches(self, patches: Image) -> Image:
        """The backward pass of `patches`."""
        for grid in reversed(self.by_axis()):
            patches = grid.overlay_stacked(patches.reshape(*patches.shape[:-1], max(grid.window), -1))
        return patches


def _pad(x: Image, pads: Sequence[tuple[int, int]], fill: float = 0) -> Image:
    """Add positions at both ends of the first axes of positions. Negative numbers remove them."""
    edges = [(0, 0, 0), *((*pair, 0) for pair in pads)] + [(0, 0, 0)] * (x.ndim - 1 - len(pads))
    return lax.pad(x, np.asarray(fill, x.dtype), edges) if np.any(pads) else x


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
    real = mask.any(tuple(other for other in range(1, mask.ndim) if other != axis + 1))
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
