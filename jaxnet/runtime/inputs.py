"""Users' arrays, checked on the host before anything is compiled."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core import walk
from jaxnet.core.errors import DataError
from jaxnet.core.layer import Layer, as_mask
from jaxnet.core.paths import Tree
from jaxnet.runtime.frames import Columns, as_numbers, in_order

Rule = Callable[[np.ndarray], np.ndarray]
"""Marks the values of a block of rows that are not allowed."""

_BLOCK_VALUES = 2**17  # checks look at this many values at a time, which stay in the cache


def as_arrays(data: Any, name: str, columns: Columns = (), keep_on_device: bool = False) -> Tree:
    """NumPy arrays, copied only if need be. Dicts, and tuples of arrays, keep their structure."""
    if type(data) is np.ndarray and data.ndim and data.dtype.kind in "biuf" and data.dtype.isnative:
        return data
    if keep_on_device and isinstance(data, jax.Array) and data.ndim:
        return data
    if isinstance(data, Mapping) and not hasattr(data, "toarray"):
        return {k: as_arrays(part, f"{name}[{k!r}]", columns, keep_on_device) for k, part in data.items()}
    if isinstance(data, tuple) and all(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(data)):
        return tuple(as_arrays(part, f"{name}[{i}]", columns, keep_on_device) for i, part in enumerate(data))
    if hasattr(data, "toarray"):
        raise DataError(
            f"{name} is a sparse matrix, and layers take dense arrays. Pass {name.split()[-1]}.toarray() or, "
            "if that is too large, a source of batches that are each made dense"
        )
    data = in_order(data, columns, name)
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise DataError(
            f"{name} has masked values, first in row {np.argwhere(data.mask)[0][0]}. Fill them in"
        )
    try:
        array = data if isinstance(data, np.memmap) else np.asarray(data)
    except ValueError as error:
        raise DataError(f"{name} has rows of unequal length. Pad them, and pass mask=") from error
    if array.dtype == object and array.ndim:
        array = as_numbers(array, name)
    if array.dtype.kind not in "biuf" and array.dtype != jnp.bfloat16:
        raise DataError(
            f"{name} must be a dense array of real numbers, "
            f"got {type(data).__name__} of dtype {array.dtype}. "
            "Encode text and categories as numbers, for instance with np.unique(..., return_inverse=True)"
        )
    if array.ndim == 0:
        raise DataError(f"{name} must have one row for each example, got the single value {array}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def labelled(tree: Tree, name: str) -> dict[str, np.ndarray]:
    """Each array in a tree, under the name by which its owner knows it, such as `x['image']`."""
    return {name + jax.tree_util.keystr(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def count_rows(**trees: Tree) -> int:
    """The number of rows, which every array must share."""
    leaves = jax.tree.leaves(trees)
    if leaves and all(leaf.size and len(leaf) == len(leaves[0]) for leaf in leaves):
        return len(leaves[0])
    arrays = {label: leaf for name, tree in trees.items() for label, leaf in labelled(tree, name).items()}
    if len(lengths := {len(leaf) for leaf in leaves}) > 1:
        counts = ", ".join(f"{label} has {len(leaf)}" for label, leaf in arrays.items())
        raise DataError(f"the numbers of rows differ: {counts}. Row {min(lengths)} is incomplete")
    shapes = ", ".join(f"{label} has shape {leaf.shape}" for label, leaf in arrays.items())
    raise DataError(f"the data is empty: {shapes or 'it holds no arrays'}")


def blocks(array: np.ndarray) -> Iterator[slice]:
    """Slices of rows that cover all the values. None is empty, so each has a minimum."""
    if not array.size:
        return iter(())
    step = len(array) if isinstance(array, jax.Array) else max(1, _BLOCK_VALUES * len(array) // array.size)
    return (slice(start, start + step) for start in range(0, len(array), step))


def checksum(array: np.ndarray) -> int:
    total, array = 0, np.atleast_1d(array)
    for rows in blocks(array):
        total = zlib.crc32(array[rows].tobytes(), total)
    return total


def refuse(array: np.ndarray, name: str, rule: Rule, reason: str, used: np.ndarray | None = None) -> None:
    """Name the first row that breaks a rule. `used` marks, over leading axes, the positions that count."""
    for rows in blocks(array):
        bad = rule(array[rows])
        if used is not None:
            bad = bad & used[rows].reshape(used[rows].shape + (1,) * (bad.ndim - used.ndim))
        if bad.any():
            row, *rest = (int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
            place = f"row {rows.start + row}" + (
                f", position {tuple(rest)}".replace(",)", ")") if rest else ""
            )
            raise DataError(f"{name}, {place}, holds {array[rows][(row, *rest)]}: {reason}")


def check_numbers(array: np.ndarray, name: str, used: np.ndarray | None = None) -> None:
    """Refuse values that are not finite, or that would not survive in the dtype JAX gives them."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype.kind in "biu" and dtype == array.dtype:
        return
    if dtype == array.dtype and array.size <= _BLOCK_VALUES and _all_finite(array):
        return
    low, high, reason = _limits(dtype)
    by_column = isinstance(array, np.ndarray) and array.flags.f_contiguous  # as a frame's values are
    stored = array.T if by_column else array
    if not all(low <= stored[part].min() and stored[part].max() <= high for part in blocks(stored)):
        refuse(array, name, lambda block: ~((low <= block) & (block <= high)), reason, used)


