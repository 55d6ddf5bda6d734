"""Checks in every pass that all members have done the same step: with the same data, dicts, parameters and buffers."""

import zlib
from typing import NamedTuple

from msgspec import msgpack

from reknit.core.member import Member
from reknit.core.voting import Standing
from reknit.errors import UsageError
from reknit.training.comm.agreement import details_if_unequal
from reknit.training.data.outline import Outline, require_same_outlines
from reknit.training.data.plan import BatchPlan
from reknit.training.reduce.gradients import GradientSum
from reknit.training.rounds.audit import Auditor, Sums, bad_copy, dict_checksums, require_same_dicts
from reknit.training.state.fingerprints import Fingerprint, as_checksum, find_changed, fingerprint
from reknit.training.state.training_state import TrainingState
from reknit.training.step.observer import Attempt, Observer
from reknit.training.warn import WarnOnce
from reknit.wording import Message


class Checksums(NamedTuple):
    data: int
    dicts: int
    parameters: int
    buffers: int


class Agreement(Observer):
    report_type = Checksums

    def __init__(
        self,
        member: Member,
        state: TrainingState,
        auditor: Auditor,
        gradients: GradientSum,
        plan: BatchPlan,
        warn: WarnOnce,
    ) -> None:
        self._member = member
        self._tracked = state.tracked
        self._progress = state.progress
        self._auditor = auditor
        self._gradients = gradients
        self._plan = plan
        self._warn = warn
        self._before: Fingerprint = {}

    def before_pass(self, step: int) -> None:
        self._before = fingerprint(self._tracked)

    def report(self, attempt: Attempt) -> Checksums:
        if changed := find_changed(self._before, after := fingerprint(self._tracked)):
            raise UsageError(
                Message(
                    "changed-in-a-pass",
                    "the tracked {name} changed inside {inner_loop}, which members run different numbers of times",
                    "Change it after the inner loop; step.record(...) collects numbers from micro-batches",
                    name=changed,
                )
            )
        data = zlib.crc32(msgpack.encode(attempt.share.outline))
        return Checksums(data, as_checksum(after), self._gradients.layout_checksum, attempt.buffers.layout_checksum)

    def judge(self, attempt: Attempt, reports: dict[int, Checksums]) -> bool:
        """A worker in a hidden join has run the code above the inner loop without the weights, so it may differ."""
        group, step, joining = attempt.group, attempt.step, self._member.joining
        members = {worker: each for worker, each in reports.items() if worker not in joining}

        own = attempt.share.outline
        if not joining and len(set(reports.values())) == 1:
            require_same_outlines({self._member.worker: own}, step, self._progress, self._plan, self._warn)
            return True
        outlines = details_if_unequal(
            group, "data", {w: each.data for w, each in members.items()}, lambda: own, Outline
        )
        if outlines or self._member.worker in members:
            require_same_outlines(outlines or {self._member.worker: own}, step, self._progress, self._plan, self._warn)

        sums = {worker: each.dicts for worker, each in members.items()}
        if dicts := details_if_unequal(group, "dicts", sums, self._describe_dicts, tuple[Standing, Sums]).values():
            require_same_dicts([standing for standing, _ in dicts], [entries for _, entries in dicts], step)

        if len({each.parameters for each in members.values()}) > 1:
            raise UsageError(
                Message(
                    "differing-parameters",
                    "at step {step}, members train different parameters",
                    "Change requires_grad and the optimizers' parameter groups alike on every member, and not under "
                    "`if {is_lead}`",
                    step=step,
                )
            )
        if len({each.buffers for each in members.values()}) > 1:
            raise UsageError(
                f"at step {step}, members have different buffers. If a layer makes one in its first forward pass, "
                "run one forward pass before the loop"
            )
        first = next(iter(members.values()))
        for worker in joining:
            if (reports[worker].parameters, reports[worker].buffers) != (first.parameters, first.buffers):
                raise bad_copy(group, worker, "set of trained parameters", step, self._warn.wording)
        return True

    def _describe_dicts(self) -> tuple[Standing, Sums]:
        return self._auditor.standing, dict_checksums(self._tracked)
