import sys

import pytest

from reknit.errors import UsageError
from reknit.system.locks import lock_folder


def test_the_lock_dies_with_its_process_though_a_forked_child_lives(launch):
    script = launch.script("""
        from reknit.system.locks import lock_folder
        lock = lock_folder(Path("folder"), "a")
        RANK = int(os.fork() == 0)
        idle()
        """)
    job = launch.start(sys.executable, script)
    job.ready(2)
    with pytest.raises(UsageError):
        lock_folder(launch.folder / "folder", "b")
    job.process.kill()
    job.process.wait()
    lock_folder(launch.folder / "folder", "b").close()
    assert len(job.processes()) == 1
