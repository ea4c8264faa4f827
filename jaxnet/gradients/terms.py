"""A user's `loss=` and `metrics=`, read as one term for each output that is scored."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxnet.core import padding, paths, walk
from jaxnet.core.arrays import describe, float_type, is_float, leading
from jaxnet.core.config import Config, is_library_code, is_users, takes_two
from jaxnet.core.context import LAST_STEP
from jaxnet.core.errors import ShapeError, suggest
from jaxnet.core.layer import Layer
from jaxnet.core.operations import Reach
from jaxnet.core.paths import Tree
from jaxnet.core.targets import aligned
from jaxnet.layers.activations import Sigmoid, Softmax, Tanh
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.indexing import Index, Pack
from jaxnet.layers.shaping import Flatten, Reshape
from jaxnet.losses.base import Elementwise, Loss, as_loss, unscaled
from jaxnet.losses.classification import CrossEntropy, TwoClass
from jaxnet.metrics.examples import Metric, OfClasses
from jaxnet.metrics.overall import Overall

LossLike = Callable[..., Any]
Losses = LossLike | Mapping[str, LossLike] | None
Metrics = Sequence[LossLike] | Mapping[str, Sequence[LossLike]]
Values = Float[Array, "rows ..."]


class Pair(NamedTuple):
    """A term's outputs and targets as its loss takes them, and the outputs' padding mask."""

    outputs: Tree
    targets: Tree
    mask: Tree


@dataclass(frozen=True)
class Term(Config):
    """The loss and metrics of one named output, or of the whole output if the name is empty."""

    output: str
    loss: Loss
    metrics: tuple[Metric, ...] = ()
    overall: tuple[Overall, ...] = ()

    def name(self, score: str) -> str:
        """The key in the history of one of this term's scores."""
        return paths.join(self.output, score)

    def part(self, tree: Tree, what: str = "the network's outputs") -> Tree:
        """This term's part of the outputs, the targets or their masks."""
        if not self.output or tree is None:
            return tree
        if not isinstance(tree, dict) or self.output not in tree:
            raise ShapeError(
                f"there is a loss for '{self.output}', but {what} have the shapes {describe(tree)}"
            )
        return tree[self.output]

    def targets(self, y: Tree) -> Tree:
        absent = self.output and isinstance(y, dict) and self.output not in y
        return None if absent and not self.loss.needs_targets else self.part(y, "the targets")

    def weights(self, sample_weight: Tree) -> Tree:
        """This term's sample weights: one array serves all outputs."""
        return sample_weight.get(self.output) if isinstance(sample_weight, dict) else sample_weight

    def pair(self, y: Tree, targets: Tree, mask: Tree) -> Pair:
        """This term's outputs and targets, in the shapes that its loss takes."""
        outputs, targets, mask = self.part(y), self.targets(targets), self.part(mask)
        loss = unscaled(self.loss)
        if isinstance(loss, Elementwise | CrossEntropy) or is_library_code(loss):
            for name, given in ("the network's outputs", outputs), ("y", targets):
                if not hasattr(given, "shape"):
                    raise ShapeError(
                        f"{name}: expected one array, got {describe(given)}. Give a dict of losses by output"
                    )
        if isinstance(mask, jax.Array) and mask.shape == outputs.shape:  # a single output for each position
            if isinstance(loss, Elementwise):
                return Pair(outputs[..., None], aligned(targets, outputs.shape)[..., None], mask)
            if isinstance(loss, CrossEntropy) and is_library_code(loss) and not loss.label_smoothing:
                scores = jnp.where(mask | ~mask.any(-1, keepdims=True), outputs, -jnp.inf)
                return Pair(scores, targets, mask.any(-1))  # the classes are the positions
        return Pair(outputs, targets, mask)

    def functions(self, step: Any) -> dict[str, LossLike]:
        """The loss at this step and each metric of single examples, by name."""
        return {"loss": self.loss.at(step).forward} | {
            m.name: m if is_users(m, "__call__") else m.function for m in self.metrics
        }

    def users_functions(self, step: Any) -> dict[str, LossLike]:
        """Those of `functions` that the user wrote, and that must be traced to know what they do."""
        pairs = zip(self.functions(step).items(), (self.loss, *self.metrics), strict=True)
        return {name: function for (name, function), code in pairs if not is_library_code(code)}

    def values(self, pair: Pair, step: Any) -> dict[str, Values]:
        """The loss and each metric, for every example or position."""
        values = {name: self.per_example(name, f, *pair[:2]) for name, f in self.functions(step).items()}
        for name, value in values.items():
            if value.shape != values["loss"].shape:
                raise ShapeError(
                    f"expected {self.title(name)} to give shape {values['loss'].shape} as the loss does, "
                    f"got {value.shape}"
                )
        return values

    def real(self, pair: Pair, values: Values, step: Any) -> Bool[Array, "rows ..."] | None:
        """Which values stem from real positions. A function that would let padding in is refused."""
        if not jax.tree.leaves(pair.mask):
            return None
        mask, kept = padding.common(pair.mask), True
        for name, function in self.users_functions(step).items():
            if mask is not None and mask.ndim > 1:
                reach, kept = padding.positions(
                    lambda _, x, __, name=name, f=function: self.per_example(name, f, *x),
                    None,
                    pair[:2],
                    (pair.mask, None),
                )
                mask = None if reach & ~Reach.INDEX else mask
        if mask is None or (kept and mask.shape != values.shape[: mask.ndim]):
            raise ShapeError(
                f"expected {self.title('loss')} and each metric to give a value for each position "
                f"{describe(pair.mask)}, from that position alone, got {values.shape}: padding would count. "
                "Reduce only a last axis of features, and leave the mean over positions to jaxnet"
            )
        return jnp.broadcast_to(leading(mask, values), values.shape) if kept else None

    def require_rows(self, pair: Pair) -> None:
        """Refuse a function that sample weights could not act on."""
        for name, function in self.users_functions(LAST_STEP).items():
            if not jax.eval_shape(lambda *a, f=function: f(*a), *pair[:2]).ndim:
                raise ShapeError(
                    f"{self.title(name)} gives one value for the batch, so rows cannot be weighed. "
                    "Give a value for each row, and leave the mean to jaxnet"
                )

    def title(self, name: str) -> str:
        of = f" of '{self.output}'" if self.output else ""
        return f"the loss{of}" if name == "loss" else f"the metric '{name}'{of}"

    def per_example(self, name: str, function: LossLike, outputs: Tree, targets: Tree) -> Values:
        """A loss or metric for each example. A scalar result counts as the value of every row."""
        output = jax.tree.leaves(outputs)[0]
        target = next(iter(jax.tree.leaves(targets)), output)
        # Subtracting (n,) from (n, 1) gives (n, n), and a mean over that looks just like a right answer.
        risky = output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1)
        try:
            with jax.numpy_rank_promotion("raise" if risky else jax.numpy_rank_promotion.value):
                values = jnp.asarray(function(outputs, targets))
        except ValueError as error:
            if "rank_promotion" not in str(error):
                raise
            raise ShapeError(
                f"{self.title(name)} broadcasts outputs {output.shape} against targets {target.shape}. "
                "Reshape one"
            ) from None
        values = values if values.ndim else jnp.broadcast_to(values, output.shape[:1] or (1,))
        if values.shape[:1] != (output.shape[:1] or (1,)):
            raise ShapeError(
                f"expected {self.title(name)} to give one value for each of {len(output)} rows, or one for "
                f"them all, got {values.shape}"
            )
        return values if is_float(values) else values.astype(float_type(output))

    def with_classes(self, **reading: Any) -> Term:
        """The term with options for how its metrics read classes from outputs, such as a threshold."""

        def told(metric: Any) -> Any:
            if not isinstance(metric.function, OfClasses):
                return metric
            return dataclasses.replace(metric, function=dataclasses.replace(metric.function, **reading))

        return Term(self.output, self.loss, tuple(map(told, self.metrics)), tuple(map(told, self.overall)))


