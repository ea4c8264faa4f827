"""Layers that combine several inputs."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxnet.core import padding
from jaxnet.core.arrays import describe, float_type, leading, masked
from jaxnet.core.errors import ShapeError
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.layers.products import einsum

Values = Float[Array, "rows ..."]
Inputs = tuple[Values, ...]
Mask = Bool[Array, "rows ..."] | None


def _require_several(x: Any, count: int | None = None) -> None:
    if not isinstance(x, tuple) or len(x) < 2 or len(x) != (count or len(x)) or len({v.ndim for v in x}) > 1:
        raise ShapeError(f"expected {count or 'several'} inputs with equally many axes, got {describe(x)}")


def _operands(x: Any) -> Inputs:
    """Inputs that broadcast, as floats: sums and products of uint8 would wrap around."""
    _require_several(x)
    if any(len(set(sizes) - {1}) > 1 for sizes in zip(*(v.shape for v in x), strict=True)):
        raise ShapeError(f"expected inputs of one shape, apart from axes of size 1, got {describe(x)}")
    return tuple(v.astype(float_type(v)) for v in x)


def _sum_to(d: Values, x: Values) -> Values:
    """The backward pass of broadcasting."""
    return d.sum(tuple(axis for axis in range(x.ndim) if x.shape[axis] != d.shape[axis]), keepdims=True)


@dataclass(frozen=True)
class Add(Layer):
    r"""Adds two or more inputs. In `jn.graph`, write `a + b`.

    $$y = x_1 + x_2 + \dots$$

    The inputs are a tuple of arrays with equally many axes. Axes of size 1 broadcast, and all others must
    agree with the output's.

    Examples:
        >>> y, _ = jn.Add().apply({}, {}, ([[1.0, 2.0]], [[10.0, 20.0]], [[100.0]]))
        >>> print(y)
        [[111. 122.]]
    """

    def forward(self, params: Params, state: State, x: Inputs, ctx: Context) -> tuple[Values, State, Inputs]:
        x = _operands(x)
        return sum(x[1:], start=x[0]), state, x

    def backward(self, params: Params, cache: Inputs, dy: Values) -> tuple[Params, Inputs]:
        return {}, tuple(_sum_to(dy, x) for x in cache)


@dataclass(frozen=True)
class Subtract(Layer):
    """The first input less the second. Axes of size 1 broadcast."""

    def forward(self, params: Params, state: State, x: Inputs, ctx: Context) -> tuple[Values, State, Inputs]:
        a, b = _operands(x)
        return a - b, state, (a, b)

    def backward(self, params: Params, cache: Inputs, dy: Values) -> tuple[Params, Inputs]:
        return {}, (_sum_to(dy, cache[0]), -_sum_to(dy, cache[1]))


@dataclass(frozen=True)
class Multiply(Layer):
    r"""Multiplies two or more inputs, element by element. In `jn.graph`, write `a * b`.

    $$y = x_1 \cdot x_2 \cdots$$

    The inputs are a tuple of arrays with equally many axes. Axes of size 1 broadcast, and all others must
    agree with the output's.

    Examples:
        >>> y, _ = jn.Multiply().apply({}, {}, ([[1.0, 2.0]], [[10.0, 20.0]]))
        >>> print(y)
        [[10. 40.]]
    """

    def forward(self, params: Params, state: State, x: Inputs, ctx: Context) -> tuple[Values, State, Inputs]:
        x = _operands(x)
        return math.prod(x[1:], start=x[0]), state, x

    def backward(self, params: Params, cache: Inputs, dy: Values) -> tuple[Params, Inputs]:
        return {}, tuple(
            _sum_to(math.prod(cache[:i] + cache[i + 1 :], start=dy), x) for i, x in enumerate(cache)
        )


def ones_at_padding(x: Values, real: Mask) -> Values:
    """For a divisor or a base: padding may hold zeros, and their NaN would reach the weights' gradients."""
    return x if real is None else jnp.where(leading(real, x), x, 1)


@dataclass(frozen=True)
class Divide(Layer):
    """The first input over the second. Axes of size 1 broadcast."""

    def forward(self, params: Params, state: State, x: Inputs, ctx: Context) -> tuple[Values, State, Any]:
        a, b = _operands(x)
        real = padding.common(ctx.mask) if jax.tree.leaves(ctx.mask) else None
        divisor = ones_at_padding(b, real)
        y = a / divisor
        return y, state, (a, b, divisor, y, real)

    def backward(self, params: Params, cache: Any, dy: Values) -> tuple[Params, Inputs]:
        a, b, divisor, y, real = cache
        return {}, (_sum_to(dy / divisor, a), _sum_to(masked(-dy * y / divisor, real), b))


