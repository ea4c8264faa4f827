"""In evaluation, batch normalisation and a ReLU become part of the product before them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.core import paths, walk
from jaxnet.core.arrays import float_type
from jaxnet.core.config import changed, is_library_code
from jaxnet.core.graph import Graph
from jaxnet.core.layer import Context, Layer, Params, Pass, State
from jaxnet.core.paths import Tree
from jaxnet.kernel.forms import Finish
from jaxnet.runtime.simplify import sole_feeders


def folded(net: Layer, params: Params, state: State) -> Layer:
    """The same network for these arrays in evaluation mode, without a backward pass."""

    def fold(path: str, graph: Layer) -> Layer:
        if type(graph) is not Graph:
            return graph
        layers: dict[str, Any] = {node.name: node.layer for node in graph.nodes}
        heads = {}  # for each node that has been folded, the product that does its work

        def arrays(tree: Tree, name: str) -> Tree:
            return paths.get(tree, walk.owner(net, paths.join(path, name)))

        for node, feeder in sole_feeders(graph):
            head = heads.get(feeder.name, feeder.name)
            product = layers[head]
            if product.folds_as == "product" and is_library_code(product):
                product = _Finished(product, Finish(arrays(params, head)["b"] if product.bias else None))
            if not (isinstance(product, _Finished) and is_library_code(node.layer)):
                continue
            own = arrays(params, node.name), arrays(state, node.name)
            if finish := _extended(product.finish, node.layer, *own):
                layers[head], layers[node.name] = changed(product, finish=finish), _Done()
                heads[node.name] = head
        return walk.map_nodes(graph, lambda node: layers[node.name])

    return walk.rewrite(net, fold)


def _extended(finish: Finish, layer: Layer, params: Params, state: State) -> Finish | None:
    """One `Finish` that does `finish` and then the layer, or None if the kernel has no such form."""
    if layer.folds_as == "rectifier":
        return finish._replace(rectify=True)
    if layer.folds_as != "scale" or finish.rectify or finish.scale is not None:
        return None
    ones = jnp.ones_like(params["scale"], float_type(params["scale"]))
    bias = jnp.zeros_like(ones) if finish.bias is None else finish.bias.astype(ones.dtype)
    # The layer is a straight line in each channel: its value at the bias, and its slope.
    return Finish(*jax.jvp(lambda v: layer.apply(params, state, v[None])[0][0], (bias,), (ones,)))


@dataclass(frozen=True)
class _Finished(Layer):
    """A dense layer or a convolution, whose bias is replaced by a `Finish`: a bias, a scale and a ReLU."""

    layer: Any
    finish: Finish

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        if not jax.tree.leaves(ctx.mask):
            return Pass(self.layer.product(params, x, ctx, self.finish), state, None, None)
        done = changed(self.layer, bias=False).run(params, state, x, ctx)
        return done._replace(y=self.finish(done.y))


@dataclass(frozen=True)
class _Done(Layer):
    """The identity, in place of a layer that has been folded into the product before it."""

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        return Pass(x, state, None, ctx.mask)
