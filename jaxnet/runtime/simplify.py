"""Rewrites that make a network faster and leave its function, gradients and parameter paths alone.

A layer takes part through a method `rearranged(earlier)`. Given the layer that feeds it, it returns two
layers to run in their places, or None.
"""

import dataclasses
from collections import Counter

from jaxnet.core import walk
from jaxnet.core.graph import Graph
from jaxnet.core.layer import Layer, is_builtin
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
        rearranged = getattr(node.layer, "rearranged", None) if is_builtin(node.layer) else None
        if earlier and rearranged and readers[earlier.name] == 1 and (pair := rearranged(earlier.layer)):
            for old, layer in zip((earlier, node), pair, strict=True):
                nodes[old.name] = dataclasses.replace(old, layer=layer)
    return dataclasses.replace(graph, nodes=tuple(nodes.values()))
