import numpy as np

import jaxnet as jn
from catalogue.case import Case, normal
from jaxnet.layers.attention import Attention
from jaxnet.layers.cells import GRUCell
from jaxnet.layers.embedding import Embedding, Unembedding
from jaxnet.layers.positions import LearnedPositions, SinusoidalPositions
from jaxnet.layers.recurrent import GRU, LSTM, RNN, Bidirectional, Recurrent

x, memory = normal(4, 5, 4), normal(4, 3, 2)
mask = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)
memory_mask = np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1], [1, 1, 1]], bool)
ids = np.random.default_rng(0).integers(6, size=(4, 5))
h, c = normal(4, 3), normal(4, 3, seed=1)

tied = jn.Graph(
    [
        jn.Node("embedding", Embedding(6, 3), "x"),
        jn.Node("positions", LearnedPositions(7), "embedding"),
        jn.Node("logits", Unembedding(6), "positions", shares="embedding"),
    ]
)

CASES = {
    "rnn": Case(RNN(3), x),
    "gru padded": Case(GRU(3, return_sequences=True), x, mask),
    "lstm with state": Case(LSTM(3, return_state=True), (x, (h, c)), (mask, None)),
    "recurrent in reverse": Case(Recurrent(GRUCell(2), reverse=True), x),
    "bidirectional": Case(
        Bidirectional(RNN(3, return_sequences=True, return_state=True)), (x, (h, c)), (mask, None)
    ),
    "self attention": Case(Attention(2), x),
    "causal attention padded": Case(Attention(2, 6, causal=True, dropout=0.3), x, mask),
    "cross attention": Case(Attention(2), (x, memory), (mask, memory_mask)),
    "learned positions": Case(LearnedPositions(6), x),
    "sinusoidal positions": Case(SinusoidalPositions(), x, mask),
    "tied embedding": Case(tied, ids, mask),
}
