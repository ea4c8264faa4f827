"""Keeping parts of a network as they are."""

from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxnet.core import paths, walk
from jaxnet.core.arrays import on_host
from jaxnet.core.layer import Context, Layer, Params, Pass, State, Wrapper
from jaxnet.core.paths import Tree


@dataclass(frozen=True)
class _Evaluating(Wrapper):
    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        return self.layer.run(params, state, x, ctx.at("", ctx.mask, train=False))


def frozen_paths(
    freeze: str | Iterable[str], trainable: str | Iterable[str] | None, params: Params, state: State
) -> frozenset[str]:
    weights = paths.flatten(params)
    known = [*weights, *paths.flatten(state)]
    frozen = paths.matching(freeze, known)
    frozen |= set() if trainable is None else set(known) - paths.matching(trainable, known)
    if weights.keys() <= frozen:
        raise ValueError(
            "there is nothing to train: "
            + ("every parameter is frozen" if frozen else "the network has no parameters")
        )
    return frozen


def learned_statistics(state: State) -> set[str]:
    """The paths of the running means and variances that have seen data."""
    arrays = paths.flatten(state)
    nodes = (path.removesuffix("mean") for path in arrays if path.rpartition("/")[2] == "mean")
    seen = (node for node in nodes if node + "variance" in arrays and on_host(arrays[node + "mean"]).any())
    return {node + name for node in seen for name in ("mean", "variance")}


def with_fixed_statistics(net: Layer, frozen: frozenset[str], state: State) -> Layer:
    """The network with the layers whose state is frozen in evaluation mode, so that they rely on it."""
    owners = {path.rpartition("/")[0] for path in paths.flatten(state) if path in frozen}
    if not owners:
        return net
    return walk.rewrite(
        net, lambda path, layer: _Evaluating(layer) if walk.owner(net, path) in owners else layer
    )


def where_frozen(frozen: frozenset[str], fixed: Tree, free: Tree) -> Tree:
    """`free`, with the leaves of `fixed` at frozen paths."""
    if not frozen:
        return free
    return jax.tree.map_with_path(lambda keys, a, b: a if paths.name_of(keys) in frozen else b, fixed, free)


def without_frozen(frozen: frozenset[str], tree: Tree) -> Tree:
    """A single zero for each frozen array: it needs no gradient or optimiser state, and masks still fit."""
    return jax.tree.map_with_path(
        lambda keys, a: jnp.zeros((1,) * a.ndim, a.dtype) if paths.name_of(keys) in frozen else a, tree
    )
