"""What simple models make of the same data, which tells a hard task from a faulty network."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxnet.core import walk
from jaxnet.core.arrays import as_jax
from jaxnet.core.layer import Layer
from jaxnet.core.padding import without_padding
from jaxnet.inspection.answers import Answers, squared_correlation

_FEWEST_ROWS, _MOST_ROWS, _MOST_FEATURES, _BUCKETS = 50, 1000, 4096, 509
_CHANCE = 12  # a squared correlation times the number of rows, which unrelated data seldom reaches


class Probe(NamedTuple):
    """The best skill of kernel ridge regression, on rows that it was not fitted to. See `Answers.skill`."""

    skill: float
    finds_a_link: bool


def probe(net: Layer, found: Answers) -> Probe | None:
    """None unless each row has one class, or quantities, for its target."""
    if found.x is None or found.skill is None or len(found.targets) < _FEWEST_ROWS:
        return None
    # An autoencoder is meant to lose what ridge regression would simply copy.
    if found.targets[0].size > 1 and any(a.size == found.targets.size for a in jax.tree.leaves(found.x[0])):
        return None
    rows = np.random.default_rng(0).permutation(len(found.targets))[:_MOST_ROWS]
    if found.labels is None:
        y = found.targets[rows].reshape(len(rows), -1)[:, :_MOST_FEATURES].astype(float)
    else:
        y = (found.labels[rows, None] == np.unique(found.labels[rows])).astype(float)
    x, mask = jax.tree.map(lambda array: array[rows], found.x)
    features = _features(net, x, mask)
    products = features @ features.T / features.shape[1]
    distances = np.diag(products)[:, None] + np.diag(products) - 2 * products
    distances /= distances.mean() or 1
    kernels = [products * 10, products / 10, *(3 * np.exp(-width * distances) for width in (1, 5, 30))]
    y -= y.mean(axis=0)
    guesses = [_left_out(kernel, y) for kernel in kernels]
    spread = np.where(y.any(axis=0), y.std(axis=0), 1)  # or a large target would hide the link to a small one
    link = max(squared_correlation(guess / spread, y / spread) for guess in guesses)
    return Probe(max(squared_correlation(guess, y) for guess in guesses), link * len(rows) > _CHANCE)


def _left_out(kernel: Float[np.ndarray, "rows rows"], y: np.ndarray) -> np.ndarray:
    """Each row's prediction from all the others, which ridge regression gives in closed form."""
    inverse = np.linalg.inv(kernel + np.eye(len(kernel)))
    return y - inverse @ y / np.diag(inverse)[:, None]


def _features(net: Layer, x: object, mask: object) -> Float[np.ndarray, "rows features"]:
    arrays, structure = jax.tree.flatten(without_padding(as_jax(x), mask))
    ids = {index for index, _, _ in walk.id_inputs(net, structure.unflatten(range(len(arrays))))}
    flat = (np.asarray(array).reshape(len(array), -1) for array in arrays)
    parts = [_counts(array) if index in ids else array for index, array in enumerate(flat)]
    features = np.hstack([part[:, :: -(-part.shape[1] // _MOST_FEATURES)] for part in parts], dtype=float)
    spread = features.std(axis=0)
    return np.clip((features - features.mean(axis=0)) / np.where(spread > 0, spread, 1), -4, 4)


def _counts(ids: np.ndarray) -> np.ndarray:
    """How often each id occurs in a row, and each id at each position, hashed to a few columns."""
    counts, rows = np.zeros((len(ids), 2 * _BUCKETS)), np.arange(len(ids))[:, None]
    placed = ids.astype(np.int64) + (int(ids.max()) + 1) * np.arange(ids.shape[1])
    np.add.at(counts, (rows, ids.astype(np.int64) % _BUCKETS), 1)
    np.add.at(counts, (rows, _BUCKETS + placed % _BUCKETS), 1)
    return counts
