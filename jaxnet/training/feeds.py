"""Putting rows in order and moving them to the device, as chunks of consecutive steps.

The host draws the order, and the compiled loop gathers each batch from its row numbers. The order follows
from the seed and the step alone, so a checkpoint needs no random state.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.core import walk
from jaxnet.core.arrays import aligned_zeros, spec, with_rows
from jaxnet.gradients.objective import Batch, RowMask, is_ragged, rows_of
from jaxnet.runtime.batching import Batching, concatenated, for_short_batch, pad_rows, take
from jaxnet.training.job import Job
from jaxnet.training.plan import Delivery, Plan

_SHUFFLED_AT_ONCE = 2**14  # small data is shuffled many passes at a time, up to this many rows
_THREADED_ROWS = 2**18


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["data", "indices", "real_rows"],
    meta_fields=["delivery", "width"],
    drop_fields=["first", "steps", "ends", "position"],
)
@dataclass(frozen=True)
class Chunk:
    """Consecutive batches of one `width`. Its arrays have room for a fixed number, so one program serves all.

    Attributes:
        data: all rows or, if they are streamed, these batches along a first axis.
        indices: for each step its row numbers or, if batches are streamed, the number of its batch. Stacked
            members each have their own.
        real_rows: for each step, how many rows come before its padding rows. None if there are none.
        first, steps: how many steps came before these, and how many these are.
        ends: after how many of these steps an epoch ends, for each that does.
        position: after these steps, how many batches of a source's current pass have been taken.
    """

    data: Batch
    indices: Any
    real_rows: Any
    delivery: Delivery
    width: int
    first: int = 0
    steps: int = 0
    ends: Sequence[int] = ()
    position: int = 0

    def batch(self, step: Array) -> tuple[Batch, RowMask]:
        """Within a compiled program: the batch of one of these steps, and which of its rows are real."""
        batch, index = self.data, _at(self.indices, step)
        if self.delivery == "gathered":
            batch = jax.tree.map(
                lambda a: a.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False), batch
            )
        elif self.delivery == "streamed":
            batch = jax.tree.map(lambda a: _at(a, index), batch)
            batch = batch if is_ragged(batch) else take(batch, slice(self.width))  # see `_streamed`
        return batch, None if self.real_rows is None else jnp.arange(self.width) < _at(self.real_rows, step)


Feed = Callable[[Plan, int, int, int], Chunk]
"""`feed(plan, first, steps, epochs)`: a chunk from step `first` on, of at most `steps` and `epochs`."""


def _at(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def array_feed(members: Sequence[Job]) -> Feed:
    """Batches of arrays that stay on the device or, for a memory map, on disk until a chunk needs them."""
    job, orders = members[0], [_row_order(member) for member in members]

    def feed(plan: Plan, first: int, steps: int, epochs: int) -> Chunk:
        batches, capacity, width = plan.batches, plan.steps_per_call, plan.batches.width
        # An epoch is one pass over the data, unless the user has given it another length.
        to_pass_end = batches.count - (job.batches_before + first) % batches.count
        to_epoch_end = job.steps_per_epoch - first % job.steps_per_epoch
        steps = min(steps, capacity, to_epoch_end + (epochs - 1) * job.steps_per_epoch)
        if batches.last_width != width:  # a last batch that may not be padded is a chunk of its own
            if to_pass_end == 1:
                steps, capacity, width = 1, 1, batches.last_width
            else:
                steps = min(steps, to_pass_end - 1)
        ends = np.arange(to_epoch_end, steps + 1, job.steps_per_epoch)
        real_rows = _real_rows(batches, capacity, slice(to_pass_end - 1, None, batches.count))

        if plan.delivery == "full batch":
            data = _full_batch(job, job.data.batch, width)
            indices = np.zeros((len(members), capacity), np.int32)
        else:
            indices = np.zeros((len(members), capacity, width), np.int32)
            _write_orders(orders, batches, first, indices[:, :steps])
            if plan.delivery == "gathered":
                data = _stored(job, job.data.batch, plan.stored_rows)
            else:
                data = _streamed(job, plan, take(job.data.batch, indices.reshape(-1, width)))
                indices = np.arange(len(members) * capacity, dtype=np.int32).reshape(-1, capacity)
        return Chunk(data, _by_member(indices), real_rows, plan.delivery, width, first, steps, ends.tolist())

    return feed


def _real_rows(batches: Batching, capacity: int, last_steps: Any) -> np.ndarray | None:
    if not batches.padded:
        return None
    counts = np.full(capacity, batches.size, np.int32)
    counts[last_steps] = batches.last_size
    return counts


def _by_member(indices: np.ndarray) -> np.ndarray:
    """Only a stack of members has an axis for them."""
    return indices[0] if len(indices) == 1 else indices


def _row_order(job: Job) -> Callable[[Batching, int, np.ndarray], None]:
    """A function that fills an array of `(steps, rows)` with the job's batches from some step on."""
    assert job.rows is not None
    rows, seed = job.rows, int(job.constants.seed)
    shuffles = job.options.shuffle and job.batch_size < len(rows)
    block_passes = max(1, _SHUFFLED_AT_ONCE // len(rows))

    @functools.lru_cache(1)
    def block(batches: Batching, number: int) -> np.ndarray:
        passes = np.empty((block_passes, len(rows)), np.intp)  # the type that NumPy shuffles fastest
        passes[:] = rows
        if shuffles:
            np.random.default_rng([seed, 0, number]).permuted(passes, axis=1, out=passes)
        return batches.arrange(passes.astype(np.int32)).reshape(-1, batches.width)

    def write(batches: Batching, first: int, order: np.ndarray) -> None:
        step = job.batches_before + first
        while len(order):
            number, offset = divmod(step, block_passes * batches.count)
            part = block(batches, number if shuffles else 0)[offset : offset + len(order)]
            order[: len(part)] = part[:, : order.shape[1]]
            order, step = order[len(part) :], step + len(part)

    return write


def _write_orders(orders: list[Callable[..., None]], batches: Batching, first: int, out: np.ndarray) -> None:
    def write(member: int) -> None:
        orders[member](batches, first, out[member])

    if len(orders) > 1 and len(orders) * batches.rows >= _THREADED_ROWS:
        with ThreadPoolExecutor() as pool:  # NumPy shuffles without the interpreter's lock
            list(pool.map(write, range(len(orders))))
    else:
        for member in range(len(orders)):
            write(member)


def validation_chunks(members: Sequence[Job], plan: Plan) -> list[Chunk]:
    """The validation batches on the device: one chunk, and another for a last batch of another width."""
    job, batches = members[0], plan.validation_batches
    if batches is None:
        return []
    data, place = job.validation or job.data, job.options.devices.place
    if data.indivisible or job.data.indivisible:
        indices = _by_member(np.zeros((len(members), 1), np.int32))
        return [Chunk(_full_batch(job, data.batch, len(data)), place(indices), None, "full batch", len(data))]
    rows = [np.arange(len(data)) if member.held_rows is None else member.held_rows for member in members]
    order = batches.arrange(np.array(rows, np.int32))
    parts = [order]
    if batches.last_width != batches.width:
        parts = [order[:, :-1], order[:, -1:, : batches.last_width]]
    stored = _stored(job, data.batch, plan.stored_validation_rows)
    real_rows = place(_real_rows(batches, batches.count, -1))
    return [Chunk(stored, place(_by_member(part)), real_rows, "gathered", part.shape[-1]) for part in parts]


def _full_batch(job: Job, data: Batch, width: int) -> Batch:
    """All the data as one batch on the device."""

    def send() -> Batch:
        padded = data if width == rows_of(data) else take(data, pad_rows(np.arange(rows_of(data)), width))
        return job.options.devices.place(padded)

    return job.shared.get(("full batch", id(data), width), send)


def _stored(job: Job, data: Batch, rows: int) -> Batch:
    """The data on the device, with unused rows after it. A sweep sends each array only once."""

    def send(array: np.ndarray) -> Array:
        shape = with_rows(array, rows)
        longer = aligned_zeros(shape.shape, shape.dtype)
        with np.errstate(over="ignore"):  # masked positions may hold anything
            longer[: len(array)] = array
        return job.options.devices.place(longer)

    return jax.tree.map(lambda a: job.shared.get(("stored", id(a), rows), functools.partial(send, a)), data)


def _streamed(job: Job, plan: Plan, batches: Batch) -> Batch:
    """Arrays of `(batches, rows, ...)` on the devices, each of which gets just its own rows if it can."""
    devices = job.options.devices
    widths = {array.shape[1] for array in jax.tree.leaves(batches)}
    if plan.members > 1 or devices.count == 1 or len(widths) > 1:
        return devices.place(batches)
    # Only an axis that divides evenly can be sent in parts. `Chunk.batch` cuts the extra rows off again.
    extra = [(0, 0), (0, -widths.pop() % devices.count)]
    return devices.place(jax.tree.map(lambda a: np.pad(a, extra + [(0, 0)] * (a.ndim - 2)), batches), axis=1)


@dataclass(frozen=True)
class _SourceBatch:
    """A source's batch, with what padding it needs to know.

    Attributes:
        index, last: its number in its pass, and whether it ends that pass.
        widest: the most rows of any batch so far.
        first: the first batch of its pass, from which padding rows come.
    """

    batch: Batch
    index: int
    last: bool
    widest: int
    first: Batch


class SourceFeed:
    """A `Feed` of a source's batches, which are copied into one buffer for as long as their shapes agree.

    Args:
        skipped: how many batches of the first pass have been trained on already.
    """

    def __init__(self, job: Job, skipped: int) -> None:
        self._job, self._batches = job, self._read(job, skipped)
        self._statistics = walk.uses_batch_statistics(job.net)
        self._waiting: _SourceBatch | None = None

    def __call__(self, plan: Plan, first: int, steps: int, epochs: int) -> Chunk:
        epoch_steps = self._job.options.steps_per_epoch
        if epoch_steps:
            steps = min(steps, epoch_steps - first % epoch_steps)
        item, self._waiting = self._waiting or next(self._batches), None
        batch = self._padded(item, plan)
        shapes, capacity, taken = spec(batch), plan.source_steps(batch), 0
        buffer = jax.tree.map(lambda s: np.zeros((capacity, *s.shape), s.dtype), shapes)
        real_rows = np.zeros(capacity, np.int32)
        while True:
            for rows, values in zip(jax.tree.leaves(buffer), jax.tree.leaves(batch), strict=True):
                rows[taken] = values
            real_rows[taken] = rows_of(item.batch)
            taken += 1
            if item.last or taken == min(steps, capacity):
                break
            following = next(self._batches)
            if spec(batch := self._padded(following, plan)) != shapes:
                self._waiting = following
                break
            item = following
        indices = _by_member(np.tile(np.arange(capacity, dtype=np.int32), (plan.members, 1)))
        ends_epoch = (first + taken) % epoch_steps == 0 if epoch_steps else item.last
        return Chunk(
            data=_streamed(self._job, plan, buffer),
            indices=indices,
            real_rows=real_rows if plan.pads else None,
            delivery="streamed",
            width=rows_of(shapes),
            first=first,
            steps=taken,
            ends=[taken] if ends_epoch else [],
            position=0 if item.last else item.index + 1,
        )

    def _padded(self, item: _SourceBatch, plan: Plan) -> Batch:
        batch, rows = item.batch, rows_of(item.batch)
        if not plan.pads or is_ragged(batch):
            return batch
        width = for_short_batch(rows, item.widest, plan.training_functions, self._statistics, item.last)
        if width == rows:
            return batch
        donor = item.first if with_rows(item.first, 1) == with_rows(batch, 1) else batch
        first_rows = np.arange(min(rows_of(donor), width - rows))
        return concatenated([batch, take(donor, pad_rows(first_rows, width - rows))])

    @staticmethod
    def _read(job: Job, skipped: int) -> Iterator[_SourceBatch]:
        widest = 0
        while True:
            first = None
            # A source may reuse its buffer, and each batch is held while the next is read.
            copies = (jax.tree.map(np.array, batch) for batch in job.data.batches())
            for index, (batch, following) in enumerate(itertools.pairwise(itertools.chain(copies, [None]))):
                assert batch is not None
                first, widest = first or batch, max(widest, rows_of(batch))
                if index >= skipped or following is None:
                    yield _SourceBatch(batch, index, following is None, widest, first)
            skipped = 0
