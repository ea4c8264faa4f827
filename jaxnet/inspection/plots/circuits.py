"""Pictures of where in a network an answer takes shape."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core import walk
from jaxnet.core.arrays import describe
from jaxnet.core.errors import ShapeError
from jaxnet.core.paths import Tree
from jaxnet.inspection.intervene import intervene
from jaxnet.inspection.outline import as_graph, fixed_key, require_model
from jaxnet.inspection.plots.style import (
    Axes,
    Names,
    axes,
    name_ticks,
    one_row,
    plain,
    signed_image,
    token_names,
)
from jaxnet.inspection.sites import Patterns, known_paths, select
from jaxnet.inspection.trace import trace
from jaxnet.layers.activations import Softmax
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program

_MOST_POSITIONS, _LONGEST_GUESS = 24, 9


def logit_lens(
    model: Model,
    x: Any,
    *,
    decode: Callable[[int], str] = str,
    at: Patterns = "*block_*",
    ax: Axes | None = None,
) -> Axes:
    """What a language model would predict if it stopped early: each block's output, read by the model's head.

    A cell shows the likeliest next token, and is shaded by its probability. The last 24 positions are drawn.

    Args:
        model: a `Model` that gives logits for each position.
        x: one row of ids, of shape `(1, positions)`.
        decode: gives the text of an id, as a tokenizer's `decode` does.
        at: the paths of the blocks, as for `jn.intervene`. Each one's output takes the last one's place.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        The first block keeps an id as it is, and the second turns it into the next.

        >>> net = jn.Sequential(block_0=jn.Embedding(3, 3), block_1=jn.Dense(3, bias=False))
        >>> params = {"block_0": {"w": jnp.eye(3)}, "block_1": {"w": jnp.roll(jnp.eye(3), 1, axis=1)}}
        >>> ax = jn.plots.logit_lens(jn.Model(net, params, {}), [[0, 1]], decode=lambda id: "abc"[id])
        >>> [text.get_text() for text in ax.texts]
        ['a', 'b', 'b', 'c']
    """
    require_model(model, "logit_lens")
    (x, _), (net, model) = one_row(model, x, None), as_graph(model)
    chosen = {*select(known_paths(net), at, "logit_lens")}
    blocks = tuple(path for path, _ in walk.nodes(net) if path in chosen)
    if len(blocks) < len(chosen):
        raise ValueError(f"logit_lens: at must name nodes, but '{min(chosen - {*blocks})}' is none")
    guesses, chances = jax.device_get(Program(_guesses, (net, blocks))(model.params, model.state, x))
    ax = axes(ax, (2.5 + 0.75 * guesses.shape[1], 1.4 + 0.3 * len(blocks)))
    image = ax.imshow(chances, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    ax.figure.colorbar(image, ax=ax, label="probability", pad=0.02)
    for (row, column), guess in np.ndenumerate(guesses):
        text, shade = (
            plain(decode(int(guess))[:_LONGEST_GUESS]),
            "white" if chances[row, column] > 0.55 else "black",
        )
        ax.text(column, row, text, ha="center", va="center", fontsize=7, color=shade)
    if getattr(x, "ndim", 0) == 2 and x.dtype.kind in "iu":
        given = [plain(decode(int(token))) for token in x[0, -guesses.shape[1] :]]
        name_ticks(ax.xaxis, given, len(given), fontsize=8, rotation=30, ha="right")
    name_ticks(ax.yaxis, _shortened(blocks)[0], 50, fontsize=8)
    ax.set(xlabel="token read", title="the likeliest next token, after each block")
    return ax


def _guesses(code: Any, params: Tree, state: Tree, x: Tree) -> tuple[Any, Any]:
    net, blocks = code
    model = Model(net, params, state)
    values = trace(model, x, key=fixed_key(), only=blocks).activations
    if len({describe(value) for value in values.values()}) > 1:
        raise ShapeError(f"logit_lens needs outputs of one shape, got {describe(dict(values))}. Narrow at=")

    def guess(value: Any) -> tuple[Any, Any]:
        y = intervene(model, {blocks[-1]: value})(x, key=fixed_key())
        if getattr(y, "ndim", 0) not in (2, 3):
            raise ShapeError(f"logit_lens expected logits for each position, got {describe(y)}")
        y = y.reshape(-1, y.shape[-1])[-_MOST_POSITIONS:]
        chances = y if isinstance(next(walk.lineage(net))[1], Softmax) else jax.nn.softmax(y)
        return chances.argmax(axis=-1), chances.max(axis=-1)

    return jax.lax.map(guess, jnp.stack([values[path] for path in blocks]))


def patching(
    scores: Mapping[str, Any], *, centre: float | None = None, tokens: Names = None, ax: Axes | None = None
) -> Axes:
    """The scores from `jn.patch` as a map, with a row for each path and a column for each index.

    Args:
        scores: what `jn.patch` gave.
        centre: the score that is drawn white, such as that of the corrupted input. By default the median,
            since most patches change little.
        tokens: the text of each index, if positions were patched.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> ax = jn.plots.patching({"block_0/heads": [0.0, 2.0], "block_1/heads": [0.0, 0.0]})
        >>> [label.get_text() for label in ax.get_yticklabels()], ax.get_title()
        (['block_0', 'block_1'], '*/heads')
    """
    if not isinstance(scores, Mapping) or not scores:
        raise TypeError(f"patching takes the dict that jn.patch gives, got {type(scores).__name__}")
    rows = [np.ravel(row).astype(float) for row in scores.values()]
    width = max(map(len, rows))
    table = np.array([np.pad(row, (0, width - len(row)), constant_values=np.nan) for row in rows])
    ax = axes(ax, (min(3 + 0.3 * width, 12), min(1.5 + 0.25 * len(rows), 12)))
    centre = float(np.nanmedian(table)) if centre is None else centre
    signed_image(ax, table, "score", centre=centre, aspect="auto")
    names, pattern = _shortened([*scores])
    name_ticks(ax.yaxis, names, 50, fontsize=8)
    name_ticks(
        ax.xaxis,
        token_names(tokens, np.ones(width, bool)),
        40,
        fontsize=8,
        rotation=90 * (tokens is not None),
    )
    ax.set(xlabel="index patched", title=plain(pattern))
    return ax


def _shared_start(lists: list[list[str]]) -> list[str]:
    alike = itertools.takewhile(lambda names: len({*names}) == 1, zip(*lists, strict=False))
    return [names[0] for names in alike]


def _shortened(paths: Any) -> tuple[list[str], str]:
    """Paths without the start and end that all share, and those two with `*` between them."""
    if len(paths) == 1:
        return [plain(paths[0])], ""
    parts = [path.split("/") for path in paths]
    start = _shared_start([part[:-1] for part in parts])
    end = _shared_start([part[: len(start) : -1] for part in parts])[::-1]
    names = [plain("/".join(part[len(start) : len(part) - len(end)])) for part in parts]
    return names, "/".join([*start, "*", *end])
