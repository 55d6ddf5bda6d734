"""`reknit ray`."""

import importlib.util
import signal
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from reknit.cli.run import CommandLine, check_job
from reknit.errors import UsageError
from reknit.supervisor.event_log import make_run_dir, new_run_dir

_DESCRIPTION = """\
Run a job on a Ray cluster, with one `reknit run` on each machine. Training starts with the
fewest machines that --nnodes allows. Ray is asked for the rest, and for each one that is lost.
It takes the flags of `reknit run`, except those that say where the machines are."""

_EXAMPLES = """\
example:
  ray job submit --working-dir . -- reknit ray --nnodes 2:8 --nproc-per-node 8 --heal train.py"""

_LEFT_TO_RAY = (
    "--standalone",
    "--rdzv-backend",
    "--rdzv-endpoint",
    "--rdzv-id",
    "--node-rank",
    "--node-name",
    "--master-addr",
    "--master-port",
    "--local-addr",
)


def main(argv: Sequence[str]) -> int:
    options = CommandLine("reknit ray", _DESCRIPTION, _EXAMPLES, hidden=_LEFT_TO_RAY).parse(argv)
    if given := [flag for flag in _LEFT_TO_RAY if flag in options.given]:
        raise UsageError(f"remove {' and '.join(given)}: `reknit ray` finds the machines and hosts the store by itself")
    workers, uses_gpus = _workers(options)
    settings, healing = check_job(options)
    if importlib.util.find_spec("ray") is None:
        raise UsageError("`reknit ray` needs Ray: pip install 'reknit[ray]'")

    from reknit.ray import cluster, driver

    lasting_folder = Path.home() if cluster.is_temporary(Path.cwd()) else Path.cwd()
    launch = driver.RayLaunch(
        flags=options.flags,
        program=[options.script, *options.arguments],
        settings=settings,
        workers=workers,
        uses_gpus=uses_gpus,
        folder=Path.cwd(),
        run_dir=make_run_dir(lasting_folder / (options.run_dir or new_run_dir())),
        checkpoint_dir=healing.checkpoint_dir if healing else None,
        timeout_s=options.timeout,
        shutdown_timeout_s=options.shutdown_timeout,
        signals=(*options.signals_to_handle, *[signal.SIGUSR1] * settings.expects_init),
        quiet=options.quiet,
    )
    return driver.run(launch)


def _workers(options: Namespace) -> tuple[int, bool | None]:
    """How many each machine runs, and whether they use GPUs, if the flags say."""
    count = options.nproc_per_node or "1"
    if not (count.isascii() and count.isdecimal() and int(count)):
        raise UsageError(f"--nproc-per-node must be a number, not {count!r}: Ray needs it to choose the machines")
    if options.devices not in (None, "cpu"):
        raise UsageError("Ray chooses the GPUs, so --devices can only be cpu")
    if options.devices == "cpu":
        return int(count), False
    return int(count), True if options.backend == "nccl" else None
