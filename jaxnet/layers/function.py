"""A user's own unit, from a forward function alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxnet.core.config import required
from jaxnet.core.layer import Context, Layer, Params, Replay, State
from jaxnet.core.paths import Tree

_OFFERED = "mask", "key", "train", "add_loss"


@dataclass(frozen=True)
class Function(Layer):
    """Any differentiable function of a batch: `function(x)`, or `function(params, x)` if it has parameters.

    It may ask for more with arguments named `mask` (true at real positions), `key`, `train` or `add_loss`.

    Attributes:
        parameters: makes the dict of parameters, as `parameters(key, x)`; only the shape of `x` is known.
    """

    function: Callable[..., Tree]
    parameters: Callable[[PRNGKeyArray, Tree], Params] | None = None

    def init(self, key: PRNGKeyArray, x: Tree) -> tuple[Params, State]:
        return self.parameters(key, x) if self.parameters else {}, {}

    def forward(self, params: Params, state: State, x: Tree, ctx: Context) -> tuple[Tree, State, Replay]:
        given = (params, x) if self.parameters else (x,)
        names = [name for name in required(self.function)[len(given) :] if name in _OFFERED]
        # One that knows whether it is training may well draw nothing in evaluation.
        spared = "key" if "train" in names and not (ctx.train or ctx.has_key) else None
        asked: dict[str, Any] = {name: None if name == spared else getattr(ctx, name) for name in names}
        if "mask" in asked and ctx.mask is None:
            asked["mask"] = jax.tree.map(lambda a: jnp.ones(a.shape[: max(2, a.ndim - 1)], bool), x)
        return self.function(*given, **asked), state, Replay(state, x, ctx)
