"""Going on from a run or a checkpoint, and the weights, scores and buckets that a long run relies on."""

import errno
import time
from dataclasses import dataclass
from typing import ClassVar

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import CE, assert_close, assert_same_run, blobs

import jaxnet as jn

X, Y = blobs(48)
NET, SGD, FILE = jn.Dense(3), optax.sgd(0.1), "checkpoint.safetensors"
OPTIONS = {"loss": CE, "epochs": 2, "batch_size": 16}
slow = pytest.mark.slow


def fit(start=NET, x=X, y=Y, **options):
    return jn.fit(start, x, y, **OPTIONS | {"optimizer": SGD} | options)


# Going on from a run


def descent(rate):
    return optax.sgd(rate, 0.5)


@slow
@pytest.mark.parametrize(
    ("grid", "optimizer"),
    [
        ({"learning_rate": [0.1, 1e-5]}, None),
        ({"learning_rate": [0.1], "weight_decay": [0.0, 2.0]}, None),
        ({"rate": [0.1, 1e-3]}, descent),
    ],
    ids=["learning_rate", "weight_decay", "a function"],
)
def test_a_member_goes_on_with_its_own_optimizer(grid, optimizer):
    member = jn.fit_many(NET, X, Y, grid=grid, optimizer=optimizer, group_size=2, **OPTIONS)[-1]
    own = (optimizer or jn.Recipe)(**{name: values[-1] for name, values in grid.items()})
    assert_same_run(fit(member, optimizer=None), fit(member, optimizer=own), 1e-6)


@slow
@pytest.mark.parametrize("optimizer", [jn.Recipe(1e-5), optax.adam(1e-5)], ids=["recipe", "optax"])
def test_so_does_a_lone_run_each_time(optimizer):
    run = fit(optimizer=optimizer)
    expected = fit(fit(run, optimizer=optimizer), optimizer=optimizer)
    assert_same_run(fit(fit(run, optimizer=None), optimizer=None), expected, 1e-6)


@slow
def test_an_optimizer_that_is_given_replaces_a_members_own():
    member = jn.fit_many(NET, X, Y, grid={"learning_rate": [0.1, 0.2]}, **OPTIONS)[0]
    assert_close(fit(member, optimizer=jn.Recipe(0.0)).model.params, member.model.params, 0)


@slow
def test_an_average_starts_when_it_is_first_asked_for(tmp_path):
    options = {"average": 0.99, "shuffle": False}
    run = fit(epochs=100, optimizer=optax.sgd(1e-3))
    assert run.steps == 300
    expected = fit(run.model, **options)
    assert_same_run(fit(run, **options), expected, 1e-5)
    # Its own count of steps goes on through another call, and through a checkpoint.
    assert_close(fit(fit(run, epochs=1, **options), epochs=1, **options).model.params, expected.model.params)
    fit(run, checkpoint=tmp_path, callbacks=[jn.Every(lambda run: True, steps=2)], **options)
    assert_same_run(fit(run, checkpoint=tmp_path, **options), expected, 1e-5)


@slow
def test_an_average_that_a_run_had_goes_on():
    expected = fit(average=0.9, epochs=4)
    assert_close(fit(fit(average=0.9), average=0.9).model.params, expected.model.params)


@slow
def test_a_run_from_its_checkpoint_goes_on_as_the_run_does(tmp_path):
    adam = optax.adam(0.05)
    run = fit(jn.blocks.mlp([4, 3], dropout=0.2), optimizer=adam, checkpoint=tmp_path, seed=5)
    loaded = jn.load_run(tmp_path / FILE)
    assert (loaded.steps, loaded.settings) == (run.steps, run.settings)
    assert_close((loaded.model.params, loaded.history), (run.model.params, run.history), 0)
    assert_close(tuple(loaded.optimizer_state), tuple(jax.tree.leaves(run.optimizer_state)), 0)
    assert_same_run(fit(loaded, optimizer=adam), fit(run, optimizer=adam))


@slow
def test_a_network_with_a_lambda_is_given_to_load_run(tmp_path):
    net = jn.Sequential(jn.Dense(3), jn.Function(lambda x: 2 * x))
    run = fit(net, checkpoint=tmp_path)
    assert_close(jn.load_run(tmp_path / FILE, net=net).model(X), run.model(X), 0)


