"""Hyperparameter grids: the settings, and what each makes of the network, optimiser and penalty."""

import inspect
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.config import required, static_key
from jaxnet.core.errors import suggest
from jaxnet.core.layer import Layer
from jaxnet.losses.penalties import Penalty
from jaxnet.runtime.model import Model
from jaxnet.training.step.recipe import Recipe

Point = dict[str, Any]


def _parameters(part: Any) -> list[str]:
    """The names that a function of settings takes. A finished network, optimiser or penalty takes none."""
    return list(inspect.signature(part).parameters) if _is_maker(part) else []


def _is_maker(part: Any) -> bool:
    return callable(part) and not isinstance(part, Model | Penalty | Layer)


@dataclass(frozen=True)
class Maker:
    """A network, an optimiser and a penalty, each either finished or a function of some settings."""

    net: Any
    optimizer: Any
    penalty: Any

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        return self.net, self.optimizer or Recipe, self.penalty

    def __call__(self, settings: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """The finished network, optimiser and penalty for these settings."""

        def taken_by(part: Any) -> Point:
            return {name: settings[name] for name in _parameters(part) if name in settings}

        def made(part: Any) -> Any:
            return part(**taken_by(part)) if _is_maker(part) else part

        optimizer, penalty = self.optimizer, self.penalty
        if optimizer or taken_by(Recipe):  # otherwise it stays None, and fit chooses the recipe
            optimizer = made(optimizer or Recipe)
        # A function of one argument that the grid does not name is a finished penalty on the weights.
        if _is_maker(penalty) and (taken_by(penalty) or len(required(penalty)) != 1):
            penalty = made(penalty)
        return made(self.net), optimizer, penalty

    def as_arrays(self, point: Point, names: list[str]) -> list[str]:
        """Those of the settings that may be given as arrays. A function might test for a float's type."""

        def made(names: list[str]) -> Any:
            return static_key(
                self(point | {name: jnp.asarray(float(point[name])) for name in names}), rough=True
            )

        plain = made([])
        if made(names) == plain:
            return names
        names = [name for name in names if made([name]) == plain]
        return names if made(names) == plain else []


def points(grid: Mapping[str, Iterable[Any]], makers: Iterable[Maker]) -> list[dict[str, Any]]:
    """Every combination of the grid's values."""
    known = {name: None for maker in makers for part in maker.parts for name in _parameters(part)}
    axes = {}
    for name, values in grid.items():
        if name not in known or name in ("net", "fold", "seed"):
            raise ValueError(
                f"nothing takes the grid's '{name}'. Give net, optimizer or penalty as a function with an "
                f"argument of that name, such as optimizer=lambda rate: optax.adam(rate). "
                + (suggest(name, known) if known else "")
            )
        if isinstance(values, str) or not isinstance(values, Iterable) or not (values := list(values)):
            raise ValueError(f"the grid's '{name}' must be a list of one or more values, got {values!r}")
        axes[name] = [v.item() if isinstance(v, np.generic | jax.Array) else v for v in values]
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def numeric(points: list[dict[str, Any]]) -> list[str]:
    """The settings that are real numbers. They can differ within one compiled program; sizes cannot."""
    columns = {name: [point[name] for point in points] for name in points[0]}
    return [
        name
        for name, values in columns.items()
        if all(isinstance(v, Real) for v in values) and any(isinstance(v, float) for v in values)
    ]
