"""Values of a column at which the target jumps. Networks learn such steps poorly, and trees find them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from jaxnet.tables.columns import Column, Quantity, encode
from jaxnet.tables.reading.table import Table
from jaxnet.tables.splits import Split

_FEWEST_ROWS = 65
_MOST_ROWS = 4000
_MOST_COLUMNS = 200
_MOST_CLASSES = 10
_MOST_THRESHOLDS = 32
_TREES = 10
_CLEAR = 25  # five standard errors, squared: held-out rows take part, so chance must not pass


def with_thresholds(
    columns: tuple[Column, ...], table: Table, classes: bool, split: Split
) -> tuple[Column, ...]:
    quantities = [column for column in columns if isinstance(column, Quantity) and column.scales[0]]
    if table.rows < _FEWEST_ROWS or not 0 < len(quantities) <= _MOST_COLUMNS:
        return columns
    rows = np.random.default_rng(0).permutation(table.rows)[:_MOST_ROWS]
    table, groups = table.take(rows), len(rows) if split.in_time else len(np.unique(split.groups[rows]))
    values = [np.nan_to_num(table.x[column.name].array, nan=-np.inf) for column in quantities]
    # Trees work in float32, which ranks survive.
    levels, ranks = zip(*(np.unique(one, return_inverse=True) for one in values), strict=True)
    flags = encode(columns, table).get("flags", np.zeros((table.rows, 0)))[:, :_MOST_COLUMNS]
    x, gains = np.column_stack([*ranks, flags]), defaultdict(float)
    for place, rank, gain in _cuts(x, _targets(table, classes), _CLEAR * table.rows / groups):
        if place < len(quantities) and np.isfinite(middle := levels[place][rank : rank + 2].mean()):
            gains[quantities[place].name, middle] += gain
    best = sorted(sorted(gains, key=gains.__getitem__, reverse=True)[:_MOST_THRESHOLDS])
    found = {c.name: replace(c, thresholds=[at for name, at in best if name == c.name]) for c in quantities}
    return tuple(found.get(column.name, column) for column in columns)


def _targets(table: Table, classes: bool) -> np.ndarray:
    if not classes:
        return np.column_stack([(y - y.mean()) / (y.std() or 1) for y in table.y.values()])
    commonest = ((y, label) for y in table.y.values() for label, _ in Counter(y).most_common(_MOST_CLASSES))
    return np.column_stack([y == label for y, label in commonest]).astype(float)


def _cuts(x: np.ndarray, y: np.ndarray, clear: float) -> Iterator[tuple[int, int, float]]:
    """The column, the rank and the gain of each clear cut in a few boosted trees."""
    for _ in range(_TREES):
        model = DecisionTreeRegressor(max_leaf_nodes=8, min_samples_leaf=5, random_state=0).fit(x, y)
        tree: Any = model.tree_
        squares = tree.impurity * tree.n_node_samples
        gains = squares - squares[tree.children_left] - squares[tree.children_right]
        for node in np.flatnonzero((tree.children_left >= 0) & (gains > clear * tree.impurity)):
            yield tree.feature[node], int(tree.threshold[node]), gains[node]
        y = y - 0.7 * model.predict(x).reshape(y.shape)
