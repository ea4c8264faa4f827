"""Every choice about speed and memory, made once by `make_plan`. None changes a result beyond rounding.

The rules read shapes, traces and the number of cores, never a clock, so that results repeat. A plan is never
changed: when what it was made from changes, `make_plan` is called again.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import jax
import numpy as np

from jaxnet.core import walk
from jaxnet.core.arrays import spec, with_rows
from jaxnet.core.config import NOT_COMPILED, Config
from jaxnet.core.operations import Reach
from jaxnet.gradients.objective import Batch, rows_of
from jaxnet.kernel import replicas
from jaxnet.runtime import batching
from jaxnet.runtime.batching import Batching
from jaxnet.runtime.cost import Cost
from jaxnet.runtime.device import on_cpu
from jaxnet.runtime.user_code import UserFunction, can_split
from jaxnet.training.job import AnyStep, Job
from jaxnet.training.step import GradientStep

Delivery = Literal["gathered", "full batch", "streamed"]
"""Whether a step gathers its rows from data on the device, takes all of that, or is sent them by the host."""

_LARGE_BYTES = 2**25  # of weights, from where on the state is overwritten and no copy of it is kept
_CPU_MEMORY = 2**33

# Each microbatch reads all the weights and writes their gradients, so its forward pass needs this much work
# for each weight. A replica needs less while its own copy of the weights stays in its core's cache.
_FLOPS_PER_WEIGHT, _FLOPS_PER_CACHED_WEIGHT, _CACHED_WEIGHTS = 600, 100, 2**19
_MICROBATCH_FLOPS = 4e6
_MICROBATCH_BYTES = 2**25  # of intermediate values, which then stay in the last-level cache
_REPLICATED_WEIGHTS = 2**23  # in all replicas together
_STACKED_FLOPS = 4e5  # a CPU gains from stacking members only while their steps cannot fill its vectors

_SHORT_EPOCH_FLOPS = 4e9  # below this, returning to Python after every epoch would show
_MOST_EPOCHS, _RECORDED_BYTES = 1024, 2**22
_MOST_STEPS, _MOST_SOURCE_STEPS, _BUFFER_BYTES = 2**14, 256, 2**23
_BLOCK_STEPS, _BLOCK_FLOPS = 64, 1e10  # an accelerator takes steps that are shorter than a call in blocks
# XLA compiles a tiny loop as one CPU kernel, five times as fast, only if its data and row numbers are small.
_ONE_KERNEL_BYTES, _ROW_NUMBERS = 3 * 2**14, 60_000


def _for_the_host() -> Any:
    """A field that no compiled code reads, so that plans which differ in it still share their programs."""
    return field(metadata=NOT_COMPILED, compare=False)


@dataclass(frozen=True)
class Plan(Config):
    """How a job is run.

    Attributes:
        members: how many jobs of a sweep each call trains, stacked along a first axis.
        manual: whether gradients come from the hand-written backward passes.
        microbatches: how many parts of a batch go through the network by themselves.
        replicas: how many of the CPU's cores share those parts, each running its own copy of the loop.
        indexed_units: the units whose result depends on a row's place in its batch, as a random draw does.
        epochs_per_call: how many epochs' ends the compiled loop can score. With 0 it stops at each.
        records_weights: whether it also records the weights there, for early stopping.
        batches: those of an epoch. For a source they describe its first batch.
        pads: whether any batch may get padding rows.
        validation_batches: None unless validation runs on data that stays on the device.
        stored_rows, stored_validation_rows: the rows of the data on the device, unused ones included.
        steps_per_call: the most steps of one call on arrays.
        block_steps: on an accelerator, the fixed number of steps that are queued as one.
        donate: whether each call overwrites the state that it is given.
        workers: how many groups of a sweep train at the same time, each in a thread.
        step_flops: about what one step costs, for all its members.
        widths: the widths of batch for which the user's functions were traced.
        training_functions, validation_functions: the user's functions, as they were for this plan.
    """

    members: int
    manual: bool
    microbatches: int
    replicas: int
    indexed_units: frozenset[str]
    epochs_per_call: int
    records_weights: bool

    batches: Batching = _for_the_host()
    pads: bool = _for_the_host()
    delivery: Delivery = _for_the_host()
    validation_batches: Batching | None = _for_the_host()
    stored_rows: int = _for_the_host()
    stored_validation_rows: int = _for_the_host()
    steps_per_call: int = _for_the_host()
    block_steps: int = _for_the_host()
    donate: bool = _for_the_host()
    workers: int = _for_the_host()
    cost: Cost = _for_the_host()
    step_flops: float = _for_the_host()
    widths: frozenset[int] = _for_the_host()
    training_functions: Sequence[UserFunction] = _for_the_host()
    validation_functions: Sequence[UserFunction] = _for_the_host()

    @property
    def user_functions(self) -> list[UserFunction]:
        return [*self.training_functions, *self.validation_functions]

    def source_steps(self, batch: Batch) -> int:
        """The most steps of one call on a source's batches of this shape."""
        return min(max(_BUFFER_BYTES // _bytes(batch), 1), _MOST_SOURCE_STEPS)


def make_plan(
    job: Job,
    *,
    alike: int = 1,
    sweep_size: int = 1,
    threads: int = 1,
    members: int | None = None,
    widths: Collection[int] = (),
) -> Plan:
    """The plan for a job, and for any members of a sweep that differ from it in numbers alone.

    Args:
        alike, sweep_size: how many such members there are, and how many of all kinds.
        threads: how many groups of a sweep the machine can train at the same time.
        members: how many each call is to train, if that is settled already.
        widths: those of a source's later batches.
    """
    step, options, batch = job.step, job.options, job.batch_shapes
    training = _as_compiled(job, lambda step: step.user_functions(job.shapes, batch))
    validation = _as_compiled(job, partial(_validation_functions, job))
    for function in training + validation:
        function.require_pure()
    effects = any(function.has_effects for function in training + validation)
    cost = step.cost(job.shapes, batch)
    member_flops = 3 * cost.flops * job.batch_size + 25 * job.shapes.weight_bytes

    threads = 1 if effects or not _suits_threads(job) else threads
    room = _members_that_fit(job, cost)
    if members is None:
        # Spare places in a stack repeat a member, and would repeat its effects.
        most = 1 if effects else _most_members(job, member_flops, room, math.ceil(sweep_size / threads))
        members = math.ceil(alike / math.ceil(alike / most))  # the fewest groups, all of one size
    workers = max(1, min(threads, math.ceil(sweep_size / members), room // members))
    donate = job.shapes.weight_bytes * members >= _LARGE_BYTES

    batches, pads = _training_batches(job, cost, training)
    widths = frozenset({batches.size, batches.width, batches.last_width, *widths})
    may_replicate = members == workers == 1 and not (donate or effects)
    microbatches, replica_count = _split(job, cost, training, widths, may_replicate)

    validation_batches = _validation_batches(job, cost, validation, members)
    epochs_per_call = 0 if effects or donate else _epochs_per_call(job, cost, batches, members)
    return Plan(
        members=members,
        manual=step.objective.stays_manual(training),
        microbatches=microbatches,
        replicas=replica_count,
        indexed_units=_indexed_units(job, training, widths) if options.accumulate > 1 else frozenset(),
        epochs_per_call=epochs_per_call,
        records_weights=bool(epochs_per_call and options.patience),
        batches=batches,
        pads=pads,
        delivery=_delivery(job),
        validation_batches=validation_batches,
        stored_rows=_stored_rows(job.data.batch),
        stored_validation_rows=_stored_rows((job.validation or job.data).batch),
        steps_per_call=_steps_per_call(job, batches.width * members),
        block_steps=_block_steps(job, members * member_flops),
        donate=donate,
        workers=workers,
        cost=cost,
        step_flops=members * member_flops,
        widths=widths,
        training_functions=training,
        validation_functions=validation,
    )


def _as_compiled(job: Job, functions_of: Callable[[AnyStep], list[UserFunction]]) -> list[UserFunction]:
    """The user's functions with a sweep's numbers as arrays. A plain 0 could hide what it multiplies."""
    functions = functions_of(job.step)
    if not (functions and job.step_at):
        return functions
    names, arrays = {function.name for function in functions}, jax.device_put(job.numbers)
    return [function for function in functions_of(job.step_at(job, arrays)) if function.name in names]


def _validation_functions(job: Job, step: AnyStep) -> list[UserFunction]:
    if not (job.validates or job.has_overall_metrics):
        return []
    if job.validation is None:
        batch = job.batch_shapes
    elif job.validation.source or job.validation.indivisible:
        batch = spec(job.validation.batch)
    else:
        batch = with_rows(job.validation.batch, min(job.batch_size, len(job.validation)))
    return step.objective.user_functions(*job.data.checker.weights, batch, train=False)


# Padding. `runtime/batching.py` has the rules.


def _training_batches(job: Job, cost: Cost, functions: list[UserFunction]) -> tuple[Batching, bool]:
    """The batches of an epoch, and whether any may be padded."""
    size = job.batch_size
    rows = size if job.rows is None or job.data.indivisible else len(job.rows)
    # A user's own step gets no mask of rows, so it could not tell padding rows from real ones.
    if job.data.indivisible or not isinstance(job.step, GradientStep):
        return batching.unpadded(rows, size), False
    statistics = walk.uses_batch_statistics(job.net)
    if job.data.source:  # its later sizes are not known yet, and `SourceFeed` asks about each
        pads = batching.for_short_batch(size, size + 1, functions, statistics, last=True) > size
        return batching.unpadded(rows), pads
    batches = batching.for_training(rows, job.options.batch_size, cost, functions, statistics)
    return batches, batches.padded


def _validation_batches(job: Job, cost: Cost, functions: list[UserFunction], members: int) -> Batching | None:
    data = job.validation or job.data
    if not job.validates or not data.in_memory or job.has_overall_metrics:
        return None
    rows = len(data) if job.held_rows is None else len(job.held_rows)
    if data.indivisible or job.data.indivisible:
        return batching.unpadded(rows)
    stacked = Cost(cost.flops, cost.bytes * members)
    return batching.for_evaluation(rows, stacked, functions, job.options.batch_size, in_a_loop=True)


# Microbatches and replicas


def _split(
    job: Job, cost: Cost, functions: list[UserFunction], widths: frozenset[int], may_replicate: bool
) -> tuple[int, int]:
    """The microbatches of a batch, and the replicas that share them."""
    rows = job.batch_size
    if job.options.accumulate > 1:
        return min(job.options.accumulate, rows), 1
    # A layer's state, such as running statistics, would differ from one microbatch to the next.
    if not isinstance(job.step, GradientStep) or job.shapes.state or job.options.devices.mesh:
        return 1, 1
    count = _replica_count(job, cost) if may_replicate else 1
    microbatches = count * _microbatches_per_replica(cost, math.ceil(rows / count))
    if microbatches == 1 or any(function.needs_plain_path for function in functions):
        return 1, 1
    safe = can_split(_in_microbatches(functions), _sizes(widths, microbatches))
    return (microbatches, count) if safe else (1, 1)


def _replica_count(job: Job, cost: Cost) -> int:
    if jax.enable_x64.value or any(array.dtype != np.float32 for array in jax.tree.leaves(job.shapes.params)):
        return 1  # replicas can sum nothing but float32
    per_weight = _FLOPS_PER_CACHED_WEIGHT if cost.weights <= _CACHED_WEIGHTS else _FLOPS_PER_WEIGHT
    most = min(
        _most_microbatches(cost, job.batch_size, per_weight), _REPLICATED_WEIGHTS // max(cost.weights, 1)
    )
    return min(most, replicas.max_replicas()) if most > 1 else 1


def _microbatches_per_replica(cost: Cost, rows: int) -> int:
    """Enough that each one's intermediate values stay in the cache."""
    most = min(_most_microbatches(cost, rows, _FLOPS_PER_WEIGHT), int(rows * cost.bytes / _MICROBATCH_BYTES))
    return max((count for count in range(1, most + 1) if rows % count == 0), default=1)


def _most_microbatches(cost: Cost, rows: int, flops_per_weight: int) -> int:
    most = rows * cost.flops / max(_MICROBATCH_FLOPS, flops_per_weight * cost.weights)
    return min(int(most), rows // 2) if on_cpu() else 1


def _in_microbatches(functions: list[UserFunction]) -> list[UserFunction]:
    """The units, losses and metrics. The batch is split after `augment`, and the rest take no rows."""
    return [function for function in functions if function.rows is not None and function.name != "augment"]


def _sizes(widths: frozenset[int], microbatches: int) -> list[int]:
    """The rows of batches of these widths, and of their microbatches."""
    return [*widths, *(math.ceil(width / microbatches) for width in widths)]


def _indexed_units(job: Job, functions: list[UserFunction], widths: frozenset[int]) -> frozenset[str]:
    """Under `accumulate`, whose microbatches the user asked for: code that would notice them is refused."""
    count, indexed = job.options.accumulate, set()
    for function in _in_microbatches(functions):
        reach = function.reach(_sizes(widths, count))
        if function.needs_plain_path:
            reason = f"{function.name} has effects or a backward rule of its own, which need whole batches"
        elif reach and (reach != Reach.INDEX or function.path is None):
            reason = (
                f"in {function.name} a row's value depends on the other rows of its batch or on their number"
            )
        else:
            indexed |= {function.path} if reach else set()
            continue
        raise ValueError(
            f"accumulate={count} would change the result, since {reason}. Leave accumulate out, and save "
            "memory with jn.Remat or a smaller batch_size"
        )
    return frozenset(indexed)


# Members of a sweep


def _suits_threads(job: Job) -> bool:
    """Whether groups can train at the same time. A user's callbacks and sources may not bear threads."""
    return on_cpu() and not (job.options.devices.mesh or job.options.callbacks or job.reads_a_source)


def _members_that_fit(job: Job, cost: Cost) -> int:
    """In half of the device's memory: old and new weights and moments, gradients, and both passes' values."""
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _CPU_MEMORY)
    return max(1, int(memory / 2 / (10 * job.shapes.weight_bytes + 2 * cost.bytes * job.batch_size)))


def _most_members(job: Job, member_flops: float, room: int, per_thread: int) -> int:
    options = job.options
    if options.devices.shard:
        return 1
    if options.group_size:
        return options.group_size
    if on_cpu() and options.devices.mesh is None and not job.data.source:
        return max(1, min(room, int(_STACKED_FLOPS / member_flops), per_thread))
    return room


# Data on the device, and the length of a call


def _delivery(job: Job) -> Delivery:
    if job.data.source or not (job.data.in_memory or job.data.indivisible):
        return "streamed"
    all_rows = job.batch_size == len(job.data) and job.held_rows is None and not job.options.bootstrap
    return "full batch" if all_rows else "gathered"


def _stored_rows(data: Batch) -> int:
    """A round number of rows, so that data of many lengths shares one compiled program."""
    rows, size = rows_of(data), max(_bytes(data), 1)
    power = 2 ** math.ceil(math.log2(max(rows, 1)))
    if size <= _ONE_KERNEL_BYTES:
        return _ONE_KERNEL_BYTES * rows // size
    if 2 * _ONE_KERNEL_BYTES < size < _BUFFER_BYTES:
        return power
    step = max(power // 8, 1)  # doubling would cost speed or much memory
    return math.ceil(rows / step) * step


def _steps_per_call(job: Job, rows: int) -> int:
    """As many as keep small what the host sends, for steps of so many rows."""
    if _delivery(job) == "streamed":
        steps = _BUFFER_BYTES // max(_bytes(with_rows(job.data.batch, rows)), 1)
    else:
        steps = max(_ROW_NUMBERS // rows, 1024)
    return max(1, min(steps, _MOST_STEPS, 2**24 // rows))


def _epochs_per_call(job: Job, cost: Cost, batches: Batching, members: int) -> int:
    """Short epochs are scored inside the compiled loop, which on tiny data is forty times as fast."""
    validation = job.validation or job.data
    on_device = job.data.in_memory and validation.in_memory and not job.has_overall_metrics
    if not (job.validates or job.options.patience) or not on_device or batches.width != batches.last_width:
        return 0
    held = len(job.validation or ()) if job.held_rows is None else len(job.held_rows)
    rows = batches.rows * job.steps_per_epoch / batches.count
    if (3 * rows + held) * max(cost.flops, cost.bytes * 16) >= _SHORT_EPOCH_FLOPS:
        return 0
    if not job.options.patience:
        return _MOST_EPOCHS
    return max(1, min(_RECORDED_BYTES // (job.shapes.weight_bytes * members), _MOST_EPOCHS))


def _block_steps(job: Job, step_flops: float) -> int:
    steps = 1 if step_flops > _BLOCK_FLOPS else _BLOCK_STEPS
    epoch_is_known = job.options.steps_per_epoch or not job.data.source
    return min(steps, job.steps_per_epoch) if job.validates and epoch_is_known else steps


def _bytes(data: Batch) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(spec(data)))
