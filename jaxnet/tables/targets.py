"""What is predicted: classes or amounts, in one column or several."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.utils.multiclass import check_classification_targets

from jaxnet.core.errors import DataError
from jaxnet.core.layer import Config
from jaxnet.losses.classification import CrossEntropy
from jaxnet.losses.regression import mean_squared_error
from jaxnet.tables.frames import Cells, Numbers

MOST_CLASSES = 5000
Outputs = Float[np.ndarray, "rows ..."]
Known = Bool[np.ndarray, " rows"]


def _require_known(cells: Cells, known: Known, weights: Numbers) -> None:
    if (gaps := ~known & (weights > 0)).any():
        raise DataError(
            f"the target '{cells.name}' is missing or NaN in row {gaps.argmax()}. Leave out rows without one"
        )


def _labels(cells: Cells) -> np.ndarray:
    """Numbers and Booleans as such, and anything else, such as a date or an interval, as text."""
    if cells.values.dtype.kind in "biufU":
        return cells.values
    values = cells.objects()
    if all(isinstance(value, Real | np.bool_) for value in values):
        return np.array(values)
    return np.array([*map(str, values)], object)


def _log_softmax(logits: Outputs) -> Outputs:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


@dataclass(frozen=True)
class Classes(Config):
    """Each target's labels in order. Every target gets as many logits as the one with the most labels."""

    names: tuple[str, ...]
    labels: tuple[tuple[Any, ...], ...]
    dtypes: tuple[str, ...]

    # Smoothing keeps the validation loss from ending training early, and calibration undoes it.
    loss = CrossEntropy(label_smoothing=0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.names) == len(self.labels) == len(self.dtypes) or {*map(len, self.dtypes)} != {1}:
            raise ValueError("each target needs its labels, and NumPy's letter for their type")

    @staticmethod
    def learn(columns: list[Cells], weights: Numbers) -> "Classes":
        labels = []
        for cells in columns:
            _require_known(cells, cells.present, weights)
            values = _labels(cells)[weights[cells.present] > 0]
            check_classification_targets(values)
            found = np.unique(values)
            if len(found) > MOST_CLASSES:
                raise DataError(
                    f"the target '{cells.name}' has {len(found):,} classes, over the limit of "
                    f"{MOST_CLASSES:,}. Merge rare classes, or check that it is the right column"
                )
            labels.append(found)
        names = tuple(cells.name for cells in columns)
        return Classes(names, tuple(f.tolist() for f in labels), tuple(f.dtype.char for f in labels))

    def encode(self, columns: list[Cells]) -> tuple[Int[np.ndarray, "rows ..."], Known]:
        """Class numbers, and the rows in which all are known."""
        y = np.full((len(columns[0].present), len(columns)), -1, np.int32)
        for index, (cells, labels) in enumerate(zip(columns, self.labels, strict=True)):
            numbers = {label: number for number, label in enumerate(labels)}
            y[cells.present, index] = [numbers.get(value, -1) for value in _labels(cells).tolist()]
        return y if len(columns) > 1 else y[:, 0], y.min(axis=1) >= 0

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the network's output for one row."""
        logits = max(2, *map(len, self.labels))
        return (len(self.names), logits) if len(self.names) > 1 else (logits,)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [np.array(labels, dtype) for labels, dtype in zip(self.labels, self.dtypes, strict=True)]

    def log_probabilities(self, logits: Outputs) -> list[Outputs]:
        logits = logits.reshape(len(logits), len(self.names), -1)
        return [_log_softmax(logits[:, index, : len(labels)]) for index, labels in enumerate(self.labels)]

    def calibrated(self, logits: Outputs, y: np.ndarray, weights: Numbers) -> tuple["Classes", float]:
        """Also gives the factor for the logits that makes these rows likeliest."""
        doubt = 1 / (2 + max(len(y), weights.sum()))  # a few rows that are all right prove little

        def loss(factor: float) -> float:
            pairs = zip(self.log_probabilities(factor * logits), y.reshape(len(y), -1).T, strict=True)
            each = sum((1 - doubt) * p[np.arange(len(p)), true] + doubt * p.mean(1) for p, true in pairs)
            return -np.dot(each, weights)

        return self, float(min(np.geomspace(0.2, 5, 49), key=loss))


@dataclass(frozen=True)
class Amounts(Config):
    """The network predicts each target in standard deviations from its mean.

    Attributes:
        noise: a member's root-mean-square error on held-out rows, in those units.
    """

    names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    noise: tuple[float, ...] = ()

    loss = mean_squared_error

    @staticmethod
    def learn(columns: list[Cells], weights: Numbers) -> "Amounts":
        values = [cells.numbers() for cells in columns]
        for cells, numbers in zip(columns, values, strict=True):
            _require_known(cells, ~np.isnan(numbers), weights)
        y, weights = np.stack(values, axis=1)[weights > 0], weights[weights > 0]
        mean = np.average(y, axis=0, weights=weights)
        std = np.sqrt(np.average((y - mean) ** 2, axis=0, weights=weights))
        return Amounts(tuple(cells.name for cells in columns), mean.tolist(), std.tolist())

    def encode(self, columns: list[Cells]) -> tuple[Outputs, Known]:
        """Standardised targets, and the rows in which all are known."""
        y = np.stack([cells.numbers() for cells in columns], axis=1)
        y = (y - self.mean) / [std or 1 for std in self.std]
        return y.astype(np.float32), ~np.isnan(y.sum(axis=1))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.names),)

    def calibrated(self, outputs: Outputs, y: np.ndarray, weights: Numbers) -> tuple["Amounts", float]:
        noise = np.sqrt(np.average((outputs - y) ** 2, axis=0, weights=weights))
        return replace(self, noise=noise.tolist()), 1.0


Targets = Classes | Amounts
