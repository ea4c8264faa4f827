"""Reading from a traced function whether it keeps the entries along an axis apart: rows, or positions.

The function is traced for two sizes of the axis, and the two jaxprs are read side by side. Wherever their
shapes differ, that is the axis; any other difference means that the function depends on its size. Whatever
is not understood counts as mixing, which can cost speed but never changes a result.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jax.extend.core import Literal

from jaxnet.core import traces
from jaxnet.core.operations import CALLS, SIZES, Reach, reach_of
from jaxnet.core.paths import Tree

following = ContextVar("following", default=False)
"""True while a function is traced here. Layers then take their plain form, the same at every size."""


class Outcome(NamedTuple):
    """What an output depends on along the axis, and where it has that axis, if it does."""

    reach: Reach
    axis: int | None


def plain_trace(function: Callable[..., Tree], *args: Tree) -> tuple[Any, Tree]:
    """A trace in which layers take their plain form."""
    with following.set(True):
        return traces.trace(function, *args)


def follow(
    function: Callable[..., Tree], arguments: Callable[[int], Sequence[Tree]], sizes: tuple[int, int]
) -> Tree | None:
    """An `Outcome` for each output of `function(*arguments(size))`, or None if it fails for either size."""
    try:
        (a, shapes), (b, other) = (plain_trace(function, *arguments(size)) for size in sizes)
    except Exception:  # the user's code may refuse a size in any way that it likes
        return None
    if jax.tree.structure(shapes) != jax.tree.structure(other):
        return None
    reader = _Reader(sizes)
    values = reader.read(a, b, [_Value(outer=1)] * len(a.jaxpr.invars))

    def outcome(value: _Value, x: Any, y: Any) -> Outcome:
        axis = reader.axis(x.shape, y.shape)
        folded = axis is not None and (axis < 0 or x.shape[axis] != sizes[0])
        return Outcome(Reach.ALL, None) if folded else Outcome(value.spent, axis)

    leaves, structure = jax.tree.flatten(shapes)
    return structure.unflatten(map(outcome, values, leaves, jax.tree.leaves(other), strict=True))


def outcomes(tree: Tree) -> list[Outcome]:
    return jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Outcome))


def joint(reaches: Iterable[Reach]) -> Reach:
    return functools.reduce(operator.or_, reaches, Reach.OWN)


class _Value(NamedTuple):
    """What is known of a variable.

    Attributes:
        outer: the size of what a reshape has folded in front of the axis. None if the variable is the
            same all along the axis, so that it makes no difference.
        column: for each entry's own index, as in `logits[arange(n), y]`: its column, or -1 for all columns.
        false: whether it is false everywhere.
    """

    reach: Reach = Reach.OWN
    outer: int | None = None
    column: int | None = None
    false: bool = False

    @property
    def spent(self) -> Reach:
        """Its reach once it is used as a number, and not to pick each entry's own part."""
        return self.reach if self.column is None else self.reach | Reach.INDEX


_MIXED = _Value(Reach.ALL)


