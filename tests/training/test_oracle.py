"""`fit`, `fit_many`, `evaluate` and `model(x)` give what a plain loop gives, or refuse for a true reason."""

import inspect
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from helpers import CE, MSE, assert_close, blobs
from plain_path import (
    Sparse,
    UnitGradient,
    Witness,
    around,
    assert_as_the_oracle,
    clipped_dense,
    for_the_oracle,
    force_replicas,
    require_kernel,
)

import jaxnet as jn

SETTINGS = {"gain": 1.0}


class Scaled(jn.Dense):
    """Equal, as a dataclass, whatever its factor."""

    def __init__(self, factor):
        super().__init__(3)
        self.factor = factor

    def forward(self, params, state, x, ctx):
        y, state, cache = super().forward(params, state, x, ctx)
        return y * self.factor, state, cache


@dataclass(frozen=True)
class Noise(jn.Layer):
    def forward(self, params, state, x, ctx):
        return x + 0.3 * jax.random.normal(ctx.key, x.shape) if ctx.train else x, state, None


@dataclass(frozen=True)
class Counting(jn.Layer):
    def init(self, key, x):
        return {}, {"steps": jnp.zeros(())}

    def forward(self, params, state, x, ctx):
        return x * (1 + state["steps"] / 10), {"steps": state["steps"] + ctx.train}, None


class Kind(NamedTuple):
    """A unit or loss, and whether it lets rows or positions affect each other."""

    code: object
    rows: bool = False
    positions: bool = False


def rows_first(values, like):
    return jnp.expand_dims(values, range(1, like.ndim))


UNITS = {
    "tanh": Kind(jn.Tanh()),
    "dropout": Kind(jn.Dropout(0.3)),
    "remat": Kind(jn.Remat(jn.Sequential(jn.Dense(3), jn.Dropout(0.2), jn.Function(jnp.sin)))),
    "setting": Kind(jn.Function(lambda v: jnp.sin(SETTINGS["gain"] * v))),
    "normalised": Kind(jn.Function(lambda v: v / jnp.linalg.norm(v + 0.01, axis=-1, keepdims=True))),
    "subclass": Kind(Scaled(0.5)),
    "other subclass": Kind(Scaled(1.5)),
    "noise": Kind(Noise()),
    "counting": Kind(Counting()),
    "centred": Kind(jn.Function(lambda v: v - v.mean(0, keepdims=True) / 2), rows=True),
    "neighbours": Kind(jn.Function(lambda v: v + jnp.roll(v, 1, 0) / 2), rows=True),
    "counted": Kind(jn.Function(lambda v: v * (1 + 1 / len(v))), rows=True),
    "running": Kind(jn.Function(lambda v: jnp.cumsum(v, 0) / 4), rows=True),
    "numbered": Kind(jn.Function(lambda v: v + rows_first(jnp.arange(len(v)), v) / 9)),
    "reversed": Kind(jn.Function(lambda v: v[:, ::-1]), positions=True),
    "summed so far": Kind(jn.Function(lambda v: jnp.cumsum(v, 1) / 2)),
}
LOSSES = {
    "squared": Kind(MSE),
    "setting": Kind(lambda o, t: SETTINGS["gain"] * jnp.abs(o - t).sum(-1)),
    "in batch": Kind(lambda o, t: -(jax.nn.log_softmax(o, 0) * t**2).sum(-1), rows=True),
    "whole": Kind(lambda o, t: jnp.sqrt(((o - t) ** 2).mean()), rows=True, positions=True),
}


def draw_data(rng, rows, padded, weighted):
    x, y = rng.normal(size=(2, rows, 4, 3)).astype(np.float32)
    mask = np.array([rng.permutation(np.arange(4) < rng.integers(1, 5)) for _ in range(rows)])
    return jn.Batch(
        x, y, np.float32(rng.permutation(rows) / rows) if weighted else None, mask if padded else None
    )


