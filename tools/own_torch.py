"""Environments for a machine that has its own torch, and perhaps no package index.

    own_torch.py venv FOLDER [REQUIREMENT ...]   make an environment that also sees this interpreter's packages
    own_torch.py wheels VERSION                  fill wheels/ for a machine with that version of Python

With no requirement, the environment gets what reknit and its tests need. What this interpreter has is not installed
again. If the current folder has a folder `wheels`, everything else comes from there.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = Path("wheels")
_LEFT_OUT = ("torch", "reknit", "mypy", "ruff", "moto", "flask")
_PLATFORMS = ["manylinux_2_28", "manylinux_2_27", "manylinux2014"]


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = project["dependencies"] + extras["metrics"] + extras["export"] + extras["dev"]
    return [each for each in listed if not each.startswith(_LEFT_OUT)]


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
    return _pip(sys.executable, "download", "--dest", WHEELS, *target, "pip", *requirements())


def _pip(python: Path | str, *arguments: Path | str) -> int:
    return subprocess.call([python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["venv", folder, *wanted]:
            sys.exit(make_venv(folder, *wanted))
        case ["wheels", python_version]:
            sys.exit(download_wheels(python_version))
    sys.exit(__doc__)
