"""Convolution, pooling and what is built from them."""

import itertools
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalogue.case import lengths, normal
from safetensors.numpy import save_file

import jaxnet as jn
from jaxnet.core import paths, walk
from jaxnet.kernel import library
from jaxnet.layers import lowering
from jaxnet.layers.lowering import patches
from jaxnet.runtime.simplify import simplify

KEY = jax.random.key(0)
assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


def sequence(*values):
    return np.float32(values)[None, :, None]


def ones(key, shape, dtype):
    return jnp.ones(shape, dtype)


def weights(layer, x):
    return jax.tree.map(lambda p: np.float32(normal(*p.shape, seed=1)), jax.eval_shape(layer.init, KEY, x)[0])


def sweeps(layer, params, x, mask=None):
    """The output and its mask; and the gradient of half its sum of squares, by hand and by autodiff."""

    def run(params, x):
        done = layer.run(params, {}, x, jn.Context(mask=mask))
        y = done.y if done.mask is None else jnp.where(done.mask[..., None], done.y, 0)
        return (y**2).sum() / 2, (done, y)

    @jax.jit
    def both(params, x):
        automatic, (done, y) = jax.grad(run, (0, 1), has_aux=True)(params, x)
        return done.y, done.mask, layer.backward(params, done.cache, y), automatic

    return jax.device_get(both(params, x))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (jn.Conv(1, (3,), 2, "same", initializer=ones), [6, 7]),
        (jn.Conv(1, (3,), 2, 1, initializer=ones), [3, 9]),
        (jn.Conv(1, (3,), 1, "valid", initializer=ones), [6, 9]),
        (jn.Conv(1, (2,), 1, "causal", dilation=2, initializer=ones), [1, 2, 4, 6]),
        (jn.ConvTranspose(1, (3,), 2, "valid", initializer=ones), [1, 1, 3, 2, 5, 3, 7, 4, 4]),
        (jn.ConvTranspose(1, (4,), 2, "same", initializer=ones), [1, 3, 3, 5, 5, 7, 7, 4]),
        (jn.ConvTranspose(1, (4,), 2, "causal", initializer=ones), [1, 1, 3, 3, 5, 5, 7, 7]),
        (jn.ConvTranspose(1, (1,), 2, "same", initializer=ones), [1, 0, 2, 0, 3, 0, 4, 0]),
        (jn.AveragePool((3,), 1, "same"), [1.5, 2, 3, 3.5]),
        (jn.MaxPool((2,), 1, "causal"), [1, 2, 3, 4]),
        (jn.Upsample((2,)), [1, 1, 2, 2, 3, 3, 4, 4]),
    ],
    ids=repr,
)
def test_values_worked_by_hand(layer, expected):
    x = sequence(1, 2, 3, 4)
    assert layer.apply(*layer.init(KEY, x), x)[0].ravel().tolist() == expected


def test_padding_does_not_win_a_max_pool():
    assert jn.MaxPool((3,), 2, 1).apply({}, {}, sequence(-3, -4, -2))[0].ravel().tolist() == [-3, -2]


MAX_POOLS = [jn.MaxPool((3,)), jn.MaxPool((13,), padding="same"), jn.GlobalMaxPool()]


@pytest.mark.parametrize("layer", MAX_POOLS, ids=repr)
def test_the_first_of_a_tie_gets_the_gradient(layer):
    _, _, manual, automatic = sweeps(layer, {}, sequence(1, 1, 0.3))
    assert manual[1].ravel().tolist() == automatic[1].ravel().tolist() == [1, 0, 0]


@pytest.mark.parametrize("layer", MAX_POOLS, ids=repr)
def test_nan_survives_max_pooling(layer):
    x = np.where(np.eye(3), np.nan, normal(3, 3))[..., None]
    assert np.isnan(layer.apply({}, {}, x)[0]).all()


@pytest.mark.parametrize("pool", [jn.MaxPool, jn.AveragePool])
def test_long_windows(pool):
    x, layer = np.float32(normal(2, 40, 3, 2)), pool((14, 2), (5, 1), "valid")
    windows = np.lib.stride_tricks.sliding_window_view(x, (14, 2), (1, 2))[:, ::5]
    y, _, manual, automatic = sweeps(layer, {}, x)
    assert_close(y, (np.max if pool is jn.MaxPool else np.mean)(windows, (-2, -1)))
    assert_close(manual[1], automatic[1])


