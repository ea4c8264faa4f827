"""Networks as HTML that folds, for notebooks. It holds no script, and all names in it are escaped."""

from collections.abc import Iterable
from html import escape
from typing import Any

import jax
import numpy as np

from jaxnet.core import paths


def folded(summary: str, parts: Iterable[str], is_open: bool = False) -> str:
    """A heading that opens to show its parts. All of these are HTML already."""
    head = f'<summary style="cursor:pointer;display:list-item">{summary}</summary>'
    return (
        f'<details{" open" * is_open}>{head}<div style="margin-left:1.5em">{"".join(parts)}</div></details>'
    )


def faint(text: str) -> str:
    return f'<span style="opacity:.65">{escape(text)}</span>'


def network(layer: Any, params: Any = None, title: str = "", is_open: bool = True) -> str:
    """A line for each node and, if there are parameters, for each array.

    Args:
        title: HTML that goes before the layer's description.
    """
    inner = layer
    while hasattr(inner, "layer") and not hasattr(inner, "nodes"):
        inner = inner.layer
    nodes = getattr(inner, "nodes", ())
    label = type(layer).__name__ if nodes else repr(layer)
    count = sum(np.size(array) for array in jax.tree.leaves(params))
    summary = f"{title} <code>{escape(label)}</code> {faint(f'{count:,} parameters') if count else ''}"
    if nodes:
        previous = [inner.inputs, *(node.name for node in nodes)]
        parts = [_node(node, before, params) for node, before in zip(nodes, previous, strict=False)]
    else:
        arrays = paths.flatten(params).items()
        parts = [f"<div>{escape(name)} {faint(str(np.shape(array)))}</div>" for name, array in arrays]
    return folded(summary, parts, is_open) if parts else f'<div style="margin-left:1.05em">{summary}</div>'


def _node(node: Any, previous: Any, params: Any) -> str:
    """Its sources are named unless it just follows the node before."""
    sources = node.inputs if isinstance(node.inputs, str) else ", ".join(node.inputs)
    notes = [f"from {sources}"] * (node.inputs != previous) + [f"shares {node.shares}"] * bool(node.shares)
    title = f"<b>{escape(node.name)}</b> {faint('; '.join(notes))}"
    return network(node.layer, params.get(node.name) if isinstance(params, dict) else None, title, False)
