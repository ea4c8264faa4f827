import io
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import CE, MSE, assert_close, assert_same_run, blobs, compilations, initial, lowered, noisy_net
from sklearn.preprocessing import OneHotEncoder

import jaxnet as jn
from jaxnet.gradients.precision import mixed
from jaxnet.training import loop, plan

X, Y = blobs()
NET = jn.Sequential(jn.Dense(8), jn.Tanh(), jn.Dense(3))

OPTIMIZERS = {
    "sgd": lambda: optax.sgd(0.1),
    "momentum": lambda: optax.sgd(0.05, momentum=0.9),
    "adagrad": lambda: optax.adagrad(0.2),
    "adam": lambda: optax.adam(0.01),
    "clipped": lambda: optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5)),
    "scheduled": lambda: optax.adamw(optax.cosine_decay_schedule(0.02, 9)),
    "muon": lambda: optax.contrib.muon(0.02),
    "plateau": lambda: optax.chain(optax.sgd(2.0), optax.contrib.reduce_on_plateau(patience=1, factor=0.5)),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_fit_equals_a_plain_loop(optimizer):
    """With a last, short batch, and with no jaxnet loss or gradient in the loop."""
    params, _ = NET.init(jax.random.key(0), X)
    plain = optax.with_extra_args_support(optimizer())
    moments, losses = plain.init(params), []

    @jax.jit
    def step(params, moments, x, y):
        def loss(params):
            return -jnp.take_along_axis(jax.nn.log_softmax(NET.apply(params, {}, x)[0]), y[:, None], 1).mean()

        value, grads = jax.value_and_grad(loss)(params)
        updates, moments = plain.update(grads, moments, params, value=value)
        return optax.apply_updates(params, updates), moments, value * len(x)

    for start in [0, 40, 80] * 3:
        params, moments, total = step(params, moments, X[start : start + 40], Y[start : start + 40])
        losses.append(total)
    run = jn.fit(NET, X, Y, loss=CE, optimizer=optimizer(), epochs=3, batch_size=40, shuffle=False)
    assert_close(run.model.params, params, 1e-4)
    assert_close(run.history["loss"], np.reshape(losses, (3, 3)).sum(axis=1) / 90, 1e-4)


@pytest.mark.slow
def test_both_paths_train_alike():
    options = {
        "loss": CE,
        "optimizer": optax.sgd(0.1),
        "epochs": 3,
        "batch_size": 32,
        "penalty": jn.losses.L1(0.01),
    }
    assert_same_run(
        *(jn.fit(noisy_net(), X, Y, backprop=path, **options) for path in ("manual", "autodiff")), 1e-5
    )


@pytest.mark.parametrize("batch_size", [1, 7, 1024, None])
def test_every_row_counts_once_in_every_epoch(batch_size):
    """Each row has a weight of its own, whose gradient is 1 over the size of the row's batch."""
    net = jn.Dense(1, bias=False, initializer=jn.initializers.Normal(0))
    run = jn.fit(
        net,
        np.eye(10),
        np.arange(10.0),
        loss=lambda o, t: o[:, 0],
        metrics=[lambda o, t: t],
        optimizer=optax.sgd(1.0),
        epochs=1,
        batch_size=batch_size,
    )
    sizes = {1: [1] * 10, 7: [3] * 3 + [7] * 7}.get(batch_size, [10] * 10)
    assert_close(np.sort(-1 / run.model.params["w"][:, 0]), sizes)
    assert_close(run.history["<lambda>"], [4.5])


def test_the_default_recipe_learns_from_little_data():
    run = jn.fit(jn.blocks.mlp([16, 3]), X[:10], Y[:10], loss=CE, batch_size=1024)
    assert (run.model(X[:10]).argmax(axis=1) == Y[:10]).all()
    assert run.history["loss"][-1] < 0.01


def test_batch_norm_trains_with_one_row_left_over():
    x, y = 3 * np.eye(3)[np.r_[np.arange(32) % 2, 2]], np.r_[np.arange(32) % 2, 2]
    net = jn.Sequential(jn.Dense(8), jn.BatchNorm(), jn.ReLU(), jn.Dense(3))
    run = jn.fit(net, x, y, loss=CE, batch_size=32, epochs=200, shuffle=False)
    assert (run.model(x).argmax(axis=1) == y).all()


