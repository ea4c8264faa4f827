"""Training many networks at once: in groups that share each compiled call, and a group on each core."""

import fnmatch
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxnet.core.errors import suggest
from jaxnet.io import places
from jaxnet.io.run_file import as_text
from jaxnet.kernel.threads import sharing_cores
from jaxnet.runtime.device import core_count
from jaxnet.runtime.progress import ProgressBar
from jaxnet.runtime.signals import Signals
from jaxnet.training import grids
from jaxnet.training.checkpoint import Checkpoint
from jaxnet.training.fit import fit
from jaxnet.training.history import picks_weights
from jaxnet.training.job import SHOWN_IF_GIVEN, Job
from jaxnet.training.loop import TrainingLoop, supervised
from jaxnet.training.options import Options, read_options, require_seed
from jaxnet.training.plan import Plan, make_plan
from jaxnet.training.run import Run
from jaxnet.training.runs import Runs, links

_FILE = "group-{}.safetensors"


class Group(NamedTuple):
    """Members that train in step with each other.

    Attributes:
        places: where each comes in the results.
    """

    jobs: list[Job]
    places: list[int]
    plan: Plan
    checkpoint: Checkpoint | None


def fit_many(
    net: Any,
    x: Any,
    y: Any = None,
    *,
    seeds: Iterable[int] | None = None,
    grid: Mapping[str, Iterable[Any]] | None = None,
    folds: int | Iterable[Any] | None = None,
    bootstrap: bool | None = None,
    group_size: int | None = None,
    **arguments: Any,
) -> Runs:
    """Train many networks at once: every combination of architecture, grid point, fold and seed.

    Each combination is a *member*, with its own order of rows, history and early stopping. It equals the lone
    `fit` with its seed and settings, to rounding, but members share compiled code and run side by side.

    Args:
        net: whatever `fit` takes, a function of settings that makes one, or a dict of these by name.
            Or the members of an earlier sweep, such as `runs.ranked[:4]`, to go on training them.
        x: inputs, as in `fit`.
        y: targets, as in `fit`.
        seeds: one restart for each. By default there is one, from seed 0.
        grid: lists of values by name. `net`, `optimizer` and `penalty` may be functions that take those
            names; with no optimizer, `learning_rate` and `weight_decay` go to the default `Recipe`.
        folds: cross-validate, holding out each of this many parts of the data in turn, with classes dealt
            out evenly. Or the folds themselves, as pairs of the rows to train on and to hold out.
        bootstrap: let each seed train on its own sample of the training rows, drawn with replacement.
        group_size: how many members are computed together. By default they fit in half the device's memory.
        **arguments: those of `fit`. `devices` shares out the members, and `max_time` is for the whole call.

    Returns:
        `Runs`, with a `Run` for each member. One that diverges has `stopped == "diverged"` and weights from
        shortly before, and the others go on. Ctrl-C returns the members that had begun, and an error
        carries them as `error.runs`.

    Examples:
        >>> x = np.linspace(-1, 1, 5)[:, None]
        >>> runs = jn.fit_many(
        ...     jn.Dense(1),
        ...     x,
        ...     2 * x + 1,
        ...     loss=jn.losses.mean_squared_error,
        ...     optimizer=lambda rate: optax.sgd(rate),
        ...     grid={"rate": [0.001, 0.5]},
        ...     seeds=[0, 1],
        ...     epochs=20,
        ... )
        >>> len(runs), runs.best.settings["rate"]
        (4, 0.5)

    Notes:
        Settings that are real numbers share one compiled program. Sizes, architectures, and settings that
        your function branches on or tests the type of get one each.

        **Members that go on** keep their weights, settings, seed and optimiser, and that one's state as in
        `fit`. They still share compiled code. Pass the data and the other arguments again.
    """
    if "seed" in arguments:
        raise TypeError("fit_many takes seeds=[...], not seed")
    defaults = fit.__kwdefaults__ or {}
    for name in arguments:
        if name not in defaults:
            raise TypeError(f"fit_many has no argument '{name}'. {suggest(name, defaults)}")
    sweep = {"net": net, "folds": folds, "bootstrap": bool(bootstrap), "group_size": group_size}
    options = read_options(defaults | arguments | sweep)
    if isinstance(net, Runs | list | tuple):
        _check_continued(net, seeds, grid, {*arguments} if bootstrap is None else {*arguments, "bootstrap"})
        jobs = grids.continued_jobs(net, x, y, options)
    else:
        jobs = _new_jobs(net, x, y, grid or {}, _checked_seeds([0] if seeds is None else seeds), options)
    repeats = defaultdict(itertools.count)
    jobs = [replace(job, shared=jobs[0].shared, repeat=next(repeats[as_text(job.settings)])) for job in jobs]
    first, finished = jobs[0], {}
    keeps_best = bool(options.patience) and picks_weights(first.monitor, first.validates)

    def runs() -> Runs:
        members = tuple(finished[place] for place in sorted(finished))
        return Runs(members, links(first.data.objective.terms), keeps_best, first.monitor)

    with supervised(options) as signals:
        groups = _groups(jobs, options)
        epochs = sum(job.epochs for job in jobs)
        with ProgressBar(epochs, options.progress and options.devices.is_primary) as bar:
            try:
                _train(groups, options, bar, signals, finished)
            except KeyboardInterrupt:
                signals.stop.set()
            except Exception as error:
                error.runs = runs()  # pyright: ignore[reportAttributeAccessIssue]
                raise
        if signals.stop.is_set():
            logging.getLogger("jaxnet").warning(
                "Interrupted: returning the %d members that had begun.", len(finished)
            )
    return runs()


