"""Inspection and export of shared weights, adapters, losses without targets and units that draw."""

import dataclasses

import catalogue
import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
from catalogue.case import lengths, normal
from export.test_export import in_onnxruntime
from helpers import CE, MSE, assert_close, blobs, initial
from inspection.test_plots import Page

import jaxnet as jn
from jaxnet.core import paths

pytestmark = pytest.mark.slow

X, Y = blobs(24)
KEY = jax.random.key(3)


def noisy(code, key, add_loss):
    add_loss("size", (code**2).sum(-1), weight=0.3)
    return code + 0.1 * jax.random.normal(key, code.shape)


def small(x, add_loss):
    add_loss("size", (x**2).sum(-1))
    return x


def spread(codes):
    return (codes.std(0) - 1).sum() ** 2


def vae():
    encoder = jn.Remat(jn.Sequential(mean=jn.Dense(2), code=jn.Function(noisy)))
    return initial(jn.Sequential(encoder=encoder, decoder=jn.Dense(4)), X)


def kinds(*arguments, **options):
    return [(finding.kind, finding.path) for finding in jn.diagnose(*arguments, **options)]


def assert_traces_as_autodiff(model, x, y=None, loss=None, **options):
    seen = jax.jit(lambda: jn.trace(model, x, y, loss=loss, train=True, key=KEY, **options))()
    step = jn.value_and_grad(model.net, loss, backprop="autodiff")
    (value, _), grads = jax.jit(lambda: step(model.params, model.state, x, y, key=KEY, **options))()
    assert_close((seen.loss, dict(seen.param_gradients)), (value, paths.flatten(grads)))
    return seen


def test_a_trace_includes_the_losses_that_layers_raise():
    seen = assert_traces_as_autodiff(vae(), X, X, MSE)
    mean = seen.activations["encoder/mean"]
    assert_close(seen.raised, {"size": (mean**2).sum(-1).mean()})
    assert_close(seen.gradients["encoder/mean"], seen.gradients["encoder/code"] + 0.3 * 2 * mean / len(X))
    assert_traces_as_autodiff(vae(), X, X, MSE, sample_weight=np.arange(24.0))


def test_an_auxiliary_loss_alone_reaches_into_a_branch_that_leads_nowhere():
    side = jn.Sequential(code=jn.Dense(2), small=jn.Function(small))
    model = initial(jn.Graph([jn.Node("side", side, "x"), jn.Node("out", jn.Dense(1), "x")]), X)
    seen = assert_traces_as_autodiff(model, X)
    assert_close(seen.gradients["side/code"], 2 * seen.activations["side/code"] / len(X))
    assert kinds(model, X) == [("no gradient", "out")]


def test_a_loss_without_targets():
    model = initial(jn.Sequential(jn.Dense(3), jn.Tanh(), jn.Dense(2, bias=False)), X)
    assert_traces_as_autodiff(model, X, loss=spread)
    assert kinds(model, X, loss=spread) == []
    test = jn.find_rate(model, X, loss=spread, optimizer=optax.sgd, rates=[1e-9, 0.02], steps=30)
    assert test.losses[1] < 0.1 * test.losses[0]
    with pytest.raises(TypeError, match="this loss needs targets"):
        jn.trace(model, X, loss=MSE)
    with pytest.raises(TypeError, match="there is no loss"):
        jn.diagnose(model, X)


def test_padding_stays_out_of_a_traced_loss_after_flatten():
    x, y, mask = np.float32(normal(2, 3, 2)), np.float32(normal(2, 3)), lengths(3, 1, total=3)
    model = initial(jn.Sequential(jn.Dense(1), jn.Flatten()), x)
    seen = assert_traces_as_autodiff(model, x, y, MSE, mask=mask)
    assert_close(seen.loss, ((model(x, mask=mask) - y) ** 2)[mask].mean())


