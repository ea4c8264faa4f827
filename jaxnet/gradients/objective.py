"""The loss of a whole network on a batch, and its gradient by either path."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxnet.core import walk
from jaxnet.core.arrays import add_trees, as_jax, is_float, leading, masked, spec
from jaxnet.core.config import Config, is_library_code
from jaxnet.core.context import LAST_STEP, Scoring, fold_name
from jaxnet.core.errors import ShapeError
from jaxnet.core.layer import Context, Layer, Params, Pass, State, as_mask, pull_back
from jaxnet.core.paths import Tree
from jaxnet.core.routing import zero_filled
from jaxnet.gradients.precision import mixed
from jaxnet.gradients.terms import Losses, Metrics, Pair, Term, Values, read_terms
from jaxnet.gradients.weighting import in_range, row_weights
from jaxnet.layers.shaping import Flatten, FlattenForLoss
from jaxnet.losses.penalties import Penalty, as_penalty
from jaxnet.runtime.folding import folded
from jaxnet.runtime.simplify import simplify
from jaxnet.runtime.user_code import (
    Results,
    UserFunction,
    any_key,
    has_own_backward,
    user_units,
    without_effects,
)

Backprop = Literal["manual", "autodiff"]
Scalar = Float[Array, ""]
RowMask = Bool[Array, " rows"] | None
"""True at a batch's real rows and false at its padding rows. None if it has none."""

Totals = dict[str, Any]
"""Sums over batches, by name. `means` turns them into scores; a name in brackets is no score itself."""

WEIGHT, ROWS, AUXILIARY, PENALTY = "(weight)", "(rows)", "(auxiliary)", "(penalty)"


class Batch(NamedTuple):
    """Some rows of data. It is a named tuple, so `batch._replace(x=...)` gives a changed copy.

    `augment` and a `Step` are given one. Pass one as `validation`, or yield them from a source of batches,
    when the data has weights or a mask.

    Args:
        x: inputs with a first axis of rows, or a dict or tuple of them.
        y: targets with the same rows, or a dict of them by output.
        sample_weight: `(rows,)` or `(rows, positions)`, or a dict of those by output.
        mask: `(rows, positions)`, true at real positions of `x` and false at padding.

    Examples:
        >>> batch = jn.Batch(np.array([[1, 2], [3, 4]]), y=np.array([0, 1]))
        >>> mirrored = batch._replace(x=batch.x[:, ::-1])
        >>> mirrored.x.tolist(), mirrored.y.tolist(), mirrored.mask
        ([[2, 1], [4, 3]], [0, 1], None)
    """

    x: Tree
    y: Tree = None
    sample_weight: Tree = None
    mask: Tree = None


def rows_of(batch: Batch) -> int:
    """Of a graph, those of its first array that has any: it may have no edges."""
    return next((leaf.shape[0] for leaf in jax.tree.leaves(batch) if leaf.shape[0]), 0)


def is_ragged(batch: Batch) -> bool:
    """Whether the arrays differ in their rows, as a graph's nodes and edges do."""
    return len({leaf.shape[0] for leaf in jax.tree.leaves(batch)}) > 1


class Scored(NamedTuple):
    """One term on one batch.

    Attributes:
        values: the loss and each metric, for every example or position.
        weight: that of each value, or None where all count once.
        count: how many values are real, whatever they weigh.
    """

    pair: Pair
    values: dict[str, Values]
    weight: Values | None
    count: Any

    @property
    def weight_sum(self) -> Any:
        return self.count if self.weight is None else self.weight.sum()

    def total(self, name: str) -> Scalar:
        # A value that does not count may be NaN, so it is selected away rather than multiplied by zero.
        values = self.values[name]
        return values.sum() if self.weight is None else masked(values * self.weight, self.weight != 0).sum()


Divisors = Callable[[list[Scored]], list[Any]]


def weight_sums(scored: list[Scored]) -> list[Any]:
    """The divisors that make each term a weighted mean over the batch."""
    return [s.weight_sum for s in scored]


def _cleaned(gradient: Array, weight: Values | None) -> Array:
    """The gradient without the NaN that a target of weight 0 can cause.

    A finite value there stays, since it may come from other rows.
    """
    if weight is None or gradient.shape[: weight.ndim] != weight.shape:
        return gradient
    return jnp.where(leading(weight != 0, gradient) | jnp.isfinite(gradient), gradient, 0)


