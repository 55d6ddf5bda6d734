"""Builds the parts of one loop, and hands each what it uses. `_observers` lists the checks and the recorders."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch

from reknit.errors import UsageError
from reknit.recipe import CHANGES, UNTRACKED, UNUSED_GRADIENTS, unless_allowed
from reknit.training.api.worker import Worker
from reknit.training.checkpoints.backlog import StorageWaits
from reknit.training.checkpoints.reader import Reader
from reknit.training.checkpoints.writer import Writer
from reknit.training.checks.agreement import Agreement
from reknit.training.checks.arithmetic import SpotChecks
from reknit.training.checks.determinism import DeterministicKernels
from reknit.training.checks.forward_writes import ForwardWrites
from reknit.training.checks.non_finite import FiniteWeights
from reknit.training.checks.proofs import Proofs
from reknit.training.checks.redone_steps import RedoneSteps
from reknit.training.checks.untracked import UntrackedState
from reknit.training.checks.unused_gradients import UnusedGradients
from reknit.training.checks.usage import UsageChecks
from reknit.training.data.source import BatchSource
from reknit.training.process.client import SupervisorClient
from reknit.training.reduce.gradients import Gradients, GradientSum
from reknit.training.rounds.audit import Auditor
from reknit.training.rounds.folders import Folders
from reknit.training.rounds.placement import Placement
from reknit.training.rounds.recovery_timer import RecoveryTimer
from reknit.training.rounds.resume import Resume
from reknit.training.rounds.rounds import Rounds
from reknit.training.rounds.saving import Saver
from reknit.training.rounds.state_effects import Checkpoints, StateEffects
from reknit.training.sharding.filling import Filling
from reknit.training.sharding.gradients import ShardedGradients
from reknit.training.sharding.placement import ShardedPlacement
from reknit.training.sharding.updates import Updates
from reknit.training.state import schedulers
from reknit.training.state.recipe import Recipe
from reknit.training.state.training_state import Terms, TrainingState
from reknit.training.state.variables import ScriptVariables
from reknit.training.step.calls import SharedCalls
from reknit.training.step.observer import Observer
from reknit.training.step.optimizer_hooks import OptimizerHooks
from reknit.training.step.pacing import Pacing
from reknit.training.step.passes import Passes
from reknit.training.step.retries import LateGradients, SwitchedParameters, WeightGuess
from reknit.training.step.runner import StepRunner
from reknit.training.step.step_log import StepLog
from reknit.training.step.upkeep import Audits, PeriodicCheckpoints
from reknit.wording import Message


class Parts:
    """The parts of one loop. Only `Loop` holds them all."""

    def __init__(
        self,
        worker: Worker,
        source: BatchSource,
        fixed: Mapping[str, object],
        trainer: Mapping[str, str],
        undo: ExitStack,
    ) -> None:
        """`fixed` and `trainer` are as for `Loop`. `undo` is closed when the loop ends."""
        member, client, device, warn, settings = (
            worker.member,
            worker.client,
            worker.device,
            worker.warn,
            worker.settings,
        )
        self._worker = worker
        self._source = source
        self._spool = worker.folder.spool if worker.folder else None

        self._variables = ScriptVariables(worker.tracked)
        found = schedulers.find_untracked(worker.tracked, self._variables.read().values())
        undo.enter_context(worker.tracked.implying(found))

        self.writer = reader = None
        if folder := worker.folder:
            waits = StorageWaits(folder, worker.status.update)
            reader = Reader(folder, worker.loops_begun, waits, warn)
            timeout_s = client.welcome.shutdown_timeout_s
            self.writer = Writer(folder, settings.keep_checkpoints, waits, client.log_event, timeout_s)
            undo.callback(self.writer.close)
        sharded = self._shard(reader, undo) if worker.to_shard.optimizers or worker.to_shard.models else None
        self.placement = sharded or Placement()

        # Without a folder there will be neither a second worker nor a resume with which to compare samples.
        data_fingerprint = source.open(worker.tracked, may_read=folder is not None)
        undo.callback(source.close)
        self.state = self._begin_state(fixed, trainer, data_fingerprint)
        self.checkpoints = self._checkpoints(reader, self.writer) if reader and self.writer else None

        self.auditor = Auditor(self.state, self.placement, self._variables, member.worker, worker.has_checkpoint, warn)
        self._timer = RecoveryTimer()
        effects = StateEffects(
            member,
            client,
            self.state,
            self.placement,
            self.auditor,
            self.checkpoints,
            warn,
            before_save=self.before_save,
            exact=settings.exact,
            may_hide_joins=not settings.verify_every,  # A step can be verified only if every member computes.
        )
        self.rounds = Rounds(member, client, worker.status, worker.signals, self._timer, effects, device)

        self.optimizers = OptimizerHooks(worker.tracked, scales_rate=source.plan.lr_scaling is not None)
        self.gradients = self._make_gradients(sharded)
        undo.callback(self.gradients.close)
        self.passes = Passes(
            member,
            self.state,
            source,
            self.optimizers,
            worker.status.stopwatch,
            seed=worker.next_seed,
            device=device,
            exact=settings.exact,
            computes_in_step=self.placement.computes_in_step,
        )
        self.calls = SharedCalls(member, self.rounds, self.passes, self.state, effects, self.placement, device)
        self.observers = self._observers(sharded, undo)
        for observer in self.observers:
            undo.callback(observer.close)
        self.runner = StepRunner(self.rounds, self.passes, self.gradients, self.placement, self.observers, device)
        undo.callback(self.rounds.close)

    def _observers(self, sharded: ShardedPlacement | None, undo: ExitStack) -> list[Observer]:
        """They are called in this order. A feature that the job does not use has none."""
        worker, state, gradients, plan = self._worker, self.state, self.gradients, self._source.plan
        member, client, warn, settings = worker.member, worker.client, worker.warn, worker.settings
        observers: list[Observer] = [StepLog(client, worker.status, state.progress, self.optimizers, self._timer)]
        if sharded:
            updates = Updates(sharded.holdings, member, self.rounds, sharded.note_change)
            updates.install(undo)
            observers += [updates, sharded]
        observers += [
            Agreement(member, state, self.auditor, gradients, plan, warn),
            ForwardWrites(
                state.tracked,
                state.attributes,
                lambda suspicion: self.auditor.suspect(suspicion),
                refuses_counters=worker.is_launched and UNTRACKED not in worker.allowed,
            ),
            LateGradients(gradients),
            SwitchedParameters(state.tracked, state.progress, gradients),
            WeightGuess(self.passes, gradients),
            FiniteWeights(state.tracked, state.progress, warn),
            UsageChecks(state, gradients, self.optimizers),
            Audits(member, self.auditor),
            Pacing(
                client,
                worker.status.stopwatch,
                state,
                gradients,
                plan,
                warn,
                may_be_uneven=self.passes.may_be_uneven,
                may_rebatch=self._source.has_random_access and not settings.exact,
                exact=settings.exact,
            ),
        ]
        if UNUSED_GRADIENTS not in worker.allowed:
            observers.append(UnusedGradients(state.tracked, self.optimizers))
        if UNTRACKED not in worker.allowed:
            observers += self._checks_of_untracked_state()
        if self.checkpoints:
            saver, _, folders = self.checkpoints
            observers.append(PeriodicCheckpoints(member, saver, folders, settings.checkpoint_every))
        if every := settings.verify_every:
            observers.append(
                SpotChecks(
                    every, client, state.progress, self.passes, gradients, self.auditor, self._set_aside_after, warn
                )
            )
        if settings.exact and worker.device.type == "cuda":
            observers.append(DeterministicKernels(warn))
        return observers

    def _checks_of_untracked_state(self) -> list[Observer]:
        """The proofs need other workers or an event log, so plain `python` has none."""
        worker, variables = self._worker, self._variables
        checks: list[Observer] = [UntrackedState(self.state, variables, self._mark_untracked)]
        if not (worker.is_launched and self.checkpoints):
            return checks
        proofs = Proofs(
            worker.member,
            self.passes,
            variables,
            self.state.carried_settings,
            worker.device,
            worker.warn.wording,
            is_late=not worker.client.welcome.is_initial,
            exact=worker.settings.exact,
            trusts_devices=not worker.settings.verify_every,
        )
        self.auditor.suspect = proofs.suspect
        redone = RedoneSteps(
            self.checkpoints.resume.logged,
            worker.progress,
            variables,
            self.optimizers.learning_rate,
            compares_losses=not self.passes.cuts_for_members,
        )
        return [*checks, proofs, redone]

    def _mark_untracked(self, problem: Message) -> None:
        if self.checkpoints:
            self.checkpoints.resume.mark_untracked(self._worker.warn.wording(unless_allowed(UNTRACKED, problem)))

    def _checkpoints(self, reader: Reader, writer: Writer) -> Checkpoints:
        worker, member = self._worker, self._worker.member
        saver = Saver(member, self.state, self.placement, writer, worker.initial_weights, worker.job)
        resume = Resume(
            member,
            reader,
            saver,
            self.state,
            self.placement,
            worker.on_resume,
            self._source.plan,
            worker.warn,
            run_dir=worker.client.welcome.run_dir,
            exact=worker.settings.exact,
            is_on_cpu=worker.device.type == "cpu",
        )
        return Checkpoints(saver, resume, Folders(reader.folder, member))

    def before_save(self, is_final: bool) -> None:
        for observer in self.observers:
            observer.before_save(is_final)

    def _set_aside_after(self, step: int) -> None:
        if self.writer:
            self.writer.set_aside(self._worker.member.loop, after=step)

    def _shard(self, reader: Reader | None, undo: ExitStack) -> ShardedPlacement:
        worker = self._worker
        if worker.to_shard.models and worker.settings.verify_every:
            raise UsageError("verify_every cannot go with a sharded model, whose members compute in step")
        filling = Filling(worker.next_seed, worker.device, self._spool, worker.status.update)
        sharded = ShardedPlacement(
            worker.to_shard,
            worker.tracked,
            worker.member,
            worker.client,
            reader,
            filling,
            worker.device,
            undo,
            saves_frozen=worker.settings.save_frozen,
        )
        worker.last_holdings = holdings = sharded.holdings
        worker.initial_weights.forget(key for each in holdings.weights for key in holdings.keys[each])
        return sharded

    def _begin_state(
        self, fixed: Mapping[str, object], trainer: Mapping[str, str], data_fingerprint: dict[str, object]
    ) -> TrainingState:
        worker, source = self._worker, self._source
        fixed = {"seed": worker.next_seed, **fixed, **source.describe(), **worker.tracked.describe()}
        of_this_run: dict[str, object] = {
            "exact": worker.settings.exact,
            "verify_every": worker.settings.verify_every,
            "device_type": worker.device.type,
        }
        of_this_run |= source.plan.describe() | self.placement.describe()
        of_this_run["what is allowed"] = sorted(worker.allowed - {CHANGES})  # Members need the same observers.
        allows = CHANGES in worker.allowed, UNTRACKED in worker.allowed
        terms = Terms(_as_text(fixed), _as_text(of_this_run), data_fingerprint, *allows)
        recipe = Recipe.of(worker.tracked, worker.job, worker.client.welcome.command, trainer, source.plan.limits)
        return TrainingState(
            worker.tracked,
            worker.progress,
            source.changes,
            terms,
            recipe,
            device=worker.device,
            spool=self._spool,
            warn=worker.warn,
            after_load=self.placement.after_load,
        )

    def _make_gradients(self, sharded: ShardedPlacement | None) -> GradientSum:
        """On a GPU, exact mode sets copies of the gradient aside. Running out of memory will mention them."""
        worker, client, exact = self._worker, self._worker.client, self._worker.settings.exact
        for scaler in worker.tracked.enabled_scalers():
            # A scaler sets itself up in its first `scale`, which a member with no micro-batch never reaches.
            scaler.scale(torch.zeros((), device=worker.device))
        if sharded and sharded.models:
            return ShardedGradients(sharded.models, exact=exact)
        copies = 0
        if exact and worker.device.type == "cuda" and isinstance(client, SupervisorClient):
            copies = self._source.max_partial_sums(client.welcome.min_workers) + bool(worker.settings.verify_every)
            if copies:
                client.crashes.hints["out of memory"] = (
                    f"exact=True sets aside {copies} x the gradient's memory from the start, so that the job still "
                    f"fits with --min-workers {client.welcome.min_workers}. A higher minimum, or fewer micro-batches, "
                    "needs less"
                )
        return Gradients(worker.tracked, exact=exact, max_partial_sums=copies)


def _as_text(facts: Mapping[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in facts.items()}
