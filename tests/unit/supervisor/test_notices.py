from contextlib import closing

import pytest
from support.launching import until

from reknit.cli import main
from reknit.supervisor.notices import Notices


def poll(command, tmp_path):
    """Runs it three times, or until it gives notice."""
    warnings, clock, runs = [], iter(range(10**9)), tmp_path / "runs"
    with closing(Notices(f"echo >> {runs}; {command}", warnings.append)) as notices:

        def ask():
            is_idle = notices._process is None
            return notices.has_come(next(clock) * 2 if is_idle else notices._began) and "notice"

        answer = until(lambda: ask() or (runs.exists() and len(runs.read_text()) > 3 and "none"))
    return answer, warnings


@pytest.mark.parametrize(("command", "answer"), [("true", "notice"), ("echo a >&2", "notice"), ("false", "none")])
def test_only_the_status_counts(tmp_path, command, answer):
    assert poll(command, tmp_path) == (answer, [])


@pytest.mark.parametrize("command", ["absent", "sh absent.sh", "absent | grep -q TRUE", "sh -c 'absent )'"])
def test_a_broken_command_gets_one_warning(tmp_path, command):
    answer, (warning,) = poll(command, tmp_path)
    assert answer == "none" and warning.startswith("--notice-command has failed (")


def test_a_blank_command_is_refused(capsys):
    assert main(["run", "--notice-command", " ", "train.py"]) == 2 and "--notice-command" in capsys.readouterr().err
