"""What is learned about each column, and how it becomes a network's input."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxnet.core.config import Config
from jaxnet.tables.reading import spelling
from jaxnet.tables.reading.dates import DAY, YEAR
from jaxnet.tables.reading.frames import Kind, Numbers
from jaxnet.tables.reading.table import Table, Values

_SOFT_LIMIT = 3
_FARTHEST = 1e6
_MOST_FLAGS = 24
_MOST_CATEGORIES = 2000
_MOST_WORDS = 500
_WORD = re.compile(r"[\u3040-\u9fff]|\w+")  # Chinese and Japanese have no spaces

Part = tuple[str, np.ndarray]
"""The name of one of the network's inputs, and one column of it."""
Flags = Bool[np.ndarray, " rows"]


@dataclass(frozen=True)
class Scale(Config):
    """Takes the median to 0 and the quartiles 1 apart, and bends outliers towards 3. A gap becomes 0.

    Attributes:
        limits: the least and greatest values in training, beyond which a network knows nothing.
    """

    median: float
    spread: float
    limits: tuple[float, float] = (-np.inf, np.inf)

    @staticmethod
    def of(values: Numbers, weights: Numbers) -> Scale | None:
        """None if the values do not vary."""
        known = ~np.isnan(values)
        if not known.any():
            return None
        least, low, median, high, most = np.quantile(
            values[known], [0, 0.25, 0.5, 0.75, 1], weights=weights[known], method="inverted_cdf"
        )
        return Scale(median, high - low or (most - least) / 2, (least, most)) if most > least else None

    def __call__(self, values: Numbers) -> Numbers:
        with np.errstate(over="ignore"):
            z = np.nan_to_num((np.clip(values, *self.limits) - self.median) / self.spread)
        return z / np.hypot(1, z / _SOFT_LIMIT)

    def position(self, values: Numbers) -> Numbers:
        """From -1 to 1 between the limits, and straight on beyond them. A gap is at the median."""
        least, most = self.limits
        with np.errstate(over="ignore"):
            share = (np.where(np.isnan(values), self.median, values) - least) / (most - least)
            return np.clip(2 * share - 1, -_FARTHEST, _FARTHEST)


@dataclass(frozen=True)
class Quantity(Config):
    """A column of numbers, or of dates, each of which gives its time, season, weekday and hour.

    Attributes:
        gaps: whether it had any in training, and so has a flag for them.
        thresholds: values at which the target jumps, each of which gets a flag too.
    """

    name: str
    kind: Kind
    scales: tuple[Scale | None, ...]
    gaps: bool
    thresholds: tuple[float, ...] = ()

    def measures(self, values: Values) -> list[tuple[Scale, Numbers]]:
        pairs = zip(self.scales, _measures(values), strict=True)
        return [(scale, measure) for scale, measure in pairs if scale]

    def parts(self, values: Values) -> Iterator[Part]:
        yield from (("numbers", scale(measure)) for scale, measure in self.measures(values))
        if self.gaps:
            yield "flags", ~values.known
        yield from (("steps", values.array > threshold) for threshold in self.thresholds)

    def unfamiliar(self, values: Values) -> Flags:
        least, most = self.scales[0].limits if self.scales[0] else (-np.inf, np.inf)
        return (values.array < least) | (values.array > most)

    def __str__(self) -> str:
        return self.kind + (", with gaps" if self.gaps else "")


