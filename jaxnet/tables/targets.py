"""What is predicted: classes or amounts, in one column or several."""

import datetime
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int
from sklearn.utils.multiclass import check_classification_targets

from jaxnet.core.config import Config
from jaxnet.core.errors import DataError
from jaxnet.losses.classification import CrossEntropy
from jaxnet.losses.regression import mean_squared_error
from jaxnet.tables.noise import Noise
from jaxnet.tables.reading.frames import Cells, Numbers
from jaxnet.tables.reading.spelling import as_text, listed, shown
from jaxnet.tables.trend import Trend

MOST_CLASSES = 5000
Outputs = Float[np.ndarray, "rows ..."]
ByTarget = Mapping[str, np.ndarray]

_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "Decimal": Decimal,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "time": datetime.time.fromisoformat,
}
"""The types of label that a model file can hold, beyond NumPy's."""


def labels_of(cells: Cells) -> np.ndarray:
    """Those that are present. A type that a model file cannot hold, such as an interval, becomes text."""
    values = np.asarray(cells.values) if isinstance(cells.values, pa.Array) else cells.values
    if values.dtype.kind in "biufUMm":
        return values
    if all(isinstance(value, Real | np.bool_) for value in values):
        return np.array(values.tolist())
    types = {type(value).__name__ for value in values}
    return values if len(types) == 1 and types <= {*_FROM_TEXT} else np.array([*map(str, values)], object)


def _stored(labels: np.ndarray) -> tuple[list[Any], str]:
    """As JSON can hold them, and the name of their type."""
    if labels.dtype.kind in "Mm":
        return labels.view(np.int64).tolist(), labels.dtype.name
    if (name := type(labels[0]).__name__) in _FROM_TEXT:
        return [*map(str, labels)], name
    return labels.tolist(), labels.dtype.char


def numbers_of(values: np.ndarray, labels: np.ndarray) -> Int[np.ndarray, " rows"]:
    """Each value's place among the labels, or -1. They are compared as text, which is how a file has them."""
    numbers = {as_text(label): number for number, label in enumerate(labels)}
    found, places = np.unique(values, return_inverse=True)
    return np.array([numbers.get(as_text(label), -1) for label in found], np.int32)[places]


def _log_softmax(logits: Outputs) -> Outputs:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def weights_of_classes(y: ByTarget, wanted: Any, weights: Numbers) -> Numbers:
    """A factor for each row, from `"balanced"` or a dict by label. Those of several targets multiply."""
    if wanted != "balanced" and not isinstance(wanted, Mapping):
        raise ValueError(f'class_weight must be "balanced" or a dict from label to weight, got {wanted!r}')
    factors, known = np.ones(len(weights)), []
    for values in y.values():
        labels, places = np.unique(values, return_inverse=True)
        totals, known = np.bincount(places, weights), [*known, *labels.tolist()]
        each = totals.mean() / totals if wanted == "balanced" else [wanted.get(c, 1) for c in labels.tolist()]
        factors *= np.asarray(each, float)[places]
    for label, weight in wanted.items() if isinstance(wanted, Mapping) else ():
        if label not in known:
            raise ValueError(f"a weight is given for {label!r}, but the classes are {listed(known, 20)}")
        if not 0 < weight < np.inf:
            raise ValueError(f"the weight of class {label!r} must be above 0, got {weight}")
    return factors


@dataclass(frozen=True)
class Classes(Config):
    """Each target's labels in order. Every target gets as many logits as the one with the most labels."""

    names: tuple[str, ...]
    labels: tuple[tuple[Any, ...], ...]
    dtypes: tuple[str, ...]

    # Smoothing keeps the validation loss from ending training early, and calibration undoes it.
    loss = CrossEntropy(label_smoothing=0.02)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.names) == len(self.labels) == len(self.arrays):
            raise ValueError("each target needs its labels, and the name of their type")

    @staticmethod
    def learn(y: ByTarget) -> Classes:
        stored = []
        for name, values in y.items():
            if values.dtype.kind == "f":
                check_classification_targets(values)
            if len(found := np.unique(values)) > MOST_CLASSES:
                raise DataError(
                    f"the target {shown(name)} has {len(found):,} classes, over the limit of "
                    f"{MOST_CLASSES:,}. Merge rare classes, or check that it is the right column"
                )
            stored.append(_stored(found))
        return Classes(tuple(y), *zip(*stored, strict=True))

    def encode(self, y: ByTarget) -> Int[np.ndarray, "rows ..."]:
        """Class numbers, with -1 for a label that was not trained on."""
        columns = [numbers_of(*pair) for pair in zip(y.values(), self.arrays, strict=True)]
        return np.stack(columns, axis=1) if len(columns) > 1 else columns[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the network's output for one row."""
        logits = max(2, *map(len, self.labels))
        return (len(self.names), logits) if len(self.names) > 1 else (logits,)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [
            np.array([*map(_FROM_TEXT[dtype], labels)], object)
            if dtype in _FROM_TEXT
            else np.array(labels, _plain(dtype))
            for labels, dtype in zip(self.labels, self.dtypes, strict=True)
        ]

    def log_probabilities(self, logits: Outputs) -> list[Outputs]:
        logits = logits.reshape(len(logits), len(self.names), -1)
        return [_log_softmax(logits[:, index, : len(labels)]) for index, labels in enumerate(self.labels)]

    def sharpness(self, logits: Outputs, y: np.ndarray, weights: Numbers) -> float:
        """The factor for the logits that makes these rows likeliest."""
        doubt = 1 / (2 + max(len(y), weights.sum()))  # a few rows that are all right prove little

        def loss(factor: float) -> float:
            pairs = zip(self.log_probabilities(factor * logits), y.reshape(len(y), -1).T, strict=True)
            each = sum((1 - doubt) * p[np.arange(len(p)), true] + doubt * p.mean(1) for p, true in pairs)
            return -np.dot(each, weights)

        return float(min(np.geomspace(0.2, 5, 49), key=loss))


def _plain(dtype: str) -> str:
    """Refuses dtypes with a length, by which a hostile file could claim any amount of memory."""
    if len(dtype) > 1 and not dtype.startswith(("datetime64[", "timedelta64[")):
        raise ValueError(f"{dtype!r} is no type of label")
    return dtype


@dataclass(frozen=True)
class Amounts(Config):
    """The networks predict what each target's trend leaves over, in standard deviations from its mean.

    Attributes:
        noise: in files of version 0.1.0, which have no `errors`: a member's RMSE in those units.
        nonnegative: whether each target never was below zero.
    """

    names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    noise: tuple[float, ...] = ()
    trends: tuple[Trend, ...] = ()
    errors: tuple[Noise, ...] = ()
    nonnegative: tuple[bool, ...] = ()

    loss = mean_squared_error

    def baseline(self, x: dict[str, np.ndarray], positions: np.ndarray) -> Outputs:
        return np.stack([trend(x, positions) for trend in self.trends], axis=1) + self.mean

    def encode(self, rest: Outputs) -> Outputs:
        """What the baseline leaves over, in the units that the networks predict."""
        return (rest / [std or 1 for std in self.std]).astype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.names),)


Targets = Classes | Amounts
