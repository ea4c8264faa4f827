import csv
import gzip
import io
import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jaxnet as jn
from jaxnet.sklearn import NetClassifier, NetRegressor, load
from jaxnet_cli import reading
from jaxnet_cli.__main__ import _parser, main

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "größe": np.where(np.arange(100) % 9 == 4, np.nan, (2000 * RNG.random(100)).round(2)),
        "city": RNG.choice(["Köln", "São Paulo", "a, b; c"], 100),
        "day": pd.Timestamp("2023-01-01") + pd.to_timedelta(RNG.integers(365, size=100), "D"),
        "member": RNG.random(100) < 0.5,
    }
).assign(kind=lambda frame: np.where(frame["member"], "=1+1", "None"))
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
LINES = CLEAN.splitlines()


def saved(**options):
    return FRAME.to_csv(index=False, lineterminator="\n", **options)


def read(tmp_path, data, *flags, target="kind"):
    (tmp_path / "data").write_bytes(data if isinstance(data, bytes) else data.encode())
    arguments = ["train", str(tmp_path / "data"), "--target", target, "--out", "-", *flags]
    table, classes, *_ = reading.for_training(_parser().parse_args(arguments))
    inputs = {name: values for name, values in table.x.items() if not values.ignored}
    columns = [np.where(values.known, values.cells, None) for values in inputs.values()] + [*table.y.values()]
    return [column.tolist() for column in columns], [values.kind for values in inputs.values()], classes


def workbook(**sheets):
    with pd.ExcelWriter(file := io.BytesIO(), engine="openpyxl") as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=2, startcol=1)
            for cell in (cell for row in writer.sheets[name] for cell in row if cell.data_type == "f"):
                cell.data_type = "s"  # the label =1+1 is text
    return file.getvalue()


VARIANTS = {
    "tabs": saved(sep="\t"),
    "semicolons and decimal commas": saved(sep=";", decimal=",", date_format="%d.%m.%Y"),
    "quoted decimal commas": saved(decimal=","),
    "thousands": saved(float_format="${:,.2f}".format),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": saved(sep="\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "Windows-1252 of another length": (CLEAN + "\n").encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n".join(["", LINES[0], "", *LINES[1:5], ",,,,", "  ", *LINES[5:], ",,,,", ""]),
    "title": "Customers, 2023\n\n" + CLEAN,
    "title from a spreadsheet": "Customers,,,,\n,,,,\n" + CLEAN,
    "spaces": saved(sep="|").replace("|", " ; ").replace("a, b; c", '"a, b; c"'),
    "capitals": LINES[0].upper() + "\n" + "\n".join(LINES[1:]).replace("True", "TRUE"),
    "row labels": FRAME.to_csv(),
    "month first": saved(date_format="%m/%d/%Y"),
    "day first": saved(date_format="%d/%m/%y"),
    "month by name": saved(date_format="%b %d, %Y"),
    "notes below": CLEAN + "\nSource: a survey, 2023\nDraft",
    "a note without a gap": CLEAN + "Source: a survey\n",
    "notes from a spreadsheet": CLEAN + ",,,,\nSource: a survey,,,,\n,,,,\n",
    "a total": CLEAN + f"{FRAME['größe'].sum():.2f},Total,,,None\n",
    "gzip": gzip.compress(CLEAN.encode()),
    "xlsx": workbook(data=FRAME, other=FRAME[:5]),
    "Parquet": FRAME.to_parquet(),
    "Parquet with periods": FRAME.assign(day=FRAME["day"].dt.to_period("D")).to_parquet(),
    "Parquet with categories": FRAME.astype({"city": "category", "kind": "category"}).to_parquet(),
} | {f"gaps as {gap}": saved(na_rep=gap) for gap in ("NA", "#N/A", "null", "?", "-", "NaN")}


@pytest.mark.parametrize("name", VARIANTS)
def test_files_as_people_save_them(name, tmp_path):
    frame = FRAME.assign(day=FRAME["day"].map(pd.Timestamp.timestamp))
    clean = [frame[column].astype(object).where(frame[column].notna(), None).tolist() for column in frame]
    assert read(tmp_path, VARIANTS[name]) == (clean, ["number", "category", "date", "number"], True)


