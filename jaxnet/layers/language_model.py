"""A graph that knows its special tokens."""

from dataclasses import KW_ONLY, dataclass

from jaxnet.core.graph import Graph


@dataclass(frozen=True, repr=False)
class LanguageModel(Graph):
    """An ordinary graph, with the defaults for `generate` that a published model comes with.

    Attributes:
        start: the id with which a decoder begins.
        end: the ids that end a text.
        max_length: the most positions that the model was made for.
    """

    _: KW_ONLY
    start: int | None = None
    end: tuple[int, ...] = ()
    max_length: int | None = None
