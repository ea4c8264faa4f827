from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CE, MSE, assert_close, blobs, compilations, initial, noisy_net
from hypothesis import given
from hypothesis import strategies as st

import jaxnet as jn

KEY = jax.random.key(0)
ONE_INPUT = [
    jn.Dense(3),
    jn.Tanh(),
    jn.PReLU(),
    jn.GELU(),
    jn.BatchNorm(),
    jn.LayerNorm(),
    jn.Dropout(0.3),
    jn.Softmax(),
]


@st.composite
def graphs(draw, depth=1, outputs=2):
    """Any wiring of width-3 layers, with nested graphs, dead ends and shared weights."""
    names, nodes = ["x"], [jn.Node("first", jn.Dense(3), "x")]
    for index in range(draw(st.integers(2, 6))):
        names.append(nodes[-1].name)
        source, name = st.sampled_from(names), f"node_{index}"
        kind = draw(st.sampled_from(["plain", "merge", "shared", *["nested"] * depth]))
        if kind == "merge":
            node = jn.Node(
                name, draw(st.sampled_from([jn.Add(), jn.Multiply()])), (draw(source), draw(source))
            )
        elif kind == "shared":
            node = jn.Node(name, jn.Dense(3), draw(source), shares="first")
        else:
            node = jn.Node(
                name, draw(graphs(0, 1) if kind == "nested" else st.sampled_from(ONE_INPUT)), draw(source)
            )
        nodes.append(node)
    return jn.Graph(
        nodes, outputs=nodes[-1].name if outputs == 1 else (nodes[-1].name, draw(st.sampled_from(names[1:])))
    )


@given(graphs())
@pytest.mark.slow
def test_random_graphs(tmp_path_factory, net):
    x, y, weights = np.random.default_rng(0).normal(size=(3, 2, 5, 3))
    with jax.enable_x64(True):
        model = initial(net, x[0])
        losses, penalty = dict(zip(net.outputs, (MSE, 0.5 * jn.losses.huber), strict=True)), jn.losses.L2(0.1)

        def gradient(path, x, y):
            step = jn.value_and_grad(net, losses, penalty=penalty, backprop=path)
            return step(
                model.params,
                model.state,
                x,
                dict.fromkeys(losses, y),
                key=KEY,
                sample_weight=weights[0, :, 0] ** 2,
            )

        @jax.jit
        def everything(x, y):
            mapped = jax.vmap(lambda x, y: gradient("manual", x, y))(x, y)
            return (
                gradient("manual", x[1], y[1]),
                gradient("autodiff", x[1], y[1]),
                jax.tree.map(lambda a: a[1], mapped),
            )

        manual, automatic, mapped = everything(x, y)
        assert_close(manual, automatic, 1e-10)
        assert_close(mapped, manual, 1e-10)
        path = tmp_path_factory.mktemp("graph") / "model"
        jn.save(path, model)
        assert jn.load(path).net == net
        assert_close(jn.load(path).params, model.params, 0)


def test_names_and_shapes():
    net = jn.Sequential(jn.Dense(5), jn.ReLU(), jn.Dense(4), encoder=jn.Sequential(jn.Dense(2, bias=False)))
    params, state = net.init(KEY, np.zeros((7, 3)))
    shapes = {
        "dense_0": {"w": (3, 5), "b": (5,)},
        "dense_1": {"w": (5, 4), "b": (4,)},
        "encoder": {"dense_0": {"w": (4, 2)}},
    }
    assert (jax.tree.map(jnp.shape, params), state) == (shapes, {})


