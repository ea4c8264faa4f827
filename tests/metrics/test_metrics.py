"""Metrics of all the data, and what stopping goes by."""

import jax
import numpy as np
import optax
import pytest
from helpers import CE, MSE, assert_close, blobs
from sklearn import metrics as oracle

import jaxnet as jn
from jaxnet import metrics as m

rng = np.random.default_rng(0)
LOGITS, NOISE = rng.normal(size=(2, 30, 4, 3)).round(1).astype(np.float32)  # with ties
MASK, WEIGHTS = rng.random((30, 4)) < 0.7, rng.uniform(size=30)
KEPT = np.broadcast_to(WEIGHTS[:, None], MASK.shape)[MASK]
OF_CLASSES = [m.roc_auc, m.average_precision, m.precision, m.recall, m.f1]


def score(outputs, y, loss, metrics):
    model = jn.Model(jn.Standardize(), {}, {})
    found = jn.evaluate(
        model, outputs, y, loss=loss, metrics=metrics, mask=MASK, sample_weight=WEIGHTS, batch_size=7
    )
    return [found[metric.name] for metric in metrics]


@pytest.mark.parametrize("kind", ["one logit", "two classes", "three classes", "several labels"])
def test_metrics_of_classes_equal_scikit_learns(kind):
    columns = {"one logit": 1, "two classes": 2}.get(kind, 3)
    logits, noisy = LOGITS[..., :columns], (LOGITS + NOISE)[..., :columns]
    if "classes" in kind:
        y, loss, said = noisy.argmax(-1), CE, logits.argmax(-1)
        truth = np.eye(columns)[y]
        with jax.enable_x64(True):
            scores = np.asarray(jax.nn.log_softmax(np.float64(logits)))
        scores, truth = (a[..., 1] if columns == 2 else a for a in (scores, truth))
    else:
        y, loss, said = noisy > 0, jn.losses.binary_cross_entropy, logits > 0
        scores, truth = logits, y
    options = {"sample_weight": KEPT, "average": "macro" if columns == 3 else "binary"}
    expected = [
        f(truth[MASK], scores[MASK], sample_weight=KEPT)
        for f in (oracle.roc_auc_score, oracle.average_precision_score)
    ]
    expected += oracle.precision_recall_fscore_support(y[MASK], said[MASK], **options)[:3]
    assert_close(
        score(logits, y, loss, OF_CLASSES), expected, 1e-3 if "classes" in kind else 1e-6
    )  # rounding breaks ties


def test_r2_perplexity_and_a_metric_of_your_own():
    worst = m.Overall("worst", lambda outputs, targets, weights: np.abs(outputs - targets).max())
    y, labels = np.where(MASK[..., None], LOGITS + NOISE, np.nan), NOISE.argmax(-1)
    expected = oracle.r2_score(y[MASK], LOGITS[MASK], sample_weight=KEPT), np.abs(NOISE[MASK]).max()
    assert_close(score(LOGITS, y, MSE, [m.r2, worst]), list(expected))
    nats = oracle.log_loss(labels[MASK], jax.nn.softmax(LOGITS[MASK]), sample_weight=KEPT)
    assert_close(score(LOGITS, labels, CE, [m.perplexity]), [np.exp(nats)])


X, Y = blobs()
OPTIONS = {
    "loss": CE,
    "metrics": [m.roc_auc, m.accuracy],
    "optimizer": optax.adam(0.05),
    "validation": 0.3,
    "epochs": 25,
}


@pytest.mark.parametrize("name", ["val_roc_auc", "val_accuracy"])
@pytest.mark.slow
def test_monitor_picks_the_best_epoch_and_the_best_member(name):
    runs = jn.fit_many(
        jn.blocks.mlp([16, 3]), X, Y, seeds=range(3), group_size=3, monitor=name, patience=3, **OPTIONS
    )
    run = jn.fit(
        jn.blocks.mlp([16, 3]), X, Y, seed=runs.best.settings["seed"], monitor=name, patience=3, **OPTIONS
    )
    assert (run.best_epoch, run.epochs) == (run.history[name].argmax(), run.best_epoch + 4)
    assert_close(run.history[name].max(), max(runs.table[name]))
    for rows, entry in (run.validation_rows, "val_roc_auc"), (run.rows, "roc_auc"):
        expected = oracle.roc_auc_score(Y[rows], jax.nn.softmax(run.model(X[rows])), multi_class="ovr")
        assert_close(run.history[entry][run.best_epoch], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"monitor": "val_rocauc"}, "Did you mean 'val_roc_auc'"),
        ({"monitor": "val_accuracy", "validation": None}, "will have no 'val_accuracy'"),
        ({"monitor": "val_mine", "metrics": [m.Metric("mine", CE)]}, "say which values"),
    ],
)
def test_a_monitor_that_is_unclear_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        jn.fit(jn.Dense(3), X, Y, **OPTIONS | change)
