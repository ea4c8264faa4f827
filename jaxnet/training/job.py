"""What is to be trained: a start, checked data, a step and a length. The plan decides how to do it fast."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxnet.core import paths, walk
from jaxnet.core.arrays import as_jax, spec, with_rows
from jaxnet.core.config import parts, static_key
from jaxnet.core.layer import Layer, Params, Weights
from jaxnet.core.reuse import Trained, trained_parts
from jaxnet.gradients.description import describe
from jaxnet.gradients.freezing import frozen_paths, learned_statistics, with_fixed_statistics
from jaxnet.gradients.objective import Batch, is_ragged, make_objective
from jaxnet.gradients.terms import read_terms
from jaxnet.io.run_file import as_text
from jaxnet.runtime import checksums
from jaxnet.runtime.batching import take
from jaxnet.runtime.model import Model
from jaxnet.runtime.programs import Recent
from jaxnet.runtime.weights import check_weights
from jaxnet.training import scaling
from jaxnet.training.data import Dataset, RowNumbers, first_batch, frame_columns, read_data
from jaxnet.training.history import Monitor, read_monitor, require_varied_targets
from jaxnet.training.options import Options
from jaxnet.training.own_step import OwnStep, Step
from jaxnet.training.recipe import Recipe, Scaling, default_epochs, suited_recipe
from jaxnet.training.run import Run, given_model
from jaxnet.training.step import Constants, GradientStep, TrainState
from jaxnet.training.targets import TargetChecker

Start = Layer | Model | Run | Step
"""What training starts from."""

AnyStep = GradientStep | OwnStep

SHOWN_IF_GIVEN = (
    "steps_per_epoch",
    "penalty",
    "class_weight",
    "freeze",
    "trainable",
    "augment",
    "average",
    "precision",
    "bootstrap",
)
"""The options that a run's `setup` shows, beside its optimiser, loss and batch size."""


