"""The little that a supervisor does for its workers' checkpoints, because it outlives those workers."""

import os
import shutil
import subprocess
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from reknit.core.events import Outcome
from reknit.core.messages import Unpublished
from reknit.core.record import EXIT_FAILED, JobResult
from reknit.errors import FolderError
from reknit.supervisor.event_log import EventLog
from reknit.system.locks import FolderLock, LockRequest


class CheckpointKeeper:
    def __init__(self, event_log: EventLog) -> None:
        self._event_log = event_log
        self._location: str | None = None
        self._lock: FolderLock | None = None
        self._unpublished: dict[int, Unpublished] = {}

    def first_location(self, location: str) -> str:
        """Given a worker's `checkpoint_dir`, returns that of this machine's first worker."""
        self._location = location if self._location is None else self._location
        return self._location

    def hold(self, folder: str, job: str) -> None:
        """Share a worker's lock, so that no other job gets in while all workers are being replaced."""
        with suppress(FolderError):  # The workers report what is wrong with the folder.
            self._lock = self._lock or LockRequest(Path(folder), job).attempt()

    def keep(self, worker: int, files: Unpublished) -> None:
        self._unpublished[worker] = files

    def publish(self, workers: Collection[int]) -> JobResult | None:
        """These workers have ended the job with status 0. Returns the job's result if publishing their files fails."""
        due = {worker: files for worker, files in self._unpublished.items() if worker in workers and files.command}
        with ThreadPoolExecutor(len(due) or 1) as threads:  # A sharded checkpoint waits for all its parts.
            problems = list(filter(None, threads.map(_run, due.values())))
        if problems:
            reason = f"the script has exited from inside the loop, and its last step is not saved: {problems[0]}"
            return JobResult(Outcome.FAILED, EXIT_FAILED, reason)
        for worker, files in due.items():
            for event in files.events:
                self._event_log.log_from_worker(event, worker)
        return None

    def close(self) -> None:
        for files in self._unpublished.values():
            shutil.rmtree(files.folder, ignore_errors=True)
        if self._lock:
            self._lock.close()


def _run(files: Unpublished) -> str | None:
    """Returns why the program has failed."""
    environment = {name: os.fsdecode(value) for name, value in files.environment.items()}
    done = subprocess.run(files.command, input=files.stdin, env=environment, capture_output=True)
    lines = done.stderr.decode(errors="replace").splitlines() or [f"status {done.returncode}"]
    return lines[-1] if done.returncode else None
