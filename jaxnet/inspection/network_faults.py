"""Faults that show in one batch's activations and gradients. `diagnose` documents each rule."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxnet.core import paths
from jaxnet.core.config import is_library_code
from jaxnet.core.layer import Layer
from jaxnet.core.padding import without_padding
from jaxnet.core.paths import Tree
from jaxnet.inspection.findings import Finding, at_first_node, listed
from jaxnet.inspection.outline import FlatNode, upstream
from jaxnet.inspection.sample import Sample
from jaxnet.layers.activations import ReLU, Sigmoid, Tanh
from jaxnet.layers.ensemble import Committee
from jaxnet.layers.exponential_units import ELU
from jaxnet.layers.gates import GLU
from jaxnet.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxnet.layers.recurrent import RNN
from jaxnet.layers.stopping import StopGradient

_MOST = 2 / 3  # healthy layers have some idle units, so a fault must affect most of a layer
_FEWEST_VALUES = 16  # with fewer, a live unit may be silent by chance
_FEW_UNITS = 4
_FLAT_SLOPE, _SMALL_ERROR = 0.01, 0.05
_VANISHING, _EXPLODING = 1e-4, 1e3
_SMALL_INPUT, _LARGE_INPUT, _UNEVEN_INPUTS, _OFF_CENTRE = 0.005, 20, 100, 10


def network_faults(seen: Sample, learned: bool) -> list[Finding]:
    """`learned` says that training went well, so that the gradients' sizes have evidently done no harm."""
    faults = [*_dead_units(seen), *_saturated_units(seen)]
    if not seen.first_gradient:  # the loss is at its very minimum, where all gradients are rightly zero
        return faults
    return [*faults, *(() if learned else _bad_flow(seen)), *_no_gradient(seen)]


def first_not_finite(seen: Sample) -> Finding | None:
    for path, what, values in _in_order_of_computation(seen):
        if count := _count_bad(values):
            return Finding("not finite", path, f"the first NaN or infinity is in {what} ({count:,} in all)")
    return None


def _in_order_of_computation(seen: Sample) -> Iterator[tuple[str, str, Tree]]:
    """Each weight, output, loss and gradient, with its node and a description."""
    trace = seen.trace
    for node in seen.nodes:
        state = paths.flatten(paths.get(seen.model.state, node.owner))
        for name, array in (seen.params(node) | state).items():
            yield node.path, f"'{name}'", array
        # While the loss is finite an infinite output may be meant, as a logit that rules a class out.
        if _count_bad(trace.loss):
            real = without_padding(trace.activations[node.path], trace.masks[node.path])
            yield node.path, "its output", real
    for name, mean in trace.raised.items():
        yield "", f"the auxiliary loss '{name}'", mean
    yield seen.outputs[-1], "the loss of its output", trace.loss
    for node in reversed(seen.nodes):
        if not _count_bad(trace.gradients[node.path]):
            passed = [trace.gradients[source] for source in node.sources if source in trace.inputs]
            own = [trace.param_gradients[path] for path in seen.params(node)]
            yield node.path, "the gradient that its backward pass gives", (passed, own)


def _count_bad(tree: Tree) -> int:
    return sum(int((~np.isfinite(leaf)).sum()) for leaf in jax.tree.leaves(tree))


def badly_scaled_inputs(seen: Sample) -> Iterator[Finding]:
    """Judge what the first weights meet, after any fixed scaling."""
    after_weights: set[str] = set()
    for node in seen.nodes:
        if after_weights.intersection(node.sources):
            after_weights.add(node.path)
        elif seen.params(node):
            after_weights.add(node.path)
            x = seen.trace.inputs[node.path]
            if _minds_scale(node.layer, x) and (evidence := _bad_scale(seen.real(node.sources[0], x))):
                yield Finding("badly scaled inputs", node.path, evidence)


def _minds_scale(layer: Layer, x: Tree) -> bool:
    """Norms do their own scaling, as an ensemble's members may, and ids have no scale."""
    may_be_ids = not is_library_code(layer) and jax.tree.leaves(x)[0].dtype.kind == "i"
    scales = isinstance(layer, BatchNorm | GroupNorm | LayerNorm | RMSNorm | Committee)
    return not (scales or layer.id_limit or may_be_ids)


