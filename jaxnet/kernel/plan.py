"""Loop nests, which say what the kernel is to compute, and the plan, which encodes them as integers.

A loop nest adds `a[i] * b[j]` to `c[k]` for every combination of steps along its axes, where each step moves
`i`, `j` and `k` by that axis's strides. Any such nest is a batched matrix product, in which an axis's role
follows from the arrays where its stride is not zero:

    rows (M): a and c      columns (N): b and c      depth (K, summed): a and b      batch: all three
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxnet.kernel.vectors import Registers

A, B, C = range(3)
BATCH, ROWS, COLUMNS = range(3)
MAX_DEPTH, MAX_COLUMNS = 512, 768
"""The largest cache block, in terms of the sum and in columns of the result."""

_MIN_WORK_PER_THREAD = 2**16  # in vector operations: less does not pay for waking a thread
_UNPACKED_TILES = 8  # packing `b` pays only if more rows of tiles than this will read it


class Axis(NamedTuple):
    """One loop of a nest: its number of steps, and its stride in each of the three arrays."""

    size: int
    strides: tuple[int, ...]


class LoopNest(NamedTuple):
    """Nested loops that sum products of `a` and `b` into `c`.

    Attributes:
        starts: the first offset in each of the three arrays.
        accumulates: whether it adds to the partial sums in `c`. Otherwise it overwrites its part of `c`.
    """

    starts: tuple[int, ...]
    axes: tuple[Axis, ...]
    accumulates: bool = False

    def reordered(self, order: Sequence[int]) -> LoopNest:
        """The same nest, with its arrays in another order."""
        axes = tuple(Axis(size, tuple(strides[i] for i in order)) for size, strides in self.axes)
        return LoopNest(tuple(self.starts[i] for i in order), axes, self.accumulates)


class Header(NamedTuple):
    """The first words of a plan. A `NestRecord` for each nest follows, and then their tables of axes.

    Attributes:
        nests: the number of loop nests.
        max_threads: how many threads the work is enough for.
        vectors: the epilogue's vectors: 0 for none, 1 for a bias, and 2 for a bias and a scale.
        rectifies: whether the epilogue ends with a ReLU.
    """

    nests: int
    max_threads: int
    vectors: int
    rectifies: int


class NestRecord(NamedTuple):
    """A loop nest as the generated code reads it.

    Attributes:
        a, b, c: the first offset in each array.
        batch, rows, depth: the position in the plan of each role's table of axes. A table holds the product
            of the sizes, the number of axes, and then each axis's size and three strides, innermost first.
        column_stride: the columns' stride in `b`. In `c` it is always 1.
        block_depth, block_columns: the size of a cache block.
        packs: whether each block of `b` is packed before it is used.
        split: whether threads divide the `BATCH`, the `ROWS` or the `COLUMNS`.
    """

    a: int
    b: int
    c: int
    accumulates: int
    batch: int
    rows: int
    depth: int
    columns: int
    column_stride: int
    block_depth: int
    block_columns: int
    packs: int
    split: int


class Roles(NamedTuple):
    """A loop nest's axes by role, innermost first.

    Vectors lie along the columns, so only an axis that is contiguous in `c` can take that role.
    """

    batch: list[Axis]
    rows: list[Axis]
    depth: list[Axis]
    columns: Axis

    @classmethod
    def of(cls, nest: LoopNest) -> Roles:
        axes = [axis for axis in nest.axes if axis.size != 1]
        kept = _merged((axis for axis in axes if axis.strides[C]), C)
        depth = _merged((axis for axis in axes if not axis.strides[C]), B)
        has_columns = kept and kept[0].strides[C] == 1 and not kept[0].strides[A]
        columns = kept.pop(0) if has_columns else Axis(1, (0, 1, 1))
        batch, rows = ([axis for axis in kept if bool(axis.strides[B]) == moves] for moves in (True, False))
        return cls(batch, rows, depth, columns)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return _count(self.batch), _count(self.rows), _count(self.depth), self.columns.size

    def work(self, registers: Registers) -> int:
        """About how many vector operations it takes. The smallest tile is half as high as a whole one."""
        batch, rows, depth, columns = self.sizes
        return (
            batch * max(rows, registers.tile_rows // 2) * (depth + 1) * math.ceil(columns / registers.lanes)
        )


def plan(
    loop_nests: Sequence[LoopNest],
    sizes: Sequence[int],
    registers: Registers,
    vectors: Sequence[int] = (),
    rectifies: bool = False,
) -> np.ndarray:
    """Check loop nests, and encode them as the int64 words that the generated code reads.

    Args:
        sizes: the number of elements in `a`, `b` and `c`.
        vectors: the lengths of the epilogue's bias and scale, for those that it has.
        rectifies: whether the epilogue ends with a ReLU.

    Raises:
        ValueError: if an offset would lie outside its array, or a nest would write a result twice.
    """
    loop_nests = [nest for nest in loop_nests if all(size for size, strides in nest.axes if strides[C])]
    first_table = len(Header._fields) + len(loop_nests) * len(NestRecord._fields)
    nests, tables, work = [], [], 0
    for nest in loop_nests:
        roles, table_offsets = Roles.of(nest), []
        _check_bounds(nest.starts, roles, sizes, vectors)
        for axes in roles[:3]:
            table_offsets.append(first_table + len(tables))
            axes = axes or [Axis(1, (0, 0, 0))]
            tables += [
                _count(axes),
                len(axes),
                *(word for size, strides in axes for word in (size, *strides)),
            ]
        nests += NestRecord._make(
            [*nest.starts, nest.accumulates, *table_offsets, *_schedule(roles, registers)]
        )
        work += roles.work(registers)
    header = Header(len(loop_nests), max(work // _MIN_WORK_PER_THREAD, 1), len(vectors), rectifies)
    return np.array([*header, *nests, *tables], np.int64)


def _schedule(roles: Roles, registers: Registers) -> tuple[int, ...]:
    """Choose the blocking, packing and threading: the fields of a `NestRecord` from `columns` on."""
    (batch, rows, depth, columns), stride = roles.sizes, roles.columns.strides[B]
    panel = registers.lanes * registers.tile_vectors
    block_depth = _even_blocks(max(depth, 1), MAX_DEPTH)
    max_columns = min(registers.block_floats // (block_depth + registers.lanes), MAX_COLUMNS)
    panels = _even_blocks(math.ceil(columns / panel), max_columns // panel)
    ragged = columns % registers.lanes > 0 and not registers.masks_are_free
    packs = stride != 1 or ragged or rows > _UNPACKED_TILES * registers.tile_rows
    split = BATCH if batch >= 8 else ROWS if rows > columns else COLUMNS
    return columns, stride, block_depth, panels * panel, packs, split


def _check_bounds(starts: Sequence[int], roles: Roles, sizes: Sequence[int], vectors: Sequence[int]) -> None:
    """Refuse a nest that would leave its arrays or race with itself. The generated code checks nothing.

    Offsets are linear in the loop counters, so it is enough to check each loop's first and last step.
    """
    kept = [roles.columns, *roles.rows, *roles.batch]
    for array in (A, B, C) if _count(roles.depth) else (C,):
        spans = [(size - 1) * strides[array] for size, strides in kept + roles.depth]
        first, last = (starts[array] + sum(pick(span, 0) for span in spans) for pick in (min, max))
        if first < 0 or last >= sizes[array]:
            raise ValueError(f"offsets {first} to {last} do not fit an array of {sizes[array]} values")
    reached = 0
    for size, strides in sorted((axis for axis in kept if axis.size > 1), key=lambda axis: axis.strides[C]):
        if strides[C] <= reached:  # two steps could write the same element
            raise ValueError("a loop nest must write each result once")
        reached += (size - 1) * strides[C]
    if any(size != roles.columns.size for size in vectors):
        raise ValueError(f"vectors of {vectors} values do not fit {roles.columns.size} columns")


def _merged(axes: Iterable[Axis], array: int) -> list[Axis]:
    """Sort axes by their stride in one array, and fuse neighbours that act as one axis in all three."""
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: abs(axis.strides[array])):
        if merged and axis.strides == tuple(merged[-1].size * stride for stride in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def _count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _even_blocks(total: int, limit: int) -> int:
    """The block size that splits `total` evenly into the fewest blocks of at most `limit`."""
    return math.ceil(total / math.ceil(total / limit))
