"""Any number of rows, through a few compiled shapes and in bounded memory."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxnet.core.cost import Cost
from jaxnet.core.device import on_cpu
from jaxnet.core.paths import Tree

_SIZES = (1, 8, 64, 512, 4096)
_FREE_FLOPS = 2e7  # padding that costs less than this is cheaper than another call


def chunks(
    data: Tree, cost: Cost, batch_size: int | None = None, rows: np.ndarray | None = None
) -> Iterator[tuple[Tree, int]]:
    """All rows or the given ones, in padded pieces, each with its number of real rows."""
    total = len(jax.tree.leaves(data)[0] if rows is None else rows)
    largest = batch_size or max(1, (2**26 if on_cpu() else 2**31) // cost.bytes)
    sizes = [size for size in _SIZES if size <= largest] + ([batch_size] if batch_size else [])
    start = 0
    while (left := total - start) > 0:
        snug = (s for s in sizes if s >= left and (s <= 2 * left or (s - left) * cost.flops < _FREE_FLOPS))
        size = next(snug, None) or max(s for s in sizes if s <= left)
        taken = slice(start, start + size) if size <= left else np.minimum(np.arange(size) + start, total - 1)
        yield take(data, taken if rows is None else rows[taken]), min(size, left)
        start += size


def take(data: Tree, rows: slice | np.ndarray) -> Tree:
    return jax.tree.map(lambda array: array[rows], data)
