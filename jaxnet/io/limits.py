"""Limits that keep a file from costing much time or memory to open. Each lies far above real networks."""

import json
from typing import Any

_FILE_BYTES = 2**35
_HEADER_BYTES = 2**26
_ITEMS = 2_000_000
_OBJECTS = 100_000  # a node is two: itself and its layer
_DEPTH = 400  # a graph inside another takes six levels


def _require(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise ValueError(f"{what} is {amount:,}, over the limit of {limit:,}")


def check_sizes(start: bytes, size: int) -> None:
    """From a safetensors file's first eight bytes, which give the length of its header."""
    _require("its size in bytes", size, _FILE_BYTES)
    if (header := int.from_bytes(start[:8], "little")) < size:  # otherwise it is no such file
        _require("the size of its header in bytes", header, _HEADER_BYTES)


def parse(contents: str) -> Any:
    """JSON, which is counted first: an item takes far more memory than its text."""
    _require("the number of items in its description", sum(map(contents.count, ",[{")), _ITEMS)
    too_deep = ValueError(f"its description is nested deeper than the limit of {_DEPTH} levels")
    try:
        description = json.loads(contents)
    except RecursionError:
        raise too_deep from None
    level, objects = [description], 0
    for _ in range(_DEPTH):
        objects += sum(isinstance(item, dict) and "fields" in item for item in level)
        containers = (c.values() if isinstance(c, dict) else c for c in level if isinstance(c, dict | list))
        level = [item for container in containers for item in container]
    if level:
        raise too_deep
    _require("the number of its nodes and layers", objects, _OBJECTS)
    return description
