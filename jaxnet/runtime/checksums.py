"""32-bit checksums, by which runs, checkpoints and processes are compared."""

import zlib
from collections.abc import Iterable

import jax
import numpy as np

from jaxnet.core.arrays import on_host
from jaxnet.core.paths import Tree
from jaxnet.runtime.inputs import checksum


def of_arrays(tree: Tree, seed: int = 0) -> int:
    """The checksum of all arrays in a tree, or just `seed` if it has none."""
    each = np.array([checksum(on_host(leaf)) for leaf in jax.tree.leaves(tree)], np.uint32)
    return zlib.crc32(each.tobytes(), seed)


def of_rows(trees: Iterable[Tree]) -> int:
    """The sum of the checksums of whole rows, which stays the same when rows are shuffled among the trees."""
    total = 0
    for tree in trees:
        arrays = [np.ascontiguousarray(leaf) for leaf in jax.tree.leaves(tree)]
        if len({len(array) for array in arrays}) > 1:  # as in a graph, which is one example
            total += of_arrays(arrays)
        else:
            row_bytes = np.hstack([array.reshape(len(array), -1).view(np.uint8) for array in arrays])
            total += sum(map(zlib.crc32, row_bytes))
    return total % 2**32


def of_repr(value: object) -> int:
    return zlib.crc32(repr(value).encode())
