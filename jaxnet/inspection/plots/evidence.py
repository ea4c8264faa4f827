"""Pictures of which parts of one input decided an answer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxnet.core import walk
from jaxnet.core.arrays import float_type
from jaxnet.gradients.terms import last_layer
from jaxnet.inspection.attribute import attribute, weighted_gradients
from jaxnet.inspection.outline import as_graph, fixed_key, require_model
from jaxnet.inspection.outputs import Target
from jaxnet.inspection.plots.style import (
    Axes,
    Names,
    axes,
    colour,
    name_ticks,
    one_row,
    signed_image,
    token_names,
    whole_ticks,
)
from jaxnet.layers.activations import Sigmoid, Softmax
from jaxnet.layers.function import Function
from jaxnet.layers.indexing import Pack
from jaxnet.runtime.model import Model

Shape = tuple[int, ...] | None

_MOST_CELLS = 28  # along an image's side. Finer than that, gradients look like noise
_LINE = 70  # characters


def saliency(
    model: Model,
    x: Any,
    *,
    output: int | None = None,
    shape: Shape = None,
    tokens: Names = None,
    ax: Axes | None = None,
) -> Axes:
    r"""Which parts of one input an output is sensitive to: the gradient $\partial y_k / \partial x$.

    Features are drawn as bars. An image is drawn over the input, with the strongest channel at each pixel; a
    large one shows the gradient's size in cells of several pixels. Ids are drawn as text, each shaded by the
    product of its vector with that vector's gradient.

    If the model ends in a `Softmax` or a `Sigmoid`, the gradient is that of the log odds. It points the same
    way as the probability's, but does not vanish when the model is sure.

    Args:
        model: a `Model` whose input is one array.
        x: one row, of shape `(1, ...)`.
        output: the index $k$ of the output. By default, the highest one. For ids, only the outputs at the
            last position count.
        shape: that of the image, if the row is a flattened one.
        tokens: the text of each id, or the name of each feature.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        A linear model's gradient is its weights.

        >>> model = jn.Model(jn.Dense(1, bias=False), {"w": jnp.array([[2.0], [-1.0]])}, {})
        >>> [float(bar.get_height()) for bar in jn.plots.saliency(model, [[5.0, 7.0]]).patches]
        [2.0, -1.0]
    """
    require_model(model, "saliency")
    x, model = _one_array(model, x, None)[0], _giving_log_odds(model)
    are_ids = any(walk.id_inputs(model.net, x))
    x = x if are_ids else x.astype(float_type(x))
    scores = np.asarray(model(x, key=fixed_key()))
    scores = np.ravel(scores[:, -1] if are_ids and scores.ndim == 3 else scores)
    output = int(scores.argmax()) if output is None else checked_unit(output, scores.size)
    title = f"saliency for output {output}"
    if are_ids:
        products = weighted_gradients(model, x, output, None, None, np.ones(1), np.ones(1))[0]
        return _draw_text(
            products, x[0] if tokens is None else tokens, None, "gradient times vector", title, ax
        )
    gradient = jax.jit(jax.grad(lambda x, model: model(x, key=fixed_key()).ravel()[output]))(x, model)
    return draw_input(gradient[0], shape, "gradient", title, ax, names=tokens, image=x[0])


def _giving_log_odds(model: Model) -> Model:
    """The model with the log odds in place of any probabilities that it ends in, computed from the logits."""
    net, graph = as_graph(model)
    path, last = last_layer(net, "")
    if type(last) not in (Sigmoid, Softmax):
        return model
    odds = Function(_log_odds) if isinstance(last, Softmax) else Pack()
    return dataclasses.replace(
        graph, net=walk.rewrite(net, lambda place, old: odds if place == path else old)
    )


def _log_odds(logits: Any) -> Any:
    """Each logit against all the others. Only the highest can take up nearly all of their sum."""
    highest = jax.nn.one_hot(logits.argmax(axis=-1), logits.shape[-1], dtype=bool)
    chances = jnp.where(highest, 0, jax.nn.softmax(logits))
    others = jax.nn.logsumexp(logits, axis=-1, where=~highest, keepdims=True)
    return jnp.where(highest, logits - others, jax.nn.log_softmax(logits) - jnp.log1p(-chances))


def attribution(
    model: Model,
    x: Any,
    *,
    target: Target = None,
    baseline: Any = None,
    shape: Shape = None,
    tokens: Names = None,
    mask: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """What `jn.attribute` gives for one input: red where it speaks for the output, and blue where against.

    Features are drawn as bars, and ids as text. An image is drawn over the input, summed over its channels
    and, if it is large, over cells of several pixels.

    Args:
        model: a `Model` whose input is one array.
        x: one row, of shape `(1, ...)`.
        target: the output, as for `jn.attribute`. By default, the highest one.
        baseline: as for `jn.attribute`.
        shape: that of the image, if the row is a flattened one.
        tokens: the text of each id, or the name of each feature.
        mask: of shape `(1, positions)`, true at real positions. Padded ids are left out.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> model = jn.Model(jn.Dense(1, bias=False), {"w": jnp.array([[2.0], [-1.0]])}, {})
        >>> ax = jn.plots.attribution(model, [[5.0, 7.0]], tokens=["age", "height"])
        >>> [round(float(bar.get_height()), 3) for bar in ax.patches]
        [10.0, -7.0]
    """
    require_model(model, "attribution")
    x, mask = _one_array(model, x, mask)
    shares = attribute(model, x, target=target, baseline=baseline, mask=mask)[0]
    title = "integrated gradients" + (f" for output {target}" if isinstance(target, int | np.integer) else "")
    if any(walk.id_inputs(model.net, x)):
        return _draw_text(shares, x[0] if tokens is None else tokens, mask, "attribution", title, ax)
    return draw_input(shares, shape, "attribution", title, ax, names=tokens, image=x[0], additive=True)


def _one_array(model: Model, x: Any, mask: Any) -> tuple[np.ndarray, Any]:
    x, mask = one_row(model, x, mask)
    if not isinstance(x, np.ndarray):
        raise ValueError(
            "this plot needs an input that is one array. For others use jn.attribute or jn.trace"
        )
    return x, mask


def checked_unit(unit: int, count: int) -> int:
    if unit not in range(count):
        raise ValueError(f"there are {count} units, numbered from 0; got {unit!r}")
    return unit


def draw_input(
    values: Any,
    shape: Shape,
    meaning: str,
    title: str,
    ax: Axes | None,
    names: Names = None,
    image: Any = None,
    additive: bool = False,
) -> Axes:
    """Bars for features; for an image, the strongest channel at each pixel or, if `additive`, their sum."""
    ax, values = axes(ax), np.reshape(np.asarray(values), shape or np.shape(values))
    if values.ndim < 2:
        ax.bar(range(values.size), values, color=colour(0))
        ax.set(xlabel="feature", ylabel=meaning, title=title)
        whole_ticks(ax, "x")
        if names is not None:
            name_ticks(ax.xaxis, token_names(names, np.ones(values.size, bool)), 40, rotation=40, ha="right")
        return ax
    channels = values.reshape(*values.shape[:2], -1)
    strongest = np.take_along_axis(channels, abs(channels).argmax(2, keepdims=True), 2)[..., 0]
    pixels = channels.sum(axis=2) if additive else strongest
    if image is None:
        signed_image(ax, pixels, meaning)
    else:
        _draw_over(ax, np.reshape(image, channels.shape).mean(axis=2), pixels, meaning, additive)
    ax.set(xlabel="column", ylabel="row", title=title)
    return ax


def _draw_over(
    ax: Axes, grey: Float[np.ndarray, "height width"], values: Any, meaning: str, additive: bool
) -> None:
    (height, width), (down, across) = grey.shape, (max(1, size // _MOST_CELLS) for size in grey.shape)
    if down * across > 1:
        cells = np.pad(values, [(0, -height % down), (0, -width % across)])
        cells = cells.reshape(-1, down, cells.shape[1] // across, across)
        values = cells.sum(axis=(1, 3)) if additive else np.sqrt(np.square(cells).mean(axis=(1, 3)))
        meaning = meaning if additive else f"size of the {meaning}"
    # A few extreme values, which vision transformers have, would otherwise leave all the rest white.
    limit = float(np.quantile(abs(values), 0.98, method="higher") or abs(values).max() or 1)
    extent = -0.5, values.shape[1] * across - 0.5, len(values) * down - 0.5, -0.5
    opacity = 0.85 * np.clip(abs(values) / limit, 0, 1).astype(float)
    signed_image(ax, values, meaning, limit=limit, alpha=opacity, extent=extent, zorder=1)
    if values.min() >= 0:
        ax.figure.axes[-1].set_ylim(0, limit)  # the colour bar
    ax.imshow(grey, cmap="gray", alpha=0.6, interpolation="nearest", zorder=0)


def _draw_text(values: np.ndarray, tokens: Any, mask: Any, meaning: str, title: str, ax: Axes | None) -> Axes:
    """Tokens in lines, each on a box of its value's colour."""
    real = np.ones(values.size, bool) if mask is None else mask[0]
    names, values = token_names(tokens, real), values.ravel()[real]
    lines, used = [], _LINE
    for name, value in zip(names, values, strict=True):
        if used + len(name) > _LINE:
            lines, used = [*lines, []], 0
        lines[-1].append((name, value))
        used += len(name) + 1
    ax = axes(ax, (7, 1.3 + 0.3 * len(lines)))
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    limit = float(abs(values).max()) or 1
    shades = ScalarMappable(Normalize(-limit, limit), "RdBu_r")
    for index, line in enumerate(lines):
        place: dict[str, Any] = {"xy": (0, 1 - (index + 0.5) / len(lines)), "xycoords": "axes fraction"}
        for name, value in line:
            box = {"facecolor": shades.to_rgba(value), "linewidth": 0, "pad": 2}
            look: dict[str, Any] = {
                "color": "white" if abs(value) > 0.6 * limit else "black",
                "family": "monospace",
            }
            text = ax.annotate(
                name, **place, xytext=(5, 0), textcoords="offset points", va="center", bbox=box, **look
            )
            place = {"xy": (1, 0.5), "xycoords": text}
    ax.figure.colorbar(shades, ax=ax, label=meaning, location="bottom", shrink=0.6, fraction=0.3, aspect=30)
    ax.set_title(title)
    ax.set_axis_off()
    return ax