@dataclass(frozen=True, eq=False)
class Job:
    """The training of one network: all of a `fit`, or one member of a sweep.

    Attributes:
        validation: validation data that was given apart.
        shapes: those of the state that training starts from.
        rows, held_rows: those of `data` to train on and to validate on. A source of batches has none.
        settings: what the user knows this job by.
        repeat: in a sweep, how many earlier members have settings that read the same, as two lambdas do.
        numbers, step_at: in a sweep, the settings that reach the compiled program as arrays, and the function
            that makes a job's step of them there.
        maker: in a sweep, the user's functions of settings, which its run keeps so that it can go on.
        decided: the constants that a checkpoint recorded, which a resumed run keeps.
        drawn: the first state, from when it was drawn to check the data until it is first asked for.
        shared: what the jobs of one call have in common: programs, measurements and data on the device.
    """

    start: Start
    options: Options
    data: Dataset
    validation: Dataset | None
    shapes: TrainState
    seed: int
    rows: RowNumbers | None
    held_rows: RowNumbers | None
    settings: dict[str, Any]
    repeat: int = 0
    numbers: dict[str, float] = field(default_factory=dict)
    step_at: Callable[[Job, dict[str, Any]], AnyStep] | None = None
    maker: Any = None
    decided: Constants | None = None
    drawn: list[TrainState] = field(default_factory=list)
    shared: Recent = field(default_factory=lambda: Recent(2**31))

    @property
    def batch_size(self) -> int:
        """The rows of a full batch or, from a source, of its first."""
        if self.rows is None or self.data.indivisible:
            return len(self.data)
        return min(self.options.batch_size or len(self.rows), len(self.rows))

    @property
    def batch_shapes(self) -> Batch:
        return spec(self.data.batch) if self.data.indivisible else with_rows(self.data.batch, self.batch_size)

    @property
    def steps_per_epoch(self) -> int:
        return self.options.steps_per_epoch or self.batches_per_pass

    @property
    def batches_per_pass(self) -> int:
        """How many batches the training data makes."""
        if self.data.source:
            return self.data.source.length
        assert self.rows is not None
        return math.ceil(len(self.rows) / self.batch_size)

    @property
    def batches_before(self) -> int:
        """Where in the order of its arrays' batches it begins. A run that goes on continues that order."""
        if not self.earlier or self.data.source:
            return 0
        if self.options.steps_per_epoch:
            return self.earlier._total_steps
        return self.earlier._total_passes * self.batches_per_pass

    def passes_after(self, steps: int, epochs: int) -> int:
        """Where a run that goes on from these steps and epochs begins its order of rows, in whole passes."""
        if self.options.steps_per_epoch and not self.data.source:
            return math.ceil((self.batches_before + steps) / self.batches_per_pass)
        return epochs + (self.earlier._total_passes if self.earlier else 0)

    @property
    def epochs(self) -> int:
        return self.options.epochs or default_epochs(self.steps_per_epoch)

    @property
    def validates(self) -> bool:
        return self.validation is not None or self.held_rows is not None

    @property
    def has_overall_metrics(self) -> bool:
        """Whether any metric needs all the outputs at once, on the host."""
        return any(term.overall for term in self.data.objective.terms)

    @property
    def reads_a_source(self) -> bool:
        return any(data is not None and data.source for data in (self.data, self.validation))

    @property
    def earlier(self) -> Run | None:
        """The run that this job goes on from, if it takes over that run's optimiser state."""
        return self.start if isinstance(self.start, Run) and self.start._state else None

    @cached_property
    def net(self) -> Layer:
        return (
            _model_shapes(self.start, self.shapes).net if isinstance(self.start, Step) else _net(self.start)
        )

    @cached_property
    def step(self) -> AnyStep:
        return _own_step(self, self.start) if isinstance(self.start, Step) else _gradient_step(self)

    @cached_property
    def constants(self) -> Constants:
        return self.decided or constants_of(self, _draw_seed(self), _measured_scaling(self))

    @cached_property
    def monitor(self) -> Monitor | None:
        terms, validation = self.data.objective.terms, self.validation or self.data
        monitor = read_monitor(self.options.monitor, self.step, self.validates)
        if monitor and self.validates and not validation.source:
            require_varied_targets(monitor, terms, validation, self.held_rows)
        return monitor

    @property
    def setup(self) -> dict[str, Any]:
        """How it is trained, for people to read. Members that differ only in seed or fold share it."""
        key = "setup", id(self.options), id(self.start), self.batch_size
        return self.shared.get(key, partial(_setup, self))

    def first_state(self) -> TrainState:
        """The state that training starts from. The job keeps none, so that its memory can be freed."""
        return (
            self.drawn.pop()
            if self.drawn
            else _first_state(self.start, self.seed, self.data.batch, self.options)
        )


def read_job(start: Start, x: Any, y: Any, seed: int, options: Options) -> Job:
    """The job for these arguments, with its data read, checked and split."""
    net, model = Layer() if isinstance(start, Step) else _net(start), given_model(start)
    if not isinstance(net, Layer):
        raise TypeError(f"expected a network such as jn.Sequential(...), got {type(net).__name__}")
    given, columns = Batch(x, y, options.sample_weight, options.mask), model.columns if model else ()
    needs_targets = any(term.loss.needs_targets for term in read_terms(net, options.loss, options.metrics))
    read = read_data(given, net, needs_targets, options.class_weight, columns)

    # Targets are checked against the network's outputs, whose shapes come with its first weights.
    state = _first_state(start, seed, first_batch(read), options)
    shapes = _model_shapes(start, state)
    checker = TargetChecker(
        make_objective(shapes.net, options.loss, options.metrics), shapes, options.class_weight
    )
    data = Dataset(read, checker, columns or frame_columns(given))
    apart = options.validation is not None and not options.fraction
    validation = data.read_validation(options.validation) if apart else None

    rows, held_rows = data.splits(options.fraction, options.folds)[0]
    job = Job(
        start, options, data, validation, spec(state), seed, rows, held_rows, {"seed": seed}, drawn=[state]
    )
    if data.source and not options.steps_per_epoch and job.epochs > 1:
        data.source.require_repeatable()
    return job


