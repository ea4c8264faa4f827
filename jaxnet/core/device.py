"""Choices that depend on the device."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

_UNTRACED = get_opaque_trace_state()


def on_cpu(rows: Any = 1) -> bool:
    """Whether JAX computes on the CPU by default. Symbolic `rows` mean an export, which is for any device."""
    return isinstance(rows, int) and jax.default_backend() == "cpu"


def tracing() -> bool:
    """Whether the caller runs under a transformation such as `jit`, where arrays have no values."""
    return get_opaque_trace_state() != _UNTRACED


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` for a whole program. JAX refuses compiler options in a program that another one calls."""
    # XLA stops at 256-bit vectors unless asked; the request is harmless on processors without wider ones.
    tuning = {"xla_cpu_prefer_vector_width": 512} if on_cpu() else {}
    return jax.jit(function, compiler_options=tuning, **options)
