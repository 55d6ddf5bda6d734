"""The job's record, which holds all that is decided, and the views, in which nodes say what they see.

A supervisor publishes its `NodeView` and makes its machine match the `Record`. One of them also runs the
coordinator, which reads every view and writes the next record. Nothing else passes between nodes.
"""

from enum import StrEnum

from msgspec import Struct, field

from reknit.core.events import Cause, Event, Outcome
from reknit.core.lifecycle import Lifecycle
from reknit.core.membership import Membership
from reknit.core.messages import Action, Blame, Directive, Fault, Position, Report, StoreEntries, Verdict

NODE_PROTOCOL = 4
"""Between machines. It rises whenever their supervisors, or their workers, would no longer understand each other."""

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_REQUEUE = 75
EXIT_TIMEOUT = 124

_CRASH_SIGNALS = (4, 6, 7, 8, 11)
"""SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV."""


class Settings(Struct, frozen=True, kw_only=True):
    """The launch flags that concern the whole job. The node that creates the record sets them."""

    min_nodes: int = 1
    max_nodes: int = 1
    min_workers: int = 1
    max_workers: int | None = None
    max_restarts: int | None = None
    """None: no limit for a script that heals, and none allowed for any other."""
    lead_rank: int = 0
    heartbeat_timeout_s: float = 10.0
    step_timeout_s: float = 600.0
    ends_stalls: bool = False
    """The user has set the step timeout, so it holds as it is even for a worker that nobody waits for."""
    join_timeout_s: float = 600.0
    last_call_s: float = 5.0
    """How long a launch that has its minimum of nodes waits for more."""
    expects_init: bool = False
    """The script's text calls `reknit.init`, so a worker that dies before any gets there can be replaced."""
    must_heal: bool = False
    """`--heal`. A program that has ended without its hook's notice may have trained a copy in each worker."""


class JobResult(Struct, frozen=True, omit_defaults=True):
    """How a job, or one node's part in it, ends."""

    outcome: Outcome
    status: int
    reason: str
    detail: str | None = None


