"""Recognising a computation by what it does, so that compiled code is reused exactly when that is right.

Two calls of `optax.adam(1e-3)` give different objects for one computation, and one function can give
different computations if it reads a variable that has changed. Identity would be wrong both ways.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import CellType, FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxnet.runtime.device import compiled
from jaxnet.training.step.recipe import Recipe

_TRUSTED = "optax.", "jaxnet."
_CAPACITY = 128
_programs: OrderedDict[Hashable, "_Program"] = OrderedDict()
_lock = threading.Lock()


class _Program:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self.function = function
        self.call = compiled(lambda *args: self.function(*args), **options)
        self.speeds: dict[Hashable, float] = {}


def compiled_once(key: Hashable, function: Callable[..., Any], **options: Any) -> _Program:
    """The compiled function, sharing its code with all that were lately given the same key."""
    with _lock:
        _programs[key] = program = _programs.pop(key, None) or _Program(function, options)
        program.function = function  # new shapes are traced from the function that matches the key now
        if len(_programs) > _CAPACITY:
            _programs.popitem(last=False)
    return program


def construction(value: Any, depth: int = 20) -> Hashable | None:
    """What an optimiser is built of, if that is only numbers and optax's or jaxnet's own functions.

    Those read nothing but their closures, so this tells as much as a trace, in far less time.
    """
    if value is None or type(value) in (bool, int, float, str):
        return type(value), value
    if isinstance(value, FunctionType) and value.__globals__.get("__name__", "").startswith(_TRUSTED):
        own = value.__code__
        cells = (None if cell == CellType() else cell.cell_contents for cell in value.__closure__ or ())
        parts = [*cells, value.__defaults__, tuple((value.__kwdefaults__ or {}).items())]
    elif isinstance(value, tuple | list | Recipe) and type(value).__module__.startswith(
        ("builtins", *_TRUSTED)
    ):
        own, parts = type(value), vars(value).values() if isinstance(value, Recipe) else value
    else:
        return None
    found = [construction(part, depth - 1) if depth else None for part in parts]
    return None if None in found else (own, *found)


def fingerprint(function: Callable[..., Any], *args: Any) -> Hashable:
    """Equal for two functions only if they trace to the same program for arguments of these shapes."""
    program, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)  # a fresh trace
    return _of(program), jax.tree.structure(shapes)


def _of(value: Any) -> Hashable:
    if hasattr(value, "eqns"):
        return _of_program(value)
    if isinstance(value, tuple | list):
        return tuple(map(_of, value))
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _of(jax.random.key_data(value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    if isinstance(value, float):
        return float(value).hex()  # NaN would not equal itself
    return value if type(value).__hash__ else object()


def _of_program(closed: Any) -> Hashable:
    program = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, int] = {}

    def name(v: Any) -> Hashable:
        return v.aval, _of(v.val) if isinstance(v, Literal) else numbers.setdefault(v, len(numbers))

    def settings(equation: Any) -> Hashable:
        # A custom derivative is a fresh closure in every trace, and this program is not differentiated.
        custom = equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))
        return tuple((k, _of(v)) for k, v in equation.params.items() if not custom or hasattr(v, "eqns"))

    inputs = tuple(map(name, [*program.constvars, *program.invars]))
    body = tuple((e.primitive, settings(e), *map(name, [*e.invars, *e.outvars])) for e in program.eqns)
    return _of(getattr(closed, "consts", ())), inputs, body, tuple(map(name, program.outvars))
