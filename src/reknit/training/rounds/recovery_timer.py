"""Times the phases from the first sign of a regroup to the next committed round, for the event log."""

import time

from reknit.core import effects
from reknit.core.events import PHASES, Event, Kind

_PHASE_OF: dict[type, str] = {
    effects.CloseGroup: "abort",
    effects.Wait: "agree",
    effects.Connect: "form",
    effects.Transfer: "transfer",
    effects.Reshard: "transfer",
    effects.Audit: "transfer",
}


class RecoveryTimer:
    def __init__(self) -> None:
        self.ready_at = time.monotonic()
        """When the present group could begin to train."""
        self._phases = dict.fromkeys(PHASES[1:], 0.0)  # The supervisor adds the first, "detect".
        self._last: float | None = None
        self._is_first_group = True

    def start(self) -> None:
        if self._last is None:
            self._last = time.monotonic()

    def after(self, effect: effects.Effect) -> None:
        if isinstance(effect, effects.Send) and effect.report.at:
            self.start()
        if self._last is not None and (phase := _PHASE_OF.get(type(effect))):
            self._lap(phase)
            self.ready_at = time.monotonic()

    def finish(self, step: int) -> Event | None:
        """Describe the recovery, unless it was only this worker's start."""
        self._lap("redo")
        phases, is_start = self._phases, self._is_first_group
        self._phases = dict.fromkeys(phases, 0.0)
        self._last = None
        self._is_first_group = False
        if is_start:
            return None
        seconds = sum(phases.values())
        message = f"step {step} was committed {seconds * 1000:.0f} ms after training paused"
        return Event(kind=Kind.RECOVERED, message=message, step=step, seconds=seconds, phases=phases)

    def _lap(self, phase: str) -> None:
        now = time.monotonic()
        self._phases[phase] += now - (self._last or now)
        self._last = now
