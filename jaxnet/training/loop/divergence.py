"""After NaN or infinity: finding where it began, and the last good weights."""

import bisect
import contextlib
import tempfile
import time
import weakref
from collections.abc import Callable
from functools import cache
from typing import IO, NamedTuple

import jax
import numpy as np

from jaxnet.core import paths, walk
from jaxnet.core.arrays import floats, on_host
from jaxnet.core.layer import Context
from jaxnet.runtime.faults import first_fault
from jaxnet.training.data.feeds import Chunk
from jaxnet.training.step.carry import Carry, Weights
from jaxnet.training.step.program import draw
from jaxnet.training.step.step import GradientStep
from jaxnet.training.trainer import Group, Trainer

_MEND = (
    "Lower the learning rate, clip gradients or scale the inputs. "
    "This error's run.model has the last good weights"
)
_OVERHEAD = 0.03


class Stretch(NamedTuple):
    """A chunk of steps with the carry that it started from."""

    carry: Carry
    chunk: Chunk


class Fault(NamedTuple):
    """What went wrong, and the weights after the last `steps` steps that can be trusted."""

    message: str
    weights: Weights
    steps: int


def locate(trainer: Trainer, group: Group, recent: list[Stretch], finite_losses: int) -> Fault:
    """Replay a lone member whose latest chunk went wrong after this many steps with a finite loss."""
    latest = recent[-1].chunk

    @cache
    def after(step: int) -> Carry:
        carry, chunk = recent[-1] if step >= latest.first else recent[0]
        steps = step - chunk.first
        return trainer.advance(carry, group, chunk._replace(steps=steps, ends=chunk.ends[:0]))[0]

    step = latest.first + finite_losses
    if not _bad_arrays(trainer, after(step)):
        blame = _blame_output(trainer, group, after(step), latest, step)
        cause = f"the loss is not finite in step {step + 1}{blame}"
        good = max(step - 1, recent[0].chunk.first)
    else:
        first_bad = bisect.bisect(
            range(latest.first, step), False, key=lambda s: bool(_bad_arrays(trainer, after(s)))
        )
        good = max(latest.first + first_bad - 1, latest.first)
        cause = f"step {good + 1} left {_bad_arrays(trainer, after(good + 1))} not finite"
    weights = trainer.code.at(group.members[0].varied).weights(trainer.carry_of(after(good), 0))
    return Fault(f"training diverged: {cause}. {_MEND}", weights, good)


def _blame_output(trainer: Trainer, group: Group, carry: Carry, chunk: Chunk, step: int) -> str:
    if not isinstance(trainer.step, GradientStep):
        return ""
    number, index = group.members[0].earlier.steps + step, step - chunk.first
    key = jax.random.fold_in(jax.tree.map(on_host, group.traits).key(), number)
    batch, _ = draw(jax.device_put(jax.tree.map(on_host, chunk.data)), chunk.order[0, index], trainer.layout)
    batch, (params, state) = trainer.step.augmented(batch, key), jax.tree.map(on_host, carry[:2])
    return ": " + first_fault(
        trainer.data.objective.net, params, state, batch.x, Context(True, key, batch.mask)
    )


def _bad_arrays(trainer: Trainer, carry: Carry) -> str:
    """Words for the arrays that are not finite, if there are any."""
    arrays = paths.flatten(floats(carry.params or carry.optimizer)) | paths.flatten(floats(carry.state))
    bad = [path for path, leaf in arrays.items() if not np.isfinite(on_host(leaf)).all()]
    order = {path: index for index, (path, _) in enumerate(walk.nodes(trainer.data.objective.net))}
    bad.sort(key=lambda path: max(order.get(node, -1) for node in paths.ancestors(path)))
    return "".join(f"'{path}'" for path in bad[:1]) + (
        f" and {len(bad) - 1} later arrays" if len(bad) > 1 else ""
    )


class Reserve:
    """Good weights for a loop that overwrites its own, kept in temporary files so that they take no memory.

    Weights count as good once the step after them has had a finite loss.

    Args:
        first: gives each member's first weights.
    """

    def __init__(self, first: Callable[[int], Weights], step: int) -> None:
        self._good: tuple[int, Callable[[int], Weights]] = step, first
        self._offered, self._next_time = self._good, 0.0

    def offer(self, step: int, weights: Callable[[], list[Weights]], agree: Callable[[bool], bool]) -> None:
        """After a chunk with finite losses, which ended at this step."""
        self._good, started = self._offered, time.monotonic()
        if agree(started >= self._next_time):
            with contextlib.suppress(OSError):  # a full disk leaves the older ones
                files = [*map(_spilled, weights())]
                self._offered = step, lambda member: files[member]()
            self._next_time = started + (time.monotonic() - started) / _OVERHEAD

    def fault(self, member: int, step: int, loss_is_finite: bool) -> Fault:
        cause = f"the {'weights are' if loss_is_finite else 'loss is'} not finite in step {step + 1}"
        return Fault(f"training diverged: {cause}. {_MEND}", self._good[1](member), self._good[0])


def _spilled(weights: Weights) -> Callable[[], Weights]:
    file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    leaves, structure = jax.tree.flatten(weights)
    kinds = [(leaf.shape, leaf.dtype) for leaf in leaves]

    def read() -> Weights:
        file.seek(0)
        return structure.unflatten(
            np.fromfile(file, dtype, np.prod(shape, dtype=int)).reshape(shape) for shape, dtype in kinds
        )

    weakref.finalize(read, file.close)
    for leaf in leaves:
        on_host(leaf).tofile(file)
    return read
