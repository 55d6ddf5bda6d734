import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.supervisor.output.tracebacks import TracebackFilter, is_secondary, shorten, summarise, without_launcher
from reknit.supervisor.process import as_main

HEADER = "Traceback (most recent call last):\n"
FRAMES = '  File "/a/train.py", line 4, in <module>\n    f()\n  File "/v/site-packages/torch/x.py", line 9, in f\n'


@pytest.mark.parametrize(
    ("text", "summary"),
    [
        (f"{HEADER}{FRAMES}ValueError: a\nb\n", "ValueError: a at train.py:4"),
        (f"{HEADER}{FRAMES}KeyError: 1\n\nDuring handling...\n\n{HEADER}{FRAMES}OSError\n", "OSError at train.py:4"),
        (f"{HEADER}{FRAMES}KeyError: 1\nException ignored in: x\n{HEADER}{FRAMES}OSError", "KeyError: 1 at train.py:4"),
        (
            f'  + Exception Group {HEADER}  |   File "g.py", line 2\n  | ExceptionGroup: e\n',
            "ExceptionGroup: e at g.py:2",
        ),
        (f'{HEADER}{FRAMES}  File "{as_main.__file__}", line 7, in f\nOSError: a\n', "OSError: a at train.py:4"),
        (f'{HEADER}{FRAMES}  File "{json.__file__}", line 7, in f\nOSError: a\n', "OSError: a at train.py:4"),
        (f'{HEADER}{FRAMES}  File "<frozen os>", line 7, in f\nKeyError: a\n', "KeyError: a at train.py:4"),
        (f"{HEADER}{FRAMES}ImportError: \nsecond line\n", "ImportError: second line at train.py:4"),
        (HEADER, "an exception"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "[rank3]: "])
def test_summaries(text, summary, prefix):
    traceback_filter = TracebackFilter()
    lines = "".join(prefix + line for line in text.splitlines(keepends=True))
    assert traceback_filter.filter(f"earlier\n{lines}".encode(), 0.0) == b"earlier\n"
    assert summarise(traceback_filter.traceback) == summary


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:5", True),
        ("RuntimeError: [gloo/transport/tcp/pair.cc:538] Read error [127.0.0.1]:5: Connection reset by peer", True),
        ("torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.", True),
        ("torch.distributed.DistBackendError: NCCL error\nncclRemoteError: a remote process exited", True),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),
        ("torch.distributed.DistBackendError: NCCL error\nDuplicate GPU detected", False),
    ],
)
def test_secondary_errors(error, expected):
    assert is_secondary(HEADER + FRAMES + error) is expected


@given(st.lists(st.sampled_from([HEADER.encode(), b"[rank0]: ", b"\n", b"x" * 200_000]) | st.binary()))
def test_the_filter_loses_and_reorders_nothing(pieces):
    traceback_filter = TracebackFilter()
    passed = b"".join(traceback_filter.filter(piece, 0.0) for piece in pieces)
    assert passed + traceback_filter.release() == b"".join(pieces)


def test_a_long_detail_keeps_both_ends():
    short = shorten("start" + "x" * 100_000 + "end")
    assert (short[:5], short[-3:]) == ("start", "end")
    assert len(short) < 7000


def test_a_stack_dump_ends_at_the_script():
    own = 'Stack (most recent call first):\n  File "train.py", line 10 in <module>'
    assert without_launcher(f'{own}\n  File "{as_main.__file__}", line 51 in run\n  File "<string>"') == own


@pytest.mark.parametrize(("first_frame", "due"), [("load", [False, True, True]), ("<module>", [False, False, True])])
def test_a_traceback_from_the_top_of_the_script_waits_longer_for_the_exit(first_frame, due):
    traceback_filter = TracebackFilter()
    traceback_filter.filter(f"{HEADER}{FRAMES}KeyError\n".replace("<module>", first_frame).encode(), 0.0)
    assert [traceback_filter.is_due(now) for now in (1, 10, 60)] == due
