"""What training gives back, and saving it."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal, cast

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxnet.core import markup
from jaxnet.core.config import changed
from jaxnet.core.layer import Layer
from jaxnet.io import migrations, model_file, run_file
from jaxnet.io.places import FilePath
from jaxnet.io.run_file import SavedRun
from jaxnet.runtime.model import Model
from jaxnet.runtime.sketch import sketches
from jaxnet.training.recipe import Recipe
from jaxnet.training.step import TrainState

Reason = Literal["running", "epochs", "patience", "time", "callback", "interrupted", "diverged", "error"]


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `fit` returns: the trained model, and the record of its training.

    Give it to `fit` in place of a network to go on training, with its optimiser and that one's state.

    Attributes:
        model: with validation and `patience`, the weights of the best epoch; otherwise the latest.
        history: arrays of shape `(epochs,)` by name, so `pandas.DataFrame(history)` works. `loss` and each
            metric are means over the epoch's batches; `val_loss` and the like are taken at its end. A
            `penalty` has its own entry, and is not part of `loss`.
        best_epoch: the index in `history` of the best `monitor`: the lowest validation loss, by default, or
            without one the lowest training loss.
        stopped: why training ended: `"epochs"`, `"patience"`, `"time"`, `"callback"`, `"interrupted"`,
            `"diverged"` or `"error"`. A callback sees `"running"`.
        steps: how many updates were made.
        settings: the seed and, in a sweep, whatever else sets this run apart.
        rows: the rows of `x` that were trained on, if `x` is arrays.
        validation_rows: the rows of `x` that were held out, if any.
        step_history: read-only arrays with a value for each step: `loss`, metrics, auxiliary losses and any
            `penalty`; `learning_rate` under a `Recipe`; what `track` gives; and `step`, which counts from 1.
            They never grow past 100,000 entries. When they would, neighbours are averaged in pairs, so each
            entry is then the mean of 2, 4, 8, ... steps up to its `step`. Those means leave NaN out.
        epoch_ends: the step at which each epoch ended.
        setup: the optimiser's settings, the loss, the batch size and the like, as `print(run)` shows them.

    Examples:
        Of ten rows two are held out, and the other eight make two batches an epoch.

        >>> x = np.linspace(-1, 1, 10)[:, None]
        >>> options = {"loss": jn.losses.huber, "optimizer": optax.sgd(0.1), "batch_size": 4}
        >>> run = jn.fit(jn.Dense(1), x, 2 * x, validation=0.2, epochs=3, **options)
        >>> list(run.history), run.epochs, run.steps, len(run.validation_rows)
        (['loss', 'val_loss'], 3, 6, 2)
    """

    model: Model
    history: dict[str, Float[np.ndarray, " epochs"]]
    best_epoch: int | None
    stopped: Reason
    steps: int
    settings: dict[str, Any] = field(default_factory=dict)
    rows: Int[np.ndarray, " rows"] | None = None
    validation_rows: Int[np.ndarray, " held"] | None = None
    step_history: dict[str, Float[np.ndarray, " entries"]] = field(default_factory=dict)
    epoch_ends: Int[np.ndarray, " epochs"] = field(default_factory=lambda: np.zeros(0, int))
    setup: dict[str, Any] = field(default_factory=dict)

    # What a later `fit` goes on from. They are no arguments, so that a copy with another model has none.
    # `_maker` has the functions of settings that a sweep made it from.
    # The totals include the runs that this one went on from.
    _optimizer: Any = field(default=None, init=False)
    _maker: Any = field(default=None, init=False)
    _is_loaded: bool = field(default=False, init=False)
    _state: TrainState | None = field(default=None, init=False)
    _draw_seed: int = field(default=0, init=False)
    _total_steps: int = field(default=0, init=False)
    _total_passes: int = field(default=0, init=False)

    @property
    def epochs(self) -> int:
        """How many epochs were finished."""
        return len(next(iter(self.history.values())))

    @property
    def optimizer_state(self) -> Any:
        """The optimiser's state after the last step, or the whole state of a `Step`.

        It is None if `model` is from an earlier step, and `fit(run)` then starts the optimiser afresh.
        After `jn.load_run` it is the list of the state's arrays, in the order of `jax.tree.leaves`.
        """
        return self._state and self._state.optimizer

    def __repr__(self) -> str:
        latest = "".join(f", {name}={values[-1]:.4g}" for name, values in self.history.items() if len(values))
        return f"Run(epochs={self.epochs}, best_epoch={self.best_epoch}, stopped='{self.stopped}'{latest})"

    def __str__(self) -> str:
        """With the setup too, except in a callback, which would print it again and again."""
        setup = {} if self.stopped == "running" else self.setup
        return "\n".join([repr(self), *(f"  {name}: {value}" for name, value in setup.items())])

    def _repr_html_(self) -> str:
        facts = (
            f"<div>{escape(f'{name}: {value}')}</div>" for name, value in (self.setup | self.settings).items()
        )
        model = markup.network(self.model.net, self.model.params, "<b>model</b>", is_open=False)
        parts = *sketches(self.history), markup.folded("<b>setup</b>", facts), model
        return markup.folded(f"<code>{escape(repr(self))}</code>", parts, is_open=True)

    def __getstate__(self) -> dict[str, Any]:
        """A pickled run lacks what a saved one does: the functions that made it cannot be pickled."""
        recipe = self._optimizer if type(self._optimizer) is Recipe else None
        return vars(self) | {"_optimizer": recipe, "_maker": None, "_is_loaded": True}

    def __copy__(self) -> Run:
        """`copy.copy` would otherwise go by `__getstate__`."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy


class DivergenceError(FloatingPointError):
    """Training produced NaN or infinity. The message names the step and the first bad node.

    A model of 32 MB or more is updated in place, so its steps cannot be replayed. There the message names
    only the step, and the weights come from the last backup copy, which may be some steps older.

    Attributes:
        run: the run so far, whose `model` has the last good weights.

    Examples:
        >>> x, options = np.ones((4, 1)), {"loss": jn.losses.mean_squared_error, "epochs": 100}
        >>> try:
        ...     jn.fit(jn.Dense(1), x, 5 * x, optimizer=optax.sgd(1000.0), **options)
        ... except jn.DivergenceError as error:
        ...     print(error.run.stopped, np.isfinite(error.run.model(x)).all())
        diverged True
    """

    run: Run


def given_model(start: Any) -> Model | None:
    """The model in what `fit` was given, if there is one."""
    model = start.model if isinstance(start, Run) else start
    return model if isinstance(model, Model) else None


def save(path: FilePath, model: Model | Run) -> None:
    """Write a model's network, parameters and state to one safetensors file, which `jn.load` reads.

    Given a `Run`, it also writes the history and the optimiser's state, for `jn.load_run`.

    Whatever happens during the call, the path holds either all of the old file or all of the new one. Arrays
    are written one at a time, so saving needs no second copy of the weights. If several processes share the
    weights, all of them call this, and the first writes.

    Your own layers and functions are stored by name, so a function needs a `def` with a name of its own, and
    a layer must be a dataclass. Your own initialisers are left out, since their work is done.

    Args:
        path: the file to write, or a URL such as `"gs://bucket/model.safetensors"`. Missing folders are made.
        model: a `Model` such as `run.model`, an `Ensemble`, or a `Run`.

    Examples:
        Any reader of safetensors can find the arrays by their paths.

        >>> from safetensors.numpy import load_file
        >>> net = jn.Sequential(head=jn.Dense(2))
        >>> jn.save("model.safetensors", jn.Model(net, *net.init(jax.random.key(0), np.zeros((1, 3)))))
        >>> sorted((name, array.shape) for name, array in load_file("model.safetensors").items())
        [('params/head/b', (2,)), ('params/head/w', (3, 2))]
    """
    if (inner := given_model(model)) is None:
        raise TypeError(f"call jn.save(path, model) with a Model or a Run, got {type(model).__name__}")
    entries = run_file.entries([as_saved(model)]) if isinstance(model, Run) else {}
    model_file.write_model(path, inner, **entries)


def load_run(
    path: FilePath,
    custom: Iterable[Any] = (),
    *,
    net: Layer | None = None,
    member: int | None = None,
    best: bool = False,
) -> Run:
    """Read a run that `jn.save` wrote, or any checkpoint, with its history and its optimiser's state.

    Give the result to `fit` to go on from it. A `Recipe` is in the file. An optimiser of optax's is code,
    which files never hold, so pass that to `fit` again. As with `jn.load`, no code in the file is run.

    Args:
        path: the file, or its URL. A checkpoint is a file in the folder that `checkpoint=` named.
        custom: your own layer classes and functions that the model uses. They are matched by name.
        net: the network, if the file lacks it, as a checkpoint does whose network cannot be saved.
        member: the index of the run to read, in a sweep's checkpoint that holds several.
        best: take the weights that early stopping has kept, which have no optimiser's state.

    Raises:
        FileError: if the file is damaged, too large or too new, or holds no run.

    Examples:
        >>> x, options = np.ones((4, 1)), {"loss": jn.losses.huber, "optimizer": optax.adam(0.1)}
        >>> jn.save("run.safetensors", jn.fit(jn.Dense(1), x, 2 * x, epochs=3, **options))
        >>> run = jn.load_run("run.safetensors")
        >>> run.epochs, int(run.optimizer_state[0])
        (3, 3)
        >>> int(jn.fit(run, x, 2 * x, epochs=2, **options).optimizer_state[0].count)
        5
    """
    file = run_file.open_file(path, custom, model_file.placed)
    runs, _ = migrations.read_runs(file)
    if (member is None and len(runs) > 1) or not 0 <= (member or 0) < len(runs):
        listed = "; ".join(
            f"{index} has {run_file.as_text(run.settings)}" for index, run in enumerate(runs[:8])
        )
        raise ValueError(f"'{path}' holds {len(runs)} runs. Say which with member=: {listed}")
    saved = runs[member or 0]
    if best and saved.kept is None and saved.optimizer is not None:
        raise ValueError(
            f"'{path}' holds only the latest weights: the best are kept under patience with validation"
        )
    # A group trains on after one of its members has stopped, so that one's latest weights do not count.
    latest = saved.kept is None or not (best or saved.ended)
    params, state = saved.weights if latest else cast(Any, saved.kept)
    model = model_file.checked_model(
        file, net or run_file.read_net(file, member or 0), params, state, saved.columns
    )
    run = Run(
        model,
        saved.history,
        saved.best_epoch,
        cast(Reason, saved.stopped),
        saved.steps,
        saved.settings,
        saved.rows,
        saved.validation_rows,
        saved.step_history,
        saved.epoch_ends,
        saved.setup,
    )
    with file.blamed():
        return changed(
            run,
            _optimizer=saved.recipe and Recipe(**saved.recipe),
            _is_loaded=True,
            _state=saved_state(saved) if latest else None,
            _draw_seed=saved.draw_seed,
            _total_steps=saved.total_steps,
            _total_passes=saved.total_passes,
        )


def as_saved(run: Run) -> SavedRun:
    state, weights = run._state, (run.model.params, run.model.state)
    return SavedRun(
        weights=weights,
        columns=run.model.columns,
        settings=run.settings,
        history=run.history,
        best_epoch=run.best_epoch,
        stopped=run.stopped,
        steps=run.steps,
        rows=run.rows,
        validation_rows=run.validation_rows,
        recipe=dataclasses.asdict(run._optimizer) if type(run._optimizer) is Recipe else None,
        optimizer=None if state is None else jax.tree.leaves(state.optimizer),
        training=None if state is None or _same_arrays(weights, state[:2]) else state[:2],
        average=state and state.average,
        averaged_steps=state and state.averaged_steps,
        draw_seed=run._draw_seed,
        total_steps=run._total_steps,
        total_passes=run._total_passes,
        step_history=run.step_history,
        epoch_ends=run.epoch_ends,
        setup=run.setup,
    )


def saved_state(saved: SavedRun) -> TrainState | None:
    """The state of a saved run, with its optimiser's state as a list of arrays."""
    if saved.optimizer is None:
        return None
    params, state = saved.training or saved.weights
    return TrainState(params, state, saved.optimizer, saved.average, saved.averaged_steps)


def _same_arrays(first: Any, second: Any) -> bool:
    return [*map(id, jax.tree.leaves(first))] == [*map(id, jax.tree.leaves(second))]
