"""Hyperparameter grids: what each point makes of the network, optimiser and penalty, and its jobs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core import traces
from jaxnet.core.config import required, signature, static_key
from jaxnet.core.errors import suggest
from jaxnet.core.layer import Layer
from jaxnet.gradients.objective import Batch
from jaxnet.losses.penalties import Penalty
from jaxnet.runtime.model import Model
from jaxnet.runtime.user_code import UserFunction
from jaxnet.training.data import Split, resample
from jaxnet.training.job import AnyStep, Job, constants_of, read_job
from jaxnet.training.options import Options
from jaxnet.training.recipe import Recipe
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


def jobs_of(
    maker: Maker, points: list[Point], x: Any, y: Any, seeds: list[int], options: Options
) -> list[Job]:
    """One architecture's jobs, in the order of grid point, fold and seed."""

    def made(point: Point) -> dict[str, Any]:
        start, optimizer, penalty = maker(point)
        return {"start": start, "options": replace(options, optimizer=optimizer, penalty=penalty)}

    def step_at(job: Job, fixed: Point, point: Point) -> AnyStep:
        return replace(job, **made(fixed | point)).step

    def add_families(indices: list[int], varied: list[str]) -> None:
        """Points that differ only in the `varied` numbers are a family, with one dataset and one program."""
        for family in _alike(
            indices, lambda index: {k: v for k, v in points[index].items() if k not in varied}
        ):
            own, parts = [points[index] for index in family], made(points[family[0]])
            first = read_job(parts["start"], x, y, seeds[0], parts["options"])
            first.drawn.clear()
            takes = partial(_takes_arrays, partial(step_at, first, {}), own, job=first)
            if varied and not takes(varied):
                fewer = [name for name in varied if len(varied) > 1 and takes([name])]
                add_families(family, [] if fewer == varied else fewer)
                continue
            splits = first.data.splits(options.fraction, options.folds)
            for index, point in zip(family, own, strict=True):
                job = replace(first, **made(point), numbers={name: float(point[name]) for name in varied})
                jobs[index] = [
                    replace(member, step_at=partial(step_at, member, point) if varied else None)
                    for member in _members(job, point, splits, seeds)
                ]

    jobs: dict[int, list[Job]] = {}
    add_families([*range(len(points))], _numeric(points))
    return [job for index in sorted(jobs) for job in jobs[index]]


def _members(job: Job, point: Point, splits: list[Split], seeds: list[int]) -> Iterator[Job]:
    options = job.options
    if options.bootstrap and (job.data.source or job.data.indivisible):
        raise ValueError("bootstrap draws rows at random, so it needs arrays and not a source of batches")
    for fold, (rows, held_rows) in enumerate(splits):
        for seed in seeds:
            own_rows = resample(rows, seed) if options.bootstrap and rows is not None else rows
            settings = point | ({"fold": fold} if options.folds else {}) | {"seed": seed}
            yield replace(job, seed=seed, rows=own_rows, held_rows=held_rows, settings=settings)


def _alike(indices: list[int], key: Callable[[int], Point]) -> list[list[int]]:
    """The indices, grouped by keys that need not be hashable."""
    keys, groups = [], []
    for index in indices:
        if key(index) not in keys:
            keys.append(key(index))
            groups.append([])
        groups[keys.index(key(index))].append(index)
    return groups
