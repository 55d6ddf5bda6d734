"""Finds the flags of `reknit run` that are accepted, but that the other flags or the script leave with no effect."""

from argparse import Namespace
from collections.abc import Iterator

_RENDEZVOUS = ("--rdzv-backend", "--rdzv-endpoint", "--rdzv-conf", "--node-rank")
_MASTER = ("--master-addr", "--master-port")


def describe(options: Namespace, given: set[str], *, expects_init: bool, workers: int) -> tuple[str, ...]:
    """One warning for each cause. `given` has the flags of the command line and of `PET_*` variables."""
    warnings, left = [], set(given)
    for flags, cause in _causes(options, expects_init):
        if idle := [flag for flag in flags if flag in left]:
            left -= set(idle)
            warnings.append(f"{' and '.join(idle)} {'have' if idle[1:] else 'has'} no effect {cause}")
    if options.local_ranks_filter and min(options.local_ranks_filter) >= workers:
        warnings.append(f"--local-ranks-filter hides all output, as the local ranks here end at {workers - 1}")
    return tuple(warnings)


def _causes(options: Namespace, expects_init: bool) -> Iterator[tuple[tuple[str, ...], str]]:
    is_static, has_nodes = options.rdzv_backend == "static", options.nnodes[1] > 1
    if options.standalone:
        yield (
            (*_RENDEZVOUS, *_MASTER, *("--nnodes",) * has_nodes),
            "with --standalone, which trains on this machine alone",
        )
    elif not has_nodes:
        # Port 0 is torchrun's way to say that no other machine will come.
        flags = () if options.rdzv_endpoint.endswith(":0") else ("--rdzv-endpoint", "--rdzv-conf")
        yield flags, "without --nnodes above 1: this machine trains alone, and contacts no store"
    elif is_static and options.rdzv_endpoint:
        yield _MASTER, "beside --rdzv-endpoint"
    if not is_static:
        yield ("--node-rank", *_MASTER), f"with --rdzv-backend {options.rdzv_backend}"
    if options.rdzv_conf.keys() & {"timeout", "join_timeout"}:
        yield ("--join-timeout",), "beside the timeout in --rdzv-conf"
    if options.run_path:
        yield ("--module", "--no-python"), "with --run-path"
    if options.metrics_port is None:
        yield ("--metrics-host",), "without --metrics-port"
    if options.log_dir == "/dev/null":
        files = ("--redirects", "--tee", "--duplicate-stdout-filters", "--duplicate-stderr-filters")
        yield files, "on any file, with --log-dir /dev/null"
    if not expects_init:
        for_healing = ("--step-timeout", "--backend", *("--heartbeat-timeout",) * (not has_nodes))
        yield for_healing, "without --heal, unless the script calls reknit.init, and its own text has no such call"
