"""Taps on a recurrent layer's gates, which exist one position at a time inside a scan."""

from typing import Any

import jax
from jaxtyping import Array

from jaxnet.core.arrays import masked
from jaxnet.core.layer import Context, Params
from jaxnet.core.paths import Tree, join
from jaxnet.core.taps import Site, wanting
from jaxnet.layers.sequences import Mask


class GateTaps:
    """Changes the wanted values in each step, and shows them whole afterwards.

    Attributes:
        inputs: what the scan is to slice for each step, with time as the first axis.
    """

    def __init__(self, names: tuple[str, ...], shape: Any, mask: Mask, ctx: Context) -> None:
        self._sites = {name: Site(join(ctx.path, name), mask, (1,)) for name in names if ctx.is_tapped(name)}
        self._taps = {name: wanting(ctx.taps, site.path) for name, site in self._sites.items()}
        self._changes, self.inputs = {}, {}
        for name, site in self._sites.items():
            arrays, self._changes[name] = zip(
                *(tap.change_stepwise(site, shape) for tap in self._taps[name]), strict=True
            )
            self.inputs[name] = jax.tree.map(lambda a: a.swapaxes(0, 1), arrays)

    def step(self, cell: Any, params: Params, state: Tree, x: Array, inputs: Tree) -> tuple[Tree, Tree, Tree]:
        """The cell's next state and cache, and the wanted values by name."""
        found = {}

        def expose(name: str, value: Array) -> Array:
            if name in self._sites:
                for change, given in zip(self._changes[name], inputs[name], strict=True):
                    value = change(value, given)
                found[name] = value
            return value

        after, cache = cell.step(params, state, x, expose) if self._sites else cell.step(params, state, x)
        return after, cache, found

    def read(self, stacked: dict[str, Array]) -> None:
        for name, site in self._sites.items():
            for tap in self._taps[name]:
                tap.read(site, masked(stacked[name].swapaxes(0, 1), site.mask))
