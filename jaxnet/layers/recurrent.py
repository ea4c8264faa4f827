"""Recurrent layers: a cell run along each sequence, and backpropagation through time."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import add_trees, describe, float_type, leading, masked
from jaxnet.core.config import changed, is_library_code
from jaxnet.core.errors import ShapeError, require_count
from jaxnet.core.layer import Context, Initializer, Layer, Params, State, fold_name
from jaxnet.core.paths import Tree
from jaxnet.layers.cells import Cell, Gated, GRUCell, LSTMCell, RNNCell
from jaxnet.layers.gate_taps import GateTaps
from jaxnet.layers.sequences import Mask, Sequences, require_sequences


class _Steps(NamedTuple):
    """What each step was given and what it cached, with time as the first axis."""

    state: Tree
    x: Float[Array, "positions rows inputs"]
    cache: Tree
    real: Bool[Array, "positions rows"] | None


@dataclass(frozen=True, kw_only=True)
class _Scan(Layer):
    """Runs a cell along sequences `x`, or along `(x, state)` to start from a state other than zeros.

    The state passes through padding unchanged, wherever that lies.

    Attributes:
        return_sequences: whether to give the output at every position, not only after the last real one.
        return_state: whether to give a dict of the `output` and the final `state`.
        reverse: whether to read from the last position to the first. Outputs keep their places.
    """

    return_sequences: bool = False
    return_state: bool = False
    reverse: bool = False

    @property
    def _cell(self) -> Cell:
        raise NotImplementedError

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        x, _, _ = _unpack(x, None)
        return self._cell.init(key, jax.ShapeDtypeStruct((x.shape[0], x.shape[2]), float_type(x))), {}

    def forward(self, params: Params, state: State, x: Any, ctx: Context) -> tuple[Tree, State, Any]:
        x, given, mask = _unpack(x, ctx.mask)
        cell, dtype = self._cell, jnp.result_type(float_type(x), *jax.tree.leaves(params))
        start = cell.start(jnp.zeros((x.shape[0], cell.features), dtype))
        if given:
            start = _like(start, given[0], "an initial state")

        # Autodiff sums the steps' gradients in the dtype that a weight has outside the loop.
        wide = jax.tree.map(lambda p: p.astype(jnp.float32) if _is_narrow(p) else p, params)

        def step(before: Tree, inputs: Tree) -> tuple[Tree, Tree]:
            x, real, for_taps = inputs
            own = jax.tree.map(lambda w, p: w.astype(p.dtype) if _is_narrow(p) else p, wide, params)
            after, cache, inner = gates.step(cell, own, before, x, for_taps)
            after = _select(real, _like(before, after, "step to return (state, cache) with a state"), before)
            return after, (_output(after), before, cache, inner)

        gates = GateTaps(
            self.inner_values, jax.ShapeDtypeStruct((*x.shape[:2], cell.features), dtype), mask, ctx
        )
        x, real = masked(x, mask).astype(dtype).swapaxes(0, 1), None if mask is None else mask.T
        inputs = x, real, gates.inputs
        final, (outputs, states, caches, inner) = jax.lax.scan(step, start, inputs, reverse=self.reverse)
        gates.read(inner)
        y = outputs.swapaxes(0, 1) if self.return_sequences else _output(final)
        y = {"output": y, "state": final} if self.return_state else y
        return y, state, (_Steps(states, x, caches, real), given)

    def backward(self, params: Params, cache: Any, dy: Tree) -> tuple[Params, Tree]:
        if not self.has_backward:
            return super().backward(params, cache, dy)
        (steps, given), cell = cache, self._cell
        gated = cell if isinstance(cell, Gated) and is_library_code(cell) else None
        zeros = jax.tree.map(lambda states: jnp.zeros_like(states[0]), steps.state)
        dy, dfinal = (dy["output"], dy["state"]) if self.return_state else (dy, zeros)
        doutputs = dy.swapaxes(0, 1) if self.return_sequences else None
        dfinal = dfinal if self.return_sequences else _add_to_output(dfinal, dy)
        ut: Any = gated and params["u"].T  # inside the loop, XLA would copy it in every step

        def step(carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
            (total, dafter), ((before, x, cache, real), doutput) = carry, inputs
            dafter = _add_to_output(dafter, doutput)
            dreal = _select(real, dafter, zeros)
            if gated:  # the gates' gradients are stacked in place of the input's
                dparams, (dbefore, dx) = None, gated.gates_backward(ut, before, cache, dreal)
            else:
                dparams, dbefore, dx = cell.backward(params, before, x, cache, dreal)
            return (add_trees(total, dparams), _select(real, dbefore, dafter)), dx

        total = jax.tree.map(lambda p: jnp.zeros(p.shape, steps.x.dtype), params)
        (total, dstart), dx = jax.lax.scan(step, (total, dfinal), (steps, doutputs), reverse=not self.reverse)
        if gated:
            total, dx = gated.weights_backward(params, steps.state, steps.x, dx)
        dx = dx.swapaxes(0, 1)
        return total, (dx, dstart) if given else dx

    def output_mask(self, mask: Any, x: Any, y: Tree) -> Tree:
        mask = _unpack(x, mask)[2] if self.return_sequences else None
        return {"output": mask, "state": None} if self.return_state else mask

    @property
    def has_backward(self) -> bool:
        return super().has_backward and self._cell.has_backward

    @property
    def suited_initializer(self) -> Initializer:
        return initializers.glorot

    @property
    def inner_values(self) -> tuple[str, ...]:
        return self._cell.inner_values if isinstance(self._cell, Gated) else ()


def _unpack(x: Any, mask: Any) -> tuple[Sequences, tuple[Tree, ...], Mask]:
    """The sequences, a tuple that holds the initial state if there is one, and the sequences' mask."""
    pair = isinstance(x, tuple) and len(x) == 2
    sequences: Any = x[0] if pair else x
    mask = mask[0] if pair and mask else mask
    require_sequences(sequences, mask)
    return sequences, x[1:] if pair else (), mask


