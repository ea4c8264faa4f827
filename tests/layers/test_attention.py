"""Attention against a plain oracle, in one block, in many, and in the devices' kernels."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue.case import Case, normal
from export.test_export import in_onnxruntime, trained
from helpers import assert_close, initial

import jaxnet as jn
from jaxnet.layers import attending, fused_attention

MASK = np.array([[1] * 11, [0, 0, 1, 1, 0, 1, 1, 1, 1, 0, 0]], bool)
X, MEMORY = np.float32(normal(2, 11, 8)), np.float32(normal(2, 7, 3))
BIAS, ALLOWED = np.float32(normal(2, 4, 11, 11)), (normal(2, 11, 11) > 0) | np.eye(11, dtype=bool)[None]
CASES = {
    "plain": Case(jn.Attention(4), X),
    "grouped and rotary": Case(jn.Attention(4, causal=True, kv_heads=2, head_size=6, rotary=50), X, MASK),
    "cross": Case(jn.Attention(2, kv_heads=1, bias=False, scale=1.0), (X, MEMORY), (MASK, MASK[:, :7])),
    "pairs": Case(jn.Attention(4, causal=True), (X, X, ALLOWED, BIAS)),
    "one bias for all": Case(jn.Attention(4), (X, X, BIAS[:1, 0]), (MASK, MASK, None)),
}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(attending, "_BLOCK", 2)
    monkeypatch.setattr(attending, "_CAUSAL_SPANS", 2)
    monkeypatch.setattr(attending, "_MOST_KEPT", 0)
    jax.clear_caches()
    yield
    jax.clear_caches()


def oracle(layer, params, x, mask):
    """JAX's attention, with rotary positions as complex numbers."""
    queries, memory, *pairs = x if isinstance(x, tuple) else (x, x)
    masks = mask[:2] if isinstance(mask, tuple) else (mask, mask)
    masks = [
        np.ones(v.shape[:2], bool) if m is None else m for v, m in zip((queries, memory), masks, strict=True)
    ]

    def dense(name, x):
        return x @ params[name]["w"] + (params[name]["b"][None, None] if layer.bias else 0)

    def heads(name, x, real, count):
        y = dense(name, x).reshape(*x.shape[:2], count, -1)
        if not layer.rotary or name == "value":
            return y
        half = y.shape[-1] // 2
        angles = np.multiply.outer(real.cumsum(1), layer.rotary ** (-np.arange(half) / half))
        turned = (y[..., :half] + 1j * y[..., half:]) * np.exp(1j * angles)[:, :, None]
        return jnp.concatenate([turned.real, turned.imag], -1)

    pairs = [p[:, None] if p.ndim == 3 else p for p in pairs]
    mixed = jax.nn.dot_product_attention(
        heads("query", queries, masks[0], layer.heads),
        *(heads(name, memory, masks[1], layer.kv_heads or layer.heads) for name in ("key", "value")),
        bias=next((p for p in pairs if p.dtype != bool), None),
        mask=masks[1][:, None, None] & next((p for p in pairs if p.dtype == bool), True),
        is_causal=layer.causal,
        scale=layer.scale,
    )
    return dense("output", mixed.reshape(*queries.shape[:2], -1)), masks[0]


def assert_equals_the_oracle(case):
    layer, x, mask, _ = case
    params = trained(case).params
    expected, real = oracle(layer, params, x, mask)
    assert_close(jax.jit(layer.apply)(params, {}, x, mask=mask)[0][real], expected[real], 1e-4)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.slow
def test_one_block(case):
    assert_equals_the_oracle(case)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.slow
def test_many_blocks(case, small_blocks):
    assert_equals_the_oracle(case)
    report = jn.check_gradients(case.layer, case.x, mask=case.mask)
    assert report.ok, report


@pytest.mark.slow
def test_blocks_drop_weights_of_their_own_and_the_same_in_both_passes(small_blocks):
    layer, x = jn.Attention(4, dropout=0.5), (np.ones_like(X), MEMORY)
    assert jn.check_gradients(layer, x).ok
    y, _ = layer.apply(initial(layer, x).params, {}, x, train=True, key=jax.random.key(0))
    assert len(np.unique(np.round(y[0, :, 0], 5))) == 11