def test_options_for_the_layout(tmp_path):
    clean = read(tmp_path, CLEAN)
    assert read(tmp_path, "\n".join(LINES[1:]), "--no-header", target="5") == clean
    assert read(tmp_path, CLEAN.replace("city", "day")) == clean
    assert read(tmp_path, workbook(other=FRAME[:5], data=FRAME), "--sheet", "data") == clean
    fractions = workbook(data=pd.DataFrame({"size": [2.131, 927], "kind": ["a", "b"]}))
    assert read(tmp_path, fractions)[0][0] == [2.131, 927]


def with_line(number, text):
    return "\n".join([*LINES[: number - 1], text, *LINES[number:]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_line(7, "1O.5,Köln,2023-01-01,True,None"), r"line 7, column 'größe': '1O\.5' is not a number"),
        (
            "Title\n\n" + with_line(7, "1,Köln,2023-13-45,True,None"),
            r"line 9, column 'day': .* is not a date",
        ),
        (with_line(7, "1,Köln,2023-01-01,Ture,None"), "line 7, column 'member'"),
        (with_line(30, "1,Köln,2023-01-01,True"), "line 30: expected 5 cells"),
        (with_line(30, "1,5,Köln,2023-01-01,True,None"), "line 30: expected 5 cells"),
        (with_line(30, '1,"Köln,2023-01-01,True,None'), "line 30: a cell starts with a quote"),
        (CLEAN.replace("kind", "kinds"), "no column 'kind'. Did you mean 'kinds'"),
        (CLEAN.replace("city", "kind"), "two columns named 'kind'"),
        ("\n".join(LINES[1:]), "add --no-header"),
        (CLEAN + "\n1,Köln,2023-01-01\n", "line 103: expected 5 cells"),
        (CLEAN + "1,Köln,2023-01-01\n", "line 102: expected 5 cells"),
        (
            CLEAN.encode() + "1,Köln,2023-01-01,True,None".encode("cp1252"),
            "line 102: the byte 0xf6.*--encoding",
        ),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "truncated or damaged gzip"),
        (b"PK\x03\x04\0\0", "no sound xlsx"),
        ("day,kind\n01/02/2023,a\n03/04/2023,b", "could be 2023-02-01 or 2023-01-02. Say which with --dates"),
        ("size;kind\n1.234;a\n12.500;b", "could be 1.234 or 1234.0. Say which with --decimal"),
        (LINES[0], "no rows"),
        ("", "is empty"),
        (FRAME.to_parquet()[:-9], "truncated or damaged Parquet"),
        (b"\0\0\x81\x8d\x8f", "neither Parquet nor text"),
    ],
    ids=lambda value: f"{value!r:.30}",
)
def test_bad_files_get_a_message(data, message, tmp_path):
    with pytest.raises(jn.DataError, match=message):
        read(tmp_path, data)


def test_guesses_and_their_overrides(tmp_path):
    rows = "\n".join(f"0{1000 + n},{['2', '4', '5+'][n % 3]},{n % 3}" for n in range(30))
    data = f"postcode,doors,kind\n{rows}"
    assert read(tmp_path, data)[1:] == (["category", "category"], True)
    flags = "--number", "postcode", "--ignore", "doors", "--task", "regression"
    assert read(tmp_path, data, *flags)[1:] == (["number"], False)
    assert read(tmp_path, "size;kind\n1.234;a", "--decimal", "comma")[0] == [[1234], ["a"]]
    with pytest.raises(jn.DataError, match="If they are counts or ratings, add --task regression"):
        read(tmp_path, data.replace("kind", "claims"), target="claims")


