"""Reading jaxprs: what they compute, what else they do, and which constants they hold."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxnet.core.arrays import is_key
from jaxnet.core.operations import CALLS
from jaxnet.core.paths import Tree

OPAQUE = "?"
"""Ends the fingerprint of a jaxpr that calls back into Python, where a trace cannot see."""

# A `call_hi_primitive` hides its body and its rules in a Python object, so it may do anything.
_CALLBACKS = {"pure_callback", "io_callback", "debug_callback", "buffer_callback", "call_hi_primitive"}
_CUSTOM_GRADIENTS = {
    "custom_vjp_call",
    "custom_lin",
    "custom_transpose_call",
    "linear_call",
    "call_hi_primitive",
}
_CONTROL_FLOW = {"scan", "while", "cond"}


def trace(function: Callable[..., Any], *args: Any) -> tuple[Any, Tree]:
    """A function's jaxpr and the shapes of its result, as it runs now: JAX's caches are bypassed."""
    return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)


def body(jaxpr: Any) -> Any:
    """The equations and variables of a jaxpr, whether or not it comes with constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_program(value: Any) -> bool:
    """Whether a value is a jaxpr, closed or not."""
    return hasattr(value, "eqns")


def inner_jaxprs(equation: Any) -> list[Any]:
    """The jaxprs among an equation's parameters, such as a loop's body or the branches of a `cond`."""
    groups = (value if isinstance(value, tuple) else (value,) for value in equation.params.values())
    return [value for group in groups for value in group if is_program(value)]


def unscanned(scan: Any) -> tuple[int, int]:
    """How many of a scan's inputs (constants, then the carry) and outputs (the carry) are not stacked."""
    inner = body(scan.params["jaxpr"])

    def count(outside: Any, inside: Any) -> int:
        return sum(v.aval.ndim == w.aval.ndim for v, w in zip(outside, inside, strict=True))

    return count(scan.invars, inner.invars), count(scan.outvars, inner.outvars)


def _nested(jaxpr: Any) -> Iterator[Any]:
    """A jaxpr and all those inside it, once each."""
    waiting, seen = [jaxpr], set()
    while waiting:
        if id(jaxpr := waiting.pop()) not in seen:
            seen.add(id(jaxpr))
            yield jaxpr
            waiting.extend(inner for equation in jaxpr.eqns for inner in inner_jaxprs(equation))


def _operations(jaxpr: Any) -> set[str]:
    equations = (equation for part in _nested(jaxpr) for equation in part.eqns)
    return {equation.primitive.name for equation in equations if not _is_from_jax_numpy(equation)}


def _is_from_jax_numpy(equation: Any) -> bool:
    """Whether it is a `call_hi_primitive` that only computes, as that of `jnp.searchsorted` does."""
    modules = (type(value).__module__.split(".") for value in equation.params.values())
    return equation.primitive.name == "call_hi_primitive" and any(
        module[0] == "jax" and "numpy" in module for module in modules
    )


def has_effects(jaxpr: Any) -> bool:
    """Whether a jaxpr does more than compute: it prints, say, or calls into Python."""
    return bool(jaxpr.effects or _operations(jaxpr) & _CALLBACKS)


def has_custom_gradient(jaxpr: Any) -> bool:
    """Whether a jaxpr holds a backward rule that need not be linear in the cotangent.

    A `custom_jvp` does not count, since JAX can transpose only a linear rule.
    """
    return bool(_operations(jaxpr) & _CUSTOM_GRADIENTS)


def constants(jaxpr: Any) -> Iterator[Any]:
    """The literals and the closed-over arrays of a jaxpr, at any depth."""
    for part in _nested(jaxpr):
        yield from getattr(part, "consts", ())
        operands = [v for equation in part.eqns for v in equation.invars]
        yield from (v.val for v in [*operands, *part.outvars] if isinstance(v, Literal))


def numbers(jaxpr: Any) -> list[float]:
    """The distinct scalar constants of a jaxpr, sorted and to six digits, such as an optimiser's settings.

    Those that any arithmetic brings are left out, since they come and go with the version of JAX.
    """
    found = set()
    for constant in constants(jaxpr):
        if isinstance(constant, jax.core.Tracer) or is_key(constant) or np.ndim(constant):
            continue
        number = complex(constant)
        found.update(_rounded(part) for part in (number.real, number.imag) if math.isfinite(part))
    return sorted(found - _commonplace())


