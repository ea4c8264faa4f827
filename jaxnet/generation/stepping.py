"""Running a causal network on its newest positions alone, with what each layer kept of the earlier ones.

Every row lies at the start of its arrays, with all padding after it, so a position's index is its place.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Integer

from jaxnet.core import paths, walk
from jaxnet.core.arrays import leading
from jaxnet.core.graph import Graph, is_graph
from jaxnet.core.intervention import Intervened
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.core.padding import without_padding
from jaxnet.core.paths import Tree
from jaxnet.core.routing import pick
from jaxnet.generation.kinds import treats_positions_alone, unwrapped
from jaxnet.layers.attending import Memory
from jaxnet.layers.attention import Attention, Inputs
from jaxnet.layers.positions import LearnedPositions, RelativePositions, SinusoidalPositions
from jaxnet.layers.recurrent import GRU, LSTM, RNN, Recurrent


class CannotStep(Exception):
    """The network has a part that is not known to be causal."""


@dataclass(frozen=True)
class _Moving:
    """A value that changes with each token. Any other is a plain array at first, and None from then on."""

    array: Array


class Newest(_Moving):
    """The newest positions of a sequence."""


class _Summary(_Moving):
    """One value for a whole sequence so far, such as a recurrent layer's state."""


class _Pairs(_Moving):
    """A value for each newest position with each position."""


