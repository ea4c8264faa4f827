"""Pictures of what a model answers, and of what its units look for."""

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
from jaxnet.inspection.outline import ends_in_sigmoid, fixed_key, require_model
from jaxnet.inspection.plots.evidence import Shape, checked_unit, draw_input
from jaxnet.inspection.plots.style import (
    Axes,
    axes,
    class_names,
    name_ticks,
    plain,
)
from jaxnet.runtime.inputs import as_arrays, checked_inputs, count_rows, refuse
from jaxnet.runtime.model import Model
from jaxnet.runtime.surgery import cut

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
    """A classifier's confusion matrix: how many examples of each true class (row) got each class (column).

    Args:
        model: a `Model` whose output has the shape `(rows, classes)`. A single output stands for two classes,
            and is a logit unless it comes from a `Sigmoid`.
        x: the inputs.
        y: the true classes, as numbers of shape `(rows,)` or one-hot.
        classes: the name of each class.
        mask: of shape `(rows, positions)`, true at real positions and false at padding.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        This model picks its larger input, and so takes one of the two dogs for a cat.

        >>> model = jn.Model(jn.Dense(2, bias=False), {"w": jnp.eye(2)}, {})
        >>> x, y = [[2.0, 1.0], [1.0, 2.0], [3.0, 1.0]], [0, 1, 1]
        >>> jn.plots.confusion(model, x, y, classes=["cat", "dog"]).images[0].get_array().tolist()
        [[1, 0], [1, 1]]
    """
    require_model(model, "confusion")
    outputs, y = model(x, mask=mask, key=fixed_key()), as_arrays(y, "y", model.columns)
    if np.ndim(outputs) not in (1, 2):
        raise ShapeError(f"expected one row of class scores for each example, got {describe(outputs)}")
    outputs = np.asarray(outputs).reshape(count_rows(x=outputs, y=y), -1)
    if (count := outputs.shape[1]) == 1:
        refuse(y, "y", lambda y: ~(abs(y * 1.0) <= 1), "labels for one output must be 0 and 1, or -1 and +1")
        threshold = 0.5 if ends_in_sigmoid(model) else 0
        true, given, count = aligned(y, (len(y),)) > 0.5, outputs[:, 0] > threshold, 2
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


def preferred_input(
    model: Model, path: str, unit: int, x: Any, *, shape: Shape = None, ax: Axes | None = None
) -> Axes:
    """What a unit looks for: the change to the average input that excites it most, found by gradient ascent.

    The change is as large as the distance of a typical row from the average.

    Args:
        model: a `Model` whose input is one array of quantities, and not of ids.
        path: the unit's node.
        unit: its index on the last axis. Of a convolution's channel, the position in the middle is taken.
        x: rows of data, of shape `(rows, ...)`, which set the average and that distance.
        shape: that of the image, if rows are flattened ones.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        A linear unit prefers the direction of its weights, here (3, 4). These rows lie 1 from their average.

        >>> net = jn.Sequential(out=jn.Dense(1, bias=False))
        >>> model = jn.Model(net, {"out": {"w": jnp.array([[3.0], [4.0]])}}, {})
        >>> ax = jn.plots.preferred_input(model, "out", 0, [[1.0, 0.0], [-1.0, 0.0]])
        >>> [round(float(bar.get_height()), 2) for bar in ax.patches]
        [0.6, 0.8]
    """
    require_model(model, "preferred_input")
    x, part = _quantities(model, x), cut(model, path)
    mean, radius = x.mean(axis=0, keepdims=True), math.sqrt(x.var(axis=0).sum())
    if not radius:
        raise ValueError("preferred_input needs rows that differ, to tell how large a change is plausible")
    _, *positions, units = jax.eval_shape(part, mean, key=fixed_key()).shape
    index = (0, *(size // 2 for size in positions), checked_unit(unit, units))

    def ascend(change: Float[Array, "..."], part: Model) -> tuple[Array, Array]:
        def response(change: Array) -> Array:
            return part(mean + radius * change, key=fixed_key())[index]

        def step(done: Array, change: Array) -> Array:
            rate = 1 - done / _ASCENT_STEPS
            return _normalised(change + rate * _normalised(jax.grad(response)(change)))

        change = jax.lax.fori_loop(0, _ASCENT_STEPS, step, _normalised(change))
        return change, response(change)

    starts = np.random.default_rng(0).normal(size=(_STARTS, *mean.shape)).astype(x.dtype)
    changes, responses = jax.jit(jax.vmap(ascend, (0, None)))(starts, part)
    best = radius * np.asarray(changes)[np.argmax(responses), 0]
    return draw_input(best, shape, "change from the average", f"{plain(path)}, unit {unit}", ax)


def _normalised(v: Float[Array, "..."]) -> Float[Array, "..."]:
    return v / jnp.maximum(jnp.linalg.norm(v.ravel()), 1e-30)


def _quantities(model: Model, x: Any) -> np.ndarray:
    x, _ = checked_inputs(model.net, x, None, columns=model.columns)
    if not isinstance(x, np.ndarray) or any(walk.id_inputs(model.net, x)):
        raise ValueError("this plot needs an input that is one array of quantities. For others use jn.trace")
    return x.astype(float_type(x))
