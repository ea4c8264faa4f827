"""Fine-tuning through small low-rank adapters, while a model's own weights stay as they are."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxnet.core import paths, walk
from jaxnet.core.errors import ShapeError, require_count
from jaxnet.core.layer import Layer, Params, fold_name
from jaxnet.core.paths import join
from jaxnet.io import archive
from jaxnet.io.archive import Archive, FilePath
from jaxnet.layers.attention import PROJECTIONS, Attention
from jaxnet.layers.dense import Dense
from jaxnet.layers.low_rank import ADAPTER, LowRank
from jaxnet.runtime.model import Model

Sizes = dict[str, tuple[int, float]]
"""The rank and the scale of each adapter, by the path of the weights that it adapts."""


def lora(
    model: Model, patterns: str | Iterable[str], *, rank: int = 8, alpha: float | None = None, seed: int = 0
) -> Model:
    """The model with an adapter on each dense layer, or projection of attention, that the patterns match.

    Weights `w` then act as `w + alpha / rank * lora_a @ lora_b`. At first `lora_b` is zero, so the outputs
    are unchanged. Train with `fit(..., trainable="*lora*")`.

    Args:
        patterns: shell-style paths, such as `"*/query"`.
        alpha: by default the rank.
    """
    require_count("lora", rank=rank)
    adaptable, sizes = _dense_layers(model), {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = paths.matching(pattern, paths.flatten(model.params))
        if not (places := [place for place in adaptable if join(place, "w") in matched]):
            raise ValueError(
                f"lora: '{pattern}' matches no fully connected Dense and no part of an Attention"
            )
        sizes |= dict.fromkeys(places, (rank, 1.0 if alpha is None else alpha / rank))
    net, params = _with_adapters(model, sizes), model.params
    for place, size in sizes.items():
        key, layer = fold_name(jax.random.key(seed), place), LowRank(cast(Dense, adaptable[place]), *size)
        params = _updated(params, place, layer.new_adapter(key, _at(params, place)["w"]))
    return dataclasses.replace(model, net=net, params=params)


def merge_lora(model: Model) -> Model:
    """The same function in the original network, with each adapter added into its weights."""
    params = model.params
    for place, layer in _adapters(model).items():
        merged = layer.merged(_at(params, place))
        params = paths.put(params, place, merged) if place else merged

    def plain(_: str, layer: Layer) -> Layer:
        if isinstance(layer, Attention):
            return dataclasses.replace(layer, adapters=())
        return layer.dense if isinstance(layer, LowRank) else layer

    return dataclasses.replace(model, net=walk.rewrite(model.net, plain), params=params)


def save_lora(path: FilePath, model: Model) -> None:
    """Write a model's adapters alone. Any other weights that were trained are not in the file."""
    adapters = _adapters(model)
    if not adapters:
        raise ValueError("save_lora: the model has no adapters. Add them with jn.lora, or use jn.save")
    entries = [
        {"path": place, "scale": layer.scale} | {name: _at(model.params, place)[name] for name in ADAPTER}
        for place, layer in adapters.items()
    ]
    archive.write(path, adapters=entries)


def load_lora(path: FilePath, model: Model) -> Model:
    """The model with the adapters that `save_lora` wrote."""
    file, adaptable, params, sizes = Archive(path), _dense_layers(model), model.params, {}
    entries = file["adapters"]
    with file.blamed("does not fit this model"):
        for entry in entries:
            place, a, b = entry["path"], *(entry[name] for name in ADAPTER)
            if place not in adaptable:
                raise LookupError(f"there is no dense layer '{place}'")
            (inputs, outputs), rank = _at(params, place)["w"].shape, a.shape[-1]
            if (a.shape, b.shape) != ((inputs, rank), (rank, outputs)):
                raise ShapeError(f"weights {(inputs, outputs)} cannot take {a.shape} times {b.shape}", place)
            sizes[place] = rank, float(entry["scale"])
            params = _updated(params, place, {name: jnp.asarray(entry[name]) for name in ADAPTER})
    return dataclasses.replace(model, net=_with_adapters(model, sizes), params=params)


def _dense_layers(model: Model) -> dict[str, Layer]:
    """Every dense layer that has an adapter or can take one, by the path of its weights."""

    def parts(place: str, layer: Layer) -> Iterator[tuple[str, Layer]]:
        if type(layer) is Attention:
            for name in PROJECTIONS:
                yield join(place, name), layer.projection(name, _at(model.params, place)[name]["w"].shape[1])
        elif type(layer) is LowRank or (type(layer) is Dense and layer.connections is None):
            yield place, layer

    return {
        place: part
        for path, layer in walk.layers(model.net)
        for place, part in parts(walk.owner(model.net, path), layer)
    }


def _adapters(model: Model) -> dict[str, LowRank]:
    return {place: layer for place, layer in _dense_layers(model).items() if isinstance(layer, LowRank)}


def _with_adapters(model: Model, sizes: Sizes) -> Layer:
    """The network with adapters at these places, in the nodes that share those weights too."""
    for place in sizes.keys() & _adapters(model).keys():
        raise ValueError(f"'{place}' has an adapter already. Fold it in with jn.merge_lora first")

    def adapted(path: str, layer: Any) -> Layer:
        place = walk.owner(model.net, path)
        if type(layer) is Attention:
            new = [(name, *sizes[join(place, name)]) for name in PROJECTIONS if join(place, name) in sizes]
            return dataclasses.replace(layer, adapters=(*layer.adapters, *new))
        return LowRank(layer, *sizes[place]) if place in sizes else layer

    return walk.rewrite(model.net, adapted)


def _at(params: Params, place: str) -> Params:
    return paths.get(params, place) if place else params


def _updated(params: Params, place: str, new: Params) -> Params:
    own = _at(params, place) | new
    return paths.put(params, place, own) if place else own
