"""Checkpoints that earlier releases wrote resume as they would have there, and open as runs."""

import shutil

import jax
import numpy as np
import oracle
import pytest
import released_runs
from helpers import CE, assert_close, noisy_net
from released_runs import FIXTURES, MOMENTUM, RUNS_0_2, STOP, X, Y, flat, recorded, summary, weights_of

import jaxnet as jn

FOLDER, FILE = FIXTURES / "runs-0.2.0", "checkpoint.safetensors"
SWEEPS = "stacked", "folds", "patience", "rates"
STACKED = [{"learning_rate": rate, "seed": seed} for rate in (0.01, 0.03, 0.1) for seed in range(3)]


def assert_ends_as_recorded(runs, name):
    assert_close(tuple(map(summary, runs)), tuple(recorded(name, "ended")), 1e-4)


@pytest.mark.parametrize(
    "name", [n if n == "recipe" else pytest.param(n, marks=pytest.mark.slow) for n in RUNS_0_2]
)
def test_a_run_ends_as_it_did_in_its_release(name, tmp_path):
    shutil.copytree(FOLDER / name, tmp_path, dirs_exist_ok=True)
    # A single step shows that it does not start again, and has today's code save the file.
    runs = released_runs.train_0_2(name, checkpoint=tmp_path, callbacks=[jn.Every(lambda _: True, steps=1)])
    expected = {"folds": [16, STOP + 1, 1], "patience": [10, STOP + 1]}.get(name, [STOP + 1] * len(runs))
    assert [run.steps for run in runs] == expected
    assert_ends_as_recorded(released_runs.train_0_2(name, checkpoint=tmp_path), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_resumes_without_callbacks_too(name, tmp_path):
    """Its groups may then run side by side."""
    shutil.copytree(FOLDER / name, tmp_path, dirs_exist_ok=True)
    runs = released_runs.train_0_2(name, checkpoint=tmp_path)
    assert_ends_as_recorded(runs, name)
    assert runs[0].stopped == ("patience" if name == "patience" else "epochs")


def assert_opens_as_saved(run, saved):
    assert isinstance(run, jn.Run)
    assert isinstance(run.optimizer_state, list)
    assert_close(summary(run) | {"optimizer": flat(run.optimizer_state)}, saved, 1e-6)
    assert len(run.model(X[:5])) == 5


@pytest.mark.parametrize("name", [name for name in RUNS_0_2 if name not in SWEEPS])
def test_a_checkpoint_opens_as_a_run(name):
    path, custom = FOLDER / name / FILE, [released_runs.kept_small]
    run = jn.load_run(path, custom)
    assert_opens_as_saved(run, *recorded(name, "saved"))
    assert (run.settings, run.epochs) == ({"seed": 0}, 2)
    assert run.model.net == jn.load(path, custom).net


def test_a_users_unit_must_be_given():
    with pytest.raises(jn.FileError, match="kept_small"):
        jn.load_run(FOLDER / "own-code" / FILE)


def test_the_best_epochs_weights_open():
    (returned,), (saved,) = recorded("recipe", "returned"), recorded("recipe", "saved")
    assert not np.array_equal(returned["weights"], saved["weights"])
    run = jn.load_run(FOLDER / "recipe" / FILE, best=True)
    assert_close(weights_of(run), returned["weights"], 0)
    assert run.best_epoch == saved["val_loss"][:2].argmin()


def test_each_member_of_a_stacked_group_opens():
    for index, saved in enumerate(recorded("stacked", "saved")):
        group, member = divmod(index, 5)
        run = jn.load_run(FOLDER / "stacked" / f"group-{group}.safetensors", net=jn.Dense(3), member=member)
        assert_opens_as_saved(run, saved)
        assert run.settings == STACKED[index]


def test_a_stacked_group_needs_a_network_and_one_of_its_members():
    path = FOLDER / "stacked" / "group-1.safetensors"
    with pytest.raises((TypeError, ValueError), match="net="):
        jn.load_run(path, member=0)
    with pytest.raises((TypeError, ValueError), match="member"):
        jn.load_run(path, net=jn.Dense(3))
    with pytest.raises((IndexError, ValueError), match="member"):
        jn.load_run(path, net=jn.Dense(3), member=4)  # the spare place


def test_each_fold_that_was_begun_opens():
    for fold, saved in enumerate(recorded("folds", "saved")):
        run = jn.load_run(FOLDER / "folds" / f"group-{fold}.safetensors")
        assert_opens_as_saved(run, saved)
        assert run.settings == {"fold": fold, "seed": 0}


def test_a_member_that_ran_out_of_patience_opens_as_it_ended():
    path = FOLDER / "patience" / "group-0.safetensors"
    ended = jn.load_run(path, net=jn.Dense(3), member=0, best=True)
    assert (ended.stopped, ended.best_epoch, ended.settings) == ("patience", 0, {"rate": -0.02, "seed": 0})
    assert_close(summary(ended), recorded("patience", "ended")[0], 1e-6)
    assert_opens_as_saved(jn.load_run(path, net=jn.Dense(3), member=1), recorded("patience", "saved")[1])


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("recipe", FILE, {"seed": 0}),
        ("frozen", FILE, {"seed": 0}),
        ("split", FILE, {"seed": 0}),
        ("grid", "group-1.safetensors", {"dropout": 0.2, "seed": 0}),
    ],
)
def test_a_checkpoint_of_the_first_release_opens(name, file, settings):
    path = FIXTURES / "runs" / name / file
    run, model = jn.load_run(path), jn.load(path)
    assert (run.steps, run.settings, run.model.net) == (7, settings, model.net)
    assert_close(run.model.params, model.params, 0)
    history = {score: values[:1] for score, values in np.load(FIXTURES / "runs" / f"{name}.npz").items()}
    assert_close(run.history, history, 1e-6)
    count, *moments = run.optimizer_state
    assert count == 7
    assert flat(moments).any()


def test_the_first_releases_best_weights_open():
    run = jn.load_run(FIXTURES / FILE, best=True)
    assert (run.steps, run.model.net) == (12, noisy_net())
    assert_close(run.history["loss"], np.load(FIXTURES / "outputs.npz")["history"], 0)
    assert run.best_epoch == run.history["val_loss"].argmin() == 2  # the last, after which it was saved
    assert_close(run.model.params, jn.load(FIXTURES / FILE).params, 0)


@pytest.mark.slow
def test_a_loaded_run_goes_on_with_its_optimizers_state():
    loaded = jn.load_run(FOLDER / "list" / FILE)
    moments = jax.tree.structure(MOMENTUM.init(loaded.model.params)).unflatten(loaded.optimizer_state)
    expected, history, _ = oracle.train(
        loaded.model, jn.Batch(X, Y), CE, MOMENTUM, epochs=1, batch_size=30, moments=moments
    )
    run = jn.fit(loaded, X, Y, loss=CE, optimizer=MOMENTUM, epochs=1, batch_size=30, shuffle=False)
    assert_close((run.model.params, run.history), (expected.params, history))


@pytest.mark.slow
def test_a_loaded_run_refuses_an_optimizer_with_another_state():
    with pytest.raises(ValueError, match="optimizer"):
        jn.fit(jn.load_run(FOLDER / "list" / FILE), X, Y, loss=CE, optimizer=released_runs.ADAM, epochs=1)
