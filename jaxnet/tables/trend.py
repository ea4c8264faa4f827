"""The straight line that a regression starts from. The networks learn what it leaves unexplained."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxnet.core.config import Config
from jaxnet.tables.reading.frames import Numbers
from jaxnet.tables.ridge import Fit, Matrix, features, ridge, times
from jaxnet.tables.splits import Fold

Positions = Float[np.ndarray, "rows numbers"]
Pairs = Int[np.ndarray, "2 pairs"]

_CLEAR = 9  # three standard errors, squared
_CLEAR_PAIR = 25  # there are many more pairs that could pass by chance
_MOST_PAIRS = 24


@dataclass(frozen=True, eq=False)
class Trend(Config):
    """A ridge regression on a table's numbers and flags.

    Attributes:
        straight: the numbers whose effect goes on beyond their range. The others are bent, and level off.
        pairs: features whose product counts too, as where each shop has a slope of its own.
        curvature: for each number, that of the parabola which best fits what the line misses.
    """

    slopes: Float[np.ndarray, " features"]
    intercept: float
    straight: Bool[np.ndarray, " numbers"]
    pairs: Pairs
    curvature: Float[np.ndarray, " numbers"]

    @staticmethod
    def learn(
        x: dict[str, np.ndarray], positions: Positions, y: Numbers, weights: Numbers, folds: Sequence[Fold]
    ) -> tuple[Trend, Numbers]:
        """Also gives each row's value on a line that was fitted without it."""
        bent, count = x["numbers"].astype(np.float64), positions.shape[1]
        spread, no_pairs = _spread(positions, weights), np.zeros((2, 0), int)
        ones = {name: np.ones_like(part[:1]) for name, part in x.items()}

        def fitted(straight: np.ndarray, pairs: Pairs) -> tuple[Fit, Numbers]:
            # Positions with long tails are mostly tiny, and would be shrunk the most.
            sizes = _design(ones, spread[None], straight, pairs)[0]
            design = _design(x, positions, straight, pairs) / sizes
            fit = ridge(design, y, weights, folds)
            return fit._replace(slopes=fit.slopes / sizes), y - design @ fit.slopes - fit.intercept

        # A column with long tails is bent unless straight fits clearly better. For others it is the reverse.
        tailed = _alone(bent, positions / spread, weights)[1] < 0.95 * weights.sum()
        fit, errors = fitted(~tailed, no_pairs)
        effects = errors[:, None] + np.where(tailed, bent, positions) * fit.slopes[:count]
        if_bent, if_straight = (_alone(values, effects, weights)[1] for values in (bent, positions))
        clear = _CLEAR * np.average(errors**2, weights=weights)
        margin = np.where(tailed, 1, -1) * np.maximum(clear, if_straight / 200)
        straight = (if_straight > clear) & (if_straight - if_bent > margin)
        pairs = _clear_pairs(_design(x, positions, straight, no_pairs), straight & ~tailed, errors, weights)
        fit, errors = fitted(straight, pairs)
        squares = positions**2 - positions * _alone(positions, positions**2, weights)[0]
        curvature = np.abs(_alone(squares, errors[:, None], weights)[0])
        return Trend(fit.slopes, fit.intercept, straight, pairs, curvature), fit.held_out

    def __call__(self, x: dict[str, np.ndarray], positions: Positions) -> Numbers:
        return times(_design(x, positions, self.straight, self.pairs), self.slopes) + self.intercept

    def doubt(self, positions: Positions, noise: Numbers) -> Numbers:
        """How far off it may be beyond the training range: the missed curvature, plus an unsure slope."""
        beyond = np.maximum(np.abs(positions) - 1, 0)
        return np.hypot(times(beyond * (beyond + 2), self.curvature), noise * beyond.max(axis=1) / 2)


def _design(x: dict[str, np.ndarray], positions: Positions, straight: np.ndarray, pairs: Pairs) -> Matrix:
    single = features(x | {"numbers": np.where(straight, positions, x["numbers"])})
    return np.column_stack([single, single[:, pairs[0]] * single[:, pairs[1]]])


def _clear_pairs(design: Matrix, straight: np.ndarray, errors: Numbers, weights: Numbers) -> Pairs:
    """The products of a straight number with another, or with a flag, that best explain the errors."""
    design = design - np.average(design, 0, weights)
    first = np.flatnonzero(straight)
    weighted = design[:, first] * (weights * errors)[:, None]
    # Each row's own error gives the variance, since noise often grows with the numbers.
    scores = (weighted.T @ design) ** 2 / ((weighted**2 / weights[:, None]).T @ design**2 + 1e-300)
    scores[:, : len(straight)] *= straight & (first[:, None] < np.arange(len(straight)))
    best = np.argsort(-scores, axis=None)[: min((scores > _CLEAR_PAIR).sum(), _MOST_PAIRS)]
    return np.stack([first[best // design.shape[1]], best % design.shape[1]])


def _spread(x: Matrix, weights: Numbers) -> np.ndarray:
    return np.sqrt(np.average((x - np.average(x, 0, weights)) ** 2, 0, weights)) + 1e-9


def _alone(x: Matrix, y: Matrix, weights: Numbers) -> tuple[np.ndarray, np.ndarray]:
    """For each column of x against the same one of y: the slope, and the sum of squares that it explains."""
    x = x - np.average(x, 0, weights)
    products = weights @ (x * y)
    slopes = products / (weights @ x**2 + 1e-9)
    return slopes, slopes * products
