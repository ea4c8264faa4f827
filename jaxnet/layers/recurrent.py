"""Recurrent layers: a cell run along each sequence, and backpropagation through time."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import add_trees, describe, float_type, leading, masked
from jaxnet.core.errors import ShapeError
from jaxnet.core.layer import Context, Initializer, Layer, Params, State, fold_name
from jaxnet.core.paths import Tree
from jaxnet.layers.cells import Cell, GRUCell, LSTMCell, RNNCell
from jaxnet.layers.sequences import Mask, Sequences, require_sequences


class _Unrolled(NamedTuple):
    """What each step was given and what it cached, with time as the first axis; and any initial state."""

    states: Tree
    x: Float[Array, "positions rows inputs"]
    caches: Tree
    mask: Bool[Array, "positions rows"] | None
    given: Tree


@dataclass(frozen=True, kw_only=True)
class _Scan(Layer):
    """Runs `self.cell` along sequences `x`, or along `(x, state)` to start from a state other than zeros.

    The state passes through padding unchanged, wherever that lies.

    Attributes:
        return_sequences: whether to give the output at every position, not only after the last real one.
        return_state: whether to give a dict of the `output` and the final `state`.
        reverse: whether to read from the last position to the first. Outputs keep their places.
    """

    return_sequences: bool = False
    return_state: bool = False
    reverse: bool = False

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        x, _, _ = _inputs(x, None)
        return self.cell.init(key, jax.ShapeDtypeStruct((x.shape[0], x.shape[2]), float_type(x))), {}

    def forward(self, params: Params, state: State, x: Any, ctx: Context) -> tuple[Tree, State, _Unrolled]:
        x, given, mask = _inputs(x, ctx.mask)
        dtype = jnp.result_type(float_type(x), *jax.tree.leaves(params))
        start = self._start(jnp.zeros((len(x), self.cell.features), dtype), given)
        x, mask = masked(x, mask).astype(dtype).swapaxes(0, 1), None if mask is None else mask.T

        def step(before: Tree, inputs: Tree) -> tuple[Tree, Tree]:
            x, real = inputs
            after, cache = self.cell.step(params, before, x)
            after = _select(real, after, before)
            return after, (before, cache if self.cell.has_backward else None, _output(after))

        final, (states, caches, outputs) = jax.lax.scan(step, start, (x, mask), reverse=self.reverse)
        y = outputs.swapaxes(0, 1) if self.return_sequences else _output(final)
        y = {"output": y, "state": final} if self.return_state else y
        return y, state, _Unrolled(states, x, caches, mask, given)

    def backward(self, params: Params, cache: _Unrolled, dy: Tree) -> tuple[Params, Tree]:
        zeros = jax.tree.map(lambda states: jnp.zeros_like(states[0]), cache.states)
        dy, dfinal = (dy["output"], dy["state"]) if self.return_state else (dy, zeros)
        if self.return_sequences:
            dy = dy.swapaxes(0, 1)
        else:
            dy, dfinal = None, _add_to_output(dfinal, dy)

        def step(carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
            (total, dafter), (*arguments, real, dy) = carry, inputs
            dafter = _add_to_output(dafter, dy)
            dparams, dbefore, dx = self.cell.backward(params, *arguments, _select(real, dafter, zeros))
            return (add_trees(total, dparams), _select(real, dbefore, dafter)), dx

        total = jax.tree.map(lambda p: jnp.zeros(p.shape, float_type(p)), params)
        (total, dstart), dx = jax.lax.scan(step, (total, dfinal), (*cache[:4], dy), reverse=not self.reverse)
        dx = dx.swapaxes(0, 1)
        return total, dx if cache.given is None else (dx, dstart)

    def output_mask(self, mask: Any, x: Any, y: Tree) -> Tree:
        mask = _inputs(x, mask)[2] if self.return_sequences else None
        return {"output": mask, "state": None} if self.return_state else mask

    @property
    def suited_initializer(self) -> Initializer:
        return initializers.glorot

    def _start(self, zeros: Array, given: Tree) -> Tree:
        start = self.cell.start(zeros)
        if given is None:
            return start
        if jax.tree.map(jnp.shape, given) != jax.tree.map(jnp.shape, start):
            raise ShapeError(f"expected an initial state of shape {describe(start)}, got {describe(given)}")
        return jax.tree.map(lambda part, like: part.astype(like.dtype), given, start)


def _inputs(x: Any, mask: Any) -> tuple[Sequences, Tree, Mask]:
    given = None
    if isinstance(x, tuple) and len(x) == 2:
        (x, given), mask = x, mask and mask[0]
    require_sequences(x, mask)
    return x, given, mask


def _output(state: Tree) -> Array:
    return state[0] if isinstance(state, tuple) else state


def _add_to_output(dstate: Tree, dy: Array | None) -> Tree:
    return (add_trees(dstate[0], dy), *dstate[1:]) if isinstance(dstate, tuple) else add_trees(dstate, dy)


def _select(real: Bool[Array, " rows"] | None, a: Tree, b: Tree) -> Tree:
    return a if real is None else jax.tree.map(lambda a, b: jnp.where(leading(real, a), a, b), a, b)


@dataclass(frozen=True)
class Recurrent(_Scan):
    """A recurrent layer with a cell of your own."""

    cell: Cell


@dataclass(frozen=True)
class RNN(_Scan):
    features: int

    @property
    def cell(self) -> Cell:
        return RNNCell(self.features)


@dataclass(frozen=True)
class GRU(_Scan):
    features: int

    @property
    def cell(self) -> Cell:
        return GRUCell(self.features)


@dataclass(frozen=True)
class LSTM(_Scan):
    features: int

    @property
    def cell(self) -> Cell:
        return LSTMCell(self.features)


@dataclass(frozen=True)
class Bidirectional(Layer):
    """A recurrent layer run `forward` and, with weights of its own, in `reverse`; the outputs are concatenated.

    Its state, in and out, is the pair of the two directions' states.
    """

    layer: _Scan

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.layer, _Scan) or self.layer.reverse:
            raise TypeError(
                f"Bidirectional takes a forward recurrent layer such as jn.GRU(64), got {self.layer!r}"
            )

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        return {name: layer.init(fold_name(key, name), x)[0] for name, layer in self._directions.items()}, {}

    def forward(self, params: Params, state: State, x: Any, ctx: Context) -> tuple[Tree, State, Tree]:
        x, given, mask = _inputs(x, ctx.mask)
        if given is not None and not (isinstance(given, tuple) and len(given) == 2):
            raise ShapeError(
                f"expected a pair of initial states, one for each direction, got {describe(given)}"
            )
        runs = [
            layer.run(params[name], {}, (x, start), ctx.at(name, (mask, None)))
            for (name, layer), start in zip(self._directions.items(), given or (None, None), strict=True)
        ]
        (ahead, back), caches = (run.y for run in runs), tuple(run.cache for run in runs)
        if not self.layer.return_state:
            return jnp.concatenate([ahead, back], -1), state, caches
        y = jnp.concatenate([ahead["output"], back["output"]], -1)
        return {"output": y, "state": (ahead["state"], back["state"])}, state, caches

    def backward(self, params: Params, cache: Tree, dy: Tree) -> tuple[Params, Tree]:
        halves: list[Tree] = jnp.split(dy["output"] if self.layer.return_state else dy, 2, -1)
        if self.layer.return_state:
            halves = [{"output": d, "state": dstate} for d, dstate in zip(halves, dy["state"], strict=True)]
        dparams, dinputs = {}, []
        for (name, layer), own_cache, half in zip(self._directions.items(), cache, halves, strict=True):
            dparams[name], dx = layer.backward(params[name], own_cache, half)
            dinputs.append(dx)
        ahead, back = dinputs
        return dparams, (ahead[0] + back[0], (ahead[1], back[1])) if isinstance(
            ahead, tuple
        ) else ahead + back

    def output_mask(self, mask: Any, x: Any, y: Tree) -> Tree:
        return self.layer.output_mask(mask, x, y)

    @property
    def suited_initializer(self) -> Initializer:
        return self.layer.suited_initializer

    @property
    def _directions(self) -> dict[str, _Scan]:
        return {"forward": self.layer, "reverse": dataclasses.replace(self.layer, reverse=True)}
