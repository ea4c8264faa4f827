"""How rows become batches, and when a batch is padded. `fit`, `evaluate` and `model(x)` all decide it here.

XLA compiles a program for each shape, which takes longer than most batches take to run. So a short batch is
lengthened to a width that is compiled anyway, with *padding rows*: copies of real rows, which add nothing to
the loss and whose outputs are dropped. That is done only where the user's functions cannot notice it.

`pad_rows` is the one function that adds padding rows. The three `for_...` functions decide how many, and
`training/microbatches.py` adds a few more if a batch does not divide evenly into microbatches.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxnet.core.operations import Reach
from jaxnet.core.paths import Tree
from jaxnet.runtime.cost import Cost
from jaxnet.runtime.device import on_cpu
from jaxnet.runtime.user_code import UserFunction, can_split

_MOST_ROWS = 4096
# JAX copies a CPU's input, and a copy of this size is still in the cache when it is read. Fewer rows than
# these would not make up for reading the weights again.
_CACHED_INPUT_BYTES, _ENOUGH_ROWS = 2**22, 512
# Padding that costs less than this goes unnoticed: in a single call, and in each of a loop's many steps.
_FREE_FLOPS, _FREE_FLOPS_IN_A_LOOP = 1e6, 1e5
_BRIEF_FLOPS = 2e7  # up to here, waking threads takes about as long as the work


def pad_rows(rows: Int[np.ndarray, "*lists rows"], width: int) -> Int[np.ndarray, "*lists width"]:
    """Each list of row numbers, lengthened to this width by starting it over."""
    missing = np.arange(width - rows.shape[-1]) % rows.shape[-1]
    return np.concatenate([rows, rows[..., missing]], axis=-1) if len(missing) else rows


class Span(NamedTuple):
    """A batch of `real` consecutive rows from `start` on, padded to `width`."""

    start: int
    real: int
    width: int

    @property
    def rows(self) -> slice | np.ndarray:
        if self.real == self.width:
            return slice(self.start, self.start + self.real)
        return pad_rows(np.arange(self.start, self.start + self.real), self.width)


@dataclass(frozen=True)
class Batching:
    """Some `rows`, divided into batches of `size` and a last one that may be shorter.

    Attributes:
        width, last_width: the rows of a full batch and of the last one, padding rows included.
    """

    rows: int
    size: int
    width: int
    last_width: int

    @property
    def count(self) -> int:
        return math.ceil(self.rows / self.size)

    @property
    def last_size(self) -> int:
        return self.rows - (self.count - 1) * self.size

    @property
    def padded(self) -> bool:
        return self.last_width > self.last_size

    def spans(self) -> list[Span]:
        full = [Span(index * self.size, self.size, self.width) for index in range(self.count - 1)]
        return [*full, Span(self.rows - self.last_size, self.last_size, self.last_width)]

    def arrange(self, rows: Int[np.ndarray, "*lists rows"]) -> Int[np.ndarray, "*lists count width"]:
        """Each list of row numbers as padded batches. The caller cuts the last batch to `last_width`."""
        return pad_rows(rows, self.count * self.width).reshape(*rows.shape[:-1], self.count, self.width)


def unpadded(rows: int, batch_size: int | None = None) -> Batching:
    """Just the batches that were asked for. A short last one gets a program of its own."""
    size = min(batch_size or rows, rows)
    return Batching(rows, size, size, rows % size or size)


def for_training(
    rows: int, batch_size: int | None, cost: Cost, functions: Sequence[UserFunction], batch_statistics: bool
) -> Batching:
    """The batches of one epoch. Their size is part of the result, so it is always the user's."""
    plain = unpadded(rows, batch_size)
    if plain.count > 1:
        last_width = for_short_batch(plain.last_size, plain.size, functions, batch_statistics, last=True)
        return Batching(rows, plain.size, plain.size, last_width)
    if batch_statistics:  # this batch is all the data, so padding could only count some rows twice
        return plain
    wanted = _round_width(rows, cost, _FREE_FLOPS_IN_A_LOOP)
    width = for_short_batch(rows, min(wanted, batch_size or wanted), functions, False, last=True)
    return Batching(rows, rows, width, width)


