"""`reknit run`: torchrun's command line, and reknit's own flags."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from reknit import reference
from reknit.cli import Parser, chaos, flags, heal, idle_flags
from reknit.core.record import Settings
from reknit.errors import UsageError
from reknit.heal_conf import HealConf
from reknit.recipe import ALLOWABLE, parse_allow
from reknit.rendezvous.config import StoreSpec
from reknit.supervisor.config import STOP_SIGNALS, UNDER_RAY, LaunchConfig, Logs, Std
from reknit.supervisor.devices import plan_devices
from reknit.supervisor.process.program import Program

_DESCRIPTION = """\
Launch a training script. It heals in place if it calls reknit.init, or with --heal if it trains with
Hugging Face's Trainer or with Lightning. Any other runs as under torchrun.
All that follows SCRIPT is passed to it. A duration is seconds, or has a unit: 500ms, 10s, 10m, 2h."""

_EXAMPLES = """\
examples:
  reknit run --nproc-per-node 4 train.py --lr 3e-4
  reknit run --heal --nproc-per-node 8 --no-python trl sft --config sft.yaml
  reknit run --devices 5,2 --run-dir runs/a --start-method forkserver train.py
  reknit run --nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint host:29400 --rdzv-id a train.py

torchrun's flags may also be spelled with underscores, shortened, or set as PET_* variables."""


def main(argv: Sequence[str]) -> int:
    options = CommandLine().parse(argv)
    # If the socket is gone, the variable is left over from an old job.
    if Path(os.environ.get("REKNIT_CONTROL", "")).is_socket():
        raise UsageError("this process is a worker of a running job, and cannot launch another")
    launch = _launch(options)

    from reknit.supervisor import loop

    with ExitStack() as stack:
        sinks = []
        if options.metrics_port is not None:
            from reknit.observe.metrics import MetricsServer

            sinks.append(stack.enter_context(closing(MetricsServer(options.metrics_host, options.metrics_port))).event)
        return loop.run(launch, sinks=sinks).result.status


