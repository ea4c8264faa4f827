import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import CE, MSE, assert_close, blobs, initial
from sklearn import metrics as oracle

import jaxnet as jn
from jaxnet import losses

rng = np.random.default_rng(0)
OUTPUTS, REALS = rng.normal(size=(2, 6, 4)) * 2
LABELS, BITS = np.array([0, 1, 2, 3, 1, 0]), (REALS > 0).astype(int)
TARGETS = {
    "cross_entropy": (CE, LABELS),
    "smoothed": (losses.CrossEntropy(0.1), LABELS),
    "soft targets": (CE, rng.dirichlet(np.ones(4), 6)),
    "binary_cross_entropy": (losses.binary_cross_entropy, BITS),
    "binary smoothed": (losses.BinaryCrossEntropy(0.2), BITS),
    "logistic": (losses.logistic, 2 * BITS - 1),
    "perceptron": (losses.perceptron, 2 * BITS - 1),
    "mean_squared_error": (MSE, REALS),
    "half_squared_error": (losses.half_squared_error, REALS),
    "absolute_error": (losses.absolute_error, REALS),
    "huber": (losses.huber, REALS),
    "scaled": (3 * losses.Huber(0.5), REALS),
    "gaussian_nll": (losses.gaussian_nll, REALS[:, :2]),
}
every_loss = pytest.mark.parametrize(("loss", "targets"), TARGETS.values(), ids=TARGETS)
both_paths = pytest.mark.parametrize("path", ["manual", "autodiff"])


def of_outputs(loss, outputs, targets, path, **options):
    """The mean loss and its gradient with respect to the outputs."""
    net = jn.Function(lambda params, x: params["outputs"], lambda key, x: {})
    (value, _), grads = jn.value_and_grad(net, loss, backprop=path)(
        {"outputs": jnp.asarray(outputs, float)}, {}, np.zeros(1), targets, **options
    )
    return value, grads["outputs"]


def test_every_exported_loss_is_tested():
    assert {
        name for name in losses.__all__ if isinstance(getattr(losses, name), losses.Loss)
    } <= TARGETS.keys()


@every_loss
def test_backward_agrees_with_autodiff_and_finite_differences(loss, targets, float64, monkeypatch):
    dvalues, direction = np.random.default_rng(1).normal(size=6), np.random.default_rng(2).normal(size=(6, 4))

    def total(outputs):
        return loss(outputs, targets) @ dvalues

    automatic = jax.grad(total)(OUTPUTS)
    monkeypatch.delattr(jax, "vjp")
    manual = loss.backward(*map(jnp.asarray, (OUTPUTS, targets, dvalues)))
    assert_close(manual, automatic, 1e-10)
    assert_close(
        np.vdot(manual, direction),
        (total(OUTPUTS + 1e-6 * direction) - total(OUTPUTS - 1e-6 * direction)) / 2e-6,
    )


@every_loss
def test_shapes_never_broadcast(loss, targets):
    for wrong in targets[:1], targets[None], np.zeros((6, 3)):
        with pytest.raises(jn.ShapeError):
            loss(OUTPUTS, wrong)


@every_loss
@both_paths
@pytest.mark.slow
def test_a_target_of_weight_zero_may_be_nan(loss, targets, path):
    spoiled = np.array(targets, float)
    spoiled[0] = np.nan
    value, gradient = of_outputs(loss, OUTPUTS, spoiled, path, sample_weight=np.arange(6) > 0)
    rest = of_outputs(loss, OUTPUTS[1:], targets[1:], path)
    assert_close((value, gradient[1:], gradient[0]), (*rest, np.zeros(4)))


