"""Losses and penalties.

A loss takes `(outputs, targets)` and returns one value for each example. It reduces the last axis, so
sequences get one value for each position. Classification losses take logits.
"""

from jaxnet.losses.base import Loss, weighted
from jaxnet.losses.classification import (
    BinaryCrossEntropy,
    CrossEntropy,
    binary_cross_entropy,
    cross_entropy,
    logistic,
    perceptron,
)
from jaxnet.losses.penalties import L1, L2
from jaxnet.losses.regression import (
    Huber,
    absolute_error,
    gaussian_nll,
    half_squared_error,
    huber,
    mean_squared_error,
)

__all__ = [
    "L1",
    "L2",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Huber",
    "Loss",
    "absolute_error",
    "binary_cross_entropy",
    "cross_entropy",
    "gaussian_nll",
    "half_squared_error",
    "huber",
    "logistic",
    "mean_squared_error",
    "perceptron",
    "weighted",
]
