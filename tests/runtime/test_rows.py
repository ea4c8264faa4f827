"""Padding rows, splitting them and reusing compiled code change no result."""

import gc
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import CE, MSE, assert_close, assert_same_run, blobs, compilations, initial
from jax import lax

import jaxnet as jn
from jaxnet.core.operations import Reach
from jaxnet.runtime import programs
from jaxnet.runtime.programs import Program
from jaxnet.runtime.user_code import Results, UserFunction
from jaxnet.training import plan

X, Y = blobs()
KEY, W = jax.random.key(0), np.ones((3, 3), np.float32)
IDS = np.array([2, 0, 1, 1])


def labels(v):
    return (v[:, 0, 0] > 0).astype(int)


REACHES = {
    Reach.OWN: [
        lambda v: jax.nn.softmax(jax.nn.gelu(v @ W), 1),
        lambda v: (v.reshape(-1, 3) @ W).reshape(len(v), -1),
        lambda v: (v.swapaxes(0, 1).reshape(-1, 3) @ W).reshape(4, -1, 3).swapaxes(0, 1),
        lambda v: jnp.einsum("nik,njk->nij", v, v),
        lambda v: v[:, IDS] + v[:, ::-1] + jnp.sort(v, 1) + jnp.cumsum(v, 1) + jnp.roll(v, 1, 1),
        lambda v: v[jnp.arange(len(v)), labels(v)],
        lambda v: v[np.arange(len(v)), labels(v)],
        lambda v: jnp.take_along_axis(v, labels(v)[:, None, None], 1),
        lambda v: jnp.asarray(W)[labels(v)],
        lambda v: v.at[:, 0].set(1).at[:, IDS].add(v),
        lambda v: jnp.concatenate([v, jnp.ones((len(v), 1, 3)), np.zeros((len(v), 1, 3))], 1),
        lambda v: jnp.pad(v, ((0, 0), (1, 0), (0, 0))),
        lambda v: lax.scan(lambda h, x: (jnp.tanh(h @ W + x),) * 2, jnp.zeros((len(v), 3)), v.swapaxes(0, 1))[
            0
        ],
        lambda v: lax.map(jnp.sum, v),
        lambda v: lax.fori_loop(0, 3, lambda _, u: u @ W, v),
        lambda v: jax.vmap(jax.grad(lambda u: jnp.sin(u).sum()))(v),
        lambda v: jax.checkpoint(jax.nn.relu)(v),
        lambda v: lax.top_k(v, 2)[0],
        lambda v: jnp.abs(jnp.fft.rfft(v, axis=1)),
        lambda v: lax.conv(v, jnp.ones((2, 4, 2)), (1,), "SAME"),
        lambda v: lax.reduce_window(v, 0.0, lax.add, (1, 2, 1), (1, 2, 1), "VALID"),
        lambda v: jax.image.resize(v, (len(v), 8, 3), "linear"),
        lambda v: optax.softmax_cross_entropy_with_integer_labels(v[:, 0], labels(v)),
    ],
    Reach.INDEX: [
        lambda v: v + jax.random.normal(KEY, v.shape),
        lambda v: jax.vmap(lambda key, u: u * jax.random.uniform(key))(jax.random.split(KEY, len(v)), v),
        lambda v: v * jnp.arange(len(v))[:, None, None],
    ],
    Reach.EARLIER: [lambda v: jnp.cumsum(v, 0), lambda v: v - v[:1]],
    Reach.REDRAWN: [lambda v: v + jax.random.normal(KEY, (3, 4, len(v))).T],
    Reach.ALL: [
        lambda v: v - v.mean(0, keepdims=True),
        lambda v: v / len(v),
        lambda v: v[::-1],
        lambda v: v - v[-1:],
        lambda v: jnp.sort(v, 0),
        lambda v: jnp.roll(v, 1, 0),
        lambda v: v[labels(v)],
        lambda v: v[jnp.arange(len(v)) // 2],
        lambda v: v.at[0].set(0),
        lambda v: v[:, 0] @ v[:, 0].T,
        lambda v: v.reshape(12, -1).T,
        lambda v: v.swapaxes(0, 1).reshape(-1, 4, 3),
        lambda v: jnp.concatenate([v, v]).reshape(len(v), -1),
        lambda v: jax.ops.segment_sum(v, labels(v), len(v)),
        lambda v: lax.cumsum(v, 0, reverse=True),
        lambda v: lax.cond(v.sum() > 0, jnp.sin, jnp.cos, v),
        lambda v: lax.while_loop(lambda u: u.max() > 1, lambda u: u / 2, v),
        lambda v: v if len(v) > 6 else -v,
        lambda v: v * np.linspace(0, 1, len(v))[:, None, None],
        lambda v: jax.pure_callback(np.sin, v, v),
        lambda v: v.sum(),
    ],
}


@pytest.mark.parametrize(
    ("reach", "function"), [(r, f) for r, functions in REACHES.items() for f in functions]
)
def test_the_reach_across_rows_is_read_from_the_trace(reach, function):
    call = UserFunction(
        "f", lambda _, v: Results(function(v)), None, jax.ShapeDtypeStruct((5, 4, 3), np.float32)
    )
    assert call.reach([5, 8]) == reach


def contrastive(outputs, targets):
    return CE(outputs @ targets.T, jnp.arange(len(outputs)))


@pytest.mark.slow
def test_a_loss_that_compares_rows_sees_just_the_batches_asked_for():
    x, model = X[:10], initial(jn.Dense(4), X)
    parts = [contrastive(model(x[rows]), x[rows]) for rows in (slice(4), slice(4, 8), slice(8, 10))]
    assert_close(jn.evaluate(model, x, x, loss=contrastive)["loss"], contrastive(model(x), x).mean())
    assert_close(
        jn.evaluate(model, x, x, loss=contrastive, batch_size=4)["loss"], np.concatenate(parts).mean()
    )
    run = jn.fit(
        model,
        x,
        x,
        loss=contrastive,
        optimizer=optax.sgd(0.0),
        batch_size=4,
        shuffle=False,
        epochs=1,
        validation=(x, x),
    )
    assert_close(run.history, {name: [np.concatenate(parts).mean()] for name in ("loss", "val_loss")})
    with pytest.raises(ValueError, match=r"accumulate=4 would change the result, since in the loss"):
        jn.fit(model, x, x, loss=contrastive, accumulate=4)


def test_a_model_whose_rows_affect_each_other_gives_what_apply_gives():
    rng = np.random.default_rng(0)
    nodes = {"x": rng.normal(size=(5000, 2)).astype(np.float32), "near": rng.integers(5000, size=(5000, 3))}
    dense = {"a": rng.normal(size=(50, 50)).astype(np.float32), "x": nodes["x"][:50]}
    for function, x in (
        (lambda z: z @ z.T, X[:10]),
        (lambda g: g["x"][g["near"]].mean(1), nodes),
        (lambda g: g["a"] @ g["x"], dense),
    ):
        model = initial(jn.Sequential(jn.Function(function), jn.Dense(2)), x)
        assert_close(model(x), model.net.apply(model.params, {}, x)[0])
    with pytest.raises(ValueError, match="node 'function_0' lets rows affect each other"):
        model(dense, batch_size=10)
    assert jn.fit(model, dense, dense["x"], loss=MSE, epochs=2).steps == 2


def test_an_ordinary_function_still_goes_through_in_few_small_batches(monkeypatch):
    x = blobs(10_000)[0]
    seen, compiled_for = [], Program.compiled_for

    def noting(program, params, state, x, *rest):
        seen.append(x.shape[0])
        return compiled_for(program, params, state, x, *rest)

    monkeypatch.setattr(Program, "compiled_for", noting)
    assert_close(jn.Model(jn.Function(lambda v: jnp.sin(v).reshape(len(v), -1)), {}, {})(x), np.sin(x))
    assert max(seen) == 4096
    model = jn.Model(jn.Function(jnp.cos), {}, {})
    with compilations() as compiled:
        for rows in range(1, 100, 3):
            assert_close(model(x[:rows]), np.cos(x[:rows]))
    assert len(compiled) <= 4


@pytest.mark.slow
def test_draws_do_not_depend_on_microbatches_or_devices(monkeypatch):
    x = np.random.default_rng(0).normal(size=(12, 4, 4, 2)).astype(np.float32)
    net = jn.Sequential(
        jn.Conv(3, (3, 3)),
        jn.Dropout(0.5),
        jn.Reshape((16, 3)),
        jn.Attention(1, dropout=0.3),
        jn.GlobalAveragePool(),
    )
    options = {"loss": CE, "optimizer": optax.sgd(1.0), "epochs": 1}
    whole = jn.fit(net, x, Y[:12], **options)
    monkeypatch.setattr(plan, "_microbatches_per_replica", lambda *_: 4)
    for change in {}, {"devices": 2}, {"loss": lambda o, t: CE(o, t)}, {"accumulate": 5}:
        assert_same_run(jn.fit(net, x, Y[:12], **options | change), whole, 1e-5)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_the_rows_that_batch_norm_takes_its_statistics_from(microbatches):
    """A short last batch is topped up from the epoch's start, and each microbatch is a batch of its own."""
    model = initial(jn.Sequential(jn.Dense(3, bias=False), jn.BatchNorm()), X)
    params, mean = model.params, None

    def loss(params, x, y, counted):
        h = (x @ params["dense_0"]["w"]).reshape(microbatches, -1, 3)
        z = ((h - h.mean(1, keepdims=True)) / jnp.sqrt(h.var(1, keepdims=True) + 1e-5)).reshape(-1, 3)
        outputs = z * params["batchnorm_0"]["scale"][None] + params["batchnorm_0"]["b"][None]
        return CE(outputs, y)[:counted].mean(), h.mean((0, 1))

    for rows, counted in (np.r_[0:8], 8), (np.r_[8:10, 0:6], 2):
        grads, seen = jax.jit(jax.grad(loss, has_aux=True), static_argnums=3)(
            params, X[rows], Y[rows], counted
        )
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
        mean = seen if mean is None else 0.9 * mean + 0.1 * seen
    options = {"optimizer": optax.sgd(0.1), "epochs": 1, "batch_size": 8, "shuffle": False}
    found = jn.fit(model, X[:10], Y[:10], loss=CE, accumulate=microbatches, **options).model
    assert_close((found.params, found.state["batchnorm_0"]["mean"]), (params, mean))


def test_a_streams_last_row_is_filled_up_as_in_arrays():
    x, net = (
        np.r_[X[:32] - X[:32].mean(0), [[15, 0, 0, 0]]].astype(np.float32),
        jn.Sequential(jn.BatchNorm(), jn.Dense(3)),
    )
    options = {"loss": CE, "optimizer": optax.sgd(0.1), "epochs": 1}
    run = jn.fit(net, [(x[:32], Y[:32]), (x[32:], Y[32:33])], **options)
    assert abs(run.model.state["batchnorm_0"]["mean"][0]) < 0.1
    assert_same_run(run, jn.fit(net, x, Y[:33], batch_size=32, shuffle=False, **options), 1e-5)


def with_factor(base, method, *arguments):
    class Times(base):
        def __init__(self, k):
            super().__init__(*arguments)
            self.k = k

    def scaled(self, *given):
        first, *rest = getattr(base, method)(self, *given)
        return first * self.k, *rest

    return type("Times", (Times,), {method: scaled})


class Cell(jn.Cell):
    def init(self, key, x):
        return {}

    def step(self, params, state, x):
        return state + x, None


@pytest.mark.parametrize("kind", ["dense", "relu", "cell", "graph", "remat"])
@pytest.mark.slow
def test_subclasses_that_compare_equal_run_their_own_code(kind):
    cell = with_factor(Cell, "step", 2)
    make = {
        "dense": with_factor(jn.Dense, "forward", 2),
        "relu": with_factor(jn.ReLU, "forward"),
        "cell": lambda k: jn.Recurrent(cell(k), return_sequences=True),
        "graph": with_factor(jn.Graph, "forward", jn.Sequential(jn.Dense(2)).nodes),
        "remat": with_factor(jn.Remat, "forward", jn.Dense(2)),
    }[kind]
    x, found = np.abs(X).reshape(-1, 1, 2), []
    for k in 1, 2:
        net = jn.Sequential(unit=make(k), head=jn.Dense(2, bias=False))
        run = jn.fit(net, x, 0 * x, loss=MSE, optimizer=optax.sgd(0.0), epochs=1)
        found.append(
            (run.model(x) ** 2, run.history["loss"], jn.evaluate(run.model, x, 0 * x, loss=MSE)["loss"])
        )
        assert jn.check_gradients(net, x[:2]).ok
    assert_close(found[1], jax.tree.map(lambda a: 4 * a, found[0]))


def test_a_changed_variable_reaches_a_new_model_fit_and_evaluation():
    box = {}
    net = jn.Function(
        lambda params, v: params["a"] * jnp.sin(box["omega"] * v), lambda key, x: {"a": jnp.ones(())}
    )
    for box["omega"] in 1.0, 3.0:
        expected, run = (
            np.sin(box["omega"] * X),
            jn.fit(net, X, X, loss=MSE, optimizer=optax.sgd(0.0), epochs=1),
        )
        assert_close(initial(net, X)(X), expected)
        assert_close(
            [run.history["loss"][0], jn.evaluate(run.model, X, X, loss=MSE)["loss"]],
            [((expected - X) ** 2).mean()] * 2,
        )


@pytest.mark.parametrize("where", ["loss", "rate", "reversal"])
@pytest.mark.slow
def test_a_variable_that_a_callback_changes_takes_effect(where):
    box = {"loss": 1.0, "rate": 1.0, "reversal": 1.0}
    reversal = jax.custom_vjp(lambda v: v)
    reversal.defvjp(lambda v: (v, None), lambda _, dy: (box["reversal"] * dy,))
    run = jn.fit(
        jn.Sequential(jn.Dense(1), jn.Function(lambda v: reversal(v) if where == "reversal" else v)),
        0 * X,
        Y,
        loss=lambda o, t: box["loss"] * o[:, 0],
        optimizer=optax.sgd(lambda _: box["rate"]),
        epochs=3,
        callbacks=[lambda run: box.update({where: 10.0**run.epochs})],
    )
    assert_close(run.model.params["dense_0"]["b"], [-111])


def test_draws_from_numpy_are_refused():
    def noisy(key, batch):
        return batch._replace(x=batch.x + np.random.normal())

    with pytest.raises(ValueError, match=r"augment computes something else each time.*jax\.random"):
        jn.fit(jn.Dense(3), X, Y, loss=CE, augment=noisy)
    with pytest.raises(ValueError, match="node 'function_0' computes something else"):
        initial(jn.Sequential(jn.Function(lambda v: v * np.random.rand(*v.shape))), X)(X)


@dataclass(frozen=True)
class Quartic(jn.losses.L2):
    def value(self, w):
        return w**4


class Doubled(jn.losses.CrossEntropy):
    def __call__(self, outputs, targets):
        return 2 * super().__call__(outputs, targets)


@pytest.mark.slow
def test_subclasses_of_penalties_and_losses_get_their_own_gradient():
    model = initial(jn.Dense(3), X)
    expected = jax.grad(lambda p: 2 * CE(model.net.apply(p, {}, X)[0], Y).mean() + 0.5 * (p["w"] ** 4).sum())(
        model.params
    )
    step = jn.value_and_grad(model.net, Doubled(), penalty=Quartic(0.5), backprop="manual")
    assert_close(step(model.params, {}, X, Y)[1], expected)
    with pytest.raises(TypeError, match="Override forward"):
        type("Mine", (jn.Dense,), {"apply": lambda *_: None})


@pytest.mark.slow
def test_many_numbers_of_rows_compile_a_handful_of_programs():
    x, y = blobs(600)
    with compilations() as seen:
        for rows in range(20, 600, 7):
            jn.fit(jn.blocks.mlp([5, 3]), x[:rows], y[:rows], loss=CE, epochs=1)
    assert len(seen) <= 15  # a few loops, their starts, and what draws the first weights


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts Linux's memory maps")
@pytest.mark.slow
def test_programs_that_leave_the_cache_free_their_memory(monkeypatch):
    monkeypatch.setattr(programs._compiled, "_values", type(programs._compiled._values)())
    monkeypatch.setattr(programs._compiled, "_capacity", 2)
    counts = []
    for rate in range(1, 9):
        jn.fit(jn.Dense(3), X, Y, loss=CE, optimizer=optax.sgd(rate / 77), epochs=1)
        gc.collect()
        counts.append(len(Path("/proc/self/maps").read_text().splitlines()))
    assert counts[-1] - counts[2] < 50
