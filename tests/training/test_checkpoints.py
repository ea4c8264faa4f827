import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
import released_runs
from helpers import CE, assert_close, assert_same_run, blobs, initial, noisy_net

import jaxnet as jn

X, Y = blobs()


def train(folder, fit=jn.fit, **changes):
    arguments = {
        "net": noisy_net(),
        "x": X,
        "y": Y,
        "loss": CE,
        "optimizer": optax.adam(optax.cosine_decay_schedule(0.05, 100)),
        "batch_size": 16,
        "validation": 0.3,
        "patience": 4,
        "epochs": 6,
    }
    return fit(checkpoint=folder, **arguments | changes)


@pytest.mark.slow
def test_three_epochs_in_another_process_and_three_more_equal_six(tmp_path):
    script = f"from training import test_checkpoints; test_checkpoints.train({str(tmp_path)!r}, epochs=3)"
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    seen = []
    assert_same_run(train(tmp_path, callbacks=[seen.append]), train(None))
    assert [run.epochs for run in seen] == [4, 5, 6]
    assert_close(jn.load(tmp_path / "checkpoint.safetensors").params, seen[-1].model.params, 0)


@pytest.mark.slow
def test_stopping_in_mid_epoch_again_and_again_changes_nothing(tmp_path):
    whole = train(None, epochs=100, optimizer=None)
    while (
        run := train(tmp_path, epochs=100, optimizer=None, callbacks=[jn.Every(lambda run: True, steps=27)])
    ).stopped == "callback":
        pass
    assert (whole.stopped, whole.steps > 27) == ("patience", True)
    assert_same_run(run, whole)
    assert_same_run(train(tmp_path, epochs=100, optimizer=None), whole)


@pytest.mark.slow
def test_a_sweep_and_a_stream_resume(tmp_path):
    sweep = {"fit": jn.fit_many, "seeds": range(3), "group_size": 2}
    train(tmp_path / "sweep", epochs=3, **sweep)
    for resumed, whole in zip(
        train(tmp_path / "sweep", epochs=30, **sweep), train(None, epochs=30, **sweep), strict=True
    ):
        assert_same_run(resumed, whole)
    stream = {"x": [(X[:40], Y[:40]), (X[40:80], Y[40:80])], "y": None, "validation": None}
    train(tmp_path / "stream", epochs=3, **stream)
    assert_same_run(train(tmp_path / "stream", **stream), train(None, **stream))


def test_a_list_of_batches_may_be_shuffled_but_not_replaced(tmp_path):
    def on(*parts):
        return train(tmp_path, x=[(X[rows], Y[rows]) for rows in parts], y=None, validation=None, epochs=2)

    first = on(np.r_[:20], np.r_[20:40])
    assert_same_run(on(np.r_[1:40:2], np.r_[:40:2]), first)
    with pytest.raises(ValueError, match="the list of batches was"):
        on(np.r_[:20], np.r_[40:60])


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("started"), epochs=3)
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"net": jn.Sequential(jn.Dense(9, bias=False), *[n.layer for n in noisy_net().nodes[1:]])},
            "'dense_0' was Dense.features=8.*now Dense.features=9",
        ),
        (
            {"optimizer": optax.adam(optax.cosine_decay_schedule(0.05, 110))},
            "optimizer was .*100.* and is now .*110",
        ),
        ({"optimizer": optax.adam(optax.cosine_decay_schedule(0.05, 100), b2=0.99)}, "optimizer"),
        ({"optimizer": optax.adamw(optax.cosine_decay_schedule(0.05, 100))}, "optimizer"),
        ({"optimizer": optax.sgd(0.1)}, "optimizer"),
        ({"net": initial(noisy_net(), X, seed=1)}, "the model to start from"),
        ({"x": X[::-1]}, "the data in x was"),
        ({"y": np.roll(Y, 1)}, "the data in y was"),
        ({"batch_size": 8}, "batch_size was 16 and is now 8"),
        ({"seed": 1}, "seed"),
        ({"loss": jn.losses.CrossEntropy(0.1)}, "loss was"),
        ({"epochs": 2}, "past epochs=2"),
    ],
)
def test_another_run_is_refused(started, change, message):
    before = (started / "checkpoint.safetensors").read_bytes()
    with pytest.raises(ValueError, match=f"cannot resume.*{message}"):
        train(started, **change)
    assert (started / "checkpoint.safetensors").read_bytes() == before


