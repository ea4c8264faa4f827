"""Mixed precision: bfloat16 factors and stored activations, with everything else in float32."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.core import paths, walk
from jaxnet.core.arrays import floats
from jaxnet.core.config import is_library_code
from jaxnet.core.graph import is_graph
from jaxnet.core.layer import Context, Layer, Params, Pass, State, Wrapper, pull_back
from jaxnet.core.paths import Tree
from jaxnet.runtime.device import on_cpu

_CACHED_VALUES = 2**19  # a smaller array stays in a CPU's cache, and narrowing it would only take time


def mixed(net: Layer, exact: frozenset[str], manual: bool) -> Layer:
    """The network in mixed precision, but for the layers that own the `exact` arrays."""
    owners = {place for path in exact for place in ("", *paths.ancestors(path))}

    def wrapped(path: str, layer: Layer) -> Layer:
        # An embedding multiplies nothing, and its gradient is a sum that bfloat16 would round.
        plain = is_graph(layer) or layer.id_limit or walk.owner(net, path) in owners
        return layer if plain else _Narrow(layer, manual)

    return walk.rewrite(net, wrapped)


@dataclass(frozen=True)
class _Narrow(Wrapper):
    """Runs a layer with bfloat16 weights and cache. `operand` casts the other factor of each product."""

    manual: bool

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        if self.manual:
            done = self.layer.run(self._narrowed(params), state, x, ctx)
            return done._replace(cache=_stored(done.cache, (x, done.y)))

        def run(params: Params, x: Tree, fixed: Tree) -> Tree:
            inner = fixed[1].anew()
            done = self.layer.run(self._narrowed(params), fixed[0], x, inner)
            return done._replace(cache=None), inner.aux_losses

        def forward(params: Params, x: Tree, fixed: Tree) -> tuple[Tree, Tree]:
            result, pull = jax.vjp(lambda params, x: run(params, x, fixed), params, x)
            return result, _stored(pull, (x, result[0].y))

        # A custom rule is the only way to store autodiff's residuals in bfloat16.
        storing = jax.custom_vjp(run)
        storing.defvjp(forward, lambda pull, d: (*_fetched(pull)(d), None))
        done, aux_losses = storing(params, x, (state, ctx))
        ctx.aux_losses.extend(aux_losses)
        return done

    def backward(self, params: Params, cache: Tree, dy: Tree) -> tuple[Params, Tree]:
        return pull_back(self.layer, self._narrowed(params), _fetched(cache), dy)

    def _narrowed(self, params: Params) -> Params:
        # A user's unit may use a weight many times, and would sum its gradient in bfloat16.
        if not is_library_code(self.layer):
            return params
        return jax.tree.map(
            lambda p, weight: p.astype(jnp.bfloat16) if weight else p, params, paths.weights(params)
        )


@jax.tree_util.register_dataclass
@dataclass
class _Stored:
    values: jax.Array


def _stored(cache: Tree, activations: Tree) -> Tree:
    """The cache with its large arrays in bfloat16. Those smaller than the activations stay as they are."""
    least = min((a.size for a in jax.tree.leaves(floats(activations))), default=0)
    least = max(least, _CACHED_VALUES if on_cpu() else 0)

    def of(leaf: Any) -> Any:
        if not (
            isinstance(leaf, jax.Array) and leaf.dtype == jnp.float32 and leaf.ndim > 1 and leaf.size >= least
        ):
            return leaf
        # Without the barrier XLA would drop the conversion, and keep the wide array.
        return _Stored(jax.lax.optimization_barrier(leaf.astype(jnp.bfloat16)))

    return jax.tree.map(of, cache)


def _fetched(cache: Tree) -> Tree:
    def is_stored(part: Tree) -> bool:
        return isinstance(part, _Stored)

    return jax.tree.map(
        lambda a: a.values.astype(jnp.float32) if is_stored(a) else a, cache, is_leaf=is_stored
    )
