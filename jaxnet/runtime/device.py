"""Choices that depend on the device."""

import os
import platform
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import jax
import jax.core
from jax.extend.core import get_opaque_trace_state

from jaxnet.core.axes import following

Tuning = Literal["tall products", "one thread"] | None

with jax.core.eval_context():  # this module may be imported under `jit`
    _UNTRACED = get_opaque_trace_state()

_POLL_SECONDS = 2e-4
# XLA stops at 256-bit vectors unless asked; the request is harmless on processors without wider ones.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
_TUNED_OPTIONS = {
    None: {},
    # Products go to Eigen, which beats XLA's default library where rows far outnumber columns.
    "tall products": {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"},
    # Waking another thread takes longer than a small program does.
    "one thread": {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"},
}


def on_cpu(rows: Any = 1) -> bool:
    """Whether to take a CPU's fast paths. Symbolic `rows` mean an export, which is for any device."""
    chosen = jax.default_device.value
    kind = getattr(chosen, "platform", chosen) or jax.default_backend()
    return isinstance(rows, int) and kind == "cpu" and not following.get()


def modes() -> Hashable:
    """JAX's settings that change what a function is traced to."""
    return jax.enable_x64.value, jax.default_matmul_precision.value, jax.default_device.value, following.get()


def tracing() -> bool:
    """Whether the caller runs under a transformation such as `jit`, where arrays have no values."""
    return get_opaque_trace_state() != _UNTRACED


def compiled(function: Callable[..., Any], tuning: Tuning = None, **options: Any) -> Callable[..., Any]:
    """`jax.jit` for a whole program. JAX refuses compiler options in a program that another one calls."""
    if tuning == "tall products" and (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        tuning = None  # Eigen has other kernels there, which have not been measured
    return jax.jit(
        function, compiler_options=_CPU_OPTIONS | _TUNED_OPTIONS[tuning] if on_cpu() else {}, **options
    )


def poll(arrays: Sequence[jax.Array]) -> None:
    """Stay awake for a result that is about to arrive: waking from sleep would take longer than it does."""
    if sys.platform == "win32":
        return
    deadline = time.perf_counter() + _POLL_SECONDS
    for array in arrays:
        while not array.is_ready() and time.perf_counter() < deadline:  # pyright: ignore
            os.sched_yield()  # the thread that computes it may need this core
