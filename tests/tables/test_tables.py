import datetime
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_close

import jaxnet as jn
from jaxnet.io import archive
from jaxnet.sklearn import NetClassifier, NetRegressor, load
from jaxnet.tables import recipe
from jaxnet.tables.columns import encode, learn_columns
from jaxnet.tables.reading.frames import Frame, columns_of
from jaxnet.tables.reading.reader import Notation, Wanted, inputs_of, read
from jaxnet.tables.reading.table import Table
from jaxnet.tables.splits import choose_split
from jaxnet.tables.targets import Classes, labels_of
from jaxnet.tables.thresholds import with_thresholds

FIXTURES = Path(__file__).parents[1] / "fixtures"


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


def table_of(cells, kinds=None, columns=None):
    """As it is read for training, or for a model with these columns."""
    frame, told = Frame(cells), Notation()
    if columns:
        values, _ = read([Wanted(frame[column.name], column.kind) for column in columns], told, told)
    else:
        values, _ = read(inputs_of(frame, [*frame], kinds or {}, told), told)
    names = [column.name for column in columns] if columns else frame
    return Table(dict(zip(names, values, strict=True)), {}, np.ones(frame.rows))


def encoded(cells, **kinds):
    columns = learn_columns(table := table_of(cells, kinds))
    return columns, encode(columns, table)


def encoded_for(columns, cells):
    return encode(columns, table_of(cells, columns=columns))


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


def test_a_format_1_regressor_keeps_its_ways_with_odd_rows():
    model, x = (
        load(FIXTURES / "regressor.safetensors"),
        pd.read_csv(FIXTURES / "regressor.csv", na_filter=False),
    )
    assert_close(model.predict(x, return_std=True), (x["mean"].to_numpy(), x["std"].to_numpy()))


def test_prediction_counts_unfamiliar_rows(regressor, caplog):
    x = shop()[0][:6]
    regressor.predict(x.assign(city=x["city"].str.upper()))
    assert not caplog.text
    regressor.predict(x.assign(colour=["blue", "blue", "RED", None, "red", "red"], size=[1e9] * 5 + [0]))
    assert caplog.messages == [
        "rows with new or rare categories: 2 of 6, in 'colour'",
        "rows with values outside the training range: 1 of 6, in 'size'",
    ]


def test_importance_follows_the_share_of_each_column(regressor):
    x, y = shop(seed=1)
    found = regressor.importance(x, np.c_[1e9 + y, -y])
    assert {*found} == {"size", "colour", "city", "day", "member"}
    assert next(iter(found)) == "size"
    assert min(found.values()) > 0.3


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
    later = encoded_for(columns, pd.DataFrame({"code": [7, np.nan, 8]}))
    assert_close(later["flags"], [[1, 0, 0], [0, 0, 0], [0, 0, 0]], 0)


DAYS = pd.to_datetime(["2024-01-01", "2024-02-01", "2024-03-05"])


@pytest.mark.parametrize(
    ("first", "later", "kind"),
    [
        (DAYS.as_unit("ns"), DAYS.date, "category"),
        (np.float32([0.1, 0.2, 0.3]), [0.1, 0.2, 0.3], "category"),
        (["01234", "TRUE", None], ["1234", True, "N/A"], "category"),
        (["North", "São Paulo", "x y"], ["NORTH", "sa\u0303o paulo", " X  y"], "category"),
        (DAYS, ["2024-01-01T00:00:00Z", "2024-02-01 01:00:00+01:00", "2024-03-05"], None),
        ([1.5, np.nan, 2], ["1.5", "", " 2"], None),
        (DAYS - DAYS[0], pd.Series(DAYS - DAYS[0], dtype=object), None),
    ],
)
def test_another_spelling_or_dtype_gives_the_same_inputs(first, later, kind):
    columns, expected = encoded(pd.DataFrame({"a": first}), **{"a": kind} if kind else {})
    assert_close(encoded_for(columns, pd.DataFrame({"a": later})), expected, 0)
    assert kind or encoded(pd.DataFrame({"a": later}))[0] == columns


