"""Sends a command to the supervisor that a run folder's log names."""

import socket
from pathlib import Path

import msgspec

from reknit.core.commands import Answer, Command, Result, Scale
from reknit.errors import ReknitError, UsageError
from reknit.observe import text
from reknit.observe.liveness import is_running
from reknit.observe.log import RunLog
from reknit.observe.status import read_status


def send(run: Path, command: Command, *, timeout_s: float, node: str | None = None) -> str:
    """Wait until the command is carried out, and return what came of it."""
    control = _find_control(run, node, any_node=not isinstance(command, Scale))
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(timeout_s)
        try:
            link.connect(control)
            link.sendall(msgspec.json.encode(command) + b"\n")
            with link.makefile("rb") as lines:
                line = lines.readline()
        except PermissionError:
            raise UsageError(f"only the user who started the job in {run} can steer it") from None
        except TimeoutError:
            raise ReknitError(f"not done after {timeout_s:g} s. The request stands: see `reknit status`") from None
        except OSError as error:
            raise ReknitError(f"cannot reach the supervisor at {control}: {error.strerror or error}") from None
    try:
        answer = msgspec.json.decode(line, type=Answer)
    except msgspec.DecodeError:
        raise ReknitError("the supervisor went away without an answer: see `reknit status`") from None
    message = text.one_line(answer.message)
    if answer.result is not Result.DONE:
        raise UsageError(message) if answer.result is Result.REFUSED else ReknitError(message)
    return message


def _find_control(run: Path, node: str | None, *, any_node: bool) -> str:
    # A large job's logs run to gigabytes, so try those that are most likely this machine's first.
    for host in (socket.gethostname(), None):
        unended = [writer.started for writer in RunLog(run).read_writers(host) if not writer.ended]
        if here := {str(event.node): event.start for event in unended if event.start and is_running(event)}:
            break
    else:
        state = read_status(run)[0].state
        hosts = sorted({started.start.host for started in unended if started.start and is_running(started) is None})
        if hosts and state in ("running", "unknown"):
            raise UsageError(f"the job in {run} has no supervisor on this machine: run this on {', '.join(hosts)}")
        raise UsageError(f"the job in {run} is not running: it has {state}")
    if node in here or (node is None and (any_node or len(here) == 1)):
        return here[node or min(here)].control
    raise UsageError(f"the job's nodes on this machine are {', '.join(sorted(here))}: name one with --node")
