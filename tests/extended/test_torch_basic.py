"""Outputs and gradients of basic layers and of losses against PyTorch's, over seeded random shapes."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch_oracle import assert_close, assert_same_function, draw, tensors

import jaxnet as jn

pytestmark = pytest.mark.parametrize("seed", range(3))


def channels_first(function):
    return lambda p, x: function(p, x.movedim(-1, 1)).movedim(1, -1)


def random_shape(rng, rank):
    """Rows, positions and an even number of channels."""
    *leading, pairs = draw(rng, rank, 2, 6)
    return (*leading, 2 * pairs)


SINGLE = {
    jn.Dense(5): lambda p, x: F.linear(x, p["w"].T, p["b"]),
    jn.Dense(3, bias=False): lambda p, x: F.linear(x, p["w"].T),
    jn.Sigmoid(): lambda p, x: torch.sigmoid(x),
    jn.Tanh(): lambda p, x: torch.tanh(x),
    jn.Softmax(): lambda p, x: F.softmax(x, -1),
    jn.ReLU(): lambda p, x: F.relu(x),
    jn.LeakyReLU(0.3): lambda p, x: F.leaky_relu(x, 0.3),
    jn.PReLU(): channels_first(lambda p, x: F.prelu(x, p["slope"])),
    jn.GELU(): lambda p, x: F.gelu(x),
    jn.SiLU(): lambda p, x: F.silu(x),
    jn.LayerNorm(): lambda p, x: F.layer_norm(x, x.shape[-1:], p["scale"], p["b"]),
    jn.RMSNorm(1e-3): lambda p, x: F.rms_norm(x, x.shape[-1:], p["scale"], 1e-3),
    jn.GroupNorm(2): channels_first(lambda p, x: F.group_norm(x, 2, p["scale"], p["b"])),
}


@pytest.mark.parametrize("layer", SINGLE, ids=repr)
def test_layers_of_one_input(layer, seed):
    rng = np.random.default_rng(seed)
    x = 3 * rng.normal(size=random_shape(rng, 2 + seed))
    x.flat[0] = 0  # the kink of the rectifiers
    assert_same_function(layer, SINGLE[layer], x, rng)


@pytest.mark.parametrize("train", [True, False])
def test_batch_norm(train, seed):
    rng = np.random.default_rng(seed)
    x = 2 + 3 * rng.normal(size=random_shape(rng, 2 + seed))
    state = {"mean": rng.normal(size=x.shape[-1]), "variance": rng.uniform(0.5, 2, x.shape[-1])}
    mean, variance = torch.tensor(state["mean"]), torch.tensor(state["variance"])
    reference = channels_first(lambda p, x: F.batch_norm(x, mean, variance, p["scale"], p["b"], train, 0.2))
    new = assert_same_function(jn.BatchNorm(momentum=0.8), reference, x, rng, train=train, state=state)
    if train:  # PyTorch averages the unbiased variance, and jaxnet the one that it normalised by
        count, kept = x.size // x.shape[-1], 0.8 * state["variance"]
        variance = kept + (variance.numpy() - kept) * (count - 1) / count
    assert_close(new, {"mean": mean, "variance": variance})


SEVERAL = {
    jn.Add(): (lambda a, b, c: a + b + c, ["ijk", "i1k", "ij1"]),
    jn.Multiply(): (lambda a, b, c: a * b * c, ["ijk", "i1k", "ijk"]),
    jn.Concatenate(): (lambda *x: torch.cat(x, -1), ["ijk", "ijl", "ijk"]),
    jn.Concatenate(1): (lambda *x: torch.cat(x, 1), ["ijk", "ilk"]),
    jn.InnerProduct(): (lambda a, b: torch.linalg.vecdot(a, b)[..., None], ["ijk", "i1k"]),
    jn.MatMul(): (torch.matmul, ["ijk", "ikl"]),
}


@pytest.mark.parametrize("layer", SEVERAL, ids=repr)
def test_layers_of_several_inputs(layer, seed):
    rng = np.random.default_rng(seed)
    function, shapes = SEVERAL[layer]
    sizes = dict(zip("ijkl", draw(rng, 4, 1, 6), strict=True))
    x = tuple(rng.normal(size=[sizes.get(axis, 1) for axis in shape]) for shape in shapes)
    assert_same_function(layer, lambda p, x: function(*x), x, rng)


TARGETS = {
    "real": lambda rng, shape: rng.normal(size=shape),
    "half as many": lambda rng, shape: rng.normal(size=(*shape[:-1], shape[-1] // 2)),
    "labels": lambda rng, shape: rng.integers(shape[-1], size=shape[:-1]),
    "distributions": lambda rng, shape: rng.dirichlet(np.ones(shape[-1]), shape[:-1]),
    "probabilities": lambda rng, shape: rng.uniform(-0.5, 1.5, shape).clip(0, 1),
    "signs": lambda rng, shape: rng.choice([-1.0, 1.0], shape),
}


def mean_of(function, **options):
    return lambda y, t: function(y, t, reduction="none", **options).mean(-1)


def cross_entropy(smoothing):
    def loss(y, t):
        t = t.movedim(-1, 1) if t.ndim == y.ndim else t
        return F.cross_entropy(y.movedim(-1, 1), t, reduction="none", label_smoothing=smoothing)

    return loss


def gaussian_nll(y, t):
    mean, log_variance = y.chunk(2, -1)
    return F.gaussian_nll_loss(mean, t, log_variance.exp(), full=True, eps=0, reduction="none").mean(-1)


binary_cross_entropy = mean_of(F.binary_cross_entropy_with_logits)
LOSSES = [
    (jn.losses.mean_squared_error, mean_of(F.mse_loss), "real"),
    (jn.losses.half_squared_error, lambda y, t: F.mse_loss(y, t, reduction="none").sum(-1) / 2, "real"),
    (jn.losses.absolute_error, mean_of(F.l1_loss), "real"),
    (jn.losses.Huber(1.7), mean_of(F.huber_loss, delta=1.7), "real"),
    (jn.losses.gaussian_nll, gaussian_nll, "half as many"),
    (jn.losses.cross_entropy, cross_entropy(0), "labels"),
    (jn.losses.CrossEntropy(0.2), cross_entropy(0.2), "labels"),
    (jn.losses.CrossEntropy(0.1), cross_entropy(0.1), "distributions"),
    (jn.losses.binary_cross_entropy, binary_cross_entropy, "probabilities"),
    (jn.losses.BinaryCrossEntropy(0.2), lambda y, t: binary_cross_entropy(y, 0.8 * t + 0.1), "probabilities"),
    (jn.losses.logistic, mean_of(F.soft_margin_loss), "signs"),
    (jn.losses.perceptron, lambda y, t: F.relu(-t * y).mean(-1), "signs"),
]


@pytest.mark.parametrize(("loss", "reference", "kind"), LOSSES, ids=[repr(row[0]) for row in LOSSES])
def test_losses(loss, reference, kind, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng, 2 + seed)
    y, targets, dvalues = 3 * rng.normal(size=shape), TARGETS[kind](rng, shape), rng.normal(size=shape[:-1])
    with jax.enable_x64(True):
        values, gradient = jax.jit(lambda y, t, d: (loss(y, t), loss.backward(y, t, d)))(y, targets, dvalues)
    y = tensors(y)
    expected = reference(y, torch.tensor(targets))
    expected.backward(torch.tensor(dvalues))
    assert_close((values, gradient), (expected, y.grad))
