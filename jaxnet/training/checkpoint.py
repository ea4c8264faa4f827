"""Saving a group as it trains, and resuming it if the call is the same."""

import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self, cast

import jax
import numpy as np
import optax

import jaxnet
from jaxnet.core import paths, traces, walk
from jaxnet.core.config import changed
from jaxnet.core.layer import Layer, Weights
from jaxnet.gradients import optimizers
from jaxnet.gradients.objective import Batch, rows_of
from jaxnet.io import archive, migrations, places, run_file
from jaxnet.io.places import FilePath
from jaxnet.io.run_file import Identity, Progress, SavedRun, as_text
from jaxnet.metrics.overall import is_built_in
from jaxnet.runtime import checksums
from jaxnet.runtime.device import on_cpu
from jaxnet.runtime.inputs import checksum, labelled
from jaxnet.runtime.series import StepSeries
from jaxnet.runtime.throttle import Throttle
from jaxnet.runtime.user_code import UserFunction
from jaxnet.training.data import Dataset, rounded_shares
from jaxnet.training.devices import Devices
from jaxnet.training.evaluate import Scorer
from jaxnet.training.history import History
from jaxnet.training.job import Job, constants_of, default_recipe, given_weights, recipe_of
from jaxnet.training.own_step import Step
from jaxnet.training.plan import Plan
from jaxnet.training.recipe import Recipe
from jaxnet.training.run import Reason, Run, as_saved, saved_state
from jaxnet.training.step import GradientStep, TrainState, optimizer_function

_OPTIONS = "loss metrics batch_size shuffle patience tolerance freeze augment precision accumulate".split()  # noqa: SIM905
_OPTIONS_IF_GIVEN = "trainable", "average", "monitor", "steps_per_epoch"
_OPTIMIZER = "the optimizer"
_UNKNOWN = object()

log = logging.getLogger("jaxnet")


