"""Operations that look as if they kept rows apart, checked against what they really give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnet.core import axes
from jaxnet.core.operations import Reach

C = np.array([1.0, 2.0, 3.0], np.float32)
X = np.arange(24, dtype=np.float32).reshape(8, 3)


def reach(function):
    return axes.follow(function, lambda rows: [jax.ShapeDtypeStruct((rows, 3), np.float32)], (5, 8)).reach


def is_the_same_in_parts(function):
    return np.array_equal(function(X), np.concatenate([function(X[:5]), function(X[5:])]))


def drawn_by_row(impl, draw):
    def row(values):
        return values + draw(jax.random.fold_in(jax.random.key(0, impl=impl), values[0].astype(int)))

    return jax.vmap(row)


def uniform(key):
    return jax.random.uniform(key, (3,))


def split(key):
    return jax.random.key_data(jax.random.split(key))[1, :3] % 1000


def spread(v):
    return jnp.broadcast_to(C, v.shape)


@pytest.mark.parametrize(
    "function",
    [
        drawn_by_row("rbg", uniform),
        drawn_by_row("unsafe_rbg", uniform),
        drawn_by_row("unsafe_rbg", split),
        lambda v: v + spread(v).reshape(3, -1).T,
        lambda v: v + spread(v).T.reshape(-1, 3),
        lambda v: v + jnp.sin(spread(v)).ravel().reshape(3, -1).T,
        lambda v: v + jnp.repeat(C, len(v)).reshape(-1, 3),
        lambda v: (v.T.ravel() + spread(v).ravel()).reshape(3, -1).T,
        lambda v: v + jnp.asarray(np.tile(C, (len(v), 1))).reshape(3, -1).T,
        lambda v: v + jax.lax.broadcasted_iota(np.float32, v.shape, 1).reshape(3, -1).T,
    ],
)
@pytest.mark.slow
def test_what_changes_with_the_batch_counts_as_mixing(function):
    assert not is_the_same_in_parts(function)
    assert reach(function) == Reach.ALL


@pytest.mark.parametrize(
    "function",
    [
        drawn_by_row("threefry2x32", uniform),
        lambda v: (v.ravel() + spread(v).ravel()).reshape(-1, 3),
        lambda v: (v.T.ravel() + spread(v).T.ravel()).reshape(3, -1).T,
        lambda v: (v.T.ravel() + jnp.ones(v.size)).reshape(3, -1).T,
        lambda v: v + jnp.ones(v.size).reshape(3, -1).T + jnp.ones(v.size).reshape(-1, 3),
        lambda v: v + spread(v)[:, None].reshape(-1, 3),
        lambda v: v + jnp.broadcast_to(C, (3 * len(v), 3)).reshape(3, -1).reshape(3, -1, 3)[1],
    ],
)
def test_draws_and_constants_that_stay_with_their_rows_do_not(function):
    assert is_the_same_in_parts(function)
    assert reach(function) == Reach.OWN
