"""What is learned about each column, and how it becomes a network's input."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

import numpy as np

from jaxnet.core.errors import DataError, suggest
from jaxnet.core.layer import Config
from jaxnet.tables import spelling
from jaxnet.tables.frames import Cells, Frame, Kind, Numbers

_SOFT_LIMIT = 3
_MOST_FLAGS = 24
_MOST_CATEGORIES = 2000
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|key|index|row|uuid)|unnamed: 0)|.*[a-z](Id|ID)")
_DAY = 86_400

Part = tuple[str, np.ndarray]
"""The name of one of the network's inputs, and one column of it."""


@dataclass(frozen=True)
class Scale(Config):
    """Takes the median to 0 and the quartiles 1 apart, and bends outliers towards 3. A gap becomes 0."""

    median: float
    spread: float

    @staticmethod
    def of(values: Numbers, weights: Numbers) -> "Scale | None":
        """None if the values do not vary."""
        known = ~np.isnan(values) & (weights > 0)
        if not known.any():
            return None
        least, low, median, high, most = np.quantile(
            values[known], [0, 0.25, 0.5, 0.75, 1], weights=weights[known], method="inverted_cdf"
        )
        return Scale(median, high - low or (most - least) / 2) if most > least else None

    def __call__(self, values: Numbers) -> Numbers:
        with np.errstate(over="ignore"):
            z = np.nan_to_num((values - self.median) / self.spread)
        return z / np.hypot(1, z / _SOFT_LIMIT)


@dataclass(frozen=True)
class Quantity(Config):
    """A column of numbers, or of dates, each of which gives its time, season, weekday and hour.

    Attributes:
        gaps: whether it had any in training, and so has a flag for them.
    """

    name: str
    kind: Kind
    scales: tuple[Scale | None, ...]
    gaps: bool

    def parts(self, cells: Cells) -> Iterator[Part]:
        measures = _measures(cells, self.kind)
        yield from (("numbers", scale(v)) for scale, v in zip(self.scales, measures, strict=True) if scale)
        if self.gaps:
            yield "flags", np.isnan(measures[0])

    def __str__(self) -> str:
        return self.kind + (", with gaps" if self.gaps else "")


def _measures(cells: Cells, kind: Kind) -> list[Numbers]:
    if kind == "number":
        return [cells.numbers()]
    seconds = cells.seconds()
    season = 2 * np.pi * seconds / (365.2425 * _DAY)
    return [seconds, np.sin(season), np.cos(season), (seconds // _DAY + 3) % 7, seconds % _DAY]


@dataclass(frozen=True)
class Categories(Config):
    """A few categories get a flag each, and many an id. Any other value has no flag, or the id 0.

    Attributes:
        levels: None stands for a gap.
    """

    name: str
    levels: tuple[str | None, ...]
    kind: Kind = "category"

    @property
    def ids(self) -> int:
        return len(self.levels) + 1 if len(self.levels) > _MOST_FLAGS else 0

    def parts(self, cells: Cells) -> Iterator[Part]:
        found, rows = cells.categories()
        ids = 1 + np.array(spelling.places(found, self.levels))[rows]
        yield from [("ids", ids)] if self.ids else (("flags", ids == 1 + n) for n in range(len(self.levels)))

    def __str__(self) -> str:
        return f"{len(self.levels)} categories" + (", of which one is the gap" if None in self.levels else "")


@dataclass(frozen=True)
class Ignored(Config):
    name: str
    reason: str
    kind: Kind = "ignore"

    def __str__(self) -> str:
        return f"ignored: {self.reason}"


Column = Quantity | Categories | Ignored


def learn_columns(frame: Frame, weights: Numbers, kinds: Mapping[str, Kind]) -> tuple[Column, ...]:
    kinds = {str(name): kind for name, kind in kinds.items()}
    for name, kind in kinds.items():
        if name not in frame:
            raise ValueError(f"kinds names the column '{name}', which is absent. {suggest(name, frame)}")
        if kind not in get_args(Kind):
            raise ValueError(f"'{kind}' is no kind of column. {suggest(str(kind), get_args(Kind))}")
    return tuple(
        Ignored(name, "as asked")
        if kinds.get(name) == "ignore"
        else _learn(frame[name], weights, kinds.get(name))
        for name in frame
    )


def _learn(cells: Cells, weights: Numbers, asked: Kind | None) -> Column:
    name, kind = cells.name, asked or cells.kind
    if kind == "category":
        return _learn_categories(cells, weights)
    measures = _measures(cells, kind)
    values = measures[0][weights > 0]
    # Counting numbers may be years or doses, so only the name tells that they are identifiers.
    counts = kind == "number" and not asked and _IDENTIFIER.fullmatch(name) and (values % 1 == 0).all()
    if counts and len(np.unique(cells.values)) == len(cells.values):
        return Ignored(name, "it identifies rows")
    scales, gaps = tuple(Scale.of(measure, weights) for measure in measures), np.isnan(values)
    if not any(scales) and gaps.all() == gaps.any():
        return Ignored(name, "it never varies")
    return Quantity(name, kind, scales, bool(gaps.any()))


def _learn_categories(cells: Cells, weights: Numbers) -> Column:
    levels, places = cells.categories()
    counts = np.bincount(places[weights > 0], minlength=len(levels))
    if (found := np.count_nonzero(counts)) == 1:
        return Ignored(cells.name, "it never varies")
    # Among many categories, one that is seen once could only be learned by heart.
    kept = np.flatnonzero(counts > (found > _MOST_FLAGS))
    kept = sorted(kept, key=lambda place: (-counts[place], levels[place] or ""))[:_MOST_CATEGORIES]
    if not kept:
        return Ignored(cells.name, "it identifies rows")
    return Categories(cells.name, tuple(levels[place] for place in kept))


def encode(columns: tuple[Column, ...], frame: Frame) -> dict[str, np.ndarray]:
    """The network's inputs: `numbers` and, if there are any, `flags` and `ids`."""
    used = [column for column in columns if not isinstance(column, Ignored)]
    if absent := [column.name for column in used if column.name not in frame]:
        raise DataError(f"the table lacks the columns {absent[:10]}. {suggest(absent[0], frame)}")
    dtypes = {"numbers": np.float32, "flags": np.uint8, "ids": np.int32}
    parts: dict[str, list[np.ndarray]] = {name: [] for name in dtypes}
    first_id = 0  # all columns share one embedding
    for column in used:
        for name, values in column.parts(frame[column.name]):
            parts[name].append((values + first_id if name == "ids" else values).astype(dtypes[name]))
        first_id += column.ids if isinstance(column, Categories) else 0
    parts["numbers"] = parts["numbers"] or [np.zeros(frame.rows, np.float32)]
    return {name: np.stack(values, axis=1) for name, values in parts.items() if values}
