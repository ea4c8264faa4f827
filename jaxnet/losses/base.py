"""The loss protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxnet.core.arrays import float_type, floats, leading
from jaxnet.core.layer import Config
from jaxnet.core.paths import Tree
from jaxnet.core.targets import aligned

Outputs = Float[Array, "*rows outputs"]
Values = Float[Array, "*rows"]


class Loss(Config):
    """One value for each example. Subclasses are frozen dataclasses, and need only `forward`.

    `0.5 * loss` is a loss too, for weighing several outputs against each other.
    """

    def __init_subclass__(cls) -> None:
        # An inherited backward would be the gradient of the parent's function, not of this one.
        if "forward" in vars(cls) and "backward" not in vars(cls):
            cls.backward = Loss.backward

    def __call__(self, outputs: Any, targets: Any) -> Values:
        outputs = jnp.asarray(outputs)
        return self.forward(outputs.astype(float_type(outputs)), jnp.asarray(targets))

    def forward(self, outputs: Any, targets: Any) -> Values:
        raise NotImplementedError(f"{type(self).__name__} needs a forward(outputs, targets) method")

    def backward(self, outputs: Any, targets: Any, dvalues: Values) -> Any:
        """The gradient of the outputs, from that of the values."""
        return floats(jax.vjp(lambda outputs: self.forward(outputs, targets), outputs)[1](dvalues)[0])

    def invalid(self, targets: np.ndarray, shape: tuple[int, ...]) -> tuple[Callable[[Any], Any], str] | None:
        """For outputs of this shape: a function that marks impossible targets, and what they should be."""
        return None

    def labels(self, targets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        """The class of each example, if this loss has classes."""
        return None

    def classes(self, shape: tuple[int, ...]) -> Sequence[int]:
        """The values that `labels` can take."""
        return ()

    def __rmul__(self, factor: float) -> "Scaled":
        return Scaled(self, factor)

    __mul__ = __rmul__


@dataclass(frozen=True)
class Scaled(Loss):
    loss: Loss
    factor: float

    def forward(self, outputs: Tree, targets: Tree) -> Values:
        return self.factor * self.loss.forward(outputs, targets)

    def backward(self, outputs: Tree, targets: Tree, dvalues: Values) -> Tree:
        return self.loss.backward(outputs, targets, self.factor * dvalues)


def unscaled(loss: Loss) -> Loss:
    return unscaled(loss.loss) if isinstance(loss, Scaled) else loss


@dataclass(frozen=True)
class Custom(Loss):
    """A user's function of `(outputs, targets)`."""

    function: Callable[[Tree, Tree], Values]

    def forward(self, outputs: Tree, targets: Tree) -> Values:
        return self.function(outputs, targets)


class Elementwise(Loss):
    """The mean, over the last axis, of a function of each output and its target."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "value" in vars(cls) and "slope" not in vars(cls):
            cls.backward = Loss.backward

    def value(self, outputs: Outputs, targets: Outputs) -> Outputs:
        raise NotImplementedError

    def slope(self, outputs: Outputs, targets: Outputs) -> Outputs:
        raise NotImplementedError

    def share(self, outputs: Outputs) -> float:
        """The weight of each output in its example's value."""
        return 1 / outputs.shape[-1] if outputs.ndim > 1 else 1

    def forward(self, outputs: Outputs, targets: Any) -> Values:
        values = self.value(outputs, aligned(targets, outputs.shape).astype(outputs.dtype))
        return values.sum(axis=-1) * self.share(outputs) if outputs.ndim > 1 else values

    def backward(self, outputs: Outputs, targets: Any, dvalues: Values) -> Outputs:
        slopes = self.slope(outputs, aligned(targets, outputs.shape).astype(outputs.dtype))
        return slopes * leading(dvalues * self.share(outputs), outputs)
