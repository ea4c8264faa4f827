"""`apply` for any number of rows, in as little time and memory as the network allows."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core import walk
from jaxnet.core.arrays import with_rows
from jaxnet.core.errors import DataError, ShapeError
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.core.paths import Tree
from jaxnet.runtime.batching import Span, for_evaluation, is_brief, one_ahead, take, unpadded
from jaxnet.runtime.cost import Cost, row_cost
from jaxnet.runtime.device import modes, poll
from jaxnet.runtime.faults import first_fault
from jaxnet.runtime.folding import folded
from jaxnet.runtime.programs import Program, Recent, remembered, shapes
from jaxnet.runtime.simplify import simplify
from jaxnet.runtime.user_code import UserFunction, user_units
from jaxnet.runtime.weights import check_weights


class _CompiledBatch(NamedTuple):
    """Some rows and the compiled function for them. Without a span they are all the rows, as they are."""

    span: Span | None
    rows: slice | np.ndarray  # those of the span, worked out once
    run: Callable[..., Tree]
    brief: bool


class _Analysis(NamedTuple):
    """What tracing shows of a network, for any number of rows of one shape."""

    cost: Cost
    units: list[UserFunction]


class CompiledForward:
    """Runs one network on weights of fixed shapes. It works out once how to batch each shape of input."""

    def __init__(self, net: Layer, *_: Tree) -> None:
        self.net, self._simplified = net, simplify(net)
        self._forget()

    def _forget(self) -> None:
        self._batches, self._analyses, self._programs = Recent(512), Recent(64), Recent(4)

    def __call__(
        self, params: Params, state: State, x: Tree, mask: Tree, key: Any, batch_size: int | None, stays: bool
    ) -> Tree:
        """`stays` says whether the arrays are on a device, and are to stay there."""
        kind = shapes((x, mask, key)), batch_size, modes()
        batches = self._batches.peek(kind) or self._batches.get(
            kind, lambda: self._compile(params, state, x, mask, key, batch_size)
        )

        def start(batch: _CompiledBatch) -> Any:
            given = (x, mask) if batch.span is None else take((x, mask), batch.rows)
            arrays, structure = jax.tree.flatten(batch.run(params, state, *given, key))
            if batch.brief:
                poll(arrays)
            return batch.span, given, arrays, structure

        def finish(span: Span | None, given: Tree, arrays: list[Any], structure: Any) -> Any:
            arrays = arrays if stays else [np.array(a, copy=len(batches) == 1 or None) for a in arrays]
            arrays = [a if span is None or span.real == len(a) else a[: span.real] for a in arrays]
            for values in arrays:
                if (bad := values != values).any():
                    row = (span.start if span else 0) + int(np.argwhere(np.atleast_1d(bad))[0][0])
                    fault = first_fault(self.net, params, state, given[0], Context(False, key, given[1]))
                    raise DataError(f"the output for row {row} is NaN: {fault}")
            return structure.unflatten(arrays)

        if len(batches) == 1:
            return finish(*start(batches[0]))
        parts = itertools.starmap(finish, one_ahead(map(start, batches)))
        if stays:
            return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
        return _gathered(parts, len(jax.tree.leaves(x)[0]))

    def _compile(
        self, params: Params, state: State, x: Tree, mask: Tree, key: Any, batch_size: int | None
    ) -> list[_CompiledBatch]:
        def analyse() -> _Analysis:
            check_weights(self.net, params, state, x)
            ctx = Context(False, key, mask)
            units = user_units(self.net, params, state, x, ctx)[0] if walk.may_mix_rows(self.net) else []
            for unit in units:
                unit.require_pure()
            return _Analysis(row_cost(self.net, params, state, x), units)

        def compiled(span: Span) -> _CompiledBatch:
            brief, everything = is_brief(cost, span.width), span.real == span.width == rows
            program = self._programs.get(brief, lambda: Program(_apply, self._simplified, brief))
            given = (x, mask) if everything else with_rows((x, mask), span.width)
            run = program.compiled_for(params, state, *given, key)
            return _CompiledBatch(None if everything else span, span.rows, run, brief)

        *ragged, rows = sorted({len(leaf) for leaf in jax.tree.leaves(x)})
        kind = shapes((x if ragged else with_rows(x, 1), with_rows(mask, 1), key)), modes()
        cost, units = self._analyses.get(kind, analyse)
        if any(unit.has_changed() for unit in units):
            self._forget()  # or some of these rows would go through old code, and some through new
            cost, units = self._analyses.get(kind, analyse)
        if batch_size is not None and batch_size < rows:
            mixing = [
                unit.name for unit in units if unit.reach([rows, batch_size, rows % batch_size or rows])
            ]
            if mixing or ragged:
                raise ShapeError(
                    f"{mixing[0] if mixing else 'the network'} lets rows affect each other, or draws for "
                    f"each, so batch_size={batch_size} would change the result. Leave it out, or call the "
                    "model on each batch"
                )
        plan = unpadded(rows) if ragged else for_evaluation(rows, cost, units, batch_size, batch_size)
        return [compiled(span) for span in plan.spans()]


def _gathered(parts: Iterator[Tree], rows: int) -> Tree:
    """The parts end to end, without holding them all as well."""
    first, at = next(parts), 0
    whole = jax.tree.map(lambda a: np.empty((rows, *a.shape[1:]), a.dtype), first)
    for part in map(jax.tree.leaves, itertools.chain([first], parts)):
        for output, values in zip(jax.tree.leaves(whole), part, strict=True):
            output[at : at + len(values)] = values
        at += len(part[0])
    return whole


def _apply(net: Layer, params: Params, state: State, x: Tree, mask: Tree, key: Any) -> Tree:
    return folded(net, params, state).apply(params, state, x, key=key, mask=mask)[0]


_shared = remembered(CompiledForward)
_by_model: WeakKeyDictionary[Any, CompiledForward] = WeakKeyDictionary()


def forward_of(model: Any) -> CompiledForward:
    """Each new model traces the user's code anew. Models of one built-in network share what is compiled."""
    if (forward := _by_model.get(model)) is None:
        forward = _by_model[model] = _shared(model.net, model.params, model.state)
    return forward
