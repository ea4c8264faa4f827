"""The values inside a `jn.graph` function, and the layers that their operators stand for."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from jax.core import Tracer

from jaxnet.core.layer import Layer, Symbolic
from jaxnet.layers.arithmetic import Absolute, Affine, Exponential, Power
from jaxnet.layers.indexing import WHOLE, Entry, Index
from jaxnet.layers.merging import Add, Divide, MatMul, Multiply, Subtract
from jaxnet.layers.segments import Gather

NO_ARRAY = (
    "a value in jn.graph holds no numbers and has no shape: it takes layers, + - * / ** @, abs and indexing. "
    "For anything else, write jn.Function(lambda x: ...)(x)"
)


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Symbolic):
    """The output of a node, or an input of the graph, or a part of either.

    Attributes:
        recorder: adds a node to the graph that the value belongs to.
        source: the number of that node, or the name of that input.
        part: as in a node's inputs, `".state"` for instance.
    """

    recorder: Callable[..., Symbol]
    source: int | str
    part: str = ""

    __array_ufunc__ = None  # so that `np.float32(2) * x` comes to `__rmul__`

    def record(self, layer: Layer, x: Any, name: str | None = None, shares: str | None = None) -> Symbol:
        return self.recorder(layer, x, name, shares)

    def __add__(self, other: Any) -> Symbol:
        return Add()(self, other) if isinstance(other, Symbol) else Affine(shift=_number(other))(self)

    def __radd__(self, other: Any) -> Symbol:
        return self if type(other) is int and other == 0 else self + other  # as `sum` starts

    def __sub__(self, other: Any) -> Symbol:
        return Subtract()(self, other) if isinstance(other, Symbol) else self + -_number(other)

    def __rsub__(self, other: Any) -> Symbol:
        return Affine(-1, _number(other))(self)

    def __mul__(self, other: Any) -> Symbol:
        return Multiply()(self, other) if isinstance(other, Symbol) else Affine(_number(other))(self)

    def __rmul__(self, other: Any) -> Symbol:
        return self * other

    def __truediv__(self, other: Any) -> Symbol:
        return Divide()(self, other) if isinstance(other, Symbol) else self * (1 / _number(other))

    def __rtruediv__(self, other: Any) -> Symbol:
        return self**-1 * other

    def __pow__(self, other: Any) -> Symbol:
        return Power(_number(other))(self)

    def __rpow__(self, other: Any) -> Symbol:
        if isinstance(base := _number(other), int | float) and base <= 0:
            raise ValueError(f"only a positive number can be raised to the power of a value, got {base}")
        return Exponential(base)(self)

    def __matmul__(self, other: Any) -> Symbol:
        return MatMul()(self, other)

    def __neg__(self) -> Symbol:
        return self * -1

    def __abs__(self) -> Symbol:
        return Absolute()(self)

    def __getitem__(self, index: Any) -> Symbol:
        if isinstance(index, Symbol):
            return Gather()(self, index)
        if isinstance(index, str) or (isinstance(index, int | np.integer) and index >= 0):
            return Symbol(self.recorder, self.source, f"{self.part}.{index}")
        entries = tuple(map(_entry, index if isinstance(index, tuple) else (index,)))
        if entries[:1] not in ((WHOLE,), ("...",)) or entries.count("...") > 1:
            raise IndexError(
                "the first axis holds the rows of the batch, so start an index with `:` or a single `...`, "
                "as in x[:, 0]. To pick rows, index by an input of ids"
            )
        return Index(entries)(self)

    def __iter__(self) -> NoReturn:
        raise TypeError("a value in jn.graph cannot be unpacked. Pick its parts: x[0], x['state'] or x[:, 0]")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"there is no '{name}', as {NO_ARRAY}")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(NO_ARRAY)

    __bool__ = __len__ = __float__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __repr__(self) -> str:
        return "<a value in jn.graph>"


def _number(value: Any) -> Any:
    if isinstance(value, Tracer) and not value.shape:  # a sweep's number, one for each member
        return value
    if isinstance(value, Symbol) or np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(
            f"expected a single number beside a value in jn.graph, got {value!r:.60}. Pass an array as an "
            "input of the graph, scale channels with jn.Standardize, or use jn.Function"
        )
    return np.asarray(value).item()


def _entry(entry: Any) -> Entry:
    def whole(number: Any) -> int | None:
        if isinstance(number, bool) or not isinstance(number, int | np.integer | None):
            raise IndexError(
                f"an index in jn.graph takes whole numbers, slices, None and `...`, got {number!r:.60}. "
                "Join slices with jn.Concatenate, or use jn.Function"
            )
        return None if number is None else operator.index(number)

    if isinstance(entry, slice):
        return whole(entry.start), whole(entry.stop), whole(entry.step)
    return "..." if entry is ... else whole(entry)
