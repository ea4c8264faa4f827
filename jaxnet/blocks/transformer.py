"""Transformers with the norm before each sublayer. Their input is already embedded and given positions."""

from jaxnet.blocks.residual import Residual
from jaxnet.blocks.symbols import Symbol
from jaxnet.blocks.tracing import graph
from jaxnet.core.errors import require_count
from jaxnet.core.graph import Graph
from jaxnet.core.sequential import Sequential
from jaxnet.layers.activations import GELU
from jaxnet.layers.attention import Attention
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.merging import Add
from jaxnet.layers.normalization import LayerNorm


def transformer_encoder(
    width: int = 128,
    depth: int = 2,
    heads: int = 4,
    hidden: int = 512,
    dropout: float = 0.0,
    causal: bool = False,
) -> Graph:
    """`depth` blocks of self attention and a feed-forward network of `hidden` units, then a layer norm.

    Args:
        width: the number of features of the input and the output.
        dropout: applied to attention weights, hidden units and the output of each sublayer.
        causal: whether each position is kept from seeing later ones, as in a language model.
    """
    _check("transformer_encoder", width, depth, heads, hidden)
    block = Sequential(
        self_attention=_self_attention(width, heads, dropout, causal),
        feed_forward=_feed_forward(width, hidden, dropout),
    )
    return Sequential(**{f"block_{i}": block for i in range(depth)}, norm=LayerNorm())


def transformer_decoder(
    width: int = 128, depth: int = 2, heads: int = 4, hidden: int = 512, dropout: float = 0.0
) -> Graph:
    """A causal `transformer_encoder` of the input `x`, whose blocks also attend to the input `memory`."""
    _check("transformer_decoder", width, depth, heads, hidden)

    def cross_attention(x: Symbol, memory: Symbol) -> Symbol:
        h = Attention(heads, width, dropout=dropout)(LayerNorm()(x, name="norm"), memory, name="attention")
        return Add()(Dropout(dropout)(h, name="dropout"), x, name="add")

    def block(x: Symbol, memory: Symbol) -> Symbol:
        x = _self_attention(width, heads, dropout, causal=True)(x, name="self_attention")
        x = graph(cross_attention)(x, memory, name="cross_attention")
        return _feed_forward(width, hidden, dropout)(x, name="feed_forward")

    def decoder(x: Symbol, memory: Symbol) -> Symbol:
        for i in range(depth):
            x = graph(block)(x, memory, name=f"block_{i}")
        return LayerNorm()(x, name="norm")

    return graph(decoder)


def _self_attention(width: int, heads: int, dropout: float, causal: bool) -> Graph:
    attention = Attention(heads, width, causal=causal, dropout=dropout)
    return Residual(norm=LayerNorm(), attention=attention, dropout=Dropout(dropout))


def _feed_forward(width: int, hidden: int, dropout: float) -> Graph:
    return Residual(
        norm=LayerNorm(),
        hidden=Dense(hidden),
        gelu=GELU(),
        hidden_dropout=Dropout(dropout),
        output=Dense(width),
        dropout=Dropout(dropout),
    )


def _check(name: str, width: int, depth: int, heads: int, hidden: int) -> None:
    require_count(name, width=width, depth=depth, heads=heads, hidden=hidden)
    if width % heads:
        raise ValueError(f"{name}: width must be a multiple of heads, got {width} and {heads}")
