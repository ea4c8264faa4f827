"""What all plots share: axes, colours, and labels that stay text."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxnet.core.extras import require_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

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


def signed_image(ax: Axes, values: np.ndarray, meaning: str, **options: Any) -> None:
    """Red for positive values, white for zero and blue for negative ones."""
    from matplotlib import colormaps

    limit = float(np.nanmax(abs(values))) or 1
    colours = colormaps["RdBu_r"].with_extremes(bad="0.6")
    image = ax.imshow(values, cmap=colours, vmin=-limit, vmax=limit, interpolation="nearest", **options)
    ax.figure.colorbar(image, ax=ax, label=meaning, shrink=0.8)
    whole_ticks(ax)
