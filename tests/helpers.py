import contextlib

import chex
import jax
import numpy as np

import jaxnet as jn
from jaxnet.runtime import programs

CE = jn.losses.cross_entropy
MSE = jn.losses.mean_squared_error


def assert_close(actual, expected, tolerance=1e-5):
    """chex alone passes NaN against NaN, and a scalar against a vector."""
    actual, expected = jax.tree.map(
        np.asarray, (actual, expected), is_leaf=lambda part: isinstance(part, list)
    )
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_tree_all_finite(actual)
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_run(a, b, tolerance=0.0):
    assert (a.stopped, a.steps, a.best_epoch) == (b.stopped, b.steps, b.best_epoch)
    assert_close(
        (a.model.params, a.model.state, a.history), (b.model.params, b.model.state, b.history), tolerance
    )


def blobs(rows=90, seed=0):
    """Three overlapping classes in four dimensions."""
    rng, y = np.random.default_rng(seed), np.arange(rows) % 3
    return (2 * np.eye(4)[y] + rng.normal(size=(rows, 4))).astype(np.float32), y


def noisy_net():
    """A network with both state and randomness. A bias before batch norm would drift on rounding errors."""
    return jn.Sequential(jn.Dense(8, bias=False), jn.BatchNorm(), jn.ReLU(), jn.Dropout(0.2), jn.Dense(3))


def initial(net, x, seed=0):
    return jn.Model(net, *net.init(jax.random.key(seed), x))


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each XLA compilation."""
    seen = []

    def listen(event, seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def lowered(monkeypatch, platform="cpu"):
    """A list that gains the text of each training program that is run."""
    texts, run = [], programs.Program.__call__

    def noting(program, *arrays):
        traced = program.compiled_for(*arrays).trace(*arrays)
        texts.append(traced.lower(lowering_platforms=(platform,)).as_text())
        return run(program, *arrays)

    with monkeypatch.context() as patch:
        patch.setattr(programs.Program, "__call__", noting)
        yield texts
