"""Plots show the right numbers, and the report is one safe page."""

import base64
import dataclasses
import io
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import CE, assert_close, blobs, initial
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.metrics import confusion_matrix

import jaxnet as jn
from jaxnet.inspection.rates import RateTest

X, Y = blobs()
NET = jn.blocks.mlp([5, 3], activation=jn.Tanh())
AWKWARD = ["</svg><script>alert(1)</script>", r"$\frac{$ & \$x^$", "_猫\x00"]


@pytest.fixture(autouse=True)
def drawn_and_closed():
    yield
    for number in plt.get_fignums():
        plt.figure(number).draw_without_rendering()
    plt.close("all")


@pytest.fixture(scope="module")
def run():
    return jn.fit(NET, X, Y, loss=CE, metrics=[jn.metrics.accuracy], epochs=200, validation=0.2)


def linear(w):
    return jn.Model(
        jn.Sequential(jn.Dense(len(w[0]), bias=False)), {"dense_0": {"w": np.array(w, float)}}, {}
    )


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_curves_mark_the_best_epoch_on_the_axes_given(run):
    ax = plt.subplots()[1]
    assert jn.plots.curves(run, "accuracy", ax=ax) is ax
    training, validation, best = ax.lines
    assert_close(
        (training.get_ydata(), validation.get_ydata()), (run.history["accuracy"], run.history["val_accuracy"])
    )
    assert best.get_xdata()[0] == run.history["val_loss"].argmin()
    assert legend(jn.plots.curves([run, dataclasses.replace(run)])) == ["run 0", "run 1"]


def test_a_sweep_draws_medians_and_leaves_out_what_diverged(run):
    members = [
        dataclasses.replace(
            run, settings={"rate": rate, "net": net}, history={"loss": np.array([loss])}, stopped=end
        )
        for net in ("a", "_b")
        for rate, loss, end in [
            (0.01, 1, "epochs"),
            (0.01, 2, "epochs"),
            (0.01, 9, "epochs"),
            (1, 4, "epochs"),
            (9, 0, "diverged"),
        ]
    ]
    runs = jn.Runs(tuple(members), (), False)
    ax = jn.plots.sweep(runs, "rate", by="net")
    assert_close(ax.lines[1].get_xydata(), [[0.01, 2], [1, 4]])
    assert (ax.get_xscale(), legend(ax)) == ("log", ["a", " _b"])
    assert_close(jn.plots.sweep(runs, "net").lines[0].get_ydata(), [3, 3])


def test_the_range_test_keeps_blow_ups_off_its_scale():
    ax = jn.plots.rates(RateTest(np.array([0.01, 0.1, 1, 10]), np.array([2, 0.5, 1e9, np.inf])))
    assert ax.get_ylim()[1] < 3
    assert list(ax.lines[1].get_xdata()) == [1, 10]


def test_the_decision_boundary_lies_where_the_logit_is_zero():
    model = linear([[1], [-2]])
    squashed = jn.Model(jn.Sequential(jn.Dense(1, bias=False), jn.Sigmoid()), model.params, {})
    for each in model, squashed:
        across, up = (
            jn.plots.decision_surface(each, X[:, :2], Y == 0).collections[1].get_paths()[0].vertices.T
        )
        assert_close(across, 2 * up, 1e-2)
    regions = jn.plots.decision_surface(linear([[1, 0, 0], [0, 1, 0]]), X[:, :2], Y).collections[:3]
    inside = [region.get_paths()[0].contains_points([[2, 0.5], [0.5, 2], [-1, -1]]) for region in regions]
    np.testing.assert_array_equal(inside, np.eye(3))


def test_hidden_units_are_projected_as_pca_does_and_leave_trails(run):
    expected = PCA(2).fit_transform(jn.cut(run.model, "tanh_0")(X))
    ax = jn.plots.hidden([initial(NET, X), run.model], "tanh_0", X, Y, classes="abc")
    for label, dots in enumerate(ax.collections):
        assert_close(abs(dots.get_offsets().data), abs(expected[label == Y]), 1e-4)
    assert (len(ax.lines), legend(ax)) == (len(X), ["a", "b", "c"])
    assert legend(jn.plots.hidden(run.model, "tanh_0", X[1:3], Y[1:3], classes="abc")) == ["b", "c"]


