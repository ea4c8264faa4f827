"""Each claim of the gallery, over several seeds."""

import importlib
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import assert_close
from jax.flatten_util import ravel_pytree

import jaxnet as jn

GALLERY = Path(__file__).parents[2] / "examples" / "gallery"
SEEDS = range(3)


@pytest.fixture
def script(request, monkeypatch):
    """The script that the test is named after."""
    monkeypatch.syspath_prepend(GALLERY)
    return importlib.import_module(request.node.name.removeprefix("test_"))


@pytest.fixture
def results(script, capsys):
    """Its result for each seed. The first is also printed and drawn."""
    results = [script.experiment(seed) for seed in SEEDS]
    with plt.rc_context():
        script.show(results[0])
    assert capsys.readouterr().out
    assert all(ax.get_ylabel() or ax.get_xlabel() for ax in plt.gcf().axes)
    plt.close()
    return results


def test_no_hidden_layer(results):
    for pairs in results:
        for classic, network in pairs.values():
            assert_close(network, classic, 1e-4)


def test_three_tasks(results):
    for tasks in results:
        assert len({model.net.nodes[:-1] for model, *_ in tasks.values()}) == 1
        assert max(score for *_, score in tasks.values()) < 0.06


def test_stochastic_descent(script, results):
    for gaps in results:
        assert (np.diff(gaps) < 0).all()
        assert np.polyfit(np.log(script.RATES), np.log(gaps), 1)[0] == pytest.approx(1, abs=0.2)


def test_weight_decay(results):
    for trained, modes in results:
        assert_close(trained, modes, 1e-4)
        assert np.linalg.norm(trained[0]) < 0.2 * np.linalg.norm(trained[-1])


def test_small_weights(script, results):
    for outputs in results:
        assert script.bend(outputs[0]) < 0.001
        assert script.bend(outputs[-1]) > 0.25


def test_early_stopping(results):
    for run, promised, delivered in results:
        curve = run.history["val_loss"]
        assert 1.2 * curve.min() < min(curve[0], curve[-1])
        excess = delivered - promised
        assert excess.mean() > 5 * excess.std() / np.sqrt(len(excess))


def test_width_and_depth(results):
    for wrong, runs, deep, shallow in results:
        assert wrong == 0
        narrow, middling, wide = np.median(np.reshape(runs.table["loss"], (3, -1)), axis=1)
        assert narrow > middling > 10 * wide
        depths = np.arange(1, 9)
        assert (deep, shallow) == (list(6 * depths + 1), list(3 * 2**depths - 2))


def test_separability(results):
    for *_, mistakes in results:
        assert mistakes["inputs"].min() > 0.2
        assert mistakes["hidden units"][-1] == 0


def test_ensembles(script, results):
    step = jax.jit(jn.value_and_grad(results[0][0][0].model.net, script.LOSS, penalty=script.PENALTY))
    spreads = []
    for runs, x, y, errors, together in results:
        ends = [step(run.model.params, {}, x, y) for run in runs]
        minima = [loss for (loss, _), grads in ends if abs(ravel_pytree(grads)[0]).max() < 1e-4]
        spreads.append(max(minima) / min(minima))
        assert together < errors.mean()
    assert np.median(spreads) > 1.02


def test_autoencoders(results):
    for angles, runs in results:
        assert angles[0].max() > 45
        assert angles[-1].max() < 1
        by_sgd = {
            r.settings["net"]: r.history["val_accuracy"][-1] for r in runs if r.settings["method"] == "SGD"
        }
        assert by_sgd["random"] < 0.25
        assert by_sgd["pre-trained"] > 0.5


def test_deeper_features(results):
    for *_, facts in results:
        pixels, shares = zip(*facts.values(), strict=True)
        assert pixels == (9, 25, 49)
        assert shares[-1] > shares[0] + 0.05


def test_word_vectors(script, results):
    for _, nearest in results:
        assert (script.KIND_OF[nearest] == script.KIND_OF).mean() > 0.9


def test_residual_depth(results):
    for runs in results:
        residual, plain, shallow = np.reshape(runs.table["accuracy"], (3, -1)).max(axis=1)
        assert min(residual, shallow) > 0.9
        assert plain < 0.25
        for run in runs[0], runs[3]:
            matrices = [w for w in jax.tree.leaves_with_path(run.model.params) if w[0][-1].key == "w"]
            assert sum(np.prod(w.shape[:-2]) for _, w in matrices) == 152


def test_cost_of_backward(results):
    size, forward, backward = np.hstack(results)
    assert size.max() > 100 * size.min()
    np.testing.assert_allclose(forward, 2 * size, rtol=0.05)
    assert (backward > forward).all()
    assert (backward < 2.1 * forward).all()


def test_stalled_learning(results):
    for *_, cases in results:
        for fault, (_, diagnosis, accuracy) in cases.items():
            if fault == "healthy":
                assert not diagnosis
                assert accuracy > 0.6
            else:
                assert fault in [finding.kind for finding in diagnosis]
                assert accuracy < 0.3


def test_noisy_xor(script, results):
    for misses, models, logistic in results:
        assert abs(script.probabilities(models[-1]) - script.TRUTH).max() < 0.1
        assert misses.max() > 0.3
        assert abs(script.probabilities(logistic) - 0.5).max() < 0.1


def test_encoder(script, results):
    for run, codes in results:
        assert_close(run.model(script.X).round(), script.X, 0)
        first, last = np.median(abs(codes - codes.round()), axis=(1, 2))[[0, -1]]
        assert first > 3 * last


def test_every_script_has_a_test_and_a_picture_in_the_docs():
    docs = GALLERY.parents[1] / "docs"
    for name in {path.stem for path in GALLERY.glob("*.py")} - {"exhibit"}:
        assert f"test_{name}" in globals()
        assert f"(pictures/{name}.png)" in (docs / "gallery.md").read_text(encoding="utf-8")
        assert (docs / "pictures" / f"{name}.png").stat().st_size < 60_000


def test_a_script_saves_its_picture(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(GALLERY.parents[1]))
    subprocess.run([sys.executable, GALLERY / "weight_decay.py", "--seed", "5"], cwd=tmp_path, check=True)
    assert plt.imread(tmp_path / "out" / "weight_decay.png").std() > 0
