"""Limiting how often some work beside training is repeated."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE = 0.03


class Throttle:
    """Makes the work due so seldom that it takes 3% of the time, and at most once in `shortest` seconds."""

    def __init__(self, shortest: float = 0) -> None:
        self._shortest, self._next_time = shortest, 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_time

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._next_time = started + max(self._shortest, (time.monotonic() - started) / _SHARE)
