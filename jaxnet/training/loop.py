"""The host's side of training: start a chunk of steps, prepare the next meanwhile, and record the results."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.arrays import on_host, read_only
from jaxnet.core.config import changed
from jaxnet.core.layer import Weights
from jaxnet.io import places
from jaxnet.runtime import checksums
from jaxnet.runtime.model import Model
from jaxnet.runtime.progress import ProgressBar
from jaxnet.runtime.signals import Signals
from jaxnet.runtime.spilling import spilled
from jaxnet.runtime.throttle import Throttle
from jaxnet.training import divergence
from jaxnet.training.checkpoint import Checkpoint, require_same_in_all_processes
from jaxnet.training.compiled import Compiled, Log, stacked_members
from jaxnet.training.feeds import Chunk, SourceFeed, array_feed
from jaxnet.training.history import History, monitored
from jaxnet.training.job import Job, recipe_of
from jaxnet.training.options import Every, Options
from jaxnet.training.plan import Plan, make_plan
from jaxnet.training.run import DivergenceError, Reason, Run
from jaxnet.training.step import TrainState

_CHUNK_SECONDS = 0.4  # long enough to hide Python, short enough to answer Ctrl-C
_FIRST_CHUNK_FLOPS, _STEP_OVERHEAD_FLOPS = 2e9, 2e5


@contextmanager
def supervised(options: Options) -> Iterator[Signals]:
    """During a call of `fit` or `fit_many`: hold the checkpoint's folder, and listen for signals."""
    folder, devices = options.checkpoint, options.devices
    # A process that paused where the others do not would leave them waiting for ever.
    pauses = folder is None, options.epochs, [(every.epochs, every.steps) for every in options.callbacks]
    devices.require_equal(
        [checksums.of_repr(pauses)],
        "the same epochs, checkpoint= and callbacks=. Only process 0 writes and calls back",
    )
    with ExitStack() as stack:
        claimed = folder is None or not devices.is_primary or stack.enter_context(places.claimed(folder))
        if not devices.all_gather([claimed]).all():
            raise RuntimeError(
                f"another run is saving to '{folder}'. Wait for it to end, or use a new folder"
            )
        yield stack.enter_context(Signals(saves=folder is not None, always_deferred=devices.multi_process))