class Exit(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A worker's end. The supervisor reports it as soon as it is certain, which can be before the reaping."""

    cause: Cause
    status: int
    """The exit status as a shell shows it: 128 + n for signal n."""
    summary: str
    """Completes "worker 2 ...", as in "was killed by SIGKILL"."""
    detail: str | None = None
    """The traceback or stack dump, cut to a few kilobytes."""
    signature: str = ""
    """The type and the line of the worker's error, without its message."""
    blame: Blame = Blame.WORKER
    is_secondary: bool = False
    """The traceback is one that the death of a peer would cause."""
    sent_by_supervisor: bool = False
    """The supervisor itself sent the signal."""
    was_asked: bool = False
    """The worker had been told to end, so a status of 0 does not mean that its work is done."""
    onset: int = 0
    """Among the exits on one node, a lower value means that the failure began earlier."""
    unnoticed_s: float = 0.0
    is_after_script: bool = False
    """The interpreter was already shutting down."""
    stays_aside: bool = False
    """Its program has noted at its top that it is not the main process, and goes by that note after the loop."""
    has_saved: bool = False
    """As in `Goodbye`."""

    @property
    def is_error(self) -> bool:
        """The script failed by itself, and was not killed from outside or lost."""
        if self.cause is Cause.STUCK or (self.cause is Cause.KILLED and self.status - 128 in _CRASH_SIGNALS):
            return not self.is_after_script
        return self.cause in (Cause.RAISED, Cause.EXITED) and self.status != 0


class WorkerView(Struct, kw_only=True, omit_defaults=True):
    pid: int | None = None
    gpu: str | None = None
    """The worker's GPU, as `CUDA_VISIBLE_DEVICES` would name it."""
    has_called_init: bool = False
    """The worker has called `reknit.init`."""
    allows_changes: bool = False
    report: Report = Report()
    position: Position = Position()
    is_held_up: bool = False
    """The reader of the worker's output is behind, so the worker may stand still through no fault of its own."""
    entries: StoreEntries | None = None
    exit: Exit | None = None


class NodeView(Struct, kw_only=True):
    id: str
    """Short, and unique to one run of one supervisor."""
    name: str
    address: str
    protocol: int = NODE_PROTOCOL
    command: list[str] = []
    """The workers' command, as a recipe has it."""
    rank: int | None = None
    """`--node-rank`, where it was given."""
    beat: int = 0
    slots: list[int] = []
    """The local ranks in which this node wants a worker."""
    attempt: int = -1
    """The newest `Record.attempt` for which this node has reaped every earlier worker and reserved `port`."""
    port: int = 0
    """A free port for `MASTER_PORT`."""
    leaving: bool = False
    """The supervisor was told to stop. The others carry on."""
    shutdown_timeout_s: float = 30.0
    """How long the node's workers have to end, once it is leaving."""
    gone: bool = False
    """The supervisor has exited, and this view is its last."""
    stop: JobResult | None = None
    """A request to end the whole job."""
    stops: int = 0
    """How often `reknit stop` has set `stop`."""
    saves: int = 0
    """How often `reknit checkpoint save` has been run on this node."""
    drains: list[int] = []
    """Workers, on any node, that a person asked to remove."""
    probe_port: int = 0
    """Where other nodes check that they can reach this one."""
    probed: int = 0
    """The newest `Record.probe` that `unreachable` answers."""
    unreachable: list[str] = []
    workers: dict[int, WorkerView] = {}
    """This node's workers that are in the record."""


class SaveAnswer(Struct, frozen=True, array_like=True):
    request: int = 0
    """The number of the last request to save (`NodeView.saves`) that has been carried out."""
    step: int = 0
    problem: str | None = None


class Node(Struct, kw_only=True, omit_defaults=True):
    name: str
    address: str
    probe_port: int = 0
    rank: int | None = None
    """The node's place among those that have workers. None while it stands by."""
    cut_off: bool = False
    """The node stands by because it cannot reach its peers."""
    closed: list[int] = []
    """Slots that were drained, or retired for their device. One opens again once the node has stopped asking for it."""
    failures: dict[int, int] = {}
    """For each slot, the replacements in a row that failed before they completed a round."""
    lost_searchers: int = 0
    """How many of its workers were lost looking for a checkpoint or holding one, since a group last formed."""
    device_errors: dict[str, int] = {}
    """For each GPU, how many workers were lost to its errors."""
    refused_stop: tuple[int, str] = (0, "")
    """The last of `NodeView.stops` that was refused, and why."""
    saved: SaveAnswer = SaveAnswer()


class DesiredState(StrEnum):
    """What the record asks of a worker."""

    WORK = "work"
    RELEASED = "released"
    """The worker runs the code after the loop."""
    DISMISSED = "dismissed"
    """The worker raises from the loop. Its supervisor kills it if it outlasts the shutdown timeout."""


class WorkerSpec(Struct, array_like=True):
    """A worker that should be running. Supervisors start each one once, and end any that the record has dropped."""

    node: str
    slot: int
    rank: int
    """`RANK` at its launch."""
    world_size: int
    """`WORLD_SIZE` at its launch."""
    is_initial: bool
    pid: int | None = None
    desired: DesiredState = DesiredState.WORK
    breaks: int = 0
    """How many breaks of a group were charged to this worker."""
    is_stuck: bool = False
    """The supervisor is to dump this worker's stack and kill it."""
    dumps: int = 0
    """Each time that this count rises, the supervisor dumps the worker's stack."""
    dismissal: Directive | None = None
    """What this worker is told when it is dismissed, in place of `Record.dismissal`."""


class Failure(Struct, frozen=True):
    """Why a worker was lost, kept in case it turns out to be the one that ends the job."""

    status: int
    reason: str
    detail: str | None


class Breaks(Struct):
    """The times in a row that groups have broken in one round with no worker lost."""

    round: int = 0
    count: int = 0
    reason: str = ""
    """The reason for the last break. The next two fields are about that break too."""
    is_deadlock: bool = False
    is_new: bool = False
    """The break has yet to be charged to whoever caused it."""
    reporters: list[int] = []
    """The workers that saw an error in any of these breaks."""


class Errors(Struct):
    """The errors that workers have died of, to tell a bug in the script from a mishap."""

    count: int = 0
    last: Failure | None = None
    """The failure of the last replacement that did not complete a step."""
    of_leads: tuple[str, int] = ("", 0)
    """The signature that the last leads died of, and how many they were."""
    of_others: list[str] = []
    """The latest signatures of members that were not the lead."""
    of_last_lead: tuple[int, Failure] | None = None
    """How many rounds were complete when a lead last died of an error, and that failure."""
    unhealed: Failure | None = None
    """A failure at the job's end, in code that nobody runs again."""


class Record(Struct, kw_only=True):
    job: str
    """A random id, which no other job has."""
    settings: Settings
    protocol: int = NODE_PROTOCOL
    coordinator: str | None = None
    """The node that runs the coordinator."""
    writer: str = ""
    """The token under which this record is stored. No two writes have the same."""
    command: list[str] | None = None
    """The command of the job's first node."""
    run: str = ""
    """The id of the run whose state the job has. A run outlasts a launch, and has the id of the job that began it."""

    nodes: dict[str, Node] = {}
    refused: dict[str, JobResult] = {}
    """Nodes that may not take part, and what each tells its user."""
    probe: int = 0
    """Rises to ask every node which of the others it cannot reach."""

    attempt: int = 0
    """Rises each time the whole world is to start again."""
    launched: bool = False
    """This attempt's workers are in `workers`."""
    first_world_size: int = 0
    """How many workers the first attempt had."""
    master: tuple[str, int] = ("", 0)
    """`MASTER_ADDR` and `MASTER_PORT`."""
    healing: bool = False
    """A worker has called `reknit.init`."""
    restarts: int = 0
    workers: dict[int, WorkerSpec] = {}
    next_worker: int = 0
    membership: Membership = field(default_factory=Membership)
    lead: int | None = None
    preparer: int | None = None
    """The worker that runs the code before this loop as the lead. A fresh loop begins from its state."""
    lost_preparers: int = 0
    """How many of those were lost in a row, before a group had formed."""
    planned_size: int = 0
    """The size of the last group that had enough members to train."""
    last_nodes: list[str] = []
    """The nodes of the last group that was formed."""
    loop: int = 1
    """The call of `job.steps` that the job is at."""
    final_steps: list[int] = []
    """The last step of each loop that is complete."""
    last_loop: int = 0
    """The last loop of which a checkpoint has been found. The script must get that far."""
    saved_step: int = 0
    """The last step of this loop that a SAVE has published."""
    saved_at_exit: list[int] = []
    """The members of the last group that have exited from inside the loop with status 0 and their last step saved."""

    directive: Directive = Directive(generation=0, action=Action.REPORT)
    lifecycle: Lifecycle = Lifecycle()
    failure: Failure | None = None
    """The first failure of the latest incident."""
    round_failures: dict[int, int] = {}
    """How often recent rounds have failed, by the number of rounds before each."""
    breaks: Breaks = field(default_factory=Breaks)
    errors: Errors = field(default_factory=Errors)
    resumes: tuple[int, int] = (0, 0)
    """The newest checkpoint from which the job has resumed after a failure, and how often since it got that far."""
    verdict: Verdict | None = None
    """The last verdict that was acted on."""
    untracked: str = ""
    """What has shown that the script has state that does not travel. From then on, no worker may join."""
    blamed_lead: bool = False
    """A lead has been found to differ from the other members."""
    hidden_joiners: list[int] = []
    """The workers of the last join that have not become members, if that join was allowed to be hidden."""
    hides_joins: bool = True
    """Joins may be hidden. This turns False for good once a hidden joiner raises or ends up with a wrong copy."""
    goes_back: bool = False
    """The members were dismissed for wrong arithmetic, and their replacements have yet to start."""
    is_early: bool = True
    """The job has had workers for less than the join timeout."""
    rolled_back: tuple[str, ...] = ()
    """The checkpoints that a rollback has set aside on some node."""
    late_checkpoint: int = 0
    """The step of the last checkpoint that the job went to because a late node had it."""
    start_s: float | None = None
    """How long the first workers took to reach the loop."""

    pending_result: JobResult | None = None
    """How the job is going to end. It becomes `result` once the state is saved."""
    result: JobResult | None = None
    dismissal: Directive | None = None
    """What dismissed workers are told. By default, that they were drained."""

    seq: int = 0
    decisions: list[Event] = []
    """The latest decisions, oldest first, for every node to log."""

    def directive_for(self, worker: int) -> Directive:
        """The directive that this worker should have."""
        desired = self.workers[worker].desired
        if desired is DesiredState.RELEASED:
            return Directive(
                generation=_LAST_GENERATION, action=Action.RELEASE, lead=self.lead, loop=self.loop, keeps_group=True
            )
        if desired is DesiredState.DISMISSED:
            return self.workers[worker].dismissal or self.dismissal or dismissal("this worker was drained")
        return self.directive


_LAST_GENERATION = 2**53


def dismissal(reason: str, fault: Fault | None = None) -> Directive:
    return Directive(generation=_LAST_GENERATION, action=Action.DISMISS, reason=reason, fault=fault)


class StoreProblem(Struct, frozen=True):
    """The job's record is out of reach."""

    reason: str
    contested: bool = False
    """The job has a node outside the group, which could be resuming from a checkpoint without this one."""
    hopeless: bool = False
    """Another job holds the id now, so the record will never come back."""


class Update(Struct, frozen=True):
    """What a supervisor learns from the rest of the job, each time it offers its view."""

    record: Record | None = None
    """Callers must not change the record. It is the same object for as long as its content is the same."""
    entries: StoreEntries | None = None
    result: JobResult | None = None
    """This node must end."""
    events: list[Event] = []
    """The events to log. Each event is in only one update."""
    news_from: int = 0
    """The decisions with a lower `seq` were made before this node came."""
    stay: bool = False
    """This node's part is over or ending, but it hosts the store that the others still use."""