def _measures(values: Values) -> list[Numbers]:
    if values.kind == "number":
        return [values.array]
    seconds = values.array
    season = 2 * np.pi * seconds / YEAR
    weekday = (seconds // DAY + 3) % 7  # 1970 began on a Thursday
    return [seconds, np.sin(season), np.cos(season), weekday, seconds % DAY]


@dataclass(frozen=True)
class Categories(Config):
    """With few categories each gets a flag, and with many an id. A new value gets no flag, or the id 0.

    Attributes:
        levels: the commonest first. None stands for a gap.
        any_case: whether `north` counts as `North`.
    """

    name: str
    levels: tuple[str | None, ...]
    kind: Kind = "category"
    any_case: bool = False

    @property
    def ids(self) -> int:
        return len(self.levels) + 1 if len(self.levels) > _MOST_FLAGS else 0

    def parts(self, values: Values) -> Iterator[Part]:
        ids = self._ids(values)
        yield from [("ids", ids)] if self.ids else (("flags", ids == 1 + n) for n in range(len(self.levels)))

    def unfamiliar(self, values: Values) -> Flags:
        return (self._ids(values) == 0) & values.known

    def _ids(self, values: Values) -> Int[np.ndarray, " rows"]:
        return 1 + np.array(spelling.places(values.levels, self.levels, self.any_case))[values.array]

    def __str__(self) -> str:
        return f"{len(self.levels)} categories" + (", of which one is the gap" if None in self.levels else "")


@dataclass(frozen=True)
class Identifier(Categories):
    """Names of patients, shops or the like, which tell nothing about a new one and so give no input."""

    @property
    def ids(self) -> int:
        return 0

    def parts(self, values: Values) -> Iterator[Part]:
        yield from ()


@dataclass(frozen=True)
class Words(Config):
    """Free text, as a flag for each of its commonest words."""

    name: str
    words: tuple[str, ...]
    kind: Kind = "text"

    def parts(self, values: Values) -> Iterator[Part]:
        places = {word: place for place, word in enumerate(self.words)}
        flags = np.zeros((len(self.words), len(values.levels)), bool)
        for level, text in enumerate(values.levels):
            flags[[places[word] for word in _words(text) if word in places], level] = True
        yield from (("flags", flag[values.array]) for flag in flags)

    def __str__(self) -> str:
        return f"text, by {len(self.words)} words"


def _words(text: str | None) -> set[str]:
    return {*_WORD.findall(spelling.folded(text or ""))}


@dataclass(frozen=True)
class Ignored(Config):
    name: str
    reason: str
    kind: Kind = "ignore"

    def __str__(self) -> str:
        return f"ignored: {self.reason}"


Column = Quantity | Categories | Words | Ignored


def learn_columns(table: Table) -> tuple[Column, ...]:
    return tuple(_learn(name, values, table.weights) for name, values in table.x.items())


def _learn(name: str, values: Values, weights: Numbers) -> Column:
    if values.ignored:
        return Ignored(name, "as asked")
    if values.levels:
        return (_learn_words if values.kind == "text" else _learn_categories)(name, values)
    known = values.array[values.known]
    # Counting numbers may be years or doses, so only the name tells that they are identifiers.
    named = values.kind == "number" and not values.asked and spelling.names_identifier(name)
    if named and len(known) and (known % 1 == 0).all() and len(np.unique(known)) == len(known):
        return Ignored(name, "it identifies rows")
    scales = [Scale.of(measure, weights) for measure in _measures(values)]
    if not any(scales) and len(known) in (0, len(weights)):
        return Ignored(name, "it never varies")
    if values.kind == "date" and np.ptp(known) < 0.9 * YEAR:
        scales[1:3] = None, None  # within one year the season would stand in for the trend
    return Quantity(name, values.kind, tuple(scales), len(known) < len(weights))


def _learn_categories(name: str, values: Values) -> Column:
    counts = np.bincount(values.array, minlength=len(values.levels))
    if (found := np.count_nonzero(counts)) == 1:
        return Ignored(name, "it never varies")
    # Among many categories, one that is seen once could only be learned by heart.
    fewest = 2 if found > _MOST_FLAGS else 1
    kept = np.argsort(-counts, kind="stable")[: min((counts >= fewest).sum(), _MOST_CATEGORIES)]
    if not len(kept):
        return Ignored(name, "it identifies rows")
    return Categories(name, tuple(values.levels[place] for place in kept), any_case=True)


def _learn_words(name: str, values: Values) -> Column:
    texts = [values.levels[place] for place in np.unique(values.array)]
    counts = Counter(word for text in texts for word in _words(text))
    recurring = [word for word, times in counts.items() if min(3, len(texts) / 10) <= times < len(texts)]
    words = sorted(recurring, key=lambda word: (-counts[word], word))[:_MOST_WORDS]
    return Words(name, tuple(words)) if words else _learn_categories(name, values)


def count_ids(columns: tuple[Column, ...]) -> int:
    """The size of the one embedding that all columns with many categories share."""
    return sum(column.ids for column in columns if isinstance(column, Categories))


def encode(columns: tuple[Column, ...], table: Table) -> dict[str, np.ndarray]:
    """The network's inputs: `numbers` and, if there are any, `flags`, `steps` and `ids`."""
    dtypes = {"numbers": np.float32, "flags": np.uint8, "steps": np.uint8, "ids": np.int32}
    parts: dict[str, list[np.ndarray]] = {name: [] for name in dtypes}
    first_id = 0
    for column in (column for column in columns if not isinstance(column, Ignored)):
        for name, values in column.parts(table.x[column.name]):
            parts[name].append((values + first_id if name == "ids" else values).astype(dtypes[name]))
        first_id += column.ids if isinstance(column, Categories) else 0
    parts["numbers"] = parts["numbers"] or [np.zeros(table.rows, np.float32)]
    return {name: np.stack(values, axis=1) for name, values in parts.items() if values}


def positions(columns: tuple[Column, ...], table: Table) -> Float[np.ndarray, "rows numbers"]:
    """The same `numbers`, neither bent nor limited: each runs from -1 to 1 in training."""
    quantities = (column for column in columns if isinstance(column, Quantity))
    found = [scale.position(v) for column in quantities for scale, v in column.measures(table.x[column.name])]
    return np.stack(found or [np.zeros(table.rows)], axis=1)