def test_sample_weights_hold_in_batches_of_one():
    run = jn.fit(
        jn.Dense(1),
        np.zeros((3, 1)),
        [0, 1, np.nan],
        loss=MSE,
        sample_weight=[1, 3, 0],
        batch_size=1,
        optimizer=optax.sgd(0.002),
        epochs=1500,
    )
    assert run.model.params["b"][0] == pytest.approx(0.75, abs=0.01)


def test_several_inputs_and_outputs():
    net = jn.Graph(
        [
            jn.Node("both", jn.Concatenate(), ("left", "right")),
            jn.Node("kind", jn.Dense(3), "both"),
            jn.Node("size", jn.Dense(1), "both"),
        ],
        inputs=("left", "right"),
        outputs=("kind", "size"),
    )
    x, y = {"left": jnp.asarray(X[:, :1]), "right": X[:, 1:]}, {"kind": Y, "size": X.sum(axis=1)}
    scoring = {
        "loss": {"kind": CE, "size": 0.5 * MSE},
        "metrics": {"kind": [jn.metrics.accuracy]},
        "class_weight": {"kind": {0: 2}},
    }
    run = jn.fit(net, x, y, validation=(x, y), optimizer=optax.adam(0.05), epochs=300, **scoring)
    history = pd.DataFrame(run.history)
    assert_close(history["loss"].values, (history["kind/loss"] + history["size/loss"]).values)
    assert history["val_size/loss"].iloc[-1] < 1e-4 < 0.75 < history["val_kind/accuracy"].iloc[-1]
    assert_close(jn.evaluate(run.model, x, y, **scoring)["loss"], history["val_loss"].iloc[-1])


OVERFITTING = {
    "loss": CE,
    "optimizer": optax.adam(0.03),
    "batch_size": 16,
    "validation": 0.3,
    "epochs": 60,
    "patience": 5,
}


@pytest.mark.slow
def test_one_seed_gives_one_result_however_the_steps_are_grouped(monkeypatch):
    whole = jn.fit(noisy_net(), X, Y, **OVERFITTING)
    assert whole.stopped == "patience"
    assert_same_run(jn.fit(noisy_net(), X, Y, callbacks=[jn.Every(repr, steps=3)], **OVERFITTING), whole)
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 0)
    monkeypatch.setattr(loop, "_FIRST_CHUNK_FLOPS", 0)
    assert_same_run(jn.fit(noisy_net(), X, Y, **OVERFITTING), whole)
    assert jn.fit(noisy_net(), X, Y, seed=1, **OVERFITTING).history["loss"][0] != whole.history["loss"][0]
    monkeypatch.setattr(plan, "_SHORT_EPOCH_FLOPS", 0)  # validate from the host, as for large data
    assert_same_run(jn.fit(noisy_net(), X, Y, **OVERFITTING), whole, 1e-6)


def test_early_stopping_returns_the_best_weights():
    stopped = jn.fit(noisy_net(), X, Y, **OVERFITTING)
    assert stopped.epochs == stopped.best_epoch + 6
    ran_out = jn.fit(noisy_net(), X, Y, **OVERFITTING | {"epochs": stopped.best_epoch + 4})
    assert (ran_out.stopped, ran_out.best_epoch) == ("epochs", stopped.best_epoch)
    for run in stopped, ran_out:
        held = run.validation_rows
        assert_close(jn.evaluate(run.model, X[held], Y[held], loss=CE)["loss"], run.history["val_loss"].min())


def test_every_class_is_on_both_sides_of_the_split():
    y = np.repeat([0, 1, 2], [84, 4, 2])
    run = jn.fit(NET, X, y, loss=CE, validation=0.1, epochs=1)
    assert set(y[run.rows]) == set(y[run.validation_rows]) == {0, 1, 2}
    assert sorted([*run.rows, *run.validation_rows]) == list(range(90))


