"""Networks written as functions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalogue.case import lengths, normal
from helpers import CE, MSE, assert_close, blobs, initial

import jaxnet as jn

X, MASK = np.float32(normal(3, 5, 4)), lengths(5, 2, 1, total=5)


def output(net, x, mask=None):
    return net.apply(*net.init(jax.random.key(0), x), x, mask=mask)[0]


def test_it_is_the_graph_that_nodes_make():
    def block(x):
        return jn.ReLU()(jn.Dense(4)(x))

    @jn.graph
    def net(x, depth=2):
        for _ in range(depth):
            x = block(x)
        return jn.Dense(3)(x, name="head")

    assert net == jn.Sequential(jn.Dense(4), jn.ReLU(), jn.Dense(4), jn.ReLU(), head=jn.Dense(3))
    assert jn.graph(lambda x: jn.Add()(jn.Dense(4)(x), x, name="add")) == jn.Residual(jn.Dense(4))


FORMULAS = {
    "numbers": lambda a, b: (2 - a) * np.float32(3) + 1 - (b - 4) / 5 + np.float64(2) * -a + jnp.sqrt(2.0),
    "division": lambda a, b: a / b + 2 / b[..., :1],
    "powers": lambda a, b: abs(a) ** 0.5 + b**3 + b**-2 + 1.5**a + a**0,
    "sum": lambda a, b: sum([a, b, a]),
    "features": lambda a, b: a[..., ::-1][:, :, 1:] * b[:, :, -1, None],
    "one value for each position": lambda a, b: (a[..., 0] / b[..., 1] - a[..., 2] ** -1 * 2)[..., None],
}


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
@pytest.mark.slow
def test_operators_are_numpys_also_beside_padding(formula):
    net, (a, b) = jn.graph(formula), (X, np.float32(normal(3, 5, 4, seed=1)))
    assert_close(output(net, (a, b)), formula(a, b), 1e-4)

    def dense_first(a, b):
        return jn.Dense(2)(formula(jn.Dense(4, bias=False)(a), jn.Dense(4, bias=False)(b)))

    # Without biases the padding holds zeros, by which nothing may be divided.
    net, real = jn.graph(dense_first), MASK[:, ::-1]
    params, state = net.init(jax.random.key(0), (a, b))
    alone = a[real][None], b[real][None]
    for path in "manual", "autodiff":
        step = jax.jit(jn.value_and_grad(net, lambda y: jnp.tanh(y).sum(-1), backprop=path))
        assert_close(step(params, state, (a, b), mask=(real, real)), step(params, state, alone), 1e-3)


@pytest.mark.parametrize(
    "index",
    [np.s_[:, 0], np.s_[:, -1, -4], np.s_[..., None], np.s_[:, None, 3:0:-2, ...], np.s_[:, -9:9:3, 1:]],
    ids=str,
)
def test_indexing_is_numpys(index):
    net = jn.graph(lambda x: x[index])
    done = net.run({}, {}, jnp.asarray(X), jn.Context())
    expected = np.zeros_like(X)
    expected[index] = X[index]
    assert_close((done.y, net.backward({}, done.cache, done.y)[1]), (X[index], expected))


@pytest.mark.parametrize(
    "index", [np.s_[:, -1], np.s_[:, 1:], np.s_[:, ::-1], np.s_[:, None], np.s_[..., 0, 0]]
)
def test_indexing_padded_axes_is_refused(index):
    with pytest.raises(jn.ShapeError, match="padded axes"):
        output(jn.graph(lambda x: x[index]), X, MASK)


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (lambda x: x[1:], IndexError, "rows of the batch"),
        (lambda x: x[-1], IndexError, "rows of the batch"),
        (lambda x: x[None], IndexError, "rows of the batch"),
        (lambda x: x[0], jn.ShapeError, "indexed after its rows"),
        (lambda x: x[..., 0, 0, 0], jn.ShapeError, "among the rows"),
        (lambda x: x[:, 5], jn.ShapeError, "finds nothing"),
        (lambda x: x[:, 0, 0, 0], jn.ShapeError, "at least 4 axes"),
        (lambda x: x[:, [0, 1]], IndexError, "whole numbers"),
        (lambda x: x[:, 0] + x[:, 0, 0], jn.ShapeError, "equally many axes"),
        (lambda x: x[:, 0] @ x[:, 0], jn.ShapeError, "expected shapes"),
        (lambda x: x * np.ones(3), TypeError, "single number"),
        (lambda x: x if x else -x, TypeError, "jn.Function"),
        (lambda x: x == 0, TypeError, "jn.Function"),
        (lambda x: x.mean(), AttributeError, "jn.Function"),
        (lambda x: jnp.exp(x), TypeError, "jn.Function"),
        (lambda x: np.exp(x), TypeError, "jn.Function"),
        (lambda x: [*x], TypeError, "Pick its parts"),
        (lambda x: jn.Dense(2), TypeError, "Call each layer"),
        (lambda x: jn.Dense(2)(X), TypeError, "net.apply"),
        (lambda x: jn.Dense(2)(x, name="x"), ValueError, "is taken"),
        (lambda x: jn.graph(lambda y: y + x)(x), ValueError, "another jn.graph"),
    ],
)
def test_mistakes(formula, error, message):
    with pytest.raises(error, match=message):
        output(jn.graph(formula), X)


def test_a_shape_error_shows_the_users_lines():
    @jn.graph
    def inner(x):
        return x + jn.Dense(3)(x)

    with pytest.raises(
        jn.ShapeError, match=r"(?s)'block/add_0'.*graphs.py.*x \+ jn.Dense\(3\).*inner\(x, name"
    ):
        output(jn.graph(lambda x: inner(x, name="block")), X)


def test_several_inputs_and_outputs(tmp_path):
    inner = jn.graph(lambda a, b: (a - b, {"twice": 2 * a}))

    @jn.graph
    def net(a, b):
        both = inner({"b": b, "a": a})
        h = jn.Dense(2)(both[0], name="own")
        return {"logits": jn.Dense(3)(a), "twice": both[1]["twice"], "h": h, "own": h, "given": b}

    x = {"a": X, "b": X[::-1]}
    jn.save(tmp_path / "model", initial(net, x))
    model = jn.load(tmp_path / "model")
    y, own = model(x), model.params["own"]
    assert model.net == net and model.params.keys() == {"logits", "own"}
    assert_close((y["twice"], y["given"], y["h"]), (2 * X, X[::-1], (X - X[::-1]) @ own["w"]))
    assert_close(output(jn.graph(lambda x: {"x": -x, "same": x}), X), {"x": -X, "same": X})
    assert_close(output(jn.graph(lambda x: x), X), X)


def test_calling_a_layer_with_weights_twice_needs_shared():
    relu, dense = jn.ReLU(), jn.Dense(4)
    jn.graph(lambda x: relu(relu(x)))
    for layer in dense, jn.Sequential(dense), jn.Remat(dense):
        with pytest.raises(ValueError, match=r"jn\.shared"):
            jn.graph(lambda x, layer=layer: layer(layer(x)))


def test_shared_weights(tmp_path):
    dense, tanh, x = jn.shared(jn.Dense(4)), jn.shared(jn.Tanh()), X[:, 0]
    for net in jn.graph(lambda x: tanh(dense(tanh(dense(x))))), jn.Sequential(dense, tanh, dense, tanh):
        jn.save(tmp_path / "model", initial(net, x))
        model = jn.load(tmp_path / "model")

        def twice(params):
            w, b = params["dense_0"]["w"], params["dense_0"]["b"][None]
            return jnp.tanh(jnp.tanh(x @ w + b) @ w + b).sum(-1).mean()

        grads = jn.value_and_grad(model.net, lambda y: y.sum(-1))(model.params, {}, x)[1]
        assert_close(grads, jax.grad(twice)(model.params))
    with pytest.raises(ValueError, match="both hold one shared layer"):
        jn.graph(lambda x: dense(jn.Sequential(dense)(x)))
    tied = jn.graph(lambda ids: jn.Unembedding(7)(jn.Embedding(7, 2)(ids, name="table"), shares="table"))
    assert initial(tied, np.zeros((1, 2), int)).params.keys() == {"table"}


def test_weights_that_nothing_uses_are_refused():
    def forgetful(x):
        jn.ReLU()(jn.Dense(2)(x))
        return jn.Dense(3)(x)

    with pytest.raises(ValueError, match=r"(?s)'dense_0' has weights.*jn.Dense\(2\)"):
        jn.graph(forgetful)

    @jn.graph
    def auxiliary(x):
        jn.Function(lambda h, add_loss: add_loss("size", h**2) or h)(jn.Dense(2)(x))
        return jn.Dense(3)(x)

    grads = jn.value_and_grad(auxiliary, lambda y: y.sum())(*auxiliary.init(jax.random.key(0), X), X)[1]
    assert grads["dense_0"]["w"].any()


@pytest.mark.slow
def test_a_trained_part_keeps_its_weights(tmp_path):
    x, y = blobs()
    x = 1000 * x + 5000  # first weights that fit drew would be rescaled for these
    part = jn.fit(
        jn.Sequential(jn.Dense(5), jn.BatchNorm(), jn.Tanh(), jn.Dense(3)), x, y, loss=CE, epochs=2
    ).model
    encoder = jn.shared(part)
    net = jn.graph(lambda x: jn.Dense(1)(encoder(x, name="encoder") + encoder(x), name="head"))
    assert_close(net.init(jax.random.key(1), x)[1]["encoder"], part.state, 0)
    model = jn.fit(net, x, 1000.0 * y, loss=MSE, epochs=1, optimizer=jn.Recipe(0.0)).model
    assert_close(model.params["encoder"], part.params, 1e-6)
    assert abs(model.params["head"]["w"]).max() > 50

    jn.save(tmp_path / "model", model)
    assert_close(jn.load(tmp_path / "model")(x), model(x), 0)
    fresh = jn.replace(model, "encoder/dense_1", jn.Dense(3), x).params["encoder"]
    assert not fresh["dense_1"]["b"].any() and fresh["dense_0"]["b"].any()


def test_a_model_is_called_like_a_layer():
    part = initial(jn.Dense(4), X, seed=5)
    net = jn.graph(lambda x: 2 * part(x, name="part"))
    assert_close(output(net, X), 2 * part(X))
    with pytest.raises(ValueError, match=r"jn\.shared"):
        jn.graph(lambda x: part(part(x)))


@pytest.mark.slow
def test_sweeps_keep_trained_parts_and_numbers_apart():
    x, y = blobs()
    parts = [initial(jn.Dense(3), x, seed) for seed in (1, 2)]
    nets = {str(i): jn.Sequential(part=part, relu=jn.ReLU()) for i, part in enumerate(parts)}
    runs = jn.fit_many(nets, x, y, loss=CE, optimizer=optax.sgd(0.0), epochs=1)
    assert_close([run.model.params["part"]["w"] for run in runs], [part.params["w"] for part in parts], 0)

    def scaled(scale):
        return jn.graph(lambda x: scale * jn.Dense(3)(x))

    runs = jn.fit_many(scaled, x, y, loss=CE, grid={"scale": [0.5, 3.0]}, epochs=2)
    assert_close(runs[1].model(x), jn.fit(scaled(3.0), x, y, loss=CE, epochs=2).model(x), 1e-4)
