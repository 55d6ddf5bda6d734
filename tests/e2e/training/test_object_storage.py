"""Checkpoints in a real S3 server on loopback."""

import os
import shutil
import signal
import sys
import threading
import uuid

import fsspec
import psutil
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support.jobs import fault
from support.servers import S3, wait_until
from support.small_job import Script

import reknit
from reknit import cli
from reknit.training import failpoints
from reknit.training.checkpoints import bucket, file_format, lease
from reknit.training.checkpoints.folder import CheckpointFolder, CheckpointId

PART_BYTES = 5 << 20
"""The least that S3 takes."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server
    fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setattr(bucket, "BLOCK_BYTES", PART_BYTES)
    return f"s3://bucket/{uuid.uuid4().hex}"


def steps_at(url):
    return sorted(file.id.step for file in CheckpointFolder(url).published())


def on_save(monkeypatch, action):
    """Once, when all of a checkpoint but its last part has been sent."""

    def handle(point, _):
        if point is failpoints.Failpoint.SAVE:
            monkeypatch.setattr(failpoints, "handlers", [])
            action()

    monkeypatch.setattr(failpoints, "handlers", [handle])


def with_ballast(script):
    script.job.track(ballast={"values": torch.arange(PART_BYTES // 4 + 1000, dtype=torch.int32)})
    return script


def test_a_job_whose_machine_vanishes_resumes_on_another(run, undisturbed, server, url):
    init = {"checkpoint_dir": url, "checkpoint_every": 5}
    job = run("trainee", 1, "", [fault("await a signal", "after step", 23)], init=init)
    job.await_event("checkpoint")
    supervisor = psutil.Process(job.process.pid)
    processes = [supervisor, *supervisor.children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none sees another die.
        for process in processes:
            process.send_signal(number)
    job.process.wait()
    shutil.rmtree(run.folder / "run")
    newest, before = max(steps_at(url)), server.downloads("step-")

    job = run("trainee", 2, init=init).succeed()
    assert [event["step"] for event in job.events("resumed")] == [newest]
    assert job.result == undisturbed.result
    assert server.downloads("step-") == before + 1
    assert not list(run.folder.rglob("step-*"))
    assert not list(run.folder.glob("s3:*"))


def test_a_bucket_is_pruned_resumed_rolled_back_and_read(url, capsys, tmp_path):
    script = Script(url, checkpoint_every=2)
    script.train(8, lambda number: script.job._loop._parts.writer.wait())
    assert steps_at(url) == [4, 6, 8]
    assert cli.main(["checkpoint", "rollback", url, "7"]) == cli.main(["checkpoint", "list", url]) == 0
    assert "rolled back" in capsys.readouterr().out
    assert len(reknit.load_checkpoint(url)["state"]["seen"]) == 6 * 6

    fsspec.filesystem("s3").pipe(f"{url}/step-000000006-v0.pt", b"damaged")
    resumed = Script(url).train(9)
    assert "Falling back to step 4" in capsys.readouterr().err
    assert resumed.trained[0] == 5
    assert resumed.equals(Script(None).train(9))
    path = f"{url}/{CheckpointFolder(url).published()[0].file_name}"
    fsspec.filesystem("s3").get(path, tmp_path / "copy.pt")
    assert torch.load(tmp_path / "copy.pt", weights_only=True)["state"]["state"] == resumed.state
    assert reknit.load_checkpoint(path)["state"] == resumed.state


def test_training_goes_on_while_the_store_hangs_in_an_upload(server, url, monkeypatch, capsys):
    expected = Script(None).train(10).state["seen"]
    script = with_ballast(Script(url, checkpoint_every=2, keep_checkpoints=1))
    output = []

    def hang():
        monkeypatch.setattr(bucket, "_BLOCK_REQUEST_S", 0.5)
        monkeypatch.setattr(bucket, "_SMALL_REQUEST_S", 0.5)
        server.process.send_signal(signal.SIGSTOP)

    def after_step(number):
        if number == 3:
            script.job._loop._parts.writer.wait()
            on_save(monkeypatch, hang)
        if number == 5:
            wait_until(lambda: psutil.Process(server.process.pid).status() == psutil.STATUS_STOPPED, "it hangs")
        if number == 11:
            wait_until(lambda: output.append(capsys.readouterr().err) or "has not answered" in output[-1], "a warning")
            monkeypatch.undo()
            server.process.send_signal(signal.SIGCONT)
            wait_until(lambda: max(steps_at(url)) > 2, "the upload has been tried again")
            seen = reknit.load_checkpoint(url)["state"]["seen"]
            assert len(seen) > 2 * 6
            assert seen == expected[: len(seen)]

    try:
        script.train(12, after_step)
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert steps_at(url) == [12]


def test_several_blocks_travel_at_once_in_bounded_memory(url, monkeypatch):
    monkeypatch.setattr(bucket, "IN_FLIGHT", 3)
    folder, content = CheckpointFolder(url), {"state": torch.arange(7 * PART_BYTES // 8)}
    files, lock, counts = folder.storage._files, threading.Lock(), {"now": 0}

    def counting(name, call, is_block):
        meeting = threading.Barrier(3)
        first = iter(range(3))

        def counted(*arguments, **options):
            if not is_block(*arguments):
                return call(*arguments, **options)
            with lock:
                counts["now"] += 1
                counts[name] = max(counts.get(name, 0), counts["now"])
            if next(first, None) is not None:
                meeting.wait(30)
            try:
                return call(*arguments, **options)
            finally:
                with lock:
                    counts["now"] -= 1

        monkeypatch.setattr(files, name, counted)

    counting("call_s3", files.call_s3, lambda method: method == "upload_part")
    counting("cat_file", files.cat_file, lambda path: True)
    file_format.write(folder, CheckpointId(1, 1), content, keep=1)
    assert file_format.read_newest(folder, folder.published(), print)[1]["state"].equal(content["state"])
    assert counts == {"now": 0, "call_s3": 3, "cat_file": 3}


def test_a_stop_does_not_queue_behind_an_older_upload(url, monkeypatch):
    script, has_begun = Script(url, checkpoint_every=2), threading.Event()

    def never_end():
        has_begun.set()
        script.job._loop._parts.writer.folder.storage._request(threading.Event().wait, 1000)

    on_save(monkeypatch, never_end)
    with pytest.raises(reknit.Stopped):
        script.train(9, lambda number: number == 3 and has_begun.wait(60) and os.kill(os.getpid(), signal.SIGTERM))
    assert [(file.id.step, file.status) for file in CheckpointFolder(url).files()] == [(4, None)]


def test_a_second_job_is_kept_out_and_one_that_was_taken_for_dead_can_do_no_harm(url, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 0.05)
    monkeypatch.setattr(lease, "_EXPIRY_BEATS", 1000)
    first, second, is_awake = CheckpointFolder(url), CheckpointFolder(url), True
    first.claim("first", lambda: is_awake)
    CheckpointFolder(url).claim("first", lambda: False)
    file_format.write(first, CheckpointId(1, 1), {"state": 1}, keep=1)
    with pytest.raises(reknit.UsageError, match="in use by job first"):
        second.claim("second")

    def take_over():
        first.release()  # It is not the lead any more, so its lease stays behind.
        monkeypatch.setattr(lease, "_EXPIRY_BEATS", 2)
        second.claim("second")
        second.release()

    is_awake = False
    on_save(monkeypatch, take_over)
    with pytest.raises(reknit.UsageError, match="job second has taken over"):
        file_format.write(first, CheckpointId(2, 1), {"state": 2}, keep=1)
    assert (steps_at(url), reknit.load_checkpoint(url)) == ([1], 1)


def test_the_parts_that_a_killed_writer_left_are_removed(server, url):
    files, name = fsspec.filesystem("s3"), CheckpointId(1, 1).file_name
    files.pipe(f"{url}/{name}.writing", b"")
    key = f"{url}/{name}".removeprefix("s3://bucket/")
    files.call_s3("create_multipart_upload", Bucket="bucket", Key=key)
    assert key in server.uploads()
    file_format.write(CheckpointFolder(url), CheckpointId(1, 2), {"state": 1}, keep=1)
    assert key not in server.uploads()
    assert list(CheckpointFolder(url).storage.sizes()) == ["step-000000001-v2.pt"]


def test_a_missing_bucket_or_driver_shows_at_the_start(server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(reknit.UsageError, match=r"s3://misspelt/run: .*bucket does not exist"):
        reknit.init(checkpoint_dir="s3://misspelt/run")
    with pytest.raises(reknit.UsageError, match="Protocol not known: s4"):
        reknit.init(checkpoint_dir="s4://bucket/run")
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(reknit.UsageError, match=r"reknit\[gcs\]"):
        reknit.init(checkpoint_dir="gs://bucket/run")
    assert list(tmp_path.iterdir()) == []


def test_the_remedy_for_blocked_grpc_is_named_until_gcsfs_has_answered(monkeypatch):
    is_open = threading.Event()

    class Driver(MemoryFileSystem):
        __module__ = "gcsfs.extended_gcsfs"

        def ls(self, path, **options):
            is_open.wait(30)
            return []

    fsspec.register_implementation("blocked", Driver, clobber=True)
    monkeypatch.setattr(bucket, "_SMALL_REQUEST_S", 0.5)
    with pytest.raises(reknit.UsageError, match=r"has not answered.*GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT=false"):
        reknit.init(checkpoint_dir="blocked://bucket/run")
    folder = CheckpointFolder("blocked://bucket/run")
    is_open.set()
    assert folder.files() == []
    is_open.clear()
    with pytest.raises(TimeoutError, match=r"has not answered for 0.5 s$"):
        folder.files()
    is_open.set()


def test_a_store_that_is_killed_in_an_upload_gets_the_checkpoint_when_it_is_back(server, url, monkeypatch, capsys):
    script = with_ballast(Script(url, checkpoint_every=2))

    def kill():
        monkeypatch.setattr(bucket, "_BLOCK_REQUEST_S", 0.5)
        monkeypatch.setattr(bucket, "_SMALL_REQUEST_S", 0.5)
        assert any(url.endswith(key.partition("/")[0]) for key in server.uploads())
        server.kill()

    def after_step(number):
        if number == 3:
            wait_until(lambda: server.process.poll() is not None, "the store is killed")
        if number == 7:
            wait_until(lambda: "could not write" in capsys.readouterr().err, "a warning")
            monkeypatch.undo()
            server.start()
            wait_until(lambda: steps_at(url), "the upload has been tried again")

    on_save(monkeypatch, kill)
    script.train(8, after_step)
    assert with_ballast(Script(url)).train(9).equals(Script(None).train(9))


@pytest.mark.soak
def test_a_lead_is_killed_in_an_upload_and_then_the_newest_checkpoint_is_damaged(run, undisturbed, url):
    init = {"checkpoint_dir": url, "checkpoint_every": 5}
    job = run("trainee", 3, "", [fault("kill", "save", lead=True)], init=init).succeed()
    assert job.result == undisturbed.result
    assert {file.status for file in CheckpointFolder(url).files()} == {None}

    newest, older, *_ = CheckpointFolder(url).published()
    fsspec.filesystem("s3").pipe(f"{url}/{newest.file_name}", b"damaged")
    (run.folder / "result.pt").unlink()
    job = run("trainee", 2, init=init).succeed()
    assert f"Falling back to step {older.id.step}" in job.stderr
    assert job.result == undisturbed.result


@pytest.mark.soak
def test_a_sharded_job_saves_its_parts_in_the_bucket_and_resumes_from_them(run, server, url):
    options = {
        "shard": "model",
        "steps": 12,
        "init": {"checkpoint_dir": url, "checkpoint_every": 3, "keep_checkpoints": 1},
    }
    first = run("sharded", 3, "", [fault("kill", "save part", rank=1)], **options | {"steps": 7}).succeed()
    assert not first.warnings
    shutil.rmtree(run.folder / "run")
    result = run("sharded", 2, **options).succeed().result
    names = [name for name in CheckpointFolder(url).storage.sizes() if name.startswith("step-")]
    assert sorted(name.rpartition(".")[2] for name in names) == ["part", "part", "pt"]
    assert result == run.alone("sharded", steps=12).succeed().result
