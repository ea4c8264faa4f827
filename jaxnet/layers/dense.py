"""Fully and partly connected layers."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxnet import initializers
from jaxnet.core.arrays import describe, einsum, filled, float_type, operand, sum_leading, trailing
from jaxnet.core.config import NOT_COMPILED
from jaxnet.core.errors import ShapeError, require_count
from jaxnet.core.layer import Context, Initializer, Layer, Params, State


def features_of(x: Any, expected: int | None = None) -> int:
    """The size of the last axis of a batch, which must be `expected` if that is given."""
    if getattr(x, "ndim", 0) < 2:
        mend = ". Use x[None] for one row, or x[:, None] for one feature" if hasattr(x, "ndim") else ""
        raise ShapeError(f"expected one array of shape (rows, ..., features), got {describe(x)}{mend}")
    if expected is not None and x.shape[-1] != expected:
        raise ShapeError(f"expected {expected} features on the last axis, got shape {x.shape}")
    return x.shape[-1]


def affine(
    x: Float[Array, "... inputs"],
    w: Float[Array, "inputs outputs"],
    b: Float[Array, " outputs"] | None = None,
) -> Float[Array, "... outputs"]:
    """x w + b, as one matrix product whatever the leading axes."""
    y = einsum("ni,io->no", x.reshape(-1, w.shape[0]), w).reshape(*x.shape[:-1], w.shape[1])
    return y if b is None else y + trailing(b, y)


def weight_gradient(
    x: Float[Array, "... inputs"], dy: Float[Array, "... outputs"]
) -> Float[Array, "inputs outputs"]:
    """The gradient of `w` in `affine`: each input times each output's gradient, summed over rows."""
    return einsum("ni,no->io", x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1]))


def input_gradient(
    w: Float[Array, "inputs outputs"], dy: Float[Array, "... outputs"]
) -> Float[Array, "... inputs"]:
    """The gradient of `x` in `affine`: the gradients downstream, weighted by the connections to them."""
    return einsum("no,io->ni", dy.reshape(-1, w.shape[1]), w).reshape(*dy.shape[:-1], w.shape[0])


@dataclass(frozen=True)
class Dense(Layer):
    """y = x w + b over the last axis, with `w` of shape (inputs, features).

    Attributes:
        connections: an (inputs, features) array of 0 and 1 for a partly connected layer.
    """

    features: int
    bias: bool = True
    connections: Any = field(default=None, repr=False)
    initializer: Initializer | None = field(default=None, repr=False, metadata=NOT_COMPILED)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("Dense", features=self.features)
        if not isinstance(self.bias, bool):
            raise ValueError(
                f"Dense takes its number of outputs only, and infers its inputs; got bias={self.bias!r}"
            )
        if self.connections is not None:
            object.__setattr__(self, "connections", _as_rows(self.connections, self.features))

    def init(self, key: PRNGKeyArray, x: Any) -> tuple[Params, State]:
        inputs = features_of(x, self.connections and len(self.connections))
        w = (self.initializer or initializers.glorot)(key, (inputs, self.features), float_type(x))
        return {"w": self._connected(w)} | ({"b": filled(self.features, 0, w.dtype)} if self.bias else {}), {}

    def forward(
        self, params: Params, state: State, x: Float[Array, "... inputs"], ctx: Context
    ) -> tuple[Float[Array, "... features"], State, Array]:
        features_of(x, params["w"].shape[0])
        x = operand(x, params["w"])
        return affine(x, self._connected(params["w"]), params["b"] if self.bias else None), state, x

    def backward(
        self, params: Params, cache: Array, dy: Float[Array, "... features"]
    ) -> tuple[Params, Float[Array, "... inputs"]]:
        dparams = {"w": self._connected(weight_gradient(cache, dy))} | (
            {"b": sum_leading(dy)} if self.bias else {}
        )
        return dparams, input_gradient(self._connected(params["w"]), dy)

    @property
    def input_weights(self) -> tuple[str, ...]:
        return ("",)

    def _connected(self, w: Float[Array, "inputs features"]) -> Float[Array, "inputs features"]:
        return w if self.connections is None else jnp.where(_as_matrix(self.connections), w, 0)


def _as_rows(connections: Any, features: int) -> tuple[str, ...]:
    """Connections as strings such as "0110", one for each input: unlike an array, they hash."""
    matrix = np.asarray(connections)
    if matrix.dtype.kind == "U":
        matrix = _as_matrix(connections)
    if matrix.ndim != 2 or matrix.shape[1] != features or not np.isin(matrix, (0, 1)).all():
        raise ValueError(
            f"Dense: connections must be 0 or 1 with shape (inputs, {features}), got shape {matrix.shape}"
        )
    return tuple(row.tobytes().decode() for row in matrix.astype(np.uint8) + ord("0"))


def _as_matrix(rows: tuple[str, ...]) -> Bool[np.ndarray, "inputs features"]:
    return np.frombuffer("".join(rows).encode(), np.uint8).reshape(len(rows), -1) == ord("1")
