"""Giving each variable of a jaxpr its `Expression`, from those of the inputs.

An operation without a rule here is taken to read all of its operands, and their shapes. That is true of
any pure operation, so a missing rule can only make a causal function look as if it were not.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.core
import numpy as np
from jax.extend.core import Literal

from jaxnet.core import traces
from jaxnet.core.arrays import is_key
from jaxnet.core.expressions import (
    ZERO,
    Expression,
    along,
    combined,
    joined,
    named,
    padded,
    renumbered,
    running,
    varying,
    whole,
)
from jaxnet.core.operations import CALLS, SIZES, Reach, is_elementwise, reach_of

type Values = list[Expression]


class Unreadable(Exception):
    """The jaxpr does something that its equations do not show."""


def read(closed: Any, inputs: Values) -> Values:
    """The expressions of a jaxpr's outputs."""
    jaxpr = traces.body(closed)
    constants = map(_constant, getattr(closed, "consts", ()))
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def get(variable: Any) -> Expression:
        return _constant(variable.val) if isinstance(variable, Literal) else known[variable]

    for e in jaxpr.eqns:
        if e.effects:  # a write to a `Ref` changes a variable that is not among the results
            raise Unreadable
        given = [*map(get, e.invars)]
        results = _RULES.get(e.primitive.name, _by_position)(e, given)
        known.update(zip(e.outvars, _at_once(e, given) if results is None else results, strict=True))
    return [*map(get, jaxpr.outvars)]


def _constant(value: Any) -> Expression:
    if isinstance(value, jax.core.Tracer):
        return named(("tracer", id(value)), value.shape)
    if not is_key(value) and not np.asarray(value).any():
        return ZERO
    return named(traces.fingerprint(value), np.shape(value))


def _shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _label(e: Any, ignored: set[str] = SIZES) -> tuple[Any, ...]:
    """What an equation computes, apart from the sizes of its arrays."""
    settings = {name: value for name, value in traces.settings(e).items() if name not in ignored}
    text = traces.fingerprint(settings)
    if text.endswith(traces.OPAQUE):
        raise Unreadable
    return e.primitive.name, text, [getattr(v.aval, "dtype", None) for v in (*e.invars, *e.outvars)]


def _input_axis(given: Values, default: int | None = None) -> int | None:
    return next((value.axis for value in given if value.of_input), default)


def _results(e: Any, operands: Values, ins: Sequence[int | None], out: int | None) -> Values:
    """The results of an operation that reads one position of each operand, at the axis that `ins` gives."""

    def others(variable: Any, axis: int | None) -> list[int | None]:
        return [None if index == axis else int(size) for index, size in enumerate(_shape(variable))]

    label = _label(e, set() if out is None else SIZES), [*map(others, e.invars, ins, strict=True)]
    return [
        combined((label, index, others(v, out)), operands, out)._replace(varies=varying(_shape(v), out))
        for index, v in enumerate(e.outvars)
    ]


def _at_once(e: Any, given: Values) -> Values:
    return _results(e, [*map(whole, given)], [None] * len(given), None)


def _lined_up(e: Any, given: Values, ins: Sequence[int | None]) -> Values:
    return [*map(along, given, ins, map(_shape, e.invars), strict=True)]


def _by_position(e: Any, given: Values) -> Values | None:
    """Operations that leave the positions where they are: on other axes, or as running totals."""
    shapes = [*map(_shape, e.invars)]
    if is_elementwise(e) and _broadcast_shape(shapes) == _shape(e.outvars[0]):
        return _elementwise(e, given)
    axis = _input_axis(given)
    if axis is None or (found := _carried(e, given, axis)) is None:
        return None
    ins, out = found
    operands = _lined_up(e, given, ins)
    if e.primitive.name == "reshape":
        return _results(e, operands, ins, out)
    reach = reach_of(e, ins, [out] * len(e.outvars), folded=False)
    if reach == Reach.EARLIER:
        return _results(e, [*map(running, operands)], ins, out)
    return _results(e, operands, ins, out) if reach == Reach.OWN else None


def _broadcast_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def _carried(e: Any, given: Values, axis: int) -> tuple[list[int | None], int] | None:
    """Where the followed axis lies in each operand and in the results, if it survives."""
    name, p = e.primitive.name, e.params
    everywhere: list[int | None] = [axis] * len(given)
    if name == "dot_general":
        return _carried_by_product(e, given, axis)
    if name == "reshape":
        old, new = _shape(e.invars[0]), _shape(e.outvars[0])
        place = old[axis], math.prod(old[:axis])
        fits = [a for a in range(len(new)) if (new[a], math.prod(new[:a])) == place]
        if not fits or p["dimensions"] is not None:
            return None
        return everywhere, axis if axis in fits else fits[0]
    if name == "stack":
        return everywhere, axis + (p["axis"] <= axis)
    if name == "unstack" or name in _REDUCTIONS:
        gone = [p["axis"]] if name == "unstack" else p["axes"]
        return None if axis in gone else (everywhere, axis - sum(int(a) < axis for a in gone))
    return (everywhere, axis) if name in _IN_PLACE else None


def _carried_by_product(e: Any, given: Values, axis: int) -> tuple[list[int | None], int] | None:
    contracted, batch = e.params["dimension_numbers"]
    side = 0 if given[0].of_input else 1
    if axis in contracted[side]:
        return None
    if axis in batch[side]:
        out = list(batch[side]).index(axis)
        return [int(batch[0][out]), int(batch[1][out])], out
    # The result has the batch axes, then the free axes on the left, then those on the right.
    free = [
        (operand, a)
        for operand in (0, 1)
        for a in range(e.invars[operand].aval.ndim)
        if a not in (*contracted[operand], *batch[operand])
    ]
    return [None, axis] if side else [axis, None], len(batch[0]) + free.index((side, axis))


