"""Pictures of the values inside a network, for one input."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxnet.core import walk
from jaxnet.core.arrays import describe
from jaxnet.core.errors import ShapeError, suggest
from jaxnet.core.paths import ancestors, join
from jaxnet.inspection.outline import as_graph, fixed_key, require_model
from jaxnet.inspection.plots.style import (
    Axes,
    Names,
    axes,
    mosaic,
    name_ticks,
    one_row,
    plain,
    signed_image,
    token_names,
)
from jaxnet.inspection.trace import Trace, trace
from jaxnet.runtime.model import Model

_MOST_UNITS, _MOST_MAPS, _MOST_TOKENS_NAMED = 32, 64, 30
_HEADS_ACROSS = 4


def attention(
    model: Model,
    path: str,
    x: Any,
    *,
    tokens: Names = None,
    keys: Names = None,
    heads: Sequence[int] | None = None,
    mask: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Where each head looks: a tile for each head, with a row for each query and a column for each key.

    Args:
        model: a `Model`.
        path: an `Attention` node, or a block that holds just one.
        x: one row, of shape `(1, ...)`.
        tokens: the text of each position.
        keys: the text of each position of the memory, if that is another sequence.
        heads: the numbers of those to draw. By default, all.
        mask: of shape `(1, positions)`, true at real positions. Padding is left out.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        With equal scores, a causal head spreads its attention over the positions so far.

        >>> net, x = jn.Sequential(look=jn.Attention(1, causal=True)), np.zeros((1, 2, 4))
        >>> model = jn.Model(net, *net.init(jax.random.key(0), x))
        >>> jn.plots.attention(model, "look", x, tokens=["to", "be"]).images[0].get_array().tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """
    require_model(model, "attention")
    node, _ = _only_node(model, path, "pattern", "Attention")
    seen = _traced(model, x, mask, [f"{node}/{name}" for name in ("pattern", "query", "key")])
    pattern = np.asarray(seen.activations[f"{node}/pattern"][0], float)
    heads = range(len(pattern)) if heads is None else heads
    if not len(heads) or any(head not in range(len(pattern)) for head in heads):
        raise ValueError(f"'{node}' has {len(pattern)} heads, numbered from 0; got heads={heads!r}")
    if keys is None and pattern.shape[1] == pattern.shape[2]:
        keys = tokens
    rows, columns = _real(seen, f"{node}/query"), _real(seen, f"{node}/key")
    down, along = token_names(tokens, rows), token_names(keys, columns)
    tiles, across = pattern[[*heads]][:, rows][:, :, columns], min(len(heads), _HEADS_ACROSS)
    lines, gap = -(-len(heads) // across), max(1, len(down) // 8)
    side = min(0.8 + 0.13 * max(len(down), len(along)), 4.5 if len(heads) == 1 else 3)
    ax = axes(ax, (across * side + 2, lines * side + 1.2))
    image = ax.imshow(mosaic(tiles, across, gap), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="attention", shrink=0.6)
    height, width = len(down) + gap, len(along) + gap
    for index, head in enumerate(heads):
        corner = index % across * width - 0.5, index // across * height - 0.5
        ax.annotate(
            f"head {head}", corner, (0, 2), textcoords="offset points", fontsize=8, annotation_clip=False
        )
    _repeat_ticks(ax.xaxis, along, across, width, rotation=90)
    _repeat_ticks(ax.yaxis, down, lines, height)
    ax.spines[:].set_visible(False)
    ax.set(xlabel="key: the position looked at", ylabel="query: the position that looks")
    ax.set_title(plain(node), pad=16)
    return ax


def _repeat_ticks(axis: Any, names: list[str], tiles: int, stride: int, **text: Any) -> None:
    shown = range(0, len(names), -(-len(names) // _MOST_TOKENS_NAMED))
    places = [tile * stride + index for tile in range(tiles) for index in shown]
    axis.set_ticks(places, [names[index] for index in shown] * tiles, fontsize=7, **text)


def gates(
    model: Model, path: str, x: Any, *, tokens: Names = None, mask: Any = None, ax: Axes | None = None
) -> Axes:
    """A recurrent layer's gates along one sequence, with a band for each gate and in it a row for each unit.

    An `LSTM`'s cell is drawn too, red where it is positive. Of a wide layer, the 32 units whose gates vary
    most are shown.

    Args:
        model: a `Model`.
        path: an `LSTM` or `GRU` node, or a block that holds just one. It may be `Bidirectional`.
        x: one row, of shape `(1, ...)`.
        tokens: the text of each position.
        mask: of shape `(1, positions)`, true at real positions. Padding is left out.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> net, x = jn.Sequential(memory=jn.GRU(3)), np.zeros((1, 5, 2))
        >>> ax = jn.plots.gates(jn.Model(net, *net.init(jax.random.key(0), x)), "memory", x)
        >>> [label.get_text() for label in ax.get_yticklabels()]
        ['reset_gate', 'update_gate']
    """
    require_model(model, "gates")
    node, names = _only_node(model, path, "_gate", "LSTM or GRU")
    seen = _traced(model, x, mask, [join(node, name) for name in names])
    real = _real(seen, join(node, names[0]))
    bands = {name: np.asarray(seen.activations[join(node, name)][0], float)[real].T for name in names}
    variation = sum(band.std(axis=1) for name, band in bands.items() if name.endswith("_gate"))
    units = np.sort(np.argsort(-np.asarray(variation), kind="stable")[:_MOST_UNITS])
    length = int(real.sum())
    ax, images = axes(ax, (min(4 + 0.15 * length, 12), 1.2 + 0.9 * len(bands))), {}
    largest = max(
        (abs(band[units]).max() for name, band in bands.items() if name.endswith("cell")), default=1
    )
    for index, (name, band) in enumerate(bands.items()):
        meaning = "cell" if name.endswith("cell") else "gate, from shut to open"
        low, high, colours = (-largest, largest, "RdBu_r") if meaning == "cell" else (0, 1, "viridis")
        place = {"extent": (-0.5, length - 0.5, index + 0.45, index - 0.45), "aspect": "auto"}
        images[meaning] = ax.imshow(
            band[units], colours, vmin=low, vmax=high, interpolation="nearest", **place
        )
    for meaning, image in reversed(images.items()):
        ax.figure.colorbar(image, ax=ax, label=meaning, shrink=0.8, pad=0.02)
    ax.set(ylim=(len(bands) - 0.5, -0.5), xlabel="position", title=f"{plain(node)}, {len(units)} units")
    name_ticks(ax.yaxis, names, len(names))
    labels = token_names(tokens, real)
    name_ticks(
        ax.xaxis,
        labels,
        60 if tokens is not None else 15,
        fontsize=8,
        rotation=90 * (max(map(len, labels)) > 3),
    )
    return ax


def feature_maps(model: Model, path: str, x: Any, *, ax: Axes | None = None) -> Axes:
    """What the first 64 channels of a node make of one image, as tiles in reading order.

    Each tile has its own scale, from white at 0 to red at its strongest, and blue if that is negative.

    Args:
        model: a `Model`.
        path: a node whose output is `(rows, height, width, channels)`.
        x: one row, of shape `(1, ...)`.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> model = jn.Model(jn.Sequential(relu=jn.ReLU()), {}, {})
        >>> image = [[[[4.0], [-1.0]], [[2.0], [0.0]]]]
        >>> jn.plots.feature_maps(model, "relu", image).images[0].get_array().tolist()
        [[1.0, 0.0], [0.5, 0.0]]
    """
    require_model(model, "feature_maps")
    (path, values), *_ = _traced(model, x, None, [path]).activations.items()
    if getattr(values, "ndim", 0) != 4:
        raise ShapeError(
            f"expected an output of (rows, height, width, channels), got {describe(values)}", path
        )
    maps = np.moveaxis(np.asarray(values[0], float), -1, 0)[:_MOST_MAPS]
    peaks = abs(maps).max(axis=(1, 2), keepdims=True)
    ax = axes(ax, (6, 5.5))
    signed_image(ax, mosaic(maps / np.where(peaks > 0, peaks, 1)), "share of the tile's strongest value")
    ax.set(xticks=[], yticks=[], xlabel=f"{len(maps)} of {values.shape[-1]} channels", title=plain(path))
    return ax


def _only_node(model: Model, path: str, ending: str, kind: str) -> tuple[str, tuple[str, ...]]:
    """The one node at or under a path that has such an inner value, and the names of all that it has."""
    nodes = {place: layer.inner_values for place, layer in walk.layers(as_graph(model)[0])}
    nodes = {place: names for place, names in nodes.items() if any(name.endswith(ending) for name in names)}
    # The path of an inner value, as `trace` gives it, stands for its node.
    found = [place for place in nodes if path in ancestors(place) or place in ancestors(path)]
    if len(found) != 1:
        mend = suggest(path, found or nodes) if nodes else "The model has none."
        raise ValueError(f"expected one {kind} node at '{path}', found {len(found)}. {mend}")
    return found[0], nodes[found[0]]


def _traced(model: Model, x: Any, mask: Any, only: list[str]) -> Trace:
    x, mask = one_row(model, x, mask)
    return jax.device_get(trace(model, x, mask=mask, key=fixed_key(), only=only))


def _real(seen: Trace, path: str) -> np.ndarray:
    mask = seen.masks[path]
    return np.ones(seen.activations[path].shape[1], bool) if mask is None else mask[0]
