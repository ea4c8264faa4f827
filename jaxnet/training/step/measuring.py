"""Finding the units of the data at the layers that first weigh it, and at those that give the outputs."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxnet.core import paths, traces, walk
from jaxnet.core.arrays import as_jax, on_host, spec
from jaxnet.core.config import is_sealed
from jaxnet.core.graph import is_graph
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.core.paths import Tree
from jaxnet.core.reuse import trained_parts
from jaxnet.gradients.objective import Batch
from jaxnet.gradients.terms import Term
from jaxnet.layers.convolution import Conv
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.indexing import Index, Pack
from jaxnet.layers.shaping import Flatten, Reshape
from jaxnet.losses.base import rise_around_targets, unscaled
from jaxnet.losses.classification import CrossEntropy, TwoClass
from jaxnet.losses.regression import GaussianNLL
from jaxnet.runtime.calls import any_key, spied
from jaxnet.runtime.chunks import take
from jaxnet.training.data.dataset import Dataset
from jaxnet.training.step.units import NEUTRAL, Units

_SAMPLE_VALUES = 2**21


def measure(data: Dataset, rows: np.ndarray | None, shapes: Tree, frozen: frozenset[str]) -> Units:
    """The units of each layer whose data is not near 1 already, from these rows or the whole batch."""
    objective, examples = data.objective, data.examples
    net, arrays, units = walk.without_wrappers(objective.net), paths.flatten(shapes[0]), {}
    batch, real, count = examples.batch, examples.real, None
    # One batch of all the rows stays as it is, if the network may need them together.
    if rows is not None and not (data.batch_size(rows) == len(examples) and walk.may_mix_rows(net)):
        values = sum(leaf[:1].size for leaf in jax.tree.leaves(batch))
        rows = rows[
            np.linspace(0, len(rows) - 1, min(len(rows), max(_SAMPLE_VALUES // values, 16))).astype(int)
        ]
        count, rows = (
            len(rows),
            np.resize(rows, 2 ** math.ceil(math.log2(len(rows)))),
        )  # few shapes are compiled
        batch, real = take(batch, rows), take(real, rows[:count])

    def note(owner: str, **found: Any) -> None:
        w, dtype = arrays[path := paths.join(owner, "w")], np.promote_types(arrays[path].dtype, np.float32)
        sizes = {
            "mean": w.shape[-2:-1],
            "scale": w.shape[-2:-1],
            "shift": w.shape[-1:],
            "spread": w.shape[-1:],
        }
        known = units.get(path, NEUTRAL) | found
        units[path] = {
            name: np.broadcast_to(v, sizes.get(name, ())).astype(dtype) for name, v in known.items()
        }

    def has(owner: str, name: str) -> bool:
        return (path := paths.join(owner, name)) in arrays and path not in frozen

    for path, layer, x, after_weights in _first_inputs(net, shapes, batch, count):
        for owner in (paths.join(walk.owner(net, path), part) for part in layer.input_weights):
            if has(owner, "w") and paths.join(owner, "w") not in units:
                grouped = arrays[paths.join(owner, "w")].shape[-2] != x.shape[1]
                if found := _input_units(x.reshape(-1, 1) if grouped else x, has(owner, "b"), after_weights):
                    note(owner, **found)
    for term, counted in zip(objective.terms, real, strict=True):
        last = _last_layer(net, term, shapes, batch)
        if last is not None and has(owner := walk.owner(net, last), "w"):
            features = arrays[paths.join(owner, "w")].shape[-1]
            if found := _output_units(term, take(batch, slice(count)), counted, features, has(owner, "b")):
                # The other terms' gradients are divided too, and must not vanish.
                note(owner, **found | {"loss": found["loss"] ** (1 if len(real) == 1 else 0.5 / len(real))})
    return units


def with_fresh(units: Units, params: Params | None, net: Layer) -> Units:
    """Mark the weights to rescale: all that `fit` drew, but of a user's only the untrained and far off."""
    trained = {*trained_parts(net)}
    arrays = paths.flatten(params)

    def fresh(path: str, unit: dict[str, Any]) -> bool:
        sizes = np.concatenate([unit["scale"], unit["spread"]])
        offsets = np.concatenate([unit["mean"], unit["shift"]]) / sizes
        far = max(sizes.max(), 1 / sizes.min(), abs(offsets).max()) > 20
        if params is None:
            return trained.isdisjoint(["", *paths.ancestors(path)])
        return far and (bias := path[:-1] + "b") in arrays and not on_host(arrays[bias]).any()

    return {
        path: unit | {"fresh": np.asarray(fresh(path, unit), unit["loss"].dtype)}
        for path, unit in units.items()
    }


