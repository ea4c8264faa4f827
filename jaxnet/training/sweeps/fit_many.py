"""Training many networks at once."""

import dataclasses
import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from jaxnet.core.errors import require_count, suggest
from jaxnet.io import places
from jaxnet.training.fit import fit
from jaxnet.training.loop.control import Control
from jaxnet.training.loop.monitor import read_monitor
from jaxnet.training.options import DataOptions, LoopOptions, StepOptions, require_seed
from jaxnet.training.prepare import given_model
from jaxnet.training.step.devices import choose_devices
from jaxnet.training.sweeps import grids
from jaxnet.training.sweeps.grids import Maker
from jaxnet.training.sweeps.groups import Sweep
from jaxnet.training.sweeps.runs import Runs, links
from jaxnet.training.sweeps.workers import file_name, train_all

Options = TypeVar("Options", DataOptions, StepOptions, LoopOptions)


def fit_many(
    net: Any,
    x: Any,
    y: Any = None,
    *,
    seeds: Iterable[int] = (0,),
    grid: Mapping[str, Iterable[Any]] | None = None,
    folds: int | Iterable[Any] | None = None,
    bootstrap: bool = False,
    group_size: int | None = None,
    **arguments: Any,
) -> Runs:
    """Train every combination of architecture, grid point, fold and seed. Each equals the lone `fit` of it.

    A member that diverges is marked `stopped == "diverged"`, and the others go on.

    Args:
        net: whatever `fit` takes, a function of settings that makes one, or a dict of these by name.
        grid: lists of values by name. `net`, `optimizer` and `penalty` may be functions that take those
            names; with no optimizer, `learning_rate` and `weight_decay` go to the default `Recipe`.
        folds: cross-validate, holding out each of this many parts of the data in turn. Or the folds
            themselves, as pairs of the rows to train on and to hold out.
        bootstrap: let each seed train on its own sample of the training rows, drawn with replacement.
        group_size: how many members are computed together. By default it suits the device and its memory.
        arguments: those of `fit`. `devices` shares out the members, and `max_time` is for the whole call.
    """
    started = time.monotonic()
    if "seed" in arguments:
        raise TypeError("fit_many takes seeds=[...], not seed")
    defaults = fit.__kwdefaults__ or {}
    for name in arguments.keys() - defaults.keys():
        raise TypeError(f"fit_many has no argument '{name}'. {suggest(name, defaults)}")
    given = defaults | arguments
    batching, stepping, looping = _of(DataOptions, given), _of(StepOptions, given), _of(LoopOptions, given)
    folds = folds if folds is None or not isinstance(folds, Iterable) else list(folds)
    seeds = _checked(seeds, folds, group_size, batching)
    nets = net if isinstance(net, Mapping) else {None: net}
    makers = {name: Maker(one, stepping.optimizer, stepping.penalty) for name, one in nets.items()}
    points = grids.points(grid or {}, makers.values())
    devices = choose_devices(given["devices"], given["shard"], given_model(net))
    with Control(stepping, looping, devices, started, file_name(0)) as control:
        sweep = Sweep(
            x,
            y,
            batching,
            stepping,
            looping,
            devices,
            seeds,
            folds,
            bootstrap,
            group_size,
            control.first_rules,
        )
        jobs, finished = [], {}
        for number, (name, maker) in enumerate(makers.items()):
            jobs += sweep.jobs(
                maker, {(number, i): p if name is None else {"net": name} | p for i, p in enumerate(points)}
            )
        if looping.checkpoint is not None and places.stamp(
            places.inside(looping.checkpoint, file_name(len(jobs)))
        ):
            raise ValueError(
                f"cannot resume from '{looping.checkpoint}': it holds a sweep with more members or folds. "
                "Undo the change, or use a new folder"
            )
        first = jobs[0].trainer
        monitor = read_monitor(looping.monitor, first.step.objective.terms, first.validates, False)

        def runs() -> Runs:
            members = tuple(finished[place] for place in sorted(finished))
            return Runs(
                members,
                links(first.data.objective.terms),
                bool(looping.patience and monitor.picks_weights),
                monitor,
            )

        try:
            train_all(jobs, looping, control, finished)
        except Exception as error:
            error.runs = runs()  # pyright: ignore[reportAttributeAccessIssue]
            raise
        if control.signals.stop.is_set():
            logging.getLogger("jaxnet").warning(
                "Interrupted: returning the %d members that had begun.", len(finished)
            )
    return runs()


def _of(kind: type[Options], given: dict[str, Any]) -> Options:
    return kind(**{field.name: given[field.name] for field in dataclasses.fields(kind)})


def _checked(seeds: Any, folds: Any, group_size: int | None, options: DataOptions) -> list[int]:
    if not isinstance(seeds, Iterable) or not (seeds := list(seeds)):
        raise ValueError(f"seeds must be a list of one or more seeds, such as range(10); got {seeds!r}")
    for seed in seeds:
        require_seed(seed)
    if group_size is not None:
        require_count("fit_many", group_size=group_size)
    if folds is not None:
        require_count(
            "fit_many",
            1 if isinstance(folds, list) else 2,
            folds=len(folds) if isinstance(folds, list) else folds,
        )
        if options.validation is not None:
            raise ValueError(
                "give folds or validation, not both: each fold's held-out rows are its validation data"
            )
    return list(map(int, seeds))
