"""Saving to and loading from moto's S3 server, behind a relay that limits the rate of each connection."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import fsspec
import torch

from bench.rows import Row, Target
from bench.turns import Series
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.folder import CheckpointFolder, CheckpointId

_BYTES_PER_S = 2e6
"""Low enough that the limit is the relay's, and not that of the two cores on which everything runs."""
_CHECKPOINT_BYTES = 256 << 20
_ONE_REQUEST_BYTES = 4 << 20
_PIECE_BYTES = 1 << 16


def rates(runs: int = 3) -> Iterator[Row]:
    """Emulated: a checkpoint of 268 MB to and from S3, against one connection. A run is a save and a load."""
    found = {name: Series[float](name) for name in ("one connection up", "one connection down", "save", "load")}
    state, small = torch.randn(_CHECKPOINT_BYTES // 4), os.urandom(_ONE_REQUEST_BYTES)
    with _limited_s3():
        files = fsspec.filesystem("s3")
        files.mkdir("bucket")
        folder = CheckpointFolder("s3://bucket/run")
        for step in range(runs):
            trials: list[tuple[int, Callable[[], object]]] = [
                (len(small), lambda: files.pipe("bucket/small", small)),
                (len(small), lambda: files.cat_file("bucket/small", start=0, end=len(small))),
                (state.nbytes, lambda at=step: file_format.write(folder, CheckpointId(at, 1), {"state": state}, 1)),
                (state.nbytes, lambda: file_format.read_newest(folder, folder.published(), print)),
            ]
            for series, (size, trial) in zip(found.values(), trials, strict=True):
                began = time.monotonic()
                trial()
                series.values.append(size / 1e6 / (time.monotonic() - began))
    up, down, save, load = found.values()
    for peer, own in ((up, save), (down, load)):
        yield Row("bucket", peer, "MB/s")
        yield Row("bucket", own, "MB/s", peer, Target(6, at_least=True))


@contextmanager
def _limited_s3() -> Iterator[None]:
    with ExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = probe.getsockname()
        relay = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
        environment |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.getsockname()[1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy"),
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
        }
        stack.enter_context(mock.patch.dict(os.environ, environment, clear=True))
        command = [sys.executable, "-m", "moto.server", "--host", address[0], "--port", str(address[1])]
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        stack.callback(server.kill)
        while server.poll() is None:
            with suppress(ConnectionError), socket.create_connection(address):
                break
            time.sleep(0.05)
        threading.Thread(target=_serve, args=(relay, address), daemon=True).start()
        yield


def _serve(relay: socket.socket, server: tuple[str, int]) -> None:
    with suppress(OSError):
        while True:
            ends = relay.accept()[0], socket.create_connection(server)
            for source, target in (ends, ends[::-1]):
                threading.Thread(target=_pass_on, args=(source, target), daemon=True).start()


def _pass_on(source: socket.socket, target: socket.socket) -> None:
    free_at = 0.0
    with suppress(OSError):
        while piece := source.recv(_PIECE_BYTES):
            free_at = max(free_at, time.monotonic()) + len(piece) / _BYTES_PER_S
            time.sleep(max(0.0, free_at - time.monotonic()))
            target.sendall(piece)
        target.shutdown(socket.SHUT_WR)
