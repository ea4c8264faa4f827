"""Multi-head attention."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import describe, is_float, masked, operand
from jaxnet.core.errors import ShapeError, require_count
from jaxnet.core.layer import Context, Initializer, Layer, Params, State, fold_name
from jaxnet.core.paths import join
from jaxnet.core.taps import Site, tapped
from jaxnet.layers.attending import Heads, Memory, Queries, Weights, attend, attend_backward, sum_to
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.low_rank import LowRank
from jaxnet.layers.rotary import Rotary, check_rotary, rotated
from jaxnet.layers.sequences import Mask, Places, Sequences, places_of, require_sequences

PROJECTIONS = "query", "key", "value", "output"


class Inputs(NamedTuple):
    """What attention is given. Without a memory, the queries serve as one."""

    queries: Sequences
    memory: Sequences
    pairs: tuple[Array, ...]
    query_mask: Mask
    memory_mask: Mask

    @property
    def query_places(self) -> Places:
        return places_of(self.queries, self.query_mask)

    @property
    def memory_places(self) -> Places:
        return places_of(self.memory, self.memory_mask)


@dataclass(frozen=True)
class Attention(Layer):
    r"""Multi-head attention: each position collects values from the positions that match its query.

    $$y = \mathrm{softmax}(Q K^T / \sqrt{d}) \, V$$

    The dense layers `query`, `key` and `value` make $Q$, $K$ and $V$, with $d$ channels for each head. The
    heads' results are laid side by side and go through the dense layer `output`.

    The input takes one of three forms:

    - `x` attends to itself.
    - `(x, memory)` takes its queries from `x`, and its keys and values from `memory`.
    - `(x, memory, pairs, ...)` has further inputs with a value for each query and key. Booleans are true
      where the query may see the key, and floats are added to the scores.

    Padding is never attended to, and a query with nothing to attend to gives the bias of `output`.

    `jn.trace` and `jn.intervene` reach five values below the node. `query`, `key` and `value` are $Q$, $K$
    and $V$ after any rotation, and `heads` has the heads' results; these are `(rows, positions, heads, d)`.
    `pattern` is the softmax before any dropout, as `(rows, heads, queries, keys)`.

    Args:
        heads: the number of heads, each of which attends in its own way.
        features: the width of the output. By default that of `x`.
        causal: whether each position is kept from seeing later ones, as in a language model.
        dropout: the share of attention weights to drop in training.
        kv_heads: fewer heads for the keys and values, each of which serves a group of the queries' heads.
        head_size: the width $d$ of one head. By default `features / heads`.
        bias: whether the four dense layers have biases, or the names of those that do.
        rotary: rotary positions. Channels `i` and `i + d / 2` of each query and key are rotated together, by
            the position times a frequency. Give the base of the frequencies, `True` for a base of 10,000,
            or the frequencies themselves.
        scale: the factor of the scores, in place of $1 / \sqrt{d}$.
        adapters: the name, rank and scale of each low-rank adapter, as `jn.lora` sets them.

    Shapes:
        - `x`: `(rows, queries, inputs)`
        - `memory`: `(rows, keys, any width)`
        - `pairs`: `(rows, queries, keys)` or `(rows, heads, queries, keys)`
        - output: `(rows, queries, features)`

    Examples:
        >>> x, memory = np.ones((2, 5, 8)), np.ones((2, 7, 3))
        >>> layer = jn.Attention(heads=2)
        >>> params, state = layer.init(jax.random.key(0), (x, memory))
        >>> params["query"]["w"].shape, params["key"]["w"].shape
        ((8, 8), (3, 8))

        Where all scores are equal, causal attention gives the mean of the values so far.

        >>> zero, one = {"w": jnp.zeros((1, 1))}, {"w": jnp.ones((1, 1))}
        >>> params = {"query": zero, "key": zero, "value": one, "output": one}
        >>> y, _ = jn.Attention(1, causal=True, bias=False).apply(params, {}, [[[2.0], [4.0], [9.0]]])
        >>> print(np.array(y).round(2).ravel())
        [2. 3. 5.]
    """

    heads: int
    features: int | None = None
    _: KW_ONLY
    causal: bool = False
    dropout: float = 0.0
    kv_heads: int | None = None
    head_size: int | None = None
    bias: bool | tuple[str, ...] = True
    rotary: Rotary = False
    scale: float | None = None
    adapters: tuple[tuple[str, int, float], ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        optional = {"features": self.features, "kv_heads": self.kv_heads, "head_size": self.head_size}
        require_count("Attention", heads=self.heads, **{k: v for k, v in optional.items() if v is not None})
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"Attention: kv_heads must divide heads, got {self.kv_heads} and {self.heads}")
        if not isinstance(self.bias, bool) and not {*self.bias} <= {*PROJECTIONS}:
            raise ValueError(f"Attention: bias must be a Boolean or some of {PROJECTIONS}, got {self.bias!r}")
        check_rotary(self.rotary)
        Dropout(self.dropout)  # which checks the rate

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        queries, memory, *_ = self.inputs(x, None)
        features = self.features or queries.shape[-1]
        if features % self.heads and not self.head_size:
            raise ShapeError(f"expected features that divide into {self.heads} heads, got {features}")
        size = self.head_size or features // self.heads
        inner, shared = self.heads * size, (self.kv_heads or self.heads) * size
        mixed = jax.ShapeDtypeStruct((1, inner), queries.dtype)
        layout = zip(
            PROJECTIONS, (queries, memory, memory, mixed), (inner, shared, shared, features), strict=True
        )
        return {name: self.projection(name, n).init(fold_name(key, name), v)[0] for name, v, n in layout}, {}

    def forward(self, params: Params, state: State, x: Any, ctx: Context) -> tuple[Sequences, State, Any]:
        given, cache = self.inputs(x, ctx.mask), {}
        memory = self.remember(params, given, given.memory_places, ctx, cache)
        y = self.recall(params, given, given.query_places, memory, ctx, cache)
        # A cache may pass through `jit`, which would turn a Boolean into an array but keeps a tuple's length.
        several = (0,) if isinstance(x, tuple) and len(x) > 1 else ()
        return y, state, (cache, given, several)

    def backward(self, params: Params, cache: Any, dy: Sequences) -> tuple[Params, Any]:
        caches, given, several = cache
        dparams = {}

        def back(name: str, dy: Sequences) -> Sequences:
            layer = self.projection(name, dy.shape[-1])
            dparams[name], dx = layer.backward(params[name], caches[name], dy)
            return dx

        dmixed = _split(back("output", dy), self.heads)
        dq, dk, dv, dbias = attend_backward(caches["attend"], self.causal, Dropout(self.dropout), dmixed)
        dq = rotated(dq * self._scale(dq), -given.query_places, self.rotary)
        dk = rotated(dk, -given.memory_places, self.rotary)
        dqueries = masked(back("query", _merge(dq)), given.query_mask)
        dmemory = masked(back("key", _merge(dk)) + back("value", _merge(dv)), given.memory_mask)
        dpairs = (
            sum_to(_at_real_queries(dbias, given), _by_heads(p)).reshape(p.shape) if is_float(p) else None
            for p in given.pairs
        )
        return dparams, (dqueries, dmemory, *dpairs) if several else dqueries + dmemory

    def remember(self, params: Params, given: Inputs, places: Places, ctx: Context, cache: dict) -> Memory:
        """The first half of `forward`: the keys and values, which generation keeps from token to token."""
        x, heads = masked(given.memory, given.memory_mask), self.kv_heads or self.heads
        k, v = (_split(self._project(name, params, x, ctx, cache), heads) for name in ("key", "value"))
        k = _exposed("key", rotated(k, places, self.rotary), given.memory_mask, ctx)
        v, w = _exposed("value", v, given.memory_mask, ctx), params["key"]["w"]
        return Memory(operand(k, w), operand(v, w), given.memory_mask)

    def recall(
        self,
        params: Params,
        given: Inputs,
        places: Places,
        memory: Memory,
        ctx: Context,
        cache: dict,
        kept: bool = False,
    ) -> Sequences:
        """The second half of `forward`: each query's mixture of the values.

        With `kept`, the memory is generation's: it holds place 0, 1, 2 and so on, perhaps beyond the queries.
        """
        q = self._project("query", params, masked(given.queries, given.query_mask), ctx, cache)
        q = _exposed("query", rotated(_split(q, self.heads), places, self.rotary), given.query_mask, ctx)
        masks = [_by_heads(p) for p in given.pairs if not is_float(p)]
        biases = [_by_heads(p) for p in given.pairs if is_float(p)]
        queries = Queries(
            operand(q * self._scale(q), memory.k),
            places[:, None, :, None] if kept else None,
            functools.reduce(jnp.logical_and, masks) if masks else None,
            _at_real_queries(functools.reduce(jnp.add, biases), given) if biases else None,
        )
        causal, dropout = self.causal and not kept, Dropout(self.dropout)
        expose = functools.partial(_exposed_pattern, given, ctx) if ctx.is_tapped("pattern") else None
        mixed, cache["attend"] = attend(queries, memory, causal, dropout, ctx, expose)
        mixed = _exposed("heads", mixed, given.query_mask, ctx)
        return self._project("output", params, _merge(mixed), ctx, cache)

    def output_mask(self, mask: Any, x: Any, y: Sequences) -> Mask:
        return mask[0] if isinstance(x, tuple) else mask

    @property
    def suited_initializer(self) -> Initializer:
        return initializers.glorot

    @property
    def inner_values(self) -> tuple[str, ...]:
        return "key", "value", "query", "pattern", "heads"

    def projection(self, name: str, features: int) -> Layer:
        """The layer `query`, `key`, `value` or `output`."""
        dense = Dense(features, self.bias if isinstance(self.bias, bool) else name in self.bias)
        return next((LowRank(dense, rank, scale) for own, rank, scale in self.adapters if own == name), dense)

    def inputs(self, x: Any, mask: Any) -> Inputs:
        """The parts of `x` and of its mask, once they are known to fit."""
        parts: Any = x if isinstance(x, tuple) else (x,)
        masks = (mask or (None,) * len(x)) if isinstance(x, tuple) else (mask,)
        memory = 1 if len(parts) > 1 else 0
        given = Inputs(parts[0], parts[memory], parts[2:], masks[0], masks[memory])
        require_sequences(given.queries, given.query_mask)
        require_sequences(given.memory, given.memory_mask)
        shared = 2 if self.causal else 1
        if given.queries.shape[:shared] != given.memory.shape[:shared]:
            what = "rows and, to be causal, positions" if self.causal else "rows"
            raise ShapeError(f"expected queries and memory with equally many {what}, got {describe(x)}")
        (rows, queries, _), keys = given.queries.shape, given.memory.shape[1]
        shapes = [(r, *h, queries, keys) for r in (rows, 1) for h in ((self.heads,), (1,), ())]
        if any(
            getattr(p, "shape", ()) not in shapes or jnp.issubdtype(p.dtype, jnp.integer) for p in given.pairs
        ):
            raise ShapeError(
                "expected one input, or the two (queries, memory), and then only Boolean masks or float "
                f"biases of shape {shapes[2]} or {shapes[0]}; got {describe(x)}"
            )
        return given

    def _project(self, name: str, params: Params, x: Sequences, ctx: Context, cache: dict) -> Sequences:
        layer = self.projection(name, params[name]["w"].shape[1])
        y, _, cache[name] = layer.forward(params[name], {}, x, ctx)
        return y

    def _scale(self, q: Heads) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale


def _exposed(name: str, x: Heads, mask: Mask, ctx: Context) -> Heads:
    """Users see the positions before the heads, as they come first in every other value."""
    if not ctx.is_tapped(name):
        return x
    return tapped(ctx.taps, Site(join(ctx.path, name), mask, axes=(1,)), x.swapaxes(1, 2)).swapaxes(1, 2)


def _exposed_pattern(given: Inputs, ctx: Context, pattern: Weights, visible: Any) -> Weights:
    real = None
    if given.query_mask is not None or given.memory_mask is not None:
        queries = True if given.query_mask is None else given.query_mask[:, None, :, None]
        keys = True if given.memory_mask is None else given.memory_mask[:, None, None, :]
        real = jnp.broadcast_to(queries & keys, pattern.shape)
    return tapped(ctx.taps, Site(join(ctx.path, "pattern"), real, (2, 3), visible), pattern)


def _split(x: Sequences, heads: int) -> Heads:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _merge(x: Heads) -> Sequences:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def _by_heads(pairs: Array) -> Array:
    """A pairwise input with an axis for the heads."""
    return pairs[:, None] if pairs.ndim == 3 else pairs


def _at_real_queries(bias: Any, given: Inputs) -> Array:
    """Zeros for padded queries, where the user's bias may hold anything."""
    return bias if given.query_mask is None else jnp.where(given.query_mask[:, None, :, None], bias, 0)
