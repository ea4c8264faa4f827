"""Signs that count only in a model that has failed to learn. `diagnose` documents each rule."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxnet.core import paths, walk
from jaxnet.inspection.answers import Answers, is_gain
from jaxnet.inspection.findings import Finding
from jaxnet.inspection.sample import Sample, norm
from jaxnet.runtime.model import Model
from jaxnet.training.recipe import Recipe
from jaxnet.training.run import Run

_FADED = 0.03
_LARGE_TARGET, _SMALL_TARGET = 50, 0.02
_SHRUNK, _GROWN, _UNMOVED = 0.3, 10, 0.02
_FEW_STEPS = 100


def faded_gradient(seen: Sample) -> Iterator[Finding]:
    """Best judged at fresh weights, since training may hide the cause without mending it."""
    flow = {path: size for path, size in seen.flow.items() if size}
    if len(flow) > 2:
        (first, weakest), *_, (_, last) = flow.items()
        if weakest < _FADED * last:
            evidence = f"the gradient starts at {weakest / last:.1e} times that at the last weights"
            yield Finding("vanishing gradients", first, evidence)


def stale_statistics(seen: Sample, found: list[Answers]) -> Iterator[Finding]:
    normalising = [path for path, layer in walk.layers(seen.model.net) if layer.uses_batch_statistics]
    training, evaluation = float(seen.trace.loss or 0), sum(output.loss() for output in found)
    constant = sum(output.loss(output.best_constant) for output in found)
    if normalising and is_gain(training, constant) and evaluation > 1.5 * training:
        evidence = (
            f"the loss is {training:.3g} with a batch's statistics, but {evaluation:.3g} with those kept"
        )
        yield Finding("stale statistics", normalising[0], evidence)


def badly_scaled_targets(found: list[Answers]) -> Iterator[Finding]:
    for output in found:
        size = np.quantile(abs(output.targets.astype(float)), 0.9)
        if output.are_quantities and not _SMALL_TARGET < size < _LARGE_TARGET:
            yield Finding(
                "badly scaled targets", output.term.output, f"their typical size is {size:.3g}, far from 1"
            )


def shrunk_weights(run: Run, fresh: Model) -> Iterator[Finding]:
    """Without a penalty or a decay of the user's, weights are small because the right ones are."""
    decays = isinstance(run._optimizer, Recipe) and run._optimizer.weight_decay > Recipe.weight_decay
    decays |= "penalty" in run.setup or "add_decayed_weights" in str(run.setup.get("optimizer"))
    before, after = norm(_matrices(fresh)), norm(_matrices(run.model))
    if decays and after < _SHRUNK * before:
        yield Finding(
            "too much regularisation", "", f"the weights shrank to {after / before:.1%} of their first size"
        )


def moved_weights(run: Run, fresh: Model) -> Iterator[Finding]:
    """What the way from the first weights to the last says of the optimiser."""
    start, end = (_matrices(model) for model in (fresh, run.model))
    if not (size := norm(start)):
        return
    growth, distance = norm(end) / size, norm(jax.tree.map(np.subtract, end, start)) / size
    if limits := [f"{name}={run.setup[name]}" for name in ("freeze", "trainable") if name in run.setup]:
        yield Finding("frozen weights", "", f"it was trained with {limits[0]}")
    elif growth > _GROWN:
        yield Finding("rate too high", "", f"the weights grew to {growth:,.0f} times their first size")
    elif run.steps < _FEW_STEPS:
        yield Finding("too few steps", "", f"the weights were updated only {run.steps} times")
    elif distance < _UNMOVED:
        yield Finding(
            "rate too low", "", f"{run.steps:,} steps moved the weights by {distance:.2%} of their size"
        )


def _matrices(model: Model) -> list[np.ndarray]:
    arrays, chosen = jax.tree.leaves(model.params), jax.tree.leaves(paths.weights(model.params))
    return [np.asarray(array) for array, is_matrix in zip(arrays, chosen, strict=True) if is_matrix]
