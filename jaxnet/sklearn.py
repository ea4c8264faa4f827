"""scikit-learn estimators for tables of numbers, categories and dates, with gaps."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

# First, so that a missing extra is explained before scikit-learn is imported.
from jaxnet.tables.predictor import Predictor, learn  # isort: skip

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxnet.core.errors import DataError, require_count
from jaxnet.core.layer import Layer
from jaxnet.io.archive import Archive, FilePath
from jaxnet.tables.columns import learn_columns
from jaxnet.tables.frames import Frame, Kind, Numbers, target_columns
from jaxnet.tables.recipe import MEMBERS
from jaxnet.tables.targets import Amounts, Classes, Targets

__all__ = ["NetClassifier", "NetRegressor", "load"]


class _Net(BaseEstimator):
    _task: ClassVar[type[Targets]]

    def __init__(
        self,
        net: Layer | None = None,
        *,
        kinds: Mapping[str, Kind] | None = None,
        members: int = MEMBERS,
        epochs: int | None = None,
        random_state: Any = None,
        progress: bool = False,
    ) -> None:
        """
        Args:
            net: your own hidden layers, which get one matrix of features. A dense output layer is added.
            kinds: `"number"`, `"category"`, `"date"` or `"ignore"` by column, where the guess is wrong.
            members: how many networks are averaged. Each holds out another part of the rows.
            epochs: by default it follows from the number of rows.
            progress: show a bar, on a terminal or in a notebook.
        """
        self.net, self.kinds, self.members, self.epochs = net, kinds, members, epochs
        self.random_state, self.progress = random_state, progress

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on an array or a pandas, polars or pyarrow table. `y` may have several columns."""
        name = type(self).__name__
        require_count(name, minimum=2, members=self.members)
        require_count(name, epochs=1 if self.epochs is None else self.epochs)
        if y is None:
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        frame = Frame(X)
        weights = _checked_weights(sample_weight, frame.rows)
        predictor, self.runs_ = learn(
            frame,
            target_columns(y),
            weights,
            learn_columns(frame, weights, self.kinds or {}),
            self._task,
            net=self.net,
            members=self.members,
            epochs=self.epochs,
            seed=int(check_random_state(self.random_state).randint(2**31)),
            progress=self.progress,
        )
        return self._holding(predictor)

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

    def _frame(self, X: Any) -> Frame:
        """Columns go by name if they have names now and had them in training, and otherwise by place."""
        check_is_fitted(self)
        frame, named = Frame(X), self._predictor.schema.named
        if frame.named and named:
            return frame
        if len(frame) != self.n_features_in_:
            raise DataError(
                f"X has {len(frame)} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        if named:
            warnings.warn("X does not have valid feature names, so columns are taken in order", stacklevel=3)
        return frame.rename(self.columns_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.multi_output = True
        return tags


class NetClassifier(ClassifierMixin, _Net):
    """An ensemble of networks with calibrated probabilities, which needs no preprocessing or tuning."""

    _task = Classes

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label, with a column for each target if there are several."""
        scores = self._log_probabilities(X)
        classes = self.classes_ if len(scores) > 1 else [self.classes_]
        labels = [known[score.argmax(axis=1)] for known, score in zip(classes, scores, strict=True)]
        return np.stack(labels, axis=1) if len(labels) > 1 else labels[0]

    def predict_proba(self, X: Any) -> Any:
        """Probabilities in the order of `classes_`, or a list of such arrays for several targets."""
        return _one_or_all([np.exp(scores) for scores in self._log_probabilities(X)])

    def _log_probabilities(self, X: Any) -> list[np.ndarray]:
        frame = self._frame(X)
        return self._predictor.log_probabilities(frame)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        assert tags.classifier_tags
        tags.classifier_tags.multi_label = True
        return tags


class NetRegressor(RegressorMixin, _Net):
    """An ensemble of networks that predicts amounts, which needs no preprocessing or tuning."""

    _task = Amounts

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predictions and, with `return_std`, the standard deviations of their errors.

        Those combine the error on held-out rows, which is the same for all rows, with the members' spread.
        """
        frame = self._frame(X)
        mean, std = (a[:, 0] if a.shape[1] == 1 else a for a in self._predictor.amounts(frame))
        return (mean, std) if return_std else mean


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
