"""Why a network does not learn."""

from typing import Any

import jax

from jaxnet.gradients.terms import Losses
from jaxnet.inspection.findings import Diagnosis
from jaxnet.inspection.network_faults import network_faults
from jaxnet.inspection.outline import require_model
from jaxnet.inspection.run_faults import run_faults
from jaxnet.inspection.sample import sample
from jaxnet.runtime.inputs import as_arrays
from jaxnet.runtime.model import Model
from jaxnet.training.run import Run


def diagnose(
    subject: Model | Run, x: Any = None, y: Any = None, *, loss: Losses | None = None, mask: Any = None
) -> Diagnosis:
    """Look for common faults, and give the node, the evidence and the usual remedy for each.

    A model is examined in training mode on up to 512 of the rows. A run is judged by its history and, if
    there is data, by its model too.
    """
    run = subject if isinstance(subject, Run) else None
    if run and all(given is None for given in (x, y, loss, mask)):
        return Diagnosis(tuple(run_faults(run, None)))
    model = require_model(run.model if run else subject, "diagnose")
    if x is None or y is None or loss is None:
        raise TypeError("to examine a model, diagnose needs x, y and loss: diagnose(model, x, y, loss=...)")
    seen = sample(model, x, y, loss, mask)
    if run is None:
        return Diagnosis(tuple(network_faults(seen)))
    fresh = Model(model.net, *model.net.init(jax.random.key(run.settings.get("seed", 0)), as_arrays(x, "x")))
    untrained = float(sample(fresh, x, y, loss, mask).trace.loss or 0)
    return Diagnosis((*network_faults(seen), *run_faults(run, untrained)))
