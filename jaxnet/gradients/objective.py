"""The loss of a whole network on a batch, and its gradient by either path."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxnet.core import paths, walk
from jaxnet.core.arrays import add_trees, as_jax, leading, masked
from jaxnet.core.errors import ShapeError
from jaxnet.core.layer import Context, Layer, Params, Pass, State, as_mask, is_builtin
from jaxnet.core.paths import Tree, join
from jaxnet.core.routing import zero_filled
from jaxnet.gradients.terms import Losses, Metrics, Term, Values, read_terms
from jaxnet.layers.cells import Cell
from jaxnet.losses.base import Loss
from jaxnet.losses.penalties import Penalty
from jaxnet.runtime.simplify import simplify

Backprop = Literal["manual", "autodiff"]
Scalar = Float[Array, ""]
Totals = Float[Array, " columns"]
"""For each term in turn: the sum of the weights, then the weighted sums of the loss and of each metric."""


class Batch(NamedTuple):
    """Examples: inputs, targets and, if there are any, sample weights and the inputs' padding mask."""

    x: Tree
    y: Tree
    sample_weight: Tree = None
    mask: Tree = None


class Scored(NamedTuple):
    """One term on one batch. `weight` is None where every value counts once."""

    outputs: Tree
    targets: Tree
    values: list[Values]
    weight: Values | None
    count: Any

    def total(self, values: Values) -> Scalar:
        # A value that does not count may be NaN, so it is selected away rather than multiplied by zero.
        return values.sum() if self.weight is None else masked(values * self.weight, self.weight != 0).sum()

    def keep(self, gradient: Array, otherwise: Any = 0) -> Array:
        if self.weight is None or gradient.shape[: self.weight.ndim] != self.weight.shape:
            return gradient
        return jnp.where(leading(self.weight != 0, gradient), gradient, otherwise)