def _net(start: Any) -> Any:
    model = given_model(start)
    return model.net if model else start


def _model_shapes(start: Start, state: TrainState) -> Model:
    if isinstance(start, Step):
        return jax.eval_shape(start.model, state.optimizer)
    return Model(_net(start), spec(state.params), spec(state.state))


def given_weights(start: Any) -> Weights:
    """The arrays that are not drawn: a model's, or those of a new network's trained parts."""
    if model := given_model(start):
        return model.params, model.state
    params, state, nodes = {}, {}, {path: node.layer for path, node in walk.nodes(start)} | {"": start}
    for path in trained_parts(start):
        model = next(part.model for part in parts(nodes[path]) if isinstance(part, Trained))
        if not path:
            return model.params, model.state
        params, state = paths.put(params, path, model.params), paths.put(state, path, model.state)
    return params, state


def _first_state(start: Start, seed: int, batch: Batch, options: Options) -> TrainState:
    """The arrays that were given, or else new ones."""

    def draw(key: Any) -> TrainState:
        if isinstance(start, Step):
            first = batch if is_ragged(batch) else take(batch, slice(options.batch_size))
            return TrainState({}, {}, start.init(key, as_jax(first)))
        params, state = _net(start).init(key, spec(batch.x))
        return TrainState(params, state)

    if isinstance(start, Run) and start._state:
        if not start._state.params:
            raise TypeError(
                "this run was made by a jn.Step. To go on, let that step's init return run.optimizer_state"
            )
        return start._state
    if model := given_model(start):
        check_weights(model.net, model.params, model.state, spec(batch.x))
        return TrainState(model.params, model.state)
    if options.devices.shard:  # each device draws its own part, and none ever holds the whole
        return jax.jit(lambda seed: options.devices.constrain(draw(jax.random.key(seed)))[0])(np.uint32(seed))
    return draw(jax.random.key(seed))


def _gradient_step(job: Job) -> GradientStep:
    options, shapes, optimizer = job.options, job.shapes, _optimizer(job)
    frozen = frozen_paths(options.freeze, options.trainable, shapes.params, shapes.state)
    if isinstance(optimizer, Recipe) and optimizer.keeps_statistics:
        frozen |= learned_statistics(given_weights(job.start)[1])
    if isinstance(optimizer, Recipe) and type(optimizer) is not Recipe:  # the user's own, used as given
        steps = job.epochs * job.steps_per_epoch
        optimizer = (
            optimizer.build(steps, job.earlier._total_steps) if job.earlier else optimizer.build(steps)
        )
    net = with_fixed_statistics(job.net, frozen, shapes.state)
    bfloat16 = options.precision == "bfloat16"
    objective = make_objective(net, options.loss, (), options.penalty, options.backprop, bfloat16)
    objective = replace(objective, terms=job.data.objective.terms)
    return GradientStep(objective, options.augment, optimizer, frozen, options.average, options.track)


def _optimizer(job: Job) -> Any:
    """The user's optimiser; or that of the run that this one goes on from; or the default."""
    given = job.options.optimizer
    if given is not None:
        if not (isinstance(given, Recipe) or (hasattr(given, "init") and hasattr(given, "update"))):
            raise TypeError(
                f"optimizer must be one of optax's, such as optax.adam(1e-3), or a jn.Recipe; got {given!r}"
            )
        return given
    own = own_optimizer(job.start) if isinstance(job.start, Run) else None
    return default_recipe(job) if own is None else own


def own_optimizer(run: Run) -> Any:
    if run._optimizer is None and run._is_loaded:
        raise ValueError(
            "this run's file does not hold its optimizer. Pass the same optimizer= again, which is "
            "jn.Recipe() if you gave none, or pass run.model to start with the default"
        )
    return run._optimizer


