"""Llama, and the models that have its form, such as SmolLM2."""

import numpy as np

from jaxnet.blocks.residual import Residual
from jaxnet.core.sequential import Sequential
from jaxnet.families.design import Design, Names, attention_names
from jaxnet.families.feed_forward import gated
from jaxnet.families.files import Files
from jaxnet.families.heads import decoder_design
from jaxnet.families.settings import Settings
from jaxnet.layers.attention import Attention
from jaxnet.layers.dense import Dense
from jaxnet.layers.embedding import Embedding
from jaxnet.layers.normalization import RMSNorm
from jaxnet.layers.rotary import Rotary, frequencies

_DEFAULTS = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
_DEFAULTS |= {"num_attention_heads": 32, "hidden_act": "silu", "max_position_embeddings": 2048}
_DEFAULTS |= {"rms_norm_eps": 1e-6, "attention_bias": False, "mlp_bias": False, "tie_word_embeddings": False}

_NAMES: Names = {
    "body/embedding": "embed_tokens",
    "body/block_#/self_attention/norm": "layers.#.input_layernorm",
    **attention_names(
        "body/block_#/self_attention/attention", "layers.#.self_attn", "q_proj", "k_proj", "v_proj", "o_proj"
    ),
    "body/block_#/feed_forward/norm": "layers.#.post_attention_layernorm",
    "body/block_#/feed_forward/hidden/gate": "layers.#.mlp.gate_proj",
    "body/block_#/feed_forward/hidden/up": "layers.#.mlp.up_proj",
    "body/block_#/feed_forward/output": "layers.#.mlp.down_proj",
    "body/norm": "norm",
}


def llama(files: Files, head: str) -> Design:
    c = Settings(files, _DEFAULTS)
    c.require(is_causal=True, rope_interleaved=False, partial_rotary_factor=1)
    norm, size = RMSNorm(c.rms_norm_eps), c.get("head_dim", c.hidden_size // c.num_attention_heads)
    attention = Attention(
        c.num_attention_heads,
        causal=True,
        dropout=c.get("attention_dropout", 0.0),
        kv_heads=c.get("num_key_value_heads"),
        head_size=size,
        bias=c.attention_bias,
        rotary=_rotary(c, size),
    )
    hidden = gated(c.intermediate_size, c.activation("hidden_act"), c.mlp_bias)
    block = Sequential(
        self_attention=Residual(norm=norm, attention=attention),
        feed_forward=Residual(norm=norm, hidden=hidden, output=Dense(c.hidden_size, c.mlp_bias)),
    )
    body = Sequential(
        embedding=Embedding(c.vocab_size, c.hidden_size),
        **{f"block_{index}": block for index in range(c.num_hidden_layers)},
        norm=norm,
    )
    return decoder_design(files, c, head, body, _NAMES, ("*.rotary_emb.inv_freq",), c.max_position_embeddings)


def _rotary(c: Settings, size: int) -> Rotary:
    """The base, or frequencies lowered for longer texts: all of them, or in Llama 3 the low ones."""
    name = "rope_scaling" if c.get("rope_scaling") else "rope_parameters"
    rope = c.get(name, {})
    base = float(rope.get("rope_theta", c.get("rope_theta", 1e4)))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in (kinds := ["default", "linear", "llama3"]):
        c.refuse(f"the rope_type in {name}", kind, kinds)
    if rope.get("partial_rotary_factor", 1) != 1:
        c.refuse("partial_rotary_factor", rope["partial_rotary_factor"], [1])
    if kind == "default":
        return base
    rates, unchanged = frequencies(base, size), 0
    if kind == "llama3":
        turns = rates * rope.get("original_max_position_embeddings", c.max_position_embeddings) / (2 * np.pi)
        unchanged = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return tuple(rates * (unchanged + (1 - unchanged) / rope["factor"]))
