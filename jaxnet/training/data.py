"""Reading a user's data, whether arrays or a source of batches, and splitting its rows."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxnet.core import walk
from jaxnet.core.arrays import spec
from jaxnet.core.errors import DataError
from jaxnet.core.layer import Layer
from jaxnet.gradients.objective import Batch, Objective, is_ragged, rows_of
from jaxnet.runtime.frames import Columns, columns_of
from jaxnet.runtime.inputs import as_arrays, checked_inputs, labelled, refuse
from jaxnet.training.targets import ClassWeight, TargetChecker, require_equal_rows, weight_totals

RowNumbers = Int[np.ndarray, " rows"]
Split = tuple[RowNumbers | None, RowNumbers | None]
"""The rows to train on and those to hold out. A source of batches has neither."""

_SURPRISINGLY_MANY = 20_000

log = logging.getLogger("jaxnet")


class BatchSource:
    """Anything that can be iterated for batches, or a function that gives such a thing.

    Attributes:
        first: the first batch. The next pass still starts with it.
        columns: the order that frames are read in: the given one, or else that of the first batch.
        name: what errors put before "data" and "batch".
    """

    def __init__(self, given: Any, net: Layer, needs_targets: bool, columns: Columns, name: str = "") -> None:
        self.columns, self.name = columns, name
        self._given, self._net, self._needs_targets = given, net, needs_targets
        rest = self._open()
        self.first = next(rest)
        self._opened: Iterator[Batch] | None = itertools.chain([self.first], rest)

    def __iter__(self) -> Iterator[Batch]:
        opened, self._opened = self._opened, None
        return opened or self._open()

    def peek(self) -> Iterator[Batch]:
        """The next pass's batches. That pass still gives them, so looking changes nothing for training."""
        rest, seen = iter(self), []
        self._opened = itertools.chain(seen, rest)
        for batch in rest:
            seen.append(jax.tree.map(np.array, batch))  # the source may reuse its buffer
            yield seen[-1]

    @cached_property
    def length(self) -> int:
        """The number of batches in a pass. A source that does not tell is read once to count them."""
        if isinstance(self._given, Sized) and not isinstance(self._given, Iterator):
            try:
                return len(self._given)
            except TypeError:  # a PyTorch DataLoader has the method even when its data has no length
                pass
        self.require_repeatable()
        count = 0
        for count, _ in enumerate(self, 1):
            if count == _SURPRISINGLY_MANY:
                log.warning("Still counting the data's batches. If they never end, pass steps_per_epoch=.")
        return count

    @property
    def repeatable(self) -> bool:
        return not isinstance(self._given, Iterator)

    @property
    def is_list(self) -> bool:
        """Whether every pass gives the same batches."""
        return type(self._given) in (list, tuple)

    def require_repeatable(self) -> None:
        if not self.repeatable:
            raise DataError(
                f"the {self.name}data is a generator, which is spent after one pass. "
                "Pass the function that makes it, or a list or loader that can be iterated again"
            )

    def _open(self) -> Iterator[Batch]:
        index = -1
        items: Any = self._given() if callable(self._given) else self._given
        for index, item in enumerate(items):
            if self.name and index == _SURPRISINGLY_MANY and not isinstance(items, Sized):
                log.warning("Still validating. If those batches never end, take some with itertools.islice.")
            prefix = f"{self.name}batch {index}: "
            batch = _as_batch(item, self._needs_targets, prefix)
            self.columns = self.columns or frame_columns(batch)
            yield read_batch(self._net, batch, prefix, self.columns)
        if index < 0:
            raise DataError(
                f"the {self.name}data gave no batches: it is empty, or spent after an earlier pass"
            )


