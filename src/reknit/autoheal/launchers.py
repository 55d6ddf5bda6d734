"""A launcher inside `reknit run` would start a whole job in every worker. So it becomes its program instead."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from reknit import heal_conf
from reknit.autoheal.imports import after_import
from reknit.errors import UsageError
from reknit.frameworks.patching import wrap_for_good, wrapped_function
from reknit.frameworks.world import guessed_size
from reknit.masking import mask_arguments
from reknit.training.api import has_joined

_TOOLS = ("trl", "llamafactory")
"""The commands of these packages end by running one of the package's own files in a new process."""
_SETTINGS_OF_ACCELERATE = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_", "PYTHONPATH")


def install(undo: ExitStack) -> None:
    if "accelerate.commands.launch" in sys.orig_argv[:4]:  # As `__main__`, that module could not be patched.
        _become([sys.executable, "-u", "-m", "accelerate.commands.accelerate_cli", "launch", *sys.argv[1:]])
    if Path(sys.argv[0]).name in ("deepspeed", "ds"):
        _refuse_deepspeed()
    after_import("torch.distributed.launcher.api", lambda api: wrap_for_good(api, "launch_agent", _torchrun))
    after_import("accelerate.commands.launch", _patch_accelerate)
    undo.enter_context(wrapped_function(subprocess, "run", _run))
    for module in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        undo.enter_context(wrapped_function(sys.modules[module], "start_processes", _spawn))


def _become(command: Sequence[str], environment: Mapping[str, str] | None = None) -> NoReturn:
    """The new program has this process's id, and so gets the hook too."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.execvpe(command[0], list(command), os.environ if environment is None else environment)


def _run(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    command = args[0] if args else None
    if isinstance(command, list) and kwargs.keys() <= {"env", "check"} and not has_joined():
        folders = [Path(each) for tool in _own_tool() for each in sys.modules[tool].__path__]
        scripts = [Path(word) for word in map(str, command) if word.endswith(".py")]
        if scripts and any(map(scripts[0].is_relative_to, folders)):
            _become(command, kwargs.get("env"))
    return stock(*args, **kwargs)


def _own_tool() -> set[str]:
    """That whose command this process is, if any. A console command is a file that imports the tool's `main`."""
    main = vars(sys.modules["__main__"])
    is_command = Path(main.get("__file__", ".py")).suffix != ".py"
    homes = [getattr(each, "__module__", None) for each in main.values()] if is_command else [main.get("__package__")]
    return {str(each).partition(".")[0] for each in homes}.intersection(_TOOLS)


def _torchrun(stock: Callable[..., Any], config: Any, entrypoint: Any, args: list[Any], *_: Any, **__: Any) -> Any:
    if getattr(entrypoint, "__name__", None) == "run_script_path":
        entrypoint, args = sys.executable, ["-u", *args]
    if not isinstance(entrypoint, str):
        _refuse_to_spawn("elastic_launch")
    command = [entrypoint, *(str(each).replace("${local_rank}", os.environ["LOCAL_RANK"]) for each in args)]
    _require_size("torchrun", config.nproc_per_node * config.max_nodes)
    _become(command)


def _patch_accelerate(launch: ModuleType) -> None:
    """Accelerate passes its settings on as variables. The transformers hook reads those of DeepSpeed and FSDP."""
    vars(launch).update(
        simple_launcher=partial(_accelerate, lambda args: launch.prepare_simple_launcher_cmd_env(args)[1]),
        multi_gpu_launcher=partial(_accelerate, launch.prepare_multi_gpu_env),
        deepspeed_launcher=partial(_accelerate, lambda args: launch.prepare_deepspeed_cmd_env(args)[1]),
    )


def _accelerate(environment_for: Callable[[Any], dict[str, str]], args: Any) -> NoReturn:
    if args.gpu_ids not in (None, "all"):
        raise UsageError(
            f"accelerate launch has gpu_ids {args.gpu_ids}, but reknit hands out the GPUs. Set that to `all`, and "
            f"launch with `{_command_with(f'--devices {args.gpu_ids}')}`"
        )
    # A configuration file has the number of one machine, which the launcher's own flag usually overrides.
    if "num_processes" in getattr(args, "nondefault", ()) or guessed_size() == 1:
        _require_size("accelerate launch", args.num_processes or 1)
    args.num_machines, args.main_process_port, args.mpirun_hostfile = 1, 0, None
    settings = {name: each for name, each in environment_for(args).items() if name.startswith(_SETTINGS_OF_ACCELERATE)}
    python = [] if args.no_python else [sys.executable, "-u", *["-m"] * bool(args.module)]
    _become([*python, args.training_script, *args.training_script_args], os.environ | settings)


def _require_size(launcher: str, size: int) -> None:
    """The program's batch sizes are meant for that many processes."""
    if size > 1 and size != guessed_size():
        raise UsageError(
            f"{launcher} is to start {size} processes, but under --heal reknit starts the workers, and this job's "
            f"batch is that of {guessed_size()}. Launch with `{_command_with(f'--nproc-per-node {size}')}`. To train "
            f"the batch of {size} on another number of workers, add `--heal-conf reference_world_size={size}`"
        )


def _spawn(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs) if has_joined() else _refuse_to_spawn("torch.multiprocessing.spawn")


def _refuse_to_spawn(call: str) -> NoReturn:
    raise UsageError(
        f"the program starts its own workers with {call}, so each of reknit's workers would train a copy of the whole "
        "job. Call that function directly, with the rank in LOCAL_RANK, as you would for torchrun"
    )


def _refuse_deepspeed() -> NoReturn:
    at = next((at for at, word in enumerate(sys.argv) if word.endswith(".py")), None)
    script = shlex.join(mask_arguments(sys.argv[at:])) if at else "SCRIPT"
    raise UsageError(
        "DeepSpeed's launcher cannot run inside reknit's. Launch with "
        f"`reknit run --heal --nproc-per-node {guessed_size()} {script}`, which keeps the script's ZeRO stage"
    )


def _command_with(flag: str) -> str:
    return f"reknit run --heal {flag} {os.environ[heal_conf.PROGRAM]}"