def default_recipe(job: Job) -> Recipe:
    return suited_recipe(given_weights(job.start)[0], job.shapes.params)


def _own_step(job: Job, step: Step) -> OwnStep:
    options = job.options
    given = {name: getattr(options, name) is not None for name in _ONLY_FOR_GRADIENT_STEPS}
    given |= {"freeze": bool(len(options.freeze)), "accumulate": options.accumulate != 1}
    for name, is_given in given.items():
        if is_given:
            raise ValueError(f"{name}= belongs to fit's own step. With a jn.Step, do that in its update")
    if job.validates and not job.data.objective.terms:
        raise ValueError("validation needs a loss= by which to score the step's model")
    objective = replace(job.data.objective, net=make_objective(job.net, options.loss).net)
    return OwnStep(objective, options.augment, step)


_ONLY_FOR_GRADIENT_STEPS = "optimizer", "penalty", "trainable", "average", "track", "precision", "backprop"


def _setup(job: Job) -> dict[str, Any]:
    options, step = job.options, job.step
    if not isinstance(step, GradientStep):
        optimizer = as_text(step.step)
    elif isinstance(step.optimizer, Recipe):
        settings = (f"{name}={value}" for name, value in vars(step.optimizer).items() if value is not False)
        optimizer = f"Recipe({', '.join(settings)})"
    else:
        optimizer = describe(step.optimizer)
    loss = "none given" if options.loss is None else as_text(options.loss)
    found = {"optimizer": optimizer, "loss": loss, "batch_size": job.batch_size}
    texts = {name: as_text(getattr(options, name)) for name in SHOWN_IF_GIVEN}
    return found | {name: text for name, text in texts.items() if text not in ("None", "False", "[]")}


def constants_of(job: Job, draw_seed: int, scaling: Scaling) -> Constants:
    dtype, terms = jax.dtypes.canonicalize_dtype(float), job.data.objective.terms
    mean_weights = job.data.mean_weights(job.rows)
    if mean_weights is None and job.options.augment and not job.data.source:
        mean_weights = np.ones(len(terms) + 1, dtype)  # for any weights that `augment` brings in
    return Constants(
        seed=np.uint32(draw_seed),
        steps_before=np.uint32(job.earlier._total_steps % 2**32 if job.earlier else 0),
        schedule_steps=np.asarray(job.epochs * job.steps_per_epoch if recipe_of(job) else 0, dtype),
        settings={name: np.asarray(value, dtype) for name, value in job.numbers.items()},
        mean_weights=mean_weights,
        scaling=scaling,
    )


def recipe_of(job: Job) -> Recipe | None:
    optimizer = job.step.optimizer if isinstance(job.step, GradientStep) else None
    return optimizer if isinstance(optimizer, Recipe) else None


def _draw_seed(job: Job) -> int:
    """Given weights enter the seed, or repeated calls of `fit` on a model would repeat the same draws."""
    if job.earlier and job.seed == default_seed(job.earlier):
        return job.earlier._draw_seed
    return checksums.of_arrays(given_weights(job.start), job.seed)


def default_seed(start: Start) -> int:
    """A run that goes on keeps its seed, and so draws as an unbroken one would."""
    return start.settings.get("seed", 0) if isinstance(start, Run) and start._state else 0


def _measured_scaling(job: Job) -> Scaling:
    step, net, model = job.step, job.net, given_model(job.start)
    if not (isinstance(step, GradientStep) and recipe_of(job)):
        return {}

    def drawn() -> Params:
        return net.init(jax.random.key(job.seed), spec(job.data.batch.x))[0]

    # Members that differ only in their seed share one measurement.
    key = "scaling", id(job.data), id(job.rows), static_key(net) or id(net)
    measured = job.shared.get(key, lambda: scaling.measure(net, step, job.data, job.rows, job.batch_size))
    return scaling.with_fresh(measured, model and model.params, net, drawn)
