"""Padding, states, ids and users' own cells."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalogue.case import lengths, normal

import jaxnet as jn
from jaxnet.layers.cells import LSTMCell

KEY = jax.random.key(0)
LOSS = jn.losses.cross_entropy


def model_of(net, x):
    """A model whose biases are not zero, which would hide padding that leaks."""
    rng = np.random.default_rng(0)
    shapes, state = jax.eval_shape(net.init, KEY, x)
    params = jax.tree.map(lambda p: rng.normal(scale=0.5, size=p.shape).astype(p.dtype), shapes)
    return jn.Model(net, params, state)


def assert_close(actual, expected):
    def compare(a, b):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5, equal_nan=False)

    jax.tree.map(compare, actual, expected)


# Right, left and gapped padding to twice the length, and a row of nothing else.
PADDINGS = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 1, 0], [0, 0, 0, 0, 0, 0]], bool)


def padded(x, filling=np.nan):
    result = np.full((*PADDINGS.shape, *x.shape[2:]), filling, x.dtype)
    result[PADDINGS] = x.reshape(-1, *x.shape[2:])
    return result


@pytest.mark.parametrize(
    "layer",
    [
        jn.RNN(3),
        jn.GRU(3, return_sequences=True),
        jn.Bidirectional(jn.LSTM(3)),
        jn.Attention(2),
        jn.Attention(2, causal=True),
        jn.Sequential(jn.LearnedPositions(6), jn.SinusoidalPositions()),
        jn.blocks.transformer_encoder(4, depth=1, heads=2, hidden=5),
    ],
    ids=["rnn", "gru", "bidirectional", "attention", "causal", "positions", "encoder"],
)
@pytest.mark.slow
def test_padding_changes_no_output_and_gets_no_gradient(layer):
    x = normal(3, 3, 4)
    params = model_of(layer, x).params

    @jax.jit
    def sweeps(x, mask):
        def total(params, x):
            done = layer.run(params, {}, x, jn.Context(mask=mask))
            counted = np.arange(len(x))[:, None] < 3 if done.mask is None else done.mask[..., None]
            counted = counted.reshape(counted.shape + (1,) * (done.y.ndim - counted.ndim))
            return jnp.sin(jnp.where(counted, done.y, 0)).sum(), (done, counted)

        automatic, (done, counted) = jax.grad(total, (0, 1), has_aux=True)(params, x)
        return done.y, automatic, layer.backward(params, done.cache, counted * jnp.cos(done.y))

    alone, (dparams, dx), _ = sweeps(x, None)
    y, *gradients = sweeps(padded(x), PADDINGS)
    assert np.isfinite(y).all()
    assert_close(y[:3] if y.ndim == 2 else y[PADDINGS].reshape(alone.shape), alone)
    for gradient in gradients:
        assert_close(gradient, (dparams, padded(np.asarray(dx), 0)))
        assert not gradient[1][~PADDINGS].any()


def test_cross_attention_ignores_padded_memory():
    queries, memory = normal(4, 2, 4), normal(3, 3, 5)
    model = model_of(jn.Attention(2), (queries[:3], memory))
    y = model((queries, padded(memory)), mask=(None, PADDINGS))
    assert_close(y[:3], model((queries[:3], memory)))
    assert_close(y[3], np.tile(model.params["output"]["b"], (2, 1)))


def test_a_causal_encoder_cannot_see_ahead():
    x = normal(2, 5, 4)
    model = model_of(jn.blocks.transformer_encoder(4, 1, 2, 5, causal=True), x)
    y, changed = model(x), model(np.concatenate([x[:, :3], normal(2, 2, 4)], axis=1))
    np.testing.assert_array_equal(y[:, :3], changed[:, :3])
    assert abs(y - changed)[:, 3:].min() > 0


def test_sinusoidal_positions():
    y, _ = jn.SinusoidalPositions().apply({}, {}, np.ones((1, 3, 5)))
    slowest = 2 / 10000 ** (4 / 5)
    middle = 2 / 10000 ** (2 / 5)
    assert_close(
        y[0, 2] - 1, np.array([np.sin(2), np.cos(2), np.sin(middle), np.cos(middle), np.sin(slowest)])
    )


@pytest.mark.parametrize("kind", [jn.GRU, jn.LSTM])
def test_step_by_step_equals_the_whole_sequence(kind):
    x = normal(2, 4, 3)
    model = model_of(kind(5, return_sequences=True, return_state=True), x)
    whole, state = model(x), model(x[:, :1])["state"]
    for t in range(1, 4):
        step = model((x[:, t : t + 1], state))
        state = step["state"]
        assert_close(step["output"], whole["output"][:, t : t + 1])
    assert_close(state, whole["state"])


@pytest.mark.slow
def test_an_encoder_and_a_decoder_learn_to_reverse_padded_words():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 4, 128)
    source, mask = rng.integers(1, 5, (128, 3)), lengths(*sizes, total=3)
    target = np.take_along_axis(source, (sizes[:, None] - 1 - np.arange(3)) % 3, axis=1)
    x = {"source": source, "previous": np.pad(target, [(0, 0), (1, 0)])[:, :-1]}
    net = jn.Graph(
        [
            jn.Node("embedding", jn.Embedding(5, 24), "source"),
            jn.Node("encoder", jn.LSTM(24, return_state=True), "embedding"),
            jn.Node("again", jn.Embedding(5, 24), "previous", shares="embedding"),
            jn.Node("decoder", jn.LSTM(24, return_sequences=True), ("again", "encoder.state")),
            jn.Node("logits", jn.Unembedding(5), "decoder", shares="embedding"),
        ],
        inputs=("source", "previous"),
    )
    masks = dict.fromkeys(x, mask)
    run = jn.fit(net, x, target, mask=masks, loss=LOSS, optimizer=optax.adam(0.02), epochs=150)
    assert run.model.params.keys() == {"embedding", "encoder", "decoder"}
    assert (run.model(x, mask=masks).argmax(-1) == target)[mask].all()


@pytest.mark.parametrize("backprop", ["manual", "autodiff"])
@pytest.mark.slow
def test_masks_mean_the_same_to_apply_fit_evaluate_and_the_model(backprop):
    rng = np.random.default_rng(0)
    ids, labels = rng.integers(6, size=(2, 3, 3))
    net = jn.Sequential(
        jn.Embedding(6, 4),
        jn.LearnedPositions(6),
        jn.GRU(4, return_sequences=True, reverse=True),
        jn.Attention(2),
        jn.Dense(6),
    )
    model, x, y = model_of(net, ids), padded(ids, -1), padded(labels, -100)
    (loss, _), gradient = jax.jit(jn.value_and_grad(net, LOSS))(model.params, {}, ids, labels)

    logits = model(x, mask=PADDINGS)
    assert_close(LOSS(logits[PADDINGS], labels.ravel()).mean(), loss)
    assert_close(jax.jit(net.apply)(model.params, {}, x, mask=PADDINGS)[0][PADDINGS], logits[PADDINGS])
    assert jn.evaluate(model, x, y, mask=PADDINGS, loss=LOSS)["loss"] == pytest.approx(float(loss), rel=1e-5)
    run = jn.fit(model, x, y, mask=PADDINGS, loss=LOSS, optimizer=optax.sgd(1), epochs=1, backprop=backprop)
    assert run.history["loss"][0] == pytest.approx(float(loss), rel=1e-5)
    assert_close(run.model.params, jax.tree.map(np.subtract, model.params, gradient))


TAGGER = jn.Sequential(jn.Embedding(200, 3), jn.Dense(2))


@pytest.mark.parametrize("bad", [200, -1, -200, 2**31 - 1])
def test_an_id_outside_the_table_is_never_another_token(bad):
    ids = np.array([[0, 199], [1, bad]])
    model = model_of(TAGGER, ids)
    y, _ = TAGGER.apply(model.params, {}, ids)
    np.testing.assert_array_equal(np.isnan(y).all(axis=-1), [[False, False], [False, True]])
    message = f"row 1, position .*{bad}: node 'embedding_0' has ids 0 to 199"
    with pytest.raises(jn.DataError, match=message):
        model(ids)
    with pytest.raises(jn.DataError, match=message):
        jn.fit(TAGGER, ids, np.zeros_like(ids), loss=LOSS)


def test_large_ids_are_never_wrapped():
    ids = np.array([[1, 2**32 + 1]])
    model = model_of(TAGGER, ids)
    for call in model, lambda ids: TAGGER.apply(model.params, {}, ids):
        with pytest.raises(jn.DataError, match="Renumber ids"):
            call(ids)
    with jax.enable_x64(True):
        y, _ = TAGGER.apply(model.params, {}, ids)
        np.testing.assert_array_equal(np.isnan(y).any(axis=-1), [[False, True]])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32])
def test_ids_of_any_integer_type(dtype):
    layer, table = jn.Embedding(300, 2), normal(300, 2)
    y, _ = layer.apply({"w": jnp.asarray(table)}, {}, np.array([0, 127, 44], dtype))
    assert_close(y, table[[0, 127, 44]])


@dataclass(frozen=True)
class Leaky(jn.Cell):
    """A cell with only a step, and with a count of steps in its state."""

    def init(self, key, x):
        return {"w": jax.random.normal(key, (x.shape[-1], self.features), x.dtype)}

    def start(self, zeros):
        return zeros, zeros[:, :1]

    def step(self, params, state, x):
        h, count = state
        return (h / 2 + jnp.sin(x @ params["w"] + count), count + 1), None


@dataclass(frozen=True)
class Doubled(LSTMCell):
    def step(self, params, state, x):
        return super().step(params, state, 2 * x)


@dataclass(frozen=True)
class Mistaken(LSTMCell):
    def backward(self, params, state, x, cache, dnext):
        return super().backward(params, state, 2 * x, cache, dnext)


def test_a_cell_of_your_own_computes_its_recurrence_and_is_saved(tmp_path):
    x = normal(2, 3, 4)
    model = model_of(jn.Recurrent(Leaky(2)), x)
    expected = sum(np.sin(x[:, t] @ model.params["w"] + t) / 2 ** (2 - t) for t in range(3))
    jn.save(tmp_path / "model.safetensors", model)
    assert_close(jn.load(tmp_path / "model.safetensors", custom=[Leaky])(x), expected)


@pytest.mark.parametrize(
    "layer", [jn.Bidirectional(jn.Recurrent(Leaky(2), return_sequences=True)), jn.Recurrent(Doubled(2))]
)
@pytest.mark.slow
def test_a_step_without_a_backward_gets_a_derived_one(layer):
    report = jn.check_gradients(jn.Sequential(own=layer, builtin=jn.Dense(2)), normal(4, 6, 2), mask=PADDINGS)
    assert report.ok, report
    assert report.derived == ("own",)


def test_a_wrong_backward_of_a_cell_is_found():
    report = jn.check_gradients(jn.Recurrent(Mistaken(2)), normal(2, 3, 2))
    assert [path for path, row in report.rows.items() if not row.ok] == ["w"]
    assert not report.derived


def test_the_program_does_not_grow_with_the_length():
    net = jn.Sequential(jn.LSTM(3), jn.Dense(2))
    step, params = jn.value_and_grad(net, LOSS), model_of(net, normal(2, 1, 3)).params
    short, long = (
        jax.jit(step).lower(params, {}, normal(2, n, 3), np.arange(2)).as_text() for n in (5, 1000)
    )
    assert short.count("\n") == long.count("\n")


@pytest.mark.slow
def test_bfloat16_weights_give_float32_results_close_to_the_exact_ones():
    ids = np.random.default_rng(0).integers(6, size=PADDINGS.shape)
    net = jn.Sequential(
        jn.Embedding(6, 4),
        jn.LearnedPositions(6),
        jn.LSTM(4, return_sequences=True),
        jn.GRU(4, return_sequences=True),
        jn.Attention(2),
        jn.Unembedding(6),
    )
    step = jax.jit(jn.value_and_grad(net, LOSS))
    params = model_of(net, ids).params
    narrow = jax.tree.map(lambda p: p.astype(jnp.bfloat16) if p.ndim > 1 else p, params)
    exact, rounded = (step(p, {}, ids, ids, mask=PADDINGS) for p in (params, narrow))
    assert rounded[0][0].dtype == np.float32
    for a, b in zip(jax.tree.leaves(exact), jax.tree.leaves(rounded), strict=True):
        np.testing.assert_allclose(b.astype(np.float32), a, atol=0.02, equal_nan=False)


X = normal(2, 3, 4)


@dataclass(frozen=True)
class Forgetful(Leaky):
    def step(self, params, state, x):
        return super().step(params, state, x)[0]


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (jn.Embedding(5, 2), X, r"expected integer ids, got float32. Convert them with x.astype\(int\)"),
        (jn.Sequential(jn.GRU(2), jn.GRU(2)), X, "gru_1.*return_sequences=True"),
        (jn.LSTM(2), X[:, :0], r"\(rows, positions, features\), got \(2, 0, 4\)"),
        (jn.LSTM(2), (X, normal(2, 2)), r"initial state of shape \(\(2, 2\), \(2, 2\)\), got \(2, 2\)"),
        (jn.GRU(2), (X, normal(1, 2)), r"initial state of shape \(2, 2\), got \(1, 2\)"),
        (jn.Bidirectional(jn.GRU(2)), (X, normal(2, 2)), "a pair of states"),
        (jn.Recurrent(Forgetful(2)), X, r"step to return \(state, cache\)"),
        (jn.Attention(3), X, "divide into 3 heads, got 4"),
        (jn.Attention(2), (X, X, X), r"or the two \(queries, memory\)"),
        (jn.Attention(2), (X, X[:1]), "equally many rows"),
        (jn.Attention(2, causal=True), (X, X[:, :1]), "to be causal, positions"),
        (jn.LearnedPositions(2), X, "at most 2 positions.*Raise max_length"),
    ],
)
def test_inputs_that_do_not_fit(layer, x, message):
    with pytest.raises(jn.ShapeError, match=f"at node 'it.*{message}"):
        jax.eval_shape(jn.Sequential(it=layer).init, KEY, x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jn.LSTM(0), "LSTM: features must be"),
        (lambda: jn.Recurrent(Leaky), "an instance of a subclass of jn.Cell"),
        (lambda: jn.Bidirectional(jn.Dense(2)), "such as jn.GRU"),
        (lambda: jn.Attention(2, dropout=1), "share to drop"),
        (lambda: jn.blocks.transformer_decoder(width=10, heads=4), "multiple of heads"),
    ],
)
def test_settings_that_make_no_sense(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