def _first_layers(net: Layer, params: Params, path: str = "") -> Iterator[Any]:
    """The paths of the layers that weigh inputs which no weights have touched. Returns whether any pass."""
    if not is_graph(net):
        yield from [path] if net.input_weights else []
        return not params  # pyright: ignore[reportReturnType]
    raw = {net.inputs} if isinstance(net.inputs, str) else {*net.inputs}
    for node in net.nodes:
        if raw.intersection(node.sources):
            own = paths.get(params, node.owner)
            raw |= (
                {node.name}
                if (yield from _first_layers(node.layer, own, paths.join(path, node.name)))
                else set()
            )
    outputs = [net.outputs] if isinstance(net.outputs, str) else net.outputs
    return any(output.partition(".")[0] in raw for output in outputs)  # pyright: ignore[reportReturnType]


class _Enough(BaseException):
    """Ends a pass once the last layer of interest is reached."""


def _first_inputs(
    net: Layer, shapes: Tree, batch: Batch, count: int | None
) -> list[tuple[str, Layer, np.ndarray, bool]]:
    """What those layers get at real positions while all weights are zero, so that no seed plays a part."""
    wanted, found = [*_first_layers(net, shapes[0])], []
    weights: list[Params] = []

    def spy(layer: Layer, params: Params, state: State, x: Tree, ctx: Context) -> None:
        if ctx.path in wanted:
            values, masks = np.asarray(jax.tree.leaves(x)[0])[:count], jax.tree.leaves(ctx.mask)
            values = values[np.asarray(masks[0])[:count]] if masks else values
            found.append((ctx.path, layer, values.reshape(-1, values.shape[-1]).astype(float), any(weights)))
        weights.append(params)
        if ctx.path == wanted[-1]:
            raise _Enough

    if wanted:
        zeros = jax.tree.map(lambda s: np.broadcast_to(np.zeros((), s.dtype), s.shape), shapes)
        with contextlib.suppress(_Enough):
            spied(net, spy).run(
                zeros[0], zeros[1], as_jax(batch.x), Context(False, jax.random.key(0), batch.mask)
            )
    return [entry for entry in found if entry[2].size and np.isfinite(entry[2]).all()]


def _input_units(x: np.ndarray, centres: bool, after_weights: bool) -> dict[str, np.ndarray] | None:
    """After weights, a feature that is zero here comes from them, as an embedding's, and will be near 1."""
    low, high, mean = x.min(axis=0), x.max(axis=0), x.mean(axis=0)
    # A feature that is seldom on would be blown up by its standard deviation, and one that is hardly ever
    # on, such as a corner pixel, by its range too.
    scale = np.maximum(x.std(axis=0), (high - low) / 8)
    told = (high > low) & (((x > low).mean(axis=0) >= 0.01) | (high - low == 1))
    if not centres:
        scale, mean = np.hypot(scale, mean), 0 * mean
    if not told.any():
        return None
    usual = (
        scale[told].min() > 0.05 and scale[told].max() < 4 and np.mean((mean[told] / scale[told]) ** 2) < 0.5
    )
    scale = np.where(told, scale, np.maximum(scale, scale[told].max()))
    if usual and abs(mean).max() < 4:
        return None
    return {"mean": mean, "scale": np.where(after_weights & (low == 0) & (high == 0), 1, scale)}


