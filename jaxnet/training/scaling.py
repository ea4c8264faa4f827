"""Measuring the data's units for a `Recipe`, at the first layers with weights and at the last."""

import math
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from jaxnet.core import paths, traces, walk
from jaxnet.core.arrays import as_jax, on_host, spec, with_rows
from jaxnet.core.config import is_library_code
from jaxnet.core.graph import is_graph
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.core.paths import Tree
from jaxnet.core.reuse import trained_parts
from jaxnet.core.routing import as_tuple
from jaxnet.gradients.objective import Batch, is_ragged, rows_of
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
from jaxnet.runtime.batching import concatenated, take
from jaxnet.runtime.user_code import any_key, node_inputs, observed, without_effects
from jaxnet.training.data import Dataset, RowNumbers
from jaxnet.training.recipe import NEUTRAL, Scaling
from jaxnet.training.step import Augment, GradientStep, augmented
from jaxnet.training.targets import quiet_loss

_SAMPLE_VALUES = 2**21
_MOST_BATCHES, _AUGMENTED_BATCHES = 2048, 16
_ROWS_TRIED = 256
_SMALL, _LARGE = 0.05, 4  # sizes between these are near enough to 1, and are left alone


def measure(
    net: Layer, step: GradientStep, data: Dataset, rows: RowNumbers | None, batch_size: int
) -> Scaling:
    """The scaling of each layer whose data is not near 1 already.

    It is measured on about two million values, from these rows or the start of a source, after any `augment`.
    """
    room = max(_SAMPLE_VALUES // sum(leaf[:1].size for leaf in jax.tree.leaves(data.batch)), 16)
    batch, real, count, complete = data.batch, data.real, None, True
    # A network that may need a batch's rows together gets them as they are.
    together = data.indivisible or (walk.may_mix_rows(net) and rows is not None and batch_size == len(data))
    if not together:
        if rows is None:
            batch, complete = _start_of_source(data, room)
            rows, real = np.arange(rows_of(batch)), [_sole_mask(batch)] * len(real)
        count = min(len(rows), room)
        rows = rows[np.linspace(0, len(rows) - 1, count).astype(int)]
        batch, real = take(batch, _in_few_shapes(rows, batch_size, step.augment)), take(real, rows)
    if step.augment:
        batch = _augmented(step.augment, batch, None if together else batch_size)
        count, real = None, [_sole_mask(batch)] * len(real)
    return _scaling(walk.without_wrappers(net), step, data, batch, real, count, complete)


def _in_few_shapes(rows: RowNumbers, batch_size: int, augment: Augment | None) -> RowNumbers:
    """The rows, repeated up to a power of two or to whole batches for `augment`, to compile less."""
    if augment is None:
        return np.resize(rows, 2 ** math.ceil(math.log2(len(rows))))
    batches = min(math.ceil(len(rows) / batch_size), _AUGMENTED_BATCHES)
    return np.resize(np.random.default_rng(0).permutation(rows), batches * batch_size)


def _augmented(augment: Augment, sample: Batch, batch_size: int | None) -> Batch:
    batches = [sample]
    if batch_size:
        batches = [take(sample, slice(at, at + batch_size)) for at in range(0, rows_of(sample), batch_size)]
    change = without_effects(augment, lambda batch, key: augmented(augment, batch, key))
    return concatenated([change(as_jax(batch), jax.random.key(index)) for index, batch in enumerate(batches)])


def _sole_mask(batch: Batch) -> Any:
    return batch.mask if isinstance(batch.mask, np.ndarray) else None


def _start_of_source(data: Dataset, room: int) -> tuple[Batch, bool]:
    """Of about this many rows, those shaped like the first batch's, and whether that was a whole pass."""
    first, parts = data.batch, []
    for index, batch in enumerate(data.batches(peek=True)):
        if with_rows(batch, 1) == with_rows(first, 1) and not is_ragged(batch):
            parts.append(batch)
        room -= rows_of(batch)
        if room <= 0 or index == _MOST_BATCHES:
            return concatenated(parts or [first]), False
    return concatenated(parts or [first]), True


def _scaling(
    net: Layer,
    step: GradientStep,
    data: Dataset,
    batch: Batch,
    real: list[Any],
    count: int | None,
    complete: bool,
) -> Scaling:
    """The scaling that a sample shows.

    Args:
        real: each term's real positions in it.
        count: how many of its rows come before those that only repeat them, or None if none do.
        complete: whether it is spread over all the data, and not just its start.
    """
    shapes, scaling = data.checker.weights, {}
    arrays = paths.flatten(shapes[0])

    def note(owner: str, **found: Any) -> None:
        path = paths.join(owner, "w")
        *_, fan_in, fan_out = arrays[path].shape
        sizes = {"mean": fan_in, "scale": fan_in, "shift": fan_out, "spread": fan_out}
        dtype = np.promote_types(arrays[path].dtype, np.float32)
        known = scaling.get(path, NEUTRAL) | found
        scaling[path] = {
            name: np.broadcast_to(v, sizes.get(name, ())).astype(dtype) for name, v in known.items()
        }

    def trains(owner: str, name: str) -> bool:
        return (path := paths.join(owner, name)) in arrays and path not in step.frozen

    def believed(size: float | np.floating) -> bool:
        """The start of a long source may be sorted, and tells only of sizes that are far off."""
        return complete or not _SMALL < size < 2 * _LARGE

    for owner, uses in _first_inputs(net, shapes, batch, count).items():  # shared weights have several uses
        if not trains(owner, "w"):
            continue
        x = np.concatenate([x for x, _ in uses])
        x = x if arrays[paths.join(owner, "w")].shape[-2] == x.shape[1] else x.reshape(-1, 1)  # in groups
        if believed(abs(x).max()) and (found := _input_scaling(x, trains(owner, "b"), uses[0][1])):
            note(owner, **found)
    for term, counted in zip(data.objective.terms, real, strict=True):
        last = _last_layer(net, term, shapes, batch)
        if last is not None and trains(owner := walk.owner(net, last), "w"):
            features = arrays[paths.join(owner, "w")].shape[-1]
            found = _output_scaling(term, take(batch, slice(count)), counted, features, trains(owner, "b"))
            if found and believed((abs(found["shift"]) + found["spread"]).max()):
                # The other terms' gradients are divided too, and must not vanish.
                note(owner, **found | {"loss": found["loss"] ** (1 if len(real) == 1 else 0.5 / len(real))})
    return scaling


def with_fresh(scaling: Scaling, params: Params | None, net: Layer, drawn: Callable[[], Params]) -> Scaling:
    """Mark the weights to rescale: those that `fit` drew, and given ones that are just what it would draw."""
    trained, given = {*trained_parts(net)}, paths.flatten(params)
    first = paths.flatten(drawn()) if scaling and given else {}

    def fresh(path: str) -> bool:
        if not trained.isdisjoint(["", *paths.ancestors(path)]):
            return False
        return not given or np.array_equal(on_host(given[path]), on_host(first[path]))

    return {
        path: layer | {"fresh": np.asarray(fresh(path), layer["loss"].dtype)}
        for path, layer in scaling.items()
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


def _first_inputs(
    net: Layer, shapes: Tree, batch: Batch, count: int | None
) -> dict[str, list[tuple[np.ndarray, bool]]]:
    """For each layer that weighs raw features: its inputs at real positions, and whether weights precede it.

    All weights are zero in this pass, so that no seed plays a part.
    """
    wanted = [*_first_layers(net, shapes, [True])]
    if not wanted:
        return {}
    zeros = jax.tree.map(lambda s: np.broadcast_to(np.zeros((), s.dtype), s.shape), shapes)

    def run(x: Tree, mask: Tree) -> dict[str, tuple[Tree, Tree]]:
        return node_inputs(net, wanted, zeros[0], zeros[1], x, Context(False, jax.random.key(0), mask))

    seen = without_effects(net, run)(as_jax(batch.x), batch.mask)
    found, after_weights = {}, False
    for path, layer in walk.layers(net):
        if path in seen:
            x, mask = (jax.tree.leaves(tree) for tree in seen[path])
            values = np.asarray(x[0])[:count]
            values = values[np.asarray(mask[0])[:count]] if mask else values
            values = values.reshape(-1, values.shape[-1]).astype(float)
            for part in layer.input_weights if values.size and np.isfinite(values).all() else ():
                found.setdefault(paths.join(walk.owner(net, path), part), []).append((values, after_weights))
        if path == wanted[-1]:
            break
        after_weights |= bool(paths.get(shapes[0], walk.owner(net, path)))
    return found


def _input_scaling(x: np.ndarray, centres: bool, after_weights: bool) -> dict[str, np.ndarray] | None:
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

    def note(layer: Layer, params: Params, state: State, x: Tree, ctx: Context) -> None:
        given[ctx.path] = spec((params, state, x, ctx))

    if not isinstance(layer := dict(walk.layers(net))[path], Index) and is_library_code(layer):
        return False
    jax.eval_shape(
        lambda *args: observed(net, note).run(*args).y, *shapes, spec(batch.x), Context(False, any_key())
    )
    if path not in given:
        return False
    jaxpr, _ = traces.trace(lambda *args: layer.run(*args).y, *given[path])
    sizes = {v.aval.size for e in jaxpr.eqns for v in (*e.invars, *e.outvars)}
    moves = {e.primitive.name for e in jaxpr.eqns if e.params.get("dimensions") != ()}
    moves -= {"reshape", "squeeze", "slice", "broadcast_in_dim"}
    return not moves and len(sizes) <= 1 and len(jaxpr.out_avals) == 1


def _output_scaling(
    term: Term, batch: Batch, real: Any, features: int, shifts: bool
) -> dict[str, Any] | None:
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
    rows, tried = np.arange(_ROWS_TRIED) % len(y), quiet_loss(term.loss)
    for shape in shapes:
        at = np.where(np.isfinite(values.reshape(-1, columns)), values.reshape(-1, columns), found[0])
        outputs, distance = (np.float32(a).reshape(len(y), *shape)[rows] for a in (at, 0 * at + found[1] / 2))
        targets = outputs.reshape(len(rows), -1)[:, : y[0].size].reshape(len(rows), *y.shape[1:])
        with jax.numpy_rank_promotion("raise" if y.ndim - 1 != len(shape) else "allow"):
            if not (rise := rise_around_targets(tried, outputs, distance, targets)):
                continue
            slopes = jax.grad(lambda o, t=targets: tried.forward(o, t).sum())(outputs + distance)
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