class Dataset:
    """Training or validation data on the host, checked against one objective.

    Attributes:
        batch: all the rows or, from a source, its first batch. Class weights are in its sample weights.
        source: the source of batches, or None for arrays.
        columns: those of the frames that it was read from.
    """

    def __init__(
        self, given: Batch | BatchSource, checker: TargetChecker, columns: Columns = (), name: str = ""
    ) -> None:
        self.source = given if isinstance(given, BatchSource) else None
        self.columns = self.source.columns if self.source else columns
        self.checker, self._name = checker, name
        self._weight_scales: dict[str, float] = {}
        prefix = f"{name}batch 0: " if self.source else name
        self.real = checker.real_positions(first_batch(given), prefix)
        self.batch = checker.weighted(first_batch(given), self.real, self._weight_scales, prefix)

    def __len__(self) -> int:
        return rows_of(self.batch)

    @property
    def objective(self) -> Objective:
        return self.checker.objective

    @cached_property
    def labels(self) -> np.ndarray | None:
        """The class of each row, if there is one."""
        return self.checker.row_labels(self.batch)

    @cached_property
    def indivisible(self) -> bool:
        """Whether rows refer to each other, as a graph's do, so that none can be moved or left out."""
        net = self.objective.net
        if is_ragged(self.batch) or walk.mixes_rows(net):
            return True
        if not walk.may_mix_rows(net):
            return False
        functions = self.objective.user_functions(*self.checker.weights, spec(self.batch), train=False)
        return any(function.looks_up_rows() for function in functions)

    @property
    def in_memory(self) -> bool:
        """Whether it is arrays that can stay on the device, and not a source or a memory map."""
        return not self.source and not any(isinstance(a, np.memmap) for a in jax.tree.leaves(self.batch))

    def batches(self, peek: bool = False) -> Iterator[Batch]:
        """One pass, with its targets checked. Arrays are one batch. With `peek`, the pass is not used up."""
        if not self.source:
            yield self.batch
            return
        for index, batch in enumerate(self.source.peek() if peek else self.source):
            prefix = f"{self._name}batch {index}: "
            real = self.checker.real_positions(batch, prefix)
            yield self.checker.weighted(batch, real, self._weight_scales, prefix)

    def mean_weights(self, rows: RowNumbers | None = None) -> np.ndarray | None:
        """Each term's mean sample weight over these rows or all, and last a whole row's.

        None if there are no weights, or if the data is a source that may give other batches in each pass.
        """
        if self.source:
            return self._mean_weights_of_list if self.source.is_list else None
        if self.batch.sample_weight is None:
            return None
        chosen = slice(None) if rows is None or is_ragged(self.batch) else rows
        return _means(weight_totals(self.objective.terms, self.batch, self.real, chosen))

    @cached_property
    def _mean_weights_of_list(self) -> np.ndarray | None:
        totals, weighted = [], False
        for batch in self.batches():
            real = self.checker.real_positions(batch)
            totals.append(weight_totals(self.objective.terms, batch, real, slice(None)))
            weighted |= batch.sample_weight is not None
        return _means(np.stack(totals).sum(axis=0)) if weighted else None

    def require_weight(self, name: str, rows: RowNumbers | None = None) -> None:
        """Refuse arrays in which nothing counts."""
        if self.source:
            return
        chosen = slice(None) if rows is None or is_ragged(self.batch) else rows
        all_padding = any(real is not None and not real[chosen].any() for real in self.real)
        if all_padding or ((means := self.mean_weights(rows)) is not None and not means.all()):
            raise DataError(f"nothing in the {name} counts: every weight is 0 or every position is padding")

    def read_validation(self, given: Any) -> Dataset:
        """Validation data to go with this training data, in any form that `validation=` takes."""
        net, name = self.objective.net, "validation "
        needs_targets = self.batch.y is not None and bool(self.objective.terms)
        # A list is a pair [x, y] if it holds two things of which the first is not itself a batch.
        is_pair = isinstance(given, list) and len(given) == 2 and not isinstance(given[0], tuple | list)
        if not ((needs_targets and is_pair) or isinstance(given, tuple) or _is_arrays(given)):
            source = BatchSource(given, net, needs_targets, self.columns, name)
            source.require_repeatable()
            return Dataset(source, self.checker, name=name)
        batch = read_batch(net, _as_batch(given, needs_targets, name), name, self.columns)
        if batch.mask is None and self.batch.mask is not None:
            raise DataError(
                "x has a mask and the validation data has none. Pass validation=jn.Batch(x, y, mask=mask)"
            )
        validation = Dataset(batch, self.checker, self.columns, name)
        validation.require_weight("validation data")
        return validation

    def splits(self, fraction: float | None, folds: int | list[Any] | None = None) -> list[Split]:
        """One split for each fold. They ignore `seed`, so that runs with different seeds can be compared."""
        if (fraction or folds) and self.source:
            raise ValueError("a source of batches cannot be split. Pass validation=(x, y) or a second source")
        if (fraction or folds) and self.indivisible:
            raise ValueError(
                "this data cannot be split by rows, as its arrays refer to each other. Pass "
                "validation=jn.Batch(x, y, sample_weight), and weights of 0 for what each side leaves out"
            )
        splits: Iterable[Split]
        if self.source:
            return [(None, None)]
        if isinstance(folds, list):
            splits = [_checked_fold(len(self), index, fold) for index, fold in enumerate(folds)]
        elif folds:
            splits = _even_folds(len(self), folds, self.labels)
        elif fraction:
            splits = [_hold_out(len(self), fraction, self.labels)]
        else:
            splits = [(np.arange(len(self), dtype=np.int32), None)]
        for rows, held_rows in splits:
            self.require_weight("training data", rows)
            if held_rows is not None:
                self.require_weight("held-out rows", held_rows)
        return list(splits)


