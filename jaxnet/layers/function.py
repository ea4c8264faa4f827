"""A user's own unit, from a forward function alone."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import PRNGKeyArray

from jaxnet.core.layer import Context, Layer, Params, Replay, State
from jaxnet.core.paths import Tree


@dataclass(frozen=True)
class Function(Layer):
    """Any differentiable function of a batch: `function(x)`, or `function(params, x)` if it has parameters.

    Attributes:
        parameters: makes the dict of parameters, as `parameters(key, x)`; only the shape of `x` is known.
    """

    function: Callable[..., Tree]
    parameters: Callable[[PRNGKeyArray, Tree], Params] | None = None

    def init(self, key: PRNGKeyArray, x: Tree) -> tuple[Params, State]:
        return self.parameters(key, x) if self.parameters else {}, {}

    def forward(self, params: Params, state: State, x: Tree, ctx: Context) -> tuple[Tree, State, Replay]:
        return self.function(params, x) if self.parameters else self.function(x), state, Replay(state, x, ctx)
