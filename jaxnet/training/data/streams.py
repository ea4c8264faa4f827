"""Sources of batches: anything that can be iterated again, or a function that returns an iterator."""

import itertools
from collections.abc import Iterator, Sized
from functools import cached_property
from typing import Any

from jaxnet.core.errors import DataError
from jaxnet.core.layer import Layer
from jaxnet.gradients.objective import Batch
from jaxnet.training.data.examples import read_batch


class Stream:
    """A user's source, read as checked batches, one pass after another."""

    def __init__(self, source: Any, net: Layer, name: str = "") -> None:
        self.source, self.net, self.name = source, net, name
        self._opened: Iterator[Batch] | None = None

    def __iter__(self) -> Iterator[Batch]:
        opened, self._opened = self._opened, None
        return opened or self._open()

    @cached_property
    def first(self) -> Batch:
        """The first batch, for its shapes. The next pass still starts with it."""
        rest = self._open()
        batch = next(rest)
        self._opened = itertools.chain([batch], rest)
        return batch

    def length(self) -> int:
        """The number of batches in a pass. A source that does not tell is read once to count them."""
        if isinstance(self.source, Sized) and not isinstance(self.source, Iterator):
            try:
                return len(self.source)
            except TypeError:  # a PyTorch DataLoader has the method even when its data has no length
                pass
        self.require_repeatable()
        return sum(1 for _ in self)

    def require_repeatable(self) -> None:
        if isinstance(self.source, Iterator):
            raise DataError(
                f"the {self.name}data is a generator, which is spent after one pass. "
                "Pass the function that makes it, or a list or loader that can be iterated again"
            )

    def prefix(self, index: int) -> str:
        return f"{self.name}batch {index}: "

    def _open(self) -> Iterator[Batch]:
        index = -1
        for index, batch in enumerate(self.source() if callable(self.source) else self.source):  # pyright: ignore
            yield read_batch(self.net, batch, self.prefix(index))
        if index < 0:
            raise DataError(
                f"the {self.name}data gave no batches: it is empty, or spent after an earlier pass"
            )
