"""The optimiser that `fit` uses when it is given none.

It takes its steps in standardised units, without changing the network. A layer `y = x w + b` with inputs of
some `mean` and `scale`, and outputs of some `shift` and `spread`, equals one with weights `w'` and `b'` on
standardised inputs, for standardised outputs:

    w = w' spread / scale        b = b' spread + shift - mean w

The weights stay `w` and `b` throughout. Only the optimiser is shown `w'` and `b'`, and their gradients.
`scaling.py` measures the four vectors.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxnet.core import paths
from jaxnet.core.arrays import on_host, trailing
from jaxnet.core.config import Config
from jaxnet.core.layer import Params
from jaxnet.layers.low_rank import ADAPTER

Scaling = dict[str, dict[str, Any]]
"""For the path of each such `w`: those four vectors; whether it is `fresh`; and the `loss`'s size."""

NEUTRAL = {"mean": 0, "scale": 1, "shift": 0, "spread": 1, "fresh": 0, "loss": 1}

_RATE = 0.004
_WARM_UP = 0.2
_FEWEST_EPOCHS = 10
_FEWEST_STEPS = 3000
# A trained network's rate falls with its size, from the usual one at 300,000 weights to 3e-5 at 40 million.
_TUNING_WEIGHTS, _LOWEST_RATE, _NEW_PART_RATE = 3e5, 3e-5, 1e-3


@dataclass(frozen=True)
class Recipe(Config):
    r"""The optimiser that `fit` uses by default: AdamW, with a rate that rises and then falls.

    When a share $t$ of the steps is done, the rate is `learning_rate` times

    $$5t \quad \text{for } t < 0.2, \qquad \frac{1}{2} + \frac{1}{2} \cos \frac{\pi (t - 0.2)}{0.8}
    \quad \text{after that.}$$

    **The data's units do not matter to it.** `fit` measures what reaches each first `Dense`, `Conv` or
    recurrent layer, and the targets of a last `Dense` or `Conv` if the loss compares outputs with them
    directly. Where those are far from 0 and 1, it rescales the first weights and takes its steps in
    standardised units. The network stays the one that you gave, and the history is in your units. The data
    is measured after `augment`, and a source of batches on its first two million values.

    **A large trained model gets a gentler recipe,** if you give `fit` no optimiser. Above 300,000 weights the
    rate falls in proportion, down to 3e-5. Parts that are still new, such as a replaced head or adapters, get
    at least 1e-3, and batch normalisation keeps the statistics that it has learned.

    Args:
        learning_rate: the peak of the rate, or a dict of them by path: `{"*": 1e-4, "head": 1e-3}`.
            Of several patterns the narrowest holds, and an array that none matches gets the default.
        weight_decay: shrinks weights by this times the rate in each step; biases and scales are left alone.
        keeps_statistics: whether batch normalisation that has been trained keeps its running statistics.

    Examples:
        Prices that rise by 1,000 a year, with no scaling of either:

        >>> years = np.arange(2000.0, 2021.0)[:, None]
        >>> prices = 1000 * (years - 2000) + 50_000
        >>> recipe = jn.Recipe(learning_rate=0.05, weight_decay=0)
        >>> run = jn.fit(jn.Dense(1), years, prices, loss=jn.losses.mean_squared_error, optimizer=recipe)
        >>> round(run.model.params["w"].item())
        1000
    """

    learning_rate: Any = _RATE
    weight_decay: float = 0.05
    keeps_statistics: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.learning_rate, Mapping):
            object.__setattr__(self, "learning_rate", [*self.learning_rate.items()])
        super().__post_init__()
        by_path = isinstance(self.learning_rate, tuple)
        for rate in dict(self.learning_rate).values() if by_path else [self.learning_rate]:
            _require_size("learning_rate", rate)
        _require_size("weight_decay", self.weight_decay)

    def build(self, steps: Any, before: Any = 0) -> optax.GradientTransformation:
        """The recipe as an optax optimiser, for a loop of your own. It does not measure the data.

        Args:
            steps: the length of the run.
            before: how many steps its state has counted already, in an earlier run.
        """
        by_path = isinstance(self.learning_rate, tuple)
        peak = 1 if by_path else self.learning_rate

        def rate(step: Int[Array, ""]) -> Float[Array, ""]:
            return peak * _share_of_peak(step - before, steps)

        adamw = optax.adamw(rate, weight_decay=self.weight_decay, mask=paths.weights)  # pyright: ignore
        return optax.chain(adamw, optax.stateless(self._at_their_rates)) if by_path else adamw

    def rate(self, step: Any, steps: Any, before: Any = 0) -> Float[Array, ""]:
        """The learning rate after `step` steps, with `steps` and `before` as in `build`.

        With rates by path it is that of `"*"`. The others keep their proportion to it.
        """
        peak = self.learning_rate
        peak = dict(peak).get("*", _RATE) if isinstance(peak, tuple) else peak
        return peak * _share_of_peak(step - before, steps)

    def _at_their_rates(self, updates: Any, _: Any) -> Any:
        flat = paths.flatten(updates)
        matches = [(paths.matching(pattern, flat), rate) for pattern, rate in self.learning_rate]
        rates = {path: rate for found, rate in sorted(matches, key=lambda m: -len(m[0])) for path in found}
        return paths.fill(updates, {path: update * rates.get(path, _RATE) for path, update in flat.items()})


