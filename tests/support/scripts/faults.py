"""Lets a test script hurt its own process, with a real signal, at an exact point.

A fault is an `action` at a `point`, which is one of reknit's failpoints or a name that the script gives `Faults.at`.
It can be limited to a `step` (or a list of them), a `rank`, a `worker` id, the `lead` or a step that is `hiding` a
join. It fires once in the job, unless it is to `repeat`, and leaves a file as proof. Faults that are to come `together`
wait for each other first, and `after_s` lets the peers get ahead.
"""

import ctypes
import itertools
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import torch

from reknit.core import timings
from reknit.core.messages import Action
from reknit.training import failpoints
from reknit.training.comm.group import Group
from reknit.training.failpoints import Failpoint
from reknit.training.reduce import buckets
from reknit.training.rounds import transfer
from reknit.training.step import pacing

FAULTS = json.loads(os.environ.get("FAULTS", "[]"))
OPTIONS = json.loads(os.environ.get("OPTIONS", "{}"))
WORKER = int(os.environ.get("REKNIT_WORKER", 0))

if OPTIONS.get("as_if_large"):  # A tiny model then hides its joins, and has many buckets on what seems a slow link.
    transfer.LARGE_BYTES = transfer.LEAST_HIDDEN_BYTES = pacing._LEAST_BYTES = buckets._FIRST_BUCKET_BYTES = 1
    timings._EXPOSED_S = timings._EXPOSED_SHARE = -1


def raise_error():
    raise ValueError("a bad sample")


def hang_in_user_code():
    while True:
        time.sleep(1)


def fail_an_assert_on_the_gpu():
    """The one sticky error that a sound GPU can be made to have."""
    torch._assert_async(torch.zeros((), device="cuda"), "a test's fault")


def break_the_stand_in():
    import fake_cuda

    fake_cuda.state.error = fake_cuda.ECC_ERROR


def stall_the_stand_in():
    import fake_cuda

    fake_cuda.hung.set()


def flip_bits_from_now_on():
    """As a faulty device would, and with no help from reknit's own rehearsal."""

    def flip(gradient):
        (gradient := gradient.clone()).view(-1)[:1].view(torch.int32).bitwise_xor_(1 << 12)
        return gradient

    next(sys.modules["__main__"].model.parameters()).register_hook(flip)


def update_wrongly():
    next(sys.modules["__main__"].model.parameters()).data.mul_(0.9)


ACTIONS = {
    "flip": flip_bits_from_now_on,
    "diverge": update_wrongly,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: sys.exit(3),
    "raise": raise_error,
    "hang": hang_in_user_code,
    "assert": fail_an_assert_on_the_gpu,
    "ecc": break_the_stand_in,
    "stall": stall_the_stand_in,
}


def _wait_until(condition):
    while not condition():
        time.sleep(0.005)


def _all_have_fired():
    return all(Path(f"fired{number}").exists() for number, fault in enumerate(FAULTS) if fault.get("together"))


def _event_logs():
    return "".join(log.read_text() for log in Path().glob("*/events.jsonl"))


def _fits(value, wanted):
    return value in wanted if isinstance(wanted, list) else wanted in (None, value)


