"""`jn.save(path, run)` and `jn.load_run`."""

import dataclasses

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import CE, assert_close, assert_same_run, blobs, initial, noisy_net

import jaxnet as jn

X, Y = blobs(50)
OPTIONS = {"loss": CE, "batch_size": 16, "epochs": 3, "validation": 0.2, "metrics": [jn.metrics.accuracy]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": optax.adam(0.01), "average": 0.9, "freeze": "dense_0"},
        {"optimizer": optax.contrib.schedule_free_adamw(0.01)},
    ],
    ids=["recipe", "averaged", "schedule-free"],
)
@pytest.mark.slow
def test_a_saved_run_is_the_run_and_goes_on_as_it_does(options, path):
    run = jn.fit(noisy_net(), X, Y, **OPTIONS, **options)
    jn.save(path, run)
    loaded = jn.load_run(path)
    assert_same_run(loaded, run)
    assert loaded.settings == run.settings
    assert_close((loaded.rows, loaded.validation_rows), (run.rows, run.validation_rows), 0)
    assert_close(tuple(loaded.optimizer_state), tuple(jax.tree.leaves(run.optimizer_state)), 0)
    assert_close(jn.load(path)(X), run.model(X), 0)
    assert_same_run(jn.fit(loaded, X, Y, **OPTIONS, **options), jn.fit(run, X, Y, **OPTIONS, **options))


@pytest.mark.slow
def test_a_recipe_is_stored_and_optaxs_optimizer_is_asked_for(path):
    run = jn.fit(jn.Dense(3), X, Y, optimizer=jn.Recipe(1e-5), **OPTIONS)
    jn.save(path, run)
    assert_same_run(jn.fit(jn.load_run(path), X, Y, **OPTIONS), jn.fit(run, X, Y, **OPTIONS))
    jn.save(path, jn.fit(jn.Dense(3), X, Y, optimizer=optax.adam(0.01), **OPTIONS))
    with pytest.raises(ValueError, match="Pass the same optimizer="):
        jn.fit(jn.load_run(path), X, Y, **OPTIONS)


def test_an_optimizer_is_asked_for_even_if_early_stopping_left_it_no_state(path):
    jn.save(path, jn.fit(jn.Dense(3), X, Y, optimizer=optax.sgd(1e-6), patience=2, **OPTIONS))
    with pytest.raises(ValueError, match="Pass the same optimizer="):
        jn.fit(jn.load_run(path), X, Y, **OPTIONS)


def test_a_run_keeps_its_columns_and_the_names_of_its_scores(path):
    frame = pd.DataFrame(X, columns=[*"abcd"])
    run = jn.fit(jn.Dense(3), frame, Y, **OPTIONS)
    run = dataclasses.replace(run, history=run.history | {"a/b, c": np.arange(3.0)})
    jn.save(path, run)
    loaded = jn.load_run(path)
    assert list(loaded.history) == list(run.history)
    assert_close(loaded.model(frame[[*"dcba"]]), run.model(X), 0)


def test_a_model_is_no_run_and_a_run_is_no_checkpoint(tmp_path):
    jn.save(tmp_path / "model", initial(jn.Dense(3), X))
    with pytest.raises(jn.FileError, match=r"holds no run. For a model, use jn\.load"):
        jn.load_run(tmp_path / "model")
    jn.save(tmp_path / "checkpoint.safetensors", jn.fit(jn.Dense(3), X, Y, **OPTIONS))
    with pytest.raises(ValueError, match="no checkpoint"):
        jn.fit(jn.Dense(3), X, Y, checkpoint=tmp_path, **OPTIONS)


def test_a_checkpoint_says_why_its_run_ended(tmp_path):
    run = jn.fit(jn.Dense(3), X, Y, checkpoint=tmp_path, callbacks=[lambda run: run.epochs == 2], **OPTIONS)
    assert_same_run(jn.load_run(tmp_path / "checkpoint.safetensors"), run)
