"""A run's training and validation data, whether in memory, on disk or from a source of batches."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxnet.core.errors import DataError
from jaxnet.core.layer import Layer
from jaxnet.gradients.objective import Batch, Objective, make_objective
from jaxnet.runtime.cost import row_cost
from jaxnet.runtime.model import Model
from jaxnet.training.data import splitting
from jaxnet.training.data.examples import Examples, examine, is_stream, read_batch, require_weight
from jaxnet.training.data.feeds import ArrayFeed, Shuffler, StreamFeed
from jaxnet.training.data.streams import Stream
from jaxnet.training.evaluate import examined, require_plain_stream
from jaxnet.training.options import Options
from jaxnet.training.step.devices import choose_devices, place

Rows = np.ndarray | None


def _initial_model(start: Layer | Model, seed: int, x: Any) -> Model:
    return start if isinstance(start, Model) else Model(start, *start.init(jax.random.key(seed), x))


def _on_disk(data: Any) -> bool:
    return any(isinstance(leaf, np.memmap) for leaf in jax.tree.leaves(data))


class Dataset:
    """Data that has been checked against one network.

    Attributes:
        examples: all training data or, for a stream, its first batch.
        model: the network with the weights that the data was checked with, those of `seed`.
    """

    def __init__(self, start: Layer | Model, seed: int, x: Any, y: Any, options: Options) -> None:
        net = start.net if isinstance(start, Model) else start
        self.objective: Objective = make_objective(net, options.loss, options.metrics)
        self.options, self.devices = options, choose_devices(options.devices)
        self.stream = Stream(x, net) if is_stream(x, y) else None
        if self.stream:
            require_plain_stream(options.mask, options.sample_weight, options.class_weight)
            if options.epochs != 1:
                self.stream.require_repeatable()
        batch = (
            self.stream.first if self.stream else read_batch(net, (x, y, options.sample_weight, options.mask))
        )
        self._origin, self.model = (start, seed), _initial_model(start, seed, batch.x)
        self.examples = examine(
            self.objective,
            self.model,
            batch,
            options.class_weight,
            self.stream.prefix(0) if self.stream else "",
        )
        self.cost = row_cost(net, self.model.params, self.model.state, batch.x)
        self.weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.model))
        self.held = (
            None
            if options.validation is None or options.fraction
            else self._read_validation(options.validation)
        )

    def initial_model(self, start: Layer | Model, seed: int) -> Model:
        known = start is self._origin[0] and seed == self._origin[1]
        return self.model if known else _initial_model(start, seed, self.examples.batch.x)

    def _read_validation(self, given: Any) -> Examples | Stream:
        net, class_weight = self.model.net, self.examples.class_weight
        # A list is a pair [x, y] if it holds two things of which the first is not itself a batch.
        pair = isinstance(given, list) and len(given) == 2 and not isinstance(given[0], tuple | list)
        if pair or isinstance(given, tuple | Mapping) or hasattr(given, "shape"):
            batch = read_batch(net, given, "validation ")
            if batch.mask is None and self.examples.batch.mask is not None:
                raise DataError(
                    "x has a mask and the validation data has none. Pass validation=jn.Batch(x, y, mask=mask)"
                )
            held = examine(self.objective, self.model, batch, class_weight, "validation ")
            require_weight(self.objective, held, np.arange(len(held)), "validation data")
            return held
        stream = Stream(given, net, "validation ")
        stream.require_repeatable()
        examine(self.objective, self.model, stream.first, class_weight, stream.prefix(0))
        return stream

    def splits(self, folds: Any = None) -> list[tuple[Rows, Rows]]:
        """The training rows and held-out rows of each fold."""
        count, labels, fraction = len(self.examples), self.examples.labels, self.options.fraction
        if self.stream:
            if fraction or folds:
                raise ValueError(
                    "a source of batches cannot be split. Pass validation=(x, y) or a second source"
                )
            return [(None, None)]
        if isinstance(folds, list):
            splits = [(np.asarray(rows), np.asarray(held)) for rows, held in folds]
        elif folds:
            splits = splitting.folds(count, folds, labels)
        else:
            splits = [
                splitting.hold_out(count, fraction, labels)
                if fraction
                else (np.arange(count, dtype=np.int32), None)
            ]
        for rows, held in splits:
            require_weight(self.objective, self.examples, rows, "training data")
            if held is not None:
                require_weight(self.objective, self.examples, held, "held-out rows")
        return list(splits)

    def batch_size(self, rows: Rows) -> int:
        return len(self.examples) if rows is None else min(self.options.batch_size or len(rows), len(rows))

    def steps_per_epoch(self, rows: Rows) -> int:
        return self._stream_length if rows is None else math.ceil(len(rows) / self.batch_size(rows))

    def step_flops(self, rows: Rows) -> float:
        """Roughly the work of one step: the forward pass, twice that backward, and the optimiser."""
        return 3 * self.cost.flops * self.batch_size(rows) + 25 * self.weight_bytes

    @cached_property
    def _stream_length(self) -> int:
        assert self.stream
        return self.stream.length()

    @property
    def streams(self) -> bool:
        """Whether any of the data comes from a source of batches."""
        return self.stream is not None or isinstance(self.held, Stream)

    @property
    def in_memory(self) -> bool:
        return not self.streams and not _on_disk((self.examples.batch, getattr(self.held, "batch", None)))

    @cached_property
    def resident(self) -> Batch | None:
        """The training data on the device, unless it is to stay where it is."""
        return (
            None if self.stream or _on_disk(self.examples.batch) else place(self.examples.batch, self.devices)
        )

    @cached_property
    def resident_held(self) -> Batch | None:
        return (
            place(self.held.batch, self.devices)
            if isinstance(self.held, Examples) and self.in_memory
            else None
        )

    def release(self) -> None:
        """Free the device's copies."""
        for name in "resident", "resident_held":
            vars(self).pop(name, None)

    def held_batches(self) -> Iterable[Batch]:
        """The data that validation reads: that of training, if rows of it are held out."""
        if isinstance(self.held, Stream):
            return examined(self.held, self.objective, self.model, self.examples.class_weight)
        return [(self.held or self.examples).batch]

    def feed(self, members: Sequence[tuple[int, Rows]], pieces: int, step: int) -> ArrayFeed | StreamFeed:
        """The batches of members with these seeds and rows, from this step on."""
        if stream := self.stream:
            class_weight = self.examples.class_weight
            return StreamFeed(
                lambda: examined(stream, self.objective, self.model, class_weight), len(members), pieces, step
            )
        size = self.batch_size(members[0][1])
        shufflers = [
            Shuffler(rows, size, math.ceil(size / pieces) * pieces, seed if self.options.shuffle else None)
            for seed, rows in members
            if rows is not None
        ]
        return ArrayFeed(self.examples.batch, self.resident, shufflers, step)
