"""Columns that have been read."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxnet.tables.reading.frames import Kind, Numbers


@dataclass(frozen=True)
class Values:
    """One column.

    Attributes:
        array: numbers or seconds since 1970, with NaN in gaps; or else each row's place among the `levels`.
        levels: the distinct categories or texts, of which the first is None, for a gap.
        asked: whether the user chose the kind.
        ignored: whether the user left it out. It may still tell which rows belong together.
    """

    kind: Kind
    array: np.ndarray
    levels: tuple[str | None, ...] = ()
    asked: bool = False
    ignored: bool = False

    @property
    def known(self) -> np.ndarray:
        return self.array > 0 if self.levels else ~np.isnan(self.array)

    @property
    def cells(self) -> np.ndarray:
        """Each row's number or text."""
        return np.array(self.levels, object)[self.array] if self.levels else self.array

    @property
    def entities(self) -> np.ndarray:
        """Numbers that are equal where the values are. Rows with a gap have nothing in common."""
        return np.where(
            self.known, np.unique(self.array, return_inverse=True)[1], -1 - np.arange(len(self.array))
        )


class Table(NamedTuple):
    """Rows to learn from, to score or to predict.

    Attributes:
        x: the inputs, by name.
        y: each target's amounts or labels.
        groups: numbers that are equal for rows that the user wants kept together.
    """

    x: dict[str, Values]
    y: dict[str, np.ndarray]
    weights: Numbers
    groups: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return len(self.weights)

    @property
    def first_target(self) -> np.ndarray:
        return next(iter(self.y.values()))

    @property
    def amounts(self) -> Float[np.ndarray, "rows targets"]:
        """A regression's targets, side by side."""
        return np.stack([*self.y.values()], axis=1)

    def take(self, rows: np.ndarray | slice) -> Table:
        return Table(
            {name: replace(values, array=values.array[rows]) for name, values in self.x.items()},
            {name: values[rows] for name, values in self.y.items()},
            self.weights[rows],
            None if self.groups is None else self.groups[rows],
        )