def read_terms(net: Layer, loss: Losses, metrics: Metrics = ()) -> tuple[Term, ...]:
    losses = {} if loss is None else loss if isinstance(loss, Mapping) else {"": loss}
    if isinstance(loss, Mapping) and not loss:
        raise ValueError("loss is an empty dict: give a loss for at least one output")
    if isinstance(metrics, Mapping):
        by_output = metrics
    else:  # one list serves every output
        by_output = dict.fromkeys(losses or [""], metrics) if metrics else {}
    for output in by_output:
        if output not in losses:
            raise ValueError(
                f"there are metrics for '{output}', which has no loss. {suggest(output, losses)}"
            )
    return tuple(_term(net, output, losses[output], by_output.get(output, ())) for output in losses)


def last_layer(net: Layer, output: str) -> tuple[str, Layer]:
    """The last layer that computes an output, and its path. Those that only pass values on do not count."""
    shaping = Flatten | Reshape | Dropout | Index | Pack
    return next((end for end in walk.lineage(net, output) if not isinstance(end[1], shaping)), ("", net))


def _term(net: Layer, output: str, loss: Any, metrics: Any) -> Term:
    loss = as_loss(loss)
    kind = unscaled(loss)
    path, last = last_layer(net, output)
    squash = getattr(last, "function", None)
    probabilities = isinstance(last, Sigmoid | Softmax) or squash in (jax.nn.sigmoid, jax.nn.softmax)
    if probabilities and isinstance(kind, CrossEntropy | TwoClass):
        raise ValueError(
            f"{type(kind).__name__} takes logits, but node '{path}' has already made probabilities of them. "
            "Remove that node, "
            "and apply jax.nn.softmax or jax.nn.sigmoid to model(x) when you want probabilities"
        )
    metrics = [*map(_metric, [metrics] if callable(metrics) else metrics)]
    names = ["loss", *(metric.name for metric in metrics)]
    if len(set(names)) < len(names):
        raise ValueError(
            f"metrics need distinct names, got {names[1:]}. Use jn.metrics.Metric(name, function)"
        )
    each, overall = (tuple(m for m in metrics if isinstance(m, kind)) for kind in (Metric, Overall))
    independent = isinstance(kind, TwoClass)
    threshold = 0.5 if probabilities else 0.0 if independent or isinstance(last, Tanh) else None
    return Term(output, loss, each, overall).with_classes(independent=independent, threshold=threshold)  # pyright: ignore


def _metric(metric: Any) -> Metric | Overall:
    if isinstance(metric, Layer) or not callable(metric):
        raise TypeError(f"a metric must be a function such as jn.metrics.accuracy, got {metric!r}")
    if isinstance(metric, Metric | Overall):
        return metric
    function = cast(LossLike, metric) if takes_two(metric) else as_loss(metric).forward
    return Metric(getattr(metric, "__name__", type(metric).__name__), function)