def test_an_animation_has_a_frame_for_each_model(tmp_path):
    models = [linear(scale * np.eye(4, 2)) for scale in (3, 2, 1)]
    jn.plots.animate_hidden(models, "dense_0", X, Y).save(tmp_path / "moving.gif", writer="pillow", dpi=30)
    with Image.open(tmp_path / "moving.gif") as picture:
        assert picture.n_frames == 3
    assert plt.gca().get_xlim()[1] > 3 * X[:, 0].max()


def test_weights_are_drawn_as_a_matrix_or_as_tiles():
    w = np.arange(18.0).reshape(6, 3)
    assert_close(jn.plots.weights(linear(w), "dense_0").images[0].get_array().data, w)
    filters = jn.Model(jn.Conv(3, (2, 3), bias=False), {"w": w.reshape(2, 3, 1, 3)}, {})
    for ax in jn.plots.weights(linear(w), "dense_0/w", shape=(2, 3)), jn.plots.weights(filters, "w"):
        mosaic = ax.images[0].get_array().data
        assert_close(np.stack([mosaic[:2, :3], mosaic[:2, 4:], mosaic[3:, :3]]), w.T.reshape(3, 2, 3))


def test_the_graph_has_an_arrow_for_each_edge():
    ax = jn.plots.graph(jn.Sequential(jn.Residual(jn.Dense(4), jn.ReLU()), jn.Dense(3)), X)
    arrows = {(text.xyann[1], text.xy[1]) for text in ax.texts if not text.get_text()}
    assert arrows == {(0, 1), (1, 2), (2, 3), (0, 3), (3, 4)}


def test_gradient_flow_shows_the_norm_at_each_layer(run):
    errors = (jax.nn.softmax(run.model(X)) - np.eye(3)[Y]) / len(X)
    inner = errors @ run.model.params["dense_1"]["w"].T * (1 - jn.cut(run.model, "tanh_0")(X) ** 2)
    ax = jn.plots.gradient_flow(run.model, X, Y, loss=CE)
    assert_close(ax.lines[0].get_ydata(), [np.linalg.norm(inner), np.linalg.norm(errors)])


def test_the_confusion_matrix_is_scikit_learns(run):
    given, binary = run.model(X).argmax(axis=1), linear(np.eye(4, 1))
    for model, y, expected in [
        (run.model, Y, confusion_matrix(Y, given)),
        (run.model, np.eye(3)[Y], confusion_matrix(Y, given)),
        (binary, Y == 0, confusion_matrix(Y == 0, X[:, 0] > 0)),
        (binary, np.where(Y == 0, 1, -1), confusion_matrix(Y == 0, X[:, 0] > 0)),
    ]:
        np.testing.assert_array_equal(jn.plots.confusion(model, X, y).images[0].get_array(), expected)


