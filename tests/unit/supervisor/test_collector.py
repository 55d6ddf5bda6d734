import subprocess
import sys

import pytest

SCRIPT = """
import atexit, gc, sys
from reknit.system import collector
atexit.register(lambda: print(gc.get_freeze_count() > 0))
collector.freeze()
sys.modules[sys.argv[1]] = sys
"""


@pytest.mark.parametrize(("imported", "is_frozen"), [("triton", False), ("other", True)])
def test_only_with_triton_is_everything_collected_at_the_exit(imported, is_frozen):
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, imported], text=True) == f"{is_frozen}\n"