def _is_narrow(weight: Array) -> bool:
    return jnp.result_type(weight) in (jnp.bfloat16, jnp.float16)


def _like(model: Tree, state: Tree, what: str) -> Tree:
    if jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, model):
        raise ShapeError(f"expected {what} of shape {describe(model)}, got {describe(state)}")
    return jax.tree.map(lambda like, part: part.astype(like.dtype), model, state)


def _output(state: Tree) -> Array:
    return jax.tree.leaves(state)[0]


def _add_to_output(dstate: Tree, doutput: Array | None) -> Tree:
    (first, *rest), structure = jax.tree.flatten(dstate)
    return structure.unflatten([add_trees(first, doutput), *rest])


def _select(real: Bool[Array, " rows"] | None, a: Tree, b: Tree) -> Tree:
    return a if real is None else jax.tree.map(lambda a, b: jnp.where(leading(real, a), a, b), a, b)


@dataclass(frozen=True)
class Recurrent(_Scan):
    r"""Runs a `Cell` of your own along each sequence, with the padding and the options of `LSTM`.

    $$h_t = \mathrm{step}(h_{t-1}, x_t)$$

    Args:
        cell: the step. The layer's parameters are the cell's.
        return_sequences: whether to give the output at every position, not only after the last real one.
        return_state: whether to give a dict of the `output` and the final `state`.
        reverse: whether to read from the last position to the first. Outputs keep their places.

    Shapes:
        - input: `(rows, positions, inputs)`, or the pair `(x, state)` to start from that state
        - output: `(rows, features)`, or `(rows, positions, features)` with `return_sequences`

    Examples:
        >>> class Total(jn.Cell):
        ...     def init(self, key, x):
        ...         return {}
        ...
        ...     def step(self, params, state, x):
        ...         return state + x, None
        >>> layer = jn.Recurrent(Total(1), return_sequences=True, reverse=True)
        >>> print(layer.apply({}, {}, [[[1.0], [2.0], [4.0]]])[0].ravel())
        [7. 6. 4.]
    """

    cell: Cell

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.cell, Cell):
            raise TypeError(f"Recurrent takes an instance of a subclass of jn.Cell, got {self.cell!r}")

    @property
    def _cell(self) -> Cell:
        return self.cell


@dataclass(frozen=True)
class _Standard(_Scan):
    features: int
    _kind: ClassVar[type[Cell]]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(type(self).__name__, features=self.features)

    @property
    def input_weights(self) -> tuple[str, ...]:
        return ("",)

    @property
    def _cell(self) -> Cell:
        return self._kind(self.features)


