import os
import signal
from dataclasses import dataclass

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import CE, MSE, assert_close, assert_same_run, blobs, compilations, initial, noisy_net

import jaxnet as jn

X, Y = blobs(91)
OPTIONS = {"loss": CE, "batch_size": 16, "validation": 0.3, "epochs": 30, "patience": 3}
SMALL = jn.blocks.mlp([4, 3])


@pytest.mark.parametrize("grouping", [{}, {"group_size": 1}, {"group_size": 2}, {"devices": 2}], ids=str)
@pytest.mark.slow
def test_each_member_equals_the_lone_fit(grouping):
    options = OPTIONS | {"optimizer": optax.adam(0.03)}
    runs = jn.fit_many(noisy_net(), X, Y, seeds=[4, 0, 9, 2, 7], **options, **grouping)
    assert len({run.epochs for run in runs}) > 1
    for run, seed in zip(runs, [4, 0, 9, 2, 7], strict=True):
        assert_same_run(run, jn.fit(noisy_net(), X, Y, seed=seed, **options), 1e-4)


def dropping(dropout):
    return jn.blocks.mlp([8, 3], dropout=dropout)


def descending(rate, momentum):
    return optax.sgd(rate, momentum)


@pytest.mark.parametrize("group_size", [1, 16])
@pytest.mark.slow
def test_a_grid_of_numbers_is_one_program(group_size):
    def sweep(rates):
        grid = {"rate": rates, "momentum": [0, 0.9], "dropout": [0, 0.3], "strength": [0.0, 0.1]}
        return jn.fit_many(
            dropping,
            X,
            Y,
            optimizer=descending,
            penalty=jn.losses.L2,
            grid=grid,
            group_size=group_size,
            **OPTIONS,
        )

    sweep([0.3, 0.2])
    with compilations() as seen:
        runs = sweep([0.1, 0.01])
    assert (len(runs), seen) == (16, [])
    for run in runs[0], runs[7], runs[10]:
        s = run.settings
        lone = jn.fit(
            dropping(s["dropout"]),
            X,
            Y,
            optimizer=descending(s["rate"], s["momentum"]),
            penalty=jn.losses.L2(s["strength"]),
            **OPTIONS,
        )
        assert_same_run(run, lone, 1e-4)
        assert run.model.net == lone.model.net


@pytest.mark.slow
def test_architectures_sizes_and_settings_that_are_branched_on():
    nets = {"linear": jn.Dense(3), "deep": lambda width, share: jn.blocks.mlp([width, int(8 * share), 3])}
    runs = jn.fit_many(
        nets,
        X,
        Y,
        grid={"width": [2, 5], "share": [0.5]},
        seeds=[0, 1],
        optimizer=optax.adam(0.03),
        **OPTIONS,
    )
    table = pd.DataFrame(runs.table)
    assert list(table["net"]) == ["linear"] * 4 + ["deep"] * 4
    assert runs[7].model.params["dense_1"]["w"].shape == (5, 4)
    assert runs.best is runs[int(table["val_loss"].idxmin())]
    held = runs.best.validation_rows
    assert_close(jn.evaluate(runs.best.model, X[held], Y[held], loss=CE)["loss"], table["val_loss"].min())
    assert_close(
        jax.nn.softmax(runs.ensemble(X)), np.mean([jax.nn.softmax(run.model(X)) for run in runs], axis=0)
    )
    assert "val_loss" in str(runs).splitlines()[0]


@pytest.mark.slow
def test_folds_and_bootstrap_samples_equal_lone_fits_on_their_rows():
    options = {"loss": CE, "optimizer": optax.sgd(0.1), "epochs": 3, "batch_size": 30}
    folds = jn.fit_many(SMALL, X, Y, folds=3, **options)
    assert sorted(np.concatenate([run.validation_rows for run in folds])) == list(range(91))
    for run in folds:
        rows, held = run.rows, run.validation_rows
        assert np.bincount(Y[held]).min() >= 10
        assert_same_run(run, jn.fit(SMALL, X[rows], Y[rows], validation=(X[held], Y[held]), **options), 1e-5)
    options["batch_size"] = None
    samples = jn.fit_many(SMALL, X, Y, seeds=[0, 1], bootstrap=True, **options)
    assert set(samples[0].rows) != set(samples[1].rows)
    for seed, run in enumerate(samples):
        assert 45 < len(set(run.rows)) < 70
        assert_same_run(run, jn.fit(SMALL, X[run.rows], Y[run.rows], seed=seed, **options), 1e-5)


@pytest.mark.parametrize("group_size", [1, 2])
def test_a_member_that_diverges_harms_no_other(group_size):
    net, y, options = jn.Dense(1), X.sum(axis=1), {"loss": MSE, "epochs": 50, "batch_size": 16}
    runs = jn.fit_many(
        net, X, y, optimizer=optax.sgd, grid={"learning_rate": [10.0, 0.01]}, group_size=group_size, **options
    )
    assert [run.stopped for run in runs] == ["diverged", "epochs"]
    assert np.isfinite(runs[0].model(X)).all()
    assert_same_run(runs.best, jn.fit(net, X, y, optimizer=optax.sgd(0.01), **options), 1e-5)
    assert_close(runs.ensemble(X), runs[1].model(X))