class Checkpoint:
    """One group's file, which is read once and replaced atomically.

    Args:
        placed: whether to put each array on the devices as it is read, so that the host never holds them all.
    """

    def __init__(self, path: str, devices: Devices, placed: bool = False) -> None:
        self._path, self._devices, self._saving = path, devices, Throttle(shortest=1)
        self._stamp = places.stamp(path)
        self.exists, self.saved_step = self._stamp is not None, 0
        self._runs: list[SavedRun] = []
        self._gave_recipe = False
        self._identities: dict[Any, Identity] = {}
        if self.exists:
            place = partial(devices.place, weights=True) if placed else np.asarray
            self._runs, progress = migrations.read_runs(run_file.open_file(path, (), place))
            if progress is None:
                raise self.refusal(["it is a run from jn.save, and no checkpoint"])
            self._progress, self.saved_step = progress, progress.step

    @classmethod
    def of_fit(cls, folder: FilePath, job: Job) -> Self:
        path = places.inside(folder, "checkpoint.safetensors")
        if places.stamp(path):
            job.drawn.clear()  # to make room for the saved weights
        return cls(path, job.options.devices, placed=True)

    @property
    def due(self) -> bool:
        return self._saving.due

    def refusal(self, reasons: Sequence[str]) -> ValueError:
        return ValueError(
            f"cannot resume from '{self._path}': {'; '.join(reasons[:3])}. Undo the change, or use a new "
            "folder. The file is untouched, and jn.fit(jn.load_run(path), ...) goes on from it in a new run"
        )

    def members_among(self, jobs: Mapping[int, Job]) -> list[int]:
        """Which of a sweep's jobs this file holds, by their settings."""
        labels, found = {place: as_text(job.settings) for place, job in jobs.items()}, []
        for run in self._runs:
            wanted = as_text(run.settings)
            alike = (place for place, label in labels.items() if label == wanted)
            place = next((place for place in alike if run.repeat in (None, jobs[place].repeat)), None)
            if place is None:
                raise self.refusal(
                    [f"it is from a sweep with other or more members or folds, such as {wanted}"]
                )
            found.append(place)
            del labels[place]
        return found

    def resumed(self, jobs: list[Job]) -> list[Job]:
        """The jobs with all that their runs decided when they began. Another call's jobs are refused."""
        if not self.exists:
            return jobs
        progress, saved = self._progress, self._progress.identity
        jobs = [_with_its_start(job, run) for job, run in zip(jobs, self._runs, strict=True)]
        call = _describe_call(jobs)
        self._require_same(saved.call, call)
        if unchecked := [name for name in call if saved.call.get(name, "") is None]:
            log.warning(
                "The checkpoint does not record %s, so that was not compared.", " or ".join(unchecked)
            )
        self._gave_recipe = jobs[0].options.optimizer is None
        jobs = [_as_decided(job, run, progress) for job, run in zip(jobs, self._runs, strict=True)]
        self._require_same(saved.outcome, _describe_outcome(jobs))
        self._require_same_code(jobs[0], saved)
        begun = len(progress.ends) + (progress.step > max(progress.ends, default=0))
        if begun > jobs[0].epochs and not all(run.ended for run in self._runs):
            raise self.refusal([f"it has gone past epochs={jobs[0].epochs}"])
        return jobs

    def _require_same(self, saved: Mapping[str, str | None], now: Mapping[str, str]) -> None:
        """An entry that is None in the file was never recorded."""
        pairs = {name: (saved.get(name, "absent"), now.get(name, "absent")) for name in {**now, **saved}}
        differences = [
            f"{name} was {old:.200} and is now {new:.200}"
            for name, (old, new) in pairs.items()
            if old is not None and old != new
        ]
        if differences:
            raise self.refusal(differences)

    def _require_same_code(self, job: Job, saved: Identity) -> None:
        """Equal fingerprints mean equal code. Unequal ones mean other code only under the same libraries."""
        # A source that shuffles may begin with another shape each time, so the saved shapes are traced.
        batch = job.batch_shapes
        if saved.shapes:
            leaves, structure = jax.tree.flatten(batch)
            batch = structure.unflatten(a.update(shape=s) for a, s in zip(leaves, saved.shapes, strict=True))
        now = _fingerprints(job, batch)
        differing = [name for name in {**now, **saved.code} if now.get(name) != saved.code.get(name)]
        same_libraries, same_jaxnet = saved.libraries == _libraries(), saved.jaxnet == jaxnet.__version__
        altered = [name for name in differing if same_libraries and (same_jaxnet or name == _OPTIMIZER)]
        if saved.metrics:
            values = _own_metrics(job, self._runs[0].weights)
            altered += [name for name, old in saved.metrics.items() if not _close(old, values[name])]
        if altered:
            mend = "if a callback had changed it, first set it as it was"
            notes = {_OPTIMIZER: f"a schedule that spans `epochs` changes with it; {mend}"}
            raise self.refusal(
                [f"{name} computes something else now ({notes.get(name, mend)})" for name in altered]
            )
        if saved.outcome.get(_OPTIMIZER) is not None:  # its numbers have been compared
            differing = [name for name in differing if name != _OPTIMIZER]
        if differing:
            log.warning(
                "The checkpoint is from other library versions, so these were compared by name at most: %s.",
                ", ".join(differing),
            )

    def restore(self, jobs: Sequence[Job], history: History) -> list[TrainState]:
        """Bring the history to where it stood, and hand over each member's state."""
        progress, runs, self._runs = self._progress, self._runs, []
        if epochs := len(progress.ends):
            curves = {name: np.full((len(runs), epochs), np.nan) for run in runs for name in run.history}
            for member, run in enumerate(runs):
                for name, values in run.history.items():
                    curves[name][member, : len(values)] = values
            history.add_epochs(curves, progress.ends, None)
        history.step, history.pending, history.position = progress.step, progress.pending, progress.position
        if progress.series:
            history.series = StepSeries.restored([run.step_history for run in runs], progress.series)
        else:
            history.series = StepSeries(len(runs), start=progress.step)
        states = []
        for member, (job, run) in enumerate(zip(jobs, runs, strict=True)):
            history.kept[member] = run.kept
            if run.ended:
                history.stop(member, cast(Reason, run.stopped), run.steps, run.kept)
            shapes = jax.eval_shape(job.step.start, job.shapes, job.constants)
            if (state := optimizers.restored(shapes, jax.tree.leaves(saved_state(run)))) is None:
                raise self.refusal(["the optimizer keeps another kind of state"])
            states.append(state)
        return states

    def save(
        self, jobs: Sequence[Job], plan: Plan, runs: Sequence[Run], history: History, last: bool
    ) -> None:
        """Write the runs with their latest weights. If a bucket does not answer, only the `last` fails."""
        with self._saving.timed():
            if not self._devices.all_gather([self._may_overwrite(last)]).all():
                return
            saved = [
                replace(
                    as_saved(run),
                    ended=reason is not None,
                    kept=kept,
                    scaling=job.constants.scaling,
                    mean_weights=job.constants.mean_weights,
                    repeat=job.repeat,
                )
                for job, run, reason, kept in zip(jobs, runs, history.stopped, history.kept, strict=True)
            ]
            if (key := tuple(f.fingerprint for f in plan.user_functions)) not in self._identities:
                self._identities = {key: _identity(jobs)}
            identity = replace(self._identities[key], metrics=_repeatable_metrics(jobs[0], saved[0].weights))
            recipe = recipe_of(jobs[0]) if self._had_no_optimizer(jobs[0]) else None
            progress = Progress(
                step=history.step,
                ends=history.ends,
                pending=history.pending,
                position=history.position,
                series=history.series.unfinished(),
                default_recipe=recipe and asdict(recipe),
                identity=identity,
            )
            entries = run_file.entries(saved, progress) | run_file.net_entries([job.net for job in jobs])
            archive.write(self._path if self._devices.is_primary else None, **entries)
        self.saved_step = history.step
        try:
            self._stamp = places.stamp(self._path)
        except OSError:  # the file is written, and the next save cannot tell it from another run's
            self._stamp = _UNKNOWN

    def _had_no_optimizer(self, job: Job) -> bool:
        """Whether the call named none. A resumed job has been given the recipe from the file since."""
        return job.options.optimizer is None or self._gave_recipe

    def _may_overwrite(self, last: bool) -> bool:
        if not self._devices.is_primary or self._stamp is _UNKNOWN:
            return True
        try:
            stamp = places.stamp(self._path)
        except OSError as error:
            if last:
                raise
            log.warning("The checkpoint will be saved later: %s", error)
            return False
        if stamp != self._stamp:
            raise RuntimeError(
                f"another run has written '{self._path}', so this one stops. Give each its own folder"
            )
        return True


