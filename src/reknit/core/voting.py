"""Who is wrong when members' checksums differ: those of their states, or those of one micro-batch's gradient."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from reknit.core.messages import Verdict
from reknit.core.partition import Assignment


class Standing(Struct, array_like=True):
    """What is known of one member that bears on whether its state is right."""

    worker: int
    is_lead: bool = False
    joined_after: int | None = None
    """The step whose state it was given, unless it has been there from the start."""
    equal_after: int | None = None
    """The step of the last audit that it passed."""
    has_updated: bool = False
    has_vote: bool = False
    """It has passed an audit after an update of its own. So newcomers that err alike cannot outvote the true holder."""
    newest_voter: int = -1
    """The youngest worker that it has seen earn a vote, which may be gone by now."""
    last_gradient: int = 0
    """The last step to which the member gave a gradient."""
    last_further_gradient: int = 0
    """The last step with a gradient in a further pass, before which the script may have updated the weights."""

    def complete_pass(self, step: int, *, gave_gradient: bool, is_further: bool = False) -> None:
        self.has_updated = True
        if gave_gradient:
            self.last_gradient = step
            self.last_further_gradient = step if is_further else self.last_further_gradient

    def pass_audit(self, step: int, members: Iterable["Standing"]) -> None:
        self.equal_after, self.has_vote = step, self.has_updated
        self.newest_voter = max([self.newest_voter, *(member.worker for member in members if member.has_updated)])

    @property
    def may_have_tainted(self) -> bool:
        """The first gradient after an audit still comes from the audited weights."""
        return max(self.last_gradient - 1, self.last_further_gradient) > (self.equal_after or 0)


def judge_states(members: Sequence[Standing], states: Sequence[Hashable], generation: int, step: int) -> Verdict:
    """For `states` that are not all equal. The caller adds the reason."""
    voters = {member.worker: state for member, state in zip(members, states, strict=True) if member.has_vote}
    winner, votes = next(iter(Counter(voters.values()).most_common(1)), (None, 0))
    pairs = zip(members, states, strict=True)
    odd = [member for member, state in pairs if state != winner] if 2 * votes > len(voters) else []
    return Verdict(
        generation=generation,
        step=step,
        reason="",
        odd=tuple(member.worker for member in odd),
        is_tainted=not odd or any(member.may_have_tainted for member in odd),
        sound_after=max(member.equal_after or 0 for member in members),
        voters=tuple(voters),
        newest_voter=max(member.newest_voter for member in members),
    )


def spot_checks(assignment: Assignment, number: int) -> list[int | None]:
    """For each rank, the micro-batch of another's that it computes as well, in the job's `number`-th check.

    Every member that has a share is checked. Both its checker and its checked micro-batch rotate.
    """
    checks = []
    for rank in range(len(assignment)):
        others = deque([*assignment[rank + 1 :], *assignment[:rank]])
        others.rotate(-number)
        checks.append(next((share[number % len(share)] for share in others if share), None))
    return checks


class Result(NamedTuple):
    """Checksums of one computation of a micro-batch."""

    worker: int
    position: int
    inputs: int
    gradient: int


def find_disputed(results: Iterable[Result]) -> dict[int, list[Result]]:
    """The results for each micro-batch that did not always come out the same."""
    by_position: dict[int, list[Result]] = {}
    for result in sorted(results, key=lambda result: result.position):
        by_position.setdefault(result.position, []).append(result)
    return {at: each for at, each in by_position.items() if len({(one.inputs, one.gradient) for one in each}) > 1}


def judge_gradients(results: Sequence[Result]) -> list[int] | None:
    """For a disputed micro-batch that every member has now computed, and those in dispute twice.

    Returns the members that are wrong, none if there are only two, or None if the script is not deterministic.
    """
    gradients: dict[int, set[int]] = {}
    for result in results:
        gradients.setdefault(result.worker, set()).add(result.gradient)
    steady: Mapping[int, int] = {worker: min(each) for worker, each in gradients.items() if len(each) == 1}
    if len({result.inputs for result in results}) > 1 or not steady:
        return None
    if len(gradients) == 2:
        return []
    (winner, votes), *others = Counter(steady.values()).most_common(2)
    if votes < 2 or (others and others[0][1] == votes):
        return None
    return [worker for worker in gradients if steady.get(worker) != winner]
