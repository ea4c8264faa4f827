"""Saving and loading models."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxnet.core.model import Model
from jaxnet.io import archive
from jaxnet.io.archive import FilePath
from jaxnet.layers.ensemble import Committee, Ensemble


def save(path: FilePath, model: Model) -> None:
    """Write a model's architecture, parameters and state to one safetensors file, atomically."""
    if not isinstance(model, Model):
        raise TypeError(
            f"call jn.save(path, model) with a Model such as run.model, got {type(model).__name__}"
        )
    archive.write(path, net=model.net, params=model.params, state=model.state)


def load(path: FilePath, custom: Iterable[Any] = ()) -> Model:
    """Read a model, or the latest weights in a checkpoint of `fit`. No code in the file is run.

    Args:
        custom: your own layer classes and functions that the model uses, which are matched by name.
    """
    entries = archive.read(path, ("net", "params", "state"), [custom] if callable(custom) else list(custom))
    params, state = jax.tree.map(_placed, (entries["params"], entries["state"]))
    return (Ensemble if isinstance(entries["net"], Committee) else Model)(entries["net"], params, state)


def _placed(array: Any) -> Any:
    """On the device, unless JAX would narrow it there: float64 weights stay whole, as NumPy arrays."""
    fits = isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if fits else array
