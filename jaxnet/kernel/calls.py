"""Turning a form into a call of the compiled kernel."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxnet.kernel import library
from jaxnet.kernel.forms import UNFINISHED, Finish, Form, Shape, operands
from jaxnet.kernel.plan import LoopNest, Roles, plan
from jaxnet.kernel.vectors import Registers

_FEW_ROWS, _CACHED_FLOATS = 32, 2**18


class KernelCall(NamedTuple):
    """The loop nests that compute one of a form's arrays, with offsets in the kernel's order: a, b, c.

    Attributes:
        swapped: whether `a` is the second operand and `b` the first.
        shape: the shape of the result.
    """

    loop_nests: list[LoopNest]
    swapped: bool
    shape: Shape
    registers: Registers

    @property
    def roles(self) -> list[Roles]:
        return [Roles.of(nest) for nest in self.loop_nests]

    @property
    def work(self) -> int:
        return sum(roles.work(self.registers) for roles in self.roles)

    @property
    def has_vector(self) -> bool:
        """Whether an operand or the result is a single row or column, which leaves most of a tile idle."""
        return any(1 in roles.sizes[1:] for roles in self.roles)

    @property
    def is_memory_bound(self) -> bool:
        """Whether `b` exceeds the cache and is used by so few rows that reading it takes most of the time."""
        sizes = [roles.sizes for roles in self.roles]
        return any(
            rows <= _FEW_ROWS and depth * columns > _CACHED_FLOATS for _, rows, depth, columns in sizes
        )

    def run(self, first: Array, second: Array, *vectors: Array, rectify: bool) -> Array:
        """Call the kernel through the FFI. An epilogue that it cannot fuse is applied afterwards, by XLA."""
        finish = Finish(*vectors, rectify=rectify)
        # The epilogue is fused only if every nest writes final sums across the whole last axis. That rules
        # out grouped convolutions, and nests that accumulate.
        widths = [roles.columns.size for roles in self.roles] + [vector.size for vector in vectors]
        whole_rows = all(width == self.shape[-1] > 1 for width in widths)
        fused = finish if whole_rows and not any(nest.accumulates for nest in self.loop_nests) else UNFINISHED
        arrays = *((second, first) if self.swapped else (first, second)), *fused.vectors
        a, b, *lengths = (array.size for array in arrays)
        words = plan(self.loop_nests, (a, b, math.prod(self.shape)), self.registers, lengths, fused.rectify)
        call = jax.ffi.ffi_call(library.target("contract"), jax.ShapeDtypeStruct(self.shape, np.float32))
        y = call(*arrays, plan=words)
        return y if fused is finish else finish(y)


@functools.lru_cache(maxsize=256)
def kernel_call(form: Form, result: int, registers: Registers) -> KernelCall:
    """The call for a form, with its operands in the cheaper order. Only the columns of `b` are vectorised."""
    loop_nests, (first, second), shape = form.loop_nests(result), operands(result), form.shapes[result]
    orders = {False: (first, second, result), True: (second, first, result)}
    calls = (
        KernelCall([nest.reordered(order) for nest in loop_nests], swap, shape, registers)
        for swap, order in orders.items()
    )
    return min(calls, key=lambda call: call.work)
