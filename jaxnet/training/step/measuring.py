"""Finding the units of the data at the layers that first weigh it, and at those that give the outputs."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from jaxnet.core import paths, traces, walk
from jaxnet.core.arrays import as_jax, on_host, spec
from jaxnet.core.config import is_library_code
from jaxnet.core.graph import is_graph
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.core.paths import Tree
from jaxnet.core.reuse import trained_parts
from jaxnet.core.routing import as_tuple
from jaxnet.gradients.objective import Batch
from jaxnet.gradients.terms import Term
from jaxnet.layers.activations import ReLU
from jaxnet.layers.convolution import Conv
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.exponential_units import Softplus
from jaxnet.layers.indexing import Index, Pack
from jaxnet.layers.merging import Concatenate
from jaxnet.layers.shaping import Flatten, Reshape
from jaxnet.losses.base import rise_around_targets, unscaled
from jaxnet.losses.classification import CrossEntropy, TwoClass
from jaxnet.losses.regression import GaussianNLL
from jaxnet.runtime.calls import any_key, spied
from jaxnet.runtime.chunks import take
from jaxnet.training.data.dataset import Dataset
from jaxnet.training.step.sampling import sample
from jaxnet.training.step.step import GradientStep
from jaxnet.training.step.units import NEUTRAL, Units

_PROBE_ROWS = 256
_SMALL, _LARGE = 0.05, 4  # sizes between these are near enough to 1, and are left alone


def measure(net: Layer, step: GradientStep, data: Dataset, rows: np.ndarray | None, shapes: Tree) -> Units:
    """The units of each layer whose data is not near 1 already."""
    net, arrays, units = walk.without_wrappers(net), paths.flatten(shapes[0]), {}
    batch, real, count, complete = sample(data, rows, step)

    def note(owner: str, **found: Any) -> None:
        path = paths.join(owner, "w")
        *_, fan_in, fan_out = arrays[path].shape
        sizes = {"mean": fan_in, "scale": fan_in, "shift": fan_out, "spread": fan_out}
        dtype = np.promote_types(arrays[path].dtype, np.float32)
        known = units.get(path, NEUTRAL) | found
        units[path] = {
            name: np.broadcast_to(v, sizes.get(name, ())).astype(dtype) for name, v in known.items()
        }

    def trains(owner: str, name: str) -> bool:
        return (path := paths.join(owner, name)) in arrays and path not in step.frozen

    def believed(size: float) -> bool:
        """The start of a long source may be sorted, and tells only of sizes that are far off."""
        return complete or not _SMALL < size < 2 * _LARGE

    inputs: dict[str, list[tuple[Any, Any]]] = {}  # shared weights have several
    for path, layer, x, after_weights in _first_inputs(net, shapes, batch, count):
        for part in layer.input_weights:
            inputs.setdefault(paths.join(walk.owner(net, path), part), []).append((x, after_weights))
    for owner, uses in inputs.items():
        if not trains(owner, "w"):
            continue
        x = np.concatenate([x for x, _ in uses])
        x = x if arrays[paths.join(owner, "w")].shape[-2] == x.shape[1] else x.reshape(-1, 1)  # in groups
        if believed(abs(x).max()) and (found := _input_units(x, trains(owner, "b"), uses[0][1])):
            note(owner, **found)
    for term, counted in zip(data.objective.terms, real, strict=True):
        last = _last_layer(net, term, shapes, batch)
        if last is not None and trains(owner := walk.owner(net, last), "w"):
            features = arrays[paths.join(owner, "w")].shape[-1]
            found = _output_units(term, take(batch, slice(count)), counted, features, trains(owner, "b"))
            if found and believed((abs(found["shift"]) + found["spread"]).max()):
                # The other terms' gradients are divided too, and must not vanish.
                note(owner, **found | {"loss": found["loss"] ** (1 if len(real) == 1 else 0.5 / len(real))})
    return units


def with_fresh(units: Units, params: Params | None, net: Layer, drawn: Callable[[], Params]) -> Units:
    """Mark the weights to rescale: those that `fit` drew, and given ones that are just what it would draw."""
    trained, given = {*trained_parts(net)}, paths.flatten(params)
    first = paths.flatten(drawn()) if units and given else {}

    def fresh(path: str) -> bool:
        if not trained.isdisjoint(["", *paths.ancestors(path)]):
            return False
        return not given or np.array_equal(on_host(given[path]), on_host(first[path]))

    return {
        path: unit | {"fresh": np.asarray(fresh(path), unit["loss"].dtype)} for path, unit in units.items()
    }


def _first_layers(net: Layer, arrays: Tree, raw: list[bool], path: str = "") -> Generator[str, None, bool]:
    """Yield the paths of the layers that weigh raw features, which no weights have acted on before.

    Args:
        raw: for each input, whether it holds raw features.

    Returns:
        Whether the network's output is still raw.
    """
    if not is_graph(net):
        yield from [path] if net.input_weights and is_library_code(net) and raw[0] else []
        return not any(arrays) and (all(raw) or (type(net) is Concatenate and any(raw)))
    names = as_tuple(net.inputs)
    known = dict(zip(names, raw if len(raw) == len(names) else [all(raw)] * len(names), strict=True))
    for node in net.nodes:
        given, own = [known[name] for name in node.sources], [paths.get(tree, node.owner) for tree in arrays]
        known[node.name] = any(given) and (
            yield from _first_layers(node.layer, own, given, paths.join(path, node.name))
        )
    return all(known[output.partition(".")[0]] for output in as_tuple(net.outputs))


class _Enough(BaseException):
    """Ends a pass once the last layer of interest is reached."""


def _first_inputs(
    net: Layer, shapes: Tree, batch: Batch, count: int | None
) -> list[tuple[str, Layer, np.ndarray, bool]]:
    """Each first layer's path, the layer, its input at real positions, and whether weights came before it.

    All weights are zero in this pass, so that no seed plays a part.
    """
    wanted, found = [*_first_layers(net, shapes, [True])], []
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
    """The mean and scale of each feature, unless they are near 0 and 1 already.

    Args:
        centres: whether the layer has a bias that can take up the mean.
        after_weights: then a feature that is zero here comes from weights, as an embedding's does, and will
            be near 1.
    """
    low, high, mean = x.min(axis=0), x.max(axis=0), x.mean(axis=0)
    # A feature that is seldom on would be blown up by its standard deviation, and one that is hardly ever
    # on, such as a corner pixel, by its range too.
    scale = np.maximum(x.std(axis=0), (high - low) / 8)
    told = (high > low) & (((x > low).mean(axis=0) >= 0.01) | (high - low == 1))
    if not centres:
        scale, mean = np.hypot(scale, mean), 0 * mean
    if not told.any():
        return None
    usual = _near_one(scale[told]) and np.mean((mean[told] / scale[told]) ** 2) < 0.5
    scale = np.where(told, scale, np.maximum(scale, scale[told].max()))
    if usual and abs(mean).max() < _LARGE:
        return None
    return {"mean": mean, "scale": np.where(after_weights & (low == 0) & (high == 0), 1, scale)}


def _last_layer(net: Layer, term: Term, shapes: Tree, batch: Batch) -> str | None:
    """The path of the layer `x w + b` that gives a term's outputs, however laid out or kept positive."""
    for path, layer in walk.lineage(net, term.output):
        if type(layer) in (Dense, Conv):
            return path
        plain = isinstance(layer, Flatten | Reshape | Dropout | Pack) and is_library_code(layer)
        plain |= type(layer) in (ReLU, Softplus) or getattr(layer, "function", None) in (
            jax.nn.relu,
            jax.nn.softplus,
        )
        if not (plain or _only_reshapes(net, path, shapes, batch)):
            break
    return None