@dataclass(frozen=True)
class Concatenate(Layer):
    """Lays two or more inputs side by side along one axis.

    The inputs are a tuple of arrays whose shapes differ only along that axis. If it is an axis of positions,
    their padding masks are joined too.

    Args:
        axis: any axis but the rows. By default the features.

    Examples:
        >>> y, _ = jn.Concatenate().apply({}, {}, ([[1.0, 2.0]], [[3.0]]))
        >>> print(y)
        [[1. 2. 3.]]
    """

    axis: int = -1

    def forward(self, params: Params, state: State, x: Inputs, ctx: Context) -> tuple[Values, State, Inputs]:
        _require_several(x)
        if not 0 < abs(self.axis) < x[0].ndim:
            raise ShapeError(f"expected an axis after the rows, got axis {self.axis} for {describe(x)}")
        axis = self.axis % x[0].ndim
        if len({v.shape[:axis] + v.shape[axis + 1 :] for v in x}) > 1:
            raise ShapeError(f"expected inputs that differ only along axis {self.axis}, got {describe(x)}")
        return jnp.concatenate(x, axis), state, x

    def backward(self, params: Params, cache: Inputs, dy: Values) -> tuple[Params, Inputs]:
        ends = itertools.accumulate(x.shape[self.axis] for x in cache[:-1])
        return {}, tuple(jnp.split(dy, list(ends), self.axis))

    def output_mask(self, mask: tuple[Mask, ...], x: Inputs, y: Values) -> Mask:
        axis, rank = self.axis % y.ndim, max(m.ndim for m in mask if m is not None)
        if axis >= rank:
            return super().output_mask(mask, x, y)
        parts = [jnp.ones(v.shape[:rank], bool) if m is None else m for m, v in zip(mask, x, strict=True)]
        return jnp.concatenate(parts, axis)


@dataclass(frozen=True)
class InnerProduct(Layer):
    r"""The dot product of two inputs over their last axis, which scores how well two vectors match.

    $$y = \sum_i a_i b_i$$

    Shapes:
        - input: a pair of `(rows, ..., features)`, in which other axes of size 1 broadcast
        - output: `(rows, ..., 1)`

    Examples:
        >>> y, _ = jn.InnerProduct().apply({}, {}, ([[1.0, 2.0]], [[3.0, 4.0]]))
        >>> print(y)
        [[11.]]
    """

    def forward(self, params: Params, state: State, x: Inputs, ctx: Context) -> tuple[Values, State, Inputs]:
        _require_several(x, 2)
        x = _operands(x)
        a, b = x
        if a.shape[-1] != b.shape[-1]:
            raise ShapeError(f"expected vectors of one length, got {describe(x)}")
        return (a * b).sum(axis=-1, keepdims=True), state, x

    def backward(self, params: Params, cache: Inputs, dy: Values) -> tuple[Params, Inputs]:
        a, b = cache
        return {}, (_sum_to(dy * b, a), _sum_to(dy * a, b))


@dataclass(frozen=True)
class MatMul(Layer):
    r"""The matrix product of two inputs, in each row. In `jn.graph`, write `a @ b`.

    $$y_{ij} = \sum_k a_{ik} b_{kj}$$

    Padded positions count as zeros.

    Shapes:
        - input: a pair of `(rows, ..., i, k)` and `(rows, ..., k, j)`
        - output: `(rows, ..., i, j)`

    Examples:
        >>> a, b = [[[1.0, 2.0], [3.0, 4.0]]], [[[10.0], [1.0]]]
        >>> print(jn.MatMul().apply({}, {}, (a, b))[0])
        [[[12.]
          [34.]]]
    """

    def forward(self, params: Params, state: State, x: Inputs, ctx: Context) -> tuple[Values, State, Any]:
        _require_several(x, 2)
        masks = ctx.mask or (None, None)
        a, b = map(masked, x, masks, strict=True)
        if a.ndim < 3 or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
            raise ShapeError(f"expected shapes (rows, ..., i, k) and (rows, ..., k, j), got {describe(x)}")
        return einsum("...ik,...kj->...ij", a, b), state, (a, b, masks)

    def backward(self, params: Params, cache: Any, dy: Values) -> tuple[Params, Inputs]:
        a, b, masks = cache
        da, db = einsum("...ij,...kj->...ik", dy, b), einsum("...ik,...ij->...kj", a, dy)
        return {}, (masked(da, masks[0]), masked(db, masks[1]))

    def output_mask(self, mask: tuple[Mask, Mask], x: Inputs, y: Values) -> Mask:
        return mask[0]
