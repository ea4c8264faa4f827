"""The scores that are taken at an epoch's end."""

from collections.abc import Callable

import numpy as np

from jaxnet.training.evaluate import Scorer
from jaxnet.training.loop.ledger import Curves
from jaxnet.training.step.carry import Weights
from jaxnet.training.step.devices import Devices
from jaxnet.training.step.program import Log
from jaxnet.training.trainer import Group, Trainer


def epoch_scores(
    trainer: Trainer,
    group: Group,
    log: Log,
    active: list[int],
    weights: Callable[[int], Weights],
    scorers: dict[int, Scorer],
) -> Curves:
    """Validation scores, and any metrics of all the training data, for the epochs that a log ends.

    Args:
        scorers: each member's, kept from epoch to epoch.
    """
    if log.validation is not None:
        with np.errstate(all="ignore"):
            means = trainer.step.objective.means({n: v.astype(float) for n, v in log.validation.items()})
        return {f"val_{name}": values for name, values in means.items()}
    data, curves = trainer.data, {}
    for index in active if trainer.validates or trainer.overall else ():
        member, found = group.members[index], {}
        objective = trainer.code.at(member.varied).objective
        if index not in scorers:
            scorers[index] = Scorer(
                objective, trainer.devices if trainer.size == 1 else Devices(), data.options.batch_size
            )
        params, state = weights(index)
        if trainer.overall and not data.source.streams:
            scores = scorers[index].scores(
                params, state, data.training_batches(), None if data.whole else member.rows
            )
            found = {(name := t.name(m.name)): scores[name] for t in objective.terms for m in t.overall}
        if trainer.validates:
            scores = scorers[index].scores(params, state, data.held_batches(), member.held_rows)
            found |= {f"val_{name}": score for name, score in scores.items()}
        for name, score in found.items():
            curves.setdefault(name, np.full((len(group.members), 1), np.nan))[index] = score
    return curves