def test_a_shape_error_names_the_node_and_both_shapes():
    model = initial(jn.Sequential(encoder=jn.Sequential(jn.Tanh(), jn.Dense(2))), np.zeros((1, 3)))
    for call in model, lambda x: model.net.apply(model.params, model.state, x):
        with pytest.raises(jn.ShapeError, match=r"'encoder/dense_0': expected 3 features .* \(6, 4\)"):
            call(np.zeros((6, 4)))
    with pytest.raises(
        jn.ShapeError, match=r"'residual/add': expected inputs of one shape.*\(1, 2\), \(1, 3\)"
    ):
        jn.Sequential(residual=jn.Residual(jn.Dense(2))).init(KEY, np.zeros((1, 3)))
    with pytest.raises(jn.ShapeError, match=r"'function_0'.*\(1, 3\)"):
        jn.Sequential(jn.Function(lambda x: x @ x)).init(KEY, np.zeros((1, 3)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: jn.Graph([jn.Node("a", jn.Tanh(), "b"), jn.Node("b", jn.Tanh(), "a")]),
            "'b', which is not defined before",
        ),
        (lambda: jn.Graph([jn.Node("a", jn.Tanh(), "x"), jn.Node("a", jn.Tanh(), "a")]), "each name once"),
        (lambda: jn.Graph([jn.Node("head", jn.Tanh(), "x")], outputs="haed"), "Did you mean 'head'"),
        (lambda: jn.Sequential(jn.ReLU), "Call the class"),
        (lambda: jn.Sequential(jnp.sin), "jn.Function"),
        (lambda: jn.Dense(784, 10), "infers its inputs"),
        (lambda: jn.Dense(0), "at least 1"),
        (lambda: jn.Dropout(1.0), "below 1"),
        (lambda: jn.BatchNorm(64), "inferred"),
        (lambda: jn.Dense(2, connections=np.ones((3, 3))), "connections"),
        (
            lambda: jn.Graph(
                [jn.Node("a", jn.Dense(2), "x"), jn.Node("b", jn.Dense(2), "a", shares="a")]
            ).init(KEY, np.zeros((1, 3))),
            "expected to share",
        ),
    ],
)
def test_bad_networks(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("activation", "variance"), [(jn.ReLU(), 2 / 400), (jn.GELU(), 2 / 400), (jn.Tanh(), 2 / 500)]
)
def test_weights_suit_the_activation_that_they_feed(activation, variance):
    params, _ = jn.Sequential(jn.Dense(100), jn.BatchNorm(), activation).init(KEY, np.zeros((1, 400)))
    assert params["dense_0"]["w"].var() == pytest.approx(variance, rel=0.03)


def test_adding_a_node_changes_no_other_nodes_weights():
    x = np.zeros((1, 3))
    few, _ = jn.Sequential(head=jn.Dense(2)).init(KEY, x)
    more, _ = jn.Sequential(jn.Dense(3), head=jn.Dense(2)).init(KEY, x)
    assert_close(more["head"], few["head"], 0)


def test_dropout():
    net = jn.Graph(
        [jn.Node("a", jn.Dropout(0.2), "x"), jn.Node("b", jn.Dropout(0.2), "x")], outputs=("a", "b")
    )
    ones = np.ones((400, 256), np.float32)
    y, later = (jax.device_get(net.apply({}, {}, ones, train=True, key=jax.random.key(s))[0]) for s in (0, 1))
    assert set(np.unique(y["a"])) == {0, 1.25}
    assert (y["a"] == 0).mean() == pytest.approx(0.2, abs=0.005)
    for other in y["b"], later["a"], np.roll(y["a"], 1, axis=0), np.roll(y["a"], 1, axis=1):
        assert abs(np.corrcoef(y["a"].ravel(), other.ravel())[0, 1]) < 0.015
    assert_close(net.apply({}, {}, ones)[0]["a"], ones, 0)
    with pytest.raises(ValueError, match=r"'a'.*pass key="):
        net.apply({}, {}, ones, train=True)


def test_batch_norm_ignores_padding():
    x, mask = np.array([[1, 2, 3, 4, 5, 9, 9, np.nan, 9, 9]])[..., None], np.arange(10)[None] < 5
    model = initial(jn.BatchNorm(momentum=0, epsilon=0), x)
    y, state = model.net.apply(model.params, model.state, x, train=True, mask=mask)
    assert_close(state, {"mean": [3.0], "variance": [2.0]})
    assert_close(y[0, :5, 0], np.arange(-2, 3) / 2**0.5)


@dataclass(frozen=True)
class Cube(jn.Layer):
    def forward(self, params, state, x, ctx):
        return x**3, state, None


@dataclass(frozen=True)
class WrongCube(jn.Layer):
    factor: float

    def forward(self, params, state, x, ctx):
        return x**3, state, x

    def backward(self, params, cache, dy):
        return {}, self.factor * cache**2 * dy


@dataclass(frozen=True)
class WrongSoftmax(jn.Softmax):
    """Right for a gradient of all ones, which is why the check draws a random one."""

    def backward(self, params, cache, dy):
        return {}, cache * (dy - dy.mean(axis=-1, keepdims=True))


@dataclass(frozen=True)
class SquaredDense(jn.Dense):
    def forward(self, params, state, x, ctx):
        y, state, cache = super().forward(params, state, x, ctx)
        return y**2, state, cache


@pytest.mark.parametrize("planted", [WrongCube(2.0), WrongCube(3.000001), WrongCube(np.nan), WrongSoftmax()])
def test_the_check_catches_a_wrong_backward(planted):
    report = jn.check_gradients(jn.Sequential(jn.Dense(3), planted, jn.Dense(2)), blobs(4)[0])
    assert not report.ok
    assert [path for path, row in report.rows.items() if row.ok] == ["dense_1/b", "dense_1/w"]
    assert "WRONG" in next(line for line in str(report).splitlines() if line.startswith("dense_0/w"))


