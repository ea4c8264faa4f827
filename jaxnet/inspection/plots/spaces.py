"""Pictures of examples in the space of inputs and in that of hidden units."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxnet.core.errors import ShapeError
from jaxnet.inspection.outline import ends_in_sigmoid, fixed_key, require_model
from jaxnet.inspection.plots.style import Axes, Names, axes, class_names, colour, marker, plain
from jaxnet.runtime.inputs import as_arrays, count_rows
from jaxnet.runtime.model import Model
from jaxnet.runtime.surgery import cut

Points = Float[np.ndarray, "rows 2"]

_GRID = 128
_PROBABILITY = "probability"
_MOST_CLASSES = 20


def decision_surface(model: Model, x: Any, y: Any, *, classes: Names = None, ax: Axes | None = None) -> Axes:
    """A classifier's answer all over the plane of its two inputs, with the examples on top.

    Several outputs are drawn as the region where each is highest. A single one is drawn as a probability,
    with a line at one half; it is a logit unless it comes from a `Sigmoid`.

    Args:
        model: a `Model` with two input features.
        x: the examples, of shape `(rows, 2)`.
        y: the class of each row, of shape `(rows,)` or one-hot. There may be up to 20 classes.
        classes: the name of each class.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        The logit is the first input less the second, so the boundary is the diagonal.

        >>> model = jn.Model(jn.Dense(1, bias=False), {"w": jnp.array([[1.0], [-1.0]])}, {})
        >>> ax = jn.plots.decision_surface(model, [[0.0, 1.0], [1.0, 0.0]], [0, 1], classes=["up", "down"])
        >>> across, up = ax.collections[1].get_paths()[0].vertices.T
        >>> np.allclose(across, up, atol=0.01)
        True
    """
    require_model(model, "decision_surface")
    x, ax = _plane(model, x), axes(ax)
    for part in _surface(ax, model, x):
        if part.cmap.name == _PROBABILITY:
            ax.figure.colorbar(part, ax=ax, label=_PROBABILITY)
    _scatter(ax, x, y, classes)
    ax.set(xlabel="input 0", ylabel="input 1")
    return ax


def animate_decision_surface(
    models: Sequence[Model], x: Any, y: Any, *, classes: Names = None, ax: Axes | None = None
) -> Any:
    """`decision_surface` in motion, with one frame for each model, to watch the boundary bend in training.

    Collect the models with `fit(..., callbacks=lambda run: models.append(run.model))`. In a notebook,
    `IPython.display.HTML(movie.to_jshtml())` plays the result.

    Args:
        models: versions of one `Model` with two input features, from early to late.
        x: the examples, of shape `(rows, 2)`.
        y: the class of each row, of shape `(rows,)` or one-hot. There may be up to 20 classes.
        classes: the name of each class.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        A matplotlib animation, and not the axes.

    Examples:
        >>> weights = jnp.array([[1.0], [0.0]]), jnp.array([[1.0], [-1.0]])
        >>> models = [jn.Model(jn.Dense(1, bias=False), {"w": w}, {}) for w in weights]
        >>> movie = jn.plots.animate_decision_surface(models, np.eye(2), [1, 0])
        >>> movie.save("surface.gif", writer="pillow", dpi=40)
        >>> list(movie.new_frame_seq())
        [0, 1]
    """
    if not isinstance(models, Sequence) or not models:
        raise TypeError("animate_decision_surface needs a list of models, from early to late")
    for model in models:
        require_model(model, "animate_decision_surface")
    x, ax = _plane(models[0], x), axes(ax)
    others = {*ax.collections}
    decision_surface(models[0], x, y, classes=classes, ax=ax)
    from matplotlib.contour import ContourSet

    drawn: list[Any] = [
        part for part in ax.collections if isinstance(part, ContourSet) and part not in others
    ]

    def show(index: int) -> list[Any]:
        for part in drawn:
            part.remove()
        drawn[:] = _surface(ax, models[index], x)
        return drawn

    return _animation(ax, show, len(models))


def _plane(model: Model, x: Any) -> Points:
    x = as_arrays(x, "x", model.columns)
    if np.ndim(x) != 2 or x.shape[1] != 2:
        raise ShapeError(
            f"expected x of shape (rows, 2), got {np.shape(x)}. For more inputs use plots.hidden"
        )
    return x


def _surface(ax: Axes, model: Model, x: Points) -> list[Any]:
    """Draw the model's answers around the examples and beneath them, and give what was drawn."""
    low, high = x.min(axis=0).astype(float), x.max(axis=0).astype(float)
    margin = np.where(high > low, high - low, 1) * 0.15
    across, up = np.meshgrid(*np.linspace(low - margin, high + margin, _GRID).T)
    outputs = model(np.stack([across.ravel(), up.ravel()], axis=1), key=fixed_key()).reshape(_GRID, _GRID, -1)
    drawn, count = [], outputs.shape[-1]
    if count == 1:
        from matplotlib.colors import LinearSegmentedColormap

        p = outputs[..., 0] if ends_in_sigmoid(model) else np.asarray(jax.nn.sigmoid(outputs[..., 0]))
        shades = LinearSegmentedColormap.from_list(_PROBABILITY, [colour(0), "white", colour(1)])
        drawn.append(ax.contourf(across, up, p, np.linspace(0, 1, 11), cmap=shades, alpha=0.5, zorder=0))
        if p.min() < 0.5 < p.max():
            drawn.append(ax.contour(across, up, p, [0.5], colors="0.2", linewidths=1))
        return drawn
    for index in range(count):
        lead = outputs[..., index] - np.delete(outputs, index, axis=-1).max(axis=-1)
        if lead.max() > 0:
            region = [0, lead.max()]
            drawn.append(ax.contourf(across, up, lead, region, colors=[colour(index)], alpha=0.25, zorder=0))
    return drawn


