"""Checkpoints of earlier releases, turned into today's form as they are read. Nothing else knows of versions.

Releases 0.1.0 and 0.2.0 wrote the entries `ledger` and `identity`, and stacked a group's arrays along a first
axis. 0.2.0 added `draws`, `units`, and fingerprints of code. What they did not record becomes None.
"""

import ast
import contextlib
import re
from typing import Any

import jax
import numpy as np

from jaxnet.core import paths
from jaxnet.core.layer import Weights
from jaxnet.io import run_file
from jaxnet.io.archive import Archive, FileError
from jaxnet.io.run_file import SUITED, Identity, Progress, SavedRun, as_text

_SPLIT, _SHARES = "the split into training and validation rows", "the share held out of each class"
_BEFORE, _OLD_LIST = "the run to go on from", "the checksum of the list of batches"
_SETTINGS = "the choice of seed and settings"
_NEVER_RECORDED = (
    "the optimizer",
    "the split into folds",
    "the checksum of the members' networks and penalties",
)
_RECIPE_OF_0_1 = {"learning_rate": 0.004, "weight_decay": 0.05}
_LOWEST_IS_BEST = "loss", "error_rate", "rmse", "mae", "perplexity"


def read_runs(file: Archive) -> tuple[list[SavedRun], Progress | None]:
    """The runs in a file of any release and, if it is a checkpoint, where they stand."""
    if "runs" not in file and "ledger" not in file:
        raise FileError(f"'{file.path}' holds no run. For a model, use jn.load")
    with file.blamed():
        runs, progress = run_file.read(file) if "runs" in file else _read_ledger(file)
        run_file.check(runs)
    return runs, progress


def _read_ledger(file: Archive) -> tuple[list[SavedRun], Progress]:
    ledger, identity = file["ledger"], file["identity"]
    # 0.2.0 marked the runs that 0.1.0 had begun, and kept that release's recipe for them.
    begun_by_0_1 = "draws" not in file or "first_rules" in file
    progress = Progress(
        step=ledger["step"],
        ends=ledger["ends"],
        pending=_pending(ledger, identity),
        position=ledger["step"] - int(max(ledger["ends"], default=0)),
        series=None,
        default_recipe=_RECIPE_OF_0_1 if begun_by_0_1 else SUITED,
        identity=_identity(identity),
    )
    return _runs(file, ledger, identity), progress


def _runs(file: Archive, ledger: dict[str, Any], identity: dict[str, Any]) -> list[SavedRun]:
    names = "params", "state", "optimizer", "training", "average", "units"
    arrays: dict[str, Any] = {name: file[name] if name in file else None for name in names}
    shapes = {path: array.shape for path, array in paths.flatten(arrays["params"]).items()}
    stacked = arrays["training"] is None and (
        not shapes or as_text(shapes) != identity["the shapes of the parameters"]
    )
    all_settings = [_settings(text) for text in _items(identity[_SETTINGS])]
    seeds = file["draws"] if "draws" in file else [settings["seed"] for settings in all_settings]
    before = _items(identity["more"][_BEFORE]) if "more" in identity else ["0"] * len(seeds)
    columns = file["columns"] if "columns" in file else ()
    # A source's batches were divided by their rows, as if the mean weight were 1.
    from_source = any(text.startswith("batches of") for text in identity.values() if isinstance(text, str))

    runs = []
    for member, ending in enumerate(ledger["endings"]):
        own = jax.tree.map(lambda array, m=member: array[m], arrays) if stacked else arrays
        weights, training = (own["params"], own["state"]), own["training"]
        if stacked and own["average"]:
            weights, training = _averaged(weights, own["average"]), weights
        stopped, epochs, steps = ending or ("running", len(ledger["ends"]), ledger["step"])
        history = {name: values[member, :epochs] for name, values in ledger["history"].items()}
        total_steps = int(before[member]) + steps
        run = SavedRun(
            weights=weights,
            columns=columns,
            settings=all_settings[member],
            history=history,
            best_epoch=_best_epoch(history, identity.get("monitor")) if epochs else None,
            stopped=stopped,
            steps=steps,
            rows=None,
            validation_rows=None,
            recipe=None,
            optimizer=own["optimizer"],
            training=training,
            average=own["average"],
            averaged_steps=np.asarray(total_steps, float) if own["average"] else None,
            draw_seed=seeds[member],
            total_steps=total_steps,
            total_passes=epochs,
            epoch_ends=ledger["ends"][:epochs],
            setup={name: identity[name] for name in ("loss", "batch_size")},
            ended=ending is not None,
            kept=ledger["kept"][member],
            scaling=own["units"] or {},
            mean_weights=np.ones(()) if from_source else None,
        )
        runs.append(run)
    return runs


