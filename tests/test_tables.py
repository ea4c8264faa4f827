import datetime
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_close

import jaxnet as jn
from jaxnet.sklearn import NetClassifier, NetRegressor, load
from jaxnet.tables import recipe
from jaxnet.tables.columns import encode, learn_columns
from jaxnet.tables.frames import Frame, target_columns
from jaxnet.tables.targets import Classes

FIXTURES = Path(__file__).parent / "fixtures"


def shop(rows=600, seed=0):
    """Each kind of column adds its own share to the target."""
    rng = np.random.default_rng(seed)
    size, colour, city = rng.normal(size=rows), rng.integers(3, size=rows), rng.integers(30, size=rows)
    day, member, gap = rng.integers(700, size=rows), rng.random(rows) < 0.5, rng.random(rows) < 0.15
    frame = pd.DataFrame(
        {
            "customer_id": np.arange(rows),
            "name": [f"n{seed}-{row}" for row in range(rows)],
            "size": np.where(gap, np.nan, 1e9 + size),  # float32 would round these to one value
            "colour": np.array(["red", "green", None])[colour],
            "city": [f"city {number}" for number in city],
            "day": np.datetime64("2024-01-01") + day.astype("timedelta64[D]"),
            "member": member,
            "constant": 1.5,
        }
    )
    return frame, np.where(gap, 2, size) + colour + 2 * (city % 2) + 2 * (day % 7 > 4) + 2 * member


def encoded(table, **kinds):
    frame = Frame(table)
    columns = learn_columns(frame, np.ones(frame.rows), kinds)
    return columns, encode(columns, frame)


@pytest.fixture(scope="module")
def regressor():
    x, y = shop()
    noise = np.random.default_rng(1).normal(size=len(y)) / 2
    return NetRegressor(members=2, random_state=0).fit(x, np.c_[1e9 + y + noise, -y])


def test_every_kind_of_column_is_used(regressor):
    x, y = shop(seed=1)
    mean, std = regressor.predict(x, return_std=True)
    assert (
        np.sqrt(np.mean((mean - np.c_[1e9 + y, -y]) ** 2, axis=0)).max() < 0.7
    )  # each column adds 0.8 or more
    assert 0.5 < std[:, 0].mean() < 1.2
    assert regressor.columns_ == {
        "customer_id": "ignored: it identifies rows",
        "name": "ignored: it identifies rows",
        "size": "number, with gaps",
        "colour": "3 categories, of which one is the gap",
        "city": "30 categories",
        "day": "date",
        "member": "number",
        "constant": "ignored: it never varies",
    }


def test_columns_go_by_name(regressor):
    x = shop(5, seed=2)[0]
    expected = regressor.predict(x)
    assert_close(regressor.predict(x.iloc[:, ::-1].drop(columns="name").assign(other=1)), expected, 0)
    assert_close(regressor.predict(x[3:4]), expected[3:4], 0)
    with pytest.raises(jn.DataError, match=r"lacks the columns \['city'\]. Did you mean 'City'"):
        regressor.predict(x.rename(columns={"city": "City"}))
    with pytest.warns(UserWarning, match="taken in order"):
        assert_close(regressor.predict(x.to_numpy()), expected, 0)
    unseen = [regressor.predict(x.assign(city=name, colour=name, member=None, size=1e300)) for name in "ab"]
    assert_close(*unseen, 0)


def test_saving_and_pickling(regressor, tmp_path):
    x = shop(5)[0]
    regressor.save(tmp_path / "model")
    for again in load(tmp_path / "model"), pickle.loads(pickle.dumps(regressor)):
        assert_close(again.predict(x, return_std=True), regressor.predict(x, return_std=True), 0)
    with pytest.raises(jn.FileError, match="knows no columns"):
        load(FIXTURES / "model.safetensors")


def test_a_format_1_estimator_opens_and_predicts_the_same():
    model, x = load(FIXTURES / "estimator.safetensors"), pd.read_csv(FIXTURES / "estimator.csv")
    assert_close(model.predict_proba(x), x[[*model.classes_]].to_numpy())


