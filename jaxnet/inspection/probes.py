"""What simple models make of the same data, which tells a hard task from a faulty network."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxnet.core import walk
from jaxnet.core.layer import Layer
from jaxnet.core.padding import without_padding
from jaxnet.inspection.answers import Answers, squared_correlation

_FEWEST_ROWS, _MOST_ROWS, _MOST_FEATURES, _BUCKETS = 50, 1000, 4096, 509
_LEAST_SKILL, _CHANCE = 0.02, 20  # a squared correlation, and the same times the number of rows


class Probe(NamedTuple):
    """The best skill of kernel ridge regression, on rows that it was not fitted to. See `Answers.skill`."""

    skill: float
    rows: int

    @property
    def finds_a_link(self) -> bool:
        return self.skill > max(_LEAST_SKILL, _CHANCE / self.rows)


def probe(net: Layer, found: Answers) -> Probe | None:
    """None unless each row has one class, or quantities, for its target."""
    if found.x is None or found.skill is None or len(found.targets) < _FEWEST_ROWS:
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
    return Probe(max(squared_correlation(_left_out(kernel, y), y) for kernel in kernels), len(rows))


def _left_out(kernel: Float[np.ndarray, "rows rows"], y: np.ndarray) -> np.ndarray:
    """Each row's prediction from all the others, which ridge regression gives in closed form."""
    inverse = np.linalg.inv(kernel + np.eye(len(kernel)))
    return y - inverse @ y / np.diag(inverse)[:, None]


def _features(net: Layer, x: object, mask: object) -> Float[np.ndarray, "rows features"]:
    arrays, structure = jax.tree.flatten(without_padding(x, mask))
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