def check_against_the_oracle(seed, monkeypatch):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    monkeypatch.setitem(SETTINGS, "gain", pick(0.5, 1.0, 2.0))
    # Each unit and each loss has its turn, beside a random second unit.
    units = [[*UNITS.values()][seed % len(UNITS)], pick(*UNITS.values())]
    loss, padded = [*LOSSES.values()][(seed + seed // len(UNITS)) % len(LOSSES)], pick(False, False, True)
    net = jn.Sequential(jn.Dense(3), *(unit.code for unit in units), jn.Dense(3))
    weighted = loss is not LOSSES["whole"] and pick(False, True)
    data, held = draw_data(rng, pick(11, 12), padded, weighted), draw_data(rng, 7, padded, weighted)
    size, options = (
        pick(4, 5, None),
        pick({}, {"accumulate": 2}, {"devices": 2}, {"backprop": "autodiff"}, {"stream": 1}),
    )
    given = {"x": data.x, "y": data.y, "mask": data.mask, "sample_weight": data.sample_weight}
    if options.pop("stream", None) and not weighted:
        given = {"x": oracle.batches_of(data, size)}
    options |= given | {"loss": loss.code, "optimizer": optax.sgd(0.05, 0.5), "epochs": 2, "batch_size": size}
    shuffle = pick(False, True)
    options |= {"shuffle": shuffle, "validation": held}

    kinds = [*units, loss]
    reasons = ["padding"] * (padded and any(kind.positions or kind.rows for kind in kinds))
    reasons += ["accumulate=2"] * ("accumulate" in options and any(kind.rows for kind in kinds))
    if reasons:
        with pytest.raises(ValueError, match="|".join(reasons)):
            jn.fit(net, **options)
        return
    expected, history, _ = oracle.train(
        net, data, loss.code, options["optimizer"], 2, size, 3, held, shuffle=shuffle and "y" in given
    )
    run = (
        jn.fit(net, seed=3, **options)
        if seed % 3
        else jn.fit_many(net, seeds=[1, 3], group_size=2, **options)[1]
    )
    assert_close(
        (run.model.params, run.model.state, run.history), (expected.params, expected.state, history), 1e-4
    )

    scores = jn.evaluate(
        run.model, held.x, held.y, loss=loss.code, mask=held.mask, sample_weight=held.sample_weight
    )
    assert_close(scores["loss"], oracle.evaluate(expected, held, loss.code), 1e-4)
    real = held.mask if padded else slice(None)
    outputs = jax.jit(net.apply)(expected.params, expected.state, held.x, mask=held.mask)[0]
    assert_close(run.model(held.x, mask=held.mask)[real], np.asarray(outputs)[real], 1e-4)
    if padded and not any(kind is UNITS["numbered"] for kind in units):
        assert_close(run.model(held.x[:1, held.mask[0]])[0], np.asarray(outputs)[0, held.mask[0]], 1e-4)


@pytest.mark.parametrize("seed", [s if s < 1 else pytest.param(s, marks=pytest.mark.slow) for s in range(48)])
def test_random_networks_losses_and_options(seed, monkeypatch):
    check_against_the_oracle(seed, monkeypatch)


MOMENTUM = optax.sgd(0.05, 0.5)
NOISY = around(jn.Dropout(0.3))


def in_form(form, data, size):
    """The data as the oracle takes it."""
    batches = oracle.batches_of(data, size)
    return {"arrays": data, "list": batches, "function": lambda: iter(batches)}[form]


def fit(start, data, epochs, size, **options):
    """`fit` on data as the oracle takes it."""
    given = data._asdict() if isinstance(data, jn.Batch) else {"x": data}
    options = {"loss": MSE, "optimizer": MOMENTUM, "seed": 3} | given | options
    return jn.fit(start, epochs=epochs, batch_size=size, **options)


def plain(net, data, epochs, size, **options):
    return oracle.train(net, data, MSE, MOMENTUM, epochs, size, 3, shuffle=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "size"), [(11, 4), (11, 11), (6000, 2500)])
def test_rows_come_in_the_oracles_order(rows, size):
    """6,000 rows are shuffled two epochs at a time, and a single batch is not shuffled."""
    data = jn.Batch(*np.random.default_rng(0).normal(size=(2, rows, 3)).astype(np.float32))
    assert_as_the_oracle(fit(NOISY, data, 3, size), plain(NOISY, data, 3, size))


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["none", "by row", "by position, under a mask"])
@pytest.mark.parametrize("form", ["list", "function"])
def test_sources_of_batches(form, weights):
    rng = np.random.default_rng(1)
    data, held = (draw_data(rng, rows, "mask" in weights, weights != "none") for rows in (11, 7))
    if "position" in weights:
        data = data._replace(sample_weight=3 * rng.random((11, 4), np.float32))
    data, held = in_form(form, data, 4), in_form(form, held, 4)
    assert_as_the_oracle(fit(NOISY, data, 2, 4, validation=held), plain(NOISY, data, 2, 4, validation=held))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["arrays", "list", "function"])
