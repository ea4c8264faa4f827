"""Running a function wholly in float64, whatever types it asks for inside.

`jax.nn.dot_product_attention`, for one, takes its softmax in float32, which drowns finite differences.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxnet.core import traces
from jaxnet.core.paths import Tree

_INLINED = "jit", "closed_call", "custom_jvp_call", "custom_vjp_call"
_BOUND_TO_TYPES = "bitcast_convert_type", "nextafter", "pure_callback", "io_callback", "ffi_call"


def in_float64(function: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
    """The function with every float widened. Derivatives must be taken inside it, to keep custom rules."""

    def widened(argument: Tree) -> Tree:
        closed, shapes = traces.trace(function, argument)
        return jax.tree.structure(shapes).unflatten(_evaluate(closed, *jax.tree.leaves(argument)))

    return widened


def _wide(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(complex if jnp.issubdtype(dtype, jnp.complexfloating) else float)
    return dtype


def _as_type(value: Any, dtype: Any) -> Any:
    return jnp.asarray(value, dtype) if jnp.issubdtype(dtype, jnp.inexact) else value


def _evaluate(closed: Any, *arguments: Any) -> list[Any]:
    jaxpr = traces.body(closed)
    known = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(variable: Any, widen: bool = True) -> Any:
        dtype = variable.aval.dtype
        value = variable.val if isinstance(variable, Literal) else known[variable]
        return _as_type(value, _wide(dtype) if widen else dtype)

    for equation in jaxpr.eqns:
        primitive, options = equation.primitive, equation.params
        widen = primitive.name not in _BOUND_TO_TYPES
        inputs = [read(variable, widen) for variable in equation.invars]
        if primitive.name in _INLINED:
            results = _evaluate(options.get("jaxpr") or options["call_jaxpr"], *inputs)
        elif primitive.name == "reduce_precision":
            results = inputs
        else:
            results = primitive.bind(
                *inputs, **({k: _option(v) for k, v in options.items()} if widen else options)
            )
            results = results if primitive.multiple_results else [results]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _option(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return _wide(value)
    if isinstance(value, jax.lax.DotAlgorithmPreset | jax.lax.DotAlgorithm):
        return None
    if traces.is_program(value):
        inputs = [v.aval.update(dtype=_wide(v.aval.dtype)) for v in traces.body(value).invars]
        closed = jax.make_jaxpr(partial(_evaluate, value))(*inputs)
        return closed if hasattr(value, "consts") else closed.jaxpr
    if isinstance(value, tuple) and any(map(traces.is_program, value)):
        return getattr(type(value), "_make", tuple)(map(_option, value))  # the branches of a `cond`, say
    return value
