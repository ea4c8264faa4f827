"""Residual connections."""

from jaxnet.core.graph import Graph, Node
from jaxnet.core.layer import Layer
from jaxnet.core.sequential import Sequential
from jaxnet.layers.merging import Add


def Residual(*layers: Layer, shortcut: Layer | None = None, **named: Layer) -> Graph:
    """A graph that adds its input to the output of a chain of layers, named as in `Sequential`.

    Args:
        shortcut: applied to the input first, where the chain changes its shape.
    """
    nodes = list(Sequential(*layers, **named).nodes)
    terms = (nodes[-1].name, "x" if shortcut is None else "shortcut")
    if shortcut is not None:
        nodes.append(Node("shortcut", shortcut, "x"))
    return Graph((*nodes, Node("add", Add(), terms)))
