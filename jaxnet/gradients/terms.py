"""A user's `loss=` and `metrics=`, read as one term for each output that is scored."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxnet.core import walk
from jaxnet.core.arrays import describe, float_type, is_float, leading
from jaxnet.core.errors import ShapeError, suggest
from jaxnet.core.layer import Layer, is_builtin
from jaxnet.core.paths import Tree
from jaxnet.layers.activations import Sigmoid, Softmax, Tanh
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.shaping import Flatten, Reshape
from jaxnet.losses.base import Custom, Loss, unscaled
from jaxnet.losses.classification import CrossEntropy, TwoClass
from jaxnet.metrics import Hits, Metric

LossLike = Callable[[Any, Any], Any]
Losses = LossLike | Mapping[str, LossLike]
Metrics = Sequence[LossLike] | Mapping[str, Sequence[LossLike]]
Values = Float[Array, "rows ..."]


@dataclass(frozen=True)
class Term:
    """The loss and metrics of one named output, or of the whole output if the name is empty."""

    output: str
    loss: Loss
    metrics: tuple[Metric, ...] = ()

    @property
    def is_builtin(self) -> bool:
        """Whether the term holds none of the user's code."""
        loss = unscaled(self.loss)
        functions = (metric.function for metric in self.metrics)
        return not isinstance(loss, Custom) and all(map(is_builtin, (loss, *functions)))

    def part(self, tree: Tree, what: str = "the network's outputs") -> Tree:
        """This term's part of the outputs, the targets or their masks."""
        if not self.output or tree is None:
            return tree
        if not isinstance(tree, dict) or self.output not in tree:
            raise ShapeError(
                f"there is a loss for '{self.output}', but {what} have the shapes {describe(tree)}"
            )
        return tree[self.output]

    def weights(self, sample_weight: Tree) -> Tree:
        """This term's sample weights: one array serves all outputs."""
        return sample_weight.get(self.output) if isinstance(sample_weight, dict) else sample_weight

    def values(self, outputs: Tree, targets: Tree) -> list[Values]:
        """The loss and then each metric, for every example or position."""
        if is_builtin(loss := unscaled(self.loss)) and not isinstance(loss, Custom):
            for name, given in ("the network's outputs", outputs), ("y", targets):
                if not hasattr(given, "shape"):
                    raise ShapeError(
                        f"{name}: expected one array, got {describe(given)}. Give a dict of losses by output"
                    )
        functions = {"the loss": self.loss.forward} | {
            f"the metric '{m.name}'": m.function for m in self.metrics
        }
        values = [_per_example(name, function, outputs, targets) for name, function in functions.items()]
        for name, value in zip(functions, values, strict=True):
            if value.shape != values[0].shape:
                raise ShapeError(
                    f"expected {name} to give shape {values[0].shape} as the loss does, got {value.shape}"
                )
        return values

    def real(self, mask: Tree, values: Values) -> Bool[Array, "rows ..."] | None:
        """Which values stem from real positions, given the padding masks of the network's outputs."""
        mask = self.part(mask)
        if not hasattr(mask, "shape") or (
            values.ndim < mask.ndim and isinstance(unscaled(self.loss), Custom)
        ):
            return None
        if mask.shape != values.shape[: mask.ndim]:
            raise ShapeError(
                f"expected a loss for each position {mask.shape}, got {values.shape}. "
                "Keep a last axis of size 1"
            )
        return jnp.broadcast_to(leading(mask, values), values.shape)


def _per_example(name: str, function: LossLike, outputs: Tree, targets: Tree) -> Values:
    output, target = jax.tree.leaves(outputs)[0], jax.tree.leaves(targets)[0]
    # Subtracting (n,) from (n, 1) gives (n, n), and a mean over that looks just like a right answer.
    risky = output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1)
    try:
        with jax.numpy_rank_promotion("raise" if risky else jax.config.values["jax_numpy_rank_promotion"]):
            values = jnp.asarray(function(outputs, targets))
    except ValueError as error:
        if "rank_promotion" not in str(error):
            raise
        raise ShapeError(
            f"{name} broadcasts outputs {output.shape} against targets {target.shape}. Reshape one"
        ) from None
    if values.shape[:1] != output.shape[:1]:
        raise ShapeError(
            f"expected {name} to give one value for each of {len(output)} rows, got {values.shape}. "
            "Leave the mean to jaxnet"
        )
    return values if is_float(values) else values.astype(float_type(output))


def read_terms(net: Layer, loss: Losses, metrics: Metrics = ()) -> tuple[Term, ...]:
    losses = loss if isinstance(loss, Mapping) else {"": loss}
    if not losses:
        raise ValueError("loss is an empty dict: give a loss for at least one output")
    by_output = metrics if isinstance(metrics, Mapping) else dict.fromkeys(losses, metrics)
    for output in by_output.keys() - losses.keys():
        raise ValueError(f"there are metrics for '{output}', which has no loss. {suggest(output, losses)}")
    return tuple(_term(net, output, losses[output], by_output.get(output, ())) for output in losses)


def _term(net: Layer, output: str, loss: Any, metrics: Any) -> Term:
    if isinstance(loss, type) or not callable(loss):
        raise TypeError(f"loss must be a function such as jn.losses.cross_entropy, got {loss!r}")
    loss = loss if isinstance(loss, Loss) else Custom(cast(LossLike, loss))
    kind = unscaled(loss)
    path, last = next(
        (
            (p, layer)
            for p, layer in walk.lineage(net, output)
            if not isinstance(layer, Flatten | Reshape | Dropout)
        ),
        ("", net),
    )
    squash = getattr(last, "function", None)
    probabilities = isinstance(last, Sigmoid | Softmax) or squash in (jax.nn.sigmoid, jax.nn.softmax)
    if probabilities and isinstance(kind, CrossEntropy | TwoClass):
        raise ValueError(
            f"{type(kind).__name__} takes logits, but node '{path}' has already made probabilities of them. "
            "Remove that node, "
            "and apply jax.nn.softmax or jax.nn.sigmoid to model(x) when you want probabilities"
        )
    independent = isinstance(kind, TwoClass)
    threshold = 0.5 if probabilities else 0.0 if independent or isinstance(last, Tanh) else None
    metrics = tuple(_metric(m, independent, threshold) for m in ([metrics] if callable(metrics) else metrics))
    names = ["loss", *(metric.name for metric in metrics)]
    if len(set(names)) < len(names):
        raise ValueError(
            f"metrics need distinct names, got {names[1:]}. Use jn.metrics.Metric(name, function)"
        )
    return Term(output, loss, metrics)


def _metric(metric: Any, independent: bool, threshold: float | None) -> Metric:
    if not callable(metric):
        raise TypeError(f"a metric must be a function such as jn.metrics.accuracy, got {metric!r}")
    if not isinstance(metric, Metric):
        return Metric(getattr(metric, "__name__", type(metric).__name__), cast(LossLike, metric))
    if isinstance(metric.function, Hits):
        hits = dataclasses.replace(metric.function, independent=independent, threshold=threshold)
        return dataclasses.replace(metric, function=hits)
    return metric
