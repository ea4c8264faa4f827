"""Checking targets against the losses, and working out how much each one counts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.arrays import spec
from jaxnet.core.config import is_library_code
from jaxnet.core.errors import ShapeError, suggest
from jaxnet.core.layer import Params, State, Weights
from jaxnet.core.operations import Reach
from jaxnet.core.paths import Tree
from jaxnet.core.targets import is_distribution
from jaxnet.gradients.objective import Batch, Objective, is_ragged, rows_of
from jaxnet.gradients.terms import Term
from jaxnet.gradients.weighting import row_weights, weight_scale
from jaxnet.losses.base import Loss, as_loss, rise_around_targets, unscaled
from jaxnet.metrics.examples import OfClasses
from jaxnet.runtime import batching
from jaxnet.runtime.batching import Batching, Span, concatenated, take
from jaxnet.runtime.cost import row_cost
from jaxnet.runtime.inputs import blocks, check_numbers, count_rows, labelled, refuse
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program, Recent, StaticShapes, remembered, shapes
from jaxnet.runtime.user_code import without_effects

ClassWeight = Literal["balanced"] | Mapping[Any, Any] | None
RealPositions = list[np.ndarray | None]
"""For each term, which of its values stem from real positions and not from padding. None if all do."""

_ROWS_TRIED = 64


class TargetChecker:
    """Checks every target that counts and applies class weights, for one objective and any number of batches.

    The first batch settles what all share: "balanced" class weights, and how metrics read the outputs.

    Attributes:
        weights: the shapes of the model's parameters and state.
    """

    def __init__(self, objective: Objective, model: Model, class_weight: ClassWeight = None) -> None:
        self.objective = objective
        self.weights: Weights = spec((model.params, model.state))
        self.class_weight = _by_output(class_weight, objective.terms)
        self._shapes, self._batchings = Recent(64), Recent(64)
        self._real_program, self._is_first = Program(_real, objective), True

    def real_positions(self, batch: Batch, prefix: str = "") -> RealPositions:
        """Check the batch's shapes, and find its real positions. `prefix` is how errors name the batch."""
        self._term_shapes(batch, prefix)
        if batch.mask is None or not self.objective.terms:
            return [None] * len(self.objective.terms)
        weights = StaticShapes(self.weights)  # only masks are computed, so the weights need not exist

        def of(span: Span) -> RealPositions:
            if span.real == span.width == rows_of(batch):
                return jax.tree.map(np.asarray, self._real_program(weights, batch))
            found = self._real_program(weights, take(batch, span.rows))
            return jax.tree.map(lambda real: np.asarray(real)[: span.real], found)

        plan = self._batchings.get(shapes(batch), lambda: self._batching(batch))
        return concatenated([of(span) for span in plan.spans()])

    def weighted(
        self, batch: Batch, real: RealPositions, scales: dict[str, float], prefix: str = ""
    ) -> Batch:
        """The batch with class weights folded into its sample weights. A bad target is refused.

        Args:
            scales: for each output, the factor that keeps weights in float32's range. The batches of one
                dataset must share it, so it is filled in from the first that has weights.
        """
        terms, by_output = self.objective.terms, {}
        if isinstance(batch.sample_weight, dict):
            _require_outputs("sample_weight", batch.sample_weight, terms)
        if not terms:
            for name, array in labelled(batch.y, f"{prefix}y").items():
                check_numbers(array, name)
            return batch
        for term, (output, value), counted in zip(terms, self._term_shapes(batch, prefix), real, strict=True):
            weight, y = term.weights(batch.sample_weight), term.targets(batch.y)
            if weight is not None:
                counted = weight != 0 if counted is None else _over(weight != 0, value.shape) & counted
            name = f"{prefix}y['{term.output}']" if term.output else f"{prefix}y"
            _check_targets(term, y, name, output, counted)
            if term.output in self.class_weight:
                by_class = self._class_weights(term, _labels(term, y, output), counted, name, output)
                weight = by_class if weight is None else _over(weight, by_class.shape) * by_class
            if weight is not None:
                if term.output not in scales:
                    scales[term.output] = weight_scale(weight)
                weight = weight * scales[term.output]
                by_output[term.output] = weight.astype(jax.dtypes.canonicalize_dtype(float), copy=False)
            if self._is_first:
                self._tell_metrics(term, y, output, counted)
        self._is_first = False
        return batch._replace(sample_weight=by_output.get("", by_output or None))

    def row_labels(self, batch: Batch) -> np.ndarray | None:
        """The class of each row of a checked batch, if its rows have one."""
        for term, (output, _) in zip(self.objective.terms, self._term_shapes(batch), strict=True):
            labels = _labels(term, term.targets(batch.y), output)
            if labels is not None and labels.ndim == 1:
                return labels
        return None

    def _term_shapes(self, batch: Batch, prefix: str = "") -> list[tuple[Tree, Any]]:
        """The shapes of each term's outputs and values. Ragged data needs a network that mixes rows."""

        def find() -> list[tuple[Tree, Any]]:
            if not is_ragged(batch):
                require_equal_rows(batch, prefix)
            try:
                found = _term_shapes(self.objective, *self.weights, spec(batch))
            except ShapeError as error:
                if not error.path:
                    require_equal_rows(batch, prefix)
                raise
            if is_ragged(batch) and self.objective.terms:
                functions = self.objective.user_functions(*self.weights, spec(batch), train=False)
                if not any(function.reach([2]) == Reach.ALL for function in functions):
                    require_equal_rows(batch, prefix)
            return found

        return self._shapes.get(shapes(batch), find)

    def _batching(self, batch: Batch) -> Batching:
        if is_ragged(batch):
            return batching.unpadded(rows_of(batch))
        cost = row_cost(self.objective.net, *self.weights, batch.x)
        functions = self.objective.user_functions(*self.weights, spec(batch), train=False)
        return batching.for_evaluation(rows_of(batch), cost, functions)

    def _class_weights(self, term: Term, labels: Any, counted: Any, name: str, output: Any) -> np.ndarray:
        """The weight of each label, which is 1 for a class that the user leaves out."""
        if labels is None:
            raise ValueError(
                f"class_weight needs one class for each example, which {name} and its loss do not give"
            )
        seen = labels if counted is None else labels[_over(counted, labels.shape)]
        table = _class_table(self.class_weight[term.output], seen, unscaled(term.loss).classes(output.shape))
        self.class_weight[term.output] = table
        present, index = np.unique(labels, return_inverse=True)
        return np.array([table.get(label, 1.0) for label in present.tolist()])[index].reshape(labels.shape)

    def _tell_metrics(self, term: Term, y: Tree, output: Any, counted: np.ndarray | None) -> None:
        """Tell metrics if the targets hold several labels a row, which a user's own loss cannot say."""
        readers = [m.function for m in (*term.metrics, *term.overall) if isinstance(m.function, OfClasses)]
        if not (readers and isinstance(y, np.ndarray) and hasattr(output, "shape")):
            return
        single = output.ndim == 1 or output.shape[-1] == 1
        if not single and (y.shape != output.shape or _are_distributions(y, counted)):
            return
        threshold = readers[0].threshold
        if threshold is None and not is_library_code(term.loss):
            # A loss that is least where outputs equal the targets takes probabilities, and any other logits.
            targets = np.nan_to_num(y[:_ROWS_TRIED].astype(np.float32))
            outputs = targets.reshape(len(targets), *output.shape[1:])
            threshold = 0.5 if rise_around_targets(quiet_loss(term.loss), outputs, 0.25, targets) else 0.0
        told = term.with_classes(independent=True, threshold=threshold)
        terms = tuple(told if other.output == term.output else other for other in self.objective.terms)
        self.objective = replace(self.objective, terms=terms)


