"""Every value of the forward sweep and every gradient of the backward sweep, by path."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from jaxnet.core import paths, walk
from jaxnet.core.arrays import as_jax, floats
from jaxnet.core.context import LAST_STEP, Scoring
from jaxnet.core.graph import Graph, Record, is_graph
from jaxnet.core.layer import Context, Layer, Params, Pass, State, as_mask
from jaxnet.core.paths import Tree
from jaxnet.core.routing import as_tuple, pick, zero_filled
from jaxnet.gradients.objective import Batch, Objective, Scalar, make_objective
from jaxnet.gradients.terms import Losses
from jaxnet.inspection.outline import as_graph, require_model
from jaxnet.layers.shaping import FlattenForLoss
from jaxnet.runtime.inputs import as_arrays
from jaxnet.runtime.model import Model


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """One batch's way through a network and back, as `jn.trace` gives it. Paths are in running order.

    Args:
        activations: the network's inputs, by name, and the output of every node, by path.
        inputs: what each node was given.
        masks: where each activation is real, or None if it has no padding.
        loss: the mean loss, including auxiliary losses. None if there is no loss.
        gradients: the gradient of the loss for each activation. Integers have None.
        param_gradients: the gradient of the loss for each parameter.
        raised: the mean of each auxiliary loss, by name and without its weight.
    """

    activations: dict[str, Tree]
    inputs: dict[str, Tree]
    masks: dict[str, Tree]
    loss: Scalar | None = None
    gradients: dict[str, Tree] = field(default_factory=dict)
    param_gradients: dict[str, Any] = field(default_factory=dict)
    raised: dict[str, Scalar] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Trace(loss={self.loss}, of {', '.join(self.activations)})"


def trace(
    model: Model,
    x: Tree,
    y: Tree = None,
    *,
    loss: Losses = None,
    mask: Tree = None,
    sample_weight: Tree = None,
    train: bool = False,
    key: PRNGKeyArray | None = None,
) -> Trace:
    """Run a batch through a model and back, and keep every node's output and every gradient.

    The loss is the one that `fit` minimises, without a penalty: the mean of `loss`, plus whatever layers
    raise with `add_loss`. If there is neither, you get the activations alone. Gradients come from each
    layer's own `backward`, including one that you wrote. This is a pure function, so `jax.jit` and
    `jax.vmap` apply.

    A recurrent or attention layer is one node: its gates and attention weights are not listed. Shared weights
    have one gradient, the sum over their uses, at the node that owns them. A model that is a lone layer is
    traced as `Sequential(layer)`.

    Args:
        model: a `Model`, such as `run.model`.
        x: a batch of inputs, of shape `(rows, ...)`, or a dict or tuple of them.
        y: the targets, if the loss takes any.
        loss: a loss, or a dict of them by output.
        mask: of shape `(rows, positions)`, true at real positions and false at padding.
        sample_weight: how much each row counts, of shape `(rows,)`.
        train: whether to run in training mode, with dropout and the batch's own statistics.
        key: for layers that draw random numbers.

    Returns:
        A `Trace`, with the dicts `activations`, `inputs`, `masks`, `gradients` and `param_gradients` by
        path, the `loss`, and auxiliary losses by name in `raised`. A gradient has its value's shape.

    Examples:
        The ReLU turns off the second unit, so no gradient reaches that unit's weight.

        >>> net = jn.Sequential(hidden=jn.Dense(2, bias=False), relu=jn.ReLU())
        >>> model = jn.Model(net, {"hidden": {"w": jnp.array([[2.0, -1.0]])}}, {})
        >>> seen = jn.trace(model, [[3.0]], [[5.0, 5.0]], loss=jn.losses.half_squared_error)
        >>> seen.activations["hidden"].tolist(), seen.activations["relu"].tolist()
        ([[6.0, -3.0]], [[6.0, 0.0]])
        >>> seen.gradients["relu"].tolist(), seen.gradients["hidden"].tolist()
        ([[1.0, -5.0]], [[1.0, 0.0]])
        >>> seen.param_gradients["hidden/w"].tolist()
        [[3.0, 0.0]]
    """
    require_model(model, "trace")
    objective = objective_of(model, y, loss)
    if model.columns:  # frames are read by their columns' names
        x = as_arrays(x, "x", model.columns, keep_on_device=True)
        y = None if y is None else as_arrays(y, "y", model.columns, keep_on_device=True)
    x = as_jax(x)
    return sweeps(objective, train, model, Batch(x, as_jax(y), as_jax(sample_weight), as_mask(mask, x)), key)


def objective_of(model: Model, y: Any, loss: Losses) -> Objective:
    objective = make_objective(model.net, loss)
    if y is not None and loss is None:
        raise TypeError("targets need a loss: give both y and loss")
    if y is None and any(term.loss.needs_targets for term in objective.terms):
        raise TypeError("this loss needs targets: give both y and loss")
    return objective


def sweeps(
    objective: Objective | None,
    train: bool,
    model: Model,
    batch: Batch,
    key: PRNGKeyArray | None,
    step: Any = LAST_STEP,
) -> Trace:
    """The forward sweep and, if there is an objective with any loss, the backward one."""
    scoring = objective.scoring(model.params, model.state, batch, step=step) if objective else Scoring(step)
    net, model = as_graph(model)
    if objective:
        net = _with_masks_for(objective, net)
    ctx = Context(train, key, batch.mask, scoring=scoring)
    done = net.run(model.params, model.state, batch.x, ctx)
    forward = _forward(net, done.cache)
    if objective is None or not (objective.terms or ctx.aux_losses):
        return forward

    loss, dy, aux_means = 0, zero_filled(done.y, None), {}
    if objective.terms:
        outputs = batch._replace(x=done.y, mask=done.mask)
        scorer = replace(objective, net=_Outputs(), manual=True)
        loss, _, _, dy = scorer.gradient(floats(done.y), {}, outputs, None, scoring)
    for one in ctx.aux_losses:
        aux_means[str(one.name)] = aux_means.get(one.name, 0) + one.mean(scoring)
    dparams, found = _backward(net, model.params, done.cache, dy)
    return replace(
        forward,
        loss=loss + ctx.aux_total() if ctx.aux_losses else loss,
        gradients=OrderedDict((p, zero_filled(a, found.get(p))) for p, a in forward.activations.items()),
        param_gradients=OrderedDict(
            (paths.join(node, name), gradient)
            for node, _ in walk.layers(net)
            for name, gradient in paths.flatten(paths.get(dparams, node)).items()
        ),
        raised=aux_means,
    )


def _with_masks_for(objective: Objective, net: Graph) -> Any:
    """The user's network, with the objective's `Flatten`s, which tell the loss where the padding is.

    The objective's own network will not do: it is rearranged for speed, so its nodes hold other values.
    """
    both = zip(walk.layers(net), walk.layers(objective.net), strict=True)
    flattens = {path: layer for (path, _), (_, layer) in both if type(layer) is FlattenForLoss}
    return walk.rewrite(net, lambda path, layer: flattens.get(path, layer))


@dataclass(frozen=True)
class _Outputs(Layer):
    """Stands in for a network that has already run. Its parameters are that network's outputs, so that the
    objective's gradient is the one for those outputs."""

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        return Pass(x, state, None, ctx.mask)

    def backward(self, params: Params, cache: None, dy: Tree) -> tuple[Tree, None]:
        return dy, None


