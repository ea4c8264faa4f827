"""PyTorch puts channels before positions, so the features of a flattened image are in another order there."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.core import walk
from jaxnet.core.errors import ShapeError
from jaxnet.core.graph import Graph
from jaxnet.core.layer import Context, Layer, Params, Pass, State, Wrapper
from jaxnet.core.paths import Tree
from jaxnet.layers.convolution import Conv, ConvTranspose
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.merging import Add, Concatenate, Multiply
from jaxnet.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxnet.layers.pooling import AveragePool, MaxPool
from jaxnet.layers.shaping import Flatten, Reshape
from jaxnet.layers.upsampling import Upsample

_CHANNELS_FIRST = Conv, ConvTranspose, MaxPool, AveragePool, Upsample
_ORDER_KEEPING = Dropout, Add, Multiply, BatchNorm, LayerNorm, RMSNorm  # and the activations


class Orders(NamedTuple):
    """Where PyTorch has each feature of a node's input and output, or None where nothing moves."""

    inputs: np.ndarray | None
    outputs: np.ndarray | None

    def applied(self, arrays: dict[str, Any]) -> dict[str, Any]:
        if self.inputs is not None and "w" in arrays:
            arrays = arrays | {"w": arrays["w"][self.inputs]}
        return arrays if self.outputs is None else {k: v[..., self.outputs] for k, v in arrays.items()}


class _Call(NamedTuple):
    path: str
    layer: Layer
    inputs: list[Any]
    output: Any


@dataclass(frozen=True)
class _Watched(Wrapper):
    calls: list[_Call] = field(compare=False)

    def __post_init__(self) -> None:
        """The list must stay a list."""

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        done = self.layer.run(params, state, x, ctx)
        self.calls.append(_Call(ctx.path, self.layer, jax.tree.leaves(x), jax.tree.leaves(done.y)[0]))
        return done


def feature_orders(net: Layer, params: Params, state: State, x: Tree) -> dict[str, Orders]:
    """The orders at every node, by path."""
    calls: list[_Call] = []
    watched = walk.rewrite(
        walk.without_wrappers(net),
        lambda _, layer: layer if isinstance(layer, Graph) else _Watched(layer, calls),
    )
    jax.eval_shape(watched.apply, params, state, x)

    # Values that are joined by layers which keep the order of features share one order.
    leaders: dict[int, int] = {}

    def group(value: Any) -> int:
        key = id(value)
        while leaders.setdefault(key, key) != key:
            key = leaders[key]
        return key

    for call in filter(_keeps_order, calls):
        for value in call.inputs:
            leaders[group(value)] = group(call.output)
    images = {group(v) for c in calls if isinstance(c.layer, _CHANNELS_FIRST) for v in (*c.inputs, c.output)}
    orders: dict[int, np.ndarray] = {}

    def order(value: Any) -> np.ndarray:
        """In row-major order over one row."""
        places, channels = np.arange(math.prod(value.shape[1:])), value.shape[-1]
        if value.ndim > 3 or group(value) in images:
            return places.reshape(channels, -1).T.ravel()
        return orders.get(group(value), places)

    def moved(value: Any) -> np.ndarray | None:
        return order(value) if value.ndim == 2 and (np.diff(order(value)) != 1).any() else None

    for _, layer, inputs, output in calls:
        if isinstance(layer, Flatten | Reshape) and (output.ndim == 2) != (inputs[0].ndim == 2):
            flat, shaped = (output, inputs[0]) if output.ndim == 2 else (inputs[0], output)
            orders.setdefault(group(flat), order(shaped))
        elif isinstance(layer, Concatenate) and output.ndim == 2:
            orders.setdefault(group(output), _joined([order(value) for value in inputs]))
    for call in calls:
        if isinstance(call.layer, Flatten | Reshape) or (
            isinstance(call.layer, Concatenate) and call.output.ndim == 2
        ):
            fits = np.array_equal(_joined([order(value) for value in call.inputs]), order(call.output))
            fits |= (
                call.inputs[0].ndim > 2
                and call.output.ndim > 2
                and call.inputs[0].shape[-1] == call.output.shape[-1]
            )
        else:
            fits = (
                isinstance(call.layer, Dense)
                or _keeps_order(call)
                or all(moved(v) is None for v in (*call.inputs, call.output))
            )
        if not fits:
            raise ShapeError(
                "PyTorch orders the features of a flattened image differently, and that cannot be followed "
                f"through this {type(call.layer).__name__}. Load the parts before and after it separately",
                call.path,
            )
    return {call.path: Orders(moved(call.inputs[0]), moved(call.output)) for call in calls}


def _keeps_order(call: _Call) -> bool:
    if isinstance(call.layer, Concatenate | GroupNorm):
        return call.output.ndim > 2
    return isinstance(call.layer, _ORDER_KEEPING) or call.layer.suited_initializer is not None


def _joined(orders: list[np.ndarray]) -> np.ndarray:
    starts = np.cumsum([0, *map(len, orders)])
    return np.concatenate([start + order for start, order in zip(starts, orders, strict=False)])
