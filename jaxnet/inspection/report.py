"""A run as one HTML page that needs no other file and holds no script."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from jaxnet.core.extras import require_extra
from jaxnet.gradients.objective import Batch, is_ragged, rows_of
from jaxnet.gradients.terms import Losses
from jaxnet.inspection import plots, tables
from jaxnet.inspection.diagnose import diagnose
from jaxnet.inspection.outline import fixed_key
from jaxnet.inspection.sample import split_of
from jaxnet.inspection.summary import summary
from jaxnet.io import places
from jaxnet.io.places import FilePath
from jaxnet.losses.base import Loss, unscaled
from jaxnet.runtime.batching import take
from jaxnet.runtime.model import Model
from jaxnet.training.data import read_batch
from jaxnet.training.run import Run

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em }}
section {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ padding: .2em 1em .2em 0; border-bottom: 1px solid #ddd; vertical-align: top }}
img {{ max-width: 100% }}
</style>
<h1>{title}</h1>
{sections}
</html>
"""


def report(
    run: Run,
    path: FilePath,
    x: Any = None,
    y: Any = None,
    *,
    loss: Losses = None,
    mask: Any = None,
    classes: Sequence[Any] | None = None,
    title: str = "Training report",
) -> Path:
    """Write one HTML page about a run, with its settings, optimiser, diagnosis, scores and learning curves.

    Given the data, it adds the gradient flow, a classifier's confusion matrix and the summary, all for the
    rows that you pass. Rows that the run held out get a matrix of their own.

    The page loads no other file and has no script. Titles, settings and names appear
    as text whatever they contain; in pictures they are cut to 40 characters. It needs the `plot` extra.

    Args:
        run: what `fit` gave, or a member of a sweep such as `runs.best`.
        path: the file to write on this machine. Missing folders are made.
        x: inputs, as for `fit`.
        y: the targets, if the loss takes any.
        loss: the loss of training. Leave it out if there are only auxiliary losses.
        mask: of shape `(rows, positions)`, true at real positions and false at padding.
        classes: the name of each class.
        title: the page's heading.

    Returns:
        The path of the page.

    Examples:
        >>> x = np.linspace(-1, 1, 8).reshape(8, 1)
        >>> run = jn.fit(jn.Dense(1), x, 2 * x, loss=jn.losses.mean_squared_error, epochs=3)
        >>> page = jn.report(run, "run.html", title="A straight line").read_text()
        >>> [part.partition("<")[0] for part in page.split("<h2>")[1:]]
        ['Run', 'Training', 'Diagnosis', 'Scores', 'Learning curves']
    """
    if not isinstance(run, Run):
        raise TypeError(f"report needs a Run, as jn.fit returns or runs.best is, got {type(run).__name__}")
    sections = (
        f"<section><h2>{heading}</h2>\n{body}</section>"
        for heading, body in _sections(run, x, y, loss, mask, classes)
    )
    page, path = _PAGE.format(title=escape(str(title)), sections="\n".join(sections)), Path(path).expanduser()
    with places.replacing(path) as file:
        file.write(page.encode(errors="replace"))
    return path


def _sections(
    run: Run, x: Any, y: Any, loss: Losses, mask: Any, classes: Sequence[Any] | None
) -> Iterator[tuple[str, str]]:
    facts = {"epochs": run.epochs, "steps": run.steps, "stopped": run.stopped} | run.settings
    yield "Run", tables.as_html([[*map(str, facts)], [*map(str, facts.values())]], len(facts))
    if run.setup:
        yield (
            "Training",
            tables.as_html([("", "as trained"), *([n, str(v)] for n, v in run.setup.items())], words=2),
        )
    diagnosis = diagnose(run, x, y, loss=loss, mask=mask)
    yield "Diagnosis", diagnosis._repr_html_()
    if (best := run.best_epoch) is not None:
        rows = [(name, f"{values[best]:.4g}", f"{values[-1]:.4g}") for name, values in run.history.items()]
        yield "Scores", tables.as_html([("", f"best epoch ({best})", "last epoch"), *rows], words=1)
        beside_training = {f"val_{name}" for name in run.history}  # these share a picture with their namesake
        names = [name for name in run.history if name not in beside_training]
        yield "Learning curves", "\n".join(_picture(n, partial(plots.curves, run, n)) for n in names)
    if x is None:
        return
    if not any(finding.kind == "not finite" for finding in diagnosis):
        flow = partial(plots.gradient_flow, run.model, x, y, loss=loss, mask=mask)
        yield "Gradient flow", _picture("gradient flow", flow)
        if _has_one_class_a_row(run.model, x, y, loss, mask):
            yield "Confusion matrix", "\n".join(_confusion_matrices(run, x, y, mask, classes))
    yield "Network", summary(run.model, x)._repr_html_()


def _confusion_matrices(run: Run, x: Any, y: Any, mask: Any, classes: Sequence[Any] | None) -> Iterator[str]:
    """Pooled with the training rows, the held-out ones would look better than they are."""
    batch = read_batch(run.model.net, Batch(x, y, None, mask), "", run.model.columns)
    parts = {"": batch}
    if not is_ragged(batch) and (split := split_of(run, rows_of(batch))):
        parts = {"held-out rows": take(batch, split[1]), "training rows": take(batch, split[0])}

    def draw(title: str, part: Batch, ax: Any) -> None:
        plots.confusion(run.model, part.x, part.y, classes=classes, mask=part.mask, ax=ax).set_title(title)

    for title, part in parts.items():
        yield _picture(
            f"confusion matrix of {title}" if title else "confusion matrix",
            partial(draw, title, part),
            (4.6, 4.4),
        )


def _has_one_class_a_row(model: Model, x: Any, y: Any, loss: Losses, mask: Any) -> bool:
    if y is None or not isinstance(loss, Loss):
        return False
    outputs = model(x, mask=mask, key=fixed_key())
    labels = unscaled(loss).labels(np.asarray(y), outputs.shape) if hasattr(outputs, "shape") else None
    return labels is not None and labels.ndim == 1


def _picture(description: str, draw: Callable[..., Any], size: tuple[float, float] = (4.6, 3.2)) -> str:
    """As an image, an SVG can neither run a script nor clash with the page's other ids."""
    require_extra("plot", "reports", "matplotlib")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    svg = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the browser's fonts draw the text
        figure = Figure(size, layout="constrained")
        draw(ax=figure.subplots())
        figure.savefig(svg, format="svg", bbox_inches="tight")
    data = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'
