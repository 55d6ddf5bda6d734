import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest
from support.launching import until

from reknit.errors import UsageError
from reknit.system import locks
from reknit.system.locks import lock_folder


def test_one_job_shares_a_folder_until_its_last_holder_lets_go(tmp_path):
    first, second = lock_folder(tmp_path / "new", "ab"), lock_folder(tmp_path / "new", "ab")
    first.close()
    with pytest.raises(UsageError, match=rf"in use by job ab \(host .+, pid {os.getpid()}\)"):
        lock_folder(tmp_path / "new", "a")
    second.close()
    lock_folder(tmp_path / "new", "a").close()


def test_in_a_race_one_job_wins_with_all_its_holders(tmp_path):
    def attempt(job):
        try:
            return job, lock_folder(tmp_path, job)
        except UsageError:
            return None

    with ThreadPoolExecutor(12) as pool:
        for _ in range(10):
            won = list(filter(None, pool.map(attempt, "abc" * 4)))
            assert [job for job, _ in won] == [won[0][0]] * 4
            for _, lock in won:
                lock.close()


def test_a_folder_that_cannot_be_made_is_one_line(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot write to the folder"):
        lock_folder(tmp_path / "file" / "below", "a")


@pytest.fixture
def quickly(monkeypatch):
    for name, seconds in {"_TOUCH_S": 0.01, "_LOOK_S": 0.01, "_STALE_S": 0.2}.items():
        monkeypatch.setattr(locks, name, seconds)


def lock_elsewhere(folder, job):
    with mock.patch("socket.gethostname", return_value="elsewhere"):
        return lock_folder(folder, job)


def test_a_dead_machines_lock_delays_the_next_job_and_fences_the_old_one(tmp_path, quickly):
    old = lock_elsewhere(tmp_path, "old")
    old._closed.set()  # It stays locked, as on a file server, and is no longer touched.
    warnings = []
    request = locks.LockRequest(tmp_path, "new", warnings.append)
    assert request.attempt() is None and "locked by job old (host elsewhere" in warnings[0]
    first, second = lock_folder(tmp_path, "new"), lock_elsewhere(tmp_path, "new")
    assert first.identity == second.identity == until(request.attempt).identity
    with pytest.raises(UsageError, match="in use by job new"):
        old.renew()


def test_a_machine_of_the_same_name_is_another_machine(tmp_path, quickly):
    with mock.patch.object(locks.linux, "boot_id", return_value="before"):
        old = lock_folder(tmp_path, "old")
    old._closed.set()
    assert lock_folder(tmp_path, "new").identity != old.identity


def test_a_job_that_lives_on_another_machine_keeps_its_folder(tmp_path, quickly, monkeypatch):
    monkeypatch.setattr(locks, "_STALE_S", 100)
    with closing(lock_elsewhere(tmp_path, "old")), pytest.raises(UsageError, match="in use by job old"):
        lock_folder(tmp_path, "new")


def test_a_node_reads_the_holder_only_once_nfs_has_refreshed_its_cache(tmp_path, monkeypatch):
    first, refreshed, flock, pread = lock_elsewhere(tmp_path, "a"), set(), fcntl.flock, os.pread
    monkeypatch.setattr(fcntl, "flock", lambda file, kind: flock(file, kind) or refreshed.add(file.fileno()))
    monkeypatch.setattr(os, "pread", lambda file, *where: pread(file, *where) if file in refreshed else b"")
    assert lock_folder(tmp_path, "a").identity == first.identity


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524])
def test_a_file_system_without_locks_works(tmp_path, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(code, "no locks")))
    old, first, second = lock_folder(tmp_path, "old"), lock_folder(tmp_path, "new"), lock_elsewhere(tmp_path, "new")
    assert old.identity != first.identity == second.identity
