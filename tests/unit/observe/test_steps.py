from hypothesis import given
from hypothesis import strategies as st

from reknit.core.events import Event, Kind, StepRow
from reknit.observe.state import JobState
from reknit.observe.steps import StepDeduplicator


def steps(numbers, loop=1):
    return Event(kind=Kind.STEPS, loop=loop, steps=[StepRow(number, 0.0, 0.1, 1.0, 8, 2, None) for number in numbers])


def new_numbers(*events):
    deduplicator = StepDeduplicator()
    return [row.number for event in events for row in deduplicator.new_steps(event)]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 5))))
def test_each_step_counts_once_however_the_members_batch_them(batches):
    reported, events = [0] * 4, []
    for member, size in batches:
        events.append(steps(range(reported[member] + 1, reported[member] + size + 1)))
        reported[member] += size
    assert new_numbers(*events) == list(range(1, max(reported) + 1))


def test_steps_count_again_after_a_launch_or_a_resume():
    launched, resumed = Event(kind=Kind.LAUNCHED), Event(kind=Kind.RESUMED, step=2)
    assert new_numbers(steps([1, 2, 3]), resumed, steps([2, 3]), launched, steps([1])) == [1, 2, 3, 3, 1]


def test_steps_that_arrive_late_count_once_and_do_not_move_the_job_back():
    events = [steps([1]), steps([4]), steps([2, 3, 4]), steps([3])]
    assert new_numbers(*events) == [1, 4, 2, 3]
    state = JobState()
    for event in events:
        state.apply(event)
    assert (state.step, state.last.number) == (4, 4)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3))), st.booleans())
def test_each_step_of_each_loop_counts_once_however_far_a_member_lags(batches, is_start_logged):
    deduplicator, reported, new = StepDeduplicator(), [0] * 3, []
    for member, size in batches:
        loop, done = divmod(reported[member], 4)
        if is_start_logged and loop + 1 > deduplicator.loop:
            deduplicator.new_steps(Event(kind=Kind.LOOP_STARTED, loop=loop + 1, step=0))
        batch = steps(range(done + 1, min(done + size, 4) + 1), loop + 1)
        reported[member] += len(batch.steps)
        new += [4 * loop + row.number for row in deduplicator.new_steps(batch)]
    assert new == list(range(1, max(reported) + 1))
    assert 4 * (deduplicator.loop - 1) + deduplicator.newest == max(reported)


def test_a_resume_in_a_further_loop_repeats_only_its_later_steps():
    passing, resumed = Event(kind=Kind.RESUMED, step=2), Event(kind=Kind.RESUMED, loop=2, step=1)
    before, after = [steps([1, 2]), steps([1, 2, 3], 2)], [steps([2]), steps([1, 2], 2)]
    assert new_numbers(*before, passing, resumed, *after) == [1, 2, 1, 2, 3, 2]
