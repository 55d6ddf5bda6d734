from hypothesis import given
from hypothesis import strategies as st

from reknit.core.events import Event, Kind, StepRow
from reknit.observe.state import JobState
from reknit.observe.steps import StepDeduplicator


def steps(numbers):
    return Event(kind=Kind.STEPS, steps=[StepRow(number, 0.0, 0.1, 1.0, 8, 2, None) for number in numbers])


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