def test_names_need_not_be_text():
    x = pd.DataFrame({2020: [1.0, 2, 4], "b": [5.0, 3, 1], 2021: [datetime.time(h) for h in (1, 2, 2)]})
    columns, expected = encoded(x)
    assert Frame(x).named
    assert_close(encoded_for(columns, x.iloc[:, ::-1]), expected, 0)


@pytest.mark.parametrize(
    "labels",
    [
        [1, 2],
        [*DAYS.date],
        DAYS.to_numpy(),
        [Decimal("1.5"), Decimal("2.25")],
        [datetime.time(7), datetime.time(8)],
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_labels_keep_their_type(labels, tmp_path):
    series = pd.Series(labels[::-1], dtype=object if isinstance(labels, list) else None)
    y = {"y": labels_of(columns_of(series)[0])}
    archive.write(tmp_path / "file", classes=Classes.learn(y))
    classes = archive.Archive(tmp_path / "file")["classes"]
    assert [*classes.arrays[0]] == [*labels]
    assert classes.encode(y).tolist() == [*range(len(labels))][::-1]


def test_other_labels_become_text():
    assert labels_of(columns_of(pd.Series(pd.cut([1, 3], [0, 2, 4])))[0]).tolist() == ["(0, 2]", "(2, 4]"]


def test_free_text_becomes_its_words():
    reviews = [f"Order {n} was {['GREAT', 'awful', 'late'][n % 3]}, all told" for n in range(30)]
    (column,), _ = encoded(pd.DataFrame({"review": reviews}))
    assert column.words == ("awful", "great", "late")
    later = encoded_for((column,), pd.DataFrame({"review": ["Great but late!", None]}))
    assert later["flags"].tolist() == [[0, 1, 1], [0, 0, 0]]


def test_thresholds_are_found_where_the_target_jumps_and_not_in_noise():
    rng = np.random.default_rng(0)
    x, noise = (
        pd.DataFrame({"a": 1e9 + rng.integers(50, size=500), "b": rng.random(500)}),
        rng.normal(size=500),
    )
    for y, expected in (noise + 4 * (x["a"] > 1e9 + 17), (1e9 + 17.5,)), (noise, ()):
        columns = learn_columns(table := table_of(x)._replace(y={"y": np.asarray(y)}))
        a, b = with_thresholds(columns, table, False, choose_split(table, columns))
        assert (a.thresholds, b.thresholds) == (expected, ())


def test_many_categories_stay_few():
    codes = np.random.default_rng(0).integers(20_000, size=50_000)
    (column,), x = encoded(pl.DataFrame({"code": codes}), code="category")
    assert (len(column.levels), x["ids"].shape, x["ids"].max()) == (2000, (50_000, 1), 2000)


def test_bad_targets_and_kinds():
    x = pd.DataFrame({"size": [1.0, 2, 3]})
    for model, y, message in [
        (NetClassifier(), pd.Series(["a", None, "b"], name="kind"), "'kind' is missing or NaN in row 1"),
        (NetRegressor(), pl.Series([1.0, 2.0, np.nan]), "NaN in row 2"),
        (NetClassifier(), ["a", "b", np.nan], "missing or NaN in row 2"),
        (NetRegressor(), [1, 2], "X has 3, y has 2"),
        (NetRegressor(kinds={"sise": "ignore"}), [1, 2, 3], "Did you mean 'size'"),
        (NetRegressor(time="sise"), [1, 2, 3], "Did you mean 'size'"),
        (NetRegressor(decimal=","), [1, 2, 3], "decimal must be 'point' or 'comma'"),
        (NetRegressor(split="random", time="size"), [1, 2, 3], "just one of"),
        (NetClassifier(class_weight={"c": 2}), ["a", "b", "a"], "the classes are 'a', 'b'"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(x, y)


@pytest.mark.slow
def test_probabilities_are_calibrated_and_follow_the_weights():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 2))
    odds = np.exp(2 * x[:, 0])
    y = np.where(rng.random(3000) < odds / (1 + odds), "yes", "no")
    model = NetClassifier(
        jn.blocks.mlp([16, 16]), class_weight={"no": 2}, members=2, epochs=30, random_state=0
    )
    yes = model.fit(x, y, sample_weight=np.where(y == "yes", 6, 1)).predict_proba(x)[:, 1]
    assert np.abs(yes - 3 * odds / (1 + 3 * odds)).mean() < 0.04


@pytest.mark.slow
def test_intervals_follow_the_noise_and_skew_of_each_row():
    def draw(rows):
        x = pd.DataFrame({"size": rng.uniform(0, 2, rows), "side": rng.choice([-1, 1], rows)})
        return x, x["size"] + x["side"] * np.exp(x["size"]) * (rng.exponential(size=rows) - 1)

    rng = np.random.default_rng(0)
    model, (x, y) = NetRegressor(epochs=10, random_state=0).fit(*draw(6000)), draw(8000)
    (low, high), (mean, std) = model.predict_interval(x), model.predict(x, return_std=True)
    for part in x["size"] < 0.5, x["size"] > 1.5, x["side"] < 0, x["side"] > 0:
        assert 0.86 < ((low <= y) & (y <= high))[part].mean() < 0.94
    # An exponential distribution has its 5% and 95% points 0.95 below its mean and 2 above.
    assert np.median(((high - mean) / (mean - low)) ** x["side"]) == pytest.approx(2.1, rel=0.2)
    assert np.median(np.abs(np.log(std) - x["size"])) < 0.15
    low, high = model.predict_interval(x, 0.5)
    assert 0.46 < ((low <= y) & (y <= high)).mean() < 0.54


@pytest.mark.slow
def test_beyond_the_range_lines_go_on_and_curves_get_wide_intervals():
    rng = np.random.default_rng(0)
    area, far = rng.uniform(30, 200, 300), np.array([[400.0]])
    y = np.c_[30 * area + rng.normal(0, 100, 300), area**2, rng.lognormal(area / 100)]
    model = NetRegressor(members=2, random_state=0).fit(area[:, None], y)
    (low,), (high,) = model.predict_interval(far)
    assert model.predict(far)[0, 0] == pytest.approx(12_000, rel=0.01)
    assert low[1] < 160_000 < high[1]
    assert model.predict_interval(area[:, None])[0][:, 2].min() >= 0


@pytest.mark.slow
def test_given_groups_reach_the_inner_folds():
    """Each site has a label of its own, which its rows give away."""
    rng, site = np.random.default_rng(0), np.arange(420) // 5
    x, y = rng.normal(size=(84, 6))[site] + rng.normal(0, 0.01, (420, 6)), rng.integers(2, size=84)[site]
    model = NetClassifier(members=4, random_state=0).fit(x, y, groups=site)
    assert model.predict_proba(rng.normal(size=(500, 6))).max(axis=1).mean() < 0.65
    assert all({*np.bincount(site[run.validation_rows])} == {0, 5} for run in model.runs_)


@pytest.mark.slow
def test_intervals_widen_where_later_rows_are_harder():
    x, y = (
        pd.DataFrame({"day": pd.date_range("2024", periods=201)}),
        np.random.default_rng(0).normal(size=200),
    )
    y[160:] *= 6
    low, high = NetRegressor(members=2, random_state=0).fit(x[:-1], y).predict_interval(x[-1:])
    assert high - low == pytest.approx(2 * 1.645 * 6, rel=0.35)


@pytest.mark.slow
def test_known_shops_get_their_own_level_and_new_ones_a_wider_interval(tmp_path):
    def draw(shops):
        x = pd.DataFrame({"shop_id": shops, "size": rng.normal(size=len(shops))})
        return x, levels[shops] + x["size"] + rng.normal(0, 0.5, len(shops))

    rng = np.random.default_rng(0)
    levels = rng.normal(0, 2, 1000)
    model = NetRegressor(members=4, random_state=0).fit(*draw(np.arange(1500) % 150))
    model.save(tmp_path / "model")
    for shops, best in (np.arange(600) % 150, 0.5), (np.arange(150, 1000), np.hypot(2, 0.5)):
        x, y = draw(shops)
        low, high = load(tmp_path / "model").predict_interval(x)
        assert np.std(model.predict(x) - y) < 1.3 * best
        assert 0.84 < ((low <= y) & (y <= high)).mean() < 0.96


@pytest.mark.slow
def test_each_shop_keeps_its_own_slope_beyond_the_range():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"area": rng.uniform(30, 200, 300), "shop": rng.choice(["North", "South"], 300)})
    y = x["area"] * np.where(x["shop"] == "North", 10, 50) + rng.normal(0, 50, 300)
    model = NetRegressor(members=2, random_state=0).fit(x, y)
    far = pd.DataFrame({"area": 400, "shop": ["North", "South"]})
    assert model.predict(far) == pytest.approx([4000, 20_000], rel=0.03)


