import json
import os
import subprocess
import sys

import pytest

from reknit.cli import main
from reknit.system import linux

TRACE = "time,event,worker\n0,join,1\n0,join,4\n30,join,4\n60,leave,1\n90,leave,4\n120,fail,4\n"


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace.csv").write_text(TRACE)
    return tmp_path / "trace.csv"


def test_table(trace, capsys):
    assert main(["simulate", str(trace), "--shards", "12"]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines() == [
        "   time  event  worker  version  world       rate  block moved  hashed moved",
        "0:00:00  join   1             1      1        0.1            0             0",
        "0:00:00  join   4             2      2        0.2            6             6",
        "0:01:00  leave  1             3      1        0.1            6             6",
        "0:02:00  fail   4             4      0          0            0             0",
        "",
        "events        4 accepted and 2 refused in 0:02:00",
        "world size    0 at the end, 2 at most, 1.5 on average over time",
        "shards moved  12 by blocks, 12 by hashing (12 shards)",
    ]
    assert err.splitlines() == [
        "reknit: skipped line 4: worker 4 cannot join: it is active",
        "reknit: skipped line 6: worker 4 cannot leave: the world would fall below its minimum of 1",
    ]


def test_json(trace, capsys):
    flags = ["--json", "--time-unit=ms", "--base-learning-rate=2", "--reference-world-size=4", "--warmup-steps=2"]
    assert main(["simulate", str(trace), *flags]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["members"] for row in rows] == [[1], [1, 4], [4], []]
    assert rows[2] == {
        "line": 5,
        "time_s": 0.06,
        "event": "leave",
        "worker": 1,
        "name": "1",
        "version": 3,
        "world_size": 1,
        "members": [4],
        "learning_rate": 0.5,
        "warmup_learning_rate": 1.25,
        "moved_block": 512,
        "moved_hashed": 512,
    }


def test_each_placement_has_its_own_count(trace, capsys):
    trace.write_text("".join(f"0,join,{worker}\n" for worker in range(8)) + "1,fail,0\n")
    main(["simulate", str(trace), "--json", "--shards", "560"])
    last = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert last["moved_block"] == 70 + 60 + 50 + 40 + 30 + 20 + 10
    assert 70 <= last["moved_hashed"] < 140


def test_strict_stops_at_the_first_refusal_and_names_the_worker_as_the_trace_does(trace, capsys):
    trace.write_text("0,add,ash\n\n1,add,elm\n2,add,oak\n")
    assert main(["simulate", str(trace), "--strict", "--json", "--max-world-size", "1"]) == 1
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 1
    assert err == "reknit: line 3: worker elm cannot join: the world is at its maximum of 1\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "No such file"),
        (["--lr", "nan"], "base_learning_rate"),
        (["--shards", "999999999"], "--shards 999999999 is too many"),
        (["--reference-world-size", "9" * 400], "--reference-world-size"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, capsys, flags, cause):
    assert main(["simulate", str(tmp_path / "gone.csv"), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_the_limit_on_shards_follows_the_machines_memory(trace, capsys, monkeypatch):
    monkeypatch.setattr(linux, "memory_bytes", lambda: 900_000)
    assert [main(["simulate", str(trace), "--shards", shards]) for shards in ("10000", "10001")] == [0, 2]
    assert capsys.readouterr().err.endswith("at most 10,000\n")


def test_a_limit_on_the_address_space_gets_one_line(trace):
    command = ["sh", "-c", 'ulimit -v 600000; exec "$@"', "sh", sys.executable, "-m", "reknit", "simulate", trace]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([*command, "--shards", "20000000"], env=environment, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "--shards" in done.stderr


def test_it_needs_neither_torch_nor_a_unicode_locale(trace):
    trace.write_text("0,join,zoë\n", encoding="utf-8")
    code = "import sys, reknit.cli; sys.modules['torch'] = None; sys.exit(reknit.cli.main())"
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"zo\\xeb" in subprocess.check_output([sys.executable, "-c", code, "simulate", trace], env=environment)
