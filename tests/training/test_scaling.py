"""The default recipe does not care about the units of the data."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from helpers import CE, MSE, assert_close, assert_same_run, initial
from sklearn.metrics import r2_score

import jaxnet as jn
from jaxnet.training import recipe
from jaxnet.training.recipe import suited_recipe

Z = np.random.default_rng(0).normal(size=(400, 3))
T = Z @ [0.6, -0.6, 0.5]
NET = jn.blocks.mlp([32, 1])
UNITS = {
    "prices": (Z, 3e5 + 1e5 * T),
    "years": (2000 + 10 * Z, T),
    "large inputs": (1e4 * Z, T),
    "small targets": (Z, 1e-4 * T),
    "each its own": (Z * [1e-3, 1, 1e5] + [0, 300, 1e6], 1e12 * T),
}


@pytest.mark.parametrize(("x", "y"), UNITS.values(), ids=UNITS)
@pytest.mark.slow
def test_any_units_train_as_well_as_numbers_near_one(x, y):
    model = jn.fit(NET, x[:300], y[:300], loss=MSE).model
    assert model.net == NET
    assert r2_score(y[300:], NET.apply(model.params, {}, x[300:])[0]) > 0.99
    assert r2_score(y[300:], jn.fit(model, x[:300], y[:300], loss=MSE).model(x[300:])) > 0.99


def test_a_change_of_units_changes_nothing_else():
    a, b = (
        jn.fit(NET, k * Z + 10 * k, 3 * k * T - k, loss=MSE, epochs=20).model(k * Z + 10 * k) / k
        for k in (8, 8192)
    )
    assert_close(a, b, 1e-3)


def mixed():
    nodes = [
        jn.Node("vectors", jn.Embedding(2, 2), "kind"),
        jn.Node("both", jn.Concatenate(), ("vectors", "numbers")),
        jn.Node("body", NET, "both"),
    ]
    return jn.Graph(nodes, ("kind", "numbers")), {"kind": (Z[:, 0] > 0) * 1, "numbers": 2000 + 100 * Z}


@pytest.mark.parametrize(
    ("net", "x", "loss"),
    [
        (*mixed(), MSE),
        (jn.Sequential(NET, jn.Function(lambda v: v[:, 0])), 1e4 * Z, lambda o, t: jnp.abs(o - t)),
        (
            jn.Sequential(jn.Flatten(), jn.Remat(jn.Dense(8)), jn.Tanh(), jn.Dense(2)),
            1e4 * Z[:, None],
            jn.losses.gaussian_nll,
        ),
        (jn.Sequential(jn.GRU(8), jn.Dense(1)), 300 + 5 * Z[:, None], jn.losses.huber),
        (
            jn.Sequential(jn.Conv(8, (3,), padding="valid"), jn.Flatten(), jn.Dense(1)),
            np.uint8(128 + 30 * Z[..., None]),
            MSE,
        ),
        (initial(NET, Z), 1e4 * Z, MSE),
        (jn.graph(lambda x: NET(x)[:, 0]), Z, MSE),
    ],
    ids=[
        "beside an embedding",
        "a user's loss",
        "gaussian",
        "recurrent",
        "pixels",
        "an untrained model",
        "indexed",
    ],
)
@pytest.mark.slow
def test_other_networks_and_losses(net, x, loss):
    y = 3e5 + 1e5 * T
    assert r2_score(y, jn.fit(net, x, y, loss=loss).model(x).reshape(400, -1)[:, 0]) > 0.98


@pytest.mark.slow
def test_outputs_that_are_not_in_the_targets_units_are_left_alone():
    y = np.exp(3 + T / 2)
    model = jn.fit(NET, Z, y, loss=lambda o, t: (o[:, 0] - jnp.log(t)) ** 2).model
    assert r2_score(np.log(y), model(Z)) > 0.99


def test_a_users_optimizer_is_used_as_given():
    (x, y), adam = UNITS["years"], optax.adam(0.01)
    expected = oracle.train(NET, jn.Batch(x, y), MSE, adam, 3)[0]
    assert_close(
        jn.fit(NET, x, y, loss=MSE, optimizer=adam, epochs=3, batch_size=None).model.params, expected.params
    )


@pytest.mark.slow
def test_each_fold_is_measured_on_its_own_rows():
    x, y = UNITS["each its own"][0], T
    runs = jn.fit_many(NET, x, y, loss=MSE, folds=2, epochs=5, group_size=2)
    rows, held = runs[1].rows, runs[1].validation_rows
    assert_same_run(
        runs[1], jn.fit(NET, x[rows], y[rows], loss=MSE, epochs=5, validation=(x[held], y[held])), 1e-3
    )


@pytest.mark.slow
def test_rates_by_path():
    model, y = initial(jn.Sequential(body=jn.Dense(3), head=jn.Dense(3)), Z), np.arange(400) % 3

    def moved(rate):
        run = jn.fit(model, Z, y, loss=CE, optimizer=jn.Recipe(rate, 0), epochs=1, batch_size=None)
        return jax.tree.map(jnp.subtract, run.model.params, model.params)

    assert_close(moved({"head": 0.1, "*": 0.01}), {"head": moved(0.1)["head"], "body": moved(0.01)["body"]})
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        moved({"haed": 0.1})


def test_a_large_trained_model_gets_a_lower_rate_except_in_its_new_parts():
    fresh = {
        "body": {"w": np.ones((2000, 2000)), "b": np.zeros(3)},
        "head": {"w": np.ones((3, 3)), "b": np.zeros(3)},
    }
    assert suited_recipe(fresh, fresh) == jn.Recipe()
    trained = {"body": fresh["body"] | {"b": Z[0]}}
    assert_close(dict(suited_recipe(fresh | trained, fresh).learning_rate), {"*": 3e-4, "head": 1e-3}, 1e-8)
    assert dict(suited_recipe(trained, fresh).learning_rate).keys() == {"*", "head/w", "head/b"}


@pytest.mark.slow
def test_a_large_trained_part_keeps_its_statistics_and_nearly_its_weights(monkeypatch):
    monkeypatch.setattr(recipe, "_TUNING_WEIGHTS", 0.01)
    body = jn.fit(jn.Sequential(jn.Dense(3), jn.BatchNorm()), Z, Z, loss=MSE, epochs=2).model
    tuned = jn.fit(jn.Sequential(body=body, head=jn.Dense(1)), Z + 0.3, T, loss=MSE, epochs=2).model
    assert_close(tuned.state["body"], body.state, 0)
    assert_close(tuned.params["body"], body.params, 3e-4)


@dataclass(frozen=True)
class PixelDense(jn.Dense):
    def forward(self, params, state, x, ctx):
        return super().forward(params, state, (x - 128) / 30, ctx)


@dataclass(frozen=True)
class ScalesByState(jn.Layer):
    def init(self, key, x):
        return {}, {"spread": jnp.full((1, 3), 1e3)}

    def forward(self, params, state, x, ctx):
        return x / (state["spread"] + 1e-6), state, None


def skips_marked(outputs, targets):
    return jnp.where(targets == -999, 0, (outputs - targets) ** 2).mean(-1)


def pinball(outputs, targets):
    levels = jnp.array([[0.5, 0.1, 0.9]])
    return jnp.maximum(levels * (targets - outputs), (levels - 1) * (targets - outputs)).mean(-1)


PRICES = 3e5 + 5e4 * T
SELF_SCALED = {
    "a subclass that scales": (jn.Sequential(PixelDense(32), jn.ReLU(), jn.Dense(1)), 128 + 30 * Z, T, {}),
    "statistics in the state": (jn.Sequential(ScalesByState(), NET), 1e3 * Z, T, {}),
    "a skip path": (jn.Sequential(jn.Residual(jn.blocks.mlp([16, 3])), jn.Dense(1)), Z / 100, T, {}),
    "positive outputs": (jn.Sequential(NET, jn.Softplus()), Z, PRICES, {}),
    "quantiles": (jn.blocks.mlp([32, 3]), Z, PRICES, {"loss": pinball}),
    "frozen biases": (NET, 100 * Z, T, {"freeze": "*/b"}),
}


@pytest.mark.parametrize(("net", "x", "y", "options"), SELF_SCALED.values(), ids=SELF_SCALED)
@pytest.mark.slow
def test_networks_with_scales_of_their_own(net, x, y, options):
    model = jn.fit(net, x, y[:, None], **{"loss": MSE, "epochs": 300} | options).model
    assert r2_score(y, model(x)[:, 0]) > 0.95


@pytest.mark.slow
def test_the_data_is_measured_as_training_sees_it():
    scaled = jn.fit(NET, 255 * Z, T, loss=MSE, augment=lambda key, batch: batch._replace(x=batch.x / 255))
    marked = jn.fit(NET, Z, np.where(np.arange(400) % 2, T, -999)[:, None], loss=skips_marked)
    order = np.argsort(T).reshape(-1, 2)
    in_pairs = jn.fit(NET, [(Z[rows], T[rows]) for rows in order], loss=MSE, epochs=10)
    assert min(r2_score(T, run.model(Z)) for run in (scaled, marked, in_pairs)) > 0.95


def test_weights_set_by_hand_are_kept():
    exact = jn.Model(jn.Dense(1), {"w": jnp.array([[6.0], [-6], [5]]), "b": jnp.zeros(1)}, {})
    assert r2_score(1e3 * T, jn.fit(exact, 100 * Z, 1e3 * T, loss=MSE, epochs=3).model(100 * Z)) > 0.999


@pytest.mark.slow
def test_each_network_of_a_grid_is_measured_itself():
    def net(scale):
        return jn.Sequential(jn.Function(lambda v: v * scale), NET)

    runs = jn.fit_many(net, Z, T, grid={"scale": [100.0, 1.0]}, loss=MSE, epochs=3)
    assert_same_run(runs[1], jn.fit(net(1.0), Z, T, loss=MSE, epochs=3), 1e-4)
