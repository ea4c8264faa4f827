"""What a layer may know beyond its input, and the losses and inner values that it may hand over."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet.core.arrays import leading, masked
from jaxnet.core.paths import Tree, join
from jaxnet.core.taps import Site, Tap, tapped, wanting

Weight = float | Callable[[Any], Any]
"""A number, or a schedule: a function of the step, such as optax's."""

LAST_STEP = 2**30
"""Where schedules stand outside training, so that scores from different epochs compare."""

_Static = tuple[bool, str, tuple[Tap, ...]]
_fold_in = jax.jit(jax.random.fold_in)  # several times faster to call


def fold_name(key: PRNGKeyArray, name: str) -> PRNGKeyArray:
    """A random stream of this name's own, so that adding a node changes no other node's draws."""
    return _fold_in(key, np.uint32(zlib.crc32(name.encode())))


class Scoring(NamedTuple):
    """What a pass needs if its loss is taken.

    Attributes:
        weights: how much each row counts in an auxiliary loss. None if all rows are here and count alike.
        divisor: what the weighted sum over the whole batch is divided by.
        first_row: where these rows start in their batch, if that is split into microbatches.
    """

    step: Any = LAST_STEP
    weights: Float[Array, " rows"] | None = None
    divisor: Any = 1
    first_row: Any = None


@jax.tree_util.register_static
class _Name(str):
    """Text that passes through JAX's transformations."""


class AuxLoss(NamedTuple):
    """An auxiliary loss: one that a layer adds with `Context.add_loss`."""

    name: str
    values: Float[Array, "..."]
    mask: Tree
    weight: Any

    def mean(self, scoring: Scoring) -> Float[Array, ""]:
        """Over each row's real positions, and then over the rows by their weights."""
        values, others = self.values, tuple(range(1, self.values.ndim))
        if self.mask is not None and self.mask.shape == values.shape[: self.mask.ndim]:
            real = jnp.broadcast_to(leading(self.mask, values), values.shape)
            values = masked(values, real).sum(others) / jnp.maximum(real.sum(others), 1)
        elif others:
            values = values.mean(others)
        if scoring.weights is None:
            return values.mean()
        if values.shape != scoring.weights.shape:  # they do not go by rows, so their mean stands for each row
            values = values.mean(keepdims=True).reshape(1)
        return jnp.where(scoring.weights > 0, values * scoring.weights, 0).sum() / scoring.divisor


