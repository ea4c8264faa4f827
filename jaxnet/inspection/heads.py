"""Scoring a language model's outputs without computing the logits that the score does not read."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxnet.core import paths, traces
from jaxnet.core.config import changed
from jaxnet.core.graph import Graph
from jaxnet.core.layer import Layer, Params
from jaxnet.core.paths import Tree
from jaxnet.layers.dense import Dense
from jaxnet.layers.embedding import Unembedding


def without_head(net: Graph, params: Params, sites: Collection[str]) -> tuple[Graph, Layer | None, Params]:
    """The network up to a last layer that maps each position by itself, and that layer with its weights."""
    *earlier, last = net.nodes
    is_head = type(last.layer) in (Dense, Unembedding) and net.outputs == last.name
    if not (earlier and is_head) or last.name in sites:
        return net, None, {}
    return changed(net, nodes=tuple(earlier), outputs=last.inputs), last.layer, paths.get(params, last.owner)


def mean_scores(code: Any, params: Params, values: Tree) -> Float[Array, " patches"]:
    """The mean score for each patch, from the values that go into the head or, without one, the outputs."""
    score, head = code

    def outputs(x: Tree) -> Tree:
        if head is None:
            return x
        whole = jax.eval_shape(head.apply, params, {}, x)[0]
        if whole.ndim < 3:
            return head.apply(params, {}, x)[0]
        start, stop = _positions_read(score, whole)
        # The compiler cancels this padding against the score's slices.
        widths = [(0, 0), (start, whole.shape[1] - stop), *[(0, 0)] * (whole.ndim - 2)]
        return jnp.pad(head.apply(params, {}, x[:, start:stop])[0], widths)

    return jax.vmap(lambda x: jnp.mean(score(outputs(x))))(values)


def _positions_read(score: Callable[[Any], Any], outputs: jax.ShapeDtypeStruct) -> tuple[int, int]:
    """A range of the second axis that holds all that the score reads. Only plain slices narrow it."""
    jaxpr = traces.body(traces.trace(lambda y: jnp.mean(score(y)), outputs)[0])
    uses = [e for e in jaxpr.eqns if any(v is jaxpr.invars[0] for v in e.invars)]
    if not uses or any(e.primitive.name != "slice" for e in uses):
        return 0, outputs.shape[1]
    return min(e.params["start_indices"][1] for e in uses), max(e.params["limit_indices"][1] for e in uses)
