"""Metrics of all the data at once, worked out on the host. With several classes, each counts alike."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Float

from jaxnet.core.config import NOT_COMPILED, Config
from jaxnet.core.targets import aligned, are_labels, is_distribution
from jaxnet.metrics.examples import OfClasses

Outputs = Float[np.ndarray, "examples outputs"]
Truth = Bool[np.ndarray, "examples outputs"]
Weights = Float[np.ndarray, " examples"]


@dataclass(frozen=True)
class Overall(Config):
    """A score that needs all the data at once, such as a ranking or a median.

    `fit` and `evaluate` collect the outputs, and then call the function once with NumPy arrays. These have
    one entry along their first axis for each example, or each real position, whose weight is not 0.

    Args:
        name: its name in the history.
        function: takes `(outputs, targets, weights)` and gives one number.
        best: whether the highest or the lowest score is best, which `monitor=` needs to know.

    Examples:
        >>> worst = jn.metrics.Overall("worst", lambda y, t, weights: abs(y - t).max(), best="lowest")
        >>> worst(np.array([1.0, 5.0]), np.array([2.0, 2.0]))
        3.0
    """

    name: str
    function: Callable[[Any, Any, Weights], float] = field(metadata=NOT_COMPILED)
    best: Literal["highest", "lowest"] | None = None

    def __call__(self, outputs: Any, targets: Any, weights: Any = None) -> float:
        return float(self.function(outputs, targets, np.ones(len(targets)) if weights is None else weights))


def _columns(outputs: Any, targets: Any, independent: bool) -> tuple[Outputs, Truth, bool]:
    """A column of outputs and of true answers for each class, and whether just one class holds at a time."""
    outputs, targets = np.asarray(outputs, float), np.asarray(targets)
    several_labels = targets.shape == outputs.shape and not is_distribution(targets).all()
    if independent or several_labels or outputs.ndim == 1 or outputs.shape[-1] == 1:
        truth = aligned(targets, outputs.shape) > 0.5
        return outputs.reshape(len(outputs), -1), truth.reshape(len(outputs), -1), False
    labels = targets.ravel() if are_labels(targets, outputs.shape) else targets.argmax(-1)
    return outputs, labels[:, None] == np.arange(outputs.shape[-1]), True


@dataclass(frozen=True)
class _Ranking(OfClasses):
    """The area under the ROC curve or, with `precisions`, under the steps of precision against recall."""

    precisions: bool = False

    def __call__(self, outputs: Any, targets: Any, weights: Weights) -> float:
        scores, truth, exclusive = _columns(outputs, targets, self.independent)
        if exclusive and not self.reads_probabilities:  # logits rank a class only once they are normalised
            scores = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        columns = [1] if exclusive and scores.shape[1] == 2 else np.flatnonzero(truth.any(axis=0))
        areas = [self._area(scores[:, c], truth[:, c], np.asarray(weights, float)) for c in columns]
        return np.nan if not areas or np.isnan(scores).any() else float(np.mean(areas))

    def _area(self, scores: np.ndarray, truth: np.ndarray, weights: Weights) -> float:
        ranks = np.unique(-scores, return_inverse=True)[1]  # equal scores share a rank
        yes, no = np.bincount(ranks, weights * truth), np.bincount(ranks, weights * ~truth)
        if not yes.any() or not (self.precisions or no.any()):
            return np.nan
        if self.precisions:
            return float(yes @ _ratio(yes.cumsum(), (yes + no).cumsum()) / yes.sum())
        return float(no @ (yes.cumsum() - yes / 2) / (yes.sum() * no.sum()))


@dataclass(frozen=True)
class _Retrieval(OfClasses):
    """True positives over a weighted mean of the predicted positives and the actual ones.

    A `precision_share` of 1 gives precision, 0 gives recall, and 0.5 gives F1.
    """

    precision_share: float = 0.5

    def __call__(self, outputs: Any, targets: Any, weights: Weights) -> float:
        scores, truth, exclusive = _columns(outputs, targets, self.independent)
        said = scores.argmax(1)[:, None] == np.arange(scores.shape[1]) if exclusive else self.says_yes(scores)
        weights = np.asarray(weights, float)
        positives = self.precision_share * weights @ said + (1 - self.precision_share) * weights @ truth
        ratios = _ratio(weights @ (said & truth), positives)
        if exclusive:
            ratios = ratios[1:] if len(ratios) == 2 else ratios[(said | truth).any(axis=0)]
        return np.nan if np.isnan(scores).any() else float(ratios.mean())


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.divide(a, b, out=np.zeros(len(a)), where=b > 0)


def _r2(outputs: Any, targets: Any, weights: Weights) -> float:
    outputs = np.asarray(outputs, float)
    outputs, targets = (
        a.reshape(len(a), -1) for a in (outputs, aligned(np.asarray(targets, float), outputs.shape))
    )
    errors = np.average((targets - outputs) ** 2, axis=0, weights=weights)
    spread = np.average(
        (targets - np.average(targets, axis=0, weights=weights)) ** 2, axis=0, weights=weights
    )
    return float(np.where(spread > 0, 1 - _ratio(errors, spread), errors == 0).mean())


roc_auc = Overall("roc_auc", _Ranking(), "highest")
r"""The area under the ROC curve: the chance that a positive example scores above a negative one.

