"""Unmodified scripts of the popular frameworks train to the same weights as under torchrun."""

import re
from contextlib import closing
from pathlib import Path

import pytest
from support.launching import REKNIT_RUN, TORCHRUN, Launcher

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("framework", ["accelerate", "trainer", "lightning"])
def test_the_weights_equal_torchruns(tmp_path, framework):
    script = Path(__file__).parent / "scripts" / f"with_{framework}.py"
    with closing(Launcher(tmp_path)) as launcher:

        def results(*command):
            job = launcher.start(*command, "--standalone", "--nproc-per-node=2", script, env={"HF_HUB_OFFLINE": "1"})
            return sorted(re.findall(r"result (\d) (\d) (\w{64})", job.succeed().stdout))

        theirs = results(*TORCHRUN)
        weights = theirs[0][2]
        assert theirs == [("0", "2", weights), ("1", "2", weights)]
        assert results(*REKNIT_RUN) == theirs
        assert results(*REKNIT_RUN, "--start-method=forkserver") == theirs
