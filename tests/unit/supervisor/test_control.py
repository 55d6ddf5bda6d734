import json
import socket
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from reknit.supervisor.control import ControlSocket


def test_a_command_that_stays_incomplete_is_refused_after_ten_seconds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The path of a socket must be short.
    with closing(ControlSocket(Path("control"), Mock())) as control, socket.socket(socket.AF_UNIX) as caller:
        caller.connect("control")
        caller.sendall(b"\xff" * 4096)
        for now in (0.0, 9.9):
            control.serve(None, now)
        with pytest.raises(BlockingIOError):
            caller.recv(4096, socket.MSG_DONTWAIT)
        control.serve(None, 10.0)
        answer = json.loads(caller.recv(4096, socket.MSG_DONTWAIT))
    assert answer["result"] == "refused" and "it is incomplete" in answer["message"]