def _with_its_start(job: Job, run: SavedRun) -> Job:
    """A run that began with a fresh optimiser resumes as such, even if its start has a state to offer."""
    if job.earlier and run.total_steps == run.steps:
        return replace(job, start=changed(job.earlier, _state=None))
    return job


def _as_decided(job: Job, run: SavedRun, progress: Progress) -> Job:
    """The job with the recipe, rows and constants that its run recorded, whatever would be chosen today."""
    if (
        job.options.optimizer is None
        and (fields := progress.default_recipe)
        and not isinstance(job.start, Step)
    ):
        recipe = Recipe(**fields) if isinstance(fields, dict) else default_recipe(job)
        job = replace(job, options=replace(job.options, optimizer=recipe))
    if run.rows is not None:
        job = replace(job, rows=run.rows, held_rows=run.validation_rows)
    constants = constants_of(job, run.draw_seed, run.scaling)
    if run.mean_weights is not None:
        shape, dtype = len(job.data.objective.terms) + 1, jax.dtypes.canonicalize_dtype(float)
        constants = constants._replace(mean_weights=np.broadcast_to(run.mean_weights, shape).astype(dtype))
    return replace(job, decided=constants)


def require_same_in_all_processes(jobs: Sequence[Job], checkpoint: Checkpoint | None) -> None:
    jobs[0].options.devices.require_equal(
        [checksums.of_repr(_identity(jobs)), bool(checkpoint and checkpoint.exists)],
        "the same data, whole and in the same order, the same network, optimizer, options and seed, and "
        "a checkpoint folder that all can read: fit shares out the rows",
    )


