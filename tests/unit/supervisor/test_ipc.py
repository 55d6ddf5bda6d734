import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.core.messages import Command, Drain, Scale, Stop
from reknit.system.ipc import Channel, Connection
from reknit.system.lines import LineBuffer


@pytest.fixture
def sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


@given(st.lists(st.binary() | st.just(b"\n")))
def test_lines_do_not_depend_on_how_the_stream_is_cut(pieces):
    buffer = LineBuffer()
    *lines, rest = b"".join(pieces).split(b"\n")
    assert [line for piece in pieces for line in buffer.feed(piece)] == lines
    assert len(buffer) == len(rest)


def test_a_message_that_a_timeout_interrupts_is_completed_by_the_next_call(sockets):
    connection = Connection(sockets[0])
    sockets[1].sendall(b'{"type": "drain", ')
    with pytest.raises(TimeoutError):
        connection.receive(Command, 0)
    sockets[1].sendall(b'"worker": 3}\n{"type": "stop"}\n')
    sockets[1].close()
    assert [connection.receive(Command, 1e9) for _ in range(2)] == [Drain(3), Stop()]
    with pytest.raises(ConnectionResetError):
        connection.receive(Command)


@pytest.mark.parametrize(("last", "problem"), [(b"", None), (b"[\n", "Expected `object`"), (b" " * 101, "too long")])
def test_a_channel_delivers_the_messages_before_its_end(sockets, last, problem):
    channel = Channel(sockets[0], Command, max_line_bytes=100)
    assert (channel.receive(), channel.ended) == ([], False)
    Connection(sockets[1]).send(Scale(2), Stop())
    sockets[1].sendall(last)
    sockets[1].close()
    assert (channel.receive(), channel.ended) == ([Scale(2), Stop()], True)
    assert problem in channel.problem if problem else channel.problem is None
