"""Values by step, in bounded memory: when there are too many, neighbours are averaged."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxnet.core.arrays import appended, read_only

MOST_ENTRIES = 100_000
STEP = "step"

Values = Float[np.ndarray, "names members steps"]


class StepSeries:
    """Named values of each step, for some members. What it holds does not depend on how they were added.

    Each entry is the mean of `stride` steps, which doubles whenever `MOST_ENTRIES` would be passed.

    Args:
        start: how many steps came before the first that it is given.
    """

    def __init__(self, members: int, start: int = 0) -> None:
        self._names: list[str] = []
        self._start, self._stride, self._count = start, 1, 0
        self._entries = np.zeros((0, members, 0), np.float32)
        self._waiting = self._entries  # the steps that do not yet fill an entry

    def add(self, values: Mapping[str, Float[np.ndarray, "members steps"]]) -> None:
        """Add the next steps. A name has the value NaN in the steps that do not give it."""
        if new_names := [name for name in values if name not in self._names]:
            self._names += new_names
            self._entries = _with_more_names(self._entries, len(new_names))
            self._waiting = _with_more_names(self._waiting, len(new_names))
        absent = np.broadcast_to(np.float32(np.nan), next(iter(values.values())).shape)
        waiting = np.stack([values.get(name, absent) for name in self._names])
        if self._waiting.size:
            waiting = np.concatenate([self._waiting, waiting], axis=-1)
        while waiting.size:
            if self._count == MOST_ENTRIES:
                self._entries = _pair_means(self._entries[..., :MOST_ENTRIES])
                self._count, self._stride = MOST_ENTRIES // 2, 2 * self._stride
            count = min(waiting.shape[-1] // self._stride, MOST_ENTRIES - self._count)
            if not count:
                break
            means, waiting = np.split(waiting, [count * self._stride], axis=-1)
            while means.shape[-1] > count:
                means = _pair_means(means)
            self._entries = appended(self._entries, self._count, means)
            self._count += count
        self._waiting = waiting.copy()

    def of(self, member: int, steps: int) -> dict[str, np.ndarray]:
        """One member's entries up to this step, as read-only arrays. `STEP` has the last step of each."""
        count, rest = divmod(max(steps - self._start, 0), self._stride)
        values = self._entries[:, member, :count]
        if rest and count == self._count:  # the latest steps make a shorter entry
            values = np.hstack([values, _mean(self._waiting[:, member, :rest])])
        ends = _last_steps(self._start, self._stride, values.shape[1], steps)
        return dict(zip(self._names, read_only(values), strict=True)) | {STEP: ends}

    def unfinished(self) -> dict[str, Any]:
        """What `restored` needs, beside each member's entries."""
        return {
            "names": self._names,
            "start": self._start,
            "stride": self._stride,
            "count": self._count,
            "waiting": self._waiting,
        }

    @classmethod
    def restored(cls, members: Sequence[Mapping[str, np.ndarray]], unfinished: dict[str, Any]) -> StepSeries:
        series = cls(len(members), unfinished["start"])
        series._names, series._stride = unfinished["names"], unfinished["stride"]
        series._count, series._waiting = unfinished["count"], unfinished["waiting"]
        shape = len(series._names), len(members), series._count
        series._entries = np.full(shape, np.nan, series._waiting.dtype)
        for index, name in enumerate(series._names):
            for member, entries in enumerate(members):
                own = entries[name][: series._count]  # one that stopped early has fewer
                series._entries[index, member, : len(own)] = own
        return series


def _with_more_names(values: Values, count: int) -> Values:
    return np.concatenate([values, np.full((count, *values.shape[1:]), np.nan, values.dtype)])


def _pair_means(values: Values) -> Values:
    """The mean of each two neighbours or, if one of them is NaN, the other."""
    first, second = values[..., ::2], values[..., 1::2]
    with np.errstate(all="ignore"):
        means = (first + second) / 2
    missing = np.isnan(means)
    return np.where(missing, np.fmax(first, second), means) if missing.any() else means


def _mean(values: Float[np.ndarray, "names steps"]) -> Float[np.ndarray, "names 1"]:
    with np.errstate(all="ignore"):
        counts = (~np.isnan(values)).sum(axis=1, keepdims=True, dtype=values.dtype)
        return np.nansum(values, axis=1, keepdims=True) / counts


@functools.lru_cache(1)  # so that the members of a sweep share one array
def _last_steps(start: int, stride: int, count: int, steps: int) -> np.ndarray:
    return read_only(np.minimum(start + stride * np.arange(1, count + 1), steps))
