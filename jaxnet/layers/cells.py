"""Cells: single steps of recurrent layers. Gates lie side by side in the weights, in PyTorch's order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import float_type, operand, sum_leading
from jaxnet.core.config import Config
from jaxnet.core.errors import require_count
from jaxnet.core.layer import Params, fold_name
from jaxnet.core.paths import Tree
from jaxnet.kernel.forms import Finish
from jaxnet.layers.dense import affine, features_of, input_gradient, weight_gradient

Vectors = Float[Array, "rows features"]
Pair = tuple[Vectors, Vectors]
Steps = Float[Array, "*positions rows features"]
Gradients = tuple[Params, Any, Vectors]
Expose = Callable[[str, Vectors], Vectors]
"""Is given each of a step's inner values by name, and returns the value to go on with."""


@dataclass(frozen=True)
class Cell(Config):
    r"""The base of your own recurrent cells. A cell is one step, and `Recurrent` runs it along sequences.

    $$h_t = \mathrm{step}(h_{t-1}, x_t)$$

    Make a frozen dataclass with `init` and `step`. The state $h$ is the output itself, of the shape
    `(rows, features)`. To carry more, let `start` return a tuple whose first item is the output. A class that
    defines `step` without `backward` gets its gradient from `jax.vjp`, even if its parent has a `backward`.

    Args:
        features: the width of the output.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Fading(jn.Cell):
        ...     def init(self, key, x):
        ...         return {"keep": jnp.array(0.5)}
        ...
        ...     def step(self, params, state, x):
        ...         return params["keep"] * state + x, None
        >>> layer, x = jn.Recurrent(Fading(1), return_sequences=True), np.array([[[8.0], [0.0], [1.0]]])
        >>> y, _ = layer.apply(*layer.init(jax.random.key(0), x), x)
        >>> print(y.ravel())
        [8. 4. 3.]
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
        """Reads one position. Every cell must define it.

        Args:
            params: the cell's parameters.
            state: the state after the position before.
            x: the input at this position, of shape `(rows, inputs)`.

        Returns:
            The next state, and a cache of whatever `backward` needs.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a step(params, state, x) method")

    def backward(self, params: Params, state: Any, x: Vectors, cache: Any, dnext: Any) -> Gradients:
        """The backward pass of one step. It is optional.

        Args:
            params: as given to `step`.
            state: as given to `step`.
            x: as given to `step`.
            cache: what `step` returned as its cache.
            dnext: the gradient of the next state.

        Returns:
            The gradients of `params`, `state` and `x`.
        """
        raise NotImplementedError

    @property
    def has_backward(self) -> bool:
        return type(self).backward is not Cell.backward


class Gated(Cell):
    """A cell whose gates have weights `w` from its input and `u` from its last output, and biases `b`.

    Its backward pass has two halves. Only `gates_backward` must go step by step, so a layer takes
    `weights_backward` for all its steps at once.
    """

    first_biases: ClassVar[tuple[float, ...]]
    inner_values: ClassVar[tuple[str, ...]] = ()

    def init(self, key: PRNGKeyArray, x: Any) -> Params:
        b = jnp.repeat(jnp.array(self.first_biases, float_type(x)), self.features)
        w = initializers.glorot(fold_name(key, "w"), (x.shape[-1], len(b)), b.dtype)
        u = initializers.glorot(fold_name(key, "u"), (self.features, len(b)), b.dtype)
        return {"w": w, "u": u, "b": b}

    def gates_backward(self, ut: Array, state: Any, cache: Any, dnext: Any) -> tuple[Any, Any]:
        """The gradients of the state and of the gates' net inputs. `ut` is the transpose of `u`."""
        raise NotImplementedError

    def weights_backward(self, params: Params, state: Any, x: Steps, dgates: Any) -> tuple[Params, Steps]:
        """The gradients of the parameters and of `x`, for one step or a stack of them."""
        return _weights_backward(params, jax.tree.leaves(state)[0], x, dgates, dgates)


def _in_halves(self: Any, params: Params, state: Any, x: Vectors, cache: Any, dnext: Any) -> Gradients:
    dstate, dgates = self.gates_backward(params["u"].T, state, cache, dnext)
    dparams, dx = self.weights_backward(params, state, x, dgates)
    return dparams, dstate, dx


def _net_input(params: Params, h: Vectors, x: Vectors) -> Vectors:
    """h u + x w + b. A step's products are small, so one is faster than two."""
    features_of(x, len(params["w"]))
    return affine(jnp.hstack([h, x]), jnp.vstack([params["u"], params["w"]]), Finish(params["b"]))


