"""From a user's choices to a step and its compiled program."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from jaxnet.core.arrays import with_rows
from jaxnet.core.layer import Layer
from jaxnet.core.paths import flatten
from jaxnet.gradients.objective import make_objective
from jaxnet.losses.penalties import Penalty
from jaxnet.runtime.model import Model
from jaxnet.runtime.tuning import step_tuning
from jaxnet.training.data.dataset import Dataset, Rows
from jaxnet.training.data.examples import Examples
from jaxnet.training.pieces import pieces
from jaxnet.training.step.freezing import frozen_paths, with_fixed_statistics
from jaxnet.training.step.program import Layout, Traits, find_program
from jaxnet.training.step.recipe import Recipe, default_epochs
from jaxnet.training.step.step import Step

Optimizer = optax.GradientTransformation | Recipe | None
Design = Callable[[dict[str, Any]], tuple[Layer, Optimizer, Penalty | None]]
"""Gives the network, optimiser and penalty for the values of a sweep's numeric settings."""

_SHORT_EPOCH_FLOPS = 4e9  # below this, returning to Python after every epoch would show
_RECORD_BYTES = 2**22
_MOST_EPOCHS = 1024


@dataclass(frozen=True)
class Member:
    """One network to train.

    Attributes:
        settings: what the user knows it by.
        varied: those settings that reach the compiled program as numbers.
    """

    seed: int
    start: Layer | Model
    rows: Rows
    held_rows: Rows
    settings: dict[str, Any]
    varied: dict[str, float] = dataclasses.field(default_factory=dict)
    resampled: bool = False

    @property
    def net(self) -> Layer:
        return self.start.net if isinstance(self.start, Model) else self.start


class Plan:
    """The step and the program for groups of `size` members that are shaped like this one."""

    def __init__(
        self, design: Design, data: Dataset, member: Member, size: int = 1, stacked: bool = False
    ) -> None:
        self.data, self.options, self.size = data, data.options, size
        net, params, state = data.model.net, data.model.params, data.model.state
        self.batch_size = data.batch_size(member.rows)
        self.epochs = self.options.epochs or default_epochs(data.steps_per_epoch(member.rows))
        self.validates = data.held is not None or member.held_rows is not None
        self.pieces = min(self.options.accumulate, self.batch_size)
        # A user's loss may compare rows with each other, and then needs the whole batch.
        if self.pieces == 1 and data.devices is None and data.objective.is_builtin:
            self.pieces = pieces(net, params, state, data.cost, self.batch_size)
        self.layout = self._layout(member, stacked)
        self.make_step = self._step_maker(design, member)
        self.step = self.make_step(member.varied)
        batch = with_rows(data.examples.batch, -(-self.batch_size // self.pieces) * self.pieces)
        self.program = find_program(self.make_step, self.layout, params, state, self.traits(member), batch)

    def _step_maker(self, design: Design, member: Member) -> Callable[[dict[str, Any]], Step]:
        """The function lives on in the cache of programs, so it must hold on to no data and no weights."""
        o, state = self.options, self.data.model.state
        frozen = frozen_paths(o.freeze, self.data.model.params, state)
        owners = frozenset(path.rpartition("/")[0] for path in flatten(state) if path in frozen)
        scoring = {
            "loss": o.loss,
            "metrics": o.metrics,
            "backprop": o.backprop,
            "bfloat16": o.precision is not None,
        }
        parts = {"frozen": frozen, "pieces": self.pieces, "augment": o.augment}
        parts["devices"] = None if self.layout.stacked else self.data.devices
        optimizer = design(member.varied)[1]
        needs_steps = optimizer is None or isinstance(optimizer, Recipe)
        if not needs_steps and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(
                "optimizer must be one of optax's, such as optax.adam(1e-3), or a jn.Recipe; "
                f"got {optimizer!r}"
            )
        steps = self.epochs * self.data.steps_per_epoch(member.rows) if needs_steps else 0

        def make_step(varied: dict[str, Any]) -> Step:
            net, optimizer, penalty = design(varied)
            if optimizer is None or isinstance(optimizer, Recipe):
                optimizer = (optimizer or Recipe()).build(steps)
            return Step(
                make_objective(with_fixed_statistics(net, owners), penalty=penalty, **scoring),
                optimizer,
                **parts,
            )

        return make_step

    def _layout(self, member: Member, stacked: bool) -> Layout:
        data, rows, patience = self.data, member.rows, self.options.patience
        tuning = step_tuning(data.model.net, self.options.precision is not None)
        if rows is None:
            return Layout(stacked, True, False, 0, False, data.devices, tuning)
        held = (
            len(data.held)
            if isinstance(data.held, Examples)
            else 0
            if member.held_rows is None
            else len(member.held_rows)
        )
        fills = bool(len(rows) % self.batch_size or self.batch_size % self.pieces)
        whole = (
            data.in_memory and not fills and self.batch_size == len(data.examples) and not member.resampled
        )
        short = (3 * len(rows) + held) * max(data.cost.flops, data.cost.bytes * 16) < _SHORT_EPOCH_FLOPS
        epochs = _MOST_EPOCHS if data.in_memory and short and (self.validates or patience) else 0
        if epochs and patience:
            epochs = min(max(_RECORD_BYTES // (data.weight_bytes * self.size), 1), epochs)
        return Layout(stacked, fills, whole, epochs, bool(epochs and patience), data.devices, tuning)

    def traits(self, member: Member) -> Traits:
        mean_weights = (
            None
            if member.rows is None
            else self.data.examples.mean_weights(self.data.objective.terms, member.rows)
        )
        held_rows = (
            member.held_rows.astype(np.int32) if self.layout.epochs and member.held_rows is not None else None
        )
        varied = {
            name: np.asarray(value, jax.dtypes.canonicalize_dtype(float))
            for name, value in member.varied.items()
        }
        return Traits(np.asarray(member.seed, np.uint32), varied, mean_weights, held_rows)
