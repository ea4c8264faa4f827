"""Weights from a PyTorch state dict, without PyTorch."""

import itertools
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
from jaxnet.core.errors import suggest
from jaxnet.core.layer import Layer
from jaxnet.core.paths import Tree
from jaxnet.io.archive import FilePath
from jaxnet.io.pytorch_features import feature_orders
from jaxnet.io.pytorch_layouts import converted
from jaxnet.layers.activations import PReLU
from jaxnet.runtime.model import Model

Tensors = dict[str, np.ndarray]
"""The tensors of one PyTorch module, by their own names."""


def load_pytorch(
    net: Layer | Model, path: FilePath, x: Any, *, names: Mapping[str, str] | None = None
) -> Model:
    """The network with the weights of its PyTorch twin, saved by `safetensors.torch.save_model`.

    Nodes and modules are paired by the shapes of their arrays. Among equal shapes, they are paired by name,
    or else in running order if the modules are numbered (`fc1`, `fc2`; `layers.0`, `layers.1`). Whatever is
    left over or in doubt is listed in an error. The file does not record strides, padding, activations or
    epsilons: those are for you to match.

    Args:
        x: an input, channels last, of which only the shape is read.
        names: the module for a node's path, where the rules above do not decide. The layers of a stacked
            recurrent module `rnn` are `rnn.l0`, `rnn.l1` and so on.
    """
    net, x = net.net if isinstance(net, Model) else net, spec(x)
    params, state = jax.eval_shape(lambda x: net.init(jax.random.key(0), x), x)
    orders, modules = feature_orders(net, params, state, x), _read(path)
    nodes = {
        node: (layer, like)
        for node, layer in walk.layers(net)
        if (like := _at(params, node) | _at(state, node))
    }
    pairs, faults = _pair({node: _needs(*parts) for node, parts in nodes.items()}, modules, dict(names or {}))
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


def _pair(
    needs: dict[str, str], modules: dict[str, Tensors], names: dict[str, str]
) -> tuple[dict[str, str], list[str]]:
    """The module for each node, and a sentence for everything that found no partner."""
    has = {
        module: _signature({k: t.shape for k, t in tensors.items()}) for module, tensors in modules.items()
    }
    pairs, faults = {}, []
    for node, module in names.items():
        if node not in needs:
            faults.append(f"names: '{node}' is not a node with weights of its own. {suggest(node, needs)}")
        elif module not in has:
            faults.append(f"names: the file has no module '{module}'. {suggest(module, has)}")
        elif needs[node] != has[module]:
            faults.append(f"node '{node}' needs {needs[node]}, but module '{module}' has {has[module]}")
        else:
            pairs[node] = module
    for signature in dict.fromkeys([*needs.values(), *has.values()]):
        nodes = [node for node in needs if needs[node] == signature and node not in names]
        free = sorted((m for m in has if has[m] == signature and m not in names.values()), key=_counting)
        if len(nodes) != len(free):
            faults += [f"node '{node}' needs {signature}" for node in nodes]
            faults += [f"module '{module}' has {signature}" for module in free]
        elif (found := _among_equals(nodes, free)) is None:
            faults.append(f"the order of the modules {free} is not known. Pair them with {nodes} in names=")
        else:
            pairs |= found
    return pairs, faults


def _among_equals(nodes: list[str], modules: list[str]) -> dict[str, str] | None:
    namesakes = {node: name for node in nodes if (name := node.replace("/", ".")) in modules}
    if len(namesakes) < len(nodes) and _numbered(modules):
        return dict(zip(nodes, modules, strict=True))
    rest = [module for module in modules if module not in namesakes.values()]
    others = (node for node in nodes if node not in namesakes)
    return namesakes | dict(zip(others, rest, strict=True)) if _numbered(rest) else None


def _counting(name: str) -> list[Any]:
    """A name as text and numbers in turn, which sorts 2 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _numbered(modules: list[str]) -> bool:
    """Whether the first thing that tells each of these names from the next is a number."""
    firsts = (
        next((a for a, b in zip(*map(_counting, pair), strict=False) if a != b), None)
        for pair in itertools.pairwise(modules)
    )
    return all(isinstance(first, int) for first in firsts)