@pytest.mark.parametrize("cell", ["not yet", "-x", "$(it's)"])
def test_the_options_that_an_error_suggests_work(cell, tmp_path):
    data = "my size,kind\n" + "".join(f"{size},a\n" for size in [*range(30), "NA", "none given", cell])
    with pytest.raises(jn.DataError) as error:
        read(tmp_path, data)
    gaps, categories = re.search(r"gap with (.*), or train with (.*)", str(error.value)).groups()
    assert read(tmp_path, data, *shlex.split(gaps))[0][0] == [*range(30), None, None, None]
    assert read(tmp_path, data, *shlex.split(categories))[0][0][-1] == cell


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text(CLEAN, encoding="utf-8")
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.mark.slow
def test_classes_from_training_to_prediction(run, tmp_path):
    code, out, err = run(
        "train data.csv --target KIND --out model --epochs 40 --json --report page.html --importance"
    )
    result = json.loads(out)
    assert (code, result["training_rows"], result["test_rows"]) == (0, 80, 20)
    assert (
        result["scores"]["kind"]["model"]["accuracy"]
        == 1
        > 0.7
        > result["scores"]["kind"]["baseline"]["accuracy"]
    )
    assert result["scores"]["kind"]["linear"]["auc"] == 1
    assert result["scores"]["kind"]["baseline"]["recall"] in ({"=1+1": 0, "None": 1}, {"=1+1": 1, "None": 0})
    assert next(iter(result["importance"])) == "member"
    assert "task: classification" in err
    assert "'city': 3 categories" in err
    assert "Confusion matrix" in (tmp_path / "page.html").read_text(encoding="utf-8")

    new = FRAME.iloc[::-1, 3::-1].rename(columns=str.title)
    new.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    header, *rows = csv.reader(io.StringIO(run("predict model new.csv --uncertainty")[1]))
    assert header == ["kind", "P(kind==1+1)", "P(kind=None)"]
    assert [row[0] for row in rows] == [*FRAME["kind"][::-1].replace("=1+1", "'=1+1")]
    assert json.loads(run("predict model data.csv --json")[1]) == {"kind": [*FRAME["kind"]]}
    assert "accuracy 100.0% (baseline" in run("evaluate model data.csv")[1]
    assert "'day': date" in run("inspect model")[1]
    assert run("evaluate model new.csv")[0] == 1


@pytest.mark.slow
def test_the_score_is_from_unseen_rows(run, tmp_path):
    """A target of pure noise can be learned by heart, but not predicted, and copies of rows hide that."""
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(75, 31)).repeat(2, axis=0)).add_prefix("c")
    noise.to_parquet(tmp_path / "noise")
    scores = json.loads(run("train noise --target c0 --out model --epochs 30 --json")[1])["scores"]["c0"]
    assert scores["model"]["rmse"] > 0.9 * scores["baseline"]["rmse"]
    assert len(run("predict model noise")[1].splitlines()) == 151


@pytest.mark.slow
def test_the_score_of_a_trend_holds_for_later_rows(run, tmp_path):
    sales = 100 + np.arange(900) + np.random.default_rng(0).normal(0, 10, 900)
    frame = pd.DataFrame({"day": pd.date_range("2022", periods=900), "sales": sales})
    frame[:540].to_csv(tmp_path / "past", index=False)
    frame[540:].to_csv(tmp_path / "future", index=False)
    result = json.loads(run("train past --target sales --out model --json --report page.html")[1])
    later = json.loads(run("evaluate model future --json")[1])
    assert result["split"] == "the latest rows by 'day'"
    assert all(8 < one["scores"]["sales"]["model"]["rmse"] < 13 for one in (result, later))


@pytest.mark.slow
def test_balanced_weights_find_a_rare_class(run, tmp_path):
    sick = np.arange(1000) % 20 == 0
    frame = pd.DataFrame({"level": np.random.default_rng(0).normal(sick), "sick": sick})
    frame.to_csv(tmp_path / "data", index=False)
    run("train data --target sick --out model --test 0 --epochs 20 --class-weight balanced")
    recall = json.loads(run("evaluate model data --json")[1])["scores"]["sick"]["model"]["recall"]
    assert min(recall.values()) > 0.55  # the best rule gets 69% of each, and without weights next to none