@pytest.mark.parametrize(
    "layer",
    [
        jn.Conv(2, (4,)),
        jn.Conv(2, (4,), stride=3),
        jn.Conv(2, (2,), 2, "causal", dilation=2),
        jn.Conv(2, (3,), 1, "valid"),
        jn.Conv(2, (3,), 2, 2),
        jn.ConvTranspose(2, (3,), stride=2),
        jn.ConvTranspose(2, (3,), 1, "valid"),
        jn.MaxPool((2,)),
        jn.MaxPool((3,), 2, "same"),
        jn.AveragePool((3,), 2, "same"),
        jn.GlobalMaxPool(),
        jn.GlobalAveragePool(),
        jn.Upsample((2,)),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_a_padded_sequence_gives_what_it_gives_alone(layer):
    spans = [(0, 4), (0, 5), (5, 10), (3, 7), (0, 0)]
    mask = np.array([(start <= np.arange(10)) & (np.arange(10) < end) for start, end in spans])
    x = np.float32(np.where(mask[..., None], normal(5, 10, 2), np.nan))
    x = (
        np.nan_to_num(x, nan=9) if isinstance(layer, jn.Upsample) else x
    )  # it mixes nothing, and so hides nothing
    params = weights(layer, x)
    y, real, manual, automatic = sweeps(layer, params, x, mask)
    alone = jax.jit(layer.apply)
    for row, (start, end) in enumerate(spans[:-1]):
        expected = alone(params, {}, x[row : row + 1, start:end])[0][0]
        assert_close(y[row] if real is None else y[row, real[row]], expected, strict=True)
    assert np.isfinite(y).all()
    assert real is None or not real[-1].any()
    assert not manual[1][~mask].any()
    jax.tree.map(partial(assert_close, equal_nan=False), manual, automatic)


def test_a_padded_image_gives_what_it_gives_alone():
    net = jn.Sequential(
        jn.Conv(3, (3, 3), stride=2), jn.MaxPool((2, 2), padding="same"), jn.GlobalAveragePool()
    )
    x = normal(1, 10, 11, 2)
    model = jn.Model(net, *net.init(KEY, x))
    mask = lengths(5, total=10)[:, :, None] & lengths(6, total=11)[:, None]
    assert_close(model(x, mask=mask), model(x[:, :5, :6]))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (jn.Conv(5, (3, 3)), (4, 5, 6, 16)),
        (jn.Conv(5, (4, 3), (1, 2), ((7, 1), (0, 2)), (2, 1)), (4, 5, 6, 3)),
        (jn.Conv(6, (3, 2), 2, groups=3), (4, 5, 6, 3)),
        (jn.Conv(4, (13,), 3, dilation=2, groups=2), (4, 30, 4)),
    ],
    ids=["plain", "uneven", "depthwise", "long"],
)
@pytest.mark.slow
def test_every_lowering_equals_xla(layer, shape, monkeypatch):
    x = np.float32(normal(*shape))
    params = weights(layer, x)
    narrow = params | {"w": params["w"].astype(jnp.bfloat16)}
    whole, mixed = sweeps(layer, params, x), sweeps(layer, narrow, x)
    monkeypatch.setattr(library, "host_registers", lambda: None)
    monkeypatch.setattr(patches, "_MOST_VALUES", 1)
    patches.solve.clear_cache()
    in_pieces = sweeps(layer, params, x)
    monkeypatch.setattr(lowering, "on_cpu", lambda rows: False)
    native, native_mixed = sweeps(layer, params, x), sweeps(layer, narrow, x)

    def check(tolerance, actual, expected):
        assert np.linalg.norm(np.float32(actual) - expected) < tolerance * np.linalg.norm(expected)

    oracle = native[0], None, native[3], native[3]
    for results, tolerance in (
        (whole, 1e-5),
        (in_pieces, 1e-5),
        (native, 1e-5),
        (mixed, 0.03),
        (native_mixed, 0.03),
    ):
        jax.tree.map(partial(check, tolerance), results, oracle)
        assert results[0].dtype == results[2][1].dtype == np.float32


def test_the_number_of_rows_may_be_symbolic():
    net = jn.Sequential(jn.Conv(8, (3, 3)), jn.MaxPool((2, 2)), jn.GlobalAveragePool())
    x = np.float32(normal(3, 4, 4, 8))
    model = jn.Model(net, *net.init(KEY, x))
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4, 4, 8"), x.dtype)
    assert_close(jax.export.export(jax.jit(lambda x: model(x)))(any_rows).call(x), model(x))


def small_cnn(*between):
    return jn.Sequential(
        jn.Conv(8, (3, 3)), *between, jn.ReLU(), jn.MaxPool((2, 2)), jn.Flatten(), jn.Dense(3)
    )


