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


def _add_file(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", help="CSV, TSV or Parquet; - for standard input")
    add = command.add_argument_group("reading the file, where the guess fails").add_argument
    add("--separator", type=_separator, metavar="CHARACTER")
    add("--header-line", type=_within(int, 1, 10**6), metavar="N")
    add("--decimal", choices=["point", "comma"])
    add("--dates", choices=["day-first", "month-first"])
    add("--encoding", metavar="NAME")
    add("--missing", action="append", metavar="TEXT", help="what marks a gap, in place of NA, ? and the like")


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
        if name != "inspect":
            _add_file(sub)
        return sub

    add = command("train", "train a model, and score it on rows that it has not seen").add_argument
    add("--target", action="append", required=True, metavar="COLUMN", help="what to predict; may be repeated")
    add("--out", required=True, metavar="FILE", help="where to write the model")
    add("--task", choices=["classification", "regression"], help="by default it follows from the target")
    for kind in "number", "category", "date", "ignore":
        about = "leave this column out" if kind == "ignore" else f"read this column as a {kind}"
        add(f"--{kind}", action="append", default=[], metavar="COLUMN", help=about)
    add("--test", type=_within(float, 0, 1), default=0.2, metavar="SHARE", help="of rows to score on (0.2)")
    add("--epochs", type=_within(int, 1, 10**6), metavar="N", help="by default it follows from the rows")
    add("--seed", type=_within(int, 0, 2**32), default=0, metavar="N")
    add("--report", metavar="FILE", help="write an HTML page about the training")
    add = command("predict", "print a prediction for each row, as CSV").add_argument
    add("--uncertainty", action="store_true", help="add each class's probability, or a standard deviation")
    command("evaluate", "score a model on a file that has its target")
    command("inspect", "describe a model file")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        from jaxnet.core.extras import require_extra

        require_extra("tables", "the command line", "charset_normalizer", "narwhals", "pyarrow", "sklearn")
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
