import signal
from contextlib import closing

import pytest
from hypothesis import settings
from support import devices
from support.launching import Launcher

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_configure():
    """A background shell or `nohup` leaves these ignored, which reknit respects and every child would inherit."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def device(request):
    """The CPU, unless the test is marked with one of `devices.on_...`."""
    return devices.find(getattr(request, "param", "cpu"))


@pytest.fixture
def launch(tmp_path, device):
    with closing(Launcher(tmp_path, device)) as launcher:
        yield launcher