@pytest.mark.parametrize(
    ("loss", "outputs", "y", "link"),
    [
        (CE, 3, Y, jax.nn.softmax),
        (jn.losses.binary_cross_entropy, 1, Y == 0, jax.nn.sigmoid),
        (MSE, 1, Y, np.asarray),
    ],
)
@pytest.mark.slow
def test_an_ensemble_averages_and_saves(loss, outputs, y, link, tmp_path):
    runs = jn.fit_many(jn.blocks.mlp([4, outputs]), X, y, loss=loss, seeds=range(3), epochs=5)
    jn.save(tmp_path / "ensemble", runs.ensemble)
    ensemble, members = jn.load(tmp_path / "ensemble"), np.array([link(run.model(X)) for run in runs])
    assert_close(link(ensemble(X)), members.mean(axis=0))
    assert_close(ensemble.predict(X), (members.mean(axis=0), members.std(axis=0)))
    assert_close(jn.evaluate(ensemble, X, y, loss=loss)["loss"], loss(ensemble(X), y).mean())


def test_gaussians_average_to_their_mixtures_moments():
    models = [jn.Model(jn.Dense(2, bias=False), {"w": np.float32([[mean, 0]])}, {}) for mean in (-2, 2)]
    assert_close(jn.Ensemble.of(models, (("", "gaussian"),))(np.ones((1, 1))), [[0, np.log(5)]])


def test_dropout_differs_by_step_and_by_member():
    model = initial(jn.Sequential(jn.Dropout(0.5), jn.Dense(3)), X)
    runs = jn.fit_many(model, X, Y, loss=CE, seeds=[0, 1], optimizer=optax.sgd(0.0), epochs=3)
    assert len({loss for run in runs for loss in run.history["loss"]}) == 6


def test_settings_of_the_calling_thread_reach_every_member(float64):
    runs = jn.fit_many(SMALL, X.astype(float), Y, loss=CE, seeds=range(4), epochs=1)
    assert {leaf.dtype for run in runs for leaf in jax.tree.leaves(run.model)} == {np.dtype(float)}


def test_callbacks_stop_single_members_and_an_interruption_keeps_the_work():
    options = {"loss": CE, "optimizer": optax.sgd(0.1), "seeds": [0, 1], "group_size": 2}
    runs = jn.fit_many(SMALL, X, Y, epochs=4, callbacks=[lambda run: run.settings["seed"] == 1], **options)
    assert [(run.stopped, run.epochs) for run in runs] == [("epochs", 4), ("callback", 1)]
    interrupt = jn.Every(lambda run: os.kill(os.getpid(), signal.SIGINT), epochs=2)
    runs = jn.fit_many(SMALL, X, Y, epochs=10**6, callbacks=[interrupt], **options)
    assert [(run.stopped, run.epochs) for run in runs] == [("interrupted", 2)] * 2


def test_a_time_limit_is_shared_by_all_members():
    runs = jn.fit_many(
        SMALL,
        X,
        Y,
        loss=CE,
        optimizer=optax.sgd(0.1),
        seeds=range(5),
        group_size=1,
        epochs=10**7,
        max_time=0.1,
    )
    assert [(run.stopped, run.epochs > 0) for run in runs] == [("time", True)] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"learningrate": [0.1]}}, "Did you mean 'learning_rate'"),
        ({"grid": {"learning_rate": [0.1]}, "optimizer": optax.sgd(0.1)}, "nothing takes"),
        ({"grid": {"learning_rate": 0.1}}, "must be a list"),
        ({"grid": {"learning_rate": [0.1, -0.1]}}, "0 or more"),
        ({"seeds": 5}, r"range\(10\)"),
        ({"seed": 5}, "seeds="),
        ({"folds": 3, "validation": 0.1}, "not both"),
        ({"epoch": 3}, "epoch"),
    ],
)
def test_bad_sweeps(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jn.fit_many(SMALL, X, Y, loss=CE, **arguments)


@dataclass(frozen=True)
class Picky(jn.Layer):
    p: float

    def forward(self, params, state, x, ctx):
        return x * (self.p if isinstance(self.p, float) else 1), state, None


@pytest.mark.parametrize(
    "make",
    [
        lambda p: jn.blocks.mlp([8, 3], dropout=p if isinstance(p, float) else 0.0),
        lambda p: jn.Sequential(jn.Dense(3), Picky(p)),
    ],
)
@pytest.mark.slow
def test_a_function_that_tells_floats_from_arrays_equals_the_lone_fit(make):
    options = {"loss": CE, "optimizer": optax.sgd(0.1), "epochs": 2}
    assert_same_run(
        jn.fit_many(make, X, Y, grid={"p": [0.2, 0.5]}, **options)[1],
        jn.fit(make(0.5), X, Y, **options),
        1e-5,
    )


def test_a_users_own_function_of_a_setting_still_shares_one_program():
    def sweep(gains):
        def net(gain):
            return jn.Sequential(jn.Dense(3), jn.Function(lambda v: (1 - gain) * v))

        return jn.fit_many(
            net,
            X,
            Y,
            loss=CE,
            grid={"gain": gains},
            optimizer=lambda gain: optax.sgd(lambda step: gain / (1 + step)),
            epochs=1,
        )

    sweep([0.1, 0.2])
    with compilations() as seen:
        sweep([0.3, 0.4])
    assert not seen


def test_given_folds_are_checked():
    with pytest.raises(jn.DataError, match="both trains on row 5 and holds it out"):
        jn.fit_many(SMALL, X, Y, loss=CE, folds=[(range(6), range(5, 9))])
