"""Training one network."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from jaxnet.core.layer import Layer
from jaxnet.gradients.objective import Backprop
from jaxnet.gradients.terms import Losses, Metrics
from jaxnet.io.archive import FilePath
from jaxnet.losses.penalties import Penalty
from jaxnet.runtime.model import Model
from jaxnet.training.data.class_weights import ClassWeight
from jaxnet.training.data.dataset import Dataset
from jaxnet.training.group import Group
from jaxnet.training.loop.loop import Control, Loop
from jaxnet.training.loop.progress import Progress
from jaxnet.training.options import Callback, Every, Options, require_seed
from jaxnet.training.plan import Member, Optimizer, Plan
from jaxnet.training.run import Run
from jaxnet.training.step.devices import DeviceChoice, leads
from jaxnet.training.step.step import Augment


def fit(
    net: Layer | Model,
    x: Any,
    y: Any = None,
    *,
    loss: Losses,
    optimizer: Optimizer = None,
    penalty: Penalty | None = None,
    metrics: Metrics = (),
    epochs: int | None = None,
    batch_size: int | None = 128,
    shuffle: bool = True,
    validation: Any = None,
    patience: int | None = None,
    tolerance: float | None = None,
    max_time: float | None = None,
    mask: Any = None,
    sample_weight: Any = None,
    class_weight: ClassWeight = None,
    freeze: str | Sequence[str] = (),
    augment: Augment | None = None,
    callbacks: Sequence[Callback | Every] = (),
    checkpoint: FilePath | None = None,
    devices: DeviceChoice = None,
    precision: Literal["bfloat16"] | None = None,
    accumulate: int = 1,
    backprop: Backprop | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Run:
    """Train a network, or go on from a model's weights.

    Ctrl-C returns the run so far. Any error that arises during training carries it as `error.run`.

    Args:
        x: inputs, as an array, a memory map or a dict of them. Without `y`, a source of `(x, y)` batches.
        loss: a function `(outputs, targets)` with one value for each example, or a dict of them by output.
        optimizer: any of optax's, or a `Recipe`. The default is `Recipe()`.
        penalty: `losses.L2` or `losses.L1`, added to the mean loss.
        metrics: like losses, and recorded in the history.
        epochs: passes over the data; by default 10, or as many as make 3,000 steps.
        batch_size: rows in a step, or None for all. A source of batches sets its own.
        validation: a fraction of the rows to hold out, `(x, y)`, a `Batch`, or a source of batches.
        patience: stop after this many epochs without a better validation loss, and return the best
            weights. Without validation it watches the training loss.
        tolerance: how much better counts as better. It implies a patience of 10 if none is given.
        max_time: stop after this many seconds.
        mask: true at real positions of `x` and false at padding.
        sample_weight: a weight for each row or position, or a dict of them by output.
        class_weight: a dict from class to weight, or `"balanced"`, or a dict of those by output.
        freeze: paths or shell-style patterns of the nodes and parameters to keep as they are.
        augment: a pure function `(key, batch) -> batch`, compiled into the step.
        callbacks: functions that are given the run so far after every epoch, or `Every` for other
            intervals. Training stops when one returns True.
        checkpoint: a folder to save to as training goes, and to resume from if it holds a checkpoint.
        devices: `"all"`, a number or a list of devices, which share the rows of each batch.
        precision: `"bfloat16"` multiplies matrices in it. Weights, sums and the result stay float32.
        accumulate: send each batch through the network in this many pieces, to save memory.
        backprop: `"manual"` or `"autodiff"`. The default is manual, unless you wrote a backward yourself.
        seed: decides the first weights (`net.init(jax.random.key(seed), x)`), the order and all other draws.
        progress: show a bar, on a terminal or in a notebook.

    Raises:
        DivergenceError: if the loss or the weights stop being finite.
    """
    arguments, started = locals(), time.monotonic()
    options = Options(**{name: arguments[name] for name in Options.__annotations__})
    require_seed(seed)
    data = Dataset(net, seed, x, y, options)
    member = Member(seed, net, *data.splits()[0], {"seed": seed})
    design = data.model.net, optimizer, penalty
    plan = Plan(lambda _: design, data, member)
    control = Control(Progress(progress and leads(data.devices)))
    path = None if checkpoint is None else Path(checkpoint) / "checkpoint.safetensors"
    loop = Loop(Group(plan, [member]), control, path, lone=True)
    control.progress.expect(plan.epochs)
    try:
        loop.train(math.inf if max_time is None else started + max_time)
    except Exception as error:
        loop.stopped = "error"
        error.run = loop.runs()[0]  # pyright: ignore[reportAttributeAccessIssue]
        raise
    finally:
        control.progress.close()
    (run,) = loop.runs()
    if control.interrupted.is_set():
        logging.getLogger("jaxnet").warning(
            "Interrupted after %d steps: returning the run so far.", run.steps
        )
    return run
