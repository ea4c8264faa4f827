"""What must hold for every layer."""

import catalogue
import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from jax.flatten_util import ravel_pytree

import jaxnet as jn
from jaxnet.core import walk
from jaxnet.core.arrays import as_jax, floats
from jaxnet.core.layer import as_mask

every_case = pytest.mark.parametrize("case", catalogue.CASES.values(), ids=catalogue.CASES)


def test_every_exported_layer_is_in_the_catalogue():
    public = [getattr(jn, name) for name in jn.__all__]
    exported = {v for v in public if isinstance(v, type) and issubclass(v, jn.Layer)} - {jn.Layer}
    covered = set()
    for case in catalogue.CASES.values():
        covered |= {type(case.layer), *(type(layer) for _, layer in walk.layers(case.layer))}
    assert not exported - covered


@every_case
def test_backward_agrees_with_autodiff_and_finite_differences(case):
    report = jn.check_gradients(case.layer, case.x, mask=case.mask)
    assert report.rows
    assert report.ok, report


@every_case
def test_builtin_backward_uses_no_autodiff(case, monkeypatch):
    if isinstance(case.layer, jn.Function):
        pytest.skip("a user's function has no backward of its own")
    x, key = as_jax(case.x), jax.random.key(0)
    ctx = jn.Context(True, key, as_mask(case.mask, x))

    def both_sweeps(key):
        params, state = case.layer.init(key, x)
        done = case.layer.run(params, state, x, ctx)
        return params, case.layer.backward(params, done.cache, floats(done.y))[0]

    for name in ("grad", "value_and_grad", "vjp", "jvp", "linearize", "linear_transpose", "custom_vjp"):
        monkeypatch.delattr(jax, name)
    traced = jax.jit(both_sweeps).trace(key)
    chex.assert_trees_all_equal_shapes_and_dtypes(*traced.out_info)
    assert "custom_vjp" not in str(traced.jaxpr)


@every_case
@pytest.mark.slow
def test_transformations(case, float64):
    """jit and vmap change nothing, and first and second forward derivatives match finite differences."""
    x, key = as_jax(case.x), jax.random.key(0)
    params, state = case.layer.init(key, x)
    start, unravel = ravel_pytree((params, floats(x)))

    def apply(flat):
        params, free = unravel(flat)
        inputs = jax.tree.map(lambda fixed, given: fixed if given is None else given, x, free)
        return case.layer.apply(params, state, inputs, train=True, key=key, mask=case.mask)

    rng = np.random.default_rng(0)
    start, direction = np.asarray(start) + 0.05 * rng.normal(size=start.shape), rng.normal(size=start.shape)

    def along(t):
        return jnp.sin(ravel_pytree(apply(start + t * direction)[0])[0]).sum()

    @jax.jit
    def transformed(steps):
        values, slopes = jax.vmap(lambda t: jax.jvp(along, (t,), (1.0,)))(steps)
        return apply(start), along(0.0), values, slopes, jax.hessian(along)(0.0)

    step = 1e-6
    jitted, value, values, slopes, curvature = jax.device_get(transformed(np.array([-step, 0, step])))
    assert_close(jitted, apply(start), 1e-10)
    assert_close(values[1], value, 1e-10)
    assert_close(slopes[1], (values[2] - values[0]) / (2 * step), 1e-5)
    assert_close(curvature, (slopes[2] - slopes[0]) / (2 * step), 1e-5)


@every_case
def test_saving_round_trips(case, tmp_path):
    params, state = case.layer.init(jax.random.key(0), case.x)
    jn.save(tmp_path / "model", jn.Model(case.layer, params, state))
    loaded = jn.load(tmp_path / "model", custom=case.custom)
    assert loaded.net == case.layer
    assert hash(loaded.net) == hash(case.layer)
    chex.assert_trees_all_equal((loaded.params, loaded.state), (params, state), strict=True)
