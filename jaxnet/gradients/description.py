"""An optimiser's parts and their settings as text, for people to read. Nothing is decided by it.

optax keeps no record of how an optimiser was made, so the settings are those that its functions close over.
"""

import re
from types import FunctionType, MethodType
from typing import Any

import jax
import numpy as np
import optax

from jaxnet.core.config import closed_over, is_from_optax

_PASSING_ON = "chain", "with_extra_args_support", "scale_by_schedule", "identity"


def describe(value: Any, depth: int = 24) -> str:
    """An optimiser or one of its settings. `depth` ends the descent into a closure that holds itself."""
    if not depth:
        return "..."
    if isinstance(value, optax.GradientTransformation):
        injected = _maker(value.init) == "inject_hyperparams"  # its numbers move into its state at the start
        return describe(value.init if injected else value.update, depth)
    if isinstance(value, MethodType):
        return describe(value.__self__, depth)
    if isinstance(value, tuple | list):
        return "[" + _joined(value, depth) + "]"
    if isinstance(value, dict):
        return "{" + _named(value, depth) + "}"
    if maker := _maker(value):
        return _part(maker, _settings(value, maker, depth), depth)
    if isinstance(value, jax.Array | np.ndarray) and value.ndim:
        return f"an array of shape {value.shape}"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))


def _maker(value: Any) -> str:
    """The name of the function or class in optax that made this value, if any did."""
    if is_from_optax(value):
        return value.__code__.co_qualname.partition(".")[0]
    return "MultiSteps" if isinstance(value, optax.MultiSteps) else ""


def _settings(part: Any, maker: str, depth: int) -> dict[str, Any]:
    """What a part closes over, with the settings of its helper functions in place of those."""
    found = {}
    for name, value in (closed_over(part) if isinstance(part, FunctionType) else vars(part)).items():
        if (helper := _maker(value)) and helper in maker and maker not in _PASSING_ON:
            found |= _settings(value, maker, depth - 1) if depth else {}
        else:
            found[name.lstrip("_")] = value
    return found


def _part(maker: str, settings: dict[str, Any], depth: int) -> str:
    if maker in _PASSING_ON:
        return _joined(jax.tree.leaves([*settings.values()], is_leaf=lambda v: hasattr(v, "update")), depth)
    if maker == "scale" and isinstance(size := settings.get("step_size"), int | float) and size <= 0:
        maker, settings = "scale_by_learning_rate", {"learning_rate": -size}
    elif maker == "scale_by_learning_rate":  # it also holds a sign
        settings = {"learning_rate": settings.get("learning_rate")}
    return f"{maker}({_named(settings, depth)})"


def _joined(values: Any, depth: int) -> str:
    return ", ".join(filter(None, (describe(value, depth - 1) for value in values)))


def _named(settings: dict[Any, Any], depth: int) -> str:
    """Without the settings that are off or empty."""
    texts = {name: describe(value, depth - 1) for name, value in settings.items()}
    return ", ".join(f"{name}={text}" for name, text in texts.items() if text not in ("None", "False", "{}"))
