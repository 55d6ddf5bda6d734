"""What reknit needs from a key-value store, and the store of a job that has one machine."""

from typing import Protocol

from reknit.errors import ReknitError


class StoreError(ReknitError):
    """A call got no answer. If it was a write, it may have been applied, or may yet be."""


def describe(error: Exception) -> str:
    """The first sentence of an error, without the error number or torch's C++ stack."""
    text = (isinstance(error, OSError) and error.strerror) or str(error)
    return text.strip().partition("\n")[0].partition(". ")[0] or type(error).__name__


class Store(Protocol):
    """Calls are linearizable, end within a deadline, and fail only with `StoreError`. No value is empty."""

    def get(self, key: str) -> bytes | None: ...

    def scan(self, prefix: str) -> dict[str, bytes]:
        """Every key that starts with `prefix`, with its value."""

    def put(self, key: str, value: bytes) -> None: ...

    def swap(self, key: str, expected: bytes | None, value: bytes) -> bool:
        """Compare and set, where None expects that the key is absent. `value` must be new to the key."""

    def delete(self, key: str) -> None: ...

    def close(self) -> None: ...


class MemoryStore:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def scan(self, prefix: str) -> dict[str, bytes]:
        return {key: value for key, value in self._values.items() if key.startswith(prefix)}

    def put(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def swap(self, key: str, expected: bytes | None, value: bytes) -> bool:
        if self._values.get(key) != expected:
            return False
        self._values[key] = value
        return True

    def delete(self, key: str) -> None:
        self._values.pop(key, None)

    def close(self) -> None:
        self._values.clear()
