"""Cells: single steps of recurrent layers. Gates lie side by side in the weights, in PyTorch's order."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import float_type, sum_leading, trailing
from jaxnet.core.errors import require_count
from jaxnet.core.layer import Config, Params, fold_name
from jaxnet.core.paths import Tree
from jaxnet.layers.dense import affine, features_of, input_gradient, weight_gradient

Vectors = Float[Array, "rows features"]


@dataclass(frozen=True)
class Cell(Config):
    """One step of a recurrent layer. Its state is the output itself, or a tuple that starts with the output.

    Subclasses are frozen dataclasses that need `init` and `step`. Without a `backward` beside `step`, it is
    derived by `jax.vjp`.
    """

    features: int

    def __init_subclass__(cls) -> None:
        # An inherited backward would be the gradient of the parent's step, not of this one.
        if "step" in vars(cls) and "backward" not in vars(cls):
            cls.backward = Cell.backward

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(type(self).__name__, features=self.features)

    def init(self, key: PRNGKeyArray, x: Any) -> Params:
        """New parameters for steps on inputs like `x`, of shape (rows, inputs)."""
        raise NotImplementedError(f"{type(self).__name__} needs an init(key, x) method")

    def start(self, zeros: Vectors) -> Tree:
        """The state before the first step, given zeros in the shape of the output."""
        return zeros

    def step(self, params: Params, state: Any, x: Vectors) -> tuple[Any, Any]:
        """The next state, and a cache of whatever `backward` needs."""
        raise NotImplementedError(f"{type(self).__name__} needs a step(params, state, x) method")

    def backward(
        self, params: Params, state: Any, x: Vectors, cache: Any, dnext: Any
    ) -> tuple[Params, Any, Vectors]:
        """The gradients of the three arguments of `step`, from that of the next state."""
        return jax.vjp(lambda *arguments: self.step(*arguments)[0], params, state, x)[1](dnext)

    @property
    def has_backward(self) -> bool:
        return type(self).backward is not Cell.backward


class _Gated(Cell):
    """A cell with weights `w` from its input and `u` from its last output, and biases `b`, for each gate."""

    biases: ClassVar[tuple[float, ...]]

    def init(self, key: PRNGKeyArray, x: Any) -> Params:
        b = jnp.repeat(jnp.array(self.biases, float_type(x)), self.features)
        sources = {"w": features_of(x), "u": self.features}
        return {
            n: initializers.glorot(fold_name(key, n), (size, len(b)), b.dtype) for n, size in sources.items()
        } | {"b": b}

    def _from_input(self, params, x):
        features_of(x, len(params["w"]))
        return affine(x, params["w"], params["b"])

    def _back(self, params, h, x, dz, dhidden):
        dparams = {"w": weight_gradient(x, dz), "u": weight_gradient(h, dhidden), "b": sum_leading(dz)}
        return dparams, input_gradient(params["u"], dhidden), input_gradient(params["w"], dz)


@dataclass(frozen=True)
class RNNCell(_Gated):
    biases = (0,)

    def step(self, params, state, x):
        h = jnp.tanh(self._from_input(params, x) + affine(state, params["u"]))
        return h, h

    def backward(self, params, state, x, cache, dnext):
        dz = dnext * (1 - cache**2)
        return self._back(params, state, x, dz, dz)


@dataclass(frozen=True)
class GRUCell(_Gated):
    biases = (0, 0, 0)

    def init(self, key, x):
        return super().init(key, x) | {"candidate_b": jnp.zeros(self.features, float_type(x))}

    def step(self, params, state, x):
        xr, xz, xn = jnp.split(self._from_input(params, x), 3, -1)
        hr, hz, hn = jnp.split(affine(state, params["u"]), 3, -1)
        r, z, hn = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz), hn + trailing(params["candidate_b"], hn)
        n = jnp.tanh(xn + r * hn)
        return n + z * (state - n), (r, z, n, hn)

    def backward(self, params, state, x, cache, dnext):
        r, z, n, hn = cache
        dn = dnext * (1 - z) * (1 - n**2)
        dr, dz = dn * hn * r * (1 - r), dnext * (state - n) * z * (1 - z)
        dparams, dh, dx = self._back(params, state, x, jnp.hstack([dr, dz, dn]), jnp.hstack([dr, dz, dn * r]))
        return dparams | {"candidate_b": sum_leading(dn * r)}, dh + dnext * z, dx


@dataclass(frozen=True)
class LSTMCell(_Gated):
    biases = (0, 1, 0, 0)

    def start(self, zeros):
        return zeros, zeros

    def step(self, params, state, x):
        h, c = state
        i, f, g, o = jnp.split(self._from_input(params, x) + affine(h, params["u"]), 4, -1)
        i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
        c = f * c + i * g
        return (o * jnp.tanh(c), c), (i, f, g, o, jnp.tanh(c))

    def backward(self, params, state, x, cache, dnext):
        (h, c), (i, f, g, o, t), (dh, dc) = state, cache, dnext
        dc = dc + dh * o * (1 - t**2)
        dz = jnp.hstack(
            [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2), dh * t * o * (1 - o)]
        )
        dparams, dh, dx = self._back(params, h, x, dz, dz)
        return dparams, (dh, dc * f), dx
