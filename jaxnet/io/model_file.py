"""Saving and loading models."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxnet.core.graph import Graph
from jaxnet.core.layer import Layer, unwrap
from jaxnet.core.paths import join
from jaxnet.io import archive
from jaxnet.io.archive import Archive
from jaxnet.io.places import FilePath
from jaxnet.layers.ensemble import Committee, Ensemble
from jaxnet.runtime.model import Model


def write_model(path: FilePath, model: Model, **more: Any) -> None:
    """Write a model, and any more entries beside it."""
    _check_places(model.net, model.params, "params")
    _check_places(model.net, model.state, "state")
    shared = not all(getattr(array, "is_fully_addressable", True) for array in jax.tree.leaves(model))
    entries = {"net": model.net, "params": model.params, "state": model.state}
    entries |= {"columns": model.columns} if model.columns else {}
    archive.write(None if shared and jax.process_index() else path, **entries | more)


def load(path: FilePath, custom: Iterable[Any] = ()) -> Model:
    """Read a model that `jn.save` wrote, the model of a saved run, or the latest in a checkpoint of `fit`.

    Nothing is imported and no code in the file is run: it can name only jaxnet's own classes and what you
    pass as `custom`.

    Args:
        path: the file, or its URL.
        custom: your own layer classes and functions that the model uses. They are matched by name.

    Returns:
        A `Model`, or an `Ensemble` if that is what was saved.

    Raises:
        FileError: if the file is damaged, too large or too new, or names something that is not in `custom`.

    Examples:
        >>> def double(x):
        ...     return 2 * x
        >>> jn.save("model.safetensors", jn.Model(jn.Function(double), {}, {}))
        >>> model = jn.load("model.safetensors", custom=[double])
        >>> model([[1.0, 2.0]]).tolist()
        [[2.0, 4.0]]
    """

    def place(name: str, array: np.ndarray) -> Any:
        return placed(array) if name.startswith(("params/", "state/")) else array

    return read_model(Archive(path, custom, place))


def read_model(file: Archive) -> Model:
    frames = file["columns"] if "columns" in file else ()
    return checked_model(file, file["net"], file["params"], file["state"], frames)


def checked_model(file: Archive, net: Any, params: Any, state: Any, frames: Any) -> Model:
    """A model of these parts of a file, which may hold anything."""
    with file.blamed():
        if not (isinstance(net, Layer) and isinstance(params, dict) and isinstance(state, dict)):
            raise TypeError("it does not hold a network with dicts of parameters and state")
        hash(net)  # fails if an array or a dict stands in place of a setting
        _check_places(net, params, "params")
        _check_places(net, state, "state")
        params, state = jax.tree.map(placed, (params, state))
        columns = tuple((str(place), tuple(map(str, names))) for place, names in frames)
    if isinstance(net, Committee):
        return Ensemble(net, params, state, columns)
    return Model(net, params, state, columns)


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


def placed(array: Any) -> Any:
    """On the device, unless JAX would narrow it there: float64 weights stay whole, as NumPy arrays."""
    fits = isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if fits else array
