import pytest

from reknit.core.events import Event, Kind, StepRow
from reknit.core.record import Node, Record, Settings, WorkerSpec
from reknit.supervisor.event_log import EventLog


@pytest.fixture
def logged():
    return []


@pytest.fixture
def event_log(tmp_path, logged):
    return EventLog(tmp_path, None, [logged.append])


def steps(*numbers, loop=1):
    return Event(kind=Kind.STEPS, loop=loop, steps=[StepRow(number, 0.0, 0.1, 1.0, 8, 2, None) for number in numbers])


def healing_record():
    """Workers 3 and 5 are members, and 4 is on its way in."""
    specs = {worker: WorkerSpec("n", worker, 0, 3, is_initial=True) for worker in (3, 4, 5)}
    record = Record(job="a", settings=Settings(), healing=True, nodes={"n": Node(name="a", address="")}, workers=specs)
    record.membership.announce(4)
    record.membership.join(3)
    record.membership.join(5)
    return record


def test_each_step_is_logged_once_until_a_resume_voids_it(event_log, logged):
    for worker, event in enumerate([steps(1, 2), steps(1), steps(2, 3)]):
        event_log.log_from_worker(event, worker)
    event_log.log(Event(kind=Kind.RESUMED, step=1))
    event_log.log_from_worker(steps(2), 0)
    assert [[row.number for row in event.steps] for event in logged if event.steps] == [[1, 2], [3], [2]]


def test_a_further_loop_has_its_own_steps_and_checkpoints(event_log, logged):
    def unsaved_after(*events):
        for event in events:
            event_log.log(event)
        return event_log.unsaved

    assert unsaved_after(steps(1, 2)) == "no step was saved"
    saved, started = Event(kind=Kind.CHECKPOINT, step=3), Event(kind=Kind.LOOP_STARTED, loop=2, step=0)
    assert unsaved_after(saved, started, steps(2, 3)) is None
    assert unsaved_after(steps(1, 2, loop=2), steps(3)) == "no step of loop 2 was saved"
    saved = Event(kind=Kind.CHECKPOINT, loop=2, step=1)
    assert unsaved_after(saved) == "the steps after step 1 of loop 2 were not saved"
    batches = [(event.loop, [row.number for row in event.steps]) for event in logged if event.steps]
    assert batches == [(1, [1, 2]), (1, [3]), (2, [1, 2])]


def test_a_named_checkpoint_saves_no_step_for_a_resume(event_log):
    for event in (steps(1, 2), Event(kind=Kind.CHECKPOINT, step=1), Event(kind=Kind.CHECKPOINT, step=2, name="best")):
        event_log.log(event)
    assert event_log.unsaved == "the steps after step 1 were not saved"


def test_a_recovery_is_charged_the_time_for_which_its_first_failure_went_unnoticed(event_log, logged):
    event_log.log_roster(healing_record())
    for worker, seconds in [(4, 9.0), (3, 2.0), (5, 7.0)]:
        event_log.log(Event(kind=Kind.WORKER_LOST, worker=worker, seconds=seconds))
    for _ in range(2):
        event_log.log_from_worker(Event(kind=Kind.RECOVERED, phases={"form": 0.5}, seconds=0.5), 0)
    assert [(event.phases["detect"], event.seconds) for event in logged[-2:]] == [(2.0, 2.5), (0.0, 0.5)]


def test_the_wait_for_a_silent_node_counts_once_although_the_members_paused_at_once(event_log, logged, monkeypatch):
    event_log.log_roster(healing_record())
    monkeypatch.setattr("time.monotonic", lambda: 120.0)
    event_log.log(Event(kind=Kind.WORKER_LOST, worker=3, seconds=20.0))
    monkeypatch.setattr("time.monotonic", lambda: 121.0)
    event_log.log_from_worker(Event(kind=Kind.RECOVERED, phases={"agree": 19.25, "redo": 0.75}, seconds=20.0), 0)
    assert (logged[-1].phases, logged[-1].seconds) == ({"detect": 20.0, "agree": 0.25, "redo": 0.75}, 21.0)


def test_a_failure_that_another_nodes_lead_recovered_from_is_not_charged_to_a_later_recovery(tmp_path, logged):
    event_log = EventLog(tmp_path, "b", [logged.append])
    event_log.log_roster(healing_record())
    event_log.log(Event(kind=Kind.WORKER_LOST, worker=3, seconds=2.0))
    event_log.log(Event(kind=Kind.GROUPED, worker=5))
    event_log.log_from_worker(Event(kind=Kind.RECOVERED, phases={"form": 0.5}, seconds=0.5), 6)
    assert logged[-1].phases["detect"] == 0


def test_a_warning_that_every_member_sends_is_logged_once(event_log, logged):
    for worker, message in enumerate("aab"):
        event_log.log_from_worker(Event(kind=Kind.WARNING, message=message), worker)
    assert [event.message for event in logged] == ["a", "b"]


def test_a_roster_is_logged_when_it_changes_but_not_when_it_empties(event_log, logged):
    record = healing_record()
    for change in (lambda: None, lambda: None, lambda: setattr(record, "lead", 5), record.workers.clear):
        change()
        event_log.log_roster(record)
    assert len(logged) == 2
    rows = [(row.id, row.rank, row.state, row.is_lead) for row in logged[1].workers]
    assert rows == [(3, 0, "active", False), (4, None, "pending", False), (5, 1, "active", True)]


def test_two_nodes_with_one_name_write_two_logs(tmp_path):
    event_logs = [EventLog(tmp_path, "a/b", []) for _ in range(2)]
    for event_log in event_logs:
        event_log.open("job")
    assert sorted(log.name for log in tmp_path.glob("events*")) == ["events.a-b-2.jsonl", "events.a-b.jsonl"]
    for event_log in event_logs:
        event_log.close()


def test_a_full_disk_is_reported_once(event_log, logged, tmp_path):
    (tmp_path / "events.jsonl").symlink_to("/dev/full")
    event_log.open("job")
    for _ in range(3):
        event_log.log(Event(kind=Kind.SIGNAL))
        event_log.flush()
    event_log.close()
    assert [event.message for event in logged if event.kind is Kind.WARNING] == [
        "the event log is losing events: No space left on device"
    ]
