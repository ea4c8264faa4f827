"""The one container: a directed acyclic graph of named nodes, itself a layer."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxnet.core import paths
from jaxnet.core.arrays import add_trees, describe, floats, spec
from jaxnet.core.config import NOT_COMPILED, Config, changed, is_library_code
from jaxnet.core.errors import ShapeError, suggest
from jaxnet.core.layer import (
    Context,
    Initializer,
    Layer,
    Params,
    Pass,
    State,
    fold_name,
    is_wrapper,
    pull_back,
    unwrap,
)
from jaxnet.core.padding import without_padding
from jaxnet.core.paths import Tree
from jaxnet.core.reuse import Shared, Trained, as_layer, shared_in
from jaxnet.core.routing import Names, as_tuple, pick, placed, zero_filled


@dataclass(frozen=True)
class Node(Config):
    """A layer in its place in a `Graph`: its name, and where its input comes from.

    Args:
        name: letters, digits, `_` and `-`. The node's arrays are kept under this name.
        layer: a layer, or a trained `Model`, which keeps its weights.
        inputs: the name of an earlier node or of an input of the graph. Several names reach the layer as a
            tuple. `"encoder.state"` picks one part of a node's output.
        shares: the path of an earlier node whose parameters and state this node uses as its own.

    Examples:
        >>> first = jn.Node("first", jn.Dense(4), "x")
        >>> again = jn.Node("again", jn.Dense(4), "first", shares="first")
        >>> params, _ = jn.Graph([first, again]).init(jax.random.key(0), np.ones((1, 4)))
        >>> list(params)
        ['first']
    """

    name: str
    layer: Layer
    inputs: Names
    shares: str | None = None
    origin: str = field(default="", init=False, repr=False, compare=False, metadata=NOT_COMPILED)
    """The line of a `jn.graph` function that made the node, for error messages."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "layer", as_layer(self.layer, f"node '{self.name}'"))

    @property
    def owner(self) -> str:
        """The path under which this node's arrays are kept."""
        return self.shares or self.name

    @property
    def sources(self) -> list[str]:
        """The nodes and inputs that this node reads, without the names of any parts."""
        return [reference.partition(".")[0] for reference in as_tuple(self.inputs)]


class Record(NamedTuple):
    """The cache of a graph: its input and, by name, values, masks, caches and nodes with auxiliary losses."""

    x: Tree
    values: dict[str, Tree]
    masks: dict[str, Tree]
    caches: dict[str, Tree]
    with_aux_loss: dict[str, None]  # a set, in a form that can pass through JAX's transformations