@jax.custom_vjp
def _guarded(outputs: Array, weight: Values | None) -> Array:
    """The outputs, whose gradient is `_cleaned`."""
    return outputs


_guarded.defvjp(lambda outputs, weight: (outputs, weight), lambda weight, d: (_cleaned(d, weight), None))


class Gradient(NamedTuple):
    """What a training pass gives."""

    loss: Scalar
    state: State
    totals: Totals
    grads: Params


@dataclass(frozen=True)
class Objective(Config):
    """What training minimises: each term's weighted mean loss, the layers' auxiliary losses, and a penalty.

    Attributes:
        exact: the paths of weights that stay in float32 under `bfloat16`.
    """

    net: Layer
    terms: tuple[Term, ...]
    penalty: Penalty | None = None
    manual: bool = True
    bfloat16: bool = False
    exact: frozenset[str] = frozenset()

    def evaluated(
        self, params: Params, state: State, batch: Batch, row_mask: RowMask, key: PRNGKeyArray | None
    ) -> tuple[Totals, list[Scored]]:
        """A batch in evaluation mode and at full precision."""
        ctx = Context(False, key, batch.mask, scoring=self.scoring(params, state, batch, row_mask))
        done = folded(self.net, params, state).run(params, state, batch.x, ctx)
        scored = self.scored(done, batch, row_mask, LAST_STEP)
        return self._totals(scored, ctx, batch), scored

    def scoring(
        self,
        params: Params,
        state: State,
        batch: Batch,
        row_mask: RowMask = None,
        step: Any = LAST_STEP,
        mean_weight: Any = None,
    ) -> Scoring:
        """How the rows of a batch count in auxiliary losses.

        Args:
            mean_weight: that of a row in all the data. By default the batch's own is taken.
        """
        weights = None
        if batch.sample_weight is not None and not is_library_code(self.net):  # built-in layers add no losses
            by_position = any(w.ndim > 1 for w in jax.tree.leaves(batch.sample_weight))
            real = self.real(params, state, batch) if by_position else [None] * len(self.terms)
            weights = row_weights(self.terms, batch.sample_weight, real or [batch.mask])
        if weights is None and row_mask is None:
            return Scoring(step)
        counted = jnp.ones(len(weights)) if row_mask is None else row_mask * 1.0  # pyright: ignore[reportArgumentType]
        if weights is None:
            return Scoring(step, counted, jnp.maximum(counted.sum(), 1))
        weights = weights * counted
        divisor = weights.sum() if mean_weight is None else counted.sum() * mean_weight
        return Scoring(step, weights, jnp.where(divisor > 0, divisor, 1))

    def real(self, params: Params, state: State, batch: Batch) -> list[Any]:
        """For each term, which of its values stem from real positions, or None if all do."""
        if batch.mask is None or not self.terms:
            return [None] * len(self.terms)

        def masks(scored: list[Scored]) -> list[Any]:
            pairs = zip(self.terms, scored, strict=True)
            return [term.real(s.pair, s.values["loss"], LAST_STEP) for term, s in pairs]

        return self.dry_run(params, state, batch, None, masks)

    def dry_run(
        self,
        params: Params,
        state: State,
        batch: Batch,
        row_mask: RowMask,
        read: Callable[[list[Scored]], Tree],
    ) -> Tree:
        """What `read` takes from a pass: masks, weights or counts. The compiler drops the rest of it."""

        def run(params: Params, state: State, batch: Batch, row_mask: RowMask) -> Tree:
            ctx = Context(False, jax.random.key(0), batch.mask, scoring=Scoring())
            return read(self.scored(self.net.run(params, state, batch.x, ctx), batch, row_mask, LAST_STEP))

        return without_effects(self, run)(params, state, batch, row_mask)

    def scored(self, done: Pass, batch: Batch, row_mask: RowMask, step: Any) -> list[Scored]:
        """Each term's values for a forward pass, with their weights."""
        scored = []
        for term in self.terms:
            pair = term.pair(done.y, batch.y, done.mask)
            values = term.values(pair, step)
            losses = values["loss"]
            if term.weights(batch.sample_weight) is not None:
                term.require_rows(pair)
            real = _product(losses, term.real(pair, losses, LAST_STEP), row_mask)
            weight = _product(losses, real, term.weights(batch.sample_weight))
            scored.append(Scored(pair, values, weight, losses.size if real is None else real.sum()))
        return scored

    def gradient(
        self,
        params: Params,
        state: State,
        batch: Batch,
        key: PRNGKeyArray | None,
        scoring: Scoring,
        row_mask: RowMask = None,
        divisors: Divisors = weight_sums,
    ) -> Gradient:
        """A batch in training mode, without the penalty.

        Args:
            divisors: gives what each term's weighted sum is divided by.
        """
        net = mixed(self.net, self.exact, self.manual) if self.bfloat16 else self.net

        def forward(params: Params) -> tuple[Scalar, tuple[State, Totals, Any]]:
            ctx = Context(True, key, batch.mask, scoring=scoring)
            done = net.run(params, state, batch.x, ctx)
            if not self.manual and jax.tree.leaves((row_mask, batch.sample_weight, done.mask)):
                done = done._replace(y=self._guarded(done, batch, row_mask))
            scored = self.scored(done, batch, row_mask, scoring.step)
            scales = [1 / jnp.where(size > 0, size, 1) for size in divisors(scored)]
            losses = [s.total("loss") * scale for s, scale in zip(scored, scales, strict=True)]
            losses += [ctx.aux_total()] if ctx.aux_losses else []
            if not losses:
                raise ValueError("there is no loss: pass loss=, or let a layer add one with ctx.add_loss")
            totals = self._totals(scored, ctx, batch)
            loss = sum(losses[1:], losses[0])
            return loss, (done.state, totals, (done, scored, scales) if self.manual else None)

        if not self.manual:
            (loss, (new_state, totals, _)), grads = jax.value_and_grad(forward, has_aux=True)(params)
            return Gradient(loss, new_state, totals, grads)
        loss, (new_state, totals, (done, scored, scales)) = forward(params)
        grads, _ = pull_back(net, params, done.cache, self._backward(done.y, scored, scales, scoring.step))
        return Gradient(
            loss, new_state, totals, jax.tree.map(lambda g, p: g.astype(jnp.result_type(p)), grads, params)
        )

    def _backward(self, y: Tree, scored: list[Scored], scales: list[Any], step: Any) -> Tree:
        """The gradient at the network's outputs, from each loss's own backward pass."""
        dy = jax.tree.map(lambda _: None, y)
        for term, s, scale in zip(self.terms, scored, scales, strict=True):
            losses = s.values["loss"]
            dvalues = jnp.broadcast_to(scale if s.weight is None else s.weight * scale, losses.shape)
            doutputs = term.loss.at(step).backward(
                s.pair.outputs, s.pair.targets, dvalues.astype(losses.dtype)
            )
            doutputs = jax.tree.map(
                lambda y, d, s=s: d if d is None else _cleaned(d, s.weight).reshape(y.shape),
                term.part(y),
                doutputs,
            )
            dy = dy | {term.output: doutputs} if term.output else doutputs
        return zero_filled(y, dy)

    def penalized(self, params: Params, found: Gradient) -> Gradient:
        """The result with the penalty added to its loss and its gradient."""
        if self.penalty is None:
            return found
        if self.manual:
            value, slopes = self.penalty(params), self.penalty.backward(params)
        else:
            value, slopes = jax.value_and_grad(self.penalty)(params)
        totals = found.totals | {PENALTY: value}
        return Gradient(found.loss + value, found.state, totals, add_trees(found.grads, slopes))

    def means(self, totals: Totals) -> dict[str, Any]:
        """The loss and then the other scores, by name."""
        means = {}
        for term in self.terms:
            weight = _or_nan(totals[term.name(WEIGHT)])
            means[term.name("loss")] = totals[term.name("loss")] / weight
            for metric in term.metrics:
                mean = totals[term.name(metric.name)] / weight
                means[term.name(metric.name)] = metric.finish(mean) if metric.finish else mean
        # AUXILIARY names the weighted sum of the auxiliary losses, and is the prefix of each one's name.
        auxiliary = {
            name.removeprefix(AUXILIARY): total / _or_nan(totals[ROWS])
            for name, total in totals.items()
            if name.startswith(AUXILIARY)
        }
        loss = sum((means[term.name("loss")] for term in self.terms), auxiliary.pop("", 0))
        if taken := auxiliary.keys() & {"loss", "penalty", *means}:
            raise ValueError(
                f"a layer adds a loss named '{min(taken)}', which the history uses already. Rename it"
            )
        return {"loss": loss} | {name: mean for name, mean in means.items() if name != "loss"} | auxiliary

    def user_functions(self, params: Params, state: State, batch: Batch, train: bool) -> list[UserFunction]:
        """The user's own units, losses, metrics and penalty."""
        if is_library_code(self) and not walk.mixes_rows(self.net):
            return []
        ctx = Context(train, any_key(), batch.mask, scoring=Scoring())
        functions, done = user_units(self.net, params, state, batch.x, ctx, self.manual if train else None)
        for term in self.terms:
            pair = jax.eval_shape(term.pair, done.y, batch.y, done.mask)
            functions += [
                self._as_user_function(term, name, pair, train) for name in term.users_functions(LAST_STEP)
            ]
        if train and (penalty := self.penalty) is not None and not is_library_code(penalty):
            function = UserFunction(
                "the penalty",
                lambda params, _: Results(None, (penalty(params), penalty.backward(params))),
                spec(params),
                differentiated=True,
                own_backward=self.manual and has_own_backward(penalty),
            )
            functions.append(function)
        return functions

    def _as_user_function(self, term: Term, name: str, pair: Pair, train: bool) -> UserFunction:
        """A user's loss or metric."""
        differentiated = train and name == "loss"

        def function(step: Any, given: Tree) -> Results:
            outputs, targets = given
            values = term.per_example(name, term.functions(step)[name], outputs, targets)
            slopes = term.loss.at(step).backward(outputs, targets, values) if differentiated else None
            return Results((values, slopes))

        return UserFunction(
            term.title(name),
            function,
            spec(0),
            pair[:2],
            differentiated=differentiated,
            own_backward=differentiated and self.manual and has_own_backward(term.loss),
        )

    def stays_manual(self, functions: Sequence[UserFunction]) -> bool:
        """Whether to use the hand-written backward passes, given the user's functions in training.

        That path runs a function without a backward a second time, for `jax.vjp`, which would repeat effects.
        """
        repeated = [f.name for f in functions if f.differentiated and not f.own_backward and f.has_effects]
        if self.manual and repeated and has_own_backward(self):
            raise ValueError(
                f'{repeated[0]} has effects, such as a print or a callback, and backprop="manual" would run '
                'it twice to find its gradient. Write a backward for it too, or pass backprop="autodiff"'
            )
        return self.manual and not repeated

    def _totals(self, scored: list[Scored], ctx: Context, batch: Batch) -> Totals:
        totals = {}
        for term, s in zip(self.terms, scored, strict=True):
            totals |= {term.name(WEIGHT): s.weight_sum} | {
                term.name(name): s.total(name) for name in s.values
            }
        if ctx.aux_losses and (scoring := ctx.scoring):
            rows = divisor = rows_of(batch)
            if scoring.weights is not None:
                rows, divisor = scoring.weights.sum(), scoring.divisor
            totals |= {ROWS: rows, AUXILIARY: ctx.aux_total() * divisor}
            for loss in ctx.aux_losses:
                name = AUXILIARY + loss.name
                totals[name] = totals.get(name, 0) + loss.mean(scoring) * divisor
        return totals

    def _guarded(self, done: Pass, batch: Batch, row_mask: RowMask) -> Tree:
        """The outputs, through which no NaN comes back from a target that does not count."""

        def weights(done: Pass, batch: Batch, row_mask: RowMask) -> list[Values | None]:
            return [s.weight for s in self.scored(done, batch, row_mask, LAST_STEP)]

        y, outputs = done.y, done._replace(state={}, cache=None)
        for term, weight in zip(
            self.terms, without_effects(self.terms, weights)(outputs, batch, row_mask), strict=True
        ):
            part = jax.tree.map(lambda o, w=weight: _guarded(o, w) if is_float(o) else o, term.part(y))
            y = y | {term.output: part} if term.output else part
        return y