def test_a_continued_run_is_an_unbroken_one(form, tmp_path):
    net = around(jn.Sequential(jn.Dropout(0.3), Counting()))
    data = in_form(form, draw_data(np.random.default_rng(2), 11, False, form == "arrays"), 4)
    model, history, moments = expected = plain(net, data, 3, 4)

    first = fit(net, data, 1, 4)
    assert_as_the_oracle(run := fit(first, data, 2, 4), (model, {"loss": history["loss"][1:]}, moments))
    assert_close(run.optimizer_state, moments)

    stop = {"callbacks": [jn.Every(lambda run: True, steps=4)]}
    assert fit(net, data, 3, 4, checkpoint=tmp_path / "new", **stop).steps == 4
    assert_as_the_oracle(fit(net, data, 3, 4, checkpoint=tmp_path / "new"), expected)

    assert fit(first, data, 2, 4, checkpoint=tmp_path / "continued", **stop).steps == 4
    assert_close(fit(first, data, 2, 4, checkpoint=tmp_path / "continued").model.params, model.params)


def norms(step):
    return {name: optax.tree.norm(getattr(step, name)) for name in ("params", "grads", "updates")}


@pytest.mark.parametrize(
    ("form", "unit", "steps", "options"),
    [
        ("arrays", "dropout", 2, {}),
        pytest.param("arrays", "centred", 4, {}, marks=pytest.mark.slow),
        pytest.param("arrays", "dropout", 7, {"accumulate": 2}, marks=pytest.mark.slow),
        pytest.param("list", "centred", 2, {"backprop": "autodiff"}, marks=pytest.mark.slow),
        pytest.param("function", "dropout", 5, {"devices": 2}, marks=pytest.mark.slow),
    ],
)
def test_epochs_of_so_many_steps_and_what_each_step_logs(form, unit, steps, options, tmp_path):
    """A pass has three batches, of which the last is short. The run is stopped in mid-pass, and resumed."""
    rng, net, by_step = np.random.default_rng(5), around(UNITS[unit].code), {}
    data, held = in_form(form, draw_data(rng, 11, False, True), 4), draw_data(rng, 7, False, True)
    both = {"steps_per_epoch": steps, "track": norms, "validation": held}
    expected = plain(net, data, 3, 4, step_history=by_step, **both)
    options |= both | {"checkpoint": tmp_path}
    assert fit(net, data, 3, 4, callbacks=[jn.Every(lambda run: True, steps=5)], **options).steps == 5
    assert_as_the_oracle(run := fit(net, data, 3, 4, **options), expected)
    assert_close(run.step_history, by_step | {"step": np.arange(1, 3 * steps + 1)}, 2e-5)
    assert run.epoch_ends.tolist() == [steps, 2 * steps, 3 * steps]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["replicas", "stack", "continued"])
def test_steps_per_epoch_and_track_on_the_other_paths(path, monkeypatch):
    net, by_step = around(jn.Tanh()), {}
    data, both = draw_data(np.random.default_rng(6), 19, False, False), {"steps_per_epoch": 2, "track": norms}
    expected = plain(net, data, 4, 8, step_history=by_step, **both)[0]
    if path == "replicas":
        counts = force_replicas(monkeypatch, 2)
        run = fit(net, data, 4, 8, **both)
        assert set(counts) == {2}
    elif path == "stack":
        options = both | {"loss": MSE, "optimizer": MOMENTUM, "epochs": 4, "batch_size": 8}
        run = jn.fit_many(net, data.x, data.y, seeds=[1, 3], group_size=2, **options)[1]
    else:
        run = fit(fit(net, data, 1, 8, **both), data, 3, 8, **both)
    assert_close(run.model.params, expected.params, 2e-5)
    for name, values in by_step.items():
        assert_close(run.step_history[name], values[-run.steps :], 2e-5)