def test_the_frame_library_makes_no_difference():
    x = shop(200)[0]
    columns, expected = encoded(x)
    zoned = x.assign(day=x["day"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    others = [x.convert_dtypes(), x.astype(object), x.astype({"city": "category", "day": str}), zoned]
    for table in [pl.from_pandas(x), pl.from_pandas(zoned), pa.table(x), *others]:
        found, values = encoded(table)
        assert found == columns
        assert_close(values, expected, 0)


def test_integer_categories_keep_their_meaning_beside_a_gap():
    columns, x = encoded(pd.DataFrame({"code": pd.Categorical([2**60, 2**60 + 1, 7, 7])}))
    assert_close(x["flags"], [[0, 1, 0], [0, 0, 1], [1, 0, 0], [1, 0, 0]], 0)
    later = encode(columns, Frame(pd.DataFrame({"code": [7, np.nan, 8]})))
    assert_close(later["flags"], [[1, 0, 0], [0, 0, 0], [0, 0, 0]], 0)


DAYS = pd.to_datetime(["2024-01-01", "2024-02-01", "2024-03-05"])


@pytest.mark.parametrize(
    ("first", "later", "kind"),
    [
        (DAYS.as_unit("ns"), DAYS.date, "category"),
        (np.float32([0.1, 0.2, 0.3]), [0.1, 0.2, 0.3], "category"),
        (["01234", "TRUE", None], ["1234", True, "N/A"], "category"),
        (DAYS, ["2024-01-01T00:00:00Z", "2024-02-01 01:00:00+01:00", "2024-03-05"], None),
        ([1.5, np.nan, 2], ["1.5", "", " 2"], None),
        (DAYS - DAYS[0], pd.Series(DAYS - DAYS[0], dtype=object), None),
    ],
)
def test_another_spelling_or_dtype_gives_the_same_inputs(first, later, kind):
    columns, expected = encoded(pd.DataFrame({"a": first}), **{"a": kind} if kind else {})
    assert_close(encode(columns, Frame(pd.DataFrame({"a": later}))), expected, 0)
    assert kind or encoded(pd.DataFrame({"a": later}))[0] == columns


def test_names_need_not_be_text():
    x = pd.DataFrame({2020: [1.0, 2, 4], "b": [5.0, 3, 1], 2021: [datetime.time(h) for h in (1, 2, 2)]})
    columns, expected = encoded(x)
    assert Frame(x).named
    assert_close(encode(columns, Frame(x.iloc[:, ::-1])), expected, 0)


def test_labels_of_any_type():
    for y, labels in [
        (pd.Series([2, 1, 2], dtype=object), (1, 2)),
        (pd.Series(pd.cut([1, 3, 3], [0, 2, 4])), ("(0, 2]", "(2, 4]")),
        (pd.Series(DAYS.date), ("2024-01-01", "2024-02-01", "2024-03-05")),
    ]:
        classes = Classes.learn(target_columns(y), np.ones(3))
        assert classes.labels == (labels,)
        assert classes.encode(target_columns(y))[1].all()


def test_many_categories_stay_few():
    codes = np.random.default_rng(0).integers(20_000, size=50_000)
    (column,), x = encoded(pl.DataFrame({"code": codes}), code="category")
    assert (len(column.levels), x["ids"].shape, x["ids"].max()) == (2000, (50_000, 1), 2000)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (
            [*map(str, np.arange(20) / 7), "1..5"],
            r"column 'a', row 20, holds '1\.\.5', which is not a number",
        ),
        ([*range(20), "l4"], "row 20, holds 'l4'"),
        ([1.0, np.nan, np.inf], "row 2, holds 'inf', which is not a finite number"),
        (
            [*(datetime.date(2020, 1, d) for d in range(1, 21)), "soon"],
            "row 20, holds 'soon', which is not a date",
        ),
    ],
)
def test_a_bad_cell_is_named(cells, message):
    with pytest.raises(jn.DataError, match=message):
        encoded(pd.DataFrame({"a": cells}))


def test_bad_targets_and_kinds():
    x = pd.DataFrame({"size": [1.0, 2, 3]})
    for model, y, message in [
        (NetClassifier(), pd.Series(["a", None, "b"], name="kind"), "'kind' is missing or NaN in row 1"),
        (NetRegressor(), pl.Series([1.0, 2.0, np.nan]), "NaN in row 2"),
        (NetClassifier(), ["a", "b", np.nan], "missing or NaN in row 2"),
        (NetRegressor(), [1, 2], "X has 3, y has 2"),
        (NetRegressor(kinds={"sise": "ignore"}), [1, 2, 3], "Did you mean 'size'"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(x, y)


def test_probabilities_are_calibrated_and_follow_the_weights():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 2))
    odds = np.exp(2 * x[:, 0])
    y = np.where(rng.random(3000) < odds / (1 + odds), "yes", "no")
    model = NetClassifier(jn.blocks.mlp([16, 16]), members=2, epochs=30, random_state=0)
    yes = model.fit(x, y, sample_weight=np.where(y == "yes", 3, 1)).predict_proba(x)[:, 1]
    assert np.abs(yes - 3 * odds / (1 + 3 * odds)).mean() < 0.04


def test_few_distinct_rows_are_all_learned():
    bits = np.random.default_rng(0).integers(2, size=(5000, 3))
    y = pd.DataFrame({"parity": bits.sum(1) % 2 == 1, "count": bits.sum(1).astype(str)})
    model = NetClassifier(members=2, random_state=0).fit(bits, y, sample_weight=np.full(5000, 1e-6))
    assert (model.predict(bits) == y.to_numpy()).all()
    assert [p.shape for p in model.predict_proba(bits[:1])] == [(1, 2), (1, 4)]


def test_an_interrupted_fit_gives_no_model(monkeypatch):
    monkeypatch.setattr(recipe, "fit_many", lambda *args, **options: jn.Runs((), (), True))
    with pytest.raises(KeyboardInterrupt):
        NetRegressor().fit(*shop(100))
