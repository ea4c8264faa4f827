"""Telling from a trace whether a function looks rows up by their numbers, as message passing does.

Such data loses its meaning when it is shuffled or split. One trace must do, as the function may fit just one
number of rows. So the rows of a value that is computed from the data are its first axis of their length.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxnet.core import traces
from jaxnet.core.arrays import is_key, with_rows
from jaxnet.core.operations import CALLS
from jaxnet.core.paths import Tree

# Row numbers stay row numbers through the first operand of these,
_MOVES = {
    *"""
    broadcast_in_dim ceil convert_element_type copy device_put dynamic_slice floor gather name pad reshape rev
    round sharding_constraint slice split squeeze stage stop_gradient tile transpose unstack
    """.split()  # noqa: SIM905
}
# through any operand of these,
_JOINS = {"clamp", "concatenate", "dynamic_update_slice", "max", "min", "scatter", "select_n", "stack"}
# and through these on integers, which wrap, shift or mask them.
_ARITHMETIC = {"abs", "add", "mul", "rem", "sub"}


class _Value(NamedTuple):
    """What is known of a variable.

    Attributes:
        lengths: those that its axis of rows may have, as rows can be appended. Empty unless it is computed
            from the data.
        stored: whether it is computed from a fixed array, as a table of embeddings is.
        copied: whether its entries are copied from the data or from a fixed table.
        columns: `copied` for each column, if it has just been joined from columns, as indices are.
    """

    lengths: frozenset[int] = frozenset()
    stored: bool = False
    copied: bool = False
    columns: tuple[bool, ...] = ()


def looks_up_rows(function: Callable[[Tree, Tree], Tree], fixed: Tree, rows: Tree) -> bool:
    """Whether `function(fixed, rows)` gathers or scatters rows by numbers from the data or a fixed table.

    Give it a forward pass only: the gradient of a table with as many rows as the data is such a scatter.
    """
    if not (data := jax.tree.leaves(rows)):
        return False
    count, jaxpr = data[0].shape[0], traces.trace(function, fixed, rows)[0]
    inputs = [_Value(stored=True, copied=leaf.ndim > 0) for leaf in jax.tree.leaves(fixed)]
    inputs += [_Value(frozenset([count]), copied=leaf.dtype != bool) for leaf in data]

    def found_with(tables: list[Any]) -> bool:
        reader = _Reader(count, tables)
        reader.read(jaxpr, inputs)
        return reader.found

    tables = _tables(jaxpr)
    if not found_with(tables):
        return False
    # A table that changes with the number of rows, such as `np.arange(len(x))[::-1]`, suits any batch.
    try:
        other = _tables(traces.trace(function, fixed, with_rows(rows, count + 1))[0])
    except Exception:  # the user's code may refuse a size in any way that it likes
        return True
    unchanged = set(map(traces.fingerprint, other))
    return found_with([table for table in tables if traces.fingerprint(table) in unchanged])


def _tables(jaxpr: Any) -> list[Any]:
    """The constants that could hold row numbers, other than a plain count, which picks each row itself."""
    arrays = (c for c in traces.constants(jaxpr) if not (isinstance(c, jax.core.Tracer) or is_key(c)))
    return [a for a in arrays if np.ndim(a) and a.dtype != bool and (np.diff(np.ravel(a)) != 1).any()]


class _Reader:
    def __init__(self, count: int, tables: list[Any]) -> None:
        self.count, self.tables, self.found = count, set(map(id, tables)), False

    def read(self, closed: Any, inputs: Sequence[_Value]) -> list[_Value]:
        """What is known of a jaxpr's outputs, from what is known of its inputs."""
        jaxpr = traces.body(closed)
        known = dict(zip(jaxpr.constvars, map(self._constant, getattr(closed, "consts", ())), strict=True))
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def get(v: Any) -> _Value:
            return self._constant(v.val) if isinstance(v, Literal) else known[v]

        for e in jaxpr.eqns:
            known.update(zip(e.outvars, self._results(e, [*map(get, e.invars)]), strict=True))
        return [*map(get, jaxpr.outvars)]

    def _constant(self, value: Any) -> _Value:
        return _Value(stored=np.ndim(value) > 0, copied=id(value) in self.tables)

    def _results(self, e: Any, given: list[_Value]) -> list[_Value]:
        name, inner = e.primitive.name, traces.inner_jaxprs(e)
        if name in CALLS:
            return self.read(inner[0], given)
        if name == "cond":
            return [*map(_merged, zip(*(self.read(branch, given[1:]) for branch in inner), strict=True))]
        if name == "while":
            given = given[e.params["cond_nconsts"] :]
            return self._loop(e.params["body_jaxpr"], given, e.params["body_nconsts"], len(e.outvars))
        if name == "scan":
            whole_in, whole_out = traces.unscanned(e)
            return self._loop(inner[0], given, whole_in - whole_out, whole_out)
        if name in ("sort", "optimization_barrier"):
            return [_merged(given)._replace(copied=value.copied) for value in given]
        if name.startswith(("gather", "scatter", "dynamic_")):
            self.found |= self._picks_rows(e, given)
        return [_result(e, given)] * len(e.outvars)

    def _loop(self, body: Any, given: list[_Value], start: int, carried: int) -> list[_Value]:
        """A loop's results. Its carry is the `carried` inputs from `start` on."""
        given, carry = list(given), slice(start, start + carried)
        while True:
            results = self.read(body, given)
            merged = [*map(_merged, zip(given[carry], results, strict=False))]
            if merged == given[carry]:
                return merged + results[carried:]
            given[carry] = merged

    def _picks_rows(self, e: Any, given: list[_Value]) -> bool:
        name, operand, shape = e.primitive.name, given[0], e.invars[0].aval.shape
        lengths = operand.lengths
        if name not in ("gather", "dynamic_slice") and not (lengths or operand.stored):
            lengths = {self.count, self.count + 1}  # a new array, perhaps with a spare row for padding
        if (axis := _row_axis(shape, lengths)) is None:
            return False
        if name.startswith("dynamic_"):
            window = e.outvars[0] if name == "dynamic_slice" else e.invars[1]
            return window.aval.shape[axis] == 1 and given[axis - len(shape)].copied
        numbers, indices = e.params["dimension_numbers"], given[1]
        picked = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
        if axis not in picked:
            return False
        return indices.columns[picked.index(axis)] if indices.columns else indices.copied


