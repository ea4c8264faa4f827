"""Training one network."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

from jaxnet.gradients.objective import Backprop
from jaxnet.gradients.terms import Losses, Metrics
from jaxnet.io.places import FilePath
from jaxnet.runtime.progress import ProgressBar
from jaxnet.training.checkpoint import Checkpoint
from jaxnet.training.devices import DeviceChoice
from jaxnet.training.job import Start, default_seed, read_job
from jaxnet.training.loop import TrainingLoop, supervised
from jaxnet.training.options import Callback, Every, Optimizer, Patterns, read_options, require_seed
from jaxnet.training.plan import make_plan
from jaxnet.training.run import Run
from jaxnet.training.step import Augment, Track
from jaxnet.training.targets import ClassWeight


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
    steps_per_epoch: int | None = None,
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
    track: Track | None = None,
    callbacks: Sequence[Callback | Every] = (),
    checkpoint: FilePath | None = None,
    devices: DeviceChoice = None,
    shard: bool = False,
    precision: Literal["bfloat16"] | None = None,
    accumulate: int = 1,
    backprop: Backprop | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Run:
    r"""Train a network by gradient descent, and return the trained model with its history.

    Each step takes a batch of rows and lets the optimiser move the parameters $\theta$ down the gradient of

    $$L(\theta) = \frac{\sum_i w_i \, l(f_\theta(x_i), y_i)}{\sum_i w_i} + \text{penalty}(\theta)$$

    where $f$ is the network, $l$ the loss, and $w_i$ a row's weight, which is 1 unless you give weights.
    Only `net`, `x`, `y` and `loss` are needed. Ctrl-C returns the run so far.

    Args:
        net: a network, which gets new weights; a `Model`, to go on from its weights; a `Run`, to keep its
            optimiser and that optimiser's state too; or a `Step` of your own.
        x: inputs with a first axis of rows: an array, a memory map, a data frame or a dict of them. Without
            `y`, it may be a source of batches, such as a list of `(x, y)` pairs or a data loader.
        y: targets with the same rows, or a dict of them by output.
        loss: a function of `(outputs, targets)`, or of the outputs alone, with a value for each example or
            one for the batch; or a dict of them by output. Auxiliary losses from layers are added to it.
        optimizer: any of optax's, or a `Recipe`. The default is a `Recipe`, or that of a given `Run`.
        penalty: `losses.L2`, `losses.L1` or a function of the parameters, added to the mean loss.
        metrics: functions like losses, which are recorded in the history; or a dict of lists by output.
        epochs: by default 10, or as many as make 3,000 steps if that is more.
        steps_per_epoch: end an epoch after this many steps, and not after each pass over the data. The next
            epoch takes the data up where it was, and a source may then be endless.
        batch_size: rows in a step, or None for all. A source of batches sets its own.
        shuffle: draw a new order of rows for each pass.
        validation: a fraction of the rows to hold out, `(x, y)`, a `Batch`, or a source of batches. A
            fraction has every class on both sides, if it is large enough. Its rows do not depend on `seed`.
        patience: stop after this many epochs without a better `monitor`. With validation, the best epoch's
            weights are returned.
        tolerance: how much better counts as better. It implies a patience of 10 if none is given.
        monitor: an entry of the history, such as `"val_accuracy"`, or `("val_mine", "highest")` for a score
            of your own. By default the validation loss or, without one, the training loss plus the penalty.
        max_time: stop after this many seconds.
        mask: `(rows, positions)`, true at real positions of `x` and false at padding.
        sample_weight: `(rows,)` or `(rows, positions)`, or a dict of those by output. A target whose weight
            or mask is 0 may be anything, even NaN.
        class_weight: a dict from class to weight, or `"balanced"`, or a dict of those by output. It applies
            to validation too.
        freeze: paths or shell-style patterns, such as `"dense_*"`, of the parts to keep as they are.
        trainable: likewise, of the only parts to change.
        average: validate and return an exponential average of the weights, with this decay a step.
        augment: a pure function `(key, batch) -> batch`, compiled into the step. Validation skips it.
        track: a pure function that is compiled into the step, and gives a dict of numbers for `step_history`.
            Its argument has the `params` before the step, their `grads`, and the `updates` that are added
            to them. In those two, a frozen array is a single zero.
        callbacks: functions that are given the run so far after every epoch, or `Every` for other
            intervals. Training stops when one returns True.
        checkpoint: a folder or a bucket's URL to save to as training goes. The same call resumes from it.
        devices: `"all"`, a number or a list of devices, which share the rows of each batch. By default a
            model trains where its weights are.
        shard: divide the weights and the optimiser's state among the devices too.
        precision: `"bfloat16"` for products and stored activations. Weights and sums stay float32.
        accumulate: send each batch through the network in this many microbatches, to save memory.
        backprop: `"manual"` or `"autodiff"`. The default is manual, unless you wrote a backward yourself.
        seed: decides the first weights (`net.init(jax.random.key(seed), x)`), the order and all other draws.
            The default is 0, or that of a given `Run`, which then goes on as if it had not stopped.
        progress: show a bar, on a terminal or in a notebook.

    Returns:
        A `Run`, with the `model` and its `history`. An error during training carries it as `error.run`.

    Raises:
        DataError: before training, with the row, for NaN, infinity, impossible labels, integers that JAX
            would wrap, empty data or unequal lengths.
        DivergenceError: if the loss or the weights stop being finite.

    Examples:
        A line through five points of $y = 2x + 1$:

        >>> x = np.linspace(-1, 1, 5)[:, None]
        >>> loss = jn.losses.mean_squared_error
        >>> run = jn.fit(jn.Dense(1), x, 2 * x + 1, loss=loss, optimizer=optax.sgd(0.5), epochs=50)
        >>> round(run.model.params["w"].item(), 3), round(run.model.params["b"].item(), 3)
        (2.0, 1.0)
        >>> run.history["loss"].shape, run.stopped
        ((50,), 'epochs')

    Notes:
        **Batches.** Every row counts once in every pass, and the result is that of a plain loop over the
        same batches. In a network with `BatchNorm`, a short last batch is topped up with the pass's first
        rows, so that its statistics come from a full batch. Those rows add nothing to the loss.

        **Weights.** A batch's weighted sum is divided by its rows times the mean weight of all the data, so
        weights keep their effect at any batch size. That holds for arrays and for a list of batches. Any
        other source has no known mean, so each of its batches is divided by its own total weight.
        Weights act on losses and metrics: a row of weight 0 still goes through the network with its batch.

        **Randomness.** One seed gives one result on one machine. The weights of a `Model` that you start
        from enter the draws, so that repeated calls do not repeat the same order and dropout.

        **Optimisers.** One of optax's is used exactly as given. Those that need the loss or further
        gradients, such as `lbfgs`, `sophia` and `sam`, get them. With `schedule_free` the averaged weights
        are validated and returned, and with `apply_if_finite` a bad batch is skipped. `lookahead` and `dpsgd`
        need a `Step` of your own.

        **Your own code.** A unit, loss or penalty with effects, such as `jax.debug.print`, runs once a step
        on just the batch's rows. So does one with a `jax.custom_vjp` or a `backward` of your own. Such a
        batch is neither shared among cores nor padded, except to top it up for `BatchNorm`, and `accumulate`
        is refused.

        **Sources of batches.** A source does its own shuffling, and each new shape compiles once. If it has
        no `len` and there is no `steps_per_epoch`, the default recipe reads it once to count its batches. A
        generator object is spent after one pass, so to make more, give the function that makes it.

        **Checkpoints** are saved at the end, on Ctrl-C or SIGTERM, and in between as often as costs 3% of the
        time, but at most once a second. Your own functions are compared by what they compute, as they were
        at the last save. After an upgrade of jaxnet, JAX or optax they are compared by name, with a warning,
        and optimisers by the numbers in them, such as their rates. Arrays are compared by checksum, and lists
        of batches too, whose rows may be reshuffled. Any other source may give new batches in each pass, so
        only its dtypes are compared. To resume, the batches of its current pass that were done are skipped.
        Buckets have no locks, so of two runs on one bucket, the one that finds its checkpoint overwritten
        stops.
    """
    options = read_options(locals())
    seed = default_seed(net) if seed is None else seed
    require_seed(seed)
    job = read_job(net, x, y, seed, options)
    with supervised(options) as signals:
        saved = None
        if checkpoint is not None:
            saved = Checkpoint.of_fit(checkpoint, job)
            (job,) = saved.resumed([job])
        loop = TrainingLoop([job], make_plan(job), saved, raises=True)
        with ProgressBar(job.epochs, progress and options.devices.is_primary) as bar:
            try:
                loop.train(options.deadline, bar, signals)
            except Exception as error:
                error.run = loop.runs()[0]  # pyright: ignore[reportAttributeAccessIssue]
                raise
        (run,) = loop.runs()
        if run.stopped == "interrupted":
            logging.getLogger("jaxnet").warning(
                "Interrupted after %d steps: returning the run so far.", run.steps
            )
    return run
