"""Sorting the members of a sweep into groups that can share a compiled program."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxnet.runtime.device import on_cpu
from jaxnet.runtime.model import Model
from jaxnet.training.data import splitting
from jaxnet.training.data.dataset import Dataset
from jaxnet.training.options import Options
from jaxnet.training.plan import Design, Member, Plan
from jaxnet.training.sweeps import grids
from jaxnet.training.sweeps.grids import Maker

_CPU_GROUP_FLOPS = (
    4e5  # a CPU gains from stacking members only while their steps are too small to fill its vectors
)
_CPU_MEMORY = 2**32

Point = dict[str, Any]


class Job(NamedTuple):
    """A group to train, with each member's place in the results."""

    plan: Plan
    members: dict[tuple[int, ...], Member]


@dataclass
class Sweep:
    x: Any
    y: Any
    options: Options
    seeds: list[int]
    folds: int | None
    bootstrap: bool
    group_size: int | None
    jobs: list[Job] = field(default_factory=list)

    def add(self, maker: Maker, points: list[Point]) -> None:
        """Add one architecture at all points of the grid."""
        numbered = {(len(self.jobs), index): point for index, point in enumerate(points)}
        jobs = None
        if varied := grids.numeric(points):
            # A function that branches on a setting cannot take it as an array. Then each value is compiled
            # by itself, and an error that has another cause is raised again on that path.
            with contextlib.suppress(TypeError, ValueError):
                jobs = list(self._jobs(maker, numbered, varied))
        self.jobs += jobs or self._jobs(maker, numbered, [])

    def _jobs(self, maker: Maker, points: dict[Any, Point], varied: list[str]) -> Iterator[Job]:
        families: list[tuple[Point, dict[Any, Point]]] = []
        for place, point in points.items():
            fixed = {name: value for name, value in point.items() if name not in varied}
            if fixed not in [known for known, _ in families]:
                families.append((fixed, {}))
            next(family for known, family in families if known == fixed)[place] = point
        for fixed, family in families:
            data = Dataset(maker(next(iter(family.values())))[0], self.seeds[0], self.x, self.y, self.options)
            alike: dict[int, dict[Any, Member]] = {}  # folds may differ by a row
            for place, member in self._members(maker, family, varied, data):
                alike.setdefault(0 if member.rows is None else len(member.rows), {})[place] = member
            for members in alike.values():
                listed, first = list(members.items()), next(iter(members.values()))
                size = self._group_size(data, first, len(members))
                plan = Plan(_design(maker, fixed), data, first, size, stacked=size > 1)
                yield from (Job(plan, dict(listed[i : i + size])) for i in range(0, len(listed), size))

    def _members(
        self, maker: Maker, points: dict[Any, Point], varied: list[str], data: Dataset
    ) -> Iterator[tuple[Any, Member]]:
        splits = data.splits(self.folds)
        if self.bootstrap and data.stream:
            raise ValueError("bootstrap draws rows at random, so it needs arrays and not a source of batches")
        for place, point in points.items():
            start, numbers = maker(point)[0], {name: float(point[name]) for name in varied}
            for fold, (rows, held) in enumerate(splits):
                for index, seed in enumerate(self.seeds):
                    drawn = splitting.resample(rows, seed) if self.bootstrap and rows is not None else rows
                    settings = point | ({"fold": fold} if self.folds else {}) | {"seed": seed}
                    yield (
                        (*place, fold, index),
                        Member(seed, start, drawn, held, settings, numbers, self.bootstrap),
                    )

    def _group_size(self, data: Dataset, member: Member, count: int) -> int:
        """The size of the fewest equal groups that fit in memory and suit the device."""
        largest = self.group_size or room_for(data, member)
        if self.group_size is None and on_cpu() and data.devices is None and not data.stream:
            largest = min(largest, int(_CPU_GROUP_FLOPS / data.step_flops(member.rows)), math.ceil(count / 2))
        return math.ceil(count / math.ceil(count / max(largest, 1)))


def room_for(data: Dataset, member: Member) -> int:
    """How many such members can train at once in half of the device's memory."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2 * _CPU_MEMORY)
    # Old and new weights and optimiser moments, gradients, and both passes' values.
    needed = 10 * data.weight_bytes + 2 * data.cost.bytes * data.batch_size(member.rows)
    return max(1, int(limit / 2 / needed))


def _design(maker: Maker, fixed: Point) -> Design:
    if isinstance(maker.net, Model):  # the design is cached with the program, and should not hold weights
        maker = Maker(maker.net.net, maker.optimizer, maker.penalty)

    def design(varied: Point) -> Any:
        start, optimizer, penalty = maker(fixed | varied)
        return start.net if isinstance(start, Model) else start, optimizer, penalty

    return design
