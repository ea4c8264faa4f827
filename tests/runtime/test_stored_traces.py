"""Compiled code is shared by what it computes, so it must not change with the arrays it was traced from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxnet as jn
from jaxnet.core.arrays import aligned_zeros
from jaxnet.runtime.programs import Program

X = np.full((2, 4), 3, np.float32)


def ones(shape=(1, 4)):
    mask = aligned_zeros(shape, np.float32)
    mask[...] = 1
    return mask


def aliased(mask):
    view = jax.device_put(mask)
    return lambda x: x * view


USES = {
    "constant": lambda mask: lambda x: x * mask,
    "literal": lambda mask: lambda x: x * mask[0, :1].reshape(()),
    "literal result": lambda mask: lambda x: x * jax.jit(lambda: mask[0, :1].reshape(()))(),
    "jit": lambda mask: jax.jit(lambda x: x * mask),
    "cond": lambda mask: lambda x: lax.cond(x[0, 0] > 0, jax.jit(lambda x: x * mask), jnp.sin, x),
    "scan": lambda mask: lambda x: lax.scan(lambda h, _: (h * mask[0, :1].reshape(()), None), x, length=2)[0],
    "remat": lambda mask: jax.checkpoint(jax.jit(lambda x: x * mask)),
    "JAX's view": aliased,
}


def call(function, x):
    return function(x)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_stored_trace_keeps_the_values_that_it_was_made_with(use):
    mask = ones()
    Program(call, use(mask)).compiled_for(X)
    mask[...] = 0
    second = Program(call, use(ones()))
    assert np.array_equal(second(X), X)
    assert np.array_equal(second.copies(1, X)[0](X), X)


def test_a_stored_trace_outlives_a_deleted_array():
    def program(scale, key):
        return Program(call, lambda x: x * scale + 0 * jax.random.uniform(key))

    arrays = jnp.full((1, 4), 2.0), jax.random.key(1)
    program(*arrays).compiled_for(X)
    for array in arrays:
        array.delete()
    assert np.array_equal(program(jnp.full((1, 4), 2.0), jax.random.key(1))(X), 2 * X)


def test_one_networks_mask_does_not_reach_another_network():
    def model(mask):
        return jn.Model(jn.Function(lambda x: x * mask + 1), {}, {})

    mask = ones()
    model(mask)(X)
    mask[...] = 0
    with jax.numpy_dtype_promotion("strict"):  # any new setting makes jit trace again
        assert np.array_equal(model(ones())(X), X + 1)
