"""softmax(q k^T + bias) v and its gradient, in memory that grows linearly with the length.

Short sequences are one block, whose weights are kept. Long ones go a block of queries at a time, and the
backward pass computes each block's weights again.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from jaxnet.core.arrays import float_type, operand
from jaxnet.core.axes import following
from jaxnet.core.context import Context
from jaxnet.core.paths import Tree
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.fused_attention import fused_kernel
from jaxnet.layers.products import einsum
from jaxnet.layers.sequences import Mask

Heads = Float[Array, "rows heads positions size"]
Weights = Float[Array, "rows heads queries keys"]
Gradients = tuple[Heads, Heads, Heads, Weights | None]
Expose = Callable[[Weights, Any], Weights] | None

_MOST_KEPT = 256 * 256  # weights in one head
_BLOCK = 128  # queries
_CAUSAL_SPANS = 4  # each reads the keys up to its own end only, which saves 3/8 of the work


class Queries(NamedTuple):
    """The scaled queries, and all that says what each of them sees.

    Attributes:
        last: the last key that each may see.
    """

    q: Heads
    last: Integer[Array, "#rows 1 queries 1"] | None = None
    allowed: Bool[Array, "#rows #heads queries keys"] | None = None
    bias: Float[Array, "#rows #heads queries keys"] | None = None


class Memory(NamedTuple):
    """Keys and values, of which each head may serve several neighbouring heads of the queries."""

    k: Heads
    v: Heads
    mask: Mask = None


class _Kept(NamedTuple):
    weights: Weights
    dropped: Weights
    dropout: Any


class Attended(NamedTuple):
    """The cache of `attend`."""

    queries: Queries
    memory: Memory
    ctx: Context
    kept: _Kept | None = None


def attend(
    queries: Queries, memory: Memory, causal: bool, dropout: Dropout, ctx: Context, expose: Expose = None
) -> tuple[Heads, Attended]:
    """Each query's mixture of the values that it sees, or zeros if it sees none.

    Args:
        expose: is given all the weights at once, with where they are visible, and returns those to use.
    """
    length = queries.q.shape[2]
    if causal:
        queries = queries._replace(last=jnp.arange(length)[None, None, :, None])
    cache = Attended(queries, memory, ctx)
    if expose or following.get() or length <= _BLOCK or length * memory.k.shape[2] <= _MOST_KEPT:
        mixed, kept = _forward(queries, memory, dropout, ctx, expose)
        return mixed, cache._replace(kept=kept)
    if kernel := _kernel(cache, causal, dropout):
        return kernel(queries.q, memory.k, memory.v), cache
    parts = []
    for start, own, seen in _spans(queries, memory, causal):

        @jax.checkpoint  # or `jax.grad` would keep every block's weights
        def step(_: None, first: Array, block: Queries, seen: Memory = seen) -> tuple[None, Heads]:
            return None, _forward(block, seen, dropout, _context(ctx, first))[0]

        parts.append(_over_blocks(step, None, start, own)[1])
    return jnp.concatenate(parts, axis=2), cache


def attend_backward(cache: Attended, causal: bool, dropout: Dropout, dmixed: Heads) -> Gradients:
    """The gradients of q, k, v and the bias."""
    queries, memory, ctx, kept = cache
    dmixed, dtype = operand(dmixed, memory.v), float_type(memory.v)
    if kept is not None:
        return _backward(queries, memory, kept, dropout, dmixed)
    if kernel := _kernel(cache, causal, dropout):
        # The device's backward kernel has no other public entrance than `vjp`.
        dq, dk, dv = jax.vjp(kernel, queries.q, memory.k, memory.v)[1](dmixed)
        return dq.astype(dtype), dk.astype(dtype), dv.astype(dtype), None
    totals, parts = (jnp.zeros(memory.k.shape, dtype),) * 2, []
    for start, own, seen in _spans(queries, memory, causal):

        def step(sums: Tree, first: Array, block: Tree, seen: Memory = seen) -> tuple[Tree, Tree]:
            _, kept = _forward(block[0], seen, dropout, _context(ctx, first))
            dq, dk, dv, dbias = _backward(block[0], seen, kept, dropout, block[1])
            return (sums[0] + dk, sums[1] + dv), (dq, dbias)

        keys, downstream = seen.k.shape[2], dmixed[:, :, start : start + own.q.shape[2]]
        sums, (dq, dbias) = _over_blocks(
            step, tuple(d[:, :, :keys] for d in totals), start, (own, downstream)
        )
        totals = tuple(_padded(d, 2, memory.k.shape[2]) for d in sums)
        parts.append((dq, None if dbias is None else _padded(dbias, 3, memory.k.shape[2])))
    dq, dbias = jax.tree.map(lambda *spans: jnp.concatenate(spans, axis=2), *parts)
    return dq, totals[0], totals[1], dbias


def _kernel(cache: Attended, causal: bool, dropout: Dropout) -> Callable[..., Heads] | None:
    """The device's kernel, where nothing is asked of it but a causal mask."""
    queries, memory, ctx, _ = cache
    extras = memory.mask, queries.allowed, queries.bias, None if causal else queries.last
    drops = ctx.train and (isinstance(dropout.rate, jax.Array) or dropout.rate > 0)
    return None if drops or jax.tree.leaves(extras) else fused_kernel(queries.q, memory.k, causal)