def test_stopping_by_tolerance_and_by_time():
    options = {"loss": CE, "optimizer": optax.sgd(0.1), "epochs": 10**7}
    run = jn.fit(NET, X, Y, tolerance=1e-3, patience=3, **options)
    gains = -np.diff(run.history["loss"])
    assert (run.stopped, list(gains[-4:] < 1e-3)) == ("patience", [False, True, True, True])
    run = jn.fit(NET, X, Y, max_time=0, **options)
    assert (run.stopped, 0 < run.epochs < 10**7) == ("time", True)


def test_callbacks_see_the_model_and_can_stop():
    seen, options = [], {"loss": CE, "optimizer": optax.sgd(0.1), "batch_size": 32}
    run = jn.fit(
        NET,
        X,
        Y,
        epochs=20,
        callbacks=[jn.Every(seen.append, epochs=3), lambda run: run.epochs == 7],
        **options,
    )
    assert ([r.epochs for r in seen], run.epochs, run.stopped) == ([3, 6], 7, "callback")
    assert_close(seen[0].model.params, jn.fit(NET, X, Y, epochs=3, **options).model.params, 0)


def test_an_interruption_returns_the_work_so_far_and_spares_the_callers_arrays(caplog):
    model, x = initial(NET, X), jnp.asarray(X)
    before = jax.tree.map(np.array, model.params)
    interrupt = jn.Every(lambda run: os.kill(os.getpid(), signal.SIGINT), epochs=4)
    run = jn.fit(model, x, Y, loss=CE, optimizer=optax.sgd(0.1), epochs=10**6, callbacks=[interrupt])
    assert (run.stopped, run.epochs) == ("interrupted", 4)
    assert "Interrupted after 4 steps" in caplog.text
    assert_close(
        run.model.params, jn.fit(model, x, Y, loss=CE, optimizer=optax.sgd(0.1), epochs=4).model.params, 0
    )
    assert_close((model.params, x), (before, X), 0)


def test_an_error_carries_the_work_so_far():
    with pytest.raises(ZeroDivisionError) as caught:
        jn.fit(
            NET,
            X,
            Y,
            loss=CE,
            optimizer=optax.sgd(0.1),
            epochs=5,
            callbacks=[lambda run: 1 / (run.epochs - 2)],
        )
    assert (caught.value.run.epochs, caught.value.run.stopped) == (2, "error")


def test_the_progress_bar_shows_only_on_a_terminal(monkeypatch):
    for terminal in True, False:
        monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
        screen.isatty = lambda terminal=terminal: terminal
        jn.fit(NET, X, Y, loss=CE, optimizer=optax.sgd(0.1), epochs=5)
        assert ("5.0/5 epochs" in screen.getvalue()) if terminal else not screen.getvalue()


def test_an_equal_fit_compiles_nothing():
    def train(epochs):
        return jn.fit(noisy_net(), X, Y, loss=CE, optimizer=optax.adam(1e-3), validation=0.2, epochs=epochs)

    train(2)
    with compilations() as seen:
        train(2), train(5000)
    assert not seen


@pytest.mark.slow
def test_code_that_reads_a_changed_variable_is_not_mistaken_for_the_old():
    box = {}

    def loss(outputs, targets):
        return box["scale"] * jax.nn.relu(CE(outputs, targets))

    optimizer, moves = optax.sgd(lambda _: box["rate"]), []
    for box["scale"], box["rate"] in (1, 0.1), (2, 0.1), (1, 0.3):
        run = jn.fit(NET, X, Y, loss=loss, optimizer=optimizer, epochs=1)
        moves.append(run.model.params["dense_1"]["b"])
        assert_close(
            jn.evaluate(run.model, X, Y, loss=loss)["loss"], box["scale"] * CE(run.model(X), Y).mean()
        )
    assert_close(moves[1:], [2 * moves[0], 3 * moves[0]])
    with compilations() as seen:
        jn.fit(NET, X, Y, loss=loss, optimizer=optimizer, epochs=1)
    assert not seen