# What makes two runs the same. Errors show these names and files store them, so they must stay as they are.


def _identity(jobs: Sequence[Job]) -> Identity:
    job = jobs[0]
    return Identity(
        call=dict(_describe_call(jobs)),
        outcome=dict(_describe_outcome(jobs)),
        code=_fingerprints(job, job.batch_shapes),
        shapes=[leaf.shape for leaf in jax.tree.leaves(job.batch_shapes)],
        libraries=_libraries(),
        jaxnet=jaxnet.__version__,
    )


def _describe_call(jobs: Sequence[Job]) -> dict[str, str]:
    """What the user gave."""
    job, options = jobs[0], jobs[0].options
    found = {"the choice of seed and settings": as_text([member.settings for member in jobs])}
    found |= _describe_network(job.net)
    for prefix, data in ("", job.data), ("validation ", job.validation):
        if data is not None:
            found |= job.shared.get(("description", id(data)), partial(_describe_data, prefix, data))
    if jax.tree.leaves(given := given_weights(job.start)):
        found["the model to start from"] = f"one with checksum {checksums.of_arrays(given):08x}"
    shapes = {path: leaf.shape for path, leaf in paths.flatten(job.shapes.params).items()}
    classes = {name: sorted(table.items()) for name, table in job.data.checker.class_weight.items()}
    values = {
        "the shapes of the parameters": shapes,
        "the run to go on from": [member.earlier._total_steps if member.earlier else 0 for member in jobs],
        "bootstrap": options.bootstrap,
        "validation": options.fraction or job.validates,
        "penalty": job.step.objective.penalty,
        "class_weight": classes,
    }
    values |= {name: getattr(options, name) for name in _OPTIONS}
    values |= {
        name: getattr(options, name) for name in _OPTIONS_IF_GIVEN if getattr(options, name) is not None
    }
    return found | {name: as_text(value) for name, value in values.items()}


def _describe_outcome(jobs: Sequence[Job]) -> dict[str, str]:
    """What follows from the call and from what the run decided."""
    job, options = jobs[0], jobs[0].options
    split = checksums.of_arrays([(member.rows, member.held_rows) for member in jobs])
    made = [(_describe_network(member.net), as_text(member.step.objective.penalty)) for member in jobs]
    found = {
        "the split into training and validation rows": hex(split),
        "the checksum of the members' networks and penalties": hex(checksums.of_repr(made)),
    }
    if isinstance(options.folds, list):
        folds = [[np.asarray(rows, np.int64) for rows in fold] for fold in options.folds]
        found["the split into folds"] = hex(checksums.of_arrays(folds))
    elif options.folds:
        found["the split into folds"] = str(options.folds)
    if options.fraction:
        found["the share held out of each class"] = _describe_shares(job, options.fraction)
    if isinstance(job.step, GradientStep):
        distinct = {id(member.options.optimizer): member for member in jobs}
        found[_OPTIMIZER] = "; ".join(dict.fromkeys(map(_describe_optimizer, distinct.values())))
    return found


def _describe_network(net: Layer) -> dict[str, str]:
    def wiring(layer: Any) -> str:
        layer = walk.without_wrappers(layer)
        return f"Graph({layer.inputs} -> {layer.outputs})" if hasattr(layer, "nodes") else as_text(layer)

    found = {}
    for path, node in walk.nodes(net):
        sharing = f" sharing {node.shares}" if node.shares else ""
        found[f"the network's node '{path}'"] = f"{wiring(node.layer)} on {node.inputs}{sharing}"
    return found | {"the network": wiring(net)}


