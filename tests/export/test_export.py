import catalogue
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from catalogue.case import Case, lengths, normal
from helpers import assert_close, initial

import jaxnet as jn
from jaxnet.core import paths, walk

IDS = np.random.default_rng(0).integers(9, size=(3, 5))
DECODER = jn.blocks.transformer_decoder(4, depth=1, heads=2, hidden=6)
CASES = catalogue.CASES | {
    "uint8 pixels": Case(
        jn.Sequential(jn.Flatten(), jn.Standardize(std=255), jn.Dense(2)), np.uint8(IDS * 30)
    ),
    "long windows": Case(jn.Sequential(jn.MaxPool((12,), 1), jn.AveragePool((12,), 2)), normal(2, 30, 2)),
    "dilated transpose": Case(jn.ConvTranspose(2, (3,), padding=3, dilation=2), normal(2, 9, 3)),
    "sparse transpose": Case(jn.ConvTranspose(2, (2,), stride=3), normal(2, 4, 3)),
    "masked pixels": Case(jn.Conv(2, (3, 3), stride=2), normal(2, 5, 5, 1), lengths(5, 2, total=5)),
    "decoder": Case(DECODER, {"x": normal(3, 5, 4), "memory": normal(3, 2, 4)}, {"x": IDS > 2}),
    "a user's arithmetic": Case(
        jn.Function(lambda x: jax.nn.softplus(x) + jax.nn.elu(x)[:, ::-1] ** 3), normal(3, 4)
    ),
}