@pytest.mark.slow
def test_values_match_scikit_learn_and_closed_forms():
    p, q = jax.nn.softmax(OUTPUTS), jax.nn.sigmoid(OUTPUTS).ravel()
    assert_close(CE(OUTPUTS, LABELS).mean(), oracle.log_loss(LABELS, p))
    assert_close(
        losses.CrossEntropy(0.1)(OUTPUTS, LABELS), -(np.log(p) * (0.9 * np.eye(4)[LABELS] + 0.025)).sum(1)
    )
    assert_close(losses.binary_cross_entropy(OUTPUTS, BITS).mean(), oracle.log_loss(BITS.ravel(), q))
    assert_close(losses.logistic(OUTPUTS, 2 * BITS - 1).mean(), oracle.log_loss(BITS.ravel(), q))
    assert_close(MSE(OUTPUTS, REALS).mean(), oracle.mean_squared_error(REALS, OUTPUTS))
    assert_close(losses.absolute_error(OUTPUTS, REALS).mean(), oracle.mean_absolute_error(REALS, OUTPUTS))
    assert_close(losses.half_squared_error([[1, 2]], [[0, 0]]), [2.5])
    assert_close(losses.huber([0.5, 3], [0, 0]), [0.125, 2.5])
    assert_close(losses.perceptron([2, 2, -3], [1, -1, 1]), [0, 2, 3])
    assert_close(
        losses.gaussian_nll([[1, np.log(4)]], [3]), [-np.log(np.exp(-0.5) / (2 * np.sqrt(2 * np.pi)))]
    )


def test_a_column_lines_up_with_a_vector():
    assert_close(MSE([[1], [2], [3]], [1, 2, 3]), np.zeros(3))
    assert_close(MSE([1, 2, 3], [[1], [2], [3]]), np.zeros(3))
    assert_close(losses.absolute_error(np.uint8([1]), np.uint8([3])), [2])


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda o, t: ((o - t) ** 2).mean(-1), "broadcasts outputs"),
        (lambda o, t: (o[:, 0] - t)[:2], "one value for each"),
    ],
)
def test_slips_in_a_users_loss_are_caught(loss, message):
    with jax.numpy_rank_promotion("allow"), pytest.raises(jn.ShapeError, match=message):
        jn.fit(jn.Dense(1), np.ones((3, 1)), np.ones(3), loss=loss)


@both_paths
def test_extreme_logits(path):
    assert_close(of_outputs(CE, [[-np.inf, 0, 0]], [1], path), (np.log(2), [[0, -0.5, 0.5]]))
    assert_close(of_outputs(CE, [[-431, 279, 427]], [0], path), (858, [[-1, 0, 1]]))
    assert_close(
        of_outputs(losses.binary_cross_entropy, [np.inf, -500, 0], [1, 1, 1], path),
        ((500 + np.log(2)) / 3, [0, -1 / 3, -1 / 6]),
    )


@both_paths
def test_kinks(path):
    assert_close(of_outputs(losses.absolute_error, [1], [1], path)[1], [0])
    assert_close(of_outputs(losses.perceptron, [0], [1], path)[1], [-1])


def test_impossible_labels_give_nan_in_the_pure_functions():
    assert np.isnan(CE(np.zeros((3, 4)), np.array([4, -1, 1.5]))).all()
    assert np.isnan(losses.binary_cross_entropy(np.zeros(2), np.array([2, -1]))).all()


@pytest.mark.parametrize(
    ("loss", "outputs", "label"),
    [
        (CE, 4, 4),
        (CE, 4, -1),
        (CE, 4, 1.5),
        (losses.binary_cross_entropy, 1, 2),
        (losses.binary_cross_entropy, 1, -1),
        (losses.logistic, 1, 0),
    ],
)
def test_impossible_labels_are_refused_by_row(loss, outputs, label):
    with pytest.raises(jn.DataError, match=f"y, row 2, holds {label}"):
        jn.fit(jn.Dense(outputs), np.ones((4, 1)), np.array([1, 1, label, 1]), loss=loss)


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        (jn.Softmax(), CE),
        (jn.Sequential(jn.Softmax(), jn.Flatten()), 2 * CE),
        (jn.Function(jax.nn.softmax), CE),
        (jn.Sigmoid(), losses.binary_cross_entropy),
    ],
)
def test_probabilities_are_refused_by_a_loss_for_logits(last, loss):
    with pytest.raises(ValueError, match=r"takes logits.*Remove that node"):
        jn.value_and_grad(jn.Sequential(jn.Dense(2), last), loss)


