"""The straight line that a regression starts from. The networks learn what it leaves unexplained."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from jaxnet.core.layer import Config
from jaxnet.tables.reading.frames import Numbers
from jaxnet.tables.ridge import Fit, Matrix, features, ridge, times
from jaxnet.tables.splits import Fold

Positions = Float[np.ndarray, "rows numbers"]

_CLEAR = 9  # three standard errors, squared


@dataclass(frozen=True, eq=False)
class Trend(Config):
    """A ridge regression on a table's numbers and flags.

    Attributes:
        straight: the numbers whose effect goes on beyond their range. The others are bent, and level off.
        curvature: for each number, that of the parabola which best fits what the line misses.
    """

    slopes: Float[np.ndarray, " features"]
    intercept: float
    straight: Bool[np.ndarray, " numbers"]
    curvature: Float[np.ndarray, " numbers"]

    @staticmethod
    def learn(
        x: dict[str, np.ndarray], positions: Positions, y: Numbers, weights: Numbers, folds: Sequence[Fold]
    ) -> tuple["Trend", Numbers]:
        """Also gives each row's value on a line that was fitted without it."""
        bent, count = x["numbers"].astype(np.float64), positions.shape[1]
        spread = np.sqrt(np.average((positions - np.average(positions, 0, weights)) ** 2, 0, weights)) + 1e-9

        def fitted(straight: np.ndarray) -> tuple[Fit, Numbers]:
            design, sizes = _design(x, positions / spread, straight), np.where(straight, spread, 1)
            fit = ridge(design, y, weights, folds)
            slopes = np.concatenate([fit.slopes[:count] / sizes, fit.slopes[count:]])
            return fit._replace(slopes=slopes), y - design @ fit.slopes - fit.intercept

        # A column with long tails has to prove that its effect is straight, and any other that it is not.
        tailed = _alone(bent, positions / spread, weights)[1] < 0.95 * weights.sum()
        fit, errors = fitted(~tailed)
        effects = errors[:, None] + np.where(tailed, bent, positions) * fit.slopes[:count]
        if_bent, if_straight = (_alone(values, effects, weights)[1] for values in (bent, positions))
        clear = _CLEAR * np.average(errors**2, weights=weights)
        margin = np.where(tailed, 1, -1) * np.maximum(clear, if_straight / 200)
        straight = (if_straight > clear) & (if_straight - if_bent > margin)
        fit, errors = fitted(straight)
        squares = positions**2 - positions * _alone(positions, positions**2, weights)[0]
        curvature = np.abs(_alone(squares, errors[:, None], weights)[0])
        return Trend(fit.slopes, fit.intercept, straight, curvature), fit.held_out

    def __call__(self, x: dict[str, np.ndarray], positions: Positions) -> Numbers:
        return times(_design(x, positions, self.straight), self.slopes) + self.intercept

    def doubt(self, positions: Positions, noise: Numbers) -> Numbers:
        """How far off it may be beyond the range: by the parabolas, and by the noise times the distance."""
        beyond = np.maximum(np.abs(positions) - 1, 0)
        return np.hypot(times(beyond * (beyond + 2), self.curvature), noise * beyond.max(axis=1) / 2)


def _design(x: dict[str, np.ndarray], positions: Positions, straight: np.ndarray) -> Matrix:
    return features(x | {"numbers": np.where(straight, positions, x["numbers"])})


def _alone(x: Matrix, y: Matrix, weights: Numbers) -> tuple[np.ndarray, np.ndarray]:
    """For each column of x against the same one of y: the slope, and the sum of squares that it explains."""
    x = x - np.average(x, 0, weights)
    products = weights @ (x * y)
    slopes = products / (weights @ x**2 + 1e-9)
    return slopes, slopes * products
