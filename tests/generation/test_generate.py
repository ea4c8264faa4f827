"""`generate` against a plain loop that runs the whole network on each row's text alone."""

import functools
import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue.case import normal
from helpers import compilations
from layers.test_sequences import model_of

import jaxnet as jn
from jaxnet.generation.prompts import prepare
from jaxnet.generation.search import Sampling

IDS, NEW, KEY = 7, 4, jax.random.key(0)
PROMPTS = np.array([[1, 2, 3, 4], [-1, -1, 5, 6], [3, -1, 0, -1]])
SOURCES = np.array([[1, 2, 3], [-1, 4, 5], [6, 2, -1]])


def chain(*layers):
    return jn.Sequential(jn.Embedding(IDS, 8), *layers, jn.Dense(IDS))


@dataclass(frozen=True)
class Leaky(jn.Cell):
    def init(self, key, x):
        return {"w": jnp.zeros((x.shape[-1], self.features))}

    def step(self, params, state, x):
        return jnp.sin(2 * state + x @ params["w"]), None


@dataclass(frozen=True)
class Accumulating(jn.Dense):
    def forward(self, params, state, x, ctx):
        return super().forward(params, state, jnp.sin(x.cumsum(axis=1)), ctx)


GRAPHED = jn.Graph(
    [
        jn.Node("bias", jn.RelativePositions(2, 4, 5, causal=True), "x"),
        jn.Node("attention", jn.Attention(2, causal=True, rotary=True, kv_heads=1), ("x", "x", "bias")),
        jn.Node("lstm", jn.LSTM(8, return_sequences=True, return_state=True), "x"),
        jn.Node("both", jn.Concatenate(), ("attention", "lstm.output")),
    ]
)
CACHED = {
    "transformer": chain(
        jn.LearnedPositions(8), jn.Remat(jn.blocks.transformer_encoder(8, 1, 2, 8, 0.1, True))
    ),
    "modern": chain(jn.Function(lambda x: 2 * jnp.tanh(x)), jn.SinusoidalPositions(), GRAPHED),
    "last output only": chain(jn.Recurrent(Leaky(8), return_sequences=True), jn.GRU(8), jn.Function(jnp.sin)),
}
UNCACHED = {
    "not causal": chain(jn.Attention(2), jn.Bidirectional(jn.GRU(4, return_sequences=True))),
    "a subclass that mixes positions": chain(Accumulating(8)),
    "convolution": chain(jn.Conv(8, (3,), padding="causal"), jn.GlobalMaxPool()),
}
TRANSLATOR = jn.Graph(
    [
        jn.Node("embedding", jn.Embedding(IDS, 8), "source"),
        jn.Node("encoder", jn.GRU(8, return_sequences=True, return_state=True), "embedding"),
        jn.Node("words", jn.Embedding(IDS, 8), "previous", shares="embedding"),
        jn.Node("decoder", jn.GRU(8, return_sequences=True), ("words", "encoder.state")),
        jn.Node("blocks", jn.blocks.transformer_decoder(8, 1, 2, 8), ("decoder", "encoder.output")),
        jn.Node("logits", jn.Dense(IDS), "blocks"),
    ],
    inputs=("source", "previous"),
)


@functools.cache
def compiled(net):
    return jax.jit(net.apply)


def greedy(model, prompt, **others):
    """With no padding anywhere."""
    text = [*prompt[prompt >= 0]]
    for _ in range(NEW):
        x = others | {"previous": np.array([text])} if others else np.array([text])
        text.append(
            np.reshape(np.asarray(compiled(model.net)(model.params, {}, x)[0]), (-1, IDS))[-1].argmax()
        )
    return text[-NEW:]


