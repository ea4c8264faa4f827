"""A user's causal unit gives each padded row what it gives alone, and any other unit is refused."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, initial
from jax import lax

import jaxnet as jn

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 6, 4)).astype(np.float32)
MASK = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 0, 0, 1, 0, 1], [0, 0, 1, 0, 0, 0]], bool)
KERNEL = RNG.normal(size=(3, 4, 4)).astype(np.float32) / 3
TABLE = jnp.asarray(RNG.normal(size=(6, 4)), jnp.float32)


def affine(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def min_gru(x):
    gate = jax.nn.sigmoid(x @ KERNEL[0])
    return lax.associative_scan(affine, (1 - gate, gate * x), axis=1)[1]


def lru(x):
    decay = jnp.exp(-jnp.exp(KERNEL[0, 0]) + 1j * KERNEL[0, 1])

    def row(u):
        inputs = jax.vmap(lambda step: (KERNEL[1] + 1j * KERNEL[2]) @ step)(u)
        return lax.associative_scan(affine, (decay[None] * jnp.ones((len(u), 4)), inputs))[1].real

    return jax.vmap(row)(x)


def shift(x, by=1):
    return jnp.pad(x, ((0, 0), (by, 0), (0, 0)))[:, : x.shape[1]]


def convolve(x, padding, dilation=1):
    layout = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x, jnp.asarray(KERNEL), (1,), [padding], None, (dilation,), layout)


def recur(x, reverse=False):
    def step(state, u):
        state = jnp.tanh(state + u)
        return state, state

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1), reverse=reverse)[1].swapaxes(0, 1)


def heads(x):
    return jax.nn.softmax(x.reshape(*x.shape[:2], 2, 2)).reshape(x.shape)


CAUSAL = {
    "sum": lambda x: lax.associative_scan(jnp.add, x, axis=1),
    "transposed": lambda x: lax.associative_scan(jnp.maximum, x.swapaxes(0, 1)).swapaxes(0, 1),
    "min_gru": min_gru,
    "lru": lru,
    "pad": lambda x: jnp.pad(x[:, :-1], ((0, 0), (1, 0), (0, 0))),
    "concatenate": lambda x: jnp.concatenate([jnp.ones_like(x[:, :1]), x[:, :-1]], 1),
    "convolution": lambda x: convolve(x, (2, 0)),
    "dilated and cropped": lambda x: convolve(x, (4, 4), 2)[:, : x.shape[1]],
    "sum of shifts": lambda x: sum(shift(x, by) @ KERNEL[by] for by in range(3)),
    "stack of shifts": lambda x: jnp.stack([x, shift(x)], -1).mean(-1),
    "halves": lambda x: jnp.concatenate([shift(x[..., 2:]), jax.nn.gelu(x[..., :2])], -1),
    "table": lambda x: shift(x) + TABLE[None, : x.shape[1]],
    "running mean": lambda x: jnp.cumsum(shift(x), 1) / (jnp.arange(x.shape[1]) + 1)[None, :, None],
    "scan": lambda x: recur(shift(x)),
    "heads": lambda x: heads(jax.nn.relu(shift(x))),
    "first": lambda x: shift(x) - x[:, :1],
}
OTHERS = {
    "reverse scan": lambda x: lax.associative_scan(jnp.add, x, reverse=True, axis=1),
    "reverse recurrence": lambda x: recur(x, reverse=True),
    "reverse cumsum": lambda x: lax.cumsum(x, 1, reverse=True),
    "next": lambda x: jnp.pad(x[:, 1:], ((0, 0), (0, 1), (0, 0))),
    "centred": lambda x: convolve(x, (1, 1)),
    "by length": lambda x: x / x.shape[1],
    "mean": lambda x: x - x.mean(1, keepdims=True),
    "last": lambda x: x + x[:, -1:],
    "roll": lambda x: jnp.roll(x, 1, 1),
    "flip": lambda x: x[:, ::-1],
    "sort": lambda x: jnp.sort(x, 1),
    "end of table": lambda x: x + TABLE[None, -x.shape[1] :],
    "countdown": lambda x: x * jnp.arange(x.shape[1])[None, ::-1, None],
    "count": lambda x: x * jnp.ones(x.shape[1]).sum(),
    "zero at the end": lambda x: jnp.pad(x[:, :-1], ((0, 0), (0, 1), (0, 0))),
    "branch": lambda x: 2 * x if x.shape[1] == 3 else x,
    "gradient branch": lambda x: lax.stop_gradient(x) if x.shape[1] == 3 else x,
    "attention": lambda x: jax.nn.softmax(x @ x.mT) @ x,
    "mean of rows": lambda x: x - x.mean(0, keepdims=True),
    "scan of rows": lambda x: lax.associative_scan(jnp.add, x),
}


def is_accepted(function, shape=X.shape):
    def run(x, mask):
        return jn.Function(lambda x: function(x)).apply({}, {}, x, mask=mask)

    try:
        jax.eval_shape(run, jax.ShapeDtypeStruct(shape, X.dtype), jax.ShapeDtypeStruct(shape[:2], bool))
    except jn.ShapeError as error:
        assert "padding would change its result" in str(error)
        return False
    return True


def hostile(x):
    """The input with NaN and huge values in its padding."""
    return np.where(MASK[..., None], x, np.array([np.nan, np.inf, 1e38, -1e38], np.float32))


def assert_rows_as_alone(function):
    @jax.jit
    def both(x):
        y, _ = jn.Function(lambda x: function(x)).apply({}, {}, x, mask=MASK)
        alone = [function(x[row, real][None])[0] for row, real in enumerate(MASK)]
        return y[MASK], jnp.concatenate(alone)

    padded, alone = both(hostile(X))
    assert_close(padded, alone, 1e-4)


def assert_gradients_as_alone(net, tolerance):
    params = initial(net, X).params

    def alone(params):
        rows = [net.apply(params, {}, X[row, real][None])[0] for row, real in enumerate(MASK)]
        return (jnp.concatenate(rows) ** 2).sum(-1).mean()

    expected = jax.jit(jax.grad(alone))(params)
    for path in "manual", "autodiff":
        step = jax.jit(jn.value_and_grad(net, lambda y: (y**2).sum(-1), backprop=path))
        assert_close(step(params, {}, hostile(X), mask=MASK)[1], expected, tolerance)


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_unit_is_accepted(name):
    assert is_accepted(CAUSAL[name])


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_unit_is_refused(name):
    assert not is_accepted(lambda x: OTHERS[name](shift(x) + x))


@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 2, 4), (1, 4, 4), (4, 4, 4)])
@pytest.mark.slow
def test_axes_of_one_size_are_not_confused(shape):
    assert [name for name, function in CAUSAL.items() if not is_accepted(function, shape)] == []


@dataclass(frozen=True)
class Unit(jn.Layer):
    name: str

    def init(self, key, x):
        return {"w": jax.random.normal(key, (4, 4)) / 2}, {}

    def forward(self, params, state, x, ctx):
        return CAUSAL[self.name](x @ params["w"]), state, None


@pytest.mark.parametrize(
    "name",
    ["concatenate", *(pytest.param(n, marks=pytest.mark.slow) for n in ("min_gru", "lru", "convolution"))],
)
def test_gradients_are_those_of_the_rows_alone(name):
    net = jn.Sequential(jn.Dense(4), Unit(name), jn.GlobalAveragePool())
    assert_gradients_as_alone(net, 1e-4)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_whatever_is_accepted_equals_the_rows_alone(seed):
    rng, accepted = np.random.default_rng(seed), 0
    for _ in range(6):
        pools = [CAUSAL if rng.random() < 0.75 else OTHERS for _ in range(3)]
        f, g, h = (pool[rng.choice(list(pool))] for pool in pools)
        function = functools.partial(lambda f, g, h, x: f(g(x)) + h(x), f, g, h)
        if is_accepted(function):
            accepted += 1
            assert_rows_as_alone(function)
        else:
            assert OTHERS in pools
    assert accepted


@pytest.mark.slow
def test_several_inputs_and_outputs_keep_their_masks():
    def unit(pair):
        a, b = pair
        return min_gru(a) + shift(b), min_gru(b)[:, 0]

    layer = jn.Function(unit)
    done = jax.jit(lambda x: layer.run({}, {}, (x, -x), jn.Context(mask=(MASK, MASK))))(hostile(X))
    alone = jax.jit(unit)((X[2:3, MASK[2]], -X[2:3, MASK[2]]))
    assert_close((done.y[0][2:3, MASK[2]], done.y[1][2:3]), alone)
    assert np.array_equal(done.mask[0], MASK) and done.mask[1] is None


@pytest.mark.slow
def test_long_sequences_take_few_traces():
    lengths = set()

    def noting(x):
        lengths.add(x.shape[1])
        return min_gru(x)

    assert is_accepted(noting, (2, 3000, 4))
    assert len(lengths) < 50


def test_a_proof_is_reused_only_while_the_layer_and_its_trace_are_the_same():
    lengths, amounts = [], [1]

    def rolling(x):
        lengths.append(x.shape[1])
        return jnp.roll(shift(x), 1, 1) if amounts[0] < 0 else shift(x, amounts[0])

    layer = jn.Function(rolling)
    for _ in range(2):
        jax.eval_shape(lambda x: layer.apply({}, {}, x, mask=MASK), X)
    assert lengths.count(1) == 1
    assert not is_accepted(lambda x: OTHERS["branch"](shift(x)))  # its trace at the padded length is the same
    amounts[0] = -1
    with pytest.raises(jn.ShapeError):
        layer.apply({}, {}, X, mask=MASK)


def test_a_late_look_ahead_is_refused_between_the_compared_lengths():
    def peeking(x):
        x = shift(x) + x
        return jnp.concatenate([x[:, :40], x[:, 40:42][:, ::-1], x[:, 42:]], 1) if x.shape[1] > 41 else x

    assert not is_accepted(peeking, (2, 100, 4))


def test_what_a_trace_does_not_show_is_refused():
    def through_ref(x):
        ref = jax.new_ref(jnp.zeros_like(x[:, :1]))
        ref[...] = x[:, -1:]
        return shift(x) + ref[...]

    flipping = jax.custom_vjp(lambda x: x)
    flipping.defvjp(lambda x: (x, None), lambda _, dy: (dy[:, ::-1],))
    assert not is_accepted(through_ref)
    assert not is_accepted(lambda x: flipping(shift(x)))


def scanned_distance(x):
    def step(before, now):
        return now, jnp.linalg.norm(now - before, axis=-1, keepdims=True) * now

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


SINGULAR_IN_PADDING = {
    "distance": lambda x, w: jnp.linalg.norm((x - shift(x)) @ w, axis=-1, keepdims=True),
    "scan": lambda x, w: scanned_distance(x @ w),
    "product": lambda x, w: jnp.tanh(jnp.cumprod(1 / ((x - shift(x)) @ w), 1)),
    "logarithm": lambda x, w: jnp.tanh(jnp.log((x - shift(x)) ** 2) @ w / 9) @ w,
}


@pytest.mark.parametrize(
    "name", ["distance", *(pytest.param(n, marks=pytest.mark.slow) for n in ("scan", "product", "logarithm"))]
)
def test_a_singularity_in_the_padding_stays_out_of_the_gradients(name):
    unit = jn.Function(
        lambda p, x: SINGULAR_IN_PADDING[name](x, p["w"]), lambda key, x: {"w": jnp.asarray(KERNEL[0])}
    )
    net = jn.Sequential(jn.Dense(4), unit, jn.GlobalAveragePool())
    assert_gradients_as_alone(net, 1e-3)