def quiet_loss(loss: Loss) -> Loss:
    """The loss without its prints and callbacks, for trying it on some of the targets."""
    return loss if is_library_code(loss) else as_loss(without_effects(loss, loss.forward))


def require_equal_rows(batch: Batch, prefix: str) -> None:
    count_rows(**{prefix + name: part for name, part in batch._asdict().items()})


def weight_totals(
    terms: tuple[Term, ...], batch: Batch, real: RealPositions, rows: np.ndarray | slice
) -> np.ndarray:
    """Pairs of a sum of sample weights and their number: each term's at real positions, then whole rows'."""
    ones, counted = np.ones(rows_of(batch)), []
    for term, is_real in zip(terms, real, strict=True):
        weight = term.weights(batch.sample_weight)
        if weight is None:
            weight = ones if is_real is None else is_real
        weight = weight[rows]
        counted.append(weight if is_real is None else _over(weight, is_real[rows].shape)[is_real[rows]])
    by_row = row_weights(terms, batch.sample_weight, real or [batch.mask])
    counted.append((ones if by_row is None else by_row)[rows])
    return np.array([(weight.sum(dtype=float), weight.size) for weight in counted])


@remembered
def _term_shapes(objective: Objective, params: Params, state: State, batch: Batch) -> list[tuple[Tree, Any]]:
    def scored(params: Params, state: State, batch: Batch) -> list[tuple[Tree, Any]]:
        _, found = objective.evaluated(params, state, batch, None, jax.random.key(0))
        return [(s.pair.outputs, s.values["loss"]) for s in found]

    return jax.eval_shape(scored, params, state, batch) if objective.terms else []


def _real(objective: Objective, weights: StaticShapes, batch: Batch) -> list[Any]:
    params, state = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), weights.tree)
    return objective.real(params, state, batch)


def _check_targets(term: Term, y: Tree, name: str, output: Any, counted: np.ndarray | None) -> None:
    """Refuse targets that count and that the loss cannot take."""
    for label, array in labelled(y, name).items():
        lines_up = counted is not None and array.shape[: counted.ndim] == counted.shape
        check_numbers(array, label, counted if lines_up else None)
    plain = isinstance(y, np.ndarray) and hasattr(output, "shape")
    if plain and (invalid := unscaled(term.loss).invalid(y, output.shape)):
        refuse(y, name, *invalid, counted)


def _labels(term: Term, y: Tree, output: Any) -> np.ndarray | None:
    plain = isinstance(y, np.ndarray) and hasattr(output, "shape")
    return unscaled(term.loss).labels(y, output.shape) if plain else None


def _are_distributions(y: np.ndarray, counted: np.ndarray | None) -> bool:
    """Whether every target that counts gives the probabilities of classes that exclude each other."""
    for rows in blocks(y):
        passes = is_distribution(y[rows])
        if counted is not None and counted.shape == y.shape[:-1]:
            passes |= ~counted[rows]
        if not passes.all():
            return False
    return True


def _by_output(given: ClassWeight, terms: tuple[Term, ...]) -> dict[str, Any]:
    """The class weights that the user wants for each output."""
    if isinstance(given, Mapping) and all(isinstance(value, str | Mapping) for value in given.values()):
        _require_outputs("class_weight", given, terms)
        return dict(given)
    return {} if given is None else {term.output: given for term in terms}


def _class_table(wanted: Any, seen: np.ndarray, classes: Sequence[int]) -> dict[Any, float]:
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
