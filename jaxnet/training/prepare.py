"""From a user's choices to checked data, first weights and a step."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxnet.core import paths, walk
from jaxnet.core.arrays import as_jax, spec
from jaxnet.core.config import parts, static_key
from jaxnet.core.layer import Layer, Params
from jaxnet.core.reuse import Trained, trained_parts
from jaxnet.gradients.objective import Batch, make_objective
from jaxnet.gradients.terms import read_terms
from jaxnet.runtime import checksums
from jaxnet.runtime.chunks import take
from jaxnet.runtime.model import Model
from jaxnet.runtime.weights import check_weights
from jaxnet.training.data.dataset import Dataset
from jaxnet.training.data.examples import Examiner, is_ragged
from jaxnet.training.data.splitting import RowNumbers
from jaxnet.training.data.streams import open_source
from jaxnet.training.options import DataOptions, StepOptions
from jaxnet.training.run import Latest, Run
from jaxnet.training.step.carry import Carry, Traits, Weights
from jaxnet.training.step.devices import Devices
from jaxnet.training.step.freezing import frozen_paths, learned_statistics, with_fixed_statistics
from jaxnet.training.step.measuring import measure, with_fresh
from jaxnet.training.step.own import OwnStep, Step
from jaxnet.training.step.recipe import Recipe, default_epochs, suited_recipe
from jaxnet.training.step.step import BaseStep, GradientStep
from jaxnet.training.step.units import Units

Start = Layer | Model | Run | Step
"""What training starts from."""


@dataclass(frozen=True)
class Member:
    """One network to train.

    Attributes:
        rows, held_rows: those to train on and to validate on. A source of batches has none.
        settings: what the user knows it by.
        varied: those settings that reach the compiled program as numbers.
        resampled: whether its rows are a bootstrap sample.
    """

    start: Start
    seed: int
    rows: RowNumbers | None
    held_rows: RowNumbers | None
    settings: dict[str, Any]
    varied: dict[str, float] = field(default_factory=dict)
    resampled: bool = False

    @property
    def earlier(self) -> Latest:
        """Where the run that it goes on from stood, if there is one."""
        return self.start.latest if isinstance(self.start, Run) else Latest()

    def net(self, shapes: Carry) -> Layer:
        return model_of(self.start, shapes).net if isinstance(self.start, Step) else network_of(self.start)

    def draws(self) -> int:
        """The seed of its draws. Given weights enter it, or repeated calls would repeat the draws."""
        if self.earlier.carry:
            return self.earlier.draws
        return checksums.of_arrays(given_weights(self.start), self.seed)


def given_model(start: Any) -> Model | None:
    return start.model if isinstance(start, Run) else start if isinstance(start, Model) else None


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


def network_of(start: Any) -> Any:
    model = given_model(start)
    return model.net if model else start


def model_of(start: Start, carry: Carry) -> Model:
    """The shapes of the model that this carry stands for."""
    if isinstance(start, Step):
        return jax.eval_shape(start.model, carry.optimizer)
    return Model(network_of(start), spec(carry.params), spec(carry.state))


def first_carry(start: Start, seed: int, batch: Batch, devices: Devices, batch_size: int | None) -> Carry:
    """The arrays that training starts from: those that were given, or else new ones."""

    def drawn(key: Any) -> Carry:
        if isinstance(start, Step):
            first = batch if is_ragged(batch) else take(batch, slice(batch_size))
            return Carry({}, {}, start.init(key, as_jax(first)))
        params, state = network_of(start).init(key, spec(batch.x))
        return Carry(params, state)

    if isinstance(start, Run) and start.latest.carry:
        return start.latest.carry
    if model := given_model(start):
        check_weights(model.net, model.params, model.state, spec(batch.x))
        return Carry(model.params, model.state)
    if devices.shard:  # each device draws its own part, and none ever holds the whole
        return jax.jit(lambda seed: devices.settle(drawn(jax.random.key(seed)))[0])(np.uint32(seed))
    return drawn(jax.random.key(seed))


def read_data(
    start: Start, seed: int, x: Any, y: Any, options: DataOptions, scoring: StepOptions, devices: Devices
) -> tuple[Dataset, dict[int, Carry]]:
    """The checked data and, under their seed, the first weights that it was checked with."""
    net, model = Layer() if isinstance(start, Step) else network_of(start), given_model(start)
    if not isinstance(net, Layer):
        raise TypeError(f"expected a network such as jn.Sequential(...), got {type(net).__name__}")
    targets = any(term.loss.needs_targets for term in read_terms(net, scoring.loss, scoring.metrics))
    given = Batch(x, y, options.sample_weight, options.mask)
    source = open_source(given, options.class_weight, net, targets, model.columns if model else ())
    carry = first_carry(start, seed, source.first, devices, options.batch_size)
    shapes = model_of(start, carry)
    objective = make_objective(shapes.net, scoring.loss, scoring.metrics)
    return Dataset(source, Examiner(objective, shapes, options.class_weight), options), {seed: carry}


def make_step(
    start: Start,
    options: StepOptions,
    data: Dataset,
    rows: RowNumbers | None,
    shapes: Carry,
    epochs: int | None,
    devices: Devices,
    first_rules: bool,
) -> BaseStep:
    """The user's own step, or a `GradientStep` with its optimiser chosen and its frozen paths found."""
    if isinstance(start, Run) and start.latest.carry and not start.latest.carry.params:
        raise TypeError(
            "this run was made by a jn.Step. To go on, let that step's init return run.optimizer_state"
        )
    if isinstance(start, Step):
        _refuse_beside_own_step(options, data)
        objective = replace(data.objective, net=make_objective(model_of(start, shapes).net, options.loss).net)
        return OwnStep(objective, options.augment, devices, start)
    optimizer = options.optimizer
    frozen = frozen_paths(options.freeze, options.trainable, shapes.params, shapes.state)
    if optimizer is None:
        params, state = given_weights(start)
        optimizer = Recipe() if first_rules else suited_recipe(params, shapes.params)
        # A batch's own statistics would change a large trained network's features at once.
        frozen |= learned_statistics(state) if optimizer != Recipe() else set()
    elif isinstance(optimizer, Recipe) and type(optimizer) is not Recipe:  # the user's own, used as given
        steps = data.steps_per_epoch(rows)
        optimizer = optimizer.build((epochs or default_epochs(steps)) * steps)
    elif not (isinstance(optimizer, Recipe) or (hasattr(optimizer, "init") and hasattr(optimizer, "update"))):
        raise TypeError(
            f"optimizer must be one of optax's, such as optax.adam(1e-3), or a jn.Recipe; got {optimizer!r}"
        )
    net = with_fixed_statistics(network_of(start), frozen, shapes.state)
    objective = make_objective(
        net, options.loss, (), options.penalty, options.backprop, bool(options.precision)
    )
    objective = replace(objective, terms=data.objective.terms)
    return GradientStep(
        objective, options.augment, devices, optimizer, frozen, options.accumulate, options.average
    )