@dataclass(frozen=True, repr=False)
class Graph(Layer):
    """A network of named nodes, each of which reads the graph's inputs or the outputs of earlier nodes.

    `Sequential`, `Residual` and `jn.graph` all build a `Graph`, so you seldom need to list nodes yourself.
    A graph is a layer, and so can be a node of another. Its parameters and state are dicts with an entry for
    each node that has any, and a path such as `"encoder/dense_0/w"` names one array.

    Args:
        nodes: the nodes, in the order in which they run.
        inputs: the name of the input. With several names, `x` is a dict of them or a tuple in their order.
        outputs: the node whose value is the output, by default the last. Several names give a dict.

    Examples:
        >>> net = jn.Graph(
        ...     [jn.Node("sum", jn.Add(), ("a", "b")), jn.Node("positive", jn.ReLU(), "sum")],
        ...     inputs=("a", "b"),
        ...     outputs=("sum", "positive"),
        ... )
        >>> y, _ = net.apply({}, {}, {"a": [[1.0, 2.0]], "b": [[-4.0, 3.0]]})
        >>> print(y["sum"], y["positive"])
        [[-3.  5.]] [[0. 5.]]
    """

    nodes: tuple[Node, ...]
    inputs: Names = "x"
    outputs: Names = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.nodes or not all(isinstance(node, Node) for node in self.nodes):
            raise ValueError("a Graph needs a list of at least one jn.Node(name, layer, inputs)")
        object.__setattr__(self, "outputs", self.outputs or self.nodes[-1].name)
        object.__setattr__(self, "nodes", tuple(_tied(self.nodes)))
        known: dict[str, None] = {}

        def define(name: str) -> None:
            if not re.fullmatch(r"[\w-]+", name) or name in known:
                raise ValueError(
                    f"'{name}' cannot name a node: use letters, digits, _ and -, and each name once"
                )
            known[name] = None

        def use(name: str, user: str) -> None:
            if name not in known:
                raise ValueError(
                    f"{user} uses '{name}', which is not defined before it. {suggest(name, known)}"
                )

        for name in as_tuple(self.inputs):
            define(name)
        for node in self.nodes:
            for name in node.sources + ([node.shares.partition("/")[0]] if node.shares else []):
                use(name, f"node '{node.name}'")
            define(node.name)
        for name in as_tuple(self.outputs):
            use(name.partition(".")[0], "the output")

    def init(self, key: PRNGKeyArray, x: Tree) -> tuple[Params, State]:
        """New parameters and state for every node, for inputs with the shapes and dtypes of `x`.

        A node's random draws depend only on the key and its path, so adding a node changes no other's. A
        layer that names no initialiser gets the one that suits the activation it feeds.
        """
        params, state, values = {}, {}, self.bind(spec(x, lists_are_arrays=True))
        for node in self.nodes:
            with _blaming(node, values):
                x = pick(values, node.inputs)
                init = partial(self._suited(node).init, x=x)
                if node.shares:
                    _check_shared(node, paths.get(params, node.shares), jax.eval_shape(init, key)[0])
                else:
                    own_params, own_state = init(fold_name(key, node.name))
                    params = paths.put(params, node.name, own_params)
                    state = paths.put(state, node.name, own_state)
                arrays = paths.get(params, node.owner), paths.get(state, node.owner)
                values[node.name] = _output_shapes(node.layer, *arrays, x)
        return params, state

    def forward(self, params: Params, state: State, x: Tree, ctx: Context) -> tuple[Tree, State, Record]:
        """Runs the nodes in order. The cache holds every node's output and cache, by name."""
        return Graph.run(self, params, state, x, ctx)[:3]

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        inputs = self.bind(x)
        masks = dict.fromkeys(inputs) if ctx.mask is None else self.bind(ctx.mask)
        values, caches = {name: without_padding(inputs[name], masks[name]) for name in inputs}, {}
        with_aux_loss = {}
        for node in self.nodes:
            aux_count = len(ctx.aux_losses)
            with _blaming(node, values), jax.named_scope(node.name):
                given, inner = pick(values, node.inputs), ctx.at(node.name, pick(masks, node.inputs))
                done = node.layer.run(
                    paths.get(params, node.owner), paths.get(state, node.owner), given, inner
                )
            values[node.name], caches[node.name], masks[node.name] = done.y, done.cache, done.mask
            state = paths.put(state, node.owner, done.state)
            if len(ctx.aux_losses) > aux_count:
                with_aux_loss[node.name] = None
        record = Record(x, values, masks, caches, with_aux_loss)
        return Pass(self._output(values), state, record, self._output(masks))

    def backward(self, params: Params, cache: Record, dy: Tree) -> tuple[Params, Tree]:
        """Runs the nodes' backward passes in reverse. A value that several nodes read gets their sum."""
        dparams, dvalues = self.backward_sweep(params, cache, dy)
        dx = {
            name: without_padding(zero_filled(cache.values[name], dvalues.get(name)), cache.masks[name])
            for name in as_tuple(self.inputs)
        }
        return dparams, dx if self._takes_dict(cache.x) else pick(dx, self.inputs)

    def backward_sweep(self, params: Params, cache: Record, dy: Tree) -> tuple[Params, dict[str, Tree]]:
        """The gradients of the parameters, and of each value that the output depends on, by name."""
        dparams, dvalues = jax.tree.map(lambda _: None, params), {}

        def send(references: Names, gradients: Tree) -> None:
            if isinstance(references, str) or gradients is None:
                references, gradients = as_tuple(references), [gradients] * len(as_tuple(references))
            for reference, gradient in zip(references, gradients, strict=True):
                name, *parts = reference.split(".")
                dvalues[name] = add_trees(dvalues.get(name), placed(cache.values[name], parts, gradient))

        send(self.outputs, dy if isinstance(self.outputs, str) else [dy[name] for name in self.outputs])
        for node in reversed(self.nodes):
            # A node that gives integers, as Flatten does for uint8 pixels, has no gradient to pass on.
            reached = dvalues.get(node.name) is not None and jax.tree.leaves(floats(cache.values[node.name]))
            if reached or node.name in cache.with_aux_loss:
                dy = zero_filled(cache.values[node.name], dvalues.get(node.name))
                down, dx = pull_back(node.layer, paths.get(params, node.owner), cache.caches[node.name], dy)
                if jax.tree.leaves(down):
                    dparams = paths.put(dparams, node.owner, add_trees(paths.get(dparams, node.owner), down))
                send(node.inputs, dx)
        return zero_filled(params, dparams), dvalues

    def bind(self, x: Tree) -> dict[str, Tree]:
        """The graph's inputs by name."""
        names = as_tuple(self.inputs)
        if self._takes_dict(x):
            return dict(x)
        if isinstance(self.inputs, str):
            return {self.inputs: x}
        if isinstance(x, tuple) and len(x) == len(names):
            return dict(zip(names, x, strict=True))
        raise ShapeError(f"expected a dict with the keys {list(names)}, got {describe(x)}")

    def _takes_dict(self, x: Tree) -> bool:
        return isinstance(x, dict) and x.keys() == set(as_tuple(self.inputs))

    def _output(self, values: dict[str, Tree]) -> Tree:
        if isinstance(self.outputs, str):
            return pick(values, self.outputs)
        return {name: pick(values, name) for name in self.outputs}

    def _suited(self, node: Node) -> Layer:
        """The node's layer, with an initialiser for the activation that it feeds unless it names its own."""
        own = unwrap(node.layer)
        if not hasattr(own, "initializer") or own.initializer is not None:  # pyright: ignore
            return node.layer
        # Look past layers such as BatchNorm and Dropout, as far as the next one with weights of this kind.
        reached = node.name
        for later in self.nodes:
            if reached in later.sources:
                layer = unwrap(later.layer)
                if layer.suited_initializer:
                    return _with_initializer(node.layer, layer.suited_initializer)
                if hasattr(layer, "initializer") or isinstance(layer, Graph):
                    break
                reached = later.name
        return node.layer

    def __repr__(self) -> str:
        lines = [
            f"{node.name} = {node.layer!r} <- {', '.join(as_tuple(node.inputs))}"
            + (f" (shares {node.shares})" if node.shares else "")
            for node in self.nodes
        ]
        body = "\n".join(lines).replace("\n", "\n    ")
        inputs, outputs = ", ".join(as_tuple(self.inputs)), ", ".join(as_tuple(self.outputs))
        return f"Graph({inputs} -> {outputs}:\n    {body}\n)"


