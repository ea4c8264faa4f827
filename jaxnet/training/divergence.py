"""After NaN or infinity: finding where it began, and the last good weights."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core import paths, walk
from jaxnet.core.arrays import floats, on_host
from jaxnet.core.layer import Context, Weights
from jaxnet.runtime.faults import first_fault
from jaxnet.runtime.spilling import spilled
from jaxnet.runtime.throttle import Throttle
from jaxnet.training.compiled import Compiled
from jaxnet.training.devices import Devices
from jaxnet.training.feeds import Chunk
from jaxnet.training.job import Job
from jaxnet.training.step import GradientStep, TrainState, augmented

_MEND = (
    "Lower the learning rate, clip gradients or scale the inputs. "
    "This error's run.model has the last good weights"
)


class Fault(NamedTuple):
    """What went wrong, and the weights after the last `steps` steps that can be trusted."""

    message: str
    weights: Weights
    steps: int


def locate(compiled: Compiled, recent: list[tuple[TrainState, Chunk]], finite_steps: int) -> Fault:
    """Replay a lone job whose latest chunk went wrong after this many steps with a finite loss.

    Args:
        recent: the last one or two chunks, each with the state that it began from.
    """
    job, earliest, latest = compiled.jobs[0], recent[0][1], recent[-1][1]

    @cache
    def after(step: int) -> TrainState:
        state, chunk = recent[-1] if step >= latest.first else recent[0]
        return compiled.advance(state, replace(chunk, steps=step - chunk.first, ends=()))[0]

    step = latest.first + finite_steps
    if not _bad_arrays(job, after(step)):
        cause = f"the loss is not finite in step {step + 1}{_blamed_node(job, after(step), latest, step)}"
        good = max(step - 1, earliest.first)
    else:
        steps = range(latest.first, step)
        first_bad = bisect.bisect(steps, False, key=lambda step: bool(_bad_arrays(job, after(step))))
        good = max(latest.first + first_bad - 1, latest.first)
        cause = f"step {good + 1} left {_bad_arrays(job, after(good + 1))} not finite"
    return Fault(f"training diverged: {cause}. {_MEND}", compiled.weights(after(good), 0), good)


def _blamed_node(job: Job, state: TrainState, chunk: Chunk, step: int) -> str:
    if not isinstance(job.step, GradientStep):
        return ""
    key = jax.random.fold_in(job.constants.key(), (int(job.constants.steps_before) + step) % 2**32)
    batch, _ = jax.device_put(jax.tree.map(on_host, chunk)).batch(jnp.int32(step - chunk.first))
    batch = augmented(job.step.augment, batch, key)
    params, layer_state = jax.tree.map(on_host, (state.params, state.state))
    return ": " + first_fault(
        job.data.objective.net, params, layer_state, batch.x, Context(True, key, batch.mask)
    )


def _bad_arrays(job: Job, state: TrainState) -> str:
    """Words for the arrays that are not finite, if there are any."""
    arrays = paths.flatten(floats(state.params or state.optimizer)) | paths.flatten(floats(state.state))
    bad = [path for path, leaf in arrays.items() if not np.isfinite(on_host(leaf)).all()]
    order = {path: index for index, (path, _) in enumerate(walk.nodes(job.net))}
    bad.sort(key=lambda path: max(order.get(node, -1) for node in paths.ancestors(path)))
    if not bad:
        return ""
    return f"'{bad[0]}'" + (f" and {len(bad) - 1} later arrays" if len(bad) > 1 else "")


class Backup:
    """Weights to fall back on, for a loop that overwrites its state and so cannot replay a chunk.

    Weights that are finite may still give a loss that is not. So a copy is only a candidate until the chunk
    after it has had finite losses.

    Args:
        first_weights: draws a member's first weights again, which serve until there is a copy.
    """

    def __init__(self, first_weights: Callable[[int], Weights], devices: Devices) -> None:
        self._good_step, self._good_weights = 0, first_weights
        self._candidate_step, self._candidate_weights = 0, first_weights
        self._devices, self._copying = devices, Throttle()

    def update(self, step: int, weights: Callable[[int], Weights], members: int) -> None:
        """After a chunk with finite losses the candidate is good. If there is time, these are the next."""
        self._good_step, self._good_weights = self._candidate_step, self._candidate_weights
        if self._devices.all_gather([self._copying.due]).any():
            with self._copying.timed():
                copies = [spilled(weights(member)) for member in range(members)]
            self._candidate_step, self._candidate_weights = step, lambda member: copies[member]

    def fault(self, member: int, step: int, loss_is_finite: bool) -> Fault:
        cause = f"the {'weights are' if loss_is_finite else 'loss is'} not finite in step {step + 1}"
        return Fault(f"training diverged: {cause}. {_MEND}", self._good_weights(member), self._good_step)
