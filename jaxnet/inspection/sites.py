"""Finding the values that users' patterns of paths refer to."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from jaxnet.core import walk
from jaxnet.core.config import is_builtin
from jaxnet.core.errors import suggest
from jaxnet.core.graph import Graph
from jaxnet.core.layer import unwrap
from jaxnet.core.paths import ancestors, join
from jaxnet.core.routing import as_tuple

Patterns = str | Iterable[str]


def as_patterns(given: Patterns, user: str) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(
            f"{user}: expected a path or a pattern such as '*/pattern', or several, got {given!r}"
        )
    return patterns


def known_paths(net: Graph) -> list[str]:
    """The inputs, the nodes and the built-in layers' inner values, in running order."""
    found = [*as_tuple(net.inputs)]
    for path, node in walk.nodes(net):
        found += [path, *(join(path, name) for name in unwrap(node.layer).inner_values)]
    return found


def outermost(known: list[str], pattern: str) -> list[str]:
    """The paths that match a pattern, without those that lie inside another match."""
    matches = [path for path in known if fnmatchcase(path, pattern)]
    return [path for path in matches if not set(ancestors(path)[:-1]).intersection(matches)]


def select(known: list[str], patterns: Patterns, user: str) -> list[str]:
    """The outermost matches of each pattern, of which there must be some."""
    found = []
    for pattern in as_patterns(patterns, user):
        if not (matches := outermost(known, pattern)):
            raise ValueError(f"{user}: the model has no value '{pattern}'. {suggest(pattern, known)}")
        found += matches
    return found


def exposing_layers(net: Graph) -> list[str]:
    """The paths of the user's layers that may expose values, which shows only when they run."""
    return [path for path, layer in walk.layers(net) if not is_builtin(layer)]


def below(node: str, pattern: str) -> str | None:
    """What the name of a value inside a node must match, for its whole path to match the pattern."""
    for end in reversed(range(len(pattern))):
        if pattern[end] == "/" and fnmatchcase(node, pattern[:end]):
            return pattern[end + 1 :]
        if pattern[end] == "*" and fnmatchcase(node, pattern[: end + 1]):
            return pattern[end:]
    return None
