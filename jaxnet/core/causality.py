"""Showing that a function is causal where `axes` cannot: it shifts positions, or its trace changes in form.

Two things are required of it. At the padded length, no output may read a later position, so that padding
at the end stays out. And at shorter lengths, each output must be the very expression that it is at the
padded length, so that a row gets what it would alone.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

from jaxnet.core import axes, numbering, traces
from jaxnet.core.expressions import Expression, along, named, whole
from jaxnet.core.paths import Tree

_EXHAUSTIVE = 32  # up to here every length is compared, at the cost of a trace for each

type _Proofs = dict[tuple[str, tuple[bool, ...]], list[bool] | None]
_proofs: dict[int, _Proofs] = {}  # by the owner's id, since a user's layer need not be hashable


class _Output(NamedTuple):
    expression: Expression
    shape: tuple[int, ...]
    dtype: Any
    path: tuple[Any, ...]


def _shorter_lengths(length: int) -> list[int]:
    """Python code may do anything at a length that is not traced, but thousands of traces take minutes."""
    powers = (2**exponent for exponent in range(length.bit_length()))
    lengths = {*range(_EXHAUSTIVE + 1), *powers, length - 2, length - 1}
    return sorted(n for n in lengths if 0 < n < length)


def prove(
    function: Callable[..., Tree], arguments: Callable[[int], Sequence[Tree]], length: int, owner: object
) -> Tree | None:
    """If `function(*arguments(length))` is causal along axis 1, whether each output keeps it. Else None.

    Args:
        owner: the layer that the function runs. A proof is kept for as long as it lives.
    """
    length = max(length, 2)  # it takes two lengths to see which arrays have positions
    longest, shortest = (jax.tree.leaves(arguments(n)) for n in (length, 1))
    has_positions = tuple(a.shape != b.shape for a, b in zip(longest, shortest, strict=True))

    def trace(n: int) -> tuple[Any, Tree]:
        return axes.plain_trace(function, *arguments(n))

    try:
        jaxpr, shapes = trace(length)
        proofs, key = _proofs_of(owner, jaxpr)
        if (key, has_positions) not in proofs:
            shorter = ((n, _outputs(*trace(n), has_positions)) for n in _shorter_lengths(length))
            proofs[key, has_positions] = _compare(_outputs(jaxpr, shapes, has_positions), length, shorter)
    except Exception:  # the user's code may refuse a length in any way that it likes
        return None
    kept = proofs[key, has_positions]
    return None if kept is None else jax.tree.structure(shapes).unflatten(kept)


def _proofs_of(owner: object, jaxpr: Any) -> tuple[_Proofs, str]:
    """The owner's proofs, and the key of this trace among them. One fit traces a layer some twenty times."""
    if any(isinstance(constant, jax.core.Tracer) for constant in traces.constants(jaxpr)):
        return {}, ""  # a tracer has no fingerprint
    if id(owner) not in _proofs:
        _proofs[id(owner)] = {}
        weakref.finalize(owner, _proofs.pop, id(owner))
    return _proofs[id(owner)], traces.fingerprint(jaxpr)


def _outputs(jaxpr: Any, shapes: Tree, has_positions: Sequence[bool]) -> list[_Output]:
    if traces.has_effects(jaxpr):
        raise numbering.Unreadable
    inputs = [_input(index, v.aval.shape, has_positions[index]) for index, v in enumerate(jaxpr.invars)]
    pairs = zip(numbering.read(jaxpr, inputs), jax.tree.leaves_with_path(shapes), strict=True)
    return [_Output(expression, y.shape, y.dtype, path) for expression, (path, y) in pairs]


def _compare(
    outputs: list[_Output], length: int, shorter: Iterable[tuple[int, list[_Output]]]
) -> list[bool] | None:
    """Whether each output has positions, or None if the outputs at some shorter length disagree."""
    kept: list[bool] = []
    for n, short in shorter:
        if [(a.path, a.dtype) for a in short] != [(b.path, b.dtype) for b in outputs]:
            return None
        kept = kept or [a.shape != b.shape for a, b in zip(short, outputs, strict=True)]
        for a, b, keeps in zip(short, outputs, kept, strict=True):
            if not (_is_prefix(a, b, n, length) if keeps else _is_same(a, b)):
                return None
    return kept


def _input(index: int, shape: tuple[int, ...], has_positions: bool) -> Expression:
    value = named(("input", index), shape)
    if not has_positions:
        return value
    value = along(value._replace(varies=value.varies | {1}), 1, shape)
    return value._replace(latest=np.arange(shape[1]), of_input=True)


def _is_prefix(short: _Output, long: _Output, n: int, length: int) -> bool:
    """Whether the long output reads no later positions, and starts with the short one."""
    if long.shape[1:2] != (length,) or short.shape != (long.shape[0], n, *long.shape[2:]):
        return False
    a, b = (along(output.expression, 1, output.shape) for output in (short, long))
    looks_back = bool((b.latest <= np.arange(length)).all())
    return looks_back and np.array_equal(a.hashes, b.hashes[:n])


def _is_same(short: _Output, long: _Output) -> bool:
    """Whether an output without positions, such as a layer's state, is the same at both lengths."""
    a, b = whole(short.expression), whole(long.expression)
    return short.shape == long.shape and b.latest.item() <= 0 and np.array_equal(a.hashes, b.hashes)