def _last_layer(net: Layer, term: Term, shapes: Tree, batch: Batch) -> str | None:
    """The path of the layer `x w + b` whose values are a term's outputs, however they are laid out."""
    for path, layer in walk.lineage(net, term.output):
        if type(layer) in (Dense, Conv):
            return path
        plain = isinstance(layer, Flatten | Reshape | Dropout | Pack) and is_sealed(layer)
        if not (plain or _only_reshapes(net, path, shapes, batch)):
            break
    return None


def _only_reshapes(net: Layer, path: str, shapes: Tree, batch: Batch) -> bool:
    """Whether a unit gives its input's values in their order, as `v[..., 0]` does for one feature."""
    given = {}

    def spy(layer: Layer, params: Params, state: State, x: Tree, ctx: Context) -> None:
        given[ctx.path] = spec((params, state, x, ctx))

    if not isinstance(layer := dict(walk.layers(net))[path], Index) and is_sealed(layer):
        return False
    jax.eval_shape(
        lambda *args: spied(net, spy).run(*args).y, *shapes, spec(batch.x), Context(False, any_key())
    )
    if path not in given:
        return False
    program, _ = traces.trace(lambda *args: layer.run(*args).y, *given[path])
    sizes = {v.aval.size for e in program.eqns for v in (*e.invars, *e.outvars)}
    moves = {e.primitive.name for e in program.eqns if e.params.get("dimensions") != ()}
    moves -= {"reshape", "squeeze", "slice", "broadcast_in_dim"}
    return not moves and len(sizes) <= 1 and len(program.out_avals) == 1


def _output_units(term: Term, batch: Batch, real: Any, features: int, shifts: bool) -> dict[str, Any] | None:
    loss, y, weight = unscaled(term.loss), term.targets(batch.y), term.weights(batch.sample_weight)
    columns = features // 2 if (gaussian := isinstance(loss, GaussianNLL)) else features
    if (
        isinstance(loss, CrossEntropy | TwoClass)
        or not isinstance(y, np.ndarray)
        or y.size % (len(y) * columns)
    ):
        return None
    values = y.astype(float)
    for counts in (c != 0 for c in (real, weight) if c is not None and c.shape == y.shape[: c.ndim]):
        values[~counts] = np.nan
    values = (values := values.reshape(-1, columns))[np.isfinite(values).all(axis=1)]
    if not len(values):
        return None
    shift, spread = values.mean(axis=0), values.std(axis=0)
    shift, spread = (shift, spread) if shifts else (0 * shift, np.hypot(shift, spread))
    spread = np.where(spread > 0, spread, spread.max() or 1)
    if spread.min() > 0.05 and spread.max() < 4 and abs(shift).max() < 4:
        return None
    if gaussian:
        return {
            "shift": np.r_[shift, 2 * np.log(spread)],
            "spread": np.r_[spread, np.ones(columns)],
            "loss": 1,
        }
    # A user's loss may take other outputs than the targets, such as their logarithms.
    sample = np.resize(values, (8 * y[:1].size // columns, columns))
    for shape in dict.fromkeys(
        [(*y.shape[1:], 1) if columns == 1 and y.shape[-1] != 1 else y.shape[1:], y.shape[1:]]
    ):
        outputs, distance = (
            np.float32(a).reshape(8, *shape) for a in (sample, np.broadcast_to(spread / 2, sample.shape))
        )
        with jax.numpy_rank_promotion("raise" if shape != y.shape[1:] else "allow"):
            if rise := rise_around_targets(term.loss, outputs, distance, y.shape[1:]):
                return {"shift": shift, "spread": spread, "loss": 4 * rise}
    return None
