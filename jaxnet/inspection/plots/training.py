"""Pictures of runs."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from jaxnet.core.errors import suggest
from jaxnet.inspection.plots.style import COLOURS, Axes, axes, colour, marker, name_ticks, plain, whole_ticks
from jaxnet.inspection.rates import RateTest
from jaxnet.training.run import Run
from jaxnet.training.runs import Runs

_MOST_LABELS = 16


def curves(
    runs: Run | Iterable[Run],
    metric: str = "loss",
    *,
    by: Literal["epoch", "step"] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Learning curves: a loss or metric by epoch or by step, solid for training and dashed for validation.

    Args:
        runs: a `Run`, whose best epoch is then marked, or several, such as those of `fit_many`. Those are
            coloured and labelled by the settings in which they differ.
        metric: a name in `history`, without `val_`, or in `step_history`.
        by: which of those two to draw. By default it is `"epoch"`, unless only the steps have values.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        Each step of gradient descent halves the error here, and so leaves a quarter of the loss.

        >>> model = jn.Model(jn.Dense(1, bias=False), {"w": jnp.array([[4.0]])}, {})
        >>> loss, optimizer = jn.losses.half_squared_error, optax.sgd(0.5)
        >>> run = jn.fit(model, [[1.0]], [[0.0]], loss=loss, optimizer=optimizer, epochs=3)
        >>> jn.plots.curves(run).lines[0].get_ydata().tolist()
        [8.0, 2.0, 0.5]
    """
    runs = [runs] if isinstance(runs, Run) else list(runs)
    first = runs[0]
    if by not in (None, "epoch", "step"):
        raise ValueError(f'by must be "epoch" or "step", got {by!r}')
    if by is None:
        _require(metric, first.history | first.step_history)
        only_steps = metric in first.step_history and not len(first.history.get(metric, ()))
        by = "step" if only_steps else "epoch"
    _require(metric, first.history if by == "epoch" else first.step_history)
    ax, groups = axes(ax), _groups(runs)
    shades = _shades([*dict.fromkeys(groups)])
    for run, group in zip(runs, groups, strict=True):
        for kind, (places, values) in _lines(run, metric, by).items():
            validating = kind == "validation"
            style = ("--" if validating else "-") + ("o" if len(values) == 1 else "")
            shade, label = colour(validating), kind
            if len(runs) > 1:
                shade, label = shades[group], group
            # A label is given once, and colours repeat it.
            label = None if label in (line.get_label() for line in ax.lines) else label
            ax.plot(
                places, values, style, color=shade, alpha=1 if groups.count(group) == 1 else 0.6, label=label
            )
    if by == "epoch" and len(runs) == 1 and (best := first.best_epoch) is not None:
        ax.axvline(best, color="0.4", linestyle=":", label=f"best epoch ({best})")
    ax.set(xlabel=by, ylabel=plain(metric))
    whole_ticks(ax, "x")
    both = len(runs) > 1 and len(_lines(first, metric, by)) > 1
    handles = ax.get_legend_handles_labels()[0][:_MOST_LABELS]
    title = "dashed: validation" if both else None
    ax.legend(handles=handles, title=title, fontsize=8 if len(runs) > 1 else None, title_fontsize=8)
    return ax


def _groups(runs: list[Run]) -> list[str]:
    """For each run, the settings that set it apart. Its seed and fold count only if nothing else does."""
    for facts in (
        [{name: v for name, v in run.settings.items() if name not in ("seed", "fold")} for run in runs],
        [run.setup for run in runs],
        [run.settings for run in runs],
    ):
        texts = [
            {name: f"{v:.3g}" if isinstance(v, float) else str(v) for name, v in own.items()} for own in facts
        ]
        names = dict.fromkeys(name for own in texts for name in own)
        if varying := [name for name in names if len({own.get(name) for own in texts}) > 1]:
            return [", ".join(plain(f"{name}={own.get(name)}") for name in varying) for own in texts]
    return [f"run {index}" for index in range(len(runs))]


def _shades(groups: list[str]) -> dict[str, Any]:
    if len(groups) <= len(COLOURS):
        return dict(zip(groups, COLOURS, strict=False))
    from matplotlib import colormaps

    return dict(zip(groups, colormaps["turbo"](np.linspace(0.05, 0.95, len(groups))), strict=True))