def trained(case):
    """Fresh biases and statistics are zeros and ones, which would hide mistakes."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: np.float32(a + 0.3 * rng.random(a.shape)), initial(case.layer, case.x))


def in_onnxruntime(path, x, mask=None):
    onnx.checker.check_model(path, full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15 yet")
    session = onnxruntime.InferenceSession(path)
    inputs = paths.flatten(jax.tree.map(lambda a: np.array(jnp.asarray(a)), {"x": x, "mask": mask}))
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.slow
def test_onnxruntime_gives_the_same_outputs(case, tmp_path):
    model = trained(case)
    jn.export_onnx(tmp_path / "model", model, case.x, mask=case.mask)
    expected = paths.flatten({"y": model(case.x, mask=case.mask)})
    for rows in [slice(None)] if walk.mixes_rows(case.layer) else ([0], [1, 0, -1, 1, 0, 1, -2]):
        x, mask, wanted = jax.tree.map(lambda a, rows=rows: a[rows], (case.x, case.mask, expected))
        assert_close(in_onnxruntime(tmp_path / "model", x, mask), wanted, 1e-4)


TYPED = {
    "dense": jn.Sequential(jn.Dense(4), jn.LayerNorm(), jn.SiLU(), jn.Softmax()),
    "gelu": jn.GELU(),
    "convolution": jn.Sequential(jn.Conv(2, (3,)), jn.BatchNorm(), jn.MaxPool((2,))),
    "transpose": jn.ConvTranspose(2, (2,), stride=2),
    "sequences": jn.Sequential(jn.LearnedPositions(6), jn.Attention(2), jn.GRU(3)),
}


@pytest.mark.parametrize("name", TYPED)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float16", 3e-3), ("float64", 1e-6)])
@pytest.mark.slow
def test_weights_of_any_float_type_run_or_are_refused(name, dtype, tolerance, tmp_path):
    with jax.enable_x64(dtype == "float64"):
        x = normal(3, 6, 4).astype(jnp.result_type(float))
        model = jax.tree.map(lambda a: jnp.asarray(a, dtype), trained(Case(TYPED[name], x)))
        if dtype == "float64" and name in ("gelu", "convolution", "transpose"):
            with pytest.raises(NotImplementedError, match="lack it for float64; use float32"):
                jn.export_onnx(tmp_path / "model", model, x)
            return
        jn.export_onnx(tmp_path / "model", model, x)
        assert_close(in_onnxruntime(tmp_path / "model", x)["y"], np.float64(model(x)), tolerance)


def test_rounding_to_bfloat16_is_kept(tmp_path):
    x, net = np.float32([[1.001, 3.14159]]), jn.Function(lambda x: x.astype(jnp.bfloat16))
    jn.export_onnx(tmp_path / "model", initial(net, x), x)
    assert in_onnxruntime(tmp_path / "model", x)["y"].tolist() == [[1, 3.140625]]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16"])
def test_narrow_integers(dtype, tmp_path):
    def arithmetic(x):
        return jnp.pad(jnp.maximum(-x, x**2), [(0, 0), (1, 1)]).cumsum(1, dtype=dtype) + (
            x @ jnp.ones((5, 7), dtype)
        )

    x = (IDS * 14).astype(dtype)
    model = initial(jn.Function(arithmetic), x)
    jn.export_onnx(tmp_path / "model", model, x)
    np.testing.assert_array_equal(in_onnxruntime(tmp_path / "model", x)["y"], arithmetic(x), strict=True)


@pytest.mark.parametrize(
    "name", ["conv strided padded", "lstm with state", "shared weights", "tied embedding"]
)
def test_stablehlo_gives_the_same_outputs(name, tmp_path):
    case = CASES[name]
    model = trained(case)
    jn.export_stablehlo(tmp_path / "model", model, case.x, mask=case.mask)
    x, mask = jax.tree.map(lambda a: jnp.asarray(a[[1, 0, 1, 2, 2]]), (case.x, case.mask))
    program = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    assert_close(program.call(x) if mask is None else program.call(x, mask), model(x, mask=mask))


@pytest.mark.parametrize("link", ["softmax", "sigmoid", "gaussian"])
def test_an_ensemble(link, tmp_path):
    x, nets = normal(3, 4), [jn.blocks.mlp([3, 2]), jn.blocks.mlp([3, 2]), jn.Dense(2)]
    model = jn.Ensemble.of([initial(net, x, seed) for seed, net in enumerate(nets)], (("", link),))
    jn.export_onnx(tmp_path / "model", model, x[:1])
    assert_close(in_onnxruntime(tmp_path / "model", x)["y"], model(x))


def test_a_graph_network_takes_any_numbers_of_nodes_and_edges(tmp_path):
    net = jn.graph(lambda x, edges: jn.SegmentSum(mean=True)(jn.Dense(2)(x)[edges[:, 0]], edges[:, 1], x))
    small, large = (
        {"x": np.float32(normal(n, 3)), "edges": np.random.default_rng(0).integers(n, size=(m, 2))}
        for n, m in ((4, 3), (50, 9000))
    )
    model = trained(Case(net, small))
    jn.export_onnx(tmp_path / "onnx", model, small)
    jn.export_stablehlo(tmp_path / "hlo", model, small)
    assert_close(in_onnxruntime(tmp_path / "onnx", large)["y"], model(large), 1e-4)
    program = jax.export.deserialize(bytearray((tmp_path / "hlo").read_bytes()))
    assert_close(program.call(jax.tree.map(jnp.asarray, large)), model(large), 1e-4)


def test_an_id_outside_the_table_gives_nan(tmp_path):
    jn.export_onnx(tmp_path / "model", initial(jn.Embedding(9, 2), IDS), IDS)
    y = in_onnxruntime(tmp_path / "model", np.array([[-1, 0, 8, 9, 10]]))["y"]
    assert np.isnan(y[0, :, 0]).tolist() == [True, False, False, True, True]


def test_a_unit_that_cannot_be_exported_is_named(tmp_path):
    x, net = normal(3, 4), jn.Sequential(jn.Dense(2), block=jn.Sequential(order=jn.Function(jnp.sort)))
    with pytest.raises(NotImplementedError, match=r"node 'block/order'.*'sort'"):
        jn.export_onnx(tmp_path / "model", initial(net, x), x)
    assert not [*tmp_path.iterdir()]