def validation_key() -> PRNGKeyArray:
    """The fixed key for layers that draw in evaluation, so that scores from different epochs compare."""
    return fold_name(jax.random.key(0), "(validation)")


def _or_nan(weight: Any) -> np.ndarray:
    """A divisor for a mean, which has no value where nothing counts."""
    return np.where(weight > 0, weight, np.nan)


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


def make_objective(
    net: Layer,
    loss: Losses,
    metrics: Metrics = (),
    penalty: Any = None,
    backprop: Backprop | None = None,
    bfloat16: bool = False,
) -> Objective:
    if not isinstance(net, Layer):
        raise TypeError(f"expected a network such as jn.Sequential(...), got {type(net).__name__}")
    if backprop not in (None, "manual", "autodiff"):
        raise ValueError(f'backprop must be "manual" or "autodiff", got {backprop!r}')
    terms, penalty = read_terms(net, loss, metrics), as_penalty(penalty)
    if backprop is None:
        # The manual path is the faster one, but a backward that the user wrote runs only on request.
        backprop = "autodiff" if has_own_backward((net, terms, penalty)) else "manual"
    return Objective(_keeping_masks(simplify(net), terms), terms, penalty, backprop == "manual", bfloat16)


def _keeping_masks(net: Layer, terms: tuple[Term, ...]) -> Layer:
    """The network, with any `Flatten` that no weights follow telling the loss where the padding is."""
    last = set()
    for term in terms:
        for path, layer in walk.lineage(net, term.output):
            if type(layer).init is not Layer.init and getattr(layer, "parameters", ...) is not None:
                break
            last |= {path} if type(layer) is Flatten else set()
    return walk.rewrite(net, lambda path, layer: FlattenForLoss() if path in last else layer) if last else net