@pytest.mark.parametrize("name", [*CACHED, *UNCACHED])
@pytest.mark.slow
def test_greedy_tokens_are_those_of_each_row_alone(name):
    model = model_of((CACHED | UNCACHED)[name], PROMPTS)
    tokens = jn.generate(model, PROMPTS, mask=PROMPTS >= 0, max_new_tokens=NEW)
    assert tokens.tolist() == [greedy(model, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("name", CACHED | UNCACHED)
def test_causal_networks_use_the_cache(name):
    model = model_of((CACHED | UNCACHED)[name], PROMPTS)
    loop, prompts = prepare(model, PROMPTS, PROMPTS >= 0, None, None, NEW)
    search = Sampling(np.zeros(0, int), None, 0.0, None, None)
    progress, _ = jax.eval_shape(loop.begin, (model.params, model.state), prompts, search)
    assert isinstance(progress.kept, dict) == (name in CACHED)


def own_attention(x):
    return x + jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True)[:, :, 0]


@pytest.mark.parametrize("unit", [own_attention, lambda x: x.mean(axis=1)], ids=["attention", "mean"])
@pytest.mark.slow
def test_units_that_know_nothing_of_padding(unit):
    model, seen = model_of(chain(jn.Function(unit)), PROMPTS), []
    tokens = jn.generate(model, PROMPTS[1:], mask=PROMPTS[1:] >= 0, max_new_tokens=NEW, stream=seen.append)
    assert tokens.tolist() == np.stack(seen, 1).tolist() == [greedy(model, row) for row in PROMPTS[1:]]


def test_a_changed_variable_takes_effect():
    shift = 1
    net = jn.Sequential(jn.Embedding(IDS, IDS), jn.Function(lambda x: jnp.roll(x, shift, -1)))
    model = jn.Model(net, {"embedding_0": {"w": np.eye(IDS, dtype=np.float32)}}, {})
    assert jn.generate(model, [[0]], max_new_tokens=3).tolist() == [[1, 2, 3]]
    shift = 2
    assert jn.generate(model, [[0]], max_new_tokens=3).tolist() == [[2, 4, 6]]


@pytest.mark.slow
def test_an_encoder_and_a_decoder():
    model = model_of(TRANSLATOR, {"source": SOURCES, "previous": PROMPTS})
    tokens = jn.generate(model, SOURCES, mask=SOURCES >= 0, start=2, max_new_tokens=NEW)
    assert tokens.tolist() == [greedy(model, np.array([2]), source=s[None, s >= 0]) for s in SOURCES]
    x = {"source": SOURCES, "previous": PROMPTS}
    tokens = jn.generate(
        model, x, mask={k: v >= 0 for k, v in x.items()}, into="previous", max_new_tokens=NEW
    )
    assert tokens.tolist() == [
        greedy(model, p, source=s[None, s >= 0]) for s, p in zip(SOURCES, PROMPTS, strict=True)
    ]


@pytest.fixture(scope="module")
def bigram():
    """A model whose next id depends on the last alone, and its log probabilities."""
    table = np.float32(1.5 * normal(IDS, IDS))
    model = jn.Model(jn.Embedding(IDS, IDS), {"w": table}, {})
    return model, np.float64(jax.nn.log_softmax(table))


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (3, None), (None, 0.7), (4, 0.8), (99, 1e-6)])
@pytest.mark.slow
def test_draws_follow_the_narrowed_softmax(top_k, top_p, bigram):
    model, table = bigram
    chances = np.exp(table[2] / 2)
    order = np.argsort(-chances)
    chances[order[top_k or IDS :]] = 0
    chances[order[np.searchsorted(chances[order].cumsum() / chances.sum(), top_p or 2) + 1 :]] = 0
    options = {"temperature": 2, "key": KEY, "top_k": top_k, "top_p": top_p}
    tokens = jn.generate(model, np.full((20_000, 1), 2), max_new_tokens=1, **options)
    shares = np.bincount(tokens[:, 0], minlength=IDS) / len(tokens)
    np.testing.assert_array_equal(shares > 0, chances > 0)
    np.testing.assert_allclose(shares, chances / chances.sum(), atol=0.018)  # five standard errors


def test_each_step_draws_anew_and_a_key_repeats():
    model = jn.Model(jn.Embedding(IDS, IDS), {"w": np.zeros((IDS, IDS), np.float32)}, {})
    a, b, c = (
        jn.generate(model, [[0]], max_new_tokens=40, temperature=1, key=jax.random.key(s)) for s in (0, 0, 1)
    )
    assert a.tolist() == b.tolist() != c.tolist()
    assert len(np.unique(a)) > 3


def test_a_final_softmax_is_read_as_probabilities(bigram):
    model, options = bigram[0], {"max_new_tokens": 30, "temperature": 0.8, "key": KEY}
    normed = jn.Model(jn.Sequential(model.net, jn.Softmax()), {"embedding_0": model.params}, {})
    assert jn.generate(normed, [[1]], **options).tolist() == jn.generate(model, [[1]], **options).tolist()


