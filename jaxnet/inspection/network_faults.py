"""Faults that show in one batch's activations and gradients."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxnet.core import paths
from jaxnet.core.padding import without_padding
from jaxnet.core.paths import Tree
from jaxnet.inspection.findings import Finding
from jaxnet.inspection.outline import upstream
from jaxnet.inspection.sample import Sample
from jaxnet.layers.activations import ReLU, Sigmoid, Tanh
from jaxnet.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxnet.layers.recurrent import RNN

_MOST = 2 / 3  # healthy layers have some idle units, so a fault must affect most of a layer
_FEWEST_VALUES = 16  # with fewer, a live unit may be silent by chance
_FLAT_SLOPE, _SMALL_ERROR = 0.01, 0.05
_VANISHING, _EXPLODING = 1e-4, 1e3
_SMALL_INPUT, _LARGE_INPUT, _UNEVEN_INPUTS, _OFF_CENTRE = 0.005, 20, 100, 10


def network_faults(seen: Sample) -> list[Finding]:
    if fault := _first_not_finite(seen):
        return [*_bad_scales(seen), fault]
    faults = [*_bad_scales(seen), *_dead_units(seen), *_saturated_units(seen)]
    # Where the loss is at its very minimum, no gradient is as it should be.
    return [*faults, *_bad_flow(seen), *_no_gradient(seen)] if seen.output_gradient else faults


def _first_not_finite(seen: Sample) -> Finding | None:
    def in_running_order() -> Iterator[tuple[str, str, Tree]]:
        trace = seen.trace
        for step in seen.steps:
            state = paths.flatten(paths.get(seen.model.state, step.owner))
            yield from ((step.path, f"'{name}'", a) for name, a in (seen.params(step) | state).items())
            if _count_bad(
                trace.loss
            ):  # otherwise an infinity may be meant, as a logit that rules a class out
                yield (
                    step.path,
                    "its output",
                    without_padding(trace.activations[step.path], trace.masks[step.path]),
                )
        yield seen.outputs[-1], "the loss of its output", trace.loss
        for step in reversed(seen.steps):
            if not _count_bad(trace.gradients[step.path]):
                passed = [trace.gradients[source] for source in step.sources if source in trace.inputs]
                own = [trace.param_gradients[path] for path in seen.params(step)]
                yield step.path, "the gradient that its backward pass gives", (passed, own)

    for path, what, values in in_running_order():
        if count := _count_bad(values):
            return Finding("not finite", path, f"the first NaN or infinity is in {what} ({count:,} in all)")
    return None


def _count_bad(tree: Tree) -> int:
    return sum(int((~np.isfinite(leaf)).sum()) for leaf in jax.tree.leaves(tree))


def _bad_scales(seen: Sample) -> Iterator[Finding]:
    """Judge what the first weights meet, after any fixed scaling."""
    learned: set[str] = set()
    for step in seen.steps:
        first, x = learned.isdisjoint(step.sources), seen.trace.inputs[step.path]
        if seen.params(step) or not first:
            learned.add(step.path)
        copes = isinstance(step.layer, BatchNorm | GroupNorm | LayerNorm | RMSNorm) or step.layer.id_limit
        if first and step.path in learned and not copes:
            values = seen.real(step.sources[0], x)
            if np.isfinite(values).all() and (evidence := _bad_scale(values)):
                yield Finding("badly scaled inputs", step.path, evidence)


def _bad_scale(x: np.ndarray) -> str | None:
    size, spread = np.sqrt((x**2).mean(axis=0)), x.std(axis=0)
    if not _SMALL_INPUT < size.max() < _LARGE_INPUT:
        return (
            f"its largest feature, number {size.argmax()}, has a typical size of {size.max():.3g}, far from 1"
        )
    varying = np.ptp(x, axis=0) > 0
    if len(x) < _FEWEST_VALUES or not varying.any():
        return None
    if (ratio := spread.max() / np.median(spread[varying])) > _UNEVEN_INPUTS:
        return f"feature {spread.argmax()} varies {ratio:,.0f} times as much as the median feature"
    if (offset := np.median(abs(x.mean(axis=0))[varying] / spread[varying])) > _OFF_CENTRE:
        return f"the median feature's mean lies {offset:,.0f} standard deviations from 0"
    return None


def _dead_units(seen: Sample) -> Iterator[Finding]:
    faults = []
    for step in seen.steps:
        if isinstance(step.layer, ReLU):
            y = seen.real(step.path, seen.trace.activations[step.path])
            dead = ~y.any(axis=0)
            if len(y) >= _FEWEST_VALUES and dead.mean() > _MOST:
                faults.append(
                    (step.path, f"{dead.sum()} of {dead.size} units give 0 for all {len(y):,} inputs")
                )
    return _first_of("dead units", faults)


def _saturated_units(seen: Sample) -> Iterator[Finding]:
    faults = []
    for step in seen.steps:
        if isinstance(step.layer, Sigmoid | Tanh | RNN):
            y, dy = (
                seen.real(step.path, of[step.path]) for of in (seen.trace.activations, seen.trace.gradients)
            )
            flat = (4 * y * (1 - y) if isinstance(step.layer, Sigmoid) else 1 - y**2) < _FLAT_SLOPE
            # Outputs that are sure and right are flat too, but they have hardly any error left to lose.
            harmless = step.path in seen.outputs and abs(dy)[flat].sum() < max(
                _SMALL_ERROR, abs(dy).sum() / 2
            )
            if flat.mean() > _MOST and not harmless:
                where = f"where the slope is under {_FLAT_SLOPE:.0%} of its peak"
                faults.append((step.path, f"{flat.mean():.0%} of its values lie {where}"))
    return _first_of("saturated units", faults)


def _first_of(kind: str, faults: list[tuple[str, str]]) -> Iterator[Finding]:
    for path, evidence in faults[:1]:
        others = f". Likewise {_listed([path for path, _ in faults[1:]])}" if faults[1:] else ""
        yield Finding(kind, path, evidence + others)


def _bad_flow(seen: Sample) -> Iterator[Finding]:
    ratios = {path: size / seen.output_gradient for path, size in seen.flow.items() if size}
    for kind, sign, limit in ("vanishing gradients", -1, _VANISHING), ("exploding gradients", 1, _EXPLODING):
        if beyond := [path for path, ratio in ratios.items() if sign * ratio > sign * limit]:
            worst = max(beyond, key=lambda path, sign=sign: sign * ratios[path])
            onset = "" if worst == beyond[-1] else f", and passes {limit:g} times at '{beyond[-1]}'"
            yield Finding(kind, worst, f"the gradient is {ratios[worst]:.1e} times that at the output{onset}")


def _no_gradient(seen: Sample) -> Iterator[Finding]:
    gradients = seen.trace.param_gradients
    # A bias before a normalisation rightly gets none.
    arrays = {s.path: {p: a for p, a in seen.params(s).items() if not p.endswith("/b")} for s in seen.steps}
    # Weights that start at zero block the gradient for one step only, if they get one themselves.
    waking = [
        node for node, own in arrays.items() if any(gradients[p].any() > a.any() for p, a in own.items())
    ]
    excused = upstream(seen.steps, waking).union(waking)
    idle = {
        p: node for node, own in arrays.items() if node not in excused for p in own if not gradients[p].any()
    }
    if idle:
        yield Finding(
            "no gradient", [*idle.values()][-1], f"the gradient is exactly 0 for {_listed([*idle])}"
        )


def _listed(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
