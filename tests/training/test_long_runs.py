"""Training by steps: endless sources, each step's history, and what a run knows of its training."""

import copy
import itertools
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import released_runs
from helpers import CE, assert_close, assert_same_run, blobs

import jaxnet as jn
from jaxnet.runtime import series
from jaxnet.training import data, history

X, Y = blobs(48)
NET, SGD = jn.Dense(3), optax.sgd(0.1)
BY_STEPS = {"loss": CE, "epochs": 3, "steps_per_epoch": 5}
slow = pytest.mark.slow


def endless(rng=None):
    rng = rng or np.random.default_rng(0)
    while True:
        rows = rng.integers(len(X), size=8)
        yield 100 * X[rows], Y[rows]


def stop_after(steps):
    return [jn.Every(lambda run: True, steps=steps)]


def norm(step):
    return {"norm": optax.tree.norm(step.grads)}


def test_an_endless_source_is_validated_called_back_and_scheduled_by_steps():
    seen = []

    def note(run):
        seen.append((run.steps, len(run.history["val_loss"]), len(run.step_history["loss"])))

    run = jn.fit(NET, endless, validation=(100 * X, Y), callbacks=[note], **BY_STEPS)
    assert seen == [(5, 1, 5), (10, 2, 10), (15, 3, 15)]
    done = (np.arange(15) + 0.5) / 15
    shares = np.where(done < 0.2, done / 0.2, (1 + np.cos(np.pi * (done - 0.2) / 0.8)) / 2)
    assert_close(run.step_history["learning_rate"] / 0.004, shares)
    assert_close(run.step_history["loss"].reshape(3, 5).mean(axis=1), run.history["loss"])


@slow
@pytest.mark.parametrize(
    "source",
    [lambda: endless, endless, lambda: lambda rng=np.random.default_rng(0): endless(rng)],  # noqa: B008
    ids=["function", "generator", "function with an outer state"],
)
def test_an_endless_source_resumes_exactly_though_the_recipe_has_measured_it(source, tmp_path):
    options = BY_STEPS | {"track": norm}
    assert jn.fit(NET, source(), checkpoint=tmp_path, callbacks=stop_after(7), **options).steps == 7
    resumed, unbroken = jn.fit(NET, source(), checkpoint=tmp_path, **options), jn.fit(NET, endless, **options)
    assert_same_run(resumed, unbroken)
    assert_close(resumed.step_history, unbroken.step_history, 0)
    assert_close(jn.load_run(tmp_path / "checkpoint.safetensors").step_history, unbroken.step_history, 0)
    with pytest.raises(ValueError, match="steps_per_epoch was 5 and is now 6"):
        jn.fit(NET, source(), checkpoint=tmp_path, **options | {"steps_per_epoch": 6})


@slow
@pytest.mark.parametrize(
    "given", [{"x": X, "y": Y, "batch_size": 7}, {"x": endless}], ids=["arrays", "source"]
)
def test_patience_counts_epochs_of_steps(given):
    options = BY_STEPS | {"epochs": 50, "optimizer": optax.sgd(-1e-3), "patience": 2}
    run = jn.fit(NET, validation=(X, Y), **given, **options)
    assert (run.stopped, run.steps) == ("patience", 5 * (run.best_epoch + 3))
    assert run.step_history["step"][-1] == run.steps


@slow
def test_a_generator_that_runs_out_is_an_error_that_keeps_the_work():
    with pytest.raises(jn.DataError, match="spent") as caught:
        jn.fit(NET, itertools.islice(endless(), 12), optimizer=SGD, **BY_STEPS)
    assert caught.value.run.steps == 12
    assert jn.fit(NET, itertools.islice(endless(), 15), optimizer=SGD, **BY_STEPS).steps == 15


def test_groups_cannot_share_a_generator():
    with pytest.raises(jn.DataError, match="generator"):
        jn.fit_many(NET, endless(), seeds=[0, 1], group_size=1, **BY_STEPS)


@slow
def test_a_source_that_seems_endless_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setattr(data, "_SURPRISINGLY_MANY", 3)

    def long():
        return itertools.islice(endless(), 5)

    jn.fit(NET, long, validation=long, loss=CE, epochs=1)
    assert "pass steps_per_epoch=" in caplog.text
    assert "Still validating" in caplog.text


@pytest.mark.parametrize("steps", [0, -1, 2.5, True])
def test_steps_per_epoch_is_a_count(steps):
    with pytest.raises((ValueError, TypeError), match="steps_per_epoch"):
        jn.fit(NET, X, Y, loss=CE, steps_per_epoch=steps)


@slow
def test_a_long_epoch_and_a_thinned_history_resume_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(series, "MOST_ENTRIES", 1000)
    steps = 3 * history._MOST_PENDING
    options = {"loss": CE, "optimizer": SGD, "batch_size": 1, "epochs": 1, "steps_per_epoch": steps}
    jn.fit(NET, X, Y, checkpoint=tmp_path, callbacks=stop_after(steps - 1001), **options)
    assert (tmp_path / "checkpoint.safetensors").stat().st_size < 2**19
    resumed, unbroken = jn.fit(NET, X, Y, checkpoint=tmp_path, **options), jn.fit(NET, X, Y, **options)
    assert_same_run(resumed, unbroken)
    assert_close(resumed.step_history, unbroken.step_history, 0)
    assert len(unbroken.step_history["loss"]) == steps // 64
    assert_close(unbroken.step_history["loss"].mean(), unbroken.history["loss"][0])


