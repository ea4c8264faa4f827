"""scikit-learn estimators for tables of numbers, categories and dates, with gaps."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

# First, so that a missing extra is explained before scikit-learn is imported.
from jaxnet.tables.predictor import Predictor  # isort: skip

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from jaxnet.core.errors import DataError, require_count, suggest
from jaxnet.core.layer import Layer
from jaxnet.io.archive import Archive, FilePath
from jaxnet.tables import scoring
from jaxnet.tables.columns import learn_columns
from jaxnet.tables.learning import learn
from jaxnet.tables.reading.frames import Cells, Frame, Kind, Numbers, Source, columns_of
from jaxnet.tables.reading.reader import Notation, Wanted, inputs_of, read
from jaxnet.tables.reading.spelling import shown
from jaxnet.tables.reading.table import Table
from jaxnet.tables.reading.totals import are_totals
from jaxnet.tables.recipe import MEMBERS, Settings, seed_from
from jaxnet.tables.splits import choose_split
from jaxnet.tables.targets import Classes, labels_of, numbers_of, weights_of_classes

__all__ = ["NetClassifier", "NetRegressor", "load"]


class _Net(BaseEstimator):
    def __init__(
        self,
        net: Layer | None = None,
        *,
        kinds: Mapping[str, Kind] | None = None,
        missing: Sequence[Any] | None = None,
        decimal: Literal["point", "comma"] | None = None,
        dates: Literal["day-first", "month-first"] | None = None,
        split: Literal["auto", "random"] = "auto",
        time: str | None = None,
        members: int = MEMBERS,
        epochs: int | None = None,
        random_state: Any = None,
        progress: bool = False,
    ) -> None:
        """
        Args:
            net: your own hidden layers, which get one matrix of features. A dense output layer is added.
            kinds: `"number"`, `"category"`, `"date"`, `"text"` or `"ignore"` by column, in place of a guess.
            missing: values that mark a gap, such as -999.
            decimal: the decimal mark of numbers that are given as text, where the cells leave it open.
            dates: likewise, the order of day and month.
            split: by default, copies of a row and rows that share an identifier are held out together, and a
                table in time order is tested on its latest rows. `"random"` treats all rows as independent.
            time: the column that puts the rows in time order.
            members: how many networks are averaged. Each holds out another part of the rows.
            epochs: by default it follows from the number of rows.
            progress: show a bar, on a terminal or in a notebook.
        """
        self.net, self.kinds, self.members, self.epochs = net, kinds, members, epochs
        self.split, self.time = split, time
        self.missing: Any = missing
        self.decimal: Any = decimal
        self.dates: Any = dates
        self.random_state, self.progress = random_state, progress

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on an array or a pandas, polars or pyarrow table. `y` may have several columns.

        Args:
            groups: a label for each row. Rows with the same one are held out together.
        """
        name = type(self).__name__
        require_count(name, minimum=2, members=self.members)
        require_count(name, epochs=1 if self.epochs is None else self.epochs)
        if y is None:
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        frame, told = Frame(X), Notation(self.decimal, self.dates, self.missing)
        self._check_split(frame, groups)
        kinds: dict[str, Any] = {str(name): kind for name, kind in (self.kinds or {}).items()}
        weights = _checked_weights(sample_weight, frame.rows)
        table = Table({}, {}, weights, None if groups is None else _numbered(groups, frame.rows))
        table, notation = self._filled(table, inputs_of(frame, [*frame], kinds, told), y, told)
        if (wanted := getattr(self, "class_weight", None)) is not None:
            table = table._replace(weights=table.weights * weights_of_classes(table.y, wanted, table.weights))
        settings = Settings(self.net, self.members, self.epochs, seed_from(self.random_state), self.progress)
        split = choose_split(table, learn_columns(table), self.split, self.time)
        predictor, self.runs_ = learn(table, is_classifier(self), settings, split)
        self.split_ = split.description
        return self._holding(
            replace(predictor, schema=replace(predictor.schema, named=frame.named, notation=notation))
        )

    def _check_split(self, frame: Frame, groups: Any) -> None:
        if self.split not in ("auto", "random"):
            raise ValueError(f"split must be 'auto' or 'random', got {self.split!r}")
        if (self.split == "random") + (self.time is not None) + (groups is not None) > 1:
            raise ValueError("give just one of split='random', time and groups")
        if self.time is not None and self.time not in frame:
            raise ValueError(
                f"time names the column '{self.time}', which is absent. {suggest(str(self.time), frame)}"
            )

    def _filled(
        self, table: Table, inputs: list[Wanted], y: Any, told: Notation, trained: Notation | None = None
    ) -> tuple[Table, Notation]:
        """The table with its inputs and targets, and without the rows that do not count."""
        targets, classes = _beside(table.rows, "y", y), is_classifier(self)
        amounts = [] if classes else [Wanted(cells, "number", target=True) for cells in targets]
        values, notation = read([*inputs, *amounts], told, trained)
        kept, found = (table.weights > 0) & ~are_totals(values, Source()), {}
        for place, cells in enumerate(targets, len(inputs)):
            known = cells.present if classes else values[place].known
            if (gaps := kept & ~known).any():
                raise DataError(
                    f"the target {shown(cells.name)} is missing or NaN in row {gaps.argmax()}. "
                    "Leave out rows without one"
                )
            found[cells.name] = labels_of(cells)[kept[known]] if classes else values[place].array[kept]
        table = table._replace(
            x={column.cells.name: one for column, one in zip(inputs, values, strict=False)}
        )
        return (table if kept.all() else table.take(kept))._replace(y=found), notation

    def importance(self, X: Any, y: Any) -> dict[str, float]:
        """How much the log-loss or the RMSE grows when each column is shuffled. Use rows not trained on."""
        inputs, empty = self._inputs(X)
        table, _ = self._filled(empty, inputs, y, self._told, self._predictor.schema.notation)
        return scoring.importance(self._predictor, table)

    def save(self, path: FilePath) -> None:
        """Write the ensemble and its handling of columns to one model file, for `jaxnet.sklearn.load`."""
        check_is_fitted(self)
        self._predictor.save(path)

    def _holding(self, predictor: Predictor) -> Self:
        self._predictor, schema = predictor, predictor.schema
        self.model_ = predictor.ensemble
        self.columns_ = {column.name: str(column) for column in schema.columns}
        self.n_features_in_ = len(schema.columns)
        vars(self).pop("feature_names_in_", None)
        if schema.named:
            self.feature_names_in_ = np.array([*self.columns_], object)
        if isinstance(schema.targets, Classes):
            self.classes_ = _one_or_all(schema.targets.arrays)
        return self

    @property
    def _told(self) -> Notation:
        return Notation(self.decimal, self.dates)

    def _new_rows(self, X: Any) -> Table:
        inputs, empty = self._inputs(X)
        schema = self._predictor.schema
        values = read(inputs, self._told, schema.notation)[0]
        table = empty._replace(x=dict(zip(schema.kinds, values, strict=True)))
        for sentence in schema.unfamiliar(table):
            Source().say(sentence)
        return table

    def _inputs(self, X: Any) -> tuple[list[Wanted], Table]:
        """Columns go by name if they have names now and had them in training, and otherwise by place."""
        check_is_fitted(self)
        frame, schema = Frame(X), self._predictor.schema
        if not (frame.named and schema.named):
            if len(frame) != self.n_features_in_:
                raise DataError(
                    f"X has {len(frame)} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input"
                )
            if schema.named:
                warnings.warn(
                    "X does not have valid feature names, so columns are taken in order", stacklevel=4
                )
            frame.rename(self.columns_)
        if absent := [name for name in schema.kinds if name not in frame]:
            raise DataError(f"the table lacks the columns {absent[:10]}. {suggest(absent[0], frame)}")
        inputs = [Wanted(frame[name], kind) for name, kind in schema.kinds.items()]
        return inputs, Table({}, {}, np.ones(frame.rows))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.multi_output = True
        return tags