@jax.tree_util.register_pytree_node_class
class Context:
    """What a layer may know beyond its input. It is the last argument of `Layer.forward`.

    Networks make it for their layers, so you only read it.

    Attributes:
        train: whether this is a training pass.
        mask: true at real positions and false at padding, with the input's leading axes; a tuple of
            masks for a layer with several inputs. None where there is no padding.
        path: the node that is running.

    Examples:
        This layer adds noise in training only.

        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Noise(jn.Layer):
        ...     def forward(self, params, state, x, ctx):
        ...         y = x + jax.random.uniform(ctx.key, x.shape, minval=1, maxval=2) if ctx.train else x
        ...         return y, state, None
        >>> x = jnp.zeros((1, 2))
        >>> Noise().apply({}, {}, x)[0].tolist()
        [[0.0, 0.0]]
        >>> (Noise().apply({}, {}, x, train=True, key=jax.random.key(0))[0] >= 1).tolist()
        [[True, True]]
    """

    def __init__(
        self,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        mask: Tree = None,
        path: str = "",
        scoring: Scoring | None = None,
        taps: tuple[Tap, ...] = (),
    ) -> None:
        self.train, self._key, self.mask, self.path, self.scoring = train, key, mask, path, scoring
        self.taps = taps
        self.aux_losses: list[AuxLoss] = []

    @property
    def key(self) -> PRNGKeyArray:
        """This node's own random key. It is the same each time that it is read, so split it for two draws."""
        if self._key is None:
            where = f"node '{self.path}'" if self.path else "this layer"
            raise ValueError(f"{where} draws random numbers: pass key=jax.random.key(...)")
        return fold_name(self._key, self.path)

    @property
    def has_key(self) -> bool:
        """Whether the caller gave a random key."""
        return self._key is not None

    @property
    def first_row(self) -> Any:
        """Where these rows start in their batch, if that is split into microbatches."""
        return self.scoring and self.scoring.first_row

    def add_loss(self, name: str, values: Float[Array, "..."], weight: Weight = 1.0) -> None:
        """Add `weight` times the mean of `values` to the loss, and log that mean under `name`.

        The mean is taken over each row's real positions, and then over the rows by their sample weights. If
        those are given by position, a row has their mean; if by output, the largest. Where no loss is being
        taken, as in `apply`, this does nothing.

        Args:
            name: the entry of the history, which shows the mean without `weight`.
            values: `(rows, ...)`, or a single value for the batch.
            weight: a number, or a function of the step. Outside training such a schedule stands at its end.

        Examples:
            A `Function` gets this method by asking for it. Here the mean of 1 and 9 is 5.

            >>> def small(x, add_loss):
            ...     add_loss("size", x**2, weight=0.5)
            ...     return x
            >>> jn.evaluate(jn.Model(jn.Function(small), {}, {}), np.array([[1.0], [3.0]]))
            {'loss': 2.5, 'size': 5.0}
        """
        if self.scoring is not None:
            masks = jax.tree.leaves(self.mask)
            factor = weight(self.scoring.step) if callable(weight) else weight
            self.aux_losses.append(
                AuxLoss(_Name(name), jnp.asarray(values), masks[0] if masks else None, factor)
            )

    def expose[T](self, name: str, value: T) -> T:
        """Give a value inside this layer a path, at which `jn.trace` shows it and `jn.intervene` changes it.

        Go on with the result in place of `value`. Unless one of those asks for it, it is `value` itself, and
        the call costs nothing. `trace` leaves out a value that is exposed twice under one name, or from
        inside a `jit`, `vmap` or `scan` of the layer's own.

        Args:
            name: the last part of its path, which lies below this node's.
            value: an array with the rows first, and then any positions.

        Examples:
            >>> from dataclasses import dataclass
            >>> @dataclass(frozen=True)
            ... class Swish(jn.Layer):
            ...     def forward(self, params, state, x, ctx):
            ...         gate = ctx.expose("gate", jax.nn.sigmoid(x))
            ...         return gate * x, state, None
            >>> model = jn.Model(jn.Sequential(swish=Swish()), {}, {})
            >>> jn.trace(model, [[0.0]]).activations["swish/gate"].tolist()
            [[0.5]]
            >>> jn.intervene(model, {"swish/gate": 2.0})([[3.0]]).tolist()
            [[6.0]]
        """
        if not self.is_tapped(name):
            return value
        masks = (m for m in jax.tree.leaves(self.mask) if m.shape == getattr(value, "shape", ())[: m.ndim])
        return tapped(self.taps, Site(join(self.path, name), next(masks, None)), value)

    def is_tapped(self, name: str) -> bool:
        """Whether anything asks for the inner value of this name."""
        return bool(self.taps and wanting(self.taps, join(self.path, name)))

    def aux_total(self) -> Float[Array, ""]:
        """The weighted sum of the auxiliary losses so far."""
        return sum((r.weight * r.mean(self.scoring or Scoring()) for r in self.aux_losses), jnp.zeros(()))

    def at(self, name: str, mask: Tree, train: bool | None = None) -> Context:
        """The context to give a part of the running layer: it has its own path, key and mask."""
        train = self.train if train is None else train
        inner = Context(train, self._key, mask, join(self.path, name), self.scoring, self.taps)
        inner.aux_losses = self.aux_losses
        return inner

    def anew(self, **changes: Any) -> Context:
        """A context that collects auxiliary losses in a list of its own."""
        fields = {name: getattr(self, name) for name in ("train", "mask", "path", "scoring", "taps")}
        return Context(key=self._key, **fields | changes)

    def tree_flatten(self) -> tuple[Tree, _Static]:
        return (self._key, self.mask, self.scoring), (self.train, self.path, self.taps)

    @classmethod
    def tree_unflatten(cls, static: _Static, arrays: Tree) -> Self:
        return cls(static[0], arrays[0], arrays[1], static[1], arrays[2], static[2])
