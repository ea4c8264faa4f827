"""Cells: single steps of recurrent layers. Gates lie side by side in the weights, in PyTorch's order."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import einsum, float_type, operand
from jaxnet.core.config import Config
from jaxnet.core.errors import require_count
from jaxnet.core.layer import Params, fold_name
from jaxnet.core.paths import Tree
from jaxnet.layers.dense import affine, features_of, input_gradient
from jaxnet.runtime.device import on_cpu

Vectors = Float[Array, "rows features"]
Pair = tuple[Vectors, Vectors]
Gradients = tuple[Params, Any, Vectors]


@dataclass(frozen=True)
class Cell(Config):
    """One step of a recurrent layer. Its state is the output itself, or a tuple that starts with the output.

    Subclasses are frozen dataclasses that need `init` and `step`. Without a `backward` beside `step`, the
    layer's backward pass is derived by `jax.vjp`.
    """

    features: int

    _follows: ClassVar = {"backward": ("step",)}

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

    def backward(self, params: Params, state: Any, x: Vectors, cache: Any, dnext: Any) -> Gradients:
        """The gradients of the three arguments of `step`, from that of the next state."""
        raise NotImplementedError

    @property
    def has_backward(self) -> bool:
        return type(self).backward is not Cell.backward


class _Gated(Cell):
    """A cell whose gates have weights `w` from its input and `u` from its last output, and biases `b`."""

    first_biases: ClassVar[tuple[float, ...]]

    def init(self, key: PRNGKeyArray, x: Any) -> Params:
        b = jnp.repeat(jnp.array(self.first_biases, float_type(x)), self.features)
        w = initializers.glorot(fold_name(key, "w"), (x.shape[-1], len(b)), b.dtype)
        u = initializers.glorot(fold_name(key, "u"), (self.features, len(b)), b.dtype)
        return {"w": w, "u": u, "b": b}


def _net_input(params: Params, h: Vectors, x: Vectors) -> Vectors:
    """h u + x w + b. A step's products are small, so one is faster than two."""
    features_of(x, len(params["w"]))
    return _product(jnp.hstack([h, x]), jnp.vstack([params["u"], params["w"]])) + params["b"][None]


def _net_input_backward(params: Params, h: Vectors, x: Vectors, dz: Vectors) -> Gradients:
    dweights, db = _affine_gradients(operand(jnp.hstack([h, x]), params["w"]), dz)
    du, dw = jnp.split(dweights, [h.shape[1]])
    return {"w": dw, "u": du, "b": db}, input_gradient(params["u"], dz), input_gradient(params["w"], dz)


def _product(x: Vectors, w: Float[Array, "inputs outputs"]) -> Vectors:
    """x w. XLA leaves a product of middling size to one core, unless it comes as a batch of two."""
    rows = x.shape[0]
    if not (on_cpu(rows) and rows >= 32 and rows % 2 == 0 and 2**21 <= rows * w.size < 2**23):
        return affine(x, w)
    return einsum("hni,hio->hno", x.reshape(2, -1, len(w)), jnp.stack([w, w])).reshape(len(x), -1)


def _affine_gradients(x: Vectors, dy: Vectors) -> tuple[Array, Array]:
    """The gradients of the weights and the bias in one product: a bias weighs an input that is always 1."""
    inputs = jnp.hstack([x, jnp.ones_like(x[:, :1])])
    # Folded into the product, the transposition would select a slower kernel.
    both = affine(jax.lax.optimization_barrier(inputs.T), dy)
    return both[:-1], both[-1]


def _sigmoid(z: Vectors) -> Vectors:
    return (1 + jnp.tanh(z / 2)) / 2  # on a CPU, tanh costs less than exp and a division


@dataclass(frozen=True)
class RNNCell(_Gated):
    """h' = tanh(x w + h u + b)."""

    first_biases = (0,)

    def step(self, params: Params, state: Vectors, x: Vectors) -> tuple[Vectors, Vectors]:
        h = jnp.tanh(_net_input(params, state, x))
        return h, h

    def backward(
        self, params: Params, state: Vectors, x: Vectors, cache: Vectors, dnext: Vectors
    ) -> Gradients:
        return _net_input_backward(params, state, x, dnext * (1 - cache**2))


@dataclass(frozen=True)
class GRUCell(_Gated):
    """h' = z h + (1 - z) n, where n = tanh(x w + b + r (h u + reset_b)) and r and z are gates."""

    first_biases = (0, 0, 0)

    def init(self, key: PRNGKeyArray, x: Any) -> Params:
        return super().init(key, x) | {"reset_b": jnp.zeros(self.features, float_type(x))}

    def step(self, params: Params, state: Vectors, x: Vectors) -> tuple[Vectors, Any]:
        features_of(x, len(params["w"]))
        xr, xz, xn = jnp.hsplit(affine(x, params["w"], params["b"]), 3)
        hr, hz, hn = jnp.hsplit(_product(state, params["u"]), 3)
        r, z, hn = _sigmoid(xr + hr), _sigmoid(xz + hz), hn + params["reset_b"][None]
        n = jnp.tanh(xn + r * hn)
        return n + z * (state - n), (r, z, n, hn)

    def backward(self, params: Params, state: Vectors, x: Vectors, cache: Any, dnext: Vectors) -> Gradients:
        r, z, n, hn = cache
        dn = dnext * (1 - z) * (1 - n**2)
        dr, dz = dn * hn * r * (1 - r), dnext * (state - n) * z * (1 - z)
        dinput, dhidden = jnp.hstack([dr, dz, dn]), jnp.hstack([dr, dz, dn * r])
        dw, db = _affine_gradients(operand(x, params["w"]), dinput)
        du, dhidden_b = _affine_gradients(operand(state, params["u"]), dhidden)
        dparams = {"w": dw, "u": du, "b": db, "reset_b": dhidden_b[-self.features :]}
        return dparams, dnext * z + input_gradient(params["u"], dhidden), input_gradient(params["w"], dinput)


@dataclass(frozen=True)
class LSTMCell(_Gated):
    """c' = f c + i g and h' = o tanh(c'), with the state (h, c). The forget gate f starts out mostly open."""

    first_biases = (0, 1, 0, 0)

    def start(self, zeros: Vectors) -> Pair:
        return zeros, zeros

    def step(self, params: Params, state: Pair, x: Vectors) -> tuple[Pair, Any]:
        h, c = state
        i, f, g, o = jnp.hsplit(_net_input(params, h, x), 4)
        i, f, g, o = _sigmoid(i), _sigmoid(f), jnp.tanh(g), _sigmoid(o)
        c = f * c + i * g
        return (o * jnp.tanh(c), c), (i, f, g, o)

    def backward(self, params: Params, state: Pair, x: Vectors, cache: Any, dnext: Pair) -> Gradients:
        (h, c), (i, f, g, o), (dh, dc) = state, cache, dnext
        squashed = jnp.tanh(f * c + i * g)
        dc = dc + dh * o * (1 - squashed**2)
        dz = [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2), dh * squashed * o * (1 - o)]
        dparams, dh, dx = _net_input_backward(params, h, x, jnp.hstack(dz))
        return dparams, (dh, dc * f), dx
