"""A graph may have no edges, whatever their dtype."""

import jax
import numpy as np
import optax
import pytest
from helpers import MSE, assert_close

import jaxnet as jn


@jn.graph
def net(nodes, edges):
    h = jn.Dense(3)(nodes)
    return jn.Dense(1)(h + jn.SegmentSum()(h[edges[:, 0]], edges[:, 1], h))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int32])
def test_a_graph_without_edges_is_predicted_scored_and_trained(dtype):
    x, y = (np.eye(5), np.zeros((0, 2), dtype)), np.ones((5, 1))
    model = jn.Model(net, *net.init(jax.random.key(0), x))
    outputs = net.apply(model.params, model.state, x)[0]
    loss = MSE(outputs, y).mean()
    assert_close(model(x), outputs)
    assert_close(jn.evaluate(model, x, y, loss=MSE)["loss"], loss)
    run = jn.fit(model, x, y, loss=MSE, optimizer=optax.sgd(0.1), epochs=1)
    assert_close(run.history["loss"][0], loss)


def test_the_edges_may_come_first():
    x = {"edges": np.zeros((0, 2), np.int64), "nodes": np.eye(5)}
    model = jn.Model(net, *net.init(jax.random.key(0), x))
    assert_close(model(x), net.apply(model.params, model.state, x)[0])
