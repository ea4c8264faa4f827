"""`generate`."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Integer, PRNGKeyArray

from jaxnet.core import walk
from jaxnet.core.errors import DataError, require_count
from jaxnet.core.layer import unwrap
from jaxnet.generation.loop import DecodingState, Search
from jaxnet.generation.prompts import prepare
from jaxnet.generation.search import BeamSearch, Sampling
from jaxnet.layers.normalization import LayerNorm, RMSNorm
from jaxnet.runtime.model import Model


def generate(
    model: Model,
    x: Any,
    *,
    max_new_tokens: int,
    mask: Any = None,
    temperature: float = 0.0,
    key: PRNGKeyArray | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    beams: int = 1,
    length_penalty: float = 1.0,
    end: int | Iterable[int] | None = None,
    start: int | None = None,
    into: str | None = None,
    stream: Callable[[Integer[np.ndarray, " rows"]], Any] | None = None,
) -> Integer[np.ndarray, "rows max_new_tokens"]:
    r"""Continue rows of ids with a language model, one token at a time.

    The model takes ids of shape `(rows, positions)` and gives logits $z$ for the next id, at every position
    or at the last alone. By default the likeliest token is taken each time. With a temperature $T$ it is
    drawn from $\mathrm{softmax}(z / T)$, and with `beams` the likeliest whole text is searched for. A
    pretrained model brings its own start and end tokens and greatest length; its `generation_config.json`
    sets nothing else.

    Each new token costs one position: attention keeps its keys and values, recurrent layers keep their state,
    and an encoder runs once. If any other layer mixes the generated positions, as a convolution does, the
    whole text is run again for each token. Prompts are padded to a power of two, so that few lengths compile.

    Args:
        model: a `Model` that ends in logits or in a `Softmax`.
        x: the prompts, as ids of shape `(rows, positions)`. For an encoder-decoder, the inputs other than the
            one to generate.
        max_new_tokens: how many ids to add to each row.
        mask: true at the prompts' real positions. Padding may lie anywhere.
        temperature: $T$. At 0 nothing is drawn.
        key: for the draws, if there is a temperature.
        top_k: draw among this many likeliest tokens only.
        top_p: draw among the fewest likeliest tokens whose probabilities reach this sum.
        beams: the number of beginnings that beam search follows for each prompt.
        length_penalty: beam search divides a text's log probability by its length to this power.
        end: the id or ids that end a text, and then fill the rest of its row. By default those of a
            pretrained model; `()` for none.
        start: the id with which a decoder begins. By default that of a pretrained model.
        into: the name of the input to continue, if `x` has all of several.
        stream: a function that gets each row's next id, of shape `(rows,)`, as soon as it is chosen.

    Returns:
        The new ids without the prompt, of shape `(rows, max_new_tokens)`.

    Examples:
        This model counts: after each id its highest logit is that of the next, and after 4 comes 0.

        >>> model = jn.Model(jn.Embedding(5, 5), {"w": jnp.roll(jnp.eye(5), 1, axis=1)}, {})
        >>> jn.generate(model, [[0, 1], [2, 3]], max_new_tokens=4).tolist()
        [[2, 3, 4, 0], [4, 0, 1, 2]]
        >>> jn.generate(model, [[0, 1]], max_new_tokens=4, end=3).tolist()
        [[2, 3, 3, 3]]
    """
    if not isinstance(model, Model):
        raise TypeError(f"generate takes a Model such as run.model, got {type(model).__name__}")
    require_count("generate", max_new_tokens=max_new_tokens, beams=beams)
    if isinstance(next(walk.lineage(model.net), ("", None))[1], LayerNorm | RMSNorm):
        raise ValueError(
            "generate: the model ends in a norm, not in logits. It needs a language model's head"
        )
    known = unwrap(model.net)
    end = getattr(known, "end", ()) if end is None else end
    ends: Any = np.array([*end] if isinstance(end, Iterable) else [end], np.int32)
    search: Search = _sampling(ends, temperature, key, top_k, top_p)
    if beams > 1:
        if temperature or stream:
            raise ValueError(
                "generate: beam search neither draws nor streams. Leave out temperature= and stream="
            )
        search = BeamSearch(ends, max_new_tokens, float(length_penalty), beams)
    start = getattr(known, "start", None) if start is None else start
    decoding, prompts = prepare(model, x, mask, into, start, max_new_tokens)
    prompts = jax.tree.map(lambda rows: np.repeat(rows, beams, axis=0), prompts)

    stops, tokens = range(1, max_new_tokens + 1) if stream else [max_new_tokens], np.zeros(0, np.int32)
    for progress in decoding.run(model, prompts, search, stops):
        tokens = _answers(progress, ends, max_new_tokens)
        if stream:
            stream(tokens[:, int(progress.step) - 1])
        if np.array(progress.found.done).all():
            break
    return tokens


def _sampling(ends: Any, temperature: float, key: Any, top_k: int | None, top_p: float | None) -> Sampling:
    if not 0 <= temperature < np.inf or not (top_p is None or 0 < top_p <= 1):
        raise ValueError(
            f"generate: expected temperature >= 0 and 0 < top_p <= 1, got {temperature} and {top_p}"
        )
    if top_k is not None:
        require_count("generate", top_k=top_k)
    if (top_k or top_p) and not temperature:
        raise ValueError("generate: top_k and top_p limit what is drawn, so pass temperature= and key= too")
    if temperature and key is None:
        raise ValueError("generate: with a temperature it draws random numbers: pass key=jax.random.key(...)")
    return Sampling(
        ends, key if temperature else None, float(temperature), None if top_p == 1 else top_p, top_k
    )


def _answers(progress: DecodingState, ends: np.ndarray, length: int) -> Integer[np.ndarray, "rows length"]:
    """The first new tokens, with each row's end token in every place after it."""
    if progress.broken:
        raise DataError(
            f"generate: the logits for new token {int(progress.step)} are NaN. Check the weights, and "
            "that the model has no more logits than its embedding has ids"
        )
    tokens = np.array(progress.found.tokens)[:, :length]
    ended = np.isin(tokens, ends)
    last = np.take_along_axis(tokens, ended.argmax(axis=1)[:, None], axis=1)
    return np.where(ended.cumsum(axis=1) > 0, last, tokens)
