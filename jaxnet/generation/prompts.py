"""A user's prompts, checked and padded to one of a few shapes."""

from typing import Any

import jax
import numpy as np

from jaxnet.core import walk
from jaxnet.core.errors import DataError, suggest
from jaxnet.core.graph import Graph
from jaxnet.core.layer import Layer, unwrap
from jaxnet.core.paths import Tree
from jaxnet.core.routing import as_tuple
from jaxnet.generation.kinds import downstream, is_pointwise
from jaxnet.generation.loop import Loop, Prompts
from jaxnet.generation.stepping import has_step
from jaxnet.layers.positions import LearnedPositions
from jaxnet.layers.recurrent import Bidirectional
from jaxnet.runtime.inputs import as_arrays, checked_inputs, count_rows

_LEAST_WIDTH, _LEAST_CAPACITY = 16, 64


def prepare(
    net: Layer, x: Any, mask: Any, into: str | None, start: int | None, max_new_tokens: int
) -> tuple[Loop, Prompts]:
    graph, x = unwrap(net), as_arrays(x, "x")
    names = as_tuple(graph.inputs) if isinstance(graph, Graph) else ("x",)
    x, mask = _by_name(names, x), _by_name(names, mask)
    into = _continued(names, x, into)
    started = into not in x
    if started:
        if start is None:
            raise ValueError(f"generate: pass start=, the id with which the input '{into}' begins")
        x[into] = np.full((count_rows(x=x), 1), start)
    if len(names) > 1:
        x, mask = checked_inputs(net, x, mask)
    else:
        x, mask = ({into: part} for part in checked_inputs(net, x[into], mask.get(into)))
    ids, lengths = _compacted(x.pop(into), mask.pop(into), into)

    longest, limit = int(lengths.max()), _greatest_length(net, into)
    if longest - started + max_new_tokens > limit:
        raise ValueError(
            f"generate: a prompt of {longest - started} tokens and max_new_tokens={max_new_tokens} go "
            f"past the model's greatest length, {limit}. Shorten the prompt, or ask for fewer tokens"
        )
    capacity = int(min(_rounded(longest + max_new_tokens, _LEAST_CAPACITY), limit))
    ids = _widened(ids[:, :longest], 1 if started else min(_rounded(longest, _LEAST_WIDTH), capacity))
    if len(x) == 1:
        x, mask = _with_padded_source(net, into, x, mask)
    return Loop(net, into if len(names) > 1 else None, capacity), Prompts(ids, lengths, x, mask)


def _by_name(names: tuple[str, ...], given: Any) -> dict[str, Tree]:
    """Inputs or masks by name. Without names, they are the network's first."""
    if given is None:
        return {}
    if not isinstance(given, dict):
        return dict(zip(names, given if isinstance(given, tuple) else (given,), strict=False))
    for name in given.keys() - names:
        raise ValueError(f"generate: the network has no input '{name}'. {suggest(name, names)}")
    return dict(given)


def _continued(names: tuple[str, ...], x: dict[str, Tree], into: str | None) -> str:
    missing = [name for name in names if name not in x]
    if into is None and (len(names) == 1 or len(missing) == 1):
        return (missing or names)[0]
    if into not in names or {*missing} - {into}:
        raise ValueError(
            f"generate: the network has the inputs {list(names)}, and x has {list(x)}. Leave out just the "
            "one to generate, or give them all and name the one to continue with into="
        )
    return into


def _compacted(ids: Any, mask: np.ndarray | None, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids with all padding moved to the end, and the rows' lengths."""
    if getattr(ids, "ndim", 0) != 2 or ids.dtype.kind not in "iu":
        raise DataError(
            f"generate: '{name}' must be integer ids of shape (rows, positions), got "
            f"{jax.tree.map(lambda a: f'{a.dtype}{list(a.shape)}', ids)}. For one prompt use [ids]"
        )
    mask = np.ones(ids.shape, bool) if mask is None else mask
    if not mask.any(axis=1).all():
        raise DataError(f"generate: row {mask.any(axis=1).argmin()} is all padding. Give it a first token")
    order = np.argsort(~mask, axis=1, kind="stable")
    return np.take_along_axis(np.where(mask, ids, 0), order, 1).astype(np.int32), mask.sum(1, np.int32)


def _greatest_length(net: Layer, name: str) -> float:
    limits = [layer.max_length for layer in downstream(net, {name}) if isinstance(layer, LearnedPositions)]
    return min([*limits, getattr(unwrap(net), "max_length", None) or np.inf])


def _with_padded_source(
    net: Layer, into: str, x: dict[str, Tree], mask: dict[str, Tree]
) -> tuple[Tree, Tree]:
    """An encoder's ids in one of a few widths too, if every layer that they reach is known to allow it."""
    ((name, ids),) = x.items()
    embedded = any(walk.id_inputs(net, {name: name, into: None}))
    allowed = all(
        is_pointwise(layer) or has_step(layer) or type(layer) is Bidirectional
        for layer in downstream(net, {name})
    )
    if not (embedded and allowed and getattr(ids, "ndim", 0) == 2 and ids.shape[1] > 1):
        return x, mask
    width = int(max(min(_rounded(ids.shape[1], _LEAST_WIDTH), _greatest_length(net, name)), ids.shape[1]))
    real = np.ones(ids.shape, bool) if mask[name] is None else mask[name]
    return {name: _widened(ids, width)}, {name: _widened(real, width)}


def _rounded(length: int, least: int) -> int:
    return max(least, 1 << (length - 1).bit_length())


def _widened(rows: np.ndarray, width: int) -> np.ndarray:
    return np.pad(rows, [(0, 0), (0, width - rows.shape[1])])