def test_a_linear_unit_responds_to_its_weights():
    w = np.array([[1, -1], [2, 0], [0, 3], [-2, 1]])
    bars = jn.plots.saliency(linear(w), [[0, 0, 1, 0]]).patches
    assert_close([bar.get_height() for bar in bars], w[:, 1])
    image = jn.plots.preferred_input(linear(w), "dense_0", 0, X, shape=(2, 2)).images[0].get_array()
    assert_close(image.data.ravel(), w[:, 0] / 3 * np.sqrt(X.var(axis=0).sum()), 1e-4)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda run: jn.plots.curves(run, "acuracy"), "Did you mean 'accuracy'"),
        (lambda run: jn.plots.weights(run.model, "dense0"), "Did you mean 'dense_0/"),
        (lambda run: jn.plots.weights(run.model, "dense_0", shape=(3, 3)), "4 inputs"),
        (lambda run: jn.plots.weights(run, "dense_0"), "Pass run.model"),
        (lambda run: jn.plots.hidden(run.model, "tanh", X, Y), "no node 'tanh'"),
        (lambda run: jn.plots.hidden(run.model, "tanh_0", X, X[:, 0]), "90 distinct values"),
        (lambda run: jn.plots.decision_surface(run.model, X, Y), r"\(rows, 2\)"),
        (lambda run: jn.plots.confusion(run.model, X, Y + 1), "row 2, holds 3"),
        (lambda run: jn.plots.confusion(run.model, X, Y, classes="ab"), "each of the 3 classes"),
        (lambda run: jn.plots.saliency(run.model, X), "one row"),
        (lambda run: jn.plots.saliency(run.model, X[:1], output=3), "3 units"),
        (lambda run: jn.plots.preferred_input(run.model, "dense_0", 5, X), "5 units"),
    ],
)
def test_misuse_is_explained(run, draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw(run)


@pytest.mark.slow
def test_matplotlib_is_optional():
    code = (
        "import sys, jaxnet as jn; assert 'matplotlib' not in sys.modules; sys.modules['matplotlib'] = None\n"
        "jn.plots.graph(jn.ReLU(), [[1.0]])"
    )
    failure = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "matplotlib is needed for plots. Install jaxnet-toolkit with its 'plot' extra" in failure


class Page(HTMLParser):
    """The tags and text of a report, and the text in each of its pictures."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.pictures = set(), [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            alt, source = (value for _, value in attributes)
            svg = base64.b64decode(re.fullmatch(r"data:image/svg\+xml;base64,(.*)", source)[1])
            self.pictures[alt] = [e.text for e in ElementTree.parse(io.BytesIO(svg)).iterfind(".//{*}text")]

    def handle_data(self, data):
        self.text.append(data)


def test_names_stay_text_in_a_report(run, tmp_path):
    tag, maths, odd = AWKWARD
    metric = '"><b>$a_$'
    history = run.history | {metric: run.history["loss"]}
    run = dataclasses.replace(run, history=history, settings={tag: maths})
    page = Page(jn.report(run, tmp_path / "new" / "run.html", X, Y, loss=CE, classes=AWKWARD, title=tag))
    assert not page.tags & {"script", "b", "svg", "link", "a"}
    assert page.text.count(tag) == 3
    assert {maths, metric, "dense_1", "Diagnosis"} <= set(page.text)
    assert list(page.pictures) == [
        "loss",
        "accuracy",
        metric,
        "gradient flow",
        "confusion matrix of held-out rows",
        "confusion matrix of training rows",
    ]
    assert metric in page.pictures[metric]
    assert {tag, maths, f" {odd[:2]} "} <= set(page.pictures["confusion matrix of held-out rows"])


def test_a_run_that_diverged_at_once_still_gets_a_report(run, tmp_path):
    broken = jn.Model(NET, jax.tree.map(lambda w: w * np.nan, run.model.params), {})
    failed = jn.Run(broken, {"loss": np.zeros(0)}, None, "diverged", 0)
    assert {"rate too high", "not finite"} <= set(
        Page(jn.report(failed, tmp_path / "a.html", X, Y, loss=CE)).text
    )
    assert "rate too high" in Page(jn.report(failed, tmp_path / "b.html")).text


def test_several_runs_are_coloured_by_their_settings_and_rates_lie_on_a_logarithmic_axis(run):
    members = [
        dataclasses.replace(run, settings={"learning_rate": rate, "seed": seed})
        for rate in (0.001, 0.003)
        for seed in (0, 1)
    ]
    ax = jn.plots.curves(members)
    assert legend(ax) == ["learning_rate=0.001", "learning_rate=0.003"]
    assert [line.get_color() == ax.lines[0].get_color() for line in ax.lines] == [True] * 4 + [False] * 4
    assert jn.plots.sweep(jn.Runs(tuple(members), (), False), "learning_rate").get_xscale() == "log"


@pytest.mark.parametrize(("last", "expected"), [(jn.Softmax(), [50, -70]), (jn.Sigmoid(), [60, -30])])
def test_the_saliency_of_a_sure_answer_is_that_of_its_log_odds(last, expected):
    params = {"dense_0": {"w": np.array([[60.0, 10.0], [-30.0, 40.0]])}}
    model = jn.Model(jn.Sequential(jn.Dense(2, bias=False), last), params, {})
    assert_close(
        [bar.get_height() for bar in jn.plots.saliency(model, [[4.0, -1.0]], output=0).patches], expected
    )


def test_a_few_extreme_pixels_leave_the_rest_of_a_large_image_legible():
    w = np.ones((112, 112, 1), np.float32)
    w[0, 0] = 1e4
    model = jn.Model(
        jn.Sequential(jn.Flatten(), jn.Dense(1, bias=False)), {"dense_0": {"w": w.reshape(-1, 1)}}, {}
    )
    over, under = jn.plots.saliency(model, np.ones((1, 112, 112, 1))).images
    assert (over.get_array().shape, under.get_array().shape, over.get_clim()) == (
        (28, 28),
        (112, 112),
        (-1, 1),
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Glyph")
def test_tokens_stay_text_and_padding_is_left_out():
    layers = jn.Embedding(5, 4), jn.Attention(2), jn.LSTM(3), jn.Dense(2)
    ids, mask = np.array([[0, 1, 2, 3]]), np.array([[False, True, True, True]])
    model, options = initial(jn.Sequential(*layers), ids), {"tokens": ["pad", *AWKWARD], "mask": mask}
    seen = jn.trace(model, ids[:, 1:], only=["*/pattern", "*/cell"]).activations
    ax = jn.plots.attention(model, "attention_0", ids, heads=[1], **options)
    assert_close(ax.images[0].get_array().data, seen["attention_0/pattern"][0, 1])
    assert ax.get_yticklabels()[0].get_text() == AWKWARD[0]
    assert_close(
        jn.plots.gates(model, "lstm_0", ids, **options).images[3].get_array().data, seen["lstm_0/cell"][0].T
    )
    shares = jn.attribute(model, ids[:, 1:])[0]
    for ax in (
        jn.plots.attribution(model, ids, **options),
        jn.plots.saliency(model, ids[:, 1:], tokens=AWKWARD),
    ):
        assert len(ax.texts) == 3
    boxes = [
        text.get_bbox_patch().get_facecolor() for text in jn.plots.attribution(model, ids, **options).texts
    ]
    assert [red > blue for red, _, blue, _ in boxes] == (shares > 0).tolist()


def test_a_moving_surface_shows_one_model_at_a_time(tmp_path):
    ax, models = plt.subplots()[1], [linear([[1], [0]]), linear([[0], [1]])]
    movie = jn.plots.animate_decision_surface(models, [[-1.0, -1.0], [1.0, 1.0]], [0, 1], ax=ax)
    before = len(ax.collections)
    movie.save(tmp_path / "surface.gif", writer="pillow", dpi=30)
    assert len(ax.collections) == before
    assert np.allclose(ax.collections[-1].get_paths()[0].vertices[:, 1], 0, atol=0.01)


def test_notebooks_show_trees_in_which_names_stay_text(run):
    odd = dataclasses.replace(run, history={AWKWARD[0]: np.array([2, np.nan, 1])}, settings={AWKWARD[0]: 1})
    page = ElementTree.fromstring(odd._repr_html_().replace("<details open>", "<details>"))
    assert not list(page.iter("script"))
    assert AWKWARD[0] in [text.text for text in page.iter("{http://www.w3.org/2000/svg}text")]
    assert run._repr_html_().count("<polyline") == 4
    assert "43 parameters" in run.model._repr_html_()
    assert jn.Sequential(block=NET)._repr_html_().count("<details") == 2


@pytest.mark.slow
def test_a_report_keeps_held_out_rows_apart(run, tmp_path, monkeypatch):
    rows, confusion = [], jn.plots.confusion
    monkeypatch.setattr(
        jn.plots, "confusion", lambda m, x, y, **kw: rows.append(x) or confusion(m, x, y, **kw)
    )
    jn.report(run, tmp_path / "run.html", X, Y, loss=CE)
    assert_close(tuple(rows), (X[run.validation_rows], X[run.rows]))
