"""Feeds hand the compiled loop its next steps. Each step is a list of row numbers into some data.

A row number below zero, `~row`, marks a row that only fills its batch: it is seen by batch statistics,
so that these stay sound in a last, short batch, and it adds nothing to the loss.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxnet.core.arrays import with_rows
from jaxnet.core.paths import Tree
from jaxnet.gradients.objective import Batch
from jaxnet.runtime.chunks import take

Order = Int[np.ndarray, "members steps rows"]

_MOST_STEPS = 2**14
_ORDER_VALUES = (
    60_000  # XLA compiles a tiny loop as one CPU kernel only if its arrays stay below 2**16 values
)
_SHUFFLE_VALUES = 2**14
_BUFFER_BYTES = 2**23


class Chunk(NamedTuple):
    """Consecutive steps. `order` always has room for as many, so that one compiled program serves.

    Attributes:
        ends: after how many of these steps an epoch ends, for each that does.
    """

    data: Batch
    order: Order
    first: int
    steps: int
    ends: Int[np.ndarray, " epochs"]


class Shuffler:
    """One member's batches. They depend on the seed and the step alone, so any step can be drawn again."""

    def __init__(self, rows: np.ndarray, batch_size: int, width: int, seed: int | None) -> None:
        self.rows, self.batch_size, self.width = rows.astype(np.int32, copy=False), batch_size, width
        self.seed = None if batch_size >= len(rows) else seed
        self.steps_per_epoch = math.ceil(len(rows) / batch_size)
        self._epochs = max(1, _SHUFFLE_VALUES // len(rows))  # small data is shuffled many epochs at a time
        self._latest: tuple[int, np.ndarray] | None = None

    def write(self, order: np.ndarray, first: int) -> None:
        """Fill `order` with the batches from step `first` on."""
        done = 0
        while done < len(order):
            index, offset = divmod(first + done, self._epochs * self.steps_per_epoch)
            if self._latest is None or (self._latest[0] != index and self.seed is not None):
                self._latest = index, self._block(index)
            part = self._latest[1][offset : offset + len(order) - done]
            order[done : done + len(part)] = part
            done += len(part)

    def _block(self, index: int) -> np.ndarray:
        epochs = np.tile(self.rows, (self._epochs, 1))
        if self.seed is not None:
            np.random.default_rng([self.seed, 0, index]).permuted(epochs, axis=1, out=epochs)
        batches = _filled(epochs, self.steps_per_epoch * self.batch_size).reshape(-1, self.batch_size)
        return _filled(batches, self.width)


def _filled(rows: np.ndarray, width: int) -> np.ndarray:
    """Each list of rows, lengthened with fillers taken from its start."""
    if rows.shape[-1] == width:
        return rows
    fillers = rows[..., np.arange(width - rows.shape[-1]) % rows.shape[-1]]
    return np.concatenate([rows, np.where(fillers < 0, fillers, ~fillers)], axis=-1)


def row_bytes(data: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(with_rows(data, 1)))


class ArrayFeed:
    """Arrays that stay on the device or, if `resident` is None, on disk until a chunk needs their rows."""

    def __init__(self, data: Batch, resident: Batch | None, shufflers: Sequence[Shuffler], step: int) -> None:
        self.data, self.resident, self.shufflers, self.step = data, resident, shufflers, step
        self.steps_per_epoch, self.width = shufflers[0].steps_per_epoch, shufflers[0].width
        rows = self.width * len(shufflers)
        room = (
            _BUFFER_BYTES // (rows * row_bytes(data))
            if resident is None
            else max(_ORDER_VALUES // rows, 1024)
        )
        self.capacity = min(max(room, 1), _MOST_STEPS, max(1, 2**24 // rows))

    def next(self, steps: int, epochs: int) -> Chunk:
        """At most this many steps, which go no further than the end of this many epochs."""
        to_end = self.steps_per_epoch - self.step % self.steps_per_epoch
        steps = min(steps, self.capacity, to_end + (epochs - 1) * self.steps_per_epoch)
        order = np.zeros((len(self.shufflers), self.capacity, self.width), np.int32)
        for member, shuffler in zip(order, self.shufflers, strict=True):
            shuffler.write(member[:steps], self.step)
        data = self.resident
        if data is None:
            data = take(self.data, np.where(order < 0, ~order, order).ravel())
            places = np.arange(order.size, dtype=np.int32).reshape(order.shape)
            order = np.where(order < 0, ~places, places)
        self.step += steps
        return Chunk(
            data, order, self.step - steps, steps, np.arange(to_end, steps + 1, self.steps_per_epoch)
        )


class StreamFeed:
    """Batches from a source, copied into one buffer for as long as their shapes agree."""

    def __init__(self, one_pass: Callable[[], Iterator[Batch]], members: int, pieces: int, step: int) -> None:
        self.one_pass, self.members, self.pieces, self.step = one_pass, members, pieces, step
        self.width = 0
        self._waiting: Batch | None = None
        self._rest: Iterator[Batch] = iter(())

    def next(self, steps: int, epochs: int) -> Chunk:
        """At most this many steps, within one epoch."""
        if self._waiting is None:
            self._rest = self.one_pass()
            self._waiting = next(self._rest)
        batch, shapes = self._waiting, with_rows(self._waiting, 1)
        self.width = max(self.width, math.ceil(_rows(batch) / self.pieces) * self.pieces)
        capacity = min(max(_BUFFER_BYTES // (self.width * row_bytes(batch)), 1), 256)
        data = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), with_rows(batch, capacity * self.width))
        order, taken = np.zeros((capacity, self.width), np.int32), 0
        while batch is not None and taken < min(steps, capacity):
            if _rows(batch) > self.width or with_rows(batch, 1) != shapes:
                break
            start = taken * self.width
            for buffer, values in zip(jax.tree.leaves(data), jax.tree.leaves(batch), strict=True):
                buffer[start : start + len(values)] = values
            order[taken] = _filled(start + np.arange(_rows(batch)), self.width)
            batch, taken = next(self._rest, None), taken + 1
        self._waiting, self.step = batch, self.step + taken
        ends = np.array([taken] if batch is None else [], int)
        return Chunk(data, np.tile(order, (self.members, 1, 1)), self.step - taken, taken, ends)


def _rows(batch: Batch) -> int:
    return len(jax.tree.leaves(batch)[0])