@pytest.mark.parametrize(("penalty", "value"), [(losses.L2(0.5), 0.25 * 13), (losses.L1(0.5), 0.5 * 5)])
def test_penalties_touch_weights_only(penalty, value):
    params = {"dense": {"w": jnp.array([[2.0, -3.0, 0.0]]), "b": jnp.ones(3)}, "norm": {"scale": jnp.ones(3)}}
    assert_close(penalty(params), value)
    assert_close(penalty.backward(params), jax.grad(penalty)(params))


def score(outputs, y, **options):
    return jn.evaluate(jn.Model(jn.Standardize(), {}, {}), outputs, y, **options)


def test_metrics_match_scikit_learn():
    m, weights = jn.metrics, np.arange(6.0)

    def margin(outputs, targets):
        return outputs.max(axis=-1) - outputs.min(axis=-1)

    found = score(
        OUTPUTS,
        LABELS,
        loss=CE,
        metrics=[m.accuracy, m.error_rate, m.top_k(2), margin],
        sample_weight=weights,
        batch_size=4,
    )
    accuracy = oracle.accuracy_score(LABELS, OUTPUTS.argmax(1), sample_weight=weights)
    expected = {
        "loss": oracle.log_loss(LABELS, jax.nn.softmax(OUTPUTS), sample_weight=weights),
        "accuracy": accuracy,
        "error_rate": 1 - accuracy,
        "top_2": oracle.top_k_accuracy_score(LABELS, OUTPUTS, k=2, sample_weight=weights),
        "margin": np.average(np.ptp(OUTPUTS, axis=1), weights=weights),
    }
    assert_close(found, expected)
    found = score(OUTPUTS, REALS, loss=MSE, metrics=[m.rmse, m.mae], batch_size=4)
    assert_close(
        [found["rmse"] ** 2, found["mae"]],
        [oracle.mean_squared_error(REALS, OUTPUTS), oracle.mean_absolute_error(REALS, OUTPUTS)],
    )


def test_accuracy_knows_what_an_output_stands_for():
    accuracy = {"metrics": [jn.metrics.accuracy]}
    assert score(OUTPUTS, BITS, loss=losses.binary_cross_entropy, **accuracy)["accuracy"] == pytest.approx(
        ((OUTPUTS > 0) == BITS).mean()
    )
    x, y = np.array([[-1.0], [1.0]]), np.array([0, 1])
    assert jn.evaluate(jn.Model(jn.Sigmoid(), {}, {}), x, y, loss=MSE, **accuracy)["accuracy"] == 1
    with pytest.raises(ValueError, match="cannot tell which class"):
        score(x, y, loss=MSE, **accuracy)
    assert_close(jn.metrics.accuracy(np.zeros((2, 3)), [0, 1]), [1, 0])


def test_weights():
    assert (
        score(np.ones((2, 1)), np.zeros(2), loss=losses.absolute_error, sample_weight=[0, 1])["loss"] == 1.0
    )
    x, y = blobs(7)
    model = initial(jn.Dense(3), x)
    for class_weight, by_class in ({0: 3}, [3, 1, 1]), ("balanced", [1 / 3, 1 / 2, 1 / 2]):
        expected = np.average(CE(model(x), y), weights=np.array(by_class)[y])
        assert_close(jn.evaluate(model, x, y, loss=CE, class_weight=class_weight)["loss"], expected)
    with pytest.raises(ValueError, match="class 3, but the classes are 0 to 2"):
        jn.fit(model, x, y, loss=CE, class_weight={3: 1.0})


@pytest.mark.slow
def test_accuracy_reads_several_labels_a_row_under_a_users_loss():
    logits, accuracy = np.float32([[1, 2, -1], [-2, -1, -3], [0.2, -1, -1]]), [jn.metrics.accuracy]
    for outputs, loss in (logits, optax.sigmoid_binary_cross_entropy), (logits + 0.5, optax.squared_error):
        found = score(
            outputs, logits > 0, loss=lambda o, t, loss=loss: loss(o, t * 1.0).mean(-1), metrics=accuracy
        )
        assert found["accuracy"] == 1
    assert_close(jn.metrics.accuracy(logits, logits > 0), np.ones(3))
