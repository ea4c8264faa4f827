"""The operations that the kernel can run, each defined both in plain JAX and as loop nests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxnet.kernel.plan import Axis, LoopNest

Shape = tuple[int, ...]

_MIN_PRODUCTS = 2**14


class Form:
    """A bilinear operation, seen as a relation among three arrays, as y = x w relates x, w and y.

    Any of the three can be the result, computed from the other two. So one form is the operation and both its
    gradients: with the gradient of y in y's place, the result x is the gradient of x, and w that of w.
    Methods take `result` as an index, 0, 1 or 2, and the other two arrays in order as `first` and `second`.

    The fields of subclasses enter the fingerprints that checkpoints store, so they must keep their names.
    """

    @property
    def xla_is_fast(self) -> bool:
        """Whether XLA matches the kernel on small, matrix-vector and memory-bound cases of this form."""
        return False

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The shapes of the three arrays."""
        raise NotImplementedError

    @property
    def products(self) -> int:
        """How many multiplications it takes."""
        raise NotImplementedError

    @property
    def is_small(self) -> bool:
        """Whether a call of the kernel would cost more than XLA's inline code."""
        return self.xla_is_fast and self.products < _MIN_PRODUCTS

    def plain(self, result: int, first: Array, second: Array) -> Array:
        """The result in plain JAX. It defines the operation, and runs wherever the kernel does not."""
        raise NotImplementedError

    def loop_nests(self, result: int) -> list[LoopNest]:
        """Loop nests that together write the whole result, with offsets in the form's order of arrays."""
        raise NotImplementedError


class Finish(NamedTuple):
    """The epilogue of a product: y * scale + bias, and then a ReLU if `rectify` is set.

    The kernel applies it while the sums are still in registers, which saves a pass over the result. Calling
    it does the same in plain JAX. The bias and the scale lie along the last axis, and a scale needs a bias.
    """

    bias: Float[Array, " last"] | None = None
    scale: Float[Array, " last"] | None = None
    rectify: bool = False

    @property
    def vectors(self) -> list[Array]:
        return [vector for vector in (self.bias, self.scale) if vector is not None]

    def __call__(self, y: Array) -> Array:
        others = range(y.ndim - 1)
        y = y if self.scale is None else y * jnp.expand_dims(self.scale, others)
        y = y if self.bias is None else y + jnp.expand_dims(self.bias, others)
        return jnp.where(y <= 0, 0, y) if self.rectify else y


UNFINISHED = Finish()
"""The epilogue that does nothing."""


def operands(result: int) -> list[int]:
    """The indices of the two arrays from which the result is computed."""
    return [position for position in range(3) if position != result]


def strides_of(shape: Sequence[int]) -> Shape:
    """The strides of a row-major array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Product(Form):
    """An einsum of two operands, in which every letter appears in at least two of the three arrays.

    Attributes:
        letters: each array's subscripts, such as ("ni", "io", "no").
        sizes: each letter with the size of its axis.
    """

    letters: tuple[str, ...]
    sizes: tuple[tuple[str, int], ...]

    @property
    def xla_is_fast(self) -> bool:
        return True

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(tuple(map(dict(self.sizes).__getitem__, letters)) for letters in self.letters)

    @property
    def products(self) -> int:
        return math.prod(size for _, size in self.sizes)

    def plain(self, result: int, first: Array, second: Array) -> Array:
        given = ",".join(self.letters[position] for position in operands(result))
        return jnp.einsum(f"{given}->{self.letters[result]}", first, second)

    def loop_nests(self, result: int) -> list[LoopNest]:
        arrays = [
            dict(zip(letters, strides_of(s), strict=True))
            for letters, s in zip(self.letters, self.shapes, strict=True)
        ]
        axes = (
            Axis(size, tuple(strides.get(letter, 0) for strides in arrays)) for letter, size in self.sizes
        )
        return [LoopNest((0, 0, 0), tuple(axes))]


@dataclass(frozen=True)
class Mapped(Form):
    """A form under `vmap`.

    Attributes:
        size: the length of the mapped axis.
        mapped: for each array, whether it has that axis in front. At least two do.
    """

    form: Form
    size: int
    mapped: tuple[bool, ...]

    @property
    def xla_is_fast(self) -> bool:
        return self.form.xla_is_fast

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(
            (self.size,) * mapped + s for mapped, s in zip(self.mapped, self.form.shapes, strict=True)
        )

    @property
    def products(self) -> int:
        return self.size * self.form.products

    def plain(self, result: int, first: Array, second: Array) -> Array:
        axes = [0 if self.mapped[position] else None for position in operands(result)]
        each = jax.vmap(lambda *given: self.form.plain(result, *given), axes)(first, second)
        return each if self.mapped[result] else each.sum(0)

    def loop_nests(self, result: int) -> list[LoopNest]:
        strides = tuple(
            math.prod(s) * mapped for mapped, s in zip(self.mapped, self.form.shapes, strict=True)
        )
        return [
            nest._replace(axes=(*nest.axes, Axis(self.size, strides)))
            for nest in self.form.loop_nests(result)
        ]