def _rounded(number: Any) -> float:
    return float(f"{float(number):.6g}")


@functools.cache
def _commonplace() -> set[float]:
    found: list[Any] = [0, 1, -1, 2, -2, 0.5]
    for info in map(jnp.finfo, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)):
        found += [info.min, info.max, info.tiny, info.eps]
    # The limits of narrower integers, such as 255, are likelier to be settings.
    for info in map(np.iinfo, (np.int32, np.uint32, np.int64, np.uint64)):
        found += [info.min, info.max]
    return set(map(_rounded, found))


def without_unused(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """The function, evaluating only what its outputs depend on. Unlike `jit`, it drops unrelated effects."""

    def pruned(*args: Tree) -> Tree:
        jaxpr, shapes = trace(function, *args)
        return jax.tree.structure(shapes).unflatten(
            _evaluate_used(jaxpr, jaxpr.outvars, jax.tree.leaves(args))
        )

    return pruned


def _evaluate_used(closed: Any, outputs: list[Any], args: Iterable[Any]) -> list[Any]:
    jaxpr, kept = body(closed), []
    used = {v for v in outputs if not isinstance(v, Literal)}
    used.update(v for v in jaxpr.invars if _is_reference(v))  # the caller may read what is written there
    for equation in reversed(jaxpr.eqns):
        written = [v for v in equation.invars if _is_reference(v)]
        if used.intersection([*equation.outvars, *written]):
            kept.append(_pruned_inside(equation, used))
            used.update(v for v in equation.invars if not isinstance(v, Literal))
    jaxpr = jaxpr.replace(eqns=kept[::-1], outvars=outputs)
    return jax.core.eval_jaxpr(jaxpr, getattr(closed, "consts", ()), *args)


def _is_reference(variable: Any) -> bool:
    return hasattr(variable.aval, "inner_aval")


def _pruned_inside(equation: Any, used: set[Any]) -> Any:
    """An equation whose inner jaxprs have lost the effects that its used outputs do not depend on."""
    name = equation.primitive.name
    if name not in CALLS | _CONTROL_FLOW:
        return equation
    unused = {index for index, v in enumerate(equation.outvars) if v not in used}
    if name in ("scan", "while"):  # the next round may read the carry
        unused -= set(range(unscanned(equation)[1] if name == "scan" else len(equation.outvars)))

    def evaluate(inner: Any, *args: Any) -> list[Any]:
        wanted = [v for index, v in enumerate(inner.outvars) if index not in unused]
        results = _evaluate_used(inner, wanted, args)
        for index in sorted(unused):
            aval = inner.outvars[index].aval
            results.insert(index, jnp.zeros(aval.shape, aval.dtype))
        return results

    def pruned(inner: Any) -> Any:
        if not has_effects(inner):
            return inner
        return retraced(evaluate, inner)  # which lets JAX work out which effects are left

    return with_inner_jaxprs(equation, pruned)


def retraced(evaluate: Callable[..., list[Any]], jaxpr: Any) -> Any:
    """The jaxpr of `evaluate(jaxpr, *arguments)`, in a form that can take its place."""
    closed = jax.make_jaxpr(functools.partial(evaluate, jaxpr))(*jaxpr.in_avals)
    return closed if hasattr(jaxpr, "consts") else closed.jaxpr


def with_inner_jaxprs(equation: Any, change: Callable[[Any], Any]) -> Any:
    return equation.replace(params={key: _map_jaxprs(change, p) for key, p in equation.params.items()})


def _map_jaxprs(function: Callable[[Any], Any], parameter: Any) -> Any:
    if isinstance(parameter, tuple) and any(map(is_program, parameter)):
        make = getattr(type(parameter), "_make", tuple)
        return make(_map_jaxprs(function, item) for item in parameter)
    return function(parameter) if is_program(parameter) else parameter


def with_own_constants(jaxpr: Any) -> Any:
    """A jaxpr with copies of its constants. A trace holds the user's very arrays, which may change later."""
    copies: dict[int, Any] = {}  # what was shared stays shared, and so is lowered once

    def own(value: Any) -> Any:
        if id(value) not in copies:
            copies[id(value)] = own_jaxpr(value) if is_program(value) else _copied(value)
        return copies[id(value)]

    def own_literals(variables: Iterable[Any]) -> list[Any]:
        return [Literal(own(v.val), v.aval) if isinstance(v, Literal) else v for v in variables]

    def own_equation(equation: Any) -> Any:
        params = {name: _map_jaxprs(own, value) for name, value in equation.params.items()}
        return equation.replace(invars=own_literals(equation.invars), params=params)

    def own_jaxpr(closed: Any) -> Any:
        inner = body(closed)
        inner = inner.replace(eqns=[*map(own_equation, inner.eqns)], outvars=own_literals(inner.outvars))
        if not hasattr(closed, "consts"):
            return inner
        return closed.replace(jaxpr=inner, consts=[*map(own, closed.consts)])

    return own(jaxpr)


def _copied(constant: Any) -> Any:
    if isinstance(constant, np.ndarray):
        return constant.copy()
    if isinstance(constant, jax.Array) and not isinstance(constant, jax.core.Tracer):
        # On a CPU it may be a view of NumPy's memory, and anywhere its owner may donate it.
        with jax.core.eval_context():
            return jax.block_until_ready(jax.device_put(constant, may_alias=False))
    return constant


def settings(equation: Any) -> dict[str, Any]:
    """An operation's parameters, without any custom derivative: that has been applied, or never will be."""
    custom = equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))
    return {name: value for name, value in equation.params.items() if not custom or is_program(value)}