@dataclass(frozen=True)
class RNN(_Standard):
    r"""The simple recurrent layer, whose state $h$ is its output.

    $$h_t = \tanh(x_t W + h_{t-1} U + b)$$

    The state starts at zero, and passes through padding unchanged. `GRU` and `LSTM` remember for longer.

    Args:
        features: the width of the state.
        return_sequences: whether to give the output at every position, not only after the last real one.
        return_state: whether to give a dict of the `output` and the final `state`.
        reverse: whether to read from the last position to the first. Outputs keep their places.

    Shapes:
        - input: `(rows, positions, inputs)`, or the pair `(x, h)` to start from that state
        - output: `(rows, features)`, or `(rows, positions, features)` with `return_sequences`
        - parameters: `w` of `(inputs, features)`, `u` of `(features, features)` and `b` of `(features,)`

    Examples:
        One input of 1 echoes on as $\tanh 1$, $\tanh \tanh 1$ and so on.

        >>> params = {"w": jnp.ones((1, 1)), "u": jnp.ones((1, 1)), "b": jnp.zeros(1)}
        >>> y, _ = jn.RNN(1, return_sequences=True).apply(params, {}, [[[1.0], [0.0], [0.0]]])
        >>> print(np.array(y).round(2).ravel())
        [0.76 0.64 0.57]
    """

    _kind = RNNCell


@dataclass(frozen=True)
class GRU(_Standard):
    r"""Gated recurrent units: a recurrent layer that learns how much of its state to keep at each step.

    $$r, z = \sigma(x_t W_{r,z} + h_{t-1} U_{r,z} + b_{r,z})$$

    $$n = \tanh(x_t W_n + b_n + r \, (h_{t-1} U_n + c))$$

    $$h_t = z \, h_{t-1} + (1 - z) \, n$$

    $\sigma$ is the sigmoid. The state $h$ is the output. It starts at zero, and passes through padding
    unchanged. This is PyTorch's GRU, with its two biases for $r$ and for $z$ joined into one.

    `jn.trace` and `jn.intervene` reach $r$ and $z$ below the node, as `reset_gate` and `update_gate` of the
    shape `(rows, positions, features)`.

    Args:
        features: the width of the state.
        return_sequences: whether to give the output at every position, not only after the last real one.
        return_state: whether to give a dict of the `output` and the final `state`.
        reverse: whether to read from the last position to the first. Outputs keep their places.

    Shapes:
        - input: `(rows, positions, inputs)`, or the pair `(x, h)` to start from that state
        - output: `(rows, features)`, or `(rows, positions, features)` with `return_sequences`
        - parameters: `w` of `(inputs, 3 * features)`, `u` of `(features, 3 * features)` and `b` of
          `(3 * features,)`, in the order $r, z, n$; and `reset_b` ($c$) of `(features,)`

    Examples:
        >>> layer, x = jn.GRU(8), np.ones((2, 5, 3))
        >>> params, state = layer.init(jax.random.key(0), x)
        >>> params["w"].shape, layer.apply(params, state, x)[0].shape
        ((3, 24), (2, 8))
    """

    _kind = GRUCell


@dataclass(frozen=True)
class LSTM(_Standard):
    r"""Long short-term memory: a recurrent layer with gates that write to, keep and read a memory $c$.

    $$[i, f, g, o] = x_t W + h_{t-1} U + b$$

    $$c_t = \sigma(f) \, c_{t-1} + \sigma(i) \tanh g$$

    $$h_t = \sigma(o) \tanh c_t$$

    $\sigma$ is the sigmoid, and $h$ the output. The state is the pair `(h, c)`. It starts at zero, and passes
    through padding unchanged. The bias of the forget gate $f$ starts at 1, so that a new layer mostly
    remembers. This is PyTorch's LSTM, with its two biases joined into one.

    `jn.trace` and `jn.intervene` reach `input_gate`, `forget_gate` and `output_gate`, after the sigmoid, and
    the memory `cell` below the node. Each has the shape `(rows, positions, features)`.

    Args:
        features: the width of $h$ and of $c$.
        return_sequences: whether to give the output at every position, not only after the last real one.
        return_state: whether to give a dict of the `output` and the final `state`.
        reverse: whether to read from the last position to the first. Outputs keep their places.

    Shapes:
        - input: `(rows, positions, inputs)`, or the pair `(x, (h, c))` to start from that state
        - output: `(rows, features)`, or `(rows, positions, features)` with `return_sequences`
        - parameters: `w` of `(inputs, 4 * features)`, `u` of `(features, 4 * features)` and `b` of
          `(4 * features,)`

    Examples:
        >>> layer, x = jn.LSTM(8, return_sequences=True, return_state=True), np.ones((2, 5, 3))
        >>> y, _ = layer.apply(*layer.init(jax.random.key(0), x), x)
        >>> h, c = y["state"]
        >>> y["output"].shape, h.shape, c.shape
        ((2, 5, 8), (2, 8), (2, 8))
    """

    _kind = LSTMCell


