"""Warnings to the user, each shown once."""

from collections.abc import Callable

from reknit.core.events import Event, Kind
from reknit.wording import OWN_LOOP, Message, Wording


class WarnOnce:
    """Any member may warn. The supervisor shows equal messages once, so keep ranks and step numbers out of them."""

    def __init__(
        self, log_event: Callable[[Event], None], step: Callable[[], int], wording: Wording = OWN_LOOP
    ) -> None:
        self._log_event = log_event
        self._step = step
        self._topics: set[str] = set()
        self.wording = wording

    def __call__(self, message: str | Message, *, topic: str | None = None, is_common: bool = False) -> None:
        """Of the messages with one `topic`, only the first is shown. Every member gives one that `is_common`."""
        text = self.wording(message)
        if (topic or text) not in self._topics:
            self._topics.add(topic or text)
            self._log_event(Event(kind=Kind.WARNING, message=text, step=self._step(), is_common=is_common))

    def each_time(self, message: str) -> None:
        """For a warning about a file, which may be true again later."""
        self._log_event(Event(kind=Kind.WARNING, message=message))


def some_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"
