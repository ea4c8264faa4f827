"""Networks written as Python functions."""

import inspect
import linecache
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxnet.blocks.symbols import NO_ARRAY, Symbol
from jaxnet.core.config import changed, parts, required, signature
from jaxnet.core.graph import Graph, Node, has_weights
from jaxnet.core.layer import Layer, unwrap
from jaxnet.core.reuse import Shared, Trained
from jaxnet.core.routing import Names, as_tuple
from jaxnet.core.sequential import free_name
from jaxnet.layers.function import Function
from jaxnet.layers.indexing import Pack


def graph(function: Callable[..., Any]) -> Graph:
    """Makes a network of a Python function that calls layers on its arguments.

    The function runs once, here, on stand-ins for whole batches. Each layer that it calls becomes a node of
    an ordinary `Graph`. Loops and helper functions are plain Python. The stand-ins hold no numbers and have
    no shape, but they take these operations:

    | Write | For |
    | --- | --- |
    | `layer(a)`, `layer(a, b)` | a layer, or a trained `Model`, with one input or several |
    | `a + b`, `a - b`, `a * b`, `a / b` | a value and a number, or two values with equally many axes |
    | `-a`, `abs(a)`, `a ** 2`, `2 ** a` | each element |
    | `a @ b` | a matrix product in each row |
    | `a[:, 0]`, `a[..., 1::2]`, `a[:, None]` | NumPy's basic indexing, of the axes after the rows |
    | `a[0]`, `a["state"]` | a part of a tuple or a dict |
    | `a[ids]` | rows, picked by an input of integers |
    | `jn.Function(jnp.sin)(a)` | anything else |

    Axes of size 1 broadcast. An axis with padding cannot be indexed: pool over it, or use `TakePosition`.

    A node is named by `layer(x, name="head")`, or by the key under which it is returned, or else by its type
    and count.

    Args:
        function: its arguments without a default are the network's inputs. It returns a value, a tuple of
            values or a dict of them.

    Raises:
        ValueError: if a layer with weights is called twice without `jn.shared`, or if it leads neither to an
            output nor to a `Function` that asks for `add_loss`.

    Examples:
        >>> @jn.graph
        ... def swiglu(x):
        ...     gate = jn.SiLU()(jn.Dense(32)(x))
        ...     return jn.Dense(16)(gate * jn.Dense(32)(x), name="out")
        >>> swiglu
        Graph(x -> out:
            dense_0 = Dense(features=32, bias=True) <- x
            silu_0 = SiLU() <- dense_0
            dense_1 = Dense(features=32, bias=True) <- x
            multiply_0 = Multiply() <- silu_0, dense_1
            out = Dense(features=16, bias=True) <- multiply_0
        )
    """
    if isinstance(function, Layer) or not callable(function) or not (inputs := required(function)):
        raise TypeError(f"graph takes a function with an argument for each input, got {function!r}")
    recording = _Recording(inputs)
    given = signature(function).bind_partial()
    given.arguments.update({name: Symbol(recording, name) for name in inputs})
    try:
        result = function(*given.args, **given.kwargs)
    except TypeError as error:
        if "Symbol" in str(error):  # JAX or NumPy was given one
            error.add_note(f"The Symbol is no array: {NO_ARRAY}.")
        raise
    return recording.finish(result)


@dataclass
class _Call:
    layer: Layer
    x: Symbol | tuple[Symbol, ...]
    name: str | None
    shares: str | None
    origin: str


