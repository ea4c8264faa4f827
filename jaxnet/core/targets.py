"""Lining targets up with outputs. Nothing is ever broadcast."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Shaped

from jaxnet.core.errors import ShapeError


def aligned(targets: Any, shape: tuple[int, ...]) -> Any:
    """Targets in this shape. A last axis of size 1 may come or go; any other mismatch is an error."""
    if targets.shape not in (shape, (*shape, 1)) and (*targets.shape, 1) != shape:
        raise ShapeError(f"expected targets of shape {shape} to match the outputs, got {targets.shape}")
    return targets.reshape(shape)


def are_labels(targets: Any, shape: tuple[int, ...]) -> bool:
    """Whether targets for scores of this shape are class numbers, as opposed to rows of probabilities."""
    if len(shape) < 1 or shape[-1] < 2:
        raise ShapeError(
            f"expected one output for each of two or more classes, got shape {shape}. "
            "For a single logit use binary_cross_entropy"
        )
    if targets.shape not in (shape, shape[:-1], (*shape[:-1], 1)):
        raise ShapeError(
            f"expected labels of shape {shape[:-1]} or probabilities of shape {shape}, got {targets.shape}"
        )
    return targets.shape != shape


def is_class(labels: Any, classes: int) -> Any:
    """Which labels are whole numbers from 0 to `classes - 1`, for NumPy and JAX arrays alike."""
    whole = labels == labels.round() if jnp.issubdtype(labels.dtype, jnp.floating) else True
    return (labels >= 0) & (labels * 1.0 < classes) & whole


def is_distribution(targets: Any) -> Any:
    """Which rows are probabilities of classes that exclude each other, for NumPy and JAX arrays alike."""
    return (abs((targets * 1.0).sum(axis=-1) - 1) <= 0.01) & (targets >= 0).all(axis=-1)


def one_hot(labels: Shaped[Array, "*rows"], classes: int) -> Bool[Array, "*rows classes"]:
    return labels[..., None] == jnp.arange(classes).reshape((1,) * labels.ndim + (classes,))
