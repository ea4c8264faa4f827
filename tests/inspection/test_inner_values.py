"""Inner values, interventions, patching and attributions, against computations written out by hand."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import CE, MSE, assert_close, blobs, compilations, initial

import jaxnet as jn

RNG = np.random.default_rng(0)
X, OTHER = RNG.normal(size=(2, 3, 5, 4)).astype(np.float32)
IDS = RNG.integers(0, 11, (3, 5))
MASK = np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0]], bool)
V = RNG.normal(size=(1, 1, 8)).astype(np.float32)


def language_model():
    body = jn.blocks.transformer_encoder(8, depth=2, heads=2, hidden=8, causal=True)
    net = jn.Sequential(
        table=jn.Embedding(11, 8), places=jn.LearnedPositions(80), body=body, head=jn.Dense(11)
    )
    return initial(net, IDS)


def recurrent_model():
    return initial(
        jn.Sequential(table=jn.Embedding(11, 8), rnn=jn.LSTM(8, return_sequences=True), head=jn.Dense(11)),
        IDS,
    )


def attention_by_hand(p, x, at):
    def dense(name, x):
        return x @ p[name]["w"] + p[name]["b"][None, None]

    q, k, v = (at(name, dense(name, x).reshape(3, 5, 2, 2)) for name in ("query", "key", "value"))
    scores = jnp.where(np.tri(5, dtype=bool)[None, None], jnp.einsum("rqhd,rkhd->rhqk", q, k) / 2**0.5, -1e30)
    heads = at("heads", jnp.einsum("rhqk,rkhd->rqhd", at("pattern", jax.nn.softmax(scores)), v))
    return dense("output", heads.reshape(3, 5, 4))


def lstm_by_hand(p, x, at):
    h, c, outputs = jnp.zeros((3, 4)), 0, []
    for t in range(5):
        i, f, g, o = jnp.split(x[:, t] @ p["w"] + h @ p["u"] + p["b"][None], 4, -1)
        i, f, o = (
            at(f"{n}_gate", jax.nn.sigmoid(z), t) for n, z in [("input", i), ("forget", f), ("output", o)]
        )
        c = at("cell", f * c + i * jnp.tanh(g), t)
        outputs.append(h := o * jnp.tanh(c))
    return jnp.stack(outputs, 1)


def gru_by_hand(p, x, at):
    h, outputs = jnp.zeros((3, 4)), []
    for t in range(5):
        (xr, xz, xn), (hr, hz, hn) = (
            jnp.split(x[:, t] @ p["w"] + p["b"][None], 3, -1),
            jnp.split(h @ p["u"], 3, -1),
        )
        r, z = at("reset_gate", jax.nn.sigmoid(xr + hr), t), at("update_gate", jax.nn.sigmoid(xz + hz), t)
        outputs.append(h := z * h + (1 - z) * jnp.tanh(xn + r * (hn + p["reset_b"][None])))
    return jnp.stack(outputs, 1)


BY_HAND = {
    "attention": (jn.Attention(2, causal=True), attention_by_hand),
    "lstm": (jn.LSTM(4, return_sequences=True), lstm_by_hand),
    "gru": (jn.GRU(4, return_sequences=True), gru_by_hand),
}


@pytest.mark.parametrize("kind", BY_HAND)
def test_inner_values_and_their_gradients_are_those_written_out_by_hand(kind):
    layer, by_hand = BY_HAND[kind]
    model = initial(jn.Sequential(node=layer), X)
    seen = jn.trace(model, X, OTHER, loss=MSE, only="node/*")

    def loss(nudges):
        values = {}

        def at(name, value, t=None):
            value += nudges[f"node/{name}"][:, slice(None) if t is None else t]
            values.setdefault(f"node/{name}", []).append(value)
            return value

        y = by_hand(model.params["node"], X, at)
        return MSE(y, OTHER).mean(), {p: v[0] if len(v) == 1 else jnp.stack(v, 1) for p, v in values.items()}

    gradients, values = jax.jit(jax.grad(loss, has_aux=True))(
        jax.tree.map(np.zeros_like, dict(seen.activations))
    )
    assert_close((dict(seen.activations), dict(seen.gradients)), (values, gradients))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("attention", "key"), ("attention", "pattern"), ("lstm", "cell"), ("gru", "update_gate")],
)
@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.slow
def test_a_changed_inner_value_acts_and_trains_as_by_hand(kind, name, by_position):
    layer, by_hand = BY_HAND[kind]
    model = initial(layer, X)
    change = (lambda v: v.at[:, 1].multiply(0.5)) if by_position else (lambda v: v * v)
    changed = jn.intervene(model, {f"*/{name}": change})

    def at(own, value, t=None):
        if own != name or (by_position and t not in (None, 1)):
            return value
        return 0.5 * value if by_position and t else change(value)

    expected = jax.jit(jax.value_and_grad(lambda p: MSE(by_hand(p, X, at), OTHER).mean()))(model.params)
    for backprop in "manual", "autodiff":
        (loss, _), grads = jax.jit(jn.value_and_grad(changed.net, MSE, backprop=backprop))(
            model.params, {}, X, OTHER
        )
        assert_close((loss, grads), expected)


@pytest.mark.slow
def test_long_attention_gives_its_whole_pattern_only_when_asked():
    x = RNG.normal(size=(1, 300, 4)).astype(np.float32)
    model = initial(jn.Sequential(look=jn.Attention(2, causal=True, kv_heads=1, rotary=True)), x)
    seen = jn.trace(model, x, only=["look", "*/pattern", "*/query", "*/key"]).activations
    scores = np.einsum("rqhd,rkd->rhqk", seen["look/query"], seen["look/key"][:, :, 0]) / 2**0.5
    assert_close(seen["look/pattern"], jax.nn.softmax(np.where(np.tri(300), scores, -np.inf)))
    assert_close(seen["look"], model(x))
    assert "300,300" not in str(jax.make_jaxpr(lambda: jn.trace(model, x, only="*/heads"))())


@dataclass(frozen=True)
class Running(jn.Layer):
    """Causal, and so run with its real positions moved to the front."""

    def forward(self, params, state, x, ctx):
        return 2 * ctx.expose("total", jnp.cumsum(x, 1)), state, None


@pytest.mark.slow
def test_a_users_value_is_shown_and_changed_where_it_lies_under_a_mask():
    model = initial(jn.Sequential(own=Running()), X)
    seen = jn.trace(model, X, OTHER, loss=MSE, mask=MASK, only="own*")
    assert_close(seen.activations["own/total"][MASK], np.cumsum(X * MASK[..., None], 1)[MASK])
    assert_close(seen.gradients["own/total"], 2 * seen.gradients["own"])
    assert_close(jn.intervene(model, {"*/total": OTHER})(X, mask=MASK)[MASK], 2 * OTHER[MASK])
    assert_close(jn.patch(model, OTHER, X, jnp.sum, at="*/total")["own/total"], model(OTHER).sum(), 1e-4)
    with pytest.raises(jn.ShapeError, match="Did you mean 'own/total'"):
        jn.intervene(model, {"own/totl": 0})(X)


@pytest.mark.slow
def test_a_pattern_reaches_built_in_values_and_a_users_alike():
    @dataclass(frozen=True)
    class Gate(jn.Layer):
        def forward(self, params, state, x, ctx):
            return ctx.expose("gate", jax.nn.sigmoid(x)), state, None

    model = initial(jn.Sequential(gru=jn.GRU(2), f=jn.Function(jnp.sin), own=Gate()), X)
    assert [*jn.patch(model, X, OTHER, jnp.sum, at="*gate")] == [
        "gru/reset_gate",
        "gru/update_gate",
        "own/gate",
    ]
    for pattern in "*gate", "*/gate":
        assert_close(jn.intervene(model, {pattern: 0.25})(X), np.full((3, 2), 0.25))
    assert_close(jn.intervene(model, {"*/update_gate": 1})(X), np.full((3, 2), 0.5))


def test_counts_among_several_inputs_are_attributed():
    net = jn.Graph(
        [jn.Node("a", jn.Dense(1), "counts"), jn.Node("sum", jn.Add(), ("a", "b"))], ("counts", "b")
    )
    x = {"counts": IDS, "b": X[:, 0, :1]}
    model = initial(net, x)
    assert_close(jn.attribute(model, x), {"counts": IDS * np.asarray(model.params["a"]["w"]).T, "b": x["b"]})


def test_values_that_name_no_single_array_are_left_out():
    @dataclass(frozen=True)
    class Awkward(jn.Layer):
        def forward(self, params, state, x, ctx):
            x = ctx.expose("twice", ctx.expose("twice", x) + 1)
            return ctx.expose("once", jax.vmap(lambda row: ctx.expose("mapped", row))(x)), state, None

    seen = jn.trace(initial(jn.Sequential(own=Awkward()), X), X)
    assert list(seen.activations) == ["x", "own/once", "own"]


@pytest.mark.slow
def test_both_directions_have_their_gates():
    model = initial(jn.Sequential(both=jn.Bidirectional(jn.GRU(4))), X)
    y = jn.intervene(model, {"both/reverse/update_gate": 1})(X, mask=MASK)
    assert_close((y[:, :4], y[:, 4:]), (model(X, mask=MASK)[:, :4], np.zeros((3, 4))))


@pytest.mark.slow
def test_a_change_shows_in_trace_and_cut_and_changes_add_up_in_order():
    model = language_model()
    before = jn.trace(model, IDS, only=["body/block_0", "head"]).activations
    for path, value in before.items():
        twice = jn.intervene(jn.intervene(model, {path: lambda h: h + 1}), {path: lambda h: 2 * h})
        assert twice.params is model.params
        assert_close(jn.cut(twice, path)(IDS), 2 * (value + 1))
    assert_close(jn.trace(twice, IDS, only="head").activations["head"], 2 * (value + 1))


@pytest.mark.slow
def test_inputs_and_graphs_with_several_outputs_can_be_changed():
    inner = jn.Graph([jn.Node("a", jn.Tanh(), "x"), jn.Node("b", jn.ReLU(), "a")], outputs=("a", "b"))
    model = initial(jn.Graph([jn.Node("in", inner, "x"), jn.Node("sum", jn.Add(), ("in.a", "in.b"))]), X)
    changed = jn.intervene(model, {"x": lambda x: x + 1, "in": lambda y: y | {"a": -y["a"]}})
    changed = jn.intervene(changed, {"x": lambda x: 2 * x})
    assert_close(changed(X), np.maximum(-np.tanh(2 * (X + 1)), 0))
    assert jn.check_gradients(changed, X).ok


@pytest.mark.slow
def test_a_sweep_over_the_values_put_in_compiles_once():
    model = recurrent_model()

    def steered(v):
        return jn.intervene(model, {"table": lambda h: h + v, "rnn/cell": lambda c: c + v})(IDS, mask=MASK)

    sweep, vectors = jax.jit(steered), [V * size for size in range(3)]
    with compilations() as seen:
        results = [sweep(v) for v in vectors]
    assert len(seen) == 1
    assert_close(jax.jit(jax.vmap(steered))(np.stack(vectors)), np.stack(results))
    assert_close(results[2], steered(vectors[2]))


@pytest.mark.slow
def test_under_a_mask_each_row_gets_what_it_would_alone():
    def centred(h, mask):
        return h - h.mean(1, keepdims=True, where=mask[..., None])

    changes = {"places": centred, "*/pattern": lambda p: p + 0.1, "*/heads": lambda h: h.at[:, :, 1].set(0)}
    model = jn.intervene(language_model(), changes)
    assert_close(model(IDS, mask=MASK)[1, 2:], model(IDS[1:2, 2:])[0])
    with pytest.raises(jn.ShapeError, match="lambda h, mask"):
        jn.intervene(model, {"table": lambda h: h - h.mean(1, keepdims=True)})(IDS, mask=MASK)


GENERATING = {
    "block": (language_model, {"body/block_0": lambda h: h + V, "table": lambda h: -h}, True),
    "attention": (language_model, {"*/pattern": lambda p: p + 0.1, "*/value": lambda v: -v}, True),
    "gates": (recurrent_model, {"rnn/forget_gate": 1.0, "rnn": lambda h: h + V}, True),
    "last position": (language_model, {"body/block_0": lambda h: h.at[:, -1:].add(3 * V)}, False),
    "late positions": (language_model, {"*/heads": lambda h: h.at[:, 8:].multiply(-9)}, False),
}


@pytest.mark.parametrize("name", GENERATING)
@pytest.mark.slow
def test_generation_gives_the_plain_loops_tokens(name):
    make, changes, keeps_cache = GENERATING[name]
    plain, text = make(), np.hstack([IDS, IDS[:, :2]])
    model = jn.intervene(plain, changes)
    with compilations() as seen:
        tokens = jn.generate(model, text, max_new_tokens=4)
    assert (len(seen) <= 2) == keeps_cache
    assert (tokens != jn.generate(plain, text, max_new_tokens=4)).any()
    for _ in range(4):
        text = np.hstack([text, model(text)[:, -1:].argmax(-1)])
    np.testing.assert_array_equal(tokens, text[:, 7:])


def halved(h):
    return h / 2


@pytest.mark.slow
def test_a_changed_model_trains_and_saves_like_the_network_with_that_function(tmp_path):
    x, y = blobs(37)
    model = initial(jn.Sequential(a=jn.Dense(8), relu=jn.ReLU(), b=jn.Dense(3)), x)
    written = jn.Sequential(a=jn.Dense(8), f=jn.Function(halved), relu=jn.ReLU(), b=jn.Dense(3))
    first, second = (
        jn.fit(start, x, y, loss=CE, optimizer=optax.sgd(0.1), epochs=2, batch_size=16, shuffle=False)
        for start in (jn.intervene(model, {"a": halved}), jn.Model(written, model.params, {}))
    )
    assert_close(first.model.params, second.model.params)
    jn.save(tmp_path / "model", first.model)
    assert_close(jn.load(tmp_path / "model", [halved])(x), second.model(x))
    jn.save(tmp_path / "model", jn.intervene(model, {"relu": 0}))
    assert_close(jn.load(tmp_path / "model")(x), np.zeros((37, 3)))


@pytest.mark.parametrize(
    ("make", "at", "axis"),
    [
        (language_model, "*/attention/heads", 2),
        pytest.param(
            language_model, ["x", "body/block_*", "body/*/hidden", "body"], 1, marks=pytest.mark.slow
        ),
        pytest.param(recurrent_model, ["rnn/cell", "table"], 1, marks=pytest.mark.slow),
        pytest.param(recurrent_model, "rnn/*_gate", None, marks=pytest.mark.slow),
    ],
)
def test_patching_scores_what_one_intervention_at_a_time_does(make, at, axis, monkeypatch):
    monkeypatch.setattr("jaxnet.inspection.patch._MOST_BYTES", 1400)  # two patches at a time
    model, corrupted = make(), (IDS + 3) % 11

    def score(logits):
        return (logits[..., 2] * MASK).sum(1) * np.arange(1, 4)

    scores = jn.patch(model, IDS, corrupted, score, at=at, axis=axis, mask=MASK)
    clean = jn.trace(model, IDS, mask=MASK, only=[*scores]).activations
    for path, found in scores.items():

        def patched(index, path=path):
            place = (slice(None),) * axis + (index,) if axis else ...
            changed = jn.intervene(model, {path: lambda h: h.at[place].set(clean[path][place])})
            return score(changed(corrupted, mask=MASK)).mean()

        assert_close(found.ravel(), jax.jit(jax.vmap(patched))(np.arange(found.size)), 1e-4)


@pytest.mark.parametrize(
    "score",
    [
        lambda y: y[:, -1, 2] - y[:, 2, 5],
        lambda y: y[:, 1::2].max(),
        lambda y: y[:, -1, 2] + y[np.arange(3), 0, IDS[:, 0]],
    ],
)
@pytest.mark.slow
def test_a_head_computes_every_position_that_the_score_reads(score):
    model, corrupted = (
        initial(jn.Sequential(table=jn.Embedding(11, 4), head=jn.Dense(11)), IDS),
        (IDS + 3) % 11,
    )
    mixed = (np.where(np.arange(5) == place, IDS, corrupted) for place in range(5))
    found = jn.patch(model, IDS, corrupted, score, at="table", axis=1)["table"]
    assert_close(found, [score(model(ids)).mean() for ids in mixed])


def test_attributions_add_up_to_the_change_in_the_output():
    x, y = blobs(6)
    model = initial(jn.Sequential(jn.Dense(8), jn.Tanh(), jn.Dense(3)), x)
    rise = model(x) - model(x[:1])
    assert_close(jn.attribute(model, x, target=y, baseline=x[0]).sum(1), rise[np.arange(6), y], 1e-4)
    assert_close(jn.attribute(model, x).sum(1), model(x).max(1), 1e-4)


@pytest.mark.slow
def test_tokens_get_one_attribution_each_and_padding_none():
    model = recurrent_model()
    shares = jn.attribute(model, IDS, target=3, mask=MASK)
    rise = (model(IDS, mask=MASK) - jn.intervene(model, {"table": 0})(IDS, mask=MASK))[
        [0, 1, 2], [4, 4, 1], 3
    ]
    assert_close((shares.sum(1), shares[~MASK]), (rise, np.zeros(5)), 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: jn.trace(m, IDS, only="rnn/forget"), "Did you mean 'rnn/forget_gate'"),
        (lambda m: jn.intervene(m, {"rnn/cel": 0}), "Did you mean 'rnn/cell'"),
        (lambda m: jn.intervene(m, {"rnn": jn.ReLU()}), "use jn.replace"),
        (lambda m: jn.intervene(m, {"rnn": lambda h: h[..., :2]})(IDS), "to return the shape"),
        (lambda m: jn.intervene(m, {"rnn": np.ones(3)})(IDS), "broadcasts to"),
        (lambda m: jn.intervene(m, {"x": lambda ids: ids / 2})(IDS), "holds int32"),
        (lambda m: jn.intervene(m, {"rnn/cell": lambda c: c[:, ::-1]})(IDS), "one at a time"),
        (lambda m: jn.patch(m, IDS, IDS[:, :3], jnp.sum, at="rnn"), "same shapes"),
        (lambda m: jn.patch(m, IDS, IDS, jnp.sum, at="table", axis=3), "axis=3"),
        (lambda m: jn.attribute(m, IDS, target=11, steps=1), "has 11 outputs"),
        (lambda m: jn.attribute(m, IDS, target=(1, 2, 3)), "or a function"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(recurrent_model())