def _only_reshapes(net: Layer, path: str, shapes: Tree, batch: Batch) -> bool:
    """Whether a unit gives its input's values in their order, as `v[..., 0]` does for one feature."""
    given = {}

    def spy(layer: Layer, params: Params, state: State, x: Tree, ctx: Context) -> None:
        given[ctx.path] = spec((params, state, x, ctx))

    if not isinstance(layer := dict(walk.layers(net))[path], Index) and is_library_code(layer):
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
    """The shift and spread of a term's targets and the size of its loss, if outputs are to equal targets.

    Args:
        shifts: whether the layer has a bias that can take up the shift.
    """
    loss, y, weight = unscaled(term.loss), term.targets(batch.y), term.weights(batch.sample_weight)
    if isinstance(loss, CrossEntropy | TwoClass) or not isinstance(y, np.ndarray):
        return None
    columns = features // 2 if (gaussian := isinstance(loss, GaussianNLL)) else features
    values, shapes = y.astype(float), [y.shape[1:]]  # the shapes that a row of outputs might have
    for counts in (c != 0 for c in (real, weight) if c is not None and c.shape == y.shape[: c.ndim]):
        values[~counts] = np.nan
    if y.size == len(y):  # a single target, perhaps for several outputs such as its quantiles
        values = np.repeat(values.reshape(-1, 1), columns, 1)
        shapes = [(1,), ()] if columns == 1 else [(columns,)]
    elif y.size % (len(y) * columns):
        return None
    elif columns == 1 and y.shape[-1] != 1:
        shapes.insert(0, (*y.shape[1:], 1))
    if (found := _centre_and_spread(values, columns, shifts)) is None:
        return None
    if gaussian:
        return {
            "shift": np.r_[found[0], 2 * np.log(found[1])],
            "spread": np.r_[found[1], np.ones(columns)],
            "loss": 1,
        }
    # A user's loss may take other outputs than the targets, such as their logarithms, or skip some targets.
    # So it is tried: it must rise on both sides of the targets, and where it has no slope it skips them.
    rows = np.arange(_PROBE_ROWS) % len(y)
    for shape in shapes:
        at = np.where(np.isfinite(values.reshape(-1, columns)), values.reshape(-1, columns), found[0])
        outputs, distance = (np.float32(a).reshape(len(y), *shape)[rows] for a in (at, 0 * at + found[1] / 2))
        targets = outputs.reshape(len(rows), -1)[:, : y[0].size].reshape(len(rows), *y.shape[1:])
        with jax.numpy_rank_promotion("raise" if y.ndim - 1 != len(shape) else "allow"):
            if not (rise := rise_around_targets(term.loss, outputs, distance, targets)):
                continue
            slopes = jax.grad(lambda o, t=targets: term.loss.forward(o, t).sum())(outputs + distance)
        if (skipped := np.asarray(slopes) == 0).any():
            found = _centre_and_spread(np.where(skipped, np.nan, outputs), columns, shifts)
            rise = rise * (found[1].mean() / 2 / distance.mean()) if found else rise
        return found and {"shift": found[0], "spread": found[1], "loss": 4 * rise}
    return None


def _centre_and_spread(
    values: np.ndarray, columns: int, shifts: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """Of each column's finite values, unless they are near 0 and 1 already."""
    values = np.ma.masked_invalid(values.reshape(-1, columns))
    shift, spread = values.mean(axis=0).filled(0), values.std(axis=0).filled(0)
    shift, spread = (shift, spread) if shifts else (0 * shift, np.hypot(shift, spread))
    spread = np.where(spread > 0, spread, spread.max() or 1)
    return None if _near_one(spread) and abs(shift).max() < _LARGE else (shift, spread)


def _near_one(sizes: np.ndarray) -> bool:
    return sizes.min() > _SMALL and sizes.max() < _LARGE