class TrainingLoop:
    """Trains a group: one job, or the members of a sweep that share each call. `runs()` is the work so far.

    Args:
        raises: whether divergence is an error, and not just the end of that member.

    Attributes:
        speed: the steps a second of the latest chunk, which sets the length of the next. It may be given
            beforehand, from a group with the same plan.
    """

    def __init__(self, jobs: Sequence[Job], plan: Plan, checkpoint: Checkpoint | None, raises: bool) -> None:
        self.stopped: Reason = "running"
        self.speed = 0.0
        self._jobs, self._checkpoint, self._raises = jobs, checkpoint, raises
        self._job, self._options, self._devices = jobs[0], jobs[0].options, jobs[0].options.devices
        monitor, *_ = [job.monitor for job in jobs]  # each checks it against its own validation rows
        self._history = History(
            len(jobs), monitor, self._job.validates, self._options.patience, self._options.tolerance or 0
        )
        if self._devices.multi_process:
            require_same_in_all_processes(jobs, checkpoint)
        self._follow(plan)
        if self._options.callbacks:  # an earlier group's callbacks may have outdated the plan
            self._replan_if_changed()
        if checkpoint and checkpoint.exists:
            self._state = self._compiled.start(checkpoint.restore(jobs, self._history), resumed=True)
        else:
            self._state = self._first_state()
        if self._job.data.source:
            self._feed = SourceFeed(self._job, skipped=self._history.position)
        else:
            self._feed = array_feed(stacked_members(jobs, plan))
        self._backup = divergence.Backup(self._first_weights, self._devices) if plan.donate else None
        self._recorded = True  # whether the history has caught up with the state
        self._chunk_steps = max(1, int(_FIRST_CHUNK_FLOPS / (plan.step_flops + _STEP_OVERHEAD_FLOPS)))
        self._tracing, self._epochs_shown = Throttle(), 0.0

    def _follow(self, plan: Plan) -> None:
        self._plan, self._compiled = plan, Compiled(self._jobs, plan)
        # The last two chunks, each with the state that it began from, to replay after a divergence.
        self._recent: list[tuple[TrainState, Chunk]] = []

    def _first_state(self) -> TrainState:
        return self._compiled.start([job.first_state() for job in self._jobs])

    def _first_weights(self, member: int) -> Weights:
        return self._compiled.weights(self._first_state(), member)

    def train(self, deadline: float, progress: ProgressBar, signals: Signals) -> None:
        """Train until there is a reason to stop, and save the checkpoint."""
        try:
            self.stopped = self._train(deadline, progress, signals)
        except KeyboardInterrupt:
            self.stopped = "interrupted"
            signals.stop.set()
        except Exception:
            self.stopped = "error"
            raise
        if self._recorded:
            self._save(last=True)

    def _train(self, deadline: float, progress: ProgressBar, signals: Signals) -> Reason:
        history, upcoming, fewest_steps = self._history, None, self._chunk_steps
        if not self._devices.multi_process:  # processes must agree on a length, which they do later
            self._chunk_steps = max(self._steps_that_fit(deadline), fewest_steps)
        while history.epochs < self._job.epochs and history.active:
            started = time.monotonic()
            chunk = upcoming or self._next_chunk(history.step, history.epochs)
            if chunk.width not in self._plan.widths and self._plan.user_functions:
                self._refuse_changes()
                self._replan(chunk.width)
            step, epochs = history.step + chunk.steps, history.epochs + len(chunk.ends)
            callbacks, last = self._callbacks_due(chunk, epochs), epochs >= self._job.epochs

            with signals.deferred(self._plan.donate):
                state, wait = self._compiled.advance(self._state, chunk)
                if self._plan.donate:  # the old state is gone, so there is no way back
                    self._state, self._recorded = state, False
                try:
                    # The device is busy meanwhile. A callback may change the source, so it comes first.
                    upcoming = None if last or callbacks else self._next_chunk(step, epochs)
                finally:  # even if the source fails, the steps in flight are kept
                    self._record(chunk, state, wait(), signals)

            # The first chunk's time may include compiling, so it can only make the next one longer.
            self.speed = chunk.steps / (time.monotonic() - started + 1e-6)
            self._chunk_steps, fewest_steps = max(self._steps_that_fit(deadline), fewest_steps), 1
            self._show(progress)
            if self._job.reads_a_source and (last or callbacks or self._tracing.due):
                self._refuse_changes()
            told_to_stop = self._call_back(callbacks)
            reason = self._agree(deadline, signals, told_to_stop, may_save=not last and bool(history.active))
            if reason and not last:
                return reason
        return "epochs"

    def _steps_that_fit(self, deadline: float) -> int:
        return int(self.speed * min(_CHUNK_SECONDS, deadline - time.monotonic()))

    def _next_chunk(self, step: int, epochs: int) -> Chunk:
        """The chunk from here on, which stops where a callback is due or an epoch must be scored."""
        most_steps, most_epochs = self._chunk_steps, self._job.epochs - epochs
        if self._job.validates or self._job.has_overall_metrics or self._options.patience:
            most_epochs = min(most_epochs, self._plan.epochs_per_call or 1)
        for every in self._options.callbacks:
            if every.steps:
                most_steps = min(most_steps, every.steps - step % every.steps)
            if every.epochs:
                most_epochs = min(most_epochs, every.epochs - epochs % every.epochs)
        return self._feed(self._plan, step, most_steps, most_epochs)

    def _agree(self, deadline: float, signals: Signals, told_to_stop: bool, may_save: bool) -> Reason | None:
        """Give any reason to stop, or else save if that is due. Processes vote, as their clocks differ."""
        due = may_save and self._checkpoint is not None and self._checkpoint.due
        own = [
            min(self._chunk_steps, 2**31),
            due,
            signals.stop.is_set(),
            told_to_stop,
            time.monotonic() >= deadline,
        ]
        votes = self._devices.all_gather(own)
        self._chunk_steps = int(votes[:, 0].min())
        due, interrupted, told_to_stop, late = votes[:, 1:].any(axis=0)
        if interrupted:
            return "interrupted"
        if told_to_stop or late:
            return "callback" if told_to_stop else "time"
        if due:
            self._save(last=False)
        return None

    def _save(self, last: bool) -> None:
        if self._checkpoint and self._checkpoint.saved_step != self._history.step:
            members = range(len(self._jobs))
            runs = [self._run(m, self._compiled.weights(self._state, m), with_state=True) for m in members]
            self._checkpoint.save(self._jobs, self._plan, runs, self._history, last)

    # Recording a chunk

    def _record(self, chunk: Chunk, state: TrainState, log: Log, signals: Signals) -> None:
        """Enter a chunk in the history, and take on the state after it."""
        history, step, active = self._history, self._job.step, self._history.active
        finite = np.ones((len(self._jobs), chunk.steps), bool)
        for losses in step.losses(log.totals):
            finite &= np.isfinite(losses)
        # For each member, how many steps came before the first whose loss is not finite.
        finite_steps = np.where(finite.all(axis=1), chunk.steps, finite.argmin(axis=1))

        def weights_at(member: int, epoch: int) -> Weights:
            if log.weights is None:
                return self._lasting_weights(state, member)
            return jax.tree.map(lambda array: array[member, epoch].copy(), log.weights)

        with signals.deferred():
            self._recent = [] if self._plan.donate else [*self._recent[-1:], (self._state, chunk)]
            history.add_steps(log.totals, chunk.ends, step.means, log.scores or {}, weights_at)
            self._state, self._recorded, history.position = state, True, chunk.position
            for member in active:
                if finite_steps[member] < chunk.steps or not log.finite[member]:
                    self._diverge(member, chunk, int(finite_steps[member]))
                if history.stopped[member] == "patience" and history.best_scores[member] == np.inf:
                    self._refuse_monitor()
        if self._backup and history.active and history.epochs < self._job.epochs:
            self._backup.update(history.step, partial(self._compiled.weights, state), len(self._jobs))

    def _diverge(self, member: int, chunk: Chunk, finite_steps: int) -> None:
        bad_step = chunk.first + min(finite_steps, chunk.steps - 1)
        if self._history.stopped[member] and self._history.steps_of(member) <= bad_step:
            return  # it had stopped early by then
        if self._backup:
            fault = self._backup.fault(member, bad_step, loss_is_finite=finite_steps == chunk.steps)
        elif self._raises:
            fault = divergence.locate(self._compiled, self._recent, finite_steps)
        else:
            fault = divergence.Fault("", self._compiled.weights(self._recent[0][0], member), bad_step)
        self._history.stop(member, "diverged", fault.steps, fault.weights)
        if self._raises:
            raise DivergenceError(fault.message)

    def _refuse_monitor(self) -> None:
        if monitor := self._history.monitor:
            raise ValueError(
                f"monitor: '{monitor.name}' was NaN in every epoch, so it cannot pick the best. Validate on "
                "data on which it has a value, or monitor 'val_loss'"
            )

    def _show(self, progress: ProgressBar) -> None:
        if not progress.shown:
            return
        history = self._history
        epochs = history.epochs
        if self._options.steps_per_epoch or not self._job.data.source:
            epochs = history.step / self._job.steps_per_epoch
        note = f"step {history.step}"
        if history.epochs:
            note = ", ".join(f"{name} {values[0, -1]:.4g}" for name, values in history.curves.items())
        progress.advance((epochs - self._epochs_shown) * len(self._jobs), note if self._raises else "")
        self._epochs_shown = epochs

    # Callbacks, and changes to the user's code

    def _callbacks_due(self, chunk: Chunk, epochs: int) -> list[Every]:
        """Those to run after this chunk, which brings the run to this many epochs."""
        step, ends_epoch = chunk.first + chunk.steps, chunk.steps in chunk.ends[-1:]
        return [
            every
            for every in self._options.callbacks
            if (every.steps and step % every.steps == 0)
            or (every.epochs and ends_epoch and epochs % every.epochs == 0)
        ]

    def _call_back(self, callbacks: list[Every]) -> bool:
        """Run the callbacks, and tell whether they asked every remaining member to stop."""
        history, stopping = self._history, []
        if not callbacks:
            return False
        for member in range(len(self._jobs)):
            if history.steps_of(member) == history.step:
                run = self._run_so_far(member)
                answers = [every.callback(run) for every in callbacks if self._devices.is_primary]
                if any(map(_is_true, answers)) and not history.stopped[member]:
                    stopping.append(member)
        self._replan_if_changed()
        if stopping == history.active:
            return True
        if stopping and self._devices.multi_process:
            raise ValueError("over several processes a callback can stop all members, but not some of them")
        for member in stopping:
            weights = history.kept[member] or self._lasting_weights(self._state, member)
            history.stop(member, "callback", history.step, weights)
        return False

    def _replan_if_changed(self) -> None:
        if any(function.has_changed() for function in self._plan.user_functions):
            self._replan()

    def _replan(self, *widths: int) -> None:
        plan = self._plan
        self._follow(make_plan(self._job, members=plan.members, widths={*plan.widths, *widths}))

    def _refuse_changes(self) -> None:
        """A source is read ahead, so a change that it makes could not take effect at the right step."""
        with self._tracing.timed():
            stale = [function.name for function in self._plan.user_functions if function.has_changed()]
        if stale:
            raise ValueError(
                f"{stale[0]} reads a variable that changed while compiled code went on with its old value. "
                "Change it in a callback, or use a schedule: jn.losses.weighted(loss, schedule)"
            )

    # Results

    def _lasting_weights(self, state: TrainState, member: int) -> Weights:
        """Weights that the next chunk will not overwrite."""
        weights = self._compiled.weights(state, member)
        return spilled(weights) if self._plan.donate else weights

    def _run_so_far(self, member: int) -> Run:
        """The run for a callback, which runs in one process and may keep its weights."""
        weights = self._compiled.weights(self._state, member)
        if self._devices.multi_process and self._devices.shard:
            weights = jax.tree.map(lambda array: on_host(array).copy(), weights)
        elif self._plan.donate:
            weights = jax.tree.map(jnp.copy, weights)
        return changed(self._run(member, weights, with_state=not self._plan.donate), stopped="running")

    def runs(self) -> list[Run]:
        runs = []
        for member, kept in enumerate(self._history.kept):
            kept = None if self._history.is_at_its_best(member) else kept
            weights = kept or self._compiled.weights(self._state, member)
            if self._plan.members == 1 and all(isinstance(a, np.ndarray) for a in jax.tree.leaves(weights)):
                weights = self._devices.for_user(self._devices.place(weights, weights=True))
            # The optimiser's state belongs to the latest weights, and not to those of an earlier epoch.
            runs.append(self._run(member, weights, with_state=kept is None))
        return runs

    def _run(self, member: int, weights: Weights, with_state: bool) -> Run:
        job, history, running = self._jobs[member], self._history, self.stopped == "running"
        steps, epochs = history.steps_of(member), history.epochs_of(member)
        # A callback comes again and again, so it gets views that cannot be changed, and no copies.
        handed: Callable[[np.ndarray], np.ndarray] = read_only if running else np.copy
        curves = {name: handed(values[member, :epochs]) for name, values in history.curves.items()}
        best_epoch = None
        if epochs and history.stopped[member]:
            best_epoch = int(monitored(curves, history.monitor).argmin())
        elif epochs:
            best_epoch = int(history.best_epochs[member])
        params, state = jax.tree.map(jnp.asarray, weights)
        model = Model(job.net, params, state, job.data.columns)
        stopped = history.stopped[member] or self.stopped
        run = Run(model, curves, best_epoch, stopped, steps, job.settings, job.rows, job.held_rows)
        return changed(
            run,
            step_history=history.series.of(member, steps),
            epoch_ends=handed(history.ends[:epochs]),
            setup=dict(job.setup),
            _optimizer=recipe_of(job) or job.options.optimizer or getattr(job.start, "_optimizer", None),
            _maker=job.maker,
            _state=self._devices.unstack(self._state, member, self._plan.members) if with_state else None,
            _draw_seed=int(job.constants.seed),
            _total_steps=steps + (job.earlier._total_steps if job.earlier else 0),
            _total_passes=job.passes_after(steps, epochs),
        )


def _is_true(answer: Any) -> bool:
    """Whatever else a callback returns, such as a number that it has logged, is no request to stop."""
    return answer is True or (
        getattr(answer, "dtype", None) == np.bool_ and np.size(answer) == 1 and bool(answer)
    )
