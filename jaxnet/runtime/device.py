"""Choices that depend on the device."""

import os
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
from jax.extend.core import get_opaque_trace_state

from jaxnet.core.axes import following

with jax.core.eval_context():  # this module may be imported under `jit`
    _UNTRACED = get_opaque_trace_state()

_POLL_SECONDS = 2e-4
# XLA stops at 256-bit vectors unless asked; the request is harmless on processors without wider ones.
CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def on_cpu(rows: Any = 1) -> bool:
    """Whether to take a CPU's fast paths. Symbolic `rows` mean an export, which is for any device."""
    chosen = jax.default_device.value
    kind = getattr(chosen, "platform", chosen) or jax.default_backend()
    return isinstance(rows, int) and kind == "cpu" and not following.get()


def core_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def modes() -> Hashable:
    """JAX's settings that change what a function is traced to."""
    return jax.enable_x64.value, jax.default_matmul_precision.value, jax.default_device.value, following.get()


def tracing() -> bool:
    """Whether the caller runs under a transformation such as `jit`, where arrays have no values."""
    return get_opaque_trace_state() != _UNTRACED


def compiled(function: Callable[..., Any], one_thread: bool = False, **options: Any) -> Callable[..., Any]:
    """`jax.jit` for a whole program. JAX refuses compiler options in a program that another one calls.

    Args:
        one_thread: keep XLA from sharing loops among threads, for short work or when the cores are busy.
    """
    chosen = CPU_OPTIONS | (_ONE_THREAD if one_thread else {})
    return jax.jit(function, compiler_options=chosen if on_cpu() else {}, **options)


def poll(arrays: Sequence[jax.Array]) -> None:
    """Busy-wait briefly for arrays. For short work, waking a blocked thread takes longer than the work."""
    if sys.platform == "win32":
        return
    deadline = time.perf_counter() + _POLL_SECONDS
    for array in arrays:
        while not array.is_ready() and time.perf_counter() < deadline:  # pyright: ignore
            os.sched_yield()  # the thread that computes it may need this core