@pytest.mark.slow
def test_gaps_in_the_past_get_narrower_intervals_than_the_future(tmp_path):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"year": 1960 + np.arange(2400) // 40})
    y = rng.normal(0, 3, 60)[x["year"] - 1960] + rng.normal(size=2400)
    NetRegressor(members=4, random_state=0).fit(x[::2], y[::2]).save(tmp_path / "model")
    model = load(tmp_path / "model")
    low, high = model.predict_interval(x[1::2])
    assert 0.86 < ((low <= y[1::2]) & (y[1::2] <= high)).mean() < 0.94
    assert np.subtract(*model.predict_interval(pd.DataFrame({"year": [2020]}))[::-1]) > 2 * np.median(
        high - low
    )


@pytest.mark.slow
def test_few_distinct_rows_are_all_learned():
    bits = np.random.default_rng(0).integers(2, size=(5000, 3))
    y = pd.DataFrame({"parity": bits.sum(1) % 2 == 1, "count": [*map(Decimal, bits.sum(1).tolist())]})
    model = NetClassifier(members=2, random_state=0).fit(bits, y, sample_weight=np.full(5000, 1e-6))
    assert (model.predict(bits) == y.to_numpy()).all()
    assert model.score(bits, y.assign(count=Decimal(1))) == (bits.sum(1) == 1).mean()
    assert [p.shape for p in model.predict_proba(bits[:1])] == [(1, 2), (1, 4)]


@pytest.mark.slow
def test_even_ten_rows_are_calibrated_on_held_out_ones():
    covered, confidence = [], []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x, noise = rng.normal(size=(510, 3)), rng.normal(size=510)
        y = x[:, 0] + noise
        low, high = NetRegressor(random_state=0).fit(x[:10], y[:10]).predict_interval(x[10:])
        covered.append((low <= y[10:]) & (y[10:] <= high))
        coin = NetClassifier(random_state=0).fit(x[:10], np.arange(10) % 2)
        confidence.append(coin.predict_proba(x[10:]).max(axis=1))
    assert np.mean(covered) > 0.8
    assert np.mean(confidence) < 0.8  # calibrated on the rows that it trained on, it is near 0.9


@pytest.mark.slow
def test_a_truth_table_is_learned_whole():
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert NetClassifier(random_state=0).fit(x, y).predict(x).tolist() == y


def test_an_interrupted_fit_gives_no_model(monkeypatch):
    monkeypatch.setattr(recipe, "fit_many", lambda *args, **options: [])
    with pytest.raises(KeyboardInterrupt):
        NetRegressor().fit(*shop(100))
