"""`reknit checkpoint`: lists a job's checkpoints, asks for one, sets later ones aside, or exports one."""

import pkgutil
import sys
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

from rich.filesize import decimal

from reknit.cli import Parser
from reknit.errors import CheckpointError, FolderError, UsageError
from reknit.system.locks import lock_folder
from reknit.training.checkpoints.folder import ROLLED_BACK, CheckpointFile, CheckpointFolder, root_cause

_ACTIONS = {
    "list": ("checkpoint:show", "show the checkpoints in a folder"),
    "save": ("control:save", "ask a running job for a checkpoint"),
    "rollback": ("checkpoint:rollback", "make a stopped job resume from an earlier step"),
    "export": ("checkpoint:export", "write a model's weights as a safetensors file"),
}
_ROLLBACK = """\
Set aside the checkpoints after STEP, named ones and those of later loops too, so that
the job resumes from the newest that is left. Nothing is deleted. The job must have stopped."""


def main(argv: list[str]) -> int:
    listing = "\n".join(f"  {name:<10}{purpose}" for name, (_, purpose) in _ACTIONS.items())
    epilog = "`reknit checkpoint ACTION --help` describes one action."
    parser = Parser("reknit checkpoint", f"Work with a job's checkpoints.\n\nactions:\n{listing}", epilog)
    parser.add_argument("action", choices=_ACTIONS, metavar="ACTION", help="one of the actions above")
    action = parser.parse_args(argv[:1] or ["--help"]).action
    status: int = pkgutil.resolve_name(f"reknit.cli.{_ACTIONS[action][0]}")(argv[1:])
    return status


def show(argv: list[str]) -> int:
    parser = _parser("list", "Show the checkpoints in a folder, without opening them.", "runs/llama", "s3://bucket/run")
    folder, files = _look(parser.parse_args(argv).folder)
    newest = max((file for file in files if not file.status and not file.id.name), key=_position, default=None)
    rows = [("LOOP", "STEP", "NAME", "SIZE", "FILE", "")]
    parts = folder.part_sizes()
    for file in sorted(files, key=_position):
        size = decimal(file.size + parts[file.id.moment])
        note = "a resume starts here" if file is newest else (file.status or "").replace("-", " ")
        rows.append((str(file.id.loop), str(file.id.step), file.id.name or "-", size, file.file_name, note))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(folder)
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def rollback(argv: list[str]) -> int:
    parser = _parser("rollback", _ROLLBACK, "runs/llama 12000", "s3://bucket/run 500 --loop 1")
    parser.add_argument("step", type=int, metavar="STEP", help="the last step whose checkpoints stay")
    parser.add_argument("--loop", type=int, metavar="N", help="the loop that STEP is in (default: the newest)")
    arguments = parser.parse_intermixed_args(argv)
    folder, _ = _look(arguments.folder)
    with ExitStack() as locks:
        _keep_jobs_out(folder, locks)
        try:
            kept = _last_kept(folder, arguments.loop, arguments.step)
            paths = folder.set_aside(kept.id.loop, arguments.step, ROLLED_BACK)
        except OSError as error:
            raise CheckpointError(f"the rollback in {folder} is not complete: {root_cause(error)}") from None
    for path in paths:
        print(f"set aside: {path}")
    for file in folder.files():
        if file.id.name and not file.status and _position(file)[:2] > _position(kept)[:2]:
            _warn(f"{file.id.name!r} of step {file.id.step} stays, though the job will train that step again")
    of_loop = f" of loop {kept.id.loop}" if arguments.loop or kept.id.loop > 1 else ""
    print(f"the job will resume from step {kept.id.step}{of_loop}, {folder.path_of(kept.file_name)}")
    return 0


def export(argv: list[str]) -> int:
    description = "Write a tracked module's weights as a safetensors file. DIR may also be one checkpoint file."
    parser = _parser("export", description, "runs/llama model.safetensors", "runs/a ema.safetensors --object ema")
    parser.add_argument("file", type=Path, metavar="FILE", help="the file to write")
    parser.add_argument("--object", default="model", metavar="NAME", help="its name in job.track (default: model)")
    parser.add_argument("--name", help="a name that the script gave to job.checkpoint (default: the newest checkpoint)")
    arguments = parser.parse_intermixed_args(argv)
    from reknit.training.checkpoints.export import export as write  # This imports torch.

    print(write(arguments.folder, arguments.file, arguments.object, arguments.name, _warn))
    return 0


def _parser(action: str, description: str, *examples: str) -> Parser:
    lines = [f"  reknit checkpoint {action} {example}" for example in examples]
    parser = Parser(f"reknit checkpoint {action}", description, "\n".join(["examples:", *lines]))
    parser.add_argument("folder", metavar="DIR", help="a run folder, a folder of checkpoints, or its URL")
    return parser


def _look(location: str) -> tuple[CheckpointFolder, list[CheckpointFile]]:
    try:
        folder = CheckpointFolder.at_or_in(location)
        files = folder.files()
    except OSError as error:
        raise CheckpointError(f"cannot list {location}: {root_cause(error)}") from None
    if not files:
        raise UsageError(f"there is no checkpoint in {location}. If the script passes checkpoint_dir, give that")
    return folder, files


def _keep_jobs_out(folder: CheckpointFolder, locks: ExitStack) -> None:
    name, run = f"rollback_{uuid.uuid4().hex}", Path(str(folder)).parent
    try:
        # Workers hold the checkpoints' folder only while they train, but a supervisor holds its run folder throughout.
        if Path(str(folder)).name == "checkpoints" and (run / ".lock").exists():
            locks.enter_context(closing(lock_folder(run, name)))
        folder.claim(name)
    except FolderError as error:
        advice = ". Stop it first, with `reknit stop`" if "in use by" in str(error) else ""
        raise FolderError(f"cannot roll back: {error}{advice}") from None
    locks.callback(folder.release)


def _last_kept(folder: CheckpointFolder, loop: int | None, step: int) -> CheckpointFile:
    files = folder.published()
    loop = files[0].id.loop if files and loop is None else loop
    for file in files:
        if file.id.loop == loop and file.id.step <= step:
            return file
    has_loops = any(file.id.loop != 1 for file in files) or loop not in (None, 1)
    there = ", ".join(f"step {file.id.step}" + f" of loop {file.id.loop}" * has_loops for file in reversed(files))
    raise UsageError(
        f"{folder} has no checkpoint at or before step {step}{f' of loop {loop}' * has_loops} that a job could resume "
        f"from, so nothing was set aside. It has: {there or 'none'}"
    )


def _position(file: CheckpointFile) -> tuple[int, int, int]:
    return file.id.loop, file.id.step, file.id.version


def _warn(message: str) -> None:
    print(f"reknit: warning: {message}", file=sys.stderr)
