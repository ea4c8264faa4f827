"""`pretrained` and `generate` against `transformers`: small random models, and published ones."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers as hf
from export.test_export import in_onnxruntime
from sklearn.datasets import load_sample_image

import jaxnet as jn

SIZES = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 40}
BERT = SIZES | {"intermediate_size": 24, "max_position_embeddings": 30, "num_labels": 3}
DISTILBERT = SIZES | {"hidden_dim": 24, "max_position_embeddings": 30, "num_labels": 3}
GPT2 = SIZES | {"n_positions": 40, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LLAMA = SIZES | {"intermediate_size": 24, "pad_token_id": 0}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
T5 = {"vocab_size": 40, "d_model": 16, "num_heads": 4, "num_layers": 2}
T5 |= {"d_kv": 6, "d_ff": 24, "decoder_start_token_id": 0}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
VIT = SIZES | {"intermediate_size": 24, "image_size": 8, "patch_size": 4}

RANDOM = [
    ("GPT2LMHeadModel", GPT2),
    ("GPT2LMHeadModel", GPT2 | {"n_inner": 10, "tie_word_embeddings": False, "activation_function": "relu"}),
    ("GPT2Model", GPT2 | {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.1}),
    ("GPT2ForSequenceClassification", GPT2 | {"scale_attn_weights": False}),
    ("GPT2ForTokenClassification", GPT2),
    ("LlamaForCausalLM", LLAMA | {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": LLAMA_3}),
    (
        "LlamaForCausalLM",
        LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "eos_token_id": [2, 9]},
    ),
    ("LlamaModel", LLAMA | {"mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    ("LlamaForSequenceClassification", LLAMA | {"num_key_value_heads": 1, "hidden_act": "gelu"}),
    ("LlamaForTokenClassification", LLAMA | {"rms_norm_eps": 0.1}),
    ("BertModel", BERT | {"hidden_act": "gelu_new", "layer_norm_eps": 0.1, "type_vocab_size": 3}),
    ("BertForMaskedLM", BERT | {"tie_word_embeddings": False, "hidden_act": "silu"}),
    ("BertForSequenceClassification", BERT),
    ("BertForTokenClassification", BERT),
    ("BertForQuestionAnswering", BERT | {"num_labels": 2}),
    ("DistilBertModel", DISTILBERT | {"sinusoidal_pos_embds": True, "activation": "relu"}),
    ("DistilBertForMaskedLM", DISTILBERT),
    ("DistilBertForSequenceClassification", DISTILBERT),
    ("DistilBertForTokenClassification", DISTILBERT),
    ("RobertaModel", BERT | {"pad_token_id": 0}),
    ("RobertaForMaskedLM", BERT | {"hidden_act": "relu"}),
    ("RobertaForTokenClassification", BERT),
    ("XLMRobertaForSequenceClassification", BERT),
    ("T5ForConditionalGeneration", T5 | {"num_decoder_layers": 1}),
    ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ("T5Model", T5 | {"feed_forward_proj": "gated-silu"}),
    ("T5EncoderModel", T5 | {"feed_forward_proj": "gelu"}),
    ("ViTModel", VIT | {"qkv_bias": False, "image_size": [8, 6], "patch_size": [4, 2], "num_channels": 1}),
    ("ViTForImageClassification", VIT),
]
IDS = np.random.default_rng(0).integers(3, 40, (3, 9))
MASK = np.arange(9) < np.array([9, 4, 6])[:, None]


def random_model(name, settings, folder, dtype=torch.float32, **options):
    torch.manual_seed(0)
    kind = getattr(hf, name)
    peer = kind(kind.config_class(**settings)).eval()
    for weight in peer.parameters():  # fresh biases and scales would hide mistakes
        weight.data += 0.3 * torch.randn_like(weight)
    peer.to(dtype).save_pretrained(folder, **options)
    return kind.from_pretrained(folder, dtype=torch.float32)


def assert_same_outputs(model, peer, ids, mask):
    x, given, real = (
        ids,
        {"attention_mask": mask, "input_ids": np.where(mask, ids, peer.config.pad_token_id or 0)},
        mask,
    )
    if model.net.inputs == ("source", "previous"):
        x, mask, real = {"source": ids, "previous": ids[:, :5]}, {"source": mask}, np.ones_like(mask[:, :5])
        given["decoder_input_ids"] = ids[:, :5]
    elif model.net.inputs == ("ids", "token_types"):
        x, mask = {"ids": ids, "token_types": ids % 2}, {"ids": mask}
        given["token_type_ids"] = ids % 2
    with torch.no_grad():
        found = peer(**{name: torch.tensor(value) for name, value in given.items()})
    expected = torch.stack(found[:2], -1) if "start_logits" in found else found[0]
    rows = real if expected.ndim == 3 else slice(None)
    np.testing.assert_allclose(
        model(x, mask=mask)[rows], expected.numpy()[rows], atol=1e-3, rtol=0, strict=True
    )


def assert_same_on_images(model, peer, x):
    with torch.no_grad():
        expected = peer(torch.tensor(x).movedim(-1, 1))[0].numpy()
    np.testing.assert_allclose(model(x), expected, atol=1e-3, rtol=0, strict=True)


def assert_same_tokens(model, peer, ids, mask, count, **options):
    """`transformers` needs a decoder's padding on the left, and pads its answers in its own way."""
    theirs = {"num_beams" if name == "beams" else name: value for name, value in options.items()}
    order = np.argsort(mask ^ peer.config.is_encoder_decoder, axis=1, kind="stable")
    padded, real = (torch.tensor(np.take_along_axis(a, order, 1)) for a in (ids, mask))
    found = peer.generate(padded, attention_mask=real.long(), max_new_tokens=count, do_sample=False, **theirs)
    found = found[:, 1 if peer.config.is_encoder_decoder else ids.shape[1] :].tolist()
    tokens = jn.generate(model, ids, mask=mask, max_new_tokens=count, **options).tolist()

    def until_the_end(row):
        return row[: next((i + 1 for i, token in enumerate(row) if token in model.net.end), None)]

    assert [*map(until_the_end, tokens)] == [*map(until_the_end, found)]