class CommandLine:
    def __init__(
        self,
        command: str = "reknit run",
        description: str = _DESCRIPTION,
        examples: str = _EXAMPLES,
        hidden: Sequence[str] = (),
    ) -> None:
        """The help leaves out the flags in `hidden`."""
        self._parser, self._hidden = Parser(command, description, examples), hidden
        self._parser.usage = f"{command} [FLAGS] SCRIPT [ARGUMENTS...]"
        self._takes_value = {"-h": False, "--help": False}
        self._torchrun_flags = {"--help"}
        self._long_names: dict[str, str] = {}
        self._given: set[str] = set()
        self._declare_workers()
        self._declare_faults()
        self._declare_machines()
        self._declare_output()
        chaos.declare(self._group("fault injection, for a job that heals")[1])

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Find the script first: argparse would look into its arguments, and drop a `--` among them."""
        ours, rest = [], list(argv)
        while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
            spelled, equals, value = word.partition("=")
            if not word.startswith("--") and not equals:
                spelled, equals, value = word[:2], word[2:] and "=", word[2:]
            flag = self._resolve(spelled)
            if self._takes_value[flag] and not equals and rest and not rest[0].startswith("--"):
                equals, value = "=", rest.pop(0)
            ours.append(flag + equals + value)
            self._given.add(self._long_names.get(flag, flag))
        options = self._parser.parse_args(ours)
        if not rest:
            self._parser.error("name a script to run")
        options.script, options.arguments = rest[0], tuple(rest[1:])
        options.flags, options.given = ours, self._given
        return options

    def _resolve(self, spelled: str) -> str:
        flag = spelled.replace("_", "-")
        if flag in self._takes_value:
            return flag
        matches = [known for known in self._takes_value if flag.startswith("--") and known.startswith(flag)]
        # An abbreviation that torchrun accepts must keep its meaning.
        matches = [match for match in matches if match in self._torchrun_flags] or matches
        if len(matches) != 1:
            self._parser.error(f"{spelled} could be {' or '.join(matches)}" if matches else f"unknown flag {spelled}")
        return matches[0]

    def _group(self, title: str) -> tuple[Callable[..., None], Callable[..., None]]:
        """Two ways to declare a flag in a new group: as one of torchrun's, and as one of our own."""
        group = self._parser.add_argument_group(title)

        def own(names: str, metavar: str | None, meaning: str, **settings: Any) -> None:
            """A flag with no `metavar` is a switch."""
            self._takes_value |= dict.fromkeys(names.split(), metavar is not None)
            settings |= {"metavar": metavar} if metavar else {"action": "store_true"}
            group.add_argument(*names.split(), help=argparse.SUPPRESS if names in self._hidden else meaning, **settings)

        def torchrun(names: str, metavar: str | None, meaning: str, **settings: Any) -> None:
            flag = names.split()[-1]
            self._torchrun_flags.add(flag)
            self._long_names[names.split()[0]] = flag
            variable = f"PET_{flag[2:].upper().replace('-', '_')}"
            if value := os.environ.get(variable):
                self._given.add(flag)
                try:
                    settings["default"] = settings.get("type", str)(value) if metavar else bool(flags.count(value))
                except argparse.ArgumentTypeError as error:
                    raise UsageError(f"{variable}: {error}") from None
            own(names, metavar, meaning, **settings)

        return torchrun, own

    def _declare_workers(self) -> None:
        torchrun, own = self._group("workers")
        torchrun("--nproc-per-node", "N", "workers on this machine: a number, gpu, cpu or auto (default: 1)")
        own("--devices", "LIST", "the GPUs to use, in order, such as 5,2,9: one worker on each")
        own("--backend", "NAME", "auto, nccl or gloo, for a job that heals", default="auto")
        own("--lead-rank", "RANK", "the worker that publishes (default: 0)", type=flags.count, default=0)
        torchrun("-m --module", None, "run SCRIPT as `python -m` does")
        torchrun("--no-python", None, "run SCRIPT as an executable")
        torchrun("--run-path", None, "run SCRIPT as a Python file, whatever -m and --no-python say")
        torchrun("--start-method", "NAME", "spawn (default), or forkserver for quick starts", default="spawn")
        own("--preload", "MODULE", "for the fork server to import beside torch; may be repeated", action="append")
        torchrun("--virtual-local-rank", None, "show each worker only its own GPU, with LOCAL_RANK=0")
        torchrun("--role", "NAME", "the workers' ROLE_NAME", default="default")
        torchrun("--numa-binding", "MODE", argparse.SUPPRESS)

    def _declare_faults(self) -> None:
        torchrun, own = self._group("faults and deadlines")
        count, duration, defaults = flags.positive_count, flags.duration, Settings()
        own("--heal", None, "heal a Trainer or Lightning program, with no edit")
        own("--heal-conf", "KEY=VALUE,...", "such as exact=true,checkpoint_dir=DIR; implies --heal", action="append")
        torchrun("--max-restarts", "N", "default: 0, but no limit for a script that heals", type=flags.count)
        own("--min-workers", "N", "the fewest with which the job trains (default: 1)", type=count, default=1)
        own("--max-workers", "N", "the most that it takes", type=count)
        own("--timeout", "TIME", "end the job after this long, with status 124", type=duration)
        for flag, meaning, default_s in [
            ("--heartbeat-timeout", "until a silent worker or node counts as lost", defaults.heartbeat_timeout_s),
            ("--step-timeout", "until a worker that stands still is shown, or replaced", defaults.step_timeout_s),
            ("--join-timeout", "to wait for missing nodes or workers", defaults.join_timeout_s),
        ]:
            own(flag, "TIME", f"{meaning} (default: {default_s:g})", type=duration, default=default_s)
        torchrun(
            "--shutdown-timeout",
            "TIME",
            "from a stop signal to SIGKILL (default: 30)",
            type=flags.duration_or_zero,
            default=os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or "30",
        )
        torchrun(
            "--signals-to-handle",
            "LIST",
            "that stop the job (default: SIGTERM,SIGINT,SIGHUP,SIGQUIT)",
            type=flags.signals,
            default=STOP_SIGNALS,
        )
        own(
            "--notice-command",
            "CMD",
            "run every 2 s; once it exits with 0, this node leaves as on SIGTERM",
            type=flags.command,
        )
        own("--allow", "NAME[,NAME]", f"accept what would be refused: {', '.join(ALLOWABLE)}", action="append")
        # Exits are noticed as they happen, which is within any interval.
        torchrun("--monitor-interval", "TIME", argparse.SUPPRESS, type=flags.duration_or_zero)
        # No node waits for the others' exit at a barrier.
        torchrun("--exit-barrier-timeout", "TIME", argparse.SUPPRESS, type=flags.duration_or_zero)

    def _declare_machines(self) -> None:
        torchrun, own = self._group("several machines")
        torchrun("--nnodes", "MIN[:MAX]", "how many (default: 1)", type=flags.node_range, default=(1, 1))
        torchrun("--standalone", None, "one machine, whatever the --rdzv flags say")
        torchrun("--rdzv-backend", "NAME", "static (default), c10d or etcd", default="static")
        torchrun("--rdzv-endpoint", "HOST:PORT", "where the store is", default="")
        torchrun("--rdzv-id", "ID", "the job's name in the store", default="none")
        torchrun("--rdzv-conf", "KEY=VALUE,...", "options of the store", type=flags.options, default={})
        torchrun("--node-rank", "RANK", "this machine's place, with static", type=flags.count, default=0)
        torchrun("--master-addr", "HOST", "the address of node 0, with static")
        torchrun("--master-port", "PORT", "its port (default: 29500, or any free one on one machine)", type=flags.port)
        torchrun("--local-addr", "HOST", "the address at which peers reach this machine")
        own("--node-name", "NAME", "this machine's name in messages (default: its host name)", type=flags.name)

    def _declare_output(self) -> None:
        torchrun, own = self._group("output")
        own("--run-dir", "DIR", "for the event log and checkpoints (default: new, in reknit-runs/)", type=flags.path)
        own("--quiet", None, "print only the script's output, and what bears on the job's result")
        torchrun("--local-ranks-filter", "LIST", "show only these local ranks", type=flags.ranks)
        template = os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        torchrun(
            "--log-line-prefix-template", "TEXT", "each line's tag, as in '${hostname}:${rank} '", default=template
        )
        torchrun("--log-dir", "DIR", "for the workers' log files (default: logs/ in the run folder)")
        streams = {"type": flags.streams, "default": Std.NONE}
        torchrun("-r --redirects", "STREAMS", "to files: 1 stdout, 2 stderr, 3 both, or by rank as 0:3,1:2", **streams)
        torchrun("-t --tee", "STREAMS", "to files and the console", **streams)
        torchrun("--duplicate-stdout-filters", "LIST", "copy lines with any of these texts to a file", type=flags.texts)
        torchrun("--duplicate-stderr-filters", "LIST", "the same for stderr", type=flags.texts)
        own("--metrics-port", "PORT", "serve Prometheus metrics", type=flags.port)
        own("--metrics-host", "HOST", "where to serve them (default: 127.0.0.1)", default="127.0.0.1")
        torchrun("--event-log-handler", "NAME", argparse.SUPPRESS, default="null")
        torchrun("--logs-specs", "NAME", argparse.SUPPRESS, default="default")
        torchrun("--print-completion", "SHELL", argparse.SUPPRESS)


