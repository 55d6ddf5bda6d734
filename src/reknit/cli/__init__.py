"""The `reknit` command: argument parsing only."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from reknit import __version__
from reknit.errors import ReknitError, UsageError
from reknit.masking import Masker

# Only the command that is asked for is imported, which keeps `--help` quick and the supervisor small.
_COMMANDS = {
    "run": ("run:main", "launch a training script, as torchrun does"),
    "ray": ("ray:main", "launch it on a Ray cluster, which replaces lost machines"),
    "demo": ("demo:main", "train a small model through real faults, and compare it with an undisturbed run"),
    "status": ("observe:status", "show the state of a live, finished or crashed job"),
    "scale": ("control:scale", "set the number of workers on this node"),
    "drain": ("control:drain", "remove one worker at the next step"),
    "stop": ("control:stop", "checkpoint and end a job"),
    "checkpoint": ("checkpoint:main", "list, save, roll back or export checkpoints"),
    "report": ("observe:report", "write an HTML page about a run"),
    "simulate": ("simulate:main", "replay a trace of joins and leaves, with no processes"),
    "rendezvous": ("rendezvous:main", "host the store for jobs of several machines"),
}

_EXAMPLES = """\
examples:
  reknit demo
  reknit run --nproc-per-node 4 train.py --lr 3e-4
  reknit status

`reknit COMMAND --help` describes one command."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        command = _parse_command(arguments[0] if arguments else "help")
        status: int = pkgutil.resolve_name(f"{__name__}.{_COMMANDS[command][0]}")(arguments[1:])
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. The interpreter would try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except OSError as error:
        _print_error(error, arguments)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # It may be the file that cannot be written.
        return 1
    except ReknitError as error:
        _print_error(error, arguments)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return status


class Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, and whose description and examples keep their layout."""

    def __init__(self, prog: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            prog, description=description, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def run_folder_parser(command: str, description: str, *examples: str) -> Parser:
    """A parser for a command that acts on a run folder. Each example is what follows the command's name."""
    lines = [f"  reknit {command} {example}".rstrip() for example in examples]
    parser = Parser(f"reknit {command}", description, "\n".join(["examples:", *lines]))
    parser.add_argument("run", nargs="?", type=Path, metavar="DIR", help="a run folder (default: the newest)")
    return parser


def _print_error(error: Exception, arguments: list[str]) -> None:
    print(f"reknit: {Masker(arguments)(str(error))}", file=sys.stderr)


def _parse_command(word: str) -> str:
    if word.endswith(".py") or word.startswith(("--nproc", "--nnodes", "--standalone")):
        raise UsageError(f"to launch a script, write `reknit run {word} ...`")
    listing = "\n".join(f"  {name:<12}{purpose}" for name, (_, purpose) in _COMMANDS.items())
    description = f"Elastic, fault-tolerant data-parallel training for PyTorch.\n\ncommands:\n{listing}"
    parser = Parser("reknit", description, _EXAMPLES)
    parser.add_argument("--version", action="version", version=f"reknit {__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of the commands above")
    return str(parser.parse_args(["--help" if word == "help" else word]).command)
