"""Path strings such as `encoder/dense_1/w`, which name nodes and arrays everywhere."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax

from jaxnet.core.errors import suggest

Tree = Any
"""An array, or dicts and tuples of arrays nested to any depth."""


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def name_of(keys: tuple[Any, ...]) -> str:
    """The path string for one of JAX's key paths."""
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def flatten(tree: Tree) -> dict[str, Any]:
    """Every leaf of a tree, by path."""
    return {name_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def fill(template: Tree, leaves: dict[str, Any]) -> Tree:
    """The inverse of `flatten`: a tree like `template` that holds these leaves."""
    return jax.tree.map_with_path(lambda keys, _: leaves[name_of(keys)], template)


def get(tree: dict[str, Tree], path: str) -> Tree:
    """The subtree at a path. Nodes without arrays have no entry, which reads as empty."""
    for name in path.split("/"):
        tree = tree.get(name, {})
    return tree


def put(tree: dict[str, Tree], path: str, value: Tree) -> dict[str, Tree]:
    """A copy of the tree with `value` at a path. Empty subtrees are left out."""
    name, _, rest = path.partition("/")
    value = put(tree.get(name, {}), rest, value) if rest else value
    return {**tree, name: value} if value else {key: item for key, item in tree.items() if key != name}


def ancestors(path: str) -> list[str]:
    """`a`, `a/b` and `a/b/c`, for `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[: end + 1]) for end in range(len(parts))]


def matching(patterns: str | Iterable[str], paths: Iterable[str]) -> frozenset[str]:
    """The paths that lie at or under any shell-style pattern. Every pattern must match something."""
    lineages = {path: ancestors(path) for path in paths}
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        hits = {path for path, names in lineages.items() if any(fnmatchcase(n, pattern) for n in names)}
        if not hits:
            known = dict.fromkeys(name for names in lineages.values() for name in names)
            raise ValueError(f"the pattern '{pattern}' matches no parameter. {suggest(pattern, known)}")
        found |= hits
    return frozenset(found)


def weights(params: Tree) -> Tree:
    """True at weight matrices, kernels and tables; False at biases, scales and slopes.

    Penalties and weight decay apply where this is true. It also serves as `mask=` for `optax.adamw`.
    """
    return jax.tree.map_with_path(
        lambda keys, leaf: leaf.ndim > 1 and name_of(keys[-1:]) not in ("b", "bias", "scale"), params
    )
