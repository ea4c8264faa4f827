"""Pictures of what a model answers, and of what in the input it answers to."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxnet.core import walk
from jaxnet.core.arrays import describe, float_type
from jaxnet.core.errors import ShapeError
from jaxnet.core.targets import aligned, are_labels, is_class
from jaxnet.inspection.outline import require_model
from jaxnet.inspection.plots.style import (
    Axes,
    axes,
    class_names,
    colour,
    name_ticks,
    plain,
    signed_image,
    whole_ticks,
)
from jaxnet.layers.activations import Sigmoid
from jaxnet.runtime.inputs import as_arrays, checked_inputs, count_rows, refuse
from jaxnet.runtime.model import Model
from jaxnet.runtime.surgery import cut

Shape = tuple[int, ...] | None

_MOST_COUNTS_WRITTEN = 15
_STARTS, _ASCENT_STEPS = 8, 200


def confusion(
    model: Model,
    x: Any,
    y: Any,
    *,
    classes: Sequence[Any] | None = None,
    mask: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """How many examples of each true class were given each class."""
    require_model(model, "confusion")
    outputs, y = model(x, mask=mask), as_arrays(y, "y")
    if np.ndim(outputs) not in (1, 2):
        raise ShapeError(f"expected one row of class scores for each example, got {describe(outputs)}")
    outputs = np.asarray(outputs).reshape(count_rows(x=outputs, y=y), -1)
    if (count := outputs.shape[1]) == 1:
        squashed = isinstance(next(walk.lineage(model.net), ("", None))[1], Sigmoid)
        refuse(y, "y", lambda y: ~(abs(y * 1.0) <= 1), "labels for one output must be 0 and 1, or -1 and +1")
        true, given, count = aligned(y, (len(y),)) > 0.5, outputs[:, 0] > (0.5 if squashed else 0), 2
    else:
        true, given = y.ravel() if are_labels(y, outputs.shape) else y.argmax(axis=1), outputs.argmax(axis=1)
        refuse(
            true, "y", lambda y: ~is_class(y, count), f"labels must be whole numbers from 0 to {count - 1}"
        )
    counts = np.bincount(true.astype(int) * count + given, minlength=count**2).reshape(count, count)
    names, ax = class_names(classes, count), axes(ax, (5, 4.5))
    image = ax.imshow(counts, cmap="Blues", vmin=0)
    if count > _MOST_COUNTS_WRITTEN:
        ax.figure.colorbar(image, ax=ax, label="examples")
    else:
        for (row, column), n in np.ndenumerate(counts):
            shade = "white" if n > counts.max() / 2 else "black"
            ax.text(column, row, f"{n or ''}", ha="center", va="center", color=shade, fontsize=8)
    slanted = {"rotation": 40, "ha": "right"} if max(map(len, names)) > 3 else {}
    name_ticks(ax.xaxis, names, 25, fontsize=8, **slanted)
    name_ticks(ax.yaxis, names, 25, fontsize=8)
    ax.set(xlabel="predicted class", ylabel="true class")
    return ax


def saliency(
    model: Model, x: Any, *, output: int | None = None, shape: Shape = None, ax: Axes | None = None
) -> Axes:
    """The gradient of one output, by default the highest, with respect to one row of input.

    Args:
        shape: of the image, if the row is a flattened one.
    """
    require_model(model, "saliency")
    x = _quantities(model, x)
    if len(x) != 1:
        raise ValueError(f"saliency explains one row, got {len(x)}. Pass x[i : i + 1]")
    scores = np.ravel(model(x))
    output = int(scores.argmax()) if output is None else _checked_unit(output, scores.size)
    gradient = jax.jit(jax.grad(lambda x, model: model(x).ravel()[output]))(x, model)
    return _draw_input(gradient[0], shape, "gradient", f"saliency for output {output}", ax)


def preferred_input(
    model: Model, path: str, unit: int, x: Any, *, shape: Shape = None, ax: Axes | None = None
) -> Axes:
    """The change to the average input that most excites a unit, found by gradient ascent.

    The change is as large as the distance of a typical row from the average. Of a channel of a convolution,
    the unit in the middle is taken.

    Args:
        x: rows of data, which set the average and that distance.
        shape: of the image, if rows are flattened ones.
    """
    require_model(model, "preferred_input")
    x, part = _quantities(model, x), cut(model, path)
    mean, radius = x.mean(axis=0, keepdims=True), math.sqrt(x.var(axis=0).sum())
    if not radius:
        raise ValueError("preferred_input needs rows that differ, to tell how large a change is plausible")
    _, *positions, units = jax.eval_shape(part, mean).shape
    index = (0, *(size // 2 for size in positions), _checked_unit(unit, units))

    def ascend(change: Float[Array, "..."], part: Model) -> tuple[Array, Array]:
        def response(change: Array) -> Array:
            return part(mean + radius * change)[index]

        def step(done: Array, change: Array) -> Array:
            return _unit(change + (1 - done / _ASCENT_STEPS) * _unit(jax.grad(response)(change)))

        change = jax.lax.fori_loop(0, _ASCENT_STEPS, step, _unit(change))
        return change, response(change)

    starts = np.random.default_rng(0).normal(size=(_STARTS, *mean.shape)).astype(x.dtype)
    changes, responses = jax.jit(jax.vmap(ascend, (0, None)))(starts, part)
    best = radius * np.asarray(changes)[np.argmax(responses), 0]
    return _draw_input(best, shape, "change from the average", f"{plain(path)}, unit {unit}", ax)


def _unit(v: Float[Array, "..."]) -> Float[Array, "..."]:
    return v / jnp.maximum(jnp.linalg.norm(v.ravel()), 1e-30)


def _quantities(model: Model, x: Any) -> np.ndarray:
    x, _ = checked_inputs(model.net, x, None)
    if not isinstance(x, np.ndarray) or any(walk.id_inputs(model.net, x)):
        raise ValueError("this plot needs an input that is one array of quantities. For others use jn.trace")
    return x.astype(float_type(x))


def _checked_unit(unit: int, count: int) -> int:
    if unit not in range(count):
        raise ValueError(f"there are {count} units, numbered from 0; got {unit!r}")
    return unit


def _draw_input(values: Any, shape: Shape, meaning: str, title: str, ax: Axes | None) -> Axes:
    """Bars for features; for an image, the strongest channel at each pixel."""
    ax, values = axes(ax), np.reshape(values, shape or np.shape(values))
    if values.ndim < 2:
        ax.bar(range(values.size), values, color=colour(0))
        ax.set(xlabel="feature", ylabel=meaning, title=title)
        whole_ticks(ax, "x")
    else:
        values = np.asarray(values).reshape(*values.shape[:2], -1)
        signed_image(ax, np.take_along_axis(values, abs(values).argmax(2, keepdims=True), 2)[..., 0], meaning)
        ax.set(xlabel="column", ylabel="row", title=title)
    return ax
