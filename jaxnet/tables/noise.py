"""How large and how lopsided a regression's error is for each row, learned from held-out rows."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from jaxnet.core.config import Config
from jaxnet.tables.reading.frames import Numbers
from jaxnet.tables.ridge import Matrix, features, ridge, times
from jaxnet.tables.splits import Split

_LEVELS = np.linspace(0, 1, 201)
_ROWS_FOR_A_SHAPE = 200
_MOST_SHAPES = 4
_EMPHASIS = 4  # noise follows the prediction more often than any one column, so it is shrunk less


@dataclass(frozen=True, eq=False)
class Noise(Config):
    """A row's error is its size times a draw from one of a few shapes. Both follow from linear scores.

    Attributes:
        knots: predictions between which the scores are straight.
        size: the slopes of the size's logarithm, which is kept within `limits`.
        skew: those of a score that picks the shape, by the `bounds` between shapes.
        shapes: the quantiles of each, at even levels from 0 to 1.
    """

    knots: Float[np.ndarray, " knots"]
    size: Float[np.ndarray, " features"]
    limits: tuple[float, float]
    skew: Float[np.ndarray, " features"]
    bounds: Float[np.ndarray, " shapes-1"]
    shapes: Float[np.ndarray, "shapes levels"]

    @staticmethod
    def learn(
        x: dict[str, np.ndarray], predicted: Numbers, errors: Numbers, weights: Numbers, split: Split
    ) -> Noise:
        knots = np.unique(np.quantile(predicted, [0.01, 0.2, 0.5, 0.8, 0.99]))
        design, folds = _design(x, predicted, knots), split.folds(5)
        # Errors near zero would swamp the logarithm, so a share of the size is added, as it becomes known.
        least = 0.2 * np.median(np.abs(errors)) + 1e-150
        rough = ridge(design, np.log(np.abs(errors) + least), weights, folds)
        size = ridge(design, np.log(np.abs(errors) + 0.2 * np.exp(rough.held_out)), weights, folds)
        limits = np.quantile(design @ size.slopes, [0.005, 0.995])
        scaled = errors / np.exp(np.clip(size.held_out - size.intercept, *limits))
        # Where errors are skewed, most fall on one side of the mean.
        signs = np.sign(errors)
        skew = ridge(design, signs, weights, folds)
        clear = ((signs - signs.mean()) ** 2 - (signs - skew.held_out) ** 2).sum() > 10
        count = np.clip(len(errors) // _ROWS_FOR_A_SHAPE, 1, _MOST_SHAPES if clear else 1)
        bounds = np.unique(np.quantile(skew.held_out, np.arange(1, count) / count, method="lower"))
        bounds = bounds[bounds < skew.held_out.max()]
        picked = np.searchsorted(bounds, skew.held_out)
        shapes = np.stack(
            [_quantiles(scaled[picked == n], weights[picked == n]) for n in range(len(bounds) + 1)]
        )
        return Noise(knots, size.slopes, tuple(limits), skew.slopes, bounds - skew.intercept, shapes)

    def quantiles(self, x: dict[str, np.ndarray], predicted: Numbers, levels: list[float]) -> Matrix:
        size, picked = self._of(x, predicted)
        return size[:, None] * np.stack([np.interp(levels, _LEVELS, shape) for shape in self.shapes])[picked]

    def std(self, x: dict[str, np.ndarray], predicted: Numbers) -> Numbers:
        size, picked = self._of(x, predicted)
        return size * np.sqrt(np.take(np.trapezoid(self.shapes**2, _LEVELS), picked))

    def scaled(self, factor: float) -> Noise:
        return replace(self, shapes=self.shapes * factor)

    def _of(self, x: dict[str, np.ndarray], predicted: Numbers) -> tuple[Numbers, np.ndarray]:
        design = _design(x, predicted, self.knots)
        size = np.exp(np.clip(times(design, self.size), *self.limits))
        return size, np.searchsorted(self.bounds, times(design, self.skew))


def _design(x: dict[str, np.ndarray], predicted: Numbers, knots: np.ndarray) -> Matrix:
    ramps = np.clip((predicted[:, None] - knots[:-1]) / np.diff(knots), 0, 1)
    return np.column_stack([features(x), np.abs(x["numbers"]), _EMPHASIS * ramps])


def _quantiles(values: Numbers, weights: Numbers) -> np.ndarray:
    """A new value is as likely to fall into any of the n + 1 gaps that n known ones leave."""
    order = np.argsort(values)
    return np.interp(_LEVELS, weights[order].cumsum() / (weights.sum() + weights[order[-1]]), values[order])
