"""The messages on a supervisor's sockets: first those of its workers, then the commands of a person.

Directives and reports describe a whole state, not a change. So only the newest of each matters, and it does no harm
to receive one twice or to miss an older one.
"""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from reknit.core.debt import Named
from reknit.core.events import Event

WORKER_PROTOCOL = 4
"""Raise this when a tag or a field name here changes, since a replacement worker may run a newer release."""


class Place(StrEnum):
    """Where in the script a worker is."""

    OUTSIDE = "outside"
    """Before the loop."""
    BOUNDARY = "boundary"
    """Between two steps."""
    STEP = "step"
    """At a step's first inner loop or gather. The code above it, in the body of the outer loop, has run."""
    EVALUATION = "evaluation"
    CALL = "call"
    """In any other round of a step: one that follows the step's first, or a shared call such as `run_on_lead`."""
    END = "end"
    """Past the last step, or at an outer `break`."""

    @property
    def is_within_step(self) -> bool:
        """The script is half way through a step's code, so nobody can join, leave or save."""
        return self in (Place.EVALUATION, Place.CALL)


class Action(StrEnum):
    REPORT = "report"
    """Drop the group, and report."""
    FIND_CHECKPOINT = "find_checkpoint"
    """Report the newest valid checkpoint that this worker can read."""
    TRAIN = "train"
    """Form a group, hand the state to its joiners, and carry on."""
    SAVE = "save"
    """Form a group, compare replicas, let the lead write a checkpoint, and report."""
    COPY = "copy"
    """Form a group, copy the final checkpoints of finished loops to those who lack them, and report."""
    RELEASE = "release"
    """Leave the loop: it is complete."""
    DISMISS = "dismiss"
    """Raise from the loop."""

    @property
    def forms_group(self) -> bool:
        return self in (Action.TRAIN, Action.SAVE, Action.COPY)


class Fault(StrEnum):
    """Why a worker is dismissed, if it is to raise an error."""

    MISUSE = "misuse"
    """A broken rule of use."""
    REPLICAS = "replicas"
    """The members' states, or their arithmetic, differ."""


class Directive(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="directive"):
    """What the coordinator tells workers to do. A new `generation` ends the old group, unless it `keeps_group`."""

    generation: int
    action: Action
    version: int = 0
    group: tuple[int, ...] = ()
    """The workers that are addressed, in rank order."""
    lead: int | None = None
    searchers: tuple[int, ...] = ()
    """FIND_CHECKPOINT: only these look, which are the lead and one worker of each node."""
    committed_rounds: int = 0
    """REPORT: a member that has completed fewer rounds than this finishes its round first."""
    advance: bool = False
    """REPORT: a member between two steps goes on to its next round first, where its peers are."""
    source: int | None = None
    """TRAIN: the worker whose state `joiners` receive."""
    joiners: tuple[int, ...] = ()
    may_hide_join: bool = False
    """TRAIN: `joiners` may get the weights while the others compute the next step."""
    restore: bool = False
    """TRAIN: `source` first loads the checkpoint that it found."""
    planned_size: int = 0
    """TRAIN: the members are too few, and only finish their step. It has the samples that this many would give it."""
    leaving: tuple[int, ...] = ()
    """TRAIN: these hand their shards to the others. Then all report, in place of training."""
    machines: tuple[int, ...] = ()
    """TRAIN, SAVE, in a sharded job: for each of `group` a number, which is equal for workers of one node."""
    spans_nodes: bool = False
    rolled_back: tuple[str, ...] = ()
    """The checkpoints that a rollback has set aside on some node. No other node's copy of them counts."""
    run: str = ""
    """The id of the run, once the job has had state. No other run's checkpoint counts."""
    untracked: str = ""
    """What has shown that the script has state that does not travel. The members mark their checkpoints with this."""
    saved_step: int = 0
    """The last step of this loop that a SAVE has published."""
    breaks: int = 0
    """TRAIN, SAVE: how many groups in a row have broken with no worker lost."""
    keeps_group: bool = False
    """TRAIN, SAVE: these same members have all paused with a sound group, and go on using it. RELEASE: they may."""
    is_final: bool = False
    """SAVE: the job cannot train on, so a write that fails is worth trying again."""
    is_urgent: bool = False
    """SAVE: the job or a member is being stopped, so the save does not queue behind an earlier write."""
    pause: bool = False
    """TRAIN: report before the next step. The one field that changes within a generation."""
    loop: int = 1
    """RELEASE: the loop that is complete."""
    reason: str = ""
    """DISMISS: why."""
    fault: Fault | None = None

    def ends_group(self, generation: int) -> bool:
        """Whether the group of that generation must be aborted."""
        return generation != self.generation and not self.keeps_group


