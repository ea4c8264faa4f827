"""What all plots share: axes, colours, and labels that stay text."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Float

from jaxnet.core.extras import require_extra
from jaxnet.runtime.inputs import checked_inputs
from jaxnet.runtime.model import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

Names = Sequence[Any] | None

COLOURS = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000"
"""From Okabe and Ito's palette for colour-blind readers. Classes differ in their marker too."""
_MARKERS = "os^Dv<>PX*"
_LONGEST_LABEL = 40


def axes(ax: Axes | None, size: tuple[float, float] = (5, 3.5)) -> Axes:
    if ax is not None:
        return ax
    require_extra("plot", "plots", "matplotlib")
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def plain(name: Any) -> str:
    """A label that shows as it is written. Matplotlib reads `$` as maths, and hides `_name` from legends."""
    text = "".join(c if c.isprintable() else " " for c in str(name))
    if len(text) > _LONGEST_LABEL:
        text = f"{text[: _LONGEST_LABEL // 2]}…{text[1 - _LONGEST_LABEL // 2 :]}"
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def class_names(classes: Sequence[Any] | None, count: int) -> list[str]:
    if classes is not None and len(classes) != count:
        raise ValueError(f"classes must name each of the {count} classes, got {len(classes)} names")
    return [plain(name) for name in (range(count) if classes is None else classes)]


def name_ticks(axis: Any, names: Sequence[str], most: int, **text: Any) -> None:
    """Label the positions 0, 1, ..., or every so many of them."""
    every = math.ceil(len(names) / most) or 1
    axis.set_ticks(range(0, len(names), every), names[::every], **text)


def whole_ticks(ax: Axes, axis: str = "both") -> None:
    ax.locator_params(axis, integer=True, min_n_ticks=1)  # pyright: ignore[reportArgumentType]


def token_names(tokens: Names, real: np.ndarray) -> list[str]:
    """Labels for the real positions: their tokens, which may be given with or without padding, or numbers."""
    if tokens is None:
        return [str(place) for place in np.flatnonzero(real)]
    if len(tokens) not in (len(real), real.sum()):
        raise ValueError(f"expected a label for each of the {len(real)} positions, got {len(tokens)}")
    names = [plain(str(token).replace("\n", "↵")) for token in tokens]
    return (
        [name for name, kept in zip(names, real, strict=True) if kept] if len(names) == len(real) else names
    )


def one_row(model: Model, x: Any, mask: Any) -> tuple[Any, Any]:
    x, mask = checked_inputs(model.net, x, mask, columns=model.columns)
    if (rows := len(jax.tree.leaves(x)[0])) != 1:
        raise ValueError(f"this plot shows one row, got {rows}. Pass x[i : i + 1]")
    return x, mask


def signed_image(
    ax: Axes, values: np.ndarray, meaning: str, centre: float = 0, limit: float | None = None, **options: Any
) -> None:
    """Red for values above the centre, white at it and blue below it."""
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable

    limit = limit or float(np.nanmax(abs(values - centre))) or 1
    colours = colormaps["RdBu_r"].with_extremes(bad="0.6")
    image = ax.imshow(
        values, colours, vmin=centre - limit, vmax=centre + limit, interpolation="nearest", **options
    )
    # The image's own bar would take on its opacity.
    ax.figure.colorbar(ScalarMappable(image.norm, colours), ax=ax, label=meaning, shrink=0.8)
    whole_ticks(ax)


def mosaic(
    tiles: Float[np.ndarray, "tiles height width"], across: int | None = None, gap: int = 1
) -> Float[np.ndarray, "rows columns"]:
    """The tiles in reading order, with NaN between them. By default they make a square."""
    count, height, width = tiles.shape
    across = across or math.ceil(math.sqrt(count))
    padded = np.pad(tiles, [(0, -count % across), (0, gap), (0, gap)], constant_values=np.nan)
    grid = padded.reshape(-1, across, height + gap, width + gap).swapaxes(1, 2)
    return grid.reshape(-1, across * (width + gap))[:-gap, :-gap]