class Faults:
    def __init__(self, job):
        self.job, self.step, self._last_row = job, None, None
        self._directive, self._is_signalled = None, False
        failpoints.handlers.append(self._reach)
        if "tear" in OPTIONS:
            self._tear_a_collective(**OPTIONS["tear"])

    @property
    def is_hiding(self):
        return bool(self.job._worker.member.joining)

    def _reach(self, point, subject):
        if point is Failpoint.DIRECTIVE:
            self._directive = subject
        elif point is Failpoint.STOP_SIGNAL:
            self._is_signalled = True
        elif point is not Failpoint.TRANSFER or self._is_weight(subject):
            self.at(point)

    def at(self, point):
        here = {"point": point, "step": self.step, "rank": self.job.rank, "worker": WORKER, "lead": self.job.is_lead}
        here["hiding"] = self.is_hiding
        for number, fault in enumerate(FAULTS):
            if all(_fits(value, fault.get(key)) for key, value in here.items()) and fault.get("from", 0) <= WORKER:
                try:
                    Path(f"fired{number}").touch(exist_ok=fault.get("repeat", False))
                except FileExistsError:
                    continue
                if fault.get("together"):
                    _wait_until(_all_have_fired)
                if point in ("after step", "before step"):
                    _wait_until(self._is_last_row_safe)
                time.sleep(fault.get("after_s", 0))
                waits = {"await a signal": self._await_signal, "await a pause": self._await_pause}
                waits["await a checkpoint"] = lambda: _wait_until(lambda: '"kind":"checkpoint"' in _event_logs())
                waits["await a replacement"] = self.await_replacement
                waits["await chaos"] = lambda: _wait_until(lambda: "now flips" in _event_logs())
                (ACTIONS | waits)[fault["action"]]()

    def _tear_a_collective(self, inside, kind, late, number=1):
        """On the stand-in, this makes a point "torn collective" in a group that has healed to its full size.

        That is where all peers have begun a collective `inside` a function of that name. If a worker dies there, the
        worker `late` hears of it only once its peers' aborts have given it stale bytes, and it has gone on with those.
        """
        import fake_nccl

        numbers, workers, exchange, has_gone_on = itertools.count(1), OPTIONS["workers"], Group.exchange, []

        def before_call(called):
            has_healed = fake_nccl.communicators[-1] == workers and (self.step or workers <= WORKER)
            is_inside = any(frame.f_code.co_name == inside for frame, _ in traceback.walk_stack(None))
            if called == kind and has_healed and is_inside and next(numbers) == number:
                Path(f"entered-{WORKER}").touch()
                _wait_until(lambda: len(list(Path().glob("entered-*"))) >= workers)
                self.at("torn collective")

        def note_exchange(*arguments):
            if fake_nccl.got_stale_bytes.is_set():
                has_gone_on.append(Path("got stale bytes").touch())
            return exchange(*arguments)

        def hear_late(point, _):
            if point is Failpoint.DIRECTIVE and Path(f"entered-{WORKER}").exists():
                _wait_until(lambda: has_gone_on)

        fake_nccl.hooks.call = before_call
        if late == WORKER:
            Group.exchange = note_exchange
            failpoints.handlers.append(hear_late)

    def _is_weight(self, tensor):
        return tensor.is_cuda if self.job.device.type == "cuda" else tensor.is_floating_point()

    def _await_signal(self):
        _wait_until(lambda: self._is_signalled)

    def _await_pause(self):
        """If a peer dies meanwhile, no pause comes before this worker has reported."""
        _wait_until(lambda: self._directive.pause or self._directive.action is Action.REPORT)

    def _is_last_row_safe(self):
        """A step that only the lost worker had completed is rightly redone, and its row would then be void."""
        row = self._last_row
        if row is None or row["world_size"] == 1:
            return True
        others = (file for file in Path().glob("rows-*") if file.name != f"rows-{os.getpid()}")
        return any(f'{{"step": {row["step"]},' in file.read_text() for file in others)

    def steps(self, steps):
        """The loop, with a fault point at each end of its body."""
        self.at("before loop")
        for step in steps:
            self.step = step.number
            self.at("before step")
            yield step
            self.at("after step")
            if step.number + 2 < OPTIONS.get("heal_until", 10**9):
                self.await_replacement()

    def await_replacement(self):
        """Hold a short group until a joiner is ready. The joiner comes in after the step of the next commit."""
        directive = self._directive
        while self.job.world_size < OPTIONS["workers"] and self._directive == directive and not directive.pause:
            if directive.action != "train" or directive.untracked or '"slot_retired"' in _event_logs():
                return
            time.sleep(0.005)

    def write_row(self, step, **values):
        row = {"step": step.number, "world_size": step.world_size, "worker": WORKER, "pid": os.getpid(), **values}
        self._last_row = row
        with Path(f"rows-{os.getpid()}").open("a") as file:
            file.write(json.dumps(row | {"lead": self.job.is_lead}) + "\n")
