"""The times given to a detector are the supervisor's, which leave suspensions out. The beats are the machine's."""

import signal
import subprocess
import time

import psutil
import pytest
from support.launching import until

from reknit.supervisor.freeze_detection import FreezeDetector


@pytest.fixture
def stopped():
    with subprocess.Popen(["sleep", "1000"]) as process:
        process.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        yield process.pid
        process.kill()


@pytest.mark.parametrize("beats", [True, False])
def test_silence_counts_from_the_first_check_however_long_the_start_took(stopped, beats):
    detector, beat = FreezeDetector(), time.monotonic() - 3600 if beats else None
    assert [detector.frozen_for(stopped, beat, 1, now) for now in (50, 50.75, 51.25)] == [None, None, 1.25]


def test_a_beat_from_before_a_suspension_is_no_older_than_the_last_check(stopped):
    detector, beat = FreezeDetector(), time.monotonic() - 3600
    assert detector.frozen_for(stopped, beat - 1, 1, 50) is None
    assert [detector.frozen_for(stopped, beat, 1, now) for now in (50.25, 50.75, 51.25)] == [None, None, 1.25]