def _averaged(weights: Weights, average: Weights) -> Weights:
    """The average, which has only a single value in place of each frozen array."""
    return jax.tree.map(lambda own, mean: mean if mean.shape == own.shape else own, weights, average)


def _identity(old: dict[str, Any]) -> Identity:
    call: dict[str, str | None] = {name: text for name, text in old.items() if isinstance(text, str)}
    call.pop("tracer", None)
    outcome: dict[str, str | None] = dict.fromkeys(_NEVER_RECORDED)
    more = dict(old.get("more", {}))
    if more:
        outcome |= {_SPLIT: more.pop(_SPLIT), _SHARES: None}
        more.pop(_OLD_LIST, None)  # a sum of bytes, which many other lists match
        call |= more
        if set(_items(more[_BEFORE])) != {"0"}:  # a continued run drew as before, whatever its seed
            call[_SETTINGS] = None
    else:
        # 0.1.0 held out a row of every class, whatever that did to the share. Today's split may be another.
        is_fraction = old["validation"] not in ("True", "False")
        outcome |= {_SPLIT: None, _SHARES: "at least one row" if is_fraction else None}
        call |= {"class_weight": None, _BEFORE: None}
    call |= {"the list of batches": None, "the validation list of batches": None}
    if "tracer" not in old:
        return Identity(call, outcome, code={}, shapes=[], libraries="", jaxnet="0.1.0")
    python, jax_version, optax_version, _, *modes = ast.literal_eval(old["tracer"])
    libraries = str((python, jax_version, optax_version, *modes))
    if any(isinstance(value, float) for text in _items(old[_SETTINGS]) for value in _settings(text).values()):
        libraries = ""  # the code was traced with the numbers of another member, so it cannot be compared
    # These were hashes of bytecode and of optax's line numbers, which are no longer taken.
    overall = [
        f"the metric '{name}'" for name in re.findall(r"Overall\(name=(.*?), function", old["metrics"])
    ]
    code = {
        name: text for name, text in old["code"].items() if name not in ("what the settings make", *overall)
    }
    return Identity(call, outcome, code, old["traced"], libraries, jaxnet="0.2.0")


def _pending(ledger: dict[str, Any], identity: dict[str, Any]) -> dict[str, np.ndarray]:
    if not isinstance(columns := ledger["pending"], np.ndarray):
        return {name.replace("(raised)", "(auxiliary)"): totals for name, totals in columns}
    # 0.1.0 kept unnamed columns: for each output its weight, loss and metrics, and last any penalty.
    outputs = [*_settings(identity["loss"])] if identity["loss"].startswith("{") else [""]
    metrics = (
        _settings(text) if (text := identity["metrics"]).startswith("{") else dict.fromkeys(outputs, text)
    )
    names = []
    for output in outputs:
        scores = [_metric_name(item) for item in _items(metrics.get(output) or "[]")]
        names += [paths.join(output, name) for name in ("(weight)", "loss", *scores)]
    pending = dict(zip([*names, "(penalty)"], np.moveaxis(columns, -1, 0), strict=False))
    return pending | ({"(steps)": np.ones(columns.shape[:2])} if "(penalty)" in pending else {})


def _metric_name(text: str) -> str:
    """From `Metric(name=top_2, ...)`, or a function's own name."""
    return text.removeprefix("Metric(name=").partition(",")[0]


def _best_epoch(history: dict[str, np.ndarray], monitor: str | None) -> int:
    name, *best = _items(monitor) if monitor and monitor.startswith("[") else [monitor or "val_loss"]
    if name not in history:
        values = history.get("loss", next(iter(history.values()))) + history.get("penalty", 0)
    else:
        lowest = best == ["lowest"] if best else name.endswith(_LOWEST_IS_BEST)
        values = history[name] if lowest else -history[name]
    return int(np.where(np.isnan(values), np.inf, values).argmin())


def _settings(text: str) -> dict[str, Any]:
    """A dict from what `as_text` made of it. Values stay text, unless they are numbers or the like."""
    settings = {}
    for name, _, value in (item.partition(": ") for item in _items(text)):
        settings[name] = value
        with contextlib.suppress(ValueError, SyntaxError):
            if as_text(literal := ast.literal_eval(value)) == value and not isinstance(literal, list | dict):
                settings[name] = literal
    return settings


def _items(text: str) -> list[str]:
    """The items of a list or dict, as `as_text` wrote it."""
    items, depth = [], 0
    for part in text[1:-1].split(", ") if text[1:-1] else ():
        items.append(f"{items.pop()}, {part}" if depth else part)
        depth += sum(map(part.count, "([{")) - sum(map(part.count, ")]}"))
    return items
