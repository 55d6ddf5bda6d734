"""The lines of the event log. This is a stored format: add fields and kinds, never change what one means."""

from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from reknit.masking import Masker, mask_arguments, mask_url

LOG_FORMAT = 1


class Kind(StrEnum):
    # Decided by the coordinator. These carry `seq`, and every node of the job logs them.
    WAITING = "waiting"
    """Too few nodes or workers are present."""
    NODE_JOINED = "node_joined"
    """`node`. Only in jobs of several machines, like the next two."""
    NODE_LEFT = "node_left"
    NODE_LOST = "node_lost"
    LAUNCHED = "launched"
    """The whole world starts or restarts: `world_size`."""
    WORKER_LOST = "worker_lost"
    """`worker`, `node`, `pid`, `step`, `cause`, `status`, `detail`, and `seconds` until it was noticed."""
    WORKER_STUCK = "worker_stuck"
    """`worker` is to have its stack dumped and be killed."""
    WORKER_STALLED = "worker_stalled"
    """`worker` has made no progress for `seconds`. It is to have its stack dumped, and to go on."""
    WORKER_ADDED = "worker_added"
    """`worker` is to start on `node`, as a replacement or because the job grows."""
    WORKER_JOINED = "worker_joined"
    """`worker` has loaded the state of a running job."""
    WORKER_LEAVING = "worker_leaving"
    WORKER_LEFT = "worker_left"
    SLOT_RETIRED = "slot_retired"
    REGROUPING = "regrouping"
    """Members are to drop their group and report, or to finish a round that stands."""
    GROUPED = "grouped"
    """A group is to form and train on from `step`: `world_size`, and the lead as `worker`."""
    RESUMED = "resumed"
    """The state comes from the checkpoint of `step`. Later steps that were logged before are void."""
    LOOP_STARTED = "loop_started"
    """A further loop begins at its first step. Steps that were logged before for it, or for a later loop, are void."""
    SAVING = "saving"
    RELEASED = "released"
    """Training is complete, and members run the code after the loop."""
    ENDING = "ending"
    """The job is to stop or fail, once it has saved what it can."""
    STOP_REFUSED = "stop_refused"
    """The state could not be saved, so the job trains on after all."""

    # Seen by one supervisor.
    JOB_STARTED = "job_started"
    """The first line that a supervisor writes: `start`, `node`, `pid`. A resumed run appends another."""
    JOB_ENDED = "job_ended"
    """The last line that a supervisor writes: `outcome`, `status`, `detail`."""
    WORKER_STARTED = "worker_started"
    WORKER_EXITED = "worker_exited"
    """`worker`, `rank` at launch, `pid`, `status`, and `detail` if it left a traceback."""
    ROSTER = "roster"
    """`workers`, `version` and `world_size`, whenever any of them changes."""
    SIGNAL = "signal"
    COMMAND = "command"
    CHAOS = "chaos"
    """A fault was injected on purpose into `worker`."""
    WARNING = "warning"

    # Sent by a worker to its supervisor.
    STEPS = "steps"
    """`steps` were committed. `total_steps` is given where it is known."""
    RECOVERED = "recovered"
    """A new group committed its first round, at `step`. `phases` add up to `seconds`."""
    SHARDED = "sharded"
    """How large a sharded state is, and as `world_size` the fewest workers that it fits on."""
    TRANSLATED = "translated"
    """`--heal` has put its own sharding in the place of DeepSpeed's or FSDP's."""
    CHECKPOINT = "checkpoint"
    """The checkpoint of `step` was published at `path`, and stalled training for `seconds`."""

    # Worked out alike by every member. Each node logs them once.
    PACE = "pace"
    """`paces` cover the steps since the last such event, up to `step`."""
    WORKER_SLOW = "worker_slow"
    """`worker`, on `node`, has stayed much slower than the typical member."""
    JOIN_DELAY = "join_delay"
    """The others waited `seconds` longer than usual in the two steps before `step`, which were `worker`'s first."""


