"""The user's own code inside a computation: what it computes now, and whether it keeps rows apart."""

import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.core import axes, traces, walk
from jaxnet.core.arrays import floats, spec, with_rows
from jaxnet.core.config import changed, is_builtin, is_library_code
from jaxnet.core.graph import is_graph
from jaxnet.core.layer import Context, Layer, Params, Pass, State, Wrapper, is_wrapper
from jaxnet.core.operations import Reach
from jaxnet.core.paths import Tree


class Results(NamedTuple):
    """Arrays with a row for each given one; others that rows must not affect; and sums over the rows."""

    by_row: Tree = None
    shared: Tree = None
    summed: Tree = None


@dataclass(frozen=True)
class Call:
    """A piece of the user's code as `function(fixed, rows) -> Results`, with the shapes that it is given.

    Attributes:
        name: how errors refer to it.
        fixed, rows: the shapes of the arguments that do not go by rows, and of those that do.
        path: the node, if it is a unit of the network.
        trials: how often it is traced to see that it always computes the same.
    """

    name: str
    function: Callable[[Tree, Tree], Results]
    fixed: Tree
    rows: Tree = None
    path: str | None = None
    trials: int = 2

    def fingerprint(self, rough: bool = False) -> str:
        return traces.fingerprint(traces.trace(self.function, self.fixed, self.rows)[0], rough)

    def has_effects(self) -> bool:
        """Whether it does more than compute, as `jax.debug.print` and callbacks into Python do."""
        program = traces.trace(self.function, self.fixed, self.rows)[0]
        return bool(program.effects) or traces.fingerprint(program).endswith(traces.OPAQUE)

    def require_pure(self) -> str:
        """The fingerprint, which must be the same every time."""
        before, started = _random_states(), time.monotonic()
        first, *others = (self.fingerprint() for _ in range(self.trials))
        if drew := (after := _random_states()) != before:
            time.sleep(time.monotonic() - started)  # it may have been another thread, such as a loader's
            drew = _random_states() == after
        if drew or any(other != first for other in others):
            raise ValueError(
                f"{self.name} computes something else each time that it is called, but compiled code would "
                "repeat the first. Draw random numbers with jax.random from the key that it is given, not "
                "with NumPy or Python, and change no variable in it"
            )
        return first

    def reach(self, sizes: Iterable[int]) -> Reach:
        """How far it reaches across rows, taking any difference between these numbers of rows as mixing."""
        counts = {leaf.shape[:1] for leaf in jax.tree.leaves(self.rows)}
        if len(counts) != 1 or () in counts:
            return Reach.ALL if counts else Reach.OWN
        first, *others = sorted({max(size, 2) for size in sizes})  # an axis of 1 is lost in broadcasting
        reach = Reach.OWN
        for size in others or [first + 1]:
            found = axes.follow(self.function, lambda n: (self.fixed, with_rows(self.rows, n)), (first, size))
            if found is None or any(outcome.axis != 0 for outcome in axes.outcomes(found.by_row)):
                return Reach.ALL
            if any(outcome != (Reach.OWN, None) for outcome in axes.outcomes(found.shared)):
                return Reach.ALL
            reach |= axes.joint(outcome.reach for outcome in axes.outcomes(found.by_row))
        return reach


def _random_states() -> Any:
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest


def apart(calls: Sequence[Call], sizes: Sequence[int]) -> bool:
    """Whether each row's result is the same in batches of any of these sizes, wherever in them it lies."""
    return not any(call.reach(sizes) for call in calls)


def spied(net: Layer, spy: Callable[[Layer, Params, State, Tree, Context], None]) -> Layer:
    """The network, telling `spy` of each unit as it runs. A user's own graph or wrapper is one unit."""
    if is_builtin(net) and is_wrapper(net):
        return changed(net, layer=spied(net.layer, spy))  # pyright: ignore[reportAttributeAccessIssue]
    if is_builtin(net) and is_graph(net):
        return walk.map_nodes(net, lambda node: spied(node.layer, spy))
    return _Spied(net, spy)


@dataclass(frozen=True)
class _Spied(Wrapper):
    spy: Callable[..., None]

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        self.spy(self.layer, params, state, x, ctx)
        return self.layer.run(params, state, x, ctx)


def unit_calls(
    net: Layer, params: Params, state: State, x: Tree, ctx: Context, manual: bool | None = None
) -> tuple[list[Call], Pass]:
    """A call for each unit that may mix rows, with its gradient unless `manual` is None; and the shapes."""
    calls = []

    def note(layer: Layer, params: Params, state: State, x: Tree, ctx: Context) -> None:
        def function(fixed: Tree, rows: Tree) -> Results:
            (params, state, ctx), (x, mask) = fixed, rows
            ctx = ctx.anew(mask=mask)
            done, dparams, dx = layer.run(params, state, x, ctx), None, None
            by_row = [raised.values for raised in ctx.aux_losses if raised.values.ndim]
            shared = [raised.values for raised in ctx.aux_losses if not raised.values.ndim]
            if manual is not None and jax.tree.leaves(dy := floats(done.y)):
                # Nothing is raised here: the gradient of a mean would seem to depend on the number of rows.
                inner = ctx.anew(scoring=None)
                cache = layer.run(params, state, x, inner).cache if manual else (state, x, inner)
                dparams, dx = (type(layer) if manual else Layer).backward(layer, params, cache, dy)
            return Results((done.y, done.mask, dx, by_row), (done.state, shared), (dparams, ctx.aux_losses))

        if not is_library_code(layer) or walk.mixes_rows(layer):
            name = f"node '{ctx.path}'" if ctx.path else "the network's function"
            fixed = spec((params, state, ctx.anew(mask=None)))
            calls.append(Call(name, function, fixed, spec((x, ctx.mask)), ctx.path))

    done = jax.eval_shape(
        lambda *args: spied(net, note).run(*args)._replace(cache=None), params, state, x, ctx
    )
    return calls, done


def any_key() -> Any:
    """A key's shape, for traces."""
    return jax.eval_shape(jax.random.key, 0)
