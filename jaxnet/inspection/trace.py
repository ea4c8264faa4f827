"""Every value of the forward sweep and every gradient of the backward sweep, by path."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
from jaxtyping import PRNGKeyArray

from jaxnet.core import paths, walk
from jaxnet.core.arrays import as_jax, floats
from jaxnet.core.context import LAST_STEP, Scoring
from jaxnet.core.errors import suggest
from jaxnet.core.graph import Graph, Record, is_graph
from jaxnet.core.layer import Context, Layer, Params, Pass, State, as_mask
from jaxnet.core.paths import Tree
from jaxnet.core.routing import as_tuple, pick, zero_filled
from jaxnet.gradients.objective import Batch, Objective, Scalar, make_objective
from jaxnet.gradients.terms import Losses
from jaxnet.inspection.inner import Recorder, inner_gradients
from jaxnet.inspection.outline import as_graph, require_model
from jaxnet.inspection.sites import Patterns, as_patterns
from jaxnet.layers.shaping import FlattenForLoss
from jaxnet.runtime.device import tracing
from jaxnet.runtime.inputs import as_arrays
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """One batch's way through a network and back, as `jn.trace` gives it. Paths are in running order.

    Args:
        activations: the network's inputs, by name, and every node's inner values and output, by path.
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
    only: Patterns | None = None,
) -> Trace:
    """Run a batch through a model and back, and keep every value and every gradient.

    The loss is the one that `fit` minimises, without a penalty: the mean of `loss`, plus whatever layers
    add with `add_loss`. If there is neither, you get the activations alone. Gradients come from each
    layer's own `backward`, including one that you wrote. This is a pure function, so `jax.jit` and
    `jax.vmap` apply.

    Below the path of an `Attention`, `LSTM` or `GRU` lie its inner values, such as `pattern` or `cell`,
    and below your own layer those that it names with `Context.expose`. Their gradients come from `jax.vjp`.

    Shared weights have one gradient, the sum over their uses, at the node that owns them. A model that is a
    lone layer is traced as `Sequential(layer)`.

    Args:
        model: a `Model`, such as `run.model`.
        x: a batch of inputs, of shape `(rows, ...)`, or a dict or tuple of them.
        y: the targets, if the loss takes any.
        loss: a loss, or a dict of them by output.
        mask: of shape `(rows, positions)`, true at real positions and false at padding.
        sample_weight: how much each row counts, of shape `(rows,)`.
        train: whether to run in training mode, with dropout and the batch's own statistics.
        key: for layers that draw random numbers.
        only: a path or several, in which `*` stands for any text. Only those values and parameters are kept.
            The pass is then compiled, and frees the others as it goes.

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
    batch = Batch(x, as_jax(y), as_jax(sample_weight), as_mask(mask, x))
    if only is None:
        return sweeps(objective, train, model, batch, key, recorder=Recorder(lambda _: True))
    code, arrays = (objective, train, model.net, as_patterns(only, "trace")), (model.params, model.state)
    return chosen(code, *arrays, batch, key) if tracing() else Program(chosen, code)(*arrays, batch, key)


def chosen(code: Any, params: Params, state: State, batch: Batch, key: Any) -> Trace:
    """The part of a trace whose paths match some patterns."""
    objective, train, net, patterns = code

    def wanted(path: str) -> bool:
        return any(fnmatchcase(path, pattern) for pattern in patterns)

    recorder = Recorder(wanted)
    whole = sweeps(objective, train, Model(net, params, state), batch, key, recorder=recorder)
    found = [*whole.activations, *whole.param_gradients]
    for pattern in patterns:
        if not any(fnmatchcase(path, pattern) for path in found):
            others = [*found, *(path for path in recorder.offered if not wanted(path))]
            raise ValueError(f"trace: the model has no value '{pattern}' to show. {suggest(pattern, others)}")
    kept = {
        name: OrderedDict((path, value) for path, value in getattr(whole, name).items() if wanted(path))
        for name in ("activations", "inputs", "masks", "gradients", "param_gradients")
    }
    return replace(whole, **kept)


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
    recorder: Recorder | None = None,
) -> Trace:
    """The forward sweep and, if there is an objective with any loss, the backward one.

    Args:
        recorder: for the inner values, which are otherwise left out.
    """
    scoring = objective.scoring(model.params, model.state, batch, step=step) if objective else Scoring(step)
    net, model = as_graph(model)
    if objective:
        net = _with_masks_for(objective, net)
    ctx = Context(train, key, batch.mask, scoring=scoring, taps=(recorder,) if recorder else ())
    done = net.run(model.params, model.state, batch.x, ctx)
    nodes = [*_nodes(net, done.cache, recorder.below if recorder else lambda _: {})]
    forward = _forward(net, done.cache, nodes)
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
    for node in nodes:
        if node.inner:
            params, state = (paths.get(t, walk.owner(net, node.path)) for t in (model.params, model.state))
            own, values = ctx.at(node.path, node.input_mask), {p: v for p, (v, _) in node.inner.items()}
            doutput = zero_filled(node.output, found.get(node.path))
            found |= inner_gradients(node.layer, params, state, node.input, own, values, doutput)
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


class _Visit(NamedTuple):
    """A node in one pass. `inner` has the value and mask at each path inside it."""

    path: str
    layer: Layer
    input: Tree
    input_mask: Tree
    output: Tree
    mask: Tree
    inner: dict[str, tuple[Tree, Tree]]


def _forward(net: Graph, cache: Record, nodes: list[_Visit]) -> Trace:
    # JAX would sort the keys of plain dicts.
    found = Trace(OrderedDict(), OrderedDict(), OrderedDict())
    for name in as_tuple(net.inputs):
        found.activations[name], found.masks[name] = cache.values[name], cache.masks[name]
    for node in nodes:
        found.inputs[node.path] = node.input
        for path, (value, mask) in (node.inner | {node.path: (node.output, node.mask)}).items():
            found.activations[path], found.masks[path] = value, mask
    return found


def _nodes(net: Layer, cache: Record, below: Callable[[str], Tree], prefix: str = "") -> Iterator[_Visit]:
    for node in net.nodes if is_graph(net) else ():
        path = paths.join(prefix, node.name)
        yield from _nodes(node.layer, cache.caches[node.name], below, path)
        given = pick(cache.values, node.inputs), pick(cache.masks, node.inputs)
        inner = {} if is_graph(node.layer) else below(path)
        yield _Visit(path, node.layer, *given, cache.values[node.name], cache.masks[node.name], inner)


def _backward(net: Graph, params: Params, cache: Record, dy: Tree) -> tuple[Params, dict[str, Tree]]:
    """`backward_sweep`, repeated inside each nested graph. Under `jit` the repeated work is merged."""
    dparams, found = net.backward_sweep(params, cache, dy)
    for node in net.nodes:
        if is_graph(node.layer) and (found.get(node.name) is not None or node.name in cache.with_aux_loss):
            dy = zero_filled(cache.values[node.name], found.get(node.name))
            _, inner = _backward(node.layer, paths.get(params, node.owner), cache.caches[node.name], dy)
            found |= {paths.join(node.name, path): gradient for path, gradient in inner.items()}
    return dparams, found