def _weights_backward(
    params: Params, h: Steps, x: Steps, dinput: Steps, dhidden: Steps
) -> tuple[Params, Steps]:
    """The gradients of the parameters and of x, from those of x w + b and of h u."""
    w, u = params["w"], params["u"]
    dw, du = weight_gradient(operand(x, w), dinput), weight_gradient(operand(h, u), dhidden)
    return {"w": dw, "u": du, "b": sum_leading(dinput)}, input_gradient(w, dinput)


def _as_it_is(name: str, value: Vectors) -> Vectors:
    return value


def _sigmoid(z: Vectors) -> Vectors:
    return (1 + jnp.tanh(z / 2)) / 2  # on a CPU, tanh costs less than exp and a division


@dataclass(frozen=True)
class RNNCell(Gated):
    """h' = tanh(x w + h u + b)."""

    first_biases = (0,)
    backward = _in_halves

    def step(self, params: Params, state: Vectors, x: Vectors) -> tuple[Vectors, Vectors]:
        h = jnp.tanh(_net_input(params, state, x))
        return h, h

    def gates_backward(
        self, ut: Array, state: Vectors, cache: Vectors, dnext: Vectors
    ) -> tuple[Vectors, Any]:
        dz = dnext * (1 - cache**2)
        return affine(dz, ut), dz


@dataclass(frozen=True)
class GRUCell(Gated):
    """h' = z h + (1 - z) n, where n = tanh(x w + b + r (h u + reset_b)) and r and z are gates."""

    first_biases = (0, 0, 0)
    inner_values = "reset_gate", "update_gate"
    backward = _in_halves

    def init(self, key: PRNGKeyArray, x: Any) -> Params:
        return super().init(key, x) | {"reset_b": jnp.zeros(self.features, float_type(x))}

    def step(
        self, params: Params, state: Vectors, x: Vectors, expose: Expose = _as_it_is
    ) -> tuple[Vectors, Any]:
        features_of(x, len(params["w"]))
        xr, xz, xn = jnp.hsplit(affine(x, params["w"], Finish(params["b"])), 3)
        hr, hz, hn = jnp.hsplit(affine(state, params["u"]), 3)
        r, z = expose("reset_gate", _sigmoid(xr + hr)), expose("update_gate", _sigmoid(xz + hz))
        hn = hn + params["reset_b"][None]
        n = jnp.tanh(xn + r * hn)
        return n + z * (state - n), (r, z, n, hn)

    def gates_backward(self, ut: Array, state: Vectors, cache: Any, dnext: Vectors) -> tuple[Vectors, Any]:
        r, z, n, hn = cache
        dn = dnext * (1 - z) * (1 - n**2)
        dr, dz = dn * hn * r * (1 - r), dnext * (state - n) * z * (1 - z)
        dinput, dhidden = jnp.hstack([dr, dz, dn]), jnp.hstack([dr, dz, dn * r])
        return dnext * z + affine(dhidden, ut), (dinput, dhidden)

    def weights_backward(self, params: Params, state: Any, x: Steps, dgates: Any) -> tuple[Params, Steps]:
        dinput, dhidden = dgates
        dparams, dx = _weights_backward(params, state, x, dinput, dhidden)
        return dparams | {"reset_b": sum_leading(dhidden)[-self.features :]}, dx


@dataclass(frozen=True)
class LSTMCell(Gated):
    """c' = f c + i g and h' = o tanh(c'), with the state (h, c). The forget gate f starts out mostly open."""

    first_biases = (0, 1, 0, 0)
    inner_values = "input_gate", "forget_gate", "output_gate", "cell"
    backward = _in_halves

    def start(self, zeros: Vectors) -> Pair:
        return zeros, zeros

    def step(self, params: Params, state: Pair, x: Vectors, expose: Expose = _as_it_is) -> tuple[Pair, Any]:
        h, c = state
        i, f, g, o = jnp.hsplit(_net_input(params, h, x), 4)
        i, f, g, o = _sigmoid(i), _sigmoid(f), jnp.tanh(g), _sigmoid(o)
        i, f, o = expose("input_gate", i), expose("forget_gate", f), expose("output_gate", o)
        c = expose("cell", f * c + i * g)
        return (o * jnp.tanh(c), c), (i, f, g, o)

    def gates_backward(self, ut: Array, state: Pair, cache: Any, dnext: Pair) -> tuple[Pair, Any]:
        (_, c), (i, f, g, o), (dh, dc) = state, cache, dnext
        squashed = jnp.tanh(f * c + i * g)
        dc = dc + dh * o * (1 - squashed**2)
        dz = [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2), dh * squashed * o * (1 - o)]
        dz = jnp.hstack(dz)
        return (affine(dz, ut), dc * f), dz