def test_the_program_does_not_grow_with_the_rows(monkeypatch):
    with lowered(monkeypatch) as texts:
        for rows in 1000, 1_000_000:
            x, y = np.zeros((rows, 1)), np.zeros(rows, int)
            jn.fit(jn.Dense(5), x, y, loss=CE, optimizer=optax.sgd(0.1), batch_size=100, max_time=0)
    sizes = [text.count("\n") for text in texts]
    assert len(sizes) == 4  # for each size, the start and the loop
    assert sizes[:2] == sizes[2:]


def test_weight_decay_spares_biases_and_scales():
    model = initial(jn.Sequential(jn.Dense(3), jn.LayerNorm()), X)
    model = jn.Model(model.net, jax.tree.map(jnp.ones_like, model.params), {})
    options = {"loss": 0 * MSE, "epochs": 20}
    lone = jn.fit(model, X, X[:, :3], optimizer=jn.Recipe(0.1, weight_decay=0.5), **options)
    many = jn.fit_many(model, X, X[:, :3], grid={"learning_rate": [0.1], "weight_decay": [0, 0.5]}, **options)
    assert_close(many[0].model.params, model.params, 0)
    for params in lone.model.params, many[1].model.params:
        assert params["dense_0"]["w"].max() < 0.7
        assert_close(
            (params["dense_0"]["b"], params["layernorm_0"]), (np.ones(3), model.params["layernorm_0"]), 0
        )


@pytest.mark.slow
def test_frozen_parts_stay_bit_identical():
    model = jn.fit(jn.Sequential(body=noisy_net(), head=jn.Dense(3)), X, Y, loss=CE, epochs=3).model
    options = {"loss": CE, "optimizer": optax.adamw(0.1, weight_decay=0.5), "epochs": 2}
    tuned = jn.fit(model, X, Y, freeze="body", **options).model
    assert_close((tuned.params["body"], tuned.state), (model.params["body"], model.state), 0)
    assert not np.allclose(tuned.params["head"]["w"], model.params["head"]["w"])
    with pytest.raises(ValueError, match=r"matches no parameter\. Did you mean 'body'"):
        jn.fit(model, X, Y, freeze=["head", "bdoy"], **options)
    with pytest.raises(ValueError, match="every parameter is frozen"):
        jn.fit(model, X, Y, freeze="*", **options)


def test_frozen_batch_norm_uses_its_statistics():
    model = initial(jn.Sequential(jn.BatchNorm(), jn.Dense(3)), X)
    run = jn.fit(model, X + 5, Y, loss=CE, freeze="batch*", optimizer=optax.sgd(0.1), epochs=1)
    assert_close(run.history["loss"][0], CE(model(X + 5), Y).mean())


def test_divergence_names_the_step_and_keeps_the_last_good_weights():
    """The weight doubles in every step, and exp(128) is past float32."""
    net = jn.Sequential(jn.Dense(1, bias=False), jn.Function(jnp.exp))
    start, doubling = (
        jn.Model(net, {"dense_0": {"w": jnp.ones((1, 1))}}, {}),
        optax.stateless(lambda _, params: params),
    )
    for callbacks in [], [do_nothing]:
        with pytest.raises(jn.DivergenceError, match=r"in step 8: node 'function_0' is the first") as caught:
            jn.fit(
                start,
                np.ones((1, 1)),
                np.ones(1),
                loss=jn.losses.absolute_error,
                optimizer=doubling,
                epochs=10**7,
                callbacks=callbacks,
            )
        run = caught.value.run
        assert (run.stopped, run.steps, run.model.params["dense_0"]["w"].item()) == ("diverged", 6, 64)
        assert np.isfinite(run.history["loss"]).all()


def do_nothing(run):
    """As a callback, it makes every epoch a chunk of its own."""


def test_weights_that_go_bad_without_the_loss_showing_it():
    net = jn.Sequential(jn.Dense(1, bias=False), jn.Tanh())
    start, growing = (
        jn.Model(net, {"dense_0": {"w": jnp.ones((1, 1))}}, {}),
        optax.stateless(lambda _, params: params),
    )
    with pytest.raises(jn.DivergenceError, match="step 128 left 'dense_0/w' not finite") as caught:
        jn.fit(start, np.ones((1, 1)), np.ones(1), loss=MSE, optimizer=growing, epochs=1000)
    assert caught.value.run.model.params["dense_0"]["w"].item() == 2.0**127