$$\mathrm{AUC} = P(s_+ > s_-) + P(s_+ = s_-) / 2$$

Guessing scores 0.5 and a perfect ranking 1. It takes logits of the shape `(examples, classes)`, or one for
each example. Of two classes, class 1 is the positive one. With more classes or labels, it is the plain mean
over those that occur, each against the rest. It is NaN if all examples have one class.

Examples:
    Of the four pairs of a positive and a negative example, three are in the right order.

    >>> jn.metrics.roc_auc([-2.0, 1.0, 0.5, 3.0], [0, 0, 1, 1])
    0.75
"""

average_precision = Overall("average_precision", _Ranking(precisions=True), "highest")
r"""The area under the curve of precision against recall, which suits a rare positive class.

$$\mathrm{AP} = \sum_k (R_k - R_{k-1}) P_k$$

$P_k$ and $R_k$ are the precision and recall down to the $k$-th highest score. Shapes and classes are read as
in `roc_auc`.

Examples:
    The two positives rank first and fourth, where the precisions are 1 and 2/4.

    >>> jn.metrics.average_precision([4.0, 3.0, 2.0, 1.0], [1, 0, 0, 1])
    0.75
"""

precision = Overall("precision", _Retrieval(precision_share=1), "highest")
r"""The share of a class's predictions that are right: true positives over true and false positives.

$$P = \frac{TP}{TP + FP}$$

Outputs name a class as they do for `accuracy`. Of two classes, this is the score of class 1. With more
classes or labels it is their plain (macro) mean. A class that is never predicted scores 0.

Examples:
    >>> jn.metrics.precision([2.0, 1.0, -1.0, -2.0, -3.0], [1, 0, 1, 1, 1])
    0.5
"""

recall = Overall("recall", _Retrieval(precision_share=0), "highest")
r"""The share of a class's examples that are found: true positives over those and false negatives.

$$R = \frac{TP}{TP + FN}$$

Shapes and classes are read as in `precision`.

Examples:
    >>> jn.metrics.recall([2.0, 1.0, -1.0, -2.0, -3.0], [1, 0, 1, 1, 1])
    0.25
"""

f1 = Overall("f1", _Retrieval(), "highest")
r"""The harmonic mean of precision $P$ and recall $R$, which is high only if both are.

$$F_1 = \frac{2 P R}{P + R}$$

Shapes and classes are read as in `precision`. With several classes it is the mean of their $F_1$.

Examples:
    >>> round(jn.metrics.f1([2.0, 1.0, -1.0, -2.0, -3.0], [1, 0, 1, 1, 1]), 3)  # P = 1/2 and R = 1/4
    0.333
"""

r2 = Overall("r2", _r2, "highest")
r"""The share of the targets' variance that the outputs explain.

$$R^2 = 1 - \frac{\sum (t - y)^2}{\sum (t - \bar t)^2}$$

A perfect model scores 1, always answering the mean scores 0, and a worse model is negative. For outputs and
targets of the shape `(examples, n)`, it is the mean over the $n$ columns.

Examples:
    >>> jn.metrics.r2([1.0, 3.0], [0.0, 4.0])
    0.75
"""


def is_built_in(metric: Overall) -> bool:
    return metric.function is _r2 or isinstance(metric.function, _Ranking | _Retrieval)