def _animation(ax: Axes, show: Callable[[int], list[Any]], frames: int) -> Any:
    from matplotlib.animation import FuncAnimation

    def titled(index: int) -> list[Any]:
        ax.set_title(f"model {index + 1} of {frames}")
        return show(index)

    return FuncAnimation(ax.figure, titled, frames, interval=100)  # pyright: ignore[reportArgumentType]


def hidden(
    models: Model | Sequence[Model],
    path: str,
    x: Any,
    y: Any,
    *,
    classes: Names = None,
    mask: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The examples as one node represents them, coloured by class, to see whether it pulls the classes apart.

    More than two units are projected on their first two principal components.

    Args:
        models: a `Model`. Give its earlier versions and then itself to draw a trail behind each example.
        path: the node.
        x: the examples, of shape `(rows, ...)`.
        y: the class of each row, of shape `(rows,)` or one-hot. There may be up to 20 classes.
        classes: the name of each class.
        mask: of shape `(rows, positions)`, true at real positions and false at padding.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> model = jn.Model(jn.Sequential(relu=jn.ReLU()), {}, {})
        >>> ax = jn.plots.hidden(model, "relu", [[1.0, -2.0], [-3.0, 4.0]], [0, 1])
        >>> [dots.get_offsets().tolist() for dots in ax.collections]
        [[[1.0, 0.0]], [[0.0, 4.0]]]
    """
    frames, ax = _frames(models, path, x, mask, ax)
    if len(frames) > 1:
        ax.plot(frames[..., 0], frames[..., 1], "-", color="0.5", linewidth=0.7, zorder=0)
    _scatter(ax, frames[-1], y, classes)
    return ax


def animate_hidden(
    models: Sequence[Model],
    path: str,
    x: Any,
    y: Any,
    *,
    classes: Names = None,
    mask: Any = None,
    ax: Axes | None = None,
) -> Any:
    """`hidden` in motion, with one frame for each model, to watch a representation form in training.

    Collect the models with `fit(..., callbacks=lambda run: models.append(run.model))`. All frames use the
    principal components of the last one.

    Args:
        models: versions of one `Model`, from early to late.
        path: the node.
        x: the examples, of shape `(rows, ...)`.
        y: the class of each row, of shape `(rows,)` or one-hot. There may be up to 20 classes.
        classes: the name of each class.
        mask: of shape `(rows, positions)`, true at real positions and false at padding.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        A matplotlib animation, and not the axes.

    Examples:
        >>> net = jn.Sequential(code=jn.Dense(2, bias=False))
        >>> models = [jn.Model(net, {"code": {"w": size * jnp.eye(2)}}, {}) for size in (1, 2)]
        >>> movie = jn.plots.animate_hidden(models, "code", np.eye(2), [0, 1])
        >>> movie.save("hidden.gif", writer="pillow", dpi=40)
        >>> list(movie.new_frame_seq())
        [0, 1]
    """
    frames, ax = _frames(models, path, x, mask, ax)
    groups = _scatter(ax, frames[-1], y, classes)
    ax.update_datalim(frames.reshape(-1, 2))
    ax.autoscale_view()

    def show(index: int) -> list[Any]:
        for dots, rows in groups:
            dots.set_offsets(frames[index, rows])
        return [dots for dots, _ in groups]

    return _animation(ax, show, len(frames))


def _frames(
    models: Model | Sequence[Model], path: str, x: Any, mask: Any, ax: Axes | None
) -> tuple[Float[np.ndarray, "models rows 2"], Axes]:
    """Each model's representation in the plane that suits the last one, and axes labelled for it."""
    frames = []
    for model in models if isinstance(models, Sequence) else [models]:
        require_model(model, "hidden")
        values = np.asarray(jax.tree.leaves(cut(model, path)(x, mask=mask, key=fixed_key()))[0], float)
        frames.append(values.reshape(len(values), -1))
    frames, kind = np.stack(frames), "unit"
    if frames.shape[-1] > 2:
        centre = frames[-1].mean(axis=0)
        _, _, directions = np.linalg.svd(frames[-1] - centre, full_matrices=False)
        frames, kind = (frames - centre) @ directions[:2].T, "component"
    ax = axes(ax)
    ax.set(
        xlabel=f"{plain(path)}, {kind} 0", ylabel=f"{plain(path)}, {kind} 1" if frames.shape[-1] > 1 else ""
    )
    return np.pad(frames, [(0, 0), (0, 0), (0, 2 - frames.shape[-1])]), ax


def _scatter(ax: Axes, points: Points, y: Any, classes: Names) -> list[tuple[Any, np.ndarray]]:
    """Draw the points of each class, and give each collection with its rows."""
    y = np.asarray(y)
    count_rows(x=points, y=y)
    y = y.argmax(axis=1) if y.ndim == 2 and y.shape[1] > 1 else y.reshape(len(y))
    labels = np.unique(y)
    if len(labels) > _MOST_CLASSES:
        raise ValueError(
            f"y has {len(labels)} distinct values. Group them into {_MOST_CLASSES} or fewer classes"
        )
    # Class numbers keep their colours and names even if some are absent.
    numbered = y.dtype.kind in "biuf" and np.isin(labels, np.arange(_MOST_CLASSES)).all()
    places = [int(label) for label in labels] if numbered else range(len(labels))
    names = class_names(classes, max(len(classes), places[-1] + 1)) if classes is not None else None
    groups = []
    for label, place in zip(labels, places, strict=True):
        name = names[place] if names else plain(place if numbered else label)
        look = {"color": colour(place), "marker": marker(place), "edgecolors": "white", "linewidths": 0.5}
        size = 70 if len(y) < 20 else 22
        groups.append((ax.scatter(*points[y == label].T, s=size, label=name, **look), y == label))
    ax.legend(fontsize=8, **({"loc": "center left", "bbox_to_anchor": (1, 0.5)} if len(labels) > 4 else {}))
    return groups
