"""Pictures of runs."""

from collections.abc import Iterable

import numpy as np

from jaxnet.core.errors import suggest
from jaxnet.inspection.plots.style import Axes, axes, colour, marker, name_ticks, plain, whole_ticks
from jaxnet.inspection.rates import RateTest
from jaxnet.training.run import Run
from jaxnet.training.sweeps.runs import Runs


def curves(runs: Run | Iterable[Run], metric: str = "loss", *, ax: Axes | None = None) -> Axes:
    """A loss or metric by epoch, in training and in validation. A single run has its best epoch marked."""
    runs = [runs] if isinstance(runs, Run) else list(runs)
    _require(metric, runs[0].history)
    ax, alpha = axes(ax), 1 if len(runs) == 1 else 0.4
    for run in runs:
        for index, (label, name) in enumerate({"training": metric, "validation": f"val_{metric}"}.items()):
            if name in run.history:
                style = ("-", "--")[index] + ("o" if run.epochs == 1 else "")
                label = label if run is runs[0] else None
                ax.plot(run.history[name], style, color=colour(index), alpha=alpha, label=label)
    if len(runs) == 1 and (best := runs[0].best_epoch) is not None:
        ax.axvline(best, color="0.4", linestyle=":", label=f"best epoch ({best})")
    ax.set(xlabel="epoch", ylabel=plain(metric))
    whole_ticks(ax, "x")
    ax.legend()
    return ax


def sweep(
    runs: Runs, setting: str, metric: str | None = None, *, by: str | None = None, ax: Axes | None = None
) -> Axes:
    """Each member's score against a setting, with a line through the medians. Diverged members are left out.

    Args:
        metric: a column of `runs.table`; by default the validation loss or, without one, the loss.
        by: another setting, each value of which gets its own line.
    """
    table = runs.table
    metric = metric or ("val_loss" if "val_loss" in table else "loss")
    for name in setting, metric, by or setting:
        _require(name, table)
    ax, scores, values = axes(ax), np.array(table[metric], float), table[setting]
    if all(isinstance(value, int | float | np.number) for value in values):
        places = np.array(values, float)
        ax.set_xscale("log" if 0 < 20 * places.min() < places.max() else "linear")
    else:
        names = list(dict.fromkeys(map(str, values)))
        places = np.array([names.index(str(value)) for value in values])
        name_ticks(ax.xaxis, [plain(name) for name in names], 20)
    groups = np.array([str(value) for value in table[by]] if by else [""] * len(runs))
    for index, group in enumerate(dict.fromkeys(groups)):
        chosen = (groups == group) & np.isfinite(scores)
        ax.scatter(places[chosen], scores[chosen], 14, colour(index), marker=marker(index), alpha=0.5)
        steps = np.unique(places[chosen])
        medians = [np.median(scores[chosen & (places == step)]) for step in steps]
        ax.plot(steps, medians, color=colour(index), marker=marker(index), label=plain(group))
    ax.set(xlabel=plain(setting), ylabel=plain(metric))
    if by:
        ax.legend(title=plain(by))
    return ax


def rates(test: RateTest, *, ax: Axes | None = None) -> Axes:
    """The outcome of `find_rate`. Rates that diverged or ended far above the rest are marked at the top."""
    ax, finite = axes(ax), test.losses[np.isfinite(test.losses)]
    shown = test.losses <= finite[0] + max(finite[0] - finite.min(), abs(finite[0]) / 2)
    ax.plot(test.rates, np.where(shown, test.losses, np.nan), "o-", color=colour(0))
    if not shown.all():
        top = {"transform": ax.get_xaxis_transform(), "color": colour(5), "label": "off the scale"}
        ax.plot(test.rates[~shown], np.full((~shown).sum(), 0.96), "^", **top)
    ax.axvline(test.best, color="0.4", linestyle=":", label=f"best ({test.best:.2g})")
    ax.set(xscale="log", xlabel="learning rate", ylabel="training loss reached")
    ax.legend()
    return ax


def _require(name: str, known: Iterable[str]) -> None:
    if name not in known:
        raise ValueError(f"there is no '{name}' to plot. {suggest(name, known)}")
