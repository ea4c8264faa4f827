"""The user's own functions inside a computation, and what their traces show.

jaxnet never inspects a function's source, bytecode or variables. It traces the function to a jaxpr, and reads
from that what it computes now, whether it has effects, and whether it keeps rows apart.
"""

import contextlib
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.core import axes, lookups, traces, walk
from jaxnet.core.arrays import floats, spec, with_rows
from jaxnet.core.config import changed, is_builtin, is_library_code, is_users, parts
from jaxnet.core.graph import is_graph
from jaxnet.core.intervention import Intervened
from jaxnet.core.layer import Context, Layer, Params, Pass, State, Wrapper, is_wrapper
from jaxnet.core.operations import Reach
from jaxnet.core.paths import Tree

_TRACES_AFTER_A_DRAW, _PAUSES = 64, 5

Observer = Callable[[Layer, Params, State, Tree, Context], None]


class Results(NamedTuple):
    """Arrays with a row for each given one; others that rows must not affect; and sums over the rows."""

    by_row: Tree = None
    shared: Tree = None
    summed: Tree = None


@dataclass(frozen=True, eq=False)
class UserFunction:
    """A unit, loss, metric, penalty, optimiser or `augment`, as `function(fixed, rows) -> Results`.

    What it says of the function is from when it was first asked. `has_changed` traces it again.

    Attributes:
        name: how errors refer to it.
        fixed, rows: the shapes of the arguments that do not go by rows, and of those that do.
        path: the node, if it is a unit of the network.
        differentiated: whether training takes its gradient.
        own_backward: whether that gradient comes from a `backward` that the user wrote.
        trials: how often it is traced to see that it always computes the same.
    """

    name: str
    function: Callable[[Tree, Tree], Results]
    fixed: Tree
    rows: Tree = None
    path: str | None = None
    differentiated: bool = False
    own_backward: bool = False
    trials: int = 2
    _reaches: dict[tuple[int, int], Reach] = field(default_factory=dict, init=False)

    def trace(self) -> Any:
        return traces.trace(self.function, self.fixed, self.rows)[0]

    @cached_property
    def jaxpr(self) -> Any:
        return self.trace()

    @cached_property
    def fingerprint(self) -> str:
        return traces.fingerprint(self.jaxpr)

    def has_changed(self) -> bool:
        """Whether it computes something else by now, as it does if a variable that it reads was changed."""
        return self.fingerprint != traces.fingerprint(self.trace())

    @cached_property
    def has_effects(self) -> bool:
        """Whether it does more than compute, as `jax.debug.print` and callbacks into Python do."""
        return traces.has_effects(self.jaxpr)

    @cached_property
    def needs_plain_path(self) -> bool:
        """Whether it must get each batch once, whole and unpadded, even if it keeps rows apart.

        An effect would show extra rows and extra calls. A backward rule of the user's need not be linear: if
        it clips, two half batches do not add up to the whole, and a padding row's gradient is not zero.
        """
        custom_rule = self.own_backward or (self.differentiated and traces.has_custom_gradient(self.jaxpr))
        return self.has_effects or custom_rule

    def require_pure(self) -> None:
        """Refuse a function whose traces differ, since compiled code would repeat one of them for ever."""
        before = _global_random_state()
        varies = any(self.has_changed() for _ in range(self.trials - 1))
        if not varies and _global_random_state() != before:
            # Either it drew a number that seldom matters, or another thread drew, such as a data loader's.
            varies = self._draws_numbers() or any(self.has_changed() for _ in range(_TRACES_AFTER_A_DRAW))
        if varies:
            raise ValueError(
                f"{self.name} computes something else each time that it is called, but compiled code would "
                "repeat the first. Draw random numbers with jax.random from the key that it is given, not "
                "with NumPy or Python, and change no variable in it"
            )

    def _draws_numbers(self) -> bool:
        """Whether the global generators move during every trace, and rest in pauses of the same length."""
        for _ in range(_PAUSES):
            before, started = _global_random_state(), time.monotonic()
            self.trace()
            after = _global_random_state()
            time.sleep(time.monotonic() - started)
            if after == before or after != _global_random_state():
                return False
        return True

    def reach(self, sizes: Iterable[int]) -> Reach:
        """Which rows a result depends on. If it acts otherwise at any of these batch sizes, that is all."""
        counts = {leaf.shape[:1] for leaf in jax.tree.leaves(self.rows)}
        if len(counts) != 1 or () in counts:
            return Reach.ALL if counts else Reach.OWN
        first, *others = sorted({max(size, 2) for size in sizes})  # an axis of 1 is lost in broadcasting
        pairs = [(first, size) for size in others or [first + 1]]
        for pair in pairs:
            if pair not in self._reaches:
                self._reaches[pair] = self._reach_between(pair)
        return axes.joint(self._reaches[pair] for pair in pairs)

    def _reach_between(self, sizes: tuple[int, int]) -> Reach:
        found = axes.follow(self.function, lambda n: (self.fixed, with_rows(self.rows, n)), sizes)
        if found is None or any(outcome.axis != 0 for outcome in axes.outcomes(found.by_row)):
            return Reach.ALL
        if any(outcome != (Reach.OWN, None) for outcome in axes.outcomes(found.shared)):
            return Reach.ALL
        return axes.joint(outcome.reach for outcome in axes.outcomes(found.by_row))

    def looks_up_rows(self) -> bool:
        """Whether it is a unit that picks rows by their numbers, as message passing on a graph does."""
        counts = {leaf.shape[:1] for leaf in jax.tree.leaves(self.rows)}
        if self.path is None or len(counts) != 1 or () in counts:
            return False
        return lookups.looks_up_rows(self.function, self.fixed, self.rows)


