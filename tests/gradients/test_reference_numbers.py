"""Classic results, worked by hand or known from the textbooks."""

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, blobs, initial
from sklearn.linear_model import LogisticRegression, Ridge

import jaxnet as jn

BCE = jn.losses.binary_cross_entropy
both_paths = pytest.mark.parametrize("path", ["manual", "autodiff"])


@both_paths
def test_one_step_by_hand(path):
    net = jn.Sequential(hidden=jn.Dense(2), relu=jn.ReLU(), output=jn.Dense(1))
    params = {
        "hidden": {"w": np.array([[0.10, -0.20], [-0.10, 0.10]]), "b": np.array([0.10, 0.05])},
        "output": {"w": np.array([[0.10], [-0.09]]), "b": np.array([0.10])},
    }
    model, x = jn.Model(net, jax.device_put(params), {}), np.array([[1.0, 0.0]])
    assert_close([jn.cut(model, node)(x) for node in ("hidden", "relu")], [[[0.20, -0.15]], [[0.20, 0]]])
    assert_close((model(x), jax.nn.sigmoid(model(x))), ([[0.12]], [[0.52996]]))
    (loss, _), grads = jn.value_and_grad(net, BCE, backprop=path)(model.params, {}, x, np.array([1]))
    assert_close(loss, 0.63495)
    assert_close(grads["output"], {"w": [[-0.094007], [0]], "b": [-0.47004]})
    assert_close(grads["hidden"], {"w": [[-0.047004, 0], [0, 0]], "b": [-0.047004, 0]})


@both_paths
def test_the_classic_sigmoid_rule(path):
    x, t, rate = np.array([0.3, -1.2, 0.8]), np.array([1.0, 0.0]), 0.5
    model = initial(jn.Sequential(jn.Dense(4), jn.Sigmoid(), jn.Dense(2), jn.Sigmoid()), x[None])
    first, second = jax.device_get(model.params).values()
    h = 1 / (1 + np.exp(-(x @ first["w"] + first["b"])))
    o = 1 / (1 + np.exp(-(h @ second["w"] + second["b"])))
    output_terms = o * (1 - o) * (t - o)
    hidden_terms = h * (1 - h) * (second["w"] @ output_terms)
    run = jn.fit(
        model,
        x[None],
        t[None],
        loss=jn.losses.half_squared_error,
        optimizer=optax.sgd(rate),
        epochs=1,
        backprop=path,
    )
    expected = {
        "dense_0": {
            "w": first["w"] + rate * np.outer(x, hidden_terms),
            "b": first["b"] + rate * hidden_terms,
        },
        "dense_1": {
            "w": second["w"] + rate * np.outer(h, output_terms),
            "b": second["b"] + rate * output_terms,
        },
    }
    assert_close(run.model.params, expected, 1e-6)


@pytest.mark.slow
def test_noisy_xor():
    rng, corners, truth = (
        np.random.default_rng(0),
        np.array([[0, 1], [1, 1], [1, 0], [0, 0]]),
        np.array([0.9, 0.1, 0.9, 0.1]),
    )
    which = rng.integers(4, size=80_000)
    x, y = corners[which].astype(np.float32), rng.random(80_000) < truth[which]
    options = {"loss": BCE, "optimizer": optax.sgd(0.02), "batch_size": 4, "epochs": 1}

    def probabilities(run):
        return jax.nn.sigmoid(run.model(corners.astype(np.float32))[:, 0])

    runs = jn.fit_many(jn.blocks.mlp([2, 1]), x, y, seeds=range(100), **options)
    assert runs[0].steps == 20_000
    share = np.mean([abs(probabilities(run) - truth).max() < 0.03 for run in runs])
    assert 0.05 < share < 0.6  # many starts end in a local minimum
    assert abs(probabilities(jn.fit(jn.Dense(1), x, y, **options)) - 0.5).max() < 0.1


def test_the_8_3_8_encoder():
    net = jn.Sequential(
        jn.Dense(3, initializer=jn.initializers.small),
        jn.Sigmoid(),
        jn.Dense(8, initializer=jn.initializers.small),
        jn.Sigmoid(),
    )
    x = np.eye(8)
    runs = jn.fit_many(
        net,
        x,
        x,
        seeds=range(10),
        loss=jn.losses.half_squared_error,
        optimizer=optax.sgd(0.3),
        batch_size=1,
        epochs=5000,
    )
    distinct = 0
    for run in runs:
        assert_close(run.model(x).round(), x, 0)
        codes = jn.cut(run.model, "sigmoid_0")(x)
        assert np.median(abs(codes - codes.round())) < 0.1
        distinct += len(np.unique(codes.round(), axis=0)) == 8
    assert distinct >= 5


@pytest.mark.slow
def test_an_l2_penalty_gives_the_map_estimates_of_scikit_learn(float64):
    x, y = blobs(60)
    x, strength = x.astype(float), 0.3
    options = {
        "penalty": jn.losses.L2(strength),
        "optimizer": optax.lbfgs(),
        "batch_size": None,
        "tolerance": 1e-13,
        "epochs": 200,
    }
    # Both oracles add half the squared weights to the summed loss, so the rows' weights set the strength.
    weights = np.full(60, 1 / (60 * strength))
    for loss, targets, oracle in [
        (jn.losses.half_squared_error, y, Ridge()),
        (BCE, y == 0, LogisticRegression(tol=1e-10)),
    ]:
        run, oracle = jn.fit(jn.Dense(1), x, targets, loss=loss, **options), oracle.fit(x, targets, weights)
        assert_close(
            run.model.params, {"w": oracle.coef_.reshape(4, 1), "b": np.ravel(oracle.intercept_)}, 1e-6
        )
        assert run.stopped == "patience"
        assert run.model.params["w"].dtype == np.float64