def value_and_grad(
    net: Layer, loss: Losses, *, penalty: Any = None, backprop: Backprop | None = None
) -> Callable[..., tuple[tuple[Scalar, State], Params]]:
    r"""Make a pure function that gives a network's loss and its gradient, for a training loop of your own.

    It runs the network in training mode, and takes the weighted mean of the loss $l_i$ of each example:

    $$L = \frac{\sum_i w_i l_i}{\sum_i w_i} + \text{penalty}$$

    Auxiliary losses, from `add_loss`, are added too. The function is not compiled, so wrap it in `jax.jit`.

    Args:
        net: the network.
        loss: a loss, or a dict of them by output.
        penalty: `losses.L2`, `losses.L1` or a function of the parameters.
        backprop: `"manual"` for the hand-written backward passes, `"autodiff"` for `jax.grad`. The default
            is manual, unless you wrote a backward yourself.

    Returns:
        A function `(params, state, x, y, *, key, mask, sample_weight, step)` that gives
        `(loss, new_state), grads`, where `grads` is shaped like `params`. Layers such as dropout need `key`,
        and `step` is for loss weights that follow a schedule.

    Examples:
        With $w = 2$, $x = 3$ and $y = 5$, the loss $(wx - y)^2$ is 1 and its slope $2x(wx - y)$ is 6.

        >>> step = jn.value_and_grad(jn.Dense(1, bias=False), jn.losses.mean_squared_error)
        >>> params, x, y = {"w": jnp.array([[2.0]])}, jnp.array([[3.0]]), jnp.array([5.0])
        >>> (loss, state), grads = jax.jit(step)(params, {}, x, y)
        >>> loss.item(), grads["w"].tolist()
        (1.0, [[6.0]])
    """
    objective = make_objective(net, loss, penalty=penalty, backprop=backprop)

    def step(
        params: Params,
        state: State,
        x: Tree,
        y: Tree = None,
        *,
        key: PRNGKeyArray | None = None,
        mask: Tree = None,
        sample_weight: Tree = None,
        step: Any = LAST_STEP,
    ) -> tuple[tuple[Scalar, State], Params]:
        x, y = as_jax(x), as_jax(y)
        weights = jax.tree.map(in_range, sample_weight, is_leaf=lambda part: isinstance(part, list))
        batch = Batch(x, y, as_jax(weights), as_mask(mask, x))
        chosen = objective
        # Outside `jit` a function may branch on values. It then has no trace to read.
        with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            functions = objective.user_functions(params, state, batch, train=True) if objective.manual else []
            chosen = replace(objective, manual=objective.stays_manual(functions))
        scoring = chosen.scoring(params, state, batch, step=step)
        found = chosen.penalized(params, chosen.gradient(params, state, batch, key, scoring))
        return (found.loss, found.state), found.grads

    return step
