"""`pretrained` on a folder made here. `tests/extended` compares every family with `transformers`."""

import json

import ml_dtypes
import numpy as np
import pytest
from catalogue.case import normal
from export.test_export import in_onnxruntime
from helpers import assert_close
from safetensors.numpy import save_file

import jaxnet as jn

CONFIG = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 9, "n_positions": 8}
CONFIG |= {
    "n_embd": 4,
    "n_layer": 1,
    "n_head": 1,
    "n_inner": 6,
    "eos_token_id": 3,
    "activation_function": "relu",
}
MODULES = {
    "h.0.attn.c_attn": (4, 12),
    "h.0.attn.c_proj": (4, 4),
    "h.0.mlp.c_fc": (4, 6),
    "h.0.mlp.c_proj": (6, 4),
}
MODULES |= dict.fromkeys(("h.0.ln_1", "h.0.ln_2", "ln_f"), (4,))
SHAPES = {"wte.weight": (9, 4), "wpe.weight": (8, 4)}
SHAPES |= {
    f"{m}.{k}": s for m, shape in MODULES.items() for k, s in (("weight", shape), ("bias", shape[-1:]))
}
TENSORS = {
    name: normal(*shape, seed=i).astype(ml_dtypes.bfloat16) for i, (name, shape) in enumerate(SHAPES.items())
}
IDS = np.array([[1, 5, 8, 0], [2, 2, 7, 4]])


@pytest.fixture
def folder(tmp_path):
    def write(config=(), tensors=()):
        kept = {name: t for name, t in (TENSORS | dict(tensors)).items() if t is not None}
        shards = {f"transformer.{name}": f"model-{index % 2}.safetensors" for index, name in enumerate(kept)}
        for shard in set(shards.values()):
            own = {name: t for name, t in zip(shards, kept.values(), strict=True) if shards[name] == shard}
            save_file(own, tmp_path / shard)
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | dict(config)))
        return tmp_path

    return write


def hidden_states(ids):
    """GPT-2 in NumPy, for one row."""
    t = {name: np.float64(tensor) for name, tensor in TENSORS.items()}

    def norm(name, x):
        z = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return z * t[f"{name}.weight"] + t[f"{name}.bias"]

    def dense(name, x):
        return x @ t[f"h.0.{name}.weight"] + t[f"h.0.{name}.bias"]

    x = t["wte.weight"][ids] + t["wpe.weight"][: len(ids)]
    q, k, v = np.split(dense("attn.c_attn", norm("h.0.ln_1", x)), 3, axis=1)
    weights = np.tril(np.exp(q @ k.T / 2))
    x = x + dense("attn.c_proj", weights / weights.sum(1, keepdims=True) @ v)
    return norm("ln_f", x + dense("mlp.c_proj", np.maximum(dense("mlp.c_fc", norm("h.0.ln_2", x)), 0)))


def test_it_is_an_ordinary_model(folder):
    model, hidden = jn.pretrained(path := folder()), np.stack([*map(hidden_states, IDS)])
    assert_close(jn.cut(model, "body")(IDS), hidden, 1e-4)
    assert_close(model(IDS), hidden @ np.float64(TENSORS["wte.weight"]).T, 1e-4)
    jn.export_onnx(path / "onnx", model, IDS)
    assert_close(in_onnxruntime(path / "onnx", IDS)["y"], model(IDS), 1e-4)
    jn.save(path / "saved", model)
    assert jn.load(path / "saved").net == model.net
    assert (model.net.end, model.net.max_length) == ((3,), 8)


def test_a_new_head(folder):
    model = jn.pretrained(folder(tensors={"score.weight": np.zeros((2, 4), np.float32)}), classes=3)
    w = model.params["head"]["output"]["w"]
    assert_close(1e3 * model(IDS), 1e3 * np.stack([hidden_states(row).mean(0) for row in IDS]) @ w, 1e-3)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "mamba"}, {}, "model_type is not implemented for 'mamba', only for 'bert'"),
        (
            {"architectures": ["GPT2DoubleHeadsModel"]},
            {},
            "architectures is not implemented for 'DoubleHeads",
        ),
        ({"add_cross_attention": True}, {}, "add_cross_attention is not implemented"),
        ({"auto_map": {"AutoModel": "own.Model"}}, {}, "auto_map is not implemented"),
        ({"activation_function": "mish"}, {}, "activation_function is not implemented for 'mish'"),
        (
            {"model_type": "llama", "rope_scaling": {"type": "yarn"}},
            {},
            "rope_scaling is not implemented for 'yarn'",
        ),
        (
            {"model_type": "bert", "position_embedding_type": "relative_key"},
            {},
            "position_embedding_type is not",
        ),
        ({"tie_word_embeddings": False}, {}, "lacks the tensor 'lm_head.weight'"),
        ({"n_inner": 7}, {}, r"'h.0.mlp.c_fc.weight' of shape \(4, 6\) does not fit config.json"),
        ({}, {"ln_f.bias": None}, "lacks the tensor 'ln_f.bias'"),
        ({}, {"h.0.ln_3.bias": np.zeros(4)}, "no place.*transformer.h.0.ln_3.bias"),
        ({}, {"ln_f.bias": np.zeros(4, np.int8)}, "'transformer.ln_f.bias' is I8"),
    ],
)
def test_what_is_not_implemented_is_named(config, tensors, message, folder):
    with pytest.raises(ValueError, match=message):
        jn.pretrained(folder(config, tensors))


def test_files_that_cannot_be_read(folder):
    path = folder()
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        jn.pretrained(path / "missing")
    (path / "model-0.safetensors").write_bytes(b"short")
    with pytest.raises(jn.FileError, match=r"model-0\.safetensors' is truncated"):
        jn.pretrained(path)
    (path / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match="Only safetensors files are read"):
        jn.pretrained(path)
