"""The generated code of the all-reduce, with which replicas sum their arrays through shared memory."""

import ctypes

from jaxnet.kernel.code import BYTES, FLOATS, INT, INTS, Code, Value, Variable
from jaxnet.kernel.ffi import Frame, handler
from jaxnet.kernel.threads import address, atomic_load, fetch_add, spin_while
from jaxnet.kernel.vectors import Vectors

MAX_REPLICAS = 16

# The words of shared memory: the number of replicas, whether one has failed, the total of arrivals at the
# barrier, and from `_FRAMES` on a pointer to each replica's call frame.
_REPLICAS, _ABORTED, _ARRIVALS, _FRAMES = range(4)
_shared = (ctypes.c_int64 * (_FRAMES + MAX_REPLICAS))()
_FAILED = ctypes.create_string_buffer(b"a replica on another core failed, perhaps for lack of memory")


def reset_barrier(replicas: int) -> None:
    """Prepare for a new group of replicas. The previous group must have ended."""
    _shared[_REPLICAS], _shared[_ABORTED], _shared[_ARRIVALS] = replicas, 0, 0


def abort_barrier() -> None:
    """Make the replicas that wait at the barrier, now or later, return an error."""
    _shared[_ABORTED] = 1


def write_all_reduce(code: Code, simd: Vectors) -> None:
    """Define the FFI handler `all_reduce`, whose arguments are the arrays and then the caller's rank.

    After a barrier, each replica sums its own slice of every array over all replicas, in rank order, and
    writes that sum to all of them. A second barrier keeps each from returning until every slice is written.
    """
    with handler(code, "all_reduce") as frame:
        shared, arrays = address(code, _shared), frame.argument_count() - 1
        replicas, rank = shared[_REPLICAS], code.emit(INT, f"sext {frame.argument(arrays, 'i32*')[0]} to i64")

        def barrier() -> None:
            # The count is never reset, so a barrier opens at the next multiple of the number of replicas.
            # A failed replica never arrives. So none passes, and none reads the buffers of one that aborts.
            target = (fetch_add(shared + _ARRIVALS) // replicas + 1) * replicas
            spin_while(
                code,
                lambda: (atomic_load(shared + _ARRIVALS) < target) & atomic_load(shared + _ABORTED).equals(0),
            )
            with code.when(atomic_load(shared + _ARRIVALS) < target):
                frame.abort(address(code, _FAILED, BYTES))

        shared[rank + _FRAMES] = frame.pointer
        barrier()
        buffers = code.array(FLOATS, MAX_REPLICAS)
        for index in code.range(0, arrays):
            for other in code.range(0, replicas):  # results alias their arguments, so they hold the inputs
                buffers[other] = Frame((shared + _FRAMES + other).load(INTS)).result(index)
            size = frame.size(index)
            start, end = (size // simd.lanes * (rank + edge) // replicas * simd.lanes for edge in (0, 1))

            def add(at: Value, count: Value | None) -> None:
                total = Variable(simd.zero)
                for other in code.range(0, replicas):
                    total.value += simd.load(buffers[other] + at, count)
                for other in code.range(0, replicas):
                    simd.store(total.value, buffers[other] + at, count)

            for at in code.range(start, end, simd.lanes):
                add(at, None)
            # The last rank also takes the values that do not fill a vector.
            with code.when((rank + 1).equals(replicas) & (end < size)):
                add(end, size - end)
        barrier()