def test_a_unit_that_draws_in_evaluation_can_be_inspected(tmp_path):
    model = vae()
    assert jn.summary(model, X).rows["encoder/code"].shape == "(24, 2)"
    assert kinds(model, X, X, loss=MSE) == []
    size = (jn.cut(model, "encoder/mean")(X[:1]) ** 2).sum()
    assert f"raised size = {size:.3}"[:-2] in jn.explain(model, X[:1], X[:1], loss=MSE)
    assert len(jn.plots.hidden(model, "encoder/code", X, Y).collections) == 3
    w = model.params["encoder"]["mean"]["w"] @ model.params["decoder"]["w"]
    assert_close([bar.get_height() for bar in jn.plots.saliency(model, X[:1], output=1).patches], w[:, 1])
    plt.close("all")
    run = jn.Run(model, {"loss": np.ones(2), "size": np.ones(2)}, 0, "epochs", 2)
    page = Page(jn.report(run, tmp_path / "run.html", X, Y, loss=CE))
    assert list(page.pictures) == ["loss", "size", "gradient flow", "confusion matrix"]
    assert "gradient flow" in Page(jn.report(run, tmp_path / "run.html", X)).pictures


def test_a_unit_that_draws_is_exported_with_its_key(tmp_path):
    model = vae()
    jn.export_stablehlo(tmp_path / "model", model, X[:1], key=jax.random.key(0))
    program = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    assert_close(program.call(X, KEY), model(X, key=KEY))
    with pytest.raises(NotImplementedError, match=r"node 'encoder/code' draws.*export_stablehlo with key="):
        jn.export_onnx(tmp_path / "model", model, X)
    with pytest.raises(jn.ShapeError, match="at node 'encoder/mean'"):
        jn.export_onnx(tmp_path / "model", model, X[:, :3])


def test_an_auxiliary_loss_that_is_not_finite_is_named():
    def logarithm(x, add_loss):
        add_loss("logarithm", jnp.log(x))
        return x

    (found,) = jn.diagnose(initial(jn.Sequential(jn.Dense(3), jn.Function(logarithm)), X), X, Y, loss=CE)
    assert found.kind == "not finite"
    assert "the auxiliary loss 'logarithm'" in found.evidence


def test_a_loss_that_rises_with_its_schedule_is_no_fault():
    run = jn.Run(initial(jn.Dense(3), X), {"loss": np.linspace(0.1, 1.5, 8)}, 0, "epochs", 8)
    assert kinds(run, X, Y, loss=CE) == [("rate too high", "")]
    assert kinds(run, X, Y, loss=jn.losses.weighted(CE, optax.linear_schedule(0.1, 1, 8))) == []


def test_a_step_of_the_users_own_may_log_no_plain_loss(tmp_path):
    run = jn.Run(initial(jn.Dense(3), X), {"critic_loss": np.ones(8)}, 0, "epochs", 8)
    assert list(Page(jn.report(run, tmp_path / "run.html")).pictures) == ["critic_loss"]
    assert kinds(dataclasses.replace(run, stopped="diverged")) == [("rate too high", "")]


def test_graph_data_is_examined_whole():
    net = jn.graph(lambda x, edges: jn.SegmentSum(mean=True)(jn.Dense(3)(x)[edges[:, 0]], edges[:, 1], x))
    nodes, y = blobs(600)
    for edges in 600, 900:
        x = {"x": nodes, "edges": np.random.default_rng(0).integers(600, size=(edges, 2))}
        assert kinds(initial(net, x), x, y, loss=CE) == []
    assert jn.summary(net, x).rows["dense_0"].flops == 2 * 4 * 3 + 3
    test = jn.find_rate(net, x, y, loss=CE, rates=[1e-9, 0.1], steps=3)
    assert test.best == 0.1