@dataclass(frozen=True)
class Bidirectional(Layer):
    r"""Runs a recurrent layer in both directions, so that each position sees what comes before and after it.

    $$y_t = [\overrightarrow{h}_t, \overleftarrow{h}_t]$$

    Each direction has weights of its own, under `forward` and `reverse`. Without `return_sequences`, each
    gives its output after reading the whole sequence. A state, given or returned, is the pair of the two
    directions' states.

    Args:
        layer: an `RNN`, `GRU`, `LSTM` or `Recurrent` that reads forward. Its options apply.

    Shapes:
        - input: `(rows, positions, inputs)`
        - output: that of `layer`, with twice the features

    Examples:
        >>> layer, x = jn.Bidirectional(jn.RNN(8, return_sequences=True)), np.ones((2, 5, 3))
        >>> params, state = layer.init(jax.random.key(0), x)
        >>> list(params), layer.apply(params, state, x)[0].shape
        (['forward', 'reverse'], (2, 5, 16))
    """

    layer: _Scan

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.layer, _Scan) or self.layer.reverse:
            raise TypeError(f"Bidirectional takes a forward layer such as jn.GRU(64), got {self.layer!r}")

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        return {name: layer.init(fold_name(key, name), x)[0] for name, layer in self._directions}, {}

    def forward(self, params: Params, state: State, x: Any, ctx: Context) -> tuple[Tree, State, Tree]:
        sequences, given, _ = _unpack(x, ctx.mask)
        if given and not (isinstance(given[0], tuple) and len(given[0]) == 2):
            raise ShapeError(f"expected a pair of states, one for each direction, got {describe(given[0])}")
        inputs = [(sequences, start) for start in given[0]] if given else [x, x]
        ahead, back = (
            layer.run(params[name], {}, own, ctx.at(name, ctx.mask))
            for (name, layer), own in zip(self._directions, inputs, strict=True)
        )
        if self.layer.return_state:
            output = jnp.concatenate([ahead.y["output"], back.y["output"]], -1)
            y = {"output": output, "state": (ahead.y["state"], back.y["state"])}
        else:
            y = jnp.concatenate([ahead.y, back.y], -1)
        return y, state, (ahead.cache, back.cache)

    def backward(self, params: Params, cache: Any, dy: Tree) -> tuple[Params, Tree]:
        if not self.has_backward:
            return super().backward(params, cache, dy)
        halves: list[Tree] = jnp.split(dy["output"] if self.layer.return_state else dy, 2, -1)
        if self.layer.return_state:
            halves = [{"output": d, "state": dstate} for d, dstate in zip(halves, dy["state"], strict=True)]
        (dforward, ahead), (dreverse, back) = (
            layer.backward(params[name], own, half)
            for (name, layer), own, half in zip(self._directions, cache, halves, strict=True)
        )
        dx = (ahead[0] + back[0], (ahead[1], back[1])) if isinstance(ahead, tuple) else ahead + back
        return {"forward": dforward, "reverse": dreverse}, dx

    def output_mask(self, mask: Any, x: Any, y: Tree) -> Tree:
        return self.layer.output_mask(mask, x, y)

    @property
    def has_backward(self) -> bool:
        return super().has_backward and self.layer.has_backward

    @property
    def suited_initializer(self) -> Initializer:
        return self.layer.suited_initializer

    @property
    def input_weights(self) -> tuple[str, ...]:
        return ("forward", "reverse") if self.layer.input_weights else ()

    @property
    def inner_values(self) -> tuple[str, ...]:
        return tuple(f"{way}/{name}" for way, layer in self._directions for name in layer.inner_values)

    @property
    def _directions(self) -> tuple[tuple[str, _Scan], ...]:
        return ("forward", self.layer), ("reverse", changed(self.layer, reverse=True))
