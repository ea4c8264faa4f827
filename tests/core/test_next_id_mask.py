"""The manual's mask for a language model counts each real pair of ids, and no other."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import CE, assert_close

import jaxnet as jn

PAGE = Path(__file__).parents[2] / "docs" / "sequences.md"


@pytest.mark.parametrize("padding", [(2, 0), (0, 2), (1, 1)], ids=["left", "right", "both"])
def test_padding_does_not_change_the_loss(padding):
    (expression,) = re.findall(r"jn\.fit\(language_model, .*mask=(.*), loss=", PAGE.read_text("utf-8"))
    net = jn.Sequential(jn.Embedding(6, 4), jn.GRU(4, return_sequences=True), jn.Dense(6))
    text = np.array([[3, 1, 4, 5]])
    model = jn.Model(net, *net.init(jax.random.key(0), text))
    ids = np.pad(text, [(0, 0), padding])
    mask = eval(expression, {"mask": ids > 0})
    padded = jn.evaluate(model, ids[:, :-1], ids[:, 1:], mask=mask, loss=CE)
    assert_close(padded["loss"], CE(model(text[:, :-1]), text[:, 1:]).mean())
