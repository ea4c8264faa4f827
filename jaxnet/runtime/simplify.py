"""Rewrites that make a network faster and leave its function, gradients and parameter paths alone."""

from collections import Counter

from jaxnet.core import walk
from jaxnet.core.config import is_library_code
from jaxnet.core.graph import Graph, Node
from jaxnet.core.layer import Layer
from jaxnet.core.routing import as_tuple


def simplify(net: Layer) -> Layer:
    """The network as `fit`, `evaluate` and `model(x)` run it."""
    return walk.rewrite(net, lambda _, layer: _rearranged(layer) if type(layer) is Graph else layer)


def sole_feeders(graph: Graph) -> list[tuple[Node, Node]]:
    """Each node whose one input is a node that nothing else reads, with that node, in running order."""
    nodes = {node.name: node for node in graph.nodes}
    readers = Counter(name for node in graph.nodes for name in node.sources)
    readers.update(output.partition(".")[0] for output in as_tuple(graph.outputs))
    lone = {name: nodes[name] for name, count in readers.items() if count == 1 and name in nodes}
    return [(node, lone[node.inputs]) for node in graph.nodes if node.inputs in lone]


def _rearranged(graph: Graph) -> Layer:
    layers = {node.name: node.layer for node in graph.nodes}
    for node, feeder in reversed(sole_feeders(graph)):
        later = layers[node.name]
        if (pair := later.rearranged(layers[feeder.name])) and is_library_code(later):
            layers[feeder.name], layers[node.name] = pair
    return walk.map_nodes(graph, lambda node: layers[node.name])