@pytest.mark.slow
def test_a_frame_and_a_file_give_the_same_model(run, tmp_path):
    frame = FRAME.assign(size=FRAME["größe"].fillna(-999), y=FRAME.index * 1234.5)[
        ["city", "day", "size", "y"]
    ]
    options = {"index": False, "float_format": "{:,.2f}".format, "date_format": "%m/%d/%Y"}
    frame.to_csv(tmp_path / "data", **options, encoding="mac-roman")
    run("train data --target y --out model --test 0 --epochs 2 --missing -999 --encoding mac-roman")
    cells = pd.read_csv(tmp_path / "data", dtype=str, encoding="mac-roman")
    model = NetRegressor(missing=[-999], epochs=2, random_state=0).fit(cells.drop(columns="y"), cells["y"])
    expected = model.predict(frame).tolist()
    assert load(tmp_path / "model").predict(frame).tolist() == expected
    frame.to_csv(tmp_path / "utf-8", **options)
    for name in "data", "utf-8":
        assert json.loads(run(f"predict model {name} --json")[1])["y"] == expected

    lines = "id,city,day,size,y", "007,Bonn,07/05/2023,1,", ",,,,", "=1+1,köln,07/05/2023,1,2"
    (tmp_path / "new").write_text("\n".join(lines), "utf-8")
    _, out, err = run("predict model new --keep id --keep y --uncertainty")
    header, *rows = csv.reader(io.StringIO(out))
    assert header == ["id", "given(y)", "y", "std(y)", "low(y)", "high(y)"]
    assert [row[0] for row in rows] == ["007", "", "'=1+1"]
    assert (
        float(rows[2][2])
        == model.predict(pd.DataFrame({"city": ["Köln"], "day": "2023-07-05", "size": 1}))[0]
    )
    assert "new or rare categories: 1 of 3, in 'city'" in err

    (tmp_path / "bare").write_text("Köln,07/05/2023,1\n", "utf-8")
    assert run("predict model bare --no-header")[1].split() == ["y", rows[2][2]]


@pytest.mark.slow
def test_a_model_from_python_reads_its_own_categories_in_a_file(run, tmp_path):
    levels = np.arange(120) % 6
    x = pd.DataFrame({"c": np.array(["true", " Asia", "NA", "1.0", None, "x"])[levels], "same": 1})
    y = pd.Series(np.array(["true", "false", "NA", "-", "1.0", "b"])[levels], name="y")
    NetClassifier(members=2, epochs=60, random_state=0).fit(x, y).save(tmp_path / "model")
    x.assign(y=y).to_csv(tmp_path / "all.csv", index=False)
    result = json.loads(run("evaluate model all.csv --json")[1])
    assert (result["rows"], result["scores"]["y"]["model"]["accuracy"]) == (120, 1)


@pytest.mark.slow
def test_a_model_remembers_how_its_file_was_written(run, tmp_path):
    rows = [f"0{1000 + n % 2}:{n % 2}:{['0,5', '-999,0', '4500'][n % 3]}" for n in range(42)]
    (tmp_path / "data").write_text("\n".join(rows))
    flags = "--missing -999 --no-header --separator : --test 0 --epochs 60"
    assert "'3': number, with gaps" in run(f"train data --target 2 --out model {flags}")[2]
    assert load(tmp_path / "model").predict([[1001, 0.5], [1000, 0.5]]).tolist() == [1, 0]
    assert "accuracy 100.0%" in run("evaluate model data")[1]
    (tmp_path / "new").write_text("01001:-999\n01001:\n01001:4.500\n01001:4500\n")
    marked, empty, dotted, plain = run("predict model new --uncertainty")[1].splitlines()[1:]
    assert marked == empty != dotted == plain


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train data.csv --target kind --out ./data.csv", "would overwrite the data"),
        ("train data.csv --target kind --out link", "would overwrite the data"),
        ("train data.csv --target kind --out m --report m", "would overwrite the model"),
        ("train data.csv --target kind --out data.csv/m", "no file can be written"),
        ("train data.csv --target day --out m", "a date cannot be a target"),
        ("train data.csv --target kind --out m --time city", "holds neither dates nor numbers"),
        ("train data.csv --target kind --out m --class-weight none=2", "the classes are"),
        ("train absent.csv --target kind --out m", "No such file"),
        ("predict data.csv data.csv", "not a safetensors file"),
    ],
)
def test_failures_are_messages_and_change_nothing(line, message, run, tmp_path):
    (tmp_path / "link").hardlink_to(tmp_path / "data.csv")
    code, out, err = run(line)
    assert (code, out) == (1, "")
    assert message in err
    assert {path.read_text(encoding="utf-8") for path in tmp_path.iterdir()} == {CLEAN}


def test_help_does_not_load_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxnet_cli", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--target" in done.stdout
    assert "numpy" not in done.stderr
