"""The manual's commands are typed into a shell, page by page. Those that need a cluster or a GPU are only parsed."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.launching import until
from support.manual import PAGES, ROOT, blocks, copy_scripts
from support.servers import require

from reknit.cli.run import CommandLine

TYPED_ELSEWHERE = {
    "CONTRIBUTING.md",  # Only make targets.
    "docs/how-to/run-on-several-machines.md",  # tests/e2e/rendezvous
    "docs/how-to/run-on-spot-machines.md",  # tests/e2e/deploy, and the notice commands below
    "docs/how-to/heal-a-tool.md",  # tests/e2e/frameworks
    "docs/how-to/rebatch.md",  # The same.
    "docs/how-to/use-gpus.md",  # make test-gpu
    "README.md",  # test_examples.py and tests/e2e/deploy/test_install.py
}
SETS_UP = ("pip ", "make ")


def commands(page):
    """Pairs of a command and the output that the page shows for it."""
    for code in blocks(page, "sh", "console"):
        if code.startswith("$ "):
            yield from re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n|\n)*)", code)
        elif not code.startswith("reknit: "):
            yield from ((line, None) for line in re.findall(r"(?m)^[^#\s].*(?:\n .*)*", code))


def test_every_launch_parses_and_every_make_target_exists():
    text = "\n".join(code for page in PAGES for code in blocks(page, "sh", "console")).replace("\\\n", " ")
    launches = re.findall(r"(?m)^(?:\$ )?reknit run (.*)", text)
    targets = set(re.findall(r"(?m)^make ([\w-]+)", text))
    assert len(launches) > 15 and targets
    for line in launches:
        options = CommandLine().parse(shlex.split(line, comments=True))
        assert options.no_python or options.script.endswith(".py")
    assert targets <= set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))


def shape(text):
    return re.sub(r"\d+", "0", text).strip()


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", [page for page in PAGES if page not in TYPED_ELSEWHERE and any(commands(page))])
def test_a_pages_commands_succeed_in_their_order(launch, page):
    folder, environment = launch.folder, {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    require("jq", "jq")
    (train,) = copy_scripts(launch, "docs/tutorial.md")
    copy_scripts(launch, page)
    (folder / "examples").symlink_to(ROOT / "examples")
    if "identical-results" in page:
        train.write_text(train.read_text().replace("exact=True", "exact=True, verify_every=10"))
    elif "event-log" in page:
        shutil.copy(ROOT / "tests/support/formats/event-log/1/events.jsonl", folder)
    for rows in blocks(page, "csv"):
        (folder / "spot.csv").write_text(rows)

    running = None
    for command, output in commands(page):
        if command.startswith(SETS_UP) or "--no-python trl" in command:  # tests/e2e/frameworks runs TRL.
            continue
        if command.startswith("cat "):
            (folder / command.split()[1]).write_text(output)
        elif command.startswith("kill "):
            command = f"kill -9 {running.events('roster')[-1]['workers'][0]['pid']}"
        typed = launch.start("bash", "-o", "pipefail", "-c", command, env=environment)
        if "--run-dir" in command and "--pause" in command:  # The page goes on in a second terminal.
            running = typed
            until(lambda job=typed: job.process.poll() is not None or "reknit: step " in job.stderr)
        elif "if it is still running" in command:
            typed.wait()
        elif output and "tutorial" not in page:
            assert shape(typed.succeed().stdout) == shape(output)
        else:
            typed.succeed()
    assert running is None or running.wait() == 0


def event_for(*machines):
    return json.dumps({"Events": [{"EventType": "Preempt", "Resources": list(machines)}]})


@pytest.mark.parametrize(
    ("cloud", "path", "notice", "calm"),
    [
        ("AWS", "*/spot/instance-action", 'echo \'{"action": "terminate"}\'', "exit 22"),
        ("Google", "*/instance/preempted", "echo TRUE", "echo FALSE"),
        ("Azure", "*/scheduledevents*", f"echo '{event_for('other', 'this')}'", f"echo '{event_for('other')}'"),
    ],
    ids=["AWS", "Google", "Azure"],
)
def test_a_notice_command_tells_a_notice_from_none(tmp_path, cloud, path, notice, calm):
    """`curl` is a script that gives the answer which the cloud documents, so nothing is contacted."""
    require("jq", "jq")
    (command,) = [code for code in blocks("docs/how-to/run-on-spot-machines.md", "sh") if f"# {cloud}" in code]
    for program in ("grep", "jq"):
        (tmp_path / program).symlink_to(shutil.which(program))

    def has_notice(answer):
        (tmp_path / "curl").write_text(f'#!/bin/sh\ncase "$*" in {path}) {answer} ;; *) echo this ;; esac\n')
        (tmp_path / "curl").chmod(0o755)
        return subprocess.run(["/bin/sh", "-c", command], env={"PATH": str(tmp_path)}).returncode == 0

    assert has_notice(notice) and not has_notice(calm) and not has_notice("exit 7")
