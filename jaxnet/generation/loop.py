"""The two compiled programs: one reads the prompts, and the other loops over the new tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Integer

from jaxnet.core import walk
from jaxnet.core.arrays import describe, float_type
from jaxnet.core.config import Config
from jaxnet.core.errors import ShapeError
from jaxnet.core.layer import Context, Layer
from jaxnet.core.paths import Tree
from jaxnet.generation.search import BeamSearch, Found, Logits, Sampling
from jaxnet.generation.stepping import CannotStep, Newest, Stepper
from jaxnet.layers.activations import Softmax
from jaxnet.runtime.batching import take
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Program

Search = Sampling | BeamSearch


class Prompts(NamedTuple):
    """The ids to continue, with all padding at the end, and the network's other inputs by name."""

    ids: Integer[Any, "rows positions"]
    lengths: Integer[Any, " rows"]
    others: dict[str, Tree]
    masks: dict[str, Tree]


class DecodingState(NamedTuple):
    """What changes from token to token.

    Attributes:
        kept: what the layers keep, by path, or the ids so far if the whole text is run for each token.
        broken: whether the latest logits had a NaN.
    """

    step: Integer[Array, ""]
    found: Found
    kept: Tree
    broken: Bool[Array, ""]


def _start(search: Search, kept: Tree, rows: int, capacity: int) -> DecodingState:
    return DecodingState(jnp.int32(0), search.start(rows, capacity), kept, jnp.bool_(False))


@dataclass(frozen=True)
class Decoding(Config):
    """Generation with one network, for texts of up to `capacity` tokens.

    Attributes:
        into: the name of the input that is continued, or None if the network has just one.
    """

    net: Layer
    into: str | None
    capacity: int

    def run(
        self, model: Model, prompts: Prompts, search: Search, stops: Sequence[int]
    ) -> Iterator[DecodingState]:
        """The progress at these numbers of new tokens, or more often. Each is valid until the next comes."""
        arrays = jax.device_put((model.params, model.state))
        try:
            progress, fixed = Program(Decoding.begin, self)(arrays, prompts, search)
        except ShapeError:  # from a unit that refuses padding; any other fault will show itself again
            progress = fixed = None
        if progress is None:
            yield from self._run_without_padding(model, prompts, search, stops[-1])
            return
        advance = Program(Decoding.advance, self, donate_argnums=0)
        rest = jax.device_put(prompts._replace(ids=None))  # so one loop serves prompts of all widths
        for until in stops:
            if until > 1:  # the first token came with the prompts
                progress = advance(progress, arrays, rest, search, fixed, until)
            yield progress

    def begin(self, arrays: Tree, prompts: Prompts, search: Search) -> tuple[DecodingState, Tree]:
        """Read the prompts and choose the first tokens. Also gives the values that stay fixed."""
        stepper = Stepper(prompts.lengths, self.capacity)
        try:
            x, mask = self._inputs(Newest(prompts.ids), prompts.others), self._inputs(None, prompts.masks)
            output, kept = stepper.output(self.net, arrays, x, mask), stepper.kept
        except CannotStep:
            kept = jnp.pad(prompts.ids, [(0, 0), (0, self.capacity - prompts.ids.shape[1])])
            output = self._from_scratch(arrays, prompts._replace(ids=kept))
        start = _start(search, kept, len(prompts.ids), self.capacity)
        return self.chosen(start, output, search), stepper.fixed

    def advance(
        self, progress: DecodingState, arrays: Tree, prompts: Prompts, search: Search, fixed: Tree, until: int
    ) -> DecodingState:
        """Go on until there are this many new tokens, or every text has ended. `prompts.ids` is not read."""

        def step(progress: DecodingState) -> DecodingState:
            lengths, latest = prompts.lengths + progress.step, progress.found.latest
            if isinstance(progress.kept, dict):
                stepper = Stepper(lengths, self.capacity, progress.kept, fixed)
                x = self._inputs(Newest(latest[:, None]), dict.fromkeys(prompts.others))
                output, kept = stepper.output(self.net, arrays, x, None), stepper.kept
            else:
                kept = progress.kept.at[jnp.arange(len(latest)), lengths - 1].set(latest)
                output = self._from_scratch(arrays, prompts._replace(ids=kept, lengths=lengths))
            return self.chosen(progress._replace(kept=kept), output, search)

        return jax.lax.while_loop(
            lambda p: (p.step < until) & ~p.found.done.all() & ~p.broken, step, progress
        )

    def _run_without_padding(
        self, model: Model, prompts: Prompts, search: Search, steps: int
    ) -> Iterator[DecodingState]:
        ids = np.pad(prompts.ids, [(0, 0), (0, self.capacity - prompts.ids.shape[1])])
        progress, choose = _start(search, ids, len(ids), self.capacity), Program(Decoding.chosen, self)
        for step in range(steps):
            ids, lengths = np.array(progress.kept), prompts.lengths + step
            if step:
                ids[np.arange(len(ids)), lengths - 1] = progress.found.latest
            output = self._outputs_without_padding(model, prompts._replace(ids=ids, lengths=lengths))
            progress = choose(progress._replace(kept=ids), output, search)
            yield progress

    def _outputs_without_padding(self, model: Model, texts: Prompts) -> np.ndarray:
        """What `_from_scratch` gives, for a network that refuses padding. Each length compiles a program."""
        outputs = {}
        for length in np.unique(texts.lengths):
            ids, _, others, masks = take(texts, rows := np.flatnonzero(texts.lengths == length))
            y = model(self._inputs(ids[:, :length], others), mask=self._inputs(None, masks))
            y = y[:, -1] if getattr(y, "ndim", 0) == 3 else y
            _require_logits(y)
            outputs.update(zip(rows, y, strict=True))
        return np.stack([outputs[row] for row in range(len(outputs))])

    def _inputs(self, continued: Any, others: dict[str, Tree]) -> Tree:
        return continued if self.into is None else others | {self.into: continued}

    def _from_scratch(self, arrays: Tree, texts: Prompts) -> Array:
        """The output at the end of each text, from the whole network on the whole text."""
        real = jnp.arange(self.capacity)[None] < texts.lengths[:, None]
        ctx = Context(mask=self._inputs(real, texts.masks))
        done = self.net.run(arrays[0], arrays[1], self._inputs(texts.ids, texts.others), ctx)
        if getattr(done.y, "ndim", 0) != 3:
            return done.y
        real = jnp.ones(done.y.shape[:2], bool) if done.mask is None else done.mask
        return done.y[jnp.arange(len(real)), real.cumsum(axis=1).argmax(axis=1)]

    def chosen(self, progress: DecodingState, output: Any, search: Search) -> DecodingState:
        logits = self._logits(output)
        found, rows = search.choose(progress.found, logits, progress.step)
        kept = progress.kept if rows is None else jax.tree.map(lambda a: a[rows], progress.kept)
        return DecodingState(progress.step + 1, found, kept, jnp.isnan(logits).any())

    def _logits(self, output: Any) -> Logits:
        _require_logits(output)
        _, last = next(walk.lineage(self.net), ("", None))
        return (jnp.log(output) if isinstance(last, Softmax) else output).astype(float_type(output))


def _require_logits(output: Any) -> None:
    if getattr(output, "ndim", 0) != 2:
        raise ShapeError(
            f"generate expected one output, with a logit for each id, got {describe(output)}. "
            "Choose the node with jn.cut"
        )