def _means(totals: np.ndarray) -> np.ndarray:
    sums, counts = totals.T
    return (sums / np.maximum(counts, 1)).astype(jax.dtypes.canonicalize_dtype(float))


def read_data(
    given: Batch, net: Layer, needs_targets: bool, class_weight: ClassWeight, columns: Columns
) -> Batch | BatchSource:
    """The arguments `x`, `y`, `sample_weight` and `mask`. Without `y`, `x` may be a source of batches."""
    x = given.x
    arrays = _is_arrays(x) or (isinstance(x, tuple) and all(map(_is_arrays, x)))
    iterates = callable(x) or hasattr(x, "__iter__") or hasattr(x, "__getitem__")
    if given.y is not None or arrays or not iterates:
        if given.y is None and needs_targets:
            raise TypeError(
                "y is missing. Pass targets (x itself, for an autoencoder), or a source of (x, y) batches. "
                "A loss that needs none takes the outputs alone"
            )
        return read_batch(net, given, "", columns)
    if given.mask is not None or given.sample_weight is not None:
        raise ValueError(
            "a source of batches brings its own: let it yield jn.Batch(x, y, sample_weight, mask)"
        )
    if "balanced" in jax.tree.leaves(class_weight):
        raise ValueError(
            'class_weight="balanced" needs all labels at once. For a source of batches give a dict'
        )
    return BatchSource(x, net, needs_targets, columns)


def first_batch(data: Batch | BatchSource) -> Batch:
    return data.first if isinstance(data, BatchSource) else data


def frame_columns(batch: Batch) -> Columns:
    return columns_of(batch.x, "x") + columns_of(batch.y, "y")


def _is_arrays(x: Any) -> bool:
    return hasattr(x, "shape") or isinstance(x, Mapping)


def _as_batch(given: Any, needs_targets: bool, prefix: str) -> Batch:
    """Any of the forms that users give a batch in. Where no loss needs targets, inputs alone will do."""
    needed = {"x", "y"} if needs_targets else {"x"}
    if isinstance(given, Mapping) and needed <= given.keys() <= set(Batch._fields):
        return Batch(**given)
    if isinstance(given, tuple | list) and len(needed) <= len(given) <= len(Batch._fields):
        return Batch(*given)
    if needs_targets:
        raise DataError(f"{prefix}data must be a pair (x, y) or a jn.Batch, got {type(given).__name__}")
    return Batch(given)


