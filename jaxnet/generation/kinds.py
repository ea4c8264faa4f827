"""What is known about a layer, for generation. Types count exactly, since a subclass may compute anything."""

from collections.abc import Iterator
from typing import Any

from jaxnet.core.graph import Graph
from jaxnet.core.layer import Layer, Params, State, unwrap
from jaxnet.core.paths import Tree
from jaxnet.core.routing import as_tuple
from jaxnet.layers import activations as a
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.embedding import Embedding, Unembedding
from jaxnet.layers.language_model import LanguageModel
from jaxnet.layers.low_rank import LowRank
from jaxnet.layers.merging import Add, Concatenate, InnerProduct, Multiply
from jaxnet.layers.normalization import BatchNorm, LayerNorm, RMSNorm
from jaxnet.layers.remat import Remat
from jaxnet.layers.standardize import Standardize
from jaxnet.layers.tokens import Bias

_EACH_POSITION = {Dense, LowRank, Bias, Embedding, Unembedding, Dropout, Add, Multiply, InnerProduct}
_EACH_POSITION |= {BatchNorm, LayerNorm, RMSNorm, Standardize}
_EACH_POSITION |= {a.GELU, a.LeakyReLU, a.PReLU, a.ReLU, a.Sigmoid, a.SiLU, a.Softmax, a.Tanh}


def unwrapped(layer: Any) -> Layer:
    return unwrapped(layer.layer) if type(layer) is Remat else layer


def is_graph(layer: Layer) -> bool:
    return type(layer) in (Graph, LanguageModel)


def is_pointwise(layer: Layer) -> bool:
    """Whether it is a built-in layer that treats every position alike and alone, in evaluation."""
    return type(layer) in _EACH_POSITION or layer == Concatenate()


def acts_on_each_position(layer: Layer, params: Params, state: State, x: Tree, moving: Tree) -> bool:
    return is_pointwise(layer)


def downstream(net: Layer, inputs: set[str] | None) -> Iterator[Layer]:
    """The layers that depend on these inputs of a graph, or on any if None."""
    graph = unwrap(net)
    if not isinstance(graph, Graph):
        yield graph
        return
    reached = {*as_tuple(graph.inputs)} if inputs is None else {*inputs}
    for node in graph.nodes:
        if any(hits := [source in reached for source in node.sources]):
            reached.add(node.name)
            names = (
                as_tuple(getattr(unwrap(node.layer), "inputs", ()))
                if isinstance(unwrap(node.layer), Graph)
                else ()
            )
            own = (
                {name for name, hit in zip(names, hits, strict=True) if hit}
                if len(names) == len(hits)
                else None
            )
            yield from downstream(node.layer, own)
