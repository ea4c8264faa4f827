"""From cells to values, which is the same for frames and files."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxnet as jn
from jaxnet.tables.reading.frames import Frame, Source
from jaxnet.tables.reading.reader import Notation, Wanted, inputs_of, read
from jaxnet.tables.reading.totals import are_totals

NAN = np.nan
MANY = np.arange(30) * 1.25 + 1


def read_all(table, **told):
    frame, told = Frame(table), Notation(**told)
    return read(inputs_of(frame, [*frame], {}, told), told)


def column(cells, **told):
    return read_all(pd.DataFrame({"a": cells}), **told)[0][0]


def later(first, cells, **told):
    """These cells, as a model reads them that was trained on the first ones."""
    (values,), notation = read_all(pd.DataFrame({"a": first}), **told)
    return read([Wanted(Frame(pd.DataFrame({"a": cells}))["a"], values.kind)], Notation(), notation)[0][0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["(79.21)", "861.03", "(1,835.83)", "5-"], [-79.21, 861.03, -1835.83, -5]),
        (["($5.50)", "$(2.25)", "-$1", "$3"], [-5.5, -2.25, -1, 3]),
        (["141.2 m2", "3m2", "0"], [141.2, 3, 0]),
        (["USD 141.2", "7.5 USD"], [141.2, 7.5]),
        (["1 room", "2 rooms", "5 rooms"], [1, 2, 5]),
        (["\u22123,5 °C", "20 °C"], [-3.5, 20]),
        (["12 km/h", "7 km/h"], [12, 7]),
        (["1.234,50 €", "12 €"], [1234.5, 12]),
        (["$4,262", "$927"], [4262, 927]),
        (["1,23,456", "12.5"], [123456, 12.5]),
        (["12", "?", "7", "Unknown", "NA"], [12, NAN, 7, NAN, NAN]),
        (["5%", "(2.5%)"], [0.05, -0.025]),
        (["1.234", "2.500"], [1.234, 2.5]),
        ([Decimal("1.5"), None], [1.5, NAN]),
    ],
    ids=str,
)
def test_numbers(cells, expected):
    values = column(cells)
    assert values.kind == "number"
    np.testing.assert_allclose(values.array, expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *((text, "1960-01-01") for text in ("Jan 1960", "January 1960", "01/1960", "1960-01", "1960M01")),
        ("Sep-05", "2005-09-01"),
        ("Sept. 3rd, 2005", "2005-09-03"),
        ("Sat, 3 Sep 2005 2:30 PM", "2005-09-03 14:30"),
        ("03.09.2005 12:05 am", "2005-09-03 00:05"),
        *((text, "1970-07-01") for text in ("1970 Q3", "1970Q3", "Q3 1970", "1970-W27-3")),
        ("07:05", "1970-01-01 07:05"),
        ("2005-01-01 10:00:00 EST", "2005-01-01 15:00"),
        ("2005/07/01 10:00 CEST", "2005-07-01 08:00"),
        ("25/12/2005 10:00:00.5 +0530", "2005-12-25 04:30:00.5"),
        (pd.Period("2005-03", "M"), "2005-03-01"),
        (pd.Period("2005Q2", "Q"), "2005-04-01"),
        (pd.Period("2005-03-02", "W"), "2005-02-28"),
        (datetime.time(7, 5), "1970-01-01 07:05"),
    ],
    ids=str,
)
def test_dates(cell, expected):
    values = column([cell, None])
    assert values.kind == "date"
    np.testing.assert_array_equal(values.array, [pd.Timestamp(expected).timestamp(), NAN])


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2", "3"] * 20 + ["At-Large"] * 2,
        ["2WD", "4WD"] * 5,
        ["01234", "56789"],
        ["1.2.10", "1.2.11"],
        ["Jan 05", "Jan 06"],
        ["2023-02-30", "30/02/2023"],
        [f"city {number}" for number in range(30)],
    ],
    ids=lambda cells: cells[-1],
)
def test_what_only_resembles_numbers_or_dates_is_categories(cells, caplog):
    assert column(cells).cells.tolist() == cells
    assert not caplog.text


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*map(str, MANY), "1..5"], r"row 30, column 'a': '1\.\.5' is not a number.*missing=\['1\.\.5'\]"),
        ([*range(20), "l4"], "row 20, column 'a': 'l4'"),
        ([*map(str, MANY), "1O"], "'1O' is not a number"),
        ([*(f"{v} kg" for v in MANY), "300 g"], "'300 g' is not a number in 'kg'"),
        ([*(f"{v}k" for v in MANY), "950"], "'950' is not a number in 'k'"),
        ([1.0, NAN, np.inf], "row 2, column 'a': 'inf' is not a finite number"),
        ([*(datetime.date(2020, 1, d) for d in range(1, 21)), "soon"], "row 20, .*'soon' is not a date"),
        (["2.131", "927"], "could be 2.131 or 2131.0. Say which with decimal='point' or decimal='comma'"),
        (["4,262", "927"], "could be 4262.0 or 4.262"),
        (["01/02/2023"], "could be 2023-02-01 or 2023-01-02. Say which with dates='day-first'"),
        (["Dec-68", "Jan-69"], "'Dec-68' could be in either century"),
        (["25/03/85", "25/03/55"], "'25/03/55' could be in either century"),
    ],
)
def test_a_bad_or_ambiguous_cell_is_named(cells, message):
    with pytest.raises(jn.DataError, match=message):
        column(cells)


@pytest.mark.parametrize("pattern", ["{} ft 3 in", "März {}", "{}h 20m"])
def test_an_unknown_notation_is_not_dropped_in_silence(pattern, caplog):
    column([pattern.format(1980 + number) for number in range(30)])
    assert f"cells such as '{pattern.format(1980)}' cannot be read" in caplog.text


def test_other_columns_settle_the_decimal_mark():
    for area in [1.5, 2.25], ["1.5", "2.25"]:
        assert read_all(pd.DataFrame({"area": area, "sales": ["4,262", "927"]}))[0][1].array[0] == 4262


def test_the_training_table_settles_what_later_cells_leave_open(caplog):
    assert later(["01/13/2024"], ["07/05/2024"]).array[0] == pd.Timestamp("2024-07-05").timestamp()
    assert later(["0,5"], ["4.500"]).array[0] == 4500
    np.testing.assert_array_equal(later([1.0, -999], [-999.0, 3], missing=[-999]).array, [NAN, 3])
    assert later(["5 m2"], ["7"]).array[0] == 7
    for first in ["5 m2"], ["5"]:
        with pytest.raises(jn.DataError, match="'7 ft2' is not a number"):
            later(first, ["7 ft2"])
    assert not caplog.text
    assert (
        later(["01/13/2024"], ["07/05/2024", "25/05/2024"]).array[0] == pd.Timestamp("2024-05-07").timestamp()
    )
    assert "need dates='day-first', unlike those trained on" in caplog.text


def test_the_users_marks_replace_the_usual_ones_only_among_categories():
    np.testing.assert_array_equal(
        column(["1", "NA", "none given"], missing="none given").array, [1, NAN, NAN]
    )
    assert column(["NA", "ZA", "x"], missing=["x"]).cells.tolist() == ["NA", "ZA", None]
    assert column(["NA", "EU", None]).cells.tolist() == ["NA", "EU", None]
    assert column(["NA", "EU"]).cells.tolist() == [None, "EU"]


def test_capitals_matter_in_codes_and_not_in_words():
    codes = ["Mb", "MB", "AaBb", "aabb", "xYzQ", "XyzQ"]
    assert column(["North", "NORTH", "north", "North", *codes]).cells.tolist() == ["North"] * 4 + codes


@pytest.mark.parametrize("frequency", ["Y", "Q", "Q-MAR", "M", "2M", "W", "W-WED", "W-SAT", "D", "h", "min"])
def test_periods_mean_the_same_in_arrow(frequency):
    frame = pd.DataFrame({"a": pd.PeriodIndex(["1965-03-02", None, "2024-11-30 10:15"], freq=frequency)})
    typed = pa.table(frame)
    # As a Parquet file is read where pandas is not installed.
    about = {"name": "pandas.period", "metadata": typed["a"].type.__arrow_ext_serialize__()}
    field = pa.field("a", pa.int64(), metadata={f"ARROW:extension:{key}": about[key] for key in about})
    (expected,), _ = read_all(frame)
    for table in typed, pa.table([typed["a"].cast(pa.int64())], schema=pa.schema([field])):
        (values,), _ = read_all(table)
        assert values.kind == expected.kind
        np.testing.assert_array_equal(values.array, expected.array)


def test_unusual_dtypes():
    views = pa.table({"a": pa.array(["x", None], pa.string_view())})
    assert read_all(views)[0][0].cells.tolist() == ["x", None]
    wide = pl.DataFrame({"a": pl.Series([5, None], dtype=pl.Int128)})
    np.testing.assert_array_equal(read_all(wide)[0][0].array, [5, NAN])


def test_totals_are_known_by_their_sums():
    def totals(labels, amounts):
        values = read_all(pd.DataFrame({"shop": labels, "sales": amounts}))[0]
        return np.flatnonzero(are_totals(values, Source())).tolist()

    shops, half = ["North", "South"] * 15, MANY[:15]
    assert totals([*shops, "Grand Total"], [*MANY, MANY.sum()]) == [30]
    assert totals([*shops, "Average"], [*MANY, MANY.mean()]) == [30]
    assert totals([None, *shops], [MANY.sum(), *MANY]) == [0]
    sections = [*shops[:15], "Subtotal"] * 2 + ["Total"]
    assert totals(sections, [*half, half.sum()] * 2 + [2 * half.sum()]) == [15, 31, 32]
    assert totals(["Shell", "BP", "Eni", "Esso", "Total"] * 6, MANY) == []
    doubling = 2.0 ** np.arange(30)
    assert totals(shops, doubling) == totals(shops, doubling[::-1]) == []
    assert totals([*shops, "Total"], [*doubling, doubling.sum()]) == [30]
