"""Chains of layers."""

from collections import Counter

from jaxnet.core.graph import Graph, Node
from jaxnet.core.layer import Layer, unwrap


def Sequential(*layers: Layer, **named: Layer) -> Graph:
    """A graph in which each layer feeds the next.

    Layers are named by type and count (`dense_0`, `relu_0`, `dense_1`), or by keyword:
    `Sequential(encoder=..., head=Dense(10))`.
    """
    if not layers and not named:
        raise ValueError("Sequential needs at least one layer")
    if layers and isinstance(layers[0], list | tuple):
        raise TypeError("Sequential takes layers one by one: write Sequential(*layers)")
    counts: Counter[str] = Counter()
    steps = []
    for layer in layers:
        kind = type(unwrap(layer)).__name__.lower()
        steps.append((f"{kind}_{counts[kind]}", layer))
        counts[kind] += 1
    steps += named.items()
    sources = ["x", *(name for name, _ in steps)]
    return Graph(
        tuple(Node(name, layer, source) for (name, layer), source in zip(steps, sources, strict=False))
    )
