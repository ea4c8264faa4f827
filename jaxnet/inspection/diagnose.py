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
    subject: Model | Run, x: Any = None, y: Any = None, *, loss: Losses = None, mask: Any = None
) -> Diagnosis:
    """Look for the common reasons why a network does not learn, and give the evidence and a remedy for each.

    A model is examined in training mode on up to 512 of the rows, or on fewer if their activations would
    take over 512 MB. Graph data is examined whole. Bad data, such as a NaN in `x`, raises the error that
    `fit` would. These are the kinds of fault:

    - `not finite`: the first weight, output, loss or gradient that is NaN or infinite.
    - `badly scaled inputs`: at the first weights, the largest feature's root mean square is over 20 or under
      0.005; or one feature varies 100 times as much as the median one; or the median feature's mean is 10
      standard deviations from 0.
    - `dead units`: over two thirds of a ReLU's units give 0 for every input, of which there are 16 or more.
      A sparse layer, in which many units fire for just one of the inputs, is no fault.
    - `saturated units`: over two thirds of the values of a Sigmoid, Tanh, ELU or RNN lie where the slope is
      under 1% of its peak, unless they are outputs and right. Both rules also apply to a GLU's gate.
    - `vanishing gradients`, `exploding gradients`: the gradient's norm at a node with weights is under
      0.0001 times that at the output, or over 1,000 times.
    - `no gradient`: a whole array other than a bias gets exactly 0. That is no fault before a
      `StopGradient`, or before weights that start at zero and do get a gradient.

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
        return Diagnosis(tuple(run_faults(run)))
    model = require_model(run.model if run else subject, "diagnose")
    if x is None:
        raise TypeError("to examine a model, diagnose needs x, y and loss: diagnose(model, x, y, loss=...)")
    faults = network_faults(sample(model, x, y, loss, mask))
    if run:
        key = jax.random.key(run.settings.get("seed", 0))
        fresh = Model(model.net, *model.net.init(key, as_arrays(x, "x", model.columns)), model.columns)
        untrained = sample(fresh, x, y, loss, mask).trace.loss
        at_first_step = sample(fresh, x, y, loss, mask, step=0).trace.loss
        faults += run_faults(run, float(untrained or 0), scheduled=bool(at_first_step != untrained))
    return Diagnosis(tuple(faults))
