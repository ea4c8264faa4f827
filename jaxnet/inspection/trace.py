"""Every value of the forward sweep and every gradient of the backward sweep, by path."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from jaxnet.core import paths, walk
from jaxnet.core.arrays import as_jax, floats
from jaxnet.core.context import Scoring
from jaxnet.core.graph import Graph, Record, is_graph
from jaxnet.core.layer import Context, Layer, Params, Pass, State, as_mask
from jaxnet.core.paths import Tree
from jaxnet.core.routing import as_tuple, pick, zero_filled
from jaxnet.gradients.objective import Batch, Objective, Scalar, make_objective
from jaxnet.gradients.terms import Losses
from jaxnet.inspection.outline import as_graph, require_model
from jaxnet.runtime.model import Model


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """One batch's way through a network and back. Each dict is by path, in running order.

    Attributes:
        activations: the network's inputs, by name, and the output of every node.
        inputs: what each node was given.
        masks: where each activation is real, or None if it has no padding.
        gradients: the gradient of the loss for each activation. Integers have None.
        param_gradients: the gradient of the loss for each parameter.
    """

    activations: dict[str, Tree]
    inputs: dict[str, Tree]
    masks: dict[str, Tree]
    loss: Scalar | None
    gradients: dict[str, Tree]
    param_gradients: dict[str, Any]

    def __repr__(self) -> str:
        return f"Trace(loss={self.loss}, of {', '.join(self.activations)})"


def trace(
    model: Model,
    x: Tree,
    y: Tree = None,
    *,
    loss: Losses | None = None,
    mask: Tree = None,
    sample_weight: Tree = None,
    train: bool = False,
    key: PRNGKeyArray | None = None,
) -> Trace:
    """Every node's activation and, given `y` and `loss`, the gradients of the mean loss.

    It is a pure function, to which `jit` and `vmap` apply. Gradients come from each layer's own `backward`.
    """
    require_model(model, "trace")
    if (y is None) != (loss is None):
        raise TypeError("give both y and loss for gradients, or neither for activations alone")
    x = as_jax(x)
    batch = Batch(x, as_jax(y), as_jax(sample_weight), as_mask(mask, x))
    return sweeps(None if loss is None else make_objective(model.net, loss), train, model, batch, key)


def sweeps(
    objective: Objective | None, train: bool, model: Model, batch: Batch, key: PRNGKeyArray | None
) -> Trace:
    net, model = as_graph(model)
    done = net.run(model.params, model.state, batch.x, Context(train, key, batch.mask))
    # JAX would sort the keys of a plain dict.
    activations = OrderedDict((name, done.cache.values[name]) for name in as_tuple(net.inputs))
    masks, inputs = OrderedDict((name, done.cache.masks[name]) for name in activations), OrderedDict()
    activations.update(walk.activations(net, done.cache))
    for path, given, mask in _surroundings(net, done.cache):
        inputs[path], masks[path] = given, mask
    if objective is None:
        return Trace(activations, inputs, masks, None, {}, {})
    loss, _, _, dy = replace(objective, net=_Outputs(), manual=True).gradient(
        floats(done.y), {}, batch._replace(x=done.y, mask=done.mask), None, Scoring()
    )
    dparams, found = _backward(net, model.params, done.cache, dy)
    gradients = OrderedDict((path, zero_filled(a, found.get(path))) for path, a in activations.items())
    by_path = (
        (paths.join(node, name), gradient)
        for node, _ in walk.layers(net)
        for name, gradient in paths.flatten(paths.get(dparams, node)).items()
    )
    return Trace(activations, inputs, masks, loss, gradients, OrderedDict(by_path))


@dataclass(frozen=True)
class _Outputs(Layer):
    """Stands in for a network that has already run, so that an objective gives its outputs' gradient."""

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        return Pass(x, state, None, ctx.mask)

    def backward(self, params: Params, cache: None, dy: Tree) -> tuple[Tree, None]:
        return dy, None


def _surroundings(net: Layer, cache: Record, prefix: str = "") -> Iterator[tuple[str, Tree, Tree]]:
    """The path of every node, with its input and its output's mask."""
    for node in net.nodes if is_graph(net) else ():
        path = paths.join(prefix, node.name)
        yield from _surroundings(node.layer, cache.caches[node.name], path)
        yield path, pick(cache.values, node.inputs), cache.masks[node.name]


def _backward(net: Graph, params: Params, cache: Record, dy: Tree) -> tuple[Params, dict[str, Tree]]:
    """`backward_sweep`, repeated inside each nested graph. Under `jit` the repeated work is merged."""
    dparams, found = net.backward_sweep(params, cache, dy)
    for node in net.nodes:
        if is_graph(node.layer) and found.get(node.name) is not None:
            dy = zero_filled(cache.values[node.name], found[node.name])
            _, inner = _backward(node.layer, paths.get(params, node.owner), cache.caches[node.name], dy)
            found |= {paths.join(node.name, path): gradient for path, gradient in inner.items()}
    return dparams, found
