"""Modules of Flax and Equinox, against those libraries' own calls."""

import jax
import numpy as np
import pytest
from catalogue.case import lengths, normal
from helpers import CE, assert_close, blobs, initial

import jaxnet as jn

pytestmark = pytest.mark.slow
X, Y = blobs()


def trained_and_loaded(layer, tmp_path):
    net = jn.Sequential(body=layer, head=jn.Dense(3))
    assert jn.check_gradients(net, X[:4]).ok
    run = jn.fit(net, X, Y, loss=CE, epochs=60)
    assert run.history["loss"][-1] < 0.7 * run.history["loss"][0]
    jn.save(tmp_path / "model", run.model)
    model = jn.load(tmp_path / "model", custom=[layer.make])
    assert_close(model(X), run.model(X), 0)
    return jn.cut(model, "body")


def test_flax(tmp_path):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train)(nn.Dense(16)(x))
            return nn.Dropout(0.1, deterministic=not train)(nn.tanh(x))

    def block():
        return Block()

    model = trained_and_loaded(jn.from_flax(block), tmp_path)
    variables = {"params": model.params["body"], **model.state["body"]}
    assert variables["batch_stats"]["BatchNorm_0"]["mean"].all()
    assert_close(model(X), Block().apply(variables, X, train=False))
    with pytest.raises(TypeError, match="function that makes"):
        jn.from_flax(Block())

    x, mask = normal(2, 5, 4), lengths(5, 2, total=5)
    with pytest.raises(jn.ShapeError, match="mixes positions"):
        initial(jn.from_flax(lambda: nn.Conv(2, (3,))), x)(x, mask=mask)


def test_equinox(tmp_path):
    eqx = pytest.importorskip("equinox")

    def block(key):
        return eqx.nn.Sequential([eqx.nn.MLP(4, 16, 8, 1, jax.nn.tanh, key=key), eqx.nn.Dropout(0.1)])

    layer, key = jn.from_equinox(block), jax.random.key(3)
    params, state = layer.init(key, X)
    assert_close(layer.apply(params, state, X)[0], jax.vmap(eqx.nn.inference_mode(block(key)))(X))
    dropped = np.asarray(layer.apply(params, state, X, train=True, key=key)[0]) == 0
    assert 0.05 < dropped.mean() < 0.15 and (dropped != dropped[0]).any()
    trained_and_loaded(layer, tmp_path)
    with pytest.raises(TypeError, match="BatchNorm"):
        jn.from_equinox(lambda key: eqx.nn.BatchNorm(4, "rows", mode="batch")).init(key, X)
