"""The arguments of `fit` and `fit_many`, checked. Their docstrings describe each."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any

import optax

from jaxnet.core.errors import require_count
from jaxnet.gradients.objective import Backprop
from jaxnet.gradients.terms import Losses, Metrics
from jaxnet.io.places import FilePath
from jaxnet.training.devices import Devices, choose_devices
from jaxnet.training.recipe import Recipe
from jaxnet.training.run import Run, given_model
from jaxnet.training.step import Augment, Track
from jaxnet.training.targets import ClassWeight

Callback = Callable[[Run], Any]
Optimizer = optax.GradientTransformation | Recipe | None
Patterns = str | Sequence[str]

_PATIENCE_FOR_TOLERANCE = 10


@dataclass(frozen=True)
class Every:
    """A callback of `fit` that runs at an interval of your choice, and not after each epoch.

    Args:
        callback: a function that is given the `Run` so far. Training stops when it returns True.
        epochs: call it after every so many epochs.
        steps: or after every so many steps. Give one of the two.

    Examples:
        >>> x, show = np.ones((4, 1)), jn.Every(lambda run: print("step", run.steps), steps=3)
        >>> options = {"loss": jn.losses.huber, "optimizer": optax.sgd(0.1), "batch_size": 1}
        >>> run = jn.fit(jn.Dense(1), x, x, epochs=2, callbacks=[show], **options)
        step 3
        step 6
    """

    callback: Callback
    _: KW_ONLY
    epochs: int | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.callback) or (self.epochs is None) == (self.steps is None):
            raise TypeError("write jn.Every(callback, epochs=...) or jn.Every(callback, steps=...)")
        require_count("Every", interval=self.steps if self.epochs is None else self.epochs)


@dataclass(frozen=True)
class Options:
    """The arguments by their own names. `deadline` is when `max_time` runs out, on the monotonic clock."""

    # The data
    batch_size: int | None
    shuffle: bool
    validation: Any
    mask: Any
    sample_weight: Any
    class_weight: ClassWeight
    # The step
    loss: Losses
    metrics: Metrics
    optimizer: Any
    penalty: Any
    freeze: Patterns
    trainable: Patterns | None
    average: float | None
    augment: Augment | None
    track: Track | None
    precision: str | None
    accumulate: int
    backprop: Backprop | None
    devices: Devices
    # The loop
    epochs: int | None
    steps_per_epoch: int | None
    patience: int | None
    tolerance: float | None
    monitor: str | tuple[str, str] | None
    deadline: float
    callbacks: Sequence[Every]
    checkpoint: FilePath | None
    progress: bool
    # A sweep
    folds: int | list[Any] | None = None
    bootstrap: bool = False
    group_size: int | None = None

    @property
    def fraction(self) -> float | None:
        """The share of rows to hold out, if `validation` is one."""
        return float(self.validation) if isinstance(self.validation, Real) else None


def read_options(arguments: Mapping[str, Any]) -> Options:
    """The options among a call's arguments, each checked and in one form."""
    given = dict(arguments)
    for name in "batch_size", "epochs", "steps_per_epoch", "patience":
        if given[name] is not None:
            require_count("fit", **{name: given[name]})
    for name in "tolerance", "max_time":
        if given[name] is not None and not (isinstance(given[name], Real) and given[name] >= 0):
            raise ValueError(f"fit: {name} must be a number, 0 or more; got {given[name]!r}")
    if given["tolerance"] is not None and given["patience"] is None:
        given["patience"] = _PATIENCE_FOR_TOLERANCE
    given["deadline"] = math.inf if given["max_time"] is None else time.monotonic() + given["max_time"]
    given["callbacks"] = _with_intervals(given["callbacks"])
    given["devices"] = choose_devices(given["devices"], given["shard"], given_model(given["net"]))
    if isinstance(given.get("folds"), Iterable):
        given["folds"] = list(given["folds"])
    options = Options(**{field.name: given[field.name] for field in fields(Options) if field.name in given})
    _check_training(options)
    _check_sweep(options)
    return options


def _with_intervals(callbacks: Any) -> list[Every]:
    if callable(callbacks) or isinstance(callbacks, Every):
        callbacks = [callbacks]
    return [c if isinstance(c, Every) else Every(c, epochs=1) for c in callbacks]


def _check_training(options: Options) -> None:
    require_count("fit", accumulate=options.accumulate)
    if options.fraction is not None and not 0 < options.fraction < 1:
        raise ValueError(
            f"fit: validation must be a fraction between 0 and 1, or data; got {options.validation}"
        )
    if options.precision not in (None, "bfloat16"):
        raise ValueError(
            f'fit: precision must be "bfloat16" or None, got {options.precision!r}. '
            "Float64 follows jax_enable_x64"
        )
    if options.track is not None and not callable(options.track):
        raise TypeError(
            'fit: track must be a function, such as lambda step: {"norm": optax.tree.norm(step.grads)}'
        )
    average = options.average
    if average is not None and not (isinstance(average, Real) and 0 < float(average) < 1):
        raise ValueError(f"fit: average must be a decay between 0 and 1, such as 0.99; got {average!r}")


def _check_sweep(options: Options) -> None:
    if options.group_size is not None:
        require_count("fit_many", group_size=options.group_size)
    if options.folds is None:
        return
    if isinstance(options.folds, list):
        require_count("fit_many", folds=len(options.folds))
    else:
        require_count("fit_many", minimum=2, folds=options.folds)
    if options.validation is not None:
        raise ValueError(
            "give folds or validation, not both: each fold's held-out rows are its validation data"
        )


def require_seed(seed: Any) -> None:
    require_count("fit", minimum=0, seed=seed)
    if seed >= 2**32:
        raise ValueError(f"fit: seed must be below 2**32, got {seed}")
