"""Examples for training and evaluation, checked against the network and its losses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxnet.core import walk
from jaxnet.core.arrays import spec
from jaxnet.core.config import is_library_code
from jaxnet.core.errors import DataError, ShapeError, suggest
from jaxnet.core.layer import Layer, Params, State
from jaxnet.core.operations import Reach
from jaxnet.core.paths import Tree
from jaxnet.core.targets import is_distribution
from jaxnet.gradients.objective import Batch, Objective
from jaxnet.gradients.terms import Term
from jaxnet.gradients.weighting import row_weights, weight_scale
from jaxnet.losses.base import rise_around_targets, unscaled
from jaxnet.metrics.examples import OfClasses
from jaxnet.runtime.calls import apart
from jaxnet.runtime.chunks import Span, concatenated, exact_spans, spans, take
from jaxnet.runtime.cost import row_cost
from jaxnet.runtime.frames import Columns
from jaxnet.runtime.inputs import (
    as_arrays,
    blocks,
    check_numbers,
    checked_inputs,
    count_rows,
    labelled,
    refuse,
)
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program, Recent, remembered, shapes
from jaxnet.training.data import weights
from jaxnet.training.data.weights import ClassWeight


@dataclass(frozen=True)
class Examples:
    """Checked data on the host, with class weights folded into its sample weights.

    Attributes:
        real: for each term, which of its values stem from real positions, or None if all do.
        labels: the class of each row, if there is one, for splitting.
    """

    batch: Batch
    real: list[np.ndarray | None]
    labels: np.ndarray | None

    def __len__(self) -> int:
        return rows_of(self.batch)

    def mean_weights(self, terms: tuple[Term, ...], rows: np.ndarray | slice) -> np.ndarray | None:
        """Each term's mean sample weight over the real positions of these rows, and last a whole row's."""
        if self.batch.sample_weight is None:
            return None
        means, rows = [], slice(None) if is_ragged(self.batch) else rows
        for term, real in zip(terms, self.real, strict=True):
            weight = term.weights(self.batch.sample_weight)
            if weight is not None and real is not None:
                weight = _over(weight[rows], real[rows].shape)[real[rows]]
            elif weight is not None:
                weight = weight[rows]
            means.append(1 if weight is None else weight.mean(dtype=float))
        by_row = row_weights(terms, self.batch.sample_weight, self.real or [self.batch.mask])
        means.append(1 if by_row is None else by_row[rows].mean(dtype=float))
        return np.array(means, jax.dtypes.canonicalize_dtype(float))

    def require_weight(
        self, terms: tuple[Term, ...], name: str, rows: np.ndarray | slice = slice(None)
    ) -> None:
        """Refuse data in which nothing counts."""
        empty = any(real is not None and not real[rows].any() for real in self.real)
        means = None if empty else self.mean_weights(terms, rows)
        if empty or (means is not None and not means.all()):
            raise DataError(f"nothing in the {name} counts: every weight is 0 or every position is padding")


def rows_of(batch: Batch) -> int:
    return len(jax.tree.leaves(batch)[0])


def is_ragged(batch: Batch) -> bool:
    """Whether the arrays differ in their rows, as a graph's nodes and edges do."""
    return len({leaf.shape[0] for leaf in jax.tree.leaves(batch)}) > 1


def as_batch(given: Any, targets: bool, prefix: str = "") -> Batch:
    """Any of the forms that users give a batch in. Where no loss needs `targets`, inputs alone will do."""
    needed = {"x", "y"} if targets else {"x"}
    if isinstance(given, Mapping) and needed <= given.keys() <= set(Batch._fields):
        return Batch(**given)
    if isinstance(given, tuple | list) and len(needed) <= len(given) <= len(Batch._fields):
        return Batch(*given)
    if targets:
        raise DataError(f"{prefix}data must be a pair (x, y) or a jn.Batch, got {type(given).__name__}")
    return Batch(given)


def read_batch(net: Layer, given: Batch, prefix: str = "", columns: Columns = ()) -> Batch:
    """NumPy arrays, with inputs that the network can take. Targets are checked by an `Examiner`."""
    x, mask = checked_inputs(net, given.x, given.mask, f"{prefix}x", columns)
    y, weight = (
        None if data is None else as_arrays(data, prefix + name, columns)
        for name, data in (("y", given.y), ("sample_weight", given.sample_weight))
    )
    batch = Batch(x, y, weight, mask)
    if not walk.may_mix_rows(net):
        _require_equal_rows(batch, prefix)
    for name, array in labelled(weight, f"{prefix}sample_weight").items():
        refuse(
            array, name, lambda w: ~np.isfinite(w), "values must be finite. Drop the row or fill the value in"
        )
        refuse(array, name, lambda w: w < 0, "weights cannot be negative")
    return batch


