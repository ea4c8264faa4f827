"""The arguments of `fit`, checked."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from jaxnet.core.errors import require_count
from jaxnet.gradients.objective import Backprop
from jaxnet.gradients.terms import Losses, Metrics
from jaxnet.io.archive import FilePath
from jaxnet.training.data.class_weights import ClassWeight
from jaxnet.training.run import Run
from jaxnet.training.step.devices import DeviceChoice
from jaxnet.training.step.step import Augment

Callback = Callable[[Run], Any]

_PATIENCE_FOR_TOLERANCE = 10


@dataclass(frozen=True)
class Every:
    """A callback that runs after every so many epochs, or steps: `jn.Every(show, epochs=10)`."""

    callback: Callback
    _: KW_ONLY
    epochs: int | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.callback) or (self.epochs is None) == (self.steps is None):
            raise TypeError("write jn.Every(callback, epochs=...) or jn.Every(callback, steps=...)")
        require_count("Every", interval=self.steps if self.epochs is None else self.epochs)


@dataclass
class Options:
    """What all members of a run have in common. `fit` describes each."""

    loss: Losses
    metrics: Metrics
    epochs: int | None
    batch_size: int | None
    shuffle: bool
    validation: Any
    patience: int | None
    tolerance: float | None
    max_time: float | None
    mask: Any
    sample_weight: Any
    class_weight: ClassWeight
    freeze: str | Sequence[str]
    augment: Augment | None
    callbacks: Sequence[Any]
    checkpoint: FilePath | None
    devices: DeviceChoice
    precision: str | None
    accumulate: int
    backprop: Backprop | None
    progress: bool

    def __post_init__(self) -> None:
        counts = {name: getattr(self, name) for name in ("epochs", "batch_size", "patience")}
        require_count("fit", accumulate=self.accumulate, **{k: v for k, v in counts.items() if v is not None})
        for name in "tolerance", "max_time":
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and float(value) >= 0):
                raise ValueError(f"fit: {name} must be a number, 0 or more; got {value!r}")
        if self.fraction is not None and not 0 < self.fraction < 1:
            raise ValueError(
                f"fit: validation must be a fraction between 0 and 1, or data; got {self.validation}"
            )
        if self.precision not in (None, "bfloat16"):
            raise ValueError(
                f'fit: precision must be "bfloat16" or None, got {self.precision!r}. '
                "Float64 follows jax_enable_x64"
            )
        if self.tolerance is not None and self.patience is None:
            self.patience = _PATIENCE_FOR_TOLERANCE
        given = (
            [self.callbacks]
            if callable(self.callbacks) or isinstance(self.callbacks, Every)
            else self.callbacks
        )
        self.callbacks = [c if isinstance(c, Every) else Every(c, epochs=1) for c in given]

    @property
    def fraction(self) -> float | None:
        """The share of rows to hold out, if `validation` is one."""
        return float(self.validation) if isinstance(self.validation, Real) else None


def require_seed(seed: Any) -> None:
    require_count("fit", minimum=0, seed=seed)
    if seed >= 2**32:
        raise ValueError(f"fit: seed must be below 2**32, got {seed}")
