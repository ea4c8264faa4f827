"""The loops that run on the device. The host knows three calls of them: `start`, `advance` and `weights`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxnet.core.arrays import on_host
from jaxnet.core.context import LAST_STEP
from jaxnet.core.layer import Weights
from jaxnet.core.paths import Tree
from jaxnet.gradients.objective import Totals, validation_key
from jaxnet.kernel import replicas
from jaxnet.runtime.batching import is_brief
from jaxnet.runtime.device import on_cpu
from jaxnet.runtime.faults import all_finite
from jaxnet.runtime.programs import Program
from jaxnet.training.devices import Devices
from jaxnet.training.evaluate import Scorer, epoch_scores
from jaxnet.training.feeds import Chunk, validation_chunks
from jaxnet.training.history import Curves
from jaxnet.training.job import AnyStep, Job
from jaxnet.training.microbatches import accumulated_gradient, replica_gradient
from jaxnet.training.plan import Plan
from jaxnet.training.recipe import NEUTRAL
from jaxnet.training.step import Constants, GradientStep, TrainState


class Log(NamedTuple):
    """What some steps report. On the host, each array has a first axis of members.

    Attributes:
        totals: those of each step.
        finite: whether the weights are finite after the last.
        validation, weights: the validation totals and the weights at each epoch's end, if they are recorded.
        scores: the history's entries that are taken at each epoch's end. The host fills them in.
    """

    totals: Totals
    finite: Any
    validation: Totals | None = None
    weights: Weights | None = None
    scores: Curves | None = None


class Compiled:
    """A group of jobs, compiled as the plan says. It holds no state of training."""

    def __init__(self, jobs: Sequence[Job], plan: Plan) -> None:
        self.jobs, self.plan, self._devices = jobs, plan, jobs[0].options.devices
        self._members = stacked_members(jobs, plan)
        self._constants = self._devices.stack(_with_one_structure([job.constants for job in self._members]))
        self._scorers: dict[int, Scorer] = {}

    def start(self, states: list[TrainState], resumed: bool = False) -> TrainState:
        """The group's state on the devices, from each job's. Those of a checkpoint are complete already."""
        state = self._devices.stack(states + states[-1:] * (self.plan.members - len(states)), weights=True)
        return state if resumed else self._program(_start)(state, self._constants)[0]

    def advance(self, state: TrainState, chunk: Chunk) -> tuple[TrainState, Callable[[], Log]]:
        """Set a chunk's steps going. Gives the state after them, and a function that waits for their log."""
        run = self._advance_in_one_call if on_cpu() else self._advance_in_blocks
        state, step_logs, epoch_logs = run(state, chunk)

        def wait() -> Log:
            stepped = self._joined(step_logs)
            ended = self._joined(epoch_logs) if epoch_logs else Log({}, None)
            scores = self._scores(state, ended.validation) if chunk.ends else {}
            finite = self._on_host(step_logs[-1][1].finite)
            return Log(stepped.totals, finite, ended.validation, ended.weights, scores)

        return state, wait

    def weights(self, state: TrainState, index: int) -> Weights:
        """The weights of one job's model."""
        return self.jobs[index].step.weights(self._devices.unstack(state, index, self.plan.members))

    # Each of the next two gives the state and two lists of logs, each with the steps or epochs that it holds.

    def _advance_in_one_call(self, state: TrainState, chunk: Chunk) -> tuple[TrainState, list, list]:
        """For a CPU, where a loop may take its length from an argument."""
        plan, ends = self.plan, chunk.ends if self.plan.epochs_per_call else []
        cuts = np.zeros(plan.epochs_per_call + 2, np.int32)
        used = np.unique([0, *ends, chunk.steps])
        cuts[: len(used)] = used
        validation = self._validation if plan.epochs_per_call else []
        arrays = state, self._constants, chunk, validation, _step_count(chunk), cuts, np.int32(len(used) - 1)
        program = self._program(
            _advance, one_thread=plan.replicas > 1 or plan.workers > 1, donate=plan.donate
        )
        if plan.replicas > 1 and replicas.can_start():
            arrays = jax.device_put(arrays)
            copies = program.copies(plan.replicas, *arrays, np.int32(0))
            state, log = replicas.run_replicas([partial(copy, *arrays) for copy in copies])
        else:
            state, log = program(*arrays, None)
        if ends:
            epoch_logs = [(len(ends), log._replace(totals={}))]
        else:
            epoch_logs = [(1, self._end_epoch(state))] if chunk.ends and self._validation else []
        return state, [(chunk.steps, Log(log.totals, log.finite))], epoch_logs

    def _advance_in_blocks(self, state: TrainState, chunk: Chunk) -> tuple[TrainState, list, list]:
        """For an accelerator, which after each step of a loop of unknown length would wait for the host."""
        ends = chunk.ends if self.plan.epochs_per_call or self._validation else []
        indices, real_rows = self._devices.place((chunk.indices, chunk.real_rows))
        placed = replace(chunk, indices=indices, real_rows=real_rows)
        program = self._program(_advance_block, donate=self.plan.donate)
        step_logs, epoch_logs, done = [], [], 0
        for cut in np.unique([*ends, chunk.steps]):
            while done < cut:
                count = self.plan.block_steps if cut - done >= self.plan.block_steps else 1
                steps = np.arange(done, done + count, dtype=np.int32)
                state, log = program(state, self._constants, placed, _step_count(chunk), steps)
                step_logs.append((count, log))
                done += count
            if cut in ends:
                epoch_logs.append((1, self._end_epoch(state)))
        return state, step_logs, epoch_logs

    @cached_property
    def _validation(self) -> list[Chunk]:
        return validation_chunks(self._members, self.plan)

    def _end_epoch(self, state: TrainState) -> Log:
        rows = max((chunk.width for chunk in self._validation), default=0) * self.plan.members
        program = self._program(_end_epoch, one_thread=is_brief(self.plan.cost, rows))
        return program(state, self._constants, self._validation)[1]

    def _scores(self, state: TrainState, validation: Totals | None) -> Curves:
        """From the device's validation totals or, for sources and metrics of all the data, batch by batch."""
        first = self.jobs[0]
        if validation is not None:
            with np.errstate(all="ignore"):
                means = first.step.objective.means({name: a.astype(float) for name, a in validation.items()})
            return {f"val_{name}": values for name, values in means.items()}
        if not (first.validates or first.has_overall_metrics):
            return {}
        found, lone = [], self.plan.members == 1
        for index, job in enumerate(self.jobs):
            if index not in self._scorers:
                devices = self._devices if lone else Devices()
                self._scorers[index] = Scorer(job.step.objective, devices, job.options.batch_size)
            weights = job.step.weights(state) if lone else self.weights(state, index)
            found.append(epoch_scores(job, self._scorers[index], weights))
        return {name: np.array([[scores[name]] for scores in found], float) for name in found[0]}

    def _program(
        self, function: Callable[..., Any], one_thread: bool = False, donate: bool = False
    ) -> Program:
        """The groups of a sweep share it, as long as the user's functions compute the same."""
        job, plan = self.jobs[0], self.plan
        code = partial(job.step_at, job) if job.step_at else job.step, plan, self._devices
        fingerprints = tuple(user_function.fingerprint for user_function in plan.user_functions)
        key = function, id(job.data), plan.batches.rows, plan, fingerprints, one_thread, donate
        donated = (0,) if donate else ()
        return job.shared.get(
            key, lambda: Program(_for_group(function), code, one_thread, donate_argnums=donated)
        )

    def _on_host(self, tree: Tree) -> Tree:
        """A program's results with a first axis of jobs."""
        if self.plan.members == 1:
            return jax.tree.map(lambda array: np.asarray(array)[None], tree)
        return jax.tree.map(lambda array: on_host(array)[: len(self.jobs)], tree)

    def _joined(self, logs: list[tuple[int, Log]]) -> Log:
        """The filled part of each log, one after the other."""
        parts = [
            jax.tree.map(lambda array, n=count: array[:, :n], self._on_host(log._replace(finite=None)))
            for count, log in logs
        ]
        return jax.tree.map(lambda *arrays: np.hstack(arrays), *parts)