def spoiled(array, value):
    array = np.array(array, float)
    array[17] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": spoiled(X, np.nan)}, r"x, row 17, position \(0\), holds nan"),
        ({"x": spoiled(X, 1e60)}, r"row 17.*finite in float32"),
        ({"y": spoiled(Y, np.inf)}, "y, row 17, holds inf"),
        ({"validation": (spoiled(X, -np.inf), Y)}, "validation x, row 17"),
        ({"validation": (X, spoiled(Y, 3))}, "validation y, row 17"),
        ({"sample_weight": spoiled(Y, -1)}, "sample_weight, row 17.*negative"),
        ({"sample_weight": np.zeros(90)}, "every weight is 0"),
        ({"x": X[:0], "y": Y[:0]}, "empty"),
        ({"y": Y[:-1]}, "x has 90, y has 89. Row 89"),
        ({"y": Y.astype(str)}, "Encode text"),
        ({"y": None}, "y is missing"),
        ({"x": [[1.0], [1.0, 2.0]]}, "unequal length"),
        ({"x": X[:, 0]}, r"x\[:, None\]"),
        ({"y": X[:, :2]}, r"labels of shape \(90,\)"),
        ({"y": np.ones((90, 3))}, "sum to 1"),
        ({"validation": 1.5}, "between 0 and 1"),
        ({"epochs": 0}, "epochs must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"seed": 2**32}, "seed must be"),
        ({"optimizer": optax.adam}, "optax.adam\\(1e-3\\)"),
        ({"loss": "cross_entropy"}, "jn.losses.cross_entropy"),
        ({"backprop": "auto"}, "backprop must be"),
    ],
)
def test_bad_input_is_refused_before_compiling(change, message):
    initial(NET, X)
    with compilations() as seen, pytest.raises((ValueError, TypeError), match=message):
        jn.fit(NET, **{"x": X, "y": Y, "loss": CE} | change)
    assert not seen


def test_accumulated_gradients_equal_the_whole_batchs():
    x, y = np.random.default_rng(0).normal(size=(2, 23, 5, 3))
    mask, weights = np.arange(5) < np.arange(23)[:, None] % 6, np.arange(23.0)
    options = {
        "loss": MSE,
        "optimizer": optax.sgd(0.1),
        "epochs": 2,
        "batch_size": 10,
        "mask": mask,
        "sample_weight": weights,
    }
    assert_same_run(jn.fit(NET, x, y, accumulate=3, **options), jn.fit(NET, x, y, **options), 1e-5)


@pytest.mark.slow
def test_weights_and_a_mask_give_the_weighted_mean_over_real_positions():
    x, y = np.random.default_rng(0).normal(size=(2, 4, 5, 3))
    mask, weights, model = np.arange(5) < np.arange(1, 5)[:, None], np.array([5, 1, 0, 2.0]), initial(NET, x)
    x[~mask] = y[~mask] = np.nan
    (value, _), grads = jn.value_and_grad(NET, MSE)(
        model.params, {}, x[mask], y[mask], sample_weight=np.repeat(weights, range(1, 5))
    )
    run = jn.fit(model, x, y, loss=MSE, mask=mask, sample_weight=weights, optimizer=optax.sgd(1.0), epochs=1)
    assert_close(
        (run.history["loss"][0], run.model.params), (value, jax.tree.map(jnp.subtract, model.params, grads))
    )


@pytest.mark.parametrize("path", ["manual", "autodiff"])
def test_bfloat16_keeps_float32_weights(path):
    options = {"loss": CE, "optimizer": optax.sgd(0.1), "epochs": 5, "backprop": path}
    narrow, full = jn.fit(NET, X, Y, precision="bfloat16", **options), jn.fit(NET, X, Y, **options)
    assert {leaf.dtype for leaf in jax.tree.leaves(narrow.model)} == {np.dtype("float32")}
    assert 1e-6 < abs(narrow.history["loss"] - full.history["loss"]).max() < 1e-2


