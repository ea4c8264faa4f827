"""Settings objects, and telling when their values alone decide what they compute."""

import copy
import dataclasses
import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Hashable, Iterator
from types import CellType, FunctionType
from typing import Any, ClassVar, TypeGuard, cast

import jax
import numpy as np

from jaxnet.core.arrays import is_float

NOT_COMPILED = {"compiled": False}
"""Metadata for a field that no compiled program reads, such as an initialiser."""


class Config:
    """The base of frozen dataclasses that must hash, compare and save by value."""

    _follows: ClassVar[dict[str, tuple[str, ...]]] = {}
    """For each method such as `backward`: the methods, such as `forward`, that it must match."""

    def __init_subclass__(cls) -> None:
        # A subclass that overrides `forward` alone would inherit the gradient of its parent's function.
        # It gets the `backward` of the root class instead, which is derived from whatever `forward` does.
        for follower, leaders in cls._follows.items():
            nearest = next(base for base in cls.__mro__ if vars(base).keys() & {follower, *leaders})
            if follower not in vars(nearest):
                root = next(base for base in reversed(cls.__mro__) if follower in vars(base))
                setattr(cls, follower, vars(root)[follower])
        # An `__init__` of its own may set attributes that are no fields, which `__eq__` would miss.
        if "__init__" in vars(cls) and "__eq__" not in vars(cls):
            cls.__eq__, cls.__hash__ = _same_attributes, lambda self: hash(type(self))  # pyright: ignore

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # pyright: ignore[reportArgumentType]
            object.__setattr__(self, field.name, _hashable(getattr(self, field.name)))


def _same_attributes(a: Any, b: Any) -> bool:
    def same(x: Any, y: Any) -> bool:
        return x is y or (type(x) is type(y) and not hasattr(x, "shape") and (x == y) is True)

    return (
        type(a) is type(b)
        and vars(a).keys() == vars(b).keys()
        and all(same(v, vars(b)[k]) for k, v in vars(a).items())
    )


def _hashable(value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(map(_hashable, value))
    return value.item() if isinstance(value, np.generic) else value


def is_builtin(thing: Any) -> bool:
    """Whether an object's class is one of jaxnet's own."""
    return type(thing).__module__.startswith("jaxnet.")


def is_users(thing: Config, method: str) -> bool:
    """Whether this method of an object is the user's own."""
    function = getattr(type(thing), method, None)
    own = (base for base in type(thing).__mro__ if base.__module__.startswith("jaxnet."))
    return function is not None and not any(vars(base).get(method) is function for base in own)


def changed[T](config: T, **fields: Any) -> T:
    """A copy with these fields. Unlike `dataclasses.replace`, it suits a subclass with its own `__init__`."""
    config = copy.copy(config)
    vars(config).update(fields)
    return config


def parts(value: Any) -> Iterator[Config]:
    """Every settings object in a value, at any depth: a graph's layers, say, and their cells."""
    if isinstance(value, Config):
        yield value
        value = tuple(vars(value).values())
    for item in value if isinstance(value, tuple) else ():
        yield from parts(item)


def static_key(value: Any, rough: bool = False, depth: int = 400) -> Hashable | None:
    """All that decides what a value computes, or None if it holds code that only a trace can tell about.

    Built-in settings objects read nothing but their fields, and optax's functions nothing but their closures.
    A user's code may read anything. A value that has a key is library code.

    Args:
        rough: treat numbers and scalar arrays alike, to five digits, and know the user's code by its name.
        depth: how far to descend. A closure that holds itself has no key.
    """
    kind = type(value)
    if rough and (
        kind in (int, float) or (isinstance(value, jax.Array) and not value.shape and is_float(value))
    ):
        return f"{float(value):.5g}"
    if value is None or kind in (bool, int, float, str, frozenset, jax.sharding.Mesh):
        return kind, cast(Hashable, value)
    if isinstance(value, tuple | list) and kind.__module__.startswith(("builtins", "optax.")):
        items = value
    elif (names := _compiled_fields(kind)) is not None:
        items = [getattr(value, name) for name in names]
    elif is_from_optax(value):
        kind = value.__module__, value.__qualname__, value.__code__.co_firstlineno
        items = [*closed_over(value).values(), value.__defaults__, [*(value.__kwdefaults__ or {}).items()]]
    elif not rough:
        return None
    elif dataclasses.is_dataclass(value) and kind is not type:
        items = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        return getattr(value, "__qualname__", kind.__qualname__)
    found: list[Any] = [kind]
    for item in items:
        if not depth or (key := static_key(item, rough, depth - 1)) is None:
            return None
        found.append(key)
    return tuple(found)


def is_from_optax(value: Any) -> TypeGuard[FunctionType]:
    """Whether it is one of optax's functions. Its `__module__` could have been copied to a user's wrapper."""
    return isinstance(value, FunctionType) and value.__globals__.get("__name__", "").startswith("optax.")


def closed_over(function: FunctionType) -> dict[str, Any]:
    """The variables that one of optax's functions closes over. One that has no value yet is None."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: None if cell == CellType() else cell.cell_contents for name, cell in cells}


@functools.lru_cache(1024)
def _compiled_fields(kind: type) -> list[str] | None:
    if not (
        issubclass(kind, Config) and kind.__module__.startswith("jaxnet.") and dataclasses.is_dataclass(kind)
    ):
        return None
    return [field.name for field in dataclasses.fields(kind) if field.metadata != NOT_COMPILED]


def is_library_code(value: Any) -> bool:
    """Whether a value holds only jaxnet's and optax's code, and so needs no trace to be known."""
    return static_key(value) is not None


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """A function's signature. Its annotations may name types that are imported only for a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def takes_two(function: Callable[..., Any]) -> bool:
    """Whether a function takes a second argument, as optax's `l2_loss(predictions, targets=None)` can."""
    try:
        signature(function).bind_partial(0, 0)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def required(function: Callable[..., Any]) -> list[str]:
    """The names of the arguments that a function must be given."""
    try:
        arguments = signature(function).parameters.values()
    except ValueError:  # some of Python's own, such as an itemgetter, do not tell
        return []
    return [
        a.name for a in arguments if a.default is a.empty and a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)
    ]
