"""Metrics.

Most give one value for every example, as a loss does, and `fit` and `evaluate` average those. Any function
`(outputs, targets) -> values` serves as such a metric, under its own name. An `Overall` sees all the data.
"""

from jaxnet.metrics.examples import Metric, accuracy, error_rate, mae, perplexity, rmse, top_k
from jaxnet.metrics.overall import Overall, average_precision, f1, precision, r2, recall, roc_auc

__all__ = [
    "Metric",
    "Overall",
    "accuracy",
    "average_precision",
    "error_rate",
    "f1",
    "mae",
    "perplexity",
    "precision",
    "r2",
    "recall",
    "rmse",
    "roc_auc",
    "top_k",
]
