"""Layers for graph data, and small ones, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalogue.case import lengths, normal
from helpers import MSE, assert_close, assert_same_run, initial

import jaxnet as jn

X, KEY = np.float32(normal(3, 5, 4)), jax.random.key(0)
NODES, EDGES = np.float32(normal(6, 3)), np.random.default_rng(0).integers(5, size=(11, 2))


def output(layer, x, **options):
    return layer.apply({}, {}, x, **options)[0]


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (jn.ELU(0.5), np.where(X > 0, X, 0.5 * np.expm1(X))),
        (jn.Softplus(), np.log1p(np.exp(X))),
        (jn.GLU(), X[..., :2] / (1 + np.exp(-X[..., 2:]))),
        (jn.GLU(jn.Function(jnp.sin)), X[..., :2] * np.sin(X[..., 2:])),
        (jn.Transpose((0, 2, 1)), X.swapaxes(1, 2)),
        (jn.Pad(((2, 1),), 7), np.pad(X, [(0, 0), (2, 1), (0, 0)], constant_values=7)),
    ],
    ids=lambda part: type(part).__name__,
)
def test_values(layer, expected):
    assert_close(output(layer, X), expected)


@pytest.mark.parametrize("layer", [jn.Transpose((0, 2, 1)), jn.Pad(((0, 1),))], ids=str)
def test_moving_padded_axes_is_refused(layer):
    with pytest.raises(jn.ShapeError, match="padded axes"):
        output(layer, X, mask=lengths(5, 2, 1, total=5))


@pytest.mark.parametrize(
    "make", [lambda: jn.Transpose((1, 0)), lambda: jn.Pad((1, 1)), lambda: jn.GLU(jn.PReLU())]
)
def test_bad_settings(make):
    with pytest.raises((ValueError, TypeError), match="got"):
        make()


@pytest.mark.parametrize("path", ["manual", "autodiff"])
def test_no_gradient_passes_a_stop(path):
    net = jn.graph(lambda x: jn.Dense(2)(jn.StopGradient()(jn.Dense(2)(x))))
    grads = jn.value_and_grad(net, lambda y: y.sum(), backprop=path)(*net.init(KEY, X), X)[1]
    assert grads["dense_1"]["w"].all() and not grads["dense_0"]["w"].any()


def test_the_gradient_check_holds_stopped_values_fixed():
    block = jn.graph(lambda h: h * jn.StopGradient()(h))
    assert jn.check_gradients(jn.Sequential(jn.Dense(2), jn.Remat(block)), X).ok


@pytest.mark.slow
def test_stochastic_depth_drops_whole_rows_wherever_the_batch_is_cut():
    layer, ones = jn.StochasticDepth(0.25), np.ones((4000, 2, 2), np.float32)
    y = np.asarray(output(layer, ones, train=True, key=KEY))
    assert (y == y[:, :1, :1]).all() and abs(y.mean() - 1) < 0.04 and abs((y == 0).mean() - 0.25) < 0.03
    assert_close(output(layer, ones), ones, 0)
    net, x = jn.Residual(jn.Dense(3), layer), normal(32, 3)
    options = {"loss": MSE, "optimizer": optax.sgd(0.1), "epochs": 2}
    assert_same_run(
        *(jn.fit(net, x, -x, accumulate=microbatches, **options) for microbatches in (1, 4)), 1e-5
    )


@pytest.mark.parametrize("mean", [False, True])
def test_messages_are_a_product_with_the_adjacency_matrix(mean):
    net = jn.graph(lambda nodes, edges: jn.SegmentSum(mean)(nodes[edges[:, 0]], edges[:, 1], nodes))
    adjacency = np.zeros((6, 6))
    np.add.at(adjacency, (EDGES[:, 1], EDGES[:, 0]), 1)
    adjacency /= np.maximum(adjacency.sum(1, keepdims=True), 1) if mean else 1
    assert_close(initial(net, (NODES, EDGES))((NODES, EDGES)), adjacency @ NODES)


def test_rows_that_are_gathered_stay_in_one_batch():
    x = np.float32(normal(3001, 2)), np.arange(3001)[::-1]
    model = initial(jn.Gather(), x)
    assert_close(model(x), x[0][::-1], 0)
    with pytest.raises(jn.ShapeError, match="rows affect each other"):
        model(x, batch_size=100)


def test_padded_ids_count_for_nothing():
    ids, real = np.array([[1, 1], [0, -7]]), lengths(2, 1, total=2)
    gathered = output(jn.Gather(), (NODES, ids), mask=(None, real))
    assert_close(gathered, [[NODES[1], NODES[1]], [NODES[0], np.zeros(3)]])
    values = X[:2, :2]
    means = output(jn.SegmentSum(mean=True), (values, ids, np.zeros(3)), mask=(real, None, None))
    assert_close(means, [values[1, 0], values[0].mean(0), np.zeros(4)])


@pytest.mark.parametrize("bad", [-1, 6])
def test_an_id_without_a_row_is_noticed(bad):
    ids = np.array([0, bad])
    for layer, x in (jn.Gather(), (NODES, ids)), (jn.SegmentSum(), (NODES[:2], ids, NODES)):
        with pytest.raises(jn.DataError, match="NaN"):
            initial(layer, x)(x)
