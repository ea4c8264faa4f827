"""The kernel beneath the layers: where it is used, and that JAX's transformations see through it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CE, assert_close, initial
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxnet as jn
from jaxnet.kernel import library, threads
from jaxnet.kernel.vectors import AVX2
from jaxnet.runtime import prediction

pytestmark = pytest.mark.skipif(
    not library.host_registers(), reason="the kernel does not run on this platform"
)

RNG = np.random.default_rng(0)
X = RNG.standard_normal((12, 6, 5, 7), np.float32)
NET = jn.Sequential(jn.Conv(9, (3, 3), (2, 1)), jn.Tanh(), jn.Flatten(), jn.Dense(20))
SHAPES = jax.eval_shape(NET.init, jax.random.key(0), X)[0]
PARAMS = jax.tree.map(lambda a: RNG.standard_normal(a.shape, np.float32) / 8, SHAPES)


def ours(params, x):
    return NET.apply(params, {}, x)[0]


def plain(params, x):
    conv, dense = params["conv_0"], params["dense_0"]
    h = jax.lax.conv_general_dilated(x, conv["w"], (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return jnp.tanh(h + conv["b"][None, None, None]).reshape(len(x), -1) @ dense["w"] + dense["b"][None]


def kernel_calls(function, *arguments, **options):
    return (
        jax.jit(lambda *a: function(*a))
        .trace(*arguments)
        .lower(**options)
        .as_text()
        .count("@jaxnet_contract")
    )


def gradient(f):
    return jax.grad(lambda *given: jnp.sin(f(*given)).mean(), (0, 1))


def doubled(tree):
    return jax.tree.map(lambda a: jnp.stack([a, a / 2], 1), tree)


TRANSFORMS = {
    "grad": gradient,
    "jvp": lambda f: lambda *given: jax.jvp(f, given, given),
    "jvp of a bias": lambda f: (
        lambda p, x: jax.jacfwd(lambda b: f(p | {"conv_0": p["conv_0"] | {"b": b}}, x))(p["conv_0"]["b"])
    ),
    "second derivatives": lambda f: lambda *given: jax.jvp(gradient(f), given, given),
    "grad of grad": lambda f: gradient(lambda *given: 100 * gradient(f)(*given)[1]),
    "vmap of weights": lambda f: lambda p, x: jax.vmap(gradient(f), (1, None))(doubled(p), x),
    "vmap of rows": lambda f: lambda p, x: jax.vmap(gradient(f), (None, 0))(p, x[:, None]),
    "grad of vmaps": lambda f: gradient(
        lambda p, x: jax.vmap(jax.vmap(f, (None, 1)), (1, None))(doubled(p), doubled(x))
    ),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow
def test_transformations(name):
    transformed = TRANSFORMS[name](ours)
    assert kernel_calls(transformed, PARAMS, X)
    assert_close(jax.jit(transformed)(PARAMS, X), jax.jit(TRANSFORMS[name](plain))(PARAMS, X), 2e-5)


def test_it_runs_without_jit():
    with jax.disable_jit():
        assert_close(ours(PARAMS, X), plain(PARAMS, X))


@pytest.mark.parametrize("registers", [AVX2, None])
def test_other_processors(registers, monkeypatch):
    monkeypatch.setattr(library, "host_registers", lambda: registers)
    assert kernel_calls(ours, PARAMS, X) == (2 if registers else 0)
    assert_close(jax.jit(gradient(ours))(PARAMS, X), gradient(plain)(PARAMS, X))


def test_an_untested_jaxlib_gets_no_kernel(monkeypatch):
    monkeypatch.setattr(library.jaxlib.version, "__version__", "0.13.0")
    assert not library.is_enabled.__wrapped__()


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("JAXNET_KERNEL", "0")
    monkeypatch.setattr(library, "is_enabled", library.is_enabled.__wrapped__)
    assert "jaxnet_contract" not in str(jax.make_jaxpr(lambda *given: ours(*given))(PARAMS, X))


def test_debug_nans_finds_a_product():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="dot_general"):
        ours(PARAMS, X + np.inf)


def test_a_layer_is_linear_in_its_weights_and_bias():
    params, x = PARAMS["dense_0"], RNG.standard_normal((12, 135), np.float32)
    dy = RNG.standard_normal((12, 20), np.float32)
    (found,) = jax.linear_transpose(lambda p: jn.Dense(20).apply(p, {}, x)[0], params)(dy)
    assert_close(found, {"w": x.T @ dy, "b": dy.sum(0)})


def test_accelerators_exports_and_float64_use_plain_xla():
    assert not kernel_calls(ours, PARAMS, X, lowering_platforms=("cuda",))
    exported = jax.export.export(jax.jit(ours))(PARAMS, X)
    assert "jaxnet_contract" not in exported.mlir_module()
    assert_close(exported.call(PARAMS, X), plain(PARAMS, X))
    with jax.enable_x64(True):
        assert not kernel_calls(ours, *jax.tree.map(np.float64, (PARAMS, X)))


@pytest.mark.parametrize(("rows", "inputs", "calls"), [(8, 100, 1), (8, 1000, 0), (100, 1000, 1)])
def test_few_rows_on_large_weights_use_plain_xla(rows, inputs, calls):
    layer, params = jn.Dense(600, bias=False), {"w": np.ones((inputs, 600), np.float32)}
    x = np.ones((rows, inputs), np.float32)
    assert kernel_calls(lambda params, x: layer.apply(params, {}, x)[0], params, x) == calls


def test_several_devices():
    mesh, rows, expected = Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"), plain(PARAMS, X)
    by_hand = jax.shard_map(ours, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows)
    assert_close(jax.jit(by_hand)(PARAMS, X), expected)
    assert_close(jax.jit(ours, in_shardings=(None, NamedSharding(mesh, rows)))(PARAMS, X), expected)
    assert_close(jax.jit(ours)(*jax.device_put((PARAMS, X), jax.devices()[2])), expected)


def test_threads_change_no_bit():
    x, step = np.tile(X, (200, 1, 1, 1)), jax.jit(gradient(ours))
    with threads.sharing_cores(1000):
        alone = jax.device_get(step(PARAMS, x))
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: jax.device_get(step(PARAMS, x)), range(12)):
            assert_close(result, alone, 0)


CACHED = """
import sys, jax, numpy as np, jaxnet as jn
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
x = np.random.default_rng(0).normal(size=(64, 12, 12, 8))
net = jn.Sequential(jn.Conv(32, (3, 3)), jn.GlobalAveragePool())
run = jn.fit(net, x, np.arange(64) % 32, loss=jn.losses.cross_entropy, epochs=2, batch_size=32)
print(sum("cache_misses" in event for event in events), run.history["loss"][-1])
"""


@pytest.mark.slow
def test_the_persistent_cache_serves_another_process(tmp_path):
    command = [sys.executable, "-c", CACHED, tmp_path]
    first, second = (subprocess.check_output(command, text=True).split() for _ in range(2))
    assert int(first[0]) > 0
    assert second == ["0", first[1]]


def with_statistics(net, x):
    model = initial(net, x)
    params, state = jax.tree.map(
        lambda a: a + RNG.random(a.shape, np.float32) / 2, (model.params, model.state)
    )
    return jn.Model(net, params, state)


@jn.graph
def tangled(x):
    """Chains that can be folded into an epilogue, beside values that cannot, as they have a second reader."""
    conv, norm = jn.shared(jn.Conv(7, (3, 3), bias=False)), jn.shared(jn.BatchNorm())
    seen_twice = conv(jn.ReLU()(norm(conv(x))))
    x = jn.BatchNorm()(jn.ReLU()(jn.Conv(7, (1, 1))(norm(seen_twice) + seen_twice)))
    x = jn.ReLU()(jn.BatchNorm()(jn.BatchNorm()(jn.Conv(14, (3, 3), 2, groups=7)(x))))
    x = jn.ReLU()(jn.BatchNorm()(jn.Conv(8, (3, 3), groups=2, bias=False)(x)))
    return jn.BatchNorm()(jn.Dense(3)(jn.GlobalAveragePool()(x)))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.slow
def test_folding_changes_no_prediction(padded):
    model, y = with_statistics(tangled, X / 100), np.arange(12) % 3
    mask = np.arange(6)[None] < np.arange(12)[:, None] % 6 + 1 if padded else None
    expected = jax.jit(tangled.apply)(model.params, model.state, X, mask=mask)[0]
    assert_close(model(X, mask=mask), expected, 1e-4)
    assert_close(jn.evaluate(model, X, y, loss=CE, mask=mask)["loss"], CE(expected, y).mean(), 1e-4)


def test_batch_norm_and_relu_leave_no_pass_of_their_own():
    model = with_statistics(jn.Sequential(jn.Conv(9, (3, 3)), jn.BatchNorm(), jn.ReLU()), X)
    program = jax.jit(lambda *given: prediction._apply(model.net, *given, None, None))
    text = program.lower(model.params, model.state, X).compile().as_text()
    assert [" custom-call(" in line for line in text.splitlines() if "= f32[12,6,5,9]" in line] == [True]
