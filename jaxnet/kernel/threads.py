"""Running one contraction on XLA's thread pool, and the atomic operations that threads synchronise with."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxnet.kernel.blocks import POINTER_TYPES, read_record
from jaxnet.kernel.code import INT, INTS, Code, Value, Variable
from jaxnet.kernel.ffi import handler
from jaxnet.kernel.plan import Header

_SPINS, _YIELDS, _SLEEP_MICROSECONDS = 200, 20_000, 100

# The words of a job, which is the state that the threads of one call share. It is on the heap, since a
# worker may start after the call has returned. The last thread to release it frees it.
_NEXT_TASK, _TASKS_DONE, _THREADS_DONE, _THREADS, _TASKS, _POINTERS = range(6)

# The total of all open `sharing_cores` blocks, which the generated code reads.
_programs, _programs_lock = ctypes.c_int64(0), threading.Lock()


@contextmanager
def sharing_cores(programs: int) -> Iterator[None]:
    """Declare that this many programs run at once, so that each uses only its share of the thread pool."""
    with _programs_lock:
        _programs.value += programs
    try:
        yield
    finally:
        with _programs_lock:
            _programs.value -= programs


def address(code: Code, memory: ctypes.c_int64 | ctypes.Array, ir_type: str = INTS) -> Value:
    """A pointer to memory that Python owns. The address is compiled in, so the memory must never be freed."""
    return code.emit(ir_type, f"inttoptr i64 {ctypes.addressof(memory)} to ptr")


def fetch_add(counter: Value) -> Value:
    """Atomically add one to a counter, and return its previous value."""
    return counter.code.emit(INT, f"atomicrmw add {counter}, i64 1 seq_cst")


def atomic_load(counter: Value) -> Value:
    return counter.code.emit(INT, f"load atomic i64, {counter} seq_cst, align 8")


def spin_while(code: Code, condition: Callable[[], Value]) -> None:
    """Wait by spinning, then by yielding the core, and at last by sleeping.

    Most waits last microseconds. In a longer one, the thread that is waited for may need this core.
    """
    tries = Variable(code.value(0))
    with code.repeat_while(condition):
        code.call("llvm.x86.sse2.pause", return_type="void")
        with code.when(tries.value > _SPINS):
            code.call("sched_yield", return_type="i32")
        with code.when(tries.value > _YIELDS):
            code.call("usleep", code.value(_SLEEP_MICROSECONDS, "i32"), return_type="i32")
        tries.value += 1


def write_count_threads(code: Code) -> None:
    """Define the FFI handler `count_threads`, which returns the size of XLA's thread pool."""
    with handler(code, "count_threads") as frame:
        frame.result(0, "i32*")[0] = code.emit("i32", f"trunc {frame.threads()} to i32")


def write_contract(code: Code) -> None:
    """Define the FFI handler `contract`, which runs a plan on the calling thread and on pool workers.

    A task is one shard of one loop nest, and goes to whichever thread asks first. So the caller never waits
    for a worker that has not started, and a busy pool cannot block it.
    """
    with code.function("run_tasks", INTS) as (job,):
        task, shards = Variable(fetch_add(job + _NEXT_TASK)), job[_THREADS]
        with code.repeat_while(lambda: task.value < job[_TASKS]):
            nest = task.value // shards
            # A nest may accumulate onto the results of earlier ones, so those must be complete.
            spin_while(code, lambda: atomic_load(job + _TASKS_DONE) < nest * shards)
            pointers = [
                (job + (_POINTERS + index)).load(ir_type) for index, ir_type in enumerate(POINTER_TYPES)
            ]
            code.call("multiply", *pointers, nest, task.value % shards, shards)
            fetch_add(job + _TASKS_DONE)
            task.value = fetch_add(job + _NEXT_TASK)

    with code.function("release", INTS) as (job,):
        others = job[_THREADS] - 1
        with code.when(fetch_add(job + _THREADS_DONE).equals(others)):
            code.call("free", job, return_type="void")

    with code.function("worker", INTS) as (job,):
        code.call("run_tasks", job)
        code.call("release", job)

    with handler(code, "contract") as frame:
        plan, last = frame.attribute(), frame.argument_count() - 1
        # If there is no bias or scale, the last argument stands in for it and is never read.
        vectors = [frame.argument(code.min(last, index)) for index in (2, 3)]
        pointers = [plan, frame.argument(0), frame.argument(1), frame.result(0), *vectors]
        header = read_record(Header, plan)
        available = frame.threads() // code.max(atomic_load(address(code, _programs)), 1)
        threads = code.min(available, header.max_threads)

        def run_in_parallel(job: Value) -> None:
            job[_THREADS], job[_TASKS] = threads, threads * header.nests
            for index, pointer in enumerate(pointers):
                job[_POINTERS + index] = pointer
            for _ in code.range(1, threads):
                frame.schedule("worker", job)
            code.call("run_tasks", job)
            spin_while(code, lambda: atomic_load(job + _TASKS_DONE) < job[_TASKS])
            code.call("release", job)

        with code.when(threads > 1):
            job = code.call("calloc", _POINTERS + len(pointers), 8, return_type=INTS)
            with code.when(job.differs("null")):
                run_in_parallel(job)
                code.returns()
        # One thread is enough, or there was no memory for a job.
        for nest in code.range(0, header.nests):
            code.call("multiply", *pointers, nest, 0, 1)