def _broadcast(value: Expression, old: Sequence[int], new: Sequence[int], dims: Sequence[int]) -> Expression:
    places = {axis: int(to) for axis, to in enumerate(dims) if old[axis] == new[to] or axis == value.axis}
    value = renumbered(value, places)
    return along(value, value.axis, new)


def _elementwise(e: Any, given: Values) -> Values:
    shape = _shape(e.outvars[0])
    axis = _input_axis(given, next((value.axis for value in given if value.axis is not None), None))
    operands = [
        along(_broadcast(value, _shape(v), shape, range(v.aval.ndim)), axis, shape)
        for value, v in zip(given, e.invars, strict=True)
    ]
    results = [combined((_label(e), index), operands, axis) for index in range(len(e.outvars))]
    if e.primitive.name in ("add", "or"):
        # `associative_scan` interleaves two arrays by padding both with zeros and adding them.
        a, b = (operand.hashes for operand in operands)
        hashes = np.select([a == ZERO.hashes, b == ZERO.hashes], [b, a], results[0].hashes)
        return [results[0]._replace(hashes=hashes)]
    return results


def _broadcast_in_dim(e: Any, given: Values) -> Values:
    return [_broadcast(given[0], _shape(e.invars[0]), _shape(e.outvars[0]), e.params["broadcast_dimensions"])]


def _transpose(e: Any, given: Values) -> Values:
    return [renumbered(given[0], {int(old): new for new, old in enumerate(e.params["permutation"])})]


def _squeeze(e: Any, given: Values) -> Values:
    kept = [axis for axis in range(e.invars[0].aval.ndim) if axis not in e.params["dimensions"]]
    return [renumbered(given[0], {old: new for new, old in enumerate(kept)})]


def _iota(e: Any, given: Values) -> Values:
    return [named(_label(e), ())._replace(varies=frozenset([int(e.params["dimension"])]))]


def _slice(e: Any, given: Values) -> Values:
    (value,), p = given, e.params
    strides = p["strides"] or [1] * len(p["start_indices"])
    parts = map(slice, p["start_indices"], p["limit_indices"], strides, strict=True)
    for axis, part in enumerate(parts):
        if axis == value.axis:
            value = value.at(part)
        elif axis in value.varies and (part.start, part.step) != (0, 1):
            value = combined(("slice", axis, int(part.start), int(part.step)), [value], value.axis)
    return [value]


def _concatenate(e: Any, given: Values) -> Values:
    dimension = int(e.params["dimension"])
    axis = _input_axis(given, dimension)
    parts = _lined_up(e, given, [axis] * len(given))
    if axis == dimension:
        return [joined(parts)]
    return _results(e, parts, [axis] * len(given), axis)


def _pad(e: Any, given: Values) -> Values:
    (value, filler), shape = given, list(_shape(e.invars[0]))
    for dimension, amounts in enumerate(e.params["padding_config"]):
        low, high, between = map(int, amounts)
        if low == high == between == 0:
            continue
        axis = _input_axis([value], dimension)
        value = along(value, axis, shape)
        if axis == dimension:
            value = padded(value, filler, low, high, between)
        else:
            value = combined(("pad", dimension, shape[dimension], low, between), [value, filler], axis)
            value = value._replace(varies=value.varies | {dimension})
        shape[dimension] = _shape(e.outvars[0])[dimension]
    return [value]


def _convolution(e: Any, given: Values) -> Values | None:
    (x, kernel), p = given, e.params
    numbers = p["dimension_numbers"]
    if x.axis not in numbers.lhs_spec[2:]:
        return None
    spatial = numbers.lhs_spec[2:].index(x.axis)
    if p["window_strides"][spatial] != 1 or p["lhs_dilation"][spatial] != 1:
        return None
    out = int(numbers.out_spec[2 + spatial])
    width, size = _shape(e.invars[1])[numbers.rhs_spec[2 + spatial]], _shape(e.outvars[0])[out]
    signal = padded(x, ZERO, *map(int, p["padding"][spatial]))
    starts = (tap * p["rhs_dilation"][spatial] for tap in range(width))
    taps = [signal.at(slice(start, start + size)) for start in starts]
    return _results(e, [*taps, whole(kernel)], [x.axis, None], out)


def _scan(e: Any, given: Values) -> Values | None:
    unstacked, carried = traces.unscanned(e)
    if e.params["reverse"] or unstacked == len(given):
        return None
    ins = [None] * unstacked + [0] * (len(given) - unstacked)
    steps = running(combined("scan", _lined_up(e, given, ins), 0))
    return _at_once(e, given)[:carried] + _results(e, [steps], ins, 0)[carried:]


def _call(e: Any, given: Values) -> Values:
    (inner,) = traces.inner_jaxprs(e)
    return read(inner, given)


_REDUCTIONS = {"argmax", "argmin", *(f"reduce_{how}" for how in ("and", "max", "min", "or", "prod", "sum"))}
_IN_PLACE = {"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "fft", "rev", "sort", "split", "top_k"}
_RULES: dict[str, Callable[[Any, Values], Values | None]] = {
    **dict.fromkeys(CALLS, _call),
    "custom_vjp_call": _at_once,  # its backward rule may move gradients between positions
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "iota": _iota,
    "pad": _pad,
    "scan": _scan,
    "slice": _slice,
    "squeeze": _squeeze,
    "transpose": _transpose,
}
