"""The default recipe does not care about the units of the data."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from helpers import CE, MSE, assert_close, assert_same_run, initial
from sklearn.metrics import r2_score

import jaxnet as jn
from jaxnet.training.step import recipe
from jaxnet.training.step.recipe import suited_recipe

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
def test_other_networks_and_losses(net, x, loss):
    y = 3e5 + 1e5 * T
    assert r2_score(y, jn.fit(net, x, y, loss=loss).model(x).reshape(400, -1)[:, 0]) > 0.98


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


def test_each_fold_is_measured_on_its_own_rows():
    x, y = UNITS["each its own"][0], T
    runs = jn.fit_many(NET, x, y, loss=MSE, folds=2, epochs=5, group_size=2)
    rows, held = runs[1].rows, runs[1].validation_rows
    assert_same_run(
        runs[1], jn.fit(NET, x[rows], y[rows], loss=MSE, epochs=5, validation=(x[held], y[held])), 1e-3
    )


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


def test_a_large_trained_part_keeps_its_statistics_and_nearly_its_weights(monkeypatch):
    monkeypatch.setattr(recipe, "_TUNING_WEIGHTS", 0.01)
    body = jn.fit(jn.Sequential(jn.Dense(3), jn.BatchNorm()), Z, Z, loss=MSE, epochs=2).model
    tuned = jn.fit(jn.Sequential(body=body, head=jn.Dense(1)), Z + 0.3, T, loss=MSE, epochs=2).model
    assert_close(tuned.state["body"], body.state, 0)
    assert_close(tuned.params["body"], body.params, 3e-4)