def stacked_members(jobs: Sequence[Job], plan: Plan) -> list[Job]:
    """A job for each place in a stack. Spare places repeat the last, so that all groups share one program."""
    return [*jobs, *[jobs[-1]] * (plan.members - len(jobs))]


def _with_one_structure(members: list[Constants]) -> list[Constants]:
    """One fold's data may be near 1 where another's is not. It then gets a scaling that changes nothing."""
    known = {path: layer for constants in members for path, layer in constants.scaling.items()}
    neutral = {
        path: {name: np.full_like(values, NEUTRAL[name]) for name, values in layer.items()}
        for path, layer in known.items()
    }
    return [constants._replace(scaling=neutral | constants.scaling) for constants in members]


def _step_count(chunk: Chunk) -> np.uint32:
    return np.uint32(chunk.first % 2**32)


# What follows is traced. Each function is written for one member, and gives a state and a log.


@cache
def _for_group(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function for all members of a call. Devices share a lone member's rows, or else the members."""

    def for_group(code: Any, state: TrainState, constants: Constants, *arrays: Tree) -> Any:
        step, plan, devices = code

        def for_member(row_devices: Devices, state: TrainState, constants: Constants, *arrays: Tree) -> Any:
            own_step = step if isinstance(step, AnyStep) else step(constants.settings)
            return function(own_step, plan, row_devices, state, constants, *arrays)

        if plan.members == 1:
            return devices.constrain(*for_member(devices, state, constants, *arrays))
        axes = jax.tree.map(_member_axes, arrays, is_leaf=lambda part: isinstance(part, Chunk))
        for_all = jax.vmap(partial(for_member, Devices()), (0, 0, *axes))
        results = for_all(*devices.shard_rows((state, constants)), *arrays)
        return devices.constrain(*devices.shard_rows(results))

    return for_group


def _member_axes(argument: Any) -> Any:
    """Beside its state and constants, all that a member has of its own is its order of rows."""
    return replace(argument, data=None, indices=0, real_rows=None) if isinstance(argument, Chunk) else None


def _start(
    step: AnyStep, plan: Plan, devices: Devices, state: TrainState, constants: Constants
) -> tuple[TrainState, None]:
    """The first state. It shares no memory with the caller's arrays, so the loop may overwrite it."""
    state = step.start(state, constants)
    # A weakly typed scalar would come back from the loop as a strong one, and compile it again.
    return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), state), None


