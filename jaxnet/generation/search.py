"""How the next tokens are chosen. Each search is a pytree, so its numbers can change with no compilation."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, PRNGKeyArray

Logits = Float[Array, "rows ids"]
Ids = Integer[Array, " rows"]


class Found(NamedTuple):
    """The state of a search.

    Attributes:
        tokens: each prompt's answer so far.
        done: whether that answer is final.
        latest: the token with which each row goes on.
        beams: in beam search, the hypotheses that are running and those that have ended.
    """

    tokens: Integer[Array, "prompts capacity"]
    done: Bool[Array, " prompts"]
    latest: Ids
    beams: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    """Draws each token, or without a key takes the likeliest."""

    end: Integer[Array, " ends"]
    key: PRNGKeyArray | None
    temperature: float
    top_p: float | None
    top_k: int | None = field(metadata={"static": True})

    def start(self, rows: int, capacity: int) -> Found:
        return Found(
            jnp.zeros((rows, capacity), jnp.int32), jnp.zeros(rows, bool), jnp.zeros(rows, jnp.int32)
        )

    def choose(self, found: Found, logits: Logits, step: Array) -> tuple[Found, None]:
        if self.key is None:
            latest = logits.argmax(axis=1)
        else:
            scaled = (logits - logits.max(axis=1, keepdims=True)) / self.temperature
            latest = jax.random.categorical(jax.random.fold_in(self.key, step), self._narrowed(scaled))
        latest = latest.astype(jnp.int32)
        done = found.done | jnp.isin(latest, self.end)
        return Found(found.tokens.at[:, step].set(latest), done, latest), None

    def _narrowed(self, logits: Logits) -> Logits:
        if self.top_k is not None:
            least = jax.lax.top_k(logits, min(self.top_k, logits.shape[1]))[0][:, -1:]
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        if self.top_p is not None:
            chances = jax.nn.softmax(logits).astype(jnp.float32)
            logits = jnp.where(chances >= _least_in_nucleus(chances, self.top_p), logits, -jnp.inf)
        return logits


def _least_in_nucleus(chances: Logits, top_p: float) -> Float[Array, "rows 1"]:
    """The greatest chance such that those at or above it sum to `top_p`.

    Positive floats are ordered as their bits are, so it is found bit by bit: far sooner than by sorting.
    """

    def refine(index: Array, bits: Array) -> Array:
        higher = bits | (jnp.int32(2**29) >> index.astype(jnp.int32))
        mass = jnp.where(chances >= higher.view(jnp.float32), chances, 0).sum(axis=1, keepdims=True)
        return jnp.where(mass >= top_p, higher, bits)

    return jax.lax.fori_loop(0, 30, refine, jnp.zeros((len(chances), 1), jnp.int32)).view(jnp.float32)


class _Hypotheses(NamedTuple):
    scores: Float[Array, "prompts beams"]
    tokens: Integer[Array, "prompts beams capacity"]

    def best(self, count: int) -> tuple[_Hypotheses, Integer[Array, "prompts count"]]:
        scores, chosen = jax.lax.top_k(self.scores, count)
        return _Hypotheses(scores, jnp.take_along_axis(self.tokens, chosen[..., None], axis=1)), chosen


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BeamSearch:
    """Follows the `beams` likeliest beginnings for each prompt, which are neighbouring rows.

    An answer scores its log probability over its length to the power `length_penalty`. A prompt is done when
    it has `beams` answers, and no beginning would outscore any of them if it ended now.
    """

    end: Integer[Array, " ends"]
    max_new_tokens: int
    length_penalty: float
    beams: int = field(metadata={"static": True})

    def start(self, rows: int, capacity: int) -> Found:
        shape = rows // self.beams, self.beams
        ended = _Hypotheses(jnp.full(shape, -jnp.inf, jnp.float32), jnp.zeros((*shape, capacity), jnp.int32))
        running = ended._replace(scores=ended.scores.at[:, 0].set(0))  # at first all beams are the same
        return Found(
            ended.tokens[:, 0], jnp.zeros(shape[0], bool), jnp.zeros(rows, jnp.int32), (running, ended)
        )

    def choose(self, found: Found, logits: Logits, step: Array) -> tuple[Found, Ids]:
        """The new state, and the row that each row now continues."""
        (running, ended), prompts, ids = found.beams, len(found.done), logits.shape[1]
        totals = running.scores.reshape(-1, 1) + jax.nn.log_softmax(logits).astype(jnp.float32)
        # So many that `beams` of them go on, however many end here.
        scores, picks = jax.lax.top_k(totals.reshape(prompts, -1), min(len(self.end) + 1, ids) * self.beams)
        parents, latest = jnp.divmod(picks.astype(jnp.int32), ids)
        tokens = jnp.take_along_axis(running.tokens, parents[..., None], axis=1).at[:, :, step].set(latest)
        ends = jnp.isin(latest, self.end) | (step + 1 == self.max_new_tokens)
        running, chosen = _Hypotheses(jnp.where(ends, -jnp.inf, scores), tokens).best(self.beams)

        penalty = ((step + 1) ** self.length_penalty).astype(jnp.float32)
        counts = ends & (jnp.arange(scores.shape[1]) < self.beams)[None] & ~found.done[:, None]
        new = _Hypotheses(jnp.where(counts, scores / penalty, -jnp.inf), tokens)
        ended, _ = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), ended, new).best(self.beams)
        done = found.done | (running.scores[:, 0] / penalty <= ended.scores[:, -1])

        latest, parents = (jnp.take_along_axis(a, chosen, axis=1) for a in (latest, parents))
        rows = parents + self.beams * jnp.arange(prompts)[:, None]
        return Found(ended.tokens[:, 0], done, latest.ravel(), (running, ended)), rows.ravel()
