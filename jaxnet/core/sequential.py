"""Chains of layers."""

import itertools
from collections.abc import Container
from typing import Any

from jaxnet.core.graph import Graph, Node
from jaxnet.core.layer import Layer, unwrap
from jaxnet.core.reuse import as_layer


def Sequential(*layers: Any, **named: Any) -> Graph:
    """A graph in which each layer feeds the next.

    Layers are named by type and count (`dense_0`, `relu_0`, `dense_1`), or by keyword:
    `Sequential(encoder=..., head=Dense(10))`. A trained `Model` among them keeps its weights.
    """
    if not layers and not named:
        raise ValueError("Sequential needs at least one layer")
    if layers and isinstance(layers[0], list | tuple):
        raise TypeError("Sequential takes layers one by one: write Sequential(*layers)")
    unnamed: dict[str, Layer] = {}
    for index, given in enumerate(layers):
        layer = as_layer(given, f"Sequential, at place {index}")
        unnamed[free_name(layer, unnamed)] = layer
    steps = [*unnamed.items(), *named.items()]
    sources = ["x", *(name for name, _ in steps)]
    return Graph(
        tuple(Node(name, layer, source) for (name, layer), source in zip(steps, sources, strict=False))
    )


def free_name(layer: Layer, taken: Container[str]) -> str:
    """The layer's type and the first count that is not taken."""
    kind = type(unwrap(layer)).__name__.lower()
    return next(name for count in itertools.count() if (name := f"{kind}_{count}") not in taken)
