from hypothesis import given
from hypothesis import strategies as st

from reknit.core.elastic import Fail, Join, Leave
from reknit.simulate.trace import TimedEvent
from reknit.supervisor.chaos import scale_trace


def trace(*events):
    return [TimedEvent(line, time_s, event, "") for line, (time_s, event) in enumerate(events)]


def size_at(timelines, time_s):
    return sum([Join, *(change for at, change in timeline if at <= time_s)][-1] is Join for timeline in timelines)


def test_a_job_shrinks_and_grows_in_proportion_to_the_cluster():
    events = [(100, Join(machine)) for machine in range(32)]
    events += [(110, Fail(machine)) for machine in range(16)]
    events += [(120, Join(machine)) for machine in range(40, 48)]
    for slots in (4, 32, 64):
        timelines = scale_trace(trace(*events), slots)
        assert [size_at(timelines, at) for at in (0, 10, 20)] == [slots, slots / 2, slots * 3 / 4]


def test_a_machine_that_is_replaced_at_once_still_costs_a_worker():
    timelines = scale_trace(trace((0, Join(0)), (5, Fail(0)), (5, Join(1))), 1)
    assert list(timelines[0]) == [(5, Fail), (5, Join)]


@given(st.lists(st.builds(lambda kind, worker: kind(worker), st.sampled_from([Join, Leave, Fail]), st.integers(0, 5))))
def test_a_job_of_the_clusters_own_size_follows_any_trace_exactly(events):
    present, sizes = set(), []
    for event in events:
        (present.add if isinstance(event, Join) else present.discard)(event.worker)
        sizes.append(len(present))
    timelines = scale_trace(trace(*enumerate(events)), max(sizes, default=0))
    assert [size_at(timelines, at) for at in range(len(events))] == sizes
