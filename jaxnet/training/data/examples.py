"""Examples for training and evaluation, checked against the network and its losses."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxnet.core.arrays import spec
from jaxnet.core.errors import DataError, suggest
from jaxnet.core.layer import Layer, Params, State
from jaxnet.core.paths import Tree
from jaxnet.gradients.objective import Batch, Objective
from jaxnet.gradients.terms import Term
from jaxnet.losses.base import unscaled
from jaxnet.runtime.chunks import chunks
from jaxnet.runtime.cost import row_cost
from jaxnet.runtime.inputs import as_arrays, check_numbers, checked_inputs, count_rows, labelled, refuse
from jaxnet.runtime.model import Model
from jaxnet.training.data import class_weights
from jaxnet.training.data.class_weights import ClassWeight


@dataclass(frozen=True)
class Examples:
    """Checked data on the host, with class weights folded into its sample weights.

    Attributes:
        real: for each term, which of its values stem from real positions, or None if all do.
        labels: the class of each row, if there is one, for splitting.
        class_weight: the weights of classes by output, with "balanced" worked out.
    """

    batch: Batch
    real: list[np.ndarray | None]
    labels: np.ndarray | None
    class_weight: dict[str, dict[Any, float]]

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.batch.x)[0])

    def mean_weights(self, terms: tuple[Term, ...], rows: np.ndarray) -> np.ndarray | None:
        """Each term's mean sample weight over the real positions of these rows."""
        if self.batch.sample_weight is None:
            return None
        means = []
        for term, real in zip(terms, self.real, strict=True):
            weight = term.weights(self.batch.sample_weight)
            if weight is not None and real is not None:
                weight = _over(weight[rows], real[rows].shape)[real[rows]]
            elif weight is not None:
                weight = weight[rows]
            means.append(1 if weight is None else weight.mean(dtype=float))
        return np.array(means, jax.dtypes.canonicalize_dtype(float))


def is_stream(x: Any, y: Any) -> bool:
    """Whether `x` is a source of batches. Arrays come with `y`."""
    if y is None and (hasattr(x, "shape") or isinstance(x, Mapping) or not (callable(x) or _iterable(x))):
        raise TypeError(
            "y is missing. Pass targets (x itself, for an autoencoder), or a source of (x, y) batches"
        )
    return y is None


def _iterable(x: Any) -> bool:
    return hasattr(x, "__iter__") or hasattr(x, "__getitem__")


def read_batch(net: Layer, given: Any, prefix: str = "") -> Batch:
    """NumPy arrays of equal length, with inputs that the network can take. Targets are checked later."""
    if isinstance(given, Mapping) and {"x", "y"} <= given.keys() <= set(Batch._fields):
        given = Batch(**given)
    if not isinstance(given, tuple | list) or not 2 <= len(given) <= len(Batch._fields):
        raise DataError(f"{prefix}data must be a pair (x, y) or a jn.Batch, got {type(given).__name__}")
    given = Batch(*given)
    x, mask = checked_inputs(net, given.x, given.mask, f"{prefix}x")
    y, weights = as_arrays(given.y, f"{prefix}y"), given.sample_weight
    if weights is not None:
        weights = as_arrays(weights, f"{prefix}sample_weight")
    count_rows(**{f"{prefix}x": x, f"{prefix}y": y, f"{prefix}sample_weight": weights})
    for name, weight in labelled(weights, f"{prefix}sample_weight").items():
        check_numbers(weight, name)
        refuse(weight, name, lambda w: w < 0, "weights cannot be negative")
    return Batch(x, y, weights, mask)


def examine(
    objective: Objective, model: Model, batch: Batch, class_weight: ClassWeight = None, prefix: str = ""
) -> Examples:
    """Check every target that counts, and apply class weights."""
    terms = objective.terms
    outputs, values = _shapes.eval_shape(objective, model.params, model.state, spec(batch))
    real = _real_positions(objective, model, batch)
    if isinstance(batch.sample_weight, dict):
        _require_outputs("sample_weight", batch.sample_weight, terms)
    wanted = class_weights.by_output(class_weight, [term.output for term in terms])
    _require_outputs("class_weight", wanted, terms)
    weights, resolved, row_labels = {}, {}, None
    for term, output, value, counted in zip(terms, outputs, values, real, strict=True):
        weight, y = term.weights(batch.sample_weight), term.part(batch.y)
        if weight is not None:
            counted = weight != 0 if counted is None else _over(weight != 0, value.shape) & counted
        name = f"{prefix}y['{term.output}']" if term.output else f"{prefix}y"
        labels = _checked_labels(term, y, name, output, counted)
        if term.output in wanted:
            if labels is None:
                raise ValueError(
                    f"class_weight needs one class for each example, which {name} and its loss do not give"
                )
            seen = labels if counted is None else labels[_over(counted, labels.shape)]
            resolved[term.output] = class_weights.table(
                wanted[term.output], seen, unscaled(term.loss).classes(output.shape)
            )
            by_class = class_weights.look_up(resolved[term.output], labels)
            weight = by_class if weight is None else _over(weight, by_class.shape) * by_class
        if weight is not None:
            weights[term.output] = weight.astype(jax.dtypes.canonicalize_dtype(float), copy=False)
        if row_labels is None and labels is not None and labels.ndim == 1:
            row_labels = labels
    return Examples(batch._replace(sample_weight=weights or None), real, row_labels, resolved)


def require_weight(objective: Objective, examples: Examples, rows: np.ndarray, name: str) -> None:
    """Refuse data in which nothing counts."""
    empty = any(real is not None and not real[rows].any() for real in examples.real)
    means = None if empty else examples.mean_weights(objective.terms, rows)
    if empty or (means is not None and not means.all()):
        raise DataError(f"nothing in the {name} counts: every weight is 0 or every position is padding")


@partial(jax.jit, static_argnums=0)
def _shapes(objective: Objective, params: Params, state: State, batch: Batch) -> Tree:
    scored = objective.scored(objective.run(params, state, batch, False), batch, None)
    return [s.outputs for s in scored], [s.values[0] for s in scored]


@partial(jax.jit, static_argnums=0)
def _real(objective: Objective, params: Params, state: State, batch: Batch) -> list[Any]:
    done = objective.run(params, state, batch, False)  # only its masks are computed
    scored = objective.scored(done, batch, None)
    return [term.real(done.mask, s.values[0]) for term, s in zip(objective.terms, scored, strict=True)]


def _real_positions(objective: Objective, model: Model, batch: Batch) -> list[np.ndarray | None]:
    if batch.mask is None:
        return [None] * len(objective.terms)
    parts = [
        jax.tree.map(
            lambda real, rows=rows: np.asarray(real)[:rows], _real(objective, model.params, model.state, part)
        )
        for part, rows in chunks(batch, row_cost(model.net, model.params, model.state, batch.x))
    ]
    return jax.tree.map(lambda *real: np.concatenate(real), *parts)


def _checked_labels(
    term: Term, y: Tree, name: str, output: Any, counted: np.ndarray | None
) -> np.ndarray | None:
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
    return np.broadcast_to(array.reshape(array.shape + (1,) * (len(shape) - array.ndim)), shape)


def _require_outputs(name: str, given: Mapping[Any, Any], terms: tuple[Term, ...]) -> None:
    outputs = [term.output for term in terms]
    for output in given.keys() - outputs:
        raise ValueError(
            f"{name} has an entry for '{output}', which has no loss. {suggest(str(output), outputs)}"
        )
