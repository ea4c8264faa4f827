"""A file as a model's inputs and targets."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxnet.core.errors import DataError
from jaxnet.tables.frames import Kind
from jaxnet.tables.predictor import Schema
from jaxnet.tables.spelling import GAPS_AMONG_NUMBERS, as_text, places
from jaxnet.tables.targets import Classes
from jaxnet_cli.files.arrow import matches, only, pc
from jaxnet_cli.files.cells import guess_kind, typed
from jaxnet_cli.files.sheet import Options, Sheet, listed, shown
from jaxnet_cli.files.source import open_sheet

_MOST_NUMBERED_CLASSES = 20
_TARGET_KINDS: dict[str, Kind] = {"classification": "category", "regression": "number"}


class Table(NamedTuple):
    x: pa.Table
    y: pa.Table

    def take(self, rows: np.ndarray) -> "Table":
        return Table(self.x.take(rows), self.y.take(rows))


def say(message: str) -> None:
    print(message, file=sys.stderr)


class Training(NamedTuple):
    """The rows that have a target, the kinds that need no more guessing, and what the file was like."""

    table: Table
    kinds: dict[str, Kind]
    classes: bool
    decimal_comma: bool


def for_training(args: Namespace) -> Training:
    sheet, options = _open(args, args.target)
    targets = [*dict.fromkeys(sheet.find(args.target))]
    asked: dict[str, Kind] = {}
    for kind in "number", "category", "date", "ignore":
        for name in sheet.find(getattr(args, kind)):
            if name in targets or asked.setdefault(name, kind) != kind:
                raise ValueError(
                    f"--{kind}: {shown(name)} has another role too. A target's kind is set by --task"
                )
    inputs = [name for name in sheet.columns if name not in targets and asked.get(name) != "ignore"]
    if not inputs:
        raise DataError(f"{sheet.name} has no column to predict from. If it should have, set --separator")
    kinds: dict[str, Kind] = {name: asked.get(name) or guess_kind(sheet, name, options) for name in inputs}
    told: dict[str, Kind] = {name: kind for name, kind in kinds.items() if kind != "number" or name in asked}
    for name in targets:
        kinds[name] = _TARGET_KINDS[args.task] if args.task else guess_kind(sheet, name, options)
        if kinds[name] == "date":
            raise DataError("a date cannot be a target. Predict a number of days instead")
    columns = typed(sheet, kinds, options)
    classes = (
        args.task == "classification" if args.task else _are_classes([columns[name] for name in targets])
    )
    if classes:
        labels = typed(sheet, dict.fromkeys(targets, "category"), options)
        columns |= {name: _as_labels(only(columns[name].is_valid(), labels[name])) for name in targets}
    return Training(_with_targets(_table(columns, inputs, targets)), told, classes, "comma" in sheet.styles)


def _as_labels(texts: pa.Array) -> pa.Array:
    """Whole numbers and Booleans as such, as a frame would hold them."""
    for pattern, kind in (r"0|-?[1-9]\d{0,14}", pa.int64()), ("True|False", pa.bool_()):
        if pc.all(matches(texts, pattern)).as_py():
            return texts.cast(kind)
    return texts


def _are_classes(targets: list[pa.Array]) -> bool:
    """Text is classes, and so are two numbers, or a few whole numbers that recur."""
    answers = set()
    for cells in targets:
        values = cells.drop_null().unique().to_pylist()
        few = len(values) <= min(_MOST_NUMBERED_CLASSES, len(cells) / 3)
        answers.add(
            cells.type == pa.string() or len(values) <= 2 or (few and all(v % 1 == 0 for v in values))
        )
    if len(answers) > 1:
        raise DataError("some targets are classes and some amounts. Train a model for each, or set --task")
    return answers.pop()


def for_model(args: Namespace, schema: Schema, with_targets: bool) -> Table:
    """The columns that a model uses, under the names that it knows."""
    kinds: dict[str, Kind] = {
        column.name: column.kind for column in schema.columns if column.kind != "ignore"
    }
    inputs, targets = [*kinds], [*schema.targets.names] if with_targets else []
    for name in targets:
        kinds[name] = "category" if isinstance(schema.targets, Classes) else "number"
    sheet, options = _open(args, [*kinds])
    spelled = dict(zip(kinds, sheet.find(kinds), strict=True))
    sheet.styles.update(["comma"] if schema.decimal_comma else [])
    options = replace(options, missing=options.missing or schema.missing or None)
    amounts: dict[str, Kind] = {spelled[name]: kind for name, kind in kinds.items() if kind != "category"}
    texts: dict[str, Kind] = {spelled[name]: kind for name, kind in kinds.items() if kind == "category"}
    # NA may be one of the model's categories, so the model is left to say what is a gap.
    read = typed(sheet, amounts, options) | typed(
        sheet, texts, replace(options, missing=options.missing or [])
    )
    columns = {name: read[spelled[name]] for name in kinds}
    if with_targets and isinstance(schema.targets, Classes):
        for name, labels in zip(targets, schema.targets.labels, strict=True):
            columns[name] = _as_known(columns[name], [*map(as_text, labels)])
    table = _table(columns, inputs, targets)
    return _with_targets(table) if with_targets else table


def _as_known(cells: pa.Array, labels: list[str | None]) -> pa.Array:
    """Classes in the model's spelling. One that it lacks stays, unless it looks like a gap."""
    found = cells.drop_null().unique()
    spelled = [
        labels[place] if place >= 0 else None if text.lower() in GAPS_AMONG_NUMBERS else text
        for text, place in zip(found.to_pylist(), places(found.to_pylist(), labels), strict=True)
    ]
    return pa.array(spelled, pa.string()).take(pc.index_in(cells, found))


def _open(args: Namespace, expected: Sequence[str]) -> tuple[Sheet, Options]:
    options = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
    sheet = open_sheet(args.file, expected, options)
    say("; ".join([f"{sheet.name}: {sheet.rows:,} rows, {len(sheet.columns):,} columns", *sheet.notes]))
    return sheet, options


def _table(columns: dict[str, pa.Array], inputs: list[str], targets: list[str]) -> Table:
    return Table(*(pa.table({name: columns[name] for name in names}) for names in (inputs, targets)))


def _with_targets(table: Table) -> Table:
    known = np.all([pc.is_valid(column).to_numpy() for column in table.y.columns], axis=0)
    if not known.any():
        raise DataError(f"no row has a value for {listed(table.y.column_names)}")
    if known.all():
        return table
    say(f"rows without a target are left out: {(~known).sum():,}")
    return table.take(np.flatnonzero(known))
