"""Which rows are held out, so that a score on them also holds on new data."""

import heapq
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxnet.core.errors import DataError
from jaxnet.tables.columns import Column
from jaxnet.tables.reading.dates import DAY
from jaxnet.tables.reading.kinds import FEWEST_GROUPS
from jaxnet.tables.reading.spelling import NUMBERINGS, listed, names_entity, shown, words_of
from jaxnet.tables.reading.table import Table, Values

Rows = Int[np.ndarray, " rows"]
Fold = tuple[Rows, Rows]
"""The rows to train on, and those held out."""

_TIMES = {"date", "timestamp", "year", "yr"}
_CYCLES = {"day", "month", "period", "quarter", "t", "time", "week"}
_FEWEST_TIMES = 5
_FEW_VALUES = 20


class Split(NamedTuple):
    """A rule for holding rows out.

    Attributes:
        groups: a number from 0 for each row. Rows with the same one stay together.
        time: the column whose order those numbers follow, if any.
        within: smaller groups, for a model of rows whose patient, shop or period was trained on.
    """

    groups: Rows
    description: str
    time: str | None = None
    within: Rows | None = None

    @property
    def in_time(self) -> bool:
        return self.time is not None

    def hold_out(self, share: float, labels: np.ndarray | None = None) -> Fold:
        if self.in_time:
            held = self._elapsed() > 1 - share
            held = (held | (self.groups == self.groups.max())) & (self.groups > 0)
        else:
            held = _dealt(self.groups, [1 - share, share], labels) == 1
        if not held.any():
            raise DataError(
                f"there are too few rows, or groups of them, to hold out {share:.0%}: {self.description}"
            )
        return np.flatnonzero(~held), np.flatnonzero(held)

    def folds(self, count: int, labels: np.ndarray | None = None) -> list[Fold]:
        """Up to this many. In time, each holds out one unbroken stretch."""
        parts = (
            (self._elapsed() * count).astype(int)
            if self.in_time
            else _dealt(self.groups, [1] * count, labels)
        )
        held = [parts == part for part in range(count)]
        return [(np.flatnonzero(~rows), np.flatnonzero(rows)) for rows in held if 0 < rows.mean() < 1]

    def take(self, rows: Rows) -> Split:
        """Unless they follow time, the groups are numbered anew by their first rows."""
        _, first, groups = np.unique(self.groups[rows], return_index=True, return_inverse=True)
        within = None if self.within is None else _numbered(self.within[rows])
        return self._replace(groups=groups if self.in_time else _numbered(first)[groups], within=within)

    def _elapsed(self) -> np.ndarray:
        """The share of rows that lie before the middle of each row's group."""
        sizes = np.bincount(self.groups)
        return ((sizes.cumsum() - sizes / 2) / sizes.sum())[self.groups]


def _dealt(groups: Rows, shares: Sequence[float], labels: np.ndarray | None) -> Rows:
    """Each row's part. Groups are dealt class by class, large ones first, to the part with the most room.

    A class's only group gets -1 and is never held out, so that the class can be learned. The choice ignores
    the seed, so that runs with different seeds can be compared.
    """
    sizes, classes = np.bincount(groups), np.zeros(groups.max() + 1, int)
    if labels is not None:
        numbers = 1 + _numbered(labels)
        classes[groups] = numbers
        classes[groups[classes[groups] != numbers]] = 0  # groups of several classes
    rough_sizes = -sizes // max(len(groups) // 50, 2)  # groups of like size come in random order
    order = np.lexsort((np.random.default_rng(0).random(len(sizes)), rough_sizes, classes))
    order = order[np.bincount(classes)[classes[order]] > 1]
    parts, loads = np.full(len(sizes), -1), [(0.5 / share, part) for part, share in enumerate(shares)]
    heapq.heapify(loads)
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        load, parts[group] = loads[0]
        heapq.heapreplace(loads, (load + size / shares[loads[0][1]], loads[0][1]))
    return parts[groups]


def choose_split(
    table: Table, columns: Sequence[Column], split: str = "auto", time: str | None = None
) -> Split:
    """By the user's groups or time column if there are any, and otherwise by what the table shows."""
    if split == "random":
        return Split(np.arange(table.rows), "rows at random")
    groups = copies = _copies(table, columns)
    repeats = table.rows - copies.max() - 1
    copied = f"copies of rows stay together ({repeats:,})" if repeats else ""
    if table.groups is not None:
        given = f"the {len(np.unique(table.groups)):,} given groups stay whole"
        return Split(_joined(copies, table.groups), _sentence(given, copied), within=copies)
    names: list[str] = []
    for name in _identifiers(table):
        # Customers and products together may link every row to every other.
        if np.bincount(joined := _joined(groups, table.x[name].entities)).max() <= table.rows / 4:
            groups, names = joined, [*names, name]
    kept = f"rows with the same {listed(names)} stay together" if names else ""
    # Days that start over for each shop are not the table's order, so with identifiers every step must fit.
    if time := time or next(_ordered(table, 1 if names else 0.9), None):
        times, latest = _times(time, table.x[time]), f"the latest rows by {shown(time)}"
        starts, ends = np.full((2, groups.max() + 1), [[table.rows], [0]])
        np.minimum.at(starts, groups, times)
        np.maximum.at(ends, groups, times)
        # Shops that last through the whole table will be there in its future too.
        if (ends - starts)[groups].mean() > times.max() / 5:
            return Split(times, latest, time, copies)
        return Split(_numbered(starts[groups]), _sentence(latest, kept, copied), time, groups)
    return Split(groups, _sentence("rows at random", kept, copied), within=copies if names else None)