def test_finite_differences_catch_what_both_paths_get_wrong():
    report = jn.check_gradients(
        jn.Sequential(jn.Dense(2), jn.Function(lambda x: x * jax.lax.stop_gradient(x))), blobs(4)[0]
    )
    assert report.rows["dense_0/w"].autodiff < 1e-10 < 0.01 < report.rows["dense_0/w"].numeric


def test_units_without_a_backward_get_one_and_are_reported():
    report = jn.check_gradients(jn.Sequential(jn.Dense(3), Cube(), SquaredDense(2)), blobs(4)[0])
    assert report.ok
    assert report.derived == ("cube_0", "squareddense_0")
    assert "jax.vjp" in str(report)


@dataclass(frozen=True)
class WrongCell(jn.Cell):
    def init(self, key, x):
        return {}

    def step(self, params, state, x):
        return x, None

    def backward(self, params, state, x, cache, dnext):
        return {}, 0 * dnext, 2 * dnext


@pytest.mark.parametrize(
    "doubling", [[WrongCube(6.0)], [jn.Reshape((1, 3)), jn.Bidirectional(jn.Recurrent(WrongCell(3)))]]
)
@pytest.mark.slow
def test_a_users_backward_runs_only_on_request(doubling):
    (x, y), net = blobs(6), jn.Sequential(jn.Dense(3), *doubling)
    model = initial(net, x)
    default, manual, automatic = (
        jn.value_and_grad(net, CE, backprop=b)(model.params, {}, x, y)[1]
        for b in (None, "manual", "autodiff")
    )
    assert_close(default, automatic)
    assert_close(manual, jax.tree.map(lambda g: 2 * g, automatic))


def test_a_model_takes_any_number_of_rows_in_a_few_programs():
    x = blobs(5000)[0]
    model = initial(jn.Sequential(jn.Dense(7), jn.Dropout(0.5), jn.Tanh()), x)
    expected = np.asarray(model.net.apply(model.params, model.state, x)[0])
    with compilations() as seen:
        for rows in [*range(1, 100), 5000]:
            assert_close(model(x[:rows]), expected[:rows])
    assert 1 <= len(seen) <= 5
    assert_close(model(x, batch_size=np.int64(777)), expected)
    assert isinstance(model(x[:2].tolist()), np.ndarray)
    assert isinstance(model(jnp.asarray(x[:2])), jax.Array)


@pytest.mark.parametrize("rows", [1, 3, 101, 600, 4096 + 4096 + 5])
def test_a_model_gives_the_same_outputs_under_every_tuning(rows):
    x = np.random.default_rng(0).normal(size=(rows, 300)).astype(np.float32)
    model = initial(jn.Sequential(jn.Dense(200), jn.Tanh(), jn.Dense(3)), x)
    first, second = (model.params[name]["w"] for name in ("dense_0", "dense_1"))
    expected = np.tanh(np.float64(x) @ np.asarray(first)) @ np.asarray(second)
    assert_close(model(x), expected)
    assert_close(jn.evaluate(model, x, np.zeros((rows, 3)), loss=MSE)["loss"], (expected**2).mean())
    x[-1, -1] = np.inf
    with pytest.raises(jn.DataError, match=f"row {rows - 1}, position"):
        model(x)


@pytest.mark.parametrize("shape", [(3, 5), (64, 128), (3, 3, 20, 70), (600, 500)])
@pytest.mark.slow
def test_first_weights_are_jaxs_own_draws_with_and_without_jit(shape):
    key, draw = jax.random.key(7), jn.initializers.Normal(0.5)
    expected = 0.5 * jax.random.normal(key, shape)
    assert_close(draw(key, shape, jnp.float32), expected, 1e-6)
    assert_close(jax.jit(lambda key: draw(key, shape, jnp.float32))(key), expected, 1e-6)