# Weights in sources of batches

TOKENS = np.random.default_rng(0).normal(size=(12, 10, 4)).astype(np.float32)
LABELS = np.arange(120).reshape(12, 10) % 3
ANSWERS = np.tile(np.float32(np.arange(10) == 9), (12, 1))


def in_batches(*arrays, size=4):
    return [jn.Batch(*(a[start : start + size] for a in arrays)) for start in range(0, len(arrays[0]), size)]


@pytest.mark.parametrize("form", ["list", pytest.param("function", marks=slow)])
def test_one_answer_token_in_ten_takes_the_step_that_arrays_do(form):
    batches = in_batches(TOKENS, LABELS, ANSWERS)
    expected = fit(NET, TOKENS, LABELS, sample_weight=ANSWERS, batch_size=4, shuffle=False)
    assert_same_run(fit(NET, batches if form == "list" else lambda: iter(batches), None), expected, 1e-5)


def kept_small(x, add_loss):
    add_loss("size", (x**2).mean(-1))
    return x


@slow
def test_a_list_weighs_classes_and_auxiliary_losses_as_arrays_do():
    net, weights = jn.Sequential(NET, jn.Function(kept_small)), np.linspace(0, 5, 48, dtype=np.float32)
    expected = fit(net, sample_weight=weights, class_weight={0: 4.0}, shuffle=False)
    run = fit(net, in_batches(X, Y, weights, size=16), None, class_weight={0: 4.0})
    assert_same_run(run, expected, 1e-5)


@slow
def test_a_stream_divides_by_each_batchs_own_total():
    net, weights = jn.Sequential(NET, jn.Function(kept_small)), np.repeat(np.float32([0.1, 1, 7]), 16)
    run = fit(net, lambda: iter(in_batches(X, Y, weights, size=16)), None)
    assert_close(run.model.params, fit(net, shuffle=False).model.params)


@slow
def test_a_streams_batch_without_any_weight_moves_nothing():
    batches = in_batches(X, Y, np.repeat(np.float32([1, 0, 1]), 16), size=16)
    run, expected = (fit(NET, given.__iter__, None) for given in (batches, batches[::2]))
    assert_close((run.model.params, run.history), (expected.model.params, expected.history))


# Options

ONE_CLASS = {
    "loss": jn.losses.binary_cross_entropy,
    "optimizer": SGD,
    "validation": (X[:9], np.zeros(9, int)),
}


@pytest.mark.parametrize("train", [jn.fit, pytest.param(jn.fit_many, marks=slow)])
def test_a_monitor_that_has_no_value_is_refused(train):
    options = {"metrics": [jn.metrics.roc_auc], "monitor": "val_roc_auc", "patience": 3, "epochs": 6}
    with pytest.raises(ValueError, match="val_roc_auc"):
        train(jn.Dense(1), X, Y % 2, **ONE_CLASS, **options)


@slow
def test_so_is_a_users_own():
    options = {"metrics": [jn.metrics.Overall("mine", lambda *_: np.nan, "lowest")], "monitor": "val_mine"}
    with pytest.raises(ValueError, match="val_mine"):
        fit(validation=0.25, patience=3, epochs=6, **options)


@slow
def test_a_score_that_is_only_recorded_may_have_no_value():
    run = jn.fit(jn.Dense(1), X, Y % 2, metrics=[jn.metrics.roc_auc], epochs=2, patience=3, **ONE_CLASS)
    assert np.isnan(run.history["val_roc_auc"]).tolist() == [True, True]


@dataclass(frozen=True)
class Halfway(jn.Step):
    def init(self, key, batch):
        return jnp.zeros(1)

    def update(self, guess, batch, key):
        gap = batch.y.mean() - guess
        return guess + gap / 2, {"loss": abs(gap)}

    def model(self, guess):
        return jn.Model(jn.Dense(1), {"w": jnp.zeros((1, 1)), "b": guess}, {})


def test_a_step_of_ones_own_may_be_told_to_freeze_nothing():
    x, y = np.ones((2, 1)), np.array([6.0, 10.0])
    assert jn.fit(Halfway(), x, y, epochs=3, freeze=[]).history["loss"].tolist() == [8, 4, 2]
    for name, patterns in ("freeze", ["b"]), ("trainable", []):  # the second would freeze everything
        with pytest.raises(ValueError, match=name):
            jn.fit(Halfway(), x, y, epochs=3, **{name: patterns})