def _require_equal_rows(batch: Batch, prefix: str) -> None:
    count_rows(**{prefix + name: part for name, part in batch._asdict().items()})


class Examiner:
    """Checks every target that counts and applies class weights, for one objective and any number of batches.

    The first batch settles what all share: "balanced" class weights, and how metrics read the outputs.
    """

    def __init__(self, objective: Objective, model: Model, class_weight: ClassWeight = None) -> None:
        self.objective, (self._params, self._state) = objective, spec((model.params, model.state))
        self.class_weight = dict(weights.by_output(class_weight, [term.output for term in objective.terms]))
        _require_outputs("class_weight", self.class_weight, objective.terms)
        self._seen, self._real, self._first = Recent(64), Program(_real, objective), True
        self._scales: dict[str, float] = {}

    def examine(self, batch: Batch, prefix: str = "", own_scale: bool = True) -> Examples:
        """Refuse a batch with a bad target, and fold class weights into its sample weights.

        Args:
            prefix: how errors name the batch.
            own_scale: whether the weights stand by themselves, and not beside those of earlier batches.
        """
        terms, by_output, row_labels = self.objective.terms, {}, None
        if isinstance(batch.sample_weight, dict):
            _require_outputs("sample_weight", batch.sample_weight, terms)
        found = self._seen.get(shapes(batch), lambda: self._shapes(batch, prefix))
        real = self._real_positions(batch)
        for name, array in labelled(None if terms else batch.y, f"{prefix}y").items():
            check_numbers(array, name)
        for term, (output, value), counted in zip(terms, found, real, strict=True):
            weight, y = term.weights(batch.sample_weight), term.targets(batch.y)
            if weight is not None:
                counted = weight != 0 if counted is None else _over(weight != 0, value.shape) & counted
            name = f"{prefix}y['{term.output}']" if term.output else f"{prefix}y"
            labels = _checked_labels(term, y, name, output, counted)
            if term.output in self.class_weight:
                by_class = self._class_weights(term, labels, counted, name, output)
                weight = by_class if weight is None else _over(weight, by_class.shape) * by_class
            if weight is not None:
                if own_scale or term.output not in self._scales:
                    self._scales[term.output] = weight_scale(weight)
                weight = weight * self._scales[term.output]
                by_output[term.output] = weight.astype(jax.dtypes.canonicalize_dtype(float), copy=False)
            if row_labels is None and labels is not None and labels.ndim == 1:
                row_labels = labels
            if self._first:
                self._read_classes(term, y, output, counted)
        self._first = False
        weight = by_output.get("", by_output or None) if terms else batch.sample_weight
        return Examples(batch._replace(sample_weight=weight), real, row_labels)

    def _shapes(self, batch: Batch, prefix: str) -> list[tuple[Tree, Any]]:
        """The shapes of each term's outputs and values. Ragged data needs a network that mixes rows."""
        if not is_ragged(batch):
            _require_equal_rows(batch, prefix)
        try:
            found = _shapes(self.objective, self._params, self._state, spec(batch))
        except ShapeError as error:
            if not error.path:
                _require_equal_rows(batch, prefix)
            raise
        if is_ragged(batch) and self.objective.terms:
            calls = self.objective.calls(self._params, self._state, spec(batch), train=False)
            if not any(call.reach([2]) == Reach.ALL for call in calls):
                _require_equal_rows(batch, prefix)
        return found

    def _real_positions(self, batch: Batch) -> list[np.ndarray | None]:
        if batch.mask is None or not self.objective.terms:
            return [None] * len(self.objective.terms)
        pieces = self._seen.get(("pieces", shapes(batch)), lambda: self._pieces(batch))
        weights = _Shapes((self._params, self._state))  # only masks are computed, so they need not exist

        def of(span: Span) -> list[np.ndarray | None]:
            if span.size == rows_of(batch):
                return jax.tree.map(np.asarray, self._real(weights, batch))
            found = self._real(weights, take(batch, span.rows))
            return jax.tree.map(lambda real: np.asarray(real)[: span.real], found)

        return concatenated([of(span) for span in pieces])

    def _pieces(self, batch: Batch) -> list[Span]:
        rows, weights = rows_of(batch), (self._params, self._state)
        pieces = spans(rows, row_cost(self.objective.net, *weights, batch.x))
        calls = self.objective.calls(*weights, spec(batch), train=False)
        fits = not is_ragged(batch) and apart(calls, [rows, *(span.size for span in pieces)])
        return pieces if fits else exact_spans(rows, None)

    def _class_weights(self, term: Term, labels: Any, counted: Any, name: str, output: Any) -> np.ndarray:
        if labels is None:
            raise ValueError(
                f"class_weight needs one class for each example, which {name} and its loss do not give"
            )
        seen = labels if counted is None else labels[_over(counted, labels.shape)]
        table = weights.table(self.class_weight[term.output], seen, unscaled(term.loss).classes(output.shape))
        self.class_weight[term.output] = table
        return weights.look_up(table, labels)

    def _read_classes(self, term: Term, y: Tree, output: Any, counted: np.ndarray | None) -> None:
        """Tell metrics if the targets hold several labels a row, which a user's own loss cannot say."""
        readers = [m.function for m in (*term.metrics, *term.overall) if isinstance(m.function, OfClasses)]
        if not (readers and isinstance(y, np.ndarray) and hasattr(output, "shape")):
            return
        single = output.ndim == 1 or output.shape[-1] == 1
        if not single:
            lines_up = counted is not None and counted.shape == y.shape[:-1]
            plain = (is_distribution(y[rows]) | (~counted[rows] if lines_up else False) for rows in blocks(y))  # pyright: ignore
            if y.shape != output.shape or all(rows.all() for rows in plain):
                return
        threshold = readers[0].threshold
        if threshold is None and not is_library_code(term.loss):
            # A loss that is least where outputs equal the targets takes probabilities, and any other logits.
            sample = np.resize(np.arange(2, dtype=np.float32), (4, *output.shape[1:]))
            direct = rise_around_targets(term.loss, sample, 0.25, sample.reshape(4, *y.shape[1:]))
            threshold = 0.5 if direct else 0.0
        told = term.with_classes(independent=True, threshold=threshold)
        terms = tuple(told if other.output == term.output else other for other in self.objective.terms)
        self.objective = replace(self.objective, terms=terms)