@pytest.mark.slow
def test_enough_beams_find_the_likeliest_text():
    model, texts = (
        model_of(CACHED["transformer"], PROMPTS),
        np.array([*itertools.product(range(IDS), repeat=3)]),
    )
    tokens = jn.generate(model, [[1], [4]], max_new_tokens=3, beams=IDS**2)
    for first, found in zip((1, 4), tokens, strict=True):
        chances = jax.nn.log_softmax(model(np.insert(texts[:, :2], 0, first, axis=1)))
        totals = np.take_along_axis(np.asarray(chances), texts[..., None], 2).sum((1, 2))
        assert found.tolist() == texts[totals.argmax()].tolist()


@pytest.mark.parametrize(("penalty", "expected"), [(0, [2, 2, 2]), (2, [1, 1, 1])])
def test_the_length_penalty_weighs_short_texts_against_long_ones(penalty, expected):
    chances = np.float32([[0.01, 0.54, 0.45], [0.2, 0.7, 0.1], [0.3, 0.3, 0.4]])
    model = jn.Model(jn.Embedding(3, 3), {"w": np.log(chances)}, {})
    tokens = jn.generate(model, [[0]], max_new_tokens=3, beams=2, end=2, length_penalty=penalty)
    assert tokens.tolist() == [expected]


def test_tokens_are_streamed_until_every_row_has_ended():
    successor = jn.Model(jn.Embedding(IDS, IDS), {"w": np.roll(np.eye(IDS, dtype=np.float32), 1, axis=1)}, {})
    seen, options = [], {"max_new_tokens": 6, "end": [3, 6]}
    tokens = jn.generate(successor, [[0], [4], [2]], stream=seen.append, **options)
    assert tokens.tolist() == [[1, 2, 3, 3, 3, 3], [5, 6, 6, 6, 6, 6], [3] * 6]
    assert np.stack(seen, 1).tolist() == tokens[:, :3].tolist()
    assert jn.generate(successor, [[0], [4], [2]], **options).tolist() == tokens.tolist()


@pytest.mark.parametrize("net", [chain(jn.GRU(4)), TRANSLATOR], ids=["prompts", "sources"])
@pytest.mark.slow
def test_many_lengths_compile_few_programs(net):
    model = model_of(net, SOURCES if net.inputs == "x" else (SOURCES, SOURCES))
    with compilations() as seen:
        for length in range(2, 33):
            jn.generate(model, np.ones((1, length), int), start=0, max_new_tokens=length // 2)
    assert len(seen) <= 4


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([[1, 2, 3, 4]], {"max_new_tokens": 5}, "go past the model's greatest length, 8"),
        ([1, 2], {}, r"shape \(rows, positions\).*use \[ids\]"),
        ([[1, 9]], {}, "row 0, position .1., holds 9"),
        ([[1], [2]], {"mask": [[True], [False]]}, "row 1 is all padding"),
        ([[1]], {"temperature": 1}, "pass key="),
        ([[1]], {"top_k": 2, "key": KEY}, "pass temperature="),
        ([[1]], {"temperature": 1, "key": KEY, "top_p": 0}, "0 < top_p <= 1"),
        ([[1]], {"beams": 2, "stream": print}, "neither draws nor streams"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens must be"),
    ],
)
def test_requests_that_make_no_sense(x, options, message):
    with pytest.raises(ValueError, match=message):
        jn.generate(model_of(CACHED["transformer"], PROMPTS), x, **{"max_new_tokens": 2} | options)


def test_models_that_cannot_generate():
    both = {"source": SOURCES, "previous": SOURCES}
    with pytest.raises(ValueError, match="pass start="):
        jn.generate(model_of(TRANSLATOR, both), abs(SOURCES), max_new_tokens=2)
    with pytest.raises(ValueError, match="into="):
        jn.generate(model_of(TRANSLATOR, both), both, max_new_tokens=2)
    with pytest.raises(ValueError, match="ends in a norm"):
        jn.generate(
            model_of(jn.Sequential(jn.Embedding(IDS, 4), jn.LayerNorm()), PROMPTS), [[1]], max_new_tokens=2
        )
    wider = jn.Model(jn.Embedding(2, 3), {"w": np.float32([[0, 0, 1], [0, 0, 1]])}, {})
    with pytest.raises(jn.DataError, match="new token 2 are NaN"):
        jn.generate(wider, [[1]], max_new_tokens=5)