class Cause(StrEnum):
    KILLED = "killed"
    RAISED = "raised"
    EXITED = "exited"
    FROZEN = "frozen"
    STUCK = "stuck"
    NOT_STARTED = "not_started"
    NODE_LOST = "node_lost"
    EVICTED = "evicted"
    """The worker kept breaking its group, or its state or its arithmetic differed from the others'."""
    TAINTED = "tainted"
    """Of a warning: a wrong gradient may have reached every member, so the last steps' losses are no measure."""


class Outcome(StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"


PHASES = ("detect", "abort", "agree", "form", "transfer", "redo")


class StepRow(Struct, array_like=True, frozen=True):
    """One committed step."""

    number: int
    time: float
    """When it was committed, in seconds since 1970."""
    seconds: float
    """The time since the commit before it, less any that went to faults and regrouping."""
    loss: float | None
    """None where it is not finite."""
    samples: int
    world_size: int
    learning_rate: float | None
    """The rate of the first tracked optimizer's first group, with any scaling applied."""
    metrics: dict[str, float | None] = {}
    """The means of what the script gave to `step.record`. None where one is not finite."""


STEP_PARTS = ("data", "compute", "waiting", "communication")


class PaceRow(Struct, array_like=True, frozen=True):
    """One member's recent steps. The last four fields are `STEP_PARTS`, in seconds, and add up to a mean step."""

    worker: int
    share: int
    """How many micro-batches the member had in the latest step."""
    pace: float | None
    """The seconds that it takes to load and compute a micro-batch. None if it had none."""
    is_slow: bool
    data: float
    compute: float
    """All of the script's own code, also outside the inner loop."""
    waiting: float
    """The time spent waiting for slower members."""
    communication: float
    """The communication that did not overlap the computation."""


class RosterRow(Struct, frozen=True):
    id: int
    rank: int | None
    """None for a worker that is not a member."""
    node: str
    pid: int | None
    state: str
    """A `WorkerState`."""
    is_lead: bool


class Start(Struct, frozen=True, kw_only=True):
    """What a reader needs to know about the supervisor that wrote the lines that follow."""

    format: int
    reknit: str
    command: list[str]
    control: str
    """The path of the socket that takes commands while this supervisor lives."""
    host: str = ""
    """The machine's host name."""
    process: str = ""
    """Tells the supervisor from a later process with its pid: `reknit.observe.log.identity`."""


class Event(Struct, kw_only=True, omit_defaults=True):
    """One line of the log. `Kind` says which fields each kind fills."""

    kind: Kind
    time: float = 0.0
    """Seconds since 1970, by the clock of the supervisor that wrote the line."""
    message: str = ""
    """What happened and why, for a person."""
    job: str | None = None
    """With `seq`: the job's nonce. The pair identifies a decision across the logs of several nodes."""
    seq: int | None = None
    version: int | None = None
    loop: int = 1
    """The call of `job.steps` that `step` and `steps` belong to."""
    step: int | None = None
    world_size: int | None = None
    worker: int | None = None
    rank: int | None = None
    node: str | None = None
    pid: int | None = None
    cause: Cause | None = None
    outcome: Outcome | None = None
    status: int | None = None
    detail: str | None = None
    """A traceback or a stack dump."""
    path: str | None = None
    name: str | None = None
    """The name that the script gave a checkpoint. A resume ignores named checkpoints."""
    seconds: float | None = None
    phases: dict[str, float] | None = None
    """Seconds for each of `PHASES`."""
    total_steps: int | None = None
    steps: list[StepRow] | None = None
    workers: list[RosterRow] | None = None
    paces: list[PaceRow] | None = None
    is_common: bool = False
    """A warning that every member gives alike."""
    start: Start | None = None

    @property
    def text(self) -> str:
        """The message, as a terminal shows it."""
        is_warning = self.kind in (Kind.WARNING, Kind.WORKER_STALLED, Kind.WORKER_SLOW)
        return f"warning: {self.message}" if is_warning else self.message

    def masked(self, mask: Masker) -> "Event":
        """Without secrets. A new field that can hold the user's text must be added here."""
        if not (self.message or self.detail or self.path or self.start):
            return self
        return replace(
            self,
            message=mask(self.message),
            detail=self.detail and mask(self.detail),
            path=self.path and mask_url(self.path),
            start=self.start and replace(self.start, command=mask_arguments(self.start.command)),
        )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
