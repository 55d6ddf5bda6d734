"""reknit installs from a wheel and from a git URL, with each extra, and runs the examples away from the checkout."""

import shutil
import subprocess
import sys
import tomllib
from pydoc_data.topics import topics

import pytest
from support.manual import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TRAIN = "reknit run --nproc-per-node 2 --run-dir run"
CLASSIFY = "examples/image_classifier.py --images 200"
DRIVER = "python -c 'import fsspec; fsspec.get_filesystem_class(\"{}\")'"
USES = {
    "metrics": f"{TRAIN} --metrics-port 19400 {CLASSIFY}",
    "export": f"{TRAIN} {CLASSIFY} && reknit checkpoint export run model.safetensors",
    "s3": DRIVER.format("s3"),
    "gcs": DRIVER.format("gs"),
    "ray": "python -c 'import reknit.ray.driver' && ray job submit --help",
    "lightning": f"{TRAIN} examples/lightning_classifier.py",
    "transformers": f"pip install -q trl peft && {TRAIN} examples/sft_lora.py text --steps 2",
}


def install(folder, *requirements, beside=None):
    """Makes a virtual environment. One that is `beside` another sees that one's packages, and so needs no torch."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    if beside:
        (own,), (other,) = (each.glob("lib/*/site-packages") for each in (folder, beside))
        (own / "beside.pth").write_text(f"{other}\n")
    pip = [folder / "bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*pip, *requirements], check=True)
    return folder


@pytest.fixture(scope="module")
def required(tmp_path_factory):
    return install(tmp_path_factory.mktemp("required"), *PROJECT["dependencies"])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def run_in(launch, environment, command):
    shutil.copytree(ROOT / "examples", launch.folder / "examples")
    (launch.folder / "text").write_text("\n".join([line for line in topics["specialnames"].splitlines() if line][:300]))
    is_installed = f"python -c 'import reknit; assert reknit.__file__.startswith(\"{environment}\")'"
    script = f". {environment}/bin/activate && {is_installed} && {command}"
    launch.start("bash", "-c", script, env={"PYTHONPATH": None}).succeed()


def test_the_last_commit_installs_from_its_git_url_and_needs_no_extra(launch, required):
    environment = install(launch.folder / "env", f"git+{ROOT.as_uri()}", beside=required)
    commands = [
        "reknit demo --run-dir demo && test -s demo/report.html",
        "reknit run examples/dcgan.py --steps 5",
        "reknit run examples/language_model.py text --epochs 1 --context 32 --width 32",
    ]
    run_in(launch, environment, " && ".join(commands))


@pytest.mark.parametrize("extra", sorted(PROJECT["optional-dependencies"].keys() - {"dev"}))
def test_the_wheel_installs_with_an_extra_and_nothing_more_is_needed(launch, required, wheel, extra):
    run_in(launch, install(launch.folder / "env", f"{wheel}[{extra}]", beside=required), USES[extra])
