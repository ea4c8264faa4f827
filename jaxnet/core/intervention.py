"""The layers by which `jn.intervene` changes values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.core import locality, padding
from jaxnet.core.arrays import describe, is_float, leading
from jaxnet.core.config import Config, required
from jaxnet.core.errors import ShapeError, suggest
from jaxnet.core.layer import Context, Layer, Params, Pass, Replay, State, Wrapper, pull_back
from jaxnet.core.paths import Tree, join
from jaxnet.core.taps import Site, Stepwise, Tap


@dataclass(frozen=True)
class Fill(Config):
    """The function that gives one number everywhere. Unlike a closure, it can be saved."""

    number: float

    def __call__(self, value: Tree) -> Tree:
        return jax.tree.map(lambda array: jnp.full(array.shape, self.number), value)


@dataclass(frozen=True)
class Intervention(Layer):
    """Applies a user's function to a value, which keeps its shape, its dtype and its padding.

    Unlike a `Function`, it is given padded rows as they lie, so that it can pick the positions that `trace`
    shows.

    Attributes:
        longest: if set, the caller pads or steps sequences of up to this length behind the user's back, as
            generation does. A function that would notice is refused.
    """

    function: Callable[..., Tree]
    longest: int | None = None

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        return Pass(self.applied(Site(ctx.path, ctx.mask), x), state, Replay(state, x, ctx), ctx.mask)

    def applied(self, site: Site, value: Tree) -> Tree:
        def change(value: Tree) -> Tree:
            return self._call(site.path, value, None)

        if self.longest and not locality.is_pointwise(change, value, _positions(site, value), self.longest):
            raise ShapeError(f"the change to '{site.path}' does not treat all positions alike")
        if jax.tree.leaves(site.mask) and not self._takes_mask:
            padded = _padded_axes(site, value)
            if not (locality.moves_nothing(change, value) or locality.is_pointwise(change, value, padded)):
                raise ShapeError(
                    f"the change to '{site.path}' reads other positions, so padding could change its result. "
                    "Let it see the mask, as in lambda h, mask: ..."
                )
        result = self._call(site.path, value, site.mask)
        return result if site.visible is None else jnp.where(site.visible, result, 0)

    def stepwise(self, site: Site, shape: Any) -> Stepwise:
        """The function for one position at a time, though it was written for whole sequences."""
        rows, length, _ = shape.shape

        def change(value: Tree, mask: Tree = None) -> Tree:
            return self._call(site.path, value, mask)

        def at_its_place(value: Any, place: Any) -> Any:
            whole = change(jnp.broadcast_to(value[:, None], shape.shape), site.mask)
            return jnp.take_along_axis(whole, leading(place, whole), axis=1)[:, 0]

        if locality.is_pointwise(change, shape, [(1,)], self.longest or 0):
            return None, lambda value, _: change(value[:, None])[:, 0]
        if self.longest or not locality.moves_nothing(change, shape):
            raise ShapeError(
                f"the change to '{site.path}' reads other positions, but a recurrent layer computes one at a "
                "time. Take what it needs from jn.trace beforehand"
            )
        return jnp.broadcast_to(jnp.arange(length), (rows, length)), at_its_place

    @property
    def _takes_mask(self) -> bool:
        return "mask" in required(self.function)[1:]

    def _call(self, path: str, value: Tree, mask: Tree) -> Tree:
        if self._takes_mask:
            everywhere = jax.tree.map(lambda a: jnp.ones(a.shape[:2], bool), value)
            result = self.function(value, mask=everywhere if mask is None else mask)
        else:
            result = self.function(value)
        if jax.tree.map(jnp.shape, result) != jax.tree.map(jnp.shape, value):
            raise ShapeError(
                f"expected the change to '{path}' to return the shape {describe(value)}, got "
                f"{describe(result)}. To give a node another shape, use jn.replace"
            )

        def like(old: Any, new: Any) -> Any:
            if is_float(new := jnp.asarray(new)) and not is_float(old):
                raise ShapeError(f"'{path}' holds {old.dtype}, but the change to it gives {new.dtype}")
            return new.astype(old.dtype)

        return jax.tree.map(like, value, result)


def _positions(site: Site, value: Tree) -> list[tuple[int, ...]]:
    """For each array, the axes that may run over positions. Ids have no axis of features."""

    def of(array: Any) -> tuple[int, ...]:
        if array.ndim > 3:
            return tuple(range(1, array.ndim))
        return (1,) if array.ndim == 3 or (array.ndim == 2 and not is_float(array)) else ()

    pairs = zip(jax.tree.leaves(value), _padded_axes(site, value), strict=True)
    return [site.axes or padded or of(array) for array, padded in pairs]


def _padded_axes(site: Site, value: Tree) -> list[tuple[int, ...]]:
    """For each array, the axes along which padding holds values. A pattern is zero at padded keys."""
    if site.axes:
        return [site.axes[:1]]
    ranks: dict[int, int] = {}
    padding.map_masked(lambda array, mask: ranks.update({id(array): mask.ndim}), value, site.mask)
    return [tuple(range(1, ranks.get(id(array), 0))) for array in jax.tree.leaves(value)]


class _Changes(Tap):
    """Changes the values in a node whose names match a pattern."""

    def __init__(self, node: str, pattern: str, intervention: Intervention) -> None:
        self._prefix, self._pattern, self._intervention = f"{node}/" if node else "", pattern, intervention
        self.offered, self.was_used = set[str](), False

    def wants(self, path: str) -> bool:
        self.offered.add(path)
        matches = fnmatchcase(path.removeprefix(self._prefix), self._pattern)
        self.was_used |= matches
        return matches

    def change(self, site: Site, value: Tree) -> Tree:
        return self._intervention.applied(site, value)

    def change_stepwise(self, site: Site, shape: Any) -> Stepwise:
        return self._intervention.stepwise(site, shape)


class _ChangedInside(Replay):
    """The cache of a layer with a changed inner value, of which its own `backward` knows nothing."""


@dataclass(frozen=True)
class Intervened(Wrapper):
    """A layer with a change to one of its inner values or, if `name` is empty, to its output.

    It never wraps a graph, whose nodes would then be hidden. A graph gets an `Intervention` as its last node.

    Attributes:
        name: may be a pattern.
        required: whether it is an error if the layer has no such value.
    """

    name: str
    change: Intervention
    required: bool = True

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        if self.name:
            with self.tapping(ctx) as (inner, tap):
                done = self.layer.run(params, state, x, inner)
            return done._replace(cache=_ChangedInside(state, x, ctx)) if tap.was_used else done
        done = self.layer.run(params, state, x, ctx)
        after = self.change.run({}, {}, done.y, ctx.anew(mask=done.mask))
        return done._replace(y=after.y, cache=(done.cache, after.cache))

    def backward(self, params: Params, cache: Tree, dy: Tree) -> tuple[Params, Tree]:
        if isinstance(cache, _ChangedInside):
            return Layer.backward(self, params, cache, dy)
        if self.name:
            return pull_back(self.layer, params, cache, dy)
        return pull_back(self.layer, params, cache[0], self.change.backward({}, cache[1], dy)[1])

    @contextmanager
    def tapping(self, ctx: Context, checked: bool = True) -> Iterator[tuple[Context, _Changes]]:
        """The context in which the layer makes the change, and its tap."""
        tap, inner = _Changes(ctx.path, self.name, self.change), ctx.at("", ctx.mask)
        inner.taps = (tap, *ctx.taps)
        yield inner, tap
        if checked and self.required and not tap.was_used:
            path = join(ctx.path, self.name)
            mend = f"{suggest(path, tap.offered)} " if tap.offered else ""
            raise ShapeError(
                f"there is no value '{path}' to change. {mend}Each layer of your own that the path matches "
                "must name it with ctx.expose(name, value)"
            )
