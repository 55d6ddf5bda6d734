"""The checkpoints that a job owes. Every member keeps this account and a joiner is sent it, so it outlives any worker.

A checkpoint is owed from the step in which it falls due until the lead says that it is published, and whoever leads
pays. An ordinary one can be paid with any later state, so a new lead simply takes another. A named one needs the state
of its own step. If that cannot be written at once, two members keep a copy. If both are lost, the job goes back to its
newest checkpoint and comes by that step again: `coordinator.debts` sees to that. So no ordinary checkpoint may be
published while an earlier named one is owed.
"""

from collections.abc import Collection, Iterable
from datetime import timedelta

from msgspec import Struct
from msgspec.structs import replace

ORDINARY = ""
"""Stands for the name of a checkpoint that has none."""
_PAYERS = 2


class Named(Struct, frozen=True, array_like=True):
    """A checkpoint that the script has asked for, and that could not be written in its step."""

    name: str
    step: int
    payers: tuple[int, ...]
    """The members that keep a copy of the checkpoint's main file."""
    part_writers: tuple[int, ...] = ()
    """In a sharded job, the members whose parts are still unwritten."""

    def can_be_paid(self, lead: int | None, group: Collection[int]) -> bool:
        return lead in self.payers and all(worker in group for worker in self.part_writers)


class Statement(Struct, frozen=True, array_like=True):
    """What the lead tells the others in every step."""

    is_due: bool
    """A checkpoint falls due after this step."""
    waited_s: float
    published: dict[str, int]
    """For each name that is owed, the step of the newest checkpoint that the lead has published."""


class Debt(Struct, frozen=True, array_like=True):
    step: int | None = None
    """The job owes an ordinary checkpoint of this step or a later one."""
    named: tuple[Named, ...] = ()
    waited_s: float = 0.0
    """The interval's clock: how long ago a checkpoint last fell due."""

    def statement(self, step: int, every: int | timedelta, passed_s: float, published: dict[str, int]) -> Statement:
        """For the lead, in `step`. `passed_s` is the time since the last step."""
        waited_s = self.waited_s + passed_s
        is_due = waited_s >= every.total_seconds() if isinstance(every, timedelta) else step % every == 0
        owed = [each.name for each in self.named] + [ORDINARY] * (self.step is not None)
        return Statement(is_due, waited_s, {name: published[name] for name in owed if name in published})

    def after(self, step: int, statement: Statement) -> "Debt":
        """Every member calls this when `step` has committed."""
        published = statement.published
        named = tuple(each for each in self.named if published.get(each.name, -1) < each.step)
        if statement.is_due:
            return Debt(step, named, 0.0)
        is_paid = self.step is None or published.get(ORDINARY, -1) >= self.step
        return Debt(None if is_paid else self.step, named, statement.waited_s)

    def calls_for_a_save(self, in_hand: int | None) -> bool:
        """`in_hand` is the step of the ordinary checkpoint that the lead is writing, if it is writing one."""
        return self.step is not None and (in_hand is None or in_hand < self.step)

    def owing(self, step: int) -> "Debt":
        return replace(self, step=max(step, self.step or 0))

    def after_request(self, step: int, names: Iterable[str], unwritten: Iterable[Named]) -> "Debt":
        """The script has asked for these checkpoints in `step`. Each replaces its namesake, even if that is owed."""
        names = set(names)
        named = (*(each for each in self.named if each.name not in names), *(each for each in unwritten if each.name))
        debt = replace(self, named=named)
        return debt.owing(step) if ORDINARY in names else debt

    def paid_through(self, step: int) -> "Debt":
        """The job has saved `step` on the coordinator's directive, and with it all that it owed then."""
        named = tuple(each for each in self.named if each.step > step)
        return Debt(self.step if self.step is not None and self.step > step else None, named, self.waited_s)


def choose_payers(lead: int, holders: Iterable[int]) -> tuple[int, ...]:
    """The lead, and the member that the coordinator would make its successor."""
    return (lead, *sorted(set(holders) - {lead}))[:_PAYERS]