def test_simplify_keeps_outputs_and_gradients():
    net, x = jn.Sequential(body=small_cnn()), np.float32(normal(3, 5, 6, 2).round())
    kinds = [type(layer) for _, layer in walk.layers(simplify(net))]
    assert kinds[1:3] == [jn.MaxPool, jn.ReLU]
    params = jax.tree.map(np.round, weights(net, x))  # whole numbers give ties and exact zeros
    jax.tree.map(np.testing.assert_array_equal, sweeps(simplify(net), params, x), sweeps(net, params, x))


def test_simplify_leaves_a_value_that_is_read_elsewhere():
    nodes = [jn.Node("relu", jn.ReLU(), "x"), jn.Node("pool", jn.MaxPool((2,), 1, "same"), "relu")]
    for net in (
        jn.Graph(nodes, outputs=("relu", "pool")),
        jn.Graph([*nodes, jn.Node("sum", jn.Add(), ("relu", "pool"))]),
    ):
        assert simplify(net) == net


def test_a_cnn_learns_where_a_bar_points():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(192, 6, 6, 1)) / 4, np.arange(192) % 2
    for image, upright, place in zip(x, y, rng.integers(6, size=192), strict=True):
        (image.swapaxes(0, 1) if upright else image)[place] += 1
    model = jn.fit(
        small_cnn(), x[:128], y[:128], loss=jn.losses.cross_entropy, optimizer=optax.adam(0.02), epochs=40
    ).model
    assert (model(x[128:]).argmax(1) == y[128:]).mean() > 0.95


@pytest.mark.parametrize(
    ("depth", "count"),
    [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032), (101, 44_549_160), (152, 60_192_808)],
)
def test_resnets_have_their_known_sizes(depth, count):
    net = jn.blocks.resnet(depth)
    params, _ = jax.eval_shape(net.init, KEY, jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32))
    assert sum(array.size for array in jax.tree.leaves(params)) == count
    assert [node.name for node in net.nodes[-2:]] == ["pool", "head"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jn.Conv(4, 3), r"window must be a tuple"),
        (lambda: jn.Conv(4, (3, 3), stride=(1, 2, 3)), "stride must be one number, or 2"),
        (lambda: jn.Conv(4, (3,), stride=0), "stride must be a whole number"),
        (lambda: jn.Conv(4, (3,), padding="SAME"), "Did you mean 'same'"),
        (lambda: jn.Conv(4, (3,), padding=(1, 2)), r"\(before, after\)"),
        (lambda: jn.Conv(4, (3,), padding=-1), "a number from 0"),
        (lambda: jn.Conv(4, (3,), groups=3), "do not divide into 3 groups"),
        (lambda: jn.MaxPool((2,), padding=2), "smaller than the window"),
        (lambda: jn.Upsample(2), "factor must be a tuple"),
        (lambda: jn.blocks.resnet(20), "depth must be one of"),
        (lambda: small_cnn().init(KEY, normal(2, 6, 6)), r"'conv_0'.*x\[..., None\]"),
        (lambda: small_cnn().init(KEY, normal(2, 1, 6, 1)), "'maxpool_0'.*room for a window"),
        (lambda: jn.Conv(4, (3,), groups=2).init(KEY, normal(2, 6, 3)), "channels that divide"),
        (
            lambda: jn.Conv(1, (1,)).apply({"w": np.ones((1, 2, 1))}, {}, normal(1, 2, 3)),
            "expected 2 features",
        ),
        (lambda: jn.GlobalMaxPool().apply({}, {}, normal(1, 2, 3), mask=np.ones((1, 2, 3))), "not channels"),
        (
            lambda: jn.LocallyConnected(1, (1,)).apply({"w": np.ones((4, 1, 1, 1))}, {}, normal(1, 2, 1)),
            "made for",
        ),
    ],
)
def test_errors_name_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.fixture
def state_dict(tmp_path):
    def write(**shapes):
        seeds = itertools.count()
        tensors = {
            f"{name}.weight": np.float32(normal(*shape, seed=next(seeds))) for name, shape in shapes.items()
        }
        save_file(tensors, tmp_path / "weights.safetensors")
        return tmp_path / "weights.safetensors", tensors

    return write


def linear(*names):
    return jn.Sequential(**dict.fromkeys(names, jn.Dense(2, bias=False)))


