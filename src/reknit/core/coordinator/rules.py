"""The coordinator: views and the time go in, decisions come out.

It keeps nothing but the record and its timers, so any node can take it over. Each pass applies the same rules
to the present state, whatever changed:

- `nodes`: which machines take part
- `seating`: which workers should run on them
- `restarting`: what a failure means for a script that does not call `reknit.init`
- `losses`, `breaks`, `healing` and `watch`: what it means for one that does
"""

from reknit.core.coordinator import admission, failures, regroup, restart, scheduling
from reknit.core.coordinator.context import Board
from reknit.core.events import Event, Outcome
from reknit.core.messages import Action, Entries
from reknit.core.record import NodeView, Record, Verdict


class Coordinator:
    def __init__(self, record: Record) -> None:
        self.record = record
        self._board = Board(record)
        self._last_beats: dict[str, int] = {}

    def observe(self, view: NodeView, now: float) -> None:
        """Take in a node's newest view. An evicted node returns only with a view that it wrote afterwards."""
        if view.id in self.record.nodes or view.beat != self._last_beats.get(view.id):
            self._board.views[view.id] = view
            self._last_beats[view.id] = view.beat

    def evict_unheard(self, node: str) -> None:
        """Remove a node on the caller's word that it has been silent for the heartbeat timeout."""
        timeout_s = self.record.settings.heartbeat_timeout_s
        if node in self.record.nodes:
            admission.evict(self._board, node, f"was not heard from for {timeout_s:g} s", timeout_s)

    def decide(self, now: float) -> list[Event]:
        """Bring the record up to date, and return the decisions that this took."""
        self._board.begin_pass(now)
        if self.record.verdict is None:
            self._apply_rules()
        return self._board.end_pass()

    def entries(self) -> Entries | None:
        """What the group that is forming has put in its store, once each of its workers has put something."""
        order, values = self.record.order, {}
        if order.action not in (Action.TRAIN, Action.SAVE):
            return None
        for worker in order.group:
            entries = self._board.view(worker).entries if worker in self.record.seats else None
            if entries is None or entries.turn != order.turn:
                return None
            values.update(entries.values)
        return Entries(order.turn, values)

    def _apply_rules(self) -> None:
        board, record = self._board, self.record
        for worker, seat in record.seats.items():
            view = board.view(worker)
            seat.pid = view.pid or seat.pid
            record.healing |= view.greeted
        admission.admit(board)
        admission.evict_silent(board)
        for node in board.views.values():
            # A stop that comes too late for the loop must not cut short the code after it.
            is_moot = node.stop and node.stop.outcome is Outcome.STOPPED and record.order.action is Action.RELEASE
            if node.stop and node.id in record.nodes and not is_moot:
                board.plan_end(node.stop)

        if record.healing:
            failures.note_exits(board)
            if record.verdict is None:
                regroup.heal(board)
        elif record.ending:
            board.end(record.ending)
        elif record.launched:
            restart.supervise(board)
        else:
            scheduling.launch(board)

        if admission.see_off(board) and not record.nodes and record.verdict is None:
            board.end(record.ending or Verdict(Outcome.STOPPED, 0, "the job was stopped"))
