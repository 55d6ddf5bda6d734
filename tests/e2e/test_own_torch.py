"""The environment of `make test-gpu` and `make bench`, on a machine with no package index."""

import sys
import zipfile
from pathlib import Path

import torch
from support.servers import free_port

ROOT = Path(__file__).parents[2]


def write_wheel(folder, name):
    folder.mkdir()
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")


def test_it_has_the_interpreters_own_torch_and_takes_the_rest_from_wheels(launch):
    write_wheel(launch.folder / "wheels", "carried")
    no_index = {"PIP_INDEX_URL": f"http://127.0.0.1:{free_port()}", "PIP_EXTRA_INDEX_URL": None, "PIP_FIND_LINKS": None}
    make = sys.executable, ROOT / "tools/own_torch.py", "venv"
    launch.start(*make, "own env", "carried", "pytest", env=no_index).succeed()
    code = "from importlib.util import find_spec; print(*(find_spec(n).origin for n in ('torch', 'reknit', 'carried')))"
    found = launch.start(launch.folder / "own env/bin/python", "-c", code).succeed().stdout
    assert found.startswith(f"{torch.__file__} {ROOT / 'src/reknit/__init__.py'} {launch.folder / 'own env'}")

    missing = launch.start(*make, "other", "not-carried", env=no_index)
    assert missing.wait() == 1 and "not-carried" in missing.stderr
