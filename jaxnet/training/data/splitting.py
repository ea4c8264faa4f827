"""Which rows are held out. The choice ignores `seed`, so that runs with different seeds can be compared."""

import numpy as np
from jaxtyping import Int

from jaxnet.core.errors import DataError

Rows = Int[np.ndarray, " rows"]


def _by_class(count: int, labels: np.ndarray | None) -> tuple[Rows, Rows]:
    """All rows, class after class and shuffled within each, and the size of each class."""
    rows = np.random.default_rng(0).permutation(count)
    if labels is None:
        return rows, np.array([count])
    return rows[np.argsort(labels[rows], kind="stable")], np.unique(labels, return_counts=True)[1]


def hold_out(count: int, fraction: float, labels: np.ndarray | None) -> tuple[Rows, Rows]:
    """Training and validation rows, with every class of two or more rows on both sides."""
    rows, sizes = _by_class(count, labels)
    quotas = np.minimum(np.maximum(np.round(fraction * sizes), 1), sizes - 1)
    held = np.arange(count) - np.repeat(np.cumsum(sizes) - sizes, sizes) < np.repeat(quotas, sizes)
    if not held.any():
        raise DataError(
            f"{count} rows are too few to hold any out, with one of each class left. Pass validation=(x, y)"
        )
    return np.sort(rows[~held]), np.sort(rows[held])


def folds(count: int, parts: int, labels: np.ndarray | None) -> list[tuple[Rows, Rows]]:
    """Training and validation rows for each fold, with each class dealt out evenly."""
    if parts > count:
        raise DataError(f"{count} rows are too few for {parts} folds")
    rows, fold = _by_class(count, labels)[0], np.arange(count) % parts
    return [(np.sort(rows[fold != k]), np.sort(rows[fold == k])) for k in range(parts)]


def resample(rows: Rows, seed: int) -> Rows:
    """A bootstrap sample: as many rows, drawn with replacement."""
    return np.sort(np.random.default_rng([seed, 1]).choice(rows, len(rows)))