def test_a_shared_block_with_adapters(tmp_path):
    tower = jn.shared(jn.Sequential(attention=jn.Attention(2, kv_heads=1, rotary=True), out=jn.Dense(4)))
    net = jn.graph(lambda x: tower(tower(x, name="first"), name="second"))
    x = np.float32(normal(6, 3, 4))
    model = jn.lora(initial(net, x), ["*/query", "*/out"], rank=1)
    table = jn.summary(model, x)
    assert table.parameters == sum(array.size for array in jax.tree.leaves(model.params))
    assert table.rows["second/attention"].layer == "Attention with LowRank (shares first/attention)"
    assert kinds(model, x, x, loss=MSE) == []
    model = jax.tree.map(lambda array: array + 0.1, model)
    assert_traces_as_autodiff(model, x, x, MSE)
    jn.export_onnx(tmp_path / "model", model, x[:1])
    assert_close(in_onnxruntime(tmp_path / "model", x)["y"], model(x), 1e-4)


def test_weights_before_a_stop_gradient_are_meant_to_get_none():
    assert kinds(initial(jn.Sequential(jn.Dense(4), jn.StopGradient(), jn.Dense(3)), X), X, Y, loss=CE) == []


@pytest.mark.parametrize(
    ("activation", "kind"),
    [(jn.ELU(), "saturated units"), (jn.GLU(), "saturated units"), (jn.GLU(jn.ReLU()), "dead units")],
)
def test_units_and_gates_that_are_always_off(activation, kind):
    model = initial(jn.Sequential(hidden=jn.Dense(16), unit=activation, head=jn.Dense(3)), X)
    assert kinds(model, X, Y, loss=CE) == []
    model.params["hidden"]["b"] -= 20
    assert kinds(model, X, Y, loss=CE)[0] == (kind, "unit")


def test_a_wide_layer_whose_units_each_fire_rarely_is_not_dead():
    """Each input has four units of its own, as the ReLUs of a trained T5 nearly do."""
    ids = np.arange(24)
    model = initial(jn.Sequential(table=jn.Embedding(100, 400), relu=jn.ReLU(), head=jn.Dense(3)), ids)
    model.params["table"]["w"] = np.float32(np.eye(100).repeat(4, axis=1))
    assert kinds(model, ids, Y, loss=CE) == []
    assert kinds(model, ids % 4, Y, loss=CE) == [("dead units", "relu")]


def test_ids_and_members_that_scale_their_inputs_are_not_badly_scaled(tmp_path):
    def make():
        return nn.Sequential([nn.Embed(500, 3), lambda x: nn.gelu(x, approximate=False)])

    ids = np.arange(24) * 20
    model = initial(jn.from_flax(make), ids)
    assert kinds(model, ids, Y, loss=CE) == []
    member = initial(jn.Sequential(jn.Standardize(std=100), jn.Dense(3)), X)
    assert kinds(jn.Ensemble.of([member] * 2, (("", "softmax"),)), 100 * X, Y, loss=CE) == []
    jn.export_onnx(tmp_path / "model", model, ids[:1])
    assert_close(in_onnxruntime(tmp_path / "model", ids)["y"], model(ids))


def test_frames_are_read_by_their_columns_names():
    frame = pd.DataFrame(X, columns=[*"abcd"])
    model = jn.fit(jn.Sequential(out=jn.Dense(3)), frame, Y, loss=CE, epochs=1).model
    other = frame[[*"dcba"]].assign(extra=1.0)
    assert_close(jn.trace(model, other).activations["out"], model(X))
    assert jn.summary(model, other).rows["x"].shape == "(24, 4)"
    losses = jn.find_rate(model, other, Y, loss=CE, rates=[1e-12, 1e-11], steps=1).losses
    assert_close(losses[0], CE(model(X), Y).mean())
    ax = jn.plots.preferred_input(model, "out", 0, other)
    assert len(ax.patches) == 4
    plt.close("all")


@pytest.mark.parametrize("case", catalogue.CASES.values(), ids=catalogue.CASES)
def test_every_layer_can_be_summarised_and_diagnosed(case):
    def squares(outputs):
        return jnp.square(jax.tree.leaves(outputs)[0] - 1)

    model = initial(case.layer, case.x)
    assert jn.summary(model, case.x).parameters == sum(a.size for a in jax.tree.leaves(model.params))
    assert "not finite" not in dict(kinds(model, case.x, loss=squares, mask=case.mask))
