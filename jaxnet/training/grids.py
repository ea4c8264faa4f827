"""Hyperparameter grids: what each point makes of the network, optimiser and penalty, and its jobs."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core import traces
from jaxnet.core.config import changed, required, signature, static_key
from jaxnet.core.errors import suggest
from jaxnet.core.layer import Layer
from jaxnet.gradients.objective import Batch
from jaxnet.io.run_file import as_text
from jaxnet.losses.penalties import Penalty
from jaxnet.runtime.model import Model
from jaxnet.runtime.user_code import UserFunction
from jaxnet.training.data import Split, resample
from jaxnet.training.job import AnyStep, Job, constants_of, own_optimizer, read_job
from jaxnet.training.options import Options
from jaxnet.training.recipe import Recipe
from jaxnet.training.run import Run, given_model
from jaxnet.training.step import Constants, TrainState

Point = dict[str, Any]
StepAt = Callable[[Point], AnyStep]


def _parameters(part: Any) -> list[str]:
    """The names that a function of settings takes. A finished network, optimiser or penalty takes none."""
    return list(signature(part).parameters) if _is_maker(part) else []


def _is_maker(part: Any) -> bool:
    return callable(part) and not isinstance(part, Model | Penalty | Layer)


@dataclass(frozen=True)
class Maker:
    """A network, an optimiser and a penalty, each either finished or a function of some settings."""

    net: Any
    optimizer: Any
    penalty: Any

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        return self.net, self.optimizer or Recipe, self.penalty

    def __call__(self, settings: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """The finished network, optimiser and penalty for these settings."""

        def taken_by(part: Any) -> Point:
            return {name: settings[name] for name in _parameters(part) if name in settings}

        def made(part: Any) -> Any:
            return part(**taken_by(part)) if _is_maker(part) else part

        optimizer, penalty = self.optimizer, self.penalty
        if optimizer or taken_by(Recipe):  # otherwise it stays None, and fit chooses the recipe
            optimizer = made(optimizer or Recipe)
        # A function of one argument that the grid does not name is a finished penalty on the weights.
        if _is_maker(penalty) and (taken_by(penalty) or len(required(penalty)) != 1):
            penalty = made(penalty)
        return made(self.net), optimizer, penalty


def points(grid: Mapping[str, Iterable[Any]], makers: Iterable[Maker]) -> list[Point]:
    """Every combination of the grid's values."""
    known = {name: None for maker in makers for part in maker.parts for name in _parameters(part)}
    axes = {}
    for name, values in grid.items():
        if name not in known or name in ("net", "fold", "seed"):
            raise ValueError(
                f"nothing takes the grid's '{name}'. Give net, optimizer or penalty as a function with an "
                f"argument of that name, such as optimizer=lambda rate: optax.adam(rate). "
                + (suggest(name, known) if known else "")
            )
        if isinstance(values, str) or not isinstance(values, Iterable) or not (values := list(values)):
            raise ValueError(f"the grid's '{name}' must be a list of one or more values, got {values!r}")
        axes[name] = [v.item() if isinstance(v, np.generic | jax.Array) else v for v in values]
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _numeric(points: list[Point]) -> list[str]:
    """The settings that are real numbers. They can differ within one compiled program; sizes cannot."""
    columns = {name: [point[name] for point in points] for name in points[0]}
    return [
        name
        for name, values in columns.items()
        if all(isinstance(v, Real) for v in values) and any(isinstance(v, float) for v in values)
    ]


def _takes_arrays(step_at: StepAt, points: list[Point], names: list[str], job: Job) -> bool:
    """Whether these settings can reach one compiled program as arrays, and still mean what the numbers do.

    Args:
        step_at: makes the step for a point of the grid.
        job: that of the first point, whose shapes are used for tracing.
    """

    def one_step(numbers: Point, state: TrainState, batch: Batch, constants: Constants) -> Any:
        step = step_at(points[0] | numbers)
        return step(step.start(state, constants), constants, batch, None, constants.key(), 0)

    def mean_the_same(of_numbers: AnyStep, of_arrays: AnyStep) -> bool:
        """By the steps' fields and the traces of the user's functions, with numbers and arrays read alike."""
        if static_key(of_numbers, rough=True) != static_key(of_arrays, rough=True):
            return False
        twins = {twin.name: twin for twin in of_arrays.user_functions(job.shapes, job.batch_shapes)}
        return all(
            function.name in twins and rough_trace(function) == rough_trace(twins[function.name])
            for function in of_numbers.user_functions(job.shapes, job.batch_shapes)
        )

    def rough_trace(function: UserFunction) -> str:
        return traces.fingerprint(function.jaxpr, rough=True)

    def arrays(point: Point) -> Point:
        return {name: jnp.asarray(float(point[name])) for name in names}

    try:
        # A function that branches on a setting, or makes a size of it, fails when it is traced.
        jax.eval_shape(one_step, arrays(points[0]), job.shapes, job.batch_shapes, constants_of(job, 0, {}))
        # One that tests for the type `float` makes something else of an array.
        return all(mean_the_same(step_at(point), step_at(point | arrays(point))) for point in points)
    except TypeError, ValueError, IndexError:  # an error with another cause comes again with plain numbers
        return False


def new_jobs(
    maker: Maker, points: list[Point], x: Any, y: Any, seeds: list[int], options: Options
) -> list[Job]:
    """One architecture's jobs, in the order of grid point, fold and seed."""
    jobs = []
    for job, splits in _job_at_each(points, maker, [None] * len(points), x, y, seeds[0], options):
        for fold, seed in itertools.product(range(len(splits)), seeds):
            settings = job.settings | ({"fold": fold} if options.folds else {}) | {"seed": seed}
            jobs.append(_member(job, settings, splits[fold]))
    return jobs


