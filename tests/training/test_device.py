"""What depends on the device: the default one at its default precision, beside the CPU at full precision."""

import contextlib

import jax
import numpy as np
import optax
import pytest
from helpers import CE, blobs, initial, noisy_net

import jaxnet as jn
from jaxnet.training import plan

rng = np.random.default_rng(0)
X, Y = blobs()
NETWORKS = {
    "images": (
        jn.Sequential(
            jn.Conv(8, (3, 3), stride=2),
            jn.BatchNorm(),
            jn.GELU(),
            jn.ConvTranspose(3, (2, 2)),
            jn.GlobalAveragePool(),
        ),
        rng.normal(size=(6, 8, 8, 3)),
    ),
    "recurrent": (jn.Sequential(jn.Embedding(9, 8), jn.LSTM(8), jn.Dense(3)), rng.integers(9, size=(6, 5))),
    "long attention": (
        jn.Sequential(jn.Attention(2, causal=True), jn.GlobalAveragePool()),
        rng.normal(size=(6, 384, 16)),
    ),
}


@pytest.fixture(autouse=True)
def default_precision():
    with jax.default_matmul_precision(None):
        yield


@contextlib.contextmanager
def exactly():
    with jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision("highest"):
        yield


def distance(actual, expected):
    actual, expected = (
        np.concatenate([np.ravel(a) for a in jax.tree.leaves(tree)]) for tree in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.slow
def test_a_step_is_the_cpus_in_both_precisions(name):
    net, x = NETWORKS[name]
    start = jax.device_get(initial(net, x))

    def change(**options):
        run = jn.fit(start, x, Y[:6], loss=CE, optimizer=optax.sgd(1.0), epochs=1, **options)
        return jax.tree.map(np.subtract, jax.device_get(run.model.params), start.params)

    with exactly():
        expected = change(backprop="autodiff")
    assert distance(change(), expected) < 0.02
    assert 0 < distance(change(precision="bfloat16"), expected) < 0.05


@pytest.mark.slow
def test_a_run_its_checkpoint_and_a_sweep_are_the_cpus(tmp_path, monkeypatch):
    options = {"loss": CE, "optimizer": optax.sgd(0.1), "batch_size": 8, "validation": 0.2, "epochs": 4}
    with exactly():
        expected = jn.fit(noisy_net(), X, Y, **options)
    member = jn.fit_many(noisy_net(), X, Y, seeds=[1, 0], group_size=2, **options)[1]
    monkeypatch.setattr(plan, "_LARGE_BYTES", 0)
    jn.fit(noisy_net(), X, Y, checkpoint=tmp_path, **options | {"epochs": 2})
    for run in member, jn.fit(noisy_net(), X, Y, checkpoint=tmp_path, **options):
        assert distance((run.model(X), run.history), (expected.model(X), expected.history)) < 0.02
        assert run.model(jax.device_put(X)).devices() == {jax.devices()[0]}


def test_the_gradient_check_needs_no_float64_of_the_device():
    assert jn.check_gradients(noisy_net(), X[:4]).ok