def read_batch(net: Layer, given: Batch, prefix: str = "", columns: Columns = ()) -> Batch:
    """NumPy arrays, with inputs that the network can take. Targets are checked by a `TargetChecker`."""
    x, mask = checked_inputs(net, given.x, given.mask, f"{prefix}x", columns)
    y, weight = (
        None if data is None else as_arrays(data, prefix + name, columns)
        for name, data in (("y", given.y), ("sample_weight", given.sample_weight))
    )
    batch = Batch(x, y, weight, mask)
    if not walk.may_mix_rows(net):
        require_equal_rows(batch, prefix)
    for name, array in labelled(weight, f"{prefix}sample_weight").items():
        refuse(
            array, name, lambda w: ~np.isfinite(w), "values must be finite. Drop the row or fill the value in"
        )
        refuse(array, name, lambda w: w < 0, "weights cannot be negative")
    return batch


def _by_class(count: int, labels: np.ndarray | None) -> tuple[RowNumbers, RowNumbers]:
    """All rows, class after class and shuffled within each, and the size of each class."""
    rows = np.random.default_rng(0).permutation(count)
    if labels is None:
        return rows, np.array([count])
    return rows[np.argsort(labels[rows], kind="stable")], np.unique(labels, return_counts=True)[1]


def rounded_shares(class_sizes: np.ndarray, fraction: float) -> np.ndarray:
    """How many rows to hold out of each class so that it is on both sides."""
    return np.minimum(np.maximum(np.round(fraction * class_sizes), 1), class_sizes - 1)


def _hold_out(count: int, fraction: float, labels: np.ndarray | None) -> Split:
    """Every class is on both sides, if that leaves about this share held out."""
    rows, sizes = _by_class(count, labels)
    quotas = rounded_shares(sizes, fraction)
    wanted = max(round(fraction * count), 1)
    if abs(quotas.sum() - wanted) > max(wanted / 4, 1):
        quotas = np.minimum(np.floor(fraction * sizes), sizes - 1)
        # The rest goes to the classes that are owed most, and among those to random ones.
        turns = np.lexsort((np.random.default_rng(0).random(len(sizes)), quotas - fraction * sizes))
        quotas[turns[(quotas < sizes - 1)[turns]][: max(wanted - int(quotas.sum()), 0)]] += 1
    held = np.arange(count) - np.repeat(np.cumsum(sizes) - sizes, sizes) < np.repeat(quotas, sizes)
    if not held.any():
        raise DataError(
            f"{count} rows are too few to hold any out, with one of each class left. Pass validation=(x, y)"
        )
    return np.sort(rows[~held]), np.sort(rows[held])


def _even_folds(count: int, parts: int, labels: np.ndarray | None) -> list[Split]:
    """Each class is dealt out evenly."""
    if parts > count:
        raise DataError(f"{count} rows are too few for {parts} folds")
    rows, fold = _by_class(count, labels)[0], np.arange(count) % parts
    return [(np.sort(rows[fold != k]), np.sort(rows[fold == k])) for k in range(parts)]


def _checked_fold(count: int, index: int, fold: Any) -> tuple[RowNumbers, RowNumbers]:
    rows, held = map(np.asarray, fold)
    for part in rows, held:
        if (
            part.ndim != 1
            or part.dtype.kind not in "iu"
            or not part.size
            or not 0 <= part.min() <= part.max() < count
        ):
            raise DataError(
                f"fold {index} must be two lists of row numbers from 0 to {count - 1}, neither empty"
            )
    if (both := np.intersect1d(rows, held)).size:
        raise DataError(
            f"fold {index} both trains on row {both[0]} and holds it out. Keep the two sides apart"
        )
    return rows, held


def resample(rows: RowNumbers, seed: int) -> RowNumbers:
    """A bootstrap sample: as many rows, drawn with replacement."""
    return np.sort(np.random.default_rng([seed, 1]).choice(rows, len(rows)))
