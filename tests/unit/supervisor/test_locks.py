import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from reknit.errors import UsageError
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