def traits_of(
    member: Member, draws: int, step: BaseStep, data: Dataset, shapes: Carry, epochs: int, measures: bool
) -> Traits:
    """A member's traits. Without `measures` the data's units are left out, as a checkpoint has them."""
    dtype, rows, steps, units = jax.dtypes.canonicalize_dtype(float), member.rows, 0, {}
    if isinstance(step, GradientStep) and isinstance(step.optimizer, Recipe):
        steps = epochs * data.steps_per_epoch(rows)
        units = _units(member, step, data, shapes) if measures else {}
    means = None if rows is None else data.examples.mean_weights(data.objective.terms, rows)
    varied = {name: np.asarray(value, dtype) for name, value in member.varied.items()}
    before = np.uint32(member.earlier.steps % 2**32)
    return Traits(np.uint32(draws), before, np.asarray(steps, dtype), varied, means, units)


def _units(member: Member, step: GradientStep, data: Dataset, shapes: Carry) -> Units:
    net, model = network_of(member.start), given_model(member.start)
    # Members that differ only in their seed share their measures. The entry keeps alive what `id` refers to.
    key = id(member.rows), static_key(net) or id(net)
    if key not in data.units:
        data.units[key] = member.rows, net, measure(net, step, data, member.rows, shapes[:2])

    def drawn() -> Params:
        return net.init(jax.random.key(member.seed), spec(data.source.first.x))[0]

    return with_fresh(data.units[key][2], model and model.params, net, drawn)


def _refuse_beside_own_step(options: StepOptions, data: Dataset) -> None:
    for name, value in vars(options).items():
        if name not in ("loss", "metrics", "augment") and value not in (None, (), 1):
            raise ValueError(f"{name}= belongs to fit's own step. With a jn.Step, do that in its update")
    if data.options.validation is not None and not data.objective.terms:
        raise ValueError("validation needs a loss= by which to score the step's model")
