"""Tables of text, for terminals and for browsers."""

from collections.abc import Sequence
from html import escape

Cells = Sequence[Sequence[str]]
"""Rows, of which the first holds the headings."""


def as_text(cells: Cells, words: int) -> str:
    """The first `words` columns line up on the left, and the others, which hold numbers, on the right."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{'<' if i < words else '>'}{widths[i]}}" for i, cell in enumerate(row)).rstrip()
        for row in cells
    )


def as_html(cells: Cells, words: int) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        return "".join(
            f'<{tag} style="text-align:{"left" if i < words else "right"}">{escape(cell)}</{tag}>'
            for i, cell in enumerate(row)
        )

    rows = (f"<tr>{line(row, 'td' if index else 'th')}</tr>" for index, row in enumerate(cells))
    return f"<table>{''.join(rows)}</table>"
