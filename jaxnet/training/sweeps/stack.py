"""Training several members in each compiled call."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxnet.core.arrays import is_key, on_host
from jaxnet.core.paths import Tree
from jaxnet.training.step.carry import Carry, Traits
from jaxnet.training.step.units import NEUTRAL
from jaxnet.training.trainer import Trainer


@cache
def _mapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """A member's function for all members, which the devices share. Each has its own first three arrays."""

    def for_all(code: Any, *arrays: Tree) -> Any:
        devices, own, shared = code[2], arrays[:3], arrays[3:]
        results = jax.vmap(lambda *own: function(code[:2], *own, *shared))(*devices.split(own))
        return devices.settle(*devices.split(results))

    return for_all


class Stack(Trainer):
    """A trainer whose arrays have a first axis of `size` members. Spare places repeat the last member."""

    def __init__(self, size: int, *arguments: Any) -> None:
        self.size = size
        super().__init__(*arguments)

    for_members = staticmethod(_mapped)

    def together(self, trees: list[Tree], weights: bool = False) -> Tree:
        if isinstance(trees[0], Traits):  # one fold's data may be near 1 where another's is not
            known = {path: unit for traits in trees for path, unit in traits.units.items()}
            neutral = {
                path: {n: np.full_like(v, NEUTRAL[n]) for n, v in unit.items()}
                for path, unit in known.items()
            }
            trees = [traits._replace(units=neutral | traits.units) for traits in trees]
        seats = trees + trees[-1:] * (self.size - len(trees))
        return self.devices.place(
            jax.tree.map(lambda *leaves: (jax.numpy if is_key(leaves[0]) else np).stack(leaves), *seats)
        )

    def by_member(self, tree: Tree) -> Tree:
        return jax.tree.map(on_host, tree)

    def carry_of(self, carry: Carry, index: int) -> Carry:
        return jax.tree.map(lambda a: a[index] if is_key(a) else np.asarray(a)[index].copy(), carry)
