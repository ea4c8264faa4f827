"""Networks of dense layers."""

from collections.abc import Sequence

from jaxnet.core.graph import Graph
from jaxnet.core.layer import Layer
from jaxnet.core.sequential import Sequential
from jaxnet.layers.activations import ReLU
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout

_RELU = ReLU()


def mlp(sizes: Sequence[int], *, activation: Layer = _RELU, dropout: float = 0.0) -> Graph:
    """Dense layers of these sizes. Each but the last is followed by the activation and by dropout."""
    # In a sweep the rate is an array, whose value is not known here.
    between = (
        [activation] if isinstance(dropout, int | float) and not dropout else [activation, Dropout(dropout)]
    )
    return Sequential(*[layer for size in sizes for layer in (*between, Dense(size))][len(between) :])


def autoencoder(sizes: Sequence[int], *, activation: Layer = _RELU) -> Graph:
    """An `encoder` from `sizes[0]` inputs to a linear code of `sizes[-1]`, and a mirrored `decoder`."""
    if len(sizes) < 2:
        raise ValueError(
            f"autoencoder: sizes must run from the input's to the code's, as (784, 128, 16); got {sizes}"
        )
    return Sequential(
        encoder=mlp(sizes[1:], activation=activation), decoder=mlp(sizes[-2::-1], activation=activation)
    )
