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
from jaxnet.gradients.terms import Losses
from jaxnet.inspection import plots, tables
from jaxnet.inspection.diagnose import diagnose
from jaxnet.inspection.summary import summary
from jaxnet.io.archive import FilePath
from jaxnet.losses.base import Loss, unscaled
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
    loss: Losses | None = None,
    mask: Any = None,
    classes: Sequence[Any] | None = None,
    title: str = "Training report",
) -> Path:
    """Write a page with a run's scores, diagnosis and learning curves.

    With `x`, `y` and `loss` it adds the gradient flow, a classifier's confusion matrix, and the summary.

    Args:
        classes: the name of each class.
    """
    if not isinstance(run, Run):
        raise TypeError(f"report needs a Run, as jn.fit returns or runs.best is, got {type(run).__name__}")
    sections = (
        f"<section><h2>{heading}</h2>\n{body}</section>"
        for heading, body in _sections(run, x, y, loss, mask, classes)
    )
    page, path = _PAGE.format(title=escape(str(title)), sections="\n".join(sections)), Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8", errors="replace")
    return path


def _sections(
    run: Run, x: Any, y: Any, loss: Losses | None, mask: Any, classes: Sequence[Any] | None
) -> Iterator[tuple[str, str]]:
    facts = {"epochs": run.epochs, "steps": run.steps, "stopped": run.stopped} | run.settings
    yield "Run", tables.as_html([[*map(str, facts)], [*map(str, facts.values())]], len(facts))
    diagnosis = diagnose(run, x, y, loss=loss, mask=mask)
    yield "Diagnosis", diagnosis._repr_html_()
    if (best := run.best_epoch) is not None:
        rows = [(name, f"{values[best]:.4g}", f"{values[-1]:.4g}") for name, values in run.history.items()]
        yield "Scores", tables.as_html([("", f"best epoch ({best})", "last epoch"), *rows], words=1)
        names = [name for name in run.history if name.removeprefix("val_") not in run.history.keys() - {name}]
        yield "Learning curves", "\n".join(_picture(n, partial(plots.curves, run, n)) for n in names)
    if loss is None:
        return
    if not any(finding.kind == "not finite" for finding in diagnosis):
        flow = partial(plots.gradient_flow, run.model, x, y, loss=loss, mask=mask)
        yield "Gradient flow", _picture("gradient flow", flow)
        if isinstance(loss, Loss) and _has_one_class_a_row(loss, run.model(x, mask=mask), y):
            matrix = partial(plots.confusion, run.model, x, y, classes=classes, mask=mask)
            yield "Confusion matrix", _picture("confusion matrix", matrix, (6, 5))
    yield "Network", summary(run.model, x)._repr_html_()


def _has_one_class_a_row(loss: Loss, outputs: Any, y: Any) -> bool:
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