def _describe_data(prefix: str, data: Dataset) -> dict[str, str]:
    found = {}
    if data.source and data.source.is_list:
        batches: list[Batch] = list(data.source)
        sizes = sorted(map(rows_of, batches))
        found[f"the {prefix}list of batches"] = (
            f"{len(sizes)} of {sizes[0]} to {sizes[-1]} rows, "
            f"with checksum {checksums.of_rows(batches):08x}{checksums.of_repr(sizes):08x}"
        )
    if data.source and prefix:
        return found
    for field, tree in data.batch._asdict().items():
        tree = {"": tree} if field == "sample_weight" and isinstance(tree, np.ndarray) else tree
        for name, array in labelled(tree, f"the data in {prefix}{field}").items():
            if data.source:  # it may shuffle, so its first batch tells nothing but the kind of rows
                found[name] = f"batches of {array.dtype}"
            else:
                found[name] = f"{array.dtype}{list(array.shape)} with checksum {checksum(array):08x}"
    return found


def _describe_shares(job: Job, fraction: float) -> str:
    labels = np.zeros(len(job.data)) if job.data.labels is None else job.data.labels
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    held = np.bincount(classes[job.held_rows], minlength=len(sizes))
    return (
        "at least one row" if np.array_equal(held, rounded_shares(sizes, fraction)) else "as near as possible"
    )


def _describe_optimizer(job: Job) -> str:
    if recipe := recipe_of(job):
        return f"{recipe} over {job.epochs * job.steps_per_epoch} steps"
    return f"one with the numbers {traces.numbers(_optimizer_function(job).jaxpr)}"


def _optimizer_function(job: Job) -> UserFunction:
    optimizer = cast(GradientStep, job.step).optimizer
    if isinstance(optimizer, Recipe):
        optimizer = optimizer.build(job.epochs * job.steps_per_epoch)
    return optimizer_function(optimizer, job.shapes.params)


def _fingerprints(job: Job, batch: Batch) -> dict[str, str]:
    functions = job.step.user_functions(job.shapes, batch)
    # What is tracked has no effect on training, so it may change.
    found = {function.name: function.fingerprint for function in functions if function.name != "track"}
    if isinstance(job.step, GradientStep) and _OPTIMIZER not in found:
        found[_OPTIMIZER] = _optimizer_function(job).fingerprint
    return found


def _libraries() -> str:
    """All that a fingerprint depends on, beside the code and jaxnet's version."""
    versions = sys.version_info[:2], jax.__version__, optax.__version__
    return str((*versions, on_cpu(), jax.default_matmul_precision.value))


def _own_metrics(job: Job, weights: Weights) -> dict[str, float]:
    """The user's `Overall` metrics run on the host and have no trace. They are known by their values."""
    terms, data = job.step.objective.terms, job.validation or job.data
    names = [term.name(metric.name) for term in terms for metric in term.overall if not is_built_in(metric)]
    if not names or (data.source and not data.source.is_list):
        return {}
    scorer = Scorer(job.step.objective, job.options.devices, job.options.batch_size)
    scores = scorer.scores(weights, data, job.held_rows)
    return {f"the metric '{name}'": float(scores[name]) for name in names}


def _repeatable_metrics(job: Job, weights: Weights) -> dict[str, float]:
    """Those of `_own_metrics` that give the same twice. One that resamples at random cannot be compared."""
    first = _own_metrics(job, weights)
    again = _own_metrics(job, weights) if first else {}
    return {name: value for name, value in first.items() if again[name] == value}


def _close(old: float, new: float) -> bool:
    """Loosely, as another processor rounds otherwise."""
    return bool(np.isclose(old, new, rtol=1e-3, atol=1e-6))
