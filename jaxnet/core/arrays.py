"""Array helpers that layers and losses share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from jaxnet.core.errors import DataError
from jaxnet.core.paths import Tree


def trailing(v: Shaped[Array, "*last"], x: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """`v` lined up with the last axes of `x`, as a bias is."""
    return v.reshape((1,) * (x.ndim - v.ndim) + v.shape)


def leading(v: Shaped[Array, "*first"], x: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """`v` lined up with the first axes of `x`, as a mask is."""
    return v.reshape(v.shape + (1,) * (x.ndim - v.ndim))


def masked(x: Shaped[Array, "..."], mask: Bool[Array, "..."] | None) -> Shaped[Array, "..."]:
    """`x` with zeros at padded positions, whatever they held."""
    return x if mask is None else jnp.where(leading(mask, x), x, jnp.zeros((), x.dtype))


def sum_leading(x: Float[Array, "... channels"]) -> Float[Array, " channels"]:
    """The sum over all axes but the last: the backward pass of `trailing`."""
    return x.reshape(-1, x.shape[-1]).sum(axis=0)


def float_type(x: Any) -> Any:
    """The dtype of parameters that act on `x`: float32, or float64 where JAX has it enabled."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jax.dtypes.canonicalize_dtype(jnp.promote_types(x.dtype, jnp.float32))
    return jnp.result_type(float)


def filled(size: int, value: float, dtype: Any) -> Float[Array, " size"]:
    """A new vector of parameters. `jnp.full` would compile a program for each size."""
    return jax.device_put(np.full(size, value, dtype))


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array that JAX takes onto a CPU without a copy. Pages that are never written cost nothing."""
    memory = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def floats(tree: Tree) -> Tree:
    """A tree with None in place of everything that has no gradient, such as integers."""
    return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, tree)


def operand(x: Shaped[Array, "..."], other: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """`x` as a factor beside `other`. Mixed precision is bfloat16 weights, which narrow what they meet."""
    return x.astype(jnp.bfloat16) if other.dtype == jnp.bfloat16 else x


def as_jax(tree: Tree) -> Tree:
    """JAX arrays throughout. A list is read as one array. Integers that JAX would wrap around are refused."""

    def convert(leaf: Any) -> Array:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.size:
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
            if leaf.min() < limits.min or leaf.max() > limits.max:
                raise DataError(
                    f"integers from {leaf.min()} to {leaf.max()} do not fit {limits.dtype}. "
                    "Renumber ids from 0"
                )
        return jnp.asarray(leaf)

    return jax.tree.map(convert, tree, is_leaf=lambda part: isinstance(part, list))


def spec(tree: Tree, lists_are_arrays: bool = False) -> Tree:
    """The shapes and dtypes that JAX would give a tree of arrays, without their values."""

    def of(leaf: Any) -> jax.ShapeDtypeStruct:
        leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, True))

    return jax.tree.map(of, tree, is_leaf=lambda part: lists_are_arrays and isinstance(part, list))


def with_rows(tree: Tree, rows: Any) -> Tree:
    """The `spec` of a batch of this many rows."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), spec(tree))


def describe(tree: Tree) -> str:
    """The shapes of a tree of arrays, for a message."""
    return str(jax.tree.map(jnp.shape, tree))


def add_trees(a: Tree, b: Tree) -> Tree:
    """The sum of two cotangents, where None, at any depth, stands for zero."""
    if a is None or b is None:
        return b if a is None else a
    if jax.tree_util.all_leaves([a]):
        return a + b
    return jax.tree.map(add_trees, a, b, is_leaf=lambda child: child is not a)


def on_host(array: Any) -> np.ndarray:
    """An array's values, or a random key's data. If processes share the array, all of them must ask."""
    if is_key(array):
        array = jax.random.key_data(array)
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def read_only(values: np.ndarray) -> np.ndarray:
    """A view through which the array cannot be changed."""
    return np.broadcast_to(values, values.shape)


def appended(buffer: np.ndarray, used: int, new: np.ndarray) -> np.ndarray:
    """The buffer with `new` after its first entries on the last axis. It doubles when it is full."""
    if (needed := used + new.shape[-1]) > buffer.shape[-1]:
        larger = np.zeros((*new.shape[:-1], max(needed, 2 * used)), np.result_type(buffer, new))
        larger[..., :used] = buffer[..., :used]
        buffer = larger
    buffer[..., used:needed] = new
    return buffer