RULES = {"clipped": clipped_dense(3), "sparse": Sparse(), "unit gradient": UnitGradient()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "form", "devices"),
    [
        ("clipped", "arrays", 2),
        ("sparse", "arrays", 2),
        ("sparse", "list", None),
        ("unit gradient", "function", None),
    ],
)
def test_a_users_backward_rule_sees_each_batch_as_it_is(rule, form, devices):
    data = in_form(form, draw_data(np.random.default_rng(3), 11, False, False), 4)
    run = fit(around(RULES[rule]), data, 2, 4, backprop="manual", devices=devices)
    assert_as_the_oracle(run, plain(for_the_oracle(RULES[rule]), data, 2, 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "backprop"), [("arrays", "manual"), ("function", None), ("list", "autodiff")]
)
def test_effects_are_those_of_the_plain_loop(form, backprop):
    witness, rng = Witness(), np.random.default_rng(4)
    net, data = around(jn.Function(witness.io)), in_form(form, draw_data(rng, 11, False, False), 4)
    expected, seen = plain(net, data, 2, 4), witness.take()
    assert [len(array) for array in seen] == [4, 4, 3] * 2
    run = fit(net, data, 2, 4, backprop=backprop)
    assert_close(witness.take(), seen)
    assert_as_the_oracle(run, expected)


@pytest.mark.parametrize("name", [*RULES, "io", "debug"])
def test_microbatches_refuse_backward_rules_and_effects(name):
    unit = RULES.get(name) or jn.Function(getattr(Witness(), name))
    data = draw_data(np.random.default_rng(5), 8, False, False)
    with pytest.raises(ValueError, match="accumulate"):
        fit(around(unit), data, 1, 4, backprop="manual", accumulate=2)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [Sparse(), jn.Function(jax.nn.relu)], ids=["unused backward", "custom_jvp"])
def test_microbatches_take_gradients_that_are_linear(unit):
    data = draw_data(np.random.default_rng(5), 8, False, False)
    assert_as_the_oracle(fit(around(unit), data, 1, 4, accumulate=2), plain(around(unit), data, 1, 4))


def check_replicas(count, monkeypatch):
    """Batches of 12, 12 and 3 rows: five replicas divide neither width, and outnumber the last one's rows."""
    counts, rng = force_replicas(monkeypatch, count), np.random.default_rng(6)
    net = around(jn.Sequential(jn.Dropout(0.3), jn.Function(jnp.sin)))
    data, held = draw_data(rng, 27, True, True), draw_data(rng, 7, True, True)

    def assert_split():
        assert max(counts, default=1) == count
        counts.clear()

    expected, run = plain(net, data, 2, 12, validation=held), fit(net, data, 1, 12, validation=held)
    assert_split()
    assert_close(run.history["val_loss"], expected[1]["val_loss"][:1])
    assert_close(fit(run, data, 1, 12, validation=held).model.params, expected[0].params)
    assert_split()

    source = in_form("function", data, 12)
    assert_as_the_oracle(fit(net, source, 2, 12), plain(net, source, 2, 12))
    assert_split()


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_replicas_share_a_batch(count, monkeypatch):
    check_replicas(count, monkeypatch)


FIVE_REPLICAS = """
import conftest, pytest
from training import test_oracle
test_oracle.check_replicas(5, pytest.MonkeyPatch())
"""


@pytest.mark.slow
def test_five_replicas_share_a_batch():
    """Each waits for the others in one of XLA's threads, whose number is fixed when JAX starts."""
    require_kernel()
    environment = os.environ | {"PJRT_NPROC": "5", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", FIVE_REPLICAS], check=True, env=environment, timeout=180)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clipped", "sparse", "effect", "centred"])
def test_replicas_leave_other_code_whole(name, monkeypatch):
    counts, witness = force_replicas(monkeypatch, 2), Witness()
    unit = (RULES | {"effect": jn.Function(witness.io), "centred": UNITS["centred"].code})[name]
    data = draw_data(np.random.default_rng(7), 11, False, False)
    expected, seen = plain(for_the_oracle(unit), data, 2, 8), witness.take()
    assert_as_the_oracle(fit(around(unit), data, 2, 8, backprop="manual"), expected)
    assert [len(array) for array in witness.take()] == [len(array) for array in seen]
    assert max(counts, default=1) == 1