def for_short_batch(
    rows: int, width: int, functions: Sequence[UserFunction], batch_statistics: bool, last: bool
) -> int:
    """The width at which to train on a short batch: the usual `width` if it may be padded, or else its own.

    With `batch_statistics`, as in `BatchNorm`, padding is part of the result: an epoch's `last` batch, and a
    batch of one row, are topped up so that their statistics come from a full batch. That holds even if a
    function has effects, or adding a print would change what is learned.
    """
    if rows >= width:
        return rows
    if batch_statistics:
        wanted = last or rows == 1
    else:
        wanted = not any(function.needs_plain_path for function in functions)
    # Padding rows come last, so a real row may depend on its own index and on the rows before it.
    harmless = Reach.INDEX | Reach.EARLIER
    if wanted and not any(function.reach([rows, width]) & ~harmless for function in functions):
        return width
    return rows


def for_evaluation(
    rows: int,
    cost: Cost,
    functions: Sequence[UserFunction],
    batch_size: int | None = None,
    most_rows: int | None = None,
    in_a_loop: bool = False,
) -> Batching:
    """If no row affects another, large batches padded to round sizes. Otherwise `batch_size`, unpadded.

    Args:
        most_rows: the size of the large batches. By default, as many rows as need little memory.
        in_a_loop: whether one compiled loop runs them all, in which case they get one width.
    """
    most = most_rows or _rows_that_fit(cost)
    fewest = min(rows, 2)  # a user's `squeeze` would take a lone row's axis
    if in_a_loop:
        even_size = math.ceil(rows / math.ceil(rows / most))
        width = last_width = _round_width(max(even_size, fewest), cost, _FREE_FLOPS_IN_A_LOOP)
    else:
        last_size = unpadded(rows, most).last_size
        last_width = min(_round_width(max(last_size, fewest), cost, _FREE_FLOPS), most)
        width = most if rows > most else last_width
    if can_split(functions, [rows, width, last_width]):
        return Batching(rows, min(width, rows), width, last_width)
    return unpadded(rows, batch_size)


def _rows_that_fit(cost: Cost) -> int:
    room = max(1, (2**26 if on_cpu() else 2**31) / cost.bytes)
    if on_cpu() and cost.input_bytes:
        room = min(room, max(_CACHED_INPUT_BYTES / cost.input_bytes, _ENOUGH_ROWS))
    return min(2 ** int(math.log2(room)), _MOST_ROWS)


def _round_width(rows: int, cost: Cost, free_flops: float) -> int:
    """The next power of 8 or of 2 if that costs little, or else the next quarter between powers of 2."""
    bits = math.ceil(math.log2(rows))
    for coarse in 8 ** math.ceil(bits / 3), 2**bits:
        if (coarse - rows) * cost.flops < free_flops:
            return coarse
    step = 2 ** max(bits - 3, 0)
    return math.ceil(rows / step) * step


def is_brief(cost: Cost, rows: int) -> bool:
    """Whether a forward pass on this many rows is best left to one thread."""
    return on_cpu() and rows * cost.flops <= _BRIEF_FLOPS


def one_ahead[Item](started: Iterator[Item]) -> Iterator[Item]:
    """Each item once the next is started, so that the host copies one batch while another is computed."""
    waiting = list(itertools.islice(started, 1))
    for item in started:
        waiting.append(item)
        yield waiting.pop(0)
    yield from waiting


def take(data: Tree, rows: slice | np.ndarray) -> Tree:
    return jax.tree.map(lambda array: array[rows], data)


def concatenated(parts: list[Tree]) -> Tree:
    """The rows of trees of one structure, one after the other, on the host."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