def test_a_disk_that_fills_during_a_save_loses_nothing(tmp_path):
    train(tmp_path, epochs=3)
    whole, limits = train(None), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(OSError, match="nothing was changed") as caught:
            train(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.run.epochs > 3
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.safetensors"]
    assert_same_run(train(tmp_path), whole)


def test_format_1_files_open_and_resume(tmp_path):
    """These files stay as they are for as long as format 1 is read."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    for name in "model", "ensemble":
        assert_close(
            jn.load(fixtures / f"{name}.safetensors")(X[:5]), np.load(fixtures / "outputs.npz")[name]
        )
    (tmp_path / "checkpoint.safetensors").write_bytes((fixtures / "checkpoint.safetensors").read_bytes())
    resumed = train(tmp_path)
    assert resumed.epochs == 6
    assert_close(resumed.history["loss"][:3], np.load(fixtures / "outputs.npz")["history"], 0)


def focal(gamma):
    return lambda outputs, targets: CE(outputs, targets) ** gamma


def plateau(patience):
    return optax.chain(optax.adam(0.01), optax.contrib.reduce_on_plateau(patience=patience))


STREAM = {"x": [(X[:40], Y[:40]), (X[40:80], Y[40:80])], "y": None, "validation": None}
CHANGES = {
    "loss": lambda k: {"loss": focal(k)},
    "node 'function_0'": lambda k: {"net": jn.Sequential(jn.Dense(3), jn.Function(lambda v: v * k))},
    "augment": lambda k: {"augment": lambda key, batch: batch._replace(x=batch.x * k)},
    "class_weight": lambda k: STREAM | {"class_weight": {0: k}},
    "optimizer (schedule)": lambda k: {
        "optimizer": optax.sgd(optax.piecewise_constant_schedule(0.1, {3000 + 100 * k: 0.1}))
    },
    "optimizer (patience)": lambda k: {"optimizer": plateau(500 * k)},
    "optimizer (rate)": lambda k: {"optimizer": optax.MultiSteps(optax.adam(0.001 * k), 64)},
}


@pytest.mark.parametrize(
    "name", [n if i < 2 else pytest.param(n, marks=pytest.mark.slow) for i, n in enumerate(CHANGES)]
)
@pytest.mark.slow
def test_code_that_computes_something_else_is_refused(name, tmp_path):
    train(tmp_path, epochs=1, **CHANGES[name](1))
    with pytest.raises(ValueError, match=f"cannot resume.*{name.partition(' (')[0]}"):
        train(tmp_path, epochs=2, **CHANGES[name](4))
    assert train(tmp_path, epochs=2, **CHANGES[name](1)).epochs == 2


@pytest.mark.slow
def test_across_library_versions_functions_are_compared_by_name(tmp_path, monkeypatch, caplog):
    train(tmp_path, epochs=1, loss=focal(1))
    monkeypatch.setattr(optax, "__version__", "99")
    assert train(tmp_path, epochs=2, loss=lambda o, t: CE(o, t)).epochs == 2
    assert "compared by name" in caplog.text


@pytest.mark.slow
def test_other_folds_are_refused(tmp_path):
    rows, options = np.arange(90), {"fit": jn.fit_many, "validation": None, "epochs": 1, "group_size": 1}
    train(tmp_path, folds=3, **options)
    for folds, message in (2, "folds was 3 and is now 2"), ([(rows[:60], rows[60:])] * 3, "the split"):
        with pytest.raises(ValueError, match=message):
            train(tmp_path, folds=folds, **options)


@pytest.mark.slow
def test_a_bucket_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for folder in f"memory://{tmp_path.name}/run", "~/run":
        train(folder, epochs=3)
        assert_same_run(run := train(folder), train(None))
        jn.save(f"{folder}/model", run.model)
        assert_close(jn.load(f"{folder}/model").params, run.model.params, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    with pytest.raises(ValueError, match="as a string"):
        train(Path("memory://bucket"))


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(RuntimeError, match="another run is saving"):
        train(tmp_path, callbacks=[lambda _: train(tmp_path)])
    bucket = f"memory://{tmp_path.name}"  # which has no locks, so the run that is overtaken stops
    with pytest.raises(RuntimeError, match="another run has written"):
        train(bucket, callbacks=[lambda _: train(bucket)])


@pytest.mark.slow
def test_sigterm_saves_first_even_in_the_middle_of_a_stream(tmp_path):
    heard, kill = [], jn.Every(lambda run: run.steps == 3 and os.kill(os.getpid(), signal.SIGTERM), steps=1)
    handler = signal.signal(
        signal.SIGTERM, lambda *_: heard.append(jn.load(tmp_path / "checkpoint.safetensors"))
    )
    try:
        run = train(tmp_path, callbacks=[kill], **STREAM)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert (run.stopped, run.steps) == ("interrupted", 3)
    assert_close(heard[0].params, run.model.params, 0)
    assert_same_run(train(tmp_path, **STREAM), train(None, **STREAM))


@pytest.mark.slow
def test_float32_data_with_float64_enabled_and_an_average_resume(tmp_path, float64):
    options = {"optimizer": None, "x": 100 + X, "average": 0.9, "freeze": "dense_1/b"}
    train(tmp_path, callbacks=[lambda run: True], **options)
    assert_same_run(train(tmp_path, **options), train(None, **options))


@pytest.mark.parametrize("name", released_runs.RUNS)
@pytest.mark.slow
def test_a_run_that_the_first_release_began_ends_as_it_did_there(name, tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures" / "runs"
    shutil.copytree(fixtures / name, tmp_path, dirs_exist_ok=True)
    released_runs.train(name, checkpoint=tmp_path, callbacks=[jn.Every(lambda run: True, steps=10)])
    assert_close(
        released_runs.train(name, checkpoint=tmp_path).history, dict(np.load(fixtures / f"{name}.npz")), 1e-4
    )
