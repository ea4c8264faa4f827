"""The values inside layers and their gradients, for `trace`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxnet.core.arrays import add_trees, floats
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.core.paths import Tree, ancestors
from jaxnet.core.routing import zero_filled
from jaxnet.core.taps import Site, Stepwise, Tap


class Recorder(Tap):
    """Keeps the wanted values of one pass, with their masks.

    Attributes:
        offered: the paths of all values, wanted or not.
    """

    def __init__(self, wanted: Callable[[str], bool]) -> None:
        self._wanted, self._level = wanted, get_opaque_trace_state()
        self._found: dict[str, list[tuple[Tree, Tree]]] = {}
        self.offered: dict[str, None] = {}

    def wants(self, path: str) -> bool:
        self.offered[path] = None
        return self._wanted(path)

    def read(self, site: Site, value: Tree) -> None:
        # A value from inside a layer's own transformation has no meaning outside it.
        if get_opaque_trace_state() == self._level:
            self._found.setdefault(site.path, []).append((value, site.mask))

    def below(self, node: str) -> dict[str, tuple[Tree, Tree]]:
        """The value and mask at each path in a node. A path that was used twice names no single value."""
        return {p: uses[0] for p, uses in self._found.items() if len(uses) == 1 and node in ancestors(p)}


class _Nudges(Tap):
    """Adds an array to each value. At zero, its gradient is that of the value."""

    def __init__(self, arrays: dict[str, Tree]) -> None:
        self.arrays = arrays

    def wants(self, path: str) -> bool:
        return path in self.arrays

    def change(self, site: Site, value: Tree) -> Tree:
        return add_trees(value, self.arrays[site.path])

    def change_stepwise(self, site: Site, shape: Any) -> Stepwise:
        return self.arrays[site.path], jnp.add


def inner_gradients(
    layer: Layer, params: Params, state: State, x: Tree, ctx: Context, values: dict[str, Tree], dy: Tree
) -> dict[str, Tree]:
    """The gradients of a layer's inner values, given that of its output. No `backward` gives these."""

    def nudged(nudges: dict[str, Tree]) -> Tree:
        inner = ctx.anew(taps=(_Nudges(nudges),))
        return floats(layer.run(params, state, x, inner).y), inner.aux_total()

    (y, aux_total), pull = jax.vjp(nudged, jax.tree.map(jnp.zeros_like, floats(values)))
    (found,) = pull((jax.tree.map(lambda y, d: d.astype(y.dtype), y, dy), jnp.ones_like(aux_total)))
    return {path: zero_filled(value, found[path]) for path, value in values.items()}
