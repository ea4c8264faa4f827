"""Users' code that may be neither padded nor split, and a way to make `fit` split whatever it may."""

import importlib
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_close
from jax.experimental import io_callback

import jaxnet as jn
from jaxnet.kernel import library

LIMIT = 0.001


@jax.custom_vjp
def clipped(array):
    """The array, whose gradient is kept within `LIMIT`."""
    return array


clipped.defvjp(lambda array: (array, None), lambda _, gradient: (jnp.clip(gradient, -LIMIT, LIMIT),))


def clipped_dense(features):
    def parameters(key, x):
        return {"w": jax.random.normal(key, (x.shape[-1], features)) / x.shape[-1] ** 0.5}

    return jn.Function(lambda params, x: x @ clipped(params["w"]), parameters)


@dataclass(frozen=True)
class Sparse(jn.Layer):
    """Its backward pushes activations towards 0, even those of a row with no gradient."""

    def forward(self, params, state, x, ctx):
        return x, state, x

    def backward(self, params, cache, dy):
        return {}, dy + 0.01 * jnp.sign(cache)


@dataclass(frozen=True)
class UnitGradient(jn.Layer):
    """Its backward gives each row's gradient one length, and a row with no gradient NaN."""

    def forward(self, params, state, x, ctx):
        return x, state, None

    def backward(self, params, cache, dy):
        return {}, 0.01 * dy / jnp.linalg.norm(dy, axis=-1, keepdims=True)


class Witness:
    """Keeps the arrays that compiled code shows it."""

    def __init__(self):
        self._seen = []

    def _see(self, array):
        self._seen.append(np.array(array))

    def _answer(self, array):
        self._see(array)
        return np.float32(1 + len(self._seen) % 3 / 4)

    def debug(self, array):
        """The array, after a `jax.debug.callback`."""
        jax.debug.callback(self._see, array)
        return array

    def io(self, array):
        """The array times the answer of an `io_callback`, which differs from call to call."""
        return array * io_callback(
            self._answer, jax.ShapeDtypeStruct((), np.float32), jax.lax.stop_gradient(array)
        )

    def take(self):
        """What it has seen since it was last asked."""
        jax.effects_barrier()
        seen, self._seen = self._seen, []
        return tuple(seen)


def around(unit):
    """Its nodes have the same names, and so the same first weights, whatever the unit."""
    return jn.Sequential(first=jn.Dense(3), unit=unit, last=jn.Dense(3))


def for_the_oracle(unit):
    """The network in which `jax.grad` does what `backprop="manual"` does in `around(unit)`."""
    return around(oracle.ByItsBackward(unit) if isinstance(unit, Sparse | UnitGradient) else unit)


def assert_as_the_oracle(run, expected):
    model, history, _ = expected
    assert_close(
        (run.model.params, run.model.state, {name: run.history[name] for name in history}),
        (model.params, model.state, history),
        2e-5,
    )


def require_kernel():
    if library.host_registers() is None:
        pytest.skip("replicas need the kernel")


def force_replicas(monkeypatch, count):
    """Ask for this many replicas however small the work. The list gains how many each call really had."""
    if count > 1:
        require_kernel()
    replicas, counts = importlib.import_module("jaxnet.kernel.replicas"), []
    run_replicas = replicas.run_replicas
    monkeypatch.setattr("jaxnet.training.plan._replica_count", lambda *_: count)
    monkeypatch.setattr(replicas, "run_replicas", lambda runs: counts.append(len(runs)) or run_replicas(runs))
    return counts
