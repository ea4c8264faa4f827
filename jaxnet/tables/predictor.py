"""An ensemble together with its handling of columns and targets."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxnet.core import paths
from jaxnet.core.errors import DataError
from jaxnet.core.layer import Config, Layer
from jaxnet.io import archive
from jaxnet.io.archive import Archive, FileError, FilePath
from jaxnet.io.model_file import read_model
from jaxnet.layers.ensemble import Ensemble
from jaxnet.runtime.chunks import take
from jaxnet.runtime.model import Model
from jaxnet.tables import recipe
from jaxnet.tables.columns import Categories, Column, encode
from jaxnet.tables.frames import Cells, Frame, Numbers
from jaxnet.tables.recipe import Encoded
from jaxnet.tables.targets import Amounts, Classes, Outputs, Targets
from jaxnet.training.sweeps.runs import Runs

_BLOCK = 256
_CALIBRATION_VALUES = 2_000_000


@dataclass(frozen=True)
class Schema(Config):
    """The `table` entry of a model file.

    Attributes:
        named: whether the columns came with names.
        missing: what the command line was told marks a gap.
        decimal_comma: whether the command line's training file had one.
    """

    columns: tuple[Column, ...]
    named: bool
    targets: Targets
    missing: tuple[str, ...] | None = None
    decimal_comma: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (all(isinstance(c, Column) for c in self.columns) and isinstance(self.targets, Targets)):
            raise TypeError("its table entry does not describe columns and targets")
        # One row of gaps meets every setting, so a file's mistakes show when it is opened.
        encode(
            self.columns, Frame(np.full((1, len(self.columns)), np.nan)).rename(c.name for c in self.columns)
        )
        self.targets.encode([Frame([[np.nan]])["x0"]] * len(self.targets.names))


@dataclass(frozen=True)
class Predictor:
    schema: Schema
    ensemble: Ensemble

    def log_probabilities(self, frame: Frame) -> list[Outputs]:
        """For each target."""
        classes = self.schema.targets
        assert isinstance(classes, Classes)
        return classes.log_probabilities(_outputs(self.ensemble, encode(self.schema.columns, frame)))

    def amounts(self, frame: Frame) -> tuple[Outputs, Outputs]:
        """Predictions, and the standard deviations of their errors."""
        amounts = self.schema.targets
        assert isinstance(amounts, Amounts)
        both = replace(self.ensemble, net=replace(self.ensemble.net, spread=True))
        mean, spread = np.moveaxis(_outputs(both, encode(self.schema.columns, frame)), -1, 0)
        return mean * amounts.std + amounts.mean, np.hypot(spread, amounts.noise) * amounts.std

    def save(self, path: FilePath) -> None:
        model = self.ensemble
        archive.write(path, net=model.net, params=model.params, state=model.state, table=self.schema)

    @staticmethod
    def read(file: Archive) -> "Predictor":
        ensemble = read_model(file)
        if not (
            isinstance(ensemble, Ensemble) and "table" in file and isinstance(schema := file["table"], Schema)
        ):
            raise FileError(f"'{file.path}' holds a model that knows no columns. Open it with jaxnet.load")
        return Predictor(schema, ensemble)


def _outputs(model: Model, x: dict[str, np.ndarray]) -> Outputs:
    """In blocks of one size, so that one program serves and a row's rounding depends on no other row."""
    rows = len(x["numbers"])
    padded = jax.tree.map(lambda part: np.pad(part, [(0, -rows % _BLOCK), (0, 0)]), x)
    return model(padded, batch_size=_BLOCK)[:rows].astype(np.float64)


def learn(
    frame: Frame,
    y: list[Cells],
    weights: Numbers,
    columns: tuple[Column, ...],
    task: type[Targets],
    *,
    net: Layer | None = None,
    members: int = recipe.MEMBERS,
    epochs: int | None,
    seed: int,
    progress: bool,
) -> tuple[Predictor, Runs]:
    if len(y[0].present) != frame.rows:
        raise DataError(f"the numbers of rows differ: X has {frame.rows}, y has {len(y[0].present)}")
    targets = task.learn(y, weights)
    data = Encoded(encode(columns, frame), targets.encode(y)[0], weights)
    data = recipe.merged(data if weights.all() else take(data, weights > 0))
    ids = sum(column.ids for column in columns if isinstance(column, Categories))
    runs = recipe.train(
        recipe.network(data.x, ids, targets, net), data, targets, members, epochs, seed, progress
    )
    if not runs.ranked:
        raise FloatingPointError("every member diverged. Look at the network with jn.diagnose")
    targets, factor = _calibrated(targets, runs.ranked, data)
    scaled = [_with_scaled_head(run.model, factor) for run in runs.ranked]
    return Predictor(Schema(columns, frame.named, targets), Ensemble.of(scaled, runs.links)), runs


def _calibrated(targets: Targets, runs: Runs, data: Encoded) -> tuple[Targets, float]:
    """Each member answers for the rows that it held out, if it did."""
    outputs, rows, most = [], [], _CALIBRATION_VALUES // (len(runs) * np.prod(targets.shape)) + 1
    for run in runs:
        held = np.arange(len(data.y)) if run.validation_rows is None else run.validation_rows
        rows.append(held[:: len(held) // most + 1])
        outputs.append(_outputs(run.model, take(data.x, rows[-1])))
    scored = np.concatenate(rows)
    return targets.calibrated(np.concatenate(outputs), data.y[scored], data.weights[scored])


def _with_scaled_head(model: Model, factor: float) -> Model:
    head = jax.tree.map(lambda array: np.asarray(array) * factor, model.params["head"])
    return replace(model, params=paths.put(model.params, "head", head))
