"""Pictures of a network's wiring, weights and gradients."""

import math
from typing import Any

import numpy as np

from jaxnet.core import paths
from jaxnet.core.errors import ShapeError, suggest
from jaxnet.core.layer import Layer
from jaxnet.gradients.terms import Losses
from jaxnet.inspection.outline import require_model
from jaxnet.inspection.plots.style import Axes, axes, colour, mosaic, name_ticks, plain, signed_image
from jaxnet.inspection.sample import Examined
from jaxnet.inspection.summary import summary
from jaxnet.runtime.model import Model

_MOST_TILES = 64


def graph(net: Layer | Model, x: Any, *, depth: int | None = None, ax: Axes | None = None) -> Axes:
    """A network's nodes from top to bottom, each with its layer and its output's shape.

    An arc is an edge that skips nodes. Nodes that own parameters have a filled dot.

    Args:
        net: a network, or a `Model`.
        x: an input of shape `(rows, ...)`, of which only shapes and dtypes are read.
        depth: how many levels of nested graphs to draw. By default, all.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> ax = jn.plots.graph(jn.Sequential(head=jn.Dense(2)), np.zeros((5, 3)))
        >>> [text.get_text() for text in ax.texts if text.get_text()]
        ['x', 'input (5, 3)', 'head', 'Dense (5, 2)']
    """
    rows = summary(net, x, depth=depth).rows
    ax, level = axes(ax, (6, 0.3 * len(rows) + 0.3)), {path: index for index, path in enumerate(rows)}
    for path, row in rows.items():
        y = level[path]
        ax.plot(0, y, "o", color=colour(0), markerfacecolor=colour(0) if row.parameters else "white")
        name = ax.text(0.05, y, plain(path), va="center", fontsize=9)
        after_name = {"xy": (1, 0.5), "xycoords": name, "xytext": (8, 0), "textcoords": "offset points"}
        ax.annotate(plain(f"{row.layer} {row.shape}"), **after_name, va="center", fontsize=8, color="0.35")
        for source in row.sources:
            span = y - level[source]
            bend = 0 if span == 1 else min(0.6, 1.4 / span**0.7)
            arrow = {"arrowstyle": "->", "connectionstyle": f"arc3,rad={bend}", "shrinkA": 4, "shrinkB": 4}
            ax.annotate("", (0, y), (0, level[source]), arrowprops=arrow | {"color": "0.3"})
    ax.set(xlim=(-0.15, 1), ylim=(len(rows) - 0.5, -0.5))
    ax.set_axis_off()
    return ax


def weights(model: Model, path: str, *, shape: tuple[int, ...] | None = None, ax: Axes | None = None) -> Axes:
    """A layer's weights as an image: red where they are positive, and blue where they are negative.

    A matrix has a row for each input and a column for each unit. A convolution has a tile for each of its
    first 64 filters, which shows the filter's mean over its input channels.

    Args:
        model: a `Model`.
        path: a node that has a `w`, or any parameter, such as `"attention_0/query/w"`.
        shape: draws each unit of a dense layer as a tile too, for inputs that are images of this shape.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        One unit that looks at images of 2 by 2 pixels:

        >>> model = jn.Model(jn.Dense(1, bias=False), {"w": jnp.array([[1.0], [0.0], [0.0], [-1.0]])}, {})
        >>> jn.plots.weights(model, "w", shape=(2, 2)).images[0].get_array().tolist()
        [[1.0, 0.0], [0.0, -1.0]]
    """
    require_model(model, "weights")
    arrays = paths.flatten(model.params)
    if (found := arrays.get(path, arrays.get(paths.join(path, "w")))) is None:
        raise ValueError(f"the model has no weights at '{path}'. {suggest(path, arrays)}")
    w = np.atleast_2d(np.asarray(found, float))
    if shape is not None:
        if math.prod(shape) != math.prod(w.shape[:-1]):
            raise ShapeError(f"expected a shape of {math.prod(w.shape[:-1])} inputs, got {shape}", path)
        w = w.reshape(*shape, *[1] * (3 - len(shape)), -1)
    ax = axes(ax)
    if w.ndim == 2:
        signed_image(ax, w, "weight", aspect="auto")
        ax.set(xlabel="unit", ylabel="input", title=plain(path))
    else:
        tiles = np.moveaxis(w.mean(axis=-2), -1, 0)[:_MOST_TILES]
        signed_image(ax, mosaic(tiles.reshape(len(tiles), -1, tiles.shape[-1])), "weight")
        ax.set(xticks=[], yticks=[], xlabel=f"{len(tiles)} of {w.shape[-1]} units", title=plain(path))
    return ax


def gradient_flow(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    loss: Losses = None,
    mask: Any = None,
    label: str = "",
    ax: Axes | None = None,
) -> Axes:
    """The norm of the gradient that reaches each node with parameters, on a logarithmic scale.

    A line that falls steeply towards the input shows vanishing gradients. A cross marks a node that none
    reaches. The rows are chosen as in `jn.diagnose`.

    Args:
        model: a `Model`.
        x: inputs, as for `fit`.
        y: the targets, if the loss takes any.
        loss: the loss of training. Leave it out if there are only auxiliary losses.
        mask: of shape `(rows, positions)`, true at real positions and false at padding.
        label: the line's name in a legend, for comparing several models on the same axes.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        The output's error is 1, and the weight of 0.25 passes a quarter of it back.

        >>> net = jn.Sequential(first=jn.Dense(1, bias=False), last=jn.Dense(1, bias=False))
        >>> params = {"first": {"w": jnp.array([[4.0]])}, "last": {"w": jnp.array([[0.25]])}}
        >>> model = jn.Model(net, params, {})
        >>> ax = jn.plots.gradient_flow(model, [[1.0]], [[0.0]], loss=jn.losses.half_squared_error)
        >>> ax.lines[0].get_ydata().tolist()
        [0.25, 1.0]
    """
    require_model(model, "gradient_flow")
    flow = Examined(model, x, y, loss, mask).sample().flow
    ax, sizes = axes(ax), np.array([*flow.values()])
    shade, reached = colour(len(ax.lines)), sizes > 0
    ax.plot(np.where(reached, sizes, np.nan), ".-", color=shade, label=plain(label))
    if reached.any():  # a tight scale would make a factor of two look alarming
        ax.update_datalim([(0, sizes[reached].min() / 5), (0, sizes[reached].max() * 5)])
    if not reached.all():
        places = np.flatnonzero(~reached)
        ax.scatter(
            places, np.full(len(places), 0.03), color=shade, marker="x", transform=ax.get_xaxis_transform()
        )
    name_ticks(ax.xaxis, [plain(path) for path in flow], 10, rotation=30, ha="right", fontsize=8)
    ax.set(xlabel="node, from input to output", ylabel="norm of the gradient")
    ax.set_yscale("log" if reached.any() else "linear")
    if label:
        ax.legend()
    return ax
