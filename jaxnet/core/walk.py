"""Questions about a network's structure, asked through nested graphs."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxnet.core.config import changed, is_library_code, parts
from jaxnet.core.graph import Node, is_graph
from jaxnet.core.intervention import Intervened
from jaxnet.core.layer import Layer, is_wrapper, unwrap
from jaxnet.core.paths import Tree, join
from jaxnet.core.routing import pick


def layers(net: Layer, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """The path and layer of every node that is not itself a graph, in running order."""
    net = unwrap(net)
    if is_graph(net):
        for node in net.nodes:
            yield from layers(node.layer, join(prefix, node.name))
    else:
        yield prefix, net


def mixes_rows(net: Layer) -> bool:
    """Whether any layer declares that it does."""
    return any(part.mixes_rows for part in parts(net) if isinstance(part, Layer))


def may_mix_rows(net: Layer) -> bool:
    return not is_library_code(net) or mixes_rows(net)


def uses_batch_statistics(net: Layer) -> bool:
    return any(layer.uses_batch_statistics for _, layer in layers(net))


def nodes(net: Layer, prefix: str = "") -> Iterator[tuple[str, Node]]:
    """The path of every node, nested graphs included, with the node."""
    for node in getattr(unwrap(net), "nodes", ()):
        yield join(prefix, node.name), node
        yield from nodes(node.layer, join(prefix, node.name))


def rewrite(net: Any, change: Callable[[str, Layer], Layer], prefix: str = "") -> Layer:
    """The network with `change(path, layer)` in place of every layer and graph, innermost first."""
    if is_wrapper(net):
        return changed(net, layer=rewrite(net.layer, change, prefix))
    return change(prefix, map_nodes(net, lambda node: rewrite(node.layer, change, join(prefix, node.name))))


def rewrite_wrapped(net: Any, change: Callable[[str, Layer], Layer], prefix: str = "") -> Layer:
    """Like `rewrite`, but a layer that is no graph is given to `change` with its wrappers around it."""
    if is_wrapper(net) and is_graph(unwrap(net)):
        return changed(net, layer=rewrite_wrapped(net.layer, change, prefix))
    inside = map_nodes(net, lambda node: rewrite_wrapped(node.layer, change, join(prefix, node.name)))
    return change(prefix, inside)


def map_nodes(net: Layer, make: Callable[[Node], Layer]) -> Layer:
    """A graph with `make(node)` as each node's layer. Any other layer stays as it is."""
    if not is_graph(net):
        return net
    return changed(net, nodes=tuple(changed(node, layer=make(node)) for node in net.nodes))


def without_wrappers(net: Layer) -> Layer:
    """The same function, as plain graphs whose caches can be read. Interventions are part of the function."""
    if isinstance(net, Intervened):
        return changed(net, layer=without_wrappers(net.layer))
    if is_wrapper(net):
        return without_wrappers(net.layer)  # pyright: ignore[reportAttributeAccessIssue]
    return map_nodes(net, lambda node: without_wrappers(node.layer))


def activations(net: Layer, cache: Tree, prefix: str = "") -> Iterator[tuple[str, Tree]]:
    """The path and output of every node in running order, from the cache of a network without wrappers."""
    if is_graph(net):
        for node in net.nodes:
            yield from activations(node.layer, cache.caches[node.name], join(prefix, node.name))
            yield join(prefix, node.name), cache.values[node.name]


def lineage(net: Layer, output: str = "", prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """The layers that lead to an output, last first, as far back as each has a single input."""
    net = unwrap(net)
    if not is_graph(net):
        yield prefix, net
        return
    nodes = {node.name: node for node in net.nodes}
    reference = join(net.outputs, output).replace("/", ".") if isinstance(net.outputs, str) else output
    while isinstance(reference, str) and (node := nodes.get(reference.partition(".")[0])):
        yield from lineage(node.layer, reference.partition(".")[2], join(prefix, node.name))
        reference = node.inputs


def id_inputs(net: Layer, x: Tree, prefix: str = "") -> Iterator[tuple[Tree, int, str]]:
    """Each part of `x` that goes straight to a layer of ids, with that layer's limit and path."""
    net = unwrap(net)
    if is_graph(net):
        values = net.bind(x) | {node.name: None for node in net.nodes}
        for node in net.nodes:
            if jax.tree.leaves(given := pick(values, node.inputs)):
                yield from id_inputs(node.layer, given, join(prefix, node.name))
    elif net.id_limit is not None:
        yield x, net.id_limit, prefix


def owner(net: Layer, path: str) -> str:
    """The path under which the node at `path` finds its parameters and state."""
    name, _, rest = path.partition("/")
    for node in getattr(unwrap(net), "nodes", ()):
        if node.name == name:
            return join(node.owner, owner(node.layer, rest))
    return path
