"""The heads that families share. Each follows a node named `body`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxnet.core.graph import Graph, Node
from jaxnet.core.layer import Layer
from jaxnet.core.sequential import Sequential
from jaxnet.families.design import Design, Names
from jaxnet.families.files import Files
from jaxnet.families.settings import Settings
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.embedding import Unembedding
from jaxnet.layers.language_model import LanguageModel
from jaxnet.layers.tokens import TakePosition


def with_head(body: Graph, *nodes: Node) -> Graph:
    return Graph((Node("body", body, body.inputs), *nodes), body.inputs)


def classifier(files: Files, module: str, **before: Layer) -> Node:
    """A `head` of these layers and then `output`, which has as many classes as the module."""
    output = Dense(files.shape(f"{module}.weight")[0], bias=f"{module}.bias" in files.tensors)
    return Node("head", Sequential(**before, output=output), "body")


def logits(files: Files, c: Settings, module: str, table: str, owner: str, source: str) -> Node:
    """A logit for each id, by the embedding's own table where the two are tied.

    Args:
        module: the head's, which files hold only sometimes if it is tied.
        table: the embedding's module.
        owner: the embedding's node.
    """
    head = f"{module}.weight"
    same = head not in files.tensors or np.array_equal(files.read(head), files.read(f"{table}.weight"))
    if c.tie_word_embeddings and same:
        return Node("logits", Unembedding(c.vocab_size), source, shares=owner)
    return Node("logits", Dense(c.vocab_size, bias=False), source)


def language_model(files: Files, net: Graph, max_length: int | None = None) -> LanguageModel:
    end: Any = files.generation.get("eos_token_id")
    return LanguageModel(
        net.nodes,
        net.inputs,
        start=files.generation.get("decoder_start_token_id"),
        end=tuple(end) if isinstance(end, Iterable) else () if end is None else (end,),
        max_length=max_length,
    )


def decoder_design(
    files: Files, c: Settings, head: str, body: Graph, names: Names, unused: tuple[str, ...], max_length: int
) -> Design:
    """GPT-2's or Llama's body with its head."""
    kinds = {"LMHeadModel": "language", "ForCausalLM": "language", "Model": "none"}
    kinds |= {"ForSequenceClassification": "score", "ForTokenClassification": "tokens"}
    match c.choice("architectures", head, kinds):
        case "language":
            node = logits(files, c, "lm_head", str(names["body/embedding"]), "body/embedding", "body")
            net = language_model(files, with_head(body, node), max_length)
            return Design(net, names | {"logits": "lm_head"}, (*unused, "lm_head.weight"))
        case "score":
            net = with_head(body, classifier(files, "score", last=TakePosition(-1)))
            return Design(net, names | {"head/output": "score"}, unused)
        case "tokens":
            module = "score" if "score.weight" in files.tensors else "classifier"
            net = with_head(
                body, classifier(files, module, dropout=Dropout(c.get("classifier_dropout", 0.1)))
            )
            return Design(net, names | {"head/output": module}, unused)
    return Design(with_head(body), names, unused)
