"""Direct convolution on the CPU's kernel, which reads windows in place, with no im2col copy and no padding.

Near an edge, some of a window's taps fall on padding. Along each axis, neighbouring positions for which the
same taps fall inside the array form a run. Each combination of one run from every axis is a loop nest. A
padded 3 by 3 window gives nine: four corners, four edges, and the interior, which does most of the work.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from jaxnet.kernel.forms import Form, Shape, strides_of
from jaxnet.kernel.plan import Axis, LoopNest
from jaxnet.layers.lowering.patches import W, X, solve
from jaxnet.layers.windows import Grid


class _Run(NamedTuple):
    """Positions along one spatial axis that use the same taps, as a loop over each.

    Starts and strides are given for x, w and y, and count steps along that axis.
    """

    starts: tuple[int, int, int]
    positions: Axis
    taps: Axis


@dataclass(frozen=True)
class Convolution(Form):
    """y = x * w, without a bias. `inputs` and `outputs` are the channels of one group."""

    grid: Grid
    rows: int
    groups: int
    inputs: int
    outputs: int

    @property
    def shapes(self) -> tuple[Shape, ...]:
        grid, features = self.grid, self.groups * self.outputs
        x = self.rows, *grid.inputs, self.groups * self.inputs
        return x, (*grid.window, self.inputs, features), (self.rows, *grid.outputs, features)

    @property
    def products(self) -> int:
        return self.rows * math.prod(self.grid.outputs) * math.prod(self.shapes[W])

    def plain(self, result: int, first: Array, second: Array) -> Array:
        return solve(self.grid, self.groups, result, first, second)

    def loop_nests(self, result: int) -> list[LoopNest]:
        x, w, y = map(strides_of, self.shapes)
        common = (
            Axis(self.rows, (x[0], 0, y[0])),
            Axis(self.groups, (self.inputs, self.outputs, self.outputs)),
            Axis(self.inputs, (1, w[-2], 0)),
            Axis(self.outputs, (0, 1, 1)),
        )
        units = np.array([x[1:-1], w[:-2], y[1:-1]]).T  # each spatial axis's strides in x, w and y
        runs_on = _input_runs if result == X else _output_runs
        loop_nests = []
        for runs in itertools.product(*(runs_on(self.grid, axis) for axis in range(len(units)))):
            starts = (units * [run.starts for run in runs]).sum(0)
            pairs = zip(runs, units, strict=True)
            axes = (
                Axis(size, tuple((unit * steps).tolist())) for run, unit in pairs for size, steps in run[1:]
            )
            loop_nests.append(LoopNest(tuple(starts.tolist()), (*common, *axes), accumulates=result == W))
        if result == W:  # the nests accumulate into w, so a nest with an empty sum zeroes it first
            size = math.prod(self.shapes[W])
            loop_nests.insert(0, LoopNest((0, 0, 0), (Axis(size, (0, 1, 1)), Axis(0, (1, 0, 1)))))
        return loop_nests


def _output_runs(grid: Grid, axis: int) -> list[_Run]:
    """The runs of output positions along an axis, for computing y or the gradient of w."""
    stride, dilation, before = grid.stride[axis], grid.dilation[axis], grid.pads[axis][0]
    corners = np.arange(grid.outputs[axis]) * stride - before
    reaches = np.arange(grid.window[axis]) * dilation
    return [
        _Run(
            (int(corners[first]) + tap * dilation, tap, first),
            Axis(count, (stride, 0, 1)),
            Axis(taps, (dilation, 1, 0)),
        )
        for first, count, tap, taps in _runs_with_same_taps(
            reaches, -corners, grid.inputs[axis] - 1 - corners
        )
    ]


def _input_runs(grid: Grid, axis: int) -> list[_Run]:
    """The runs of input positions along an axis, for computing the gradient of x.

    Only inputs that are a whole stride apart meet the same taps, so each phase has its own runs.
    """
    stride, dilation, before = grid.stride[axis], grid.dilation[axis], grid.pads[axis][0]
    shared, all_reaches, runs = math.gcd(stride, dilation), np.arange(grid.window[axis]) * dilation, []
    for phase in range(min(stride, grid.inputs[axis])):
        padded = np.arange(phase, grid.inputs[axis], stride) + before
        reaches = all_reaches[(phase + before - all_reaches) % stride == 0]
        for first, count, skipped, taps in _runs_with_same_taps(
            reaches, padded - (grid.outputs[axis] - 1) * stride, padded
        ):
            place, reach = int(padded[first]), int(reaches[skipped]) if taps else 0
            axes = Axis(count, (stride, 0, 1)), Axis(taps, (0, stride // shared, -dilation // shared))
            runs.append(_Run((place - before, reach // dilation, (place - reach) // stride), *axes))
    return runs


def _runs_with_same_taps(
    reaches: np.ndarray, low: np.ndarray, high: np.ndarray
) -> list[tuple[int, int, int, int]]:
    """Group neighbouring positions that have the same valid taps.

    Args:
        reaches: each tap's offset in the window, in ascending order.
        low, high: for each position, the smallest and the largest offset that is valid.

    Returns:
        Each run's first position and length, and its first tap and number of taps.
    """
    starts, ends = np.searchsorted(reaches, low), np.searchsorted(reaches, high, "right")
    firsts = np.flatnonzero(np.diff(starts, prepend=-1) | np.diff(ends, prepend=-1))
    found = firsts, np.diff(firsts, append=len(starts)), starts[firsts], (ends - starts)[firsts]
    return [*zip(*(column.tolist() for column in found), strict=True)]