def every_optimizer():
    """All that optax names as one, at a rate where it takes one, and the wrappers around others."""
    contrib, adam, found = optax.contrib, optax.adam(0.01), {}
    for module in optax, contrib:
        for name, make in vars(module).items():
            if (
                inspect.isfunction(make)
                and not name.startswith(("scale_by", "_"))
                and name not in ("sam", "schedule_free")
            ):
                first = next(iter(inspect.signature(make).parameters), "")
                if first in ("learning_rate", "max_learning_rate") and name not in (
                    "dpsgd",
                    "noisy_sgd",
                    "lbfgs",
                ):
                    found[name] = lambda make=make: make(0.01)
    return found | {
        "lbfgs": optax.lbfgs,
        "noisy_sgd": lambda: optax.noisy_sgd(0.01, key=0),
        "mechanize": lambda: contrib.mechanize(adam),
        "schedule_free": lambda: contrib.schedule_free(optax.rmsprop(0.01), 0.01),
        "chained schedule_free": lambda: optax.chain(optax.clip(1), contrib.schedule_free_sgd(0.1)),
        "sam": lambda: contrib.sam(adam, optax.sgd(0.1)),
        "opaque sam": lambda: contrib.sam(adam, optax.sgd(0.1), opaque_mode=True),
        "apply_if_finite": lambda: optax.apply_if_finite(adam, 3),
        "plateau in MultiSteps": lambda: optax.MultiSteps(
            optax.chain(adam, contrib.reduce_on_plateau(patience=1)), 2
        ),
        "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.01),
        "line search": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    }


def extras_for(name):
    """What each optimiser's own documentation says to pass."""

    def extras(value, grads, loss_at):
        if name in ("lbfgs", "line search"):
            return {"value": value, "grad": grads, "value_fn": loss_at}
        if name in ("polyak_sgd", "momo", "momo_adam", "plateau in MultiSteps", "dog", "dowg"):
            return {"value": value}
        if name == "opaque sam":
            return {"grad_fn": lambda params, _: jax.grad(loss_at)(params)}
        return {"obj_fn": loss_at} if name == "sophia" else {}

    return extras


OPTIMIZERS = every_optimizer()
RESUMED = "sophia", "opaque sam", "plateau in MultiSteps", "chained schedule_free", "noisy_sgd"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_every_optimizer_equals_a_plain_loop_and_resumes(name, tmp_path):
    (x, y), net, make = blobs(24), jn.Dense(3), OPTIMIZERS[name]
    # Cross-entropy's gradient lacks a direction, in which an optimiser that decomposes it magnifies rounding.
    y = np.eye(3, dtype=np.float32)[y]
    expected, _, moments = oracle.train(net, jn.Batch(x, y), MSE, make(), 2, 8, extras=extras_for(name))
    params = expected.params
    if "schedule_free" in name:
        params = optax.contrib.schedule_free_eval_params(
            moments if hasattr(moments, "z") else moments[-1], params
        )
    options = {"loss": MSE, "batch_size": 8, "shuffle": False, "validation": (x, y)}
    if name in RESUMED or "schedule_free" in name:
        jn.fit(net, x, y, optimizer=make(), epochs=1, checkpoint=tmp_path, **options)
        options["checkpoint"] = tmp_path
    run = jn.fit(net, x, y, optimizer=make(), epochs=2, **options)
    assert_close(
        (run.model.params, run.history["val_loss"][-1]),
        (params, MSE(net.apply(params, {}, x)[0], y).mean()),
        1e-4,
    )


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "two sets of parameters"),
        (optax.contrib.dpsgd(0.1, 1.0, 0.1, 0), "each example's own gradient"),
        (
            optax.chain(
                optax.GradientTransformationExtraArgs(lambda _: (), lambda g, s, p, *, hessian, **_: (g, s))
            ),
            "hessian",
        ),
    ],
)
def test_other_optimizers_are_refused_with_the_reason(optimizer, reason):
    with pytest.raises(ValueError, match=reason):
        jn.fit(jn.Dense(3), *blobs(), loss=CE, optimizer=optimizer)
