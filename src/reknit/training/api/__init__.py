"""The top of a worker: `job` and `steps` are the public API, and both stand on one `Loop`.

The names here are the seam for the adapters of frameworks, which import nothing else from `reknit.training`. They are
not public. An adapter makes one `Worker`, tracks the framework's objects, and drives a `Loop` from its hooks.
"""

from reknit.training.api.loop import Loop, Start
from reknit.training.api.worker import Settings, Worker
from reknit.training.data.plan import BatchPlan, Processes
from reknit.training.data.streaming import Shards
from reknit.training.rng import fork_rng
from reknit.training.rounds.outputs import can_send
from reknit.training.state.bnb import keep_unpacked
from reknit.training.state.callback_attributes import CallbackAttributes
from reknit.training.state.guards import bypassed as bypassing_guards
from reknit.training.state.objects import is_configuration
from reknit.training.state.tracked import Bookkeeping
from reknit.training.step.metric_states import RunningMetrics
from reknit.training.step.replayed import Replayed, Tallies
from reknit.training.tensors import to_device

__all__ = [
    "BatchPlan",
    "Bookkeeping",
    "CallbackAttributes",
    "Loop",
    "Processes",
    "Replayed",
    "RunningMetrics",
    "Settings",
    "Shards",
    "Start",
    "Tallies",
    "Worker",
    "bypassing_guards",
    "can_send",
    "fork_rng",
    "is_configuration",
    "keep_unpacked",
    "to_device",
]
