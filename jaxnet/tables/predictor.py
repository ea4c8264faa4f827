"""An ensemble together with its handling of columns and targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.core.config import Config
from jaxnet.io import archive
from jaxnet.io.archive import Archive, FileError, FilePath
from jaxnet.io.model_file import read_model
from jaxnet.layers.ensemble import Committee, Ensemble
from jaxnet.runtime.model import Model
from jaxnet.tables.columns import Categories, Column, Identifier, Ignored, Quantity, encode, positions
from jaxnet.tables.reading.frames import Kind
from jaxnet.tables.reading.reader import Notation
from jaxnet.tables.reading.spelling import listed
from jaxnet.tables.reading.table import Table, Values
from jaxnet.tables.targets import Amounts, Classes, Outputs, Targets

_BLOCK = 256
_REGULARS = "regulars_"


@dataclass(frozen=True)
class Schema(Config):
    """The `table` entry of a model file.

    Attributes:
        named: whether the columns came with names.
        missing: with `decimal_comma`, what version 0.1.0 stored in place of `notation`.
        layout: the command line's options for splitting the training file into cells.
        time: the column that put the training rows in order.
    """

    columns: tuple[Column, ...]
    named: bool
    targets: Targets
    missing: tuple[str, ...] | None = None
    decimal_comma: bool = False
    notation: Notation = Notation()  # noqa: RUF009
    layout: tuple[tuple[str, str | bool], ...] = ()
    time: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        parts = isinstance(self.targets, Targets), isinstance(self.notation, Notation)
        if not (all(isinstance(column, Column) for column in self.columns) and all(parts)):
            raise TypeError("its table entry does not describe columns and targets")
        # Encoding a row of gaps uses every setting, so a damaged file fails when it is opened.
        number, text = Values("number", np.full(1, np.nan)), Values("text", np.zeros(1, int), (None,))
        row = {
            c.name: replace(number, kind=c.kind) if isinstance(c, Quantity) else text for c in self.columns
        }
        encode(self.columns, Table(row, {}, np.ones(1)))

    @property
    def kinds(self) -> dict[str, Kind]:
        """Of the columns that the model uses."""
        return {column.name: column.kind for column in self.columns if not isinstance(column, Ignored)}

    @property
    def anchors(self) -> list[Identifier | Quantity]:
        """The columns that tell whether a row's patient, shop or period was trained on."""
        return [
            c
            for c in self.columns
            if isinstance(c, Identifier) or (isinstance(c, Quantity) and c.name == self.time)
        ]

    def unfamiliar(self, table: Table) -> list[str]:
        """Sentences that count the rows which are unlike any in training."""
        found = []
        for kind, what in (
            (Categories, "new or rare categories"),
            (Quantity, "values outside the training range"),
        ):
            flags = {c.name: c.unfamiliar(table.x[c.name]) for c in self.columns if isinstance(c, kind)}
            if names := [name for name in flags if flags[name].any()]:
                rows = np.any([flags[name] for name in names], axis=0).sum()
                found.append(f"rows with {what}: {rows:,} of {table.rows:,}, in {listed(names)}")
        return found


class Forecast(NamedTuple):
    """For each row and target: the mean, the standard deviation of its error, and an interval's bounds."""

    mean: Outputs
    std: Outputs
    low: Outputs
    high: Outputs


