"""The entries in which a file holds runs: one that `jn.save` wrote, or the members of a checkpoint."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxnet.core.layer import Layer, Weights
from jaxnet.io.archive import Archive, FileError
from jaxnet.io.codec import Encoder
from jaxnet.io.places import FilePath
from jaxnet.runtime.frames import Columns

SUITED = "suited"

_TRAINED_ON = re.compile(r"(runs/\d+/)?(params|state|weights|optimizer|training|average)/")


@dataclass(frozen=True)
class SavedRun:
    """A `Run` without its network, as plain values. Fields that `Run` has too mean the same.

    Attributes:
        weights: those of its model. In a checkpoint they are the latest.
        recipe: the fields of its `Recipe`, if it is known to have used one.
        optimizer: the arrays of its optimiser's state, in the order of `jax.tree.leaves`.
        training: the weights that the optimiser works on, where those are others than the model's.
        total_steps, total_passes: counting the runs that it went on from.
        ended: in a checkpoint, whether it has stopped for good while its group may go on.
        kept: in a checkpoint, the weights that it will return, if not the latest.
        scaling, mean_weights: in a checkpoint, the data's units and mean sample weights, as first measured.
        repeat: in a sweep's checkpoint, how many earlier members have settings that read the same as text.
    """

    weights: Weights
    columns: Columns
    settings: dict[str, Any]
    history: dict[str, np.ndarray]
    best_epoch: int | None
    stopped: str
    steps: int
    rows: np.ndarray | None
    validation_rows: np.ndarray | None
    recipe: dict[str, Any] | None
    optimizer: list[Any] | None
    training: Weights | None
    average: Weights | None
    averaged_steps: Any
    draw_seed: int
    total_steps: int
    total_passes: int
    epoch_ends: np.ndarray
    step_history: dict[str, np.ndarray] = field(default_factory=dict)
    setup: dict[str, Any] = field(default_factory=dict)
    ended: bool = False
    kept: Weights | None = None
    scaling: dict[str, Any] = field(default_factory=dict)
    mean_weights: np.ndarray | None = None
    repeat: int | None = None


@dataclass(frozen=True)
class Identity:
    """What a call must match to resume a checkpoint. An entry of None was not recorded.

    Attributes:
        call, outcome: descriptions of the arguments, and of what followed from them, by name.
        code: the fingerprints of the user's functions and the optimiser, for a batch of these `shapes`.
        libraries, jaxnet: the versions under which they were traced.
        metrics: the values of the user's `Overall` metrics for the saved weights.
    """

    call: dict[str, str | None]
    outcome: dict[str, str | None]
    code: dict[str, str]
    shapes: list[tuple[int, ...]]
    libraries: str
    jaxnet: str
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    """Where a checkpoint's group stands.

    Attributes:
        ends: the step at which each epoch ended.
        pending: the totals of the unfinished epoch, with a first axis of members.
        position: how many batches of a source's current pass have been trained on.
        series: what the runs' `step_history` needs to go on, if they have one.
        default_recipe: the fields of the `Recipe` that `fit` chose, if the user gave no optimiser. It is
            `SUITED` if all that is known is that `fit` chose it to suit the first weights.
    """

    step: int
    ends: np.ndarray
    pending: dict[str, np.ndarray]
    position: int
    series: dict[str, Any] | None
    default_recipe: dict[str, Any] | str | None
    identity: Identity


def entries(runs: Sequence[SavedRun], progress: Progress | None = None) -> dict[str, Any]:
    """What to write. A lone run's weights are stored as a model's are, so that `jn.load` reads them."""
    arrays = {id(rows): rows for run in runs for rows in (run.rows, run.validation_rows) if rows is not None}
    numbers = {identity: number for number, identity in enumerate(arrays)}  # members share most of their rows
    records: list[dict[str, Any]] = [
        vars(run)
        | {"rows": numbers.get(id(run.rows)), "validation_rows": numbers.get(id(run.validation_rows))}
        | {"settings": {name: _storable(value) for name, value in run.settings.items()}}
        | {"history": [*run.history.items()]}  # a score's name may hold anything, and an array's may not
        | {"step_history": [*run.step_history.items()]}
        for run in runs
    ]
    found: dict[str, Any] = {"runs": records, "rows": [*arrays.values()]}
    if len(runs) == 1:
        found["params"], found["state"] = records[0].pop("weights")
        found["columns"] = runs[0].columns
    if progress:
        pending, identity = [*progress.pending.items()], vars(progress.identity)
        found["progress"] = vars(progress) | {"pending": pending, "identity": identity}
    return found


def net_entries(nets: Sequence[Layer]) -> dict[str, Any]:
    """A checkpoint's networks, if they can be saved. Resuming does not need them."""
    with contextlib.suppress(TypeError, ValueError):
        Encoder().encode([*nets], "nets")
        return {"net": nets[0]} if len(nets) == 1 else {"nets": [*nets]}
    return {}