def _advance(
    step: AnyStep,
    plan: Plan,
    devices: Devices,
    state: TrainState,
    constants: Constants,
    chunk: Chunk,
    validation: list[Chunk],
    first: Array,
    cuts: Int[Array, " cuts"],
    segments: Array,
    rank: Array | None,
) -> tuple[TrainState, Log]:
    """Take a chunk's steps, and score the validation data at each epoch's end among them.

    The number of steps is an argument, so that no grouping of them causes a compilation or changes a result.

    Args:
        first: how many steps came before this chunk.
        cuts, segments: the steps that bound the segments, and how many there are. Each may end an epoch.
        rank: which replica this is, if there are several.
    """
    one_step = _one_step(step, plan, devices, constants, chunk, first, rank)
    # One array for all totals, as a tiny step would spend much of its time on writing several.
    shapes, names = jax.tree.flatten(one_step.eval_shape(state, jnp.int32(0))[1])
    totals = jnp.zeros((len(chunk.indices), len(shapes)), jnp.result_type(*shapes))

    def take_step(index: Array, loop: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, new = one_step(loop[0], jnp.int32(index))
        return state, _record(loop[1], jnp.stack(jax.tree.leaves(new)), index)

    if not plan.epochs_per_call:
        state, totals = lax.fori_loop(0, cuts[1], take_step, (state, totals))
        return state, Log(names.unflatten(totals.T), _is_finite(state))

    score = jax.jit(partial(_epoch_log, step, plan, devices, validation), inline=True)

    def take_segment(index: Array, loop: Tree) -> Tree:
        (state, totals), epochs = lax.fori_loop(cuts[index], cuts[index + 1], take_step, loop[0]), loop[1]
        return (state, totals), jax.tree.map(lambda log, new: _record(log, new, index), epochs, score(state))

    room = jax.tree.map(
        lambda s: jnp.zeros((plan.epochs_per_call, *s.shape), s.dtype), score.eval_shape(state)
    )
    (state, totals), epochs = lax.fori_loop(0, segments, take_segment, ((state, totals), room))
    return state, epochs._replace(totals=names.unflatten(totals.T), finite=_is_finite(state))


def _advance_block(
    step: AnyStep,
    plan: Plan,
    devices: Devices,
    state: TrainState,
    constants: Constants,
    chunk: Chunk,
    first: Array,
    steps: Int[Array, " steps"],
) -> tuple[TrainState, Log]:
    """Take these steps of a chunk, whose number is fixed when it is compiled."""
    one_step = _one_step(step, plan, devices, constants, chunk, first, None)
    if len(steps) == 1:
        state, totals = one_step(state, steps[0])
        totals = jax.tree.map(lambda total: total[None], totals)
    else:
        state, totals = lax.scan(one_step, state, steps)
    return state, Log(totals, _is_finite(state))


def _end_epoch(
    step: AnyStep, plan: Plan, devices: Devices, state: TrainState, _: Constants, validation: list[Chunk]
) -> tuple[None, Log]:
    """An epoch's end in a call of its own."""
    return None, jax.tree.map(lambda array: array[None], _epoch_log(step, plan, devices, validation, state))


def _one_step(
    step: AnyStep, plan: Plan, devices: Devices, constants: Constants, chunk: Chunk, first: Array, rank: Any
) -> Any:
    """The function `(state, index) -> (state, totals)`. It is jitted so that it is traced only once."""
    update, base_key = step, constants.key()
    if isinstance(step, GradientStep):
        update = replace(step, objective=replace(step.objective, manual=plan.manual))
        if plan.microbatches > 1:
            in_turn = partial(accumulated_gradient, plan, devices)
            shared_out = in_turn if rank is None else partial(replica_gradient, plan, step.frozen, rank)
            update = partial(update, take_gradient=shared_out, take_loss=in_turn)

    @jax.jit
    def one_step(state: TrainState, index: Array) -> tuple[TrainState, Totals]:
        number = constants.steps_before + first + index.astype(first.dtype)
        key = jax.random.fold_in(base_key, number)
        number = jnp.minimum(number, LAST_STEP).astype(jnp.int32)
        batch, row_mask = chunk.batch(index)
        state, totals = update(state, constants, devices.shard_rows(batch), row_mask, key, number)
        return state, _as_floats(totals)

    return one_step


def _epoch_log(
    step: AnyStep, plan: Plan, devices: Devices, validation: list[Chunk], state: TrainState
) -> Log:
    weights, parts = step.weights(state), []

    def score(chunk: Chunk, index: Array) -> Totals:
        batch, row_mask = chunk.batch(index)
        return step.objective.evaluated(*weights, devices.shard_rows(batch), row_mask, validation_key())[0]

    for chunk in validation:
        if len(chunk.indices) == 1:
            parts.append(score(chunk, jnp.int32(0)))
        else:
            each = lax.map(partial(score, chunk), jnp.arange(len(chunk.indices)))
            parts.append(jax.tree.map(jnp.sum, each))
    totals = _as_floats(jax.tree.map(lambda *values: sum(values), *parts)) if parts else None
    return Log({}, None, totals, weights if plan.records_weights else None)


def _as_floats(totals: Totals) -> Totals:
    return jax.tree.map(lambda total: jnp.asarray(total * 1.0), totals)


def _is_finite(state: TrainState) -> Bool[Array, ""]:
    return all_finite((state.params, state.state) if state.params else state.optimizer)


def _record(log: Array, row: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(log, row.astype(log.dtype), index, 0, allow_negative_indices=False)