def _checked_seeds(seeds: Any) -> list[int]:
    if not isinstance(seeds, Iterable) or not (seeds := list(seeds)):
        raise ValueError(f"seeds must be a list of one or more seeds, such as range(10); got {seeds!r}")
    for seed in seeds:
        require_seed(seed)
    return list(map(int, seeds))


def _check_continued(runs: Sequence[Any], seeds: Any, grid: Any, given: set[str]) -> None:
    if not runs or not all(isinstance(run, Run) for run in runs):
        raise TypeError(
            "a list in place of the network must hold one or more runs to go on from. To compare networks, "
            "give a dict of them by name"
        )
    if seeds is not None or grid is not None:
        raise ValueError("members that go on keep their own seeds and settings, so leave out seeds and grid")
    for run in runs:
        if forgotten := [name for name in SHOWN_IF_GIVEN if name in run.setup and name not in given]:
            raise ValueError(
                f"these members were trained with {forgotten[0]}={run.setup[forgotten[0]]:.80}. Pass that "
                "again or, to go on without it, turn it off by name"
            )


def _new_jobs(
    net: Any, x: Any, y: Any, grid: Mapping[str, Any], seeds: list[int], options: Options
) -> list[Job]:
    """A job for each member, in the order of the results."""
    nets = net if isinstance(net, Mapping) else {None: net}
    makers = {name: grids.Maker(one, options.optimizer, options.penalty) for name, one in nets.items()}
    points, jobs = grids.points(grid, makers.values()), []
    for name, maker in makers.items():
        label = {} if name is None else {"net": name}
        jobs += grids.new_jobs(maker, [label | point for point in points], x, y, seeds, options)
    return jobs


def _groups(jobs: list[Job], options: Options) -> list[Group]:
    """Members that a checkpoint has begun stay in their groups. The plan divides the rest."""
    folder, waiting, groups = options.checkpoint, dict(enumerate(jobs)), []
    plan_for = partial(make_plan, sweep_size=len(jobs), threads=_usable_threads())
    names = [] if folder is None else fnmatch.filter(places.files_in(folder), _FILE.format("*"))
    names.sort(key=len)  # by their numbers
    plans: dict[Any, Plan] = {}

    def checkpoint(name: str) -> Checkpoint | None:
        return None if folder is None else Checkpoint(places.inside(folder, name), options.devices)

    for saved in filter(None, map(checkpoint, names)):
        own = saved.members_among(waiting)
        members = saved.resumed([waiting.pop(place) for place in own])
        if len({*map(_family, members)}) > 1:
            raise saved.refusal(["its members can no longer be trained together"])
        if (key := (_family(members[0]), len(members))) not in plans:
            plans[key] = plan_for(members[0], members=len(members))
        groups.append(Group(members, own, plans[key], saved))

    families: dict[Any, list[int]] = {}
    for place, job in waiting.items():
        families.setdefault(_family(job), []).append(place)
    new_names = (name for name in map(_FILE.format, itertools.count()) if name not in names)
    for family in families.values():
        plan = plan_for(jobs[family[0]], alike=len(family))
        for start in range(0, len(family), plan.members):
            own = family[start : start + plan.members]
            groups.append(Group([jobs[place] for place in own], own, plan, checkpoint(next(new_names))))
    if len(groups) > 1 and (source := jobs[0].data.source):
        source.require_repeatable()  # each group reads it from its start
    return groups


def _family(job: Job) -> Any:
    """What jobs must have in common to share a compiled call. Folds may differ by a row."""
    counts = [None if rows is None else len(rows) for rows in (job.rows, job.held_rows)]
    # Members that go on may stand at different batches of a pass, and its last may be padded.
    place_in_pass = job.batches_before and job.batches_before % job.batches_per_pass
    return id(job.data), *counts, place_in_pass


def _usable_threads() -> int:
    """One for each core, unless a setting such as `with jax.enable_x64()` holds in this thread alone."""
    with ThreadPoolExecutor(1) as pool:
        return core_count() if pool.submit(lambda: jax.config.values).result() == jax.config.values else 1


def _train(
    groups: list[Group], options: Options, bar: ProgressBar, signals: Signals, finished: dict[int, Run]
) -> None:
    """Put each member's run in `finished`, as far as it gets."""
    workers = min(len(groups), *(group.plan.workers for group in groups))
    speeds: dict[int, float] = {}

    def train(number: int) -> None:
        if options.devices.all_gather([signals.stop.is_set()]).any():
            return
        group = groups[number]
        loop = TrainingLoop(group.jobs, group.plan, group.checkpoint, raises=False)
        loop.speed = speeds.get(id(group.plan), 0)
        # Each group gets an equal share of the time that is left.
        turns, now = math.ceil((len(groups) - number) / workers), time.monotonic()
        try:
            loop.train(now + (options.deadline - now) / turns, bar, signals)
        finally:
            speeds[id(group.plan)] = loop.speed
            finished.update(zip(group.places, loop.runs(), strict=True))

    if workers == 1:
        for number in range(len(groups)):
            train(number)
        return
    with ThreadPoolExecutor(workers) as pool, sharing_cores(workers):
        try:
            for future in [pool.submit(train, number) for number in range(len(groups))]:
                future.result()
        except BaseException:
            signals.stop.set()
            raise