def open_file(path: FilePath, custom: Iterable[Any], place: Callable[[np.ndarray], Any]) -> Archive:
    """The file, with `place` applied to each of the weights and the optimiser's arrays as it is read."""
    return Archive(path, custom, lambda name, array: place(array) if _TRAINED_ON.match(name) else array)


def read(file: Archive) -> tuple[list[SavedRun], Progress | None]:
    """The inverse of `entries`."""
    arrays, runs = file["rows"], []
    for record in file["runs"]:
        if "weights" not in record:
            record["weights"] = file["params"], file["state"]
        for name in "rows", "validation_rows":
            record[name] = None if record[name] is None else arrays[record[name]]
        for name in "history", "step_history":
            record[name] = dict(record[name])
        runs.append(SavedRun(**record))
    if "progress" not in file:
        return runs, None
    fields = file["progress"]
    fields |= {"pending": dict(fields["pending"]), "identity": Identity(**fields["identity"])}
    return runs, Progress(**fields)


def check(runs: Sequence[SavedRun]) -> None:
    """Refuse what is not in the form of runs. A file may hold anything."""
    if not runs:
        raise ValueError("its list of runs is empty")
    for run in runs:
        counts = run.steps, run.total_steps, run.total_passes, run.draw_seed, run.best_epoch or 0
        if not all(isinstance(count, int | np.integer) and count >= 0 for count in counts):
            raise ValueError("a run's steps, epochs and seed must be whole numbers")
        curves = [*run.history.values(), *run.step_history.values(), run.epoch_ends]
        if not run.history or not all(isinstance(curve, np.ndarray) and curve.ndim == 1 for curve in curves):
            raise ValueError("a run's history must have arrays with a value for each epoch or step")
        if not (
            isinstance(run.settings, dict) and isinstance(run.setup, dict) and isinstance(run.stopped, str)
        ):
            raise TypeError("a run's settings and setup must be dicts, and why it stopped must be text")


def read_net(file: Archive, member: int) -> Layer:
    if "net" not in file and "nets" not in file:
        raise FileError(f"'{file.path}' holds weights but not their network. Pass that as net=")
    return file["net"] if "net" in file else file["nets"][member]


def _storable(setting: Any) -> Any:
    """A sweep's setting may be any object, such as a layer. Those are stored as text."""
    if type(setting) in (list, tuple):
        return type(setting)(map(_storable, setting))
    return setting if setting is None or isinstance(setting, bool | int | float | str) else as_text(setting)


def as_text(value: Any) -> str:
    """A description without memory addresses. Defaults are left out, so that new options do not change it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        given = [(f.name, getattr(value, f.name), f.default) for f in dataclasses.fields(value) if f.compare]
        shown = [f"{name}={as_text(item)}" for name, item, default in given if np.any(item != default)]
        return f"{type(value).__name__}({', '.join(shown)})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {as_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_text, value))}]"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))
