"""Any number of rows, through a few compiled shapes and in bounded memory."""

import itertools
import math
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

from jaxnet.core.cost import Cost
from jaxnet.core.device import Tuning, on_cpu
from jaxnet.core.paths import Tree

Item = TypeVar("Item")

_MOST_ROWS = 4096
_FREE_FLOPS = 1e6  # padding that costs less than this goes unnoticed
_BRIEF_FLOPS = 2e6  # about as long as it takes to wake a thread
_TALL_ROWS, _TALL_FLOPS = 512, 3e7  # below these, Eigen's threads cost more than its kernels gain


def chunks(
    data: Tree, cost: Cost, batch_size: int | None = None, rows: np.ndarray | None = None
) -> Iterator[tuple[Tree, int]]:
    """All rows or the given ones, in padded pieces, each with its number of real rows."""
    total = len(jax.tree.leaves(data)[0] if rows is None else rows)
    room = max(1, (2**26 if on_cpu() else 2**31) / cost.bytes)
    largest = batch_size or min(2 ** int(math.log2(room)), _MOST_ROWS)
    start = 0
    while (left := total - start) > 0:
        size = min(_padded(left, cost), largest)
        taken = slice(start, start + size) if size <= left else np.minimum(np.arange(size) + start, total - 1)
        yield take(data, taken if rows is None else rows[taken]), min(size, left)
        start += size


def _padded(rows: int, cost: Cost) -> int:
    """The next power of two or, to compile fewer shapes where padding is free, of eight."""
    bits = math.ceil(math.log2(rows))
    fine, coarse = 2**bits, 8 ** math.ceil(bits / 3)
    return coarse if (coarse - rows) * cost.flops < _FREE_FLOPS else fine


def forward_tuning(cost: Cost, rows: int) -> Tuning:
    """How a forward pass over this many rows runs fastest."""
    if on_cpu() and rows * cost.flops <= _BRIEF_FLOPS:
        return "one thread"
    return "tall products" if rows >= _TALL_ROWS and rows * cost.flops >= _TALL_FLOPS else None


def one_ahead(started: Iterator[Item]) -> Iterator[Item]:
    """Each item once the next is started, so that the host copies one piece while another is computed."""
    waiting = list(itertools.islice(started, 1))
    for item in started:
        waiting.append(item)
        yield waiting.pop(0)
    yield from waiting


def take(data: Tree, rows: slice | np.ndarray) -> Tree:
    return jax.tree.map(lambda array: array[rows], data)
