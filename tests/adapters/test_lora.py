import jax
import numpy as np
import optax
import pytest
from catalogue.case import normal
from helpers import MSE, assert_close, initial
from layers.test_sequences import model_of
from safetensors.numpy import load_file

import jaxnet as jn
from jaxnet.core import paths
from jaxnet.training import recipe

X = np.float32(normal(4, 3, 4))
NET = jn.Graph(
    [
        jn.Node(
            "block", jn.Remat(jn.Residual(attention=jn.Attention(2, kv_heads=1), dense=jn.Dense(4))), "x"
        ),
        jn.Node("again", jn.Dense(4), "block", shares="block/dense"),
        jn.Node("norm", jn.LayerNorm(), "again"),
    ]
)
PATTERNS = ["*/query", "*/value", "*/dense"]


@pytest.fixture(scope="module")
def base():
    return model_of(NET, X)


@pytest.fixture(scope="module")
def tuned(base):
    model = jn.lora(base, PATTERNS, rank=2, alpha=6)
    options = {"optimizer": optax.adam(0.05), "trainable": "*lora*", "epochs": 5}
    return jn.fit(model, X, X[::-1], loss=MSE, **options).model


def test_adapters_change_nothing_at_first(base):
    model = jn.lora(base, PATTERNS, rank=2)
    assert paths.flatten(model.params).keys() - paths.flatten(base.params).keys() == {
        f"block/{node}/lora_{part}"
        for node in ("attention/query", "attention/value", "dense")
        for part in "ab"
    }
    assert_close(model(X), base(X), 1e-6)


def test_only_adapters_train_and_they_merge_back(base, tuned):
    before, after, merged = paths.flatten(base.params), paths.flatten(tuned.params), jn.merge_lora(tuned)
    assert_close({path: after[path] for path in before}, before, 0)
    assert abs(tuned(X) - base(X)).max() > 0.05
    assert merged.net == NET
    assert_close(merged(X), tuned(X))
    own = tuned.params["block"]["attention"]["value"]
    assert_close(
        merged.params["block"]["attention"]["value"]["w"], own["w"] + 3 * own["lora_a"] @ own["lora_b"]
    )


def test_the_default_recipe_is_gentle_on_the_weights_beside_an_adapter(monkeypatch):
    monkeypatch.setattr(recipe, "_TUNING_WEIGHTS", 0.01)  # so that this counts as a large model
    model = jn.lora(jax.tree.map(lambda a: a + 0.1 * normal(*a.shape), model_of(jn.blocks.mlp([4]), X)), "*")
    before, after = model.params["dense_0"], jn.fit(model, X, X, loss=MSE, epochs=4).model.params["dense_0"]
    moved = {name: abs(after[name] - before[name]).max() for name in before}
    assert max(moved["w"], moved["b"]) < 2e-4 < 1e-3 < moved["lora_b"]


def test_adapters_save_alone(base, tuned, tmp_path):
    jn.save_lora(tmp_path / "adapters", tuned, base)
    loaded = jn.load_lora(tmp_path / "adapters", base)
    assert loaded.net == tuned.net
    assert_close(loaded.params, tuned.params, 0)
    with pytest.raises(jn.FileError, match="holds no net"):
        jn.load(tmp_path / "adapters")
    with pytest.raises(
        jn.FileError, match="does not fit this model: there is no dense layer 'block/attention/query'"
    ):
        jn.load_lora(tmp_path / "adapters", model_of(jn.Dense(4), X))


def test_whatever_else_was_trained_is_saved_with_the_adapters(tmp_path):
    base = initial(jn.Sequential(body=jn.Dense(4), norm=jn.BatchNorm(), head=jn.Dense(4)), X)
    options = {"optimizer": optax.adam(0.05), "freeze": "body/[wb]", "epochs": 2}
    tuned = jn.fit(jn.lora(base, "body", rank=1), X, X[::-1], loss=MSE, **options).model
    jn.save_lora(tmp_path / "adapters", tuned, base)
    assert_close(paths.flatten(jn.load_lora(tmp_path / "adapters", base)), paths.flatten(tuned), 0)
    assert not [name for name in load_file(tmp_path / "adapters") if "body" in name]
    other = jn.replace(base, "head", jn.Dense(2), X)
    with pytest.raises(ValueError, match="do not have the same 'params/head/b'"):
        jn.save_lora(tmp_path / "adapters", tuned, other)
    with pytest.raises(jn.FileError, match="there is no array 'params/head/b' of shape"):
        jn.load_lora(tmp_path / "adapters", other)


def test_a_lone_layer():
    base = model_of(jn.Dense(2), X)
    model = jax.tree.map(lambda a: a + 0.1, jn.lora(base, "*", rank=1))
    assert_close(jn.merge_lora(model)(X), model(X))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("*/quarry", "matches no parameter"),
        ("norm", "matches no fully connected"),
        ("*/query", "has an adapter already"),
    ],
)
def test_patterns_that_make_no_sense(base, pattern, message):
    with pytest.raises(ValueError, match=message):
        jn.lora(jn.lora(base, "*/query"), pattern)
