"""Ctrl-C, and the SIGTERM that comes before a job is pre-empted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class Signals:
    """While it is entered, a signal asks training to stop. A second Ctrl-C is never put off.

    Args:
        saves: whether there is a checkpoint to save before SIGTERM takes its course.
        always_deferred: whether Ctrl-C must wait for the loop, as when other processes have to hear of it.
    """

    def __init__(self, saves: bool, always_deferred: bool) -> None:
        self.stop = threading.Event()
        self._wanted = [signal.SIGINT, signal.SIGTERM] if saves else [signal.SIGINT]
        self._deferring, self._terminated, self._previous = int(always_deferred), False, {}

    def __enter__(self) -> Self:
        for number in self._wanted if _in_main_thread() else ():
            # The user's own answer to Ctrl-C stays in force, and so does ignoring a signal.
            previous = signal.getsignal(number)
            if previous is signal.default_int_handler or (
                number == signal.SIGTERM and previous not in (None, signal.SIG_IGN)
            ):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._terminated:
            signal.raise_signal(signal.SIGTERM)

    def _handle(self, number: int, _: Any) -> None:
        again, self._terminated = self.stop.is_set(), self._terminated or number == signal.SIGTERM
        self.stop.set()
        if number == signal.SIGINT and (again or not self._deferring):
            raise KeyboardInterrupt

    @contextmanager
    def deferred(self, wanted: bool = True) -> Iterator[None]:
        """For work that an interruption would leave half done."""
        count = wanted and _in_main_thread()
        self._deferring += count
        try:
            yield
        finally:
            self._deferring -= count


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
