"""A user's own unit, from a forward function alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxnet.core.config import signature
from jaxnet.core.layer import Context, Layer, Params, Replay, State
from jaxnet.core.paths import Tree

_OFFERED = {"mask", "key", "train", "add_loss"}


@dataclass(frozen=True)
class Function(Layer):
    """Makes a layer of any differentiable JAX function. The backward pass comes from `jax.vjp`.

    The function takes a whole batch, with the rows on the first axis. It can ask for more by having
    arguments with these names:

    | Argument | Is given |
    | --- | --- |
    | `train` | whether this is a training pass |
    | `key` | a random key of this node's own; with the default `key=None`, only in training |
    | `mask` | true at real positions; without padding all true, or `None` if that is its default |
    | `add_loss` | `Context.add_loss`, which adds a term to the loss |

    An argument that `functools.partial` has bound is left alone, and so is one whose default is a value of
    your own, as in `lambda x, mask=mask: ...`.

    Args:
        function: `function(x)`, or `function(params, x)` if there are `parameters`. Several inputs arrive
            as one tuple.
        parameters: `parameters(key, x)` returns the first parameters as a dict. It may read only the shape
            and dtype of `x`.

    Examples:
        >>> print(jn.Function(jnp.square).apply({}, {}, [[2.0, 3.0]])[0])
        [[4. 9.]]

        A layer with one learned number:

        >>> gain = jn.Function(lambda params, x: params["gain"] * x, lambda key, x: {"gain": jnp.array(2.0)})
        >>> x = np.array([[2.0, 3.0]])
        >>> params, state = gain.init(jax.random.key(0), x)
        >>> print(gain.apply(params, state, x)[0])
        [[4. 6.]]
    """

    function: Callable[..., Tree]
    parameters: Callable[[PRNGKeyArray, Tree], Params] | None = None

    def init(self, key: PRNGKeyArray, x: Tree) -> tuple[Params, State]:
        return self.parameters(key, x) if self.parameters else {}, {}

    def forward(self, params: Params, state: State, x: Tree, ctx: Context) -> tuple[Tree, State, Replay]:
        given = (params, x) if self.parameters else (x,)
        required, optional = self._requests
        asked = {name: None if name == "key" else getattr(ctx, name) for name in required + optional}
        if "mask" in required and ctx.mask is None:
            asked["mask"] = jax.tree.map(lambda a: jnp.ones(a.shape[: max(2, a.ndim - 1)], bool), x)
        # A function that knows whether it is training may well draw nothing in evaluation.
        if "key" in required and (ctx.train or ctx.has_key or "train" not in asked):
            asked["key"] = ctx.key
        if "key" in optional and ctx.train and ctx.has_key:
            asked["key"] = ctx.key
        return self.function(*given, **asked), state, Replay(state, x, ctx)

    @property
    def adds_a_loss(self) -> bool:
        """Whether the function asks for `add_loss`."""
        return any("add_loss" in names for names in self._requests)

    @property
    def _requests(self) -> tuple[list[str], list[str]]:
        """What the function asks for beside its input: the names without a default, and those with one."""
        try:
            arguments = [*signature(self.function).parameters.values()]
        except ValueError:  # some of Python's own, such as an itemgetter, do not tell
            return [], []
        bound = self.function.keywords if isinstance(self.function, partial) else {}
        arguments = [a for a in arguments[2 if self.parameters else 1 :] if a.name in _OFFERED - bound.keys()]
        required = [a.name for a in arguments if a.default is a.empty]
        # Any other default, as in `lambda x, mask=mask: ...`, is a value of the user's own.
        optional = [
            a.name for a in arguments if a.default is None or (a.name, type(a.default)) == ("train", bool)
        ]
        return required, optional
