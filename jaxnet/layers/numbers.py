"""Features for the columns of a table."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import float_type, sum_leading, trailing
from jaxnet.core.errors import require_count
from jaxnet.core.layer import Context, Layer, Params, State, fold_name
from jaxnet.layers.dense import features_of

Values = Float[Array, "... features"]

_PACE = 5  # a scale learns this many times faster than a weight, so that useless columns fade early


@dataclass(frozen=True)
class NumberEmbedding(Layer):
    """Gives n numbers of about unit size as (1 + waves) n features, with a learned scale for each number.

    The features are the numbers themselves, and then waves of them with learned frequencies and phases, from
    which a network builds steps and bumps far more easily. A wave is made of parabolas, 4t(1 - 2|t|) for t
    from -1/2 to 1/2, which is close to a sine and much cheaper.
    """

    waves: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("NumberEmbedding", minimum=0, waves=self.waves)

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        numbers, dtype = features_of(x), float_type(x)
        params = {"scale": jnp.zeros(numbers, dtype)}
        for name, std in (("frequency", 0.25), ("phase", 1.0)) if self.waves else ():
            params[name] = initializers.Normal(std)(fold_name(key, name), (self.waves * numbers,), dtype)
        return params, {}

    def forward(self, params: Params, state: State, x: Values, ctx: Context) -> tuple[Values, State, Any]:
        features_of(x, len(params["scale"]))
        features = x = x.astype(float_type(x))
        t = None
        if self.waves:
            turns = jnp.tile(x, self.waves) * trailing(params["frequency"], x) + trailing(params["phase"], x)
            t = turns - jax.lax.stop_gradient(jnp.round(turns))
            features = jnp.concatenate([x, 4 * t * (1 - 2 * jnp.abs(t))], axis=-1)
        return features * self._scales(params, x), state, (x, t, features)

    def backward(self, params: Params, cache: Any, dy: Values) -> tuple[Params, Values]:
        x, t, features = cache

        def by_number(d: Values) -> Values:
            return d.reshape(*d.shape[:-1], -1, x.shape[-1]).sum(axis=-2)

        dparams = {"scale": _PACE * by_number(sum_leading(dy * features))}
        dx, dwaves = jnp.split(dy * self._scales(params, x), [x.shape[-1]], axis=-1)
        if self.waves:
            dturns = dwaves * (4 - 16 * jnp.abs(t))
            dparams["frequency"] = sum_leading(dturns * jnp.tile(x, self.waves))
            dparams["phase"] = sum_leading(dturns)
            dx += by_number(dturns * trailing(params["frequency"], x))
        return dparams, dx

    def _scales(self, params: Params, x: Values) -> Values:
        return trailing(jnp.tile(1 + _PACE * params["scale"], 1 + self.waves), x)