def _all_finite(array: Any) -> bool:
    return bool((np if isinstance(array, np.ndarray) else jnp).isfinite(array).all())


@cache
def _limits(dtype: np.dtype) -> tuple[Any, Any, str]:
    if dtype.kind in "iu":
        reason = f"it does not fit {dtype}. Renumber ids from 0, or convert quantities to floats"
        return np.iinfo(dtype).min, np.iinfo(dtype).max, reason
    largest = jnp.finfo(dtype).max
    return -largest, largest, f"values must be finite in {dtype}. Drop the row or fill the value in"


def checked_inputs(
    net: Layer, x: Any, mask: Any, name: str = "x", columns: Columns = (), keep_on_device: bool = False
) -> tuple[Tree, Tree]:
    """Inputs and their padding mask as arrays, with values that the network can take."""
    x = as_arrays(x, name, columns, keep_on_device)
    mask = as_mask(mask, x, _checked_mask)
    arrays = _parts(x, mask, name)
    if len(arrays) != 1 or not arrays[0][0].size:
        ragged = len({len(array) for array, _, _ in arrays}) > 1
        if not (ragged and walk.may_mix_rows(net)):
            count_rows(**{name: x})
    whole_numbers = False
    for array, label, used in arrays:
        check_numbers(array, label, used)
        whole_numbers |= array.dtype.kind in "iu"
    if whole_numbers:
        numbered = jax.tree.structure(x).unflatten(range(len(arrays)))
        for index, limit, node in walk.id_inputs(net, numbered):
            array, label, used = arrays[index]
            reason = (
                f"node '{node}' has ids 0 to {limit - 1}. "
                "Enlarge its table, or map rare ids to one 'unknown' id"
            )
            refuse(array, label, partial(_outside, limit), reason, used)
    return x, mask


def _parts(x: Tree, mask: Tree, name: str) -> list[tuple[np.ndarray, str, np.ndarray | None]]:
    """Each array with its name and its mask, in the order of JAX's leaves."""
    if not isinstance(x, dict | tuple):
        return [(x, name, mask)]
    keys = sorted(x) if isinstance(x, dict) else range(len(x))
    return [part for key in keys for part in _parts(x[key], mask and mask[key], f"{name}[{key!r}]")]


def _checked_mask(mask: Any, dtype: type) -> np.ndarray:
    mask = as_arrays(mask, "mask")
    if mask.dtype != dtype and mask.size:
        refuse(mask, "mask", lambda m: (m != 0) & (m != 1), "use 1 for real positions and 0 for padding")
    return mask.astype(dtype, copy=False)


def _outside(limit: int, ids: np.ndarray) -> np.ndarray:
    return (ids < 0) | (ids >= limit)
