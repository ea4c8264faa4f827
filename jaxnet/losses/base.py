"""The loss protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxnet.core.arrays import as_jax, float_type, floats, leading
from jaxnet.core.config import Config, is_users, required, takes_two
from jaxnet.core.context import LAST_STEP, Weight
from jaxnet.core.layer import Layer
from jaxnet.core.paths import Tree
from jaxnet.core.targets import aligned

Outputs = Float[Array, "*rows outputs"]
Values = Float[Array, "*rows"]


class Loss(Config):
    """The base of losses: a function of `(outputs, targets)` that gives one value for each example.

    `fit` takes the mean of those values, with any sample weights and without padding. A loss reduces the
    last axis, so outputs of `(rows, n)` give `(rows,)`, and `(rows, positions, n)` give `(rows, positions)`.
    `0.5 * loss` is a loss too, for weighing several outputs against each other.

    Any plain function serves as a loss. Subclass `Loss`, as a frozen dataclass with a `forward`, to give it
    settings or a backward pass of its own.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Pinball(jn.losses.Loss):
        ...     quantile: float
        ...
        ...     def forward(self, outputs, targets):
        ...         error = targets - outputs
        ...         return jnp.maximum(self.quantile * error, (self.quantile - 1) * error).mean(-1)
        >>> print(Pinball(0.75)([[0.0], [8.0]], [[4.0], [4.0]]))
        [3. 1.]
    """

    _follows: ClassVar = {"backward": ("forward",)}

    def __call__(self, outputs: Any, targets: Any = None) -> Values:
        """The value for each example. Lists and NumPy arrays are converted first."""
        return self.forward(jax.tree.map(lambda y: y.astype(float_type(y)), as_jax(outputs)), as_jax(targets))

    def forward(self, outputs: Any, targets: Any) -> Values:
        """The value for each example, from JAX arrays. Every loss must define it."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(outputs, targets) method")

    def backward(self, outputs: Any, targets: Any, dvalues: Values) -> Any:
        """The gradient of the outputs, from the gradient `dvalues` of each example's value.

        Unless a subclass writes one, it comes from `jax.vjp`.
        """
        values, pull = jax.vjp(lambda outputs: self.forward(outputs, targets), outputs)
        return floats(pull(dvalues if values.ndim else dvalues.sum())[0])

    @property
    def needs_targets(self) -> bool:
        """Whether `fit` must be given a `y` for this loss."""
        return True

    def at(self, step: Any) -> Loss:
        """The loss at a step of training."""
        return self

    def invalid(self, targets: np.ndarray, shape: tuple[int, ...]) -> tuple[Callable[[Any], Any], str] | None:
        """For outputs of this shape: a function that marks impossible targets, and what they should be."""
        return None

    def labels(self, targets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        """The class of each example, if this loss has classes."""
        return None

    def classes(self, shape: tuple[int, ...]) -> Sequence[int]:
        """The values that `labels` can take."""
        return ()

    def __rmul__(self, factor: float) -> Scaled:
        return Scaled(self, factor)

    __mul__ = __rmul__


@dataclass(frozen=True)
class Scaled(Loss):
    """A loss times a number or a schedule."""

    loss: Loss
    factor: Weight

    def forward(self, outputs: Tree, targets: Tree) -> Values:
        return self._factor(LAST_STEP) * self.loss.forward(outputs, targets)

    def backward(self, outputs: Tree, targets: Tree, dvalues: Values) -> Tree:
        return self.loss.backward(outputs, targets, self._factor(LAST_STEP) * dvalues)

    @property
    def needs_targets(self) -> bool:
        return self.loss.needs_targets

    def at(self, step: Any) -> Loss:
        return Scaled(self.loss.at(step), self._factor(step))

    def _factor(self, step: Any) -> Any:
        return self.factor(step) if callable(self.factor) else self.factor


def weighted(loss: Callable[..., Values], weight: Weight) -> Loss:
    r"""A loss times a weight that may change as training goes on.

    $$L'(t) = w(t) \, L$$

    Outside training a schedule stands at its end, so that validation losses compare between epochs.

    Args:
        loss: any loss, your own function too.
        weight: a number, or a function of the step $t$ such as `optax.linear_schedule(...)`.

    Examples:
        >>> loss = jn.losses.weighted(jn.losses.absolute_error, optax.linear_schedule(0.0, 1.0, 8))
        >>> print(loss.at(2)([[4.0]], [[0.0]]), loss([[4.0]], [[0.0]]))
        [1.] [4.]
    """
    return Scaled(as_loss(loss), weight)


def unscaled(loss: Loss) -> Loss:
    return unscaled(loss.loss) if isinstance(loss, Scaled) else loss


@dataclass(frozen=True)
class Custom(Loss):
    """A user's function of `(outputs, targets)`, or of the outputs alone."""

    function: Callable[..., Values]

    def forward(self, outputs: Tree, targets: Tree) -> Values:
        given = self.needs_targets or (targets is not None and takes_two(self.function))
        return self.function(outputs, targets) if given else self.function(outputs)

    @property
    def needs_targets(self) -> bool:
        return isinstance(self.function, Loss) or len(required(self.function)) != 1


def as_loss(loss: Any) -> Loss:
    if isinstance(loss, type | Layer) or not callable(loss):
        raise TypeError(f"loss must be a function such as jn.losses.cross_entropy, got {loss!r}")
    return loss if isinstance(loss, Loss) and not is_users(loss, "__call__") else Custom(cast(Any, loss))


def rise_around_targets(loss: Loss, outputs: np.ndarray, distance: Any, targets: np.ndarray) -> float:
    """How much a loss rises this far from targets equal to these outputs, or 0 if it is not lowest at them.

    It is lowest there if outputs are in the targets' own units, and not, say, logits or logarithms.
    """
    try:
        at, *around = (
            float(np.mean(loss.forward(jnp.asarray(outputs + side * distance), jnp.asarray(targets))))
            for side in (0, -1, 1)
        )
    except Exception:  # the user's loss may take nothing but the real data
        return 0
    return sum(around) / 2 - at if np.isfinite(around).all() and at < min(around) else 0


class Elementwise(Loss):
    """The mean, over the last axis, of a function of each output and its target."""

    _follows: ClassVar = Loss._follows | {"slope": ("value",)}

    def value(self, outputs: Outputs, targets: Outputs) -> Outputs:
        raise NotImplementedError

    def slope(self, outputs: Outputs, targets: Outputs) -> Outputs:
        return jax.grad(lambda outputs: self.value(outputs, targets).sum())(outputs)

    def share(self, outputs: Outputs) -> float:
        """The weight of each output in its example's value."""
        return 1 / outputs.shape[-1] if outputs.ndim > 1 else 1

    def forward(self, outputs: Outputs, targets: Any) -> Values:
        values = self.value(outputs, aligned(targets, outputs.shape).astype(outputs.dtype))
        return (values.sum(axis=-1) if outputs.ndim > 1 else values) * self.share(outputs)

    def backward(self, outputs: Outputs, targets: Any, dvalues: Values) -> Outputs:
        slopes = self.slope(outputs, aligned(targets, outputs.shape).astype(outputs.dtype))
        return slopes * leading(dvalues * self.share(outputs), outputs)