class Stepper:
    """One pass: over the prompts if nothing is `kept` yet, and otherwise over one more token.

    Attributes:
        lengths: of each row, with the newest positions.
        capacity: the greatest length that the rows may reach.
        kept: by path, what layers carry from one pass to the next.
        fixed: by path, what they need in each pass of values that never change, such as an encoder's.
    """

    def __init__(
        self,
        lengths: Integer[Array, " rows"],
        capacity: int,
        kept: dict[str, Tree] | None = None,
        fixed: dict[str, Tree] | None = None,
    ) -> None:
        self.lengths, self.capacity, self.first = lengths, capacity, kept is None
        self.kept, self.fixed = dict(kept or {}), dict(fixed or {})
        self._ahead: set[str] = set()  # the nodes still to run that need every position of the prompt

    def output(self, net: Layer, arrays: tuple[Params, State], x: Tree, mask: Tree) -> Array:
        """The network's output at the end of each row. One part of `x` is `Newest`, and has no mask."""
        self._ahead = {path for path, layer in walk.layers(net) if type(layer) in _STEPS}
        y, _ = self._run(net, *arrays, x, Context(mask=mask))
        if not isinstance(y, Newest | _Summary):
            raise CannotStep
        return self._at_end(y).array[:, 0] if isinstance(y, Newest) else y.array

    def _run(self, layer: Any, params: Params, state: State, x: Tree, ctx: Context) -> tuple[Tree, Tree]:
        layer, kinds = unwrapped(layer), {type(v) for v in jax.tree.leaves(x) if isinstance(v, _Moving)}
        if not kinds:
            if not self.first:
                return None, None
            done = layer.run(params, state, x, ctx)
            return done.y, done.mask
        if is_graph(layer):
            return self._graph(layer, params, state, x, ctx)
        if type(layer) is Intervened:
            return self._intervened(layer, params, state, x, ctx)
        x = self._with_fixed(x, ctx.path)
        if kinds == {_Summary}:
            return jax.tree.map(_Summary, layer.run(params, state, _arrays(x), ctx).y), None
        if type(layer) in _STEPS:
            self._ahead.discard(ctx.path)
            return _STEPS[type(layer)](self, layer, params, x, ctx), None
        growing = [isinstance(v, Newest) for v in jax.tree.leaves(x)]
        if kinds != {Newest} or not treats_positions_alone(
            layer, params, state, _arrays(x), growing, self.capacity
        ):
            raise CannotStep
        if not self._ahead:  # so the head, often the largest layer, is spared the rest of the prompt
            x = jax.tree.map(self._at_end, x)
        return jax.tree.map(Newest, layer.run(params, state, _arrays(x), ctx).y), None

    def _graph(self, graph: Graph, params: Params, state: State, x: Tree, ctx: Context) -> tuple[Tree, Tree]:
        inputs = graph.bind(x)
        masks = dict.fromkeys(inputs) if ctx.mask is None else graph.bind(ctx.mask)
        values = {name: without_padding(inputs[name], masks[name]) for name in inputs}
        for node in graph.nodes:
            arrays = paths.get(params, node.owner), paths.get(state, node.owner)
            given, inner = pick(values, node.inputs), ctx.at(node.name, pick(masks, node.inputs))
            values[node.name], masks[node.name] = self._run(node.layer, *arrays, given, inner)
        if isinstance(graph.outputs, str):
            return pick(values, graph.outputs), pick(masks, graph.outputs)
        y, mask = ({name: pick(known, name) for name in graph.outputs} for known in (values, masks))
        return y, mask

    def _intervened(
        self, layer: Intervened, params: Params, state: State, x: Tree, ctx: Context
    ) -> tuple[Tree, Tree]:
        if layer.name:
            # After the first pass, attention no longer computes an encoder's keys and values.
            with layer.tapping(ctx, checked=self.first) as (inner, _):
                return self._run(layer.layer, params, state, x, inner)
        y, mask = self._run(layer.layer, params, state, x, ctx)
        moving, structure = jax.tree.flatten(y)
        if any(isinstance(value, _Pairs) for value in moving):
            raise CannotStep
        arrays = jax.tree.leaves(layer.change.run({}, {}, _arrays(y), ctx.at("", mask)).y)
        return structure.unflatten(type(v)(a) for v, a in zip(moving, arrays, strict=True)), mask

    def _with_fixed(self, x: Tree, path: str) -> Tree:
        if self.first:
            self.fixed[path] = jax.tree.map(lambda v: None if isinstance(v, _Moving) else v, x)
            return x
        return jax.tree.map(
            lambda v, fixed: fixed if v is None else v, x, self.fixed[path], is_leaf=lambda v: v is None
        )

    def _at_end(self, value: Any) -> Any:
        if not isinstance(value, Newest) or value.array.shape[1] == 1:
            return value
        return Newest(jnp.take_along_axis(value.array, leading(self.lengths - 1, value.array), axis=1))

    def _places(self, x: Any) -> Integer[Array, "#rows positions"]:
        if not isinstance(x, Newest):
            raise CannotStep
        return jnp.arange(x.array.shape[1])[None] if self.first else self.lengths[:, None] - 1

    def _positions(self, layer: Any, params: Params, x: Tree, ctx: Context) -> Newest:
        places = self._places(x)
        return Newest(x.array + layer.codes(params, x.array, self.capacity)[places])

    def _relative_positions(self, layer: RelativePositions, params: Params, x: Tree, ctx: Context) -> _Pairs:
        places = self._places(x)
        return _Pairs(
            layer.between(params, places, places if self.first else jnp.arange(self.capacity)[None])
        )

    def _attention(self, layer: Attention, params: Params, x: Tree, ctx: Context) -> Newest:
        parts: Any = x if isinstance(x, tuple) else (x,)
        queries, source, *pairs = parts if len(parts) > 1 else (parts[0], parts[0])
        places, growing = self._places(queries), isinstance(source, _Moving)
        if growing != layer.causal or not all(growing and isinstance(p, _Pairs) for p in pairs):
            raise CannotStep
        if self.first:
            given = layer.inputs(_arrays(x), ctx.mask)
        else:
            given = Inputs(queries.array, _arrays(source), tuple(_arrays(pairs)), None, None)
        if growing:
            memory = self._extended(layer.remember(params, given, self._places(source), ctx, {}), ctx.path)
        else:
            name = f"{ctx.path}.memory"
            if self.first:
                self.fixed[name] = layer.remember(params, given, given.memory_places, ctx, {})
            memory = self.fixed[name]
        return Newest(layer.recall(params, given, places, memory, ctx, {}, kept=growing and not self.first))

    def _extended(self, new: Memory, path: str) -> Memory:
        """Keep the new keys and values, and give all that the newest positions may attend to."""
        if self.first:
            room = (0, 0), (0, 0), (0, self.capacity - new.k.shape[2]), (0, 0)
            self.kept[path] = jax.tree.map(lambda a: jnp.pad(a, room), new)
            return new
        place = jnp.arange(len(self.lengths)), slice(None), self.lengths - 1
        self.kept[path] = jax.tree.map(lambda old, a: old.at[place].set(a[:, :, 0]), self.kept[path], new)
        return self.kept[path]

    def _recurrent(self, layer: Any, params: Params, x: Tree, ctx: Context) -> Tree:
        sequences, *start = x if isinstance(x, tuple) else (x,)
        real = self._places(sequences) < self.lengths[:, None]
        if layer.reverse or any(isinstance(v, _Moving) for v in jax.tree.leaves(start)):
            raise CannotStep
        start = start if self.first else [self.kept[ctx.path]]
        x, mask = ((sequences.array, *start), (real, None)) if start else (sequences.array, real)
        y = dataclasses.replace(layer, return_state=True).run(params, {}, x, ctx.at("", mask)).y
        self.kept[ctx.path] = y["state"]
        output = (Newest if layer.return_sequences else _Summary)(y["output"])
        return (
            {"output": output, "state": jax.tree.map(_Summary, y["state"])} if layer.return_state else output
        )


# By exact type: a subclass may compute anything.
_STEPS: dict[type, Any] = {
    Attention: Stepper._attention,
    RelativePositions: Stepper._relative_positions,
    **dict.fromkeys((LearnedPositions, SinusoidalPositions), Stepper._positions),
    **dict.fromkeys((RNN, GRU, LSTM, Recurrent), Stepper._recurrent),
}


def _arrays(x: Tree) -> Tree:
    return jax.tree.map(lambda v: v.array if isinstance(v, _Moving) else v, x)
