"""Why a network does not learn."""

from typing import Any

import jax
import numpy as np

from jaxnet.core import paths
from jaxnet.gradients.terms import Losses
from jaxnet.inspection import causes
from jaxnet.inspection.design_faults import design_faults
from jaxnet.inspection.findings import Diagnosis, Finding, without_repeats
from jaxnet.inspection.network_faults import badly_scaled_inputs, first_not_finite, network_faults
from jaxnet.inspection.outline import require_model
from jaxnet.inspection.run_faults import run_faults
from jaxnet.inspection.sample import Examined, Sample
from jaxnet.inspection.verdict import Verdict
from jaxnet.runtime.model import Model
from jaxnet.training.recipe import Recipe
from jaxnet.training.run import Run


def diagnose(
    subject: Model | Run, x: Any = None, y: Any = None, *, loss: Losses = None, mask: Any = None
) -> Diagnosis:
    """Look for the common reasons why a network does not learn, and give the evidence and a remedy for each.

    A run, or a model whose biases have been trained, is first scored on up to 2,048 rows. Bad data, such as a
    NaN in `x`, raises the error that `fit` would.

    - `no better than a constant`: its loss is less than 5% below that of the best answer that ignores the
      inputs, on the training rows or on 20 or more held-out ones, and what it gains may be chance. Classes
      whose probabilities clearly follow the labels pass too, since class weights raise the plain loss.
    - `underfitting`: it explains under half as much of the targets' variance as ridge regression does.
    - `unrelated targets`: it is no better than a constant, and ridge regression finds no link either. If a
      run has no held-out rows and may only have memorised, a small one is trained once more to find out.
    - `ignored class`: one of up to 20 classes has 10 or more examples, and is never predicted.

    Any model is then traced in training mode on up to 512 of the rows, or on fewer if their activations would
    take over 512 MB. Graph data is examined whole.

    - `not finite`: the first weight, output, loss or gradient that is NaN or infinite.
    - `badly scaled inputs`: at the first weights, the largest feature's root mean square is over 20 or under
      0.005; or one feature varies 100 times as much as the median one; or the median feature's mean is 10
      standard deviations from 0.
      The default recipe adapts to the data's units, so its runs are not told this.
    - `identical units`: over two thirds of a hidden layer's units have the same weights and gradients.
    - `no activation`: several layers have weights, and all between them are linear.
    - `too much dropout`: a rate of 0.85 or more.
    - `limited outputs`: the last activation cannot reach over 1% of the targets, or squeezes logits.
    - `unused outputs`: a third or more of a classifier's outputs lie beyond the highest label.
    - `dead units`: over two thirds of a ReLU's units give 0 for every input, of which there are 16 or more.
      A sparse layer, in which many units fire for just one of the inputs, is no fault.
    - `saturated units`: over two thirds of the values of a Sigmoid, Tanh, ELU or RNN lie where the slope is
      under 1% of its peak, unless they are outputs and right. Both rules also apply to a GLU's gate.
    - `vanishing gradients`, `exploding gradients`: the gradient's norm at a node with weights is under
      0.0001 times that at the output, or over 1,000 times. That is no fault in a model that has learned.
    - `no gradient`: a whole array other than a bias gets exactly 0. That is no fault before a
      `StopGradient`, or before weights that start at zero and do get a gradient.

    In a model that explains under 85% of what ridge regression does, milder signs count too: dropout of 0.6,
    a gradient that fades to 0.03 of its size, a `bottleneck` of one or two units, and `no hidden layer`. If
    it has failed to fit its training rows, so do `badly scaled targets`, batch norm's `stale statistics`,
    weights that shrank from `too much regularisation`, `frozen weights`, and `too few steps`.

    A run is judged by its history as well. Apart from divergence, that takes five epochs.

    - `rate too high`: training diverged; or the loss rose, or still jumps about; or it went above twice the
      loss of fresh weights and ended above a third of it.
    - `rate too low`: the loss falls along a straight line, by under 20% in all.
    - `overfitting`: the validation loss ends over 20% above its best while the training loss fell, and
      `patience` did not stop the run.

    The history alone will do, but the data makes the verdict surer. It gives the loss of fresh weights,
    which is then the measure of a large change in place of the run's own first loss, and it shows whether
    the loss follows a schedule, which may rightly make it rise.

    These are rules of thumb, set to stay quiet on healthy networks. They miss mild cases and whatever happens
    inside one node, such as gradients that vanish through time or a fault in an ensemble's member.

    Args:
        subject: a `Model`, or the `Run` that `fit` gave.
        x: inputs, as for `fit`. A run may do without.
        y: the targets, if the loss takes any.
        loss: the loss of training. Leave it out if there are only auxiliary losses.
        mask: of shape `(rows, positions)`, true at real positions and false at padding.

    Returns:
        A `Diagnosis`, which prints as sentences and is false if nothing was found. Each finding in it has a
        `kind`, the `path` of its node, its `evidence` and a `remedy`.

    Examples:
        A large negative bias keeps every hidden unit off, so nothing can learn.

        >>> x = np.linspace(-1, 1, 20).reshape(20, 1)
        >>> net = jn.Sequential(hidden=jn.Dense(4), relu=jn.ReLU(), head=jn.Dense(1))
        >>> params, state = net.init(jax.random.key(0), x)
        >>> params["hidden"]["b"] -= 100
        >>> found = jn.diagnose(jn.Model(net, params, state), x, x, loss=jn.losses.mean_squared_error)
        >>> [(finding.kind, finding.path) for finding in found]
        [('dead units', 'relu'), ('no gradient', 'head')]
        >>> print(found.findings[0])
        Dead units at 'relu': 4 of 4 units give 0 for all 20 inputs.
          Start again with a lower learning rate, or use jn.LeakyReLU or jn.GELU.
    """
    run = subject if isinstance(subject, Run) else None
    if run and all(given is None for given in (x, y, loss, mask)):
        return Diagnosis(tuple(run_faults(run)), had_data=False)
    model = require_model(run.model if run else subject, "diagnose")
    if x is None:
        raise TypeError("to examine a model, diagnose needs x, y and loss: diagnose(model, x, y, loss=...)")
    data = Examined(model, x, y, loss, mask, run)
    seen = data.sample()
    fresh, history = _first_weights_and_history(data, run) if run else (None, [])
    if fault := first_not_finite(seen):
        return Diagnosis((*badly_scaled_inputs(seen), fault, *history))

    found, held = data.answers(), {output.term.output: output for output in data.answers(held=True)}
    trained = run is not None or _has_learned_biases(model)
    verdicts = [Verdict(data, output, held.get(output.term.output)) for output in found if trained]
    poor = any(verdict.failure for verdict in verdicts)
    lagging = any(verdict.lags for verdict in verdicts)
    learned = bool(verdicts) and not poor
    # The default recipe adapts to the data's units. A model alone is judged by its result.
    minds_units = not isinstance(run._optimizer, Recipe) if run else not learned

    faults = [*badly_scaled_inputs(seen)] if minds_units else []
    faults += (mistakes := design_faults(seen, found, lagging))
    faults += network_faults(seen, learned or not minds_units)
    # A loss that is at its floor falls slowly too.
    keeps_up = bool(verdicts) and not lagging and all(verdict.pace for verdict in verdicts)
    faults += [fault for fault in history if not (keeps_up and fault.kind == "rate too low")]
    if lagging:
        faults += causes.faded_gradient(fresh or seen)
    if poor:
        faults += causes.stale_statistics(seen, found)
        faults += causes.badly_scaled_targets(found) if minds_units else []
        faults += causes.shrunk_weights(run, fresh.model) if run and fresh else []
        unexplained = all(fault.kind == "no hidden layer" for fault in faults)
        faults += [verdict.unrelated for verdict in verdicts if verdict.unrelated and unexplained]
        faults += (
            causes.moved_weights(run, fresh.model) if run and fresh and not (history or mistakes) else []
        )
    first = [finding for verdict in verdicts for finding in verdict.findings(run, loss)]
    return Diagnosis(without_repeats([*first, *faults]))


def _first_weights_and_history(data: Examined, run: Run) -> tuple[Sample, list[Finding]]:
    """A trace at fresh weights, and the faults in the history as measured by that."""
    net, key = run.model.net, jax.random.key(run.settings.get("seed", 0))
    model = Model(net, *net.init(key, data.batch.x), run.model.columns)
    fresh, at_first_step = data.sample(model), data.sample(model, step=0)
    scheduled = bool(at_first_step.trace.loss != fresh.trace.loss)
    return fresh, run_faults(run, float(fresh.trace.loss or 0), scheduled)


def _has_learned_biases(model: Model) -> bool:
    """New layers start with one or two values in their biases."""
    biases = (array for path, array in paths.flatten(model.params).items() if path.rpartition("/")[2] == "b")
    return any(len(np.unique(array)) > 2 for array in biases)
