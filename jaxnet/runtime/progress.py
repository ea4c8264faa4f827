"""The progress bar."""

import sys
import threading
from typing import Any, Self


class ProgressBar:
    """Counts epochs, from any thread, while it is entered. It shows only on a terminal or in a notebook."""

    def __init__(self, epochs: int, wanted: bool) -> None:
        self.shown = wanted and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._epochs, self._lock = epochs, threading.Lock()
        self._bar: Any = None

    def __enter__(self) -> Self:
        if self.shown:
            from tqdm import tqdm

            style = "{l_bar}{bar}| {n:.1f}/{total} epochs [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(total=self._epochs, bar_format=style, dynamic_ncols=True)
        return self

    def __exit__(self, *_: Any) -> None:
        if self.shown:
            self._bar.close()

    def advance(self, epochs: float, note: str) -> None:
        with self._lock:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(min(epochs, self._bar.total - self._bar.n))
