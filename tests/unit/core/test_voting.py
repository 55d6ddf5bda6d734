from hypothesis import given
from hypothesis import strategies as st

from reknit.core.partition import WorkSplit
from reknit.core.voting import Result, Standing, find_disputed, judge_gradients, judge_states, spot_checks


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 2)), min_size=2, max_size=7))
def test_only_a_majority_of_the_voters_puts_anybody_out(members):
    standings = [Standing(worker, has_vote=has_vote) for worker, (has_vote, _) in enumerate(members)]
    verdict = judge_states(standings, [state for _, state in members], generation=1, step=1)
    kept = [member for worker, member in enumerate(members) if worker not in verdict.odd]
    if verdict.odd:
        assert len({state for _, state in kept}) == 1
        assert 2 * sum(has_vote for has_vote, _ in kept) > sum(has_vote for has_vote, _ in members)
    assert verdict.is_tainted == (not verdict.odd)


def test_a_gradient_taints_unless_it_came_from_audited_weights():
    def is_tainted(last_gradient):
        odd = Standing(1, equal_after=7, last_gradient=last_gradient)
        return judge_states([Standing(0, has_vote=True), odd], "ab", generation=1, step=12).is_tainted

    assert [is_tainted(step) for step in (0, 8, 9)] == [False, False, True]


@given(st.integers(2, 9), st.integers(1, 20), st.integers(0, 1000))
def test_each_check_covers_every_member_that_has_a_share(size, count, number):
    assignment = WorkSplit(tuple(range(size))).assign(count)
    checks = spot_checks(assignment, number)
    assert not any(check in share for check, share in zip(checks, assignment, strict=True))
    assert all(set(share) & set(checks) for share in assignment if share)


def test_a_member_checks_another_micro_batch_each_time_and_all_are_reached():
    assignment = WorkSplit((0, 1, 2)).assign(12)
    rounds = [spot_checks(assignment, number) for number in range(4)]
    assert all(len(set(column)) == 4 for column in zip(*rounds, strict=True))
    assert {check for checks in rounds for check in checks} == set(range(12))


def judge(*gradients, inputs=None):
    """Each argument is what one worker got, in one or two tries."""
    tries = [(worker, each) for worker, values in enumerate(gradients) for each in values]
    return judge_gradients([Result(worker, 0, worker == inputs, each) for worker, each in tries])


def test_two_others_must_agree_against_a_member_on_equal_inputs():
    assert judge("aa", "bb", "a") == judge("aa", "bc", "a") == judge("aa", "ba", "a") == [1]
    assert judge("aa", "bb", "a", inputs=1) is judge("aa", "bb", "c") is judge("aa", "bb", "a", "b") is None


def test_two_members_cannot_settle_it_but_can_tell_a_script_that_is_not_deterministic():
    assert judge("aa", "bb") == judge("aa", "bc") == []
    assert judge("ab", "cd") is None


def test_other_inputs_are_a_dispute_too():
    results = [Result(0, 4, 1, 1), Result(1, 4, 2, 1), Result(0, 5, 1, 1), Result(1, 5, 1, 1)]
    assert find_disputed(results) == {4: results[:2]}
