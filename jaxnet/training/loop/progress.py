"""The progress bar."""

import sys
import threading
from typing import Any


class Progress:
    """Counts epochs over all members. It shows only on a terminal or in a notebook."""

    def __init__(self, wanted: bool) -> None:
        self.shown = wanted and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar: Any = None
        self._lock = threading.Lock()

    def expect(self, epochs: int) -> None:
        if self.shown:
            from tqdm import tqdm

            style = "{l_bar}{bar}| {n:.1f}/{total} epochs [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(total=epochs, bar_format=style, dynamic_ncols=True)

    def advance(self, epochs: float, note: str) -> None:
        if self.shown:
            with self._lock:
                self._bar.set_postfix_str(note, refresh=False)
                self._bar.update(min(epochs, self._bar.total - self._bar.n))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
