"""Layers, losses and metrics in uses where a wrong value would go unnoticed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue.case import lengths, normal
from helpers import MSE, assert_close, initial

import jaxnet as jn

X, KEY = np.float32(normal(3, 5, 4)), jax.random.key(0)


def output(layer, x=X, **options):
    return layer.apply(*layer.init(KEY, x), x, **options)[0]


@pytest.mark.parametrize("path", ["manual", "autodiff"])
def test_half_squared_error_is_halved_for_outputs_without_a_last_axis(path):
    net = jn.graph(lambda x: jn.Bias()(x)[:, 0])
    step = jn.value_and_grad(net, jn.losses.half_squared_error, backprop=path)
    (loss, _), grads = step({"bias_0": {"b": jnp.zeros(1)}}, {}, np.array([[3.0]]), np.array([1.0]))
    assert_close((loss, grads["bias_0"]["b"]), (2.0, [2.0]))


def test_perplexity_reads_a_final_softmax_as_probabilities():
    logits, y = np.log([[0.5, 0.25, 0.25], [0.5, 0.125, 0.375]]), np.eye(3)[[0, 1]]
    scores = jn.evaluate(jn.Model(jn.Softmax(), {}, {}), logits, y, loss=MSE, metrics=[jn.metrics.perplexity])
    assert_close(scores["perplexity"], 4.0)


def test_a_metric_called_by_hand_reads_several_labels_a_row():
    logits, y = np.array([[1.0, 2, -1], [-1, 1, 2], [2, -1, 1]]), np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]])
    for metric in jn.metrics.f1, jn.metrics.recall, jn.metrics.roc_auc:
        assert metric(logits, y) == 1


def test_a_function_is_given_the_arguments_that_have_placeholders_as_defaults():
    def doubled(x, train=False):
        return 2 * x if train else x

    def noisy(x, key=None):
        return x if key is None else x + jax.random.normal(key, x.shape)

    def total(x, mask=None):
        return x.sum(1) if mask is None else (x * mask[..., None]).sum(1)

    assert_close(output(jn.Function(doubled), train=True), 2 * X)
    assert_close(output(jn.Function(doubled)), X)
    assert (output(jn.Function(noisy), train=True, key=KEY) != X).all()
    assert_close(output(jn.Function(noisy), key=KEY), X)
    assert_close(output(jn.Function(total), mask=lengths(5, 2, 3, total=5))[1], X[1, :2].sum(0))
    assert_close(output(jn.Function(total)), X.sum(1))

    # What the user has bound stays as it is.
    assert_close(output(jn.Function(partial(doubled, train=False)), train=True), X)
    assert_close(output(jn.Function(lambda x, mask=3.0: x * mask)), 3 * X)


def test_flax_modules_learn_the_mode_under_its_usual_names():
    nn = pytest.importorskip("flax.linen")

    class Training(nn.Module):
        def __call__(self, x, training=False):
            return 2 * x if training else x

    class Deterministic(nn.Module):
        def __call__(self, x, deterministic=True):
            return x if deterministic else 2 * x

    for layer in jn.from_flax(lambda: Training()), jn.from_flax(lambda: Deterministic()):
        assert_close((output(layer, train=True), output(layer)), (2 * X, X))
    assert (output(jn.from_flax(lambda: nn.Dropout(0.5)), train=True, key=KEY) == 0).any()
    assert_close(output(jn.from_flax(lambda: nn.Dropout(0.5, deterministic=True)), train=True, key=KEY), X)


@pytest.mark.parametrize("index", [5, -6])
def test_a_position_that_no_row_has_is_refused(index):
    with pytest.raises(jn.ShapeError, match="position"):
        output(jn.TakePosition(index))


def test_remat_keeps_a_models_weights():
    model = initial(jn.Dense(2), X, seed=1)
    assert_close(jn.Remat(model).init(KEY, X)[0], model.params, 0)
