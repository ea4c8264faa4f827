"""Faults in how a network is put together, which no training mends. `diagnose` documents each rule."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.gradients.terms import last_layer
from jaxnet.inspection.answers import Answers
from jaxnet.inspection.findings import Finding, at_first_node
from jaxnet.inspection.outline import FlatNode, upstream
from jaxnet.inspection.sample import Sample
from jaxnet.layers.activations import ReLU, Sigmoid, Softmax, Tanh
from jaxnet.layers.convolution import Conv
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.exponential_units import Softplus
from jaxnet.layers.merging import Add, Concatenate
from jaxnet.layers.normalization import BatchNorm
from jaxnet.layers.pooling import AveragePool, GlobalAveragePool
from jaxnet.layers.recurrent import GRU, LSTM, RNN
from jaxnet.layers.shaping import Flatten, Reshape
from jaxnet.layers.standardize import Standardize
from jaxnet.losses.base import unscaled
from jaxnet.losses.classification import CrossEntropy, TwoClass

_PRODUCTS = Dense, Conv
_LINEAR = {*_PRODUCTS, Add, AveragePool, BatchNorm, Concatenate, Dropout, Flatten, GlobalAveragePool, Reshape}
_LINEAR |= {Standardize}
_RANGES = {
    **dict.fromkeys((Sigmoid, Softmax, jax.nn.sigmoid, jax.nn.softmax), (0, 1)),
    **dict.fromkeys((Tanh, RNN, GRU, LSTM, jnp.tanh), (-1, 1)),
    **dict.fromkeys((ReLU, Softplus, jax.nn.relu), (0, np.inf)),
}
_MARGIN, _FEW_TARGETS = 0.05, 0.01
_HEAVY_DROPOUT, _SUSPECT_DROPOUT = 0.85, 0.6
_NARROW, _FEW_DISTINCT = 2, 1 / 3
_ROWS_A_CLASS = 10


def design_faults(seen: Sample, found: list[Answers], poor: bool) -> list[Finding]:
    """`poor` says that the model does worse than it could, which makes milder signs count."""
    faults = [*_identical_units(seen), *_no_activation(seen, poor), *_heavy_dropout(seen, poor)]
    for output in found:
        faults += [*_limited_outputs(seen, output), *_unused_outputs(seen, output)]
    return [*faults, *((*_bottlenecks(seen), *_no_hidden_layer(seen)) if poor else ())]


def _hidden(seen: Sample) -> list[FlatNode]:
    """The dense layers and convolutions that feed other weights on the way to an output."""
    used = upstream(seen.nodes, seen.outputs) | {*seen.outputs}
    feeding = upstream(
        seen.nodes, (node.path for node in seen.nodes if node.path in used and seen.params(node))
    )
    return [node for node in seen.nodes if isinstance(node.layer, _PRODUCTS) and node.path in feeding]


def _width(values: object) -> int:
    return jax.tree.leaves(values)[0].shape[-1]


def _identical_units(seen: Sample) -> list[Finding]:
    """Units with equal weights part if they get different gradients, as dropout or a random head sees to."""
    faults = {}
    for node in _hidden(seen):
        path = f"{node.owner}/w"
        w, gradient = seen.params(node)[path], seen.trace.param_gradients[path]
        parts = [a.reshape(-1, w.shape[-1]) / (abs(a).max() or 1) for a in (w, gradient)]
        units = np.vstack(parts).T
        like_first = (abs(units - units[0]).max(axis=1) < 1e-3).mean()
        if w.any() and len(units) > 1 and like_first > max(1 - _FEW_DISTINCT, 1 / len(units)):
            faults[node.path] = (
                f"{like_first:.0%} of its {len(units)} units have the same weights and gradients"
            )
    return at_first_node("identical units", faults)


def _no_activation(seen: Sample, poor: bool) -> Iterator[Finding]:
    """A narrow layer between two linear ones may be meant, as in a linear autoencoder."""
    if not (hidden := _hidden(seen)) or any(type(node.layer) not in _LINEAR for node in _before_last(seen)):
        return
    first = hidden[0]
    ends = seen.trace.inputs[first.path], seen.trace.activations[seen.outputs[0]]
    if poor or _width(seen.trace.activations[first.path]) >= min(_width(end) for end in ends):
        evidence = (
            "nothing but linear layers lies between it and the last weights, so together they act as one"
        )
        yield Finding("no activation", first.path, evidence)


def _no_hidden_layer(seen: Sample) -> Iterator[Finding]:
    weighted = [node for node in seen.nodes if seen.params(node)]
    if len(weighted) == 1 and all(type(node.layer) in _LINEAR for node in seen.nodes):
        yield Finding("no hidden layer", weighted[0].path, "the model is a linear function of its inputs")


def _before_last(seen: Sample) -> list[FlatNode]:
    """The nodes from the first weights to the last."""
    places = [index for index, node in enumerate(seen.nodes) if seen.params(node)]
    return seen.nodes[places[0] : places[-1] + 1]


def _heavy_dropout(seen: Sample, poor: bool) -> list[Finding]:
    limit = _SUSPECT_DROPOUT if poor else _HEAVY_DROPOUT
    rates = {node.path: node.layer.rate for node in seen.nodes if isinstance(node.layer, Dropout)}
    faults = {path: f"it drops {rate:.0%} of its values" for path, rate in rates.items() if rate >= limit}
    return at_first_node("too much dropout", faults)


def _bottlenecks(seen: Sample) -> list[Finding]:
    widths = {node.path: _width(seen.trace.activations[node.path]) for node in _hidden(seen)}
    faults = {path: f"it has a width of only {width}" for path, width in widths.items() if width <= _NARROW}
    return at_first_node("bottleneck", faults)


def _limited_outputs(seen: Sample, found: Answers) -> Iterator[Finding]:
    path, last = last_layer(seen.model.net, found.term.output)
    kind = getattr(last, "function", type(last))
    low, high = next((limits for known, limits in _RANGES.items() if known is kind), (-np.inf, np.inf))
    gives = f"it gives values from {low} " + ("up" if high == np.inf else f"to {high}")
    if isinstance(unscaled(found.term.loss), CrossEntropy | TwoClass) and low > -np.inf:
        yield Finding("limited outputs", path, f"{gives}, but the loss takes logits, which may be any number")
    elif found.are_quantities:
        targets = found.targets.astype(float)
        margin = _MARGIN * min(1, targets.std() or 1)
        if (outside := np.mean((targets < low - margin) | (targets > high + margin))) > _FEW_TARGETS:
            span = f"{targets.min():.3g} to {targets.max():.3g}"
            evidence = f"{gives}, but {outside:.0%} of the targets lie outside that: they run from {span}"
            yield Finding("limited outputs", path, evidence)
        elif kind is Softmax and _width(seen.trace.activations[path]) == 1:
            yield Finding("limited outputs", path, "the softmax of a single value is always 1")


def _unused_outputs(seen: Sample, found: Answers) -> Iterator[Finding]:
    """A language model rightly has outputs for ids that a text does not use."""
    if (
        found.labels is None
        or found.x is None
        or any(node.layer.id_limit == found.outputs.shape[-1] for node in seen.nodes)
    ):
        return
    outputs, classes = found.outputs.shape[-1], found.labels.max() + 1
    if outputs - classes >= max(2, outputs / 3) and len(found.labels) >= _ROWS_A_CLASS * classes:
        path, _ = last_layer(seen.model.net, found.term.output)
        yield Finding(
            "unused outputs", path, f"it has {outputs} outputs, but the labels run from 0 to {classes - 1}"
        )