def continued_jobs(runs: Sequence[Run], x: Any, y: Any, options: Options) -> list[Job]:
    """A job that goes on from each run, with that run's settings."""
    makers, jobs = [_maker_of(run, options) for run in runs], {}
    for indices in _alike([*range(len(runs))], lambda index: _kind(runs[index], makers[index])):
        own = [runs[index] for index in indices]
        points = [{k: v for k, v in run.settings.items() if k not in ("fold", "seed")} for run in own]
        found = _job_at_each(points, makers[indices[0]], own, x, y, 0, options)
        for index, run, (job, splits) in zip(indices, own, found, strict=True):
            jobs[index] = _member(job, run.settings, _own_split(run, splits, options))
    return [jobs[index] for index in range(len(runs))]


def _maker_of(run: Run, options: Options) -> Maker:
    """The functions that made a run's network and optimiser. One from a file has just their results."""
    if run._maker is None:
        return Maker(run.model, options.optimizer or own_optimizer(run), options.penalty)
    maker = Maker(run._maker.net, options.optimizer or run._maker.optimizer, options.penalty)
    taken = {name for part in maker.parts for name in _parameters(part)}
    for name in _parameters(run._maker.optimizer or Recipe):
        if name in run.settings and name not in taken:
            raise ValueError(
                f"the members differ in '{name}', which this optimizer does not take. Leave optimizer out, "
                "so that each keeps its own, or give a function with an argument of that name"
            )
    return maker


def _kind(run: Run, maker: Maker) -> Any:
    """What runs must have in common for one function of their numbers to make each one's step."""
    net = run.model.net if isinstance(maker.net, Model | Run) else maker.net
    optimizer = maker.optimizer or (None if run.settings.keys() & _parameters(Recipe) else run._optimizer)
    code = [static_key(part) or id(part) for part in (net, optimizer)]
    return code, sorted(run.settings), run.model.columns, jax.tree.structure((run._state, run.model.params))


def _own_split(run: Run, splits: list[Split], options: Options) -> Split:
    """A member must not be validated on rows that it has been trained on."""
    rows, held_rows = splits[0]
    if rows is None or held_rows is None:
        return splits[0]
    trained, held = ([] if part is None else part for part in (run.rows, run.validation_rows))
    if not options.folds and len(rows) + len(held_rows) != len(trained) + len(held):
        return splits[0]  # this is other data, so its row numbers tell nothing
    for split in splits:
        if np.array_equal(cast(np.ndarray, split[1]), held):
            return split
    raise ValueError(
        f"the member with {as_text(run.settings)} would be validated on rows that it has been trained on. "
        "Pass the same folds= or validation= as before, or validation=(x, y)"
    )


def _job_at_each(
    points: list[Point], maker: Maker, runs: Sequence[Run | None], x: Any, y: Any, seed: int, options: Options
) -> list[tuple[Job, list[Split]]]:
    """For each point a job, which goes on from the point's run if it has one, and the splits of its data."""

    def made(point: Point, run: Run | None) -> dict[str, Any]:
        start, optimizer, penalty = maker(point)
        start = start if run is None else _with_network(run, start if _is_maker(maker.net) else None)
        return {"start": start, "options": replace(options, optimizer=optimizer, penalty=penalty)}

    def step_at(job: Job, point: Point, run: Run | None, fixed: Point) -> AnyStep:
        return replace(job, **made(fixed | point, run)).step

    def add_families(indices: list[int], varied: list[str]) -> None:
        """Points that differ only in the `varied` numbers are a family, with one dataset and one program."""
        for family in _alike(indices, lambda i: {k: v for k, v in points[i].items() if k not in varied}):
            own, run = [points[index] for index in family], runs[family[0]]
            parts = made(own[0], run)
            first = read_job(parts["start"], x, y, seed, parts["options"])
            first.drawn.clear()
            takes = partial(_takes_arrays, partial(step_at, first, run=run, fixed={}), own, job=first)
            if varied and not takes(varied):
                fewer = [name for name in varied if len(varied) > 1 and takes([name])]
                add_families(family, [] if fewer == varied else fewer)
                continue
            splits = first.data.splits(options.fraction, options.folds)
            for index, point in zip(family, own, strict=True):
                numbers = {name: float(point[name]) for name in varied}
                job = replace(first, **made(point, runs[index]), settings=point, numbers=numbers, maker=maker)
                varying = partial(step_at, run=runs[index], fixed=point) if varied else None
                found[index] = replace(job, step_at=varying), splits

    found: dict[int, tuple[Job, list[Split]]] = {}
    add_families([*range(len(points))], _numeric(points))
    return [found[index] for index in range(len(points))]


def _with_network(run: Run, made: Any) -> Run:
    """The run with its network made anew, since a setting such as a dropout rate may be an array by now."""
    net = model.net if (model := given_model(made)) else made
    return changed(run, model=changed(run.model, net=net)) if isinstance(net, Layer) else run


def _member(job: Job, settings: Point, split: Split) -> Job:
    (rows, held_rows), seed = split, settings.get("seed", 0)
    if job.options.bootstrap:
        if rows is None or job.data.indivisible:
            raise ValueError("bootstrap draws rows at random, so it needs arrays and not a source of batches")
        rows = resample(rows, seed)
    return replace(job, seed=seed, rows=rows, held_rows=held_rows, settings=settings)


def _alike(indices: list[int], key_of: Callable[[int], Any]) -> list[list[int]]:
    """The indices, grouped by keys that need not be hashable."""
    keys, groups = [], []
    for index in indices:
        if (key := key_of(index)) not in keys:
            keys.append(key)
            groups.append([])
        groups[keys.index(key)].append(index)
    return groups
