"""Small steps on pyarrow arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

pc: Any = pyarrow.compute
"""Its functions are generated on import, where type checkers cannot see them."""


def where(flags: pa.Array) -> np.ndarray:
    """The rows at which the flags are true, and not null."""
    return pc.indices_nonzero(flags).to_numpy().astype(np.int64)


def only(flags: pa.Array, values: pa.Array) -> pa.Array:
    """The values, with null wherever the flags are not true."""
    return pc.if_else(flags, values, pa.scalar(None, values.type))


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def count(values: pa.Array) -> int:
    """How many are not null."""
    return len(values) - values.null_count
