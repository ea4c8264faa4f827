"""`diagnose` on trained models. `benchmarks/diagnoses.py` runs the whole suite on more seeds."""

import numpy as np
import optax
import pytest
from helpers import CE, blobs, initial

import jaxnet as jn
from benchmarks import diagnoses
from jaxnet.inspection.sample import Examined

CHOSEN = [
    "shuffled labels, digits",
    "equal weights, digits",
    "no activation, xor",
    "dropout of 0.95, digits",
    "rare positives",
    "sigmoid output",
    "100 outputs",
    "pixels to 255",
    "targets near 200,000",
    "class weights",
    "a loss with an offset",
    "6 sigmoids, Adam",
]


@pytest.mark.parametrize("name", CHOSEN)
@pytest.mark.slow
def test_mistakes_are_named_and_healthy_runs_pass(name):
    (case,) = (case for case in (*diagnoses.healthy(1), *diagnoses.planted(1)) if case.name == name)
    kinds = diagnoses.findings(case, 1)
    assert diagnoses.is_right(case, kinds), kinds


@pytest.mark.parametrize(
    ("loss", "best"), [(jn.losses.mean_squared_error, np.mean), (jn.losses.absolute_error, np.median)]
)
def test_the_best_constant_is_found_in_any_units(loss, best):
    x, _ = blobs(91)
    y = 2e5 + 1e4 * np.exp(x[:, 0])
    (found,) = Examined(initial(jn.Dense(1), x), x, y, loss, None).answers()
    assert found.best_constant.item() == pytest.approx(best(y), rel=1e-3)


@pytest.mark.slow
def test_a_run_that_learned_nothing_is_told_so_first():
    x, y = blobs()
    run = jn.fit(jn.Dense(3), x * 0, y, loss=CE, epochs=3)
    first, *_ = jn.diagnose(run, x * 0, y, loss=CE)
    assert first.kind == "no better than a constant"
    assert f"one answer for all inputs has {np.log(3):.3g}" in first.evidence
    assert "pass x, y and loss" in str(jn.diagnose(run))


@pytest.mark.slow
def test_the_range_test_after_a_run_is_for_that_runs_optimiser():
    (x, y), net = blobs(), jn.blocks.mlp([8, 3])
    options = {"loss": CE, "rates": [0.001, 0.03], "steps": 20}
    run = jn.fit(net, x, y, loss=CE, optimizer=optax.adam(0.5), epochs=1)
    test = jn.find_rate(run, x, y, **options)
    np.testing.assert_allclose(
        test.losses, jn.find_rate(net, x, y, optimizer=optax.adam, **options).losses, 1e-4
    )
    assert "scale_by_adam" in str(test)
    run = jn.fit(net, x, y, loss=CE, optimizer=optax.sgd(optax.linear_schedule(1, 0, 9)), epochs=1)
    with pytest.raises(ValueError, match="function of the rate"):
        jn.find_rate(run, x, y, **options)