class Verdict(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What members have found by comparing checksums. Each works out the same one, by the rules in `core.voting`."""

    generation: int
    step: int
    reason: str
    odd: tuple[int, ...] = ()
    """The members that were outvoted. Empty if there was no majority."""
    is_tainted: bool = False
    """A wrong gradient may have reached every member's weights."""
    sound_after: int = 0
    """The last step after which the members were found equal."""
    voters: tuple[int, ...] = ()
    newest_voter: int = -1
    """The highest id among the workers that have had a vote in this job."""
    has_checkpoint: bool = True
    """Some member sees one in its folder."""
    is_arithmetic: bool = False
    """The members compared gradients, for `verify_every`, and not states."""
    may_start_over: bool = False
    """The job is too young to have a checkpoint of a verified step."""
    is_untracked: bool = False
    """Joiners differ for want of state that the script has not tracked, so every later one would differ too."""
    may_be_untracked: bool = False
    """Some of the script's variables differ too. That is the cause if the next joiner does no better."""
    is_bad_copy: bool = False
    """A hidden join has left a joiner with another state, which is nobody's fault."""


class Holding(Struct, frozen=True):
    """A worker's part in a sharded state."""

    held: bytes
    """A bit for each shard, set if the worker holds that shard."""
    total: int
    fewest_workers: int = 1
    """How many workers it takes to hold all shards, if each has as much memory as this one."""

    @classmethod
    def of(cls, held: Iterable[int], total: int, fewest_workers: int = 1) -> "Holding":
        return cls(sum(1 << shard for shard in held).to_bytes(total // 8 + 1, "little"), total, fewest_workers)


class Report(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="report"):
    """A worker's state, sent whenever it changes in a way that the coordinator acts on."""

    generation: int = 0
    """The newest generation that the worker has acted on."""
    at: Place | None = None
    """Where the worker waits for a directive. None while it works."""
    label: str = ""
    """The label of the round that the worker has begun, if any."""
    loop: int = 1
    """The call of `job.steps` that its script has reached. Rounds and steps count from the start of that loop."""
    round: int = 0
    """Rounds completed. Passes, evaluations and other shared calls all count."""
    step: int = 0
    """Steps completed."""
    holds_state: bool = False
    shards: Holding | None = None
    """The worker's shards, in a sharded job. They count only with `holds_state`."""
    holds_sum: bool = False
    """The worker has entered the commit of the next round, and could finish that round alone."""
    has_committed: bool = False
    """This process has completed a round."""
    is_half_joined: bool = False
    """The worker has begun a step in a hidden join, and the group has ended before its copy was checked."""
    lacks_final: bool = False
    """The job has finished this loop, and the worker cannot read that loop's final checkpoint."""
    leaving: bool = False
    """The worker was sent a stop signal."""
    broken: str | None = None
    """Why its group failed, unless the coordinator ended it."""
    verdict: Verdict | None = None
    """Why its group gave up, if it did so on purpose."""
    unpaid: tuple[Named, ...] = ()
    """The named checkpoints that the job owes."""
    run: str = ""
    """The id of the run whose state the worker holds."""
    last_loop: int = 0
    """The last loop of which the worker has found a checkpoint."""
    checkpoint: int | None = None
    """After FIND_CHECKPOINT: the step of the newest valid checkpoint."""
    has_other_command: bool = False
    """That checkpoint was written under another command than this worker's."""
    later_checkpoint: int | None = None
    """The step of a checkpoint in this worker's folder that was ahead of the job when the worker joined."""
    rolled_back: tuple[str, ...] = ()
    """The checkpoints that a rollback has set aside in this worker's folder. Empty once it holds the state."""
    problem: str | None = None
    """After FIND_CHECKPOINT: why no checkpoint is readable. After SAVE: why none was written."""


class Position(Struct, frozen=True, array_like=True):
    """Where a worker is right now. The supervisor reads it from shared memory, even after a crash."""

    round: int = 0
    step: int = 0
    """The step in progress, or the last one until the next begins."""
    place: Place = Place.OUTSIDE
    forming: bool = False
    """Between two groups, or moving state. A death here says nothing against the round."""
    waiting: bool = False
    """Blocked on its peers or the coordinator, not on its own code."""
    moves: int = 0
    """Rises with every sign of progress."""
    allowance_s: float = 0.0
    """What `slow_section` adds to the step timeout."""
    collectives: int = 0
    """How many collectives run on the GPU and have not been waited for. Any wait for the GPU may be for these."""
    label: int = 0
    """A checksum of the label of the round that it works on, or 0."""
    longest_step_s: float = 0.0
    """The longest step that the worker has seen. It is huge while the script is outside an unfinished loop."""


class Blame(StrEnum):
    """What an error says about the job, beyond the end of the worker that raised it."""

    WORKER = "worker"
    """Nothing: a replacement may do better."""
    JOB = "job"
    """Any worker would raise it. The job saves what it can and fails."""
    STATE = "state"
    """The state cannot be trusted. The job fails without saving."""
    NODE = "node"
    """This worker's script or settings differ from the group's."""
    DEVICE = "device"
    """The worker's GPU has had an error, which may have been a one-off."""
    UNFIT_DEVICE = "unfit device"
    """The worker's GPU has failed the check that comes before training."""


class Hello(Struct, frozen=True, tag="hello"):
    """Worker to supervisor, first: the script has called `reknit.init`."""

    protocol: int
    job: str
    worker: int
    pid: int
    verifies: bool = False
    """The script has given `verify_every` to `reknit.init`."""
    allows_changes: bool = False
    checkpoint_dir: str = ""
    """The script's, as an absolute path or a masked URL. It is empty for the default."""


class Welcome(Struct, frozen=True, kw_only=True, tag="welcome"):
    """Supervisor to worker, first."""

    is_initial: bool
    """The worker was launched with the whole world, not into a running job."""
    run_dir: str
    status_file: str
    """The path of the file behind this worker's `SharedStatus`."""
    stack_file: str
    """Where the worker writes its stack on `STACK_SIGNAL`."""
    address: str
    """The numeric address of this machine at which peers reach it."""
    backend: str
    """auto, nccl or gloo."""
    heartbeat_timeout_s: float
    step_timeout_s: float = 600.0
    min_workers: int = 1
    """No step is taken with fewer."""
    prepares: int = 0
    """The worker is late, but is the lead in the code before this loop, since the last lead's work there is lost."""
    has_trained: bool = False
    """Some worker of this launch has been given the state."""
    first_world_size: int = 1
    """How many workers this launch began with."""
    sources: dict[str, int] = {}
    """A checksum of each of the project's source files, as this node's earlier workers had it."""
    final_steps: list[int] = []
    """The last step of each loop that the job has left behind. The worker passes through those."""
    shutdown_timeout_s: float | None = None
    command: list[str] | None = None
    """The command, as a recipe has it. A notebook has none."""
    allow: list[str] = []
    """The words of `--allow`."""
    run: str = ""
    """As in a directive."""
    checkpoint_dir: str = ""
    """That of the first `Hello` on this machine."""


class StoreEntries(Struct, frozen=True, tag="store_entries"):
    """The store through which one generation's group forms: Gloo's addresses and NCCL's id.

    A worker sends all that it has set. It is sent all that its group has set, once each member has set some.
    """

    generation: int
    values: dict[str, bytes]


class LogEvent(Struct, frozen=True, tag="log_event"):
    """Worker to supervisor: an event for the log."""

    event: Event


class Crash(Struct, frozen=True, tag="crash"):
    """Worker to supervisor: an exception reached the top of the script. The worker does not print it."""

    traceback: str
    blame: Blame
    status: int = 1


class Goodbye(Struct, frozen=True, tag="goodbye"):
    """Worker to supervisor: the interpreter is shutting down, so heartbeats end here."""

    handled: Crash | None = None
    """The error that the script was handling when it called `sys.exit`. It has printed that itself."""
    has_saved: bool = False
    """If the script has left a loop unfinished, its last step is in a checkpoint, or in an `Unpublished` one."""


class Claimed(Struct, frozen=True, tag="claimed"):
    """Worker to supervisor: the job has locked this folder, and must keep it while no worker is alive."""

    folder: str


class Unpublished(Struct, frozen=True, tag="unpublished"):
    """Worker to supervisor, at its exit: files that count only if the job ends with every worker's status 0."""

    folder: str
    """The temporary folder for the files. It is announced while empty, in case the worker is killed as it writes."""
    command: list[str] = []
    """The program that publishes them."""
    stdin: bytes = b""
    environment: dict[str, bytes] = {}
    events: list[Event] = []
    """For the log, once the program has succeeded."""


class Sources(Struct, frozen=True, tag="sources"):
    """Worker to supervisor: what it trains with, for later workers' `Welcome`."""

    checksums: dict[str, int]


class Corrupt(Struct, frozen=True, tag="corrupt"):
    """Supervisor to worker, for `--chaos corrupt`: flip a bit of every gradient from now on."""


FromWorker = Hello | Report | StoreEntries | LogEvent | Crash | Goodbye | Sources | Claimed | Unpublished
ToWorker = Welcome | Directive | StoreEntries | Corrupt


class Scale(Struct, frozen=True, tag="scale"):
    workers: int
    """How many workers the node that is asked should run."""


class Drain(Struct, frozen=True, tag="drain"):
    worker: int


class Stop(Struct, frozen=True, tag="stop"):
    pass


class Save(Struct, frozen=True, tag="save"):
    pass


Command = Scale | Drain | Stop | Save


class CommandStatus(StrEnum):
    DONE = "done"
    REFUSED = "refused"
    """Nothing was changed."""
    FAILED = "failed"


class Answer(Struct, frozen=True):
    result: CommandStatus
    message: str
