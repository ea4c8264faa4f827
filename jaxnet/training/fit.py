"""Training one network."""

import logging
import time
from collections.abc import Sequence
from typing import Any, Literal

from jaxnet.core.arrays import spec
from jaxnet.gradients.objective import Backprop
from jaxnet.gradients.terms import Losses, Metrics
from jaxnet.io.places import FilePath
from jaxnet.training.data.weights import ClassWeight
from jaxnet.training.loop.control import Control
from jaxnet.training.loop.loop import Loop
from jaxnet.training.options import (
    Augment,
    Callback,
    DataOptions,
    Every,
    LoopOptions,
    Optimizer,
    Patterns,
    StepOptions,
    require_seed,
)
from jaxnet.training.prepare import Member, Start, given_model, make_step, read_data
from jaxnet.training.run import Run
from jaxnet.training.step.devices import DeviceChoice, choose_devices
from jaxnet.training.trainer import Trainer

_FILE = "checkpoint.safetensors"


def fit(
    net: Start,
    x: Any,
    y: Any = None,
    *,
    loss: Losses = None,
    optimizer: Optimizer = None,
    penalty: Any = None,
    metrics: Metrics = (),
    epochs: int | None = None,
    batch_size: int | None = 128,
    shuffle: bool = True,
    validation: Any = None,
    patience: int | None = None,
    tolerance: float | None = None,
    monitor: str | tuple[str, Literal["highest", "lowest"]] | None = None,
    max_time: float | None = None,
    mask: Any = None,
    sample_weight: Any = None,
    class_weight: ClassWeight = None,
    freeze: Patterns = (),
    trainable: Patterns | None = None,
    average: float | None = None,
    augment: Augment | None = None,
    callbacks: Sequence[Callback | Every] = (),
    checkpoint: FilePath | None = None,
    devices: DeviceChoice = None,
    shard: bool = False,
    precision: Literal["bfloat16"] | None = None,
    accumulate: int = 1,
    backprop: Backprop | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Run:
    """Train a network, go on from a `Model` or a `Run`, or repeat a `Step` of your own.

    Ctrl-C returns the run so far. Any error that arises during training carries it as `error.run`.

    Args:
        x: inputs, as an array, a memory map, a data frame or a dict of them. Without `y`, it may also be a
            source of batches.
        loss: a function of `(outputs, targets)`, or of the outputs alone, with a value for each example or
            one for the batch; or a dict of them by output. Losses that layers raise are added to it.
        optimizer: any of optax's, or a `Recipe`. The default is a `Recipe`, at a lower rate for a large
            trained model.
        penalty: `losses.L2`, `losses.L1` or a function of the parameters, added to the mean loss.
        metrics: like losses, and recorded in the history.
        epochs: passes over the data; by default 10, or as many as make 3,000 steps.
        batch_size: rows in a step, or None for all. A source of batches sets its own.
        validation: a fraction of the rows to hold out, `(x, y)`, a `Batch`, or a source of batches.
        patience: stop after this many epochs without a better `monitor`, and return the best weights.
        tolerance: how much better counts as better. It implies a patience of 10 if none is given.
        monitor: an entry of the history, such as `"val_accuracy"`. By default the validation loss or,
            without one, the training loss.
        max_time: stop after this many seconds.
        mask: true at real positions of `x` and false at padding.
        sample_weight: a weight for each row or position, or a dict of them by output.
        class_weight: a dict from class to weight, or `"balanced"`, or a dict of those by output.
        freeze: paths or shell-style patterns of the nodes and parameters to keep as they are.
        trainable: likewise, of the only ones to change.
        average: validate and return an exponential average of the weights, with this decay a step.
        augment: a pure function `(key, batch) -> batch`, compiled into the step.
        callbacks: functions that are given the run so far after every epoch, or `Every` for other
            intervals. Training stops when one returns True.
        checkpoint: a folder or a bucket's URL to save to as training goes, and to resume from.
        devices: `"all"`, a number or a list of devices, which share the rows of each batch.
        shard: divide the weights and the optimiser's state among the devices too.
        precision: `"bfloat16"` for products and stored activations. Weights and sums stay float32.
        accumulate: send each batch through the network in this many pieces, to save memory.
        backprop: `"manual"` or `"autodiff"`. The default is manual, unless you wrote a backward yourself.
        seed: decides the first weights (`net.init(jax.random.key(seed), x)`), the order and all other draws.
        progress: show a bar, on a terminal or in a notebook.

    Raises:
        DivergenceError: if the loss or the weights stop being finite.
    """
    started = time.monotonic()
    require_seed(seed)
    batching = DataOptions(batch_size, shuffle, validation, mask, sample_weight, class_weight)
    stepping = StepOptions(
        loss,
        metrics,
        optimizer,
        penalty,
        freeze,
        trainable,
        average,
        augment,
        precision,
        accumulate,
        backprop,
    )
    looping = LoopOptions(epochs, patience, tolerance, monitor, max_time, callbacks, checkpoint, progress)
    on = choose_devices(devices, shard, given_model(net))
    with Control(stepping, looping, on, started, _FILE) as control:
        # 1. Prepare the data.
        data, carries = read_data(net, seed, x, y, batching, stepping, on)
        member = Member(net, seed, *data.splits(every_class=control.first_rules)[0], {"seed": seed})
        # 2. Make the step.
        shapes = spec(carries[seed])
        step = make_step(net, stepping, data, member.rows, shapes, epochs, on, control.first_rules)
        # 3. Compile it.
        trainer = Trainer(step, data, member, shapes, looping, on)
        # 4. Loop.
        loop = Loop(
            trainer, [member], carries, looping, control.checkpoint(trainer, [member], _FILE), raises=True
        )
        control.progress.expect(trainer.epochs)
        try:
            loop.train(control.deadline, control.progress, control.signals)
        except Exception as error:
            loop.stopped = "error"
            error.run = loop.runs()[0]  # pyright: ignore[reportAttributeAccessIssue]
            raise
        (run,) = loop.runs()
        if run.stopped == "interrupted":
            logging.getLogger("jaxnet").warning(
                "Interrupted after %d steps: returning the run so far.", run.steps
            )
    return run
