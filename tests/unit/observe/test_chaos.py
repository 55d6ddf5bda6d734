from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from reknit.core.elastic import Fail, Join, Leave
from reknit.core.events import Event, Kind, StepRow
from reknit.core.messages import Action, Directive, Position, Report
from reknit.core.record import NodeView, Record, Settings, WorkerSpec, WorkerView
from reknit.simulate.trace import TimedEvent
from reknit.supervisor.chaos import Chaos, scale_trace
from reknit.supervisor.config import RandomFaults
from reknit.supervisor.event_log import EventLog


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


def test_faults_go_on_in_a_further_loop_once_it_has_trained(tmp_path):
    ids, logged = range(4), []
    record = Record(job="a", settings=Settings(), healing=True)
    view = NodeView(id="n", name="n", address="", slots=list(ids))
    for worker in ids:
        record.workers[worker] = WorkerSpec("n", worker, worker, len(ids), is_initial=True)
        record.membership.join(worker)
        view.workers[worker] = WorkerView(report=Report(has_committed=True))
    event_log = EventLog(tmp_path, None, [logged.append])
    chaos = Chaos(RandomFaults(("kill",), 0.0, 0), view, {worker: Mock() for worker in ids}, event_log)

    def faults_after_a_tick(step, action=Action.TRAIN):
        record.directive = Directive(generation=1, action=action)
        for seen in view.workers.values():
            seen.position = Position(step=step)
        chaos.tick(record, 0.0)
        faults = [event for event in logged if event.kind is Kind.CHAOS and event.worker is not None]
        for fault in faults:
            record.workers.pop(fault.worker, None)
        return [(fault.loop, fault.step) for fault in faults]

    assert faults_after_a_tick(90) == faults_after_a_tick(100, Action.RELEASE) == [(1, 90)]
    event_log.log(Event(kind=Kind.LOOP_STARTED, loop=2, step=0))
    row = StepRow(1, 0.0, 0.1, 1.0, 8, 2, None)
    event_log.log(Event(kind=Kind.STEPS, steps=[row]))
    assert faults_after_a_tick(100) == [(1, 90)], "that step, and the late batch, are the first loop's"
    event_log.log(Event(kind=Kind.STEPS, loop=2, steps=[row]))
    assert faults_after_a_tick(2) == faults_after_a_tick(2) == [(1, 90), (2, 2)]
    assert faults_after_a_tick(3) == [(1, 90), (2, 2), (2, 3)]
