"""Environments for a machine that has its own torch, and perhaps no package index.

    own_torch.py venv FOLDER [REQUIREMENT ...]   make an environment that also sees this interpreter's packages
    own_torch.py wheels VERSION                  fill wheels/ for a machine with that version of Python

With no requirement, the environment gets what reknit and its tests for GPUs need. What this interpreter has is not
installed again. If the current folder has a folder `wheels`, everything else comes from there.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = Path("wheels")
_FOR_TESTS = ["bitsandbytes", "hypothesis", "peft", "psutil", "pytest", "pytest-timeout", "pytest-xdist"]
_PLATFORMS = ["manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux2014"]


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("export", "lightning", "transformers"))
    return [*project["dependencies"], *(each for extra in extras for each in extra), *_FOR_TESTS]


def make_venv(folder: str, *wanted: str) -> int:
    # `--system-site-packages` would not do: it passes over an interpreter that is itself in an environment.
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    paths = [ROOT / "src", *sys.path[1:], *WHEELS.absolute().glob("pip-*.whl")]
    (packages / "own-torch.pth").write_text("".join(f"{path}\n" for path in paths))
    source = ["--no-index", "--find-links", WHEELS] if WHEELS.is_dir() else []
    return _pip(Path(folder, "bin", "python"), "install", *source, *(wanted or requirements()))


def download_wheels(python_version: str) -> int:
    platforms = [f"--platform={each}_{os.uname().machine}" for each in _PLATFORMS]
    target = ["--only-binary=:all:", f"--python-version={python_version}", *platforms]
    # The other machine has its own torch. An empty wheel in its place keeps pip from fetching gigabytes of CUDA.
    with tempfile.TemporaryDirectory() as folder:
        empty = write_empty_wheel(Path(folder), "torch", "2.11.0")
        status = _pip(sys.executable, "download", "--dest", WHEELS, *target, "pip", empty, *requirements())
    (WHEELS / empty.name).unlink(missing_ok=True)
    return status


def write_empty_wheel(folder: Path, name: str, version: str) -> Path:
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def _pip(python: Path | str, *arguments: Path | str) -> int:
    return subprocess.call([python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["venv", folder, *wanted]:
            sys.exit(make_venv(folder, *wanted))
        case ["wheels", python_version]:
            sys.exit(download_wheels(python_version))
    sys.exit(__doc__)
