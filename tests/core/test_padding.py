"""With a user's own units and losses, a padded row gives what it gives alone, or is refused."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import CE, MSE, assert_close, initial

import jaxnet as jn

X = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
MASK = np.array([[0, 1, 0, 1, 0], [1, 1, 1, 1, 1]], bool)
both_paths = pytest.mark.parametrize("path", ["manual", "autodiff"])


@both_paths
@pytest.mark.parametrize(
    "last", [[jn.Function(lambda v: v[..., 0])], [jn.Flatten()], [jn.Flatten(), jn.ReLU()]]
)
@pytest.mark.slow
def test_one_output_for_each_position_keeps_its_mask(last, path):
    net = jn.Sequential(jn.Dense(1), *last)
    model = jn.Model(net, {"dense_0": {"w": jnp.zeros((1, 1)), "b": jnp.ones(1)}}, {})
    data = {"x": np.ones((1, 2, 1)), "y": [[1.0, -100]], "mask": [[True, False]], "loss": MSE}
    assert jn.evaluate(model, metrics=[jn.metrics.mae], **data) == {"loss": 0, "mae": 0}
    run = jn.fit(model, optimizer=optax.sgd(1.0), epochs=1, backprop=path, **data)
    assert_close((run.history["loss"], run.model.params), ([0], model.params))


def test_scores_over_positions_leave_padding_out():
    model = initial(jn.Sequential(jn.Dense(1), jn.Function(lambda v: v[..., 0])), X)
    assert_close(
        jn.evaluate(model, X[:1], [3], mask=MASK[:1], loss=CE)["loss"], CE(model(X[:1, MASK[0]]), [1])[0]
    )


def masked_mean(v, mask):
    return (v * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)


@both_paths
@pytest.mark.parametrize(
    "function",
    [
        lambda v: v / jnp.linalg.norm(v, axis=-1, keepdims=True),
        lambda v: v[:, 0],
        lambda v: jnp.cumsum(v, 1),
        lambda v: v * jnp.arange(v.shape[1])[None, :, None],
        masked_mean,
    ],
)
def test_a_row_gives_what_it_gives_alone(function, path):
    net, ids = (
        jn.Sequential(jn.Embedding(4, 3), jn.Function(function), jn.Dense(1)),
        np.array([[0, 1, 2, 3, 0]]),
    )
    params, step = (
        initial(net, ids).params,
        jax.jit(jn.value_and_grad(net, lambda y: y[..., 0] ** 2, backprop=path)),
    )
    assert_close(step(params, {}, ids, mask=MASK[:1]), step(params, {}, ids[:, MASK[0]]))


@dataclass(frozen=True)
class CarelessPool(jn.Layer):
    def forward(self, params, state, x, ctx):
        return x.max(1), state, None

    def output_mask(self, mask, x, y):
        return None


@pytest.mark.parametrize(
    "layers",
    [
        [jn.Function(lambda v: v.mean(1))],
        [jn.Function(lambda v: v[:, ::-1])],
        [jn.Function(lambda v: v[:, -1])],
        [jn.Function(lambda v: v / v.shape[1])],
        [jn.Function(lambda v: v.swapaxes(1, 2))],
        [jn.Function(lambda v: v[..., 0]), jn.Softmax()],
        [CarelessPool()],
    ],
)
def test_a_unit_that_would_let_padding_in_is_refused(layers):
    model = initial(jn.Sequential(*layers), X)
    assert np.isfinite(model(X)).all()
    with pytest.raises(jn.ShapeError, match=r"at node.*padding would change its result.*mask"):
        model(X, mask=MASK)


@dataclass(frozen=True)
class EverySecond(jn.Layer):
    def forward(self, params, state, x, ctx):
        return x[:, ::2], state, None

    def output_mask(self, mask, x, y):
        return mask[:, ::2]


def test_a_unit_may_say_where_it_moves_positions():
    model = initial(jn.Sequential(EverySecond(), jn.GlobalAveragePool()), X)
    assert_close(model(X, mask=np.arange(5) < np.array([[3], [1]])), [X[0, [0, 2]].mean(0), X[1, 0]])


@pytest.mark.parametrize(
    "scoring",
    [
        {"loss": lambda o, t: ((o - t) ** 2).mean((1, 2))},
        {"loss": lambda o, t: ((o - t) ** 2).mean()},
        {"loss": lambda o, t: (jax.nn.softmax(o, 1) * t).sum(-1)},
        {"loss": MSE, "metrics": [lambda o, t: (o - t.mean(1, keepdims=True)).sum(-1)]},
    ],
)
def test_a_loss_that_would_let_padding_in_is_refused(scoring):
    with pytest.raises(jn.ShapeError, match="padding would count"):
        jn.evaluate(initial(jn.Dense(3), X), X, X, mask=MASK, **scoring)