@slow
def test_metrics_auxiliary_losses_and_penalties_are_logged_by_step():
    net = jn.Sequential(NET, jn.Function(lambda v, add_loss: add_loss("size", (v**2).sum(-1), 0.1) or v))
    options = {"metrics": [jn.metrics.accuracy], "penalty": jn.losses.L2(0.1), "optimizer": SGD}
    run = jn.fit(net, X, Y, loss=CE, epochs=2, batch_size=16, **options)
    assert run.step_history.keys() == {"loss", "accuracy", "size", "penalty", "step"}
    for name, values in run.history.items():
        assert_close(run.step_history[name].reshape(2, 3).mean(axis=1), values)


@slow
def test_the_logged_rate_is_the_one_that_was_used():
    """Adam's first update has the size of the rate, for a part at that of "*"."""
    net, recipe = jn.Sequential(a=NET, b=NET), jn.Recipe({"*": 0.5, "b": 0.001}, weight_decay=0)
    options = {"optimizer": recipe, "track": lambda step: {"size": abs(step.updates["a"]["b"]).max()}}
    found = jn.fit(net, X, Y, **options, **BY_STEPS).step_history
    assert_close(found["size"][0], found["learning_rate"][0], 1e-4)


@slow
def test_track_names_nested_values_by_path_and_may_be_added_on_resuming(tmp_path):
    net, options = jn.Sequential(a=NET, b=NET), BY_STEPS | {"checkpoint": tmp_path, "freeze": "a"}
    jn.fit(net, X, Y, callbacks=stop_after(4), **options)
    run = jn.fit(net, X, Y, track=lambda s: {"norm": jax.tree.map(jnp.linalg.norm, s.grads)}, **options)
    assert np.isnan(run.step_history["norm/b/w"]).tolist() == [True] * 4 + [False] * 11
    assert (run.step_history["norm/b/w"][4:] > 0).all()
    assert (run.step_history["norm/a/w"][4:] == 0).all()
    assert list(run.history) == ["loss"]


@pytest.mark.parametrize(
    ("track", "message"),
    [
        ("norm", "must be a function"),
        (lambda step: optax.tree.norm(step.grads), "must return a dict"),
        (lambda step: {"b": step.grads["b"]}, r"'b' as float32\[3\]"),
        (lambda step: {"loss": 1.0}, "'loss', which step_history uses"),
        (lambda step: {"learning_rate": 1.0}, "'learning_rate', which step_history uses"),
        (lambda step: {"n": np.random.random()}, "track computes something else each time"),
    ],
)
def test_bad_tracking_is_refused(track, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jn.fit(NET, X, Y, track=track, **BY_STEPS)


@slow
def test_a_released_checkpoint_logs_the_steps_from_where_it_resumes(tmp_path):
    shutil.copytree(released_runs.FIXTURES / "runs-0.2.0" / "function", tmp_path, dirs_exist_ok=True)
    (run,) = released_runs.train_0_2("function", checkpoint=tmp_path)
    assert run.step_history["step"].tolist() == [*range(released_runs.STOP + 1, run.steps + 1)]


@pytest.mark.parametrize(
    ("optimizer", "parts"),
    [
        (optax.adam(0.003, b2=0.95), ["scale_by_adam(b1=0.9, b2=0.95", "learning_rate=0.003"]),
        (
            optax.adamw(optax.cosine_decay_schedule(0.02, 77), weight_decay=0.3),
            ["cosine", "0.02", "77", "0.3"],
        ),
        (optax.chain(optax.clip_by_global_norm(1.5), optax.sgd(0.1, 0.8)), ["max_norm=1.5", "0.8", "=0.1"]),
        (optax.inject_hyperparams(optax.adam)(0.007), ["adam", "learning_rate=0.007"]),
        (optax.MultiSteps(optax.sgd(0.3), 17), ["every_k_schedule=17", "learning_rate=0.3"]),
        (jn.Recipe(0.02), ["Recipe(learning_rate=0.02, weight_decay=0.05"]),
    ],
    ids=["adam", "scheduled", "clipped", "injected", "accumulating", "recipe"],
)
@slow
def test_a_run_tells_how_it_was_trained(optimizer, parts, tmp_path):
    run = jn.fit(NET, X, Y, loss=jn.losses.CrossEntropy(0.125), optimizer=optimizer, batch_size=13, epochs=1)
    jn.save(tmp_path / "run", run)
    for text in str(run), str(jn.load_run(tmp_path / "run")), jn.report(run, tmp_path / "page").read_text():
        for part in *parts, "CrossEntropy(", "0.125", "batch_size", "13":
            assert part in text
    assert "0x" not in str(run)


def test_a_run_can_be_pickled_and_a_copy_keeps_its_optimizer():
    run = jn.fit(NET, X, Y, optimizer=SGD, **BY_STEPS)
    expected, again = jn.fit(run, X, Y, **BY_STEPS), pickle.loads(pickle.dumps(run))
    assert_same_run(jn.fit(copy.copy(run), X, Y, **BY_STEPS), expected)
    assert_same_run(jn.fit(again, X, Y, optimizer=SGD, **BY_STEPS), expected)
    with pytest.raises(ValueError, match="Pass the same optimizer="):
        jn.fit(again, X, Y, **BY_STEPS)


def test_curves_are_drawn_by_step():
    run = jn.fit(NET, X, Y, optimizer=SGD, track=norm, validation=(X, Y), **BY_STEPS)
    training, validation = jn.plots.curves(run, by="step").lines
    assert_close(training.get_xydata().T, np.array([np.arange(1, 16), run.step_history["loss"]]))
    assert_close(validation.get_xydata().T, np.array([[5, 10, 15], run.history["val_loss"]]))
    assert_close(jn.plots.curves(run, "norm").lines[0].get_ydata(), run.step_history["norm"])
    with pytest.raises(ValueError, match="norm"):
        jn.plots.curves(run, "nrom")
