"""The top of a worker: `job` and `steps` are the public API, and both stand on one `Loop`.

The names here are the seam for the adapters of frameworks, which import nothing else from `reknit.training`. They are
not public. An adapter makes one `Worker`, tracks the framework's objects, and drives a `Loop` from its hooks.
"""

from reknit.training.api.after_loop import AfterLoop
from reknit.training.api.loop import Loop, Start
from reknit.training.api.worker import Settings, Worker, has_joined
from reknit.training.checkpoints.best_models import BestModels
from reknit.training.checks.process_groups import watched as watching_process_groups
from reknit.training.data.dealing import Dealing
from reknit.training.data.iterable import RankStreams
from reknit.training.data.plan import BatchPlan, Processes, Recount
from reknit.training.data.same_data import NO_SPLIT, samples_of
from reknit.training.data.source import MicroBatch
from reknit.training.data.streaming import Shards
from reknit.training.process.frames import Caller, callers, scripts_files
from reknit.training.rng import fork_rng
from reknit.training.rounds.outputs import can_send
from reknit.training.state import codec
from reknit.training.state.bnb import keep_unpacked
from reknit.training.state.callback_attributes import CallbackAttributes
from reknit.training.state.checksums import checksums
from reknit.training.state.guards import bypassed as bypassing_guards
from reknit.training.state.objects import is_configuration
from reknit.training.state.recipe import SAMPLES_IN_A_STEP, settings_as_built
from reknit.training.state.tracked import Bookkeeping
from reknit.training.step.evaluation import Evaluation
from reknit.training.step.metric_states import RunningMetrics
from reknit.training.step.observer import Committed
from reknit.training.step.replayed import Replayed, Tallies
from reknit.training.step.side_effects import SideEffects, needs_every_batch
from reknit.training.tensors import to_device

__all__ = [
    "NO_SPLIT",
    "SAMPLES_IN_A_STEP",
    "AfterLoop",
    "BatchPlan",
    "BestModels",
    "Bookkeeping",
    "CallbackAttributes",
    "Caller",
    "Committed",
    "Dealing",
    "Evaluation",
    "Loop",
    "MicroBatch",
    "Processes",
    "RankStreams",
    "Recount",
    "Replayed",
    "RunningMetrics",
    "Settings",
    "Shards",
    "SideEffects",
    "Start",
    "Tallies",
    "Worker",
    "bypassing_guards",
    "callers",
    "can_send",
    "checksums",
    "codec",
    "fork_rng",
    "has_joined",
    "is_configuration",
    "keep_unpacked",
    "needs_every_batch",
    "samples_of",
    "scripts_files",
    "settings_as_built",
    "to_device",
    "watching_process_groups",
]
