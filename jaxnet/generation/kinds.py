"""What generation can know about a network's layers."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxnet.core import axes, walk
from jaxnet.core.arrays import spec
from jaxnet.core.config import changed, is_library_code
from jaxnet.core.context import Context
from jaxnet.core.graph import is_graph
from jaxnet.core.intervention import Intervened, Intervention
from jaxnet.core.layer import Layer, Params, State, is_wrapper, unwrap
from jaxnet.core.operations import Reach
from jaxnet.core.paths import Tree
from jaxnet.core.reuse import Shared, Trained
from jaxnet.core.routing import as_tuple
from jaxnet.layers.remat import Remat
from jaxnet.runtime.programs import remembered

_LENGTHS = 5, 7


def unwrapped(layer: Any) -> Layer:
    """The layer inside jaxnet's own wrappers. A user's wrapper may change what it computes."""
    return unwrapped(layer.layer) if type(layer) in (Remat, Shared, Trained) else layer


def treats_positions_alone(
    layer: Layer, params: Params, state: State, x: Tree, growing: list[bool], longest: int
) -> bool:
    """Whether each position of its output depends on that position alone, of the inputs that grow."""
    # A user's unit may act otherwise on long texts.
    lengths = _LENGTHS if is_library_code(layer) else (_LENGTHS[0], max(_LENGTHS[1], longest))
    return _treats_positions_alone((layer, tuple(growing), lengths), *spec((params, state, x)))


def with_hidden_padding(net: Layer, longest: int) -> Layer:
    """The network, refusing any intervention that would notice that its texts are padded or stepped."""

    def told(_: str, layer: Any) -> Layer:
        if isinstance(layer, Intervention):
            return changed(layer, longest=longest)
        if not is_wrapper(layer):
            return layer
        layer = changed(layer, layer=told("", layer.layer))
        return changed(layer, change=told("", layer.change)) if isinstance(layer, Intervened) else layer

    return walk.rewrite_wrapped(net, told)


@remembered
def _treats_positions_alone(code: Tree, params: Params, state: State, x: Tree) -> bool:
    (layer, growing, lengths), (inputs, structure) = code, jax.tree.flatten(x)

    def arguments(length: int) -> Tree:
        sized = (
            v.update(shape=(v.shape[0], length, *v.shape[2:])) if grows else v
            for v, grows in zip(inputs, growing, strict=True)
        )
        return params, state, structure.unflatten(sized)

    found = axes.follow(lambda p, s, x: layer.run(p, s, x, Context()).y, arguments, lengths)
    return found is not None and all(outcome == (Reach.OWN, 1) for outcome in axes.outcomes(found))


def downstream(net: Layer, inputs: set[str] | None) -> Iterator[Layer]:
    """The layers that depend on these inputs of a graph, or on any if None."""
    graph = unwrap(net)
    if not is_graph(graph):
        yield graph
        return
    reached = {*as_tuple(graph.inputs)} if inputs is None else {*inputs}
    for node in graph.nodes:
        if any(hits := [source in reached for source in node.sources]):
            reached.add(node.name)
            names = as_tuple(inner.inputs) if is_graph(inner := unwrap(node.layer)) else ()
            own = {name for name, hit in zip(names, hits, strict=False) if hit}
            yield from downstream(node.layer, own if len(names) == len(hits) else None)