def _sentence(*parts: str) -> str:
    return "; ".join(filter(None, parts))


def _numbered(values: np.ndarray) -> Rows:
    return np.unique(values, return_inverse=True)[1]


def distinct_rows(arrays: Sequence[np.ndarray], rows: int) -> Rows:
    """Numbers from 0 that are equal where all the arrays are, and do not depend on the order of the rows."""
    found = np.zeros(rows, int)
    for array in arrays:
        if found.max() + 1 < rows:
            found = _numbered(found * rows + _numbered(array))
    return found


def _copies(table: Table, columns: Sequence[Column]) -> Rows:
    """A group number for each row, which its copies share.

    Rows with equal inputs are copies, unless they are equal by chance or mostly differ in their targets.
    """
    inputs = distinct_rows([values.array for values in used(table, columns)], table.rows)
    whole = distinct_rows([inputs, *table.y.values()], table.rows)
    same_inputs, same_row = np.bincount(inputs)[inputs], np.bincount(whole)[whole]
    drawn_anew = 2 * (same_row < same_inputs).sum() > (same_inputs > 1).sum()
    if not (drawn_anew or repeats_by_chance(table, columns)):
        return inputs
    # Then rows are copies only if their targets agree too, and take so many values that this is no chance.
    telling = distinct_rows([*table.y.values()], table.rows).max() >= _FEW_VALUES and same_row.mean() <= 10
    return whole if telling else np.arange(table.rows)


def used(table: Table, columns: Sequence[Column]) -> list[Values]:
    return [table.x[column.name] for column in columns if column.kind != "ignore"]


def repeats_by_chance(table: Table, columns: Sequence[Column]) -> bool:
    """Whether the inputs take so few values that rows are bound to be equal, as new ones will be."""
    inputs = used(table, columns)

    def chance(codes: Rows) -> float:
        """That two rows agree."""
        return ((np.bincount(codes, table.weights) / table.weights.sum()) ** 2).sum()

    if any(len(np.unique(values.array)) > _FEW_VALUES for values in inputs if values.kind != "category"):
        return False
    expected = float(np.prod([chance(_numbered(values.array)) for values in inputs]))
    # Columns that depend on each other, as towns do on regions, agree more often than that.
    return chance(distinct_rows([values.array for values in inputs], table.rows)) <= 30 * expected


def _joined(first: Rows, second: np.ndarray) -> Rows:
    """The smallest groups that keep those of both whole."""
    rows = len(first)
    links = coo_array((np.ones(rows), (first, rows + _numbered(second))), shape=(2 * rows, 2 * rows))
    return _numbered(connected_components(links, directed=False)[1][first])


def _identifiers(table: Table) -> Iterator[str]:
    """Columns that name something which has several rows, going by their names or their many codes."""
    for name, values in table.x.items():
        if not values.levels:
            continue
        found = [values.levels[place] or "" for place in np.unique(values.array[values.known])]
        if FEWEST_GROUPS <= len(found) < values.known.sum():
            many = values.kind == "category" and len(found) > max(_FEW_VALUES, table.rows / 12)
            if names_entity(name) or (many and all(re.search(r"\d", code) for code in found)):
                yield name


def _ordered(table: Table, share: float) -> Iterator[str]:
    """Columns of times that run one way in at least this share of their steps."""
    for name, values in table.x.items():
        words = {*words_of(name)} if values.kind == "number" else set()
        if values.kind == "date" or words & _TIMES or (words and words <= _CYCLES | NUMBERINGS):
            known = values.array[values.known]
            steps = np.diff(known)[np.diff(known) != 0] > 0
            # Months start over each year, and the clock each day.
            cycles = not words & _TIMES if values.kind == "number" else (known // DAY == 0).all()
            needed = 1 if cycles else share
            if len(np.unique(known)) >= _FEWEST_TIMES and max(steps.mean(), (~steps).mean()) >= needed:
                yield name


def _times(name: str, values: Values) -> Rows:
    """Their ranks. Rows without one count as the earliest."""
    if values.kind not in ("date", "number"):
        raise DataError(
            f"column {shown(name)} cannot order the rows, since it holds neither dates nor numbers"
        )
    return _numbered(np.where(values.known, values.array, -np.inf))