def test_a_mapped_initialiser_draws_no_more_than_it_needs():
    x, layer = np.ones((1, 32, 32, 3), np.float32), jn.LocallyConnected(4, (3, 3))
    memory = jax.jit(layer.init).lower(jax.random.key(0), x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * memory.output_size_in_bytes


def test_layers_of_other_sizes_are_initialised_without_compiling():
    x = blobs()[0]
    initial(noisy_net(), x)
    with compilations() as seen:
        initial(jn.Sequential(jn.Dense(37), jn.BatchNorm(), jn.Dense(41), jn.LayerNorm()), x)
    assert not seen


def test_a_model_passes_through_transformations():
    x = blobs(4)[0]
    model = initial(jn.Sequential(jn.Dense(1)), x)
    assert_close(jax.jit(lambda: model(x))(), model(x))
    assert_close(jax.grad(lambda model: model(x).sum())(model).params["dense_0"]["w"][:, 0], x.sum(axis=0))


def test_a_model_names_bad_inputs_and_the_source_of_a_nan():
    model = initial(jn.Sequential(jn.Function(jnp.log), jn.ReLU(), jn.Dense(1)), np.ones((1, 1)))
    with pytest.raises(jn.DataError, match=r"row 1, position \(0\), holds inf"):
        model([[1], [np.inf]])
    with pytest.raises(jn.DataError, match="row 2 is NaN: node 'function_0'"):
        model([[1.0], [2], [-1]])
    with pytest.raises(jn.DataError, match=r"row 1.*4294967296.*int32"):
        model(np.array([[0], [2**32]]))
    with pytest.raises(jn.DataError, match="int32"):
        model.net.apply(model.params, model.state, np.array([[2**32]]))


def test_cutting_a_model_and_replacing_its_head():
    x = blobs(5)[0]
    model = initial(jn.Sequential(body=noisy_net(), head=jn.Dense(2)), x, seed=3)
    features = jn.cut(model, "body/dense_0")
    assert_close(features(x), x @ model.params["body"]["dense_0"]["w"])
    assert (list(features.params["body"]), features.state) == (["dense_0"], {})

    tuned = jn.replace(model, "head", jn.Dense(7), x)
    assert tuned(x).shape == (5, 7)
    assert_close((tuned.params["body"], tuned.state), (model.params["body"], model.state), 0)
    with pytest.raises(jn.ShapeError, match=r"'head'.*\(3, 2\).*\(4, 2\)"):
        jn.replace(model, "body/dense_1", jn.Dense(4), x)
    with pytest.raises(ValueError, match="Did you mean 'body/relu_0'"):
        jn.cut(model, "body/relu")


@pytest.mark.parametrize(
    "first",
    [jn.Flatten(), jn.Reshape((4,)), jn.ReLU(), jn.Sequential(jn.Flatten()), jn.Residual(jn.Dropout(0.0))],
    ids=lambda layer: type(layer).__name__,
)
def test_uint8_inputs_act_as_their_values_whatever_comes_first(first):
    pixels, y = np.random.default_rng(0).integers(256, size=(6, 4), dtype=np.uint8), np.arange(6) % 2
    net = jn.Sequential(first, jn.Standardize(std=255), jn.Dense(2))
    params, state = net.init(jax.random.key(0), pixels)
    manual, auto = (
        jn.value_and_grad(net, jn.losses.cross_entropy, backprop=b) for b in ("manual", "autodiff")
    )
    assert_close(manual(params, state, pixels, y), auto(params, state, pixels.astype(np.float32), y))


def test_a_single_row_is_checked_like_many():
    x = np.float32([[1, 2], [-np.inf, 0], [3, -1]])
    net = jn.Graph(
        [jn.Node("a", jn.ReLU(), "x"), jn.Node("b", jn.Function(jnp.sqrt), "x")], outputs=("a", "b")
    )
    model = jn.Model(net, {}, {})
    assert_close(model(x[:1]), {"a": x[:1], "b": np.sqrt(x[:1])})
    with pytest.raises(jn.DataError, match="holds -inf"):
        jn.Model(jn.ReLU(), {}, {})(x[1:2])
    with pytest.raises(jn.DataError, match="node 'b'"):
        model(x[2:])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"w": np.ones((4, 3)), "bias": np.ones(3)}, "no array 'body/dense_0/bias'"),
        ({"w": np.ones((4, 3))}, "lacks the array 'body/dense_0/b'"),
        ({"w": np.ones((4, 7)), "b": np.ones(7)}, r"'body/dense_0/[wb]' to have the shape"),
        ({"w": np.ones((4, 3)), "b": np.ones(1)}, r"'body/dense_0/b' to have the shape \(3,\)"),
    ],
)
def test_arrays_that_are_not_the_networks_are_refused_by_path(arrays, message):
    (x, y), model = (
        blobs(),
        jn.Model(jn.Sequential(body=jn.Sequential(jn.Dense(3))), {"body": {"dense_0": arrays}}, {}),
    )
    for use in (
        lambda: model(x),
        lambda: jn.evaluate(model, x, y, loss=CE),
        lambda: jn.fit(model, x, y, loss=CE),
    ):
        with pytest.raises(jn.ShapeError, match=message):
            use()


def test_remat_changes_no_first_weights():
    x = np.zeros((1, 3))
    for layers in (jn.Remat(jn.Dense(64)), jn.ReLU()), (jn.Dense(64), jn.Remat(jn.ReLU())):
        assert_close(
            jn.Sequential(*layers).init(KEY, x), jn.Sequential(jn.Dense(64), jn.ReLU()).init(KEY, x), 0
        )