@pytest.mark.parametrize(
    ("net", "names", "order"),
    [
        (linear("a", "b"), None, ["fc2", "fc10"]),
        (linear("fc10", "fc2"), None, ["fc10", "fc2"]),
        (linear("dense_0", "dense_1"), None, ["dense_1", "dense_2"]),
        (linear("a", "b"), {"a": "up"}, ["up", "down"]),
        (linear("a", "b"), None, ["module.0", "module.2"]),
        (linear("up2", "up1"), None, ["module.up2", "module.up1"]),
        (linear("fc2", "fc1"), None, ["_orig_mod.module.fc2", "_orig_mod.module.fc1"]),
        (linear("fc2", "fc1"), None, ["model.net.fc2", "model.net.fc1"]),
        (linear("fc2", "fc1"), None, ["fc2._orig_mod", "fc1"]),
        (linear("fc2", "other"), None, ["fc2", "fc1"]),
    ],
)
def test_modules_of_equal_shape_are_paired(net, names, order, state_dict):
    path, tensors = state_dict(**dict.fromkeys(order, (2, 2)))
    params = paths.flatten(jn.load_pytorch(net, path, normal(1, 2), names=names).params)
    for node, module in zip(net.nodes, order, strict=True):
        np.testing.assert_array_equal(params[f"{node.name}/w"], tensors[f"{module}.weight"].T)


def side_by_side(*names):
    nodes = [jn.Node(name, jn.Dense(2, bias=False), "x") for name in names]
    return jn.Graph([*nodes, jn.Node("product", jn.Multiply(), names)])


@pytest.mark.parametrize(
    ("net", "modules"),
    [
        (side_by_side("up", "gate"), ["w1", "w3"]),
        (side_by_side("up", "gate"), ["fc1", "fc2"]),
        (side_by_side("dense_0", "dense_1"), ["heads.0", "heads.1"]),
        (linear("up", "gate"), ["w1", "w3"]),
        (linear("dense_0", "dense_1"), ["module.up1", "module.up2"]),
        (linear("decoder2", "decoder1"), ["fc1", "fc2"]),
        (jn.Sequential(a=linear("fc2"), b=linear("fc1")), ["0.fc1", "1.fc2"]),
    ],
)
def test_modules_of_equal_shape_are_not_guessed(net, modules, state_dict):
    with pytest.raises(ValueError, match=r"order of the modules .* is not known.*names="):
        jn.load_pytorch(net, state_dict(**dict.fromkeys(modules, (2, 2)))[0], normal(1, 2))


def test_numbers_that_other_shapes_contradict_are_no_order(state_dict):
    net = jn.Sequential(linear("a", "b"), jn.Dense(3, bias=False))
    with pytest.raises(ValueError, match=r"\['fc1', 'fc3'\] is not known"):
        jn.load_pytorch(net, state_dict(fc1=(2, 2), fc2=(3, 2), fc3=(2, 2))[0], normal(1, 2))


def test_everything_that_does_not_match_is_listed(state_dict):
    path, _ = state_dict(up=(2, 2), down=(2, 2), extra=(5, 2), slope=(4,))
    net = jn.Sequential(linear("a", "b"), jn.Dense(3), jn.PReLU(), jn.LocallyConnected(1, (1,)))
    with pytest.raises(ValueError, match="does not match") as error:
        jn.load_pytorch(net, path, normal(1, 2, 2), names={"dense": "extra2"})
    for part in (
        "order of the modules ['down', 'up'] is not known",
        "node 'dense_0' needs bias (3,), weight (3, 2)",
        "module 'extra' has weight (5, 2)",
        "node 'prelu_0' needs weight (3,), but module 'slope' has (4,)",
        "which PyTorch does not have",
        "Did you mean 'dense_0'",
    ):
        assert part in str(error.value)


def test_a_flattened_image_is_not_followed_blindly(state_dict):
    net = jn.Sequential(jn.Flatten(), jn.Function(jnp.fliplr), linear("a"))
    with pytest.raises(jn.ShapeError, match=r"'function_0'.*flattened image"):
        jn.load_pytorch(net, state_dict(a=(2, 8))[0], normal(1, 2, 2, 2))


def test_files_and_downloads_that_cannot_be_read(tmp_path, monkeypatch):
    (tmp_path / "weights.pt").write_bytes(b"PK\x03\x04 not safetensors")
    with pytest.raises(ValueError, match="not a safetensors file"):
        jn.load_pytorch(linear("a"), tmp_path / "weights.pt", normal(1, 2))
    with pytest.raises(FileNotFoundError, match="missing"):
        jn.load_pytorch(linear("a"), tmp_path / "missing", normal(1, 2))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="its 'hub' extra"):
        jn.pretrained_resnet(18)
    with pytest.raises(ValueError, match="needs path="):
        jn.pretrained_resnet(34)
