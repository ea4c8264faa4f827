"""Replicas of a program on several cores, and the all-reduce among them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from helpers import assert_close

from jaxnet.kernel.replicas import all_reduce, max_replicas, run_replicas

RNG = np.random.default_rng(0)
ARRAYS = [RNG.standard_normal(shape, np.float32) for shape in [(), (0,), (5,), (16,), (3, 33), (1000,)]]


@pytest.fixture(autouse=True)
def several_cores():
    if max_replicas() < 2:
        pytest.skip("needs the kernel and two cores")


@jax.jit
def weighted_sum(arrays, rank):
    return all_reduce(jax.tree.map(lambda a: a * (rank + 1), arrays), rank)


def executables(replicas):
    return [weighted_sum.lower(ARRAYS, np.int32(0)).compile() for _ in range(replicas)]


def test_groups_started_from_several_threads_take_turns():
    replicas = max_replicas()
    runs = executables(replicas)

    def summed(scale):
        return run_replicas([partial(run, [a * np.float32(scale) for a in ARRAYS]) for run in runs])

    with ThreadPoolExecutor(3) as pool:
        for scale, result in enumerate(pool.map(summed, range(30))):
            assert_close(tuple(result), tuple(a * scale * replicas * (replicas + 1) / 2 for a in ARRAYS))


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failing_replica_releases_the_others(failing):
    def fail(rank):
        raise MemoryError

    runs = [partial(run, ARRAYS) for run in executables(2)]
    with pytest.raises((MemoryError, jax.errors.JaxRuntimeError), match=r"^$|a replica on another core"):
        run_replicas([*runs[:failing], fail, *runs[failing + 1 :]])
    assert_close(run_replicas(runs)[2], 3 * ARRAYS[2])
