"""Data parallelism within one CPU device: a replica of a compiled program on each core, and an all-reduce.

Each replica has a rank, works on its own part of a batch, and sums its gradients with the others' in
`all_reduce`. Several CPU devices would do the same, but they have to be configured before JAX starts.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxnet.kernel import library
from jaxnet.kernel.all_reduce import MAX_REPLICAS, abort_barrier, reset_barrier
from jaxnet.kernel.primitive import is_debugging
from jaxnet.kernel.threads import sharing_cores

# Rank 0 has a single thread, so groups of replicas run one after another. Two at once could deadlock, each
# holding threads of XLA's pool that the other needs.
_first_thread = ThreadPoolExecutor(1, "jaxnet-rank-0")
_other_threads = ThreadPoolExecutor(MAX_REPLICAS - 1, "jaxnet-replica")


def max_replicas() -> int:
    """How many replicas can run at once: each needs a core, and a thread of XLA's pool."""
    return min(_pool_threads(), len(os.sched_getaffinity(0)), MAX_REPLICAS) if library.host_registers() else 1


@functools.cache
def _pool_threads() -> int:
    """The size of XLA's thread pool, which only an FFI handler can ask for."""
    count = jax.ffi.ffi_call(library.target("count_threads"), jax.ShapeDtypeStruct((), np.int32))
    return int(jax.jit(count).lower().compile()())


def all_reduce[T](tree: T, rank: Int[Array, ""]) -> T:
    """The sum of every replica's float32 arrays, added in rank order so that all get the same bits.

    Call it only in a program that `run_replicas` runs, and only once there: XLA could order two calls
    differently in different replicas.
    """
    arrays, structure = jax.tree.flatten(tree)
    assert all(array.dtype == np.float32 for array in arrays)
    in_place = {index: index for index in range(len(arrays))}
    call = jax.ffi.ffi_call(library.target("all_reduce"), arrays, input_output_aliases=in_place)
    return structure.unflatten(call(*arrays, rank))


def can_start() -> bool:
    """Whether `run_replicas` can be used now.

    Python starts no threads while it shuts down, and JAX's debugging settings may be local to this thread.
    """
    return threading.main_thread().is_alive() and not is_debugging()


def run_replicas[T](runs: Sequence[Callable[[np.int32], T]]) -> T:
    """Call each function with its rank, on a thread of its own, and return what rank 0 returns.

    As with any JAX call, the arrays may still be being computed. If one replica fails, so do the others.

    Args:
        runs: at most `max_replicas()` functions. Each needs its own compiled executable: JAX makes an
            executable's other callers wait for its first call to return, which would deadlock the barrier.
    """
    started: list[Future[T]] = [Future() for _ in runs]
    _first_thread.submit(_run_all, runs, started)
    first, *_ = [future.result() for future in started]
    return first


def _run_all(runs: Sequence[Callable[[np.int32], Any]], started: list[Future]) -> None:
    """Run the replicas to their end, and put each one's result in `started` as soon as it is dispatched.

    XLA runs the programs of one thread in turn, so each replica needs a thread. Rank 0 takes this one.
    """

    def fail(rank: int, error: BaseException) -> None:
        abort_barrier()  # or the others would wait at the barrier for ever
        if not started[rank].done():
            started[rank].set_exception(error)

    def run_replica(rank: int) -> None:
        try:
            started[rank].set_result(runs[rank](np.int32(rank)))
            jax.block_until_ready(started[rank].result())
        except Exception as error:
            fail(rank, error)

    reset_barrier(len(runs))
    with sharing_cores(len(runs)):
        others = []
        for rank in range(1, len(runs)):
            try:
                others.append(_other_threads.submit(run_replica, rank))
            except RuntimeError as error:  # Python could not start a thread
                fail(rank, error)
        run_replica(0)
        wait(others)
