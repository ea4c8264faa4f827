"""`check_gradients` on units that compute in a narrower type than they are given."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest
from catalogue.case import normal

import jaxnet as jn

X = normal(2, 4, 2, 4)


def narrow(x):
    return jnp.tanh(x.astype(jnp.float32))


def attend(x):
    return jax.nn.dot_product_attention(x, x, x, is_causal=True)


UNITS = {
    "attention": attend,
    "attention in bfloat16": lambda x: attend(x.astype(jnp.bfloat16)).astype(x.dtype),
    "scan": lambda x: jax.lax.scan(lambda c, v: (narrow(c + v),) * 2, narrow(x[0]), x)[1].astype(x.dtype),
    "cond and remat": lambda x: jax.lax.cond(x.sum() > 0, jax.checkpoint(narrow), narrow, x).astype(x.dtype),
    "scatter and noise": lambda x: (
        narrow(x).at[jnp.array([0, 0])].add(narrow(x)) * jax.random.normal(jax.random.key(0), (), jnp.float32)
    ).astype(x.dtype),
}


@pytest.mark.parametrize("unit", UNITS.values(), ids=UNITS)
@pytest.mark.slow
def test_narrow_types_inside_a_unit_are_no_fault(unit):
    report = jn.check_gradients(jn.Sequential(jn.Dense(4), jn.Function(unit)), X)
    assert report.ok, report


@pytest.mark.parametrize(("error", "ok"), [(0, True), (1e-6, False)])
def test_a_small_fault_in_a_narrow_unit_is_found(error, ok):
    @dataclass(frozen=True)
    class Narrow(jn.Layer):
        def forward(self, params, state, x, ctx):
            return narrow(x), state, narrow(x)

        def backward(self, params, cache, dy):
            return {}, dy * (1 - cache**2) * (1 + error)

    assert jn.check_gradients(Narrow(), X).ok == ok


def test_a_wrong_custom_rule_is_found():
    wrong = jax.custom_jvp(lambda x: narrow(x).astype(x.dtype))
    wrong.defjvps(lambda dx, y, x: dx * (1 - y))
    assert not jn.check_gradients(jn.Function(wrong), X).ok


def test_the_check_runs_on_the_first_cpu_wherever_the_arrays_are():
    seen = []

    def note(x):
        seen.append(jax.config.jax_default_device)
        return x

    net, (first, second, third) = jn.Sequential(jn.Dense(2), jn.Function(note)), jax.devices("cpu")[:3]
    model = jax.device_put(jn.Model(net, *net.init(jax.random.key(0), X)), second)
    seen.clear()
    with jax.default_device(second):
        assert jn.check_gradients(model, jax.device_put(X, third)).ok
    assert seen[-1] == first
