"""Scores as lines of text."""

from collections.abc import Iterator
from typing import Any

from jaxnet.tables.reading.spelling import shown

_SHARES = "accuracy", "in_90%_interval", "recall"


def as_lines(found: dict[str, Any], rows: str) -> Iterator[str]:
    for target, by_whom in found["scores"].items():
        yield f"{shown(target)} on {rows}:"
        for metric, value in by_whom["model"].items():
            style = ".1%" if metric in _SHARES else ".4g"
            values = {who: by_whom[who][metric] for who in by_whom if metric in by_whom[who]}
            for label in value if metric == "recall" else [None]:
                each = {who: f"{one if label is None else one[label]:{style}}" for who, one in values.items()}
                others = ", ".join(f"{who} {text}" for who, text in each.items() if who != "model")
                title = metric if label is None else f"recall of {shown(label)}"
                yield f"  {title} {each['model']}" + f" ({others})" * bool(others)
    if "importance" in found:
        yield "growth of the error when a column is shuffled:"
        yield from (f"  {shown(name)} {growth:.3g}" for name, growth in found["importance"].items())
