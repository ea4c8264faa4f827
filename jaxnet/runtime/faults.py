"""Finding where numbers first go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxnet.core import walk
from jaxnet.core.arrays import floats
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.core.paths import Tree


def all_finite(tree: Tree) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(floats(tree))], bool).all()


def first_fault(net: Layer, params: Params, state: State, x: Tree, ctx: Context) -> str:
    """A clause that names the first node whose output is not finite or, if all are, the largest one."""
    net, nodes = walk.without_wrappers(net), []

    def peaks(params: Params, state: State, x: Tree, ctx: Context) -> list[list[Array]]:
        done = net.run(params, state, x, ctx)
        outputs = dict(walk.activations(net, done.cache)) or {type(net).__name__: done.y}
        nodes.extend(outputs)
        sizes = [
            [jnp.where(jnp.isnan(y), jnp.inf, abs(y)) for y in jax.tree.leaves(floats(v))]
            for v in outputs.values()
        ]
        return [[size.max() for size in node] for node in sizes]

    sizes = [np.max(node, initial=0) for node in jax.device_get(jax.jit(peaks)(params, state, x, ctx))]
    path, size = nodes[np.argmax(sizes)], max(sizes)
    if np.isfinite(size):
        return f"every node's output is finite, and the largest is {size:.2g}, at node '{path}'"
    limit = getattr(dict(walk.layers(net)).get(path), "id_limit", None)
    cause = f", as it is for an id outside 0 to {limit - 1}" if limit else ""
    return f"node '{path}' is the first whose output is not finite{cause}"
