"""A user's prompts, checked and padded to one of a few shapes."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxnet.core import walk
from jaxnet.core.config import is_library_code
from jaxnet.core.errors import DataError, ShapeError, suggest
from jaxnet.core.graph import Graph
from jaxnet.core.layer import Layer, Params, State, unwrap
from jaxnet.core.paths import Tree
from jaxnet.core.routing import as_tuple
from jaxnet.generation.kinds import downstream, with_hidden_padding
from jaxnet.generation.loop import Decoding, Prompts
from jaxnet.layers.positions import LearnedPositions
from jaxnet.runtime.inputs import as_arrays, checked_inputs, count_rows
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import remembered

_LEAST_WIDTH, _LEAST_CAPACITY = 16, 64


def prepare(
    model: Model, x: Any, mask: Any, into: str | None, start: int | None, max_new_tokens: int
) -> tuple[Decoding, Prompts]:
    net, graph, x = model.net, unwrap(model.net), as_arrays(x, "x")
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
    prompts = Prompts(ids, lengths, x, mask)
    if not is_library_code(net):
        model = dataclasses.replace(model, net=with_hidden_padding(net, capacity))
    decoding = Decoding(model.net, into if len(names) > 1 else None, capacity)
    return decoding, _with_padded_source(model, into, prompts) if len(x) == 1 else prompts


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


def _with_padded_source(model: Model, into: str, prompts: Prompts) -> Prompts:
    """An encoder's ids in one of a few widths too, if it takes them with padding, which changes nothing."""
    ((name, ids),), mask = prompts.others.items(), *prompts.masks.values()
    if getattr(ids, "ndim", 0) != 2 or ids.dtype.kind not in "iu" or ids.shape[1] == 1:
        return prompts
    width = int(
        max(min(_rounded(ids.shape[1], _LEAST_WIDTH), _greatest_length(model.net, name)), ids.shape[1])
    )
    real = np.ones(ids.shape, bool) if mask is None else mask
    padded = prompts._replace(others={name: _widened(ids, width)}, masks={name: _widened(real, width)})
    x, masks = padded.others | {into: prompts.ids}, padded.masks | {into: None}
    embedded = any(walk.id_inputs(model.net, {name: name, into: None}))
    return padded if embedded and _takes(model.net, model.params, model.state, x, masks) else prompts


@remembered
def _takes(net: Layer, params: Params, state: State, x: Tree, mask: Tree) -> bool:
    try:
        jax.eval_shape(net.apply, params, state, x, mask=mask)
    except ShapeError:
        return False
    return True


def _rounded(length: int, least: int) -> int:
    return max(least, 1 << (length - 1).bit_length())


def _widened(rows: np.ndarray, width: int) -> np.ndarray:
    return np.pad(rows, [(0, 0), (0, width - rows.shape[1])])
