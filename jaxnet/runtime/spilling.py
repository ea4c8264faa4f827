"""Copies of a large model's weights, which lie in temporary files so that they take no memory."""

import math
import tempfile
from typing import Any

import jax
import numpy as np

from jaxnet.core.arrays import on_host
from jaxnet.core.paths import Tree


def spilled(weights: Tree) -> Tree:
    """A copy as views of a file without a name, which goes when they do. On a full disk, one in memory."""
    leaves, structure = jax.tree.flatten(weights)
    aligned = [math.ceil(leaf.nbytes / 64) * 64 for leaf in leaves]
    starts, failed = np.cumsum([0, *aligned]), {}
    with tempfile.TemporaryFile(buffering=0) as file:
        for index, values in enumerate(map(on_host, leaves)):
            try:
                file.seek(int(starts[index]))
                values.tofile(file)
            except OSError:
                failed[index] = values.copy()
        memory: Any = np.memmap(file, np.uint8, "c") if len(failed) < len(leaves) else None
    return structure.unflatten(
        failed[index] if index in failed else np.ndarray(leaf.shape, leaf.dtype, memory, starts[index])
        for index, leaf in enumerate(leaves)
    )
