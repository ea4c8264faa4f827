"""Padding, splitting and batching change nothing that a user's code computes or sees."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from helpers import CE, MSE, assert_close, initial
from plain_path import (
    LIMIT,
    Sparse,
    UnitGradient,
    Witness,
    around,
    assert_as_the_oracle,
    clipped,
    clipped_dense,
    for_the_oracle,
    force_replicas,
)

import jaxnet as jn

SGD = optax.sgd(0.1)
slow = pytest.mark.slow


def rows(count, *positions, seed=0):
    return jn.Batch(*np.random.default_rng(seed).normal(size=(2, count, *positions, 3)).astype(np.float32))


def fit(net, data, **options):
    return jn.fit(net, **data._asdict(), **{"loss": MSE, "optimizer": SGD, "epochs": 2} | options)


def lengths(arrays):
    return [len(array) for array in arrays]


# Backward rules


@slow
def test_a_clipped_gradient_is_clipped_once_in_a_batch_large_enough_to_split():
    x, y = np.random.default_rng(0).normal(size=(128, 784)).astype(np.float32), np.arange(128) % 10
    model = initial(jn.Sequential(first=clipped_dense(256), relu=jn.ReLU(), last=jn.Dense(10)), x)
    run = jn.fit(model, x, y, loss=CE, optimizer=optax.sgd(1.0), epochs=1)
    assert_close(abs(run.model.params["first"]["w"] - model.params["first"]["w"]).max(), LIMIT, 1e-6)


@jax.custom_vjp
def pushed(array):
    """`Sparse`, as a function."""
    return array


pushed.defvjp(lambda array: (array, array), lambda array, gradient: (gradient + 0.01 * jnp.sign(array),))


@pytest.mark.parametrize(
    ("unit", "count"),
    [
        pytest.param(Sparse(), 9, id="sparse-9"),
        pytest.param(Sparse(), 130, id="sparse-130", marks=slow),
        pytest.param(UnitGradient(), 9, id="unit gradient-9", marks=slow),
        pytest.param(UnitGradient(), 130, id="unit gradient-130", marks=slow),
        pytest.param(jn.Function(pushed), 9, id="custom_vjp-9", marks=slow),
        pytest.param(jn.Remat(jn.Function(jax.jit(pushed))), 9, id="nested custom_vjp-9", marks=slow),
    ],
)
def test_a_nonlinear_backward_gets_no_padding_rows(unit, count):
    expected = oracle.train(for_the_oracle(unit), rows(count), MSE, SGD, 2, 128, shuffle=True)
    assert_as_the_oracle(fit(around(unit), rows(count), backprop="manual"), expected)


@dataclass(frozen=True)
class SparseOutputs(jn.losses.Loss):
    def forward(self, outputs, targets):
        return MSE(outputs, targets)

    def backward(self, outputs, targets, dvalues):
        return MSE.backward(outputs, targets, dvalues) + 0.01 * jnp.sign(outputs)


def pushed_loss(outputs, targets):
    return MSE(pushed(outputs), targets)


@slow
@pytest.mark.parametrize("loss", [SparseOutputs(), pushed_loss], ids=["backward", "custom_vjp"])
def test_nor_does_that_of_a_loss(loss):
    expected = oracle.train(jn.Dense(3), rows(9), pushed_loss, SGD, 2)
    assert_as_the_oracle(fit(jn.Dense(3), rows(9), loss=loss, backprop="manual"), expected)


def test_microbatches_refuse_a_backward_rule_in_a_loss():
    with pytest.raises(ValueError, match="accumulate"):
        fit(jn.Dense(3), rows(8), loss=lambda o, t: MSE(clipped(o), t), accumulate=2)


# Effects


def with_effect(place, effect):
    """A network, a loss and a penalty, one of which has the effect.

    An answer from the host could mix positions, so under a mask only a unit that reads it may ask for one.
    """
    units = {"unit": effect, "masking unit": lambda x, mask: jnp.where(mask[..., None], effect(x), 0)}
    return (
        around(jn.Function(units[place]) if place in units else jn.Tanh()),
        (lambda outputs, targets: MSE(effect(outputs), targets)) if place == "loss" else MSE,
        (lambda params: (effect(params["last"]["w"]) ** 2).sum() / 10) if place == "penalty" else None,
    )


@pytest.mark.parametrize(
    ("place", "kind", "masked"),
    [
        ("unit", "io", False),
        *(pytest.param(place, "io", False, marks=slow) for place in ("loss", "penalty")),
        *(pytest.param(place, "debug", False, marks=slow) for place in ("unit", "loss", "penalty")),
        *(pytest.param(place, "debug", True, marks=slow) for place in ("unit", "loss")),
        pytest.param("masking unit", "io", True, marks=slow),
    ],
)
def test_an_effect_happens_once_a_step_on_the_real_rows(place, kind, masked):
    witness, data = Witness(), rows(7)
    if masked:
        mask = np.arange(4) <= np.arange(7)[:, None] % 4
        data = rows(7, 4)._replace(mask=mask, sample_weight=np.linspace(1, 2, 28, dtype="f").reshape(7, 4))
    net, loss, penalty = with_effect(place, getattr(witness, kind))
    expected, seen = oracle.train(net, data, loss, SGD, 2, 4, shuffle=True, penalty=penalty), witness.take()
    run = fit(net, data, loss=loss, penalty=penalty, batch_size=4)
    found = witness.take()
    assert lengths(found) == lengths(seen) == ([3] * 4 if place == "penalty" else [4, 3] * 2)
    if not masked:  # padding may hold anything
        assert_close(found, seen)
    assert_as_the_oracle(run, expected)


@slow
@pytest.mark.parametrize("place", ["unit", "first unit", "loss"])
def test_the_default_recipe_measures_the_data_without_effects(place):
    witness = Witness()
    net, loss, _ = with_effect(place, witness.debug)
    net = jn.Sequential(jn.Function(witness.debug), net) if place == "first unit" else net
    x, y = rows(7)[:2]
    fit(net, jn.Batch(100 * x + 500, 100 * y), loss=loss, optimizer=None, batch_size=4)
    assert lengths(witness.take()) == [4, 3] * 2


@slow
@pytest.mark.parametrize("place", ["unit", "loss", "penalty"])
def test_value_and_grad_has_an_effect_once(place):
    witness, (x, y, *_) = Witness(), rows(7)
    net, loss, penalty = with_effect(place, witness.io)
    params = initial(net, x).params

    def total(params):
        return loss(net.apply(params, {}, x)[0], y).mean() + (penalty(params) if penalty else 0)

    expected, seen = jax.jit(jax.value_and_grad(total))(params), witness.take()
    (value, _), grads = jax.jit(jn.value_and_grad(net, loss, penalty=penalty))(params, {}, x, y)
    assert lengths(witness.take()) == lengths(seen)
    assert_close((value, grads), expected)


@slow
@pytest.mark.parametrize(("kind", "masked"), [("io", False), ("debug", False), ("debug", True)])
def test_predicting_and_evaluating_have_an_effect_once(kind, masked):
    witness, (x, y, *_) = Witness(), rows(13, 4)
    effect, mask = getattr(witness, kind), np.arange(4) <= np.arange(13)[:, None] % 4 if masked else None
    model = initial(around(jn.Function(effect)), x)
    model(x, mask=mask)
    assert lengths(witness.take()) == [13]
    jn.evaluate(model, x, y, loss=MSE, mask=mask)
    assert lengths(witness.take()) == [13]
    jn.evaluate(initial(jn.Dense(3), x), x, y, loss=lambda o, t: MSE(effect(o), t), mask=mask)
    assert lengths(witness.take()) == [13]


@slow
@pytest.mark.parametrize("group_size", [None, 2])
def test_each_member_of_a_sweep_has_its_effects_once(group_size):
    """Three members in groups of two would leave a spare place."""
    witness, (x, y, *_) = Witness(), rows(7)
    options = {"loss": MSE, "optimizer": SGD, "epochs": 2, "batch_size": 4, "group_size": group_size}
    jn.fit_many(around(jn.Function(witness.debug)), x, y, seeds=range(3), **options)
    assert sorted(lengths(witness.take())) == [3] * 6 + [4] * 6


def check_an_effect_of_validation(data, held, **options):
    witness = Witness()
    net = jn.Sequential(jn.Function(lambda x, train: x if train else witness.debug(x)), jn.Dense(3))
    fit(net, data, validation=held, batch_size=8, **options)
    seen = np.concatenate(witness.take())
    assert len(seen) == 2 * len(held.x)
    if held.mask is None:
        assert_close(np.sort(seen, axis=0), np.sort(np.concatenate([held.x] * 2), axis=0), 0)


@slow
@pytest.mark.parametrize("beside", ["nothing", "the default recipe", "a mask"])
def test_an_effect_outside_training_sees_each_validation_row_once(beside):
    data, held = rows(16, 4), rows(11, 4, seed=1)
    if beside == "a mask":
        data, held = (part._replace(mask=part.x[..., 0] > -1) for part in (data, held))
    check_an_effect_of_validation(data, held, optimizer=None if "recipe" in beside else SGD)


@slow
def test_replicas_do_not_repeat_an_effect_of_validation(monkeypatch):
    force_replicas(monkeypatch, 2)
    check_an_effect_of_validation(rows(16), rows(8, seed=1))


# Callbacks that change the user's code


def check_a_switch(switched, count, step):
    """From this step on, a callback has switched something on that had been off."""
    on = set()

    def unit(x, key, train):
        x = x + jax.random.normal(key, x.shape) if "noise" in on and train else x
        return x - x.mean(0, keepdims=True) if "centring" in on else x

    def loss(outputs, targets):
        if "contrast" in on:
            return -jnp.diag(jax.nn.log_softmax(outputs @ targets.T))
        return MSE(outputs, targets)

    net, data, held = around(jn.Function(unit)), rows(count), rows(6, seed=1)
    changes = {step: lambda: on.add(switched)}
    expected = oracle.train(net, data, loss, SGD, 3, 8, validation=held, shuffle=True, changes=changes)
    on.clear()
    callback = jn.Every(lambda run: on.add(switched), steps=step)
    run = fit(net, data, loss=loss, epochs=3, batch_size=8, validation=held, callbacks=[callback])
    assert_as_the_oracle(run, expected)


@slow
@pytest.mark.parametrize(
    ("switched", "count", "step"),
    [("contrast", 16, 2), ("contrast", 13, 3), ("centring", 13, 2), ("noise", 13, 3)],
)
def test_a_callback_switches_on_code_that_bears_no_padding(switched, count, step):
    check_a_switch(switched, count, step)


@slow
@pytest.mark.parametrize("switched", ["noise", "contrast"])
def test_a_callback_switches_on_code_that_replicas_cannot_share(switched, monkeypatch):
    counts = force_replicas(monkeypatch, 2)
    check_a_switch(switched, 16, 2)
    assert counts[0] == 2


# Graphs


def passing(x):
    nodes, edges = x["nodes"], x["edges"]
    return nodes + jax.ops.segment_sum(nodes[edges[:, 0]], edges[:, 1], len(nodes))


def passing_by_indexing(x):
    nodes, edges = x["nodes"], x["edges"]
    return nodes.at[edges[:, 1]].add(nodes[edges[:, 0]])


def gathering(x):
    """Each node hears from those that its row names, so there are as many rows of edges as of nodes."""
    return x["nodes"] + x["nodes"][x["edges"]].mean(1)


@slow
@pytest.mark.parametrize(
    ("function", "edges"), [(passing, 299), (passing, 300), (passing_by_indexing, 300), (gathering, 300)]
)
def test_a_graph_of_300_nodes_is_one_batch_whatever_its_edges(function, edges):
    nodes, y, *_ = rows(300)
    graph = {"nodes": nodes, "edges": np.random.default_rng(1).integers(300, size=(edges, 2), dtype=np.int32)}
    net, data = jn.Sequential(jn.Function(function), jn.Dense(3)), jn.Batch(graph, y)
    expected = oracle.train(net, data, MSE, SGD, 2, validation=data)
    assert_as_the_oracle(run := fit(net, data, validation=data), expected)
    assert_close(run.model(graph), net.apply(expected[0].params, {}, graph)[0])
    assert_close(jn.evaluate(run.model, graph, y, loss=MSE)["loss"], expected[1]["val_loss"][-1])
