"""Value numbering along one axis of an array: a hash for each position, of the expression that gives it.

A hash stands for a function of the indices along the other axes, whatever their sizes. So `table[:3]` and
`table[:5]` get the same hash, and the cost does not grow with the rows or the features.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Hashes = NDArray[np.uint64]
type Indices = NDArray[np.int64]


class Expression(NamedTuple):
    """What an array is computed from. Entries with equal hashes are equal, for any input.

    Attributes:
        hashes: one for each index along `axis`, or a single one if that is None.
        latest: for each hash, the last position of the input that it reads, or -1.
        axis: the axis that is followed.
        varies: the other axes along which the array may change.
        of_input: whether `axis` holds the input's positions, and not, say, weights that were joined.
    """

    hashes: Hashes
    latest: Indices
    axis: int | None = None
    varies: frozenset[int] = frozenset()
    of_input: bool = False

    def at(self, index: slice | Indices) -> Expression:
        return self._replace(hashes=self.hashes[index], latest=self.latest[index])


ZERO = Expression(np.zeros(1, np.uint64), np.full(1, -1))


def hashed(label: object, *parts: Hashes) -> Hashes:
    """For each position, a hash of the label's text and of the parts, in their order."""
    result = np.frombuffer(hashlib.blake2b(repr(label).encode(), digest_size=8).digest(), np.uint64)
    for part in parts:
        # This is SplitMix64's finaliser, in which every bit affects every other.
        result = result + part
        result = (result ^ (result >> 30)) * 0xBF58476D1CE4E5B9
        result = (result ^ (result >> 27)) * 0x94D049BB133111EB
        result = result ^ (result >> 31)
    return result.astype(np.uint64, copy=False)


def varying(shape: Sequence[int], but: int | None = None) -> frozenset[int]:
    """The axes along which an array of this shape can change."""
    return frozenset(axis for axis, size in enumerate(shape) if size != 1 and axis != but)


def named(label: object, shape: Sequence[int]) -> Expression:
    """An array of which nothing is known but its name."""
    return ZERO._replace(hashes=hashed(label), varies=varying(shape))


def combined(label: object, operands: Sequence[Expression], axis: int | None) -> Expression:
    """The result of an operation in which each position reads the same position of the operands."""
    hashes = hashed(label, *(operand.hashes for operand in operands))
    latest = functools.reduce(np.maximum, (operand.latest for operand in operands), ZERO.latest)
    return _made_of(operands, hashes, latest, axis)


def joined(parts: Sequence[Expression]) -> Expression:
    """Parts that follow the same axis, put end to end along it."""
    hashes = np.concatenate([part.hashes for part in parts])
    latest = np.concatenate([part.latest for part in parts])
    return _made_of(parts, hashes, latest, parts[0].axis)


def _made_of(parts: Sequence[Expression], hashes: Hashes, latest: Indices, axis: int | None) -> Expression:
    varies = frozenset().union(*(part.varies for part in parts))
    return Expression(hashes, latest, axis, varies, any(part.of_input for part in parts))


def running(steps: Expression) -> Expression:
    """The result of a recurrence, in which each position reads all steps up to its own."""
    numbered = hashed("step", steps.hashes, np.arange(len(steps.hashes), dtype=np.uint64))
    hashes = np.cumsum(numbered, dtype=np.uint64)
    return steps._replace(hashes=hashes, latest=np.maximum.accumulate(steps.latest))


def whole(value: Expression) -> Expression:
    """The array under a single hash. Whatever reads it then counts as reading all of its positions."""
    if value.axis is None or len(value.hashes) == 1:
        return value._replace(axis=None, of_input=False)
    digest = hashlib.blake2b(value.hashes.tobytes()).digest()
    latest = value.latest.max(initial=-1, keepdims=True)
    return Expression(hashed((value.axis, digest)), latest, None, value.varies | {value.axis})


def along(value: Expression, axis: int | None, shape: Sequence[int]) -> Expression:
    """The array, of this shape, with a hash for each index along an axis."""
    if axis is None:
        return whole(value)
    if value.axis != axis:
        value = whole(value)
    if len(value.hashes) != shape[axis]:
        value = value.at(np.zeros(shape[axis], np.int64))
    if axis in value.varies:
        indices = np.arange(shape[axis], dtype=np.uint64)
        value = value._replace(hashes=hashed(("index", axis), value.hashes, indices))
    return value._replace(axis=axis, varies=value.varies - {axis})


def renumbered(value: Expression, places: Mapping[int, int]) -> Expression:
    """The array with its axes in new places. An axis that has no place is read at index 0."""
    if value.axis not in places:
        value = whole(value)
    moves = [(axis, places.get(axis)) for axis in sorted(value.varies)]
    unmoved = all(old == new for old, new in moves)
    return value._replace(
        hashes=value.hashes if unmoved else hashed(moves, value.hashes),
        axis=None if value.axis is None else places[value.axis],
        varies=frozenset(new for _, new in moves if new is not None),
    )


def padded(value: Expression, filler: Expression, low: int, high: int, between: int = 0) -> Expression:
    """`lax.pad` along the followed axis. Negative amounts cut positions off."""
    count = len(value.hashes)
    places = low + np.arange(count) * (between + 1)
    size = max(low + count + max(count - 1, 0) * between + high, 0)
    inside = (places >= 0) & (places < size)
    sources = np.full(size, count)  # the filler comes after the last position
    sources[places[inside]] = np.flatnonzero(inside)
    return joined([value, filler]).at(sources)
