"""A step, compiled for some data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.core.arrays import spec, with_rows
from jaxnet.core.config import is_library_code
from jaxnet.core.paths import Tree
from jaxnet.kernel import replicas
from jaxnet.runtime.calls import Call
from jaxnet.runtime.device import on_cpu
from jaxnet.runtime.programs import Program
from jaxnet.runtime.tuning import is_brief
from jaxnet.runtime.watching import Watch
from jaxnet.training.data.batching import Batching, bears_fillers
from jaxnet.training.data.dataset import Dataset
from jaxnet.training.data.feeds import ArrayFeed, Chunk, StreamFeed
from jaxnet.training.data.streams import Source
from jaxnet.training.options import LoopOptions
from jaxnet.training.prepare import Member, traits_of
from jaxnet.training.step import program
from jaxnet.training.step.carry import Carry, Traits
from jaxnet.training.step.devices import Devices
from jaxnet.training.step.program import Layout, Log
from jaxnet.training.step.recipe import default_epochs
from jaxnet.training.step.step import BaseStep, GradientStep

_SHORT_EPOCH_FLOPS = 4e9  # below this, returning to Python after every epoch would show
_RECORD_BYTES = 2**22
_MOST_EPOCHS = 1024
_LARGE_BYTES = 2**25  # of weights, from where on the loop overwrites its carry rather than keep a copy
_BLOCK_STEPS, _BLOCK_FLOPS = 64, 1e10  # an accelerator takes steps that are shorter than a call in blocks


class Group(NamedTuple):
    """Members that train in step with each other, and their arrays as the programs take them."""

    members: Sequence[Member]
    draws: list[int]
    traits: Traits
    held_orders: Tree


class Trainer:
    """Trains members like the given one. It holds no weights, so the members of a sweep share it.

    Args:
        shapes: those of a member's first carry.
        alone: whether it may split each batch among all of the CPU's cores.

    Attributes:
        code: the step that is compiled. A sweep may replace it with one that takes its numbers as arrays.
        donates: whether each call overwrites the carry that it is given.
        one_thread: whether the other cores are busy, with pieces of its batches or with other members.
        speed: the steps a second of its latest chunk.
    """

    size = 1
    """How many members one call trains."""

    def __init__(
        self,
        step: BaseStep,
        data: Dataset,
        member: Member,
        shapes: Carry,
        options: LoopOptions,
        devices: Devices,
        alone: bool = False,
    ) -> None:
        self.data, self.shapes, self.devices, rows = data, shapes, devices, member.rows
        self.epochs = options.epochs or default_epochs(data.steps_per_epoch(rows))
        if self.epochs > 1:
            data.source.require_repeatable()
        self.validates = data.held is not None or member.held_rows is not None
        self.overall = any(term.overall for term in step.objective.terms)

        batch = data.batch_shapes(rows)
        self.batch, self.calls = batch, step.calls(shapes, batch)
        self.fingerprints = {call.name: call.require_pure() for call in self.calls}
        self.cost = step.cost(shapes, batch)
        self.code = self.step = step.suited(
            self.calls, self.cost, shapes, data.batch_size(rows), devices, alone
        )
        self.cores = self.step.cores if isinstance(self.step, GradientStep) else 1
        self.one_thread = self.cores > 1
        self.batching = Batching(
            data, rows, self.calls if isinstance(step, GradientStep) else None, self.cost, devices
        )

        self.flops = self.size * (3 * self.cost.flops * self.batching.size + 25 * shapes.weight_bytes)
        self.donates = shapes.weight_bytes * self.size >= _LARGE_BYTES
        epochs = self._epochs_in_a_chunk(member, options)
        self.layout = Layout(
            self.batching.source, self.batching.fills, epochs, bool(epochs and options.patience)
        )
        self._programs: dict[Any, Program] = {}
        self.speed = 0.0
        self._block = 1 if self.flops > _BLOCK_FLOPS else _BLOCK_STEPS
        if rows is not None and self.validates:
            self._block = min(self._block, data.steps_per_epoch(rows))

    def _epochs_in_a_chunk(self, member: Member, options: LoopOptions) -> int:
        """How many epochs' ends a chunk records, or 0 if it stops at each that is watched."""
        data, batching = self.data, self.batching
        plain = data.in_memory and data.held_in_memory and batching.width == batching.last_width
        if (
            member.rows is None
            or not plain
            or self.overall
            or self.donates
            or not (self.validates or options.patience)
        ):
            return 0
        held = len(data.held or (() if member.held_rows is None else member.held_rows))  # pyright: ignore
        if (3 * len(member.rows) + held) * max(self.cost.flops, self.cost.bytes * 16) >= _SHORT_EPOCH_FLOPS:
            return 0
        room = _RECORD_BYTES // (self.shapes.weight_bytes * self.size) if options.patience else _MOST_EPOCHS
        return min(max(room, 1), _MOST_EPOCHS)

    @property
    def validates_on_device(self) -> bool:
        """Otherwise validation goes batch by batch through the host, as `evaluate` does."""
        return self.validates and self.data.held_in_memory and not self.overall

    def group(self, members: Sequence[Member], draws: list[int] | None = None, units: Any = None) -> Group:
        """A checkpoint gives the `draws` and `units` that its run began with."""
        draws = draws or [member.draws() for member in members]
        traits = [
            traits_of(m, d, self.step, self.data, self.shapes, self.epochs, units is None)
            for m, d in zip(members, draws, strict=True)
        ]
        traits, orders = self.together(traits), None
        if self.validates_on_device:
            orders = self.together(
                [self.batching.held_orders(m.held_rows, self._scoring_calls, self.size) for m in members]
            )
        return Group(
            members, draws, traits._replace(units=self.devices.place(units)) if units else traits, orders
        )

    @cached_property
    def _scoring_calls(self) -> list[Call]:
        held = self.data.held
        batch = held.first if isinstance(held, Source) else (held or self.data.examples).batch
        params, state = (
            self.shapes[:2] if self.shapes.params else jax.eval_shape(self.step.weights, self.shapes)
        )
        return self.step.objective.calls(
            params,
            state,
            spec(batch) if self.data.held else with_rows(batch, self.batching.size),
            train=False,
        )

    def start(self, group: Group, carries: list[Carry]) -> Carry:
        return self._call(
            program.start, self.layout, False, self.together(carries, True), group.traits, None
        )[0]

    def start_shapes(self, group: Group) -> Carry:
        """Those of the carry that `start` gives."""
        first = (
            self.shapes
            if self.size == 1
            else jax.tree.map(lambda s: s.update(shape=(self.size, *s.shape)), self.shapes)
        )
        start = self.for_members(program.start)
        return jax.eval_shape(
            lambda *arrays: start((self.code, self.layout, self.devices), *arrays, None)[0],
            first,
            group.traits,
        )

    def feed(self, group: Group, step: int, in_epoch: int) -> ArrayFeed | StreamFeed:
        """The group's batches from this step on, which is the `in_epoch`-th of its epoch."""
        members = [
            (m.rows, draws, m.earlier.epochs) for m, draws in zip(group.members, group.draws, strict=True)
        ]
        return self.batching.feed(members + members[-1:] * (self.size - len(members)), step, in_epoch)

    def advance(self, carry: Carry, group: Group, chunk: Chunk) -> tuple[Carry, list[tuple[int, Log]]]:
        """Start a chunk of steps. Each call's log, with its steps, is ready later; the host is free."""
        layout = self.layout
        order, given = (
            chunk.order if self.size > 1 else chunk.order[0],
            (chunk.data, np.uint32(chunk.first % 2**32)),
        )
        ends = chunk.ends if layout.epochs or self.validates_on_device else chunk.ends[:0]
        cuts, logs = np.unique([0, *ends, chunk.steps]), []
        if on_cpu():
            bounds = np.array([len(cuts) - 1, *cuts, *[0] * (layout.epochs + 2 - len(cuts))], np.int32)
            orders, held = (group.held_orders, self._held) if layout.epochs else (None, None)
            carry, log = self._call(
                program.advance,
                layout,
                self.one_thread,
                carry,
                group.traits,
                (order, orders),
                *given,
                bounds,
                held,
            )
            return carry, [
                (chunk.steps, log),
                *([self._end_epoch(carry, group)] if len(ends) and not layout.epochs else []),
            ]
        order, at = self.devices.place(order), 0
        for cut in cuts[1:]:
            while at < cut:
                block = replace(layout, block=self._block if cut - at >= self._block else 1)
                carry, log = self._call(
                    program.advance_block, block, False, carry, group.traits, order, *given, np.int32(at)
                )
                logs.append((block.block, log))
                at += block.block
            logs += [self._end_epoch(carry, group)] if cut in ends else []
        return carry, logs

    @property
    def _held(self) -> Tree:
        return self.batching.held if self.validates_on_device else None

    def _end_epoch(self, carry: Carry, group: Group) -> tuple[int, Log]:
        rows = max(
            (order.shape[-1] for order in jax.tree.leaves(group.held_orders)), default=self.batching.size
        )
        brief = is_brief(self.cost, rows * self.size)
        return 0, self._call(
            program.record_epoch, self.layout, brief, carry, group.traits, group.held_orders, self._held
        )[1]

    def _call(self, function: Callable[..., Any], layout: Layout, one_thread: bool, *arrays: Tree) -> Any:
        if (key := (function, layout, one_thread)) not in self._programs:
            donated = (0,) if self.donates and function in (program.advance, program.advance_block) else ()
            code = self.code, layout, self.devices
            self._programs[key] = Program(
                self.for_members(function), code, one_thread, donate_argnums=donated
            )
        if function is program.advance and self.cores > 1 and replicas.can_start():
            return self._on_all_cores(self._programs[key], *jax.device_put(arrays))
        return self._programs[key](*arrays)

    def _on_all_cores(self, advance: Program, carry: Carry, traits: Traits, *rest: Tree) -> Any:
        copies = advance.copies(self.cores, carry, traits._replace(seat=np.int32(0)), *rest)
        return replicas.run_replicas(
            [lambda seat, run=run: run(carry, traits._replace(seat=seat), *rest) for run in copies]
        )

    def watch(self) -> Watch | None:
        """A watch on the user's code, in training and in validation, if there is any."""
        calls = self.calls + (
            self._scoring_calls if self.validates and not is_library_code(self.step) else []
        )
        return Watch(self.step, calls) if calls else None

    def reread(self) -> None:
        """Compile anew, since a callback has made the user's code compute something else."""
        self.fingerprints = {call.name: call.fingerprint() for call in self.calls}
        self._programs, size = {}, self.batching.size
        relied = self.layout.fills or (isinstance(self.step, GradientStep) and self.step.pieces > 1)
        if relied and not bears_fillers(
            [call for call in self.calls if call.name != "augment"], size, size + 1
        ):
            raise ValueError("a callback has made a loss or a unit mix rows. Start a new fit for that")

    # The rest is all that a sweep overrides, to train several members in each call.

    for_members = staticmethod(program.alone)

    def together(self, trees: list[Tree], weights: bool = False) -> Tree:
        """The members' arrays as the programs take them."""
        return (
            trees[0] if weights and not self.devices.mesh else self.devices.place(trees[0], weights=weights)
        )

    def by_member(self, tree: Tree) -> Tree:
        """A program's results on the host, with a first axis of members."""
        return jax.tree.map(lambda a: np.asarray(a)[None], tree)

    def carry_of(self, carry: Carry, index: int) -> Carry:
        return self.devices.hand_over(carry)
