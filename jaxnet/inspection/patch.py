"""Activation patching."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxnet.core.arrays import describe
from jaxnet.core.errors import ShapeError
from jaxnet.core.paths import Tree
from jaxnet.inspection.heads import mean_scores, without_head
from jaxnet.inspection.outline import as_graph, fixed_key, require_model
from jaxnet.inspection.sites import Patterns, exposing_layers, known_paths, select
from jaxnet.inspection.stages import Stages
from jaxnet.inspection.trace import trace
from jaxnet.runtime.inputs import checked_inputs
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program

_MOST_BYTES = 2**27  # of one block's outputs for all the patches that run side by side


def patch(
    model: Model,
    clean: Any,
    corrupted: Any,
    score: Callable[[Any], Any],
    *,
    at: Patterns,
    axis: int | None = None,
    mask: Any = None,
) -> dict[str, Float[np.ndarray, "*indices"]]:
    """Find which values carry the difference between two inputs, by putting them in one slice at a time.

    For each path, and each index of `axis` there, the model runs on `corrupted` with that slice of the value
    taken from its run on `clean`. A slice matters if it brings the score back towards the clean one.

    A path's indices run side by side, and nothing before the path is computed again. Blocks that repeat share
    their compiled code, so the time to compile grows with neither the depth nor the number of patches. If
    the score begins by slicing, as `logits[:, -1]` does, a last dense layer computes just those positions.

    Args:
        model: a `Model`.
        clean: the inputs that values are taken from.
        corrupted: the inputs that they are put into, of the same shapes.
        score: a JAX function of the model's outputs, which gives one number or one for each row.
        at: a path or several, as for `jn.intervene`.
        axis: the axis of the values to patch along: 2 for attention's `heads`, say, or 1 for positions. By
            default each value is patched whole.
        mask: of shape `(rows, positions)`, true at the real positions of both inputs.

    Returns:
        For each path in running order, the mean score for each index. `jn.plots.patching` draws it.

    Examples:
        The output is the first hidden unit plus ten times the second.

        >>> net = jn.Sequential(hidden=jn.ReLU(), head=jn.Dense(1, bias=False))
        >>> model = jn.Model(net, {"head": {"w": jnp.array([[1.0], [10.0]])}}, {})
        >>> scores = jn.patch(model, [[1.0, 1.0]], [[0.0, 0.0]], lambda y: y[:, 0], at="hidden", axis=1)
        >>> scores["hidden"].tolist()
        [1.0, 10.0]
    """
    require_model(model, "patch")
    if not callable(score):
        raise TypeError(f"patch: score must be a function of the model's outputs, got {score!r}")
    clean, _ = checked_inputs(model.net, clean, mask, "clean", model.columns)
    corrupted, mask = checked_inputs(model.net, corrupted, mask, "corrupted", model.columns)
    if describe(clean) != describe(corrupted):
        raise ShapeError(
            f"expected clean and corrupted inputs of the same shapes, got {describe(clean)} and "
            f"{describe(corrupted)}. Choose texts with equally many tokens"
        )
    net, model = as_graph(model)
    known = known_paths(net)
    if exposing_layers(net):
        known = [
            *jax.eval_shape(lambda m: trace(m, corrupted, mask=mask, key=fixed_key()), model).activations
        ]
    sites = select(known, at, "patch")
    body, head, head_params = without_head(net, model.params, sites)
    stages = Stages(dataclasses.replace(model, net=body), sites, axis, clean, corrupted, mask)
    sizes = {path: _size(path, value, axis) for path, value in stages.clean.items()}
    largest = stages.largest_bytes
    if head is not None:
        outputs = jax.eval_shape(head.apply, head_params, {}, stages.output)[0]
        largest = max(largest, outputs.size * outputs.dtype.itemsize)
    # Batches of one even width, so that the last is not mostly idle.
    most = max(sizes.values())
    width = math.ceil(most / math.ceil(most / max(1, _MOST_BYTES // largest)))
    scored, scores = Program(mean_scores, (score, head)), {}
    for path, size in sizes.items():
        # Indices past the end patch nothing, so a last short batch needs no program of its own.
        batches = (np.arange(start, start + width, dtype=np.int32) for start in range(0, size, width))
        found = np.concatenate([scored(head_params, stages.patched(path, indices)) for indices in batches])
        scores[path] = found[:size].reshape(() if axis is None else size)
    return scores


def _size(path: str, value: Tree, axis: int | None) -> int:
    """The number of slices of a value."""
    if axis is None:
        return 1
    sizes = {a.shape[axis] if axis in range(-a.ndim, a.ndim) else None for a in jax.tree.leaves(value)}
    if len(sizes) > 1 or (size := sizes.pop()) is None:
        raise ShapeError(f"patch: '{path}' has the shape {describe(value)}, which axis={axis!r} does not fit")
    return size
