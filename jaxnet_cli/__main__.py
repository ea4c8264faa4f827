"""Arguments, and failures as messages."""

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any


def _within(kind: Callable[[str], Any], low: float, high: float) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= (value := kind(text)) < high:
            raise argparse.ArgumentTypeError(f"must be from {low} to below {high}, got {text}")
        return value

    return number


def _separator(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError("must be one character, or 'tab'")
    return text


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(
            f"{name} is no encoding of text. Try utf-8, cp1252 or mac-roman"
        ) from None
    return name


def _add_file(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", help="CSV, TSV, xlsx or Parquet, perhaps gzipped; - for standard input")
    add = command.add_argument_group("reading the file, where the guess fails").add_argument
    add("--separator", type=_separator, metavar="CHARACTER")
    add("--header-line", type=_within(int, 1, 10**6), metavar="N")
    add("--no-header", action="store_true", help="the columns have no names, and are called 1, 2, 3...")
    add("--sheet", metavar="NAME", help="of a workbook; by default the first")
    add("--decimal", choices=["point", "comma"])
    add("--dates", choices=["day-first", "month-first"])
    add("--encoding", type=_encoding, metavar="NAME")
    add("--missing", action="append", metavar="TEXT", help="what marks a gap, such as -999")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxnet", description="Train on a table, and predict from it.")
    version = importlib.metadata.version("jaxnet-toolkit")
    parser.add_argument("--version", action="version", version=f"jaxnet {version}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=about)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        if name != "train":
            sub.add_argument("model", help="a model file")
        if name in ("train", "evaluate"):
            sub.add_argument("--importance", action="store_true", help="show how much each column matters")
        if name != "inspect":
            _add_file(sub)
        return sub

    train = command("train", "score a model on rows that it has not seen, then train it on all")
    add = train.add_argument
    add("--target", action="append", required=True, metavar="COLUMN", help="what to predict; may be repeated")
    add("--out", required=True, metavar="FILE", help="where to write the model")
    add("--task", choices=["classification", "regression"], help="by default it follows from the target")
    for kind in "number", "category", "date", "text", "ignore":
        about = "leave this column out" if kind == "ignore" else f"read this column's cells as {kind}"
        add(f"--{kind}", action="append", default=[], metavar="COLUMN", help=about)
    add("--test", type=_within(float, 0, 1), default=0.2, metavar="SHARE", help="of rows to score on (0.2)")
    split = train.add_mutually_exclusive_group().add_argument
    split("--split", choices=["auto", "random"], default="auto", help="random treats all rows as independent")
    split("--group", metavar="COLUMN", help="hold rows with the same value out together")
    split("--time", metavar="COLUMN", help="score on the rows that are latest by this column")
    add(
        "--class-weight",
        action="append",
        metavar="balanced|LABEL=WEIGHT",
        help="make some classes count more",
    )
    add("--epochs", type=_within(int, 1, 10**6), metavar="N", help="by default it follows from the rows")
    add("--seed", type=_within(int, 0, 2**32), default=0, metavar="N")
    add("--report", metavar="FILE", help="write an HTML page about the training")
    add = command("predict", "print a prediction for each row, as CSV").add_argument
    add("--uncertainty", action="store_true", help="add each class's probability, or a 90%% interval")
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy this column, such as an id")
    command("evaluate", "score a model on a file that has its target")
    command("inspect", "describe a model file")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        from jaxnet.core.extras import require_extra

        require_extra(
            "tables", "the command line", "charset_normalizer", "narwhals", "openpyxl", "pyarrow", "sklearn"
        )
        from jaxnet_cli import commands

        getattr(commands, args.command)(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has what it wanted, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("jaxnet: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        print(f"jaxnet: {error or type(error).__name__}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
