"""Warnings to the user, each shown once."""

from collections.abc import Callable

from reknit.core.events import Event, Kind


class WarnOnce:
    """Any member may warn. The supervisor shows equal messages once, so keep ranks and step numbers out of them."""

    def __init__(self, log_event: Callable[[Event], None], step: Callable[[], int]) -> None:
        self._log_event, self._step = log_event, step
        self._topics: set[str] = set()
        self.rephrase: Callable[[str], str] = str
        """Puts a message into the words of the framework that the script uses."""

    def __call__(self, message: str, *, topic: str | None = None, is_common: bool = False) -> None:
        """Of the messages with one `topic`, only the first is shown. Every member gives one that `is_common`."""
        if (topic or message) not in self._topics:
            self._topics.add(topic or message)
            self._log_event(
                Event(kind=Kind.WARNING, message=self.rephrase(message), step=self._step(), is_common=is_common)
            )


def some_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"