class NetClassifier(ClassifierMixin, _Net):
    """An ensemble of networks with calibrated probabilities, which needs no preprocessing or tuning."""

    def __init__(
        self,
        net: Layer | None = None,
        *,
        class_weight: Literal["balanced"] | Mapping[Any, float] | None = None,
        kinds: Mapping[str, Kind] | None = None,
        missing: Sequence[Any] | None = None,
        decimal: Literal["point", "comma"] | None = None,
        dates: Literal["day-first", "month-first"] | None = None,
        split: Literal["auto", "random"] = "auto",
        time: str | None = None,
        members: int = MEMBERS,
        epochs: int | None = None,
        random_state: Any = None,
        progress: bool = False,
    ) -> None:
        """The other arguments are those of `NetRegressor`.

        Args:
            class_weight: a weight for each label, or `"balanced"` to give each class the same total. The
                probabilities shift towards the heavier classes.
        """
        self.class_weight = class_weight
        reading = {"kinds": kinds, "missing": missing, "decimal": decimal, "dates": dates}
        training = {"members": members, "epochs": epochs, "random_state": random_state, "progress": progress}
        super().__init__(net, split=split, time=time, **reading, **training)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label, with a column for each target if there are several."""
        scores = self._log_probabilities(X)
        labels = [known[score.argmax(axis=1)] for known, score in zip(self._labels, scores, strict=True)]
        return np.stack(labels, axis=1) if len(labels) > 1 else labels[0]

    def predict_proba(self, X: Any) -> Any:
        """Probabilities in the order of `classes_`, or a list of such arrays for several targets."""
        return _one_or_all([np.exp(scores) for scores in self._log_probabilities(X)])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. Unlike scikit-learn's, it also takes labels that are dates or decimals."""
        scores = self._log_probabilities(X)
        triples = zip(scores, _beside(len(scores[0]), "y", y), self._labels, strict=True)
        right = [one.argmax(axis=1) == numbers_of(labels_of(cells), labels) for one, cells, labels in triples]
        return float(np.average(np.all(right, axis=0), weights=sample_weight))

    @property
    def _labels(self) -> list[np.ndarray]:
        return self.classes_ if isinstance(self.classes_, list) else [self.classes_]

    def _log_probabilities(self, X: Any) -> list[np.ndarray]:
        table = self._new_rows(X)
        return self._predictor.log_probabilities(table)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        assert tags.classifier_tags
        tags.classifier_tags.multi_label = True
        return tags