def _result(e: Any, given: list[_Value]) -> _Value:
    """What is known of the results of an operation with no jaxpr to read."""
    name, value = e.primitive.name, _merged(given)
    if name == "convert_element_type":
        return given[0]
    if name in ("concatenate", "pad"):
        axes = {_row_axis(v.aval.shape, part.lengths) for v, part in zip(e.invars, given, strict=True)}
        extended = {e.outvars[0].aval.shape[axis] for axis in axes if axis is not None}
        value = value._replace(lengths=value.lengths | extended)
    if name == "concatenate" and e.params["dimension"] == e.outvars[0].aval.ndim - 1:
        widths = [v.aval.shape[-1] for v in e.invars]
        return value._replace(columns=tuple(np.repeat([part.copied for part in given], widths).tolist()))
    if name in _MOVES:
        return value._replace(copied=given[0].copied)
    if name in _JOINS or (name in _ARITHMETIC and jnp.issubdtype(e.outvars[0].aval.dtype, jnp.integer)):
        return value
    return value._replace(copied=False)


def _row_axis(shape: tuple[int, ...], lengths: Container[int]) -> int | None:
    return next((axis for axis, length in enumerate(shape) if length in lengths), None)


def _merged(values: Sequence[_Value]) -> _Value:
    lengths = frozenset(length for value in values for length in value.lengths)
    return _Value(lengths, any(value.stored for value in values), any(value.copied for value in values))
