"""Which rows are held out together."""

import numpy as np
import pandas as pd
import pytest
from tables.test_tables import table_of

from jaxnet.tables.columns import learn_columns
from jaxnet.tables.splits import choose_split

ROWS = 300
RNG = np.random.default_rng(0)
NOISE = pd.DataFrame(RNG.normal(size=(ROWS, 2)), columns=["a", "b"])
WHO = RNG.permutation(ROWS) // 5
DAYS = np.datetime64("2024-01-01") + (np.arange(ROWS) // 3).astype("m8[D]")


def split_of(x, y=None, groups=None, kinds=None, **options):
    y = RNG.normal(size=len(x)) if y is None else y
    table = table_of(x, kinds)._replace(y={"y": np.asarray(y)}, groups=groups)
    return choose_split(table, learn_columns(table), **options)


def straddles(split, units):
    folds = [split.hold_out(0.2), *split.folds(6)]
    assert len(folds) == 7
    assert all(0.12 < len(held) / len(units) < 0.24 for _, held in folds)
    return any({*units[rows]} & {*units[held]} for rows, held in folds)


def test_copies_stay_together_whatever_their_row_numbers():
    x, y = NOISE.iloc[WHO].assign(id=range(ROWS)), WHO % 2
    assert not straddles(split_of(x, y), WHO)
    assert straddles(split_of(x, y, split="random"), WHO)
    survey = RNG.integers(5, size=(ROWS, 12))[WHO]
    assert not straddles(split_of(survey, y), WHO)
    assert not straddles(split_of(survey[:, :1], NOISE["a"][WHO]), WHO)


def test_rows_that_are_equal_by_chance_are_independent():
    bits = RNG.integers(2, size=(ROWS, 3))
    assert split_of(bits, bits.sum(axis=1) % 2).description == "rows at random"
    assert split_of(NOISE.iloc[WHO]).description == "rows at random"  # each has a target of its own


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("patient_id", WHO),
        ("CustomerNo", WHO),
        ("subject", [chr(65 + n // 10) + chr(65 + n % 10) for n in WHO]),
        ("x", [f"C{n:04}" for n in WHO]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_repeated_identifier_keeps_its_rows_together(name, cells):
    split = split_of(NOISE.assign(**{name: cells}))
    assert not straddles(split, WHO)
    assert name in split.description


def test_ordinary_columns_are_no_identifiers_and_no_times():
    x = NOISE.assign(
        uv_index=WHO % 11,
        age=WHO,
        town=[f"town {n % 12}" for n in WHO],
        month=np.arange(ROWS) % 12,
        born=DAYS[WHO],
    )
    x["clock"] = [f"{row % 24}:00" for row in range(ROWS)]
    assert split_of(x).description == "rows at random"


def test_ignored_columns_still_tell_how_to_split():
    assert not straddles(split_of(NOISE.assign(user=WHO), kinds={"user": "ignore"}), WHO)
    assert split_of(NOISE.assign(day=DAYS), kinds={"day": "ignore"}).in_time


def test_a_few_groups_of_mixed_classes_are_each_held_out():
    y, site = np.arange(ROWS) % 7, np.arange(ROWS) // 100
    assert sorted({*site[held]}.pop() for _, held in split_of(NOISE, y, groups=site).folds(6, y)) == [0, 1, 2]


def test_given_groups_take_the_place_of_guesses():
    assert not straddles(split_of(NOISE.assign(day=DAYS), groups=WHO), WHO)


@pytest.mark.parametrize(
    ("name", "times", "options"),
    [
        ("day", DAYS, {}),
        ("day", DAYS[::-1], {}),
        ("day", np.tile(DAYS[::3], 3), {}),
        ("Year", 1950 + np.arange(ROWS) // 6, {}),
        ("when", WHO, {"time": "when"}),
    ],
    ids=["rising", "falling", "shop after shop", "years", "told"],
)
def test_a_table_in_time_order_is_scored_on_its_latest_rows(name, times, options):
    split = split_of(NOISE.assign(**{name: times}), **options)
    rows, held = split.hold_out(0.2)
    assert len(held) == 60
    assert times[rows].max() < times[held].min()
    for rows, held in split.folds(6):
        assert not ((times[held].min() <= times[rows]) & (times[rows] <= times[held].max())).any()


def test_in_time_brief_groups_stay_whole_and_lasting_ones_go_on():
    orders = np.arange(ROWS) // 7
    assert not straddles(split_of(NOISE.assign(day=DAYS, order_id=orders)), orders)
    assert split_of(NOISE.assign(day=DAYS, shop_id=WHO)).hold_out(0.2)[1].tolist() == [*range(240, 300)]


def test_classes_are_dealt_evenly_and_a_lone_one_is_kept_for_training():
    y = RNG.permutation([0] * 269 + [1] * 30 + [2])
    split = split_of(NOISE, y)
    assert np.bincount(y[split.hold_out(0.2, y)[1]]).tolist() == [54, 6]
    assert all(np.bincount(y[held])[1:].tolist() == [5] for _, held in split.folds(6, y))