def _bad_scale(x: np.ndarray) -> str | None:
    if not np.isfinite(x).all():
        return None
    size, spread = np.sqrt((x**2).mean(axis=0)), x.std(axis=0)
    if not _SMALL_INPUT < size.max() < _LARGE_INPUT:
        return (
            f"its largest feature, number {size.argmax()}, has a typical size of {size.max():.3g}, far from 1"
        )
    varying = np.ptp(x, axis=0) > 0
    if len(x) < _FEWEST_VALUES or not varying.any():
        return None
    if (ratio := spread.max() / np.median(spread[varying])) > _UNEVEN_INPUTS:
        return f"feature {spread.argmax()} varies {ratio:,.0f} times as much as the median feature"
    if (offset := np.median(abs(x.mean(axis=0))[varying] / spread[varying])) > _OFF_CENTRE:
        return f"the median feature's mean lies {offset:,.0f} standard deviations from 0"
    return None


def _activations(seen: Sample, *kinds: type) -> Iterator[tuple[FlatNode, Layer, np.ndarray]]:
    """The nodes with an activation of these kinds, a GLU's gate included: each with it and its outputs."""
    for node in seen.nodes:
        if isinstance(node.layer, kinds):
            yield node, node.layer, seen.real(node.path, seen.trace.activations[node.path])
        elif isinstance(node.layer, GLU) and isinstance(gate := node.layer.activation, kinds):
            _, gated_by = np.split(seen.trace.inputs[node.path], 2, axis=-1)
            yield node, gate, seen.real(node.path, gate.apply({}, {}, gated_by)[0])


def _dead_units(seen: Sample) -> list[Finding]:
    faults = {}
    for node, _, y in _activations(seen, ReLU):
        firings = (y > 0).sum(axis=0)
        dead = firings == 0
        # Where many units fire just once, as in a wide trained layer, more inputs would wake many others.
        sparse = (firings == 1).sum() > max(_FEW_UNITS, (~dead).sum() / 5)
        if len(y) >= _FEWEST_VALUES and dead.mean() > _MOST and not sparse:
            faults[node.path] = f"{dead.sum()} of {dead.size} units give 0 for all {len(y):,} inputs"
    return at_first_node("dead units", faults)


def _saturated_units(seen: Sample) -> list[Finding]:
    faults = {}
    for node, layer, y in _activations(seen, Sigmoid, Tanh, RNN, ELU):
        flat = _relative_slope(layer, y) < _FLAT_SLOPE
        # Outputs that are sure and right are flat too, but they have hardly any error left to lose.
        error = abs(seen.real(node.path, seen.trace.gradients[node.path]))
        harmless = node.path in seen.outputs and error[flat].sum() < max(_SMALL_ERROR, error.sum() / 2)
        if flat.mean() > _MOST and not harmless:
            where = f"where the slope is under {_FLAT_SLOPE:.0%} of its peak"
            faults[node.path] = f"{flat.mean():.0%} of its values lie {where}"
    return at_first_node("saturated units", faults)


def _relative_slope(layer: Layer, y: np.ndarray) -> np.ndarray:
    """The slope where an activation gives `y`, as a share of its peak."""
    if isinstance(layer, ELU):
        return np.where(y > 0, 1, y + layer.alpha)
    return 4 * y * (1 - y) if isinstance(layer, Sigmoid) else 1 - y**2


def _bad_flow(seen: Sample) -> Iterator[Finding]:
    ratios = {path: size / seen.first_gradient for path, size in seen.flow.items() if size}
    small = [path for path, ratio in ratios.items() if ratio < _VANISHING]
    large = [path for path, ratio in ratios.items() if ratio > _EXPLODING]
    for kind, limit, beyond, worst_of in (
        ("vanishing gradients", _VANISHING, small, min),
        ("exploding gradients", _EXPLODING, large, max),
    ):
        if beyond:
            worst = worst_of(beyond, key=ratios.__getitem__)
            onset = "" if worst == beyond[-1] else f", and passes {limit:g} times at '{beyond[-1]}'"
            yield Finding(kind, worst, f"the gradient is {ratios[worst]:.1e} times that at the output{onset}")


def _no_gradient(seen: Sample) -> Iterator[Finding]:
    gradients = seen.trace.param_gradients
    # Biases are left out, since one before a normalisation rightly gets no gradient.
    weights = [
        (node.path, path, array)
        for node in seen.nodes
        for path, array in seen.params(node).items()
        if not path.endswith(("/b", "/bias"))
    ]
    # Weights that start at zero, as an adapter's do, block the gradient only until their own first update.
    at_zero = {node for node, path, array in weights if gradients[path].any() and not array.any()}
    stops = {node.path for node in seen.nodes if isinstance(node.layer, StopGradient)}
    excused = at_zero | upstream(seen.nodes, at_zero | stops)
    idle = {path: node for node, path, _ in weights if node not in excused and not gradients[path].any()}
    if idle:
        last = [*idle.values()][-1]
        yield Finding("no gradient", last, f"the gradient is exactly 0 for {listed([*idle])}")