def fingerprint(value: Any, rough: bool = False) -> str:
    """Text that two jaxprs share only if they compute the same, in this process or another.

    Args:
        rough: work out arithmetic on single numbers, and compare those to five digits.
    """
    writer = _Writer(rough)
    digest = _hashed([writer.text(value)])
    return digest + OPAQUE if writer.opaque else digest


def _hashed(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


class _Writer:
    def __init__(self, rough: bool) -> None:
        self.rough, self.opaque = rough, False
        self._jaxprs: dict[int, str] = {}

    def text(self, value: Any) -> str:
        if is_program(value):
            if id(value) not in self._jaxprs:
                self._jaxprs[id(value)] = _hashed(self._lines(value))
            return self._jaxprs[id(value)]
        if hasattr(value, "key_shape"):  # a random generator, which its name stands for
            return value.name
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.text, value))})"
        if isinstance(value, dict):
            return self.text([*value.items()])
        if isinstance(value, jax.Array) and is_key(value):
            return self.text(jax.random.key_data(value))
        if isinstance(value, float) or (hasattr(value, "__array__") and not isinstance(value, type)):
            array = np.asarray(value, order="C")
            if self.rough and not array.shape:
                return f"{float(array):.5g}"
            digest = hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()
            return f"{array.dtype}{array.shape}{digest}"
        if isinstance(value, jax.sharding.NamedSharding):
            return f"{value.spec}{self.text(value.mesh)}"
        if isinstance(value, jax.sharding.Mesh):
            return f"{value}{[] if value.empty else value.device_ids.tolist()}"
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self.text([getattr(value, field.name) for field in dataclasses.fields(value)])
        if " at 0x" in (shown := repr(value)) or (callable(value) and not isinstance(value, type)):
            self.opaque = True
            return type(value).__name__
        return shown

    def _lines(self, closed: Any) -> Iterable[str]:
        jaxpr, names = body(closed), {}
        known = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False))

        def value(v: Any) -> Any:
            return v.val if isinstance(v, Literal) else known.get(v)

        def name(v: Any) -> str:
            if (constant := value(v)) is not None:
                return self.text(constant) + ("" if self.rough else str(v.aval))
            return names.get(v) or names.setdefault(v, f"{len(names)}:{v.aval}")

        yield ",".join(map(name, jaxpr.invars))
        for e in jaxpr.eqns:
            if self.rough and _is_arithmetic(e) and all(value(v) is not None for v in e.invars):
                known[e.outvars[0]] = e.primitive.bind(*map(value, e.invars), **e.params)
            else:
                yield f"{e.primitive}{self.text(settings(e))}{[*map(name, [*e.invars, *e.outvars])]}"
        yield ",".join(map(name, jaxpr.outvars))


def _is_arithmetic(equation: Any) -> bool:
    values = *equation.invars, *equation.outvars
    return not equation.primitive.multiple_results and not any(v.aval.shape for v in values)