@dataclass(frozen=True)
class Predictor:
    """A trained model.

    Attributes:
        regulars: a second one, for rows whose identifier or period was trained on.
    """

    schema: Schema
    ensemble: Ensemble
    regulars: Predictor | None = None

    def log_probabilities(self, table: Table) -> list[Outputs]:
        """For each target."""
        classes = self.schema.targets
        assert isinstance(classes, Classes)
        found = classes.log_probabilities(outputs_of(self.ensemble, encode(self.schema.columns, table)))
        return self._merged(table, self.regulars.log_probabilities(table), found) if self.regulars else found

    def amounts(self, table: Table, coverage: float = 0.9) -> Forecast:
        found = self._amounts(table, coverage)
        if self.regulars:
            return Forecast(*self._merged(table, self.regulars.amounts(table, coverage), found))
        return found

    def _merged(self, table: Table, regular: Sequence[Outputs], new: Sequence[Outputs]) -> list[Outputs]:
        known = [table.x[c.name].known & ~c.unfamiliar(table.x[c.name]) for c in self.schema.anchors]
        return [np.where(np.any(known, axis=0)[:, None], *pair) for pair in zip(regular, new, strict=True)]

    def _amounts(self, table: Table, coverage: float) -> Forecast:
        amounts, x = self.schema.targets, encode(self.schema.columns, table)
        assert isinstance(amounts, Amounts)
        if not 0 < coverage <= 0.99:
            raise ValueError(f"an interval's coverage must be above 0 and at most 0.99, got {coverage}")
        levels, stds = [(1 - coverage) / 2, (1 + coverage) / 2], NormalDist().inv_cdf((1 + coverage) / 2)
        if not amounts.errors:  # saved by 0.1.0, whose errors are Gaussian and follow the members' spread
            both = replace(self.ensemble, net=replace(self.ensemble.net, spread=True))
            mean, spread = np.moveaxis(outputs_of(both, x), -1, 0)
            mean, std = mean * amounts.std + amounts.mean, np.hypot(spread, amounts.noise) * amounts.std
            return Forecast(mean, std, mean - stds * std, mean + stds * std)
        places = positions(self.schema.columns, table)
        means = outputs_of(self.ensemble, x) * amounts.std + amounts.baseline(x, places)
        found = []
        for mean, trend, noise, nonnegative in zip(
            means.T, amounts.trends, amounts.errors, amounts.nonnegative, strict=True
        ):
            # A falling trend may well cross zero, although it has not done so yet.
            crossed = (mean < 0) & (np.abs(places[:, trend.straight]) > 1).any(axis=1)
            floor = np.where(nonnegative & ~crossed, 0, -np.inf)
            std, (below, above) = noise.std(x, mean), noise.quantiles(x, mean, levels).T
            doubt = trend.doubt(places, std)
            middle, half = mean + (above + below) / 2, np.hypot((above - below) / 2, stds * doubt)
            found.append(np.maximum([mean, np.hypot(std, doubt), middle - half, middle + half], floor))
        return Forecast(*np.stack(found, axis=-1))

    def save(self, path: FilePath) -> None:
        entries = self._entries("") | (self.regulars._entries(_REGULARS) if self.regulars else {})
        archive.write(path, **entries)

    def _entries(self, prefix: str) -> dict[str, Any]:
        model = self.ensemble
        entries = {"net": model.net, "params": model.params, "state": model.state, "table": self.schema}
        return {prefix + name: entry for name, entry in entries.items()}

    @staticmethod
    def read(file: Archive) -> Predictor:
        ensemble = read_model(file)
        if not (
            isinstance(ensemble, Ensemble) and "table" in file and isinstance(schema := file["table"], Schema)
        ):
            raise FileError(f"'{file.path}' holds a model that knows no columns. Open it with jaxnet.load")
        if not schema.anchors:
            return Predictor(schema, ensemble)
        net, params, state, table = (file[_REGULARS + name] for name in ("net", "params", "state", "table"))
        with file.blamed():
            if not (isinstance(net, Committee) and isinstance(table, Schema)):
                raise TypeError("its second ensemble is not one")
            return Predictor(
                schema, ensemble, Predictor(table, Ensemble(net, *jax.device_put((params, state))))
            )


def outputs_of(model: Model, x: dict[str, np.ndarray]) -> Outputs:
    """In blocks of one size, so that one program serves and a row's rounding depends on no other row."""
    rows = len(x["numbers"])
    padded = jax.tree.map(lambda part: np.pad(part, [(0, -rows % _BLOCK), (0, 0)]), x)
    return model(padded, batch_size=_BLOCK)[:rows].astype(np.float64)
