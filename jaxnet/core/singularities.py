"""Keeping a NaN that arises in padding out of the gradient.

A causal unit runs over padding too, and may there take the root or the logarithm of zero. The gradient that
arrives is zero, but zero times infinity is NaN, which would spread to every weight.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxnet.core import traces
from jaxnet.core.arrays import is_float
from jaxnet.core.operations import is_elementwise
from jaxnet.core.paths import Tree

_SINGULAR = {"acos", "acosh", "asin", "atan2", "atanh", "cbrt", "div", "log", "log1p", "pow", "rsqrt", "sqrt"}
_PRODUCTS = "dot_general", "conv_general_dilated", "cumprod", "reduce_prod"
_LINEAR = "add", "sub", "neg", "select_n", "convert_element_type", "stop_gradient", "broadcast_in_dim"
_NESTING = "jit", "closed_call", "scan", "cond"


def guarded(function: Callable[..., Tree], *args: Tree) -> Tree:
    """`function(*args)`, with the same gradient wherever that is finite. A slope that is not counts as 0."""
    closed, shapes = traces.trace(function, *args)
    evaluate = _evaluate if _may_be_singular(closed) else _evaluate_plainly
    return jax.tree.structure(shapes).unflatten(evaluate(closed, *jax.tree.leaves(args)))


def _may_be_singular(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name in _SINGULAR
        or (equation.primitive.name == "integer_pow" and equation.params["y"] < 0)
        or (equation.primitive.name in _NESTING and any(map(_may_be_singular, traces.inner_jaxprs(equation))))
        for equation in jaxpr.eqns
    )


def _evaluate_plainly(closed: Any, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(traces.body(closed), getattr(closed, "consts", ()), *args)


def _evaluate(closed: Any, *args: Any) -> list[Any]:
    jaxpr = traces.body(closed)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *args], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else known[variable]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _results(equation, [*map(read, equation.invars)]), strict=True))
    return [*map(read, jaxpr.outvars)]


def _bound(equation: Any, operands: list[Any]) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _results(equation: Any, operands: list[Any]) -> list[Any]:
    name = equation.primitive.name
    if name in _NESTING:
        equation = traces.with_inner_jaxprs(equation, functools.partial(traces.retraced, _evaluate))
    operation = functools.partial(_bound, equation)
    if name in (*_NESTING, *_LINEAR) or not any(is_float(v.aval) for v in equation.outvars):
        return operation(operands)
    if name in _PRODUCTS:
        # Each factor is the other's slope, so the gradient comes from a product of finite entries alone.
        (exact,) = operation(jax.lax.stop_gradient(operands))
        (finite,) = operation([jnp.where(jnp.isfinite(v), v, 0) for v in operands])
        return [jnp.where(jnp.isfinite(exact), finite, exact)]
    if is_elementwise(equation) and len(equation.outvars) == 1 and name not in ("remat2", "custom_vjp_call"):
        return operation([_where_smooth(operation, operands, index) for index in range(len(operands))])
    return operation([_only_where(jnp.isfinite(v), v) if _is_real(v) else v for v in operands])


def _where_smooth(operation: Callable[[list[Any]], list[Any]], operands: list[Any], index: int) -> Any:
    """An operand of an elementwise operation, which gets no gradient where the slope for it is not finite."""
    operand, fixed = operands[index], jax.lax.stop_gradient(operands)
    if not _is_real(operand):
        return operand
    _, (slope,) = jax.jvp(
        lambda v: operation([*fixed[:index], v, *fixed[index + 1 :]]),
        [fixed[index]],
        [jnp.ones_like(operand)],
    )
    return _only_where(jnp.isfinite(slope), jnp.broadcast_to(operand, slope.shape))


def _only_where(passes: Any, value: Any) -> Any:
    """Selecting drops a NaN from the gradient, where multiplying by zero would not."""
    return jax.lax.select(passes, value, jax.lax.stop_gradient(value))


def _is_real(value: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.floating)