def _forward(net: Graph, cache: Record) -> Trace:
    # JAX would sort the keys of plain dicts.
    found = Trace(OrderedDict(), OrderedDict(), OrderedDict())
    for name in as_tuple(net.inputs):
        found.activations[name], found.masks[name] = cache.values[name], cache.masks[name]
    for path, given, output, mask in _nodes(net, cache):
        found.inputs[path], found.activations[path], found.masks[path] = given, output, mask
    return found


def _nodes(net: Layer, cache: Record, prefix: str = "") -> Iterator[tuple[str, Tree, Tree, Tree]]:
    """The path of every node, with its input, its output and its output's mask."""
    for node in net.nodes if is_graph(net) else ():
        path = paths.join(prefix, node.name)
        yield from _nodes(node.layer, cache.caches[node.name], path)
        yield path, pick(cache.values, node.inputs), cache.values[node.name], cache.masks[node.name]


def _backward(net: Graph, params: Params, cache: Record, dy: Tree) -> tuple[Params, dict[str, Tree]]:
    """`backward_sweep`, repeated inside each nested graph. Under `jit` the repeated work is merged."""
    dparams, found = net.backward_sweep(params, cache, dy)
    for node in net.nodes:
        if is_graph(node.layer) and (found.get(node.name) is not None or node.name in cache.with_aux_loss):
            dy = zero_filled(cache.values[node.name], found.get(node.name))
            _, inner = _backward(node.layer, paths.get(params, node.owner), cache.caches[node.name], dy)
            found |= {paths.join(node.name, path): gradient for path, gradient in inner.items()}
    return dparams, found
