"""A model's answers on some rows, beside the best answer that ignores the inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxnet.core.config import is_library_code
from jaxnet.core.context import LAST_STEP
from jaxnet.core.layer import Context
from jaxnet.core.paths import Tree
from jaxnet.core.targets import are_labels
from jaxnet.gradients.objective import Batch, Objective
from jaxnet.gradients.terms import Term
from jaxnet.inspection.outline import fixed_key
from jaxnet.losses.base import Elementwise, unscaled
from jaxnet.losses.classification import CrossEntropy, TwoClass
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program

_CLEAR_GAIN, _LEAST_SURE_GAIN = 0.05, 0.01  # shares of the constant answer's loss
_SEARCH_STEPS = 120
_CLEAR_LINK, _CHANCE = 0.1, 16  # a squared correlation, and the same times the number of examples


@dataclass(frozen=True, eq=False)
class Answers:
    """One scored output. An example is a row or, with an output at each position, a real position.

    Attributes:
        x: the inputs and their mask, if each row is one example.
    """

    term: Term
    outputs: Float[np.ndarray, "examples ..."]
    targets: np.ndarray
    x: Tree

    @cached_property
    def labels(self) -> Int[np.ndarray, " examples"] | None:
        """Each example's class, numbered from 0, if the loss has classes."""
        loss = unscaled(self.term.loss)
        labels = loss.labels(self.targets, self.outputs.shape)
        if labels is None:
            return None
        return np.searchsorted(loss.classes(self.outputs.shape), labels).astype(int)

    @cached_property
    def probabilities(self) -> Float[np.ndarray, "examples classes"]:
        logits = self.outputs.reshape(len(self.outputs), -1)
        logits = np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    @property
    def are_quantities(self) -> bool:
        """Whether the outputs are meant to equal the targets."""
        loss = unscaled(self.term.loss)
        return isinstance(loss, Elementwise) and not isinstance(loss, TwoClass) and is_library_code(loss)

    def losses(self, constant: np.ndarray | None = None) -> Float[np.ndarray, " examples"]:
        """The loss of each of the model's outputs, or of this one in their place."""
        outputs = self.outputs if constant is None else np.broadcast_to(constant, self.outputs.shape)
        return np.asarray(Program(_losses, self.term)(outputs, self.targets), float)

    def loss(self, constant: np.ndarray | None = None) -> float:
        return float(self.losses(constant).mean())

    @cached_property
    def best_constant(self) -> np.ndarray:
        if not isinstance(unscaled(self.term.loss), CrossEntropy):
            start = np.nan_to_num(self.outputs.mean(axis=0), posinf=0, neginf=0)
            return np.asarray(Program(_best_constant, self.term)(start, self.targets))
        # Half a count more keeps a class that is absent here from costing infinitely much elsewhere.
        classes = self.outputs.shape[-1]
        if are_labels(self.targets, self.outputs.shape):
            counts = np.bincount(self.targets.ravel().astype(int), minlength=classes)
        else:
            counts = self.targets.sum(axis=0)
        return np.log(counts + 0.5).astype(self.outputs.dtype)

    @cached_property
    def skill(self) -> float | None:
        """The share of the targets' variance that the model explains, if that can be told.

        For classes it is a squared correlation, which neither class weights nor overconfidence spoil.
        """
        if self.labels is not None:
            present, labels = np.unique(self.labels, return_inverse=True)
            return squared_correlation(self.probabilities[:, present], np.eye(len(present))[labels])
        if not self.are_quantities:
            return None
        targets = self.targets.reshape(self.outputs.shape).astype(float)
        variance = targets.var(axis=0).mean()
        return float(1 - np.mean((self.outputs - targets) ** 2) / variance) if variance else None

    def beats(self, constant: np.ndarray, standard_errors: float) -> bool:
        """Whether the model does much better than one output for all examples, or surely a little better."""
        if self.labels is not None and (self.skill or 0) > max(_CLEAR_LINK, _CHANCE / len(self.labels)):
            return True
        own, others = self.losses(), self.losses(constant)
        if not np.isfinite(own).all():
            return False
        gains = others - own
        # No ridge regression stands by to say that a sequence model could have gained far more.
        least = 0 if self.x else _LEAST_SURE_GAIN * abs(others.mean())
        sure = gains.mean() > max(least, standard_errors * gains.std() / np.sqrt(len(gains)))
        return bool(sure) or is_gain(own.mean(), others.mean())


def is_gain(loss: float, constant_loss: float) -> bool:
    return constant_loss - loss > _CLEAR_GAIN * abs(constant_loss)


def squared_correlation(predicted: np.ndarray, true: np.ndarray) -> float:
    """Over all columns together, each less its mean. A negative correlation counts as none."""
    a, b = (np.asarray(v, float) - np.mean(v, axis=0, dtype=float) for v in (predicted, true))
    sizes = np.square(a).sum() * np.square(b).sum()
    return float(max((a * b).sum(), 0) ** 2 / sizes) if sizes > 0 else 0.0


def answers(objective: Objective, model: Model, batch: Batch) -> Iterator[Answers]:
    """The model's answers in evaluation mode, for each output that is one array and is scored on another."""
    scored = jax.device_get(Program(_scored, objective)(model.params, model.state, batch, fixed_key()))
    for term, (outputs, targets, real) in zip(objective.terms, scored, strict=True):
        if not (
            term.loss.needs_targets and isinstance(outputs, np.ndarray) and isinstance(targets, np.ndarray)
        ):
            continue
        # A user's loss may rely on the axes that it was written for.
        by_row = real.ndim == 1
        if (by_row or is_library_code(term.loss)) and targets.shape[: real.ndim] == real.shape and real.any():
            whole_rows = by_row and real.all() and all(len(a) == len(real) for a in jax.tree.leaves(batch.x))
            yield Answers(term, outputs[real], targets[real], (batch.x, batch.mask) if whole_rows else None)


def _scored(objective: Objective, params: Tree, state: Tree, batch: Batch, key: Any) -> Tree:
    done = objective.net.run(params, state, batch.x, Context(False, key, batch.mask))
    return [
        (*s.pair[:2], jnp.ones(s.values["loss"].shape, bool) if s.weight is None else s.weight > 0)
        for s in objective.scored(done, batch, None, LAST_STEP)
    ]


def _losses(term: Term, outputs: Array, targets: Array) -> Float[Array, " examples"]:
    return term.per_example("loss", term.loss.forward, outputs, targets)


def _best_constant(term: Term, start: Array, targets: Array) -> Array:
    """Strides grow while the gradient keeps its sign and shrink when it turns, which suits any units."""

    def loss(constant: Array) -> Array:
        return _losses(term, jnp.broadcast_to(constant, (len(targets), *start.shape)), targets).mean()

    def step(carry: Tree, _: None) -> tuple[Tree, Tree]:
        constant, stride, before = carry
        value, gradient = jax.value_and_grad(loss)(constant)
        sign = jnp.sign(gradient)
        stride *= jnp.where(sign * before > 0, 1.5, 0.5)
        return (constant - sign * stride, stride, sign), (constant, value)

    first = start, jnp.ones_like(start), jnp.zeros_like(start)
    tried, values = jax.lax.scan(step, first, length=_SEARCH_STEPS)[1]
    return tried[jnp.where(jnp.isnan(values), jnp.inf, values).argmin()]
