"""Summaries, traces, diagnoses and the range test."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import CE, MSE, assert_close, blobs, initial
from sklearn.datasets import load_digits

import jaxnet as jn

BCE = jn.losses.binary_cross_entropy
PIXELS, DIGITS = (array[:256] for array in load_digits(return_X_y=True))
PIXELS = (PIXELS / 16).astype(np.float32)


def nested():
    return jn.Sequential(
        first=jn.Dense(4), block=jn.Remat(jn.Residual(jn.Dense(4), jn.Tanh())), head=jn.Dense(3)
    )


def twins():
    """Two inputs through one shared layer, two outputs, and a node that leads nowhere."""
    nodes = [
        jn.Node("left", jn.Dense(3), "a"),
        jn.Node("right", jn.Dense(3), "b", shares="left"),
        jn.Node("spare", jn.Dense(2), "left"),
        jn.Node("sum", jn.Add(), ("left", "right")),
    ]
    return jn.Graph(nodes, ("a", "b"), ("sum", "right"))


def test_a_trace_holds_the_gradients_that_autodiff_gives_inside_nested_graphs():
    x, y = blobs(6)
    model = initial(nested(), x)
    p = model.params

    def by_hand(nudges):
        values = {}

        def at(path, value):
            values[path] = value + nudges.get(path, 0)
            return values[path]

        def dense(own, x):
            return x @ own["w"] + own["b"][None]

        first = at("first", dense(p["first"], at("x", x)))
        inner = at("block/tanh_0", jnp.tanh(at("block/dense_0", dense(p["block"]["dense_0"], first))))
        return CE(at("head", dense(p["head"], at("block", at("block/add", inner + first)))), y).mean(), values

    trace = jax.jit(lambda model: jn.trace(model, x, y, loss=CE))(model)
    order = ["x", "first", "block/dense_0", "block/tanh_0", "block/add", "block", "head"]
    assert list(trace.activations) == list(trace.gradients) == order
    (loss, values), gradients = jax.jit(jax.value_and_grad(by_hand, has_aux=True))(
        {path: np.zeros(value.shape, np.float32) for path, value in trace.activations.items()}
    )
    assert_close((trace.loss, dict(trace.activations), dict(trace.gradients)), (loss, values, gradients))
    assert_close(trace.inputs["block/add"], (values["block/tanh_0"], values["first"]))


def test_a_trace_follows_shared_weights_several_outputs_and_sample_weights():
    x = {"a": blobs(6)[0], "b": blobs(6, 1)[0]}
    model, y = initial(twins(), x), {"sum": blobs(6)[1], "right": x["a"][:, :3]}
    loss, weight = {"sum": CE, "right": 0.5 * MSE}, np.arange(6.0)
    trace = jax.jit(lambda: jn.trace(model, x, y, loss=loss, sample_weight=weight))()
    step = jax.jit(jn.value_and_grad(model.net, loss, backprop="autodiff"))
    (value, _), grads = step(model.params, {}, x, y, sample_weight=weight)
    expected = {f"{node}/{name}": g for node, own in grads.items() for name, g in own.items()}
    assert_close((trace.loss, dict(trace.param_gradients)), (value, expected))
    assert_close(trace.gradients["spare"], np.zeros((6, 2)))


def test_a_trace_of_padded_sequences_in_training_mode():
    net = jn.Sequential(jn.Embedding(5, 4), jn.Dropout(0.5), jn.GRU(3, return_sequences=True))
    ids, key = np.arange(8).reshape(2, 4) % 5, jax.random.key(1)
    model, mask = initial(net, ids), np.array([[1, 1, 1, 1], [1, 1, 0, 0]], bool)
    trace = jax.jit(lambda: jn.trace(model, ids, ids % 3, loss=CE, mask=mask, train=True, key=key))()
    outputs = jax.jit(lambda: net.apply(model.params, {}, ids, train=True, key=key, mask=mask)[0])()
    assert_close(trace.activations["gru_0"], outputs)
    assert trace.gradients["x"] is None
    np.testing.assert_array_equal(trace.gradients["embedding_0"].any(axis=-1)[1, 2:], False)
    np.testing.assert_array_equal(trace.masks["gru_0"], mask)


def test_a_lone_layer_is_traced_as_one_node_and_under_vmap():
    x, y = blobs(6)
    model = initial(jn.Dense(3), x)
    each = jax.jit(jax.vmap(lambda x, y: jn.trace(model, x[None], y[None], loss=CE)))(x, y)
    errors = jax.nn.softmax(model(x)) - np.eye(3)[y]
    assert_close(each.param_gradients["dense_0/w"], x[:, :, None] * errors[:, None])
    assert jn.trace(model, x).gradients == {}


def test_explain_prints_the_step_by_hand():
    net = jn.Sequential(hidden=jn.Dense(2), relu=jn.ReLU(), output=jn.Dense(1))
    params = {
        "hidden": {"w": np.array([[0.10, -0.20], [-0.10, 0.10]]), "b": np.array([0.10, 0.05])},
        "output": {"w": np.array([[0.10], [-0.09]]), "b": np.array([0.10])},
    }
    lines = jn.explain(jn.Model(net, params, {}), [[1.0, 0.0]], [1], loss=BCE).split("\n  ")
    assert {
        "hidden[1] = 1 * (-0.2) + 0 * 0.1 + 0.05 = -0.15",
        "relu[1] = ReLU(-0.15) = 0",
        "d output = [-0.47004]",
        "d output/w[0, 0] = 0.2 * (-0.47004) = -0.094007",
        "d relu[0] = 0.1 * (-0.47004) = -0.047004",
        "d hidden[1] = 0 * 0.042303 = 0",
        "d hidden/b = [-0.047004, 0]",
    } <= set(lines)


def test_every_sum_that_explain_prints_is_true():
    x, y = blobs(1)
    texts = [
        jn.explain(initial(nested(), x), x, y, loss=CE),
        jn.explain(initial(twins(), (x, -x)), (x, -x), {"sum": y, "right": y}, loss={"sum": CE, "right": CE}),
    ]
    for text, fewest in zip(texts, (50, 8), strict=True):
        sums = re.findall(r"= ([-+*().\de ]+) = (\S+)", text)
        assert len(sums) >= fewest
        assert_close([eval(working) for working, _ in sums], [float(result) for _, result in sums], 1e-3)


def test_a_summary_counts_as_the_formulas_do():
    table = jn.summary(jn.blocks.mlp([100, 10]), PIXELS[:5])
    assert [(path, row.shape, row.parameters) for path, row in table.rows.items()] == [
        ("x", "(5, 64)", 0),
        ("dense_0", "(5, 100)", 6500),
        ("relu_0", "(5, 100)", 0),
        ("dense_1", "(5, 10)", 1010),
    ]
    assert table.rows["dense_0"].flops == 2 * 64 * 100 + 100
    assert str(table).splitlines()[-1].split() == ["total", "7,510", f"{table.flops:,}"]
    assert table._repr_html_().count("<tr>") == 6


def test_a_summary_follows_edges_into_nested_graphs_and_counts_shared_weights_once():
    x = blobs(2)[0]
    whole, top = jn.summary(initial(nested(), x), x), jn.summary(nested(), x, depth=1)
    assert whole.rows["block/add"].sources == ("block/tanh_0", "first")
    assert whole.rows["head"].sources == ("block/add",)
    assert list(top.rows) == ["x", "first", "block", "head"]
    assert (top.parameters, top.flops) == (whole.parameters, whole.flops)
    shared = jn.summary(twins(), {"a": x, "b": x})
    assert (shared.parameters, shared.rows["right"].layer) == (15 + 8, "Dense (shares left)")


def test_a_summary_of_resnet_18_has_the_published_number_of_parameters():
    image = jax.ShapeDtypeStruct((1, 224, 224, 3), np.float32)
    assert jn.summary(jn.blocks.resnet(18), image, depth=1).parameters == 11_689_512


def deep(activation, std=None, depth=10):
    dense = jn.Dense(16, initializer=std and jn.initializers.Normal(std))
    return jn.Sequential(*[dense, activation] * depth, head=jn.Dense(10))


def found(subject, x=PIXELS, y=DIGITS, loss=CE):
    return [(finding.kind, finding.path) for finding in jn.diagnose(subject, x, y, loss=loss)]


def edited(model, node, name, change):
    own = model.params[node] | {name: change(model.params[node][name])}
    return dataclasses.replace(model, params=model.params | {node: own})


@pytest.mark.parametrize("seed", range(3))
def test_planted_faults_are_found_where_they_are(seed):
    model = initial(jn.blocks.mlp([32, 32, 10]), PIXELS, seed)
    assert found(edited(model, "dense_1", "b", lambda b: b.at[:28].set(-9))) == [("dead units", "relu_1")]
    assert found(edited(model, "dense_1", "w", lambda w: w.at[3, 4].set(np.nan))) == [
        ("not finite", "dense_1")
    ]
    assert found(
        edited(edited(model, "dense_0", "w", lambda w: w * 1e30), "dense_1", "w", lambda w: w * 1e30)
    ) == [("not finite", "dense_1")]
    for x in PIXELS * 255, PIXELS / 1000, PIXELS + 9, PIXELS * np.where(np.arange(64) == 20, 30, 0.05)[None]:
        assert found(model, x)[0] == ("badly scaled inputs", "dense_0")
    for net, fault in [
        (deep(jn.Tanh(), 5, depth=1), ("saturated units", "tanh_0")),
        (deep(jn.Sigmoid()), ("vanishing gradients", "dense_0")),
        (deep(jn.LeakyReLU(), 1.5), ("exploding gradients", "dense_0")),
    ]:
        assert found(initial(net, PIXELS, seed)) == [fault]


def test_a_function_that_blocks_or_spoils_the_gradient_is_found():
    def around(*functions):
        return initial(jn.Sequential(jn.Dense(8), *map(jn.Function, functions), jn.Dense(10)), PIXELS)

    assert found(around(jnp.round)) == [("no gradient", "dense_0")]
    assert found(around(jnp.log)) == [("not finite", "function_0")]
    (finding,) = jn.diagnose(around(jnp.sin, lambda x: jnp.sqrt(x - x)), PIXELS, DIGITS, loss=CE)
    assert finding.path == "function_1"
    assert "backward pass" in finding.evidence
    assert "guard any log" in str(finding)
    x = {"a": PIXELS, "b": PIXELS}
    assert found(initial(twins(), x), x, {"sum": DIGITS % 3}, {"sum": CE}) == [("no gradient", "spare")]


def test_saturated_outputs_are_a_fault_only_when_wrong():
    x, y = np.repeat([[-1.0], [1.0]], 10, axis=0), np.repeat([0.0, 1.0], 10)
    for sign, faults in (1, []), (-1, [("saturated units", "sigmoid_0")]):
        params = {"dense_0": {"w": np.array([[sign * 8.0]]), "b": np.zeros(1)}}
        model = jn.Model(jn.Sequential(jn.Dense(1), jn.Sigmoid()), params, {})
        assert found(model, x, y, MSE) == faults


def test_zero_weights_in_the_head_and_scaling_in_the_network_are_not_faults():
    net = jn.Sequential(jn.Standardize(80, 100), jn.Dense(16), jn.ReLU(), head=jn.Dense(10))
    x = (PIXELS * 255).astype(np.uint8)
    assert found(edited(initial(net, x), "head", "w", jnp.zeros_like), x) == []


IMAGES = PIXELS.reshape(-1, 8, 8, 1)
TOKENS = (PIXELS[:, 26:38] * 16).astype(int)
PADDING = np.arange(12)[None] < 6 + np.arange(256)[:, None] % 7
NORMED = jn.Conv(8, (3, 3)), jn.BatchNorm()
HEALTHY = {
    "mlp": (jn.blocks.mlp([32, 32, 10], dropout=0.1), PIXELS, None),
    "cnn": (
        jn.Sequential(jn.Conv(8, (3, 3)), jn.ReLU(), jn.MaxPool((2, 2)), jn.Flatten(), jn.Dense(10)),
        IMAGES,
        None,
    ),
    "resnet": (
        jn.Sequential(
            jn.Residual(*NORMED, jn.ReLU(), *NORMED, shortcut=jn.Conv(8, (1, 1))),
            jn.ReLU(),
            jn.GlobalAveragePool(),
            jn.Dense(10),
        ),
        IMAGES,
        None,
    ),
    "lstm": (jn.Sequential(jn.Embedding(17, 8), jn.LSTM(16), jn.Dense(10)), TOKENS, PADDING),
    "transformer": (
        jn.Sequential(
            jn.Embedding(17, 16),
            jn.LearnedPositions(12),
            jn.blocks.transformer_encoder(16, depth=1, heads=2, hidden=16),
            jn.GlobalAveragePool(),
            jn.Dense(10),
        ),
        TOKENS,
        PADDING,
    ),
}


@pytest.mark.parametrize("family", HEALTHY)
@pytest.mark.slow
def test_healthy_networks_pass_in_silence(family):
    net, x, mask = HEALTHY[family]
    for seed in range(3):
        fresh = initial(net, x, seed)
        run = jn.fit(fresh, x, DIGITS, loss=CE, mask=mask, epochs=60, batch_size=32, seed=seed)
        assert run.history["loss"][-1] < 0.7 * run.history["loss"][0]
        for subject in fresh, run:
            assert str(jn.diagnose(subject, x, DIGITS, loss=CE, mask=mask)) == "No faults found."


@pytest.mark.slow
def test_going_on_from_trained_weights_is_not_a_fault():
    net, x, _ = HEALTHY["mlp"]
    for seed in range(3):
        model = net
        for _ in range(5):
            run = jn.fit(model, x, DIGITS, loss=CE, epochs=20, batch_size=32, seed=seed)
            assert found(run) == []
            model = run.model


@pytest.mark.slow
def test_runs_are_judged_by_their_curves():
    def faults(y, rates, **options):
        runs = jn.fit_many(
            jn.blocks.mlp([64, 10]),
            PIXELS,
            y,
            loss=CE,
            seeds=range(3),
            grid={"rate": rates},
            optimizer=lambda rate: optax.adam(rate),
            validation=0.25,
            epochs=40,
            batch_size=32,
            **options,
        )
        of_curves = "rate too low", "rate too high", "overfitting"
        return [[kind for kind, _ in found(run, PIXELS, y) if kind in of_curves] for run in runs]

    expected = [["rate too low"], [], [], ["rate too high"], ["rate too high"]]
    assert faults(DIGITS, [1e-5, 1e-3, 3e-3, 1.0, 1e30]) == [kinds for kinds in expected for _ in range(3)]
    noisy = np.where(np.arange(256) % 3, DIGITS, np.random.default_rng(0).integers(10, size=256))
    assert faults(noisy, [0.01]) == [["overfitting"]] * 3
    assert faults(noisy, [0.01], patience=20) == [[]] * 3


@pytest.mark.parametrize(
    ("losses", "faults"),
    [
        ([2, 1, 1, 1.5, 2, 3, 3], ["rate too high"]),
        ([2, 2, 1, 2, 1, 2, 1, 2, 1, 1.5, 1], ["rate too high"]),
        ([2, 1, 0.01, 0.001, 0.02, 0.002, 0.03, 0.001], []),
        ([0.7, 0.66, 0.65, 0.645, 0.643, 0.642], []),
        ([1, -1, -2, -2.5, -2.49, -2.51], []),
        ([1, 2], []),
    ],
)
def test_a_history_alone_is_enough_for_some_faults(losses, faults):
    run = jn.Run(jn.Model(jn.ReLU(), {}, {}), {"loss": np.array(losses, float)}, 0, "epochs", 100)
    assert [finding.kind for finding in jn.diagnose(run)] == faults


def test_the_range_test_finds_the_limit_of_stability_of_gradient_descent():
    x = np.random.default_rng(0).normal(size=(200, 3)) * [1, 3, 10]
    inputs = np.column_stack([x, np.ones(200)])
    limit = 2 / np.linalg.eigvalsh(inputs.T @ inputs / 200).max()
    rates = limit * np.array([0.01, 0.1, 0.8, 1.2, 100])
    loss = jn.losses.half_squared_error
    test = jn.find_rate(
        jn.Dense(1), x, x.sum(axis=1), loss=loss, optimizer=optax.sgd, rates=rates, batch_size=None
    )
    assert test.best == rates[2]
    assert test.losses[3] > 1e6
    assert str(test).splitlines()[-3].split()[1] == "diverged"


@pytest.mark.slow
def test_the_rate_found_trains_better_than_ones_far_from_it():
    net = jn.blocks.mlp([32, 10])
    best = jn.find_rate(net, PIXELS, DIGITS, loss=CE).best
    grid = {"learning_rate": [best / 100, best, best * 100]}
    runs = jn.fit_many(net, PIXELS, DIGITS, loss=CE, grid=grid, epochs=50, seeds=[1, 2])
    assert [run.settings["learning_rate"] for run in runs.ranked[:2]] == [best, best]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, y: jn.trace(m.net, x), "needs a Model"),
        (lambda m, x, y: jn.trace(m, x, y), "both y and loss"),
        (lambda m, x, y: jn.diagnose(m), "needs x, y and loss"),
        (lambda m, x, y: jn.diagnose(m, x, y + 1, loss=CE), "row 2, holds 3"),
        (lambda m, x, y: jn.diagnose(m, x * np.nan, y, loss=CE), "x, row 0"),
        (lambda m, x, y: jn.explain(m, x, y, loss=CE), "one row, got 6"),
        (lambda m, x, y: jn.explain(initial(jn.Dense(200), x), x[:1], y[:1], loss=CE), "Use jn.trace"),
        (lambda m, x, y: jn.summary(m, x[:, :2]), "at node 'dense_0'"),
        (lambda m, x, y: jn.summary(m, x, depth=0), "depth"),
        (lambda m, x, y: jn.find_rate(m, x, y, loss=CE, optimizer=optax.adam(0.1)), "function of the rate"),
        (lambda m, x, y: jn.find_rate(m, x, y, loss=CE, rates=[0, 1]), "positive"),
    ],
)
def test_misuse_is_explained(call, message):
    x, y = blobs(6)
    with pytest.raises((TypeError, ValueError), match=message):
        call(initial(jn.Dense(3), x), x, y)
