"""Writes down by how many seconds the first pass of a compiled model exceeds the second."""

import time
from pathlib import Path

from bench.settings import Settings
from bench.workers.work import Training, claim_device


def main() -> None:
    settings = Settings.inherited()
    training = Training(settings, claim_device(settings, 0))
    training.model.compile()
    seconds = []
    for step in range(2):
        began = time.monotonic()
        training.backward(training.model, next(training.share(step, 0)))
        seconds.append(time.monotonic() - began)
    Path(settings.folder, "compile").write_text(str(seconds[0] - seconds[1]))


if __name__ == "__main__":
    main()