FAMILIES = "GPT2LMHeadModel", "LlamaForCausalLM", "BertForMaskedLM", "T5ForConditionalGeneration", "ViTModel"


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_can_be_inspected_and_exported(name, tmp_path):
    random_model(name, next(settings for kind, settings in RANDOM if kind == name), tmp_path)
    model, x, y, mask = jn.pretrained(tmp_path), np.int32(IDS), IDS, MASK
    if name.startswith("ViT"):
        x, y, mask = np.random.default_rng(0).standard_normal((3, 8, 6, 1), np.float32), IDS[:, :7] % 16, None
    elif name.startswith("T5"):
        x, mask = {"source": x, "previous": x}, {"source": mask, "previous": mask}
    assert jn.summary(model, x).parameters == sum(array.size for array in jax.tree.leaves(model.params))
    assert not jn.diagnose(jn.lora(model, "*/query"), x, y, loss=jn.losses.cross_entropy, mask=mask)
    jn.export_onnx(tmp_path / "onnx", model, x, mask=mask)
    outputs = in_onnxruntime(tmp_path / "onnx", x, mask)["y"]
    np.testing.assert_allclose(outputs, model(x, mask=mask), atol=1e-3)


@pytest.mark.parametrize(("name", "settings"), RANDOM, ids=[name for name, _ in RANDOM])
def test_random_models(name, settings, tmp_path):
    peer, model = random_model(name, settings, tmp_path), jn.pretrained(tmp_path)
    if name.startswith("ViT"):
        shape = 2, *np.broadcast_to(peer.config.image_size, 2), peer.config.num_channels
        assert_same_on_images(model, peer, np.random.default_rng(0).standard_normal(shape, np.float32))
        return
    assert_same_outputs(model, peer, IDS, MASK)
    if name == "BertForSequenceClassification":
        assert_same_outputs(jn.pretrained(tmp_path, token_types=True), peer, IDS, MASK)
    if peer.can_generate():
        assert_same_tokens(model, peer, IDS, MASK, 20)
        for penalty in 1.0, 0.0, 2.0:
            assert_same_tokens(model, peer, IDS, MASK, 20, beams=3, length_penalty=penalty)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_of_16_bit_weights(dtype, tmp_path):
    peer = random_model("LlamaForCausalLM", LLAMA, tmp_path, dtype, max_shard_size="2KB")
    assert len([*tmp_path.glob("*.safetensors")]) > 2
    assert_same_outputs(jn.pretrained(tmp_path), peer, IDS, MASK)


@pytest.mark.parametrize("causal", [False, True])
def test_every_distance_falls_in_t5s_bucket(causal):
    places = np.arange(300)
    for buckets, most in (32, 128), (32, 256), (64, 128), (16, 32), (8, 8), (12, 27), (20, 100), (33, 64):
        bucket = hf.models.t5.modeling_t5.T5Attention._relative_position_bucket
        expected = bucket(torch.tensor(places[None] - places[:, None]), not causal, buckets, most)
        table = {"w": np.arange(buckets, dtype=np.float32)[:, None]}
        found, _ = jn.RelativePositions(1, buckets, most, causal).apply(table, {}, np.zeros((1, 300, 1)))
        np.testing.assert_array_equal(found[0, 0], expected)


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "google-t5/t5-small",
    ],
)
def test_published_models_of_text(name):
    model, config = jn.pretrained(name), hf.AutoConfig.from_pretrained(name)
    peer = getattr(hf, config.architectures[0]).from_pretrained(name, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["translate English to German: The house by the river is wonderful.", "The capital of France is"]
    batch = tokenizer(texts, padding=True, return_tensors="np")
    ids, mask = batch["input_ids"], batch["attention_mask"] == 1
    assert_same_outputs(model, peer, ids, mask)
    if peer.can_generate():
        assert_same_tokens(model, peer, ids, mask, 24)


def test_published_vit():
    name = "google/vit-base-patch16-224"
    photo = jax.image.resize(load_sample_image("flower.jpg")[:, 106:533] / 127.5 - 1, (224, 224, 3), "linear")
    peer = hf.ViTForImageClassification.from_pretrained(name)
    assert_same_on_images(jn.pretrained(name), peer, np.array(photo)[None])


def test_the_manual(tmp_path, monkeypatch):
    """Its code downloads models, so it is marked `py`, which the other pages' test passes over."""
    page = (Path(__file__).parents[2] / "docs/pretrained.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), {})


LOAD = """
import sys, jax, jaxnet as jn

def megabytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) / 1024

load, _ = jn.pretrained, jax.numpy.ones(1) + 1
before = megabytes("VmRSS:")
size = sum(a.nbytes for a in jax.tree.leaves(load(sys.argv[1], revision="main"))) / 2**20
assert "torch" not in sys.modules
print((megabytes("VmHWM:") - before) / size)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_loading_offline_without_pytorch_in_little_memory(name):
    jn.pretrained(name)
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert float(subprocess.check_output([sys.executable, "-c", LOAD, name], env=offline)) < 1.6