def check_job(options: argparse.Namespace) -> tuple[Settings, HealConf | None]:
    """Check the flags that do not depend on the machine, for a launcher that passes them on to others."""
    _refuse_unsupported(options)
    healing = _heal_conf(options)
    must_heal = healing is not None
    expects_init = _program(options).calls_init() or must_heal
    return _settings(options, dict(options.rdzv_conf), expects_init=expects_init, must_heal=must_heal), healing


def _heal_conf(options: argparse.Namespace) -> HealConf | None:
    allow = parse_allow(options.allow or ())
    return heal.parse(options.heal_conf or (), allow) if options.heal or options.heal_conf is not None else None


def _launch(options: argparse.Namespace) -> LaunchConfig:
    _refuse_unsupported(options)
    program = _program(options)
    conf = dict(options.rdzv_conf)
    healing = _heal_conf(options)
    must_heal = healing is not None
    settings = _settings(options, conf, expects_init=must_heal or program.calls_init(), must_heal=must_heal)
    store = _store(options, conf)
    one_machine = store.backend == "memory"
    takes_master = one_machine and not options.standalone and options.rdzv_backend == "static"
    master_addr = (takes_master and options.master_addr) or (one_machine and options.local_addr) or ""
    duplicates = {Std.OUT: options.duplicate_stdout_filters, Std.ERR: options.duplicate_stderr_filters}
    devices = None if options.devices is None else options.devices.split(",")
    plan = plan_devices(options.nproc_per_node, devices, options.backend)
    return LaunchConfig(
        program=program,
        devices=plan,
        settings=settings,
        store=store,
        run_dir=options.run_dir,
        node_name=options.node_name,
        backend=options.backend,
        preload=_preload(options, program),
        timeout_s=options.timeout,
        shutdown_timeout_s=options.shutdown_timeout,
        stop_signals=options.signals_to_handle,
        notice_command=options.notice_command,
        role=options.role,
        # A Trainer with no process group takes the first GPU that it sees.
        virtual_local_rank=options.virtual_local_rank
        or (program.imports("reknit.transformers") if healing is None else bool(plan.gpus)),
        has_adapter=must_heal or program.imports_an_adapter(),
        heal=healing,
        reference_world_size=_reference_world_size(healing) if healing else None,
        master_addr=master_addr.strip("[]") or None,
        master_port=(takes_master and options.master_port) or 0,
        logs=Logs(
            folder=Path(options.log_dir) if options.log_dir else None,
            redirects=options.redirects,
            tee=options.tee,
            shown_slots=options.local_ranks_filter,
            duplicates={std: texts for std, texts in duplicates.items() if texts},
            tag_template=options.log_line_prefix_template,
        ),
        quiet=options.quiet,
        shares_output=UNDER_RAY in os.environ
        or (not one_machine and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"),
        live_view=os.isatty(1) and os.isatty(2) and os.environ.get("TERM") != "dumb" and not options.quiet,
        chaos=chaos.plan(options),
        allow=healing.allow if healing else parse_allow(options.allow or ()),
        warnings=idle_flags.describe(options, options.given, expects_init=settings.expects_init, workers=plan.size),
    )


def _reference_world_size(healing: HealConf) -> int | None:
    return healing.reference_world_size or reference.noted_in(healing.checkpoint_dir)


def _refuse_unsupported(options: argparse.Namespace) -> None:
    if options.numa_binding:
        raise UsageError("--numa-binding is not supported: bind with numactl, from a script run with --no-python")
    if options.event_log_handler != "null":
        raise UsageError("--event-log-handler is not supported: events go to events.jsonl in the run folder")
    if options.logs_specs != "default":
        raise UsageError("--logs-specs is not supported: use --log-dir, --redirects and --tee")
    if options.print_completion:
        raise UsageError("--print-completion is not supported")
    if options.start_method not in ("spawn", "forkserver"):
        raise UsageError(f"--start-method {options.start_method} is not supported: choose spawn or forkserver")
    if options.backend not in ("auto", "nccl", "gloo"):
        raise UsageError(f"--backend {options.backend} is not supported: choose auto, nccl or gloo")
    if options.rdzv_backend not in ("static", "c10d", "etcd", "etcd-v2"):
        raise UsageError(f"--rdzv-backend {options.rdzv_backend} is not supported: choose c10d, static or etcd")


def _program(options: argparse.Namespace) -> Program:
    if options.module and options.no_python and not options.run_path:
        raise UsageError("--module cannot go with --no-python")
    python = os.environ.get("PYTHON_EXEC") or sys.executable
    program = Program("script", options.script, options.arguments, python)
    if not options.run_path and (options.module or options.no_python):
        program = program._replace(kind="module" if options.module else "executable")
    program.check()
    return program


def _preload(options: argparse.Namespace, program: Program) -> tuple[str, ...] | None:
    if options.start_method != "forkserver":
        if options.preload:
            raise UsageError("--preload needs --start-method forkserver")
        return None
    if program.kind == "executable" or program.python != sys.executable:
        raise UsageError("--start-method forkserver cannot go with --no-python or PYTHON_EXEC")
    return tuple(name.strip() for names in options.preload or () for name in names.split(","))


def _settings(options: argparse.Namespace, conf: dict[str, str], *, expects_init: bool, must_heal: bool) -> Settings:
    """Build the job's settings. This removes from `conf` the keys that concern the job and not its store."""

    def taken(key: str, default_s: float) -> float:
        try:
            return flags.duration_or_zero(conf.pop(key)) if key in conf else default_s
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"--rdzv-conf {key}: {error}") from None

    return Settings(
        min_nodes=options.nnodes[0],
        max_nodes=1 if options.standalone else options.nnodes[1],
        min_workers=options.min_workers,
        max_workers=options.max_workers,
        max_restarts=options.max_restarts,
        lead_rank=options.lead_rank,
        heartbeat_timeout_s=options.heartbeat_timeout,
        step_timeout_s=options.step_timeout,
        ends_stalls="--step-timeout" in options.given,
        join_timeout_s=taken("join_timeout", taken("timeout", options.join_timeout)),
        last_call_s=taken("last_call_timeout", Settings().last_call_s),
        expects_init=expects_init,
        must_heal=must_heal,
    )


def _store(options: argparse.Namespace, conf: dict[str, str]) -> StoreSpec:
    least, most = options.nnodes
    backend = "etcd" if options.rdzv_backend == "etcd-v2" else options.rdzv_backend
    if options.standalone and least > 1:
        raise UsageError(f"--standalone is one machine, and --nnodes asks for {least}")
    if backend == "static" and options.node_rank >= most:
        raise UsageError(f"--node-rank {options.node_rank} lies outside --nnodes {most}")
    if options.standalone or most == 1:
        # No store is used, but its options are still validated.
        StoreSpec(backend=backend, endpoint="localhost", conf=conf)
        return StoreSpec(run_id=options.rdzv_id, local_addr=options.local_addr)
    endpoint = options.rdzv_endpoint
    if backend == "static" and not endpoint:
        host = options.master_addr or "127.0.0.1"
        endpoint = f"{f'[{host}]' if ':' in host and not host.startswith('[') else host}:{options.master_port or 29500}"
    return StoreSpec(
        backend=backend,
        endpoint=endpoint,
        run_id=options.rdzv_id,
        conf=conf,
        node_rank=options.node_rank if backend == "static" else None,
        local_addr=options.local_addr,
        is_id_new=UNDER_RAY in os.environ,
    )
