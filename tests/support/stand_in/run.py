"""Builds the stand-in device, and runs a command on it: python tests/support/stand_in/run.py reknit demo"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

FOLDER = Path(__file__).parent
_COMPILER = os.environ.get("CXX", "c++")


def torch_obstacle():
    return "the stand-in device needs a CPU or CUDA build of torch" if torch.version.hip else None


def compiler_obstacle():
    return None if shutil.which(_COMPILER) else f"the stand-in device needs a C++ compiler, and there is no {_COMPILER}"


def environment():
    """The variables that put a process, and all that it starts, on the stand-in."""
    path = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "FAKE_CUDA_LIBRARY": str(_build())}


def _build():
    source, root = FOLDER / "device.cpp", Path(torch.__file__).parent
    sources = source.read_bytes() + (FOLDER / "streams.h").read_bytes()
    key = hashlib.sha256(sources + f"{root} {torch.__version__}".encode()).hexdigest()[:16]
    library = FOLDER.parents[2] / "build" / f"stand-in-{key}.so"
    library.parent.mkdir(exist_ok=True)
    with source.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several of pytest's processes get here together.
        if not library.exists():
            flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
            linked = [f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
            if torch.version.cuda:  # So that the real device registers itself first, and can be replaced.
                linked += ["-Wl,--no-as-needed", "-ltorch_cuda"]
            subprocess.run([_COMPILER, *flags, source, *linked, "-o", library.with_suffix(".partial")], check=True)
            library.with_suffix(".partial").rename(library)
    return library


if __name__ == "__main__":
    if problem := torch_obstacle() or compiler_obstacle() or (not sys.argv[1:] and __doc__):
        sys.exit(problem)
    os.execvpe(sys.argv[1], sys.argv[1:], {"CUDA_VISIBLE_DEVICES": "0,1,2,3"} | os.environ | environment())
