"""Weights for classes, which become weights for samples."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

ClassWeight = Literal["balanced"] | Mapping[Any, Any] | None


def by_output(given: ClassWeight, outputs: list[str]) -> Mapping[str, Any]:
    """What the user wants for each output."""
    if isinstance(given, Mapping) and all(isinstance(value, str | Mapping) for value in given.values()):
        return given
    return {} if given is None else dict.fromkeys(outputs, given)


def table(wanted: Any, seen: np.ndarray, classes: Sequence[int]) -> dict[Any, float]:
    """Weights by class. "balanced" gives each class that is seen the same total."""
    if isinstance(wanted, str) and wanted == "balanced":
        present, counts = np.unique(seen, return_counts=True)
        return dict(zip(present.tolist(), (counts.mean() / counts).tolist(), strict=True))
    if not isinstance(wanted, Mapping):
        raise TypeError(f'class_weight must be "balanced" or a dict from class to weight, got {wanted!r}')
    for label, weight in wanted.items():
        if label not in classes:
            known = f"{classes[0]} {'and' if len(classes) == 2 else 'to'} {classes[-1]}"
            raise ValueError(f"class_weight names class {label!r}, but the classes are {known}")
        if not 0 <= weight < math.inf:
            raise ValueError(f"class_weight for class {label} must be 0 or more, got {weight}")
    return dict(wanted)


def look_up(table: dict[Any, float], labels: np.ndarray) -> np.ndarray:
    """The weight of each label, which is 1 for a class that the table leaves out."""
    present, index = np.unique(labels, return_inverse=True)
    return np.array([table.get(label, 1.0) for label in present.tolist()])[index].reshape(labels.shape)
