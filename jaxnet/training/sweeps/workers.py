"""Running the groups of a sweep: on a CPU, one on each core."""

import itertools
import logging
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jaxnet.runtime.device import on_cpu
from jaxnet.training.group import Group
from jaxnet.training.loop.loop import Control, Loop
from jaxnet.training.loop.progress import Progress
from jaxnet.training.run import Run
from jaxnet.training.step.devices import leads
from jaxnet.training.sweeps.runs import Runs, links
from jaxnet.training.sweeps.sweep import Job, Sweep, room_for


def train_all(sweep: Sweep, deadline: float) -> Runs:
    options, first = sweep.options, sweep.jobs[0].plan
    control = Control(Progress(options.progress and leads(first.data.devices)))
    control.progress.expect(sum(job.plan.epochs * len(job.members) for job in sweep.jobs))
    finished: dict[Any, Run] = {}

    def train(number: int, job: Job, workers: int) -> None:
        if control.interrupted.is_set():
            return
        path = (
            None if options.checkpoint is None else Path(options.checkpoint) / f"group-{number}.safetensors"
        )
        loop = Loop(Group(job.plan, list(job.members.values())), control, path, lone=False)
        turns = math.ceil((len(sweep.jobs) - number) / workers)
        try:
            loop.train(time.monotonic() + (deadline - time.monotonic()) / turns)
        finally:
            finished.update(zip(job.members, loop.runs(), strict=True))

    def runs() -> Runs:
        keeps_best = bool(options.patience and first.validates)
        return Runs(
            tuple(finished[place] for place in sorted(finished)),
            links(first.data.objective.terms),
            keeps_best,
        )

    try:
        for data, jobs in itertools.groupby(enumerate(sweep.jobs), lambda item: item[1].plan.data):
            _run_together(train, list(jobs), control)
            data.release()
    except KeyboardInterrupt:
        control.interrupted.set()
    except Exception as error:
        error.runs = runs()  # pyright: ignore[reportAttributeAccessIssue]
        raise
    finally:
        control.progress.close()
    if control.interrupted.is_set():
        logging.getLogger("jaxnet").warning(
            "Interrupted: returning the %d members that had begun.", len(finished)
        )
    return runs()


def _run_together(train: Any, jobs: list[tuple[int, Job]], control: Control) -> None:
    """Train groups that share their data."""
    plan, members = jobs[0][1]
    data = plan.data
    workers = min(
        len(jobs), os.cpu_count() or 1, max(1, room_for(data, next(iter(members.values()))) // plan.size)
    )
    with ThreadPoolExecutor(workers) as pool:
        # The user's callbacks and sources may not suit threads; `with jax.enable_x64()` holds in one only.
        plain = on_cpu() and data.devices is None and not plan.options.callbacks and not data.streams
        if workers == 1 or not plain or pool.submit(lambda: jax.config.values).result() != jax.config.values:
            for number, job in jobs:
                train(number, job, 1)
            return
        _ = data.resident, data.resident_held  # made once, before the threads ask for them
        try:
            for future in [pool.submit(train, number, job, workers) for number, job in jobs]:
                future.result()
        except BaseException:
            control.interrupted.set()
            raise
