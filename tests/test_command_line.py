import csv
import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jaxnet as jn
from jaxnet.sklearn import NetClassifier, load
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
    table, kinds, classes, _ = reading.for_training(_parser().parse_args(arguments))
    return [column.to_pylist() for part in table for column in part.columns], [*kinds.values()], classes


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
    "Parquet": FRAME.to_parquet(),
    "Parquet with categories": FRAME.astype({"city": "category", "kind": "category"}).to_parquet(),
} | {f"gaps as {gap}": saved(na_rep=gap) for gap in ("NA", "#N/A", "null", "?", "-", "NaN")}


@pytest.mark.parametrize("name", VARIANTS)
def test_files_as_people_save_them(name, tmp_path):
    clean = [FRAME[column].astype(object).where(FRAME[column].notna(), None).tolist() for column in FRAME]
    assert read(tmp_path, VARIANTS[name]) == (clean, ["category", "date"], True)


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
        (CLEAN.replace("city", "day"), "two columns named 'day'"),
        ("day,kind\n01/02/2023,a\n03/04/2023,b", "could be 2023-02-01 or 2023-01-02. Say which with --dates"),
        ("size;kind\n1.234;a\n12.500;b", "could be 1.234 or 1234.0. Say which with --decimal"),
        (LINES[0], "no rows"),
        ("", "is empty"),
        (FRAME.to_parquet()[:-9], "truncated or damaged Parquet"),
        (b"PK\x03\x04\0\0\x81\x8d\x8f", "neither Parquet nor text"),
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


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text(CLEAN, encoding="utf-8")
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_classes_from_training_to_prediction(run, tmp_path):
    code, out, err = run("train data.csv --target KIND --out model --epochs 40 --json --report page.html")
    result = json.loads(out)
    assert (code, result["training_rows"], result["test_rows"]) == (0, 80, 20)
    assert (
        result["scores"]["kind"]["model"]["accuracy"]
        == 1
        > 0.7
        > result["scores"]["kind"]["baseline"]["accuracy"]
    )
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


def test_the_score_is_from_unseen_rows(run, tmp_path):
    """A target of pure noise can be learned by heart, but not predicted."""
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(150, 31))).add_prefix("c")
    noise.to_parquet(tmp_path / "noise")
    scores = json.loads(run("train noise --target c0 --out model --epochs 30 --json")[1])["scores"]["c0"]
    assert scores["model"]["rmse"] > 0.9 * scores["baseline"]["rmse"]
    assert len(run("predict model noise")[1].splitlines()) == 151


def test_a_model_from_python_reads_its_own_categories_in_a_file(run, tmp_path):
    levels = np.arange(120) % 6
    x = pd.DataFrame({"c": np.array(["true", " Asia", "NA", "1.0", None, "x"])[levels], "same": 1})
    y = pd.Series(np.array(["true", "false", "NA", "-", "1.0", "b"])[levels], name="y")
    NetClassifier(members=2, epochs=60, random_state=0).fit(x, y).save(tmp_path / "model")
    x.assign(y=y).to_csv(tmp_path / "all.csv", index=False)
    result = json.loads(run("evaluate model all.csv --json")[1])
    assert (result["rows"], result["scores"]["y"]["model"]["accuracy"]) == (120, 1)


def test_a_model_remembers_how_its_file_was_written(run, tmp_path):
    rows = [f"0{1000 + n % 2}\t{['0,5', '-999,0'][n // 2 % 2]}\t{n % 2}" for n in range(40)]
    (tmp_path / "data").write_text("\n".join(["zip\trate\ty", *rows]))
    assert (
        "'rate': number, with gaps" in run("train data --target y --out model --missing -999 --epochs 60")[2]
    )
    assert load(tmp_path / "model").predict(pd.DataFrame({"zip": [1001, 1000], "rate": 0.5})).tolist() == [
        1,
        0,
    ]
    (tmp_path / "new").write_text("zip\trate\n01001\t-999\n01001\tNA\n")
    assert "'NA' is not a number" in run("predict model new")[2]
    (tmp_path / "new").write_text("zip\trate\n01001\t-999\n01001\t\n")
    assert len({*run("predict model new --uncertainty")[1].splitlines()[1:]}) == 1
    (tmp_path / "new").write_text("zip\trate\n01001\t4.500\n")
    assert "Say which with --decimal" in run("predict model new")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train data.csv --target kind --out ./data.csv", "would overwrite the data"),
        ("train data.csv --target kind --out link", "would overwrite the data"),
        ("train data.csv --target kind --out m --report m", "would overwrite the model"),
        ("train data.csv --target kind --out data.csv/m", "no file can be written"),
        ("train data.csv --target day --out m", "a date cannot be a target"),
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
