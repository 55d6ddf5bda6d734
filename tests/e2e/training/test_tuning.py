"""Each nudge changes its process for good, so each is tried in a new one."""

import platform
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux and glibc")


def output_of(script):
    program = "import os, resource, torch\nfrom reknit.training.process import tuning\n" + textwrap.dedent(script)
    return subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()


def test_only_the_default_scheduling_policy_is_replaced():
    script = """
        for policy in (os.SCHED_OTHER, os.SCHED_IDLE):
            os.sched_setscheduler(0, policy, os.sched_param(0))
            tuning.yield_less_often()
            print({os.SCHED_BATCH: "batch", os.SCHED_IDLE: "idle"}.get(os.sched_getscheduler(0)))
    """
    assert output_of(script) == ["batch", "idle"]


def test_a_step_s_temporaries_are_not_faulted_in_again():
    script = """
        def faults_in_ten_steps():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for _ in range(10):
                [b"x" * size for size in [4 << 20] * 8]
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        for prepare in (int, tuning.keep_freed_memory):
            prepare()
            faults_in_ten_steps()
            print(faults_in_ten_steps())
    """
    without, tuned = map(int, output_of(script))
    assert tuned < without / 10


def test_memory_that_was_touched_ahead_costs_no_faults():
    script = """
        def faults_in_new_memory():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            held.extend(torch.ones(1 << 20, dtype=torch.uint8) for _ in range(24))
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        held = []
        tuning.keep_freed_memory()
        print(faults_in_new_memory())
        tuning.touch_memory(1 << 40)
        print(faults_in_new_memory())
    """
    without, tuned = map(int, output_of(script))
    assert tuned < without / 10
