"""Data that does not sit in memory, and augmentation."""

import jax
import numpy as np
import optax
import pytest
from helpers import CE, assert_close, assert_same_run, blobs, initial, noisy_net

import jaxnet as jn

X, Y = blobs()
NET = jn.blocks.mlp([8, 3])
OPTIONS = {"loss": CE, "optimizer": optax.adam(0.03), "epochs": 4}


def batches():
    return ((X[start : start + 32], Y[start : start + 32]) for start in range(0, 90, 32))


def reusing_one_buffer():
    buffer = np.empty((32, 4), np.float32)
    for x, y in batches():
        buffer[: len(x)] = x
        yield {"x": buffer[: len(x)], "y": y}


@pytest.mark.slow
def test_a_memory_map_equals_the_array(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped, options = (
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        OPTIONS | {"batch_size": 16, "validation": 0.2, "patience": 2},
    )
    lone = jn.fit(noisy_net(), X, Y, **options)
    assert_same_run(jn.fit(noisy_net(), mapped, Y, **options), lone, 1e-5)
    assert_same_run(jn.fit_many(noisy_net(), mapped, Y, seeds=[1, 0], group_size=2, **options)[1], lone, 1e-5)
    assert_close(lone.model(mapped), lone.model(X), 0)


@pytest.mark.parametrize(
    "source", [batches, list(batches()), reusing_one_buffer], ids=["function", "list", "reused"]
)
@pytest.mark.slow
def test_a_source_of_batches_equals_the_arrays(source):
    options = {"loss": CE, "epochs": 4, "class_weight": None}
    expected = jn.fit(NET, X, Y, batch_size=32, shuffle=False, validation=(X, Y), **options)
    assert_same_run(jn.fit(NET, source, validation=source, **options), expected, 1e-5)
    assert_close(jn.evaluate(expected.model, source, loss=CE)["loss"], expected.history["val_loss"][-1])


def test_members_share_a_source():
    assert_same_run(
        jn.fit_many(NET, batches, seeds=[1, 0], **OPTIONS)[1], jn.fit(NET, batches, **OPTIONS), 1e-5
    )


@pytest.mark.slow
def test_batches_may_change_in_rows_and_length():
    rng = np.random.default_rng(0)
    source = [
        jn.Batch(
            rng.normal(size=(rows, length, 4)),
            rng.integers(3, size=(rows, length)),
            mask=rng.random((rows, length)) < 0.8,
        )
        for rows, length in [(2, 3), (5, 3), (4, 3), (5, 6)]
    ]
    params = initial(NET, source[0].x).params
    for x, y, _, mask in source:
        grads = jn.value_and_grad(NET, CE)(params, {}, x, y, mask=mask)[1]
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
    assert_close(jn.fit(NET, source, loss=CE, optimizer=optax.sgd(0.1), epochs=1).model.params, params)


def test_a_spent_generator_is_an_error():
    assert jn.fit(NET, batches(), **OPTIONS | {"epochs": 1}).steps == 3
    with pytest.raises(jn.DataError, match="spent after one pass"):
        jn.fit(NET, batches(), **OPTIONS)
    hidden = batches()
    with pytest.raises(jn.DataError, match="spent after an earlier pass") as caught:
        jn.fit(NET, lambda: hidden, **OPTIONS)
    assert caught.value.run.epochs == 1


def test_a_bad_batch_is_named():
    with pytest.raises(jn.DataError, match="batch 3: y, row 1, holds 7"):
        jn.fit(NET, [*batches(), (X[:2], [0, 7])], **OPTIONS)
    with pytest.raises(ValueError, match="cannot be split"):
        jn.fit(NET, batches, validation=0.1, **OPTIONS)


def test_augmentation_gets_uint8_and_a_fresh_key_in_training_only():
    images, dtypes = np.full((8, 4), 200, np.uint8), set()

    def jitter(key, batch):
        dtypes.add(batch.x.dtype)
        return batch._replace(x=batch.x + 20 * jax.random.normal(key, batch.x.shape))

    net, y = jn.Sequential(jn.Standardize(std=255), jn.Dense(3)), np.zeros(8, int)
    run = jn.fit(
        net, images, y, loss=CE, optimizer=optax.sgd(0.0), epochs=4, augment=jitter, validation=(images, y)
    )
    assert dtypes == {np.dtype("uint8")}
    assert (len(set(run.history["loss"])), len(set(run.history["val_loss"]))) == (4, 1)
