"""Changing a value inside a model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.core import walk
from jaxnet.core.arrays import as_jax, describe
from jaxnet.core.config import changed
from jaxnet.core.errors import ShapeError, suggest
from jaxnet.core.graph import Graph, Node, is_graph
from jaxnet.core.intervention import Fill, Intervened, Intervention
from jaxnet.core.layer import Layer, unwrap
from jaxnet.core.paths import Tree, ancestors, join
from jaxnet.core.routing import Names, as_tuple
from jaxnet.core.sequential import Sequential, free_name
from jaxnet.inspection.outline import as_graph, require_model
from jaxnet.inspection.sites import as_patterns, below, exposing_layers, known_paths, outermost
from jaxnet.layers.indexing import Pack
from jaxnet.runtime.model import Model


def intervene(model: Model, changes: Mapping[str, Any]) -> Model:
    """Change values inside a model as it runs: steer it, knock a head out, or put another input's value in.

    A function is given the value as `jn.trace` shows it, with any padding where it lies, and returns one of
    the same shape. Under a mask it may not read other positions unless it has an argument `mask`. The gates
    of a recurrent layer can never be read from other positions, and attention's `pattern` stays zero at the
    keys that a query may not see.

    `generate` keeps its cache if the function treats all positions alike. Otherwise it runs the whole text
    again for each token, and compiles for each length.

    A change to an input or to a graph's output is a new node, `intervention_0`, after that input or at the
    end of that graph.

    The arrays that a function closes over are constants of the model. To try many of them with one
    compilation, call `intervene` inside `jax.jit` or `jax.vmap`, with those arrays as arguments.

    Args:
        model: it stays as it is.
        changes: for each path, a function of the value there, or an array or number to put in its place.
            In a path, `*` stands for any text. Of a graph and the nodes in it, only the graph then matches.

    Returns:
        A `Model` with the same weights, which can be called, traced, trained and generated from.

    Examples:
        >>> net = jn.Sequential(hidden=jn.Dense(2, bias=False), relu=jn.ReLU())
        >>> model = jn.Model(net, {"hidden": {"w": jnp.array([[2.0, -1.0]])}}, {})
        >>> jn.intervene(model, {"hidden": lambda h: -h})([[3.0]]).tolist()
        [[0.0, 3.0]]
        >>> def shifted(by):
        ...     return jn.intervene(model, {"hidden": lambda h: h + by})(jnp.array([[3.0]]))[0]
        >>> jax.vmap(shifted)(jnp.array([0.0, 5.0])).tolist()
        [[6.0, 0.0], [11.0, 2.0]]
    """
    require_model(model, "intervene")
    if not isinstance(changes, Mapping):
        raise TypeError(f"intervene takes a dict such as {{'block': lambda h: 2 * h}}, got {changes!r}")
    # A lone layer has the path that `trace` gives it, but its weights stay where they are.
    lone = not is_graph(unwrap(model.net))
    net: Any = Sequential(model.net) if lone else model.net
    graph, _ = as_graph(model)
    for pattern, given in changes.items():
        for path, required in _places(graph, *as_patterns(pattern, "intervene")):
            net = with_change(net, path, Intervention(_as_function(path, given)), required)
    if lone and len(net.nodes) > 1:
        raise ValueError("intervene: to change the input of a lone layer, change the array that you give it")
    return dataclasses.replace(model, net=net.nodes[0].layer if lone else net)


def _places(net: Graph, pattern: str) -> list[tuple[str, bool]]:
    """Each path to change, and whether it must exist. Inside a user's layer, the path is still a pattern."""
    matches = outermost(known_paths(net), pattern)
    others = (node for node in exposing_layers(net) if not {*matches}.intersection(ancestors(node)))
    inside = [join(node, name) for node in others if (name := below(node, pattern))]
    if not matches and not inside:
        raise ValueError(
            f"intervene: the model has no value '{pattern}'. {suggest(pattern, known_paths(net))}"
        )
    return [(path, True) for path in matches] + [(path, not matches) for path in inside]


def with_change(net: Layer, path: str, change: Intervention, required: bool = True) -> Layer:
    """The network with a change to the value at this path, after any that it has there already."""
    if path in as_tuple(unwrap(net).inputs):  # pyright: ignore[reportAttributeAccessIssue]
        return walk.rewrite(net, lambda place, old: old if place else _after_input(old, path, change))

    def at(place: str, layer: Layer) -> Layer:
        if is_graph(layer):
            return _after_output(layer, change) if place == path else layer
        return (
            Intervened(layer, path[len(place) + 1 :], change, required) if place in ancestors(path) else layer
        )

    return walk.rewrite_wrapped(net, at)


def _after_output(graph: Graph, change: Intervention) -> Graph:
    name = _free_name(graph, change)
    layer = change if isinstance(graph.outputs, str) else Intervened(Pack(graph.outputs), "", change)
    return changed(graph, nodes=(*graph.nodes, Node(name, layer, graph.outputs)), outputs=name)


def _after_input(graph: Any, source: str, change: Intervention) -> Graph:
    name = _free_name(graph, change)

    def rerouted(references: Names) -> Names:
        if not isinstance(references, str):
            return tuple(str(rerouted(reference)) for reference in references)
        node, dot, part = references.partition(".")
        return name + dot + part if node == source else references

    # Earlier changes to this input come first.
    earlier = [node for node in graph.nodes if isinstance(node.layer, Intervention) and node.inputs == source]
    if earlier:
        return _after_input(graph, earlier[0].name, change)
    place = next((index + 1 for index, node in enumerate(graph.nodes) if node.name == source), 0)
    later = (changed(node, inputs=rerouted(node.inputs)) for node in graph.nodes[place:])
    return changed(graph, nodes=(*graph.nodes[:place], Node(name, change, source), *later))


def _free_name(graph: Graph, layer: Layer) -> str:
    return free_name(layer, {*as_tuple(graph.inputs), *(node.name for node in graph.nodes)})


def _as_function(path: str, given: Any) -> Callable[..., Tree]:
    if isinstance(given, Layer | Model | str) or given is None:
        raise TypeError(
            f"intervene: expected a function or an array for '{path}', got {type(given).__name__}. "
            "To put a layer there, use jn.replace"
        )
    if type(given) in (bool, int, float):
        return Fill(given)
    return given if callable(given) else _Replacement(path, jax.tree.map(jnp.array, as_jax(given)))


class _Replacement:
    """The function that gives these arrays, whatever it is given."""

    def __init__(self, path: str, arrays: Tree) -> None:
        self.path, self.arrays = path, arrays

    def __call__(self, value: Tree) -> Tree:
        def filling(array: Any, part: Tree) -> Tree:
            return jax.tree.map(lambda old: jnp.broadcast_to(array, old.shape), part)

        try:
            return jax.tree.map(filling, self.arrays, value)
        except ValueError:
            raise ShapeError(
                f"expected an array for '{self.path}' that broadcasts to {describe(value)}, "
                f"got {describe(self.arrays)}"
            ) from None

    def __repr__(self) -> str:
        return f"an array of shape {describe(self.arrays)}"
