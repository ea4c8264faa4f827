"""The gated feed-forward network of Llama and of T5 1.1."""

from jaxnet.core.graph import Graph, Node
from jaxnet.core.layer import Layer
from jaxnet.layers.dense import Dense
from jaxnet.layers.merging import Multiply


def gated(hidden: int, activation: Layer, bias: bool) -> Graph:
    """activation(gate(x)) * up(x)."""
    return Graph(
        (
            Node("gate", Dense(hidden, bias), "x"),
            Node("activation", activation, "gate"),
            Node("up", Dense(hidden, bias), "x"),
            Node("product", Multiply(), ("activation", "up")),
        )
    )
