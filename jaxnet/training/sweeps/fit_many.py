"""Training many networks at once."""

import inspect
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from jaxnet.core.errors import require_count
from jaxnet.training.fit import fit
from jaxnet.training.options import Options, require_seed
from jaxnet.training.sweeps import grids
from jaxnet.training.sweeps.grids import Maker
from jaxnet.training.sweeps.runs import Runs
from jaxnet.training.sweeps.sweep import Sweep
from jaxnet.training.sweeps.workers import train_all


def fit_many(
    net: Any,
    x: Any,
    y: Any = None,
    *,
    seeds: Iterable[int] = (0,),
    grid: Mapping[str, Iterable[Any]] | None = None,
    folds: int | None = None,
    bootstrap: bool = False,
    group_size: int | None = None,
    **arguments: Any,
) -> Runs:
    """Train every combination of architecture, grid point, fold and seed. Each equals the lone `fit` of it.

    A member that diverges is marked `stopped == "diverged"`, and the others go on.

    Args:
        net: a network or model, a function of settings that makes one, or a dict of these by name.
        grid: lists of values by name. `net`, `optimizer` and `penalty` may be functions that take those
            names; with no optimizer, `learning_rate` and `weight_decay` go to the default `Recipe`.
        folds: cross-validate, holding out each of this many parts of the data in turn.
        bootstrap: let each seed train on its own sample of the training rows, drawn with replacement.
        group_size: how many members are computed together. By default it suits the device and its memory.
        arguments: those of `fit`. `devices` shares out the members, and `max_time` is for the whole call.
    """
    started = time.monotonic()
    if "seed" in arguments:
        raise TypeError("fit_many takes seeds=[...], not seed")
    bound = inspect.signature(fit).bind(net, x, y, **arguments)
    bound.apply_defaults()
    options = Options(**{name: bound.arguments[name] for name in Options.__annotations__})
    seeds = _checked(seeds, folds, group_size, options)
    nets = net if isinstance(net, Mapping) else {None: net}
    makers = {
        name: Maker(one, bound.arguments["optimizer"], bound.arguments["penalty"])
        for name, one in nets.items()
    }
    points = grids.points(grid or {}, makers.values())
    sweep = Sweep(x, y, options, seeds, folds, bootstrap, group_size)
    for name, maker in makers.items():
        sweep.add(maker, [point if name is None else {"net": name} | point for point in points])
    return train_all(sweep, math.inf if options.max_time is None else started + options.max_time)


def _checked(seeds: Any, folds: int | None, group_size: int | None, options: Options) -> list[int]:
    if not isinstance(seeds, Iterable) or not (seeds := list(seeds)):
        raise ValueError(f"seeds must be a list of one or more seeds, such as range(10); got {seeds!r}")
    for seed in seeds:
        require_seed(seed)
    if group_size is not None:
        require_count("fit_many", group_size=group_size)
    if folds is not None:
        require_count("fit_many", minimum=2, folds=len(folds) if isinstance(folds, list) else folds)
        if options.validation is not None:
            raise ValueError(
                "give folds or validation, not both: each fold's held-out rows are its validation data"
            )
    return list(map(int, seeds))
