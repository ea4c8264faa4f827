"""Modules of Flax and Equinox as layers.

Each layer holds a function that makes the module, and not the module: like any code of the user's, that is
saved by its name and given to `load` again, while the arrays are ordinary parameters and state.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxnet.core import paths
from jaxnet.core.arrays import float_type, spec
from jaxnet.core.config import signature
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.core.paths import Tree


def from_flax(make: Callable[[], Any]) -> Layer:
    """A Flax linen module as a layer, with the module's own shapes.

    The module's `params` become the layer's parameters, and its other collections, such as `batch_stats`,
    become the state. The backward pass comes from `jax.vjp`.

    The module takes a batch, and several inputs reach it as several arguments. It may draw from the random
    stream `dropout`. It learns whether it is training if its `__call__` has an argument `train`, `training`,
    `is_training`, `deterministic` or `use_running_average`.

    Args:
        make: a function without arguments that returns the module. A saved model stores its name, so pass
            it again in `jn.load(path, custom=[make])`.

    Examples:
        >>> import flax.linen as nn
        >>> def linear():
        ...     return nn.Dense(8)
        >>> params, state = jn.from_flax(linear).init(jax.random.key(0), np.ones((2, 4)))
        >>> params["kernel"].shape
        (4, 8)
    """
    _require_maker("from_flax", make, "def make(): return nn.Dense(8)")
    return Flax(make)


def from_equinox(make: Callable[[PRNGKeyArray], Any]) -> Layer:
    """An Equinox module as a layer, which applies the module to each row of a batch.

    The module's floating-point arrays become the layer's parameters, and its other arrays the state. The
    backward pass comes from `jax.vjp`. Modules that need an `eqx.nn.State` are refused.

    Several inputs reach the module as several arguments. It is in inference mode outside training, and gets
    a random key for each row if its `__call__` has an argument `key`.

    Args:
        make: a function of a random key that returns the module. A saved model stores its name, so pass it
            again in `jn.load(path, custom=[make])`.

    Examples:
        >>> import equinox as eqx
        >>> def linear(key):
        ...     return eqx.nn.Linear(4, 8, key=key)
        >>> params, state = jn.from_equinox(linear).init(jax.random.key(0), np.ones((2, 4)))
        >>> params["weight"].shape
        (8, 4)
    """
    _require_maker("from_equinox", make, "def make(key): return eqx.nn.Linear(4, 8, key=key)")
    return Equinox(make)


@dataclass(frozen=True)
class Flax(Layer):
    make: Callable[[], Any]

    def init(self, key: PRNGKeyArray, x: Tree) -> tuple[Params, State]:
        module, zeros = self.make(), jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), spec(x))
        variables = dict(module.init(key, *_arguments(zeros), **_mode(module, train=False)))
        return variables.pop("params", {}), variables

    def forward(self, params: Params, state: State, x: Tree, ctx: Context) -> tuple[Tree, State, None]:
        module = self.make()
        y, updates = module.apply(
            {"params": params, **state},
            *_arguments(x),
            rngs={"dropout": ctx.key} if ctx.has_key else {},
            mutable=[*state] if ctx.train else [],
            **_mode(module, ctx.train),
        )
        return y, state | dict(updates), None


@dataclass(frozen=True)
class Equinox(Layer):
    make: Callable[[PRNGKeyArray], Any]

    def init(self, key: PRNGKeyArray, x: Tree) -> tuple[Params, State]:
        import equinox as eqx

        module, params, state = self.make(key), {}, {}
        if any(isinstance(p, eqx.nn.StateIndex) for p in jax.tree.leaves(module, _is_a(eqx.nn.StateIndex))):
            raise TypeError("modules with an eqx.nn.State are not supported. Put jn.BatchNorm beside it")
        for path, array in paths.flatten(eqx.filter(module, eqx.is_array)).items():
            *outer, name = path.split("/")
            place = params if eqx.is_inexact_array(array) else state
            for part in outer:
                place = place.setdefault(part, {})
            place[name] = jnp.asarray(array)
        return params, state

    def forward(self, params: Params, state: State, x: Tree, ctx: Context) -> tuple[Tree, State, None]:
        import equinox as eqx

        # Equinox's convolutions refuse the bfloat16 weights of mixed precision beside float32 inputs.
        arrays = {path: a.astype(float_type(a)) for path, a in paths.flatten(params).items()}
        empty = eqx.filter_eval_shape(self.make, jax.random.key(0))
        module = paths.fill(empty, paths.flatten(empty) | arrays | paths.flatten(state))
        module = module if ctx.train else eqx.nn.inference_mode(module)
        keys = jax.random.split(ctx.key, jax.tree.leaves(x)[0].shape[0]) if ctx.has_key else None
        y = jax.vmap(lambda row, key: module(*_arguments(row), **_offered(module, key=key)))(x, keys)
        return y, state, None


def _require_maker(owner: str, make: Any, example: str) -> None:
    if not callable(make) or not hasattr(make, "__name__") or isinstance(make, type):
        raise TypeError(f"{owner} takes a function that makes the module, as `{example}`")


def _is_a(kind: type) -> Callable[[Any], bool]:
    return lambda part: isinstance(part, kind)


def _arguments(x: Tree) -> tuple[Tree, ...]:
    return x if isinstance(x, tuple) else (x,)


def _mode(module: Any, train: bool) -> dict[str, bool]:
    """Whether this is training, under any of Flax's names for it that the module's own fields leave open."""
    names = dict.fromkeys(("train", "training", "is_training"), train)
    names |= dict.fromkeys(("deterministic", "use_running_average"), not train)
    return {k: v for k, v in _offered(module, **names).items() if not isinstance(vars(module).get(k), bool)}


def _offered(module: Any, **values: Any) -> dict[str, Any]:
    """Those of the values that a module's call asks for."""
    asked = signature(type(module).__call__).parameters
    return {name: value for name, value in values.items() if name in asked}
