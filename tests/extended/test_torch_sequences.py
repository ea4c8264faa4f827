"""Outputs and gradients of the sequence layers against PyTorch's, over seeded random configurations."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_oracle import assert_same_function, draw

import jaxnet as jn


def right_padding(rng, rows, length):
    """A mask in which the first row is full, so that PyTorch keeps the length."""
    return np.arange(length) < np.append(length, rng.integers(1, length + 1, rows - 1))[:, None]


def call(module, weights, *arguments, **options):
    return torch.func.functional_call(module.double(), weights, arguments, options, strict=True)


def cell_weights(p, suffix):
    hidden_bias = torch.zeros_like(p["b"])
    if "reset_b" in p:
        hidden_bias = torch.cat([hidden_bias[len(p["reset_b"]) :], p["reset_b"]])
    weights = {"weight_ih": p["w"].T, "weight_hh": p["u"].T, "bias_ih": p["b"], "bias_hh": hidden_bias}
    return {f"{name}_{suffix}": value for name, value in weights.items()}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers_with_states(kind, seed):
    rng = np.random.default_rng(seed)
    rows, length, inputs, features = draw(rng, 4, 1, 7)
    both, padded, sequences = seed & 1, seed & 2, bool(seed & 4)
    layer = getattr(jn, kind)(features, return_sequences=sequences, return_state=True)
    parts = rng.normal(size=(2, 2, rows, features))
    states = tuple(tuple(part) if kind == "LSTM" else part[0] for part in parts)
    x = rng.normal(size=(rows, length, inputs)), states if both else states[0]
    mask = right_padding(rng, rows, length) if padded else np.ones((rows, length), bool)

    def reference(p, x):
        x, start = x[0], x[1] if both else (x[1],)
        start = tuple(map(torch.stack, zip(*start, strict=True))) if kind == "LSTM" else torch.stack(start)
        weights = cell_weights(p["forward"] if both else p, "l0")
        weights |= cell_weights(p["reverse"], "l0_reverse") if both else {}
        module = getattr(nn, kind)(inputs, features, bidirectional=bool(both))
        packed = nn.utils.rnn.pack_padded_sequence(x, mask.sum(1), batch_first=True, enforce_sorted=False)
        y, final = call(module, weights, packed, start)
        final = tuple(zip(*final, strict=True)) if kind == "LSTM" else tuple(final)
        last = torch.cat([state[0] if kind == "LSTM" else state for state in final], -1)
        y = nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0] if sequences else last
        return {"output": y, "state": final if both else final[0]}

    layer = jn.Bidirectional(layer) if both else layer
    assert_same_function(layer, reference, x, rng, (mask, None) if padded else None)


@pytest.mark.parametrize(("rows", "features"), [(3, 5), (40, 170)], ids=["small", "split between cores"])
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_stacked_recurrent_layers(kind, rows, features):
    rng = np.random.default_rng(0)
    layer = getattr(jn, kind)
    net = jn.Sequential(first=layer(features, return_sequences=True), second=layer(features))

    def reference(p, x):
        weights = cell_weights(p["first"], "l0") | cell_weights(p["second"], "l1")
        return call(getattr(nn, kind)(3, features, num_layers=2, batch_first=True), weights, x)[0][:, -1]

    assert_same_function(net, reference, rng.normal(size=(rows, 4, 3)), rng)


def prefixed(prefix, weights):
    return {f"{prefix}.{name}": value for name, value in weights.items()}


def dense_weights(name, p):
    return prefixed(name, {"weight": p["w"].T if "w" in p else p["scale"], "bias": p["b"]})


def attention_weights(p):
    parts = [p[name] for name in ("query", "key", "value")]
    weights = dense_weights("out_proj", p["output"]) | {"in_proj_bias": torch.cat([q["b"] for q in parts])}
    if p["query"]["w"].shape == p["key"]["w"].shape:
        return weights | {"in_proj_weight": torch.cat([q["w"].T for q in parts])}
    return weights | {f"{name}_proj_weight": q["w"].T for name, q in zip("qkv", parts, strict=True)}


def hidden_from(mask):
    return None if mask is None else torch.from_numpy(~mask)


def later(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["self", "causal", "cross"])
def test_attention(kind, seed):
    rng = np.random.default_rng([seed, len(kind)])
    rows, length, keys, heads, size, other = draw(rng, 6, 1, 6)
    x, mask = rng.normal(size=(rows, length, heads * size)), right_padding(rng, rows, length)
    if kind == "cross":
        x, mask = (x, rng.normal(size=(rows, keys, other))), (mask, right_padding(rng, rows, keys))

    def reference(p, x):
        queries, memory, real = (*x, mask[1]) if kind == "cross" else (x, x, mask)
        width = memory.shape[-1]
        module = nn.MultiheadAttention(heads * size, heads, kdim=width, vdim=width, batch_first=True)
        masks = {
            "key_padding_mask": hidden_from(real if seed else None),
            "attn_mask": later(length) if kind == "causal" else None,
        }
        return call(module, attention_weights(p), queries, memory, memory, **masks)[0]

    assert_same_function(
        jn.Attention(heads, causal=kind == "causal"), reference, x, rng, mask if seed else None
    )


def transformer_weights(p):
    weights = dense_weights("norm", p["norm"])
    for index in range(len(p) - 1):
        block = p[f"block_{index}"]
        own = dense_weights("linear1", block["feed_forward"]["hidden"])
        own |= dense_weights("linear2", block["feed_forward"]["output"])
        names = {"self_attention": "self_attn", "cross_attention": "multihead_attn", "feed_forward": None}
        for number, name in enumerate((name for name in names if name in block), start=1):
            own |= dense_weights(f"norm{number}", block[name]["norm"])
            own |= prefixed(names[name], attention_weights(block[name]["attention"])) if names[name] else {}
        weights |= prefixed(f"layers.{index}", own)
    return weights


BLOCK = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}


@pytest.mark.parametrize("seed", range(4))
def test_transformer_encoder(seed):
    rng = np.random.default_rng(seed)
    rows, length, heads, size, hidden = draw(rng, 5, 2, 5)
    width, depth, causal = heads * size, 1 + seed // 2, bool(seed % 2)
    mask = right_padding(rng, rows, length) if seed % 3 else None

    def reference(p, x):
        block = nn.TransformerEncoderLayer(width, heads, hidden, **BLOCK)
        module = nn.TransformerEncoder(block, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        return call(module, transformer_weights(p), x, later(length) if causal else None, hidden_from(mask))

    net = jn.blocks.transformer_encoder(width, depth, heads, hidden, causal=causal)
    assert_same_function(net, reference, rng.normal(size=(rows, length, width)), rng, mask)


@pytest.mark.parametrize("seed", range(2))
def test_transformer_decoder(seed):
    rng = np.random.default_rng(seed)
    rows, length, keys, heads, size, hidden = draw(rng, 6, 2, 5)
    width, depth = heads * size, 1 + seed
    x = {"x": rng.normal(size=(rows, length, width)), "memory": rng.normal(size=(rows, keys, width))}
    mask = {name: right_padding(rng, *value.shape[:2]) for name, value in x.items()}

    def reference(p, x):
        block = nn.TransformerDecoderLayer(width, heads, hidden, **BLOCK)
        module = nn.TransformerDecoder(block, depth, nn.LayerNorm(width))
        masks = later(length), None, hidden_from(mask["x"]), hidden_from(mask["memory"])
        return call(module, transformer_weights(p), x["x"], x["memory"], *masks)

    assert_same_function(jn.blocks.transformer_decoder(width, depth, heads, hidden), reference, x, rng, mask)


@pytest.mark.parametrize("seed", range(3))
def test_tied_embedding_with_positions(seed):
    rng = np.random.default_rng(seed)
    rows, length, ids, features = draw(rng, 4, 2, 8)
    net = jn.Graph(
        [
            jn.Node("embedding", jn.Embedding(ids, features), "x"),
            jn.Node("positions", jn.LearnedPositions(length + seed), "embedding"),
            jn.Node("logits", jn.Unembedding(ids), "positions", shares="embedding"),
        ]
    )

    def reference(p, x):
        table = p["embedding"]["w"]
        return nn.functional.linear(nn.functional.embedding(x, table) + p["positions"]["w"][:length], table)

    mask = right_padding(rng, rows, length) if seed else None
    assert_same_function(net, reference, rng.integers(ids, size=(rows, length)), rng, mask)