def _global_random_state() -> Any:
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest


def can_split(functions: Sequence[UserFunction], sizes: Sequence[int]) -> bool:
    """Whether each row's result is the same in batches of any of these sizes, wherever in them it lies."""
    return not any(function.needs_plain_path or function.reach(sizes) for function in functions)


def has_own_backward(code: Any) -> bool:
    """Whether the user wrote a backward pass anywhere in a layer, loss or penalty, or a tuple of them."""
    return any(is_users(part, method) for part in parts(code) for method in ("backward", "slope"))


def without_effects(code: Any, function: Callable[..., Tree]) -> Callable[..., Tree]:
    """For an extra pass through `code`, which its effects should not show. Library code has none."""
    return function if is_library_code(code) else traces.without_unused(function)


def observed(net: Layer, observer: Observer) -> Layer:
    """The network, showing `observer` each unit before it runs.

    A user's own graph or wrapper is one unit, and so is a layer together with an intervention in it.
    """
    if is_builtin(net) and is_wrapper(net) and not isinstance(net, Intervened):
        return changed(net, layer=observed(net.layer, observer))  # pyright: ignore[reportAttributeAccessIssue]
    if is_builtin(net) and is_graph(net):
        return walk.map_nodes(net, lambda node: observed(node.layer, observer))
    return _Observed(net, observer)


@dataclass(frozen=True)
class _Observed(Wrapper):
    observer: Observer

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        self.observer(self.layer, params, state, x, ctx)
        return self.layer.run(params, state, x, ctx)


class _LastNodeReached(BaseException):
    """Ends a pass early. It is no `Exception`, so that no layer catches it."""


def node_inputs(
    net: Layer, nodes: Sequence[str], params: Params, state: State, x: Tree, ctx: Context
) -> dict[str, tuple[Tree, Tree]]:
    """The input and mask of each of these nodes, given in running order. Nothing after the last is run."""
    found = {}

    def note(layer: Layer, params: Params, state: State, x: Tree, ctx: Context) -> None:
        if ctx.path in nodes:
            found[ctx.path] = x, ctx.mask
        if ctx.path == nodes[-1]:
            raise _LastNodeReached

    with contextlib.suppress(_LastNodeReached):
        observed(net, note).run(params, state, x, ctx)
    return found


def user_units(
    net: Layer, params: Params, state: State, x: Tree, ctx: Context, manual: bool | None = None
) -> tuple[list[UserFunction], Pass]:
    """The units that may mix rows, with their gradients unless `manual` is None; and the output's shapes."""
    units = []

    def note(layer: Layer, params: Params, state: State, x: Tree, ctx: Context) -> None:
        def function(fixed: Tree, rows: Tree) -> Results:
            (params, state, ctx), (x, mask) = fixed, rows
            ctx = ctx.anew(mask=mask)
            done, dparams, dx = layer.run(params, state, x, ctx), None, None
            by_row = [loss.values for loss in ctx.aux_losses if loss.values.ndim]
            shared = [loss.values for loss in ctx.aux_losses if not loss.values.ndim]
            if manual is not None and jax.tree.leaves(dy := floats(done.y)):
                # Without auxiliary losses: the gradient of a mean would seem to depend on the number of rows.
                inner = ctx.anew(scoring=None)
                cache = layer.run(params, state, x, inner).cache if manual else (state, x, inner)
                dparams, dx = (type(layer) if manual else Layer).backward(layer, params, cache, dy)
            return Results((done.y, done.mask, dx, by_row), (done.state, shared), (dparams, ctx.aux_losses))

        if not is_library_code(layer) or walk.mixes_rows(layer):
            unit = UserFunction(
                f"node '{ctx.path}'" if ctx.path else "the network's function",
                function,
                fixed=spec((params, state, ctx.anew(mask=None))),
                rows=spec((x, ctx.mask)),
                path=ctx.path,
                differentiated=manual is not None,
                own_backward=bool(manual) and has_own_backward(layer),
            )
            units.append(unit)

    done = jax.eval_shape(
        lambda *args: observed(net, note).run(*args)._replace(cache=None), params, state, x, ctx
    )
    return units, done


def any_key() -> Any:
    """A key's shape, for traces."""
    return jax.eval_shape(jax.random.key, 0)
