"""The Vision Transformer."""

import jax
import numpy as np

from jaxnet.blocks.residual import Residual
from jaxnet.core.sequential import Sequential
from jaxnet.families.design import Design, Names, attention_names
from jaxnet.families.files import Files
from jaxnet.families.heads import classifier, with_head
from jaxnet.families.settings import Settings
from jaxnet.layers.attention import Attention
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.normalization import LayerNorm
from jaxnet.layers.positions import LearnedPositions
from jaxnet.layers.tokens import ClassToken, Patches, TakePosition

_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
}
_DEFAULTS |= {"hidden_act": "gelu", "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DEFAULTS |= {
    "layer_norm_eps": 1e-12,
    "image_size": 224,
    "patch_size": 16,
    "num_channels": 3,
    "qkv_bias": True,
}

_NAMES: Names = {
    # A convolution whose windows do not overlap is a dense layer on each patch.
    "body/embedding/w": (
        "embeddings.patch_embeddings.projection.weight",
        lambda kernel: np.moveaxis(kernel, 1, -1).reshape(len(kernel), -1).T,
    ),
    "body/embedding": "embeddings.patch_embeddings.projection",
    "body/class_token/token": ("embeddings.cls_token", np.ravel),
    "body/positions/w": ("embeddings.position_embeddings", lambda table: table[0]),
    "body/block_#/self_attention/norm": "encoder.layer.#.layernorm_before",
    **attention_names(
        "body/block_#/self_attention/attention",
        "encoder.layer.#.attention",
        "attention.query",
        "attention.key",
        "attention.value",
        "output.dense",
    ),
    "body/block_#/feed_forward/norm": "encoder.layer.#.layernorm_after",
    "body/block_#/feed_forward/hidden": "encoder.layer.#.intermediate.dense",
    "body/block_#/feed_forward/output": "encoder.layer.#.output.dense",
    "body/norm": "layernorm",
    "head/output": "classifier",
}


def vit(files: Files, head: str) -> Design:
    c = Settings(files, _DEFAULTS)
    c.require(is_causal=False)
    classifies = c.choice("architectures", head, {"Model": False, "ForImageClassification": True})
    image, patch = (np.broadcast_to(size, 2) for size in (c.image_size, c.patch_size))
    if any(image % patch):
        c.refuse("an image_size that is no multiple of patch_size", c.image_size)
    norm, dropout = LayerNorm(c.layer_norm_eps), Dropout(c.hidden_dropout_prob)
    attention = Attention(
        c.num_attention_heads,
        dropout=c.attention_probs_dropout_prob,
        head_size=c.get("head_dim"),
        bias=c.qkv_bias or ("output",),
    )
    block = Sequential(
        self_attention=Residual(norm=norm, attention=attention, dropout=dropout),
        feed_forward=Residual(
            norm=norm,
            hidden=Dense(c.intermediate_size),
            activation=c.activation("hidden_act"),
            output=Dense(c.hidden_size),
            dropout=dropout,
        ),
    )
    body = Sequential(
        patches=Patches(tuple(image), tuple(patch)),
        embedding=Dense(c.hidden_size),
        class_token=ClassToken(),
        positions=LearnedPositions(int(np.prod(image // patch)) + 1),
        dropout=dropout,
        **{f"block_{index}": block for index in range(c.num_hidden_layers)},
        norm=norm,
    )
    nodes = [classifier(files, "classifier", first=TakePosition(0))] if classifies else []
    x = jax.ShapeDtypeStruct((1, *image.tolist(), c.num_channels), np.float32)
    return Design(with_head(body, *nodes), _NAMES, ("pooler.dense.*", "embeddings.mask_token"), x)
