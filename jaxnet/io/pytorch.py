"""Weights from a PyTorch state dict, without PyTorch."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxnet.core import paths, walk
from jaxnet.core.arrays import spec
from jaxnet.core.layer import Layer
from jaxnet.core.paths import Tree
from jaxnet.io.archive import FilePath
from jaxnet.io.pytorch_features import feature_orders, traced_calls, upstream_nodes
from jaxnet.io.pytorch_layouts import converted
from jaxnet.io.pytorch_pairing import pair
from jaxnet.layers.activations import PReLU
from jaxnet.runtime.model import Model

Tensors = dict[str, np.ndarray]
"""The tensors of one PyTorch module, by their own names."""


def load_pytorch(
    net: Layer | Model, path: FilePath, x: Any, *, names: Mapping[str, str] | None = None
) -> Model:
    """The network with the weights of its PyTorch twin, saved by `safetensors.torch.save_model`.

    Nodes and modules are paired by the shapes of their arrays. Among equal shapes, they are paired by name,
    or else in running order if each node feeds the next and the modules count depth (`fc1`, `fc2`;
    `layers.0`, `layers.1`). Whatever is left over or in doubt is listed in an error. The file does not record
    strides, padding, activations or epsilons: those are for you to match.

    Args:
        x: an input, channels last, of which only the shape is read.
        names: the module for a node's path, where the rules above do not decide. The layers of a stacked
            recurrent module `rnn` are `rnn.l0`, `rnn.l1` and so on.
    """
    net, x = net.net if isinstance(net, Model) else net, spec(x)
    params, state = jax.eval_shape(lambda x: net.init(jax.random.key(0), x), x)
    calls = traced_calls(net, params, state, x)
    orders, modules = feature_orders(calls), _read(path)
    nodes = {
        node: (layer, like)
        for node, layer in walk.layers(net)
        if (like := _at(params, node) | _at(state, node))
    }
    needs = {node: _needs(*parts) for node, parts in nodes.items()}
    has = {module: _signature({k: t.shape for k, t in own.items()}) for module, own in modules.items()}
    pairs, faults = pair(needs, has, dict(names or {}), upstream_nodes(calls))
    arrays = {}
    for node, module in pairs.items():
        layer, like = nodes[node]

        def take(name: str, shape: tuple[int, ...], node: str = node, module: str = module) -> np.ndarray:
            tensor = modules[module][name]
            if tensor.shape == shape or (tensor.shape == (1,) and isinstance(nodes[node][0], PReLU)):
                return np.broadcast_to(tensor, shape)
            faults.append(f"node '{node}' needs {name} {shape}, but module '{module}' has {tensor.shape}")
            return np.zeros(shape)

        own = paths.flatten(orders[node].applied(converted(layer, like, take)))  # pyright: ignore
        arrays |= {paths.join(node, name): array for name, array in own.items()}
    if faults:
        raise ValueError("\n  ".join([f"{path} does not match the network:", *faults]))

    def filled(like: Tree) -> Tree:
        return jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), paths.fill(like, arrays), like)

    return Model(net, filled(params), filled(state))


def _at(tree: Tree, node: str) -> Tree:
    return paths.get(tree, node) if node else tree


def _read(path: FilePath) -> dict[str, Tensors]:
    """The file's tensors by module, with one module for each layer of jaxnet's."""
    try:
        with safe_open(path, "numpy") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is not a safetensors file ({error}). Write one with safetensors.torch.save_model"
        ) from error
    modules = defaultdict(dict)
    for key, tensor in tensors.items():
        key = re.sub(r"((?:weight|bias)_(?:ih|hh|hr))_(l\d+)(_reverse|)$", r"\2.\1\3", key)
        module, _, name = key.rpartition(".")
        if module.endswith("out_proj") and any(
            module[:-8] + f"{w}_proj_weight" in tensors for w in ("in", "q")
        ):
            module, name = module[:-9], f"out_proj.{name}"
        if name != "num_batches_tracked":
            modules[module][name] = tensor.astype(jnp.promote_types(tensor.dtype, np.float32))
    return dict(modules)


def _needs(layer: Layer, like: Tree) -> str:
    """The `_signature` of the module that would fit a layer."""
    shapes = {}

    def note(name: str, shape: tuple[int, ...]) -> np.ndarray:
        shapes[name] = shape
        return np.zeros(shape, np.int8)

    known = converted(layer, like, note) is not None
    return _signature(shapes) if known else f"weights for {layer!r}, which PyTorch does not have"


def _signature(shapes: Mapping[str, tuple[int, ...]]) -> str:
    if list(shapes) == ["weight"] and len(shapes["weight"]) == 1:
        return "weight (a vector)"  # a PReLU may have one slope for all channels
    return ", ".join(f"{name} {shape}" for name, shape in sorted(shapes.items()))
