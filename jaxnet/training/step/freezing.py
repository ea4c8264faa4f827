"""Keeping parts of a network as they are."""

from collections.abc import Iterable
from dataclasses import dataclass

import jax

from jaxnet.core import paths, walk
from jaxnet.core.layer import Context, Layer, Params, Pass, State, Wrapper
from jaxnet.core.paths import Tree


@dataclass(frozen=True)
class _Evaluating(Wrapper):
    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        return self.layer.run(params, state, x, ctx.at("", ctx.mask, train=False))


def frozen_paths(patterns: str | Iterable[str], params: Params, state: State) -> frozenset[str]:
    trainable = paths.flatten(params)
    frozen = paths.matching(patterns, [*trainable, *paths.flatten(state)])
    if trainable.keys() <= frozen:
        raise ValueError(
            "there is nothing to train: "
            + ("every parameter is frozen" if frozen else "the network has no parameters")
        )
    return frozen


def with_fixed_statistics(net: Layer, owners: frozenset[str]) -> Layer:
    """The network with the layers that use these nodes' state in evaluation mode, so that they rely on it."""
    if not owners:
        return net
    return walk.rewrite(
        net, lambda path, layer: _Evaluating(layer) if walk.owner(net, path) in owners else layer
    )


def where_frozen(frozen: frozenset[str], fixed: Tree, free: Tree) -> Tree:
    """`free`, with the leaves of `fixed` at frozen paths."""
    return jax.tree.map_with_path(lambda keys, a, b: a if paths.name_of(keys) in frozen else b, fixed, free)
