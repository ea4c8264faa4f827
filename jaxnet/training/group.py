"""Members that train in step with each other, in one compiled program. A lone `fit` is a group of one."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxnet.core.layer import Params, State
from jaxnet.core.paths import Tree
from jaxnet.training.plan import Member, Plan
from jaxnet.training.step.devices import place
from jaxnet.training.step.program import Traits
from jaxnet.training.step.step import Carry


class Group:
    """Members with their arrays as the program takes them. Spare places repeat the last member."""

    def __init__(self, plan: Plan, members: Sequence[Member]) -> None:
        self.plan, self.members = plan, members
        self.seats = [*members, *[members[-1]] * (plan.size - len(members))]
        self.traits: Traits = self._stack([plan.traits(member) for member in self.seats])

    def start(self) -> Carry:
        models = [self.plan.data.initial_model(member.start, member.seed) for member in self.seats]
        params, state = self._stack([(model.params, model.state) for model in models])
        return self.plan.program.start(params, state, self.traits)

    def by_member(self, tree: Tree) -> Tree:
        """The program's results on the host, with a first axis of real members."""
        stacked, count = self.plan.layout.stacked, len(self.members)
        return jax.tree.map(lambda a: np.asarray(a)[:count] if stacked else np.asarray(a)[None], tree)

    def weights(self, carry: Carry, index: int) -> tuple[Params, State]:
        """One member's parameters and state."""
        if not self.plan.layout.stacked and self.plan.data.devices is None:
            return carry.params, carry.state
        return jax.tree.map(lambda a: a[index].copy(), self.by_member((carry.params, carry.state)))

    def _stack(self, trees: list[Tree]) -> Tree:
        tree = (
            jax.tree.map(lambda *leaves: np.stack(leaves), *trees) if self.plan.layout.stacked else trees[0]
        )
        return place(tree, self.plan.data.devices)