class NetRegressor(RegressorMixin, _Net):
    """An ensemble of networks that predicts amounts, which needs no preprocessing or tuning."""

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Expected values and, with `return_std`, the standard deviation of each row's error."""
        table = self._new_rows(X)
        mean, std = map(_squeezed, self._predictor.amounts(table)[:2])
        return (mean, std) if return_std else mean

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper bounds that hold this share of the true values. They follow noise and skew."""
        table = self._new_rows(X)
        forecast = self._predictor.amounts(table, coverage)
        return _squeezed(forecast.low), _squeezed(forecast.high)


def load(path: FilePath, custom: Iterable[Any] = ()) -> NetClassifier | NetRegressor:
    """Read what an estimator's `save` or `jaxnet train` wrote. Its settings are the defaults again.

    Args:
        custom: as in `jaxnet.load`.
    """
    predictor = Predictor.read(Archive(path, custom))
    kind = NetClassifier if isinstance(predictor.schema.targets, Classes) else NetRegressor
    return kind()._holding(predictor)


def _one_or_all(items: list[np.ndarray]) -> Any:
    return items if len(items) > 1 else items[0]


def _squeezed(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values


def _beside(rows: int, name: str, given: Any) -> list[Cells]:
    columns = columns_of(given)
    if len(columns[0].present) != rows:
        raise DataError(f"the numbers of rows differ: X has {rows}, {name} has {len(columns[0].present)}")
    return columns


def _numbered(groups: Any, rows: int) -> np.ndarray:
    columns = _beside(rows, "groups", groups)
    if len(columns) > 1:
        raise DataError(f"groups must be one label for each row, got {len(columns)} columns")
    return read([Wanted(columns[0], "category")], Notation(missing=()))[0][0].entities


def _checked_weights(given: Any, rows: int) -> Numbers:
    if given is None:
        return np.ones(rows)
    weights = check_array(given, ensure_2d=False, dtype="float64", input_name="sample_weight")
    if weights.shape != (rows,):
        raise DataError(
            f"sample_weight must have one value for each of {rows} rows, got shape {weights.shape}"
        )
    if (weights < 0).any():
        raise DataError(f"sample_weight, row {(weights < 0).argmax()}, is negative")
    if not weights.any():
        raise DataError("every sample weight is zero")
    # Unequal whole numbers count as copies of rows, as in scikit-learn. Of others, only the ratios matter.
    return weights if np.ptp(weights) and not (weights % 1).any() else weights / weights[weights > 0].mean()
