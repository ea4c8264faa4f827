"""Any number of rows, through a few compiled shapes and in bounded memory."""

import itertools
import math
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

from jaxnet.core.paths import Tree
from jaxnet.runtime.cost import Cost
from jaxnet.runtime.device import on_cpu

Item = TypeVar("Item")

_MOST_ROWS = 4096
_FREE_FLOPS = 1e6  # padding that costs less than this goes unnoticed


def chunks(
    data: Tree, cost: Cost, batch_size: int | None = None, rows: np.ndarray | None = None
) -> Iterator[tuple[Tree, int]]:
    """All rows or the given ones, in padded pieces, each with its number of real rows."""
    total = len(jax.tree.leaves(data)[0] if rows is None else rows)
    largest, start = batch_size or most_rows(cost), 0
    while (left := total - start) > 0:
        size = min(padded(left, cost), largest)
        taken = window(start, size, total)
        yield take(data, taken if rows is None else rows[taken]), min(size, left)
        start += size


def most_rows(cost: Cost) -> int:
    room = max(1, (2**26 if on_cpu() else 2**31) / cost.bytes)
    return min(2 ** int(math.log2(room)), _MOST_ROWS)


def padded(rows: int, cost: Cost) -> int:
    """The next power of eight if the padding is free. Otherwise there are four sizes to a doubling."""
    bits = math.ceil(math.log2(rows))
    coarse, step = 8 ** math.ceil(bits / 3), 2 ** max(bits - 3, 0)
    return coarse if (coarse - rows) * cost.flops < _FREE_FLOPS else math.ceil(rows / step) * step


def window(start: int, size: int, total: int) -> slice | np.ndarray:
    """This many rows from `start` on, repeating the last one past the end."""
    return (
        slice(start, start + size)
        if start + size <= total
        else np.minimum(np.arange(size) + start, total - 1)
    )


def one_ahead(started: Iterator[Item]) -> Iterator[Item]:
    """Each item once the next is started, so that the host copies one piece while another is computed."""
    waiting = list(itertools.islice(started, 1))
    for item in started:
        waiting.append(item)
        yield waiting.pop(0)
    yield from waiting


def take(data: Tree, rows: slice | np.ndarray) -> Tree:
    return jax.tree.map(lambda array: array[rows], data)
