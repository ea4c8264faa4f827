"""Multi-head attention."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import describe, einsum, masked
from jaxnet.core.errors import ShapeError, require_count
from jaxnet.core.layer import Context, Initializer, Layer, Params, State, fold_name
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.sequences import Mask, Sequences, require_sequences

Heads = Float[Array, "rows heads positions size"]
Weights = Float[Array, "rows heads queries keys"]


class _Cache(NamedTuple):
    query: Heads
    key: Heads
    value: Heads
    weights: Weights
    kept_weights: Weights
    parts: dict[str, Any]
    masks: tuple[Mask, ...]


@dataclass(frozen=True)
class Attention(Layer):
    """softmax(q k^T / sqrt(size)) v in each head, with dense layers `query`, `key`, `value` and `output`.

    One input attends to itself; of two, `(queries, memory)`, the first attends to the second. Padding is
    never attended to, and a query with nothing to attend to gives the output's bias.

    Attributes:
        features: the width of all heads together and of the output; by default that of the queries.
        causal: whether each position is kept from seeing later ones.
        dropout: the share of attention weights to drop in training.
    """

    heads: int
    features: int | None = None
    _: KW_ONLY
    causal: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("Attention", heads=self.heads)
        if self.features is not None:
            require_count("Attention", features=self.features)
        Dropout(self.dropout)  # which checks the rate

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        inputs, _ = self._inputs(x, None)
        queries, memory = inputs[0], inputs[-1]
        features = self.features or queries.shape[-1]
        if features % self.heads:
            raise ShapeError(f"expected features that divide into {self.heads} heads, got {features}")
        mixed = jax.ShapeDtypeStruct((1, features), queries.dtype)
        sources = {"query": queries, "key": memory, "value": memory, "output": mixed}
        return {name: Dense(features).init(fold_name(key, name), v)[0] for name, v in sources.items()}, {}

    def forward(self, params: Params, state: State, x: Any, ctx: Context) -> tuple[Sequences, State, _Cache]:
        inputs, masks = self._inputs(x, ctx.mask)
        queries, memory = masked(inputs[0], masks[0]), masked(inputs[-1], masks[-1])
        dense, parts = Dense(len(params["output"]["b"])), {}

        def project(name: str, x: Sequences) -> Sequences:
            y, _, parts[name] = dense.forward(params[name], {}, x, ctx)
            return y

        q = self._split(project("query", queries))
        k, v = self._split(project("key", memory)), self._split(project("value", memory))
        q = q * q.shape[-1] ** -0.5
        weights = _softmax(einsum("rhqd,rhkd->rhqk", q, k), self._visible(masks[-1], k.shape[2]))
        kept, _, parts["dropout"] = Dropout(self.dropout).forward({}, {}, weights, ctx)
        y = project("output", _merge(einsum("rhqk,rhkd->rhqd", kept, v)))
        return y, state, _Cache(q, k, v, weights, kept, parts, masks)

    def backward(self, params: Params, cache: _Cache, dy: Sequences) -> tuple[Params, Any]:
        q, k, v, weights, kept, parts, masks = cache
        dense, dparams = Dense(dy.shape[-1]), {}

        def back(name: str, dy: Sequences) -> Sequences:
            dparams[name], dx = dense.backward(params[name], parts[name], dy)
            return dx

        dmixed = self._split(back("output", dy))
        _, dweights = Dropout(self.dropout).backward(
            {}, parts["dropout"], einsum("rhqd,rhkd->rhqk", dmixed, v)
        )
        dscores = weights * (dweights - (dweights * weights).sum(axis=-1, keepdims=True))
        dq = einsum("rhqk,rhkd->rhqd", dscores, k) * q.shape[-1] ** -0.5
        dk, dv = einsum("rhqk,rhqd->rhkd", dscores, q), einsum("rhqk,rhqd->rhkd", kept, dmixed)
        dqueries = masked(back("query", _merge(dq)), masks[0])
        dmemory = masked(back("key", _merge(dk)) + back("value", _merge(dv)), masks[-1])
        return dparams, (dqueries, dmemory) if len(masks) == 2 else dqueries + dmemory

    def output_mask(self, mask: Any, x: Any, y: Sequences) -> Mask:
        return mask[0] if isinstance(x, tuple) else mask

    @property
    def suited_initializer(self) -> Initializer:
        return initializers.glorot

    def _inputs(self, x: Any, mask: Any) -> tuple[tuple[Sequences, ...], tuple[Mask, ...]]:
        """The one or two inputs, and their masks."""
        inputs: Any = x if isinstance(x, tuple) else (x,)
        masks = (mask or (None, None)) if isinstance(x, tuple) else (mask,)
        if len(inputs) != len(masks) or len(inputs) > 2:
            raise ShapeError(f"expected one input, or the two (queries, memory), got {describe(x)}")
        for sequences, real in zip(inputs, masks, strict=True):
            require_sequences(sequences, real)
        shared = 2 if self.causal else 1
        if inputs[0].shape[:shared] != inputs[-1].shape[:shared]:
            what = "rows and, to be causal, positions" if self.causal else "rows"
            raise ShapeError(f"expected queries and memory with equally many {what}, got {describe(x)}")
        return inputs, masks

    def _visible(self, mask: Mask, length: int) -> Bool[Array, "#rows 1 #queries keys"] | None:
        visible = None if mask is None else mask[:, None, None, :]
        if not self.causal:
            return visible
        earlier = jnp.tri(length, dtype=bool)[None, None]
        return earlier if visible is None else visible & earlier

    def _split(self, x: Sequences) -> Heads:
        return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)


def _merge(x: Heads) -> Sequences:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def _softmax(scores: Weights, visible: Bool[Array, "..."] | None) -> Weights:
    """The softmax over visible keys, and zeros where there are none."""
    if visible is None:
        return jax.nn.softmax(scores)
    return jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min)) * visible
