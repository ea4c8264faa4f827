"""How each layer's arrays are named and laid out in PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxnet.core.layer import Layer
from jaxnet.core.paths import Tree
from jaxnet.layers.activations import PReLU
from jaxnet.layers.attention import Attention
from jaxnet.layers.convolution import Conv, ConvTranspose
from jaxnet.layers.dense import Dense
from jaxnet.layers.embedding import Embedding, Unembedding
from jaxnet.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxnet.layers.positions import LearnedPositions
from jaxnet.layers.recurrent import GRU, LSTM, RNN, Bidirectional
from jaxnet.layers.windows import swapped

Take = Callable[[str, tuple[int, ...]], Any]
"""Gives the PyTorch tensor of this name and shape."""

_NAMES = {"w": "weight", "scale": "weight", "slope": "weight", "b": "bias"}
_NAMES |= {"mean": "running_mean", "variance": "running_var"}
_SAME_LAYOUT = PReLU, Embedding, Unembedding, LearnedPositions, BatchNorm, GroupNorm, LayerNorm, RMSNorm


def converted(layer: Layer, like: Tree, take: Take) -> Tree | None:
    """The layer's parameters and state, shaped `like` these, or None if PyTorch has no such layer."""
    match layer:
        case Dense(connections=None):
            return {name: take(_NAMES[name], array.shape[::-1]).T for name, array in like.items()}
        case Conv() | ConvTranspose():
            bias = {"b": take("bias", like["b"].shape)} if layer.bias else {}
            return {"w": _kernel(layer, like["w"].shape, take)} | bias
        case RNN() | GRU() | LSTM():
            return _recurrent(like, take)
        case Bidirectional(layer=RNN() | GRU() | LSTM()):
            backwards = _recurrent(like["reverse"], lambda name, shape: take(f"{name}_reverse", shape))
            return {"forward": _recurrent(like["forward"], take), "reverse": backwards}
        case Attention(kv_heads=None, head_size=None, bias=bool(), adapters=()):
            return _attention(like, take)
    if isinstance(layer, _SAME_LAYOUT):
        return {name: take(_NAMES[name], array.shape) for name, array in like.items()}
    return None


def _kernel(layer: Conv | ConvTranspose, shape: tuple[int, ...], take: Take) -> Any:
    *window, inputs, outputs = shape
    if isinstance(layer, Conv):
        return np.moveaxis(take("weight", (outputs, inputs, *window)), (0, 1), (-1, -2))
    reverse = take("weight", (inputs * layer.groups, outputs // layer.groups, *window))
    return swapped(np.moveaxis(reverse, (0, 1), (-1, -2)), layer.groups)  # pyright: ignore


def _recurrent(like: Tree, take: Take) -> Tree:
    """PyTorch has two biases for each gate. They add up, except where a GRU's reset gate scales one."""
    arrays = {
        "w": take("weight_ih", like["w"].shape[::-1]).T,
        "u": take("weight_hh", like["u"].shape[::-1]).T,
    }
    bias, hidden_bias = take("bias_ih", like["b"].shape), take("bias_hh", like["b"].shape)
    if "reset_b" in like:
        gates, arrays["reset_b"] = np.split(hidden_bias, [2 * len(bias) // 3])
        hidden_bias = np.concatenate([gates, np.zeros_like(arrays["reset_b"])])
    return arrays | {"b": bias + hidden_bias}


def _attention(like: Tree, take: Take) -> Tree:
    parts, (width, _) = ("query", "key", "value"), like["output"]["w"].shape
    if all(like[part]["w"].shape == (width, width) for part in parts):
        weights = np.split(take("in_proj_weight", (3 * width, width)), 3)
    else:
        weights = [take(f"{part[0]}_proj_weight", like[part]["w"].shape[::-1]) for part in parts]
    weights = [*weights, take("out_proj.weight", (width, width))]
    arrays = {part: {"w": w.T} for part, w in zip((*parts, "output"), weights, strict=True)}
    if "b" in like["output"]:
        biases = *np.split(take("in_proj_bias", (3 * width,)), 3), take("out_proj.bias", (width,))
        arrays = {part: own | {"b": b} for (part, own), b in zip(arrays.items(), biases, strict=True)}
    return arrays