@dataclass(frozen=True)
class Objective:
    """What training minimises: the weighted mean of each term's loss, summed, plus a penalty."""

    net: Layer
    terms: tuple[Term, ...]
    penalty: Penalty | None = None
    manual: bool = True
    bfloat16: bool = False

    @property
    def is_builtin(self) -> bool:
        """Whether the losses, metrics and penalty hold none of the user's code."""
        return all(term.is_builtin for term in self.terms) and (
            self.penalty is None or is_builtin(self.penalty)
        )

    @property
    def columns(self) -> int:
        """The length of the totals."""
        return sum(2 + len(term.metrics) for term in self.terms)

    @property
    def loss_columns(self) -> list[int]:
        """Where in the totals the losses are."""
        return [1 + sum(2 + len(term.metrics) for term in self.terms[:i]) for i in range(len(self.terms))]

    @property
    def exact(self) -> "Objective":
        """The objective at full precision, as `evaluate` would score the model."""
        return replace(self, bfloat16=False)

    def run(self, params: Params, state: State, batch: Batch, train: bool, key: Any = None) -> Pass:
        return self.net.run(self._narrowed(params), state, batch.x, Context(train, key, batch.mask))

    def score(self, params: Params, state: State, batch: Batch, rows: Bool[Array, " rows"] | None) -> Totals:
        """Totals in evaluation mode, over the rows that are marked."""
        return _totals(self.scored(self.run(params, state, batch, False), batch, rows))

    def scored(self, done: Pass, batch: Batch, rows: Bool[Array, " rows"] | None) -> list[Scored]:
        scored = []
        for term in self.terms:
            outputs, targets = term.part(done.y), term.part(batch.y, "the targets")
            values = term.values(outputs, targets)
            real = _product(values[0], term.real(done.mask, values[0]), rows)
            weight = _product(values[0], real, term.weights(batch.sample_weight))
            scored.append(
                Scored(outputs, targets, values, weight, values[0].size if real is None else real.sum())
            )
        return scored

    def value_and_grad(
        self,
        params: Params,
        state: State,
        batch: Batch,
        key: PRNGKeyArray | None,
        rows: Bool[Array, " rows"] | None = None,
        divisors: Callable[[list[Scored]], list[Any]] | None = None,
    ) -> tuple[Scalar, State, Totals, Params]:
        """The loss without the penalty, the new state, the totals and the gradient, in training mode.

        Args:
            rows: marks the rows that count; the others only fill the batch.
            divisors: gives what each term's weighted sum is divided by, if not the sum of the weights.
        """

        def forward(params: Params) -> tuple[Scalar, tuple[Pass, list[Scored], list[Any]]]:
            done = self.run(params, state, batch, True, key)
            scored = self.scored(done, batch, rows)
            if not self.manual and any(s.weight is not None for s in scored):
                scored = self.scored(done._replace(y=self._guarded(done.y, scored)), batch, rows)
            sizes = divisors(scored) if divisors else [_weight_sum(s) for s in scored]
            scales = [1 / jnp.where(size > 0, size, 1) for size in sizes]
            loss = sum(s.total(s.values[0]) * scale for s, scale in zip(scored, scales, strict=True))
            return jnp.asarray(loss), (done, scored, scales)

        if not self.manual:
            (loss, (done, scored, _)), grads = jax.value_and_grad(forward, has_aux=True)(params)
            return loss, done.state, _totals(scored), grads
        loss, (done, scored, scales) = forward(params)
        dy = jax.tree.map(lambda _: None, done.y)
        for term, s, scale in zip(self.terms, scored, scales, strict=True):
            dvalues = jnp.broadcast_to(scale if s.weight is None else s.weight * scale, s.values[0].shape)
            doutputs = jax.tree.map(
                s.keep, term.loss.backward(s.outputs, s.targets, dvalues.astype(s.values[0].dtype))
            )
            dy = dy | {term.output: doutputs} if term.output else doutputs
        grads, _ = self.net.backward(self._narrowed(params), done.cache, zero_filled(done.y, dy))
        return loss, done.state, _totals(scored), jax.tree.map(lambda g, p: g.astype(p.dtype), grads, params)

    def penalized(self, params: Params, loss: Scalar, grads: Params) -> tuple[Scalar, Params]:
        if self.penalty is None:
            return loss, grads
        slopes = self.penalty.backward(params) if self.manual else jax.grad(self.penalty)(params)
        return loss + self.penalty(params), add_trees(grads, slopes)

    def means(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """The loss and metrics by name, from totals on the last axis."""
        columns, means = iter(np.moveaxis(totals, -1, 0)), {}
        for term in self.terms:
            weight = next(columns)
            weight = np.where(weight > 0, weight, np.nan)
            means[join(term.output, "loss")] = next(columns) / weight
            for metric in term.metrics:
                mean = next(columns) / weight
                means[join(term.output, metric.name)] = metric.finish(mean) if metric.finish else mean
        return {"loss": sum(means[join(term.output, "loss")] for term in self.terms)} | means  # pyright: ignore

    def _guarded(self, y: Tree, scored: list[Scored]) -> Tree:
        """The outputs, cut off from the gradient wherever they do not count: zero times NaN would be NaN."""
        for term, s in zip(self.terms, scored, strict=True):
            part = jax.tree.map(lambda o, s=s: s.keep(o, jax.lax.stop_gradient(o)), s.outputs)
            y = y | {term.output: part} if term.output else part
        return y

    def _narrowed(self, params: Params) -> Params:
        if not self.bfloat16:
            return params
        return jax.tree.map(
            lambda p, weight: p.astype(jnp.bfloat16) if weight else p, params, paths.weights(params)
        )


def _product(values: Values, a: Array | None, b: Array | None) -> Values | None:
    """The product of two optional weights, each given over leading axes of `values`."""
    result = None
    for factor in (f for f in (a, b) if f is not None):
        if factor.shape != values.shape[: factor.ndim]:
            raise ShapeError(
                f"expected sample_weight of shape {values.shape[:1]} or {values.shape}, got {factor.shape}"
            )
        factor = jnp.broadcast_to(leading(factor, values), values.shape).astype(values.dtype)
        result = factor if result is None else result * factor
    return result


def _weight_sum(scored: Scored) -> Any:
    return scored.count if scored.weight is None else scored.weight.sum()


def _totals(scored: list[Scored]) -> Totals:
    return jnp.stack([total for s in scored for total in (_weight_sum(s), *map(s.total, s.values))])


def make_objective(
    net: Layer,
    loss: Losses,
    metrics: Metrics = (),
    penalty: Penalty | None = None,
    backprop: Backprop | None = None,
    bfloat16: bool = False,
) -> Objective:
    if not isinstance(net, Layer):
        raise TypeError(f"expected a network such as jn.Sequential(...), got {type(net).__name__}")
    if penalty is not None and not isinstance(penalty, Penalty):
        raise TypeError(f"penalty must be jn.losses.L2(strength) or jn.losses.L1(strength), got {penalty!r}")
    if backprop not in (None, "manual", "autodiff"):
        raise ValueError(f'backprop must be "manual" or "autodiff", got {backprop!r}')
    terms = read_terms(net, loss, metrics)
    if backprop is None:
        # The manual path is the faster one, but a backward that the user wrote runs only on request.
        parts = [layer for _, layer in walk.layers(net)] + [term.loss for term in terms]
        backprop = "autodiff" if any(map(_has_users_backward, parts)) else "manual"
    return Objective(simplify(net), terms, penalty, backprop == "manual", bfloat16)


def _has_users_backward(part: Any) -> bool:
    """Whether the user wrote the backward of a unit, or of one inside it, such as a recurrent cell."""
    if not isinstance(part, Layer | Loss | Cell):
        return False
    own = not type(part).backward.__module__.startswith("jaxnet.")
    return own or any(map(_has_users_backward, vars(part).values()))


def value_and_grad(
    net: Layer, loss: Losses, *, penalty: Penalty | None = None, backprop: Backprop | None = None
) -> Callable[..., tuple[tuple[Scalar, State], Params]]:
    """A pure function that gives the mean loss in training mode, the new state, and the gradient.

    Call it as `(loss, state), grads = step(params, state, x, y, key=key, mask=mask, sample_weight=weights)`.

    Args:
        loss: a loss, or a dict of them by output.
        backprop: `"manual"` for the hand-written backward passes, `"autodiff"` for `jax.grad`.
    """
    objective = make_objective(net, loss, penalty=penalty, backprop=backprop)

    def step(
        params: Params,
        state: State,
        x: Tree,
        y: Tree,
        *,
        key: PRNGKeyArray | None = None,
        mask: Tree = None,
        sample_weight: Tree = None,
    ) -> tuple[tuple[Scalar, State], Params]:
        x, y, sample_weight = as_jax(x), as_jax(y), as_jax(sample_weight)
        value, state, _, grads = objective.value_and_grad(
            params, state, Batch(x, y, sample_weight, as_mask(mask, x)), key
        )
        value, grads = objective.penalized(params, value, grads)
        return (value, state), grads

    return step
