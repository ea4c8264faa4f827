"""Losses without targets, losses that layers raise, a user's own step, averages, and going on from a run."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import CE, MSE, assert_close, assert_same_run, blobs, initial, noisy_net

import jaxnet as jn

X, Y = blobs(30)
SGD = {"optimizer": optax.sgd(0.1), "shuffle": False}


def descend(params, loss, batches, rate=0.1):
    for step, rows in enumerate(batches):
        params = jax.tree.map(lambda p, g: p - rate * g, params, jax.grad(loss)(params, rows, step))
    return params


@pytest.mark.parametrize(
    "x",
    [X, [X[:20], X[20:]], lambda: iter([(X[:20],), jn.Batch(X[20:])])],
    ids=["arrays", "list", "function"],
)
@pytest.mark.parametrize("loss", [lambda y: (y**2).sum(-1), lambda y: y.var(0).sum()], ids=["rows", "batch"])
@pytest.mark.slow
def test_a_loss_needs_no_targets_and_may_be_of_the_whole_batch(x, loss):
    model = initial(jn.Dense(2), X)
    expected = descend(
        model.params,
        lambda p, rows, _: loss(model.net.apply(p, {}, X[rows])[0]).mean(),
        [slice(20), slice(20, 30)],
    )
    run = jn.fit(model, x, loss=loss, batch_size=20, epochs=1, validation=X[:9], **SGD)
    assert_close((run.model.params, run.history["val_loss"]), (expected, [loss(run.model(X[:9])).mean()]))
    assert_close(jn.evaluate(run.model, X[:9], loss=loss)["loss"], run.history["val_loss"][0])


def test_rows_of_a_whole_batch_loss_cannot_be_weighed():
    with pytest.raises(jn.ShapeError, match="rows cannot be weighed"):
        jn.fit(jn.Dense(2), X, loss=lambda y: y.sum(), sample_weight=Y)


def ramp(step):
    return jnp.minimum(step / 4, 0.5)


@dataclass(frozen=True)
class Sparse(jn.Layer):
    """Its backward knows nothing of the loss that it adds."""

    def forward(self, params, state, x, ctx):
        ctx.add_loss("size", x**2, ramp)
        return jnp.tanh(x), state, x

    def backward(self, params, cache, dy):
        return {}, dy / jnp.cosh(cache) ** 2


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda unit: unit, {"backprop": "manual"}),
        (lambda unit: unit, {"backprop": "autodiff"}),
        (jn.Remat, {"backprop": "manual"}),
        (jn.Remat, {"accumulate": 4}),
        (jn.Sequential, {"backprop": "manual"}),
    ],
)
@pytest.mark.slow
def test_a_layers_auxiliary_loss_is_trained_on_and_logged(wrap, options):
    nodes = [
        jn.Node("hidden", jn.Dense(5), "x"),
        jn.Node("unit", wrap(Sparse()), "hidden"),
        jn.Node("head", jn.Dense(3), "unit"),
    ]
    nodes.append(
        jn.Node("aside", jn.Function(lambda v, add_loss: add_loss("sum", v.sum(-1), 0.1) or v), "hidden")
    )
    model = initial(jn.Graph(nodes, outputs="head"), X)

    def parts(params, rows):
        hidden = X[rows] @ params["hidden"]["w"] + params["hidden"]["b"][None]
        return jnp.array(
            [
                CE(model.net.apply(params, {}, X[rows])[0], Y[rows]).mean(),
                (hidden**2).mean(),
                hidden.sum(-1).mean(),
            ]
        )

    batches = [slice(20), slice(20, 30)] * 2
    expected = descend(
        model.params, lambda p, rows, step: parts(p, rows) @ jnp.array([1, ramp(step), 0.1]), batches
    )
    run = jn.fit(model, X, Y, loss=CE, batch_size=20, epochs=2, validation=(X, Y), **SGD, **options)
    main, size, total = parts(expected, slice(None))
    found = [run.history[f"val_{name}"][-1] for name in ("loss", "size", "sum")]
    assert_close((run.model.params, found), (expected, [main + 0.5 * size + 0.1 * total, size, total]))
    assert {"size", "sum"} < run.history.keys()


def sized(v, add_loss):
    add_loss("size", (v**2).sum(-1), 0.3)
    return v


SIZED = jn.Sequential(jn.Dense(3), jn.Function(sized))
WEIGHTS = np.arange(30) % 4 * (np.arange(30) >= 8)


@pytest.mark.parametrize("options", [{}, {"backprop": "autodiff", "accumulate": 3}, {"loss": None}])
@pytest.mark.slow
def test_an_auxiliary_loss_counts_rows_by_their_weights(options):
    """The first batch has no weight at all, and the last is filled."""
    model, options = initial(SIZED, X), {"loss": CE} | options

    def parts(params, rows):
        outputs = X[rows] @ params["dense_0"]["w"] + params["dense_0"]["b"][None]
        each = jnp.stack([CE(outputs, Y[rows]) * bool(options["loss"]), (outputs**2).sum(-1)])
        return each @ WEIGHTS[rows] / (len(outputs) * WEIGHTS.mean())

    batches = [slice(start, start + 8) for start in range(0, 30, 8)]
    expected = descend(model.params, lambda p, rows, _: parts(p, rows) @ jnp.array([1, 0.3]), batches)
    data = jn.Batch(X, Y, WEIGHTS)
    run = jn.fit(
        model, X, Y, sample_weight=WEIGHTS, batch_size=8, epochs=1, validation=data, **SGD, **options
    )
    main, size = parts(expected, slice(None))
    found = run.history["val_loss"][0], run.history["val_size"][0]
    assert_close((run.model.params, found), (expected, (main + 0.3 * size, size)))


@pytest.mark.slow
def test_a_weight_in_an_auxiliary_loss_is_like_repeating_the_row():
    model, rows = initial(SIZED, X), np.repeat(np.arange(30), WEIGHTS)
    step = jax.jit(jn.value_and_grad(SIZED, CE))
    assert_close(
        step(model.params, {}, X, Y, sample_weight=WEIGHTS), step(model.params, {}, X[rows], Y[rows])
    )
    options = {"loss": CE, "batch_size": None, "epochs": 2, **SGD}
    weighted = jn.fit(model, X, Y, sample_weight=WEIGHTS, **options)
    assert_same_run(weighted, jn.fit(model, X[rows], Y[rows], **options), 1e-5)


def test_a_row_weighs_in_an_auxiliary_loss_as_its_real_positions_and_its_outputs_do():
    x, mask = X.reshape(6, 5, 4), np.arange(5) < np.arange(6)[:, None] % 5 + 1
    weights = np.where(mask, np.arange(5) * np.arange(6)[:, None], 1000)
    scores = jn.evaluate(initial(jn.Function(sized), x), x, x, loss=MSE, mask=mask, sample_weight=weights)
    sizes, means = ([a[i, mask[i]].mean() for i in range(6)] for a in ((x**2).sum(-1), weights))
    assert_close(scores["size"], np.average(sizes, weights=means))

    net = jn.Graph([jn.Node("a", jn.Function(sized), "x"), jn.Node("b", jn.Tanh(), "a")], outputs=["a", "b"])
    first, second, sizes = np.arange(30) < 10, np.arange(30) >= 25, (X**2).sum(-1)
    for given, counted in ({"a": first, "b": second}, first | second), ({"a": first}, slice(None)):
        losses = {"a": MSE, "b": MSE}
        scores = jn.evaluate(initial(net, X), X, {"a": X, "b": X}, loss=losses, sample_weight=given)
        assert_close(scores["size"], sizes[counted].mean())


def test_an_auxiliary_loss_leaves_padding_out_and_may_be_the_only_one():
    x, mask = X.reshape(6, 5, 4), np.arange(5) < np.arange(6)[:, None] % 5 + 1
    expected = np.mean([(row[real] ** 2).mean() for row, real in zip(x, mask, strict=True)])
    assert_close(jn.evaluate(initial(Sparse(), x), x, mask=mask), {"loss": expected / 2, "size": expected})
    history = jn.fit(jn.Sequential(jn.Dense(2), Sparse()), x, mask=mask, epochs=30, **SGD).history
    assert history["size"][-1] < history["size"][0] / 4
    with pytest.raises(ValueError, match="there is no loss"):
        jn.fit(jn.Dense(2), X)


@pytest.mark.parametrize("path", ["manual", "autodiff"])
@pytest.mark.slow
def test_a_users_penalty_and_a_weight_that_follows_a_schedule(path):
    def penalty(params):
        return jnp.abs(params["b"] - 1).sum()

    model = initial(jn.Dense(3), X)
    expected = descend(
        model.params,
        lambda p, _, step: ramp(step) * CE(model.net.apply(p, {}, X)[0], Y).mean() + penalty(p),
        range(4),
    )
    options = {
        "loss": jn.losses.weighted(lambda o, t: CE(o, t), ramp),
        "penalty": penalty,
        "epochs": 4,
        "backprop": path,
        **SGD,
    }
    run = jn.fit(model, X, Y, **options)
    assert_close((run.model.params, run.history["penalty"][0]), (expected, 3))
    assert_same_run(jn.fit_many(model, X, Y, **options)[0], run)


@pytest.mark.slow
def test_units_may_draw_in_evaluation():
    net = jn.Sequential(jn.Dense(3), jn.Function(lambda v, key: v + jax.random.normal(key, v.shape)))
    run, key = (
        jn.fit(net, X, Y, loss=CE, optimizer=optax.sgd(0.0), epochs=3, validation=(X, Y)),
        jax.random.key(5),
    )
    assert (len(set(run.history["loss"])), len(set(run.history["val_loss"]))) == (3, 1)
    assert_close(jn.evaluate(run.model, X, Y, loss=CE)["loss"], run.history["val_loss"][0])
    x = blobs(5000)[0]
    assert_close(run.model(x, key=key), net.apply(run.model.params, {}, x, key=key)[0])
    with pytest.raises(ValueError, match=r"'function_0' draws random numbers: pass key="):
        run.model(X)


@pytest.mark.slow
def test_an_average_of_the_weights_is_validated_and_returned():
    seen, options = [], {"loss": CE, "epochs": 5, "validation": (X, Y), **SGD}
    jn.fit(
        noisy_net(), X, Y, callbacks=[lambda run: seen.append((run.model.params, run.model.state))], **options
    )
    ema = optax.ema(0.8)
    moments = ema.init(seen[0])
    for weights in seen:
        expected, moments = ema.update(weights, moments)
    run = jn.fit(noisy_net(), X, Y, average=0.8, **options)
    assert_close((run.model.params, run.model.state), expected)
    assert_close(run.history["val_loss"][-1], CE(run.model(X), Y).mean())


def test_only_trainable_weights_change_or_have_optimizer_state():
    model, options = (
        initial(jn.Sequential(body=noisy_net(), head=jn.Dense(3)), X),
        {"loss": CE, "optimizer": optax.adam(0.1), "epochs": 2},
    )
    run = jn.fit(model, X, Y, trainable="head", **options)
    assert_same_run(run, jn.fit(model, X, Y, freeze="body", **options))
    assert {a.size for a in jax.tree.leaves(run.optimizer_state[0].mu["body"])} == {1}


@pytest.mark.slow
def test_training_goes_on_from_a_run():
    options = {
        "loss": CE,
        "optimizer": optax.adam(optax.linear_schedule(0.1, 0, 30)),
        "batch_size": 8,
        "average": 0.5,
    }
    first, whole = (jn.fit(noisy_net(), X, Y, epochs=epochs, **options) for epochs in (2, 5))
    for _ in range(2):
        rest = jn.fit(first, X, Y, epochs=3, **options)
        assert_close((rest.model, rest.history["loss"]), (whole.model, whole.history["loss"][2:]), 0)
    with pytest.raises(ValueError, match=r"pass run\.model"):
        jn.fit(first, X, Y, loss=CE, optimizer=optax.sgd(0.1))
    again = jn.fit(before := jn.fit(noisy_net(), X, Y, loss=CE, epochs=20), X, Y, loss=CE, epochs=100)
    assert again.history["loss"][-1] < 0.8 * before.history["loss"][-1]


@dataclass(frozen=True)
class TwoPlayers(jn.Step):
    """A classifier, and a critic with an optimiser of its own that learns to foretell its loss."""

    rate: float = 0.1
    nets = jn.Dense(3), jn.Dense(1)

    def init(self, key, batch):
        params = [net.init(key, batch.x)[0] for net in self.nets]
        return {"params": params, "critic": optax.adam(0.01).init(params[1])}

    def update(self, state, batch, key):
        (loss, _), grads = jn.value_and_grad(self.nets[0], CE)(state["params"][0], {}, batch.x, batch.y)
        wanted = loss + 0.1 * jax.random.normal(key, batch.y.shape)
        (error, _), slopes = jn.value_and_grad(self.nets[1], MSE)(state["params"][1], {}, batch.x, wanted)
        updates, critic = optax.adam(0.01).update(slopes, state["critic"])
        params = optax.apply_updates(state["params"], [optax.tree.scale(-self.rate, grads), updates])
        return {"params": params, "critic": critic}, {"loss": loss, "critic": error}

    def model(self, state):
        return jn.Model(self.nets[0], state["params"][0], {})


@pytest.mark.slow
def test_your_own_step_keeps_the_loop_checkpoints_devices_and_sweeps(tmp_path):
    options = {"loss": CE, "metrics": [jn.metrics.accuracy], "batch_size": 8, "validation": 0.2, "epochs": 4}
    run, plain = (
        jn.fit(TwoPlayers(), X, Y, **options),
        jn.fit(jn.Dense(3), X, Y, optimizer=optax.sgd(0.1), **options),
    )
    assert_close(
        (run.model, run.history["loss"], run.history["val_loss"]),
        (plain.model, plain.history["loss"], plain.history["val_loss"]),
    )
    assert run.optimizer_state["critic"][0].count == 12
    jn.fit(TwoPlayers(), X, Y, checkpoint=tmp_path, callbacks=[lambda run: True], **options)
    assert_same_run(jn.fit(TwoPlayers(), X, Y, checkpoint=tmp_path, **options), run)
    with pytest.raises(ValueError, match="the step computes something else"):
        jn.fit(TwoPlayers(0.2), X, Y, checkpoint=tmp_path, **options)
    assert_same_run(jn.fit(TwoPlayers(), X, Y, devices=2, **options), run, 1e-5)
    assert_same_run(
        jn.fit_many(TwoPlayers, X, Y, grid={"rate": [0.3, 0.1]}, group_size=2, **options)[1], run, 1e-5
    )
    with pytest.raises(ValueError, match="optimizer= belongs to fit's own step"):
        jn.fit(TwoPlayers(), X, Y, optimizer=optax.sgd(0.1))
    with pytest.raises(jn.DivergenceError, match="params/0"):
        jn.fit(TwoPlayers(np.inf), X, Y)


@pytest.mark.slow
def test_inputs_with_different_numbers_of_rows_are_one_batch():
    def neighbours(g):
        return jax.ops.segment_sum(g["nodes"][g["edges"][:, 0]], g["edges"][:, 1], len(g["nodes"]))

    x = {"nodes": X, "edges": np.random.default_rng(0).integers(30, size=(200, 2))}
    model, trained = initial(jn.Sequential(jn.Function(neighbours), jn.Dense(3)), x), np.arange(30) < 20
    expected = descend(model.params, lambda p, *_: CE(model.net.apply(p, {}, x)[0], Y)[:20].mean(), range(2))
    run = jn.fit(
        model, x, Y, loss=CE, sample_weight=trained, validation=jn.Batch(x, Y, ~trained), epochs=2, **SGD
    )
    assert_close((run.model.params, run.history["val_loss"][-1]), (expected, CE(run.model(x), Y)[20:].mean()))
    assert_close(
        jn.fit(model, [jn.Batch(x, Y, trained * 1.5)] * 2, loss=CE, epochs=1, **SGD).model.params, expected
    )
    with pytest.raises(ValueError, match="cannot be split by rows"):
        jn.fit(model, x, Y, loss=CE, validation=0.2)
    with pytest.raises(jn.DataError, match="x has 30, y has 29"):
        jn.fit(jn.Sequential(jn.Function(jnp.sin), jn.Dense(3)), X, Y[1:], loss=CE)
