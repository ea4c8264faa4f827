"""Finding the values that users' patterns of paths refer to."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from jaxnet.core import walk
from jaxnet.core.config import is_library_code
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


def select(net: Graph, pattern: str, user: str) -> list[str]:
    """The paths that match a pattern, without those that lie inside another match.

    What a user's own layer exposes is known only when it runs, so a name below one is taken on trust.
    """
    known = known_paths(net)
    matches = [path for path in known if fnmatchcase(path, pattern)]
    if outermost := [path for path in matches if not set(ancestors(path)[:-1]).intersection(matches)]:
        return outermost
    own = [path for path, layer in walk.layers(net) if not is_library_code(layer)]
    for node in reversed(ancestors(pattern)[:-1]):
        if found := [join(path, pattern[len(node) + 1 :]) for path in own if fnmatchcase(path, node)]:
            return found
    raise ValueError(f"{user}: the model has no value '{pattern}'. {suggest(pattern, known)}")
