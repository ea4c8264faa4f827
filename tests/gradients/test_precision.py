"""Mixed precision narrows factors, and never the sum of a weight's gradient."""

import catalogue
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import MSE

import jaxnet as jn
from jaxnet.core import traces
from jaxnet.core.arrays import as_jax, floats
from jaxnet.core.layer import as_mask
from jaxnet.gradients.precision import mixed


@pytest.mark.parametrize(
    "layer",
    [
        jn.RNN(2, return_sequences=True),
        jn.GRU(2, return_sequences=True),
        jn.Bidirectional(jn.LSTM(1, return_sequences=True)),
    ],
    ids=["RNN", "GRU", "Bidirectional LSTM"],
)
@pytest.mark.slow
def test_autodiff_sums_a_gradient_over_many_steps_in_float32(layer):
    x, y = np.ones((1, 2000, 1), np.float32), np.ones((1, 2000, 2), np.float32)
    params, state = layer.init(jax.random.key(0), x)
    model = jn.Model(layer, jax.tree.map(lambda p: jnp.full_like(p, 0.125), params), state)

    def step(**options):
        run = jn.fit(model, x, y, loss=MSE, optimizer=optax.sgd(1.0), epochs=1, **options)
        return jax.tree.leaves(jax.tree.map(jnp.subtract, run.model.params, model.params))

    for narrow, wide in zip(step(backprop="autodiff", precision="bfloat16"), step(), strict=True):
        np.testing.assert_allclose(narrow, wide, rtol=0.03, atol=1e-4)


def narrow_sums(jaxpr):
    """The sizes of the sums that are taken in bfloat16."""
    placed = [e.outvars[0] for e in jaxpr.eqns if e.primitive.name == "pad"]  # slices, added to zeros
    for equation in jaxpr.eqns:
        is_sum = equation.primitive.name in ("add_any", "reduce_sum", "scatter-add")
        is_sum = is_sum and not any(v in placed for v in equation.invars)
        if is_sum and equation.outvars[0].aval.dtype == jnp.bfloat16:
            yield equation.outvars[0].aval.size
        for inner in traces.inner_jaxprs(equation):
            yield from narrow_sums(inner)


@pytest.mark.parametrize("case", catalogue.CASES.values(), ids=catalogue.CASES)
def test_no_layer_sums_a_weights_gradient_in_bfloat16(case):
    x, key = as_jax(case.x), jax.random.key(0)
    params, state = jax.eval_shape(case.layer.init, key, x)
    net = mixed(case.layer, frozenset(), manual=False)

    def total(params, state):
        y = net.run(params, state, x, jn.Context(True, key, as_mask(case.mask, x))).y
        return sum(part.sum() for part in jax.tree.leaves(floats(y))) + 0.0

    sizes = set(narrow_sums(traces.trace(jax.grad(total), params, state)[0]))
    assert not sizes & {weight.size for weight in jax.tree.leaves(params)}