@pytest.mark.slow
def test_blocks_export(small_blocks, tmp_path):
    case = CASES["grouped and rotary"]
    jn.export_onnx(tmp_path / "model", model := trained(case), X[:1], mask=MASK[:1])
    assert_close(in_onnxruntime(tmp_path / "model", X, MASK)["y"], model(X, mask=MASK), 1e-4)
    jn.export_stablehlo(tmp_path / "model", model, X[:1])
    assert_close(jax.export.deserialize(bytearray((tmp_path / "model").read_bytes())).call(X), model(X), 1e-4)


def test_a_bias_of_minus_infinity_is_a_mask():
    allowed = ALLOWED & (np.arange(11) > 0)[None, :, None]  # the first query sees nothing
    model = trained(Case(jn.Attention(2), (X, X, allowed)))
    y, _ = model.net.apply(model.params, {}, (X, X, np.where(allowed, 0, -np.inf)))
    assert_close(y, model((X, X, allowed)))


def traced_step(layer, length, backprop="manual", dtype=jnp.float32):
    x = jax.ShapeDtypeStruct((1, length, 64), dtype)
    params = jax.eval_shape(layer.init, jax.random.key(0), x)[0]
    params = jax.tree.map(lambda p: p.update(dtype=dtype) if p.ndim > 1 else p, params)
    step = jn.value_and_grad(layer, jn.losses.mean_squared_error, backprop=backprop)
    return jax.jit(step).trace(params, {}, x, x.update(dtype=jnp.float32))


@pytest.mark.parametrize("backprop", ["manual", "autodiff"])
@pytest.mark.slow
def test_memory_grows_linearly(backprop):
    steps = (traced_step(jn.Attention(2, causal=True), length, backprop) for length in (4096, 16_384))
    short, long = (step.lower().compile().memory_analysis().temp_size_in_bytes for step in steps)
    assert long < 5 * short < 2**29


@pytest.mark.parametrize("length", [16, 1024])
def test_all_six_products_are_in_bfloat16(length):
    text = traced_step(jn.Attention(2, rotary=True), length, dtype=jnp.bfloat16).lower().as_text()
    products = re.findall(r"dot_general.*batching_dims.*: \(.*x(\w+)>, .*x(\w+)>\) -> .*x(\w+)>", text)
    assert len(products) >= 6
    assert set(products) == {("bf16", "bf16", "f32")}
    assert set(re.findall(r"stablehlo.exponential.*x(\w+)>", text)) == {"f32"}


TPU = SimpleNamespace(platform="tpu", device_kind="TPU v5")
GPU = SimpleNamespace(platform="gpu", device_kind="NVIDIA A100", compute_capability="8.0")


@pytest.mark.parametrize("backprop", ["manual", "autodiff"])
@pytest.mark.parametrize(
    ("device", "platform", "calls"),
    [(TPU, "tpu", ["tpu_custom_call"]), (GPU, "cuda", ["$fmhaSoftmax(", "$fmhaSoftmaxBackward("])],
)
def test_devices_get_their_kernels(device, platform, calls, backprop, monkeypatch):
    monkeypatch.setattr(fused_attention, "_devices", lambda: [device])
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91_000)
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("default"):
        step = traced_step(jn.Attention(4, causal=True, kv_heads=2), 1024, backprop, jnp.bfloat16)
        text = step.lower(lowering_platforms=(platform,)).as_text()
    assert all(call in text for call in calls)
    assert "stablehlo.while" not in text


@pytest.mark.slow
def test_the_tpu_kernel_agrees_with_the_blocks(monkeypatch):
    from jax.experimental.pallas import tpu

    monkeypatch.setattr(attending, "_MOST_KEPT", 0)
    layer, x = jn.Attention(2, causal=True, kv_heads=1), np.float32(normal(1, 256, 16))
    params = jax.tree.map(lambda p: p.astype(jnp.bfloat16) if p.ndim > 1 else p, initial(layer, x).params)

    def both_passes():
        done = layer.run(params, {}, x, jn.Context())
        return jax.tree.map(
            lambda a: np.float32(a) / abs(np.float32(a)).max(),
            (done.y, layer.backward(params, done.cache, x)[1]),
        )

    expected = both_passes()
    monkeypatch.setattr(fused_attention, "_devices", lambda: [TPU])
    with tpu.force_tpu_interpret_mode(), jax.numpy_rank_promotion("allow"):
        assert_close(both_passes(), expected, 0.02)
