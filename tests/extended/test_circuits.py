"""Interventions beside `transformers` with hooks, and attributions beside Captum."""

import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import transformers
from captum.attr import IntegratedGradients, LayerIntegratedGradients
from helpers import assert_close, initial
from torch.nn import functional

import jaxnet as jn
from benchmarks.patching import hooked_sweep

EXAMPLE = Path(__file__).parents[2] / "examples" / "circuits.py"
RNG = np.random.default_rng(0)


def test_the_example_has_the_numbers_that_hooks_give(tmp_path, monkeypatch):
    assert len(EXAMPLE.read_text("utf-8").splitlines()) < 60
    monkeypatch.chdir(tmp_path)
    ours = runpy.run_path(str(EXAMPLE))
    plt.close("all")
    peer = transformers.AutoModelForCausalLM.from_pretrained(ours["NAME"], attn_implementation="eager")
    peer.requires_grad_(False)
    patterns = peer(torch.tensor(ours["twice"]), output_attentions=True).attentions
    assert_close(np.stack([*ours["patterns"].values()]), torch.stack(patterns), 1e-3)
    assert {divmod(int(i), 12) for i in np.argsort(-ours["induction"], None)[:3]} <= {
        (5, 1),
        (5, 5),
        (6, 9),
        (7, 10),
    }
    scores = hooked_sweep(peer, ours["clean"], ours["corrupted"], ours["lead"], logits_to_keep=1)
    assert_close(np.stack([*ours["patched"].values()]), scores, 1e-3)

    texts = torch.tensor(np.vstack([ours["ids"](f"It was a {word}") for word in ("wedding", "meeting")]))
    first, second = peer(texts, output_hidden_states=True).hidden_states[7][:, -1]
    peer.transformer.h[6].register_forward_hook(lambda _, __, h: h + 0.4 * (first - second))
    prompt = torch.tensor(ours["prompt"])
    steered = peer.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=20, do_sample=False
    )
    assert ours["pulled"].tolist() == steered[0, prompt.shape[1] :].tolist() != ours["plain"].tolist()


def tensors(model):
    return jax.tree.map(lambda array: torch.tensor(np.asarray(array)), model.params)


@pytest.mark.parametrize("target", [2, [0, 2, 1]])
def test_tables_are_attributed_as_by_captum(target):
    x, baseline = RNG.normal(size=(2, 3, 5)).astype(np.float32)
    model = initial(
        jn.Sequential(a=jn.Dense(8, bias=False), relu=jn.ReLU(), b=jn.Dense(3, bias=False), p=jn.Softmax()), x
    )
    p = tensors(model)
    captum = IntegratedGradients(lambda x: ((x @ p["a"]["w"]).relu() @ p["b"]["w"]).softmax(-1))
    assert_close(jn.attribute(model, x, target=target), captum.attribute(torch.tensor(x), target=target))
    expected = captum.attribute(torch.tensor(x), torch.tensor(baseline), target=target, n_steps=7)
    assert_close(jn.attribute(model, x, target=target, baseline=baseline, steps=7), expected)


def test_images_are_attributed_as_by_captum():
    x = RNG.normal(size=(2, 6, 6, 3)).astype(np.float32)
    model = initial(jn.Sequential(jn.Conv(4, (3, 3), padding="valid"), jn.Tanh(), jn.GlobalMaxPool()), x)
    w = tensors(model)["conv_0"]["w"].permute(3, 2, 0, 1)
    captum = IntegratedGradients(lambda x: functional.conv2d(x.permute(0, 3, 1, 2), w).tanh().amax((2, 3)))
    assert_close(jn.attribute(model, x, target=1), captum.attribute(torch.tensor(x), target=1))


def test_tokens_are_attributed_as_by_captum():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        ["A dull film.", "Fine!"], padding=True, return_tensors="pt"
    )
    peer, ids, mask = (
        transformers.AutoModelForSequenceClassification.from_pretrained(name),
        batch.input_ids,
        batch.attention_mask,
    )
    captum = LayerIntegratedGradients(lambda ids, mask: peer(ids, mask).logits, peer.get_input_embeddings())
    expected = captum.attribute(ids, 0, target=1, additional_forward_args=mask, n_steps=8).sum(-1).detach()
    found = jn.attribute(jn.pretrained(name), ids.numpy(), target=1, baseline=0, mask=mask.numpy(), steps=8)
    assert_close(found, expected, 1e-3)
