"""The coordinator: views and the time go in, decisions come out.

It keeps nothing but the record and its timers, so any node can take it over. Each pass applies the same rules
to the present state, whatever changed:

- `admission`: which nodes take part
- `scheduling`: which workers should run on them
- `restart`: what a failure means for a script that does not call `reknit.init`
- `failures`, `regroup`, `hangs` and `broken_groups`: what it means for one that does
- `verdicts`: what follows when its members turn out to differ
- `sharding`: what is different when each holds only a part of the state
- `startup` and `ending`: where its state comes from when nobody has it, and how it is saved and released
- `debts`: what follows when a named checkpoint cannot be written
- `loops`: how it goes on to a further loop, and how late workers get past the finished ones

`offline` has the rules by which a node acts alone, while it cannot reach the coordinator's store.
"""

from reknit.core.coordinator import admission, failures, hangs, regroup, restart, scheduling
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Event, Outcome
from reknit.core.messages import Action, StoreEntries
from reknit.core.record import JobResult, NodeView, Record


class Coordinator:
    def __init__(self, record: Record) -> None:
        self.record = record
        self._ctx = CoordinatorContext(record)
        self._last_beats: dict[str, int] = {}

    def observe(self, view: NodeView, now: float) -> None:
        """Take in a node's newest view. An evicted node returns only with a view that it wrote afterwards."""
        if view.id in self.record.nodes or view.beat != self._last_beats.get(view.id):
            self._ctx.views[view.id] = view
            self._last_beats[view.id] = view.beat

    def evict_unheard(self, node: str) -> None:
        """Remove a node that the caller has found to be silent for the heartbeat timeout."""
        timeout_s = self.record.settings.heartbeat_timeout_s
        if node in self.record.nodes:
            admission.evict(self._ctx, node, f"was not heard from for {timeout_s:g} s", timeout_s)

    def decide(self, now: float) -> list[Event]:
        """Bring the record up to date, and return the decisions that this took."""
        self._ctx.begin_pass(now)
        if self.record.result is None:
            self._apply_rules()
        return self._ctx.end_pass()

    def entries(self) -> StoreEntries | None:
        """What the group that is forming has put in its store, once each of its workers has put something."""
        directive, values = self.record.directive, {}
        if not directive.action.forms_group:
            return None
        for worker in directive.group:
            entries = self._ctx.view(worker).entries if worker in self.record.workers else None
            if entries is None or entries.generation != directive.generation:
                return None
            values.update(entries.values)
        return StoreEntries(directive.generation, values)

    def _apply_rules(self) -> None:
        ctx, record = self._ctx, self.record
        for worker, spec in record.workers.items():
            view = ctx.view(worker)
            spec.pid = view.pid or spec.pid
            record.healing |= view.has_called_init
        admission.admit(ctx)
        admission.refuse_other_commands(ctx)
        admission.evict_silent(ctx)
        for node in ctx.views.values():
            if node.stop and node.id in record.nodes and not _is_moot(node, record):
                ctx.plan_end(node.stop)

        if record.launched:
            hangs.time_the_start(ctx)
        if record.healing:
            failures.handle_exits(ctx)
            if record.result is None:
                regroup.heal(ctx)
                hangs.watch_stalls(ctx)
        elif record.pending_result:
            ctx.end(record.pending_result)
        elif record.launched:
            restart.supervise(ctx)
            if record.settings.expects_init:
                hangs.watch_stalls(ctx)
        else:
            scheduling.launch(ctx)

        if admission.remove_departed(ctx) and not record.nodes and record.result is None:
            ctx.end(record.pending_result or JobResult(Outcome.STOPPED, 0, "the job was stopped"))


def _is_moot(node: NodeView, record: Record) -> bool:
    """A stop that comes too late for the loop must not cut short the code after it."""
    if node.stop is None or node.stop.outcome is not Outcome.STOPPED:
        return False
    return record.directive.action is Action.RELEASE or 0 < node.stops == record.nodes[node.id].refused_stop[0]
