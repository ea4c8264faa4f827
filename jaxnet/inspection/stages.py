"""A network run one compiled block at a time, so that `patch` can start in the middle of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxnet.core import paths
from jaxnet.core.config import is_library_code
from jaxnet.core.errors import ShapeError
from jaxnet.core.graph import Graph, Node, is_graph
from jaxnet.core.intervention import Intervention
from jaxnet.core.layer import Context, Layer, Params, State, fold_name
from jaxnet.core.paths import Tree
from jaxnet.core.routing import Names, as_tuple, pick
from jaxnet.gradients.objective import Batch
from jaxnet.inspection.inner import Recorder
from jaxnet.inspection.intervene import with_change
from jaxnet.inspection.outline import fixed_key
from jaxnet.inspection.trace import sweeps
from jaxnet.layers.indexing import Pack
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program

_NODE = "stage"  # every stage goes by this name, so that equal blocks make equal programs


class _Value(NamedTuple):
    """If it `varies`, it has a first axis with an entry for each patch. Its mask never has."""

    arrays: Tree
    mask: Tree
    varies: bool = False

    def spread(self, width: int) -> Tree:
        if self.varies:
            return self.arrays
        return jax.tree.map(lambda a: np.broadcast_to(a, (width, *a.shape)), self.arrays)


class _Stage:
    """One layer or block, with the sites that lie in it."""

    def __init__(self, path: str, layer: Layer, arrays: Tree, sites: Sequence[str], axis: int | None) -> None:
        self.path = path
        self.sites = {site: _NODE + site[len(path) :] for site in sites if path in paths.ancestors(site)}
        net, own = Graph((Node(_NODE, layer, "x"),)), tuple(self.sites.values())
        key = None if is_library_code(layer) else fold_name(fixed_key(), path)
        self._fixed = *(paths.put({}, _NODE, tree) for tree in arrays), key
        self._plain, self._patched = Program(_plain, (net, own)), Program(_patched, (net, own, axis))

    def plain(self, x: _Value) -> tuple[_Value, dict[str, Tree]]:
        """The output, and the value at each site."""
        with self._named():
            y, mask, values = self._plain(self._fixed, x.arrays, x.mask)
        return _Value(y, mask), dict(zip(self.sites, values, strict=True))

    def patched(self, x: Tree, mask: Tree, clean: dict[str, Tree], site: str, indices: np.ndarray) -> Tree:
        """The output for each index. At other sites, the index -1 patches nothing."""
        patches = [(clean[own], indices if own == site else np.full_like(indices, -1)) for own in self.sites]
        with self._named():
            return self._patched(self._fixed, x, mask, patches)

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except ShapeError as error:
            reason = error.reason.replace(f"'{_NODE}", f"'{self.path}")
            raise ShapeError(reason, error.path.replace(_NODE, self.path, 1)) from None


def _plain(code: Any, fixed: Tree, x: Tree, mask: Tree) -> tuple[Tree, Tree, list[Tree]]:
    (net, sites), (params, state, key) = code, fixed
    recorder = Recorder(sites.__contains__)
    seen = sweeps(None, False, Model(net, params, state), Batch(x, mask=mask), key, recorder=recorder)
    return seen.activations[_NODE], seen.masks[_NODE], [seen.activations[site] for site in sites]


def _patched(code: Any, fixed: Tree, x: Tree, mask: Tree, patches: list[tuple[Tree, Any]]) -> Tree:
    (plain, sites, axis), (params, state, key) = code, fixed

    def one(x: Tree, indices: list[Any]) -> Tree:
        net = plain
        for site, (clean, _), index in zip(sites, patches, indices, strict=True):
            net = with_change(net, site, Intervention(partial(_with_slice, clean, axis, index)))
        return net.run(params, state, x, Context(False, key, mask)).y

    return jax.vmap(one)(x, [indices for _, indices in patches])


def _with_slice(clean: Tree, axis: int | None, index: Any, value: Tree) -> Tree:
    def of(source: Any, array: Any) -> Any:
        place = 0 if axis is None else jax.lax.broadcasted_iota(int, array.shape, axis % array.ndim)
        return jnp.where(place == index, source, array)

    return jax.tree.map(of, clean, value)


class Stages:
    """Runs a model on two inputs, and then again on the second with slices of values from the first.

    Attributes:
        clean: the first input's value at each site, in running order.
        output: the network's for the second input.
        largest_bytes: the size of the largest value that a stage hands on.
    """

    def __init__(
        self, model: Model, sites: Sequence[str], axis: int | None, clean: Tree, corrupted: Tree, mask: Tree
    ) -> None:
        self._model, self._sites, self._axis = jax.device_put(model), sites, axis
        self._input = _Value(corrupted, mask)
        self._stages: dict[str, _Stage] = {}
        self._corrupted: dict[str, _Value] = {}
        self.clean: dict[str, Tree] = {}
        self._run(_Value(clean, mask), self._on_clean)
        self.output = self._run(self._input, self._on_corrupted).arrays
        values = jax.tree.leaves(([value.arrays for value in self._corrupted.values()], self.clean))
        self.largest_bytes = max(1, *(array.nbytes for array in values))

    def patched(self, site: str, indices: Int[np.ndarray, " patches"]) -> Tree:
        """The model's outputs for each patch, along a new first axis."""

        def run(stage: _Stage, x: _Value) -> _Value:
            known = self._corrupted[stage.path]
            if not x.varies and site not in stage.sites:
                return known
            y = stage.patched(x.spread(len(indices)), x.mask, self.clean, site, indices)
            return _Value(y, known.mask, varies=True)

        return self._run(self._input, run).spread(len(indices))

    def _on_clean(self, stage: _Stage, x: _Value) -> _Value:
        y, values = stage.plain(x)
        self.clean |= values
        return y

    def _on_corrupted(self, stage: _Stage, x: _Value) -> _Value:
        return self._corrupted.setdefault(stage.path, stage.plain(x)[0])

    def _stage(self, path: str, layer: Layer, arrays: Tree) -> _Stage:
        if path not in self._stages:
            self._stages[path] = _Stage(path, layer, arrays, self._sites, self._axis)
        return self._stages[path]

    def _run(self, x: _Value, run: Callable[[_Stage, _Value], _Value]) -> _Value:
        """The network's output, with `run` in place of each stage."""

        def through(graph: Any, prefix: str, params: Params, state: State, x: _Value) -> _Value:
            masks = {} if x.mask is None else graph.bind(x.mask)
            values = {name: _Value(a, masks.get(name), x.varies) for name, a in graph.bind(x.arrays).items()}
            for name in [] if prefix else [name for name in values if name in self._sites]:
                values[name] = run(self._stage(name, Pack(), ({}, {})), values[name])
            for node in graph.nodes:
                path, given = paths.join(prefix, node.name), _gathered(values, node.inputs)
                arrays = paths.get(params, node.owner), paths.get(state, node.owner)
                if path in self._stages or self._is_stage(path, node, graph):
                    values[node.name] = run(self._stage(path, node.layer, arrays), given)
                else:
                    values[node.name] = through(node.layer, path, *arrays, given)
            y = _gathered(values, graph.outputs)
            if isinstance(graph.outputs, str):
                return y
            arrays, mask = (dict(zip(graph.outputs, parts, strict=True)) for parts in y[:2])
            return _Value(arrays, mask, y.varies)

        return through(self._model.net, "", self._model.params, self._model.state, x)

    def _is_stage(self, path: str, node: Node, graph: Graph) -> bool:
        """A graph is taken apart unless it repeats, or its own output is to be patched."""
        repeats = (other is not node and other.layer == node.layer for other in graph.nodes)
        return not is_graph(node.layer) or path in self._sites or any(repeats)


def _gathered(values: dict[str, _Value], references: Names) -> _Value:
    """The values that these references pick. If any of them varies, all are made to."""
    sources = {name: values[name] for name in (r.partition(".")[0] for r in as_tuple(references))}
    widths = [len(jax.tree.leaves(value.arrays)[0]) for value in sources.values() if value.varies]
    arrays = {name: value.spread(widths[0]) if widths else value.arrays for name, value in sources.items()}
    masks = {name: value.mask for name, value in sources.items()}
    return _Value(pick(arrays, references), pick(masks, references), bool(widths))
