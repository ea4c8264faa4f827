"""GPT-2."""

import numpy as np

from jaxnet.blocks.residual import Residual
from jaxnet.core.graph import Graph
from jaxnet.core.sequential import Sequential
from jaxnet.families.design import Design, Names, as_stored
from jaxnet.families.files import Files
from jaxnet.families.heads import decoder_design
from jaxnet.families.settings import Settings
from jaxnet.layers.attention import Attention
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.embedding import Embedding
from jaxnet.layers.normalization import LayerNorm
from jaxnet.layers.positions import LearnedPositions

_DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_inner": None,
}
_DEFAULTS |= {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "layer_norm_epsilon": 1e-5}
_DEFAULTS |= {"activation_function": "gelu_new", "tie_word_embeddings": True}
_DEFAULTS |= {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_ALIASES = {"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
_ALIASES |= {"max_position_embeddings": "n_positions"}

# Its dense layers are stored as (inputs, outputs), and the query, key and value side by side.
_NAMES: Names = {
    "body/embedding": "wte",
    "body/positions": "wpe",
    "body/block_#/self_attention/norm": "h.#.ln_1",
    **{
        f"body/block_#/self_attention/attention/{part}": (
            "h.#.attn.c_attn",
            lambda t, i=i: np.array_split(t, 3, -1)[i],
        )
        for i, part in enumerate(("query", "key", "value"))
    },
    "body/block_#/self_attention/attention/output": ("h.#.attn.c_proj", as_stored),
    "body/block_#/feed_forward/norm": "h.#.ln_2",
    "body/block_#/feed_forward/hidden": ("h.#.mlp.c_fc", as_stored),
    "body/block_#/feed_forward/output": ("h.#.mlp.c_proj", as_stored),
    "body/norm": "ln_f",
}


def gpt2(files: Files, head: str) -> Design:
    c = Settings(files, _DEFAULTS, _ALIASES)
    c.require(is_causal=True)
    norm, dropout = LayerNorm(c.layer_norm_epsilon), Dropout(c.resid_pdrop)

    def block(index: int) -> Graph:
        scale = (c.n_embd // c.n_head) ** -0.5 if c.scale_attn_weights else 1.0
        scale /= index + 1 if c.scale_attn_by_inverse_layer_idx else 1
        attention = Attention(c.n_head, causal=True, dropout=c.attn_pdrop, scale=scale)
        return Sequential(
            self_attention=Residual(norm=norm, attention=attention, dropout=dropout),
            feed_forward=Residual(
                norm=norm,
                hidden=Dense(c.n_inner or 4 * c.n_embd),
                activation=c.activation("activation_function"),
                output=Dense(c.n_embd),
                dropout=dropout,
            ),
        )

    body = Sequential(
        embedding=Embedding(c.vocab_size, c.n_embd),
        positions=LearnedPositions(c.n_positions),
        dropout=Dropout(c.embd_pdrop),
        **{f"block_{index}": block(index) for index in range(c.n_layer)},
        norm=norm,
    )
    return decoder_design(
        files, c, head, body, _NAMES, ("h.*.attn.bias", "h.*.attn.masked_bias"), c.n_positions
    )
