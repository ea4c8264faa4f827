"""Comparing a layer with a PyTorch function of the same parameters, in float64."""

import jax
import numpy as np
import torch

import jaxnet as jn
from jaxnet.core.arrays import as_jax, floats
from jaxnet.core.layer import as_mask
from jaxnet.core.padding import without_padding


def draw(rng, count, low, high):
    return rng.integers(low, high, count).tolist()


def tensors(tree):
    return jax.tree.map(lambda a: torch.tensor(np.asarray(a), requires_grad=a.dtype.kind == "f"), tree)


def assert_close(actual, expected):
    def compare(a, b):
        b = b.detach().numpy() if torch.is_tensor(b) else b
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-9, equal_nan=False, strict=True)

    jax.tree.map(compare, actual, expected)


def assert_same_function(layer, reference, x, rng, mask=None, *, train=True, state=None):
    """Outputs at real positions and hand-written gradients equal those of `reference(params, x)`.

    Returns the layer's new state.
    """
    with jax.enable_x64(True):
        shapes, _ = jax.eval_shape(layer.init, jax.random.key(0), x)
        params = jax.tree.map(lambda p: rng.normal(size=p.shape) / max(p.shape[0], 1) ** 0.5, shapes)
        point = tensors((params, x))
        expected = reference(*point)
        dy = jax.tree.map(lambda y: rng.normal(size=y.shape), expected)

        @jax.jit
        def both_sweeps(params, x, dy, expected):
            done = layer.run(params, state or {}, x, jn.Context(train, None, as_mask(mask, x)))
            y, expected, dy = (without_padding(v, done.mask) for v in (done.y, expected, dy))
            return y, expected, dy, done.state, layer.backward(params, done.cache, dy)

        values = jax.tree.map(lambda y: y.detach().numpy(), expected)
        y, values, dy, state, gradients = jax.device_get(both_sweeps(params, as_jax(x), dy, values))
    assert_close(y, values)
    torch.autograd.backward(jax.tree.leaves(expected), jax.tree.leaves(tensors(dy)))
    assert jax.tree.structure(gradients) == jax.tree.structure(floats((params, x)))
    assert_close(gradients, jax.tree.map(lambda t: t.grad, point))
    return state