@pytest.mark.slow
def test_optimizers_share_a_program_only_if_they_are_equal():
    x, y = blobs(12)
    rate = [0.1]

    def weights(optimizer):
        return jn.fit(jn.Dense(3), x, y, loss=CE, optimizer=optimizer, epochs=2).model.params["w"].tobytes()

    mine = optax.sgd(lambda step: rate[0])
    different = [
        optax.sgd(0.3),
        optax.sgd(0.3, 0.5),
        optax.sgd(0.3, 0.5, True),
        jn.Recipe(),
        jn.Recipe(0.1),
        mine,
    ]
    found = [*map(weights, different)]
    rate[0] = 0.2
    assert len({*found, weights(mine)}) == 7


@pytest.mark.slow
def test_a_batch_that_the_optimizer_skips_is_no_divergence():
    def loss(outputs, targets):
        return CE(outputs, jnp.abs(targets)) * jnp.where(targets < 0, jnp.nan, 1)

    y, options = (
        np.where(np.arange(90) == 40, -1, Y),
        {"loss": loss, "batch_size": 30, "shuffle": False, "epochs": 2},
    )
    net, kept = jn.Sequential(jn.BatchNorm(), jn.Dense(3)), np.r_[0:30, 60:90]
    skipping = jn.fit(net, X, y, optimizer=optax.apply_if_finite(optax.sgd(0.1), 5), **options)
    clean = jn.fit(net, X[kept], y[kept], optimizer=optax.sgd(0.1), **options)
    assert_close((skipping.model, skipping.history), (clean.model, clean.history))


def test_repeated_calls_draw_anew_and_still_repeat():
    x, y = np.ones((1, 16)), np.ones(1)
    start = model = initial(jn.Sequential(jn.Dropout(0.5), jn.Dense(1)), x)
    options = {"loss": MSE, "optimizer": optax.sgd(0.001), "epochs": 1}
    for _ in range(20):
        before, model = model, jn.fit(model, x, y, **options).model
    assert (model.params["dense_0"]["w"] != start.params["dense_0"]["w"]).all()
    assert_close(jn.fit(before, x, y, **options).model, model, 0)


def test_a_short_run_gets_true_batch_statistics():
    x = np.random.default_rng(0).normal(100, size=(640, 2))
    run = jn.fit(
        jn.Sequential(jn.BatchNorm(), jn.Dense(1)),
        x,
        x[:, 0],
        loss=MSE,
        optimizer=optax.sgd(0.0),
        batch_size=32,
        epochs=1,
    )
    outputs = jn.cut(run.model, "batchnorm_0")(x)
    assert_close([outputs.mean(), outputs.std()], [0, 1], 0.1)


@pytest.mark.parametrize("path", ["manual", "autodiff"])
def test_bfloat16_sums_an_embeddings_gradient_in_float32(path):
    model = jn.Model(jn.Embedding(2, 1), {"w": jnp.zeros((2, 1))}, {})
    options = {
        "optimizer": optax.sgd(1.0),
        "epochs": 1,
        "batch_size": None,
        "precision": "bfloat16",
        "backprop": path,
    }
    assert_close(
        jn.fit(model, np.zeros(8192, int), np.ones(8192), loss=MSE, **options).model.params["w"], [[2], [0]]
    )


def test_augment_gets_weights_as_an_array_and_cannot_lose_them():
    options, seen = {"loss": CE, "optimizer": optax.sgd(0.1), "epochs": 2, "class_weight": {0: 9}}, []

    def forgetful(key, batch):
        seen.append(batch.sample_weight.ndim)
        return jn.Batch(batch.x, batch.y)

    assert_same_run(jn.fit(NET, X, Y, augment=forgetful, **options), jn.fit(NET, X, Y, **options), 1e-6)
    assert set(seen) == {1}
    with pytest.raises(ValueError, match="returns no sample_weight"):
        jn.fit(NET, X, Y, augment=lambda key, batch: jn.Batch(batch.x[::-1], batch.y[::-1]), **options)


