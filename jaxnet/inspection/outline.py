"""A network of nested graphs, read as one flat list of nodes."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
from jaxtyping import PRNGKeyArray

from jaxnet.core import paths, walk
from jaxnet.core.graph import Graph, is_graph
from jaxnet.core.layer import Layer
from jaxnet.core.routing import as_tuple
from jaxnet.core.sequential import Sequential
from jaxnet.layers.activations import Sigmoid
from jaxnet.runtime.model import Model

Sources = tuple[str, ...]


class FlatNode(NamedTuple):
    """A node, the path of its parameters, and the earlier nodes or inputs of the network that feed it."""

    path: str
    layer: Layer
    owner: str
    sources: Sources


def require_model(model: object, user: str) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"{user} needs a Model, got {type(model).__name__}. "
            "Pass run.model, or jn.Model(net, *net.init(jax.random.key(0), x))"
        )
    return model


def fixed_key() -> PRNGKeyArray:
    """For layers that draw, so that inspecting the same model twice shows the same."""
    return jax.random.key(0)


def ends_in_sigmoid(model: Model) -> bool:
    """Whether a single output is a probability already, and not a logit."""
    _, last = next(walk.lineage(model.net), ("", None))
    return isinstance(last, Sigmoid)


def as_graph(model: Model) -> tuple[Graph, Model]:
    """The model as a graph without wrappers. A lone layer becomes its only node."""
    net = walk.without_wrappers(model.net)
    if is_graph(net):
        return net, Model(net, model.params, model.state, model.columns)
    graph = Sequential(net)
    params, state = (paths.put({}, graph.nodes[0].name, arrays) for arrays in (model.params, model.state))
    return graph, Model(graph, params, state, model.columns)


def outline(net: Graph, depth: int | None = None) -> list[FlatNode]:
    """The nodes in running order. A graph that lies `depth` levels down counts as one node."""

    flat = []

    def visit(graph: Graph, prefix: str, origins: dict[str, Sources]) -> Sources:
        """Add a graph's nodes, and give those that make its output. `origins` has those behind each name."""
        for node in graph.nodes:
            path, given = paths.join(prefix, node.name), [origins[name] for name in node.sources]
            if is_graph(node.layer) and path.count("/") + 1 != depth:
                names = as_tuple(node.layer.inputs)
                if len(given) != len(names):  # one value holds several inputs, or several values make one
                    given = [_merged(given)] * len(names)
                origins[node.name] = visit(node.layer, path, dict(zip(names, given, strict=True)))
            else:
                origins[node.name] = (path,)
                flat.append(FlatNode(path, node.layer, walk.owner(net, path), _merged(given)))
        return _merged(origins[name.partition(".")[0]] for name in as_tuple(graph.outputs))

    visit(net, "", {name: (name,) for name in as_tuple(net.inputs)})
    return flat


def upstream(nodes: list[FlatNode], targets: Iterable[str]) -> set[str]:
    """Everything that feeds any of the targets, directly or not."""
    targets, found = set(targets), set()
    for node in reversed(nodes):
        if node.path in targets or node.path in found:
            found.update(node.sources)
    return found


def _merged(groups: Iterable[Sources]) -> Sources:
    return tuple(source for group in groups for source in group)
