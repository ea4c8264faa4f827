"""The layer protocol."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet.core.arrays import as_jax, describe, floats
from jaxnet.core.errors import ShapeError
from jaxnet.core.paths import Tree, join

Params = dict[str, Any]
State = dict[str, Any]
Initializer = Callable[[PRNGKeyArray, tuple[int, ...], Any], Float[Array, "..."]]


_fold_in = jax.jit(jax.random.fold_in)  # several times faster to call


def fold_name(key: PRNGKeyArray, name: str) -> PRNGKeyArray:
    """A random stream of this name's own, so that adding a node changes no other node's draws."""
    return _fold_in(key, np.uint32(zlib.crc32(name.encode())))


def is_builtin(thing: Any) -> bool:
    """Whether an object's class is one of jaxnet's own."""
    return type(thing).__module__.startswith("jaxnet.")


@jax.tree_util.register_pytree_node_class
class Context:
    """What a layer may know beyond its input.

    Attributes:
        train: whether this is a training pass.
        mask: true at real positions and false at padding, with the input's leading axes; a tuple of
            masks for a layer with several inputs. None where there is no padding.
        path: the node that is running.
    """

    def __init__(
        self, train: bool = False, key: PRNGKeyArray | None = None, mask: Tree = None, path: str = ""
    ) -> None:
        self.train, self._key, self.mask, self.path = train, key, mask, path

    @property
    def key(self) -> PRNGKeyArray:
        """This node's own random key."""
        if self._key is None:
            where = f"node '{self.path}'" if self.path else "this layer"
            raise ValueError(f"{where} draws random numbers: pass key=jax.random.key(...)")
        return fold_name(self._key, self.path)

    def at(self, name: str, mask: Tree, train: bool | None = None) -> "Context":
        """The context of a part of the running layer."""
        return Context(self.train if train is None else train, self._key, mask, join(self.path, name))

    def tree_flatten(self) -> tuple[Tree, tuple[bool, str]]:
        return (self._key, self.mask), (self.train, self.path)

    @classmethod
    def tree_unflatten(cls, static: tuple[bool, str], arrays: Tree) -> Self:
        return cls(static[0], arrays[0], arrays[1], static[1])


class Pass(NamedTuple):
    """A forward pass: what `forward` returns, and the padding mask of its output."""

    y: Tree
    state: State
    cache: Tree
    mask: Tree


class Replay(NamedTuple):
    """A cache that holds just what is needed to run the forward pass again."""

    state: State
    x: Tree
    ctx: Context