def is_graph(layer: Layer) -> TypeGuard[Graph]:
    """Whether a layer just runs its nodes. A subclass with a `forward` of its own may do anything."""
    return type(layer).forward is Graph.forward


def has_weights(layer: Layer) -> bool:
    """Whether a layer makes parameters or state."""
    layer = unwrap(layer)
    if type(layer).init is Graph.init:
        return any(has_weights(node.layer) for node in layer.nodes)  # pyright: ignore
    plain_function = hasattr(layer, "parameters") and layer.parameters is None  # pyright: ignore
    return type(layer).init is not Layer.init and not plain_function


def _tied(nodes: tuple[Node, ...]) -> Iterator[Node]:
    """The nodes, with each later use of a shared layer sharing its first."""
    first: dict[object, Node] = {}
    for node in nodes:
        if node.shares or not has_weights(node.layer):
            yield node
            continue
        earlier = first.get(node.layer.token) if isinstance(node.layer, Shared) else None
        if earlier and earlier.layer is node.layer:
            yield changed(node, shares=earlier.name)
            continue
        for token in shared_in(node.layer):
            if (earlier := first.setdefault(token, node)) is not node:
                raise ValueError(
                    f"the nodes '{earlier.name}' and '{node.name}' both hold one shared layer, but weights "
                    "are tied only between the nodes of one graph. Call it from plain helper functions, "
                    "share the whole block around it, or give each block a jn.shared layer of its own"
                )
        yield node


def _with_initializer(layer: Any, initializer: Initializer) -> Layer:
    if isinstance(layer, Trained) and layer.keeps_weights:
        return layer
    if is_wrapper(layer):
        return changed(layer, layer=_with_initializer(layer.layer, initializer))
    return changed(layer, initializer=initializer)


def _evaluated(layer: Layer, params: Params, state: State, x: Tree) -> Tree:
    return layer.apply(params, state, x, key=jax.random.key(0))[0]


_evaluated_once = jax.jit(_evaluated, static_argnums=0)  # for its cache: deep networks repeat their blocks


def _output_shapes(layer: Layer, params: Params, state: State, x: Tree) -> Tree:
    try:
        hash(layer)
    except TypeError:
        raise ShapeError(
            f"{type(layer).__name__} cannot be hashed. Declare it with @dataclass(frozen=True), "
            "with tuples for lists, and keep arrays in its parameters or state"
        ) from None
    if is_library_code(layer):
        return spec(_evaluated_once.eval_shape(layer, params, state, x))
    return spec(jax.eval_shape(partial(_evaluated, layer), params, state, x))


def _check_shared(node: Node, owned: Params, needed: Params) -> None:
    if not owned:
        raise ShapeError(f"it shares '{node.shares}', which owns no parameters. Name the node that does")
    if jax.tree.map(jnp.shape, owned) != jax.tree.map(jnp.shape, needed):
        raise ShapeError(
            f"expected to share parameters {describe(needed)}, but '{node.shares}' has {describe(owned)}"
        )


@contextmanager
def _blaming(node: Node, values: dict[str, Tree]) -> Iterator[None]:
    """Name the node, and the line that made it, in any error about shapes that arises inside it."""
    try:
        yield
    except ShapeError as error:
        raise ShapeError(error.reason + node.origin, paths.join(node.name, error.path)).with_traceback(
            error.__traceback__
        ) from None
    except jax.errors.JAXTypeError:
        raise
    except (TypeError, ValueError, IndexError, AttributeError, KeyError) as error:
        shapes = describe(pick(values, node.inputs))
        reason = f"{type(unwrap(node.layer)).__name__} failed on input of shape {shapes}: {error!r}"
        raise ShapeError(reason + node.origin, node.name) from error
