"""`pretrained`."""

import dataclasses
import re
from collections.abc import Callable

import jax

from jaxnet import initializers
from jaxnet.core.errors import require_count
from jaxnet.core.graph import Node
from jaxnet.core.sequential import Sequential
from jaxnet.families.bert import bert, distilbert, roberta
from jaxnet.families.design import Design, read_weights
from jaxnet.families.files import Files
from jaxnet.families.gpt2 import gpt2
from jaxnet.families.llama import llama
from jaxnet.families.settings import Settings
from jaxnet.families.t5 import t5
from jaxnet.families.vit import vit
from jaxnet.io.archive import FilePath
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.pooling import GlobalAveragePool
from jaxnet.runtime.model import Model

_FAMILIES: dict[str, Callable[..., Design]] = {
    "bert": bert,
    "distilbert": distilbert,
    "gpt2": gpt2,
    "llama": llama,
    "roberta": roberta,
    "t5": t5,
    "vit": vit,
    "xlm-roberta": roberta,
}


def pretrained(
    name: FilePath, *, revision: str | None = None, classes: int | None = None, token_types: bool = False
) -> Model:
    """A published transformer, from its `config.json` and safetensors files. No code in them is run.

    The families are GPT-2, Llama, BERT, DistilBERT, RoBERTa, ViT and T5. The model gives its head's logits,
    or the last hidden state if it has no head. A setting or tensor that is not implemented is an error.

    Args:
        name: a folder, or a model on Hugging Face such as `"distilbert/distilgpt2"`, which is then cached.
        revision: a branch, tag or commit there.
        classes: puts a new `head` with this many outputs, on the mean of all positions, in place of its own.
        token_types: for BERT on pairs of texts: takes `{"ids": ..., "token_types": ...}`, and not ids alone.
    """
    if classes is not None:
        require_count("pretrained", classes=classes)
    files = Files(name, revision)
    family = Settings(files, {}).choice("model_type", files.config.get("model_type"), _FAMILIES)
    if token_types and family not in (bert, roberta):
        raise ValueError(f"'{name}' has no token types. Leave out token_types=")
    architecture = (files.config.get("architectures") or ["Model"])[0]
    head = re.sub(r"(?i)^(distilbert|bert|gpt2|llama|xlmroberta|roberta|t5|vit)", "", architecture)
    if classes is not None:
        head = "EncoderModel" if family is t5 else "Model"
    design = family(files, head, token_types) if token_types else family(files, head)
    params = read_weights(design, files, without_head=classes is not None)
    if classes is None:
        return Model(design.net, params, {})
    # Small first weights, so that the first gradients do not disturb what the body has learned.
    output = Dense(classes, initializer=initializers.Normal(0.002))
    new = Node(
        "head", Sequential(mean=GlobalAveragePool(), dropout=Dropout(0.1), output=output), design.net.outputs
    )
    hidden, _ = jax.eval_shape(design.net.apply, params, {}, design.x)
    net = dataclasses.replace(design.net, nodes=(*design.net.nodes, new), outputs="head")
    return Model(net, params | {"head": new.layer.init(jax.random.key(0), hidden)[0]}, {})
