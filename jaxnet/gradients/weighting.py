"""Sample weights: keeping them in range, and what they make of a whole row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.paths import Tree
from jaxnet.gradients.terms import Term


def weight_scale(weights: np.ndarray) -> float:
    """A power of two that brings extreme weights into range. A weighted mean does not change with it."""
    largest = float(weights.max(initial=0))
    return 1 if not largest or 2**-20 <= largest <= 2**40 else np.float64(2) ** -np.frexp(largest)[1]


def in_range(weights: Any) -> Any:
    """Weights from the host at a scale that float32 can sum. JAX's arrays stay as they are."""
    if isinstance(weights, jax.Array):
        return weights
    weights = np.asarray(weights)
    return weights * weight_scale(weights)


def row_weights(terms: tuple[Term, ...], sample_weight: Tree, real: list[Any]) -> Any:
    """How much each row counts in an auxiliary loss, or None if all count alike. NumPy arrays work too.

    That is the mean weight of the row's real positions and, of several outputs, the largest.

    Args:
        real: each term's real positions or, if there are no terms, those of the input.
    """
    weights = [term.weights(sample_weight) for term in terms] or [sample_weight]
    if not all(np.ndim(weight) for weight in weights):  # an output without weights counts every row
        return None
    xp = jnp if any(isinstance(weight, jax.Array) for weight in weights) else np

    def by_row(weight: Any, mask: Any) -> Any:
        if weight.ndim == 1 or getattr(mask, "shape", ())[: weight.ndim] != weight.shape:
            return weight.reshape(len(weight), -1).mean(1)
        mask = mask.reshape(len(weight), weight[0].size, -1).any(-1)
        return (weight.reshape(mask.shape) * mask).sum(1) / xp.maximum(mask.sum(1), 1)

    means = [by_row(weight, mask) for weight, mask in zip(weights, real, strict=True)]
    # A graph's outputs may differ in their rows, as nodes and edges do.
    return xp.stack([mean for mean in means if mean.shape == means[0].shape]).max(0)
