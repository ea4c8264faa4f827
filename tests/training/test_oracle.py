"""`fit`, `fit_many`, `evaluate` and `model(x)` give what a plain loop gives, or refuse for a true reason."""

import inspect
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from helpers import CE, MSE, assert_close, blobs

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
    options |= {"shuffle": False, "validation": held}

    kinds = [*units, loss]
    reasons = ["padding"] * (padded and any(kind.positions or kind.rows for kind in kinds))
    reasons += ["accumulate=2"] * ("accumulate" in options and any(kind.rows for kind in kinds))
    if reasons:
        with pytest.raises(ValueError, match="|".join(reasons)):
            jn.fit(net, **options)
        return
    expected, history, _ = oracle.train(net, data, loss.code, options["optimizer"], 2, size, 3, held)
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


@pytest.mark.parametrize("seed", [s if s < 4 else pytest.param(s, marks=pytest.mark.slow) for s in range(48)])
def test_random_networks_losses_and_options(seed, monkeypatch):
    check_against_the_oracle(seed, monkeypatch)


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
QUICK = "sophia", "opaque sam", "plateau in MultiSteps", "chained schedule_free", "noisy_sgd"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in OPTIMIZERS]
)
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
    if name in QUICK or "schedule_free" in name:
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
