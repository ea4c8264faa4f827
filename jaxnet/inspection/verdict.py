"""Whether a trained model has learned anything. `diagnose` documents each rule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxnet.gradients.objective import rows_of
from jaxnet.gradients.terms import Losses
from jaxnet.inspection.answers import Answers
from jaxnet.inspection.findings import Finding
from jaxnet.inspection.probes import Probe, probe
from jaxnet.inspection.sample import Examined
from jaxnet.training.fit import fit
from jaxnet.training.run import DivergenceError, Run

_FEWEST_HELD = 20
_ON_TRAINING_ROWS, _ON_HELD_ROWS, _AT_THE_BEST_EPOCH = 3, 0.5, 2  # the standard errors that a gain must pass
_GOOD_PROBE, _BEHIND, _FAR_BEHIND = 0.25, 0.85, 0.5
_FEWEST_OF_A_CLASS, _MOST_CLASSES, _DOMINANT = 10, 20, 0.7
_FEWEST_TO_RETRAIN, _MOST_RETRAINING_FLOPS = 100, 2e11


@dataclass(frozen=True, eq=False)
class Verdict:
    """One output of a trained model, on the rows that it was trained on and on any that were held out."""

    data: Examined
    trained: Answers
    held: Answers | None

    @cached_property
    def probe(self) -> Probe | None:
        return None if self.data.indivisible else probe(self.data.model.net, self.trained)

    @cached_property
    def failure(self) -> Finding | None:
        """What shows that it does not even fit its training rows."""
        found, path = self.trained, self.trained.term.output
        if not np.ptp(found.targets.astype(float), axis=0).any():
            return None
        if not found.beats(found.best_constant, _ON_TRAINING_ROWS):
            return Finding("no better than a constant", path, self._losses(found, ""))
        if self.probe and self.pace is not None and self.pace < _FAR_BEHIND:
            evidence = (
                f"it explains {max(found.skill or 0, 0):.0%} of the variance of the targets, where ridge "
                f"regression explains {self.probe.skill:.0%} on rows that it has not seen"
            )
            return Finding("underfitting", path, evidence)
        return None

    @property
    def pace(self) -> float | None:
        """Its skill as a share of that of ridge regression, if the latter has much."""
        if self.probe is None or self.probe.skill <= _GOOD_PROBE:
            return None
        return (self.trained.skill or 0) / self.probe.skill

    @property
    def lags(self) -> bool:
        return self.failure is not None or (self.pace is not None and self.pace < _BEHIND)

    def findings(self, run: Run | None, loss: Losses) -> Iterator[Finding]:
        path, held = self.trained.term.output, self.held
        if self.failure:
            yield self.failure
        elif held and len(held.targets) >= _FEWEST_HELD:
            if not held.beats(self.trained.best_constant, _ON_HELD_ROWS):
                yield Finding("no better than a constant", path, self._losses(held, " on the held-out rows"))
                yield self.unrelated or Finding("overfitting", path, "it fits its training rows alone")
        elif run and self.unrelated and self._only_memorises(run, loss):
            evidence = (
                "trained again on four fifths of the rows, it does no better than a constant on the rest"
            )
            yield Finding("no better than a constant", path, evidence)
            yield self.unrelated
        yield from self._ignored_classes()

    @property
    def unrelated(self) -> Finding | None:
        if self.probe is None or self.probe.finds_a_link:
            return None
        evidence = "ridge regression, with or without a kernel, finds no link from the inputs to the targets"
        return Finding("unrelated targets", self.trained.term.output, evidence)

    def _losses(self, found: Answers, where: str) -> str:
        constant = found.loss(self.trained.best_constant)
        return (
            f"the loss{where} is {found.loss():.3g}, and giving one answer for all inputs has {constant:.3g}"
        )

    def _only_memorises(self, run: Run, loss: Losses) -> bool:
        """Without held-out rows, only training again tells memorising from learning. It must be quick."""
        batch, rows = self.data.training, rows_of(self.data.training)
        work = 3 * self.data.cost.flops * run.steps * min(run.setup.get("batch_size") or rows, rows)
        if rows < _FEWEST_TO_RETRAIN or work > _MOST_RETRAINING_FLOPS:
            return False
        size = min(run.setup.get("batch_size") or rows, math.ceil(0.8 * rows))
        epochs = max(1, round(run.steps * size / (0.8 * rows)))
        options = {"optimizer": run._optimizer, "batch_size": size, "epochs": epochs, "patience": epochs}
        given = {"x": batch.x, "y": batch.y, "loss": loss, "mask": batch.mask}
        try:
            again = fit(run.model.net, **given, **options, validation=0.2, progress=False)
        except DivergenceError:
            return False
        held = Examined(again.model, **given, run=again).answers(held=True)
        own = (found for found in held if found.term.output == self.trained.term.output)
        return not any(found.beats(self.trained.best_constant, _AT_THE_BEST_EPOCH) for found in own)

    def _ignored_classes(self) -> Iterator[Finding]:
        if (labels := self.trained.labels) is None:
            return
        counts, given = np.bincount(labels), self.trained.probabilities.argmax(axis=1)
        ignored = np.setdiff1d(np.flatnonzero(counts >= _FEWEST_OF_A_CLASS), given)
        # A model that has learned nothing ignores classes too, but not because they are rare.
        uneven = counts.max() > _DOMINANT * len(labels)
        if len(ignored) and np.count_nonzero(counts) <= _MOST_CLASSES and (uneven or not self.failure):
            label = ignored[counts[ignored].argmax()]
            others = f", nor are {len(ignored) - 1} more" if len(ignored) > 1 else ""
            evidence = (
                f"class {label} has {counts[label] / len(labels):.1%} of the examples but is never predicted"
            )
            yield Finding("ignored class", self.trained.term.output, evidence + others)