@pytest.mark.parametrize(
    ("answer", "epochs"), [(jnp.array(True), 1), (np.array([True]), 1), (jnp.array(False), 3), (0.7, 3)]
)
def test_a_callback_stops_with_any_kind_of_true(answer, epochs):
    assert (
        jn.fit(NET, X, Y, loss=CE, optimizer=optax.sgd(0.1), epochs=3, callbacks=[lambda _: answer]).epochs
        == epochs
    )


def test_frames_are_read_by_the_names_of_their_columns(tmp_path):
    frame, options = (
        pd.DataFrame(X, columns=[*"abcd"]),
        {"loss": CE, "optimizer": optax.sgd(0.1), "epochs": 2},
    )
    turned = frame[[*"dbca"]].assign(note="ignored")
    run = jn.fit(NET, frame, Y, validation=(turned, Y), **options)
    assert_same_run(run, jn.fit(NET, X, Y, validation=(X, Y), **options))
    jn.save(tmp_path / "model", run.model)
    for other in turned, pl.DataFrame(turned.to_dict("list")), pa.Table.from_pandas(turned):
        assert_close(jn.load(tmp_path / "model")(other), run.model(X))
    assert_close(jn.evaluate(run.model, turned, Y, loss=CE)["loss"], run.history["val_loss"][-1])
    with pytest.raises(jn.DataError, match="lacks the column 'c'"):
        run.model(turned.rename(columns={"c": "C"}))


def test_dummies_and_nullable_columns_are_numbers_and_sparse_matrices_are_named():
    frame = pd.get_dummies(pd.DataFrame({"size": pd.array([1, 2, 3], "Int64"), "kind": [*"aba"]}))
    model = jn.Model(jn.Standardize(), {}, {})
    assert_close(model(frame), [[1, 1, 0], [2, 0, 1], [3, 1, 0]])
    frame.loc[1, "size"] = pd.NA
    with pytest.raises(jn.DataError, match="x, row 1, holds <NA>"):
        model(frame)
    with pytest.raises(jn.DataError, match=r"sparse matrix.*x\.toarray\(\)"):
        model(OneHotEncoder().fit_transform(Y[:, None]))


def test_the_share_held_out_holds_for_tiny_classes():
    run = jn.fit(jn.Dense(100), np.zeros((200, 1)), np.arange(200) // 2, loss=CE, validation=0.05, epochs=1)
    assert (len(run.validation_rows), len(set(run.rows // 2))) == (10, 100)


@pytest.mark.parametrize("size", [1e-40, 1e38])
@pytest.mark.slow
def test_only_the_ratios_of_weights_matter(size):
    weights, options = 1.0 + Y, {"loss": CE, "optimizer": optax.sgd(0.1), "epochs": 2, "validation": 0.2}
    run = jn.fit(NET, X, Y, sample_weight=weights, **options)
    assert_same_run(jn.fit(NET, X, Y, sample_weight=size * weights, **options), run, 1e-5)
    step = jn.value_and_grad(NET, CE)
    assert_close(*(step(run.model.params, {}, X, Y, sample_weight=k * weights) for k in (1, size)))


@pytest.mark.parametrize("path", ["manual", "autodiff"])
def test_bfloat16_stores_large_activations_narrow(path):
    net, x = jn.blocks.mlp([256] * 4, activation=jn.Tanh()), jax.ShapeDtypeStruct((4096, 256), np.float32)
    params, _ = jax.eval_shape(net.init, jax.random.key(0), x)

    def kept_types(net):
        def cache(params, x):
            if path == "manual":
                return net.run(params, {}, x, jn.Context()).cache.caches
            return jax.vjp(lambda params: net.apply(params, {}, x)[0], params)[1]

        return {a.dtype.name for a in jax.tree.leaves(jax.eval_shape(cache, params, x)) if a.size >= x.size}

    assert kept_types(net) == {"float32"}
    assert kept_types(mixed(net, frozenset(), path == "manual")) == {"bfloat16"}