def _lines(run: Run, metric: str, by: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The places and values of a run's training curve, and of its validation curve if it has one."""
    epochs = np.arange(run.epochs) if by == "epoch" else run.epoch_ends
    own, lines = run.history if by == "epoch" else run.step_history, {}
    if metric in own:
        lines["training"] = epochs if by == "epoch" else own["step"], own[metric]
    if f"val_{metric}" in run.history:
        lines["validation"] = epochs, run.history[f"val_{metric}"]
    return lines


def sweep(
    runs: Runs, setting: str, metric: str | None = None, *, by: str | None = None, ax: Axes | None = None
) -> Axes:
    """Each member's score against one setting of a sweep, with a line through the medians.

    Members that diverged are left out.

    Args:
        runs: what `fit_many` gave.
        setting: a name in its grid.
        metric: a column of `runs.table`. By default the validation loss or, without one, the loss.
        by: another setting, each value of which gets its own line.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        One step at the rate r leaves the error 4 (1 - r), and the loss is half its square.

        >>> model = jn.Model(jn.Dense(1, bias=False), {"w": jnp.array([[4.0]])}, {})
        >>> options = {"loss": jn.losses.half_squared_error, "optimizer": lambda rate: optax.sgd(rate)}
        >>> runs = jn.fit_many(model, [[1.0]], [[0.0]], grid={"rate": [0.25, 0.5]}, epochs=2, **options)
        >>> jn.plots.sweep(runs, "rate").lines[0].get_xydata().tolist()
        [[0.25, 4.5], [0.5, 2.0]]
    """
    table = runs.table
    metric = metric or ("val_loss" if "val_loss" in table else "loss")
    for name in setting, metric, by or setting:
        _require(name, table)
    ax, scores, values = axes(ax), np.array(table[metric], float), table[setting]
    if all(isinstance(value, int | float | np.number) for value in values):
        places = np.array(values, float)
        ax.set_xscale("log" if _go_by_factors(setting, np.unique(places)) else "linear")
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


def _go_by_factors(setting: str, values: np.ndarray) -> bool:
    """Whether sorted values suit a logarithmic axis: they are rates, span much, or lie more evenly on one."""
    if values[0] <= 0:
        return False
    if setting in ("learning_rate", "rate", "lr") or values[-1] >= 10 * values[0]:
        return True
    steps, factors = np.diff(values), np.diff(np.log(values))
    return len(values) > 2 and factors.max() / factors.min() < steps.max() / steps.min()


def rates(test: RateTest, *, ax: Axes | None = None) -> Axes:
    """The loss that each learning rate reached in `jn.find_rate`, with a line at the best.

    Rates that diverged or ended far above the rest are marked at the top, so that they do not set the scale.

    Args:
        test: what `find_rate` gave.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> x, y, loss = np.ones((4, 1)), np.full((4, 1), 3.0), jn.losses.half_squared_error
        >>> net, rates = jn.Dense(1, bias=False), [0.01, 1, 3]
        >>> test = jn.find_rate(net, x, y, loss=loss, optimizer=optax.sgd, rates=rates, steps=5)
        >>> [text.get_text() for text in jn.plots.rates(test).get_legend().get_texts()]
        ['off the scale', 'best (1)']
    """
    ax, finite = axes(ax), test.losses[np.isfinite(test.losses)]
    shown = test.losses <= finite[0] + max(finite[0] - finite.min(), abs(finite[0]) / 2)
    ax.plot(test.rates, np.where(shown, test.losses, np.nan), "o-", color=colour(0))
    if not shown.all():
        top = {"transform": ax.get_xaxis_transform(), "color": colour(5), "label": "off the scale"}
        ax.plot(test.rates[~shown], np.full((~shown).sum(), 0.96), "^", **top)
    ax.axvline(test.best, color="0.4", linestyle=":", label=f"best ({test.best:.2g})")
    ax.set(
        xscale="log",
        xlabel=plain(f"learning rate for {test.optimizer.partition(':')[0]}"),
        ylabel="training loss reached",
    )
    ax.legend()
    return ax


def _require(name: str, known: Iterable[str]) -> None:
    if name not in known:
        raise ValueError(f"there is no '{name}' to plot. {suggest(name, known)}")
