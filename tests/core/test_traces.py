"""What is read from a jaxpr, however deep in it that lies."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback

from jaxnet.core import traces

X = np.arange(3, dtype=np.float32)


def with_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: (function(*primals), tangents[0]))
    return wrapped


NESTINGS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda h, _: (f(h), None), x, length=1)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda c: c[0] < 1, lambda c: (1, f(c[1])), (0, x))[1],
    "cond": lambda f: lambda x: lax.cond(x[0] < 1, f, jnp.sin, x),
    "custom_jvp": with_custom_jvp,
    "two deep": lambda f: jax.jit(jax.checkpoint(f)),
}
nestings = pytest.mark.parametrize("nested", NESTINGS.values(), ids=NESTINGS)


def jaxpr_of(function):
    return traces.trace(function, X)[0]


@nestings
def test_calls_into_python_are_effects(nested):
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    for function in (
        lambda x: (jax.debug.print("{}", x), x)[1],
        lambda x: (jax.debug.callback(print, x), x)[1],
        lambda x: io_callback(np.sin, shape, x),
        lambda x: jax.pure_callback(np.sin, shape, x),
    ):
        assert traces.has_effects(jaxpr_of(nested(function)))
    with_policy = jax.checkpoint(jnp.sin, policy=jax.checkpoint_policies.dots_saveable)
    assert not traces.has_effects(jaxpr_of(nested(with_policy)))


@nestings
def test_a_custom_gradient_is_a_backward_rule(nested):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-1, 1),))
    for function in (
        clipped,
        jax.custom_gradient(lambda x: (x, jnp.sign)),
        lambda x: jax.custom_derivatives.linear_call(lambda _, v: v, lambda _, g: jnp.sign(g), (), x),
    ):
        assert traces.has_custom_gradient(jaxpr_of(nested(function)))


def test_jaxs_own_functions_are_plain():
    for function in (
        *(jax.nn.relu, jax.nn.softplus, jax.nn.softmax, jax.nn.silu, jax.nn.logsumexp, jnp.sort, jnp.sinc),
        lambda x: jnp.linalg.solve(jnp.eye(3), x),
        lambda x: jnp.einsum("i,j->ij", x, x),
        lambda x: jnp.searchsorted(x, x),
        lambda x: jnp.nonzero(x, size=2),
        lambda x: jnp.ldexp(*jnp.frexp(x)),
        lambda x: optax.sigmoid_binary_cross_entropy(x, x),
    ):
        assert not traces.has_custom_gradient(jaxpr_of(function))
        assert not traces.has_effects(jaxpr_of(function))


@nestings
def test_numbers_are_the_telling_scalars(nested):
    held, key = jnp.float32(0.25), jax.random.key(7)

    def function(x):
        x = jnp.where(x > 0, x * held + 1 / 3, -jnp.inf) * np.array([5.0, 6.0, 7.0])
        jax.random.key_data(key)
        return jnp.minimum(2 * x - 1, jnp.finfo(x.dtype).max) + 40

    assert traces.numbers(jaxpr_of(nested(function))) == [0.25, 0.333333, 40]


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.adam(3e-4), [-3e-4, 1e-8, 0.001, 0.1, 0.9, 0.999]),
        (
            optax.adamw(optax.cosine_decay_schedule(0.01, 700), weight_decay=0.05),
            [1e-8, 0.001, 0.01, 0.05, 0.1, 0.9, 0.999, 3.14159, 700],
        ),
        (optax.sgd(0.03, momentum=0.8), [-0.03, 0.8]),
        (optax.MultiSteps(optax.sgd(0.03), 8), [-0.03, 7, 8]),
    ],
)
def test_an_optimizers_numbers_are_its_settings(optimizer, expected):
    assert traces.numbers(traces.trace(optimizer.update, X, optimizer.init(X), X)[0]) == expected


@nestings
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_unrelated_effects_do_not_run(nested, outer):
    calls = []

    def unit(x):
        jax.debug.callback(calls.append, x)
        return x + X

    def function(given):
        io_callback(calls.append, None, given["x"], ordered=True)
        return {"y": nested(unit)(given["x"]), "nothing": None, "one": 1.0}

    result = outer(traces.without_unused(function))({"x": X, "mask": None})
    jax.effects_barrier()
    assert not calls
    assert (result["y"].tolist(), result["nothing"], result["one"]) == ([0, 2, 4], None, 1)
    assert not traces.has_effects(traces.trace(traces.without_unused(function), {"x": X})[0])


def test_a_callback_whose_answer_is_used_runs_once():
    calls = []

    def answer(x):
        calls.append(x)
        return x + 1

    @jax.jit
    def unit(x):
        return io_callback(answer, x, x), io_callback(answer, x, -x)

    assert traces.without_unused(lambda x: unit(x)[0])(X).tolist() == [1, 2, 3]
    jax.effects_barrier()
    assert len(calls) == 1


def test_a_pruned_function_may_close_over_tracers():
    def total(w):
        return traces.without_unused(lambda x: jax.nn.relu(w * x).sum())(X)

    assert jax.jit(jax.grad(total))(2.0) == 3


def test_writes_to_a_reference_count_as_used():
    def function(x):
        total = jax.new_ref(jnp.zeros(3))
        lax.fori_loop(0, 2, lambda *_: total.__setitem__(..., total[...] + x), None)
        return total[...]

    assert jax.jit(traces.without_unused(function))(X).tolist() == [0, 2, 4]
