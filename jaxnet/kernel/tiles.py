"""The innermost loops: microkernels, which keep a tile of sums in registers, and the packing of `b`.

They know nothing of axes. They read tables of offsets, so the same machine code serves every shape.
"""

from typing import NamedTuple

from jaxnet.kernel.code import FLOAT, FLOATS, INT, INTS, Code, Value, Variable
from jaxnet.kernel.vectors import Vectors


def microkernel_name(rows: int, vectors: int) -> str:
    return f"microkernel_{rows}_{vectors}"


class Block(NamedTuple):
    """The arguments that all microkernels of a block get: c = max(lower_bound, (a b + c) * scale + bias).

    Attributes:
        depth_table: pairs of offsets in `a` and `b`, one for each of the sum's `depth` terms.
        b_step: the distance in `b` from one vector of columns to the next.
        columns: how many columns are left in the block, from this tile's first on.
        accumulates: 1 to add to the partial sums in `c`, and 0 to overwrite `c`.
        lower_bound: zero for a ReLU, and otherwise minus infinity.
    """

    a: Value
    b: Value
    c: Value
    scale: Value
    bias: Value
    depth_table: Value
    depth: Value
    b_step: Value
    columns: Value
    accumulates: Value
    lower_bound: Value


BLOCK_TYPES = *[FLOATS] * 5, INTS, *[INT] * 4, FLOAT


def write_microkernel(code: Code, simd: Vectors, rows: int, vectors: int, masked: bool) -> None:
    """Define the microkernel for a tile that is `rows` high and `vectors` SIMD vectors wide.

    Its first argument is a table with each row's offsets in `a` and `c`. The others are a `Block`.

    Args:
        masked: whether to mask the load of the last vector of `b`. If not, `b` must hold whole vectors.
    """
    with code.function(microkernel_name(rows, vectors), INTS, *BLOCK_TYPES) as (row_table, *given):
        block = Block(*given)
        a_rows = [block.a + row_table[2 * row] for row in range(rows)]
        b_strips = [block.b + block.b_step * vector for vector in range(vectors)]
        sums = [[Variable(simd.zero) for _ in b_strips] for _ in a_rows]
        rest = block.columns - (vectors - 1) * simd.lanes
        counts = [None] * (vectors - 1) + [rest if masked else None]

        for k in code.range(0, block.depth * 2, 2):
            in_a, in_b = block.depth_table[k], (block.depth_table + k)[1]
            factors = [simd.load(strip + in_b, count) for strip, count in zip(b_strips, counts, strict=True)]
            for a_row, totals in zip(a_rows, sums, strict=True):
                number = simd.broadcast(a_row[in_a])
                for factor, total in zip(factors, totals, strict=True):
                    total.value = simd.multiply_add(number, factor, total.value)

        lower_bound = simd.broadcast(block.lower_bound)
        c_rows = [block.c + row_table[2 * row + 1] for row in range(rows)]

        def epilogue(vector: int, count: Value | None) -> None:
            at, totals = vector * simd.lanes, [row[vector] for row in sums]
            # A tile may hold the same row twice, so all loads of `c` must come before the stores.
            with code.when(block.accumulates > 0):
                for total, c_row in zip(totals, c_rows, strict=True):
                    total.value += simd.load(c_row + at, count)
            scale, bias = simd.load(block.scale + at, count), simd.load(block.bias + at, count)
            for total, c_row in zip(totals, c_rows, strict=True):
                simd.store(
                    simd.maximum(simd.multiply_add(total.value, scale, bias), lower_bound), c_row + at, count
                )

        for vector in range(vectors - 1):
            epilogue(vector, None)
        with code.when(block.columns >= vectors * simd.lanes):  # a masked store is slow with AVX2
            epilogue(vectors - 1, None)
            code.returns()
        epilogue(vectors - 1, rest)


def write_packing(code: Code, simd: Vectors) -> None:
    """Define `pack`, which copies a block of `b` into the order in which microkernels read it.

    That is a series of strips, each one vector wide and contiguous along the depth. The last strip is padded
    to a whole vector.
    """
    lanes = simd.lanes
    with code.function("pack", FLOATS, INTS, INT, INT, INT, FLOATS, INT) as arguments:
        b, depth_table, depth, columns, stride, strips, strip_size = arguments
        offsets = depth_table + 1

        with code.when(stride.equals(1)):
            whole = columns // lanes
            for k in code.range(0, depth):
                source, target = b + offsets[k * 2], strips + k * lanes
                for strip in code.range(0, whole):
                    simd.store(simd.load(source + strip * lanes), target + strip * strip_size)
                with code.when(columns > whole * lanes):
                    rest = simd.load(source + whole * lanes, columns - whole * lanes)
                    simd.store(rest, target + whole * strip_size)
            code.returns()

        # The columns are not contiguous. So load vectors along the depth, as far as that is contiguous, from
        # `lanes` columns at a time, and transpose them in registers.
        k = Variable(code.value(0))
        with code.repeat_while(lambda: k.value < depth):
            first, run = offsets[k.value * 2], Variable(code.value(1))
            max_run = code.min(depth - k.value, lanes)
            with code.repeat_while(
                lambda: (run.value < max_run) & offsets[(k.value + run.value) * 2].equals(first + run.value)
            ):
                run.value += 1
            length = run.value
            for column in code.range(0, columns, lanes):
                sources = [b + first + code.min(column + lane, columns - 1) * stride for lane in range(lanes)]
                target = strips + column // lanes * strip_size + k.value * lanes
                for row, vector in enumerate(simd.transposed([simd.load(s, length) for s in sources])):
                    simd.store(vector, target + row * lanes)
            k.value += length
