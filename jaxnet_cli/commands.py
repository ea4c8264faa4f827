"""The four commands."""

import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxnet as jn
from jaxnet.core.extras import require_extra
from jaxnet.io.archive import Archive
from jaxnet.io.model_file import read_model
from jaxnet.tables.columns import encode, learn_columns
from jaxnet.tables.frames import Frame, target_columns
from jaxnet.tables.predictor import Predictor, Schema, learn
from jaxnet.tables.targets import Amounts, Classes
from jaxnet.training.data.splitting import hold_out
from jaxnet_cli import reading, scoring
from jaxnet_cli.files.sheet import listed, shown
from jaxnet_cli.output import show, write_csv
from jaxnet_cli.reading import Table, say

_FEWEST_ROWS = 10
_REPORTED_ROWS = 10_000


def train(args: Namespace) -> None:
    _check_outputs(args)
    table, kinds, classes, decimal_comma = reading.for_training(args)
    training, test = _split(table, classes, args.test)
    frame, weights = Frame(training.x), np.ones(len(training.x))
    task, other = ("classification", "regression") if classes else ("regression", "classification")
    say(f"task: {task} of {listed(table.y.column_names)} (--task {other} changes that)")
    columns = learn_columns(frame, weights, kinds)
    say("\n".join(f"  {shown(column.name)}: {column}" for column in columns))
    if all(column.kind == "ignore" for column in columns):
        raise jn.DataError("no column is left to predict from")
    say(f"training on {frame.rows:,} rows")
    options = {"epochs": args.epochs, "seed": args.seed, "progress": True}
    y = target_columns(training.y)
    predictor, runs = learn(frame, y, weights, columns, Classes if classes else Amounts, **options)
    schema = replace(predictor.schema, missing=args.missing, decimal_comma=decimal_comma)
    Predictor(schema, predictor.ensemble).save(args.out)
    say(f"wrote {args.out}")
    scores = scoring.scores(predictor, test, training.y) if test else {}
    facts = _facts(predictor.schema) | {"training_rows": frame.rows, "test_rows": len(table.x) - frame.rows}
    show(
        args.json, facts | {"scores": scores}, scoring.as_lines(scores, f"{facts['test_rows']:,} unseen rows")
    )
    if args.report:
        _report(args.report, runs.best, predictor.schema, test or training)
        say(f"wrote {args.report}")


def _check_outputs(args: Namespace) -> None:
    """Before the work is done, and not after."""
    if args.report:
        require_extra("plot", "--report", "matplotlib")
    taken = {"the data": Path(args.file)}
    for flag, name in ("--out", args.out), ("--report", args.report):
        if name is None:
            continue
        path = Path(name).resolve()
        for what, other in taken.items():
            if path == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
                raise ValueError(f"{flag} {name} would overwrite {what}. Choose another name")
        folder = next(parent for parent in [*path.parents, path] if parent.exists())
        if (path.exists() and not path.is_file()) or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise OSError(f"{flag}: no file can be written at {name}")
        taken["the model"] = path


def _split(table: Table, classes: bool, share: float) -> tuple[Table, Table | None]:
    values, labels = np.unique(table.y.column(0).to_numpy(), return_inverse=True)
    if len(labels) < _FEWEST_ROWS:
        raise jn.DataError(f"{len(labels)} rows are too few to learn from: it takes {_FEWEST_ROWS}")
    if len(values) == 1 or (classes and len(values) == len(labels)):
        problem = "the same value" if len(values) == 1 else "another class"
        raise jn.DataError(f"the target {shown(table.y.column_names[0])} has {problem} in every row")
    if not share:
        return table, None
    kept, held = hold_out(len(labels), share, labels if classes else None)
    return table.take(kept), table.take(held)


def _report(path: str, run: jn.Run, schema: Schema, table: Table) -> None:
    targets, table = (
        schema.targets,
        table.take(np.arange(0, len(table.x), len(table.x) // _REPORTED_ROWS + 1)),
    )
    y, known = targets.encode(target_columns(table.y))
    x = encode(schema.columns, Frame(table.x.filter(known)))
    names = targets.labels[0] if isinstance(targets, Classes) else None
    title = f"{', '.join(targets.names)}: the ensemble's best member"
    jn.report(run, path, x, y[known], loss=targets.loss, classes=names, title=title)


def predict(args: Namespace) -> None:
    predictor = Predictor.read(Archive(args.model))
    targets = predictor.schema.targets
    frame, columns = Frame(reading.for_model(args, predictor.schema, with_targets=False).x), {}
    if isinstance(targets, Classes):
        for name, labels, scores in zip(
            targets.names, targets.arrays, predictor.log_probabilities(frame), strict=True
        ):
            columns[name] = labels[scores.argmax(axis=1)].tolist()
            for label, score in zip(labels, scores.T, strict=True) if args.uncertainty else ():
                columns[f"P({name}={label})"] = np.exp(score).round(6).tolist()
    else:
        for name, mean, std in zip(targets.names, *map(np.transpose, predictor.amounts(frame)), strict=True):
            columns |= {name: mean.tolist()} | ({f"std({name})": std.tolist()} if args.uncertainty else {})
    if args.json:
        show(True, columns, ())
    else:
        write_csv(columns)


def evaluate(args: Namespace) -> None:
    predictor = Predictor.read(Archive(args.model))
    table = reading.for_model(args, predictor.schema, with_targets=True)
    scores, rows = scoring.scores(predictor, table, table.y), len(table.x)
    show(args.json, {"rows": rows, "scores": scores}, scoring.as_lines(scores, f"{rows:,} rows"))


def inspect(args: Namespace) -> None:
    if "table" not in (file := Archive(args.model)):
        model = read_model(file)
        return show(args.json, {"parameters": _size(model), "network": repr(model.net)}, [repr(model)])
    predictor = Predictor.read(file)
    facts: dict[str, Any] = _facts(predictor.schema) | {"parameters": _size(predictor.ensemble)}
    lines = [f"{facts['task']} of {listed(facts['targets'])}, by {facts['parameters']:,} parameters"]
    lines += [f"classes of {shown(name)}: {listed(labels, 50)}" for name, labels in facts["classes"].items()]
    show(args.json, facts, lines + [f"  {shown(name)}: {read}" for name, read in facts["columns"].items()])


def _size(model: jn.Model) -> int:
    return sum(np.size(array) for array in jax.tree.leaves(model.params))


def _facts(schema: Schema) -> dict[str, Any]:
    targets = schema.targets
    classes = dict(zip(targets.names, targets.labels, strict=True)) if isinstance(targets, Classes) else {}
    return {
        "task": "classification" if classes else "regression",
        "targets": targets.names,
        "classes": classes,
        "columns": {column.name: str(column) for column in schema.columns},
    }
