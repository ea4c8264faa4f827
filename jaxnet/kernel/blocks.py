"""Cache blocking: the loops around the microkernels, which compute one thread's shard of one loop nest."""

from typing import Any

from jaxnet.kernel.code import FLOAT, FLOATS, INT, INTS, Code, Value, Variable
from jaxnet.kernel.plan import BATCH, COLUMNS, MAX_COLUMNS, MAX_DEPTH, ROWS, A, B, C, Header, NestRecord
from jaxnet.kernel.tiles import BLOCK_TYPES, Block, microkernel_name, write_microkernel, write_packing
from jaxnet.kernel.vectors import Registers, Vectors

_TABLE_ROWS = 240  # rows whose offsets are computed at a time: a multiple of every tile's height
_MINUS_INFINITY = "0xFFF0000000000000"
POINTER_TYPES = INTS, *[FLOATS] * 5
"""The types of `multiply`'s pointers: the plan, a, b, c, the bias and the scale."""


def read_record(record: Any, words: Value) -> Any:
    """Load a named tuple of the class `record` from consecutive words at a pointer."""
    return record._make(words[slot] for slot in range(len(record._fields)))


def write_multiply(code: Code, registers: Registers) -> None:
    """Define `multiply(*pointers, nest, shard, shards)`, and all that it calls.

    It splits a nest's results into `shards` and computes one of them. For each block of columns and of
    depth, it packs that block of `b` if the plan says so, and runs the macrokernel on it. A sum is never
    split among shards, so its order does not depend on their number.
    """
    simd, lanes = Vectors(code, registers.lanes), registers.lanes
    _write_offsets(code)
    write_packing(code, simd)
    _write_macrokernel(code, simd, registers)

    with code.function("multiply", *POINTER_TYPES, INT, INT, INT) as arguments:
        plan, all_a, all_b, all_c, bias, scale, index, shard, shards = arguments
        header = read_record(Header, plan)
        nest = read_record(NestRecord, plan + len(Header._fields) + index * len(NestRecord._fields))
        # The table has a spare pair, since `pack` reads past the end when it looks for contiguous offsets.
        depth_table, origin = code.array(INT, 2 * MAX_DEPTH + 2), code.array(INT, 4)
        strips, total_depth = code.array(FLOAT, registers.block_floats), plan[nest.depth]
        strip_size = (nest.block_depth + lanes) * lanes  # `pack` may write up to `lanes` rows too many
        zeros, ones = (code.constants(number, MAX_COLUMNS) for number in (0.0, 1.0))
        lower_bounds = [code.value(lower_bound, FLOAT) for lower_bound in (0.0, _MINUS_INFINITY)]

        def shard_range(role: int, total: Value, grain: int) -> list[Value]:
            """This shard's start and end along a role's axes, which are split at multiples of `grain`."""
            grains, is_split = (total + (grain - 1)) // grain, nest.split.equals(role)
            ends = (code.min(grains * (shard + end) // shards * grain, total) for end in (0, 1))
            return [
                code.select(is_split, split, whole) for split, whole in zip(ends, (0, total), strict=True)
            ]

        rows = shard_range(ROWS, plan[nest.rows], registers.tile_rows)
        columns = shard_range(COLUMNS, nest.columns, lanes)
        with code.when(rows[0].equals(rows[1])):
            code.returns()
        for item in code.range(*shard_range(BATCH, plan[nest.batch], 1)):
            code.call("offsets", plan + nest.batch, item, 1, A, B, origin)
            code.call("offsets", plan + nest.batch, item, 1, C, C, origin + 2)
            for column in code.range(columns[0], columns[1], nest.block_columns):
                width = code.min(columns[1] - column, nest.block_columns)
                a, c = all_a + nest.a + origin[0], all_c + nest.c + origin[2] + column
                b = all_b + nest.b + origin[1] + column * nest.column_stride
                for k in code.range(0, code.max(total_depth, 1), nest.block_depth):
                    depth = code.min(total_depth - k, nest.block_depth)
                    code.call("offsets", plan + nest.depth, k, depth, A, B, depth_table)
                    with code.when(packs := nest.packs > 0):
                        code.call(
                            "pack", b, depth_table, depth, width, nest.column_stride, strips, strip_size
                        )
                        for step in code.range(0, depth):
                            depth_table[step * 2 + 1] = step * lanes
                    # Only the last block of depth gets the epilogue. The others get one that does nothing.
                    is_last = (k + depth).equals(total_depth)
                    block = Block(
                        a,
                        code.select(packs, strips, b),
                        c,
                        code.select(is_last & (header.vectors > 1), scale + column, ones),
                        code.select(is_last & (header.vectors > 0), bias + column, zeros),
                        depth_table,
                        depth,
                        code.select(packs, strip_size, lanes),
                        width,
                        accumulates=code.select(k > 0, 1, nest.accumulates),
                        lower_bound=code.select(is_last & (header.rectifies > 0), *lower_bounds),
                    )
                    code.call("macrokernel", plan + nest.rows, *rows, *block)


def _write_macrokernel(code: Code, simd: Vectors, registers: Registers) -> None:
    """Define `macrokernel`, which covers a block's rows from `start` to `end` with tiles."""
    tile_rows, tile_vectors, lanes = registers.tile_rows, registers.tile_vectors, registers.lanes
    shapes = [
        (rows, vectors) for rows in (tile_rows, tile_rows // 2) for vectors in range(1, tile_vectors + 1)
    ]
    for shape in shapes:
        write_microkernel(code, simd, *shape, masked=registers.masks_are_free)

    with code.function("macrokernel", INTS, INT, INT, *BLOCK_TYPES) as (axes, start, end, *given):
        block, table = Block(*given), code.array(INT, 2 * (_TABLE_ROWS + tile_rows))
        all_vectors, done = (block.columns + (lanes - 1)) // lanes, Variable(code.value(0))
        for first in code.range(start, end, _TABLE_ROWS):
            count = code.min(end - first, _TABLE_ROWS)
            code.call("offsets", axes, first, count, A, C, table)
            # A tile that reaches past the last row computes that row again, in place of the missing ones.
            for slot in code.range(count * 2, (count + tile_rows) * 2):
                table[slot] = table[slot - 2]
            for row in code.range(0, count, tile_rows):
                rows = code.select(count - row > tile_rows // 2, tile_rows, tile_rows // 2)
                done.value = code.value(0)
                with code.repeat_while(lambda: done.value < all_vectors):
                    # A tile one vector wide is the slowest. Where one would be left over, the last two
                    # tiles split their vectors evenly.
                    left, column = all_vectors - done.value, done.value * lanes
                    vectors = code.select(
                        left.equals(tile_vectors + 1), (tile_vectors + 2) // 2, code.min(left, tile_vectors)
                    )
                    rest = block._replace(
                        b=block.b + done.value * block.b_step,
                        c=block.c + column,
                        scale=block.scale + column,
                        bias=block.bias + column,
                        columns=block.columns - column,
                    )
                    for shape in shapes:
                        with code.when(rows.equals(shape[0]) & vectors.equals(shape[1])):
                            code.call(microkernel_name(*shape), table + row * 2, *rest)
                    done.value += vectors


def _write_offsets(code: Code) -> None:
    """Define `offsets`, which fills a table with pairs of offsets in the arrays `one` and `other`.

    `axes` points to a table of axes in the plan. They count as one flattened axis, of which the pairs are
    for the `count` indices from `first` on. It divides only once for each pass along the innermost axis.
    """
    with code.function("offsets", INTS, INT, INT, INT, INT, INTS) as (axes, first, count, one, other, table):
        innermost, done = axes + 2, Variable(code.value(0))
        with code.repeat_while(lambda: done.value < count):
            rest, offsets = Variable(first + done.value), [Variable(code.value(0)) for _ in range(2)]
            run = code.min(innermost[0] - rest.value % innermost[0], count - done.value)
            for slot in code.range(0, axes[1] * 4, 4):
                axis = innermost + slot
                size = axis[0]
                for offset, array in zip(offsets, (one, other), strict=True):
                    offset.value += rest.value % size * axis[array + 1]
                rest.value //= size
            strides = innermost[one + 1], innermost[other + 1]
            for step in code.range(done.value, done.value + run):
                for side, (offset, stride) in enumerate(zip(offsets, strides, strict=True)):
                    table[step * 2 + side] = offset.value
                    offset.value += stride
            done.value += run
