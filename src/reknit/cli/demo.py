"""`reknit demo`"""

import os
import time
from pathlib import Path

from reknit.cli import Parser

_DESCRIPTION = """\
Train a small character-level transformer twice: undisturbed, and then while real workers are killed, frozen and
added. Exit with 1 unless both runs end with the same weights, bit for bit.

It uses the GPUs that it finds, even if there is only one, and then also gives a worker a CUDA error."""

_EXAMPLES = """\
examples:
  reknit demo
  reknit demo --data novel.txt --steps 2000
  CUDA_VISIBLE_DEVICES= reknit demo    # on the CPU"""


def main(argv: list[str]) -> int:
    parser = Parser("reknit demo", _DESCRIPTION, _EXAMPLES)
    parser.add_argument("--data", type=Path, metavar="FILE", help="UTF-8 text (default: Python's own help topics)")
    parser.add_argument("--steps", type=int, metavar="N", help="steps in each run (default: 250, or 1000 on GPUs)")
    parser.add_argument("--run-dir", type=Path, metavar="DIR", help="a new folder (default: under reknit-runs/)")
    arguments = parser.parse_args(argv)
    if arguments.steps is not None and arguments.steps < 1:
        parser.error(f"--steps must be at least 1, not {arguments.steps}")

    from reknit.demo.show import show

    default = Path("reknit-runs") / f"demo-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return show(arguments.data, arguments.steps, arguments.run_dir or default)
