"""Running the groups of a sweep: on a CPU, one on each core."""

import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxnet.kernel.threads import sharing_cores
from jaxnet.runtime.device import core_count, on_cpu
from jaxnet.training.loop.control import Control
from jaxnet.training.loop.loop import Loop
from jaxnet.training.options import LoopOptions
from jaxnet.training.run import Run
from jaxnet.training.sweeps.groups import Job, Place


def file_name(number: int) -> str:
    return f"group-{number}.safetensors"


def train_all(jobs: list[Job], options: LoopOptions, control: Control, finished: dict[Place, Run]) -> None:
    """Put each member's run in `finished`, as far as it gets."""

    def train(number: int, job: Job, workers: int) -> None:
        if job.trainer.devices.gather([control.signals.stop.is_set()]).any():
            return
        members = list(job.members.values())
        checkpoint = control.checkpoint(job.trainer, members, file_name(number))
        loop = Loop(job.trainer, members, {}, options, checkpoint, raises=False)
        turns, now = math.ceil((len(jobs) - number) / workers), time.monotonic()
        try:
            loop.train(now + (control.deadline - now) / turns, control.progress, control.signals)
        finally:
            finished.update(zip(job.members, loop.runs(), strict=True))

    control.progress.expect(sum(job.trainer.epochs * len(job.members) for job in jobs))
    try:
        for data, numbered in itertools.groupby(enumerate(jobs), lambda item: item[1].trainer.data):
            _run_together(train, together := list(numbered), options, control)
            data.on_device.clear()
            for _, job in together:
                job.trainer.batching.release()
    except KeyboardInterrupt:
        control.signals.stop.set()


def _run_together(
    train: Callable[[int, Job, int], None],
    jobs: list[tuple[int, Job]],
    options: LoopOptions,
    control: Control,
) -> None:
    """Train groups that share their data."""
    trainer, _, room = jobs[0][1]
    workers = min(len(jobs), core_count(), max(1, room // trainer.size))
    with ThreadPoolExecutor(workers) as pool:
        # The user's callbacks and sources may not suit threads; `with jax.enable_x64()` holds in one only.
        plain = (
            on_cpu() and trainer.devices.mesh is None and not options.callbacks and not trainer.data.streams
        )
        if workers == 1 or not plain or pool.submit(lambda: jax.config.values).result() != jax.config.values:
            for number, job in jobs:
                train(number, job, 1)
            return
        _ = trainer.batching.resident, trainer.batching.held  # made once, before the threads ask for them
        for _, job in jobs:
            job.trainer.one_thread = True
        try:
            with sharing_cores(workers):
                for future in [pool.submit(train, number, job, workers) for number, job in jobs]:
                    future.result()
        except BaseException:
            control.signals.stop.set()
            raise
