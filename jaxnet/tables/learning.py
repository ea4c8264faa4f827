"""From a table to a predictor: learn the columns, choose the folds, train, and calibrate on held-out rows."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxnet.core import paths
from jaxnet.layers.ensemble import Ensemble
from jaxnet.runtime.batching import take
from jaxnet.tables import recipe
from jaxnet.tables.columns import (
    Categories,
    Column,
    Identifier,
    Quantity,
    count_ids,
    encode,
    learn_columns,
    positions,
)
from jaxnet.tables.noise import Noise
from jaxnet.tables.predictor import Predictor, Schema, outputs_of
from jaxnet.tables.reading.table import Table
from jaxnet.tables.recipe import Settings
from jaxnet.tables.splits import Fold, Rows, Split, distinct_rows, repeats_by_chance, used
from jaxnet.tables.targets import Amounts, Classes, Outputs, Targets
from jaxnet.tables.thresholds import with_thresholds
from jaxnet.tables.trend import Trend
from jaxnet.training.runs import Runs

_FEW_ROWS = 64
_LARGEST_TRUTH_TABLE = 11
_CALIBRATION_VALUES = 2_000_000
_CALIBRATION_ROWS = 20_000
_FEWEST_TO_REHEARSE = 50
_LATEST = 0.2


class Learned(NamedTuple):
    predictor: Predictor
    runs: Runs


def learn(table: Table, classes: bool, settings: Settings, split: Split) -> Learned:
    columns = learn_columns(table)
    table, split = _merged(table, columns, split)
    general = tuple(_for_new_groups(column, table, split) for column in columns)
    predictor, runs = _learn(table, general, classes, split, settings)
    if split.in_time and table.rows >= _FEWEST_TO_REHEARSE:
        predictor = _for_later_rows(predictor, table, split, settings)
    # That model is for new patients and periods. Known ones get a second, which may use their other rows.
    time = next((c.name for c in columns if c.name == split.time and isinstance(c, Quantity)), None)
    if split.within is not None and (time or general != columns):
        regulars, _ = _learn(table, columns, classes, Split(split.within, split.description), settings)
        predictor = Predictor(replace(predictor.schema, time=time), predictor.ensemble, regulars)
    return Learned(predictor, runs)


def _for_new_groups(column: Column, table: Table, split: Split) -> Column:
    """Categories that each belong to one group say nothing of a new group, and so become identifiers."""
    if split.within is None or split.in_time or not isinstance(column, Categories):
        return column
    known = table.x[column.name].known
    places = table.x[column.name].array[known]
    within = distinct_rows([places, split.groups[known]], len(places)).max() + 1 == len(np.unique(places))
    return Identifier(**vars(column)) if within else column


def _merged(table: Table, columns: tuple[Column, ...], split: Split) -> tuple[Table, Split]:
    """If the table is copies of a few rows: just those, in a fixed order, weighted by their copies."""

    def distinct(table: Table) -> Rows:
        arrays = [values.array for values in used(table, columns)]
        return distinct_rows([*arrays, *table.y.values()], table.rows)

    if distinct(table.take(slice(20 * _FEW_ROWS))).max() >= _FEW_ROWS:
        return table, split
    _, first, places = np.unique(distinct(table), return_index=True, return_inverse=True)
    if len(first) > _FEW_ROWS or (len(first) == table.rows and not np.ptp(table.weights)):
        return table, split
    return table.take(first)._replace(weights=np.bincount(places, table.weights)), split.take(first)


def _folds(
    table: Table, columns: tuple[Column, ...], classes: bool, split: Split, members: int
) -> list[Fold]:
    """There are none if the table holds every possible row: no row can be spared then, or needs to be."""
    repeated = table.rows <= _FEW_ROWS and table.weights.sum() >= 2 * table.rows
    if (repeated and repeats_by_chance(table, columns)) or (classes and _is_truth_table(table, columns)):
        return []
    return split.folds(members, table.first_target if classes else None)


def _is_truth_table(table: Table, columns: tuple[Column, ...]) -> bool:
    """Whether it is tiny and has every combination of its inputs once, as XOR does."""
    inputs = [values.array for values in used(table, columns)]
    if table.rows > _LARGEST_TRUTH_TABLE or len(inputs) < 2:
        return False
    combinations = math.prod(len(np.unique(values)) for values in inputs)
    return combinations == table.rows == distinct_rows(inputs, table.rows).max() + 1


def _learn(
    table: Table, columns: tuple[Column, ...], classes: bool, split: Split, settings: Settings
) -> Learned:
    columns = with_thresholds(columns, table, classes, split)
    folds = _folds(table, columns, classes, split, settings.members)
    if classes:
        return _learn_classes(table, columns, folds, settings)
    return _learn_amounts(table, columns, folds, split, settings)


def _learn_classes(
    table: Table, columns: tuple[Column, ...], folds: list[Fold], settings: Settings
) -> Learned:
    x, targets = encode(columns, table), Classes.learn(table.y)
    y, net = targets.encode(table.y), recipe.network(x, count_ids(columns), targets, settings.net)
    runs = recipe.train(net, x, y, table.weights, targets, folds, settings)
    rows, logits = _held_out(runs.ranked, x, targets)
    ensemble = _sharpened(runs.ensemble, targets.sharpness(logits, y[rows], table.weights[rows]))
    return Learned(Predictor(Schema(columns, True, targets), ensemble), runs)


def _learn_amounts(
    table: Table, columns: tuple[Column, ...], folds: list[Fold], split: Split, settings: Settings
) -> Learned:
    """First a trend, then networks for what it leaves over, and then the noise that both leave."""
    x, places, y = encode(columns, table), positions(columns, table), table.amounts
    trends, lines = zip(*(Trend.learn(x, places, one, table.weights, folds) for one in y.T), strict=True)
    rest = y - np.stack([trend(x, places) for trend in trends], axis=1)
    std = np.sqrt(np.average(rest**2, axis=0, weights=table.weights))
    signs = tuple(bool((column >= 0).all()) for column in y.T)
    targets = Amounts(tuple(table.y), (0.0,) * len(std), std.tolist(), trends=trends, nonnegative=signs)

    net = recipe.network(x, count_ids(columns), targets, settings.net)
    runs = recipe.train(net, x, targets.encode(rest), table.weights, targets, folds, settings)

    rows, outputs = _held_out(runs.ranked, x, targets)
    predicted = outputs * std + np.stack(lines, axis=1)[rows]
    errors = y[rows] - predicted
    if folds:
        apart = (outputs - outputs_of(runs.ensemble, take(x, rows))) * std
        errors = errors * _for_ensemble(errors, apart, len(runs.ranked))
    noises = [
        Noise.learn(take(x, rows), guess, error, table.weights[rows], split.take(rows))
        for guess, error in zip(predicted.T, errors.T, strict=True)
    ]
    return Learned(Predictor(Schema(columns, True, replace(targets, errors=noises)), runs.ensemble), runs)


def _for_ensemble(errors: Outputs, apart: Outputs, members: int) -> np.ndarray:
    """For each target, the ensemble's error on new rows over a member's on those that it held out.

    The first factor is for averaging, which takes away the variance between the members. `apart` overstates
    that variance, since the other members trained on these rows, so its share is capped. The second factor
    is for a member looking too good on the rows that chose its best epoch.
    """
    share = np.minimum(np.abs(apart).mean(axis=0) / (np.abs(errors).mean(axis=0) + 1e-300), 0.6)
    return np.sqrt(1 - share**2) * (1 + 2 * members / len(errors))


def _held_out(runs: Runs, x: dict[str, np.ndarray], targets: Targets) -> tuple[Rows, Outputs]:
    """A sample of the rows that each member held out (or else of all), and its outputs for them."""
    most = min(_CALIBRATION_VALUES // np.prod(targets.shape), _CALIBRATION_ROWS) // len(runs) + 1
    held = [
        np.arange(len(x["numbers"])) if run.validation_rows is None else run.validation_rows for run in runs
    ]
    rows = [one[:: len(one) // most + 1] for one in held]
    outputs = [outputs_of(run.model, take(x, one)) for run, one in zip(runs, rows, strict=True)]
    return np.concatenate(rows), np.concatenate(outputs)


def _sharpened(ensemble: Ensemble, factor: float) -> Ensemble:
    """With its logits multiplied by the factor."""
    head = jax.tree.map(lambda array: array * factor, paths.get(ensemble.params, "0/head"))
    return replace(ensemble, params=paths.put(ensemble.params, "0/head", head))


def _for_later_rows(predictor: Predictor, table: Table, split: Split, settings: Settings) -> Predictor:
    """Make the predictor less sure, as the future is harder to predict than a gap in the past.

    A rehearsal, trained on the earlier rows and tested on the latest, shows by how much.
    """
    rows, held = split.hold_out(_LATEST)
    past, future, targets = table.take(rows), table.take(held), predictor.schema.targets
    classes = isinstance(targets, Classes)
    settings = settings._replace(members=min(settings.members, 4))
    rehearsal = _learn(past, learn_columns(past), classes, split.take(rows), settings).predictor
    if isinstance(targets, Classes):
        known = rehearsal.schema.targets
        assert isinstance(known, Classes)
        y = known.encode(future.y).reshape(future.rows, -1)
        seen = (y >= 0).all(axis=1)
        logits = outputs_of(rehearsal.ensemble, encode(rehearsal.schema.columns, future))
        factor = known.sharpness(logits[seen], y[seen], future.weights[seen]) if seen.any() else 1
        return replace(predictor, ensemble=_sharpened(predictor.ensemble, min(factor, 1)))
    rehearsed, claimed = rehearsal.amounts(future), predictor.amounts(future)
    middle, half = (rehearsed.high + rehearsed.low) / 2, (claimed.high - claimed.low) / 2
    misses = np.abs(future.amounts - middle) / np.where(half > 0, half, np.inf)
    factors = np.maximum(np.quantile(misses, 0.9, axis=0), 1)
    errors = [noise.scaled(factor) for noise, factor in zip(targets.errors, factors, strict=True)]
    return replace(predictor, schema=replace(predictor.schema, targets=replace(targets, errors=errors)))