class Config:
    """The base of frozen dataclasses that must hash, compare and save by value."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # pyright: ignore[reportArgumentType]
            object.__setattr__(self, field.name, _hashable(getattr(self, field.name)))


def _hashable(value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(map(_hashable, value))
    return value.item() if isinstance(value, np.generic) else value


class Layer(Config):
    """A differentiable function of parameters and inputs. Subclasses are frozen dataclasses without arrays.

    Only `forward` is required. Without a `backward` beside it, the backward pass is derived by `jax.vjp`.
    """

    def __init_subclass__(cls) -> None:
        # An inherited backward would be the gradient of the parent's function, not of this one.
        if "forward" in vars(cls) and "backward" not in vars(cls):
            cls.backward = Layer.backward

    def init(self, key: PRNGKeyArray, x: Tree) -> tuple[Params, State]:
        """New parameters and state for inputs like `x`, of which only shapes and dtypes are read."""
        return {}, {}

    def forward(self, params: Params, state: State, x: Any, ctx: Context) -> tuple[Any, State, Any]:
        """The output, the new state, and a cache of whatever `backward` needs."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(params, state, x, ctx) method")

    def backward(self, params: Params, cache: Any, dy: Any) -> tuple[Params, Any]:
        """The gradients of the parameters and of the input (None for integers), from that of the output."""
        state, x, ctx = cache
        _, pull_back = jax.vjp(lambda params, x: floats(self.forward(params, state, x, ctx)[0]), params, x)
        dparams, dx = pull_back(dy)
        return dparams, floats(dx)

    def apply(
        self,
        params: Params,
        state: State,
        x: Tree,
        *,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        mask: Tree = None,
    ) -> tuple[Tree, State]:
        """The output and the new state: ordinary JAX, to which any transformation applies."""
        x = as_jax(x)
        done = self.run(params, state, x, Context(train, key, as_mask(mask, x)))
        return done.y, done.state

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        """`forward` as containers call it: with the output's mask, and a cache that suits `backward`."""
        y, new_state, cache = self.forward(params, state, x, ctx)
        mask = self.output_mask(ctx.mask, x, y) if jax.tree.leaves(ctx.mask) else None
        return Pass(y, new_state, cache if self.has_backward else Replay(state, x, ctx), mask)

    def output_mask(self, mask: Any, x: Any, y: Any) -> Tree:
        """Where the output is real. Layers that move or remove positions override this.

        By default a position is real where it is in every input. An output that lost axes has no mask.
        """
        masks = jax.tree.leaves(mask)
        shape, rank = masks[0].shape, jax.tree.leaves(x)[0].ndim

        def of(output: Array) -> Array | None:
            if output.ndim < rank and output.ndim <= len(shape):
                return None
            if any(m.shape != output.shape[: len(shape)] for m in masks):
                raise ShapeError(
                    f"expected an output that lines up with the padding mask {describe(mask)}, got "
                    f"{output.shape}. A layer that moves positions needs an output_mask(mask, x, y) method"
                )
            return jnp.stack(masks).all(axis=0) if len(masks) > 1 else masks[0]

        return jax.tree.map(of, y)

    @property
    def has_backward(self) -> bool:
        """Whether the backward pass is written by hand."""
        return type(self).backward is not Layer.backward

    @property
    def suited_initializer(self) -> Initializer | None:
        """For an activation: how the weights that feed it are best drawn."""
        return None

    @property
    def id_limit(self) -> int | None:
        """For a layer that looks up integer ids: how many there are, so that data can be checked."""
        return None


@dataclasses.dataclass(frozen=True)
class Wrapper(Layer):
    """A layer that changes how another one runs, and keeps its parameters and paths."""

    layer: Layer

    def init(self, key: PRNGKeyArray, x: Tree) -> tuple[Params, State]:
        return self.layer.init(key, x)

    def forward(self, params: Params, state: State, x: Tree, ctx: Context) -> tuple[Tree, State, Tree]:
        return self.run(params, state, x, ctx)[:3]

    def backward(self, params: Params, cache: Tree, dy: Tree) -> tuple[Params, Tree]:
        return self.layer.backward(params, cache, dy)

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        return self.layer.run(params, state, x, ctx)


def unwrap(layer: Layer) -> Layer:
    return unwrap(layer.layer) if isinstance(layer, Wrapper) else layer


def as_mask(mask: Tree, x: Tree, convert: Callable[..., Any] = jnp.asarray) -> Tree:
    """A user's padding mask as Boolean arrays in the structure of `x`, with None for unpadded inputs."""
    if mask is None:
        return None
    if isinstance(x, dict):
        if not isinstance(mask, dict) or not mask.keys() <= x.keys():
            raise ShapeError(f"expected mask to be a dict with keys among {sorted(x)}, as x is")
        return {name: as_mask(mask.get(name), value, convert) for name, value in x.items()}
    if isinstance(x, tuple):
        if not isinstance(mask, tuple) or len(mask) != len(x):
            raise ShapeError(f"expected mask to be a tuple of {len(x)}, as x is, with None for no padding")
        return tuple(as_mask(m, value, convert) for m, value in zip(mask, x, strict=True))
    mask = convert(mask, dtype=bool)
    if mask.ndim < 2 or mask.shape != x.shape[: mask.ndim]:
        raise ShapeError(
            f"expected a (rows, positions) mask for an input of shape {x.shape}, got {mask.shape}"
        )
    return mask
