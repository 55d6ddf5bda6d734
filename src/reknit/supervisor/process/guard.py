"""The guard: a small process that is the parent of this machine's workers, and outlives the supervisor to end them.

It has one thread, so it can fork safely, and its own session, so it does not get the terminal's signals. A living
worker adopts its own orphans; whatever the guard adopts therefore belonged to a dead one, and is killed.

It exchanges lines of JSON with the supervisor's `GuardClient`:

    ["setup", program, preload]                ->  ["ready"] or ["refused", reason]
    ["start", worker, variables, kept] + pipes ->  ["started", worker, pid] or ["failed", worker, reason]
    ["signal", worker, number, pid]
    ["ping"]                                   ->  ["pong"]
                                                   ["exited", worker, returncode]
"""

import json
import os
import select
import shutil
import signal
import socket
import sys
from collections import deque
from contextlib import suppress
from typing import NoReturn

from reknit.supervisor.process import as_main, forkserver
from reknit.supervisor.process.program import Program
from reknit.system import linux
from reknit.system.lines import LineBuffer
from reknit.system.poll import SCHEDULER_SIGNALS, Signals

REAP_TIMEOUT_S = 10.0
_CAUGHT = (*SCHEDULER_SIGNALS, signal.SIGCHLD)
"""They are caught rather than ignored, because a worker would inherit ignoring them through `exec`."""


class _Forked(BaseException):
    """Raised in a fork server's child to leave the guard's loop."""


def main() -> None:
    guard = _Guard(socket.socket(fileno=int(sys.argv[1])), folder=sys.argv[2])
    try:
        guard.serve()
    except _Forked:
        pass
    except BaseException:
        guard.finish()
        raise
    else:
        guard.finish()
        os._exit(0)  # Unloading torch would keep the supervisor waiting.
    forkserver.run(guard.program)


class _Guard:
    program: Program

    def __init__(self, supervisor: socket.socket, folder: str) -> None:
        self._supervisor = supervisor
        self._supervisor.set_inheritable(False)
        self._folder = folder
        self._forks = False
        self._pids: dict[int, int] = {}
        self._buffer = LineBuffer()
        self._pipes: deque[int] = deque()
        self._signals = Signals(_CAUGHT)

    def serve(self) -> None:
        """Serve until the supervisor's end of the socket is closed, whether it exited or was killed."""
        linux.adopt_orphans()
        poll = select.poll()
        poll.register(self._supervisor, select.POLLIN)
        poll.register(self._signals.fd, select.POLLIN)
        with suppress(ConnectionError):
            while True:
                ready = dict(poll.poll())
                if self._signals.fd in ready:
                    self._signals.take()
                    self._reap()
                if self._supervisor.fileno() in ready and not self._receive():
                    return

    def finish(self) -> None:
        for pid in self._pids.values():
            _signal(pid, signal.SIGKILL)
        linux.end_descendants(REAP_TIMEOUT_S)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _receive(self) -> bool:
        data, pipes, _, _ = socket.recv_fds(self._supervisor, 1 << 16, 16)
        for pipe in pipes:
            os.set_inheritable(pipe, False)
        self._pipes.extend(pipes)
        for line in self._buffer.feed(data):
            match json.loads(line):
                case ["setup", program, preload]:
                    self._set_up(Program(*program), preload)
                case ["start", worker, variables, kept]:
                    self.program = self.program._replace(kept=kept)
                    self._start(worker, variables, self._pipes.popleft(), self._pipes.popleft())
                case ["signal", worker, number, pid] if worker in self._pids:
                    _signal(self._pids[worker], number, pid)
                case ["ping"]:
                    self._send("pong")
        return bool(data)

    def _send(self, *message: object) -> None:
        self._supervisor.sendall(json.dumps(message).encode() + b"\n")

    def _set_up(self, program: Program, preload: list[str] | None) -> None:
        self.program, self._forks = program, preload is not None
        if preload is not None:
            # The imports take seconds, and meanwhile the socket cannot show that the supervisor has died.
            signal.signal(signal.SIGALRM, self._give_up)
            linux.signal_on_parent_death(signal.SIGALRM)
            problem = forkserver.prepare(program, preload)
            linux.signal_on_parent_death(0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            self._signals.catch(_CAUGHT)  # A module may have installed handlers, which are meant for the workers.
            if problem:
                self._send("refused", problem)
                return
        self._send("ready")

    def _give_up(self, *_: object) -> NoReturn:
        self.finish()
        os._exit(0)

    def _start(self, worker: int, variables: dict[str, str], stdout: int, stderr: int) -> None:
        guard = os.getpid()
        # The child closes this pipe once it can be signalled as a worker, or writes why it could not become one.
        status_reader, status_writer = os.pipe()
        try:
            pid = os.fork()
        except OSError as error:
            pid, problem = -1, str(error.strerror)
        if pid == 0:
            os.close(status_reader)
            try:
                self._become_worker(guard, variables, stdout, stderr)
            except BaseException as error:  # Whatever it is, this process must not go on as a second guard.
                os.write(status_writer, str(getattr(error, "strerror", None) or repr(error)).encode())
                os._exit(127)
            os.close(status_writer)
            raise _Forked
        for descriptor in (status_writer, stdout, stderr):
            os.close(descriptor)
        if pid > 0:
            problem = os.read(status_reader, 4096).decode()
        os.close(status_reader)
        if problem:
            self._send("failed", worker, problem)
        else:
            self._pids[worker] = pid
            self._send("started", worker, pid)

    def _become_worker(self, guard: int, variables: dict[str, str], stdout: int, stderr: int) -> None:
        os.setsid()
        linux.signal_on_parent_death(signal.SIGKILL)
        if os.getppid() != guard:
            os._exit(1)
        linux.adopt_orphans()
        self._signals.close()
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        self._supervisor.close()
        for descriptor in (stdout, stderr, *self._pipes):
            os.close(descriptor)
        os.environ.update(variables)
        if not self._forks:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and other programs do not.
                signal.signal(number, signal.SIG_DFL)
            command = as_main.command(self.program)
            os.execvp(command[0], command)

    def _reap(self) -> None:
        workers = {pid: worker for worker, pid in self._pids.items()}
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = reaped
                if pid in workers:
                    # Kill its group at once, or a DataLoader's processes would keep the dead worker's sockets open.
                    _signal(pid, signal.SIGKILL)
                    del self._pids[workers[pid]]
                    self._send("exited", workers[pid], os.waitstatus_to_exitcode(status))
        linux.kill_children(spared=self._pids.values())


def _signal(leader: int, number: int, pid: int | None = None) -> None:
    """Signal a worker's process group, or one process of its session."""
    with suppress(OSError):
        if pid is None:
            os.killpg(leader, number)
        else:
            os.kill(pid if os.getsid(pid) == leader else leader, number)
