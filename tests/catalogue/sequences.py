import numpy as np

import jaxnet as jn
from catalogue.case import Case, normal
from jaxnet.layers.cells import GRUCell

x, memory = normal(4, 5, 4), normal(4, 3, 2)
mask = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)
memory_mask = np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1], [1, 1, 1]], bool)
ids = np.random.default_rng(0).integers(6, size=(4, 5))
h, c = normal(4, 3), normal(4, 3, seed=1)

tied = jn.Graph(
    [
        jn.Node("embedding", jn.Embedding(6, 3), "x"),
        jn.Node("positions", jn.LearnedPositions(7), "embedding"),
        jn.Node("logits", jn.Unembedding(6), "positions", shares="embedding"),
    ]
)

CASES = {
    "rnn": Case(jn.RNN(3), x),
    "gru padded": Case(jn.GRU(3, return_sequences=True), x, mask),
    "lstm with state": Case(jn.LSTM(3, return_state=True), (x, (h, c)), (mask, None)),
    "recurrent in reverse": Case(jn.Recurrent(GRUCell(2), reverse=True), x),
    "bidirectional": Case(
        jn.Bidirectional(jn.RNN(3, return_sequences=True, return_state=True)), (x, (h, c)), (mask, None)
    ),
    "self attention": Case(jn.Attention(2), x),
    "causal attention padded": Case(jn.Attention(2, 6, causal=True, dropout=0.3), x, mask),
    "cross attention": Case(jn.Attention(2), (x, memory), (mask, memory_mask)),
    "grouped rotary attention": Case(
        jn.Attention(4, kv_heads=2, head_size=2, rotary=True, bias=False), x, mask
    ),
    "attention to pairs": Case(
        jn.Attention(2, rotary=(0.7,), scale=0.9, bias=("output",), adapters=(("key", 1, 2.0),)),
        (x, memory, normal(4, 5, 3) > -0.5, normal(4, 2, 5, 3), normal(4, 5, 3, seed=1)),
        (mask, memory_mask, None, None, None),
    ),
    "relative positions": Case(jn.RelativePositions(2, buckets=4, max_distance=3), x),
    "causal relative positions": Case(jn.RelativePositions(2, 4, 3, causal=True), x, mask),
    "low rank": Case(jn.LowRank(jn.Dense(3), 2, scale=1.5), x),
    "tanh gelu": Case(jn.GELU(approximate=True), x),
    "patches": Case(jn.Patches((4, 6), (2, 2)), normal(3, 4, 6, 2)),
    "bias": Case(jn.Bias(), x),
    "class token": Case(jn.Sequential(jn.ClassToken(), jn.GlobalAveragePool()), x, mask),
    "first position": Case(jn.TakePosition(), x),
    "last position": Case(jn.TakePosition(-1), x, mask),
    "learned positions": Case(jn.LearnedPositions(6), x),
    "sinusoidal positions": Case(jn.SinusoidalPositions(), x, mask),
    "tied embedding": Case(tied, ids, mask),
}