def _forward(
    queries: Queries, memory: Memory, dropout: Dropout, ctx: Context, expose: Expose = None
) -> tuple[Heads, _Kept]:
    scores = _by_head("rhqd,rhkd->rhqk", queries.q, memory.k)
    scores = scores if queries.bias is None else scores + queries.bias
    visible = _visible(queries, memory)
    weights = _softmax(scores, visible)
    weights = expose(weights, visible) if expose else weights
    dropped, _, cache = dropout.forward({}, {}, weights, ctx)
    return _by_head("rhqk,rhkd->rhqd", dropped, memory.v), _Kept(weights, dropped, cache)


def _backward(queries: Queries, memory: Memory, kept: _Kept, dropout: Dropout, dmixed: Heads) -> Gradients:
    _, dweights = dropout.backward({}, kept.dropout, _by_head("rhqd,rhkd->rhqk", dmixed, memory.v))
    dscores = kept.weights * (dweights - (dweights * kept.weights).sum(axis=-1, keepdims=True))
    dq = _by_head("rhqk,rhkd->rhqd", dscores, memory.k)
    dk = einsum("rhqk,rhqd->rhkd", _grouped(dscores, memory.k), _grouped(queries.q, memory.k))
    dv = einsum("rhqk,rhqd->rhkd", _grouped(kept.dropped, memory.v), _grouped(dmixed, memory.v))
    return dq, dk, dv, None if queries.bias is None else sum_to(dscores, queries.bias)


def sum_to(d: Weights, pairs: Array) -> Weights:
    """The backward pass of sharing `pairs` among rows or heads."""
    return d.sum(tuple(axis for axis in (0, 1) if pairs.shape[axis] != d.shape[axis]), keepdims=True)


def _grouped(x: Array, shared: Heads) -> Array:
    """Heads that share keys and values, as one head with more queries. So those are never copied."""
    return x.reshape(x.shape[0], shared.shape[1], -1, x.shape[-1])


def _by_head(subscripts: str, x: Array, shared: Heads) -> Array:
    return einsum(subscripts, _grouped(x, shared), shared).reshape(*x.shape[:3], -1)


def _visible(queries: Queries, memory: Memory) -> Bool[Array, "#rows #heads #queries keys"] | None:
    conditions = [] if queries.allowed is None else [queries.allowed]
    if memory.mask is not None:
        conditions.append(memory.mask[:, None, None, :])
    if queries.last is not None:
        conditions.append(jnp.arange(memory.k.shape[2])[None, None, None] <= queries.last)
    if queries.bias is not None:
        conditions.append(queries.bias != -jnp.inf)
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


def _softmax(scores: Weights, visible: Bool[Array, "..."] | None) -> Weights:
    """The softmax over visible keys, and zeros where there are none."""
    if visible is None:
        return jax.nn.softmax(scores)
    return jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min)) * visible


def _spans(queries: Queries, memory: Memory, causal: bool) -> Iterator[tuple[int, Queries, Memory]]:
    """Runs of queries, each with its first position and the keys that it can see. Later runs see more."""
    if not causal:
        yield 0, queries, memory
        return
    length = queries.q.shape[2]
    size = -(-length // (_CAUSAL_SPANS * _BLOCK)) * _BLOCK
    for start in range(0, length, size):
        end = min(start + size, length)
        q, last, *pairs = _sliced(queries, 2, start, end)
        own = Queries(q, last, *_sliced(pairs, 3, 0, end))
        k, v = _sliced(memory[:2], 2, 0, end)
        yield start, own, Memory(k, v, _sliced(memory.mask, 1, 0, end))


def _sliced(arrays: Tree, axis: int, start: int, end: int) -> Tree:
    """Indexing would become a gather in an export, where the number of rows is a symbol."""
    return jax.tree.map(lambda x: jax.lax.slice_in_dim(x, start, end, axis=axis), arrays)


def _over_blocks(step: Callable[..., Tree], carry: Tree, start: int, arrays: Tree) -> tuple[Tree, Tree]:
    """`lax.scan` of `step(carry, first position, block)`, for arrays with the queries on their third axis."""
    length = jax.tree.leaves(arrays)[0].shape[2]
    count = -(-length // _BLOCK)

    def split(x: Array) -> Array:
        return jnp.moveaxis(_padded(x, 2, count * _BLOCK).reshape(*x.shape[:2], count, _BLOCK, -1), 2, 0)

    def joined(x: Array) -> Array:
        return _sliced(jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], count * _BLOCK, -1), 2, 0, length)

    blocks = start + _BLOCK * jnp.arange(count), jax.tree.map(split, arrays)
    carry, results = jax.lax.scan(lambda carry, block: step(carry, *block), carry, blocks)
    return carry, jax.tree.map(joined, results)


def _padded(x: Array, axis: int, size: int) -> Array:
    return jnp.pad(x, [(0, size - x.shape[axis] if a == axis else 0) for a in range(x.ndim)])


def _context(ctx: Context, first: Array) -> Context:
    """Each block drops weights of its own."""
    if not ctx.train:
        return ctx
    (key, *rest), static = ctx.tree_flatten()
    return Context.tree_unflatten(static, (None if key is None else jax.random.fold_in(key, first), *rest))
