"""A file's columns before their cells are understood."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from jaxnet.core.errors import DataError, suggest
from jaxnet.tables.reading.frames import Frame, Kind, Source
from jaxnet.tables.reading.spelling import folded, listed, shown
from jaxnet_cli.output import say


@dataclass(frozen=True)
class Options:
    """What the user has said about a file's layout. Anything left as None is worked out."""

    encoding: str | None = None
    separator: str | None = None
    header_line: int | None = None
    no_header: bool = False
    sheet: str | None = None


@dataclass(frozen=True)
class Sheet(Source):
    name: str
    columns: dict[str, pa.Array]
    line_of: Callable[[int], str]
    """Where the user finds a row, such as "line 12". It may be slow."""
    semicolons: bool = False
    notes: tuple[str, ...] = ()
    repeated: frozenset[str] = frozenset()
    """Names that the header has more than once."""

    @property
    def rows(self) -> int:
        return max(map(len, self.columns.values()), default=0)

    @property
    def frame(self) -> Frame:
        return Frame(pa.table(self.columns), self)

    def place(self, row: int) -> str:
        return f"{self.name}, {self.line_of(row)}"

    def option(self, name: str, *values: str) -> str:
        return " ".join(
            f"--{name}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}" for value in values
        )

    def kind_option(self, column: str, kind: Kind) -> str:
        return self.option(kind, column if column.isprintable() else "COLUMN")

    def say(self, message: str) -> None:
        say(message)

    def find(self, wanted: Iterable[str]) -> list[str]:
        """The file's own spellings of the names, which may differ in letter case and spaces."""
        wanted, alike = list(wanted), {}
        for name in self.columns:
            alike.setdefault(folded(name), []).append(name)
        found = [[name] if name in self.columns else alike.get(folded(name), []) for name in wanted]
        if absent := [name for name, matches in zip(wanted, found, strict=True) if not matches]:
            others = [name for name in self.columns if [name] not in found] or self.columns
            hint = suggest(absent[0], (shown(name)[1:-1] for name in others))
            if any(name.lstrip("-")[:1].isdigit() for name in self.columns) and "1" not in self.columns:
                hint += " If the first line is data, add --no-header: the columns are then called 1, 2, 3..."
            raise DataError(f"{self.name} has no column {listed(absent)}. {hint}")
        for name, matches in zip(wanted, found, strict=True):
            if len(matches) > 1:
                raise DataError(
                    f"in {self.name}, '{name}' could be any of {listed(matches)}. Spell it exactly"
                )
        return [matches[0] for matches in found]


def told_apart(names: Sequence[str]) -> tuple[list[str], frozenset[str]]:
    """A second `note` becomes `note.1`, as in pandas. Also gives the names that were repeated."""
    found, taken, repeated = {}, {*names}, set()
    for place, name in enumerate(names):
        if name and name in found:
            repeated.add(name)
            name = next(new for n in range(1, len(names) + 1) if (new := f"{name}.{n}") not in taken)
            taken.add(name)
        found[name or place] = name
    return [*found.values()], frozenset(repeated)
