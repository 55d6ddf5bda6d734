from functools import reduce

from hypothesis import given
from hypothesis import strategies as st

from reknit.core.lifecycle import TRANSITIONS, Incident, Lifecycle, Phase, SaveStatus, Trigger

HISTORIES = st.lists(st.sampled_from(Trigger), max_size=12)


def after(*triggers):
    return reduce(Lifecycle.after, triggers, Lifecycle())


def test_every_trigger_has_transitions_and_every_state_is_reached():
    assert set(TRANSITIONS) == set(Trigger)
    reached = {state for changes in TRANSITIONS.values() for state in changes.values()}
    assert reached == {*Phase, *SaveStatus, *Incident} - {Phase.FRESH}


@given(HISTORIES, st.sampled_from(Trigger))
def test_the_phase_never_goes_back(history, trigger):
    assert list(Phase).index(after(*history, trigger).phase) >= list(Phase).index(after(*history).phase)


@given(HISTORIES)
def test_a_checkpoint_is_current_only_if_nobody_has_been_told_to_train_since(history):
    last = [trigger for trigger in history if trigger in (Trigger.SAVED, Trigger.TOLD_TO_TRAIN)][-1:]
    assert after(*history).checkpoint is not SaveStatus.CURRENT or last == [Trigger.SAVED]


def test_workers_that_are_lost_together_are_one_incident():
    failure = Trigger.WORKER_LOST, Trigger.ROUND_FAILED
    assert after(*failure, Trigger.WORKER_LOST).incident is Incident.COUNTED
    assert after(*failure, Trigger.TOLD_TO_TRAIN, Trigger.WORKER_LOST).incident is Incident.OPEN


def test_a_save_that_was_cut_short_is_still_needed():
    assert after(Trigger.SCRIPT_FAILED, Trigger.TOLD_TO_SAVE, Trigger.WORKER_LOST).checkpoint is SaveStatus.NEEDED