class _Reader:
    """Reads two traces in step. Throughout, `e` and `f` are one equation as it stands in each of them."""

    def __init__(self, sizes: tuple[int, int]) -> None:
        self.sizes = sizes

    def axis(self, a: tuple[int, ...], b: tuple[int, ...]) -> int | None:
        """Where two shapes differ in proportion to the sizes. -1 means in some other way."""
        if a == b:
            return None
        if len(a) != len(b):
            return -1
        axis, *others = [i for i in range(len(a)) if a[i] != b[i]]
        return -1 if others or a[axis] * self.sizes[1] != b[axis] * self.sizes[0] else axis

    def read(self, closed: Any, other: Any, inputs: list[_Value]) -> list[_Value]:
        """What is known of a jaxpr's outputs, from what is known of its inputs."""
        a, b = traces.body(closed), traces.body(other)
        if len(inputs) != len(a.invars) or _wiring(a) != _wiring(b):
            return [_MIXED] * len(a.outvars)
        constants = map(
            self._constant, getattr(closed, "consts", ()), getattr(other, "consts", ()), strict=True
        )
        known = dict(zip([*a.constvars, *a.invars], [*constants, *inputs], strict=True))

        def get(x: Any, y: Any) -> _Value:
            return self._constant(x.val, y.val) if isinstance(x, Literal) else known[x]

        for e, f in zip(a.eqns, b.eqns, strict=True):
            given = [*map(get, e.invars, f.invars, strict=True)]
            known.update(zip(e.outvars, self._results(e, f, given), strict=False))
        return [*map(get, a.outvars, b.outvars, strict=True)]

    def _constant(self, a: Any, b: Any) -> _Value:
        """A constant mixes nothing if it is the same at both sizes, or the longer starts with the shorter."""
        if a is b:
            return _Value()
        if isinstance(a, jax.core.Tracer) or (axis := self.axis(np.shape(a), np.shape(b))) == -1:
            return _MIXED
        if axis is None:
            return _Value() if traces.fingerprint(a) == traces.fingerprint(b) else _MIXED
        short, long = sorted((np.moveaxis(np.asarray(c), axis, 0) for c in (a, b)), key=len)
        if not np.array_equal(short, long[: len(short)]):
            return _MIXED
        if (long == long[:1]).all():
            return _Value(false=long.dtype == bool and not long.any())
        size = self.sizes[0] if len(long) == self.sizes[0] else self.sizes[1]
        counts = np.array_equal(long.ravel(), np.arange(size))
        return _Value(outer=1, column=-1) if counts else _Value(Reach.INDEX, 1)

    def _results(self, e: Any, f: Any, given: list[_Value]) -> list[_Value]:
        """What is known of one equation's results. `ins` and `outs` say where each variable has the axis."""
        name, count = e.primitive.name, len(e.outvars)
        ins, outs = (
            [self.axis(*(getattr(v.aval, "shape", ()) for v in pair)) for pair in zip(x, y, strict=True)]
            for x, y in ((e.invars, f.invars), (e.outvars, f.outvars))
        )
        if _fixed_settings(e) != _fixed_settings(f):
            return [_MIXED] * count
        if name in CALLS:
            (a,), (b,) = ([p for p in q.params.values() if traces.is_program(p)] for q in (e, f))
            return self.read(a, b, given)
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(e, f, given, ins)
        if name == "optimization_barrier":
            return given
        if -1 in ins + outs:
            return [_MIXED] * count
        if (found := self._indexing(e, given, ins, outs)) is not None:
            return [found]
        given = [
            v if axis is not None else v._replace(outer=None) for v, axis in zip(given, ins, strict=True)
        ]
        if name in ("dynamic_slice", "dynamic_update_slice") and ins[0] is not None:
            given[len(given) - e.invars[0].aval.ndim + ins[0]] = _Value()  # all is taken, so this start is 0
        value = _merged(given)
        if set(ins + outs) == {None}:
            return [value] * count
        if name == "reshape" and ins[0] is not None and outs[0] is not None:
            return [self._reshaped(e, value, ins[0], outs[0])]
        reach = reach_of(e, ins, outs, folded=value.outer not in (None, 1))
        return [_Value(value.reach | reach, value.outer or (1 if reach else None))] * count

    def _reshaped(self, e: Any, value: _Value, before: int, after: int) -> _Value:
        if e.params["dimensions"] is not None:
            return _MIXED
        old, new = e.invars[0].aval.shape, e.outvars[0].aval.shape
        old_front, new_front = math.prod(old[:before]), math.prod(new[:after])
        if not math.prod(old):  # no entries, so none to mix
            return value
        if value.outer is None and new_front % old_front == 0:
            # It is constant along the old axis, and so along any part of it, but not along the other axes.
            if math.prod(new[after + 1 :]) % math.prod(old[before + 1 :]) == 0:
                return value
            if old[before] % (new_front // old_front * self.sizes[0]) == 0:
                return value._replace(outer=1)
        outer, rest = divmod(old_front * (value.outer or 1), new_front)
        return _MIXED if rest or new[after] % (outer * self.sizes[0]) else value._replace(outer=outer)

    def _indexing(self, e: Any, given: list[_Value], ins: list[Any], outs: list[Any]) -> _Value | None:
        """The result, if this is one of the operations that `x[arange(n), ...]` is made of."""
        name, first = e.primitive.name, given[0] if given else _Value()
        if not outs or outs[0] is None:
            return None
        shape = e.outvars[0].aval.shape
        if name == "iota" and e.params["dimension"] == outs[0] and shape[outs[0]] == self.sizes[0]:
            return _Value(outer=1, column=-1)
        if first.column == -1 and name in ("convert_element_type", "broadcast_in_dim", "squeeze"):
            return first if e.outvars[0].aval.dtype.kind == "i" else None
        if first.column == -1 and name == "lt" and isinstance(e.invars[1], Literal) and e.invars[1].val == 0:
            return _Value(false=True)
        if first.false and name == "select_n":
            return given[1]
        columns = [column for column, value in enumerate(given) if value.column == -1]
        if name == "concatenate" and columns and e.params["dimension"] == len(shape) - 1 != outs[0]:
            rest = _merged([_Value(outer=1), *given[: columns[0]], *given[columns[0] + 1 :]])
            return rest._replace(column=columns[0]) if shape[-1] == len(given) else None
        if name.startswith(("gather", "scatter")) and (column := given[1].column) is not None:
            numbers = e.params["dimension_numbers"]
            picked = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
            single = numbers.collapsed_slice_dims if name == "gather" else numbers.inserted_window_dims
            own = ins[0] in single and ins[0] == picked[column] and (column >= 0 or len(picked) == 1)
            if own and e.invars[0].aval.shape[ins[0]] == self.sizes[0]:
                return _merged([first, given[1]._replace(column=None), *given[2:]])
        return None

    def _settled(self, a: Any, b: Any, before: list[_Value], carry: list[_Value], after: list[_Value]) -> Any:
        """The outputs of a loop's body, once what is known of its carry has stopped changing."""
        while True:
            results = self.read(a, b, before + carry + after)
            merged = [_merged(pair) for pair in zip(carry, results, strict=False)]
            if merged == carry:
                return carry + [_merged([value]) for value in results[len(carry) :]]
            carry = merged

    def _scan(self, e: Any, f: Any, given: list[_Value], ins: list[Any]) -> list[_Value]:
        a, b = e.params["jaxpr"], f.params["jaxpr"]
        whole_in, whole_out = traces.unscanned(e)
        start, xs = whole_in - whole_out, [_merged([value]) for value in given[whole_in:]]
        results = self._settled(a, b, given[:start], given[start:whole_in], xs)
        if e.params["length"] == f.params["length"]:
            return results
        # The scan runs along the axis itself, so a carry brings in the earlier entries.
        along = _merged([*xs, *results])
        if set(ins[whole_in:]) != {0} or (
            whole_out and (e.params["reverse"] or along.outer not in (None, 1))
        ):
            return [_MIXED] * len(results)
        along = along._replace(reach=along.reach | Reach.EARLIER, outer=1) if whole_out else along
        return [_MIXED] * whole_out + [along] * (len(results) - whole_out)

    def _while(self, e: Any, f: Any, given: list[_Value], ins: list[Any]) -> list[_Value]:
        tested, start = e.params["cond_nconsts"], e.params["cond_nconsts"] + e.params["body_nconsts"]
        bodies, tests = ([q.params[name] for q in (e, f)] for name in ("body_jaxpr", "cond_jaxpr"))
        carry = self._settled(bodies[0], bodies[1], given[tested:start], given[start:], [])
        (test,) = self.read(tests[0], tests[1], given[:tested] + carry)
        return [_merged([value, _Value(test.reach)]) for value in carry]

    def _cond(self, e: Any, f: Any, given: list[_Value], ins: list[Any]) -> list[_Value]:
        pairs = zip(e.params["branches"], f.params["branches"], strict=True)
        results = zip(*(self.read(a, b, given[1:]) for a, b in pairs), strict=True)
        return [_merged([*options, _Value(given[0].reach)]) for options in results]


def _merged(values: Sequence[_Value]) -> _Value:
    """What is known of something computed from all of these. If they are folded differently, it is mixed."""
    outers, reach = {value.outer for value in values if value.outer}, joint(value.spent for value in values)
    return _MIXED if len(outers) > 1 or reach == Reach.ALL else _Value(reach, min(outers, default=None))


def _wiring(jaxpr: Any) -> list[Any]:
    """A jaxpr's operations and how they are connected, without shapes or parameters."""
    numbers: dict[Any, int] = {}

    def names(variables: Iterable[Any]) -> list[int | None]:
        return [None if isinstance(v, Literal) else numbers.setdefault(v, len(numbers)) for v in variables]

    steps = ((e.primitive, names(e.invars), names(e.outvars)) for e in jaxpr.eqns)
    return [names([*jaxpr.constvars, *jaxpr.invars]), *steps, names(jaxpr.outvars)]


def _fixed_settings(equation: Any) -> str:
    """The parameters that must not change with the size. Inner jaxprs are compared as they are read."""
    settings = traces.settings(equation).items()
    return traces.fingerprint(
        {k: v for k, v in settings if k not in SIZES and k != "branches" and not traces.is_program(v)}
    )
