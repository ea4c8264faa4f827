"""Saving and loading models."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxnet.core.graph import Graph
from jaxnet.core.layer import Layer, unwrap
from jaxnet.core.paths import join
from jaxnet.io import archive
from jaxnet.io.archive import Archive, FilePath
from jaxnet.layers.ensemble import Committee, Ensemble
from jaxnet.runtime.model import Model


def save(path: FilePath, model: Model) -> None:
    """Write a model's architecture, parameters and state to one safetensors file, atomically.

    If processes share the weights, all of them call this, and the first writes.
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"call jn.save(path, model) with a Model such as run.model, got {type(model).__name__}"
        )
    _check_places(model.net, model.params, "params")
    _check_places(model.net, model.state, "state")
    shared = not all(getattr(array, "is_fully_addressable", True) for array in jax.tree.leaves(model))
    columns = {"columns": model.columns} if model.columns else {}
    target = None if shared and jax.process_index() else path
    archive.write(target, net=model.net, params=model.params, state=model.state, **columns)


def load(path: FilePath, custom: Iterable[Any] = ()) -> Model:
    """Read a model, or the latest weights in a checkpoint of `fit`. No code in the file is run.

    Args:
        custom: your own layer classes and functions that the model uses, which are matched by name.
    """
    return read_model(
        Archive(path, custom, lambda name, a: _placed(a) if name.startswith(("params/", "state/")) else a)
    )


def read_model(file: Archive) -> Model:
    net, params, state = file["net"], file["params"], file["state"]
    with file.blamed():
        if not (isinstance(net, Layer) and isinstance(params, dict) and isinstance(state, dict)):
            raise TypeError("it does not hold a network with dicts of parameters and state")
        hash(net)  # fails if an array or a dict stands in place of a setting
        _check_places(net, params, "params")
        _check_places(net, state, "state")
        params, state = jax.tree.map(_placed, (params, state))
        columns = (
            tuple((str(place), tuple(map(str, names))) for place, names in file["columns"])
            if "columns" in file
            else ()
        )
    return (
        Ensemble(net, params, state, columns)
        if isinstance(net, Committee)
        else Model(net, params, state, columns)
    )


def _check_places(net: Layer, arrays: dict[str, Any], path: str) -> None:
    """Refuse arrays that no node would use."""
    net = unwrap(net)
    if isinstance(net, Graph):
        parts = {node.name: node.layer for node in net.nodes if not node.shares}
    elif isinstance(net, Committee):
        parts = {str(index): member for index, member in enumerate(net.nets)}
    else:
        return
    for name, own in arrays.items():
        if name not in parts:
            raise ValueError(f"{join(path, name)!r} belongs to no node of the network")
        _check_places(parts[name], own, join(path, name))


def _placed(array: Any) -> Any:
    """On the device, unless JAX would narrow it there: float64 weights stay whole, as NumPy arrays."""
    fits = isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if fits else array
