"""Code as users write it gives the right numbers, or is refused."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import MSE, assert_close, assert_same_run, initial
from sklearn.metrics import r2_score

import jaxnet as jn

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 2)).astype(np.float32)
Y = (X + RNG.normal(size=X.shape) + [0, 50]).astype(np.float32)
MODEL = jn.Model(jn.Dense(2), {"w": jnp.eye(2), "b": jnp.array([0.0, 50])}, {})
STILL = optax.sgd(0.0)


def squares(outputs, targets):
    return ((outputs - targets) ** 2).mean(-1)


@pytest.mark.parametrize("loss", [optax.squared_error, lambda o, t=None: (o - t) ** 2])
def test_an_elementwise_loss_whose_targets_are_optional(loss):
    scores = jn.evaluate(MODEL, X, Y, loss=loss, metrics=[jn.metrics.r2])
    assert_close([scores["loss"], scores["r2"]], [np.mean((MODEL(X) - Y) ** 2), r2_score(Y, MODEL(X))], 1e-4)


def test_a_metric_of_the_whole_batch_cannot_be_weighed():
    with pytest.raises(ValueError, match="weigh"):
        jn.evaluate(MODEL, X, Y, loss=MSE, metrics=[lambda o, t: (o - t).max()], sample_weight=np.arange(16))


def test_annotations_may_name_types_that_only_a_type_checker_imports():
    def unit(x: Tensor, train: Flag) -> Tensor:  # noqa: F821
        return 2 * x

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:  # noqa: F821
        return squares(outputs, targets)

    @jn.graph
    def net(x: Tensor) -> Tensor:  # noqa: F821
        return jn.Function(unit)(x)

    def optimizer(rate: Rate) -> Optimizer:  # noqa: F821
        return optax.sgd(rate)

    model = initial(jn.Sequential(net, jn.Dense(Y.shape[1])), X)
    (run,) = jn.fit_many(model, X, Y, loss=loss, optimizer=optimizer, grid={"rate": [0.0]}, epochs=1)
    assert_close(run.history["loss"][0], squares(model(X), Y).mean())


def test_an_auxiliary_loss_need_not_go_by_rows():
    def decayed(params, x, add_loss):
        add_loss("size", params["w"] ** 2)
        return x @ params["w"]

    model = initial(jn.Function(decayed, lambda key, x: {"w": jnp.full((2, 2), 3.0)}), X)
    assert_close(jn.evaluate(model, X[:11], Y[:11], loss=MSE)["size"], 9.0)


def test_a_table_of_positions_works_under_a_mask():
    x, table = RNG.normal(size=(2, 6, 4)), RNG.normal(size=(1, 6, 4))
    mask = np.arange(6) < np.array([[3], [6]])
    assert_close(initial(jn.Function(lambda v: v + table), x)(x, mask=mask)[mask], (x + table)[mask])


@pytest.mark.parametrize("path", ["manual", "autodiff"])
def test_a_users_table_sums_its_gradient_in_float32(path):
    net = jn.Function(lambda p, ids: p["table"][ids], lambda key, ids: {"table": jnp.zeros((2, 1))})
    options = {"optimizer": optax.sgd(1.0), "batch_size": None, "precision": "bfloat16", "backprop": path}
    run = jn.fit(net, np.zeros(8192, int), np.ones((8192, 1)), loss=squares, epochs=1, **options)
    assert_close(run.model.params["table"], np.array([[2.0], [0]]))


def test_jit_tells_subclasses_apart_by_their_attributes():
    class Times(jn.ReLU):
        def __init__(self, factor):
            object.__setattr__(self, "factor", factor)

        def forward(self, params, state, x, ctx):
            return x * self.factor, state, None

    call = jax.jit(lambda model: model(X))
    assert_close([call(initial(Times(k), X)) for k in (1, 2)], [X, 2 * X])


def test_an_augment_may_double_a_streams_rows():
    def two_views(key, batch):
        return jn.Batch(jnp.concatenate([batch.x, -batch.x]), jnp.concatenate([batch.y, -batch.y]))

    options = {"loss": squares, "optimizer": optax.sgd(0.1), "epochs": 1}
    doubled = jn.fit(MODEL, [two_views(None, jn.Batch(X, Y))], **options)
    assert_same_run(jn.fit(MODEL, [(X, Y)], augment=two_views, **options), doubled, 1e-5)


@pytest.mark.parametrize("name", ["w", "b"])
def test_a_callback_changes_the_rate_of_any_partition(name):
    rates, seen = {"w": 0.1, "b": 0.1}, []
    parts = {"w": optax.sgd(lambda _: rates["w"]), "b": optax.sgd(lambda _: rates["b"])}

    def halt(run):
        seen.append(np.array(run.model.params[name]))
        rates[name] = 0.0

    optimizer = optax.partition(parts, lambda params: {key: key for key in params})
    jn.fit(MODEL, X, Y, loss=MSE, optimizer=optimizer, epochs=2, callbacks=halt)
    assert_close(seen[1], seen[0], 0)


def test_a_callback_changes_what_only_validation_reads():
    settings = {"factor": 1.0}
    net = jn.Sequential(jn.Dense(2), jn.Function(lambda v, train: v if train else v * settings["factor"]))
    options = {"validation": (X, Y), "callbacks": lambda run: settings.update(factor=0.0)}
    run = jn.fit(net, X, Y, loss=MSE, optimizer=STILL, epochs=2, **options)
    assert_close(run.history["val_loss"][1], np.mean(Y**2))


def test_a_variable_that_a_source_changes_is_refused():
    settings = {"weight": 1.0}

    def source():
        yield X, Y
        settings["weight"] /= 2

    with pytest.raises(ValueError, match="reads a variable that changed"):
        jn.fit(MODEL, source, loss=lambda o, t: settings["weight"] * squares(o, t), optimizer=STILL, epochs=3)


@pytest.mark.parametrize("draw", [random.random, np.random.random])
def test_a_rare_branch_on_a_python_draw_is_refused(draw):
    net = jn.Sequential(jn.Dense(2), jn.Function(lambda v: 0 * v if draw() < 1e-9 else v))
    with pytest.raises(ValueError, match=r"jax\.random"):
        jn.fit(net, X, Y, loss=MSE, epochs=1)


@pytest.mark.slow
def test_a_source_resumes_whatever_length_comes_first(tmp_path):
    batches = [(RNG.normal(size=(4, n, 3)), RNG.normal(size=(4, n, 1))) for n in (5, 7)]
    options = {"loss": squares, "optimizer": optax.sgd(0.01), "checkpoint": tmp_path}
    jn.fit(jn.Dense(1), batches, epochs=1, **options)
    assert jn.fit(jn.Dense(1), batches[::-1], epochs=2, **options).steps == 4


def test_an_edited_overall_metric_does_not_resume(tmp_path):
    def train(score, epochs):
        metrics = [jn.metrics.Overall("score", score, "lowest")]
        jn.fit(
            MODEL,
            X,
            Y,
            loss=MSE,
            optimizer=STILL,
            validation=0.25,
            metrics=metrics,
            epochs=epochs,
            checkpoint=tmp_path,
        )

    train(lambda o, t, w: abs(o - t).mean(), 1)
    with pytest.raises(ValueError, match="metric"):
        train(lambda o, t, w: abs(o - t).max(), 2)
