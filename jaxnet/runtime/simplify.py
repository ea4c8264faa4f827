"""Rewrites that make a network faster and leave its function, gradients and parameter paths alone."""

import dataclasses
from collections import Counter

from jaxnet.core import walk
from jaxnet.core.config import changed, is_sealed
from jaxnet.core.graph import Graph
from jaxnet.core.layer import Layer
from jaxnet.core.routing import as_tuple


def simplify(net: Layer) -> Layer:
    """The network as `fit`, `evaluate` and `model(x)` run it."""
    return walk.rewrite(net, lambda _, layer: _rearranged(layer) if type(layer) is Graph else layer)


def _rearranged(graph: Graph) -> Graph:
    nodes = {node.name: node for node in graph.nodes}
    readers = Counter(name for node in graph.nodes for name in node.sources)
    readers.update(output.partition(".")[0] for output in as_tuple(graph.outputs))
    for name in reversed(nodes):
        node = nodes[name]
        earlier = nodes.get(node.inputs) if isinstance(node.inputs, str) else None
        pair = earlier and readers[earlier.name] == 1 and node.layer.rearranged(earlier.layer)
        if earlier and pair and is_sealed(node.layer):
            for old, layer in zip((earlier, node), pair, strict=True):
                nodes[old.name] = dataclasses.replace(old, layer=layer)
    return changed(graph, nodes=tuple(nodes.values()))