# Checkpoints

WEIGHTS, SHUFFLED = np.linspace(1, 2, 48, dtype=np.float32), np.random.default_rng(0).permutation(48)
HELD = blobs(16, seed=1)


def on_lists(folder, x=X, y=Y, weights=WEIGHTS, size=16, held=HELD, epochs=2):
    batches, validation = in_batches(x, y, weights, size=size), in_batches(*held, size=8)
    return fit(NET, batches, None, validation=validation, checkpoint=folder, epochs=epochs)


OTHER_LISTS = {
    "labels permuted": {"y": Y[SHUFFLED]},
    "classes swapped": {"y": np.array([1, 0, 2])[Y]},
    "columns reversed": {"x": X[:, ::-1]},
    "another batch size": {"size": 8},
    "another validation list": {"held": blobs(16, seed=2)},
    "validation labels permuted": {"held": (HELD[0], np.roll(HELD[1], 1))},
    "weights permuted": {"weights": WEIGHTS[SHUFFLED]},
}


@slow
@pytest.mark.parametrize("change", OTHER_LISTS)
def test_another_list_of_batches_is_refused(change, tmp_path):
    on_lists(tmp_path, epochs=1)
    before = (tmp_path / FILE).read_bytes()
    with pytest.raises(ValueError, match="cannot resume"):
        on_lists(tmp_path, **OTHER_LISTS[change])
    assert (tmp_path / FILE).read_bytes() == before


@slow
def test_the_same_rows_in_other_batches_resume(tmp_path):
    first = on_lists(tmp_path, epochs=1)
    run = on_lists(tmp_path, X[SHUFFLED], Y[SHUFFLED], WEIGHTS[SHUFFLED])
    assert (run.steps, run.history["loss"][0]) == (6, first.history["loss"][0])


@slow
def test_an_optimizer_that_knows_the_weights_shapes_resumes(tmp_path):
    def train(mask, **options):
        pruning = optax.stateless(lambda updates, _: updates | {"w": updates["w"] * mask})
        return fit(NET, np.hstack([X, -X]), optimizer=optax.chain(optax.adam(0.05), pruning), **options)

    mask = np.float32(np.arange(24).reshape(8, 3) % 2)
    train(mask, epochs=1, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="cannot resume"):
        train(1 - mask, checkpoint=tmp_path)
    assert_same_run(train(mask, checkpoint=tmp_path), train(mask))


class Bucket(MemoryFileSystem):
    """Files in memory. As a real bucket's driver does, it asks `info` whether one exists."""

    protocol = "bucket"
    store: ClassVar = {}
    pseudo_dirs: ClassVar = [""]
    failures: ClassVar = []
    downloads: ClassVar = []
    exists, isfile = fsspec.AbstractFileSystem.exists, fsspec.AbstractFileSystem.isfile

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def info(self, path, **options):
        if self.failures and path.endswith(".safetensors"):
            raise self.failures.pop()
        return super().info(path, **options)

    def _open(self, path, mode="rb", **options):
        file = super()._open(path, mode, **options)
        self.downloads.extend([path] if mode == "rb" else [])
        return file

    def cat_file(self, path, *range_, **options):
        contents = super().cat_file(path, *range_, **options)
        self.downloads.append(path)
        return contents


FAILURES = {"403": PermissionError("403 Forbidden"), "503": OSError(errno.EBUSY, "503 Slow Down")}


@pytest.fixture
def bucket():
    """The URL of a folder in an empty `Bucket`."""
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    for contents in Bucket.store, Bucket.failures, Bucket.downloads:
        contents.clear()
    Bucket().makedirs("bucket://runs", exist_ok=True)
    return "bucket://runs/first"


def stored():
    return {path: file.getvalue() for path, file in Bucket.store.items()}


