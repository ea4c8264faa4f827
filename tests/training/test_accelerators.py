"""The loop as it runs off the CPU and for large models, shown on CPU devices and by lowering."""

import os
import re
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import CE, MSE, assert_close, assert_same_run, blobs, initial, lowered, noisy_net

import jaxnet as jn
from jaxnet.runtime.device import on_cpu
from jaxnet.training import compiled, plan

X, Y = blobs(91)
OPTIONS = {
    "loss": CE,
    "optimizer": optax.adam(0.03),
    "batch_size": 8,
    "validation": 0.2,
    "patience": 3,
    "epochs": 12,
}
STREAM = {"x": [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 91, 8)], "y": None, "validation": (X, Y)}


@pytest.mark.parametrize(
    "changes", [{}, {"validation": None, "patience": None}, STREAM], ids=["validated", "plain", "stream"]
)
@pytest.mark.slow
def test_an_accelerators_loop_gives_the_same_run(changes, monkeypatch):
    arguments = {"net": noisy_net(), "x": X, "y": Y} | OPTIONS | changes
    expected = jn.fit(**arguments)
    monkeypatch.setattr(compiled, "on_cpu", lambda: False)
    assert_same_run(jn.fit(**arguments), expected, 1e-4)
    if not changes:
        assert_same_run(jn.fit_many(seeds=[1, 0], group_size=2, **arguments)[1], expected, 1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerators_loops_have_fixed_lengths(platform, monkeypatch):
    """XLA waits for the host after each pass of a loop whose length it does not know."""

    def open_loops(texts):
        limits = [
            limit
            for text in texts
            for limit in re.findall(r"cond \{\n(.*?)stablehlo.return", text, re.DOTALL)
        ]
        assert limits
        return [limit for limit in limits if "stablehlo.constant" not in limit]

    for off_the_cpu in False, True:
        monkeypatch.setattr(compiled, "on_cpu", lambda off=off_the_cpu: not off)
        with lowered(monkeypatch, platform) as texts:
            jn.fit(jn.Dense(3), X, Y, **OPTIONS | {"epochs": 1})
        assert bool(open_loops(texts)) != off_the_cpu


@pytest.fixture
def large(monkeypatch):
    """Every model counts as so large that the loop overwrites its weights."""
    monkeypatch.setattr(plan, "_LARGE_BYTES", 0)


@pytest.mark.slow
def test_a_large_model_trains_alike_and_spares_the_callers_arrays(request):
    model, seen = initial(noisy_net(), X), []
    expected, before = jn.fit(model, X, Y, **OPTIONS), jax.tree.map(np.array, model)
    request.getfixturevalue("large")
    assert_same_run(jn.fit(model, X, Y, callbacks=[seen.append], **OPTIONS), expected, 1e-5)
    assert_close((model, seen[expected.best_epoch].model), (before, expected.model))


def test_a_large_model_is_whole_after_ctrl_c_in_the_middle_of_a_chunk(large):
    def batches():
        for index, batch in enumerate(STREAM["x"]):
            if index == 4 and next(passes) == 2:
                os.kill(os.getpid(), signal.SIGINT)
            yield batch

    passes, options = iter(range(99)), {"loss": CE, "optimizer": optax.adam(0.03)}
    run = jn.fit(noisy_net(), batches, epochs=9, **options)
    assert (run.stopped, run.epochs) == ("interrupted", 2)
    assert_close(run.model, jn.fit(noisy_net(), STREAM["x"], epochs=2, **options).model, 0)


def test_a_large_model_that_diverges_keeps_good_weights(large):
    options = {"loss": MSE, "optimizer": optax.sgd(3.0), "callbacks": [lambda run: None]}
    with pytest.raises(jn.DivergenceError, match="not finite in step") as caught:
        jn.fit(jn.Dense(1), X, Y, epochs=1000, **options)
    run = caught.value.run
    assert np.isfinite(jn.evaluate(run.model, X, Y, loss=MSE)["loss"])
    assert_close(run.model, jn.fit(jn.Dense(1), X, Y, epochs=run.steps, **options).model, 0)


@pytest.mark.slow
def test_arrays_stay_where_they_were_put():
    device, options = jax.devices()[1], {"loss": CE, "epochs": 1}
    model = jn.fit(noisy_net(), X, Y, devices=[device], **options).model
    outputs = model(jax.device_put(blobs(5000)[0], device))
    for tree in model, jn.fit(model, X, Y, **options).model, outputs:
        assert {d for leaf in jax.tree.leaves(tree) for d in leaf.devices()} == {device}
    assert_close(outputs, model(blobs(5000)[0]))
    with pytest.raises(jn.DataError, match="row 2, position"):
        model(jax.device_put(X, device).at[2, 1].set(jnp.nan))


def test_the_default_device_decides_on_a_cpus_fast_paths():
    assert on_cpu()
    with jax.default_device("tpu"):
        assert not on_cpu()


def test_each_device_is_sent_only_its_rows_of_a_stream(monkeypatch):
    shapes, advance = set(), compiled.Compiled.advance

    def noting(self, state, chunk):
        shapes.update(shard.data.shape[1:] for shard in chunk.data.x.addressable_shards)
        return advance(self, state, chunk)

    monkeypatch.setattr(compiled.Compiled, "advance", noting)
    jn.fit(jn.Dense(3), STREAM["x"], loss=CE, epochs=1, devices=3)
    assert shapes == {(3, 4)}


@pytest.mark.slow
def test_divided_weights_equal_whole_ones_and_resume_on_other_devices(tmp_path):
    net = jn.Sequential(jn.Dense(36, bias=False), jn.BatchNorm(), jn.ReLU(), jn.Dropout(0.2), jn.Dense(3))
    options = OPTIONS | {"patience": None, "epochs": 4}
    first = jn.fit(net, X, Y, devices=3, shard=True, checkpoint=tmp_path, **options | {"epochs": 2})
    for array in jax.tree.leaves((first.model, first.optimizer_state[0].mu)):
        assert array.addressable_shards[0].data.size * 3 == array.size
    assert_close(jn.load(tmp_path / "checkpoint.safetensors")(X), first.model(X))
    resumed = jn.fit(net, X, Y, devices=2, shard=True, checkpoint=tmp_path, **options)
    assert_same_run(resumed, jn.fit(net, X, Y, **options), 1e-4)
    assert not jn.fit(first.model, X, Y, loss=CE, epochs=1).model.params["dense_0"]["w"].is_fully_replicated
