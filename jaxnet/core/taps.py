"""Reading and changing the values inside a layer, such as attention's pattern.

A layer hands each such value to the taps in its context. Normally there are none, and nothing is added to the
computation.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxnet.core.padding import Mask, real_first
from jaxnet.core.paths import Tree

Stepwise = tuple[Tree, Callable[[Any, Tree], Any]]
"""Arrays of `(rows, positions, ...)`, and a function of one position's value and its slice of those."""


class Site(NamedTuple):
    """Where a value lies in the network, and how it is laid out.

    Attributes:
        mask: true where the value is real. None if it has no padding.
        axes: those that run over positions, if the layer says so. The first is that of the layer's output.
        visible: for attention's pattern, the entries that may be other than zero.
    """

    path: str
    mask: Tree = None
    axes: tuple[int, ...] | None = None
    visible: Any = None


class Tap:
    """The base of whatever reads or changes inner values. It does neither."""

    def wants(self, path: str) -> bool:
        """Whether to be given this value, which a layer may have to compute in a slower way."""
        raise NotImplementedError

    def change(self, site: Site, value: Tree) -> Tree:
        return value

    def change_stepwise(self, site: Site, shape: Any) -> Stepwise:
        """`change` for a value that a recurrent layer computes one position at a time."""
        return None, lambda value, _: value

    def read(self, site: Site, value: Tree) -> None:
        """Is given the whole value, after every change."""


class Reordered(Tap):
    """For a layer that runs with its real positions moved to the front: the tap sees them unmoved."""

    def __init__(self, tap: Tap, real: Mask) -> None:
        self.tap, self.real = tap, real

    def wants(self, path: str) -> bool:
        return self.tap.wants(path)

    def change(self, site: Site, value: Tree) -> Tree:
        return real_first(self.tap.change(self._as_given(site), self._undone(value)), self.real)

    def change_stepwise(self, site: Site, shape: Any) -> Stepwise:
        arrays, change = self.tap.change_stepwise(self._as_given(site), shape)
        return real_first(arrays, self.real), change

    def read(self, site: Site, value: Tree) -> None:
        self.tap.read(self._as_given(site), self._undone(value))

    def _as_given(self, site: Site) -> Site:
        return site._replace(mask=self._undone(site.mask))

    def _undone(self, arrays: Tree) -> Tree:
        return real_first(arrays, self.real, undo=True)


def wanting(taps: Sequence[Tap], path: str) -> list[Tap]:
    return [tap for tap in taps if tap.wants(path)]


def tapped(taps: Sequence[Tap], site: Site, value: Tree) -> Tree:
    """The value after the taps have changed and read it."""
    taps = wanting(taps, site.path)
    for tap in taps:
        value = tap.change(site, value)
    for tap in taps:
        tap.read(site, value)
    return value