@remembered
def _shapes(objective: Objective, params: Params, state: State, batch: Batch) -> list[tuple[Tree, Any]]:
    def scored(params: Params, state: State, batch: Batch) -> list[tuple[Tree, Any]]:
        return [
            (s.pair.outputs, s.values["loss"])
            for s in objective.evaluated(params, state, batch, None, jax.random.key(0))[1]
        ]

    return jax.eval_shape(scored, params, state, batch) if objective.terms else []


@jax.tree_util.register_static
class _Shapes:
    """The shapes of arrays, as an argument that holds no array."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self._key = tree, shapes(tree)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shapes) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)


def _real(objective: Objective, arrays: _Shapes, batch: Batch) -> list[Any]:
    params, state = jax.tree.map(lambda s: jax.numpy.zeros(s.shape, s.dtype), arrays.tree)
    return objective.real(params, state, batch)


def _checked_labels(
    term: Term, y: Tree, name: str, output: Any, counted: np.ndarray | None
) -> np.ndarray | None:
    """Refuse targets that count and that the loss cannot take. Give their classes, if they have any."""
    for label, array in labelled(y, name).items():
        lines_up = counted is not None and array.shape[: counted.ndim] == counted.shape
        check_numbers(array, label, counted if lines_up else None)
    if not isinstance(y, np.ndarray) or not hasattr(output, "shape"):
        return None
    loss = unscaled(term.loss)
    if invalid := loss.invalid(y, output.shape):
        refuse(y, name, *invalid, counted)
    return loss.labels(y, output.shape)


def _over(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """An array for the leading axes of a shape, repeated along the rest."""
    return np.broadcast_to(array.reshape(array.shape + (1,) * (len(shape) - array.ndim)), shape)


def _require_outputs(name: str, given: Mapping[Any, Any], terms: tuple[Term, ...]) -> None:
    outputs = [term.output for term in terms]
    for output in given:
        if output not in outputs:
            raise ValueError(
                f"{name} has an entry for '{output}', which has no loss. {suggest(str(output), outputs)}"
            )
