"""A model's scores, beside those of always giving the same answer."""

from collections import Counter

import numpy as np
import pyarrow as pa

from jaxnet.tables.frames import Frame
from jaxnet.tables.predictor import Predictor
from jaxnet.tables.spelling import as_text
from jaxnet.tables.targets import Classes
from jaxnet_cli.files.sheet import listed, shown
from jaxnet_cli.reading import Table, say

Scores = dict[str, dict[str, dict[str, float]]]
"""By target, then for the `model` and the `baseline`, then by metric."""

_LEAST_PROBABILITY = 1e-15


def scores(predictor: Predictor, table: Table, known: pa.Table) -> Scores:
    """The baseline answers with the mean, or the shares of the classes, of the `known` targets."""
    targets, frame, found = predictor.schema.targets, Frame(table.x), {}
    if isinstance(targets, Classes):
        answers = zip(targets.names, targets.labels, predictor.log_probabilities(frame), strict=True)
        for name, labels, log_probabilities in answers:
            true, texts = [*map(str, table.y[name].to_pylist())], [*map(as_text, labels)]
            if unseen := sorted({*true} - {*texts}):
                say(f"these classes were not trained on, and count as mistakes: {listed(unseen)}")
            shares = Counter(map(str, known[name].to_pylist()))
            constant = np.array([[*shares.values()]]) / shares.total()
            found[name] = {
                "model": _of_classes(np.exp(log_probabilities), texts, true),
                "baseline": _of_classes(np.broadcast_to(constant, (len(true), len(shares))), [*shares], true),
            }
        return found
    for name, predicted in zip(targets.names, predictor.amounts(frame)[0].T, strict=True):
        guesses = {"model": predicted, "baseline": known[name].to_numpy().mean()}
        found[name] = {who: _of_errors(guess - table.y[name].to_numpy()) for who, guess in guesses.items()}
    return found


def _of_classes(probabilities: np.ndarray, labels: list[str | None], true: list[str]) -> dict[str, float]:
    numbers = {label: number for number, label in enumerate(labels)}
    y = np.array([numbers.get(label, -1) for label in true])
    given = np.maximum(probabilities[np.arange(len(y)), y] * (y >= 0), _LEAST_PROBABILITY)
    return {"accuracy": (probabilities.argmax(axis=1) == y).mean(), "log_loss": -np.log(given).mean()}


def _of_errors(errors: np.ndarray) -> dict[str, float]:
    return {"rmse": np.sqrt((errors**2).mean()), "mae": np.abs(errors).mean()}


def as_lines(found: Scores, rows: str) -> list[str]:
    lines = []
    for target, by_whom in found.items():
        lines.append(f"{shown(target)} on {rows}:")
        for metric, value in by_whom["model"].items():
            style = ".1%" if metric == "accuracy" else ".4g"
            lines.append(f"  {metric} {value:{style}} (baseline {by_whom['baseline'][metric]:{style}})")
    return lines