class _Recording:
    """The calls that one function has made. Names are settled at the end, when the outputs are known."""

    def __init__(self, inputs: list[str]) -> None:
        self.inputs, self.calls, self.finished = inputs, list[_Call](), False
        self._called: dict[int, _Call] = {}

    def __call__(self, layer: Layer, x: Any, name: str | None = None, shares: str | None = None) -> Symbol:
        x = tuple(map(self._symbol, x)) if isinstance(x, tuple | list) else self._symbol(x)
        if name is not None and name in self._names():
            raise ValueError(f"the name '{name}' is taken by an input or an earlier node. Choose another")
        call = _Call(layer, x, name, shares, _users_line())
        called = layer.model if isinstance(layer, Trained) and layer.keeps_weights else layer
        first = self._called.setdefault(id(called), call)
        if first is not call and not shares and not isinstance(layer, Shared) and has_weights(layer):
            raise ValueError(
                f"this {type(unwrap(layer)).__name__} has weights, and is called a second time. For one "
                "set of weights, make it with jn.shared(layer). For two, make a layer for each call, as a "
                f"plain helper function would. The first call:{first.origin}"
            )
        self.calls.append(call)
        return Symbol(self, len(self.calls) - 1)

    def finish(self, result: Any) -> Graph:
        if (
            isinstance(result, dict)
            and result
            and all(map(self._can_name, result.values(), result, strict=True))
        ):
            outputs = tuple(self._named(value, key) for key, value in result.items())
        else:
            outputs = self._symbol(result)
            outputs = outputs if self.calls else self(Pack(), outputs)  # a graph needs at least one node
        self.finished, taken = True, self._names()
        for call in self.calls:
            call.name = call.name or free_name(call.layer, taken)
            taken.add(call.name)
        nodes = [
            changed(Node(str(c.name), c.layer, self._reference(c.x), c.shares), origin=c.origin)
            for c in self.calls
        ]
        inputs = tuple(self.inputs) if len(self.inputs) > 1 else self.inputs[0]
        net = Graph(tuple(nodes), inputs, self._reference(outputs))
        _refuse_unused(net)
        return net

    def _names(self) -> set[str]:
        return {*self.inputs, *(call.name for call in self.calls if call.name)}

    def _symbol(self, value: Any) -> Symbol:
        """One value of this graph that stands for a value, or for a tuple or dict of them."""
        if isinstance(value, dict) and value:
            return self(Pack(tuple(value)), tuple(value.values()))
        if isinstance(value, tuple | list) and value:
            return self(Pack(), value)
        if not isinstance(value, Symbol):
            raise TypeError(
                "in jn.graph, layers take, and the function returns, values that stem from its arguments; "
                f"got {value!r:.60}. Call each layer on a value, and pass arrays as inputs of the graph"
            )
        if value.recorder is not self or self.finished:
            raise ValueError("this value belongs to another jn.graph function. Pass it in as an argument")
        return value

    def _can_name(self, value: Any, name: str) -> bool:
        return name not in self._names() or (isinstance(value, Symbol) and self._reference(value) == name)

    def _named(self, value: Any, name: str) -> Symbol:
        """The value, as the whole output of a node of this name."""
        value = self._symbol(value)
        if isinstance(value.source, int) and not value.part:
            call = self.calls[value.source]
            call.name = call.name or name
        return value if self._reference(value) == name else self(Pack(), value, name)

    def _reference(self, x: Symbol | tuple[Symbol, ...]) -> Names:
        if isinstance(x, tuple):
            return tuple(str(self._reference(part)) for part in x)
        return f"{x.source if isinstance(x.source, str) else self.calls[x.source].name}{x.part}"


def _refuse_unused(net: Graph) -> None:
    used = {output.partition(".")[0] for output in as_tuple(net.outputs)}
    for node in reversed(net.nodes):
        if node.name in used or _adds_a_loss(node.layer):
            used.update(node.sources)
        elif has_weights(node.layer):
            raise ValueError(
                f"node '{node.name}' has weights, but no output depends on it, so they would never train. "
                f"Use its value, return it, or remove the call{node.origin}"
            )


def _adds_a_loss(layer: Layer) -> bool:
    return any(isinstance(p, Function) and p.adds_a_loss for p in parts(layer))


def _users_line() -> str:
    """The line outside this package that is running, as a traceback would show it."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("jaxnet."):
        frame = frame.f_back
    if frame is None:
        return ""
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f'\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'.rstrip()