def _share_of_peak(step: Any, steps: Any) -> Float[Array, ""]:
    done = jnp.minimum((step + 0.5) / (steps * 1.0), 1)
    falling = (1 + jnp.cos(jnp.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2
    return jnp.where(done < _WARM_UP, done / _WARM_UP, falling)


def _require_size(name: str, value: Any) -> None:
    """In a sweep the value may be an array, which cannot be checked."""
    if isinstance(value, int | float) and not 0 <= value < math.inf:
        raise ValueError(f"Recipe: {name} must be 0 or more, got {value}")


def suited_recipe(params: Params, shapes: Params) -> Recipe:
    """The recipe for going on from these weights. At the usual rate a large network forgets them.

    Args:
        shapes: those of all parameters, of which some may still have to be drawn.
    """
    arrays = paths.flatten(params)
    rate = max(_RATE * _TUNING_WEIGHTS / max(sum(a.size for a in arrays.values()), 1), _LOWEST_RATE)
    if rate >= _RATE:
        return Recipe()
    small = {path: on_host(a) for path, a in arrays.items() if a.size <= 2**20}
    if not any(np.ptp(a) for a in small.values() if a.ndim == 1):  # biases and scales are as they began
        return Recipe()
    adapters = {path for path in arrays if path.rpartition("/")[2] in ADAPTER}
    # A node with an array of zeros is new, unless that is an adapter's: the weights beside it are trained.
    zeros = {path for path, a in small.items() if not a.any()} - adapters
    new = {path.rpartition("/")[0] or path for path in zeros} | adapters
    new |= paths.flatten(shapes).keys() - arrays.keys()
    rates = {"*": rate} | dict.fromkeys(sorted(new), max(rate, _NEW_PART_RATE))
    # A batch's own statistics would change a large trained network's features at once.
    return Recipe(rates, keeps_statistics=True)


def default_epochs(steps_per_epoch: int) -> int:
    """Enough passes for large data, and enough steps for small data."""
    return max(_FEWEST_EPOCHS, math.ceil(_FEWEST_STEPS / steps_per_epoch))


def _each(change: Callable[..., tuple[Array, Any]], scaling: Scaling, tree: Any) -> Params:
    """The tree with `change(w, b, mean, spread / scale, layer)` in place of each measured `w` and its `b`."""
    flat = paths.flatten(tree)
    for path, layer in scaling.items():
        w, bias = flat[path], path[:-1] + "b"
        mean, scale = (trailing(layer[name][:, None], w) for name in ("mean", "scale"))
        # A frozen bias has a stand-in of another shape.
        b = flat[bias] if bias in flat and flat[bias].shape == w.shape[-1:] else None
        new_w, new_b = change(w, b, mean, trailing(layer["spread"], w) / scale, layer)
        flat[path] = new_w.astype(w.dtype)
        if b is not None:
            flat[bias] = new_b.astype(b.dtype)
    return paths.fill(tree, flat)


def _applied(w: Array, b: Any, mean: Array, factor: Array, layer: Any) -> tuple[Array, Any]:
    """The change of `w` and `b` for this change of `w'` and `b'`."""
    w = w * factor
    return w, b if b is None else b * layer["spread"] - (mean * w).reshape(-1, w.shape[-1]).sum(axis=0)


def _gradient(dw: Array, db: Any, mean: Array, factor: Array, layer: Any) -> tuple[Array, Any]:
    """The backward pass of `_applied`."""
    if db is None:
        return dw * factor, None
    return (dw - mean * trailing(db, dw)) * factor, db * layer["spread"]


def rescaled(scaling: Scaling, params: Params) -> Params:
    """First weights, which were drawn for numbers near 1, as they suit the data."""

    def change(w: Array, b: Any, mean: Array, factor: Array, layer: Any) -> tuple[Array, Any]:
        new_w, new_b = _applied(w, b, mean, factor, layer)
        new_b = None if b is None else jnp.where(layer["fresh"], new_b + layer["shift"], b)
        return jnp.where(layer["fresh"], new_w, w), new_b

    return _each(change, scaling, params)


def standardized(optimizer: optax.GradientTransformation, scaling: Scaling) -> optax.GradientTransformation:
    """The optimiser, at work on `w'` and `b'`. Its weight decay must leave biases alone."""
    if not scaling:
        return optimizer
    # Adam ignores the size of the loss, unless gradients drown in its epsilon or their squares overflow.
    size = jnp.prod(jnp.stack([layer["loss"] for layer in scaling.values()]))

    def update(updates: Any, state: optax.OptState, params: Any = None) -> tuple[Any, optax.OptState]:
        grads = _each(_gradient, scaling, optax.tree.scale(1 / size, updates))
        standard = _each(lambda w, b, _, factor, __: (w / factor, b), scaling, params)
        updates, state = optimizer.update(optax.tree.cast_like(grads, params), state, standard)
        return _each(_applied, scaling, updates), state

    return optax.GradientTransformation(optimizer.init, update)