@slow
@pytest.mark.parametrize(("status", "train"), [("403", jn.fit), ("503", jn.fit), ("503", jn.fit_many)])
def test_a_bucket_that_does_not_answer_is_not_taken_for_empty(status, train, bucket):
    options = OPTIONS | {"optimizer": SGD, "checkpoint": bucket}
    train(NET, X, Y, **options | {"epochs": 3})
    before = stored()
    Bucket.failures.extend([FAILURES[status]] * 1000)
    with pytest.raises(OSError, match=status):
        train(NET, X, Y, **options | {"epochs": 4})
    assert stored() == before


@slow
@pytest.mark.parametrize("status", FAILURES)
def test_a_run_outlasts_one_failure_of_its_bucket(status, bucket):
    pending = []

    def fail_once(run):
        pending.append(len(Bucket.failures))
        if run.epochs == 2:
            Bucket.failures.append(FAILURES[status])
        if Bucket.failures:
            time.sleep(0.25)  # until the next save falls due, and meets the failure

    run = fit(epochs=100, checkpoint=bucket, callbacks=[fail_once])
    assert pending[-1] == 0
    assert_same_run(run, fit(epochs=100))
    assert_close(jn.load(f"{bucket}/{FILE}").params, run.model.params, 0)


@slow
def test_resuming_downloads_the_checkpoint_once(bucket):
    fit(epochs=1, checkpoint=bucket)
    Bucket.downloads.clear()
    assert_same_run(fit(checkpoint=bucket), fit())
    assert len(Bucket.downloads) == 1


# Sweeps that resume, and seeds


@slow
def test_members_whose_settings_read_alike_keep_their_places(tmp_path):
    def sweep():
        grid = {"initializer": [jax.nn.initializers.normal(0.01), jax.nn.initializers.normal(5.0)]}
        options = OPTIONS | {"grid": grid, "seeds": range(6), "group_size": 1, "checkpoint": tmp_path}
        return jn.fit_many(lambda initializer: jn.Dense(3, initializer=initializer), X, Y, **options)

    first = sweep()
    (tmp_path / "group-1.safetensors").unlink()  # as if it had been killed before its first save
    for run, expected in zip(sweep(), first, strict=True):
        assert_same_run(run, expected)


def squares_times(strength, switch=(1.0,)):
    return lambda params: strength * switch[0] * (params["w"] ** 2).sum()


@slow
def test_groups_whose_numbers_reach_a_users_function_resume(tmp_path):
    options = OPTIONS | {"penalty": squares_times, "optimizer": SGD, "group_size": 2}
    options |= {"grid": {"strength": [0.5, 1.5, 2.5]}}
    jn.fit_many(NET, X, Y, checkpoint=tmp_path, **options | {"epochs": 1})
    resumed = jn.fit_many(NET, X, Y, checkpoint=tmp_path, **options)
    assert_same_run(resumed[2], fit(penalty=squares_times(2.5)))


@slow
def test_a_first_member_of_strength_0_does_not_hide_a_callbacks_change():
    switch = [0.0]
    options = OPTIONS | {"optimizer": SGD, "callbacks": [lambda run: switch.__setitem__(0, 1.0)]}
    grid = {"grid": {"strength": [0.0, 1.0]}, "group_size": 2}
    runs = jn.fit_many(NET, X, Y, penalty=lambda strength: squares_times(strength, switch), **grid, **options)
    switch[0] = 0.0
    assert_same_run(runs[1], fit(penalty=squares_times(1.0, switch), **options), 1e-5)


@slow
def test_a_run_goes_on_with_its_seed_unless_it_is_given_another():
    first, unbroken = fit(seed=3), fit(seed=3, epochs=4)
    assert_close(fit(first).model.params, unbroken.model.params, 0)
    runs = jn.fit_many(first, X, Y, seeds=[0, 1, 3], **OPTIONS)
    assert len({run.history["loss"][-1] for run in runs}) == 3
    assert_close(runs[2].model.params, unbroken.model.params)


@pytest.mark.parametrize("last", [1, 2, 15])
@slow
def test_a_lists_short_last_batch_is_topped_up_as_that_of_arrays(last):
    net, x, y = jn.Sequential(jn.BatchNorm(), NET), X[: 32 + last], Y[: 32 + last]
    batches = [(x[start : start + 16], y[start : start + 16]) for start in (0, 16, 32)]
    assert_same_run(fit(net, batches, None), fit(net, x, y, shuffle=False), 1e-5)
